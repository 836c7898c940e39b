"""Policy iteration against Riccati's equation and other closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import solve_continuous_are, solve_continuous_lyapunov
from scipy.optimize import lsq_linear

import kernelrl as krl
from kernelrl import rkhs
from kernelrl.kernels import Gaussian
from kernelrl.models.symbolic.plant import Plant

RATE, EFFORT = 0.1, 0.1


def linear_system(A, B, noise=0.0, **settings):
    return krl.System(
        {f"x{i}": {"range": [-1, 1], "noise": noise} for i in range(len(A))},
        {f"u{i}": [-1e4, 1e4] for i in range(B.shape[1])},
        lambda x, u: x @ x + EFFORT * u @ u,
        dynamics=lambda x, u: A @ x + B @ u,
        **{"sample_time": 0.01, "discount_rate": RATE, **settings},
    )


def riccati(A, B):
    d, m = B.shape
    return solve_continuous_are(A - RATE / 2 * np.eye(d), B, np.eye(d), EFFORT * np.eye(m))


def closed_loop_costs(A, B, policy, starts):
    """Integrate the continuous closed loop by the midpoint rule, then charge the optimal tail."""

    def slopes(x):
        u = policy(x)
        return x @ A.T + u @ B.T, (x**2).sum(axis=1) + EFFORT * (u**2).sum(axis=1)

    x, total, h, steps = starts, 0, 0.01, 500
    for step in range(steps):
        rates, costs = slopes(x + h / 2 * slopes(x)[0])
        x, total = x + h * rates, total + h * np.exp(-RATE * h * (step + 0.5)) * costs
    return total + np.exp(-RATE * h * steps) * ((x @ riccati(A, B)) * x).sum(axis=1)


@pytest.mark.parametrize(
    ("d", "growth", "noise"), [(2, 0.5, 0), (4, 1.0, 0.2), (6, 0.5, 0), (10, 0.5, 0.2)]
)
def test_comes_within_one_percent_of_riccati(d, growth, noise):
    """Additive noise changes the value by a constant, and the best policy not at all."""
    rng = np.random.default_rng(1)
    A, B = rng.normal(size=(d, d)) / np.sqrt(d), rng.normal(size=(d, max(1, d // 3)))
    A += (growth - np.linalg.eigvals(A).real.max()) * np.eye(d)
    K = B.T @ solve_continuous_are(A, B, 1e-3 * np.eye(d), np.eye(B.shape[1]))
    closed = A - B @ K - RATE / 2 * np.eye(d)
    first = solve_continuous_lyapunov(closed.T, -np.eye(d) - EFFORT * K.T @ K)
    assert first.trace() > 1.3 * riccati(A, B).trace()

    result = krl.PolicyIteration().fit(linear_system(A, B, noise), lambda X: -X @ K.T)
    starts = rng.uniform(-0.5, 0.5, (10, d))
    optimal = ((starts @ riccati(A, B)) * starts).sum(axis=1)
    assert result.converged_
    far = -20 * starts @ riccati(A, B) @ B / EFFORT  # where a long transient may go
    assert np.linalg.norm(result(20 * starts) - far) < 0.1 * np.linalg.norm(far)
    assert_allclose(closed_loop_costs(A, B, result, starts).mean(), optimal.mean(), rtol=0.01)


@pytest.mark.parametrize("duration", [None, 0.15])
@pytest.mark.parametrize(
    ("evaluator", "tolerance"),
    [
        (krl.CTGP(Gaussian(2.0), noise=1e-3), 0.01),
        (krl.CTGP(Gaussian(1.0), noise=1e-3, coherence=0.99), 0.02),
        (krl.GPTD(Gaussian(2.0), noise=1e-5), 0.02),
        (rkhs.ValueEstimator(Gaussian(2.0), rkhs.SampledStep(), rkhs.ExactGP(1e-5)), 0.02),
        (krl.CTKF(Gaussian(0.7), step=0.05, passes=300), 0.25),
        (krl.DTKF(Gaussian(0.7), step=0.05, passes=300), 0.25),
    ],
)
def test_every_evaluator_approaches_the_scalar_riccati_gain(evaluator, tolerance, duration):
    A, B = np.array([[0.5]]), np.array([[1.0]])
    system, starts = linear_system(A, B, sample_time=0.005), np.linspace(-1, 1, 30)
    result = krl.PolicyIteration(evaluator, interval=0.05, duration=duration, iterations=6, tol=0)
    result.fit(system, lambda X: -X, np.random.default_rng(0).permutation(starts))
    X = np.linspace(-0.8, 0.8, 9)[:, None]
    best = -X @ riccati(A, B) / EFFORT
    assert len(result.policies_) == 7
    assert np.linalg.norm(result(X) - best) < tolerance * np.linalg.norm(best)


@pytest.mark.parametrize("duration", [None, 5])
@pytest.mark.parametrize("method", [krl.CTGP, krl.GPTD])
def test_undiscounted_run_to_a_goal(method, duration):
    """With x' = u and cost 1 + u², the best speed is 1 and the value is twice the distance."""
    states = {"x": {"range": [0, 1.2], "rate": "u"}}
    system = krl.System(states, {"u": [-3, 3]}, "1 + u**2", sample_time=0.02, goal="x >= 1")
    search = krl.PolicyIteration(method(Gaussian(2.0), noise=1e-3), samples=200, duration=duration)
    result = search.fit(system, lambda X: np.full(len(X), 0.4))
    X = np.linspace(0.3, 0.9, 4)[:, None]
    assert_allclose(result(X), 1, atol=0.05)
    assert_allclose(result.value_.predict(X), 2 * (1 - X[:, 0]), atol=0.03)


def test_barrier_keeps_every_iterate_within_the_limit():
    """The oracle is the best speed profile: least squares with an upper bound."""
    states = {"p": {"range": [-1, 1], "rate": "v"}, "v": {"range": [-1, 1], "rate": "u"}}
    task = {"sample_time": 0.02, "discount_rate": RATE, "constraints": ["v <= 0.4"]}
    system = krl.System(states, {"u": [-20, 20]}, "p**2 + v**2 + 0.1*u**2", **task)
    plant = Plant(system)

    def run(policy):
        x, fastest, total = np.array([[-1.0, 0]]), 0, 0
        for step in range(250):
            x, cost, _ = plant(x, policy(x))
            fastest, total = max(fastest, x[0, 1]), total + np.exp(-RATE * 0.02 * step) * cost[0]
        return fastest, total

    safe, free = (
        krl.PolicyIteration(barrier=barrier, iterations=4, tol=0).fit(system, lambda X: -X @ [2, 1])
        for barrier in (True, False)
    )
    speeds, costs = np.transpose([run(policy) for policy in safe.policies_])
    assert speeds.max() <= 0.4 + 1e-6 < run(free)[0]
    speed = np.eye(251, 250, -1)  # at the 251 sample times, from the last 250 of them
    mean = (speed[1:] + speed[:-1]) / 2
    terms = [0.02 * (mean.cumsum(0) - mean / 2), mean, np.sqrt(0.1) * np.diff(speed, axis=0) / 0.02]
    weights = np.tile(np.sqrt(0.02 * np.exp(-RATE * 0.02 * np.arange(0.5, 250))), 3)
    targets = weights * (np.arange(750) < 250)
    best = 2 * lsq_linear(weights[:, None] * np.vstack(terms), targets, (-np.inf, 0.4)).cost
    assert 0.999 * best < costs[-1] < 1.01 * best < costs[0]
    assert safe.policy_.step([0, 0]).status == "ok"


def test_periodic_state_matches_its_closed_form():
    """With θ' = u, no discount and cost sin²θ + u², the best control near 0 is -sin θ."""
    states = {"a": {"range": [0, "2*pi"], "periodic": True, "rate": "u"}}
    system = krl.System(states, {"u": [-9, 9]}, "sin(a)**2 + u**2", sample_time=0.01)
    near = np.linspace(-1.2, 1.2, 50) % (2 * np.pi)  # the seam is in the middle
    search = krl.PolicyIteration(krl.CTGP(Gaussian(1.5), noise=1e-4))
    result = search.fit(system, lambda X: -3 * np.sin(X), near, anchors=([0], [0]))
    X = np.array([[-7.0], [-0.5], [0.1], [1.0]])
    assert_allclose(result(X), -np.sin(X), atol=1e-3)


def test_undiscounted_value_is_anchored_at_rest():
    system = linear_system(np.eye(1), np.eye(1), discount_rate=0)
    result = krl.PolicyIteration(samples=100).fit(system, lambda X: -2 * X)
    P = solve_continuous_are(1, 1, 1, EFFORT)[0, 0]
    assert_allclose(result.value_.predict([0, 0.5]), [0, P / 4], atol=1e-3)


def test_false_solution_from_an_unstable_policy_is_reported():
    """From u = 0 the rounds settle on the negative root of Riccati's equation."""
    with pytest.warns(krl.ConvergenceWarning, match="not least at the best rest point"):
        result = krl.PolicyIteration(samples=100).fit(linear_system(np.eye(1), np.eye(1)))
    assert not result.converged_


def test_unsettled_iteration_warns_and_bad_settings_are_named():
    system = linear_system(np.eye(1), np.eye(1))
    with pytest.warns(krl.ConvergenceWarning, match="krl.solve"):
        krl.PolicyIteration(samples=50, iterations=1).fit(system, lambda X: -2 * X)
    for settings, policy, message in [
        ({"interval": 0.015}, None, "whole multiple"),
        ({"duration": 1e9}, None, "Shorten the duration"),
        ({"evaluator": "gp"}, None, "krl.CTGP"),
        ({}, [[2.0]], "must be a function"),
        ({}, lambda X: X[0], "one a row"),
    ]:
        with pytest.raises(krl.InputError, match=message):
            krl.PolicyIteration(**settings).fit(system, policy)
