"""Logs as plants really give them. Oracle: fresh runs of the plants, which are simulated here."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import kernelrl as krl
from kernelrl.cli import app

pytestmark = pytest.mark.filterwarnings("ignore::kernelrl.ProblemWarning")
DISCOUNT = 0.97


class Plant:
    """x' = A x + B u + noise, of which the first `seen` entries are read. It pays -x[0]²."""

    def __init__(self, A, B, law, *, seen=None, start=0.2, noise=0.01, blur=0.0):
        self.A, self.B, self.law = np.array(A, float), np.array(B, float), law
        self.seen, self.start, self.noise, self.blur = seen or len(A), start, noise, blur

    def run(self, episodes, steps, policy=None, seed=0, gain=1.0):
        rng, x = np.random.default_rng(seed), np.zeros((episodes, len(self.A)))
        x[:, 0] = rng.uniform(-self.start, self.start, episodes)
        readings, actions, rewards = [], [], []
        policy = policy and policy.start()
        for _ in range(steps + 1):
            readings.append(x[:, : self.seen] + rng.normal(0, self.blur, (episodes, self.seen)))
            actions.append(policy(readings[-1]) if policy else self.law(readings[-1], rng))
            x = x @ self.A.T + np.outer(gain * actions[-1], self.B)
            x[:, : self.seen] += rng.normal(0, self.noise, (episodes, self.seen))
            rewards.append(-(x[:, 0] ** 2))
        return (np.swapaxes(column, 0, 1) for column in (readings, actions, rewards))

    def log(self, episodes, steps=150, **how):
        readings, actions, rewards = self.run(episodes, steps, **how)
        now, later = (part.reshape(-1, self.seen) for part in (readings[:, :-1], readings[:, 1:]))
        return krl.Transitions(now, actions[:, :-1].ravel(), rewards[:, :-1].ravel(), later)

    def value(self, policy=None):
        *_, rewards = self.run(100, 250, policy, seed=99)
        return (rewards @ DISCOUNT ** np.arange(251)).mean()


def linear(gains, dither=0.0):
    return lambda seen, rng: rng.normal(0, dither, len(seen)) - seen @ gains


def pole(dither=0.0, **how):
    return Plant([[1, 0.05], [0.5, 1]], [0, 0.05], linear([20, 4], dither), noise=0.003, **how)


def tank(dither=0.3):
    return Plant([[0.95]], [0.1], linear([0.3], dither), start=0.5)


def mentions(policy, words):
    return any(words in problem for problem in policy.info["problems"])


@pytest.mark.parametrize("seed", range(3))
def test_a_linear_law_is_copied_and_holds_beyond_the_log(seed):
    data = pole().log(3, seed=seed)
    with pytest.warns(krl.ProblemWarning, match="does not show the effect of action"):
        policy = krl.fit(data, DISCOUNT)
    beyond = 1.5 * np.vstack([data.states, -data.states])
    assert_allclose(policy(beyond), beyond @ [-20, -4], atol=1e-3)
    assert policy.info["imitates"] and not policy.info["improves_on_log"]
    assert krl.estimate(policy, data).interval is None


def test_limits_that_a_law_met_are_kept():
    plant = Plant([[0.9]], [0.1], lambda seen, *_: np.clip(1 - 5 * seen[:, 0], 0, 3), start=1.0)
    states = np.linspace(-9, 9, 50)
    policy = krl.fit(plant.log(20), DISCOUNT)
    assert_allclose(policy(states[:, None]), np.clip(1 - 5 * states, 0, 3), atol=1e-3)


INCOMPLETE = {
    "sensor noise": pole(0.05, blur=0.02),
    "hidden speed": Plant([[0.875, 0.46], [-0.5, 0.85]], [0.125, 0.5], linear([0.1], 0.4), seen=1),
    "dead time": Plant(
        np.diag([0.4, 1, 1, 1], 1) + np.diag([0.8, 0, 0, 0, 0]),
        [0, 0, 0, 0, 1],
        linear([0.1], 0.1),
        seen=1,
    ),
}


@pytest.mark.parametrize("plant", INCOMPLETE.values(), ids=INCOMPLETE)
def test_an_incomplete_state_gets_memory_or_is_reported_and_does_no_harm(plant):
    policy = krl.fit(plant.log(6), DISCOUNT)
    assert policy.needs_memory != mentions(policy, "the state is incomplete")
    assert plant.value(policy) > (0.8 if policy.needs_memory else 1.2) * plant.value()


def test_noisy_sensors_do_not_cost_a_clear_gain():
    plant = Plant([[1, 0.1], [0, 0.98]], [0, 0.1], linear([0.3, 0.4], 0.4), start=1, blur=0.05)
    assert plant.value(krl.fit(plant.log(8), DISCOUNT)) > 0.5 * plant.value()


def operated(rows, memory, offset, effect=1.0):
    """The operator follows the reading and a slow quantity, which has this effect on the plant."""
    rng, y, load, table = np.random.default_rng(1), 0.0, 0.0, []
    for _ in range(rows):
        u = -y - offset * load + rng.normal(0, 0.05)
        after = 0.95 * y + 0.2 * (u + effect * load) + rng.normal(0, 0.15)
        table.append((y, u, -(after**2), after))
        y, load = after, memory * load + rng.normal(0, 0.15)
    return krl.Transitions(*np.transpose(table))


@pytest.mark.parametrize("how", [(2000, 0.95, 0.3), (1200, 0.95, 0.3), (1200, 0.6, 0.6)])
def test_an_operator_who_sees_a_hidden_load_is_not_believed(how):
    """In this log, opening the valve seems to lower the reading that it raises."""
    policy = krl.fit(operated(*how), DISCOUNT)
    assert mentions(policy, "something slow that is not in the log") and policy([1.0]) < 0


def test_a_wandering_dither_is_not_taken_for_a_hidden_load():
    assert krl.fit(operated(1200, 0.95, 0.6, effect=0), DISCOUNT).info["improves_on_log"]


def test_a_model_by_which_the_feedback_is_positive_is_reported():
    assert mentions(krl.identify(operated(1200, 0.95, 0.3)), "pushes the wrong way")


@pytest.mark.parametrize("shuffled", [False, True], ids=["interleaved", "shuffled"])
def test_the_order_of_labelled_rows_changes_no_verdict(shuffled):
    data = Plant([[0.9, 0.2], [0, 0.8]], [0, 0.3], linear([0.5], 0.5), seen=1).log(10, 60)
    rows = np.arange(600).reshape(10, 60).T.ravel()
    mixed = data[np.random.default_rng(0).permutation(rows) if shuffled else rows]
    columns = mixed.states, mixed.actions, mixed.rewards, mixed.next_states
    mixed = krl.Transitions(*columns, episodes=mixed.episodes)
    lagless = krl.fit(tank(0.5).log(2), DISCOUNT)
    estimate, ordered = (krl.estimate(lagless, log) for log in (mixed, data))
    assert "earlier rows predict" in estimate.reason == ordered.reason
    assert_allclose(estimate.logged_value, ordered.logged_value)


def test_a_log_that_never_tried_the_policy_s_actions_gives_no_estimate():
    policy = krl.fit(tank().log(4), DISCOUNT)
    for dither in 0, 0.003:
        idle = Plant([[0.95]], [0.1], linear([0], dither), start=0.5)
        assert "never tried" in krl.estimate(policy, idle.log(4)).reason


def test_action_columns_in_another_order_are_refused():
    rng = np.random.default_rng(0)
    states, actions = rng.normal(size=30), rng.normal(size=(30, 2))
    columns = states, actions, -(states**2), states + actions[:, 0]
    policy = krl.fit(krl.Transitions(*columns, action_names=["fuel", "air"]), 0.5)
    with pytest.raises(krl.InputError, match="The policy's actions are"):
        krl.estimate(policy, krl.Transitions(*columns, action_names=["air", "fuel"]))


def test_costly_surges_are_not_passed_off_as_faults_of_a_sensor():
    rng = np.random.default_rng(0)
    pushes = rng.normal(0.45, 0.3, 1500).clip(0, 1.5)
    surges = rng.random(1500) < 0.1 * (pushes - 0.5)  # Any push over 0.5 loses on average.
    readings = np.append(10, np.where(surges, rng.uniform(60, 90, 1500), rng.normal(10, 0.5, 1500)))
    data = krl.Transitions(readings[:-1], pushes, pushes - 100 * surges, readings[1:])
    with pytest.warns(UserWarning, match="set aside"):
        policy = krl.fit(data, 0.9)
    assert mentions(policy, "may be real") and policy([10.0]) < 0.55
    assert krl.estimate(policy, data).value is None


def test_a_policy_without_memory_learns_set_points_that_the_log_never_held():
    readings, actions, _ = tank(0.5).run(8, 100)
    episodes = np.arange(readings.size) // 101
    table = {"y": readings.ravel(), "u": actions.ravel(), "target": 0 * episodes, "run": episodes}
    roles = {"state": "y", "action": "u", "signal": "target", "episode": "run"}
    data = krl.read_transitions(table, reward="-(next(y) - target)**2", verbose=False, **roles)
    policy = krl.fit(data.changed(periods=[100.0]), 0.9)  # An angle rules a model out.
    y, targets = np.zeros(2), np.array([-0.2, 0.2])
    for _ in range(30):
        y = 0.95 * y + 0.1 * policy(np.column_stack([y, targets]))
    assert_allclose(y, targets, atol=0.04)


def test_drift_is_reported():
    data = tank().log(20, gain=np.linspace(0.5, 1.5, 20))
    assert mentions(krl.fit(data, DISCOUNT), "changes over the log")


def test_drift_shows_across_interleaved_episodes():
    rng, x, steps = np.random.default_rng(0), np.zeros(10), []
    for gain in np.linspace(0.05, 0.15, 200):
        u = rng.normal(0, 0.3, 10)
        after = 0.9 * x + gain * u + rng.normal(0, 0.02, 10)
        steps.append((x, u, -(after**2), after, np.arange(10)))
        x = after
    *columns, episodes = np.hstack(steps)
    policy = krl.fit(krl.Transitions(*columns, episodes=episodes), DISCOUNT)
    assert mentions(policy, "changes over the log")


@pytest.mark.parametrize(("column", "code"), [("states", -9999), ("actions", 32767)])
def test_a_wild_reading_is_set_aside_and_a_clean_log_has_no_problems(column, code):
    plant = tank()
    data = plant.log(12)
    getattr(data, column)[700] = code
    with pytest.warns(UserWarning, match=f"wild reading: 1; {column[:-1]} is {code} at row 700"):
        policy = krl.fit(data, DISCOUNT)
    estimate = krl.estimate(policy, data)
    assert policy.info["problems"] == [] and policy.info["improves_on_log"]
    assert policy.info["estimate"]["interval"] == list(estimate.interval)
    assert estimate.interval[0] < plant.value(policy) < estimate.interval[1] <= 0
    assert plant.value(policy) > 0.6 * plant.value()


def test_a_wild_reading_outside_a_long_log_s_sample_is_counted():
    rng, n = np.random.default_rng(0), 300_000
    states, actions = rng.normal(size=n), rng.choice([-1, 1], n)
    after = 0.5 * states + 0.3 * actions + rng.normal(0, 0.1, n)
    states[::100_000] = -9999
    with pytest.warns(UserWarning, match="wild reading: 3"):
        policy = krl.fit(krl.Transitions(states, actions, -(after**2), after), 0.5, 0)
    assert policy([[-1.0], [1.0]]).tolist() == [1, -1]


def test_an_action_is_not_credited_with_what_it_paid_only_in_other_states():
    """A store is sold from only when the price spikes, which shows as 90 but pays 500."""
    rng = np.random.default_rng(1)

    def run(policy, episodes):
        states, steps = np.column_stack([rng.random(episodes), np.full(episodes, 50.0)]), []
        for _ in range(60):
            actions, (stock, price) = policy(states), states.T
            bought = np.clip(stock + actions / 2, 0, 1) - stock
            rewards = -bought * np.where(price == 90, 500, price) - 10 * bought**2
            price = np.where(rng.random(episodes) < 0.03, 90, rng.normal(50, 5, episodes))
            steps.append(
                (states, actions, rewards, states := np.column_stack([stock + bought, price]))
            )
        return [np.stack(column, 1) for column in zip(*steps, strict=True)]

    def logged(states):
        return np.clip(
            np.where(states[:, 1] > 80, -1, 0.5) + rng.normal(0, 0.3, len(states)), -1, 1
        )

    for _ in range(3):
        policy = krl.fit(krl.Transitions(*map(np.concatenate, run(logged, 30))), 0.95)
        ours, theirs = (
            run(act, 500)[2].mean(axis=0) @ 0.95 ** np.arange(60) for act in (policy, logged)
        )
        assert ours > 0.8 * theirs


def test_a_few_catastrophes_are_not_steered_around_one_by_one():
    """Pressing pays 1 + u, and ends in a loss of 600 with chance 0.006 u³. The log has a few."""
    rng, n = np.random.default_rng(0), 6000
    states, presses = rng.normal(size=n + 1), rng.uniform(0, 0.8, n)
    broken = rng.random(n) < 0.006 * presses**3
    data = krl.Transitions(
        states[:-1], presses, np.where(broken, -600, 1 + presses), states[1:], broken
    )
    policy = krl.fit(data, DISCOUNT)

    def value(u):
        risk = 0.006 * u**3
        return np.mean((1 - risk) * (1 + u) - 600 * risk) / (1 - DISCOUNT * (1 - risk.mean()))

    low, high = policy.info["estimate"]["interval"]
    assert 0 < broken.sum() < 10
    assert value(policy(states[:, None])) > 0.95 * value(presses)
    assert low < value(policy(states[:, None])) < high


@pytest.mark.parametrize(("dither", "status"), [(0.3, 0), (0.0, 1)])
def test_the_command_gives_one_verdict(dither, status, tmp_path):
    log, saved = str(tmp_path / "log.csv"), str(tmp_path / "policy.krl")
    krl.write_transitions(tank(dither).log(8), log)
    run = CliRunner().invoke(app, ["fit", log, "-o", saved, "--discount", "0.97", "--json"])
    result = json.loads(run.stdout)
    assert run.exit_code == status == bool(result["problems"])
    assert result["problems"] == krl.load(saved).info["problems"]
    assert result["improves_on_log"] == (result["estimate"]["value"] is not None) == (not status)
