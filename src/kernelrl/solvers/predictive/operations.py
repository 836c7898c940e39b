"""Count the arithmetic of one sample, with a lane counted like any other number."""

from dataclasses import dataclass

from kernelrl.solvers.predictive.active_set import CHANGES
from kernelrl.solvers.predictive.law import PredictiveLaw
from kernelrl.solvers.predictive.observer import FIRST_PASSES
from kernelrl.solvers.predictive.stages import TRIALS
from kernelrl.solvers.predictive.step import TARGET_STEPS
from kernelrl.solvers.predictive.switching import SEGMENTS

__all__ = ["most_operations", "usual_operations"]

_SMALL_PROGRAM_STEPS = 500  # of `nearest_point`


@dataclass(frozen=True)
class _Parts:
    """Upper bounds on one call of each loop. `pivot` adds one limit and drops one."""

    observe: int
    target: int
    target_pivot: int
    tighten: int
    backup: int
    trials: int
    linearise: int
    backward: int
    forward: int
    pivot: int
    schedules: int


def most_operations(law: PredictiveLaw, effort: int | None = None) -> int:
    """Return a bound for any sample: the first, with this effort, if every loop ran out."""
    t, parts = law.tables, _parts(law)
    effort = effort or int(law.part(law.memories(1), "effort")[0])
    program = (CHANGES + 1) * len(law.work.active) * (parts.forward + parts.pivot)
    iteration = parts.tighten + parts.linearise + parts.backward + program + 2 * parts.trials
    afresh = parts.linearise + parts.backward + parts.tighten + 2 * parts.trials + parts.schedules
    target = parts.target + _SMALL_PROGRAM_STEPS * parts.target_pivot
    return int(
        (FIRST_PASSES + 2 + 2 * len(t.delays)) * parts.observe
        + effort * (TARGET_STEPS * target * t.rests + t.iterations * iteration)
        + 2 * (afresh + t.rounds * (parts.trials + parts.schedules))
        + (t.iterations + 1) * (iteration + afresh) * (t.window > 0)
        + parts.linearise
        + len(t.clearances) * parts.backup
    )


def usual_operations(law: PredictiveLaw) -> int:
    """Return an estimate for a sample near rest: one iteration, with two limits active."""
    t, parts = law.tables, _parts(law)
    searches = t.rounds * (parts.trials + parts.schedules) + t.explores * parts.trials
    iteration = parts.linearise + parts.backward + 2 * parts.forward + parts.trials
    return int(parts.observe + parts.target * t.rests + parts.tighten // 4 + searches + iteration)


def _parts(law: PredictiveLaw) -> _Parts:
    t, w = law.tables, law.work
    n, m, b, e, p = len(w.x), len(w.after), len(w.lowest), len(w.estimate), len(w.bias)
    N, v, A, steps = len(t.steps), len(t.span), len(w.active), int(t.steps.sum())
    advance, evaluate, curvature, final = (
        sum(step[0] != "number" for step in code.program.steps) for code in law.code.values()
    )
    delay, doubting = int(t.least_delay * t.sample_steps), 1 + e + 2 * (len(t.jumping) + m)
    ending = evaluate + v * (v + 16) + t.centres.size * 3 + len(t.values) * 8 + 20
    steering = N * (m * (2 * v + 16) + 8 * v + 16 * b + 4)
    kalman = (4 * e + 5 * p + 3 * m + 8) * (e + 3) ** 2
    exposing = (delay + steps) * advance + evaluate + 2 * N * b * (12 + 3 * e) + 4 * N * m
    riccati = 7 * v**3 + (2 * m + 10) * v**2 + 6 * v * len(t.factor_rows) + 40
    return _Parts(
        observe=(1 + e + m) * int(t.sample_steps * advance + evaluate) + kalman,
        target=(1 + v) * evaluate + curvature + (2 * v + 3 * n + 2 * m + b + 8) * (v + 4) ** 2,
        target_pivot=(2 * m + b + 3 * v + 4) * (2 * v + 8) * 2 + 2 * v**3,
        tighten=doubting * exposing + 3 * e**3 if b else delay * advance + 4 * N,
        backup=TRIALS * ((delay + steps) * advance + 16 * N * m + 4 * delay) + 16 * m,
        trials=TRIALS * (steps * advance + steering + ending),
        linearise=(1 + v) * (steps * advance + ending + N * (4 * (n + b) + 12)) + 3 * steering,
        backward=N * (curvature + riccati) + final + 3 * len(t.final_rows) ** 2,
        forward=N * (2 * v * (v + 2 * b) + 10 * m + 2 * b),
        pivot=N * (2 * v * v + 6 * m) + 4 * A * N * m + 9 * A * A + 30 * A,
        schedules=TRIALS * m * (4 * N + 16 * SEGMENTS + 30),
    )
