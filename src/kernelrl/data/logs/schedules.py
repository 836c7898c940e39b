"""Read a schedule of set-points or loads, in any form in which a log may be saved."""

from typing import Any

import numpy as np

from kernelrl.checks import Floats, as_path
from kernelrl.data.logs.cells import decimal_mark
from kernelrl.data.logs.rows import Field
from kernelrl.data.logs.sources import open_table
from kernelrl.data.logs.sql import connect
from kernelrl.errors import InputError

__all__ = ["read_schedule"]

MAX_BYTES = 50_000_000


def read_schedule(source: Any) -> dict[str, Floats]:
    """Return a file's columns of numbers. An empty cell keeps the value above it."""
    if not (path := as_path(source)).is_file():
        raise InputError(f"Cannot read {path}: there is no such file.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(
            f"{path} has over {MAX_BYTES:,} bytes. Keep only the rows that change, with a column "
            "'time'."
        )
    table = open_table(path, {}, connect())
    fields = [Field(name) for name in table.columns]
    rows = table.read(fields, decimal_mark(c for f in fields for c in table.sample(f.column)))
    index, remedy = np.arange(len(rows)), "A schedule has only numbers, and a full first row."
    rows.require(fields, index == 0, remedy)
    rows.require(fields, index > 0, remedy, blanks=True)
    return {f.column: rows[f][np.maximum.accumulate(index * ~rows.missing([f]))] for f in fields}
