"""Learnt features, and derivatives through the model. Oracles: NumPy, and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernelrl as krl
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.network import Network
from kernelrl.models.regression.dynamics import learn_deep_dynamics, learn_dynamics
from kernelrl.models.regression.ensemble import Ensemble, Rollouts
from kernelrl.models.regression.expansion import Expansion
from kernelrl.models.regression.model import Pessimism, learn_model
from kernelrl.models.regression.samples import Whitening
from kernelrl.models.regression.selection import DynamicsSelection

DISCOUNT, STEPS = 0.99, 8


def network(rng, d, outputs, width=8):
    shapes = (1 + d, width), (1 + width, width), (1 + d + width, outputs)
    return Network(*(0.2 * rng.normal(size=shape) for shape in shapes))


def dense(net, x):
    def ramp(a):
        return a * (1 + a / np.hypot(a, 2)) / 2

    ones = np.ones((len(x), 1))
    hidden = ramp(np.hstack([ones, x]) @ net.first)
    return np.hstack([ones, x, ramp(np.hstack([ones, hidden]) @ net.second)]) @ net.readout


def samples_of(data):
    action_set = ActionSet.from_log(data.actions)
    return Whitening.of(data, action_set).samples(data), action_set


def test_both_forms_of_a_network_agree_with_numpy():
    rng = np.random.default_rng(0)
    net, x = network(rng, 3, 2), 3 * rng.normal(size=(70, 3))
    offset, matrix = rng.normal(size=3), rng.normal(size=(3, 3))
    assert_allclose(net(x), dense(net, x), atol=1e-12)
    assert_allclose(net.after(offset, matrix)(x), dense(net, (x - offset) @ matrix), atol=1e-12)
    assert_allclose(Expansion.of(net)(x), dense(net, x), atol=1e-5)  # single precision


@pytest.mark.parametrize("deep", [False, True])
def test_backpropagation_agrees_with_finite_differences(deep):
    samples, action_set = samples_of(krl.collect("Pendulum-v1", steps=1500))
    rng = np.random.default_rng(0)
    learn = (lambda some, *_: learn_deep_dynamics(some, 32, 300, rng)) if deep else learn_dynamics
    model = learn_model(samples, rng, learn=learn)
    ensemble = Ensemble([model], samples, action_set, DISCOUNT, Pessimism(0.0), rng)
    actor, starts = Expansion.of(network(rng, 3, 1)), samples.points[::23][:64]
    beyond = rng.normal(size=3)  # the gradient of a linear value after the last step

    def returns(nudge):
        nudges = np.full((1, 1, 1, 64), nudge)
        run = Rollouts(ensemble, starts, nudged=1, seed=0).restart(starts, nudges).run(actor, STEPS)
        return run.earned[0] + run.weight[0] * (run.states[0] @ beyond)

    taped = Rollouts(ensemble, starts, taped=STEPS, seed=0).run(actor, STEPS)
    found = taped.gradients(actor, taped.states[0] @ beyond, np.tile(beyond, (64, 1)))
    assert_allclose(found.values[0, :, 0], returns(0.0), atol=1e-4)
    slopes = (returns(0.02) - returns(-0.02)) / 0.04
    # A few trajectories meet the limit on the speed, or another clip, which the adjoint ignores.
    assert np.quantile(np.abs(found.pushes[0, :, 0, 0] - slopes), 0.75) < 0.02 * slopes.std()


@pytest.mark.parametrize(("stiffness", "noise", "deep"), [(30, 0, True), (0, 0.1, False)])
def test_features_are_learnt_for_contacts_and_not_for_noise(stiffness, noise, deep):
    rng = np.random.default_rng(0)
    x, u = rng.normal(size=(2500, 6)), rng.uniform(-1, 1, (2500, 1))
    mean = 0.1 * (np.roll(x, 1, axis=1) + u) - stiffness / 100 * np.maximum(x + x[:, ::-1] - 1, 0)
    data = krl.Transitions(x, u, x[:, 0], x + mean + noise * rng.normal(size=x.shape))
    (samples, _), selection = samples_of(data), DynamicsSelection()
    selection.prepare(64, 700)
    dynamics = selection(samples[np.arange(2000)], rng)
    assert bool(dynamics.function.layers) == deep
    fresh = dynamics.increments(samples.regressors()[2000:])
    misses = fresh @ Whitening.of(data, ActionSet.from_log(u)).inverse - mean[2000:]
    assert np.abs(misses).mean() < 0.15 * mean.std()
