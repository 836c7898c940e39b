"""Measure how much room the filter must leave for what its rollouts do not show.

That is the error of integrating in finite steps, noise, and disturbances. Each is measured by
running a more faithful plant from sampled states, and seeing what the barriers lose.
"""

import numpy as np

from kernelrl.checks import Floats
from kernelrl.safety.backups import Backup
from kernelrl.safety.barriers import Rollouts
from kernelrl.safety.judging import TINY
from kernelrl.safety.selection import allowed_states
from kernelrl.systems.plant import Plant
from kernelrl.systems.system import System

__all__ = ["allowances", "backup_limits"]

_STATES = 1024
_FINER = 8
_NOISY_SAMPLES, _NOISE_SAFETY = 8, 2.0
_MOST_PUSHED, _PUSH_SAFETY = 2000, 1.25
_NOISE_RESERVE = 0.125  # of a control's range, at each end
_LARGEST_RESERVE = 0.475


def backup_limits(system: System, pushes: Floats) -> Floats:
    """Return the control limits (2, m) less a reserve, with which the filter wins back losses.

    For a disturbance, the reserve is a little more than the controls that would cancel it.
    """
    reserve = np.full(len(system.control_span), _NOISE_RESERVE * system.noisy)
    if pushes.any():
        g = system.control_matrix(allowed_states(system, _STATES))
        inverse = np.linalg.pinv(g * system.control_span / system.span[:, None])
        needed = np.abs(inverse @ (pushes / system.span).T).max(axis=2)
        reserve += 1.05 * np.quantile(needed, 0.99, axis=0)
    reserve = np.minimum(reserve, _LARGEST_RESERVE) * system.control_span
    low, high = system.control_low, system.control_high
    return np.array([low + reserve * (low != 0), high - reserve * (high != 0)])  # off stays off


def allowances(rollouts: Rollouts, backups: list[Backup], pushes: Floats) -> Floats:
    """Return rows of the barriers' sizes, clearances to aim at, and dips between steps."""
    system, sizes, rng = rollouts.system, rollouts.sizes, np.random.default_rng(2)
    states = allowed_states(system, _STATES, rng)
    controls = system.sample_controls(len(states), rng)
    record = rollouts.first(states, controls, np.zeros_like(states))
    d, count = rollouts.d, rollouts.count
    fine, _, lowest = Plant(system, _FINER * rollouts.steps, stops=False)(states, controls)
    bound = np.minimum(record[:, d + count : d + 2 * count], record[:, -count:])
    error = 2 * np.nanmax(bound - lowest, axis=0, initial=0.0, where=lowest < 0.25 * sizes)
    error[error < 1e-12 * sizes] = 0.0
    clearance = TINY * sizes + error
    for backup in backups:
        loss = 4 * _loss(rollouts, backup, record[:, :d], fine, np.inf)
        if system.noisy:
            loss += _NOISE_SAFETY * _shaken(rollouts, backup, states, _NOISY_SAMPLES, rng=rng)
        if pushes.any():
            push = pushes[rng.integers(len(pushes), size=len(states))]
            samples = min(backup.horizon // 2, _MOST_PUSHED)
            loss += _PUSH_SAFETY * _shaken(rollouts, backup, states, samples, push=push)
        clearance = np.maximum(clearance, loss + backup.tail + error)
    return np.array([sizes, clearance, error])


def _shaken(
    rollouts: Rollouts,
    backup: Backup,
    starts: Floats,
    samples: int,
    rng: np.random.Generator | None = None,
    push: Floats | None = None,
) -> Floats:
    """Return the most that barriers lose while a backup runs under noise or a steady push."""
    plant = Plant(rollouts.system, rollouts.steps, stops=False)
    states, lowest, losses = starts, np.full(rollouts.count, np.inf), []
    for sample in range(1, samples + 1):
        states, _, dips = plant(states, rollouts.law(backup)(states), rng, push)
        lowest = np.minimum(lowest, dips)
        if sample.bit_count() == 1 or sample == samples:
            losses.append(_loss(rollouts, backup, starts, states, lowest))
    return np.max(losses, axis=0)


def _loss(
    rollouts: Rollouts, backup: Backup, expected: Floats, actual: Floats, lowest: Floats | float
) -> Floats:
    """Return what barriers lose between safe states and what became of them, in 99% of cases."""
    before, after = (
        rollouts.margins(backup, x, rollouts.law(backup)(x), np.zeros(rollouts.d))
        for x in (expected, actual)
    )
    safe = before[1] & after[1] & (before[0] >= 0).all(axis=1)
    losses = (before[0] - np.fmin(after[0], lowest))[safe]
    return np.quantile(losses, 0.99, axis=0).clip(0) if safe.any() else np.zeros(rollouts.count)
