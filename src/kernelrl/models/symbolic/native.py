"""Compile a straight-line program to vector machine code, in milliseconds.

Every system has its own formulas, and compiling a Numba loop around each would take seconds. So a
program goes straight to LLVM, and the loops, which are compiled once and cached on disk, `call`
it by its address. Data lie in a table with one row per input or output and one column per sample.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kernelrl.checks import Floats
from kernelrl.compute.jit import compiled
from kernelrl.compute.threads import over_rows
from kernelrl.models.symbolic.assembly import WIDTH, Writer
from kernelrl.models.symbolic.polynomials import with_polynomials
from kernelrl.models.symbolic.program import Program
from kernelrl.models.symbolic.terms import Term

__all__ = ["WIDTH", "Native", "call", "compile_terms"]


class Native:
    """Machine code for a program.

    With `repeat`, the outputs replace the first inputs and the program runs again, for each sample
    until its last output is not zero. With `stride`, it serves only `call`, on the first columns of
    tables whose rows are that long.
    """

    def __init__(self, program: Program, repeat: bool = False, stride: int | None = None) -> None:
        self.program, self.repeat, self.stride = program, repeat, stride
        machine = llvm.Target.from_default_triple().create_target_machine(*_host(), jit=True)
        module = llvm.parse_assembly(Writer(stride).module(with_polynomials(program), repeat))
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        #: For `call`. It is valid for as long as this object lives.
        self.address: int = self._engine.get_function_address("run")

    def __call__(self, *blocks: Floats) -> Floats:
        """Return the outputs (n, outputs) for inputs given side by side as blocks (n, columns)."""
        rows = np.concatenate(blocks, axis=1) if len(blocks) > 1 else blocks[0]
        if rows.shape[1] != self.program.inputs:
            raise ValueError(f"{self.program.inputs} inputs were expected, not {rows.shape[1]}.")
        out = np.empty((len(rows), len(self.program.outputs)))
        cost = (10 + 0.1 * len(self.program.steps)) * (100 if self.repeat else 1)
        over_rows(_run_rows, len(rows), cost, self.address, np.ascontiguousarray(rows, float), out)
        return out

    def __reduce__(self) -> tuple[Any, ...]:
        return _cached, (self.program, self.repeat, self.stride)


@lru_cache(maxsize=64)
def _cached(program: Program, repeat: bool, stride: int | None) -> Native:
    return Native(program, repeat, stride)


def compile_terms(
    inputs: Sequence[Term], outputs: Sequence[Any], repeat: bool = False, stride: int | None = None
) -> Native:
    """Return machine code that computes these terms from these variables."""
    return _cached(Program.of(inputs, outputs), repeat, stride)


def _call(_: Any, address: Any, source: Any, first: Any, target: Any, at: Any, columns: Any) -> Any:
    """Run machine code on a table of `columns` samples, a multiple of WIDTH.

    The inputs start at element `first` of `source`, and the outputs at element `at` of `target`.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def pointer(i: int) -> Any:
            data = context.make_array(signature.args[i])(context, builder, values[i]).data
            return builder.gep(data, [values[i + 1]])

        arguments = [pointer(1), pointer(3), values[5]]
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), arguments)
        return context.get_dummy_value()

    whole = types.int64
    return types.none(whole, source, whole, target, whole, whole), generate


call: Any = intrinsic(_call)


@compiled
def _run_rows(start: int, stop: int, address: int, rows: Floats, out: Floats) -> None:
    source, target = np.empty((rows.shape[1], WIDTH)), np.empty((out.shape[1], WIDTH))
    for first in range(start, stop, WIDTH):
        for lane in range(WIDTH):
            for j in range(len(source)):
                source[j, lane] = rows[min(first + lane, stop - 1), j]
        call(address, source, 0, target, 0, WIDTH)
        for lane in range(min(WIDTH, stop - first)):
            for j in range(len(target)):
                out[first + lane, j] = target[j, lane]


@cache
def _host() -> tuple[str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
