"""Find columns by name, however they are spelt."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from kernelrl.errors import InputError

__all__ = ["find", "key", "listed", "locate", "natural", "quoted", "rename", "words_of"]

_TOKEN = re.compile(r""""[^"]*"|'[^']*'|`([^`]+)`|(?<![\w.])([^\W\d]\w*(?:\[\d+\])?)(?!\w|\s*\()""")


def words_of(name: str) -> list[str]:
    """Split nextObs_1 into next, obs and 1."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=\d)", " ", name.replace("'", " prime "))
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", spaced).casefold())


def key(name: str) -> str:
    """Return a name without its letter case, spaces and punctuation."""
    return "".join(words_of(name))


def natural(text: str) -> list[str | int]:
    """Return a sort key that puts part2 before part10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", text))]


def listed(columns: Sequence[str], most: int = 40) -> str:
    """Join names for a message."""
    more = f" and {len(columns) - most} more" if len(columns) > most else ""
    return ", ".join(columns[:most]) + more


def quoted(name: str) -> str:
    """Return a name as an expression must spell it."""
    return name if name.isidentifier() else f"`{name}`"


def rename(text: str, replace: Callable[[str], str | None]) -> str:
    """Rewrite the names in an expression; None leaves one as it is."""

    def substitute(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        return (name and replace(name)) or match[0]

    return _TOKEN.sub(substitute, text)


def find(name: str, columns: Sequence[str]) -> str | None:
    """Return the column of that name, or else the one that differs only in case or spacing."""
    for form in (str.strip, str.casefold, key):
        wanted = form(name)
        matches = [column for column in columns if wanted and form(column) == wanted]
        if len(matches) > 1:
            raise InputError(f"{name!r} could mean any of the columns {matches}; rename one.")
        if matches:
            return matches[0]
    return None


def locate(name: str, columns: Sequence[str]) -> tuple[str, int | None] | None:
    """Return the column that a name means and, for obs_2 or obs[2], the place in its vectors."""
    if column := find(name, columns):
        return column, None
    part = re.fullmatch(r"(.+?)[_\[](\d+)\]?", name)
    return (column, int(part[2])) if part and (column := find(part[1], columns)) else None
