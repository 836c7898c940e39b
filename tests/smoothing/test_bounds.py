"""Oracles: the supplement's definitions in dense NumPy, with an explicit absorbing state."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.special import softmax

import kernelrl as krl
from kernelrl.kernels import Exponential, Gaussian, Matern52
from kernelrl.smoothing.lemma import alpha_radius, beta_dissimilarity

ROUNDING = 1e-7  # the solvers stop within 1e-10 of values that reach 100


def samples(rng, n=60, d=2, actions=3, ending=0.0, offset=0.0):
    states, ends = rng.random((2, n, d))
    rewards = offset + np.sin(4 * ends.sum(axis=1))
    return krl.Transitions(states, np.arange(n) % actions, rewards, ends, rng.random(n) < ending)


def weights(X, Y, width):
    return softmax(-cdist(X, Y) / width, axis=1)


def optimal_q(P, r, discount):
    q = np.zeros_like(r)
    for _ in range(400):  # 0.9 ** 400 is below rounding
        q = r + discount * P @ q.max(axis=0)
    return q


def dense_mdps(data, centres, width, bar_width):
    """Return P, r, D, K and rbar, with the absorbing state last among states and centres."""
    live = ~data.terminated
    ends, n, m = data.next_states[live], live.sum(), len(centres)
    lands = np.eye(n + 1)[np.where(live, np.cumsum(live) - 1, n)]
    taken = [data.actions == action for action in np.unique(data.actions)]

    def model(points):
        rows = [weights(points, data.states[t], width) for t in taken]
        flows = [
            np.vstack([w @ lands[t], np.eye(n + 1)[n]]) for w, t in zip(rows, taken, strict=True)
        ]
        pay = [np.append(w @ data.rewards[t], 0) for w, t in zip(rows, taken, strict=True)]
        return np.array(flows), np.array(pay)

    D = np.zeros((n + 1, m + 1))
    D[:n, :m], D[n, m] = weights(ends, centres, bar_width), 1
    return *model(ends), D, *model(centres)


@pytest.mark.parametrize("ending", [0.0, 0.3])
def test_true_errors_and_equation_8_match_the_dense_twin(ending):
    rng = np.random.default_rng(0)
    data, centres = samples(rng, 300, ending=ending, offset=3.0), rng.random((9, 2))
    found = krl.error_bounds(krl.KBSF(centres, Exponential(0.2), Exponential(0.05), 0.9), data)

    P, r, D, K, rbar = dense_mdps(data, centres, 0.2, 0.05)
    counted = slice(None if ending else -1)
    errors, reward_error = abs(P - D @ K).sum(axis=2).max(axis=1), abs(r - rbar @ D.T).max()
    blur_term = np.ptp(rbar[:, counted]) * (1 - D.max(axis=1)).max()
    transition_term = np.ptp(r[:, counted]) * 0.9 / 2 * errors.max()
    gap = optimal_q(P, r, 0.9).max(axis=0) - (optimal_q(K @ D, rbar, 0.9) @ D.T).max(axis=0)
    nearest = cdist(data.next_states[~data.terminated], centres).min(axis=1)

    assert_allclose(found.d_star, nearest.max())
    assert_allclose(found.transition_errors, errors)
    assert_allclose(found.terms, [10 * reward_error, 100 * blur_term, 100 * transition_term])
    assert_allclose(found.value_bound, sum(found.terms))
    assert_allclose(found.value_error, abs(gap).max(), atol=ROUNDING)


@pytest.mark.parametrize("alpha", [1.0, 0.1, 1e-4])
def test_lemma_matches_its_definition(alpha):
    rng = np.random.default_rng(1)
    data, centres = samples(rng), rng.random((12, 2))
    found = krl.error_bounds(krl.KBSF(centres, Exponential(0.5), Exponential(0.02)), data)
    distances = cdist(data.next_states, centres)
    radius = distances.min(axis=1).max() + 0.02 * np.log(11 / alpha)
    for action, lemma in enumerate(found.lemmas_at(alpha)):
        starts = data.states[data.actions == action]
        rows = weights(data.next_states, starts, 0.5), weights(centres, starts, 0.5)
        psi = cdist(*rows, "cityblock")
        expected = (psi[distances <= radius].max() + alpha * psi.max()) / (1 + alpha)
        assert_allclose([lemma.radius, lemma.bound], [radius, expected])


@pytest.mark.parametrize("seed", range(150))
def test_true_errors_never_exceed_the_bounds(seed):
    rng = np.random.default_rng(seed)
    d, actions, m = rng.integers(1, 4), rng.integers(1, 4), rng.integers(1, 40)
    data = samples(rng, rng.integers(8, 50), d, actions, rng.choice([0, 0.3]), rng.choice([0, 5]))
    near_ends = data.next_states + 10 ** rng.uniform(-4, -1) * rng.normal(size=data.states.shape)
    centres = near_ends if seed % 2 else rng.random((m, d))
    family = [Exponential, Gaussian, Matern52][seed % 3]
    periods = [1.0] + [None] * (d - 1) if seed % 5 == 0 else None
    kernel, kbar = (family(10 ** rng.uniform(low, 0, d), periods) for low in (-1.5, -4))
    found = krl.error_bounds(krl.KBSF(centres, kernel, kbar, rng.uniform(0, 0.95)), data)

    best = np.array([lemma.bound for lemma in found.lemmas])
    assert (found.transition_errors <= best + 1e-12).all()
    assert found.value_error <= found.value_bound + ROUNDING
    assert found.value_bound <= found.lemma_value_bound + ROUNDING
    for alpha in np.geomspace(1e-12, 1, 40):
        assert (best <= [lemma.bound + 1e-7 for lemma in found.lemmas_at(alpha)]).all()


def test_lemma_covers_the_end_states_of_other_actions():
    """Action 0's own d* is 0, so the lemma as printed would bound its error by about 0."""
    data = krl.Transitions([0, 1, 0], [0, 0, 1], [0, 0, 0], [0, 0, 1])
    found = krl.error_bounds(krl.KBSF([[0.0], [3.0]], Exponential(0.1), Exponential(0.01)), data)
    assert found.d_star == pytest.approx(1)
    assert 1.9 < found.transition_errors[0] <= found.lemmas[0].bound + 1e-12


def test_equation_8_counts_the_absorbing_state():
    """Every reward is 1, so without the absorbing state's 0 each term of the bound would be 0."""
    data = krl.Transitions([0, 1], [0, 0], [1, 1], [0, 1], [False, True])
    found = krl.error_bounds(krl.KBSF([[1.0]], Exponential(0.1), discount=0.9), data)
    assert 8 < found.value_error <= found.value_bound


@pytest.mark.parametrize("ending", [0.0, 0.2])
@pytest.mark.parametrize("seed", range(3))
def test_gap_vanishes_with_d_star_and_the_width(seed, ending):
    """Proposition 1. The weights are Lipschitz, so the gap and the bounds are of order d*."""
    rng = np.random.default_rng(seed)
    data = samples(rng, ending=ending)
    offsets, rows = rng.normal(size=data.states.shape), []
    for size in (1e-4, 1e-6, 1e-8):
        model = krl.KBSF(
            data.next_states + size * offsets, Exponential(0.2), Exponential(size), 0.9
        )
        found = krl.error_bounds(model, data)
        rows.append([found.d_star, found.value_error, found.value_bound, found.lemma_value_bound])
    assert_allclose(np.divide(rows[1:], rows[:-1]), 0.01, rtol=0.5)
    assert rows[-1][-1] < 1e-4


def test_small_d_star_alone_leaves_a_gap():
    data = samples(np.random.default_rng(0))
    found = krl.error_bounds(krl.KBSF(data.next_states, Exponential(0.2), discount=0.9), data)
    assert found.d_star == 0
    assert found.value_error > 0.1


@pytest.mark.parametrize("width", [1.0, 1e-4])  # the kernel itself underflows at the second
def test_alpha_radius_matches_closed_forms(width):
    pair, fall = ([0, 0], [3, 4]), -np.log(0.2)
    assert_allclose(alpha_radius(Exponential(width), *pair, 0.2), 5 + width * fall, rtol=1e-13)
    expected = np.sqrt(25 + 2 * width**2 * fall)
    assert_allclose(alpha_radius(Gaussian(width), *pair, 0.2), expected, rtol=1e-13)
    assert_allclose(alpha_radius(Matern52(width), *pair, 1), 5)


def test_beta_dissimilarity_of_two_samples():
    """The weights at the two samples are (p, 1 - p) and (1 - p, p), with p = 1 / (1 + 1 / e)."""
    assert_allclose(beta_dissimilarity(Exponential(1), [0, 1], 0, 1, 1.0), 2 * np.tanh(0.5))
    assert beta_dissimilarity(Exponential(1), [0, 1], 0, 1, 0.99) == 0


def test_a_fitted_model_lends_its_representatives():
    data = samples(np.random.default_rng(0))
    model = krl.KBSF(5, Exponential(0.2)).fit(data[:30])
    before = model.q_.copy()
    nearest = cdist(data.next_states, model.representatives_).min(axis=1)
    assert_allclose(krl.error_bounds(model, data).d_star, nearest.max())
    assert (model.q_ == before).all()


def test_refuses_what_the_theory_or_the_limits_exclude():
    rng, kernel = np.random.default_rng(0), Exponential(0.2)
    for model, data, message in [
        (krl.KBSF(5, kernel, neighbors=(3, 2)), samples(rng), "dense KBSF"),
        (krl.KBRL(kernel), samples(rng), "dense KBSF"),
        (krl.KBSF(5, kernel), samples(rng, ending=1), "terminated"),
        (krl.KBSF(5, kernel), samples(rng, 20_001), "at most 20,000"),
        (krl.KBSF(rng.random((1001, 2)), kernel), samples(rng, 10_000), "pairs"),
    ]:
        with pytest.raises(krl.InputError, match=message):
            krl.error_bounds(model, data)
    with pytest.raises(krl.InputError, match="alpha"):
        alpha_radius(kernel, 0, 1, 0)
    with pytest.raises(krl.InputError, match="beta"):
        beta_dissimilarity(kernel, [0, 1], 0, 1, -1)
