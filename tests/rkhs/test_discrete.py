"""The discrete-time methods against dense NumPy versions of their equations, and finite MDPs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from scipy.spatial.distance import cdist

import kernelrl as krl
from kernelrl.kernels import Gaussian

WIDTH, DISCOUNT, NOISE = 0.7, 0.9, 0.2
CLOSE = {"rtol": 0, "atol": 1e-9}  # rounding only


def k(X, Y):
    return np.exp(-cdist(X, Y, "sqeuclidean") / (2 * WIDTH**2))


def differences(n):
    """H of equation E.16."""
    return np.eye(n, n + 1) - DISCOUNT * np.eye(n, n + 1, 1)


def gptd(path, costs, H, covariance, queries):
    """Equations E.14 and E.15."""
    K, inverse = k(queries, path) @ H.T, np.linalg.inv(H @ k(path, path) @ H.T + covariance)
    return K @ inverse @ costs, np.sqrt(1 - np.diag(K @ inverse @ K.T))


@pytest.fixture
def walk():
    rng = np.random.default_rng(0)
    return rng.normal(size=(41, 2)), rng.normal(size=40), rng.normal(size=(9, 2))


@pytest.mark.parametrize("kind", ["one", "each", "matrix"])
def test_gptd_matches_e14_to_e16(walk, kind):
    path, costs, queries = walk
    root = np.random.default_rng(1).normal(size=(40, 40)) / 20
    noise, covariance = {
        "one": (NOISE, NOISE**2 * np.eye(40)),
        "each": (abs(root[0]), np.diag(root[0] ** 2)),
        "matrix": (root @ root.T, root @ root.T),
    }[kind]
    model = krl.GPTD(Gaussian(WIDTH), DISCOUNT, noise).fit(path[:-1], costs, next_states=path[1:])
    expected = gptd(path, costs, differences(40), covariance, queries)
    assert_allclose(model.predict(queries, return_std=True), expected, **CLOSE)


@pytest.mark.parametrize("batches", [1, 3])
def test_episodes_select_correlated_noise(walk, batches):
    path, costs, queries = walk
    rows = np.r_[0:15, 16:40]  # the first episode terminates, and the second is cut short
    H = block_diag(differences(15), differences(24))
    H[14, 15] = 0
    model = krl.GPTD(Gaussian(WIDTH), DISCOUNT, NOISE)
    for part in np.array_split(rows, batches):
        labels, ended = np.where(part < 15, "b", "a"), part == 14
        model.partial_fit(
            path[part], costs[part], next_states=path[part + 1], terminated=ended, episodes=labels
        )
    expected = gptd(path, costs[rows], H, NOISE**2 * H @ H.T, queries)
    assert_allclose(model.predict(queries, return_std=True), expected, **CLOSE)


@pytest.mark.parametrize("order", [np.arange(40), np.arange(40).reshape(2, 20).T.ravel()])
def test_full_dictionary_is_exact_and_episodes_may_interleave(walk, order):
    path, costs, queries = walk
    exact, sparse = (
        krl.GPTD(Gaussian(WIDTH), DISCOUNT, NOISE, amplitude=3, coherence=c) for c in (None, 1)
    )
    for model, rows in (exact, np.arange(40)), (sparse, order):
        steps = {"next_states": path[rows + 1], "episodes": rows // 20}
        model.fit(path[rows], costs[rows], **steps, anchors=([5, 5], 1))
    close = {"rtol": 1e-6, "atol": 1e-6}  # the dictionary's jitter
    assert_allclose(sparse.predict(queries, True), exact.predict(queries, True), **close)
    assert_allclose(sparse.log_marginal_likelihood_, exact.log_marginal_likelihood_, **close)


def test_residual_gradient_matches_e12():
    rng = np.random.default_rng(2)
    path, costs = rng.normal(size=(301, 2)), rng.normal(size=300)
    weights, K = np.zeros(301), k(path, path)
    for count, n in enumerate(2 * list(range(300))):
        error = K[n] @ weights - DISCOUNT * K[n + 1] @ weights - costs[n]
        weights[n : n + 2] -= 0.4 / (1 + 0.01 * count) * error * np.array([1, -DISCOUNT])
    model = krl.ResidualGradient(Gaussian(WIDTH), DISCOUNT, step=0.4, decay=0.01, passes=2)
    model.fit(path[:-1], costs, next_states=path[1:])
    assert_allclose(model.predict(path), K @ weights, **CLOSE)


def test_overshooting_step_is_reported(walk):
    path, costs, _ = walk
    with pytest.warns(krl.ConvergenceWarning, match="lower step"):
        krl.ResidualGradient(Gaussian(WIDTH), step=3).fit(path[:-1], costs, next_states=path[1:])


def test_dtkf_matches_a_loop_over_samples():
    rng = np.random.default_rng(3)
    path, costs, H = rng.normal(size=(601, 2)), rng.normal(size=600), differences(600)
    kappa = H @ k(path, path) @ H.T
    cosines = abs(kappa) / np.sqrt(np.outer(kappa.diagonal(), kappa.diagonal()))
    members, c = [], np.zeros(0)
    for n in range(600):
        if (cosines[n, members] <= 0.7).all():
            members, c = [*members, n], np.r_[c, 0]
        row = kappa[n, members]
        c += 0.4 * (costs[n] - row @ c) * row / (row @ row + 1e-6)
    model = krl.DTKF(Gaussian(WIDTH), DISCOUNT, step=0.4, coherence=0.7)
    model.fit(path[:-1], costs, next_states=path[1:])
    assert 20 < len(model.coef_) == len(members) < 300
    assert_allclose(model.predict(path), k(path, path) @ H[members].T @ c, **CLOSE)


def test_random_transitions_need_episodes_or_an_embedding():
    """The oracle is (I - γP)⁻¹ r for a three-state chain."""
    rng = np.random.default_rng(4)
    P, r = np.array([[0.6, 0.3, 0.1], [0.2, 0.6, 0.2], [0.1, 0.3, 0.6]]), np.array([0.0, 1, 3])
    path = [0]
    for _ in range(1200):
        path.append(rng.choice(3, p=P[path[-1]]))
    states, successors = np.array(path[:-1]), np.array(path[1:])
    truth = np.linalg.solve(np.eye(3) - 0.8 * P, r)

    def error(method, **labels):
        model = method(Gaussian(0.1), 0.8, 1.0, amplitude=10, coherence=0.99)
        model.fit(states, r[states], next_states=successors, **labels)
        return abs(model.predict([0, 1, 2]) - truth).max()

    assert error(krl.GPTD) > 1.2
    assert error(krl.GPTD, episodes=np.zeros(1200)) < 0.5  # sampling error
    assert error(krl.EmbeddedMDP) < 0.5


@pytest.mark.parametrize("contraction", [True, False])
def test_embedded_mdp_matches_its_linear_system(walk, contraction):
    path, costs, queries = walk
    X, ended = path[:-1], np.arange(40) % 7 == 0
    weights = k(X, X) @ np.linalg.inv(k(X, X) + 0.3 * np.eye(40))
    if contraction:
        weights /= abs(weights).sum(axis=1, keepdims=True)
    else:  # ordinary kriging, whose multiplier makes the weights sum to 1
        bordered = np.block([[k(X, X) + 0.3 * np.eye(40), np.ones((40, 1))], [np.ones(40), 0]])
        weights = np.linalg.solve(bordered, np.vstack([k(X, X), np.ones(40)]))[:-1].T
    H = np.eye(40, 41) - DISCOUNT * (weights * ~ended) @ np.eye(40, 41, 1)
    model = krl.EmbeddedMDP(Gaussian(WIDTH), DISCOUNT, NOISE, ridge=0.3, contraction=contraction)
    model.fit(X, costs, next_states=path[1:], terminated=ended)
    expected = gptd(path, costs, H, NOISE**2 * np.eye(40), queries)
    assert_allclose(model.predict(queries, return_std=True), expected, **CLOSE)
    assert_allclose(model.predict_cost(X), H @ model.predict(path), **CLOSE)
