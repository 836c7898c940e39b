"""Constraint tightening: measure how much room the filter must leave for what rollouts leave out.

That is the slack in later steps' bounds, what an error in one sample's end does to the rest of a
rollout, noise, and disturbances that change on the way. Each is measured as what the barriers lose
from states at the brink.
"""

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.models.symbolic.plant import Plant
from kernelrl.models.symbolic.system import System
from kernelrl.safety.backup_barrier import TINY
from kernelrl.safety.backups import Backup
from kernelrl.safety.rollouts import BackupRollouts
from kernelrl.safety.selection import allowed_states

__all__ = ["backup_limits", "tightened"]

_STATES, _BRINKS, _BISECTIONS = 512, 192, 9
_WORK = 2e5  # steps in all the rollouts of one measurement
_SAFETY = 2.0
_JUMP = 10  # how many times larger than the last a sample's error is, if a rate has jumped
_NOISY_SAMPLES, _LONG = 8, 256
_NOISE_RESERVE = 0.125  # of a control's range, at each end
_OUTLIER, _NEAR = 1e-3, 1e-2  # of a barrier's size


def backup_limits(system: System) -> Floats:
    """Return the control limits (2, m) less a reserve, with which the filter wins back noise."""
    reserve = _NOISE_RESERVE * system.noisy * system.control_span
    low, high = system.control_low, system.control_high
    return np.array([low + reserve * (low != 0), high - reserve * (high != 0)])  # off stays off


def tightened(rollouts: BackupRollouts, backups: list[Backup]) -> tuple[list[Backup], Floats]:
    """Return the backups with their rooms, and rows of the barriers' sizes and clearances."""
    sizes, rng = rollouts.sizes, np.random.default_rng(2)
    states = allowed_states(rollouts.system, _STATES, rng)
    losses = [_losses(rollouts, backup, states, rng) for backup in backups if backup.terminals]
    clearance = TINY * sizes + _SAFETY * np.max([rollouts.roughness, *losses], axis=0)
    roomy = []
    for backup in backups:
        rooms = [np.maximum(2 * clearance, backup.room)]
        for terminal in backup.terminals:  # one that never shrinks to a point may have no more
            most = rollouts.prospects(backup.law, terminal, terminal.home[None])[0]
            rooms += [0.5 * most] * bool((most >= 0).all() and terminal.floor[0] > _NEAR)
        roomy.append(backup._replace(room=np.min(rooms, axis=0)))
    return roomy, np.array([sizes, clearance])


def _losses(
    rollouts: BackupRollouts, backup: Backup, states: Floats, rng: np.random.Generator
) -> Floats:
    """Return the sum of the losses."""
    system, law, vertices = rollouts.system, rollouts.law(backup.law), rollouts.vertices
    total = np.zeros(len(rollouts.sizes))
    count = np.clip(_WORK // (backup.horizon * rollouts.steps * len(vertices)), 32, _BRINKS)
    states, near = _brinks(rollouts, backup, states, int(count), rng), _NEAR * rollouts.sizes
    if not len(states):
        return total

    def margins(x: Floats) -> Floats:
        starts = (rollouts.hold(x, law(x), push) for push in vertices)
        ends = [rollouts.finish(backup, start, near).lowest for start in starts]
        return np.minimum(np.min(ends, axis=0), near)

    def loss(before: Floats, after: Floats) -> Floats:
        """Return the largest loss. Beyond a little, leave out the worst 2%, which may be chaos."""
        lost = (before - after).clip(0)
        usual = np.quantile(lost, 0.98, axis=0, method="lower")
        return np.maximum(usual, np.minimum(lost.max(axis=0), _OUTLIER * rollouts.sizes))

    before = margins(states)
    for push in vertices:  # in a terminal set, a step's bounds may be wider than the set's own
        onward = rollouts.hold(states, law(states), push)
        onward = rollouts.continued(backup.law, onward, max(backup.horizon // 2, _LONG))
        total = np.maximum(total, loss(before, onward.lowest))
    if not rollouts.exact:
        x, error = _errors(rollouts, backup, states, rng)
        total += loss(margins(x), np.minimum(margins(x + error), margins(x - error)))
    if system.noisy or len(vertices) > 1:
        plant, x, lowest = Plant(system, stops=False), states, near
        samples = _NOISY_SAMPLES if len(vertices) == 1 else min(backup.horizon, _LONG)
        turns, push = rng.geometric(2 / max(samples, 4), len(states)), np.zeros_like(states)
        worst = np.zeros_like(total)
        for sample in range(samples):
            due = sample % turns == 0
            push[due] = rng.choice(vertices, due.sum())
            noise = rng if system.noisy and sample < _NOISY_SAMPLES else None
            x, _, dips = plant(x, law(x), noise, push)
            lowest = np.minimum(lowest, dips)
            if (sample + 1).bit_count() == 1 or sample + 1 == samples:
                worst = np.maximum(worst, loss(before, np.fmin(margins(x), lowest)))
        total += worst
    return total


def _errors(
    rollouts: BackupRollouts, backup: Backup, states: Floats, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Return the ends of rollouts' first samples and of those that meet a jump, with errors."""
    law, found, last = rollouts.law(backup.law), [], np.full(len(states), -1.0)
    for _ in range(min(backup.horizon // 2, _LONG) if rollouts.roughness.any() else 1):
        record = rollouts.hold(states, law(states), rollouts.vertices[0])
        states, error = record.x, (record.radius / rollouts.system.span).max(axis=1)
        found.append(np.hstack([states, record.radius])[error > _JUMP * last])
        last = np.maximum(error, 1e-7)
    ends, radii = np.split(rng.permutation(np.vstack(found))[: 3 * len(states)], 2, axis=1)
    return ends, radii * rng.choice([-1, 1], radii.shape)


def _brinks(
    rollouts: BackupRollouts, backup: Backup, states: Floats, count: int, rng: np.random.Generator
) -> Floats:
    """Return up to `count` states that the backup only just saves, found by bisection."""
    system, law = rollouts.system, rollouts.law(backup.law)

    def saves(x: Floats) -> Array:
        ends = [rollouts.margins(backup, x, law(x), push) for push in rollouts.vertices]
        safe = [ended & (margins >= 0).all(axis=1) for margins, ended in ends]
        return np.all(safe, axis=0) & system.allows(x)

    inner = states[: 2 * count][saves(states[: 2 * count])][:count]
    if not len(inner):
        return inner
    outer = system.sample(4 * count, rng) + system.span * rng.uniform(-0.1, 0.1, (4 * count, 1))
    outer = outer[np.argsort(saves(outer), kind="stable")][: len(inner)]
    for _ in range(_BISECTIONS):
        middle = (inner + outer) / 2
        safe = saves(middle)[:, None]
        inner, outer = np.where(safe, middle, inner), np.where(safe, outer, middle)
    return inner
