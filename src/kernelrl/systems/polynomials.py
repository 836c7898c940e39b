"""Sines and exponentials as plain arithmetic, since the C library takes one lane at a time.

Each is within a few times 1e-16 of the true value; for tanh, sin and cos that error is absolute.
"""

import math
from functools import partial

from kernelrl.systems.program import Program
from kernelrl.systems.terms import Term, apply, as_term, rewrite, variables

__all__ = ["with_polynomials"]

# Sums of short numbers, so that a whole multiple of each part is exact.
_PI = 3.140625, 9.67502593994140625e-4, 1.509957990978376432e-7
_LOG_2 = 0.693145751953125, 1.42860682030941723212e-6


def with_polynomials(program: Program) -> Program:
    """Return a program without sin, cos, exp and tanh. It may use "two_to": 2^n for whole n."""
    inputs = variables(program.inputs)
    table = {"sin": partial(_wave, odd=True), "cos": partial(_wave, odd=False)}
    return Program.of(inputs, rewrite(program(*inputs), {**table, "exp": _exp, "tanh": _tanh}))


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


def _tanh(x: Term) -> Term:
    return 1 - 2 / (_exp(2 * x) + 1)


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
