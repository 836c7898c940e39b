"""Choose the few backup policies that together keep the most sampled states safe."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.threads import serial_blas
from kernelrl.safety.backups import MOST_SAMPLES, Backup, candidates
from kernelrl.safety.barriers import LOST, Rollouts
from kernelrl.systems.equilibria import equilibria
from kernelrl.systems.stepping import time_scale
from kernelrl.systems.system import System

__all__ = ["allowed_states", "choose_backups"]

_STATES = 320
_MOST_BACKUPS = 4
_WORTHWHILE = 0.02  # what a further backup must add to the states that are safe already
_TOO_FEW = 0.25  # the share of safe states below which backups that recede are tried
_LARGEST_TAIL = 0.01  # of a barrier's size
_TAIL_SAFETY = 2.0
_WIDER = 1.08  # a reserve's envelope


def allowed_states(system: System, count: int, seed: int | np.random.Generator = 0) -> Floats:
    """Return up to `count` states drawn uniformly from those that meet the constraints."""
    for draws in 8 * count, max(2**18, 64 * count):
        states = system.sample(draws, seed)
        states = states[system.allows(states)][:count]
        if len(states) == count:
            break
    return states


@serial_blas()
def choose_backups(rollouts: Rollouts, states: Floats | None = None) -> list[Backup]:
    """Return backups for these states, the most useful first.

    By default the states are spread over the ranges, and there is at least one backup, though it
    may be one that never ends.
    """
    system, given = rollouts.system, states is not None
    best = equilibria(system, system.equations.cost)[:1]
    states = _usual_states(system, best) if states is None else states[:_STATES]
    patience = int(np.clip(10 * time_scale(system)[1] / system.sample_time, 400, MOST_SAMPLES // 2))
    laws = [
        replace(law, horizon=patience)
        for law in candidates(system, rollouts.sizes, rollouts.steps, best)
    ]
    covered = np.zeros(len(states), bool)
    settling = [backup for law in laws for backup in _endings(rollouts, law, states)]
    chosen = _cover(rollouts, settling, states, covered, _MOST_BACKUPS)
    reserves = _reserves(rollouts, chosen, patience)
    if covered.mean() < _TOO_FEW and not given:
        receding = [backup for law in laws for backup in _recessions(law)]
        chosen += _cover(rollouts, receding, states, covered, _MOST_BACKUPS - len(chosen))
    if chosen or given:
        return chosen + reserves
    endless = [replace(law, envelope=-system.span, horizon=patience // 4) for law in laws]
    return [max(endless, key=lambda law: rollouts.run(law, states)[3].mean())]


def _cover(
    rollouts: Rollouts, backups: list[Backup], states: Floats, covered: Array, most: int
) -> list[Backup]:
    """Pick up to `most` backups in turn, each to save the most states. Mark those as `covered`."""
    trials = [(backup, *_try(rollouts, backup, states)) for backup in backups]
    chosen: list[Backup] = []
    while trials and len(chosen) < most:
        merits = [(safe & ~covered).sum() * _preference(b, safe, n) for b, safe, n in trials]
        backup, safe, _ = trials.pop(int(np.argmax(merits)))
        if (safe & ~covered).sum() <= _WORTHWHILE * covered.sum():
            break
        if (checked := _with_tail(rollouts, backup)) is not None:
            chosen.append(checked)
            covered |= safe
    return chosen


def _reserves(rollouts: Rollouts, chosen: list[Backup], patience: int) -> list[Backup]:
    """Return the backup with the widest steady motion, if there is one, made wider still."""
    steady = [backup for backup in chosen if backup.dwell]
    if not steady:
        return []
    widest = max(steady, key=lambda backup: backup.envelope.prod())
    wider = replace(widest, envelope=_WIDER * widest.envelope, horizon=patience, reserve=True)
    if (checked := _with_tail(rollouts, wider)) is None:
        return []
    return [replace(checked, horizon=min(2 * checked.horizon, MOST_SAMPLES))]


def _usual_states(system: System, best: Floats) -> Floats:
    """Return states from all over the ranges, and more near the rest point of least cost."""
    states = allowed_states(system, _STATES)
    for point in best[:, : len(system.low)]:
        near = point + 0.1 * system.difference(states[: _STATES // 8], point)
        states = np.vstack([states, near[system.allows(near)]])
    return states


def _try(rollouts: Rollouts, backup: Backup, states: Floats) -> tuple[Array, Floats]:
    """Return which states the backup keeps safe to its end, and the samples that it takes."""
    _, _, lowest, samples = rollouts.run(backup, states)
    return (lowest >= 0).all(axis=1) & (samples <= backup.horizon), samples


def _preference(backup: Backup, safe: Array, samples: Floats) -> float:
    """Among backups that save as many states, prefer one that comes to rest, and soon."""
    length = samples[safe].mean() if safe.any() else 1.0
    return (0.9 if backup.dwell else 1.0) * length**-0.02


def _endings(rollouts: Rollouts, backup: Backup, states: Floats) -> Iterator[Backup]:
    """Yield the law with its ways to end: at rest and, if it does not stop, in steady motion.

    A pole swings on over a parked cart, and an aircraft circles. The envelope of such a motion is
    measured late in long rollouts that stay near the ranges.
    """
    yield backup
    if backup.gain.any():
        return
    system = rollouts.system
    relevant = system.affecting(system.equations.barriers)
    ends, _, lowest, samples = rollouts.run(backup, states[:64])
    inside = np.abs(system.wrap(ends) - (system.low + system.high) / 2) <= 1.5 * system.span
    moving = (
        (samples > backup.horizon) & (lowest >= 0).all(axis=1) & inside[:, relevant].all(axis=1)
    )
    if moving.sum() < 4:
        return
    ends, changes = ends[moving], []
    for pause in range(backup.horizon // 64, backup.horizon // 64 + 16):
        ends = _continued(rollouts, backup, ends, pause)[0]
        changes.append(np.abs(_continued(rollouts, backup, ends, 1)[0] - ends))
    for share in 0.9, 0.5:
        usual = np.nan_to_num(np.quantile(np.max(changes, axis=0), share, axis=0))
        envelope = np.maximum(1.2 * usual, backup.envelope)
        for dwell in 2, backup.horizon // 128, backup.horizon // 16, backup.horizon // 4:
            yield replace(backup, envelope=envelope, dwell=dwell)


def _recessions(backup: Backup) -> Iterator[Backup]:
    """Yield a law that has no home, to end when it has come no nearer to a constraint for long."""
    if not backup.gain.any():
        wide_open = np.full(len(backup.envelope), 1e100)
        for parts in 128, 32, 8, 3:
            yield replace(backup, envelope=wide_open, dwell=backup.horizon // parts, recedes=True)


def _continued(
    rollouts: Rollouts, backup: Backup, states: Floats, samples: int
) -> tuple[Floats, ...]:
    endless = replace(backup, envelope=-np.ones(rollouts.d), dwell=0, horizon=samples - 1)
    return rollouts.run(endless, np.nan_to_num(states), floor=LOST)


def _with_tail(rollouts: Rollouts, backup: Backup) -> Backup | None:
    """Measure the horizon, and what barriers lose after the end; None if the end is not final."""
    system, sizes = rollouts.system, rollouts.sizes
    states = allowed_states(system, (8 if backup.dwell else 2) * _STATES, seed=1)
    if backup.dwell:  # the envelope must hold to its edges, which may lie outside the ranges
        wider = states + 0.6 * (states - (system.low + system.high) / 2)
        states = np.vstack([states, wider[system.allows(wider)]])
    ends, last, lowest, samples = rollouts.run(backup, states)
    safe = (lowest >= 0).all(axis=1) & (samples <= backup.horizon)
    horizon = int(2 * np.quantile(samples[safe], 0.98)) if safe.any() else 0
    if not horizon:
        return replace(backup, tail=1e-3 * sizes) if not backup.dwell else None
    later = _continued(rollouts, backup, ends[safe], backup.horizon)[2]
    tail = _TAIL_SAFETY * (last[safe] - later).max(axis=0)
    if not (tail <= _LARGEST_TAIL * sizes).all():
        return None
    return replace(backup, tail=tail, horizon=min(horizon + 20, MOST_SAMPLES))
