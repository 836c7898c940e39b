"""Named records that compiled loops take as one pointer.

Numba copies a named tuple of arrays into every call and counts references to each, which takes
longer than the arithmetic of a small problem. A `Record` is a table of addresses and shapes. Its
loops allocate nothing, and C reads the same source with a struct in its place.
"""

from typing import Annotated, Any, ClassVar

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.imputils import lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import NativeValue, models, register_model, unbox
from numba.np.arrayobj import populate_array
from numpy.typing import NDArray

from kernelrl.checks import Array, Floats
from kernelrl.compute.dependencies import digest

__all__ = ["Indices", "Matrix", "Record", "Stack", "Vector", "numba_type"]

Vector = Annotated[Floats, float, 1]
Matrix = Annotated[Floats, float, 2]
Stack = Annotated[Floats, float, 3]
Indices = Annotated[NDArray[np.int64], int, 1]

_WORDS = 4  # of one field in the table: an address, and up to three lengths
_WHOLE = ir.IntType(64)
_NUMBERS: dict[Any, Any] = {int: types.int64, float: types.float64, bool: types.boolean}
_NUMBERS[None] = types.none


class Record:
    """Subclasses annotate their fields as `int`, `float`, or one of this module's kinds of array.

    An array that has the right type and layout is shared, not copied. In Python a number is an
    array without axes. Loops may not assign to the numbers of a `constant` record.
    """

    #: The element type and the number of axes of each field.
    fields: ClassVar[dict[str, tuple[type, int]]]

    def __init_subclass__(cls, constant: bool = False) -> None:
        kinds = cls.__annotations__.items()
        cls.fields = {name: getattr(kind, "__metadata__", (kind, 0)) for name, kind in kinds}
        cls._numba_type_ = _RecordType(cls.__name__, cls.fields, constant)  # type: ignore[attr-defined]

    def __init__(self, **values: Any) -> None:
        if odd := values.keys() ^ self.fields.keys():
            raise TypeError(f"{type(self).__name__} lacks or does not have {sorted(odd)}.")
        self._table = np.zeros((len(values), _WORDS), np.int64)
        for row, (name, (element, axes)) in zip(self._table, self.fields.items(), strict=True):
            array: Array = np.asarray(values[name], element, order="C")
            if array.ndim != axes:
                raise TypeError(f"{name} must have {axes} axes, not {array.ndim}.")
            row[: 1 + axes] = array.ctypes.data, *array.shape
            setattr(self, name, array)
        self.address = self._table.ctypes.data

    def __reduce__(self) -> Any:
        raise TypeError("A record holds addresses, so it must be built again and not copied.")


def numba_type(annotation: Any) -> Any:
    """Return Numba's type for None, a kind of number, a kind of array or a class of records."""
    if hasattr(annotation, "__metadata__"):
        element, axes = annotation.__metadata__
        return types.Array(_NUMBERS[element], axes, "C")
    return _NUMBERS.get(annotation) or annotation._numba_type_


class _RecordType(types.Type):
    def __init__(self, name: str, fields: dict[str, tuple[type, int]], constant: bool) -> None:
        self.fields, self.constant = fields, constant
        super().__init__(f"{name}_{digest(repr(fields), constant)}")

    def type_of(self, name: str) -> Any:
        element, axes = self.fields[name]
        return types.Array(_NUMBERS[element], axes, "C") if axes else _NUMBERS[element]


@register_model(_RecordType)
class _Pointer(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _RecordType) -> None:
        super().__init__(manager, kind, _WHOLE.as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):
    key = _RecordType

    def generic_resolve(self, kind: _RecordType, name: str) -> Any:  # type: ignore[override]
        return kind.type_of(name) if name in kind.fields else None


@unbox(_RecordType)
def _unbox(_: _RecordType, record: Any, c: Any) -> Any:
    address = c.pyapi.object_getattr_string(record, "address")
    pointer = c.builder.inttoptr(c.pyapi.long_as_longlong(address), _WHOLE.as_pointer())
    c.pyapi.decref(address)
    return NativeValue(pointer)


def _fixed_load(builder: Any, pointer: Any) -> Any:
    value = builder.load(pointer)
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


def _locate(context: Any, builder: Any, kind: _RecordType, table: Any, name: str) -> list[Any]:
    """Return a field's pointer, and then its lengths."""
    # Loops on records have a few turns each, so unrolling them only costs time.
    builder.function.attributes.add("optsize")
    first, field = _WORDS * list(kind.fields).index(name), kind.type_of(name)
    cells = [builder.gep(table, [_WHOLE(first + i)]) for i in range(1 + kind.fields[name][1])]
    address, *shape = (_fixed_load(builder, cell) for cell in cells)
    element = context.get_data_type(getattr(field, "dtype", field))
    return [builder.inttoptr(address, element.as_pointer()), *shape]


@lower_getattr_generic(_RecordType)
def _get(context: Any, builder: Any, kind: _RecordType, table: Any, name: str) -> Any:
    pointer, *shape = _locate(context, builder, kind, table, name)
    if not shape:
        return _fixed_load(builder, pointer) if kind.constant else builder.load(pointer)
    strides = [_WHOLE(8)]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(kind.type_of(name))(context, builder)
    populate_array(array, pointer, shape, strides, itemsize=_WHOLE(8), meminfo=None)
    return array._getvalue()


@lower_setattr_generic(_RecordType)
def _set(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    kind, given = signature.args
    value = context.cast(builder, arguments[1], given, kind.type_of(name))
    builder.store(value, _locate(context, builder, kind, arguments[0], name)[0])
