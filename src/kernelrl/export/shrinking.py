"""Shrink a policy: fit fewer centres to its own choices, on the states that it learnt from.

The choices that count most are those where its own action values put most at stake. What is lost
is measured on other states or, if the policy kept its experience, on a model learnt from that.
"""

from dataclasses import replace

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.neighbors import Neighbors
from kernelrl.compute.points import wrapped
from kernelrl.compute.threads import serial_blas
from kernelrl.export.budget import Budget, Shrinking, alike, rounded
from kernelrl.export.fitting import fit_smoother
from kernelrl.kernels import Gaussian
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.laws.smoother import Projection, Smoother
from kernelrl.models.regression.choices import Examples, expected
from kernelrl.models.regression.expansion import draw
from kernelrl.solvers.offline.estimate import estimate_value

__all__ = ["shrink_policy"]

_CENTRES = 2, 768
_TAUGHT, _JUDGED = 40_000, 10_000  # states
_NEIGHBORS = 8
_STRAYS, _STRAY = 0.25, 0.1  # the share of states that leave the data, and how far, in deviations
_CONTRAST = 6.0  # the typical lead, in log odds, of the best choice over the next
_ANCHORS, _SHARPNESS = 2048, 3.0


def shrink_policy(policy: KernelLaw, budget: Budget, seed: int) -> tuple[KernelLaw, Shrinking]:
    """Return a policy within the budget, with the same rules, and what it loses."""
    rng, small = np.random.default_rng(seed), _with_rounded_tables(policy)
    if not budget.allows(small):
        with serial_blas():
            small = _refitted(policy, budget, rng)
    states = _typical_states(policy, _JUDGED, rng)
    agreement, loss = _compared(policy, small, states)
    before, after = (sum(len(part.centres) for part in p.scores) for p in (policy, small))
    if len(values := _modelled_values(policy, small, seed)) == 2:
        costs = values[0], values[0] - values[1], "model"
    else:
        costs = float(policy.value(states).mean()), loss / (1 - policy.discount), "action values"
    return small, Shrinking((before, after), agreement, *costs)


def _modelled_values(policy: KernelLaw, small: KernelLaw, seed: int) -> list[float]:
    """Return both policies' values on models of the experience, as far as it can tell them."""
    if policy.experience is None:
        return []
    # Having seen the rows flatters both alike, so it is no reason to decline.
    pair = (replace(p, fingerprints=None) for p in (policy, small))
    values = [estimate_value(p, policy.experience, seed).value for p in pair]
    return [value for value in values if value is not None]


def _with_rounded_tables(policy: KernelLaw) -> KernelLaw:
    parts = [replace(s, centres=rounded(s.centres), table=rounded(s.table)) for s in policy.scores]
    return replace(policy, scores=tuple(parts))


def _refitted(policy: KernelLaw, budget: Budget, rng: np.random.Generator) -> KernelLaw:
    periods, width = policy.evidence.projection.periods, policy.action_set.width
    inputs = len(policy.evidence.projection.offset)
    critic = policy.critic or _critic(policy, rng)

    def made_of(scores: Smoother) -> KernelLaw:
        return _with_rounded_tables(replace(policy, scores=(scores,), critic=critic))

    def sized(count: int) -> KernelLaw:
        shapes = (inputs,), (inputs, inputs), (count, inputs), (count, width), (inputs, width)
        offset, matrix, centres, table, linear = map(np.random.default_rng(0).random, shapes)
        projection = Projection(periods, offset, matrix)
        return made_of(Smoother(Gaussian, projection, centres, table, linear))

    count, states = budget.largest(sized, *_CENTRES), _typical_states(policy, _TAUGHT, rng)
    frame = Projection.standard(periods, states)
    metric, centres, table, linear = fit_smoother(
        _examples(policy, states, frame), policy.action_set.table, count, rng
    )
    return made_of(Smoother(Gaussian, frame.then(metric), centres, table, linear))


def _typical_states(policy: KernelLaw, count: int, rng: np.random.Generator) -> Floats:
    """Return new states among those that the policy learnt from, in which it has an action."""
    known = (policy.experience or policy.evidence).states
    periods, states = policy.evidence.projection.periods, draw(known, count, rng)
    frame = Projection.standard(periods, known)
    near = Neighbors(frame(known)).query(frame(states), _NEIGHBORS)[1]
    gaps = wrapped(known[near] - states[:, None], periods)
    states = states + np.einsum("nk,nkd->nd", rng.normal(size=near.shape), gaps) / _NEIGHBORS
    strays = rng.random((count, 1)) < _STRAYS
    states += strays * _STRAY * known.std(axis=0) * rng.normal(size=states.shape)
    return states[~policy.rules.mask(states).all(axis=1)]


def _examples(policy: KernelLaw, states: Floats, frame: Projection) -> Examples:
    """Return the choices to learn. Where a rule overrides the scores, both choices are taught."""
    action_set, free = policy.action_set, replace(policy, forbid=()).allowed_scores(states)
    for first, stop, continuous in action_set.table:
        if not continuous and stop - first > 1:
            leads = np.diff(np.sort(free[:, first:stop])[:, -2:])
            free[:, first:stop] *= _CONTRAST / (np.median(leads[leads > 0]) if leads.any() else 1)
    allowed = np.where(policy.rules.mask(states), -np.inf, free)
    targets = np.mean([expected(s.T, action_set.table).T for s in (free, allowed)], axis=0)
    stakes = np.sqrt(sum(np.ptp(gains, axis=1) for gains in _gains(policy, states)))
    return Examples(frame(states), targets, stakes / (stakes.mean() or 1.0) + 0.5)


def _gains(policy: KernelLaw, states: Floats) -> list[Floats]:
    """Return, for each component of the action, what each of its values is worth (n, values)."""
    if policy.critic is None:
        return [replace(policy, forbid=()).allowed_scores(states)]
    stops = np.cumsum([len(component.values) for component in policy.action_set.components])
    return np.split(policy.critic(states)[:, 1:], stops[:-1], axis=1)


def _compared(policy: KernelLaw, small: KernelLaw, states: Floats) -> tuple[float, float]:
    """Return the agreement, and the mean loss in one step by the policy's own action values."""
    action_set, loss = policy.action_set, np.zeros(len(states))
    own, other = (action_set.picked(p.allowed_scores(states)) for p in (policy, small))
    parts = zip(action_set.components, action_set.spans, _gains(policy, states), strict=True)
    for component, span, gains in parts:
        shares = [picks[:, span] for picks in (own, other)]
        if component.continuous:
            marks = component.encode(component.values)[:, 0]
            shares = [_interpolation(marks, picks[:, 0]) for picks in shares]
        loss += np.maximum(((shares[0] - shares[1]) * gains).sum(axis=1), 0)
    return alike(own, other, 2.0 * action_set.ranged), float(loss.mean())


def _interpolation(marks: Floats, scores: Array) -> Floats:
    return np.column_stack([np.interp(scores, marks, unit) for unit in np.eye(len(marks))])


def _critic(policy: KernelLaw, rng: np.random.Generator) -> Smoother:
    """Return a critic that keeps the action values which the policy's scores were."""
    states = policy.evidence.states
    states = states[rng.permutation(len(states))[:_ANCHORS]]
    states = states[~policy.rules.mask(states).all(axis=1)]
    [q_values], values = _gains(policy, states), policy.value(states)[:, None]
    projection = policy.evidence.projection
    projection = projection.then(_SHARPNESS * np.eye(projection.matrix.shape[1]))
    table, count = np.hstack([values, q_values - values]), min(_NEIGHBORS, len(states))
    return Smoother(Gaussian, projection, projection(states), table, None, count)
