"""Clocks: dates, times of day and durations as seconds, and the pace at which they tick."""

import re
from collections.abc import Sequence

import numpy as np

from kernelrl.checks import Array
from kernelrl.data.logs.cells import literal, strict_sql, unread_sql
from kernelrl.data.logs.names import find, key
from kernelrl.data.logs.rows import Field, Rows
from kernelrl.data.logs.tables import Table

__all__ = ["DAY", "EVEN", "GAP", "clock_fields", "pace", "time_sql", "times_of"]

DAY = 86_400
#: A pause of more than this many usual steps is a gap: halfway to one lost sample.
GAP = 1.5
#: A clock has a pace if this share of its steps are near the usual one.
EVEN = 0.7

_CLOCK = r"(\d+:\d\d?(?::\d\d?)?)(?:[.,:](\d+))? *(?:([AP])\.?M\.?)? *"
_STAMP = rf"^([^:]*?)(?:[ ,T_]*{_CLOCK}([A-Z]*) *([-+]\d\d?)?:?(\d\d)?)?$"
_DATES = ("%Y %m %d", "%d %b %y", "%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y", "%a %d %b %Y")
# Hours east of Greenwich. Any other name is passed over, so a change of it shows as a gap.
_ZONES = {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_ZONES |= {"BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "AEST": 10, "AEDT": 11}


def time_sql(text: str, order: str) -> str:
    """Return SQL for a time: a number as it is, or else seconds. `order` reads 01/02/2024."""
    cell, dates = f"trim({text})", [f"{order} %y", f"{order} %Y", *_DATES]
    zones = " ".join(f"WHEN '{name}' THEN {hours}" for name, hours in _ZONES.items())
    seconds = f"""CASE WHEN p.day = '' AND p.hms <> '' THEN 0 ELSE coalesce(
            epoch(try_strptime(regexp_replace(p.day, '[-/., ]+', ' ', 'g'), {dates})),
            epoch(TRY_CAST(p.day AS INTERVAL))) END
        + epoch(TRY_CAST(CASE WHEN p.hms = '' THEN '0:00' WHEN p.part <> '' AND
            p.hms NOT LIKE '%:%:%' THEN '0:' || p.hms ELSE p.hms END AS INTERVAL))
        + ('0.0' || p.part)::DOUBLE * 10
        + 43200 * CASE WHEN p.half = '' THEN 0 WHEN regexp_matches(p.hms, '^(0?\\d|1[01]):')
            THEN (p.half = 'P')::INT WHEN p.hms LIKE '12:%' THEN -(p.half = 'A')::INT ELSE 0 END
        - 3600 * CASE p.zone {zones} ELSE 0 END - CASE WHEN p.east = '' THEN 0
            ELSE epoch(TRY_CAST(ltrim(p.east, '+') || ':' || lpad(p.mm, 2, '0') AS INTERVAL)) END"""
    names = ["day", "hms", "part", "half", "zone", "east", "mm"]
    parts = f"regexp_extract(upper({cell}), {literal(_STAMP)}, {names})"
    # The cast is quickest, but has its own ideas of what a zone's letters stand for.
    iso = f"{text} LIKE '____-%' AND right({text}, 1) NOT BETWEEN 'A' AND 'Y'"
    number = strict_sql(text, f"TRY_CAST(replace({text}, ',', '.') AS DOUBLE)")
    return (
        f"coalesce({number}, CASE WHEN {iso} THEN epoch_us(TRY_CAST({text} AS TIMESTAMPTZ)) / 1e6 "
        f"END, list_transform([{parts}], lambda p: {seconds})[1], {unread_sql(text)})"
    )


def clock_fields(table: Table, name: str) -> list[Field]:
    """Return a clock's column, after that of its date if it shows only the time of day."""
    names = [name] if find(name, table.columns) else name.split(",")
    columns = [table.columns[table.position(each)] for each in names]
    first = next(filter(None, table.sample(columns[0])), "").strip().upper()
    if len(columns) == 1 and re.fullmatch(_CLOCK + ".*", first):
        dates = [c for c in table.columns if re.match("dat(e(?!time)|um)|.*date$", key(c))]
        columns = [*dict.fromkeys(dates[:1] + columns)]
    return [Field(column, "time") for column in columns]


def times_of(rows: Rows, clock: Sequence[Field]) -> Array:
    """Return the rows' times, NaN where unknown. A time of day runs on past midnight."""
    *date, times = (np.where(np.isfinite(rows[field]), rows[field], np.nan) for field in clock)
    if date:
        return date[0] // DAY * DAY + times
    steps = np.diff(times, prepend=times[:1])
    midnight = steps <= 3600 - DAY
    if midnight.any() and not (times >= DAY).any() and not ((steps < 0) & ~midnight).any():
        return times + DAY * np.cumsum(midnight)
    return times


def pace(steps: Array) -> tuple[float, Array]:
    """Return the usual forward step, and mark the steps that are within a quarter of it."""
    forward = steps[steps > 0]
    usual = float(np.quantile(forward, 0.5, method="lower")) if len(forward) else np.inf
    return usual, (0.75 * usual <= steps) & (steps <= 1.25 * usual)
