"""The compiled rollout loop. Oracle: a dense NumPy twin in double precision, one step at a time."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import kernelrl as krl
from kernelrl.laws.actions import ActionSet
from kernelrl.models.regression.ensemble import Ensemble, Rollouts
from kernelrl.models.regression.lags import with_lags
from kernelrl.models.regression.model import Pessimism, learn_model
from kernelrl.models.regression.samples import Whitening

DISCOUNT, STEPS = 0.95, 6


def exponents(function, x):
    gaps = ((x - function.offset) @ function.metric)[:, None] - function.centres
    return -(gaps**2).sum(axis=2) / (2 * function.widths**2)


def dense(function, x):
    z, gaussians = x - function.offset, np.exp(exponents(function, x))
    if function.normalised:
        gaussians /= gaussians.sum(axis=1, keepdims=True)
    products = z[:, function.pairs[:, 0]] * z[:, function.pairs[:, 1]]
    return np.column_stack([np.ones(len(x)), z, products, gaussians]) @ function.weights


def levels(readers, x):
    return x @ readers[:, 0, :-1].T + readers[:, 0, -1]


def twin(model, penalties, actor, action_set, x, seed):
    """Return the states, the returns, the weights and what got lost. There are no switches."""
    (n, d), limits, line, pool = x.shape, model.limits, model.delay_line, model.dynamics.noise
    earned, weight, lost = np.zeros(n), np.ones(n), np.zeros(n)
    stages = [levels(line.resting, x) for _ in line.poles]
    for step in range(STEPS):
        inputs = np.hstack([x, action_set.picked(dense(actor, x))])
        regressors = np.hstack([inputs, *stages])
        out = dense(model.dynamics.function, regressors)
        increments, spread = (
            out[:, :d].clip(*limits.increments),
            np.exp(out[:, [d]].clip(*limits.log_spread)),
        )
        paid = dense(model.reward_model, np.hstack([regressors, increments]))
        reward_spread = np.maximum(
            np.abs(paid[:, 1:]).sum(axis=1) - penalties.usual_reward_spread, 0
        )
        reward = (paid[:, 0] - penalties.markdown_slope * reward_spread).clip(*limits.reward)
        chain = zip(line.poles, stages, [inputs, *stages], strict=False)
        stages = [pole * stage + (1 - pole) * newer for pole, stage, newer in chain]
        first = (seed + 7919 * step) % (pool.shape[1] - n)
        x, outside = (
            (x + increments + spread * pool[:d, first : first + n].T).clip(*limits.states),
            0,
        )
        for reader, push in model.bounds:
            excess = np.maximum(-(x @ reader[:-1] + reader[-1]), 0)
            x, outside = x + np.outer(excess, push[:-1]), outside + excess * push[-1]
        for form in [*model.surfaces] * 3:
            half = x @ form[:d, :d] + form[:d, d]
            value = (x * (half + form[:d, d])).sum(axis=1) + form[d, d]
            x = x - half * (value / (2 * (half**2).sum(axis=1) + 2e-6 + np.abs(value) / 2))[:, None]
        after, [ending] = np.hstack([x, inputs[:, d:]]), model.terminations
        log_odds, final = dense(ending.function, after).T
        ends = expit(np.column_stack([log_odds, levels(ending.thresholds, x)]).max(axis=1))
        if step % 3 == 0:
            distant = -exponents(model.extent, after).max(axis=1)
        variance = np.maximum((out[:, d + 1 :] ** 2).sum(axis=1) - penalties.usual_variance, 0)
        distance = np.maximum(10 * outside + distant - penalties.usual_distance, 0)
        kept = weight / (
            1 + variance * penalties.variance_slope + distance * penalties.distance_slope
        )
        pay = (1 - ends) * reward + ends * final.clip(*limits.final_reward)
        earned += (weight - kept) * penalties.if_lost + kept * pay
        lost, weight = lost + weight - kept, kept * (1 - ends) * DISCOUNT
    return x, earned, weight, lost


@pytest.mark.parametrize(
    ("task", "depth"), [("CartPole-v1", 0), ("Pendulum-v1", 0), ("MountainCarContinuous-v0", 9)]
)
def test_the_loop_agrees_with_its_twin(task, depth):
    data, rng = krl.collect(task, steps=1500), np.random.default_rng(0)
    action_set = ActionSet.from_log(data.actions)
    samples = with_lags(Whitening.of(data, action_set).samples(data), depth)
    model = learn_model(samples, rng)
    ensemble = Ensemble([model], samples, action_set, DISCOUNT, Pessimism(0.05), rng)
    actor = ensemble.blank(16)
    actor = actor.with_weights(0.3 * rng.normal(size=actor.weights.shape))
    starts = 1.5 * samples.points[::23][:64]
    rollouts = Rollouts(ensemble, starts, seed=1).run(actor, STEPS)
    seed = np.random.default_rng(1).integers(2**20)
    expected = twin(model, ensemble.arrays[0].penalties, actor, action_set, starts, seed)
    assert expected[-1].max() > 0.001
    for ours, theirs in zip(
        (rollouts.states, rollouts.earned, rollouts.weight, rollouts.lost), expected, strict=True
    ):
        # Single precision, through six steps and a steep limit on the pole's angle.
        assert_allclose(ours[0], theirs, rtol=2e-3, atol=2e-3)
