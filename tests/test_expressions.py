"""Oracle: the same formulas written in Python."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelrl as krl
from kernelrl.expressions import Expression


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-x**2 + 7 % 4 / y", -4 + 3 / -3),
        ("0 < x <= 2 and not y > 0", 1),
        ("(x > 0) + (y < 0) - (x == y)", 2),
        ("max(x, y, 1) * atan2(y, x) + cos(pi)", 2 * math.atan2(-3, 2) - 1),
        ("clip(y, -1, 1) if x else 9", -1),
        ("next(x) - x + `flow rate`", 13),
        ("9**9**9", math.inf),
    ],
)
def test_values(text, expected):
    values = {"x": np.array(2.0), "y": np.array(-3.0), "flow rate": 10}
    assert Expression(text).evaluate(values, {"x": 5}) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').getcwd()", "not plain mathematics"),
        ("x.real", "Attribute"),
        ("[x for x in y]", "ListComp"),
        ("x ^ 2", r"write '\*\*'"),
        ("sine(x)", "Did you mean 'sin'"),
        ("speeed", "Did you mean 'speed'"),
        ("x +", "cannot be read"),
        ("-" * 500 + "x", "nested"),
        ("x+" * 20_000 + "x", "at most"),
    ],
    ids=range(9),
)
def test_refusals(text, message):
    with pytest.raises(krl.InputError, match=f"reward: .*{message}"):
        Expression(text, "reward").evaluate({"x": 1.0, "speed": 2.0})


PIECES = [
    *"x()+-*/%,<=`'.[]: 01\0é",
    "**",
    " and ",
    " if ",
    " else ",
    "not ",
    "next",
    "min",
    "1e999",
    "'a'",
]


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@settings(max_examples=1500, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_any_text_has_a_value_or_is_refused(text):
    try:
        value = Expression(text).evaluate({"x": np.ones(2)}, {"x": np.zeros(2)})
    except krl.InputError:
        return
    assert np.shape(value) in ((), (2,))


def test_names_and_spaces_that_python_would_not_keep():
    values = {"lambda": 2.0, "\N{MICRO SIGN}": 3.0, "\N{SCRIPT SMALL L}": 5.0}
    text = "lambda\N{NO-BREAK SPACE}* \N{MICRO SIGN} + \N{SCRIPT SMALL L}"
    assert Expression(text).evaluate(values) == 11
