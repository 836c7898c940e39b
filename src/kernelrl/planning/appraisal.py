"""Value any policy on models of a log that it was not learnt from."""

from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.lanes import LANES32
from kernelrl.compute.threads import parallel_map
from kernelrl.data.transitions import Transitions
from kernelrl.planning.expansion import draw
from kernelrl.planning.model import Caution, Model, learn_model
from kernelrl.planning.offline import CAUTION
from kernelrl.planning.samples import Frame
from kernelrl.planning.simulation import Batch, Simulation
from kernelrl.planning.tables import Table
from kernelrl.policy.policy import Policy

__all__ = ["Appraisal", "appraise"]

_MOST_ROWS = 12_000  # in one resample
_BLOCKS = 2  # of trajectories, for each resample


class Appraisal(NamedTuple):
    """One entry for each resample of the log.

    Attributes:
        values: the policy's value if the model is believed everywhere.
        floors: its value if it earns the worst from the moment that it gets lost.
        lost: the discounted share of its trajectories that get lost.
    """

    values: Floats
    floors: Floats
    lost: Floats


def appraise(
    policy: Policy,
    data: Transitions,
    groups: list[Array],
    starts: Floats,
    resamples: int,
    rng: np.random.Generator,
) -> Appraisal:
    """Run the policy from `starts` on a model of each resample of the groups of rows."""
    if table := Table.of(data, policy.action_set, policy.discount):
        picks = rng.integers(len(groups), size=(resamples, len(groups)))
        rows = (np.concatenate([groups[i] for i in each]) for each in picks)
        results = [table.appraise(policy, r, draw(starts, len(starts), rng)) for r in rows]
        return Appraisal(*np.transpose(results))
    frame = Frame.of(data, policy.action_set)
    samples = frame.samples(data)

    def resampled_model(rng: np.random.Generator) -> Model:
        picks = rng.integers(len(groups), size=len(groups))
        enough = np.searchsorted(np.cumsum([len(groups[pick]) for pick in picks]), _MOST_ROWS) + 1
        # A repeated group would be on both sides of the model's own validation, so it counts once.
        return learn_model(
            samples[np.concatenate([groups[i] for i in np.unique(picks[:enough])])], rng
        )

    def actor(points: Array) -> Array:
        return policy.allowed_scores(frame.states(points), strict=False)

    models = parallel_map(resampled_model, rng.spawn(resamples))
    simulation = Simulation(models, samples, policy.action_set, policy.discount, Caution(0.0), rng)
    points = frame.projection(starts)
    resampled = [draw(points, len(points), rng) for _ in range(resamples)]
    trials = np.vstack([draw(each, LANES32, rng) for each in resampled * _BLOCKS])

    def by_model(results: Array) -> Floats:
        return results.reshape(_BLOCKS, resamples, LANES32).mean(axis=(0, 2), dtype=float)

    trusting, wary = (
        Batch(s, trials, seed=0) for s in (simulation, simulation.with_caution(CAUTION))
    )
    values, floors = (
        frame.values(by_model(batch.finish(actor, simulation.horizon)), policy.discount)
        for batch in (trusting, wary)
    )
    return Appraisal(values, floors, by_model(wary.lost))
