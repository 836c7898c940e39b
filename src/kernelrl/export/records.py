"""Print the records of compiled loops as C: constants as tables, and a workspace as a struct."""

from typing import Any

import numpy as np

from kernelrl.compute.records import Record
from kernelrl.export.operands import Scalar, Struct, View
from kernelrl.export.source import Source, block

__all__ = ["constants", "workspace"]


def constants(source: Source, record: Record) -> Struct:
    """Return a constant record, whose numbers are folded into the code."""
    arrays = {name: getattr(record, name) for name in record.fields}
    return Struct(
        {
            name: View.of(source.table(f"table_{name}", array)) if array.ndim else array.item()
            for name, array in arrays.items()
        }
    )


def workspace(source: Source, record: Record) -> tuple[Struct, int]:
    """Define the type `workspace`; return the record behind a pointer `w` to it, and its bytes.

    A field that lies within an earlier one stays a part of that.
    """
    members: dict[str, Any] = {}
    fields: dict[str, Any] = {}
    for name, (kind, _) in record.fields.items():
        array, element = getattr(record, name), "double" if kind is float else "long"
        wholes = (whole for whole, part in members.items() if np.may_share_memory(array, part))
        whole = next(wholes, name)
        offset = (array.ctypes.data - members.setdefault(whole, array).ctypes.data) // 8
        if array.ndim:
            fields[name] = View(f"w->{whole}", element, array.shape, offset=offset)
        else:
            fields[name] = Scalar(f"w->{whole}" + f"[{offset}]" * (whole != name), element)
    lines = [
        f"{fields[name].element} {name}{f'[{array.size or 1}]' * bool(array.ndim)};"
        for name, array in members.items()
    ]
    source.function("workspace", f"typedef struct {{\n{block(lines)}\n}} $name;")
    size = 8 * sum(array.size or 1 for array in members.values())
    return Struct(fields, ("w", "workspace *w")), size
