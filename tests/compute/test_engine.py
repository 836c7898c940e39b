"""Oracles: SciPy's distances, NumPy's sort, and linear programming for the MDP."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog
from scipy.spatial.distance import cdist
from scipy.special import softmax

import kernelrl as krl
from kernelrl.compute import sieve
from kernelrl.compute.mdp import solve_mdp
from kernelrl.compute.neighbors import Neighbors
from kernelrl.compute.sweeps import SparseRows
from kernelrl.kernels import Exponential, Gaussian, Matern52

PROFILES = {
    Gaussian: lambda r: np.exp(-(r**2) / 2),
    Exponential: lambda r: np.exp(-r),
    Matern52: lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r),
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("kind", PROFILES)
@pytest.mark.parametrize(("n", "m", "d"), [(1, 1, 1), (7, 33, 3), (900, 2500, 5)])
def test_matrix_and_product_match_the_closed_form(rng, kind, n, m, d):
    X, Y, weights = rng.normal(size=(n, d)), rng.normal(size=(m, d)), rng.normal(size=(m, 2))
    width = rng.uniform(0.3, 2, d)
    expected = PROFILES[kind](cdist(X / width, Y / width))
    assert_allclose(kind(width)(X, Y), expected, rtol=1e-12, atol=1e-290)
    assert_allclose(kind(width).apply(X, Y, weights), expected @ weights, atol=1e-12)


def test_a_periodic_dimension_uses_the_chord(rng):
    X, Y = rng.uniform(-720, 720, (2, 30, 2))
    chord = 360 / np.pi * np.sin(np.pi * (X[:, :1] - Y[:, 0]) / 360)
    expected = np.exp(-((chord / 50) ** 2 + ((X[:, 1:] - Y[:, 1]) / 900) ** 2) / 2)
    assert_allclose(Gaussian([50, 900], periods=[360, None])(X, Y), expected, rtol=1e-11)


def test_normalised_weights_stay_finite_far_away(rng):
    Y, values = rng.normal(size=(50, 2)), rng.normal(size=50)
    X = np.array([[100.0, 0.0], [0.0, -3000.0]])
    expected = softmax(-cdist(X, Y, "sqeuclidean") / 2, axis=1) @ values
    assert_allclose(Gaussian(1).apply(X, Y, values, normalize=True), expected, rtol=1e-7)
    for kind in PROFILES:
        assert_allclose(kind(1e-9).apply([[1e308, -1e308]], Y, np.ones(50), normalize=True), 1)


@pytest.mark.parametrize("m", [1, 31, 33, 1025, 40_000])
@pytest.mark.parametrize("k", [1, 8, 40])
@pytest.mark.parametrize("decimals", [0, 9], ids=["ties", "distinct"])
def test_neighbours_match_a_stable_sort(rng, m, k, decimals):
    points, queries = (rng.normal(0, 2, (n, 3)).round(decimals) for n in (m, 15))
    squared = cdist(queries, points, "sqeuclidean")
    found, indices = Neighbors(points).query(queries, k)
    assert_array_equal(indices, np.argsort(squared, kind="stable")[:, :k])
    assert_allclose(found, np.sort(squared)[:, :k])


@pytest.mark.parametrize(("queries", "d"), [(1, 1), (1100, 3), (300, 20)])
@pytest.mark.parametrize("decimals", [0, 1, 9])
def test_the_sieve_finds_exactly_what_the_index_does(rng, queries, d, decimals):
    points, asked = (rng.standard_t(3, (n, d)).round(decimals) for n in (45_001, queries))
    points[:, 0].sort()  # as in a log that drifts
    asked[0] = 1e100
    assert_array_equal(sieve.nearest(points, asked, 5), Neighbors(points).query(asked, 5))


@pytest.mark.parametrize("discount", [0.0, 0.9, 0.999])
@pytest.mark.parametrize("unit", [1.0, 1e9])
def test_mdp_values_are_within_their_bound_of_the_linear_program(rng, discount, unit):
    columns, shares = rng.integers(0, 60, (180, 2)), rng.dirichlet([1, 1, 0.01], 180)[:, :2]
    dense, rewards = np.zeros((180, 60)), rng.normal(size=(60, 3))
    np.add.at(dense, (np.arange(180)[:, None], columns), shares)
    slack = discount * dense - np.repeat(np.eye(60), 3, axis=0)
    exact = linprog(np.ones(60), slack, -rewards.ravel(), bounds=(None, None)).x
    for matrix in dense, SparseRows.regular(columns, shares):
        for tol in 1e-2, 1e-10:
            solution = solve_mdp(matrix, unit * rewards, discount, tol=tol)
            assert solution.converged
            assert np.abs(solution.values / unit - exact).max() <= solution.bound / unit + 1e-7


def large_sum(seed):
    X = np.random.default_rng(seed).normal(size=(2000, 3))
    return Gaussian(1).apply(X, X, X[:, 0])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_and_forked_children_get_the_same_answers():
    expected = [large_sum(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        assert_array_equal(list(threads.map(large_sum, range(4))), expected)
    with multiprocessing.get_context("fork").Pool(2) as children:
        assert_array_equal(children.map_async(large_sum, range(4)).get(60), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Gaussian(0), "positive"),
        (lambda: Gaussian([1, 2])([[1, 2, 3]]), "3 dimensions"),
        (lambda: Gaussian(1)([[np.nan]]), "NaN at row 0"),
        (lambda: Gaussian(1).apply([[1]], [[1]], [1, 2]), "Lengths differ"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(krl.InputError, match=message):
        call()
