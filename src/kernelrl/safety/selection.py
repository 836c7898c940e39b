"""Choose the few backup policies that together are proved to keep the most sampled states safe.

This is a lazy greedy cover. Each law has a hope: the states from which its rollouts have not failed
yet. Only the law with the best hope is worked on, by proofs and longer rollouts, until that is one
whose rollouts have all ended.
"""

from collections.abc import Sequence

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.threads import serial_blas
from kernelrl.models.symbolic.equilibria import equilibria
from kernelrl.models.symbolic.intervals import switches
from kernelrl.models.symbolic.stepping import time_scale
from kernelrl.models.symbolic.system import System
from kernelrl.safety.backups import MOST_SAMPLES, Backup, Law, regulators, rest_points, simple_laws
from kernelrl.safety.bounds import Bounds
from kernelrl.safety.boxes import invariant_boxes
from kernelrl.safety.level_sets import level_sets
from kernelrl.safety.rollouts import BackupRollouts, Record
from kernelrl.safety.sticking import sticking_sets
from kernelrl.safety.terminal import DRIFTING, FAR, TerminalSet

__all__ = ["Selection", "allowed_states"]

_STATES = 320
_MOST_BACKUPS, _MOST_SETS = 4, 6
_WORTHWHILE = 0.02  # what a further backup must add to the states that are safe already
_LONGER = 3  # by how much rollouts may grow, if that spares every step the test of a set
_ESCAPE = 0.9  # the worth of a state that is saved only by motion that never stops
_FIRST_RUN = 8  # samples
_SCOUTING, _SEEDS = 64, 24  # samples that a law without a home runs first, and the ends that count
_WORK = 6e10  # operations on single states in all rollouts, after which they are cut ever shorter
_ROOM = 1e-3  # that terminal sets should leave, as a share of the barriers' sizes


def allowed_states(system: System, count: int, seed: int | np.random.Generator = 0) -> Floats:
    """Return up to `count` states drawn uniformly from those that meet the constraints."""
    for draws in 8 * count, max(2**18, 64 * count):
        states = system.sample(draws, seed)
        states = states[system.allows(states)][:count]
        if len(states) == count:
            break
    return states


class _Trial:
    """One law's rollouts from some states, under each corner of the disturbance."""

    def __init__(self, rollouts: BackupRollouts, law: Law, states: Floats) -> None:
        self.rollouts, self.law, self.states, self.widened = rollouts, law, states, False
        self.restart(None)

    def restart(self, terminals: list[TerminalSet] | None) -> None:
        """Go back to the start, with the sets that have been proved, if that has been tried."""
        vertices, n = self.rollouts.vertices, len(self.states)
        self.terminals, self.samples, shape = terminals, 0, (len(vertices), n)
        self.failed, self.lengths = np.zeros(shape, bool), np.full(shape, _FIRST_RUN)
        self.endings = np.full(shape, -1)  # the terminal set that each has reached
        self.running, starts = np.arange(self.failed.size), np.tile(self.states, (len(vertices), 1))
        self.record = self.rollouts.start(starts, push=vertices.repeat(n, axis=0), lowest=np.inf)

    @property
    def hope(self) -> Array:
        return self.failed.sum(axis=0) == 0

    def merit(self, covered: Array) -> float:
        """Count the further states. Among laws that save as many, prefer one that ends soon.

        The brake wins ties, since it saves the states at the very brink, which few samples are.
        """
        new = self.hope & ~covered
        length = (
            self.lengths[:, new].mean() if new.any() and not self.law.brakes else _FIRST_RUN - 1
        )
        escapes = [set(terminal.kinds) == {DRIFTING} for terminal in self.terminals or ()]
        worth = np.where([*escapes, False], _ESCAPE, 1.0)[self.endings[:, new]].min(axis=0)
        return worth.sum() * length**-0.01

    def run(self, samples: int) -> None:
        """Take the rollouts that are still running to this many samples."""
        self.record = record = self.rollouts.continued(self.law, self.record, samples)
        self.samples, sizes = samples, self.rollouts.sizes
        if self.terminals:
            self.lengths.flat[self.running] = samples
        needed = self.rollouts.nearly(record.lowest.clip(0, FAR)).clip(0, _ROOM * sizes)
        self.failed.flat[self.running] = (record.outcome < 0) | (record.lowest < 0).any(axis=1)
        going = np.tile(self.hope, len(self.failed))[self.running]
        for i, terminal in enumerate(self.terminals or ()):
            future = self.rollouts.prospects(self.law, terminal, record.x)
            arrived = going & (future >= needed).all(axis=1)
            self.endings.flat[self.running[arrived]], going = i, going & ~arrived
        self.running, self.record = self.running[going], Record(*(part[going] for part in record))

    def run_on(self, patience: int) -> None:
        self.run(min(max(2 * self.samples, _FIRST_RUN), patience))

    def give_up(self) -> None:
        self.failed.flat[self.running], self.running = True, self.running[:0]

    def backup(self) -> Backup:
        """Return the law with the terminal sets that earn their keep, and time to reach them."""
        terminals, hope = self.terminals or [], self.hope
        counts = np.bincount(self.endings[:, hope].ravel(), minlength=len(terminals))
        kept = [terminals[i] for i in np.argsort(-counts, kind="stable")[:_MOST_SETS] if counts[i]]
        lengths, rival = self.lengths[:, hope], _Trial(self.rollouts, self.law, self.states[hope])
        for terminal in sorted(kept, key=lambda terminal: -terminal.kinds.count(DRIFTING)):
            rival.restart([other for other in kept if other is not terminal])
            while rival.terminals and len(rival.running) and rival.samples < 2 * self.samples:
                rival.run_on(MOST_SAMPLES)
            quick = rival.lengths.mean() <= _LONGER * self.lengths[:, hope].mean()
            if rival.terminals and quick and rival.hope.all() and not len(rival.running):
                kept, lengths = rival.terminals, rival.lengths
        horizon = min(int(2 * np.quantile(lengths, 0.98)) + 20, MOST_SAMPLES)
        return Backup(self.law, tuple(kept), horizon, _ROOM * self.rollouts.sizes)


class Selection:
    """The laws that are worth trying on a system, and what has been proved of them."""

    @serial_blas()
    @np.errstate(all="ignore")
    def __init__(self, rollouts: BackupRollouts) -> None:
        self.rollouts, system = rollouts, rollouts.system
        self.best = equilibria(system, system.equations.cost)[:1]
        slowest = time_scale(system)[1] / system.sample_time
        self.patience = int(np.clip(10 * slowest, 400, MOST_SAMPLES // 2))
        rests = [rest_points(chart, rollouts.sizes, self.best) for chart in rollouts.charts]
        self.laws = list(simple_laws(system, rollouts.limits, rests[0][0]))
        for chart, rest in zip(rollouts.charts[::-1], rests[::-1], strict=True):
            self.laws += regulators(chart, *rest)
        self.bounds = [Bounds(chart, rollouts.limits) for chart in rollouts.charts]
        self._homes: dict[Law, list[TerminalSet]] = {}

    def backups(self) -> list[Backup]:
        """Return backups for states all over the ranges, or else a stand-in that never ends."""
        system, rollouts = self.rollouts.system, self.rollouts
        states = allowed_states(system, _STATES)
        for point in self.best[:, : len(system.low)]:  # more near the rest point of least cost
            near = point + 0.1 * system.difference(states[: _STATES // 8], point)
            states = np.vstack([states, near[system.allows(near)]])
        if chosen := self.further(states):
            return chosen
        horizon, record = self.patience // 4, rollouts.start(states[:64], lowest=np.inf)
        lasted = [rollouts.continued(law, record, horizon).samples.sum() for law in self.laws]
        return [Backup(self.laws[np.argmax(lasted)], (), horizon, 0 * rollouts.sizes)]

    @serial_blas()
    def further(self, states: Floats, laws: Sequence[Law] | None = None) -> list[Backup]:
        """Return backups for these states, the most useful first. There may be none."""
        states, rollouts = states[: _STATES + _STATES // 8], self.rollouts
        trials = [_Trial(rollouts, law, states) for law in laws or self.laws]
        covered, chosen = np.zeros(len(states), bool), list[Backup]()
        merits = np.array([trial.merit(covered) for trial in trials])
        steps = max(rollouts.steps, 32 * bool(switches(rollouts.system.equations.rates)))
        work, cost = 1.0, steps * len(rollouts.first.program.steps)
        while len(chosen) < _MOST_BACKUPS and merits.max() > 0:
            trial = trials[i := int(merits.argmax())]
            if (trial.hope & ~covered).sum() <= _WORTHWHILE * covered.sum():
                break
            if not len(trial.running):
                chosen.append(trial.backup())
                covered |= trial.hope
                merits = np.array([trial.merit(covered) for trial in trials])
                continue
            before, running = trial.samples, len(trial.running)
            self._advance(trial, int(max(self.patience * min(1, _WORK / work) ** 2, _SCOUTING)))
            work += (trial.samples - before) * running * cost
            merits[i] = trial.merit(covered)
        return chosen

    def _advance(self, trial: _Trial, patience: int) -> None:
        """Do the next piece of work on a trial: scout, prove, or run on."""
        law = trial.law
        if trial.terminals is None:
            if law.gain.any():
                if law not in self._homes:
                    self._homes[law] = self._proved(law, law.home[None], trial.states)
                trial.terminals = self._homes[law]
            elif not trial.samples:
                return trial.run(min(_SCOUTING, patience))
            else:
                ends = self.rollouts.system.wrap(trial.record.x[:_SEEDS])
                trial.restart(self._proved(law, ends, trial.states))
        elif law.gain.any() and trial.samples >= 4 * _SCOUTING and not trial.widened:
            trial.widened = True  # the rest may be at other equilibria, such as the next valley
            ends = trial.record.x[: _SEEDS // 4]
            more = level_sets(self.bounds[law.centred], law, ends, trial.terminals)
            if more:
                trial.restart([*trial.terminals, *more])
        if not trial.terminals or trial.samples >= patience:
            return trial.give_up()
        return trial.run_on(patience)

    def _proved(self, law: Law, points: Floats, states: Floats) -> list[TerminalSet]:
        """Return the terminal sets that can be proved for a law, near these points."""
        bounds, found = self.bounds[law.centred], []
        if not law.brakes and not law.gain.any():
            room = _ROOM * self.rollouts.sizes + self.rollouts.roughness
            found += invariant_boxes(bounds, law.offset, points, states, room)
            escape = np.full(len(law.home), DRIFTING)  # its test is all the proof that it needs
            found.append(TerminalSet.of(escape, np.array([law.offset, law.offset])))
        return found + level_sets(bounds, law, points) + sticking_sets(bounds, law, points)
