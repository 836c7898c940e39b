"""Packs: short vectors of numbers that compiled loops keep in vector registers.

A pack is 256 bytes: 32 float64 or 64 float32. LLVM splits it into the registers that the machine
has, and the independent parts hide each other's latency. Packs take +, -, *, / and `math.sqrt`,
with each other or with plain numbers, so a formula written for numbers also
runs on packs. Loads and stores count elements from the start of a C-ordered array and are not
checked: callers pad their arrays with `packed`.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from kernelrl.checks import Array

__all__ = [
    "LANES",
    "LANES32",
    "aligned",
    "at_most",
    "count_bits",
    "exp",
    "greater",
    "lesser",
    "load",
    "lowest_bit",
    "packed",
    "smallest",
    "splat",
    "store",
    "total",
    "where_below",
]

LANES = 32
LANES32 = 64
# Compiled loops call an intrinsic without its first parameter, the typing context.
intrinsic: Callable[[Any], Callable[..., Any]] = extending.intrinsic
_FUSE = ("contract",)
_INT32 = ir.IntType(32)


class Pack(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.count = dtype, 64 * LANES // dtype.bitwidth
        super().__init__(f"Pack({dtype})")


@register_model(Pack)
class _PackModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pack: Pack) -> None:
        element = manager.lookup(pack.dtype).get_value_type()
        super().__init__(manager, pack, ir.VectorType(element, pack.count))


def aligned(shape: tuple[int, ...], dtype: Any = np.float64) -> Array:
    """Return zeros that start on a cache line, where packs load twice as fast."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def packed(rows: Array, fill: float) -> Array:
    """Turn (n, d) rows into (blocks, d, lanes): each column of each block is one pack."""
    lanes = 8 * LANES // rows.itemsize
    (full, rest), columns = divmod(len(rows), lanes), rows.shape[1]
    blocks = aligned((full + (rest > 0), columns, lanes), rows.dtype)
    blocks[:full] = rows[: full * lanes].reshape(full, lanes, columns).transpose(0, 2, 1)
    blocks[full:] = fill
    blocks[full:, :, :rest] = rows[full * lanes :].T
    return blocks


def _pack_among(*operands: Any) -> Pack | None:
    packs = {operand for operand in operands if isinstance(operand, Pack)}
    return packs.pop() if len(packs) == 1 else None


def _as_pack(context: Any, builder: Any, value: Any, given: Any, pack: Pack) -> Any:
    if isinstance(given, Pack):
        return value
    empty = context.get_value_type(pack)(ir.Undefined)
    first = builder.insert_element(
        empty, context.cast(builder, value, given, pack.dtype), _INT32(0)
    )
    return builder.shuffle_vector(first, empty, ir.VectorType(_INT32, pack.count)(None))


def _lanewise(emit: Callable[..., Any], operands: tuple[Any, ...], result: Any = None) -> Any:
    """Return the signature and code of `emit(builder, *packs)`, with numbers spread to packs."""
    pack = _pack_among(*operands)
    if pack is None:
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_as_pack(context, builder, *pair, pack) for pair in pairs))

    return (result or pack)(*operands), generate


def _call(builder: Any, name: str, result: Any, *values: Any, flags: Any = ()) -> Any:
    vector = values[-1].type
    suffix = f"v{vector.count}{vector.element.intrinsic_name}"
    kind = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.{suffix}")
    return builder.call(function, values, fastmath=flags)


def _define_operator(instruction: str, *functions: Any) -> None:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        return getattr(builder, instruction)(a, b, flags=_FUSE)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _lanewise(emit, signature.args)[1](context, builder, signature, values)

    for function in functions:
        type_callable(function)(lambda _: lambda a, b: _pack_among(a, b))
        for operands in (Pack, Pack), (Pack, types.Number), (types.Number, Pack):
            lower_builtin(function, *operands)(lower)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub, operator.isub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)
type_callable(math.sqrt)(lambda _: lambda a: _pack_among(a))


@lower_builtin(math.sqrt, Pack)
def _sqrt(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _call(builder, "sqrt", values[0].type, values[0])


def _choose(builder: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), yes, no)


@intrinsic
def where_below(_: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
    """Return `yes` in the lanes where a < b, and `no` in the others."""
    return _lanewise(_choose, (a, b, yes, no))


@intrinsic
def lesser(_: Any, a: Any, b: Any) -> Any:
    """Return the lesser of each pair of lanes, or b where either is NaN."""
    return _lanewise(lambda builder, a, b: _choose(builder, a, b, a, b), (a, b))


@intrinsic
def greater(_: Any, a: Any, b: Any) -> Any:
    """Return the greater of each pair of lanes, or b where either is NaN."""
    return _lanewise(lambda builder, a, b: _choose(builder, b, a, a, b), (a, b))


@intrinsic
def at_most(_: Any, a: Any, b: Any) -> Any:
    """Return an integer whose bit i is set where a <= b in lane i."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<=", a, b), ir.IntType(a.type.count))
        return builder.zext(bits, ir.IntType(64))

    return _lanewise(emit, (a, b), types.int64)


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """Return the position of an integer's lowest set bit."""
    return types.int64(types.int64), lambda _, builder, __, x: builder.cttz(x[0], cgutils.true_bit)


@intrinsic
def count_bits(_: Any, bits: Any) -> Any:
    """Return how many of an integer's bits are set."""
    return types.int64(types.int64), lambda _, builder, __, x: builder.ctpop(x[0])


@intrinsic
def total(_: Any, pack: Any) -> Any:
    """Return the sum of the lanes."""

    def emit(builder: Any, a: Any) -> Any:
        element = a.type.element
        return _call(builder, "vector.reduce.fadd", element, element(0), a, flags=("reassoc",))

    return _lanewise(emit, (pack,), pack.dtype)


@intrinsic
def smallest(_: Any, pack: Any) -> Any:
    """Return the least lane. None may be NaN."""

    def emit(builder: Any, a: Any) -> Any:
        return _call(builder, "vector.reduce.fmin", a.type.element, a, flags=("nnan", "nsz"))

    return _lanewise(emit, (pack,), pack.dtype)


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """Return a pack with this float in every lane."""
    pack = Pack(number)
    return pack(number), lambda context, builder, _, x: _as_pack(
        context, builder, x[0], number, pack
    )


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array = signature.args[0]
    data = context.make_array(array)(context, builder, values[0]).data
    vector = context.get_value_type(Pack(array.dtype))
    return builder.bitcast(builder.gep(data, [values[1]]), vector.as_pointer())


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """Return the pack that starts at this element of the flattened array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=4)

    return Pack(array.dtype)(array, types.int64), generate


@intrinsic
def store(_: Any, array: Any, offset: Any, pack: Any) -> Any:
    """Write a pack from this element of the flattened array on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _address(context, builder, signature, values), align=4)
        return context.get_dummy_value()

    return types.none(array, types.int64, Pack(array.dtype)), generate


# Chebyshev fits of (2^f - 1) / f on [-1/2, 1/2], highest power first, by the width of the type.
_POWER_OF_TWO = {
    32: (1.3381302537e-3, 9.6663685154e-3, 5.5503810138e-2, 0.24022349038, 0.69314718056),
    64: (
        *(7.070977866508138e-09, 1.0205905413765595e-07, 1.3215451633221434e-06),
        *(1.5252672924850737e-05, 0.00015403530424776529, 0.0013333558200794592),
        *(0.009618129107618665, 0.05550410866465167, 0.24022650695910075, 0.6931471805599462),
    ),
}


@intrinsic
def exp(_: Any, pack: Any) -> Any:
    """Return e^x for x <= 0, to about two units in the last place.

    With x = (n + f) log 2 and n whole, a polynomial gives 2^f and n is added to its exponent bits.
    A result below the square root of the least float32, or near the least float64, is 0, so that
    no later product is a slow subnormal number.
    """
    width = pack.dtype.bitwidth
    mantissa, floor = {32: (23, -40.0), 64: (52, -690.0)}[width]

    def emit(builder: Any, x: Any) -> Any:
        def multiply_add(a: Any, b: Any, c: Any) -> Any:
            return _call(builder, "fmuladd", x.type, a, b, c)

        number, whole = x.type, ir.VectorType(ir.IntType(width), pack.count)
        rounder, per_log2 = number(1.5 * 2.0**mantissa), number(1 / math.log(2))
        n = multiply_add(x, per_log2, rounder)  # now the low bits of this sum are n
        f = multiply_add(x, per_log2, builder.fsub(rounder, n))
        power = number(_POWER_OF_TWO[width][0])
        for coefficient in (*_POWER_OF_TWO[width][1:], 1.0):
            power = multiply_add(power, f, number(coefficient))
        shifted = builder.shl(builder.bitcast(n, whole), whole(mantissa))
        result = builder.bitcast(builder.add(builder.bitcast(power, whole), shifted), number)
        return _choose(builder, number(floor), x, result, number(0.0))

    return _lanewise(emit, (pack,))
