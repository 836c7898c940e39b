"""Turn whatever a user passes as a log into tables."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kernelrl.checks import as_path
from kernelrl.data.logs import datasets
from kernelrl.data.logs.arrays import ArrayTable
from kernelrl.data.logs.names import key, natural
from kernelrl.data.logs.options import Options
from kernelrl.data.logs.parquet import parquet_table
from kernelrl.data.logs.sheets import sheet_table
from kernelrl.data.logs.sql import Database
from kernelrl.data.logs.tables import Table
from kernelrl.data.logs.text import text_table
from kernelrl.errors import InputError, suggestion

__all__ = ["expand", "open_table"]

_EXCEL = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_JSON = (".jsonl", ".ndjson", ".json")
_PARQUET = (".parquet", ".pq")
_KNOWN = (".csv", ".tsv", ".npz", *_EXCEL, *_JSON, *_PARQUET)
_REFUSED = (".pkl", ".pickle", ".pt", ".npy", ".h5", ".hdf5", ".zip", ".feather", ".krl")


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
    if path.is_file() or datasets.is_minari(path):
        return [path]
    if path.is_dir():
        found = _within(path, "*", _KNOWN) or _within(path, "*/**/*", _KNOWN)
        found = found or _within(path, "*", (".mat", ".lvm", ".dat", ".txt"))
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


def _within(folder: Path, pattern: str, suffixes: tuple[str, ...]) -> list[Path]:
    found = [p for p in folder.glob(pattern) if _suffix(p) in suffixes and p.is_file()]
    return [p for p in found if all(part[0] not in "._~" for part in p.relative_to(folder).parts)]


def open_table(path: Any, options: Options, database: Database) -> Table:
    """Open one of the things that `expand` returns. No more than its head is read."""
    if not isinstance(path, Path):
        return _in_memory(path, options.get("columns"))
    if not path.is_file():
        return datasets.open_minari(path)
    if (suffix := _suffix(path)) in _REFUSED:
        raise InputError(
            f"{path}: {suffix} files are not read as logs. Save the columns as CSV, Parquet, "
            "JSON Lines, Excel, .mat or .npz."
        )
    if suffix in _PARQUET:
        return parquet_table(path, database)
    if suffix in _EXCEL:
        return sheet_table(path, options.get("sheet"), options.get("columns"))
    if suffix == ".mat":
        return datasets.matlab_table(path, options.get("columns"))
    if suffix == ".npz":
        return datasets.npz_table(path)
    return text_table(path, options, database, suffix in _JSON)


def _in_memory(source: Any, columns: list[str] | None) -> Table:
    if hasattr(source, "iterate_episodes"):
        return datasets.minari_table("the Minari dataset", source)
    if hasattr(source, "collect_schema") and hasattr(source, "collect"):  # Polars' lazy frame
        source = source.collect()
    if hasattr(source, "columns"):
        if hasattr(source, "reset_index"):
            source = _with_index(source)
        keys = getattr(source, "column_names", source.columns)
        return ArrayTable("the data frame", source, keys)
    if isinstance(source, Mapping) or hasattr(source, "full"):  # stable-baselines3's buffers
        return datasets.arrays_table(
            "the arrays", source if isinstance(source, Mapping) else vars(source)
        )
    if getattr(getattr(source, "dtype", None), "names", None):
        return ArrayTable("the array", source, source.dtype.names)
    if columns and getattr(source, "shape", ())[1:] == (len(columns),):
        return ArrayTable("the array", dict(zip(columns, source.T, strict=True)), columns)
    if hasattr(getattr(source, "episodes", None), "__iter__") and not hasattr(source, "states"):
        return datasets.d3rlpy_table(source.episodes)
    raise InputError(
        f"A log cannot be read from a {type(source).__name__}. Pass a path, a glob, a data frame, "
        "a dictionary of arrays, a matrix with columns=, or a Minari dataset, or a list of these."
    )


def _with_index(frame: Any) -> Any:
    """Make columns of a pandas index that has names or holds times."""
    if frame.index.name is None and frame.index.dtype.kind in "mM":
        frame = frame.rename_axis("time")
    new = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(new) if new else frame
