"""What cells hold: SQL that turns text into numbers, vectors and times.

A missing value becomes NaN and an unreadable one infinity. Whether either matters is known only
later, once the rows that make transitions are known.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kernelrl.checks import Array

__all__ = [
    "BAD",
    "MISSING",
    "are_labels",
    "as_labels",
    "decimal_mark",
    "factorise",
    "flag_sql",
    "is_numeric",
    "literal",
    "number_sql",
    "time_sql",
    "vector_sql",
    "width",
]

BAD, MISSING = "'inf'::DOUBLE", "'nan'::DOUBLE"

_ABSENT = ("", "nan", "null", "n/a", "#n/a", "<na>", "nat")
_NO_NUMBER = (*_ABSENT, "na", "none", "-")
_TRUE, _FALSE = ("true", "yes", "wahr"), ("false", "no", "falsch")
# What Python prints around numbers: np.float32(0.5), array([0.5], dtype=float32), tensor(0.5).
_WRAPPER = r"(?:np\.|numpy\.)?(?:float\d+|int\d+|array|tensor)\(|,\s*dtype=[\w.]+"
_NUMBER = r"[-+−]?(?:\d[\d.,]*|[.,]\d+)(?:[eE][-+]?\d+)?"
_VECTOR = re.compile(rf"(?:array\(|tensor\()?\[.*|\(.*[,\s].*\)|{_NUMBER}(?:[ ;]+{_NUMBER})+", re.S)
_ENTRY = r"(?i)\d|\bnan\b"
_GROUPED = r"[-+]?[1-9]\d{0,2}%s\d{3}"
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")


def literal(text: str) -> str:
    """Quote text for SQL."""
    return "'" + text.replace("'", "''") + "'"


def _among(words: Iterable[str]) -> str:
    return f"IN ({', '.join(map(literal, words))})"


def is_numeric(cell: str) -> bool:
    """Tell whether text looks like a number, a truth value or a vector."""
    pattern = (
        rf"{_NUMBER}|true|false|(?:{_WRAPPER}|[\[(])[\[\s]*(?:{_WRAPPER}|[-+.]*\d|true|false).*"
    )
    return re.fullmatch(pattern, cell.strip(), re.I | re.S) is not None or _is_vector(cell)


def _is_vector(cell: str) -> bool:
    thousands = re.fullmatch(_GROUPED % " " + r"(?: \d{3})*(?:[.,]\d+)?", cell.strip())
    return not thousands and bool(_VECTOR.fullmatch(cell.strip()) and re.search(_ENTRY, cell))


def _filled(cells: Sequence[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip().lower() not in _ABSENT]


def are_labels(cells: Sequence[str]) -> bool:
    """Tell whether most cells are words. A few words among numbers are faults instead."""
    filled = [cell for cell in _filled(cells) if cell.lower() not in ("na", "-")]
    words = [cell for cell in filled if not is_numeric(cell)]
    return 2 * len(words) > len(filled)


def width(cells: Sequence[str], decimal: str) -> int:
    """Return how many numbers most of the cells hold as a vector, or 0 for plain numbers."""

    def count(cell: str) -> int:
        if not _is_vector(cell):
            return 0
        commas = "" if (decimal == "," or ";" in cell) and "." not in cell else ","
        bare = re.sub(_WRAPPER, " ", cell.replace(", ", " ") if "dtype" not in cell else cell)
        return len(re.findall(rf"[^\s;\[\](){commas}]+", bare))

    counts = Counter(map(count, _filled(cells)[:50]))
    return counts.most_common(1)[0][0] if counts else 0


def decimal_mark(cells: Iterable[str]) -> str:
    """Return "," if some number can only have a decimal comma and none can only have a point."""
    texts = {cell.strip() for cell in cells}

    def shown(mark: str) -> bool:
        decimal = re.compile(rf"[-+−]?\d*{mark}\d+(?:[eE][-+]?\d+)?")
        grouped = re.compile(_GROUPED % mark)
        return any(decimal.fullmatch(text) and not grouped.fullmatch(text) for text in texts)

    return "," if shown(",") and not shown(r"\.") else "."


def number_sql(text: str, decimal: str) -> str:
    """Return SQL for the number in a text. The slow forms are tried only where a cast fails."""
    plain = text
    if decimal == ",":
        # Beside decimal commas, 1.234 could be a thousand times as much as it seems.
        grouped = literal(r"\s*" + _GROUPED % r"\." + r"\s*")
        plain = (
            f"CASE WHEN NOT contains({text}, '.') THEN replace({text}, ',', '.') "
            f"WHEN regexp_full_match({text}, {grouped}) THEN '?' ELSE {text} END"
        )
    bare = f"regexp_replace({plain}, {literal(f'^(?:{_WRAPPER})(.*)[)]$')}, '\\1')"
    tidy = f"""trim(replace({bare}, '−', '-'), ' "' || chr(9) || chr(13) || chr(160))"""
    word = f"lower(trim({text}))"
    return (
        f"coalesce(TRY_CAST({plain} AS DOUBLE), CASE WHEN {word} {_among(_FALSE)} THEN 0 "
        f"WHEN {word} {_among(_TRUE)} THEN 1 "
        f"WHEN {text} IS NULL OR {word} {_among(_NO_NUMBER)} THEN {MISSING} "
        f"ELSE coalesce(TRY_CAST({tidy} AS DOUBLE), {BAD}) END)"
    )


def flag_sql(text: str, decimal: str) -> str:
    """Return SQL for a truth value as 0 or 1. DuckDB knows t, y, true and yes in any case."""
    return f"coalesce(TRY_CAST({text} AS BOOLEAN)::DOUBLE, {number_sql(text, decimal)})"


def vector_sql(text: str, decimal: str, first: str) -> str:
    """Return SQL for the list of numbers in a text, which is NULL for an empty cell.

    Where the column's `first` cell is written like [1, 2], a plain cast is tried before all else.
    """
    bare = f"regexp_replace({text}, {literal(_WRAPPER)}, ' ', 'g')"
    commas = "true" if decimal == "," else f"contains({text}, ';')"
    pointed = (
        f"CASE WHEN {commas} AND NOT contains({text}, '.') "
        rf"THEN regexp_replace({bare}, '(\d),(\d)', '\1.\2', 'g') ELSE {bare} END"
    )
    parts = rf"""regexp_extract_all({pointed}, '[^\s,;\[\]()''"]+')"""
    general = f"list_transform({parts}, lambda part: {number_sql('part', '.')})"
    empty = f"{text} IS NULL OR lower(trim({text})) {_among((*_NO_NUMBER, '[]'))}"
    listed = decimal == "." and re.fullmatch(r"\[[-+.\deE]+(, ?[-+.\deE]+)*\]", first)
    quick = f"TRY_CAST(nullif({text}, '[]') AS DOUBLE[])" if listed else "NULL"
    return f"coalesce({quick}, CASE WHEN {empty} THEN NULL ELSE {general} END)"


def time_sql(text: str, slashes: str) -> str:
    """Return SQL for a time: a number as it is, or else seconds. `slashes` reads 01/02/2024."""
    dates = (slashes, "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y")
    formats = ", ".join(literal(date + clock) for date in dates for clock in _CLOCKS)
    cell = f"trim({text})"
    iso = rf"CASE WHEN regexp_matches({cell}, '^\d{{4}}') THEN TRY_CAST({cell} AS TIMESTAMPTZ) END"
    return (
        f"coalesce(TRY_CAST(replace({cell}, ',', '.') AS DOUBLE), epoch_us({iso}) / 1e6, "
        f"epoch(try_strptime({cell}, [{formats}])), epoch(TRY_CAST({cell} AS INTERVAL)), "
        f"CASE WHEN {text} IS NULL OR lower({cell}) {_among(_NO_NUMBER)} THEN {MISSING} "
        f"ELSE {BAD} END)"
    )


def factorise(values: Array) -> tuple[Array, list[Any]]:
    """Number the different values in order of appearance; return the numbers and the values."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    starts = np.concatenate([[0], changes])[: len(values)]
    items = values[starts].tolist()
    codes = {value: code for code, value in enumerate(dict.fromkeys(items))}
    numbers = np.fromiter(map(codes.__getitem__, items), np.int64, len(items))
    return np.repeat(numbers, np.diff(starts, append=len(values))), list(codes)


def as_labels(values: Array) -> Array:
    """Return an object array of tidy texts, with "" for a missing one and 12 for 12.0."""

    def tidy(value: Any) -> str:
        text = unicodedata.normalize("NFC", str(value)).strip(" \t\r\n\0")
        return "" if text.lower() in _ABSENT else re.sub(r"^(-?\d+)\.0+$", r"\1", text)

    codes, different = factorise(values)
    texts = map(str if values.dtype.kind in "iu" else tidy, different)
    return np.array(list(texts), dtype=object)[codes]
