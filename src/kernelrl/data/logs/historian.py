"""Tags that were recorded on clocks of their own, put on one clock by an as-of join."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernelrl.checks import Array
from kernelrl.data.logs.arrays import ArrayTable
from kernelrl.data.logs.cells import decimal_mark, factorise
from kernelrl.data.logs.clocks import EVEN, GAP, clock_fields, pace, times_of
from kernelrl.data.logs.layout import Layout
from kernelrl.data.logs.names import find, key, listed
from kernelrl.data.logs.options import FLAGS, Options, option
from kernelrl.data.logs.roles import CLOCK, clock_of
from kernelrl.data.logs.rows import Field
from kernelrl.data.logs.tables import Table
from kernelrl.errors import InputError

__all__ = ["Tags", "as_tags"]

_MOST_VALUES = 10**8
_TAG = "tag tagname tagid point pointname sensor sensorid signal variable channel parameter item"
_TAG += " metric field entityid topic name"
_VALUE = "value val tagvalue reading measurement"
_OUTAGE = 10  # times a long pause, in which no tag at all is heard


def as_tags(tables: Sequence[Table], options: Options, resampled: bool) -> Sequence[Table]:
    """Return one table of all the tags, unless nothing shows that these tables hold any."""
    differ = any({*map(key, t.columns)} != {*map(key, tables[0].columns)} for t in tables)
    tagged = (differ or _named(tables[0], _VALUE)) and _clock(tables[0], options)
    return [Tags(tables, options)] if resampled or tagged else tables


def _named(table: Table, names: str) -> str | None:
    return next((c for name in names.split() for c in table.columns if key(c) == name), None)


def _clock(table: Table, options: Options) -> list[Field]:
    given = [options.get("time", "")]
    known = all(find(name, table.columns) for name in given[0].split(","))
    found = given if known else clock_of(table, table.columns) or [*{"t"} & {*table.columns}]
    return clock_fields(table, found[0]) if found else []


class _Series(NamedTuple):
    """A tag's readings in order. `step` is their usual pause, or 0 if they come at no set pace."""

    times: Array
    values: Array
    step: float
    jitter: float
    remark: str

    def at(self, ticks: Array, heard: Array, gap: float | None, jitter: float) -> Array:
        """Return the latest reading at each tick, or NaN within a gap in the readings.

        A tag with no pace is logged when it changes, and holds while any tag is `heard`.
        """
        slack = min(self.jitter + jitter, self.step / 4) + 8 * np.spacing(np.abs(ticks).max())
        clock = self.times if self.step or gap else heard
        pauses = np.diff(clock, append=clock[-1] + (gap or self.step))
        longest = gap or GAP * self.step or _OUTAGE * np.quantile(pauses[:-1], 0.9)
        last = np.searchsorted(clock, ticks + slack, "right") - 1
        age, pause = ticks - clock[last], pauses[last]
        values = self.values[np.searchsorted(self.times, ticks + slack, "right") - 1]
        values[(age > slack) & ((pause > longest + slack) | (age + slack >= pause))] = np.nan
        values[ticks + slack < self.times[0]] = np.nan
        return values


class Tags(ArrayTable):
    """A clock and a column for each tag. Until `aligned`, each holds just its own readings."""

    def __init__(self, tables: Sequence[Table], options: Options) -> None:
        self._options = options
        self._parts: dict[str, list[tuple[Table, list[Field], str, Array | slice]]] = {}
        clocks = [_clock(table, options) for table in tables]
        for table, clock in zip(tables, clocks, strict=True):
            if not clock:
                raise InputError(f"{table.name} has no clock to join on; pass {option('time')}.")
            value, tag = _named(table, _VALUE), _named(table, _TAG)
            parts: dict[str, tuple[str, Array | slice]]
            if value and tag:
                codes, tags = factorise(table.read([Field(tag, "label")], ".")[Field(tag, "label")])
                order = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
                parts = {name: (value, at) for name, at in zip(tags, order, strict=True) if name}
            else:
                own = [c for c in table.columns if Field(c, "time") not in clock]
                stem = Path(table.name.removesuffix(".gz")).stem if len(tables) > 1 else value
                parts = {str(stem) if c == value else c: (c, slice(None)) for c in own}
            for name, (column, at) in parts.items():
                self._parts.setdefault(name, []).append((table, clock, column, at))
        units = {m[1] or m[2] for c in clocks if (m := CLOCK.fullmatch(key(c[-1].column)))}
        if len({unit[:2] if unit[0] != "s" else "s" for unit in units if unit}) > 1:
            raise InputError(f"{tables[0].name} and the other logs count time in different units.")
        self._time = options.get("time") or clocks[0][-1].column
        self._series, self._read = cache(self._gather), cache(lambda t, *a: t.read(*a))
        name = listed([Path(table.name).name for table in tables], 3)
        super().__init__(name, None, [self._time, *self._parts])
        self.defaults = {"time": self._time}
        self.notes = [note for table in tables for note in table.notes]

    def _array(self, column: str) -> Array:
        return np.zeros(1) if column == self._time else self._series(column).values

    def _readings(self, table: Table, clock: list[Field], column: str, at: Any) -> list[Array]:
        decimal = self._options.get("decimal") or decimal_mark(table.sample(column))
        rows = self._read(table, (*clock, field := Field(column)), decimal).take(at)
        if 2 * np.isinf(rows[field]).sum() > (~np.isnan(rows[field])).sum():
            rows = self._read(table, (*clock, field := Field(column, "label")), decimal).take(at)
        rows.refuse(rows.short, "there are fewer fields than the header has; is it cut off?")
        rows.require([*clock, field], ~(blank := rows.missing([field])))
        # Beside other tags a blank is no reading. On a row of its own it is a failed one.
        alone = bool(_named(table, _VALUE)) or len(table.columns) == len(clock) + 1
        kept = np.flatnonzero(np.isfinite(times := times_of(rows, clock)) & (alone | ~blank))
        if 4 * (np.diff(times[kept]) < 0).sum() > len(kept):  # Newest first, or in no order
            kept = kept[np.argsort(times[kept], kind="stable")]
        return [times[kept], rows[field][kept]]

    def _gather(self, tag: str) -> _Series:
        parts = sorted((self._readings(*p) for p in self._parts[tag]), key=lambda p: sum(p[0][:1]))
        times, values = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(times, kind="stable")
        again = (np.diff(times[order]) == 0) & (values[order][1:] == values[order][:-1])
        times, values = (np.delete(a, order[1:][again]) for a in (times, values))
        # Where the clock passes twice, as when summer time ends, no reading can be placed.
        twice = times < np.maximum.accumulate(times)
        twice |= times > np.minimum.accumulate(times[::-1])[::-1]
        values[twice] = np.nan
        times, last = np.unique(times[::-1], return_index=True)
        if 3 * max(twice.sum(), len(values) - len(times)) >= len(values):
            cause = "several readings for a time, as of several runs" if len(last) else "no reading"
            raise InputError(f"{self.name}: {tag!r} has {cause}, so it cannot be put on a clock.")
        usual, even = pace(steps := np.diff(times))
        step = usual if len(steps) > 2 and even.mean() >= EVEN else 0.0
        remark = f"{len(times):,} readings " + (f"every {step:.6g}" if step else "at no set pace")
        remark += f", {twice.sum():,} left out where the clock ran back" * twice.any().item()
        jitter = min(np.ptp(steps[even]), step / 4) if step else 0.0
        return _Series(times, values[::-1][last], step, jitter, f"{tag} ({remark})")

    def aligned(self, layout: Layout) -> ArrayTable:
        """Return the tags that a layout uses, each with its latest reading at every tick."""
        flags = [role for role in FLAGS if role in layout.formulas and layout.formulas[role].bare]
        if layout.next_state or layout.marks["stream"] or flags:
            raise InputError(
                f"{self.name}: next states, streams and columns of flags cannot be resampled. "
                "Work the flags out of readings, and read one machine at a time."
            )
        used = {f.column: self._series(f.column) for f in layout.fields() if f.column != self._time}
        name = max((f.column for f in layout.state.values()), key=lambda n: len(used[n].times))
        lead, start = used[name], max(series.times[0] for series in used.values())
        heard = np.unique(np.concatenate([series.times for series in used.values()]))
        step = self._options.get("resample") or lead.step or pace(np.diff(lead.times))[0]
        ticks = lead.times[lead.times >= start - lead.jitter]
        if len(ticks) < 2 or any(s.step and s.times[-1] < start for s in used.values()):
            raise InputError(f"{self.name}: the clocks of {listed([*used])} do not overlap.")
        how = f"at the times of {name!r}"
        if "resample" in self._options or not lead.step:
            count, how = np.floor((ticks[-1] - ticks[0]) / step + 1e-6) + 1, f"every {step:.6g}"
            if count * len(used) > _MOST_VALUES:
                raise InputError(
                    f"{self.name}: a step of {step:.6g} gives {count * len(used):.1e} values, and "
                    f"the limit is {_MOST_VALUES:.0e}. Lengthen it with {option('resample')}."
                )
            ticks = ticks[0] + step * np.arange(count)
        gap, columns = self._options.get("max_gap"), {self._time: ticks}
        columns |= {tag: series.at(ticks, heard, gap, lead.jitter) for tag, series in used.items()}
        table, paces = ArrayTable(self.name, columns, columns), [s.remark for s in used.values()]
        note = f"Took each tag's latest reading {how}, in {len(ticks):,} ticks: {listed(paces)}. "
        note += f"{option('resample')} sets the step, in seconds or the clock's own units."
        table.unit, table.notes = "tick", [*self.notes, note]
        return table
