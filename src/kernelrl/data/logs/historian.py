"""Tags that were recorded on clocks of their own, put on one clock by an as-of join."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernelrl.checks import Array
from kernelrl.data.logs.arrays import ArrayTable
from kernelrl.data.logs.cells import decimal_mark, factorise
from kernelrl.data.logs.clocks import GAP, clock_fields, pace, times_of
from kernelrl.data.logs.layout import Layout
from kernelrl.data.logs.names import find, key, listed
from kernelrl.data.logs.options import FLAGS, Options, option
from kernelrl.data.logs.roles import CLOCK, recognise
from kernelrl.data.logs.rows import Field
from kernelrl.data.logs.tables import Table
from kernelrl.errors import InputError

__all__ = ["Tags", "holds_tags"]

MOST_VALUES = 10**8
_TAG = "tag tagname tagid point pointname sensor sensorid signal variable channel parameter item"
_TAG += " metric field entityid topic name"
_VALUE = "value val tagvalue reading measurement"
_OUTAGE = 10  # times a long pause, in which no tag at all is heard


def _named(table: Table, names: str) -> str | None:
    return next((c for name in names.split() for c in table.columns if key(c) == name), None)


def holds_tags(table: Table) -> bool:
    """Tell whether a table's values belong to a tag that another column, or its file, names."""
    return _named(table, _VALUE) is not None


class _Series(NamedTuple):
    """A tag's readings in order. `step` is their usual pause, or 0 if they come at no set pace."""

    times: Array
    values: Array
    step: float
    jitter: float
    remark: str


class Tags(ArrayTable):
    """A clock and a column for each tag. Until `aligned`, each holds just its own readings."""

    def __init__(self, tables: Sequence[Table], options: Options) -> None:
        self._options = options
        self._parts: dict[str, list[tuple[Table, list[Field], str, Array | slice]]] = {}
        clocks = [self._clock(table) for table in tables]
        for table, clock in zip(tables, clocks, strict=True):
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
        super().__init__(name, self, [self._time, *self._parts])
        self.notes = [note for table in tables for note in table.notes]

    def __getitem__(self, tag: str) -> Array:
        return np.zeros(1) if tag == self._time else self._series(tag).values

    def _clock(self, table: Table) -> list[Field]:
        given, columns = self._options.get("time", ""), table.columns
        if given and all(find(name, columns) for name in given.split(",")):
            return clock_fields(table, given)
        if found := recognise("time", columns, columns) or recognise("step", columns, columns):
            return clock_fields(table, found[0])
        raise InputError(f"{table.name} has no clock to join on; name it with {option('time')}.")

    def _readings(self, table: Table, clock: list[Field], column: str, at: Any) -> list[Array]:
        decimal = self._options.get("decimal") or decimal_mark(table.sample(column))
        rows = self._read(table, (*clock, field := Field(column)), decimal).take(at)
        if 2 * np.isinf(rows[field]).sum() > (~np.isnan(rows[field])).sum():
            rows = self._read(table, (*clock, field := Field(column, "label")), decimal).take(at)
        rows.refuse(rows.short, "there are fewer fields than the header has; is it cut off?")
        rows.require([*clock, field], ~(blank := rows.missing([field])))
        # Beside other tags a blank is no reading. On a row of its own it is a failed one.
        alone = holds_tags(table) or len(table.columns) == len(clock) + 1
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
        step = usual if len(steps) and even.mean() >= 0.7 else 0.0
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
        stop = min([s.times[-1] + 1.25 * step for s in used.values() if s.step] + [heard[-1]])
        ticks = lead.times[(start - lead.jitter <= lead.times) & (lead.times <= stop)]
        if len(ticks) < 2:
            raise InputError(f"{self.name}: the clocks of {listed([*used])} do not overlap.")
        how = f"at the times of {name!r}"
        if "resample" in self._options or not lead.step:
            count, how = np.floor((stop - ticks[0]) / step + 1e-6) + 1, f"every {step:.6g}"
            if count * len(used) > MOST_VALUES:
                raise InputError(
                    f"{self.name}: a step of {step:.6g} gives {count * len(used):.1e} values, and "
                    f"the limit is {MOST_VALUES:.0e}. Lengthen it with {option('resample')}."
                )
            ticks = ticks[0] + step * np.arange(count)
        columns, gap = {self._time: ticks}, self._options.get("max_gap")
        for tag, series in used.items():
            slack = max(
                series.jitter + lead.jitter if series.step else 0,
                1e-6 * step,
                4 * np.spacing(abs(stop)),
            )
            # A tag with no pace is logged when it changes, and holds while any tag is heard.
            clock = series.times if series.step or gap else heard
            pauses = np.diff(clock, append=np.inf)
            longest = gap or GAP * series.step or _OUTAGE * np.quantile(pauses[:-1], 0.9)
            last = np.searchsorted(clock, ticks + slack, "right") - 1
            values = series.values[np.searchsorted(series.times, ticks + slack, "right") - 1]
            values[(last < 0) | ((pauses[last] > longest) & (ticks - clock[last] > slack))] = np.nan
            columns[tag] = values
        table, paces = ArrayTable(self.name, columns, columns), [s.remark for s in used.values()]
        note = f"Took each tag's latest reading {how}, in {len(ticks):,} ticks: {listed(paces)}. "
        note += f"{option('resample')} sets the step, in seconds or the clock's own units."
        table.unit, table.notes = "tick", [*self.notes, note]
        return table
