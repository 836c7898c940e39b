"""Behaviour cloning: the policy that does what the log did.

Most logs come from a linear law with limits, and a kernel fit of one would be right only where the
log went. So the linear law is fitted first, and Gaussians are added only if they explain what it
leaves on held-out rows.
"""

from dataclasses import replace

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError
from kernelrl.laws.actions import ActionSet, Component
from kernelrl.models.regression.choices import SATURATION, Examples, expected
from kernelrl.models.regression.diagnostics import at_limits, held_out_errors
from kernelrl.models.regression.ensemble import Ensemble
from kernelrl.models.regression.expansion import Expansion
from kernelrl.models.regression.ridge import least_squares
from kernelrl.models.regression.samples import Samples, Whitening, at_most
from kernelrl.solvers.policy_search.evolution import with_gains
from kernelrl.solvers.policy_search.policy_iteration import fit_actor, rebuilt

__all__ = ["EXACT", "actions_for", "clone", "unexplained"]

_MOST_ROWS = 20_000
_REWEIGHTINGS, _CAUCHY = 10, 3.5  # The scale is in median misses.
_NO_PRODUCTS = 1e7  # A clone is never tried beyond the log, where a quadratic would run wild.
#: The share of an action's variance that an exact clone may miss.
EXACT = 0.01
_NEARLY_LINEAR = 0.3  # the same, for a law that is linear but for a correction
_ROWS_PER_GAIN = 10
_SPANNED = 0.6  # of an action's range, by a law that set it
_WORTH_GAUSSIANS = 0.01, 1e-4  # what they must explain, of the misses and of the actions
_WIDENING = 2.0  # times the logged range, on each side
_FEW = 12  # Whole numbers are taken for a range's rounded values only if it has more.
_USUAL_LIMITS = np.array([0.0, 1.0, 100.0])


def clone(ensemble: Ensemble, centres: int) -> Expansion:
    """Return the actor that does what the log did, as far as the present state tells."""
    action_set, rng = ensemble.action_set, ensemble.rng
    samples = ensemble.samples[at_most(_MOST_ROWS, np.arange(len(ensemble.samples)), rng)]
    points, spans, basis = samples.points, action_set.table, ensemble.blank(centres)
    limits = at_limits(samples.actions, action_set)
    # An action at its limit says only that the wish was at least that large.
    wishes = np.where(limits * samples.actions > 0.999, SATURATION * limits, samples.actions)
    examples = Examples(points, wishes, np.ones(len(points)))
    if action_set.ranged.all():
        gains = _linear_law(points, samples.actions, limits)
        linear = with_gains(ensemble.idle, gains)
        misses = _misses(linear(points), samples.actions, limits)
    else:
        linear = fit_actor(ensemble.idle, spans, examples, _REWEIGHTINGS, _NO_PRODUCTS)
        misses = wishes - expected(linear(points).T, spans).T
    plain = replace(
        basis, pairs=basis.pairs[:0], weights=np.delete(basis.weights, _products(basis), 0)
    )
    if not _is_curved(plain, samples, misses):
        return linear
    if action_set.ranged.all() and (_shares(misses, samples) < _NEARLY_LINEAR).all():
        return with_gains(least_squares(plain, points, misses, 1e-5), gains)
    actor = fit_actor(basis, spans, examples, 3, _NO_PRODUCTS)
    for _ in range(2):  # move the centres to where the clone is poor
        misses = np.abs(expected(actor(points).T, spans).T - wishes).sum(axis=1) + 1e-9
        actor = rebuilt(ensemble, actor, examples._replace(mass=misses**2), 2 * centres)
        actor = fit_actor(actor, spans, examples, 3, _NO_PRODUCTS)
    return actor


def unexplained(actor: Expansion, samples: Samples, action_set: ActionSet) -> Floats:
    """Return the mean square by which an actor misses each logged score, against its variance."""
    return _shares(action_set.picked(actor(samples.points)) - samples.actions, samples)


def actions_for(data: Transitions) -> ActionSet:
    """Return the actions that a policy may take. Stated `limits` replace the logged ranges."""
    if not data.limits:
        return _widened(data)
    if data.continuous is False:
        raise InputError("limits give an action's range, but continuous=False says it has none.")
    columns = data.actions.reshape(len(data), -1).T
    logged = ActionSet.from_log(data.actions, data.continuous)
    if logged.ranged.all():
        components = list(_widened(data).components)
    else:
        parts = (ActionSet.from_log(column, data.continuous) for column in columns)
        components = [part.components[0] for part in parts]
    for name, (low, high) in data.limits.items():
        whole = data.actions.dtype.kind == "i" and low % 1 == high % 1 == 0 and high - low > _FEW
        marks = ActionSet.marks(len(columns))
        components[data.action_names.index(name)] = Component.between(low, high, marks, whole)
    stays_whole = all(component.values.dtype.kind == "i" for component in components)
    dtype = logged.dtype if stays_whole else np.dtype(float).str
    return ActionSet(tuple(components), logged.shape, dtype)


def _widened(data: Transitions) -> ActionSet:
    """Return the logged actions, with wider ranges where a linear law never met its limits.

    A short log spans only the actions that its few upsets called for. A law that is cut off there
    is no longer the same law, and loses an unstable plant at the next larger upset. So a range
    that such a law set is widened, if the law is exact or the plant is unstable. No limit passes
    0, or 1 or 100 from within 0 to those, or the mirror image of a limit that the log met.
    """
    action_set = ActionSet.from_log(data.actions, data.continuous)
    if not action_set.ranged.all() or data.terminated.all():
        return action_set
    samples = Whitening.of(data, action_set).samples(data)
    limits = at_limits(samples.actions, action_set)
    rows = np.arange(len(samples))[:: 1 + len(samples) // _MOST_ROWS]
    law = _linear_law(samples.points[rows], samples.actions[rows], limits[rows])
    scores = samples.points @ law[:, :-1].T + law[:, -1]
    shares = _shares(_misses(scores, samples.actions, limits), samples)
    enough = len(samples) > _ROWS_PER_GAIN * law.shape[1]
    spanned = np.ptp(scores.clip(-1, 1), axis=0) > 2 * _SPANNED
    opens = enough & spanned & ((shares < EXACT) | _is_unstable(samples[~samples.terminated]))
    components = list(action_set.components)
    for i in np.flatnonzero(opens):
        values, met = components[i].values, limits[:, i]
        ends = _wider(float(values[0]), float(values[-1]), met.min() < 0, met.max() > 0)
        marks, whole = ActionSet.marks(len(components)), values.dtype.kind == "i"
        components[i] = Component.between(*ends, marks, whole)
    return replace(action_set, components=tuple(components))


def _is_unstable(samples: Samples) -> bool:
    """Return whether a linear fit of the plant, left alone, grows."""
    d = samples.increments.shape[1]
    inputs = np.column_stack([samples.inputs, np.ones(len(samples))])
    slopes = np.linalg.lstsq(inputs, samples.increments, rcond=1e-6)[0][:d]
    return bool(np.abs(np.linalg.eigvals(np.eye(d) + slopes)).max() > 1)


def _wider(low: float, high: float, low_met: bool, high_met: bool) -> tuple[float, float]:
    room = _WIDENING * (high - low)
    stops = [*(_USUAL_LIMITS if low >= 0 else [0.0] * bool(high <= 0))]
    stops += [-end for end, met in ((low, low_met), (high, high_met)) if met and low < 0 < high]
    bottom = max([low - room, *(stop for stop in stops if stop <= min(low, 0))])
    top = min([high + room, *(stop for stop in stops if stop >= high)])
    return low if low_met else bottom, high if high_met else top


def _linear_law(inputs: Array, actions: Array, limits: Array) -> Floats:
    """Return gains (k, p + 1) on (inputs, 1), by censored regression with Cauchy weights.

    So neither saturation nor a share of manual or random actions flattens the law.
    """
    x, gains = np.column_stack([inputs, np.ones(len(inputs))]), []
    for action, limit in zip(actions.T, limits.T, strict=True):
        weights = np.where(limit, 1e-6, 1.0)
        for _ in range(_REWEIGHTINGS):
            weighted = x.T * weights
            gain = np.linalg.lstsq(weighted @ x, weighted @ action, rcond=1e-12)[0]
            misses = _misses(x @ gain, action, limit)
            active = (limit == 0) | (misses != 0)
            scale = _CAUCHY * np.median(np.abs(misses[active])) + 1e-9 if active.any() else 1.0
            weights = active / (1 + (misses / scale) ** 2) + 1e-12
        gains.append(gain)
    return np.array(gains)


def _misses(scores: Array, actions: Array, limits: Array) -> Array:
    """Return actions - scores, but 0 where a score is past the limit that the action is at."""
    return np.where(limits * (scores - actions) > 0, 0.0, actions - scores)


def _shares(misses: Array, samples: Samples) -> Floats:
    return (misses**2).mean(axis=0) / (samples.actions.var(axis=0) + 1e-12)


def _is_curved(basis: Expansion, samples: Samples, misses: Array) -> bool:
    """Return whether the Gaussians explain more of the misses than a plane, on held-out rows."""
    columns, counts = basis.features(samples.points).T, [1 + len(basis.metric), len(basis.weights)]
    flat, curved = held_out_errors(columns, misses, counts).diagonal(axis1=1, axis2=2)
    of_misses, of_actions = _WORTH_GAUSSIANS
    return bool((flat - curved > of_misses * flat + of_actions * samples.actions.var(axis=0)).any())


def _products(basis: Expansion) -> Array:
    return 1 + len(basis.metric) + np.arange(len(basis.pairs))
