"""Turn whatever a user passes as a log into tables."""

import glob
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from kernelrl.checks import as_path
from kernelrl.data.logs.arrays import ArrayTable, flatten
from kernelrl.data.logs.datasets import d3rlpy_table, is_minari, minari_table, open_minari
from kernelrl.data.logs.files import DelimitedTable, JsonTable, parquet_table
from kernelrl.data.logs.names import key, natural
from kernelrl.data.logs.options import Options
from kernelrl.data.logs.sheets import sheet_table
from kernelrl.data.logs.tables import Table
from kernelrl.errors import InputError, suggestion

__all__ = ["expand", "open_table"]

_EXCEL = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_JSON = (".jsonl", ".ndjson", ".json")
_PARQUET = (".parquet", ".pq")
_KNOWN = (".csv", ".tsv", ".npz", *_EXCEL, *_JSON, *_PARQUET)
_REFUSED = (".pkl", ".pickle", ".pt", ".npy", ".h5", ".hdf5", ".zip", ".mat", ".feather", ".krl")
_BUFFER = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def open_table(item: Any, options: Options, database: duckdb.DuckDBPyConnection) -> Table:
    """Open one of the things that `expand` returns. No more than its head is read."""
    return _file(item, options, database) if isinstance(item, Path) else _in_memory(item)


def expand(source: Any) -> list[Any]:
    """Return the paths and the objects that a source stands for, with each file once."""
    if isinstance(source, list | tuple) and source and _is_record(source[0]):
        keys = dict.fromkeys(name for record in source for name in record)
        return [{name: [record.get(name) for record in source] for name in keys}]
    items = list(source) if isinstance(source, list | tuple | Iterator) else [source]
    if not items:
        raise InputError("The list of logs is empty.")
    found: dict[Any, Any] = {}
    for item in items:
        if isinstance(item, str | os.PathLike):
            found |= {path.resolve(): path for path in _paths(as_path(item))}
        else:
            found[len(found)] = item
    return list(found.values())


def _is_record(item: Any) -> bool:
    """Tell one step's dictionary from one that holds a whole log."""
    if not isinstance(item, Mapping):
        return False
    rewards = [value for name, value in item.items() if key(str(name)).startswith("reward")]
    return any(np.isscalar(value) for value in rewards or item.values())


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _paths(path: Path) -> list[Path]:
    if path.is_file() or is_minari(path):
        return [path]
    if path.is_dir():
        found = [p for p in path.iterdir() if _suffix(p) in _KNOWN and p.name[0] not in "._~"]
    else:
        found = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    if files := [match for match in found if match.is_file()]:
        return sorted(files, key=lambda match: natural(str(match)))
    if re.fullmatch(r"[\w/-]+-v\d+", path.as_posix()) and not path.exists():
        return [path]
    if path.exists():
        raise InputError(f"{path} is neither a regular file nor a folder with logs in it.")
    beside = [p.name for p in path.parent.glob("*")] if path.parent.is_dir() else []
    raise InputError(f"There is no file {path}.{suggestion(path.name, beside)}")


def _file(path: Path, options: Options, database: duckdb.DuckDBPyConnection) -> Table:
    suffix = _suffix(path)
    if not path.is_file():
        return open_minari(path)
    if suffix in _REFUSED:
        raise InputError(
            f"{path}: {suffix} files are not read as logs. Save the columns as CSV, Parquet, "
            "JSON Lines, Excel or .npz."
        )
    if suffix in _PARQUET:
        return parquet_table(path, database)
    if suffix in _JSON:
        return JsonTable(path, database)
    if suffix in _EXCEL:
        return sheet_table(path, options.get("sheet"))
    if suffix == ".npz":
        if not zipfile.is_zipfile(path):
            raise InputError(f"{path} is damaged, or is not an archive from numpy.savez.")
        return _arrays(str(path), np.load(path, allow_pickle=False))
    return DelimitedTable(path, options.get("encoding", "utf-8"), database)


def _in_memory(source: Any) -> Table:
    if hasattr(source, "iterate_episodes"):
        return minari_table("the Minari dataset", source)
    if hasattr(source, "collect_schema") and hasattr(source, "collect"):  # Polars' lazy frame
        source = source.collect()
    if hasattr(source, "columns"):
        if hasattr(source, "reset_index"):
            source = _with_index(source)
        keys = getattr(source, "column_names", source.columns)
        return ArrayTable("the data frame", source, keys)
    if isinstance(source, np.lib.npyio.NpzFile):
        return _arrays("the arrays", source)
    if isinstance(source, Mapping):
        parts = [flatten(str(name), value) for name, value in source.items()]
        return _arrays("the arrays", {k: v for part in parts for k, v in part.items()})
    if getattr(getattr(source, "dtype", None), "names", None):
        return ArrayTable("the array", source, source.dtype.names)
    if hasattr(getattr(source, "episodes", None), "__iter__") and not hasattr(source, "states"):
        return d3rlpy_table(source.episodes)
    raise InputError(
        f"A log cannot be read from a {type(source).__name__}. Pass a path, a glob, a data frame, "
        "a dictionary of arrays or a Minari dataset, or a list of these."
    )


def _with_index(frame: Any) -> Any:
    """Make columns of a pandas index that has names or holds times."""
    if frame.index.name is None and frame.index.dtype.kind in "mM":
        frame = frame.rename_axis("time")
    new = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(new) if new else frame


def _arrays(name: str, arrays: Mapping[str, Any]) -> Table:
    """Wrap named arrays. Those shaped (steps, environments, ...) are unrolled by environment."""
    try:
        shape = np.shape(arrays.get("rewards", ()))
        stacked = len(shape) == 2 and np.shape(arrays.get("observations", ()))[:-1] == shape
    except (ValueError, zipfile.BadZipFile):  # Reported by name when the array is read.
        stacked = False
    if not stacked:
        return ArrayTable(name, arrays, arrays)
    kept = [k for k in arrays if k in _BUFFER or key(k).startswith(("term", "trunc", "episode"))]
    grids = {k: a for k in kept if (a := np.asarray(arrays[k])).shape[:2] == shape}
    flat = {k: a.reshape(-1, *a.shape[2:]) for k, a in grids.items()}
    flat["env_index"] = np.tile(np.arange(shape[1]), shape[0])
    return ArrayTable(name, flat, flat)
