"""Sines and exponentials as plain arithmetic, since the C library takes one lane at a time.

Each is within a few times 1e-16 of the true value; for tanh, sin and cos that error is absolute.
"""

import math
from functools import cache
from typing import Any

from kernelrl.models.symbolic.program import Program
from kernelrl.models.symbolic.terms import Term, apply, as_term, variables

__all__ = ["with_polynomials"]

# Sums of short numbers, so that a whole multiple of each part is exact.
_PI = 3.140625, 9.67502593994140625e-4, 1.509957990978376432e-7
_LOG_2 = 0.693145751953125, 1.42860682030941723212e-6


def with_polynomials(program: Program) -> Program:
    """Return a program without sin, cos, exp, log, tanh and atan.

    It may use "two_to", 2^n for whole n, and "exponent", the floor of a number's binary logarithm.
    """
    steps: dict[tuple[Any, ...], int] = {}  # each step's register, so that equal ones are shared

    def splice(part: Program, registers: list[int]) -> list[int]:
        for operation, *operands in part.steps:
            if operation != "number":
                operands = [registers[i] for i in operands]
            if operation in _expansions():
                registers += splice(_expansions()[operation], operands)
            else:
                step = operation, *operands
                registers.append(steps.setdefault(step, program.inputs + len(steps)))
        return [registers[i] for i in part.outputs]

    outputs = splice(program, list(range(program.inputs)))
    return Program(program.inputs, tuple(steps), tuple(outputs))


@cache
def _expansions() -> dict[str, Program]:
    [x] = variables(1)
    terms = {"sin": _wave(x, odd=True), "cos": _wave(x, odd=False), "exp": _exp(x)}
    terms |= {"tanh": 1 - 2 / (_exp(2 * x) + 1), "atan": _atan(x), "log": _log(x)}
    return {name: Program.of([x], [term]) for name, term in terms.items()}


def _wave(angle: Term, odd: bool) -> Term:
    """With angle = nπ + r and |r| <= π/2, return (-1)^n times Taylor's series in r."""
    n = apply("floor", angle / math.pi + 0.5)
    r = _bounded(angle - n * _PI[0] - n * _PI[1] - n * _PI[2], 2)
    series = _polynomial([(-1) ** k / math.factorial(2 * k + odd) for k in range(12)], r * r)
    sign = 1 - 2 * (n - 2 * apply("floor", n / 2))
    return series * (sign * r if odd else sign)


def _exp(x: Term) -> Term:
    """With x = n log 2 + r, return 2^n times Taylor's series in r. Two factors let it overflow."""
    x = _bounded(x, 800)
    n = apply("floor", x / math.log(2) + 0.5)
    r, half = x - n * _LOG_2[0] - n * _LOG_2[1], apply("floor", n / 2)
    series = _polynomial([1 / math.factorial(k) for k in range(14)], r)
    return series * apply("two_to", half) * apply("two_to", n - half)


def _log(x: Term) -> Term:
    """With x = 2^n m and m near 1, return n log 2 + 2 atanh((m - 1)/(m + 1)) by its series."""
    shift = apply("where", x < 1, 64, -64)  # which keeps clear of subnormal numbers and overflow
    scaled = x * apply("two_to", shift)
    n = apply("exponent", scaled * math.sqrt(2))
    m = scaled * apply("two_to", -n)
    r, n = (m - 1) / (m + 1), n - shift
    series = _polynomial([2 / (2 * k + 1) for k in range(11)], r * r)
    finite = n * _LOG_2[0] + (n * _LOG_2[1] + r * series)
    # The root gives NaN below 0, and the quotient the infinities.
    return apply("where", (x > 0) & (x < math.inf), finite, apply("sqrt", x) - 1 / abs(x))


def _atan(x: Term) -> Term:
    """Turn the angle back by 0, π/4 or π/2, which leaves a tangent r below 0.42 for the series."""
    size, quarter = abs(x), math.tan(math.pi / 8)
    steep, middling = size > 1 / quarter, size > quarter
    above = apply("where", steep, -1, size - middling)
    r = above / apply("where", steep, size, 1 + apply("where", middling, size, 0))
    series = _polynomial([(-1) ** k / (2 * k + 1) for k in range(20)], r * r)
    angle = r * series + math.pi / 4 * (steep + middling)
    return apply("where", x < 0, -angle, angle)


def _bounded(x: Term, most: float) -> Term:
    """Clip in the order that keeps NaN."""
    return apply("min", most, apply("max", -most, x))


def _polynomial(coefficients: list[float], x: Term) -> Term:
    """Use Estrin's scheme, whose chain of dependent steps is short."""
    terms = list(map(as_term, coefficients))
    while len(terms) > 1:
        terms += [as_term(0)] * (len(terms) % 2)
        terms, x = [a + b * x for a, b in zip(terms[::2], terms[1::2], strict=True)], x * x
    return terms[0]
