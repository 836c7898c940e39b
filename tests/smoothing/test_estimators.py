"""Oracle: the formulas written out with dense NumPy arrays and plain value iteration."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, GroupKFold

import kernelrl as krl
from kernelrl.kernels import Exponential, Gaussian, Matern52

DISCOUNT = 0.95
K, KBAR = Exponential([0.3, 0.5]), Exponential(0.2)
FORMS = {
    "dense": {},
    "sparse": {"neighbors": (5, 3)},
    "additive": {"neighbors": (5, 3), "additive": True},
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def walk(rng, n=400):
    states = rng.uniform(-1, 1, (n, 2))
    actions = rng.choice([-1, 0, 4], n)
    ends = states + 0.05 * actions[:, None] + rng.normal(0, 0.05, (n, 2))
    return krl.Transitions(states, actions, ends[:, 0] - ends[:, 1] ** 2, ends, ends[:, 0] > 0.9)


def weights(kernel, X, Y, keep=None, axis=1):
    distances = cdist(X / kernel.width, Y / kernel.width)
    k = np.exp(-distances)
    if keep:
        k *= np.argsort(np.argsort(distances, axis, kind="stable"), axis) < keep
    full = np.flatnonzero(k.any(axis=1))  # an empty row borrows from the nearest that is not
    k = k[full[cdist(X / kernel.width, X[full] / kernel.width).argmin(axis=1)]]
    return k / k.sum(axis=1, keepdims=True)


def kbrl_formula(data, states, values, keep=None):
    targets = data.rewards + DISCOUNT * values * ~data.terminated
    taken = [data.actions == action for action in np.unique(data.actions)]
    return np.column_stack([weights(K, states, data.states[t], keep) @ targets[t] for t in taken])


def kbsf_table(data, centres, neighbors=(None, None), additive=False):
    D = weights(KBAR, data.next_states, centres, neighbors[1]) * ~data.terminated[:, None]
    models = []
    for action in np.unique(data.actions):
        t = data.actions == action
        smoother = weights(K, centres, data.states[t], neighbors[0], axis=0 if additive else 1)
        models.append((smoother @ data.rewards[t], smoother @ D[t]))
    q = np.zeros((len(centres), len(models)))
    for _ in range(600):
        q = np.column_stack([r + DISCOUNT * P @ q.max(axis=1) for r, P in models])
    return q


@pytest.mark.parametrize("neighbors", [None, 4])
def test_kbrl_matches_its_formula(rng, neighbors):
    data, queries = walk(rng, 60), rng.uniform(-1, 1, (20, 2))
    values = np.zeros(len(data))
    for _ in range(450):
        values = kbrl_formula(data, data.next_states, values, neighbors).max(axis=1)
    model = krl.KBRL(K, DISCOUNT, neighbors=neighbors).fit(data)
    assert_allclose(
        model.q_values(queries), kbrl_formula(data, queries, values, neighbors), atol=1e-7
    )
    assert model.converged_
    assert_array_equal(model.actions_, [-1, 0, 4])


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_kbsf_matches_its_formula_both_ways_of_acting(rng, form):
    data, centres, queries = walk(rng), rng.uniform(-1, 1, (40, 2)), rng.uniform(-1, 1, (20, 2))
    mu, mu_bar = form.get("neighbors", (None, None))
    table = kbsf_table(data, centres, **form)
    model = krl.KBSF(centres, K, KBAR, DISCOUNT, **form).fit(data)
    assert_allclose(
        model.q_values(queries), weights(KBAR, queries, centres, mu_bar) @ table, atol=1e-7
    )
    values = (weights(KBAR, data.next_states, centres, mu_bar) @ table).max(axis=1)
    model.set_params(act="samples").fit(data)
    assert_allclose(model.q_values(queries), kbrl_formula(data, queries, values, mu), atol=1e-7)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("kernel", [K, Gaussian(1e-3)], ids=["wide", "underflowing"])
def test_chunking_changes_nothing(rng, form, kernel):
    data, centres = walk(rng), rng.uniform(-1, 1, (40, 2)).round(1)
    data.states[:] = data.states.round(1)  # many ties
    data = data[np.argsort(-data.actions, kind="stable")]  # two actions appear late
    batch = krl.KBSF(centres, kernel, KBAR, DISCOUNT, **form).fit(data)
    model = clone(batch)
    for rows in np.split(np.arange(len(data)), [1, 3, 50, 51, 300]):
        model.partial_fit(data[rows], solve=len(rows) > 1)
    assert_allclose(model.q_, batch.q_, atol=1e-8)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_growth_covers_the_end_states_in_bounded_memory(rng, form):
    model = krl.KBSF([[0.0, 0.0]], K, KBAR, DISCOUNT, grow=2.0, **form)
    sizes = []
    for _ in range(12):
        data = walk(rng)
        sizes.append(len(pickle.dumps(model.partial_fit(data))))
        gaps = cdist(data.next_states[~data.terminated], model.representatives_).min(axis=1)
        assert gaps.max() <= 2.0 * KBAR.width
    between = cdist(model.representatives_, model.representatives_)
    assert np.sort(between)[:, 1].min() > 2.0 * KBAR.width
    assert sizes[-1] < 1.5 * sizes[5]
    assert np.isfinite(model.q_).all()


@pytest.mark.parametrize("placement", ["k-means", "k-centres", "random"])
def test_placement_finds_separate_clusters_around_a_circle(rng, placement):
    angles = rng.choice([-np.pi, 0.0], 200) + rng.normal(0, 0.01, 200)
    states = (angles[:, None] + np.pi) % (2 * np.pi) - np.pi
    data = krl.Transitions(states, np.zeros(200), np.ones(200), states)
    model = krl.KBSF(8, Matern52(0.5, [2 * np.pi]), placement=placement).fit(data)
    assert model.representatives_.shape == (8, 1)
    assert set(np.cos(model.representatives_).round(2).flat) == {-1.0, 1.0}
    assert_allclose(model.q_values([[1e200]]), 1 / (1 - 0.99), rtol=1e-9)  # geometric series


def test_an_unfinished_solve_says_so(rng):
    with pytest.warns(krl.ConvergenceWarning, match="max_iter"):
        model = krl.KBSF(20, K, max_iter=1).fit(walk(rng))
    assert not model.converged_


def test_rules_hold_in_the_policy_and_in_the_plan():
    states = np.linspace(0, 1, 20)
    data = krl.Transitions(
        states, ["go", "stop"] * 10, [1, 0] * 10, states, forbid={"go": "state > -1"}
    )
    for model in krl.KBRL(Gaussian(0.2)), krl.KBSF(5, Gaussian(0.2)):
        assert model.fit(data).predict([0.5]) == "stop"
        assert_allclose(model.policy_.value([0.5]), 0.0, atol=1e-9)


def test_grid_search_rejects_a_kernel_that_blurs_everything(rng):
    data = walk(rng)
    grid = {"kernel__width": [0.15, 50.0]}
    search = GridSearchCV(krl.KBSF(60, Gaussian(), discount=0.5), grid, cv=GroupKFold(2))
    assert search.fit(data, groups=data.episodes).best_params_ == {"kernel__width": 0.15}


ESTIMATORS = {
    "KBRL": krl.KBRL(K, DISCOUNT),
    "sparse KBRL": krl.KBRL(K, DISCOUNT, neighbors=4),
    **{f"{name} KBSF": krl.KBSF(30, K, KBAR, DISCOUNT, **form) for name, form in FORMS.items()},
    "growing KBSF": krl.KBSF(3, K, KBAR, DISCOUNT, (5, 3), placement="k-centres", grow=1.0),
    "KBSF on samples": krl.KBSF(30, K, KBAR, DISCOUNT, act="samples"),
}


def altered(data, **changes):
    names = "states", "actions", "rewards", "next_states", "terminated"
    return krl.Transitions(**{name: getattr(data, name) for name in names} | changes)


@pytest.mark.parametrize("model", ESTIMATORS.values(), ids=ESTIMATORS)
class TestAwkwardData:
    """Oracles: geometric series, and the same fit on data that differ in a known way."""

    @pytest.mark.parametrize(("terminated", "value"), [(False, 2 / (1 - DISCOUNT)), (True, 2)])
    def test_one_transition(self, model, terminated, value):
        model = clone(model).fit(krl.Transitions([[0, 1]], ["go"], [2], [[1, 1]], [terminated]))
        assert_allclose(model.q_values([5.0, 5.0]), [value])
        assert model.predict([5.0, 5.0]) == "go"

    def test_one_action(self, model, rng):
        data = altered(walk(rng), actions=np.full(400, 7), rewards=np.ones(400), terminated=None)
        assert_allclose(clone(model).fit(data).q_values(data.states), 1 / (1 - DISCOUNT))

    def test_an_action_seen_once(self, model, rng):
        data = walk(rng)
        data.actions[-1], data.rewards[-1], data.terminated[-1] = 9, -3.0, True
        assert_allclose(clone(model).fit(data).q_values(data.states)[:, -1], -3.0)

    def test_rewards_of_1e9(self, model, rng):
        data = walk(rng)
        small, large = (clone(model).fit(altered(data, rewards=u * data.rewards)) for u in (1, 1e9))
        assert_allclose(large.q_values(data.states) / 1e9, small.q_values(data.states), atol=1e-7)

    def test_constant_and_duplicated_columns(self, model, rng):
        def padded(states):  # Two copies of a column, over √2, keep every distance.
            x, y = states.T
            return np.column_stack([x, y / 2**0.5, y / 2**0.5, np.full(len(x), 1e6)])

        data, model = walk(rng), clone(model).set_params(kernel=KBAR)
        wide = altered(data, states=padded(data.states), next_states=padded(data.next_states))
        expected = model.fit(data).q_values(data.states)
        assert_allclose(model.fit(wide).q_values(wide.states), expected, atol=1e-6)
