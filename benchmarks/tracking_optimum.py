"""What tracking.py compares with: IPOPT's optimum, a grid's, and predictive control by fatrop.

All know the true state and unknowns, and keep the limits only at the samples. IPOPT and fatrop see
dry friction as a steep tanh.
"""

import hashlib
import inspect
import itertools
import json
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import casadi
import numpy as np
from scipy import sparse
from tracking_runs import advance, runge_kutta

CACHE = Path(tempfile.gettempdir()) / "kernelrl-tracking"
SLIP = 0.1  # the speed at which smoothed friction is nearly full

casadi.GlobalOptions.setNumpyMode(-1)  # NumPy's functions take symbols, with no warning


def cache_path(plant, *key, suffix=".json"):
    """Return a file's name, which changes with the key, with the plant and with this module."""
    text = repr([inspect.getsource(type(plant)), Path(__file__).read_text(), key])
    CACHE.mkdir(exist_ok=True)
    return CACHE / f"{plant.name}_{hashlib.sha256(text.encode()).hexdigest()[:16]}{suffix}"


def remembered(plant, key, compute):
    if not (path := cache_path(plant, key)).exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def optimum(plant, stretch, unknowns, i):
    """Return the least cost of run i's stretch, from the state in which it began."""
    given = [part[..., i] for part in (stretch.state, stretch.queued, stretch.signals, unknowns)]
    since = int(min(stretch.since[0, i], plant.dwell))
    key = [" ".join(f"{value:.6g}" for value in part.flat) for part in given], since
    if plant.values:
        return remembered(plant, key, lambda: _on_grid(plant, *given, since))
    return remembered(plant, key, lambda: _by_ipopt(plant, *given))


@cache
def _sample(plant):
    """Return the function (x, u, previous u, s, p) -> (next x, cost)."""
    sizes = (
        len(plant.scale),
        len(plant.low),
        len(plant.low),
        len(plant.signals),
        len(plant.unknowns),
    )
    inputs = [casadi.SX.sym("v", size) for size in sizes]
    u, before, s, p = map(casadi.vertsplit, inputs[1:])

    def slopes(y):
        x = casadi.vertsplit(y)[:-1]
        rates = plant.rates(x, u, s, p)
        if plant.rubbing:
            i, friction = plant.rubbing
            rates[i] -= friction * casadi.tanh(x[i] / SLIP)
        return casadi.vertcat(*rates, plant.cost(x, u, before, s))

    y = casadi.vertcat(inputs[0], 0)
    for _ in range(plant.coarse_steps):
        y = runge_kutta(slopes, y, plant.dt / plant.coarse_steps)
    return casadi.Function("sample", inputs, [y[:-1], y[-1]], {"cse": True})


class Problem:
    """Multiple shooting over `horizon` samples, scaled, and ordered by stages as fatrop needs.

    A stage holds the state, the last control if it matters, and the control. The parameters are
    the first stage's state, the signals, the unknowns, the cost's unit and the samples left.
    """

    def __init__(self, plant, horizon):
        self.plant, self.horizon = plant, horizon
        d, m, span = len(plant.scale), len(plant.low), plant.high - plant.low
        self.scale = np.r_[plant.scale, span if plant.slew < np.inf else []]
        self.width, self.span = len(self.scale) + m, span
        first, s, p, unit, left = parameters = [
            casadi.SX.sym("p", size)
            for size in (len(self.scale), len(plant.signals), len(plant.unknowns), 1, 1)
        ]
        states = [casadi.SX.sym("z", len(self.scale)) for _ in range(horizon + 1)]
        controls, total, rows = [casadi.SX.sym("v", m) for _ in range(horizon)], 0, []
        for k, z in enumerate(states):
            x = z[:d] * plant.scale
            if k < horizon:
                u = controls[k] * span
                before = z[d:] * span if plant.slew < np.inf else u
                moved, cost = _sample(plant)(x, u, before, s, p)
                if plant.timed:
                    moved, cost = casadi.if_else(k < left, moved, x), cost * (k < left)
                following = casadi.vertcat(moved, u)[: len(self.scale)] / self.scale
                rows.append((states[k + 1] - following, 0, 0))
                rows.append((controls[k], plant.low / span, plant.high / span))
                if plant.slew < np.inf:
                    step = plant.slew * plant.dt / span
                    rows.append((controls[k] - z[d:], -step, step))
                total += cost
            margins = casadi.vertcat(*plant.margins(casadi.vertsplit(x)))
            rows.append((margins, 0, np.inf) if k else (z - first / self.scale, 0, 0))
        total += plant.final_cost(casadi.vertsplit(x))
        stages = [part for pair in zip(states, controls, strict=False) for part in pair]
        self.nlp = {
            "x": casadi.vertcat(*stages, states[-1]),
            "p": casadi.vertcat(*parameters),
            "f": total / unit,
            "g": casadi.vertcat(*(row[0] for row in rows)),
        }
        low, high = (np.concatenate([np.full(r[0].numel(), r[j]) for r in rows]) for j in (1, 2))
        self.bounds, self.equality = {"lbg": casadi.DM(low), "ubg": casadi.DM(high)}, low == high

    def after_delay(self, x, queued, s, p):
        """Return the first stage's state, which the queued commands lead to, and their cost."""
        paid = 0.0
        for before, u in itertools.pairwise(queued):
            x, cost = _sample(self.plant)(x, u, before, s, p)
            paid += float(cost)
        return np.r_[np.ravel(x), queued[-1]][: len(self.scale)], paid

    def resting(self, first, control):
        """Return the guess in which nothing moves."""
        stage = np.r_[first / self.scale, control / self.span]
        return np.tile(stage, self.horizon + 1)[: -len(control)]


@cache
def _ipopt(plant):
    problem = Problem(plant, plant.length - plant.delay)
    options = {"print_level": 0, "sb": "yes", "tol": 1e-8, "max_iter": 400}
    solver = casadi.nlpsol("best", "ipopt", problem.nlp, {"print_time": False, "ipopt": options})
    return problem, solver


def _by_ipopt(plant, x, queued, s, p):
    problem, solver = _ipopt(plant)
    first, paid = problem.after_delay(x, queued, s, p)
    unit = cost_unit(plant)
    parameters = np.r_[first, s, p, unit, problem.horizon]
    for control in queued[-1], (plant.low + plant.high) / 2:
        result = solver(x0=problem.resting(first, control), p=parameters, **problem.bounds)
        if solver.stats()["success"]:
            return paid + unit * float(result["f"])
    return np.nan


@cache
def cost_unit(plant):
    """Return the cost of one sample at one end of the signals' ranges, for a plant at the other."""
    low, high = np.reshape(list(plant.signals.values()), (-1, 2)).T
    x, u = plant.start(low, [np.mean(ends) for ends in plant.unknowns.values()])
    return float(plant.dt * plant.cost(x, u, u, high)) or 0.01


def _on_grid(plant, x, queued, s, p, since):
    """Return what the policy of backward induction costs, for two states and one switch."""
    axes, values = [np.linspace(*axis) for axis in plant.grid], np.array(plant.values, float)
    points = np.reshape(np.meshgrid(*axes, indexing="ij"), (2, -1))
    moves = [advance(plant, points, [u], [u], s, p) for u in values]
    costs = [cost + 1e4 * np.maximum(-margin, 0) for _, cost, margin in moves]
    weights = [_interpolation(axes, ends) for ends, _, _ in moves]
    # value[j][:, w] is for a plant that holds values[j], and must do so for w samples more.
    value, choices = np.zeros((len(values), points.shape[1], plant.dwell)), []
    for _ in range(plant.length):
        held = np.array([c[:, None] + w @ v for c, w, v in zip(costs, weights, value, strict=True)])
        switch, stay = held[:, :, -1], held[:, :, 0]
        best, least = switch.argmin(axis=0), switch.min(axis=0)
        choices.append(np.where(stay <= least, np.arange(len(values))[:, None], best).astype("i1"))
        value = np.concatenate([np.minimum(stay, least)[..., None], held[:, :, :-1]], axis=2)
    x, j, total = x[:, None], np.abs(values - queued[-1]).argmin(), 0.0
    for choice in reversed(choices):
        nearest = _interpolation(axes, x).argmax()
        chosen = choice[j, nearest] if since >= plant.dwell else j
        j, since = chosen, since + 1 if chosen == j else 1
        x, cost, _ = advance(plant, x, [values[j]], [values[j]], s, p)
        total += cost[0]
    return total


def _interpolation(axes, points):
    columns, weights = np.zeros((1, points.shape[1]), int), np.ones((1, points.shape[1]))
    for axis, along in zip(axes, points, strict=True):
        place = np.interp(along, axis, np.arange(len(axis))).clip(0, len(axis) - 1 - 1e-9)
        below, share = columns * len(axis) + place.astype(int), place % 1
        columns = np.vstack([below, below + 1])
        weights = np.vstack([weights * (1 - share), weights * share])
    starts = np.arange(0, columns.size + 1, len(columns))
    shape = points.shape[1], len(axes[0]) * len(axes[1])
    return sparse.csr_array((weights.T.ravel(), columns.T.ravel(), starts), shape)


class Fatrop:
    """Predictive control of one run, warm-started from its shifted plan, to a tolerance of 1e-4.

    `calls` keeps the solver's arguments, so that the solver alone can be timed.
    """

    def __init__(self, plant, horizon, unknowns, compiled=False):
        self.problem, self.plant, self.unknowns = Problem(plant, horizon), plant, unknowns
        options = {"structure_detection": "auto", "equality": self.problem.equality.tolist()}
        options["fatrop"] = {"print_level": 0, "tol": 1e-4, "mu_init": 1e-3, "max_iter": 100}
        options |= {"print_time": False, "calc_lam_p": False}
        self.solver = casadi.nlpsol("mpc", "fatrop", self.problem.nlp, options)
        if compiled:
            library = cache_path(plant, horizon, suffix=".so")
            if not library.exists():
                _compile(self.solver, library)
            self.solver = casadi.nlpsol("mpc", "fatrop", str(library), options)
        self.calls = []

    def __call__(self, readings, applied):
        problem, plant, d = self.problem, self.plant, len(self.plant.scale)
        x, s = readings[0, :d], readings[0, d:]
        if applied is not None:
            self.queued, self.left = [applied[0]] * (plant.delay + 1), plant.length
        first, _ = problem.after_delay(x, self.queued, s, self.unknowns)
        if applied is not None:
            self.plan = problem.resting(first, applied[0])
        parameters = np.r_[first, s, self.unknowns, cost_unit(plant), self.left]
        self.calls.append({"x0": casadi.DM(self.plan), "p": casadi.DM(parameters)} | problem.bounds)
        plan = self.solver(**self.calls[-1])["x"].full().ravel()
        control = plan[len(first) : problem.width] * problem.span
        self.plan = np.r_[plan[problem.width :], plan[-problem.width :]]
        self.queued, self.left = [*self.queued[1:], control], self.left - 1
        return control, False


def _compile(solver, library):
    generator = casadi.CodeGenerator(f"{library.stem}.c")
    for function in solver.oracle(), *map(solver.get_function, solver.get_function()):
        generator.add(function)
    source = generator.generate(f"{CACHE}/")
    command = ["cc", "-O1", "-march=native", "-shared", "-fPIC", source, "-o", library, "-lm"]
    subprocess.run(command, check=True)
