"""The optimal equilibrium at middling signals, the regulator about it, and the plant's pace."""

import math
from dataclasses import dataclass, replace

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.lqr import lqr
from kernelrl.models.symbolic.calculus import jacobian
from kernelrl.models.symbolic.definition import Equations
from kernelrl.models.symbolic.equilibria import equilibria
from kernelrl.models.symbolic.stepping import time_scale
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import Term, as_term, substitute
from kernelrl.solvers.predictive.settings import Terminal, carries_controls
from kernelrl.solvers.predictive.smoothing import sampled, smooth_cost, smooth_rates

__all__ = ["Operating", "operating_point", "regulator"]

_STIFFNESS = 1e8  # of the penalty on a rate in the search for the target, in the cost's scale
_LARGE, _SMALL = 0.25, 0.05  # errors, as shares of the ranges
_ENDLESS = 1e4  # times the crossing of a range: a response that shows a mode to be out of reach
_SETTLED = 0.02  # the share of the cost-to-go that is left after the response time


@dataclass(frozen=True, eq=False)
class Operating:
    """Where the plant usually is.

    Attributes:
        rates: the system's, smoothed; for a discrete one, its changes in a unit of time.
        point: values of all the system's variables.
        rests: whether that is an optimal equilibrium, and not just the middle of the ranges.
        resting: which states matter, and so must rest there.
    """

    equations: Equations
    rates: list[Term]
    point: Floats
    rests: bool
    resting: Array

    def slopes(self, terms: list[Term], inputs: list[Term]) -> Floats:
        """Return the Jacobian at the point."""
        flat = [entry for row in jacobian(terms, inputs) for entry in row]
        return sampled(self.equations, flat, self.point[None]).reshape(len(terms), len(inputs))

    def usual_slopes(self, terms: list[Term], inputs: list[Term]) -> Floats:
        """Return the median of the Jacobian nearby."""
        slopes = self.nearby([entry for row in jacobian(terms, inputs) for entry in row])
        return np.median(slopes, axis=0).reshape(len(terms), len(inputs))

    def nearby(self, terms: list[Term]) -> Floats:
        """Return terms at points about this one, which may lie in a dead band or be stuck."""
        e, size = self.equations, len(self.equations.ranges)
        near, moves = (
            np.tile(self.point, (32, 1)),
            np.random.default_rng(0).uniform(-1, 1, (16, size)),
        )
        near[:, :size] += _SMALL * np.diff(e.ranges).T * np.vstack([moves, -moves])
        near[:, -1 - len(e.u) : -1] = near[:, len(e.x) : size]
        return sampled(e, terms, near)

    def escape_time(self) -> float:
        """Return the samples in which the most unstable motion that is common grows by e."""
        e = self.equations
        flat = [entry for row in jacobian(self.rates, e.x) for entry in row]
        growths = []
        for slopes in self.nearby(flat), sampled(e, flat)[:64]:
            poles = np.linalg.eigvals(slopes.reshape(-1, len(e.x), len(e.x))) * e.sample_time
            rates = np.log(np.abs(1 + poles) + 1e-300) if e.discrete else poles.real
            growths.append(np.quantile(rates.max(axis=1), 0.7))
        return 1 / max(*growths, 1e-12)


def operating_point(system: System) -> Operating:
    """Return the best equilibrium, within any goal, with signals and unknowns in mid-range."""
    e, n = system.equations, len(system.low)
    rates = smooth_rates(e, as_term(e.sample_time / 2))
    if e.discrete:
        rates = [(moved - x) / e.sample_time for moved, x in zip(rates, e.x, strict=True)]
    point, size = e.box.mean(axis=1), len(e.ranges)
    middling = dict(zip(e.variables[size:], point[size:].tolist(), strict=True))
    middling |= dict(zip(e.previous, e.u, strict=True))
    smooth = replace(e, rates=rates, cost=smooth_cost(e, e.cost)[0], discrete=False)
    frozen = smooth.substituted(middling)
    resting = system.affecting([e.cost, e.final_cost, *e.barriers, *e.goal])
    found = equilibria(System.of(frozen), frozen.cost, resting, frozen.goal)
    if len(found):
        point[:size], point[-1 - len(e.u) : -1] = found[0], found[0, n:]
    return Operating(e, rates, point, bool(len(found)), resting)


def regulator(system: System, at: Operating, cost_scale: float) -> tuple[Terminal, float]:
    """Return the terminal value, and the samples that a large move takes.

    Both come from LQR, with just enough weight on the controls that they keep their ranges and
    slew limits: after small errors for the former, and after large ones for the latter.
    """
    e, n, m = system.equations, len(system.low), len(system.control_low)
    spans = np.r_[system.span, system.control_span, system.control_span]
    kept = np.r_[at.resting, np.ones(m, bool)]
    pace = max(time_scale(system)[1] / e.sample_time, 1.0)
    hessian = np.zeros((n + m, n + m))
    if at.rests:
        step, weights = _linear_model(system, at, spans, cost_scale)
        both = np.r_[kept, np.ones(m, bool)]
        slews = np.array([a.slew * e.sample_time for a in e.actuators]) / system.control_span
        # A mode that the linearised controls cannot move, as in a unicycle, needs a discount.
        for discount in 1.0, math.exp(-1 / pace):
            model = discount * step[kept][:, both], weights[both][:, both], slews
            small, large = (_within_limits(*model, error) for error in (_SMALL, _LARGE))
            if small is not None and large is not None and _settling(*large) < _ENDLESS * pace:
                hessian[np.ix_(kept, kept)], pace = 2 * cost_scale * small[0], _settling(*large)
                break
    pace = min(pace, e.horizon / e.sample_time)
    hessian /= np.outer(spans[: n + m], spans[: n + m])
    carried = n + m * any(carries_controls(e))
    flat = [entry for row in jacobian(at.rates, [*e.x, *e.u]) for entry in row]
    slopes = np.abs(sampled(e, flat)).reshape(-1, n, n + m) * spans[: n + m]
    sizes = np.median(np.linalg.norm(slopes, axis=2), axis=0)
    weights = _STIFFNESS * cost_scale / e.sample_time * at.resting * (sizes > 0)
    terminal = Terminal(
        rests=at.rests,
        target=at.point[: n + m],
        rest_weights=weights / np.where(sizes > 0, sizes, 1.0) ** 2,
        costate_bounds=100 * cost_scale * pace / system.span,
        hessian=hessian[:carried, :carried],
        widths=np.empty(0),
        centres=np.empty((0, 0)),
        values=np.empty(0),
        basin=1.0,
    )
    return terminal, pace


def _linear_model(
    system: System, at: Operating, spans: Floats, cost_scale: float
) -> tuple[Floats, Floats]:
    """Return one sample's step and weights for (x, previous, u), in units of their ranges."""
    from scipy.linalg import expm

    e, n, m = system.equations, len(system.low), len(system.control_low)
    order = [*e.x, *e.previous, *e.u]
    rates = np.zeros((n + 2 * m, n + 2 * m))
    rates[:n] = at.usual_slopes(at.rates, order) * spans / spans[:n, None] * e.sample_time
    overall = sampled(e, [entry for row in jacobian(at.rates, e.u) for entry in row]).mean(axis=0)
    idle = ~rates[:n, -m:].any(axis=0)  # in a dead zone
    rates[:n, -m:] += idle * overall.reshape(n, m) * spans[-m:] / spans[:n, None] * e.sample_time
    rates[:n][~at.resting] = 0.0
    step = (np.eye(len(rates)) + rates if e.discrete else expm(rates))[: n + m]
    step[n:] = np.eye(m, n + 2 * m, n + m)
    _, surrogate, constants = smooth_cost(e, e.cost)
    second = [entry for row in jacobian(jacobian([surrogate], order)[0], order) for entry in row]
    weights = at.nearby(substitute(second, constants)).mean(axis=0).reshape(len(order), -1)
    weights *= np.outer(spans, spans)
    levels, axes = np.linalg.eigh(weights * e.sample_time / (2 * cost_scale))
    weights = axes * levels.clip(0) @ axes.T
    # Where the cost says little of the states, as before a goal, the regulator must still pull.
    weights[:n, :n] += max(0.1 - np.trace(weights[:n, :n]), 1e-6) / n * np.eye(n)
    return step * math.exp(-e.discount_rate * e.sample_time / 2), weights


def _within_limits(
    step: Floats, weights: Floats, slews: Floats, error: float
) -> tuple[Floats, Floats] | None:
    """Return the cost-to-go's matrix and the closed loop, for errors of this size; or None."""
    m, n = len(slews), len(step) - len(slews)
    level, change = (
        np.eye(m, n + 2 * m, n + m),
        np.eye(m, n + 2 * m, n + m) - np.eye(m, n + 2 * m, n),
    )
    usage = np.vstack([2 * level, change / np.minimum(slews, 2.0)[:, None]])
    found = None
    for price in 10.0 ** np.arange(-6, 2.1, 0.5):
        priced = weights + price * usage.T @ usage
        solved = lqr(step, priced)
        if solved is not None:
            law = np.vstack([np.eye(n + m), solved.gain])
            found = solved.cost_to_go, step @ law
            if error * np.linalg.norm((usage @ law)[:, :n], axis=1).max() <= 1:
                break
    return found


def _settling(cost_to_go: Floats, closed: Floats) -> float:
    samples, power = 1, closed
    whole = np.trace(cost_to_go)
    while (left := np.trace(power.T @ cost_to_go @ power)) > _SETTLED * whole and samples < 2**40:
        samples, power = 2 * samples, power @ power
    # Within the last doubling, take the decay to be exponential.
    return samples * max(
        math.log(_SETTLED) / math.log(min(max(left / whole, 1e-300), _SETTLED)), 0.5
    )
