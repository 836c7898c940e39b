"""A narrow peak of the reward. Oracle: the disc that made the rewards."""

import numpy as np

import kernelrl as krl
from kernelrl.laws.actions import ActionSet
from kernelrl.models.regression.rewards import learn_reward
from kernelrl.models.regression.samples import Whitening


def episodes(count, rng):
    """In each, two columns spiral in to a disc while six others barely move."""
    times = np.tile(np.arange(51), count)[:, None]
    x = np.repeat(rng.normal(size=(count, 8)), 51, axis=0) + 0.05 * rng.normal(size=(len(times), 8))
    spiral = (x[:, :1] + 1j * x[:, 1:2]) * np.exp((0.3j - 0.03) * times)
    x[:, :2] = spiral.view(float)
    before, after = x[times[:, 0] < 50], x[times[:, 0] > 0]
    rewards = np.hypot(*after[:, :2].T) < 0.3
    return krl.Transitions(before, rng.integers(2, size=len(after)), 1.0 * rewards, after)


def test_a_peak_seen_in_a_few_episodes_is_foreseen_in_others():
    rng = np.random.default_rng(0)
    seen, fresh = episodes(12, rng), episodes(40, rng)
    whitening = Whitening.of(seen, ActionSet.from_log(seen.actions))
    samples, others = whitening.samples(seen), whitening.samples(fresh)
    reward, _ = learn_reward(samples, samples.increments, rng)
    misses = reward(np.hstack([others.inputs, others.increments]))[:, 0] - others.rewards
    assert misses.var() < 0.2 * others.rewards.var()
