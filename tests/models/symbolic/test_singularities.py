"""Formulas that are undefined on a set too thin for samples. The oracle is algebra."""

import pytest

import kernelrl as krl


def system(rate, x=(0, 10), **task):
    states = {"x": {"range": x, "rate": "u"}, "y": {"range": [-1, 1], "rate": rate}}
    return krl.System(states, {"u": (-1, 1)}, "x**2 + u**2", sample_time=0.01, **task)


@pytest.mark.parametrize(
    ("rate", "x", "message"),
    [
        ("-y/x + u", (0, 10), "states.y.rate: -y/x is undefined at x = 0"),
        ("y/x", (-1, 10), "y/x is undefined at x = 0"),
        ("1/(3*x - 1)", (0, 10), "at x = 0.3333"),
        ("1/(x - 0.7)**2", (0, 10), "at x = 0.7"),
        ("x**-4", (-1, 3), "at x = 0"),
        ("x**-0.3", (0, 3), "at x = 0"),
        ("1/sqrt(x)", (0, 3), "at x = 0"),
        ("y/hypot(x, y)", (-1, 3), "at x = 0, y = 0"),
        ("1/(x*x - 2 + y)", (0, 3), "is undefined at x = .*, y = "),
        ("sin(x)/x", (-1, 3), "at x = 0"),
        ("x*log(x)", (0, 3), r"log\(x\) is undefined at x = 0"),
        ("tan(x)", (0, 3), r"tan\(x\) is undefined at x = 1.571"),
        ("1/cos(x)", (0, "pi/2"), "at x = 1.571"),
        ("1/(1 - cos(x))", (-1, 2), "is undefined at x = "),
        ("asin(x/9.999)", (0, 10), "at x = 10"),
    ],
)
def test_a_pole_is_named(rate, x, message):
    with pytest.raises(krl.InputError, match=message):
        system(rate, x)


@pytest.mark.parametrize(
    ("rate", "task"),
    [
        ("y/max(x, 0.1)", {}),
        ("y/(x + 1e-9)", {}),
        ("y/sqrt(x**2 + 1e-20)", {}),
        ("where(x > 0.1, y/x, 0)", {}),
        ("where(x == 0, 1, sin(x)/x)", {}),
        ("exp(-3/x)", {}),
        ("1/exp(-30*x) * 1e-130", {}),
        ("x**1.5 + sqrt(x) + 1/(2 + sin(x))", {}),
        ("y/x", {"constraints": ["x >= 0.5"]}),
        ("y/x", {"goal": "x <= 0.5"}),
    ],
)
def test_a_guarded_or_unreachable_pole_is_accepted(rate, task):
    assert system(rate, **task).state_names == ["x", "y"]
