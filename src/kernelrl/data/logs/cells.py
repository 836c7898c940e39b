"""What cells hold: SQL that turns text into numbers and vectors.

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

__all__ = ["BAD", "MISSING", "are_labels", "as_labels", "decimal_mark", "factorise", "filled"]
__all__ += ["is_numeric", "is_word", "literal", "number_sql", "strict_sql", "unread_sql"]
__all__ += ["vector_sql", "width"]

BAD, MISSING = "'inf'::DOUBLE", "'nan'::DOUBLE"

_ABSENT = ("", "nan", "null", "n/a", "#n/a", "<na>", "nat")
_NO_NUMBER = (*_ABSENT, "na", "none", "-", "bad", "bad input", "no data", "i/o timeout")
_TRUE, _FALSE = ("true", "yes", "wahr"), ("false", "no", "falsch")
# What Python prints around numbers: np.float32(0.5), array([0.5], dtype=float32), tensor(0.5).
_WRAPPER = r"(?:np\.|numpy\.)?(?:float\d+|int\d+|array|tensor)\(|,\s*dtype=[\w.]+"
_NUMBER = r"[-+−]?(?:\d[\d.,]*|[.,]\d+)(?:[eE][-+]?\d+)?"
_VECTOR = re.compile(rf"(?:array\(|tensor\()?\[.*|\(.*[,\s].*\)|{_NUMBER}(?:[ ;]+{_NUMBER})+", re.S)
_ENTRY = r"(?i)\d|\bnan\b"
_GROUPED = r"[-+]?[1-9]\d{0,2}%s\d{3}"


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


def is_word(cell: str) -> bool:
    """Tell whether text is neither numeric nor a way to say that a number is missing."""
    return cell.strip().lower() not in _NO_NUMBER and not is_numeric(cell)


def _is_vector(cell: str) -> bool:
    thousands = re.fullmatch(_GROUPED % " " + r"(?: \d{3})*(?:[.,]\d+)?", cell.strip())
    return not thousands and bool(_VECTOR.fullmatch(cell.strip()) and re.search(_ENTRY, cell))


def filled(cells: Sequence[str]) -> list[str]:
    """Return the cells that are not missing."""
    return [cell.strip() for cell in cells if cell.strip().lower() not in _ABSENT]


def are_labels(cells: Sequence[str]) -> bool:
    """Tell whether most cells are words. A few words among numbers are faults instead."""
    texts = [cell for cell in filled(cells) if cell.lower() not in ("na", "-")]
    return 2 * sum(not is_numeric(text) for text in texts) > len(texts)


def width(cells: Sequence[str], decimal: str) -> int:
    """Return how many numbers most of the cells hold as a vector, or 0 for plain numbers."""

    def count(cell: str) -> int:
        if not _is_vector(cell):
            return 0
        commas = "" if (decimal == "," or ";" in cell) and "." not in cell else ","
        bare = re.sub(_WRAPPER, " ", cell.replace(", ", " ") if "dtype" not in cell else cell)
        return len(re.findall(rf"[^\s;\[\](){commas}]+", bare))

    counts = Counter(map(count, filled(cells)[:50]))
    return counts.most_common(1)[0][0] if counts else 0


def decimal_mark(cells: Iterable[str]) -> str:
    """Return "," if some number can only have a decimal comma and none can only have a point."""
    texts = {cell.strip() for cell in cells}

    def shown(mark: str) -> bool:
        decimal = re.compile(rf"[-+−]?\d*{mark}\d+(?:[eE][-+]?\d+)?")
        grouped = re.compile(_GROUPED % mark)
        return any(decimal.fullmatch(text) and not grouped.fullmatch(text) for text in texts)

    return "," if shown(",") and not shown(r"\.") else "."


def strict_sql(text: str, cast: str) -> str:
    """Return SQL that is NULL where a cast of a text would make 12 of 1_2, or -1 of +-1."""
    return f"CASE WHEN contains({text}, '_') OR contains({text}, '+-') THEN NULL ELSE {cast} END"


def unread_sql(text: str) -> str:
    """Return SQL for what stands in for a text that holds no number."""
    absent = f"{text} IS NULL OR lower(trim({text})) {_among(_NO_NUMBER)}"
    return f"CASE WHEN {absent} THEN {MISSING} ELSE {BAD} END"


def number_sql(text: str, decimal: str, sample: Sequence[str] = ()) -> str:
    """Return SQL for the number in a text. The slow forms are tried only where a cast fails.

    On and off are 1 and 0 only in a column whose `sample` holds nothing else.
    """
    plain, word = text, f"lower(trim({text}))"
    if (words := {cell.lower() for cell in filled(sample)}) and words <= {"on", "off"}:
        return f"CASE {word} WHEN 'on' THEN 1 WHEN 'off' THEN 0 ELSE {unread_sql(text)} END"
    if decimal == ",":
        # Beside decimal commas, 1.234 could be a thousand times as much as it seems.
        grouped = literal(r"\s*" + _GROUPED % r"\." + r"\s*")
        plain = (
            f"CASE WHEN NOT contains({text}, '.') THEN replace({text}, ',', '.') "
            f"WHEN regexp_full_match({text}, {grouped}) THEN '?' ELSE {text} END"
        )
    bare = f"regexp_replace({plain}, {literal(f'^(?:{_WRAPPER})(.*)[)]$')}, '\\1')"
    tidy = f"""trim(replace({bare}, '−', '-'), ' "' || chr(9) || chr(13) || chr(160))"""
    number = (
        f"coalesce(TRY_CAST({plain} AS DOUBLE), CASE WHEN {word} {_among(_FALSE)} THEN 0 "
        f"WHEN {word} {_among(_TRUE)} THEN 1 ELSE TRY_CAST({tidy} AS DOUBLE) END)"
    )
    return f"coalesce({strict_sql(text, number)}, {unread_sql(text)})"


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
    quick = strict_sql(text, f"TRY_CAST(nullif({text}, '[]') AS DOUBLE[])") if listed else "NULL"
    return f"coalesce({quick}, CASE WHEN {empty} THEN NULL ELSE {general} END)"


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
