"""Turn what users pass into contiguous float64 arrays and plain numbers, or say why not."""

import os
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kernelrl.errors import InputError

__all__ = [
    "Array",
    "Floats",
    "as_count",
    "as_discount",
    "as_effort",
    "as_floats",
    "as_path",
    "as_positive",
    "as_queries",
    "as_rows",
    "by_name",
    "column_names",
    "same_length",
]

MAX_EFFORT = 16

Array = NDArray[Any]
Floats = NDArray[np.float64]


def as_floats(values: ArrayLike, name: str) -> Floats:
    """Return `values` as a C-ordered array of finite numbers, of any shape."""
    try:
        array = np.asarray(values, dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers: {error}") from None
    finite = np.isfinite(array)
    if not finite.all():
        index = np.argwhere(~finite)[0]
        kind = "NaN" if np.isnan(array[tuple(index)]) else "an infinite value"
        place = ", ".join(f"{axis} {i}" for axis, i in zip(("row", "column"), index, strict=False))
        raise InputError(f"{name} holds {kind}{place and ' at ' + place}; it must be finite.")
    return array


def as_rows(values: ArrayLike, name: str, columns: int | None = None) -> Floats:
    """Return samples as an (n, d) array with n, d >= 1. A flat array is one column."""
    array = as_floats(values, name)
    if array.size == 0:
        raise InputError(f"{name} is empty; at least one sample is needed.")
    if array.ndim == 1:
        array = array[:, None]
    if array.ndim != 2:
        raise InputError(f"{name} must have one row per sample, but its shape is {array.shape}.")
    if columns is not None and array.shape[1] != columns:
        raise InputError(f"{name} has {array.shape[1]} columns, but {columns} were expected.")
    return array


def as_queries(values: ArrayLike, columns: int, name: str = "states") -> tuple[Floats, bool]:
    """Return one state (d,) or many (n, d) as an (n, d) array, and whether it was just one."""
    array = as_floats(values, name)
    if array.ndim > 2 or (array.shape[-1] if array.ndim else 1) != columns:
        raise InputError(
            f"{name} must have shape ({columns},) or (n, {columns}), not {array.shape}."
        )
    return array.reshape(-1, columns), array.ndim < 2


def column_names(values: Any) -> list[str]:
    """Return a frame's columns if all are named by text, and otherwise none."""
    columns = list(getattr(values, "columns", []))
    return columns if all(isinstance(column, str) for column in columns) else []


def by_name(values: Any, names: Sequence[str], others: bool = False) -> Any:
    """Put a table's, a series' or a mapping's entries in the order of `names`, if it has those.

    Labels that are none of the names leave the order alone. A part of the names is taken for a
    mistake, unless `others` are expected.
    """
    labels = getattr(values, "columns", None)
    if not len(names) or (labels is None and not hasattr(values, "keys")):
        return values
    missing = [name for name in names if name not in (values.keys() if labels is None else labels)]
    if not missing:
        return np.transpose([np.asarray(values[name]) for name in names])
    if (len(missing) < len(names) and not others) or isinstance(values, Mapping):
        raise InputError(f"The state needs {list(names)}, and lacks {missing}.")
    return values


def same_length(**arrays: Array | None) -> None:
    """Check that the arrays that are given have one length."""
    lengths = {name: len(array) for name, array in arrays.items() if array is not None}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise InputError(f"Lengths differ, but each needs one row per sample: {listed}.")


def as_count(value: object, name: str, least: int = 1) -> int:
    """Return a whole number that is at least `least`; 1e4 counts as whole."""
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not whole or isinstance(value, bool) or int(value) < least:  # type: ignore[call-overload]
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)  # type: ignore[call-overload]


def as_discount(value: object) -> float:
    """Return a discount factor in [0, 1)."""
    if not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise InputError(f"discount must be at least 0 and below 1, such as 0.99, not {value!r}.")
    return float(value)


def as_effort(value: Any) -> float:
    if np.ndim(value) or not 0 < as_floats(value, "effort") <= MAX_EFFORT:
        raise InputError(f"effort must be above 0 and at most {MAX_EFFORT}, not {value!r}.")
    return float(value)


def as_positive(value: object, name: str) -> float:
    """Return a finite number above 0."""
    if not isinstance(value, Real) or not 0 < float(value) < np.inf:
        raise InputError(f"{name} must be a positive number, not {value!r}.")
    return float(value)


def as_path(value: object) -> Path:
    """Return a file's path, with ~ standing for the home folder."""
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"Expected the path of a file, not {type(value).__name__}.")
    return Path(os.path.expanduser(value))  # noqa: PTH111  Path's own raises for ~draft.csv.
