"""A global terminal value: KBSF's value iteration, shrunk to a few hundred centres.

It is a function of the states and the signals, for ideal actuators and middling unknowns. It is
blurred, but cannot be trapped in a local optimum, and the look-ahead in front of it is precise.
"""

import math
from dataclasses import replace
from itertools import product

import numpy as np

from kernelrl.checks import Floats
from kernelrl.compute.placement import even_points
from kernelrl.models.interface import Outcomes
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.stepping import time_scale
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import apply, as_term, substitute
from kernelrl.solvers.kbsf import ValueIteration
from kernelrl.solvers.predictive.integrators import integration_step
from kernelrl.solvers.predictive.programs import features
from kernelrl.solvers.predictive.settings import Settings, Terminal
from kernelrl.solvers.predictive.smoothing import smooth_rates

__all__ = ["MOST_DIMENSIONS", "with_kernel_value"]

#: Of the states and the signals together.
MOST_DIMENSIONS = 5
_WORK, _FINEST = 60_000, 60  # next states in all, and representatives along one dimension
_CENTRES, _FITTED = 320, 4000
_PENALTY = 20.0  # in the cost's scale, for being beyond a constraint or a range
_STEPS = 4  # of integration, in one step of the decision process
_BASIN = 0.15  # the regulator takes over below this share of the usual cost-to-go


class _Steps:
    """The equations behind the model interface, with the signals as states that stand still."""

    def __init__(self, system: System, settings: Settings, hold: float) -> None:
        e, scales, h = system.equations, settings.scales, as_term(hold / _STEPS)
        self.system, self.inputs = system, [*e.x, *e.signals]
        self.discount = math.exp(-max(e.discount_rate, 0.01 / time_scale(system)[1]) * hold)
        middle = dict(zip(e.variables, e.box.mean(axis=1).tolist(), strict=True))
        fixed = {variable: middle[variable] for variable in [*e.unknowns, e.time]}
        e = replace(e, rates=smooth_rates(e, h)).substituted(
            fixed | dict(zip(e.previous, e.u, strict=True))
        )
        pairs = zip(e.barriers, scales.barriers.tolist(), strict=True)
        beyond = sum((apply("max", -barrier / size, 0) for barrier, size in pairs), as_term(0))
        for x, (low, high), periodic in zip(e.x, e.ranges.tolist(), e.periodic, strict=False):
            beyond += 0 if periodic else 0.1 * abs(x - apply("clip", x, low, high)) / (high - low)
        charge = _PENALTY * scales.cost / e.sample_time * apply("min", 20 * beyond, 1 + beyond)
        moved, [paid] = integration_step(
            e.x, [*e.rates, e.cost + charge], h, settings.look_ahead.stiff
        )
        going = e.goal[0] < 0 if e.goal else as_term(1)
        moved = [apply("where", going, y, x) for y, x in zip(moved, e.x, strict=True)]
        [still, final] = substitute([going, e.final_cost], dict(zip(e.x, moved, strict=True)))
        paid = going * (paid + (1 - still) * final)
        self._step = compile_terms([*self.inputs, *e.u], [paid, still, *moved, *e.signals])
        self.embed = compile_terms(self.inputs, features(e))
        self._worst = _PENALTY * scales.cost / e.sample_time * hold / (1 - self.discount)

    def step(self, states: Floats, actions: Floats) -> Outcomes:
        system, (n, d) = self.system, states.shape
        costs = np.zeros(n * len(actions))
        ends, controls = np.repeat(states, len(actions), axis=0), np.tile(actions, (n, 1))
        for _ in range(_STEPS):
            out = self._step(ends, controls)
            costs, going, ends = costs + out[:, 0], out[:, 1], out[:, 2:]
        failed = ~np.isfinite(costs + ends.sum(axis=1))
        costs, going, ends[failed] = np.where(failed, self._worst, costs), going * ~failed, 0.0
        x = ends[:, : len(system.low)]
        x[:] = np.where(system.periods, x, x.clip(system.low, system.high))
        return Outcomes(-costs.reshape(n, -1), going.reshape(n, -1), ends.reshape(n, -1, 1, d))


@np.errstate(all="ignore")
def with_kernel_value(system: System, settings: Settings) -> Terminal:
    """Return the settings' terminal value, with a kernel value function away from the target."""
    e, rng = system.equations, np.random.default_rng(0)
    low, high = np.vstack([e.ranges[: len(e.x)], e.signal_ranges]).T
    d, actions = len(low), _actions(system)
    count = min(_WORK // len(actions), _FINEST**d)
    points = low + (high - low) * even_points(count, d, rng)
    # A step must outrun the blur, which is about the spacing of the representatives.
    hold = max(time_scale(system)[0] * min(0.75 * count ** (-0.5 / d), 0.25), e.sample_time)
    model = _Steps(system, settings, hold)
    costs = -ValueIteration(model, points, actions, d + 2, tol=1e-3, max_iter=200).values
    costs -= costs.min() * (not e.goal)
    centres = min(_CENTRES, count // 2)
    width = 0.6 * centres ** (-1 / d)
    places = model.embed(points[:_FITTED]) / width
    squares = (places**2).sum(axis=1)
    distances = squares[:, None] + squares[:centres] - 2 * places @ places[:centres].T
    weights = (8 / (8 + distances)) ** 8
    weights /= weights.sum(axis=1, keepdims=True)
    # Least squares, drawn towards each centre's own value.
    ridge, misses = 0.01 * len(places) / centres, costs[: len(places)] - weights @ costs[:centres]
    change = np.linalg.solve(weights.T @ weights + ridge * np.eye(centres), weights.T @ misses)
    return replace(
        settings.terminal,
        widths=np.full(places.shape[1], width),
        centres=places[:centres].astype(np.float32).astype(float),  # which C then stores as floats
        values=(costs[:centres] + change).astype(np.float32).astype(float),
        basin=float(_BASIN * np.median(costs - costs.min())) or 1.0,
    )


def _actions(system: System) -> Floats:
    """Return a grid of controls that holds their ends and their middles, or else their values."""
    e = system.equations
    levels = [
        actuator.values or np.linspace(low, high, 5 if len(e.u) == 1 else 3)
        for actuator, (low, high) in zip(e.actuators, e.ranges[len(e.x) :], strict=True)
    ]
    grid = np.array(
        list(product(*(list(values)[:: max(len(values) // 3, 1)] for values in levels)))
    )
    return grid[np.linspace(0, len(grid) - 1, min(len(grid), 27)).astype(int)]
