"""Step the model through the stages of a plan, in many lanes at once."""

import numpy as np

from kernelrl.compute.routines import inlined, routine
from kernelrl.models.symbolic.native import call
from kernelrl.solvers.predictive.records import Tables, Work

__all__ = [
    "FAR",
    "NUDGE",
    "TRIALS",
    "begin_stage",
    "fill_lanes",
    "hold",
    "integrate",
    "is_free",
    "next_random",
    "nudge",
    "stage_steps",
    "wrapped",
]

#: The lanes in which plans are tried side by side.
TRIALS = 8
#: The step of finite differences, as a share of a range.
NUDGE = 1e-6
#: Stands for an infinite distance where a difference may be taken.
FAR = 1e30


@routine
def fill_lanes(t: Tables, w: Work, origin: float, count: int) -> None:
    """Put the estimate and the signals into the lanes, whose clocks start at this sample."""
    for i in range(len(w.estimate)):
        for c in range(count):
            w.uncertain[i, c] = w.estimate[i]
    for i in range(len(w.signals)):
        for c in range(count):
            w.lane_signals[i, c] = w.signals[i]
    for c in range(count):
        w.origin[c] = origin
    begin_stage(w, 0, 1, t.sample_steps, count)


@routine
def begin_stage(w: Work, begin: int, length: int, steps: int, count: int) -> None:
    """Set the lanes' clocks for a stage, and clear their costs."""
    stride = length / steps
    for c in range(count):
        w.clock[c] = w.begin[c] = begin
        w.length[c], w.stride[c], w.paid[c] = length, stride, 0.0


@inlined
def hold(w: Work, j: int, control: float, count: int) -> None:
    """Give one control the same steady value in all lanes."""
    for c in range(count):
        w.before[j, c] = w.after[j, c] = control


@routine
def integrate(t: Tables, w: Work, steps: int, count: int) -> None:
    """Take some steps, and leave the least value of each barrier after any of them."""
    for i in range(len(w.lowest)):
        for c in range(count):
            w.lowest[i, c] = FAR
    for _ in range(steps):
        call(t.advance, w.lanes, 0, w.x, 0, count)


@inlined
def stage_steps(t: Tables, w: Work, k: int) -> int:
    """Return the integration steps of a stage, which the horizon may have cut short."""
    return w.grid[k + 1] - w.grid[k] if t.discrete else t.steps[k]


@inlined
def is_free(t: Tables, w: Work, k: int, j: int) -> bool:
    """Tell whether a stage's control is neither on its way already nor set by a schedule."""
    fixed = t.delays[j] - t.least_delay + (t.window if t.level_counts[j] and not w.relaxed else 0)
    return t.nodes[k] >= fixed


@inlined
def nudge(value: float, middle: float, span: float) -> float:
    """Return a small step towards the middle of the range, where the model is sure to hold."""
    return NUDGE * span if value < middle else -NUDGE * span


@inlined
def wrapped(gap: float, period: float) -> float:
    """Return a difference, the short way round if there is a period."""
    return gap - period * np.floor(gap / period + 0.5) if period > 0 else gap


@routine
def next_random(w: Work) -> float:
    """Return a number in (0, 1) by Lehmer's generator, whose products are exact in a double."""
    product = 48271.0 * min(max(w.random, 1.0), 2147483646.0)
    w.random = product - 2147483647.0 * np.floor(product / 2147483647.0)
    return w.random / 2147483647.0
