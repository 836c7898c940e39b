"""Excel and OpenDocument workbooks."""

from pathlib import Path

import numpy as np

from kernelrl.data.logs.arrays import ArrayTable, as_text
from kernelrl.data.logs.headers import HEAD_ROWS, find_header
from kernelrl.data.logs.names import key, listed
from kernelrl.data.logs.options import option
from kernelrl.errors import InputError

__all__ = ["sheet_table"]


def sheet_table(path: Path, wanted: str | None, columns: list[str] | None) -> ArrayTable:
    """Open the sheet that is named, or else the only one that holds a table."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            names = book.sheet_names
            chosen = [name for name in names if wanted is None or key(name) == key(wanted)]
            sheets = {n: book.get_sheet_by_name(n, load_merged_cells=False) for n in chosen}
            grids = {n: sheet.to_python(skip_empty_area=False) for n, sheet in sheets.items()}
    except (CalamineError, OSError) as error:
        raise InputError(f"{path} cannot be read as a workbook: {error}") from None
    heads = {n: [[*map(as_text, row)] for row in grid[:HEAD_ROWS]] for n, grid in grids.items()}
    headers = {n: header for n, head in heads.items() if (header := find_header(head, columns))}
    best = max((header.score for header in headers.values()), default=0)
    headers = {name: header for name, header in headers.items() if header.score >= min(best, 2)}
    if len(headers) != 1:
        none = f"no sheet {wanted!r} holds" if wanted else "no sheet holds"
        cause = "several sheets hold" if headers else none
        raise InputError(
            f"{path}: {cause} a header with rows of numbers. Its sheets are {listed(names)}; "
            f"choose one with {option('sheet')}, or stand in for a header with {option('columns')}."
        )
    ((name, header),) = headers.items()
    body = np.array(grids[name][header.body :], dtype=object)
    filled = np.flatnonzero((body != "").any(axis=1))
    table = ArrayTable(
        str(path), body[filled].T, range(len(header.names)), filled + header.body + 1
    )
    table.columns, table.notes = header.names, header.notes
    return table
