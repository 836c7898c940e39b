"""CTGP against SymPy's derivatives of the kernels as the user would write them."""

from functools import cache

import mpmath
import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

import kernelrl as krl
from kernelrl.kernels import Exponential, Gaussian, Matern52

WIDTHS, RATE, NOISE = [0.8, 1.3], 0.3, 0.1


@cache
def symbolic_derivatives(kind, period):
    """Return a function from z = x - y to the kernel's derivatives, keyed by their orders."""
    z = sp.symbols("z0 z1", real=True)
    chord = period / sp.pi * sp.sin(sp.pi * z[0] / period) if period else z[0]
    q = (chord / WIDTHS[0]) ** 2 + (z[1] / WIDTHS[1]) ** 2
    r = sp.Symbol("r", positive=True)  # √q, kept whole so that the expressions stay short
    a = sp.sqrt(5) * r
    table = {(0, 0): sp.exp(-(r**2) / 2) if kind is Gaussian else (1 + a + a**2 / 3) * sp.exp(-a)}
    for i, j in [order for order in np.ndindex(5, 5) if 0 < sum(order) <= 4]:
        before, by = (table[i, j - 1], z[1]) if j else (table[i - 1, j], z[0])
        table[i, j] = before.diff(by) + before.diff(r) * q.diff(by) / (2 * r)
    function = sp.lambdify([*z, r], list(table.values()), "mpmath", cse=True)
    distance = sp.lambdify(z, sp.sqrt(q), "mpmath")

    def at(gap):
        with mpmath.workdps(100):  # Matérn's terms cancel near 0, where we take the limit
            point = [mpmath.mpf(value) + mpmath.mpf("1e-15") for value in gap]
            return dict(zip(table, map(float, function(*point, distance(*point))), strict=True))

    return at


def generator(h, A):
    """Return U's coefficient for each partial derivative."""
    first = {(1, 0): -h[0], (0, 1): -h[1]}
    return {(0, 0): RATE, **first, (2, 0): -A[0, 0] / 2, (1, 1): -A[0, 1], (0, 2): -A[1, 1] / 2}


def covariance(derivatives, left, right):
    """Apply lists of (point, operator) to the kernel's two arguments."""
    matrix = np.zeros((len(left), len(right)))
    for m, n in np.ndindex(matrix.shape):
        (x, first), (y, second) = left[m], right[n]
        k = derivatives(x - y)
        for (i, j), a in first.items():
            for (p, q), b in second.items():
                matrix[m, n] += a * b * (-1) ** (p + q) * k[i + p, j + q]
    return matrix


def dynamics(rng, n, noisy=True):
    eta = rng.normal(size=(n, 2, 2)) * 0.6 * noisy
    return rng.uniform(-2, 2, (n, 2)), rng.normal(size=(n, 2)), eta @ eta.mT


@pytest.mark.parametrize("noisy", [True, False])
@pytest.mark.parametrize("period", [None, 3])
@pytest.mark.parametrize("kind", [Gaussian, Matern52])
def test_posterior_matches_symbolic_differentiation(kind, period, noisy):
    rng = np.random.default_rng(0)
    (X, H, A), (Q, HQ, AQ) = dynamics(rng, 7, noisy), dynamics(rng, 3, noisy)
    Q[0] = X[0]  # where Matérn's third and fourth radial derivatives are infinite
    costs, goal = rng.normal(size=7), np.array([0.3, -0.2])
    model = krl.CTGP(kernel=kind(WIDTHS, [period, None]), discount_rate=RATE, noise=NOISE)
    model.fit(X, costs, drift=H, covariance=A if noisy else None, anchors=([goal], [0.7]))

    k = symbolic_derivatives(kind, period)
    data = [(goal, {(0, 0): 1})] + [(x, generator(h, a)) for x, h, a in zip(X, H, A, strict=True)]
    G, y = covariance(k, data, data) + np.diag([0] + 7 * [NOISE**2]), np.r_[0.7, costs]

    def posterior(operators):
        queries = list(zip(Q, operators, strict=True))
        K = covariance(k, queries, data)
        variances = np.diag(covariance(k, queries, queries) - K @ np.linalg.solve(G, K.T))
        return K @ np.linalg.solve(G, y), np.sqrt(variances)

    close = {"rtol": 0, "atol": 1e-9}  # rounding, amplified by G's condition number
    assert_allclose(model.predict(Q, return_std=True), posterior(3 * [{(0, 0): 1}]), **close)
    slopes = [posterior(3 * [{order: 1}])[0] for order in [(1, 0), (0, 1)]]
    assert_allclose(model.gradient(Q).T, slopes, **close)
    predicted = model.predict_cost(Q, drift=HQ, covariance=AQ, return_std=True)
    assert_allclose(predicted, posterior(list(map(generator, HQ, AQ))), **close)
    assert_allclose(model.log_marginal_likelihood_, multivariate_normal(cov=G).logpdf(y), **close)


def test_five_dimensions_match_the_gaussian_closed_form():
    """The oracle is κ = k [p_x p_y + ...], the Gaussian's own formula, in dense NumPy."""
    rng = np.random.default_rng(1)
    n, d = 150, 5  # several packs, and a part of one
    X, H, eta = rng.normal(size=(n, d)), rng.normal(size=(n, d)), rng.normal(size=(n, d, d)) / 3
    widths, costs = rng.uniform(1, 2, d), rng.normal(size=n)
    z, h, A = (X[:, None] - X) / widths, H / widths, eta @ eta.mT / np.outer(widths, widths)
    Az, k = np.einsum("iab,ijb->ija", A, z), np.exp(-0.5 * (z**2).sum(axis=2))
    p = (
        RATE
        + np.einsum("ija,ia->ij", z, h)
        - ((z * Az).sum(2) - np.einsum("iaa->i", A)[:, None]) / 2
    )
    hAz = np.einsum("ja,ija->ij", h, Az)
    rest = (
        h @ h.T
        - hAz
        - hAz.T
        + np.einsum("ija,jia->ij", Az, Az)
        + np.einsum("iab,jab->ij", A, A) / 2
    )
    weights = np.linalg.solve(k * (p * p.T + rest) + NOISE**2 * np.eye(n), costs)
    model = krl.CTGP(Gaussian(widths), RATE, NOISE).fit(X, costs, drift=H, covariance=eta @ eta.mT)
    assert_allclose(model.predict(X), (k * p.T) @ weights, rtol=0, atol=1e-9)


def test_ornstein_uhlenbeck_value_has_its_closed_form():
    """For dx = -x dt + σ dw and cost x², V = (x² + σ² / β) / (β + 2)."""
    X = np.linspace(-3, 3, 60)
    model = krl.CTGP(Gaussian(3.0), RATE, 1e-5).fit(X, X**2, drift=-X, covariance=[[0.25]])
    Q = np.linspace(-2, 2, 9)
    assert_allclose(model.predict(Q), (Q**2 + 0.25 / RATE) / (RATE + 2), atol=1e-3)


@pytest.mark.parametrize("coherence", [None, 0.99])
def test_undiscounted_trajectory_that_settles_without_noise(coherence):
    """Along x' = -x with cost x², V = x² / 2. Samples pile up at rest, where U = 0."""
    path = np.exp(-np.arange(0, 60, 0.1))
    X = np.r_[path, -path, np.zeros(20)]
    model = krl.CTGP(Gaussian(1.0), 0.0, 0.0, coherence=coherence)
    model.fit(X, X**2, drift=-X, anchors=([0.0], [0.0]))
    Q = np.linspace(-1, 1, 11)
    values, deviations = model.predict(Q, return_std=True)
    assert_allclose(values, Q**2 / 2, atol=1e-3)
    assert (deviations >= 0).all()


def test_rough_kernel_is_refused():
    X = np.linspace(0, 1, 5)
    for method in krl.CTGP, krl.CTKF:
        with pytest.raises(krl.InputError, match=r"not smooth enough.*Matern52"):
            method(Exponential(1.0)).fit(X, X, drift=-X)
    model = krl.GPTD(Exponential(1.0)).fit(X, X, next_states=X / 2)
    assert np.isfinite(model.predict(X)).all()
    with pytest.raises(krl.InputError, match="not smooth enough for a gradient"):
        model.gradient(X)
