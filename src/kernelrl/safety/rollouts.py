"""Backup control barrier functions: how near a backup policy takes the system to each constraint.

The barrier of a constraint h >= 0 is a lower bound on h along the backup's rollout, which uses the
plant's own sample time and actuator limits, and ends in a terminal set. A rollout from the next
state is the tail of the rollout from this one, so the backup never lowers its barriers.

A program takes one step of `enclosure` at a time. A step that is not valid, or not smooth, is
halved for the rest of its sample. A few halvings on, steps are taken as rough; a few more, and the
rollout is lost.
"""

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.models.symbolic.intervals import HUGE, every, least, some, switches
from kernelrl.models.symbolic.native import Native, compile_terms
from kernelrl.models.symbolic.plant import steps_per_sample
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import Term, apply, as_term, substitute, variables
from kernelrl.safety.backups import Backup, Law
from kernelrl.safety.enclosure import Enclosure, enclosed_step
from kernelrl.safety.momentum import charts
from kernelrl.safety.terminal import TerminalSet

__all__ = ["ARRIVED", "CLOCKS", "OUTCOME", "SAMPLES", "STOP", "BackupRollouts", "Record"]

#: Where some of a record's single numbers are, from the first of them, and how many it has.
SAMPLES, OUTCOME, STOP, CLOCKS = 3, 4, 5, 6
ARRIVED, _LOST = 1, -1  # outcomes; 0 means that the time ran out
_ROUGH, _SHORTEST = 2.0**-4, 2.0**-8  # of the usual step
_FINEST = 2.0**-6  # of a sample: a step this short is taken as rough
_MOST_STEPS = 256
_CLOSE = 0.01
_SAME_LOW = 1e-12  # of a barrier's size


class Record(NamedTuple):
    """A rollout, as terms or as columns. It starts as zeros, but for x, u and the last three.

    Programs take all fields in this order, and return those up to `stop`.
    """

    x: Any
    u: Any  # the control that is being held
    radius: Any  # of the error in x since the sample began
    lowest: Any  # each barrier's least value so far
    now: Any  # and its value at the start
    elapsed: Any  # the share of the sample that has passed
    step: Any  # the share that is tried next, or 0 for the usual one
    pace: Any  # the rates that the last try found, if its box was too small for them
    samples: Any  # taken by the backup
    outcome: Any
    stop: Any
    push: Any  # a disturbance, added to the rates
    room: Any  # what the barriers must have for ever, if the rollout is to end before its lowest
    horizon: Any

    def flat(self, stop: int | None = None) -> list[Any]:
        """Return the terms of the first fields, in one list."""
        return [x for part in self[:stop] for x in (part if isinstance(part, list) else [part])]


_CARRIED = Record._fields.index("stop") + 1


class BackupRollouts:
    """The programs that start and continue rollouts. Backups keep controls within `limits`.

    Attributes:
        sizes: how much each barrier varies over the ranges.
        vertices: the corners of the box of disturbances, or one row of zeros.
        exact: whether one Runge-Kutta step of a whole sample makes no error.
        steps: how many a sample usually takes.
    """

    def __init__(self, system: System, limits: Floats, disturbance: Floats) -> None:
        self.system, self.limits, self.disturbance = system, limits, disturbance
        e, d, count = system.equations, len(system.low), len(system.constraints)
        self.vertices = np.array(list(product(*([-b, b] if b else [0.0] for b in disturbance))))
        self.sizes, self.charts = _barrier_sizes(system), charts(system, disturbance)
        self.law, self.loop, self._arrival = cache(self._law), cache(self._loop), cache(self._test)
        push = [
            w if most else as_term(0) for w, most in zip(variables(d), disturbance, strict=True)
        ]
        used = zip(e.rates, push, system.affecting(e.barriers), strict=True)
        self._rates = [rate + w if matters else as_term(0) for rate, w, matters in used]
        push = [w if w.operation == "variable" else variables(1)[0] for w in push]
        vectors = list(e.x), list(e.u), variables(d), variables(count), variables(count)
        self._record = Record._make(
            [*vectors, *variables(CLOCKS), push, variables(count), *variables(1)]
        )
        whole = enclosed_step(system, self._rates, [as_term(0)] * d, as_term(system.sample_time))
        self.exact = every([whole.valid, whole.smooth]).equals(1)
        self.steps = 1 if self.exact else self._usual_steps()

    def programs(self, backup: Backup) -> tuple[Native, Native, Native]:
        """Return what holds a control, what runs the backup after that, and the backup's law."""
        return self.first, self.loop(backup.law, backup.terminals), self.law(backup.law)

    def start(self, states: Floats, **given: Any) -> Record:
        """Return the records of new rollouts."""
        fields = zip(Record._fields, self._record, strict=True)
        n, given = len(states), {"x": states, **given}
        shapes = {name: (n, len(part)) if isinstance(part, list) else n for name, part in fields}
        return Record(**{name: np.zeros(to) + given.get(name, 0) for name, to in shapes.items()})

    def hold(self, states: Floats, controls: Floats, push: Floats | float = 0.0) -> Record:
        """Return the records after holding the controls for one sample."""
        return self._run(self.first, self.start(states, u=controls, push=push))

    def finish(self, backup: Backup, record: Record, room: Floats | None = None) -> Record:
        """Return the records once the backup has run to its end."""
        n, room = len(record.x), backup.room if room is None else room
        given = record._replace(room=np.tile(room, (n, 1)), horizon=np.full(n, backup.horizon))
        return self._run(self.loop(backup.law, backup.terminals), given)

    def margins(
        self, backup: Backup, states: Floats, controls: Floats, push: Floats
    ) -> tuple[Floats, Array]:
        """Return the barriers after holding the controls for a sample, and which end in time."""
        record = self.finish(backup, self.hold(states, controls, push))
        return record.lowest, (record.outcome == ARRIVED) & (record.samples < backup.horizon)

    def continued(self, law: Law, record: Record, horizon: int) -> Record:
        """Run any law, without compiling it, up to the horizon or until a barrier is negative."""
        n = len(record.x)
        given = record._replace(horizon=np.full(n, horizon))
        return self._run(self._any_loop, given, np.tile(law.settings(), (n, 1)))

    def prospects(self, law: Law, terminal: TerminalSet, states: Floats) -> Floats:
        """Return the least that the barriers will ever be from states in a set, or else -HUGE."""
        numbers = np.tile(terminal.numbers(), (len(states), 1))
        return self._arrival(terminal.kinds, law.centred)(states, numbers)

    @cached_property
    def first(self) -> Native:
        """The program that holds a record's control for one sample."""
        old, sizes = self._record, self.sizes
        new, step, taken, done = self._stepped(old.u)
        begins = as_term(1) if self.exact else apply("equal", old.elapsed, 0)
        now = _chosen(begins, self.system.equations.barriers, old.now)
        # The present is counted apart, or it would hide the way back from near or past a limit.
        dips = _chosen(step.rising, step.ends, step.dips)
        lowest = _chosen(begins, dips, list(map(least, old.lowest, step.dips)))
        broken = [h < -_SAME_LOW * size for h, size in zip(now, sizes, strict=True)]
        lowest = _chosen(broken, step.ends, lowest)
        lowest = _chosen(taken, lowest, _chosen(begins, now, old.lowest))
        return self._compiled(new._replace(lowest=lowest, now=now, stop=some([new.stop, done])))

    @cached_property
    def roughness(self) -> Floats:
        """The slack in the bounds near each constraint, in a sample in which a rate jumps.

        It is taken off the terminal sets' bounds, or a control would gain by never quite stopping.
        """
        system = self.system
        if not (parts := [part for part in switches(self._rates) if part.operation != "atan2"]):
            return 0 * self.sizes
        sides = compile_terms(self._record.x, parts)
        states = one = system.sample(1024)
        other = system.sample(len(one), seed=1)
        for _ in range(16):  # to where the rates jump
            middle = (one + other) / 2
            same = (sides(middle) == sides(one)).all(axis=1, keepdims=True)
            one, other = np.where(same, middle, one), np.where(same, other, middle)
        radius = self.hold(one, system.sample_controls(len(one))).radius.max(axis=0)
        nearest = np.argsort(np.abs(system.barriers(states)), axis=0)[:32]
        slack = np.nan_to_num(np.abs(system.barrier_gradients(states))) @ radius
        return np.take_along_axis(slack, nearest, 0).max(axis=0)

    def nearly(self, lowest: Any) -> Any:
        """Return bounds on the barriers' futures that are as good as the lowest they have been."""
        return lowest - _CLOSE * abs(lowest) - (_SAME_LOW * self.sizes + 2 * self.roughness)

    def _law(self, law: Law) -> Native:
        """Return the program state -> the backup's control, within the actuator limits."""
        system = self.system
        limits = np.array([system.control_low, system.control_high])
        return compile_terms(system.equations.x, self._controls(law, limits))

    def _loop(self, law: Law, terminals: tuple[TerminalSet, ...]) -> Native:
        """Return the program that runs a record to its end."""
        old, (new, done) = self._record, self._backup_step(law)
        chart, lowest, arrivals, gates = self.charts[law.centred], new.lowest, [], []
        x = substitute(chart.coordinates, dict(zip(old.x, new.x, strict=True)))
        late = new.samples >= old.horizon  # then any proof will do, but earns no grade
        for terminal in terminals:
            inside, future = terminal.test(chart.system, x, chart.disturbance, late)
            fixed = [as_term(h.operation == "number") for h in future]  # no waiting improves them
            rooms = _chosen(fixed, [0] * len(fixed), old.room)
            future = list(np.array(future) - self.roughness)
            enough = zip(future, rooms, self.nearly(np.array(new.lowest)), strict=True)
            final = [h >= least(*bars, apply("where", late, 0, HUGE)) for h, *bars in enough]
            gates.append(every([done, inside]))
            arrivals.append(every([gates[-1], *final]))
            rows = zip(future, rooms, new.lowest, strict=True)
            lower = [apply("where", h < room, least(low, h), low) for h, room, low in rows]
            lowest = _chosen(arrivals[-1], lower, lowest)
        arrived = some(arrivals)
        outcome = apply("where", arrived, ARRIVED, new.outcome)
        ending = [*lowest, outcome, some([new.stop, arrived])]
        # This choice changes nothing, but lets the machine code skip the barriers' futures.
        *lowest, outcome, stop = _chosen(some(gates), ending, [*new.lowest, new.outcome, new.stop])
        return self._compiled(new._replace(lowest=lowest, outcome=outcome, stop=stop))

    @cached_property
    def _any_loop(self) -> Native:
        law = Law.unknown(self.system)
        new = self._backup_step(law)[0]
        stop = some([new.stop, *(h < 0 for h in new.lowest)])
        return self._compiled(new._replace(stop=stop), law.settings())

    def _test(self, kinds: tuple[int, ...], centred: bool) -> Native:
        chart, terminal = self.charts[centred], TerminalSet.unknown(kinds, len(self._record.u))
        inside, future = terminal.test(chart.system, chart.coordinates, chart.disturbance)
        outputs = [apply("where", inside, h, -HUGE) for h in np.array(future) - self.roughness]
        return compile_terms([*self._record.x, *terminal.numbers()], outputs)

    def _controls(self, law: Law, limits: Floats) -> list[Term]:
        x = _chosen(law.centred, self.charts[-1].coordinates, self._record.x)
        pairs = zip(law.terms(self.system, x), limits.T, strict=True)
        return [apply("clip", u, *ends) for u, ends in pairs]

    def _backup_step(self, law: Law) -> tuple[Record, Term]:
        """Return the record after a step under a law, and whether that ends a sample."""
        old, u = self._record, self._controls(law, self.limits)
        if not self.exact:
            u = _chosen(apply("equal", old.elapsed, 0), u, old.u)
        new, step, taken, done = self._stepped(u)
        lowest = _chosen(taken, list(map(least, old.lowest, step.dips)), old.lowest)
        samples = old.samples + done
        stop = some([new.stop, samples >= old.horizon])
        return new._replace(lowest=lowest, samples=samples, stop=stop), done

    def _stepped(self, u: list[Term]) -> tuple[Record, Enclosure, Term, Term]:
        """Try a step. Return the record, the step, whether it counts, and if it ends a sample."""
        old, system, usual = self._record, self.system, 1 / self.steps
        zeros, held = [as_term(0)] * len(old.x), dict(zip(old.u, u, strict=True))
        if self.exact:
            step = _held(
                enclosed_step(system, self._rates, zeros, as_term(system.sample_time)), held
            )
            return old._replace(x=step.x, stop=as_term(0)), step, as_term(1), as_term(1)
        share = apply("where", old.step, old.step, usual)
        radius, rough = (
            _chosen(old.elapsed, old.radius, zeros),
            share <= min(usual / 2, max(_ROUGH * usual, _FINEST)),
        )
        duration = share * system.sample_time
        step = _held(enclosed_step(system, self._rates, radius, duration, rough, old.pace), held)
        taken = every([step.valid, some([step.smooth, rough])])
        done, lost = taken & (old.elapsed + share >= 1), ~taken & (share <= _SHORTEST * usual)
        new = old._replace(
            x=_chosen(taken, step.x, old.x),
            u=u,
            radius=_chosen(taken, step.radius, radius),
            elapsed=apply("where", done, 0, old.elapsed + apply("where", taken, share, 0)),
            step=apply("where", done, 0, apply("where", taken, share, 0.5 * share)),
            pace=apply("where", rough & ~done, step.pace, 0),
            outcome=apply("where", lost, _LOST, 0),
            stop=lost,
        )
        return new, step, taken, done

    def _usual_steps(self) -> int:
        """Return the fewest steps that four in five sampled states take without halving."""
        system, [duration] = self.system, variables(1)
        steps_per_sample(system)  # which refuses a sample time that is far too long
        old, zeros = self._record, [as_term(0)] * len(system.low)
        step = enclosed_step(system, self._rates, zeros, duration)
        inputs = [*old.x, *old.u, *old.push, duration]
        program = compile_terms(inputs, [step.valid & step.smooth])
        states, controls = system.sample(128), system.sample_controls(128, seed=1)
        steps = 1
        while steps < _MOST_STEPS:
            durations = np.full((len(states), 1), system.sample_time / steps)
            if program(states, controls, 0 * states, durations).mean() >= 0.8:
                break
            steps *= 2
        return steps

    def _compiled(self, new: Record, settings: Sequence[Term] = ()) -> Native:
        return compile_terms([*self._record.flat(), *settings], new.flat(_CARRIED), repeat=True)

    def _run(self, program: Native, record: Record, *settings: Floats) -> Record:
        going = record._replace(stop=record.outcome < 0)
        out, fields = program(np.column_stack([*going, *settings])), []
        for part in record[:_CARRIED]:
            width = part.shape[1] if part.ndim > 1 else 1
            fields.append(out[:, :width].reshape(part.shape))
            out = out[:, width:]
        return Record(*fields, *record[_CARRIED:])


def _held(step: Enclosure, controls: dict[Term, Term]) -> Enclosure:
    """Put terms in the place of the controls, which the bounds have taken as constants."""
    parts = [part if isinstance(part, list) else [part] for part in step]
    terms = iter(substitute([term for part in parts for term in part], controls))
    fields: list[Any] = [
        [next(terms) for _ in p] if isinstance(p, list) else next(terms) for p in step
    ]
    return Enclosure(*fields)


def _chosen(condition: Any, yes: Sequence[Any], no: Sequence[Any]) -> list[Term]:
    """Choose by one condition, or by a list with one for each pair."""
    conditions = condition if isinstance(condition, list) else [condition] * len(yes)
    return [apply("where", *row) for row in zip(conditions, yes, no, strict=True)]


def _barrier_sizes(system: System) -> Floats:
    values = np.ma.masked_invalid(system.barriers(system.sample(1024)))
    low, high = np.quantile(values.filled(0.0), [0.05, 0.95], axis=0)
    return np.where(high > low, high - low, 1.0)
