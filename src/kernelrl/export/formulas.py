"""Print formulas as C: a system's programs, a kernel's formula and a policy's rules."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import FunctionType

import numpy as np

from kernelrl.errors import InputError
from kernelrl.export.source import Source, block, literal, quoted
from kernelrl.kernels import Kernel
from kernelrl.laws.rules import Rules
from kernelrl.models.symbolic.program import Program
from kernelrl.models.symbolic.terms import variables

__all__ = ["kernel_function", "program_function", "rules_function"]

_LIBRARY = "sin cos tan asin acos atan sinh cosh tanh exp log log10 sqrt floor ceil"
_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<", "greater": ">"}
_INFIX |= {"less_equal": "<=", "greater_equal": ">=", "equal": "==", "not_equal": "!="}
#: Each operation as a `Program` means it. Operands are names or literals, so they may repeat.
_PROGRAM = {
    **{name: name + "{f}({0})" for name in _LIBRARY.split()},
    **{name: "{0} " + symbol + " {1}" for name, symbol in _INFIX.items()},
    "abs": "fabs{f}({0})",
    "atan2": "atan2{f}({0}, {1})",
    "power": "pow{f}({0}, {1})",
    "negative": "-{0}",
    "logical_not": "{0} == 0",
    "logical_and": "{0} != 0 && {1} != 0",
    "logical_or": "{0} != 0 || {1} != 0",
    "where": "{0} != 0 ? {1} : {2}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
}
#: Each as NumPy means it, which keeps NaN.
_NUMPY = _PROGRAM | {
    "positive": "{0}",
    "hypot": "hypot({0}, {1})",
    "min": "{0} < {1} || isnan({0}) ? {0} : {1}",
    "max": "{0} > {1} || isnan({0}) ? {0} : {1}",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    "mod": "fmod({0}, {1}) + (fmod({0}, {1}) != 0 && ({0} < 0) != ({1} < 0) ? {1} : 0)",
}


class _Steps:
    """Lines that each put one operation's result into a new constant."""

    def __init__(self, forms: Mapping[str, str], single: bool) -> None:
        self.forms, self.single = forms, single
        self.lines: list[str] = []

    def number(self, value: float) -> str:
        text = literal(value, self.single)
        return f"({text})" if text.startswith("-") else text

    def apply(self, operation: str, *operands: str) -> str:
        name, element = f"t{len(self.lines)}", "float" if self.single else "double"
        value = self.forms[operation].format(*operands, f="f" * self.single)
        self.lines.append(f"const {element} {name} = {value};")
        return name


def program_function(source: Source, stem: str, program: Program, comment: str) -> str:
    """Define `void name(const real *in, real *out)`, whose two arrays must not overlap."""
    steps = _Steps(_PROGRAM, source.single)
    registers = [f"in[{i}]" for i in range(program.inputs)]
    for operation, *operands in program.steps:
        if operation == "number":
            registers.append(steps.number(operands[0]))
        else:
            registers.append(steps.apply(operation, *(registers[i] for i in operands)))
    results = [f"out[{i}] = {registers[r]};" for i, r in enumerate(program.outputs)]
    head = f"/* {comment} */\nstatic void $name(const real *in, real *out)"
    return source.function(stem, _function(head, "in", [*steps.lines, *results]))


def kernel_function(source: Source, kernel: type[Kernel]) -> str:
    """Define the kernel's formula, by calling it on a symbol with NumPy in the place of `math`."""
    formula, inputs = kernel.formula, variables(1)
    scope = {**formula.__globals__, "math": np, "sqrt": np.sqrt}
    try:
        outputs = FunctionType(formula.__code__, scope, closure=formula.__closure__)(*inputs)
    except (TypeError, AttributeError) as error:
        raise InputError(
            f"The formula of the kernel {kernel.__name__} cannot be printed as C, since it uses "
            "more than arithmetic and math.sqrt."
        ) from error
    comment = f"The kernel {quoted(kernel.__name__)} at a squared distance is out[0] exp(out[1])."
    return program_function(source, "kernel", Program.of(inputs, outputs), comment)


def rules_function(source: Source, rules: Rules) -> str:
    """Define `void name(const real *state, real *scores)`, which puts forbidden scores at -inf.

    Rules are always worked out in double precision, so that their thresholds are Python's.
    """
    steps = _Steps(_NUMPY, single=False)
    columns = {name: f"(double)state[{i}]" for i, name in enumerate(rules.names)}
    operations: dict[str, Callable[..., str]] = {
        **{name: partial(steps.apply, name) for name in _NUMPY},
        "number": steps.number,
        "clip": lambda x, low, high: steps.apply("min", steps.apply("max", x, low), high),
    }
    for position, rule in rules.pairs:
        if rule.names("text"):
            raise rule.error("text cannot be exported; compare the state's numbers instead.")
        steps.lines.append(f"/* {quoted(rule.text)} */")
        truth = rule.evaluate(columns, operations=operations)
        steps.lines.append(f"if ({truth} != 0) scores[{position}] = -INFINITY;")
    head = "static void $name(const real *state, real *scores)"
    return source.function("forbid", _function(head, "state", steps.lines))


def _function(head: str, argument: str, lines: Sequence[str]) -> str:
    unused = not any(f"{argument}[" in line for line in lines if not line.startswith("/*"))
    return f"{head}\n{{\n{block([f'(void){argument};'] * unused + [*lines])}\n}}"
