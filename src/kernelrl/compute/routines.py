"""Compile a program of many loops on records, each of them once.

Numba links a callee into every caller and optimises it again there, so the time to compile grows
with the depth of the calls. A routine is compiled alone, for the types that it annotates, and is
called through its address. None of these loops may allocate or raise.
"""

from contextlib import suppress
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin, register_jitable

from kernelrl.checks import Array
from kernelrl.compute.caching import keyed
from kernelrl.compute.jit import Loop
from kernelrl.compute.records import numba_type

__all__ = ["entry", "inlined", "link", "routine"]

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}, "_nrt": False}
#: Each routine, with its signature and the cell that holds its address once it is compiled.
_routines: list[tuple[Any, Any, Array]] = []


def routine(function: Loop) -> Loop:
    """Let other loops call this one, once `link` has been called. Python must not."""
    *arguments, result = map(numba_type, function.__annotations__.values())
    signature, cell = result(*arguments), np.zeros(1, np.uint64)
    symbol = f"{function.__module__}.{function.__name__}"
    llvm.add_symbol(symbol, cell.ctypes.data)
    _routines.append((_compiled(function, no_cpython_wrapper=True), signature, cell))
    template = type(function.__name__, (ConcreteTemplate,), {"key": function, "cases": [signature]})
    infer_global(function, types.Function(template))

    @lower_builtin(function, *arguments)
    def call(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind = context.call_conv.get_function_type(result, arguments).as_pointer()
        address = builder.module.globals.get(symbol)
        address = address or cgutils.add_global_variable(builder.module, kind, symbol)
        callee = builder.load(address)
        return context.call_conv.call_function(builder, callee, result, arguments, values)[1]

    return function


def inlined(function: Loop) -> Loop:
    """Let loops inline a few lines."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def entry(function: Loop) -> Loop:
    """Compile a loop for Python. It holds the GIL, so threads can share its records."""
    return _compiled(function)


def link() -> None:
    """Compile the routines that have been defined, or load them from the disk."""
    for loop, signature, cell in _routines:
        if not cell[0]:
            loop.compile(signature)
            code = loop.overloads[signature.args]
            cell[0] = code.library.get_pointer_to_function(code.fndesc.llvm_func_name)


def _compiled(function: Loop, **options: Any) -> Any:
    options |= _OPTIONS | {"no_cfunc_wrapper": True}
    loop: Any = numba.njit(**options)(function)
    with suppress(RuntimeError):  # Numba found no folder that it may write to.
        loop._cache = keyed(FunctionCache, loop)
    return loop
