"""Compiled formulas and their derivatives, against NumPy and central differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from kernelrl.expressions import FUNCTIONS, Expression
from kernelrl.models.symbolic.calculus import jacobian
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.program import Program
from kernelrl.models.symbolic.terms import OPERATIONS, variables

CALLS = [f"{name}({', '.join('abc'[:count])})" for name, count in FUNCTIONS.items()]
OPERATORS = [f"a {sign} b" for sign in ("+", "-", "*", "/", "**", "%", "<", "<=", ">", ">=", "!=")]
OPERATORS += ["a**3", "a**-2", "2**a", "-a", "a == a"]
LOGIC = ["a < 0.5 and b < 0.5", "a < 0.5 or not b < 0.5", "a*b if c > 0.5 else 0 - c"]


def compiled(text):
    symbols = variables("abc")
    term = Expression(text).evaluate(dict(zip("abc", symbols, strict=True)), None, OPERATIONS)
    return compile_terms(symbols, [term, *jacobian([term], symbols)[0]])


@pytest.mark.parametrize("text", CALLS + OPERATORS + LOGIC)
def test_every_operation_and_its_derivative(text):
    def oracle(points):
        return Expression(text).evaluate(dict(zip("abc", points.T, strict=True)))

    points = np.random.default_rng(0).uniform(0.1, 0.9, (37, 3))  # not a whole number of vectors
    out = compiled(text)(points)
    assert_allclose(out[:, 0], oracle(points), rtol=1e-13, atol=1e-15)
    slopes = [(oracle(points + h) - oracle(points - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    assert_allclose(out[:, 1:], np.transpose(slopes), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "exp", "atan", "log"])
def test_polynomials_match_the_c_library_far_and_near(name):
    x = np.r_[np.random.default_rng(0).normal(size=4000) * np.geomspace(1e-3, 1e4, 4000), np.nan]
    with np.errstate(over="ignore", invalid="ignore"):
        expected = getattr(np, name)(x)
    out = compiled(f"{name}(a)")(np.column_stack([x, x, x]))[:, 0]
    assert_allclose(out, expected, rtol=2e-15, atol=1e-300 if name == "exp" else 2e-15)


def test_repeating_program_stops_each_sample_by_itself():
    x, count, _ = inputs = variables(3)
    halve = compile_terms(inputs, [x / 2, count + 1, x / 2 < 1], repeat=True)
    starts = np.array([[3.0, 0, 0], [1000.0, 0, 0], [0.5, 0, 0]])
    assert halve(starts)[:, :2].tolist() == [[0.75, 2], [1000 / 1024, 10], [0.25, 1]]


@pytest.mark.parametrize("step", [["add", 0, 5], ["system", 0], ["sin", 0, 0], ["sin", -1]])
def test_saved_program_is_checked(step):
    with pytest.raises(ValueError, match="not valid"):
        Program.from_json({"steps": [step], "outputs": [1]}, 1)
