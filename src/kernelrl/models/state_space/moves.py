"""The ways to grow a fitted model. Each gives several starts, which predict as the model does."""

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.state_space.loops import Run
from kernelrl.models.state_space.structure import Candidate

__all__ = ["MAX_ORDER", "more_ridges", "more_states", "more_steps"]

MAX_ORDER, MAX_RANK, MAX_STEPS = 10, 6, 64
_MOST_STARTS = 6


def more_states(model: Candidate, _: Run, rng: np.random.Generator) -> list[Candidate]:
    """Add a fast, a middling or a slow lag to a whitened model."""
    if model.order >= MAX_ORDER:
        return []
    memories = np.geomspace(1.5, np.clip(2 / model.pace[0], 3, 300), 3)
    return [model.with_state(1 - 1 / rows, _mixture(model, rng)) for rows in memories]


def more_ridges(model: Candidate, run: Run, rng: np.random.Generator) -> list[Candidate]:
    """Add a ridge function to a whitened model; some of these starts are drawn at random.

    A function of an input acts like that input (a valve), and one of a sensor's value acts on that
    sensor. One of a state acts like any input (friction, an outflow). The rest are random.
    """
    if model.rank >= MAX_RANK or len(model.dynamics.weights) >= MAX_STEPS:
        return []
    G, n, size = model.dynamics.matrix, model.order, model.size
    arguments, results = np.eye(size + len(model.delays)), np.eye(len(G))
    plant = np.delete(results, np.s_[n:size], axis=0).sum(axis=0)

    def sized(outlet: Floats) -> Floats:
        return plant * outlet / (np.linalg.norm(plant * outlet / model.reach) + 1e-12)

    forced = [sized(column) for column in G.T[size : len(arguments)]]
    seen = G[size:, : len(arguments)].copy()
    seen[:, n:size] = 0
    pairs = [*zip(arguments[size:], forced, strict=True), *zip(seen, results[size:], strict=True)]
    pairs += [(state, forced[rng.integers(len(forced))]) for state in arguments[: min(n, 3)]]
    pairs += [(_mixture(model, rng), sized(model.reach * z)) for z in rng.normal(size=(4, len(G)))]
    drawn = [pairs[i] for i in rng.permutation(len(pairs))[:_MOST_STARTS]]
    return [model.with_ridge(direction, outlet, run) for direction, outlet in drawn]


def more_steps(model: Candidate, run: Run, rng: np.random.Generator) -> list[Candidate]:
    """Give one ridge function of a whitened model half as many steps again, and sharper ones."""
    now, starts = model.dynamics, []
    for k, direction in enumerate(now.projections):
        count = max(3, (now.bounds[k + 1] - now.bounds[k]) // 2)
        if len(now.weights) + count <= MAX_STEPS:
            z = run.regressors[:, : len(direction)] @ direction
            places = np.quantile(z, (np.arange(count) + rng.random(count)) / count)
            places[2::3] = rng.uniform(z.min(), z.max(), count // 3)  # Rare values matter too.
            starts.append(model.with_steps(k, places, np.full(count, np.log(count))))
    return starts


def _mixture(model: Candidate, rng: np.random.Generator) -> Floats:
    """Return a random direction among the plant's states and the inputs."""
    direction = rng.normal(size=model.size + len(model.delays))
    direction[model.order : model.size] = 0
    return direction / np.linalg.norm(direction)
