"""Learn the sudden events: an episode terminating, and an on-off column flipping.

Least squares would blur them, so each gets a logistic regression. Termination and the last step's
reward are functions of the action and the next state, in which limits and goals are usually
simple shapes.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from kernelrl.checks import Array, Floats
from kernelrl.compute.neighbors import Neighbors
from kernelrl.models.regression.choices import Examples, fit_choices
from kernelrl.models.regression.dynamics import Dynamics
from kernelrl.models.regression.expansion import Expansion, draw, products
from kernelrl.models.regression.hazards import hazard_posterior
from kernelrl.models.regression.metrics import learn_metric
from kernelrl.models.regression.ridge import Regression
from kernelrl.models.regression.samples import Samples, at_most
from kernelrl.models.regression.thresholds import SHARPNESS, find_thresholds

__all__ = ["Termination", "extent", "learn_switching", "learn_termination", "losses"]

_CENTRES, _OVERLAP = 64, 1.2
_ACTION_SCALE = 0.2
_MOST_EVENTS, _MOST_OTHERS = 1500, 3000
# Products are held back most: beyond the data they would invent events.
_PENALTY, _LINEAR_FACTOR, _PRODUCT_FACTOR = 0.001, 0.5, 400.0
_INVENTED, _INVENTED_MASS = 1500, 0.1
_TWO_CLASSES = np.array([[0, 2, 0]])
_ENDINGS_TO_LEARN_METRIC, _METRIC_FLOOR = 6, 0.1
_PULL_OF_ENDINGS = 1.5  # on the centres, against that of all the steps
_APART, _LEAST_APART = 0.5, 1.0  # of the final rewards' range, and in typical rewards
_LEAST_MASS = 30.0
_CERTAIN = 30.0
_FEW_LOSSES, _LONGEST_AHEAD = 200, 100


class Termination(NamedTuple):
    """`function` and `thresholds` are as in `ModelArrays`, and `seen` are their inputs.

    `deviations` are posterior draws of the log-odds' weights, less those of `function`. Only a
    model with such draws tells whether its endings are `costly`.
    """

    function: Expansion
    thresholds: Array
    seen: Array
    deviations: Floats
    costly: bool

    def drawn(self, index: int, luck: float) -> "Termination":
        """Return a draw. A `luck` of 1 or -1 moves costly thresholds to an end of their gaps."""
        thresholds = self.thresholds.copy()
        thresholds[..., -1] -= self.costly * luck * SHARPNESS / 2
        function = self.function.shifted(self.deviations[index])
        return self._replace(function=function, thresholds=thresholds)


def learn_termination(
    samples: Samples, dynamics: Dynamics, rng: np.random.Generator, draws: int = 0
) -> tuple[Termination, ...]:
    """Learn when an episode terminates, and what its last step pays.

    Where those payments fall far apart, as for a landing and a crash, each kind is learnt alone.
    """
    finals = np.sort(samples.rewards[samples.terminated])
    gaps = np.diff(finals)
    if not gaps.any() or gaps.max() <= max(_APART * np.ptp(finals), _LEAST_APART):
        return (_learn_kind(samples, samples.terminated, dynamics, rng, draws),)
    bad = samples.terminated & (samples.rewards <= finals[gaps.argmax()])
    rest = samples[np.flatnonzero(~bad)]  # The second kind's chance is given that the first fails.
    return (
        _learn_kind(samples, bad, dynamics, rng, draws),
        _learn_kind(rest, rest.terminated, dynamics, rng, draws),
    )


def _learn_kind(
    samples: Samples, kind: Array, dynamics: Dynamics, rng: np.random.Generator, draws: int
) -> Termination:
    rows, mass = _telling_rows(kind, rng, samples.weights)
    chosen, ended, d = samples[rows], kind[rows], samples.increments.shape[1]
    inputs = chosen.inputs
    inputs[:, :d] += _increments(
        chosen.increments, dynamics.increments(chosen.regressors()), chosen.terminated
    )
    costly = bool(draws and kind.any() and losses(samples)[kind].mean() > 0.5)
    thresholds, fallen = find_thresholds(
        replace(samples, terminated=kind), inputs[:, :d], ended, costly
    )
    basis = _ending_basis(inputs, ended, ended & ~fallen, d, rng)
    finals = _final_rewards(basis, inputs[ended], chosen.rewards[ended])
    points, outcomes, mass = inputs[~fallen], ended[~fallen], mass[~fallen]
    count = mass[outcomes].sum()
    if costly and 0 < count < _FEW_LOSSES and not outcomes.all():
        log_odds, deviations = hazard_posterior(basis, points, outcomes, mass, draws, rng)
    else:
        invented = _elsewhere(points, outcomes, d, rng)
        outcomes = np.append(outcomes, np.zeros(len(invented), dtype=bool))
        mass = np.append(mass, np.full(len(invented), _INVENTED_MASS))
        log_odds = _log_odds_of_few(basis, np.vstack([points, invented]), outcomes, mass)
        deviations = np.zeros((draws, len(log_odds)))
        deviations[:, 0] = rng.standard_normal(draws) / np.sqrt(1 + count)  # of a count's logarithm
    function = basis.with_weights(np.column_stack([log_odds, finals]))
    return Termination(function, thresholds, inputs, deviations[..., None], costly)


def losses(samples: Samples) -> Array:
    """Return which endings pay less than an episode of the usual length would go on to earn."""
    going = samples.rewards[~samples.terminated]
    steps = min(len(samples) / len(samples.firsts), _LONGEST_AHEAD)
    return samples.terminated & (samples.rewards < (steps * going.mean() if len(going) else 0))


def learn_switching(samples: Samples, rng: np.random.Generator) -> Expansion:
    """Return the log-odds that each switch is on after a step, given the state and the action."""
    rows, mass = _telling_rows(np.abs(samples.flips()).sum(axis=1) > 0, rng)
    chosen, d = samples[rows], samples.increments.shape[1]
    pairs, reads = products(d, chosen.inputs.shape[1]), samples.switches[:, 0]
    metric = _plain_metric(chosen.inputs, d)
    basis = Expansion.over(chosen.inputs, metric, _CENTRES, rng, overlap=_OVERLAP, pairs=pairs)
    on = (chosen.points + chosen.increments) @ reads[:, :d].T + reads[:, d] > 0.5
    return basis.with_weights(
        np.transpose([_log_odds(basis, chosen.inputs, o, mass) for o in on.T])
    )


def extent(inputs: Array, d: int, rng: np.random.Generator) -> Expansion:
    """Return Gaussians that cover the inputs of `learn_termination`, to measure distance from."""
    return Expansion.over(inputs, _plain_metric(inputs, d), _CENTRES, rng, overlap=_OVERLAP)


def _telling_rows(
    events: Array, rng: np.random.Generator, weights: Array | None = None
) -> tuple[Array, Array]:
    """Return events, the steps just before them and some others, and for how many each stands."""
    weights = np.ones(len(events)) if weights is None else weights
    marked = at_most(_MOST_EVENTS, np.flatnonzero(events * weights), rng)
    close = np.zeros(len(events), dtype=bool)
    close[np.maximum(marked[:, None] - np.arange(1, 4), 0)] = True
    near, others = (np.flatnonzero((~events & part) * weights) for part in (close, ~close))
    groups = marked, near, at_most(_MOST_OTHERS, others, rng)
    pairs = zip(groups, (events, near, others), strict=True)
    mass = [weights[some] * weights[every].sum() / weights[some].sum() for some, every in pairs]
    return np.concatenate(groups), np.concatenate(mass)


def _increments(logged: Array, predicted: Array, ended: Array) -> Array:
    """Return the logged increments, but the model's where an ending left a placeholder."""
    if ended.all():
        return predicted
    misses = np.linalg.norm(logged - predicted, axis=1)
    small = 0.3 * np.linalg.norm(predicted, axis=1)
    false = ended & (misses > np.maximum(3 * np.quantile(misses[~ended], 0.75), small))
    return np.where(false[:, None], predicted, logged)


def _elsewhere(inputs: Array, ended: Array, d: int, rng: np.random.Generator) -> Array:
    """Return points in and around the data that are far from every ending.

    They count as not ending, lest a hole in the data, or its edge, pass for a goal.
    """
    mixture = rng.uniform(-0.3, 1.3, (_INVENTED, 1))
    points = mixture * draw(inputs, _INVENTED, rng) + (1 - mixture) * draw(inputs, _INVENTED, rng)
    points[:, d:] = draw(inputs, _INVENTED, rng)[:, d:]
    if ended.all() or not ended.any():
        return points[:0]
    states, others = (inputs[rows, :d].astype(float) for rows in (ended, ~ended))
    terminations, where = Neighbors(states), points[:, :d].copy()
    # Squared distances. Scattered endings may well have others between them.
    spacing = np.median(terminations.query(states, 3)[0][:, -1])
    to_ending, to_other = (
        index.query(where, 1)[0][:, 0] for index in (terminations, Neighbors(others))
    )
    return points[to_ending > np.maximum(2 * to_other, 2 * spacing)]


def _plain_metric(inputs: Array, d: int) -> Array:
    return np.diag(np.where(np.arange(inputs.shape[1]) < d, 1.0, _ACTION_SCALE))


def _ending_basis(
    inputs: Array, ended: Array, puzzling: Array, d: int, rng: np.random.Generator
) -> Expansion:
    """Return features that are finest around the endings, since a goal may be small.

    The metric is learnt from the `puzzling` endings, which no threshold explains.
    """
    metric, pairs, count = _plain_metric(inputs, d), products(d, inputs.shape[1]), int(ended.sum())
    if not count:
        return Expansion.over(inputs, metric[:, :1], 2, rng, overlap=_OVERLAP)
    chances = np.where(ended, _PULL_OF_ENDINGS / count, 1 / len(inputs))
    if puzzling.sum() >= _ENDINGS_TO_LEARN_METRIC:
        rows = draw(np.arange(len(inputs)), min(len(inputs), _MOST_EVENTS), rng, chances)
        labels = puzzling[rows, None].astype(float)
        learnt = learn_metric(
            inputs[rows], labels, metric, rng, overlap=_OVERLAP, pairs=pairs
        ).metric
        # No direction is dropped, since a rare kind of ending may lie along it.
        metric = np.linalg.cholesky(learnt @ learnt.T + (_METRIC_FLOOR * metric) ** 2)
    centres = _CENTRES + min(count // 3, _CENTRES)
    return Expansion.over(
        inputs, metric, centres, rng, overlap=_OVERLAP, pairs=pairs, chances=chances
    )


def _log_odds(basis: Expansion, inputs: Array, outcomes: Array, mass: Array) -> Array:
    penalties = _PENALTY * basis.penalties(_LINEAR_FACTOR, _PRODUCT_FACTOR)
    penalties[0] = 1e-6
    weights = np.zeros((len(penalties), 2))
    if outcomes.all() or not outcomes.any():
        weights[0, int(outcomes[0])] = _CERTAIN
    else:
        weights[0, 1] = np.log(mass[outcomes].sum() / mass[~outcomes].sum())
        examples = Examples(inputs, np.eye(2)[outcomes * 1], mass)
        weights = fit_choices(
            basis.with_weights(weights), _TWO_CLASSES, examples, penalties, 20
        ).weights
    return weights[:, 1] - weights[:, 0]


def _log_odds_of_few(basis: Expansion, inputs: Array, outcomes: Array, mass: Array) -> Array:
    """Fit a handful of events as if they were more, or they would be blurred to the wrong place.

    The odds are then lowered all over, until no more events are expected than there were.
    """
    seen = mass[outcomes].sum()
    boost = max(1.0, _LEAST_MASS / seen) if seen else 1.0
    weights = _log_odds(basis, inputs, outcomes, np.where(outcomes, boost * mass, mass))
    if boost > 1:
        fitted, shifts = basis.with_weights(weights[:, None])(inputs), np.linspace(-8, 0, 33)
        weights[0] += np.interp(seen, mass @ expit(fitted + shifts), shifts)
    return weights


def _final_rewards(basis: Expansion, inputs: Array, rewards: Array) -> Array:
    weights = np.zeros(len(basis.weights))
    if not len(rewards):
        return weights
    mean, unit = rewards.mean(dtype=float), rewards.std(dtype=float)
    if unit > 0:
        ridge = Regression(basis, inputs, (rewards - mean)[:, None] / unit).ridge()
        weights = unit * ridge.function().weights[:, 0]
    weights[0] += mean
    return weights
