"""Policy iteration by rollouts on the model (after Lagoudakis and Parr 2003).

From each of many states, a few branches hold different actions briefly and then follow the actor,
under the same noise; a fitted value function stands in for the far future. The actor then learns
to choose each branch in proportion to its gain over the worst. A step that the trials show to be
harmful is taken back, and the next is shorter.
"""

from collections import deque

import numpy as np

from kernelrl.checks import Array
from kernelrl.models.regression.actors import actor_basis
from kernelrl.models.regression.choices import Examples, expected, fit_choices
from kernelrl.models.regression.ensemble import Assessment, Ensemble, Rollouts
from kernelrl.models.regression.expansion import Expansion, draw, metric_from, products
from kernelrl.models.regression.ridge import least_squares

__all__ = ["examples_from", "fit_actor", "improve", "rebuilt"]

_LOOK_AHEAD = 0.1  # of the horizon
_LONGEST_HOLD = 8
_MOST_BRANCHES = 4
_LEAST_NUDGE = 0.07  # changes to a continuous action, whose range is 2, go from this up to 1
_MASS_POWER = 0.5  # below 1, so that a few states with much at stake do not drown the rest
_MEMORY, _FADE = 6, 0.8
_INERTIA = 1.2
_REBUILD_EVERY = 5
_TOLERANCE = 2.0  # standard errors
_SETTLED = 4
_PATIENCE = 0.6  # the share of the iterations that may pass without a gain
_NOTICEABLE = 0.02  # a gain in return, where a typical step pays 1
_CRITIC_CENTRES, _SAMPLES_PER_CENTRE = 256, 24
_PENALTY, _CONTINUOUS_PENALTY = 1e-6, 3e-5
_PRODUCT_PENALTY = 300.0  # against a Gaussian's, which is far smaller than a product at most states


def improve(
    ensemble: Ensemble, start: Assessment, iterations: int, states: int, centres: int
) -> Assessment:
    """Return the best actor met in up to `iterations`, each comparing at `states` states."""
    best = current = start
    critic = _Critic(ensemble, start, 2 * states)
    memory: deque[Examples] = deque(maxlen=_MEMORY)
    mark, waited = start, 0
    stride, spans = 1.0, ensemble.action_set.table
    for iteration in range(iterations):
        examples = _compare(ensemble, current, critic, states)
        if not len(examples.mass):
            break
        if not memory:  # the actor's own choices stand in for what earlier models taught it
            habits = expected(current.actor(examples.points).T, spans).T
            memory.append(Examples(examples.points, habits, _INERTIA * examples.mass))
        memory.append(examples)
        faded = [e._replace(mass=e.mass * _FADE**age) for age, e in enumerate(reversed(memory))]
        recent = Examples.joined(*faded)
        origin = current.actor
        if iteration % _REBUILD_EVERY == 1:
            origin = rebuilt(ensemble, origin, recent, centres)
        step = fit_actor(origin, spans, ensemble.anchored(recent), 1).weights - origin.weights
        trial = ensemble.assess(origin.with_weights(origin.weights + stride * step))
        stride = min(1.5 * stride, 1.0) if trial.score >= current.score else max(stride / 2, 0.1)
        lead, error = trial.lead(best)
        current = trial if lead >= -_TOLERANCE * error else current
        best = trial if lead > 0 else best
        gain, error = best.lead(mark)
        # Where even the trial is no different, there is nothing left to find.
        waited += 1 if abs(lead) > _NOTICEABLE else _SETTLED
        mark, waited = (best, 0) if gain > error + _NOTICEABLE else (mark, waited)
        if waited > _PATIENCE * iterations:
            break
    return best


def fit_actor(
    actor: Expansion,
    spans: Array,
    examples: Examples,
    rounds: int,
    products: float = _PRODUCT_PENALTY,
) -> Expansion:
    """Move an actor towards the examples. `products` is the penalty on its quadratic term."""
    penalty = _CONTINUOUS_PENALTY if spans[:, 2].all() else _PENALTY
    return fit_choices(
        actor,
        spans,
        examples,
        penalty * examples.mass.sum() * actor.penalties(0.1, products),
        rounds,
    )


def examples_from(points: Array, tried: Array, returns: Array, holds: Array | int = 1) -> Examples:
    """Turn the returns (B, n) of the actions tried (B, n, k) into examples; NaN bars one."""
    gains = np.nan_to_num(returns - np.fmin.reduce(returns))
    stakes = gains.sum(axis=0)
    # Differences within rounding teach nothing.
    kept = stakes > 1e-6 * np.fmax.reduce(np.abs(returns)) + 1e-20
    targets = np.einsum("bn,bnk->nk", gains[:, kept], tried[:, kept]) / stakes[kept, None]
    mass = (stakes / np.sqrt(holds))[kept] ** _MASS_POWER
    return Examples(points[kept], targets, mass * (len(points) / (mass.sum() or 1.0)))


class _Critic:
    """The actor's value function, refitted to each batch of returns."""

    def __init__(self, ensemble: Ensemble, start: Assessment, count: int) -> None:
        self._rng = ensemble.rng
        self._metric = np.eye(start.visited.shape[1])
        rows = draw(np.arange(len(start.values)), count, self._rng, start.chances)
        self.fit(start.visited[rows], start.values[rows])

    def __call__(self, points: Array) -> Array:
        values = self._function(points.reshape(-1, points.shape[-1]))
        return np.clip(values, *self._range).reshape(points.shape[:-1])

    def fit(self, points: Array, values: Array) -> None:
        d = points.shape[1]
        basis = Expansion.over(
            points,
            self._metric,
            min(_CRITIC_CENTRES, 2 + len(points) // _SAMPLES_PER_CENTRE),
            self._rng,
            overlap=1.0,
            pairs=products(d, d),
        )
        self._function = least_squares(basis, points, values[:, None], 1e-5)
        self._range = values.min(), values.max()
        self._metric = metric_from(
            self._function.gradients(draw(points, 128, self._rng)), 0.2, 0.25
        )


def _compare(ensemble: Ensemble, current: Assessment, critic: _Critic, count: int) -> Examples:
    rng, actor = ensemble.rng, current.actor
    points = ensemble.states_of(current, count)
    tried = _alternatives(ensemble, actor(points))
    # Where one step barely moves the state, its effect drowns in noise, so actions are held longer.
    longest = np.clip(1 / ensemble.pace, 1, min(_LONGEST_HOLD, ensemble.horizon / 20 + 1))
    holds = np.floor((longest + 1) ** rng.random(count))
    rollouts = Rollouts(ensemble, points, held=tried, holds=holds).run(actor, int(holds.max()))
    released, earned, weight = rollouts.states, rollouts.earned, rollouts.weight
    rollouts.run(actor, max(3, int(_LOOK_AHEAD * ensemble.horizon)))
    returns = rollouts.earned + rollouts.weight * critic(rollouts.states)
    alive = np.flatnonzero(weight > 0.3 * weight.max())
    if len(alive) > 10:
        rows = draw(alive, 2 * count, rng)
        values = (returns - earned).ravel()[rows] / weight.ravel()[rows]
        critic.fit(released.reshape(-1, points.shape[1])[rows], values)
    if ensemble.barred is not None:
        returns[(tried * ensemble.barred(points)).any(axis=2)] = np.nan
    return examples_from(points, tried, returns, holds)


def _alternatives(ensemble: Ensemble, scores: Array) -> Array:
    """Return the actions to compare (B, n, k): all of a few, or else a pair around the actor's."""
    action_set, rng, (n, k) = ensemble.action_set, ensemble.rng, scores.shape
    if action_set.is_list and k <= _MOST_BRANCHES:
        return np.broadcast_to(np.eye(k, dtype=np.float32)[:, None], (k, n, k))
    pair = np.stack([action_set.picked(scores)] * 2)
    for first, stop, continuous in action_set.table:
        if continuous:
            nudge = rng.choice([-1, 1], n) * _LEAST_NUDGE ** rng.random(n)
            pair[:, :, first] += [nudge, -nudge]
        else:
            size, changed = stop - first, rng.random(n) < 1.5 / len(action_set.table)
            other = scores[:, first:stop].argmax(axis=1) + rng.integers(1, max(size, 2), n)
            pair[1, changed, first:stop] = np.eye(size)[other[changed] % size]
    return pair


def rebuilt(ensemble: Ensemble, actor: Expansion, examples: Examples, count: int) -> Expansion:
    """Return nearly the same actor, with centres where choices matter and a metric to suit them."""
    points, rng = examples.points, ensemble.rng
    chances = examples.mass + examples.mass.mean()
    metric = metric_from(actor.gradients(draw(points, 256, rng, chances)), 0.1, 0.25)
    basis = actor_basis(points, metric, count, ensemble.action_set.width, rng, chances)
    points = ensemble.anchored(examples).points
    return least_squares(basis, points, actor(points), 1e-6)
