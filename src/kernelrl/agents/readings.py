"""Readings in which some values may be missing."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernelrl.checks import Floats, as_queries, by_name
from kernelrl.errors import InputError, suggestion

__all__ = ["as_readings"]


def as_readings(reading: Any, names: Sequence[str]) -> Floats:
    """Return one reading (r,) or many (n, r), with NaN for NaN, None or a key that is left out.

    A key that is left out beside one that looks like its misspelling is a mistake.
    """
    try:
        if isinstance(reading, Mapping):
            _check_spelling(reading, names)
            columns = [np.asarray(reading.get(name), float) for name in names]
            values = np.stack(np.broadcast_arrays(*columns), axis=-1)
        else:
            values = np.asarray(by_name(reading, names), float)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"A reading must hold numbers for {list(names)}: {error}") from None
    rows, single = as_queries(np.where(np.isnan(values), 0.0, values), len(names), "The reading")
    if reading is None or not len(rows):
        raise InputError(f"A reading needs a value, or NaN, for each of {list(names)}.")
    return values.reshape(rows.shape[single:])


def _check_spelling(reading: Mapping[Any, Any], names: Sequence[str]) -> None:
    absent = [name for name in names if name not in reading]
    strangers = [str(key) for key in reading if key not in names] if absent else []
    for key in strangers:
        if (hint := suggestion(key, absent)) or len(absent) == len(names):
            raise InputError(f"A reading has the keys {list(names)}, and not {key!r}.{hint}")
