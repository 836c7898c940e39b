"""`write_transitions`: save transitions as a log that reads back exactly, with no options."""

import json
import re
import zipfile

import duckdb
import numpy as np

from kernelrl.checks import Array, as_path
from kernelrl.data.logs.cells import is_numeric, literal
from kernelrl.data.logs.names import key
from kernelrl.data.logs.options import STORED, Options, normalise
from kernelrl.data.logs.sql import connect, identifier
from kernelrl.data.transitions import Transitions, as_transitions
from kernelrl.errors import InputError
from kernelrl.outputs import PathLike, blank_seal, replacing

__all__ = ["check_suffix", "write_transitions"]

_SEAL = blank_seal("log")
_FORMATS = {
    ".csv": "FORMAT csv, HEADER",
    ".parquet": f"FORMAT parquet, KV_METADATA {{seal: {literal(_SEAL)}}}",
    ".npz": "",
}
_FIXED = ("reward", "terminated", "truncated", "episode", STORED)


def check_suffix(path: PathLike) -> str:
    """Return the suffix of a log that is to be written, or refuse it before the work starts."""
    suffix = as_path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise InputError(f"Cannot write {path}: a log's name must end in {', '.join(_FORMATS)}.")
    return suffix


def write_transitions(data: Transitions, path: PathLike, *, force: bool = False) -> None:
    """Write one row for each transition, as CSV, Parquet or .npz according to the suffix.

    The first cell of the last column holds the options that read the file, periods and rules among
    them. The file at `path` is replaced only once the new one is whole and, unless it is an
    unchanged log from this function, only with `force`.
    """
    suffix = check_suffix(path)
    columns, options = _columns(as_transitions(data))
    stored = json.dumps(options | {"seal": _SEAL} if suffix == ".csv" else options)
    with replacing(path, "log", force) as file:
        if suffix == ".npz":
            np.savez(file, **columns, **{STORED: np.array([stored])})  # type: ignore[arg-type]
            with zipfile.ZipFile(file.name, "a") as archive:
                archive.comment = _SEAL.encode()
        else:
            _copy(columns, stored, _FORMATS[suffix], file.name)


def _columns(data: Transitions) -> tuple[dict[str, Array], Options]:
    state, action = list(data.names), list(data.action_names)
    if not _usable(state, ["action"]):
        state = [f"state_{i}" for i in range(len(state))]
    if not _usable(state, action):
        action = [f"action_{i}" for i in range(len(action))]
    signals = list(data.signal_names)
    if not _usable(state + signals, action):
        signals = [f"signal_{i}" for i in range(len(signals))]
    following = [f"next_{name}" for name in state]
    columns = {
        "episode": data.episodes,
        **dict(zip(state, data.states.T, strict=True)),
        **dict(zip(action, data.actions.reshape(len(data), -1).T, strict=True)),
        **dict(zip(signals, data.signals.T, strict=True)),
        **({"reward": data.rewards} if data.rewarded else {}),
        **dict(zip(following, data.next_states.T, strict=True)),
        "terminated": data.terminated,
        "truncated": data.truncated,
    }
    options = {
        "state": state,
        "next_state": following,
        "action": action,
        "signal": signals or None,
        "limits": {action[data.action_names.index(n)]: r for n, r in data.limits.items()} or None,
        "names": None if state == list(data.names) else data.names,
        "periodic": {n: p for n, p in zip(data.names, data.periods, strict=True) if p} or None,
        "forbid": data.forbid or None,
        "continuous": data.continuous,
        "vector_action": data.actions.shape[1:] == (1,) or None,
        "labels": data.actions.dtype.kind == "U" or None,
    }
    return columns, normalise(options)


def _usable(state: list[str], action: list[str]) -> bool:
    """Tell whether these names can head columns without being taken for each other."""
    names = [*state, *(f"next_{name}" for name in state), *action, *_FIXED]
    plain = all(n.isprintable() and n == n.strip() and not is_numeric(n) for n in names)
    keys = {key(name) for name in names} - {"", "file", "allowpickle"}  # numpy.savez takes these.
    return plain and len(keys) == len(names)


def _copy(columns: dict[str, Array], stored: str, settings: str, draft: str) -> None:
    """Have DuckDB write the table into the file `draft`."""
    arrays = {
        f"c{j}": array.astype(object) if array.dtype.kind == "U" else np.ascontiguousarray(array)
        for j, array in enumerate(columns.values())
    }
    database = connect()
    database.register("log", {**arrays, "first": np.arange(len(arrays["c0"])) == 0})
    named = ", ".join(f"c{j} AS {identifier(name)}" for j, name in enumerate(columns))
    query = f'SELECT {named}, CASE WHEN "first" THEN {literal(stored)} END AS {STORED} FROM log'
    try:
        database.execute(f"COPY ({query}) TO {literal(draft)} ({settings}, USE_TMP_FILE false)")
    except duckdb.IOException as error:
        cause = re.search(r'": ([\w /]+)', str(error))  # what follows the draft's name
        raise OSError(0, cause[1] if cause else str(error)) from error
