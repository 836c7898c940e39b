"""Attack the safety filter on seeded random systems, through an integrator that is not kernelrl's.

    python benchmarks/random_systems.py [count [first seed]]   # target: no violation above 1e-6

Each system's formulas are printed as C, with a Runge-Kutta loop of 64 or more steps a sample and
more where a rate jumps. The attackers hold corners of the controls, chatter, and steer at the
nearest constraint. Half of them start at the very edge of the certified set. Every fifth system has
a disturbance, which the attackers choose too. A C compiler is needed.
"""

import ctypes
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

import kernelrl as krl

RUNS, SAMPLES, TOLERANCE = 16, 250, 1e-6


class Task(NamedTuple):
    """A system as text that is both kernelrl's and C's. A constraint is (text, its margin in C)."""

    states: dict
    controls: dict
    constraints: list
    sample_time: float


def at_most(small, large):
    return f"{small} <= {large}", f"({large}) - ({small})"


def either(a, b):
    return f"{a[0]} or {b[0]}", f"max({a[1]}, {b[1]})"


class Draw:
    """Random numbers, rounded for printing."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def __call__(self, low, high):
        return float(f"{self.rng.uniform(low, high):.3g}")

    def log(self, low, high):
        return float(f"{np.exp(self.rng.uniform(np.log(low), np.log(high))):.3g}")

    def pick(self, *options):
        return options[self.rng.integers(len(options))]


def region(r, a, b, size):
    """Return a constraint on two states of about this size."""

    def disc():
        gaps = f"{a} - ({r(-0.6, 0.6) * size:.3g}), {b} - ({r(-0.6, 0.6) * size:.3g})"
        return f"hypot({gaps}) - {r.log(0.01, 0.3) * size:.3g}"

    p, q, c = f"{a}/{size:.1f}", f"{b}/{size:.1f}", r(0.3, 0.9)
    bump = f"exp(-({p} - ({r(-0.5, 0.5)}))*({p} - ({r(-0.5, 0.5)}))*{r.log(2, 20)})"
    return r.pick(
        at_most(0, disc()),
        at_most(0, f"min({disc()}, {disc()})"),
        at_most(f"max(abs({p}), {r(0.5, 1.2)}*abs({q}))", c),
        at_most(0.05 * c, f"max(abs({p} - ({r(-0.5, 0.5)})), abs({q}))"),
        either(at_most(p, r(-0.3, 0.6)), at_most(q, r(-0.3, 0.6))),
        at_most(f"sqrt({p}*{p} + {r(0.3, 2)}*{q}*{q} + 0.01)", c),
        at_most(f"exp({r(1, 3)}*{p}) + ({r(-1, 1)})*{q}", r(2, 4)),
        at_most(f"{q} + {r(0.1, 0.5)}*min({bump}, 2)", c),
        at_most(f"sqrt(abs({p})) + ({r(-0.5, 0.5)})*{q}", c + 0.2),
    )


def mass(r):
    force = r.pick("0", f"{r(0.1, 3)}*sin(x)", f"{r(-2, 1)}*x", f"-{r(0.2, 2)}*x*x*x", r(-0.5, 0.5))
    drag = r.pick("0", f"{r(0, 1)}*v", f"{r(0, 1)}*v*abs(v)", f"{r(0.1, 0.6)}*tanh({r(5, 60)}*v)")
    states = {"x": (-1.5, 1.5, "v"), "v": (-2, 2, f"u + ({force}) - {drag}")}
    limits = [at_most("abs(x)", r(0.6, 1.4)), r.pick(region(r, "x", "v", 2), at_most("v", 1.5))]
    return Task(states, {"u": (-r(1, 3), r(1, 3))}, limits, r.log(0.02, 0.15))


def friction(r):
    force = r.pick("0", f"{r(-1, 0.3)}*x", r(-0.2, 0.2), f"-{r(0, 0.5)}*v", f"{r(-1, 1)}*(x > 0.3)")
    states = {"x": (-1.5, 1.5, "v"), "v": (-2, 2, f"u + ({force}) - {r(0.1, 0.9)}*sign(v)")}
    limits = [at_most("abs(x)", r(0.6, 1.4)), *r.pick([], [region(r, "x", "v", 2)])]
    return Task(states, {"u": (-1, r(1, 2))}, limits, r.log(0.02, 0.1))


def puck(r):
    drag = r.pick("0", f"{r(0, 0.5)}*#", f"{r(0.1, 0.8)}*sign(#)")
    states = {"x": (-5, 5, "p"), "y": (-5, 5, "q")}
    states |= {v: (-3, 3, f"{u} - {drag.replace('#', v)}") for v, u in ("pa", "qb")}
    limits, most = [region(r, "x", "y", 5) for _ in range(r.pick(1, 2))], r(1.5, 4)
    return Task(states, dict.fromkeys("ab", (-most, most)), limits, r.log(0.03, 0.15))


def vehicle(r):
    if r.pick(True, False):
        states = {"x": (-5, 5, f"{r(-1.2, 1.2)} + a"), "y": (-5, 5, f"b + ({r(-0.1, 0.1)})*x")}
        controls = {"a": (-r(0.2, 1), r(0.2, 1)), "b": (-r(0.1, 1), r(0.1, 1))}
    else:
        states = {"x": (-5, 5, "cos(c)"), "y": (-5, 5, f"sin(c) + {r.pick(0, r(0, 0.4))}")}
        states, controls = states | {"c": (-4, 4, "w")}, {"w": (-r(0.7, 2), r(0.7, 2))}
    return Task(states, controls, [region(r, "x", "y", 5)], r.log(0.05, 0.2))


def runaway(r):
    heat, lag = f"{r(1, 3)}*exp((T - 40)/{r(13, 25)})", r.log(20, 3000)
    states = {"T": (20, 120, f"({heat} - ({r(0.1, 0.3)} + {r(0.5, 1)}*u)*(T - 20))/{lag}")}
    if r.pick(True, False):
        states = {"T": (20, 120, f"({heat} - {r(0.6, 1.2)}*(T - J))/{lag}")}
        states["J"] = (10, 90, f"(80 - 70*u - J)/{r(0.1, 0.5) * lag:.3g}")
    limit = r.pick(at_most("T", r(70, 110)), at_most("exp(T/30.0)", r(12, 35)))
    return Task(states, {"u": (0, 1)}, [limit], 1.0)


def tanks(r):
    first, second = (f"{r(0.2, 0.6)}*sqrt(max({h}, 0))" for h in "gh")
    states = {"g": (0, 2, f"u - {first}"), "h": (0, 2, f"({first} - {second})/{r.log(0.5, 50)}")}
    limits = [at_most("max(g, h)", r(1, 1.8)), r.pick(at_most(0.1, "h"), region(r, "g", "h", 3))]
    return Task(states, {"u": (0, r(0.6, 1.2))}, limits, r.log(0.05, 0.5))


def linear(r):
    """Three modes, of which one may be unstable and one slow, in random coordinates."""
    turn = np.linalg.qr(r.rng.normal(size=(3, 3)))[0]
    modes = np.diag([r(-1, 0.6), r(-1, 0.1), r.pick(-r.log(1e-3, 3), r.log(1e-3, 0.05))])
    modes[0, 1], modes[1, 0] = (spin := r.pick(0, r(0.5, 3))), -spin
    A, B = turn @ modes @ turn.T, r.rng.normal(size=(3, 2))
    rows = (zip(row, "xyzab", strict=True) for row in np.hstack([A, B]))
    rates = [" + ".join(f"({c:.4f})*{name}" for c, name in row) for row in rows]
    states = {name: (-2, 2, rate) for name, rate in zip("xyz", rates, strict=True)}
    limits = [region(r, "x", "y", 2), at_most("abs(z)", r(1, 1.9))]
    return Task(states, dict.fromkeys("ab", (-1, 1)), limits, r.log(0.03, 0.2))


def servo(r):
    load = r.pick("0", f"{r(0.1, 1)}*sin({r(1, 4)}*x)", f"{r(0.1, 0.5)}*sign(v)", f"{r(0, 1)}*x")
    states = {"x": (-2, 2, "v"), "v": (-2, 2, f"{r(1, 3)}*i - {r(0, 1)}*v - {load}")}
    states["i"] = (-2, 2, f"{r.log(2, 40)}*(u - i - {r(0, 0.3)}*v)")
    limits = [at_most("abs(x)", r(1, 1.9)), r.pick(at_most("abs(i)", 1.5), region(r, "x", "v", 2))]
    return Task(states, {"u": (-2, 2)}, limits, r.log(0.02, 0.1))


FAMILIES = mass, friction, puck, vehicle, runaway, tanks, linear, servo, mass

PLANT = """#include <math.h>
#define abs fabs
#define min fmin
#define max fmax
#define sign(a) (((a) > 0) - ((a) < 0))
enum {{ D = {d}, M = {m} }};
static void rates(const double *s_, const double *u_, const double *w_, double *out_)
{{ {states} {controls} {rates} }}
static double room(const double *s_) {{ {states} double r_ = 1e300, h_; {margins} return r_; }}
static void step(double *s, const double *u, const double *w, double h, int splits)
{{
    double k[4][D], y[D], bend = 0;
    for (int stage = 0; stage < 4; stage++) {{
        for (int j = 0; j < D; j++)
            y[j] = s[j] + (stage ? (stage == 3 ? h : h / 2) * k[stage - 1][j] : 0);
        rates(y, u, w, k[stage]);
    }}
    for (int j = 0; j < D; j++) bend += fabs(k[0][j] - k[1][j] - k[2][j] + k[3][j]);
    if (splits && h * bend > 1e-7) for (int i = 0; i < 2; i++) step(s, u, w, h / 2, splits - 1);
    else for (int j = 0; j < D; j++) s[j] += h / 6 * (k[0][j] + 2 * (k[1][j] + k[2][j]) + k[3][j]);
}}
void advance(int n, double *s, const double *u, const double *w, double *least, double t, int fine)
{{
    for (int i = 0; i < n; i++)
        for (int k = 0; k < (fine ? 64 : 4); k++) {{
            step(s + i * D, u + i * M, w + i * D, t / (fine ? 64 : 4), fine ? 5 : 0);
            least[i] = min(least[i], room(s + i * D));
        }}
}}
"""


def plant(task):
    """Return (states, controls, pushes, time, fine) -> the new states and the least margins."""

    def named(names, array):
        return " ".join(f"double {name} = {array}[{j}];" for j, name in enumerate(names))

    rates = (f"out_[{j}] = w_[{j}] + ({row[2]});" for j, row in enumerate(task.states.values()))
    margins = (f"h_ = {h}; r_ = h_ == h_ ? min(r_, h_) : -1e300;" for _, h in task.constraints)
    text = PLANT.format(
        d=len(task.states),
        m=len(task.controls),
        states=named(task.states, "s_"),
        controls=named(task.controls, "u_"),
        rates=" ".join(rates),
        margins=" ".join(margins),
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "plant.so"
        command = ["cc", "-O1", "-shared", "-fPIC", "-o", path, "-x", "c", "-", "-lm"]
        subprocess.run(command, input=text, text=True, check=True)
        advance = ctypes.CDLL(str(path)).advance

    def run(states, controls, pushes, duration, fine=True):
        arrays = [np.array(a, float, order="C") for a in (states, controls, pushes)]
        arrays.append(np.full(len(states), np.inf))
        advance(len(states), *(a.ctypes for a in arrays), ctypes.c_double(duration), int(fine))
        return arrays[0], arrays[3]

    return run


def build(seed):
    """Return a seed's family, task and filter."""
    r, family = Draw(seed), FAMILIES[seed % len(FAMILIES)]
    while True:
        task = family(r)
        states = {name: {"range": ends, "rate": f} for name, (*ends, f) in task.states.items()}
        options = {"constraints": [c for c, _ in task.constraints], "sample_time": task.sample_time}
        system = krl.System(states, task.controls, "+".join(f"{x}**2" for x in states), **options)
        if system.allows(system.sample(500)).mean() > 0.05:
            break
    authority = np.abs(system.control_matrix(system.sample(50))).mean(axis=0) @ system.control_span
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", krl.ConvergenceWarning)
        guard = krl.SafetyFilter(system, r(0.02, 0.12) * authority * (seed % 5 == 4))
    return family.__name__, task, guard


def starts(guard, rng):
    """Return the certified share of the allowed states, and certified starts."""
    states = guard.system.sample(600, rng)
    certified = guard.certifies(states)
    inner, outer = states[certified][:RUNS], states[~certified][: RUNS // 2]
    edge = inner[: len(outer)]
    for _ in range(30 * bool(len(edge))):
        middle = (edge + outer[: len(edge)]) / 2
        good = guard.certifies(middle)
        edge[good], outer[: len(edge)][~good] = middle[good], middle[~good]
    return certified.sum() / guard.system.allows(states).sum(), inner


def attack(seed):
    """Return the family, the certified share, the worst violation, and the infeasible samples."""
    (family, task, guard), rng = build(seed), np.random.default_rng([seed, 1])
    (share, x), advance, dt = starts(guard, rng), plant(task), task.sample_time
    corners = np.array(list(product(*task.controls.values())), float)
    n, worst, infeasible = len(x), 0.0, 0
    style, ahead = np.arange(n) % 4, dt * np.array([4, 16])
    nominal, push = np.zeros((n, corners.shape[1])), np.zeros_like(x)
    for sample in range(SAMPLES * bool(n)):
        due = (rng.random(n) < np.where(style == 1, 0.3, 0.015)) | (sample == 0)
        nominal[due] = rng.choice(corners, due.sum())
        push[due] = guard.disturbance * rng.choice([-1, -1, 0, 1, 1], push[due].shape)
        for which, duration in zip((2, 3), ahead, strict=True):
            mine, k = style == which, len(corners)
            tried = x[mine].repeat(k, 0), np.tile(corners, (mine.sum(), 1)), push[mine].repeat(k, 0)
            nominal[mine] = corners[advance(*tried, duration, False)[1].reshape(-1, k).argmin(1)]
        step = guard(x, nominal)
        x, least = advance(x, step.control, push, dt)
        worst, infeasible = max(worst, -least.min()), infeasible + (step.status != "ok").sum()
        if worst > 1e-2 or not np.isfinite(x).all():
            break
    return family, share, worst, int(infeasible)


def main(count=300, first=0):
    results = defaultdict(list)
    for seed in range(first, first + count):
        clock = time.process_time()
        family, *figures = attack(seed)
        for key in family, "disturbed" if seed % 5 == 4 else "undisturbed", "all":
            results[key].append(figures)
        share, worst, infeasible = figures
        if worst > TOLERANCE or infeasible or share < 0.05 or time.process_time() - clock > 3:
            text = f"{share:.0%} certified, violation {worst:.1e}, {infeasible} infeasible"
            print(
                f"seed {seed} ({family}): {text}, {time.process_time() - clock:.1f} s", flush=True
            )
    print("family       systems  mean share  under 5%  violating  worst  ever infeasible")
    for key, rows in sorted(results.items()):
        share, worst, infeasible = np.transpose(rows)
        counts = f"{(share < 0.05).sum():10}{(worst > TOLERANCE).sum():11}{worst.max():9.1e}"
        print(f"{key:12}{len(rows):8}{share.mean():12.1%}{counts}{(infeasible > 0).sum():15}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
