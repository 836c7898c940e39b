"""Lags and posteriors. Oracles: a linear plant's own recursion, least squares, and a Gamma law."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from scipy.special import expit
from scipy.stats import gamma

import kernelrl as krl
from kernelrl.laws.actions import ActionSet
from kernelrl.models.regression.ensemble import Ensemble, Rollouts
from kernelrl.models.regression.expansion import Expansion
from kernelrl.models.regression.hazards import hazard_posterior
from kernelrl.models.regression.lags import with_lags
from kernelrl.models.regression.model import Pessimism, learn_model
from kernelrl.models.regression.ridge import Regression
from kernelrl.models.regression.samples import Whitening


def test_a_model_with_lags_follows_a_late_second_order_plant():
    rng, plant = np.random.default_rng(0), ([0, 0, 0, 0.2], [1, -1.4, 0.6])
    pushes = rng.choice([-1.0, 0.0, 1.0], 2001)
    outputs = lfilter(*plant, pushes)
    data = krl.Transitions(outputs[:-1], pushes[:-1], outputs[1:], outputs[1:])
    action_set = ActionSet.from_log(data.actions, continuous=True)
    whitening = Whitening.of(data, action_set)
    samples = with_lags(whitening.samples(data), 4)
    ensemble = Ensemble([learn_model(samples, rng)], samples, action_set, 0.9, Pessimism(0), rng)
    rollouts = Rollouts(
        ensemble, whitening.projection(np.zeros((1, 1))), held=np.full((1, 1, 1), 0.5), holds=99
    )
    path = [whitening.states(rollouts.run(ensemble.idle, 1).states[0]).item() for _ in range(20)]
    # The line starts at the log's mean action, which is 0 only to about 0.02.
    assert_allclose(path, lfilter(*plant, np.full(21, 0.5))[1:], atol=0.03)


def test_draws_spread_as_least_squares_does_and_most_where_the_data_are_collinear():
    rng, n = np.random.default_rng(0), 4000
    x = rng.normal(size=n)
    points = np.column_stack([x, x + 0.1 * rng.normal(size=n)]).astype(np.float32)
    basis = Expansion.over(points, np.ones((2, 1)), 2, rng, overlap=1.0)
    ridge = Regression(basis, points, (x + 0.3 * rng.normal(size=n))[:, None]).ridge()
    slopes = ridge.deviations(2000, np.array([0.3**2]), rng)[:, 1:3, 0]
    # Only the 0.1 that the second input has of its own tells the two slopes apart.
    assert_allclose(slopes[:, 1].std(), 0.3 / (0.1 * n**0.5), rtol=0.1)
    assert slopes.sum(axis=1).std() < 0.5 * slopes[:, 1].std()


def test_a_few_chance_endings_have_the_posterior_of_a_count():
    rng, n = np.random.default_rng(0), 1000
    points = rng.normal(size=(n, 1)).astype(np.float32)
    basis = Expansion.over(points, np.eye(1), 4, rng, overlap=1.0)
    mode, deviations = hazard_posterior(basis, points, np.arange(n) < 3, np.ones(n), 150, rng)
    counts = expit((mode + deviations) @ basis.features(points)).sum(axis=1)
    # With 150 draws, these quantiles are known to about 12%.
    assert_allclose(np.quantile(counts, [0.5, 0.9]), gamma(3 + 1).ppf([0.5, 0.9]), rtol=0.25)
