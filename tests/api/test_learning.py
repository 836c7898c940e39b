"""Oracles: the Riccati equation, geometric series, and Gymnasium's own tasks."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import solve_discrete_are, solve_discrete_lyapunov

import kernelrl as krl

DISCOUNT = 0.9
A, B = (
    np.array([[1.0, 0.2, 0], [0, 1.0, 0.2], [0.1, 0, 0.9]]),
    np.array([[0, 0], [0.3, 0], [0, 0.3]]),
)


def linear_log(n=3000, gain=None, seed=0):
    """Episodes of 10 steps of x' = A x + B u, which pay -|x|² - |u|²."""
    rng = np.random.default_rng(seed)
    x, steps = rng.normal(0, 0.5, (n // 10, 3)), []
    for _ in range(10):
        u = rng.uniform(-2, 2, (len(x), 2)) if gain is None else -x @ gain.T
        after = x @ A.T + u @ B.T
        steps.append((x, u, -(x**2).sum(axis=1) - (u**2).sum(axis=1), after))
        x = after
    return krl.Transitions(
        *(np.stack(c, 1).reshape(n, *c[0].shape[1:]) for c in zip(*steps, strict=True))
    )


def true_values(policy, x):
    total = 0.0
    for step in range(120):
        u = policy(x)
        total, x = (
            total - DISCOUNT**step * ((x**2).sum(axis=1) + (u**2).sum(axis=1)),
            x @ A.T + u @ B.T,
        )
    return total


@pytest.fixture(scope="module")
def regulator():
    return krl.fit(linear_log(), DISCOUNT)


def test_fit_comes_near_the_riccati_value(regulator):
    x = np.random.default_rng(1).normal(0, 0.5, (200, 3))
    P = solve_discrete_are(DISCOUNT**0.5 * A, DISCOUNT**0.5 * B, np.eye(3), np.eye(2))
    best = -np.einsum("ni,ij,nj->n", x, P, x)
    assert true_values(regulator, x).mean() > 1.05 * best.mean()
    assert np.abs(regulator.value(x) - best).mean() < 0.3 * np.abs(best).mean()  # it is smoothed


@pytest.mark.parametrize("seed", [0, 1], ids=["own log", "fresh log"])
def test_the_interval_holds_the_true_value(regulator, seed):
    data = linear_log(seed=seed)
    estimate = krl.estimate(regulator, data)
    truth = true_values(regulator, data.states[::10]).mean()
    assert estimate.in_sample == (seed == 0)
    assert estimate.interval[0] < truth < estimate.interval[1]
    assert estimate.interval[1] - estimate.interval[0] < 0.25 * (truth - estimate.logged_value)


def test_without_evidence_for_better_the_policy_does_what_the_log_did():
    gain = np.array([[1.5, 2.0, 0.5], [0.5, 0.5, 1.0]])
    data = linear_log(gain=gain)
    policy, x = krl.fit(data, DISCOUNT), data.states[::10]
    P = solve_discrete_lyapunov(DISCOUNT**0.5 * (A - B @ gain).T, np.eye(3) + gain.T @ gain)
    assert true_values(policy, x).mean() > -1.05 * np.einsum("ni,ij,nj->n", x, P, x).mean()


def test_estimate_declines_what_the_log_cannot_support(regulator):
    data = linear_log(seed=2)
    assert "usable transitions" in krl.estimate(regulator, data[:50]).reason
    trained = krl.train("CartPole-v1", 400)
    assert "learnt from these rows" in krl.estimate(trained, trained.experience).reason
    other = linear_log(gain=np.array([[4.0, 4.0, 0], [-1.0, 0, 4.0]]), seed=3)
    verdict = krl.estimate(regulator, other)
    assert verdict.value is None
    assert verdict.coverage < 0.7
    assert "No estimate" in str(verdict)


def test_a_cut_off_log_is_valued_as_if_it_went_on():
    x = np.random.default_rng(0).normal(size=(300, 1))
    data = krl.Transitions(x, np.zeros(300), np.full(300, 2.0), x, episodes=np.arange(300) // 5)
    estimate = krl.estimate(krl.fit(data), data)
    assert_allclose([estimate.logged_value, estimate.value], 2 / (1 - 0.99), rtol=1e-3)


def test_units_and_the_order_of_columns_change_nothing(regulator):
    data, scale = linear_log(), np.array([1e-4, 1.0, 3e5])

    def changed(x):
        return (x * scale + 7 * scale)[:, ::-1]

    other = krl.Transitions(
        changed(data.states), data.actions, 1e9 * data.rewards, changed(data.next_states)
    )
    policy = krl.fit(other, DISCOUNT)
    assert_allclose(policy(changed(data.states)), regulator(data.states), atol=1e-5)
    assert_allclose(
        policy.value(changed(data.states)), 1e9 * regulator.value(data.states), rtol=1e-5
    )


def test_threads_change_nothing():
    program = "import kernelrl as k; print(k.train('Pendulum-v1', 500)([1, 0, 0.5]).item())"
    with ThreadPoolExecutor(2) as threads:
        here = threads.map(lambda _: krl.train("Pendulum-v1", 500)([1, 0, 0.5]).item(), range(2))
        environment = os.environ | {"NUMBA_NUM_THREADS": "3"}
        there = subprocess.check_output([sys.executable, "-c", program], env=environment)
        assert list(here) == [float(there)] * 2


@pytest.mark.parametrize(
    ("task", "steps", "least"),
    [("CartPole-v1", 1500, 475), ("Pendulum-v1", 3000, -250), ("MountainCar-v0", 8000, -115)],
)
def test_train_solves_classic_tasks(task, steps, least):
    policy = krl.train(task, steps)
    assert krl.evaluate(policy, task, episodes=20).mean >= least
    assert gym.make(task).action_space.contains(policy(policy.experience.states[0]))


def test_a_run_can_be_stopped_saved_and_resumed(tmp_path):
    rounds = []
    first = krl.train("CartPole-v1", 9000, callback=lambda r: rounds.append(r) or len(rounds) < 2)
    assert first.info["steps"] == rounds[1].steps == len(first.experience) < 1000
    first.save(tmp_path / "p.krl")
    second = krl.train("CartPole-v1", 700, resume=tmp_path / "p.krl")
    assert second.info["steps"] == len(second.experience) == len(first.experience) + 700
    assert_array_equal(second.experience.states[: len(first.experience)], first.experience.states)
    with pytest.raises(krl.InputError, match="other observations"):
        krl.train("Pendulum-v1", resume=first)


def test_rules_bind_the_plan_as_well_as_the_policy():
    """Going right pays most but is forbidden past 0, so the value is that of the second best."""
    rng = np.random.default_rng(0)
    x, actions = rng.uniform(-1, 1, (600, 1)), rng.choice(["left", "right", "stay"], 600)
    rewards = (actions == "right") * 5.0 + (actions == "stay")
    data = krl.Transitions(x, actions, rewards, x, names=["x"], forbid={"right": "x > 0"})
    policy = krl.fit(data, discount=0.5)
    assert policy([[-0.5], [0.5]]).tolist() == ["right", "stay"]
    assert_allclose(policy.q_values([0.5]), [1, -np.inf, 2], atol=0.05)


def test_a_random_input_stays_only_if_it_matters():
    rng = np.random.default_rng(0)
    x, actions = rng.normal(size=(2000, 2)), rng.choice([-1, 1], 2000)
    after = np.column_stack([0.9 * x[:, 0], rng.normal(size=2000)])
    for column in 0, 1:
        policy = krl.fit(krl.Transitions(x, actions, actions * x[:, column], after), 0.5)
        assert policy.scores[0].centres.shape[1] == 1 + column
        assert (policy(x) == np.sign(x[:, column])).mean() > 0.95


RNG = np.random.default_rng(0)
X, U = RNG.normal(size=(300, 1)), RNG.integers(2, size=300)
AWKWARD = {  # states, actions, rewards, terminated, the best action
    "one transition": (X[:1], [4], [1.0], None, 4),
    "one ending": (X[:1], [4], [1.0], [True], 4),
    "one action": (X, U * 0, X[:, 0], None, 0),
    "constant state": (X * 0, U, U, None, 1),
    "constant and repeated columns": (np.hstack([X, X, X * 0]), U, U, None, 1),
    "huge rewards": (X, U, 1e9 * U, None, 1),
    "an action seen once": (X, np.append(U[1:], 9), np.append(U[1:], 0), None, 1),
    "one step each": (X, U, U, np.ones(300), 1),
}


@pytest.mark.parametrize("case", AWKWARD.values(), ids=AWKWARD)
def test_awkward_logs(case):
    states, actions, rewards, terminated, best = case
    policy = krl.fit(krl.Transitions(states, actions, rewards, states, terminated), 0.9)
    assert (policy(states) == best).mean() > 0.95
    assert np.isfinite(policy.q_values(states + 1e300)).all()


def test_many_whole_numbers_come_back_as_whole_numbers():
    prices = np.random.default_rng(0).integers(1000, size=300)
    policy = krl.fit(krl.Transitions(X, prices, -((prices - 620.0) ** 2), X), 0.0)
    assert type(policy([0.0])) is int
    assert abs(policy([0.0]) - 620) < 30
