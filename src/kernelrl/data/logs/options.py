"""The options that describe a log, and their plain JSON form."""

import codecs
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, TypedDict

import numpy as np

from kernelrl.checks import as_count, as_positive
from kernelrl.errors import InputError, suggestion
from kernelrl.expressions import Expression, check_length

__all__ = ["FLAGS", "STORED", "LogOptions", "Names", "Options", "normalise", "option", "pairs"]

Names = str | Sequence[str] | None
Formula = str | float | None
Options = dict[str, Any]

#: The roles whose expression is true or false.
FLAGS = ("terminated", "truncated", "done", "start", "closing")
#: The column in whose first cell `write_transitions` keeps the options that its file needs.
STORED = "kernelrl_options"

_LISTS = ("state", "next_state", "action", "signal", "episode", "stream", "names", "columns")


class LogOptions(TypedDict, total=False):
    """The keywords of `read_transitions`, which describes them."""

    state: Names
    next_state: Names
    action: Names
    signal: Names
    limits: Names | Mapping[str, Sequence[float]]
    reward: Formula
    terminated: Formula
    truncated: Formula
    done: Formula
    start: Formula
    closing: Formula
    episode: Names
    stream: Names
    step: str | None
    time: Names
    max_gap: float | None
    resample: float | str | None
    time_limit: int | None
    reward_shift: int | None
    names: Names
    periodic: Names | Mapping[str, float]
    lags: int | Names | Mapping[str, int]
    forbid: Names | Mapping[Any, str]
    continuous: bool | None
    vector_action: bool | None
    labels: bool | None
    columns: Names
    decimal: str | None
    encoding: str | None
    sheet: str | None


def option(name: str) -> str:
    """Spell an option for a message, which users of Python and of the command line both read."""
    return f"{name}= (--{name.replace('_', '-')})"


def normalise(options: Mapping[str, Any]) -> Options:
    """Check the options that were given, and return each in one form that JSON can hold."""
    known = LogOptions.__annotations__
    for name in options:
        if name not in known:
            raise InputError(f"There is no log option {name!r}.{suggestion(name, known)}")
    return {name: _plain(name, value) for name, value in options.items() if value is not None}


def _plain(name: str, value: Any) -> Any:
    if name in _LISTS:
        return _items(value)
    if name == "reward" or name in FLAGS:
        if not isinstance(value, str | Real):
            raise InputError(f"{name} must be a column's name or an expression, not {value!r}.")
        check_length(str(value), name)
        return value.strip() if isinstance(value, str) else f"{float(value):.17g}"
    match name:
        case "periodic":
            periods = pairs(value).items()
            return {key: None if p is None else _positive(p, name) for key, p in periods}
        case "lags" if isinstance(value, Real) or str(value).lstrip("-").isdigit():
            return _lag(value)
        case "lags":
            return {key: _lag(1 if k is None else k) for key, k in pairs(value).items()}
        case "limits":
            return {key: _range(ends, key) for key, ends in pairs(value).items()}
        case "forbid":
            return _rules(value)
        case "max_gap" | "resample":
            return _positive(value, name)
        case "time" if not isinstance(value, str):
            return ",".join(_items(value))
        case "time_limit":
            return as_count(value, name, least=0)
        case "continuous" | "vector_action" | "labels":
            return bool(_choice(name, value, (False, True)))
        case "reward_shift":
            return int(_choice(name, value, (0, 1)))
        case "decimal":
            return _choice(name, value, (".", ","))
        case "encoding":
            try:
                "".encode(value := codecs.lookup(str(value)).name)
            except (LookupError, ValueError):
                raise InputError(f"encoding {value!r} is none of Python's text codecs.") from None
    return str(value)


def _choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return value


def _items(value: Any) -> list[str]:
    """Return the entries of a sequence, or of one text with commas."""
    if isinstance(value, str):
        value = value.split(",")
    entries = value if isinstance(value, Iterable) else [value]
    return [text for entry in entries if (text := str(entry).strip())]


def pairs(value: Any) -> dict[str, Any]:
    """Read a mapping, or entries of the forms NAME and NAME=VALUE."""
    if isinstance(value, Mapping):
        return {str(key): entry for key, entry in value.items()}
    parts = [entry.partition("=") for entry in _items(value)]
    return {key.strip(): entry if equals else None for key, equals, entry in parts}


def _positive(value: Any, name: str) -> float:
    """Read a number, or an expression such as 2*pi."""
    return as_positive(float(Expression(str(value), name).evaluate({})), name)


def _range(value: Any, name: str) -> list[float]:
    """Read a pair, or a text LOW:HIGH."""
    try:
        low, high = map(float, value.split(":") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        raise InputError(
            f"limits: give the range of {name!r} as {{'valve': (0, 100)}} or valve=0:100."
        ) from None
    return [low, high]


def _lag(value: Any) -> int:
    whole = isinstance(value, str) and value.strip().isdigit()
    return as_count(int(value) if whole else value, "lags", least=0)


def _rules(value: Any) -> list[list[str]]:
    """Return [action, condition] pairs from a mapping, or from texts "ACTION: CONDITION"."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        value = [value]
    rules = []
    for entry in value.items() if isinstance(value, Mapping) else value:
        pair = entry.rsplit(":", 1) if isinstance(entry, str) else entry
        if not isinstance(pair, Sequence) or len(pair) != 2:
            raise InputError(f"forbid: write a rule as 'ACTION: CONDITION', not {entry!r}.")
        rules.append([",".join(map(str, np.ravel(pair[0]))).strip(), str(pair[1]).strip()])
    return rules
