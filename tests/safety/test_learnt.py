"""The filter on a learnt model, on plants whose safe sets are known in closed form."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernelrl as krl
from kernelrl.laws.actions import ActionSet
from kernelrl.models.posterior.draws import DRAWS, advance
from kernelrl.models.posterior.dynamics import WIDENING
from kernelrl.models.posterior.evidence import Prior, regress
from kernelrl.safety.learnt.constraints import Constraints
from kernelrl.safety.learnt.design import design
from kernelrl.safety.learnt.shield import Shield


def learnt(move, constraints, states, actions, noise=0.0):
    rng = np.random.default_rng(0)
    after = move(states, actions) + noise * rng.standard_normal(states.shape)
    names = "xyz"[: states.shape[1]]
    data = krl.Transitions(states, actions, np.zeros(len(states)), after, names=list(names))
    task = data, ActionSet.from_log(actions), Constraints.parse(constraints, names), rng
    return design(*task, earlier=design(*task))


def uniform(low, high, count=2000, seed=1):
    return np.random.default_rng(seed).uniform(low, high, (count, len(low)))


def rolled(dynamics, start, steps):
    """Return the draws' states (d, DRAWS) after holding an action."""
    draws, inputs = dynamics.draws(steps), np.tile(np.array(start, float)[:, None], DRAWS)
    for step in range(steps):
        advance(draws, step, inputs, inputs.copy(), np.empty(draws.weights.shape[1:]))
    return inputs[: len(draws.weights)]


def braking(states, actions):
    return states + 0.1 * np.column_stack([states[:, 1] + 0.05 * actions[:, 0], actions])


@pytest.fixture(scope="module")
def brake():
    return learnt(braking, "x <= 0", uniform([-5, -2], [0, 2]), uniform([-1], [1], seed=2)).shield


def test_a_wide_prior_gives_least_squares_and_its_errors():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(500, 3))
    targets = features @ [[0.5], [-0.3], [0.8]] + 0.1 * rng.normal(size=(500, 1))
    found = regress(features, targets, Prior(np.zeros(3, int), np.array([10.0])))
    weights, [squares], *_ = np.linalg.lstsq(features, targets)
    assert_allclose(found.means, weights.T, rtol=1e-5)  # The prior's pull is 2e-7.
    assert_allclose(
        found.covariances[0], squares / 497 * np.linalg.inv(features.T @ features), 1e-4
    )


def test_the_first_draw_follows_a_nonlinear_plant_and_numpy():
    def move(states, actions):
        return states + 0.1 * (np.sin(3 * states) + actions)

    dynamics = learnt(move, "x <= 1", uniform([-1], [1]), uniform([-1], [1], seed=2)).dynamics
    for start in [0.4, 0.5], [3.0, -1.0]:
        twin = start[0] + dynamics.increments(np.array([start]))[0]
        assert_allclose(rolled(dynamics, start, 1)[:, 0], twin, rtol=1e-10)
    assert_allclose(rolled(dynamics, [0.4, 0.5], 1), 0.4 + 0.1 * (np.sin(1.2) + 0.5), atol=2e-3)
    assert rolled(dynamics, [3.0, -1.0], 1).std() > 0.1  # It knows that it is far from its data.


def test_noise_builds_up_as_a_random_walk_does():
    states, actions = uniform([-5], [5]), uniform([-1], [1], seed=2)
    dynamics = learnt(np.add, "x <= 5", states, actions, noise=0.1).dynamics
    for steps in 1, 4, 16:  # The weights' uncertainty adds a little, and more with time.
        ratio = rolled(dynamics, [0, 0], steps).std() / (WIDENING * 0.1 * steps**0.5)
        assert 0.95 < ratio < 1.2


def test_the_draws_stay_on_a_circle():
    def turning(states, actions):
        angles = np.arctan2(states[:, 1], states[:, 0]) + 0.3 * actions[:, 0]
        return np.column_stack([np.cos(angles), np.sin(angles)])

    angles = uniform([-np.pi], [np.pi])
    states = np.hstack([np.cos(angles), np.sin(angles)])
    dynamics = learnt(turning, "y <= 0.9", states, uniform([-1], [1], seed=2)).dynamics
    ends = rolled(dynamics, [1, 0, 1], 30)
    assert_allclose(np.hypot(*ends), 1, atol=1e-3)
    assert_allclose(ends[:, 0], [np.cos(9), np.sin(9)], atol=0.02)


def test_it_vouches_for_the_states_that_can_brake_in_time(brake):
    states = uniform([-3, 0], [0, 1.9], 500)
    room, decided = -states[:, 0] - states[:, 1] ** 2 / 2, brake(states, np.ones((500, 1)))
    assert not decided.ok[room < -2e-3].any()  # Between samples it may dip by 1.25e-3.
    assert decided.ok[room > 0.05].all()
    assert (decided.ok == (decided.margins >= 0)).all()
    assert_allclose(decided.actions[room < 0], -1, atol=0.01)
    assert_allclose(decided.actions[room > 0.6], 1, atol=0.01)


def test_a_push_at_the_wall_ends_just_short_of_it(brake):
    states, nearest = uniform([-5, -1], [-2, 1], 20), -np.inf
    for _ in range(120):
        states = braking(states, brake(states, np.ones((20, 1))).actions)
        nearest = max(nearest, states[:, 0].max())
    assert -0.05 < states[:, 0].min() <= nearest <= 0


def test_two_inputs_are_projected_onto_the_safe_half_plane():
    def move(states, actions):
        return states + actions @ [[0.3], [0.1]]

    actions = uniform([-1, -1], [1, 1], seed=2)
    actions[:2] = [[-1, -1], [1, 1]]
    shield = learnt(move, "x <= 1", uniform([-1], [1]), actions).shield
    [found] = shield(np.array([[0.9]]), np.array([[1.0, 0.5]])).actions
    normal = np.array([0.3, 0.1])
    exact = [1.0, 0.5] - normal * (0.35 - 0.1) / (normal @ normal)
    assert found @ normal <= 0.1
    assert_allclose(found, exact, atol=0.05)  # It keeps 0.007 clear, and aims 2% further.


@pytest.mark.parametrize("levels", [[1, -1, 0], range(-20, 21)], ids=["list", "whole numbers"])
def test_discrete_actions_give_way_to_the_nearest_that_is_safe(levels):
    top, actions = max(levels), np.random.default_rng(2).choice(levels, (2000, 1))
    shield = learnt(lambda x, u: x + u / top, "x <= 0", uniform([-6], [0]), actions).shield
    decided = shield(np.array([[-2.0], [-0.54], [1.5]]), np.full((3, 1), float(top)))
    assert decided.actions[:, 0].tolist() == [top, top // 2, -top]
    assert decided.ok.tolist() == [True, True, False]


def test_an_undefined_constraint_counts_as_broken():
    constraints = Constraints.parse("sqrt(x) <= 2", ["x"])
    assert constraints.hold(np.array([[-1.0], [1.0], [9.0]])).tolist() == [False, True, False]


def test_a_copy_has_machine_code_of_its_own(brake):
    states, nominals = uniform([-1, 0], [0, 1], 20), np.ones((20, 1))
    copy = pickle.loads(pickle.dumps(brake))
    assert (copy(states, nominals).actions == brake(states, nominals).actions).all()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("pairs", lambda values: values + 99),
        ("horizons", lambda values: 10**6 * values),
        ("weights", lambda values: values[:, 1:]),
        ("gains", lambda values: values[:0]),
        ("noise", lambda values: np.nan * values),
        ("barriers", lambda values: 0 * values),
    ],
)
def test_damaged_tables_are_refused(brake, name, damage):
    header, arrays = brake.stored()
    action_set = ActionSet.from_log(uniform([-1], [1], seed=2))
    Shield.restore(header, arrays, 2, 2, action_set)
    arrays[f"shield.{name}"] = damage(arrays[f"shield.{name}"])
    with pytest.raises(ValueError, match=r"do not fit|NaN"):
        Shield.restore(header, arrays, 2, 2, action_set)
