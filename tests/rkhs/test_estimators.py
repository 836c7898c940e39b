"""What every pair of an operator and a learner promises. The oracle is a scalar linear system."""

import pickle
from functools import partial

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

import kernelrl as krl
from kernelrl import rkhs
from kernelrl.kernels import Gaussian, Matern52

METHODS = [krl.CTGP, krl.CTKF, krl.GPTD, krl.DTKF, krl.ResidualGradient, krl.EmbeddedMDP]


def samples(model, n=120, d=2, seed=0):
    """Return states, costs |x|² and the dynamics x' = -x or x⁺ = x / 2."""
    X = np.random.default_rng(seed).uniform(-1, 1, (n, d))
    name = model.operator.dynamics[0]
    return X, (X**2).sum(axis=1), {name: -X if name == "drift" else X / 2}


def fitted(model, **size):
    X, costs, dynamics = samples(model, **size)
    return model.fit(X, costs, **dynamics)


@pytest.mark.parametrize(
    "learner",
    [
        rkhs.ExactGP(0.01),
        rkhs.SparseGP(0.01, coherence=0.98),
        rkhs.NormalizedLMS(passes=100),
        rkhs.GradientDescent(0.1, passes=100),
    ],
    ids=lambda learner: type(learner).__name__,
)
@pytest.mark.parametrize(
    ("operator", "factor"),
    [
        (rkhs.Generator(0.5), 1 / (0.5 + 2)),
        (rkhs.SampledStep(0.5), 1 / (1 - 0.5 / 4)),
        (rkhs.MeanEmbedding(0.5, 1e-3), 1 / (1 - 0.5 / 4)),
    ],
)
def test_every_pair_finds_the_quadratic_value(operator, factor, learner):
    model = fitted(rkhs.ValueEstimator(Gaussian(0.5), operator, learner), d=1)
    queries = np.linspace(-0.9, 0.9, 7)
    assert_allclose(
        model.predict(queries), factor * queries**2, atol=0.04
    )  # filters converge slowly


@pytest.mark.parametrize("method", METHODS)
def test_gradient_matches_central_differences(method):
    model = fitted(method(Matern52([0.8, 1.1], periods=[None, 4])))
    Q, h = np.random.default_rng(1).normal(size=(5, 2)), 1e-5
    slopes = [
        (model.predict(Q + step) - model.predict(Q - step)) / (2 * h) for step in h * np.eye(2)
    ]
    assert_allclose(model.gradient(Q).T, slopes, atol=1e-7)


@pytest.mark.parametrize("method", METHODS)
def test_batches_add_up_and_fit_starts_afresh(method):
    whole = fitted(fitted(method(Gaussian(0.7)), seed=5))
    streamed = clone(whole)
    X, costs, dynamics = samples(whole)
    for rows in np.split(np.arange(len(X)), [1, 50, 51]):
        streamed.partial_fit(X[rows], costs[rows], **{k: v[rows] for k, v in dynamics.items()})
    assert_allclose(streamed.predict(X), whole.predict(X), atol=1e-8)


def test_sparse_stream_stays_small_and_accurate():
    model = krl.CTGP(Gaussian(0.7), 0.5, 0.01, coherence=0.95)
    for seed in range(10):
        X, costs, dynamics = samples(model, n=1500, seed=seed)
        model.partial_fit(X, costs, **dynamics)
    assert len(model.coef_) < 200
    assert_allclose(model.predict(X), costs / 2.5, atol=0.01)


@pytest.mark.parametrize("method", METHODS)
def test_shapes_copies_and_far_queries(method):
    model = method()
    with pytest.raises(NotFittedError):
        model.predict([0, 0])
    X, costs, dynamics = samples(model)
    model.fit(X, costs, **dynamics)
    state, first = X[0].copy(), {name: value[0].copy() for name, value in dynamics.items()}
    value, cost = model.predict(X)[0], model.predict_cost(X, **dynamics)[0]
    for array in X, costs, *dynamics.values():
        array[:] = 0
    assert pickle.loads(pickle.dumps(model)).predict(state) == value
    assert model.predict_cost(state, **first) == pytest.approx(cost)
    assert model.gradient(state).shape == (2,)
    assert model.predict(np.empty((0, 2))).shape == (0,)
    assert model.predict([1e200, 0]) == 0 and not model.gradient([1e200, 0]).any()


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("method", [krl.CTGP, krl.CTKF, krl.GPTD, krl.ResidualGradient])
def test_grid_search_finds_the_sensible_width(method, routing):
    model = method(Gaussian(1.0))
    X, costs, dynamics = samples(model, n=240)
    with sklearn.config_context(enable_metadata_routing=routing):
        search = GridSearchCV(model, {"kernel__width": [0.01, 0.6, 100]}, cv=3, error_score="raise")
        search.fit(X, costs, **dynamics, anchors=([[0, 0]], [0]))
    assert search.best_params_ == {"kernel__width": 0.6}
    assert search.best_score_ > 0.7 and model.kernel.width == 1


@pytest.mark.parametrize("method", [krl.CTGP, krl.GPTD])
def test_score_interpolates_linear_dynamics_exactly(method):
    model = fitted(method(Gaussian(0.3)))
    X, costs, dynamics = samples(model, seed=1)
    assert model.score(X, costs) == pytest.approx(model.score(X, costs, **dynamics))


@pytest.mark.parametrize("guess", [0.05, 20])
def test_marginal_likelihood_recovers_the_prior_that_drew_the_data(guess):
    rng = np.random.default_rng(0)
    X, successors = rng.uniform(-3, 3, (2, 200, 2))
    prior = 5**2 * Gaussian([0.7, 2.0])(np.r_[X, successors]) + 1e-8 * np.eye(400)
    V = np.linalg.cholesky(prior) @ rng.normal(size=400)
    costs = V[:200] - 0.9 * V[200:] + 0.3 * rng.normal(size=200)
    model = krl.GPTD(Gaussian([guess, guess]), 0.9, tune=True).fit(X, costs, next_states=successors)
    assert_allclose([*model.kernel_.width, model.noise_], [0.7, 2.0, 0.3], rtol=0.2)
    truth = krl.GPTD(Gaussian([0.7, 2.0]), 0.9, 0.3, amplitude=5)
    truth.fit(X, costs, next_states=successors)
    assert model.log_marginal_likelihood_ >= truth.log_marginal_likelihood_


X = np.linspace(0, 1, 8).reshape(4, 2)


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (krl.CTGP(), {}, "needs drift"),
        (krl.CTGP(), {"drfit": X}, "Did you mean 'drift'"),
        (krl.CTGP(), {"drift": X[:3]}, "drift has 3"),
        (krl.CTGP(), {"drift": X * np.nan}, "NaN"),
        (krl.CTGP(), {"drift": X, "covariance": X}, r"shape \(4, 2, 2\)"),
        (krl.CTGP(), {"drift": X, "covariance": [[1, 2], [2, 1]]}, "semidefinite"),
        (krl.CTGP(), {"drift": X, "covariance": [[1, 0], [0.5, 1]]}, "symmetric"),
        (krl.CTGP(), {"drift": X, "anchors": (X, [1, 2])}, "4 states, but 2 values"),
        (krl.CTGP(discount_rate=-1), {"drift": X}, "discount_rate"),
        (krl.CTGP(kernel="rbf"), {"drift": X}, "krl.kernels"),
        (krl.CTGP(noise=-1), {"drift": X}, "negative"),
        (krl.CTGP(noise=np.eye(3)), {"drift": X}, r"shape \(4, 4\)"),
        (krl.CTGP(noise=9 - 9 * np.eye(4)), {"drift": X}, "positive definite"),
        (krl.CTKF(step=2), {"drift": X}, "below 2"),
        (krl.GPTD(discount=1.1), {"next_states": X}, "at most 1"),
        (krl.GPTD(), {"next_states": X, "terminated": [0, 1, 2, 0]}, "true or false"),
        (krl.GPTD(), {"next_states": X, "episodes": [0]}, "one label for each"),
        (krl.GPTD(noise=np.eye(4)), {"next_states": X, "episodes": [0] * 4}, "one standard"),
    ],
)
def test_bad_input_is_named(model, keywords, message):
    with pytest.raises(krl.InputError, match=message):
        model.fit(X, X[:, 0], **keywords)


@pytest.mark.parametrize(
    ("model", "n", "remedy"),
    [
        (krl.CTGP(), 10_001, "coherence=0.95"),
        (krl.EmbeddedMDP(), 4_001, "GPTD"),
        (krl.ResidualGradient(), 100_001, "DTKF"),
        (krl.CTKF(Gaussian(1e-4)), 50_000, "widen the kernel"),
    ],
)
def test_size_limits_name_the_alternative_and_keep_the_fit(model, n, remedy):
    before = fitted(model).predict(X)
    states, costs, dynamics = samples(model, n=n)
    with pytest.raises(krl.InputError, match=remedy):
        model.partial_fit(states, costs, **dynamics)
    assert_allclose(model.predict(X), before, rtol=0)


@pytest.mark.parametrize("method", [*METHODS, partial(krl.CTGP, coherence=0.9)])
def test_units_and_the_order_of_states_change_only_rounding(method):
    """The default kernel follows the states' spread, so it needs no new settings."""
    units, order = np.array([1e-6, 1.0, 1e7]), [2, 0, 1]
    X, costs, dynamics = samples(method(), d=3)
    changed = {name: (value * units)[:, order] for name, value in dynamics.items()}
    if "drift" in dynamics:
        A = 0.05 * (np.eye(3) + 0.5)
        dynamics["covariance"] = A
        changed["covariance"] = (A * np.outer(units, units))[order][:, order]
    plain, queries = method().fit(X, costs, **dynamics), 0.9 * X[:20]
    other = method().fit((X * units)[:, order], costs, **changed)
    moved = (queries * units)[:, order]
    assert_allclose(other.predict(moved), plain.predict(queries), atol=1e-8)
    assert_allclose(
        other.gradient(moved) * units[order], plain.gradient(queries)[:, order], atol=1e-8
    )


def test_a_prior_mean_holds_where_later_samples_do_not_reach():
    """For x' = -x at a cost of x², V = x² / (β + 2). A prior that solves it is left as it is."""
    x = np.linspace(-2, 2, 41)[:, None]
    first = krl.CTGP(Gaussian(1.0), 0.5, noise=1e-4).fit(x, x**2, drift=-x)
    near = x[18:23]
    second = krl.CTGP(Gaussian(0.2), 0.5).fit(near, near**2, drift=-near, prior=first)
    assert_allclose(second.predict(x), x[:, 0] ** 2 / 2.5, atol=1e-3)
    assert_allclose(second.gradient(x), x / 1.25, atol=1e-2)
    assert_allclose(second.predict_cost(x, drift=-x), x[:, 0] ** 2, atol=1e-2)
    with pytest.raises(krl.InputError, match="already fitted"):
        second.fit(near, near**2, drift=-near, prior=krl.CTGP())


def test_an_annealed_filter_settles_at_the_mean_of_noisy_costs():
    """At rest V = cost / β. A fixed step of 1 would give the last sample's cost alone."""
    costs, x = np.random.default_rng(0).normal(3, 1, 20), np.zeros((20, 1))
    model = krl.CTKF(Gaussian(1.0), 0.5, step=1.0, passes=500, anneal=True).fit(x, costs, drift=x)
    assert model.predict([0.0]) == pytest.approx([costs.mean() / 0.5], rel=0.01)
