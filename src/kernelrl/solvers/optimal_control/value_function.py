"""A cost-to-go V = V₀ + W, with the LQR's V₀ as the prior mean and W in an RKHS; its greedy law."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.symbolic.system import System
from kernelrl.rkhs.collocation import Multilevel
from kernelrl.rkhs.functionals import Functionals
from kernelrl.solvers.optimal_control.laws import LocalLaws
from kernelrl.solvers.optimal_control.problem import Problem

__all__ = ["ValueFunction", "part_way", "prior_applied"]

_LEAD = 0.6  # τ, in samples: a half is exact to first order, but barely stable for free controls
_NUDGE = 1e-3  # of a range, for central differences


def _prior_jets(problem: Problem, states: Floats) -> tuple[Floats, Floats, Floats]:
    """Return V₀ with its gradients and Hessians; zeros if there is no LQR.

    An angle enters by its sine, since no smooth W could undo the corner of a wrapped difference.
    """
    system, regulator, (n, d) = problem.system, problem.regulator, states.shape
    if regulator is None or problem.schedule is None:
        return np.zeros(n), np.zeros((n, d)), np.zeros((n, d, d))
    own = problem.schedule.nearest(states)
    gaps, H = states - regulator.centres[own], regulator.hessians[own]
    turns = 2 * np.pi / system.span * (system.periods > 0)
    gaps, first = gaps * np.sinc(turns * gaps / np.pi), np.cos(turns * gaps)
    slopes = regulator.gradients[own] + (H @ gaps[:, :, None])[:, :, 0]
    values = regulator.values[own] + ((regulator.gradients[own] + slopes) * gaps).sum(axis=1) / 2
    bends = (slopes * turns**2 * gaps)[:, :, None] * np.eye(d)
    return values, slopes * first, first[:, :, None] * H * first[:, None] - bends


def prior_applied(problem: Problem, functionals: Functionals) -> Floats:
    """Return each functional of V₀."""
    n, terms, d = functionals.points.shape
    jets = _prior_jets(problem, functionals.points.reshape(-1, d))
    table = np.concatenate([jet.reshape(n, terms, -1) for jet in jets], axis=2)
    return (table[:, :, : functionals.factors.shape[2]] * functionals.factors).sum(axis=(1, 2))


@dataclass(frozen=True, eq=False)
class ValueFunction:
    """V₀ + W + `offset`, in the costs of `problem.system`."""

    problem: Problem
    correction: Multilevel
    offset: float

    def values(self, states: Floats) -> Floats:
        return _prior_jets(self.problem, states)[0] + self.correction.values(states) + self.offset

    def gradients(self, states: Floats) -> Floats:
        return _prior_jets(self.problem, states)[1] + self.correction.gradients(states)

    def greedy_laws(self, states: Floats) -> LocalLaws:
        """Return the policy update (C.2) as local models about these states.

        The paper's control solves M u + r + g'∇V(x) = 0. Held for a sample, that chatters where M
        is small, so ∇V is taken a time τ into the sample: ∇V + τ H (f + g u), with H the convex
        part of V's Hessian. The two agree as the sample time falls to 0.
        """
        system = self.problem.system
        gradients, hessians = self.gradients(states), _slopes(system, self.gradients, states)
        hessians = (hessians + hessians.mT) / 2
        scales = np.outer(system.span, system.span)
        levels, axes = np.linalg.eigh(hessians * scales)
        ahead = _LEAD * system.sample_time * (axes * levels.clip(0)[:, None]) @ axes.mT / scales

        def controls(x: Floats) -> Floats:
            g, moves = system.control_matrix(x), system.drift(x)
            slopes = gradients + _times(hessians, x - states) + _times(ahead, moves)
            unheld, M = system.greedy(x, slopes)
            return np.linalg.solve(M + g.mT @ ahead @ g, M @ unheld[:, :, None])[:, :, 0]

        law = controls(states), _slopes(system, controls, states)
        parts = states, self.values(states), gradients, hessians, *law
        sound = np.isfinite(np.hstack([part.reshape(len(states), -1) for part in parts])).all(1)
        return LocalLaws(system, *(np.nan_to_num(part[sound | ~sound.any()]) for part in parts))


def part_way(old: LocalLaws, new: LocalLaws, share: float) -> LocalLaws:
    """Return the new laws with their controls only this share of the way from the old ones."""

    def controls(states: Floats) -> Floats:
        return (1 - share) * old(states) + share * new(states)

    gains = _slopes(new.system, controls, new.centres)
    return LocalLaws(new.system, *new.parts._replace(controls=controls(new.centres), gains=gains))


def _slopes(system: System, function: Callable[[Floats], Floats], states: Floats) -> Floats:
    nudges = np.diag(_NUDGE * system.span)
    changes = [(function(states + n) - function(states - n)) / (2 * n.sum()) for n in nudges]
    return np.stack(changes, axis=-1)


def _times(matrices: Floats, vectors: Floats) -> Floats:
    return (matrices @ vectors[:, :, None])[:, :, 0]
