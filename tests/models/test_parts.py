"""Parts of the learner. Oracles: known functions, limits and means, and a second evaluation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernelrl as krl
from kernelrl.laws.actions import ActionSet
from kernelrl.models.regression.actors import actor_basis, as_actor, as_scores
from kernelrl.models.regression.divergence import non_divergent
from kernelrl.models.regression.expansion import products
from kernelrl.models.regression.metrics import learn_metric
from kernelrl.models.regression.model import learn_model
from kernelrl.models.regression.samples import Whitening


def framed(data):
    whitening = Whitening.of(data, ActionSet.from_log(data.actions))
    return whitening, whitening.samples(data)


def test_an_actor_survives_saving_and_a_change_of_frame():
    data, rng = krl.collect("CartPole-v1", steps=2000), np.random.default_rng(0)
    (whitening, samples), (other, _) = framed(data), framed(data[:300])
    actor = actor_basis(samples.points, np.eye(4) + 0.2 * rng.normal(size=(4, 4)), 20, 2, rng)
    actor = actor.with_weights(rng.normal(size=actor.weights.shape))
    scores = as_scores(actor, whitening)
    # Actors run in single precision, and these scores reach about 30.
    assert_allclose(scores(data.states), actor(samples.points), atol=1e-3)
    again = as_actor(scores, other)(other.projection(data.states))
    assert_allclose(again, scores(data.states), atol=1e-3)


def test_the_metric_finds_the_one_direction_that_matters():
    rng, direction = np.random.default_rng(0), np.array([3, -2, 0, 1, 0, 2]) / 18**0.5
    points = rng.normal(size=(2000, 6))
    outputs = np.sin(2 * points @ direction)[:, None]
    metric = learn_metric(points, outputs, np.eye(6), rng, overlap=1.0, pairs=products(0, 6)).metric
    axes, lengths, _ = np.linalg.svd(metric)
    assert abs(axes[:, 0] @ direction) > 0.99
    assert (lengths[1:] < 0.3).all()


def test_the_limit_of_a_pole_is_found():
    whitening, samples = framed(krl.collect("CartPole-v1", steps=4000))
    [ending] = learn_model(samples, np.random.default_rng(0)).terminations
    states = np.zeros((4, 4))
    states[:, 2] = np.radians([-12.2, -11.8, 11.8, 12.2])
    log_odds = (
        np.column_stack([whitening.projection(states), np.ones(4)]) @ ending.thresholds[:, 0].T
    )
    assert list(log_odds.max(axis=1) > 0) == [True, False, False, True]


def test_a_goal_beside_a_pit_is_told_from_it():
    rng = np.random.default_rng(0)
    states, increments = rng.uniform(-1, 1, (8000, 2)), rng.uniform(-0.1, 0.1, (8000, 2))
    after = states + increments
    goal, pit = (np.linalg.norm(after - [x, 0], axis=1) < 0.15 for x in (-0.15, 0.15))
    data = krl.Transitions(states, increments, 100.0 * goal - 100.0 * pit - 1, after, goal | pit)
    whitening, samples = framed(data)
    inputs = np.hstack([whitening.projection(np.array([[0.1, 0], [-0.1, 0]])), np.zeros((2, 2))])
    bad, good = (kind.function(inputs) for kind in learn_model(samples, rng).terminations)
    assert bad[0, 0] > 0 > bad[1, 0] and good[1, 0] > 0 > good[0, 0]
    assert_allclose(
        whitening.reward_unit * np.array([bad[0, 1], good[1, 1]]), [-101, 99], rtol=1e-4
    )


@pytest.mark.parametrize("sudden", [False, True])
def test_a_drift_is_a_runaway_and_a_breakdown_is_not(sudden):
    calm = np.sin(np.arange(900))
    states = np.append(calm, np.tile([2.5] * 5 + [0] * 5, 10) if sudden else 1.1 ** np.arange(100))
    episodes = np.minimum(np.arange(999) // 100, 8)
    data = krl.Transitions(
        states[:-1], np.zeros(999), -(states[:-1] ** 2), states[1:], episodes=episodes
    )
    assert data.states[non_divergent(data)].max() == (
        2.5 if sudden else pytest.approx(1.5, abs=0.9)
    )
