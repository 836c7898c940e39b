"""Find what the equations miss: which rate, as a function of what, and whether it is worth it.

Candidates are ranked by their evidence in the linearised problem, which takes no fit. The best are
fitted, and one is kept if it lowers the deviance on held-out blocks of rows.

A correction could mimic an unknown, as a function of x mimics k in k x. It is then kept orthogonal
to that unknown's effect along the log (Plumlee 2017), so the unknown keeps the value that fits best
by itself, which is what remains where the correction fades.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import combinations

import numpy as np
from scipy.linalg import orth

from kernelrl.checks import Floats
from kernelrl.compute.threads import parallel_map
from kernelrl.models.grey_box.fitting import Fit
from kernelrl.models.grey_box.kernel import Kernel, arguments_of
from kernelrl.models.symbolic.calculus import depends, jacobian
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.terms import Term

__all__ = ["MOST_KERNELS", "SIGNIFICANT", "ambiguities", "corrected", "sizes"]

MOST_KERNELS = 3
SIGNIFICANT = 20.0  # a fall in the deviance that chance does not give
_COUNTS = {1: (6, 10, 16), 2: (4, 5)}  # centres along each axis, by the number of arguments
_TRIED, _PAIRED_RATES, _PAIRED_ARGUMENTS = 3, 3, 4
_NEGLIGIBLE = 0.005  # of a rate's size
_STIFFER = 1e-4  # of the process noise's variance
_SIZES = np.logspace(0, 7, 29)  # prior variances, in units of the best-known direction's error


def corrected(fit: Fit) -> Fit:
    """Return the fit with every correction that earns its place."""
    while len(fit.structure.kernels) < MOST_KERNELS and np.isfinite(fit.misfit):
        jobs = [(fit, kernel) for kernel in _candidates(fit)]
        # Process noise that stands in for a missing term also hides it, so look with less too.
        if fit.restless and np.isfinite((stiff := _stiffened(fit)).misfit):
            jobs = [*jobs[:1], *((stiff, kernel) for kernel in _candidates(stiff)[:2])]
        shapes = {(k.state, k.arguments, k.count): (fit, guide, k) for guide, k in jobs}
        rivals = parallel_map(lambda job: _with(*job), shapes.values())
        rivals = sorted((rival for rival in rivals if np.isfinite(rival.misfit)), key=_merit)
        # Two arguments gain faster at first, so the best with one is fitted to the end as well.
        simple = [rival for rival in rivals if len(rival.structure.kernels[-1].arguments) == 1]
        finalists = dict.fromkeys(rivals[:1] + simple[:1])
        best = min(
            parallel_map(lambda r: _resized(_resized(r)), finalists), key=_merit, default=fit
        )
        if not _merit(best) < _merit(fit) - SIGNIFICANT / 2 or _is_negligible(best):
            break
        fit = best
    return fit


def sizes(fit: Fit) -> list[float]:
    """Return each correction's root mean square along the log."""
    structure, points = fit.structure, _visited(fit)
    ends = np.cumsum([structure.count, *map(len, structure.kernels)])
    pairs = zip(structure.kernels, np.split(structure.values(fit.point), ends)[1:], strict=False)
    return [float(np.sqrt(np.mean((kernel.table(points) @ w) ** 2))) for kernel, w in pairs]


def ambiguities(fit: Fit) -> Floats:
    """Return the change in each unknown that matters as much as the corrections that mimic it."""
    squares = np.zeros(fit.structure.count)
    for kernel, size in zip(fit.structure.kernels, sizes(fit), strict=True):
        for j, effect in _mimicked(fit, kernel.state, kernel.arguments).items():
            squares[j] += size**2 / (np.mean(effect**2) + 1e-300)
    return np.sqrt(squares)


def _visited(fit: Fit) -> Floats:
    """Return the value of each of `arguments_of` in each row."""
    return np.column_stack([fit.track.states[:, : fit.structure.order], fit.rows.inputs])


def _along(fit: Fit, terms: list[Term]) -> Floats:
    e, times = fit.structure.system.equations, fit.records.ages * fit.structure.wiring.step
    evaluate = compile_terms([*arguments_of(e), *e.unknowns, e.time], terms)
    return evaluate(_visited(fit), fit.track.states[:, fit.structure.unknowns], times[:, None])


def _is_negligible(fit: Fit) -> bool:
    """Return whether the last correction is a trifle, such as the error of an integrator."""
    rate = _along(fit, [fit.structure.system.equations.rates[fit.structure.kernels[-1].state]])
    return bool(sizes(fit)[-1] < _NEGLIGIBLE * np.sqrt(np.mean(rate**2)))


def _mimicked(fit: Fit, state: int, arguments: tuple[int, ...]) -> dict[int, Floats]:
    """Return the effects along the log of the unknowns that act only as such a kernel could."""
    e = fit.structure.system.equations
    others = [v for i, v in enumerate([*arguments_of(e), e.time]) if i not in arguments]
    elsewhere = depends(
        [*e.rates[:state], *e.rates[state + 1 :], *fit.structure.readings], e.unknowns
    )
    slopes = jacobian([e.rates[state]], e.unknowns)[0]
    found = [
        j
        for j, slope in enumerate(slopes)
        if not (elsewhere[j] or slope.equals(0) or any(depends([slope], others)))
    ]
    return {j: _along(fit, [slopes[j]])[:, 0] for j in found}


def _merit(fit: Fit) -> float:
    """Return the held-out deviance, plus a price for each argument of a correction."""
    arguments = sum(len(kernel.arguments) for kernel in fit.structure.kernels)
    return fit.jackknife[1] + SIGNIFICANT / 2 * arguments


@np.errstate(all="ignore")
def _stiffened(fit: Fit) -> Fit:
    """Return the fit with far less process noise, and its errors weighted to unit size again."""
    stiff = replace(fit, noise=fit.noise._replace(process=_STIFFER * fit.noise.process))
    stiff = stiff.improved(3).recounted()
    squares = (stiff.track.innovations**2 / stiff.track.variances).sum()
    return stiff.reweighted(np.isfinite(stiff.track.variances).sum() / squares)


def _with(fit: Fit, guide: Fit, kernel: Kernel) -> Fit:
    """Return the fit with another kernel, whose weights start from where they suit the guide."""
    structure = replace(fit.structure, kernels=(*fit.structure.kernels, kernel))
    point = np.append(guide.point, np.zeros(len(kernel)))
    start = replace(guide, structure=structure, point=point).improved(4)
    fit = replace(fit, structure=structure, point=start.point, local=start.local)
    return fit.tuned(4).converged(2)


def _resized(fit: Fit) -> Fit:
    """Refit with a last kernel that is large enough: its size was chosen under more noise."""
    *others, kernel = fit.structure.kernels
    point, own = fit.point.copy(), slice(-len(kernel), None)
    factor = max(1.0, 2 * float(np.sqrt(np.mean(point[own] ** 2))))
    point[own] /= factor
    kernels = *others, replace(kernel, size=factor * kernel.size)
    return replace(fit, structure=fit.structure.adjusted(kernels=kernels), point=point).converged(4)


def _candidates(fit: Fit) -> list[Kernel]:
    """Return the most promising kernels, each with the size that suits it."""
    screen, e = _Screen(fit), fit.structure.system.equations
    # In closed loop a set-point would stand in for the state that follows it.
    aims = np.array(depends([e.cost], e.signals)) > np.array(depends(e.rates, e.signals))
    barred = {len(e.ranges) + i for i in np.flatnonzero(aims)}
    moving = [i for i in np.flatnonzero(screen.high > screen.low).tolist() if i not in barred]
    found = screen.ranked((state, (i,)) for state in range(len(e.x)) for i in moving)
    for state in list(dict.fromkeys(kernel.state for _, kernel in found))[:_PAIRED_RATES]:
        best = [k.arguments[0] for _, k in found if k.state == state and len(k.arguments) == 1]
        chosen = sorted({*best[:_PAIRED_ARGUMENTS], state} & {*moving})
        found += screen.ranked((state, pair) for pair in combinations(chosen, 2))
    found.sort(key=lambda pair: -pair[0])
    least = max(SIGNIFICANT / 2, 0.3 * found[0][0]) if found else 0.0
    promising = [kernel for gain, kernel in found if gain > least]
    single = [kernel for kernel in promising if len(kernel.arguments) == 1]
    return list(dict.fromkeys([*single[:1], *promising]))[:_TRIED]


class _Screen:
    """The evidence for further weights, once the present parameters have had their say."""

    def __init__(self, fit: Fit) -> None:
        self.fit, self.points = fit, _visited(fit)
        e = fit.structure.system.equations
        self.low, self.high = np.quantile(self.points, [0.002, 0.998], axis=0)
        self.periods = np.append(fit.structure.system.periods, np.zeros(len(e.u + e.signals)))
        self.high = np.minimum(self.high, self.low + np.where(self.periods, self.periods, np.inf))
        self.high[self.high - self.low < 1e-9 * np.abs(self.high)] = -np.inf
        table = fit.jacobian.reshape(-1, fit.jacobian.shape[2])
        prior = np.diag(np.sqrt(np.append(fit.prior[1], np.ones(len(e.x)))))
        self.basis = np.linalg.qr(np.vstack([table[:, :-1], prior]))[0][: len(table)]
        self.errors = table[:, -1]

    def ranked(self, shapes: Iterable[tuple[int, tuple[int, ...]]]) -> list[tuple[float, Kernel]]:
        """Return the gain and the best kernel for each rate and its arguments, best first."""
        return sorted(parallel_map(self._best, list(shapes)), key=lambda pair: -pair[0])

    def _best(self, shape: tuple[int, tuple[int, ...]]) -> tuple[float, Kernel]:
        state, arguments = shape
        ranges = tuple((float(self.low[i]), float(self.high[i])) for i in arguments)
        periods = tuple(float(self.periods[i]) for i in arguments)
        kernels = (Kernel(state, arguments, ranges, periods, n) for n in _COUNTS[len(arguments)])
        effects = list(_mimicked(self.fit, state, arguments).values())
        return max((self._sized(kernel, effects) for kernel in kernels), key=lambda pair: pair[0])

    @np.errstate(all="ignore")
    def _sized(self, kernel: Kernel, effects: list[Floats]) -> tuple[float, Kernel]:
        """Return twice the log of the Bayes factor, at the prior size that makes it largest."""
        table = kernel.table(self.points)
        if effects and np.isfinite(overlaps := table.T @ np.transpose(effects)).all():
            vectors = orth(overlaps / (np.linalg.norm(overlaps, axis=0) + 1e-300), 1e-6)
            kernel = replace(kernel, avoided=tuple(map(tuple, vectors.T.tolist())))
        J = self.fit.response(kernel.state, table @ kernel.basis).reshape(-1, len(kernel))
        shared = self.basis.T @ J
        information = J.T @ J - shared.T @ shared
        if not (np.isfinite(information).all() and information.trace() > 0):
            return 0.0, kernel
        values, vectors = np.linalg.eigh(information)
        variances, scores = _SIZES[:, None] / values[-1], (self.errors @ J @ vectors) ** 2
        growth = 1 + variances * values.clip(0)
        gains = (variances * scores / growth - np.log(growth)).sum(axis=1)
        return float(gains.max()), replace(kernel, size=float(variances[gains.argmax(), 0] ** 0.5))
