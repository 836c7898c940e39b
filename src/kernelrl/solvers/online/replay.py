"""On-policy corrections (Fröhlich et al. 2022): rollouts that replay a model's real residuals.

A rollout starts at a real state x_t, and adds to its h-th step what the model f missed on the
real one, and likewise for the reward:

    x' = f(x, u) + [x_{t+h+1} - f(x_{t+h}, u_{t+h})]

So the real actions give the real states and rewards, however wrong f is at a contact, and f only
says what other actions would change. For that it must be smooth and unbiased rather than precise.
"""

from dataclasses import replace

import numpy as np

from kernelrl.checks import Array
from kernelrl.compute.rollouts import PROBES
from kernelrl.compute.simd import LANES32
from kernelrl.laws.network import Network
from kernelrl.models.regression.descent import fit_network
from kernelrl.models.regression.expansion import Expansion
from kernelrl.models.regression.model import RegressionModel
from kernelrl.models.regression.samples import Samples, Whitening

__all__ = ["Replay", "smooth_model"]

_WIDTH, _REWARD_WIDTH = 64, 32
_DESCENTS, _REWARD_DESCENTS = 24, 10  # times the root of the samples
_KNEE, _REWARD_KNEE = 0.3, 3.0  # of Huber's loss, in standard deviations
_RECENT, _LEAST_RECENT, _RECENT_SHARE = 0.1, 1000, 0.3  # the last is of the starts


class Replay:
    """Stretches of real steps. The residuals are 0 at a termination and past an episode's end."""

    def __init__(self, samples: Samples, model: RegressionModel, rng: np.random.Generator) -> None:
        n, self._samples, self._rng = len(samples), samples, rng
        outcomes = np.column_stack([samples.increments, samples.rewards])
        residuals = (outcomes - model.expected(samples.regressors())) * ~samples.terminated[:, None]
        self._residuals = np.vstack([residuals, 0 * residuals[:1]])
        self._following = np.append(np.arange(1, n + 1), n)
        self._following[samples.firsts - 1] = n
        self._first_recent = max(0, n - max(_LEAST_RECENT, int(_RECENT * n)))

    def draw(self, count: int, steps: int, noise: float) -> tuple[Array, Array]:
        """Return starts, and their `Trajectories.replayed`, with this much noise on the scores."""
        rng, samples = self._rng, self._samples
        earliest = self._first_recent * (np.arange(count) < _RECENT_SHARE * count)
        rows = [rng.integers(earliest, len(samples))]
        while len(rows) < steps:
            rows.append(self._following[rows[-1]])
        dither = noise * rng.standard_normal((steps, count, samples.actions.shape[1]), np.float32)
        both = np.concatenate([dither, self._residuals[rows]], axis=2)
        blocks = both.reshape(steps, -1, LANES32, both.shape[2]).transpose(1, 0, 3, 2)
        return samples.points[rows[0]], blocks


def smooth_model(
    model: RegressionModel, samples: Samples, whitening: Whitening, rng: np.random.Generator
) -> RegressionModel:
    """Return a model with networks for its means, and no measure of its uncertainty.

    Each column has its own loss, so that a contact counts though it shows in only one.
    """
    samples = samples[np.flatnonzero(samples.terminated <= samples.terminated.all())]
    regressors, root, d = samples.regressors(), len(samples) ** 0.5, samples.points.shape[1]
    columns = samples.increments @ whitening.inverse
    spread = np.where(np.ptp(columns, axis=0) > 0, columns.std(axis=0), 1.0)
    steps = int(_DESCENTS * root)
    network = fit_network(regressors, columns / spread, _WIDTH, steps, rng, _KNEE)
    readout = np.pad(
        network.readout * spread @ whitening.projection.matrix, [(0, 0), (0, 1 + PROBES)]
    )
    function = Expansion.of(Network(network.first, network.second, readout))
    dynamics = model.dynamics._replace(function=function)

    # The reward's network sees the next state in place of this one, and increments of unit size.
    inputs = dynamics.extended(regressors)
    matrix = np.eye(inputs.shape[1])
    matrix[-d:, :d], matrix[-d:, -d:] = np.eye(d), np.diag(1 / (inputs[:, -d:].std(axis=0) + 1e-6))
    task = _REWARD_WIDTH, int(_REWARD_DESCENTS * root), rng, _REWARD_KNEE
    rewards = fit_network(inputs @ matrix, samples.rewards[:, None], *task)
    reward_model = Expansion.of(rewards.after(np.zeros(len(matrix)), matrix))
    return replace(model, dynamics=dynamics, reward_model=reward_model)
