"""Compiled loops follow their source. The oracle is the same formula, worked out by Python."""

import math
import os
import subprocess
import sys
import types
from textwrap import dedent

import numpy as np
import pytest

import kernelrl as krl
from kernelrl.compute.dependencies import digest
from kernelrl.compute.jit import scalar

PARTS = """
from typing import NamedTuple
from kernelrl.compute.jit import compiled, scalar

RATE, UNUSED = 2.0, 1

class Pair(NamedTuple):
    a: float
    b: float

@scalar
def inlined(x):
    return RATE * x

@compiled
def called(x):
    return x + 100.0
"""
PROGRAM = """
import math, parts
from kernelrl.compute.jit import compiled, on_compile, scalar
from kernelrl.kernels import Kernel

@compiled
def loop(pair):
    return parts.called(parts.inlined(pair.a))

class Mine(Kernel):
    @staticmethod
    @scalar
    def formula(q):
        return 1.0, -1.0 * parts.inlined(q)

compiles = []
with on_compile(lambda: compiles.append(1)):
    print(loop(parts.Pair(a=1.0, b=5.0)), round(-math.log(Mine()([[0]], [[1]]).item()), 9))
print(bool(compiles))
"""


def test_a_new_process_compiles_just_when_something_it_uses_was_edited(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    def run(old="", new=""):
        (tmp_path / "parts.py").write_text(PARTS.replace(old, new))
        line = [sys.executable, "-B", tmp_path / "program.py"]
        return subprocess.check_output(line, env=environment, text=True).split()

    assert run() == ["102.0", "2.0", "True"]
    assert run("= 2.0", "= 3.0") == ["103.0", "3.0", "True"]
    assert run("100.0", "200.0") == ["202.0", "2.0", "True"]
    assert run("a: float\n    b", "b: float\n    a") == ["102.0", "2.0", "True"]
    assert run("UNUSED = 2.0, 1", "UNUSED = 2.0, 8") == ["102.0", "2.0", "False"]


def test_a_notebook_may_change_a_constant_a_helper_or_the_formula():
    cell = """
        class Mine(Kernel):
            @staticmethod
            @scalar
            def formula(q):
                return 1.0, -1.0 * helper(q)
    """
    scope = {"__name__": "notebook", "Kernel": krl.kernels.Kernel, "scalar": scalar}
    for code, exponent in [
        ("RATE = 2.0\n@scalar\ndef helper(q): return RATE * q\n" + dedent(cell), -2),
        ("RATE = 3.0", -3),
        ("@scalar\ndef helper(q): return RATE * q + q", -4),
        (dedent(cell).replace("-1.0", "-0.25"), -1),
    ]:
        exec(code, scope)
        assert scope["Mine"]()([[0]], [[1]]).item() == pytest.approx(math.exp(exponent))


def test_two_kernels_of_one_name():
    def make(rate):
        class Mine(krl.kernels.Kernel):
            @staticmethod
            @scalar
            def formula(q):
                return 1.0, -0.5 * rate * q

            @staticmethod
            @scalar
            def derivatives(q):
                return -rate, rate**2, -(rate**3), rate**4

        return Mine()

    states = np.linspace(-1, 1, 5)
    for rate in 1.0, 4.0:
        ours, twin = (
            krl.CTGP(kernel).fit(states, states**2, drift=-states).predict(states)
            for kernel in (make(rate), krl.kernels.Gaussian(rate**-0.5))
        )
        assert ours == pytest.approx(twin)


@pytest.mark.parametrize(
    "source",
    [
        "def f(x): return x + {}",
        "def f(x, y={}): return x + y",
        "T = np.array([0, {}])\ndef f(x): return T[x]",
        "T = (0, (1, {}))\ndef f(x): return T[1][1]",
        "other.C = {}\ndef f(x): return other.C",
        "def f(x): return (lambda: C)()\nC = {}",
        "f = (lambda c: lambda x: c)({})",
        "import enum\nclass E(enum.IntEnum): A = {}\ndef f(x): return E.A",
        "def g(x): return f(x) + {}\ndef f(x): return g(x)",
        "import numba\ng = numba.extending.intrinsic(lambda _: {})\ndef f(x): return g()",
    ],
)
def test_the_digest_sees_each_way_to_reach_a_number(source):
    def of(number, lead=""):
        scope = {"__name__": "cell", "np": np, "other": types.ModuleType("other")}
        exec(lead + source.format(number), scope)
        return digest(scope["f"])

    assert of(1) == of(1, "\nunrelated = 5\n") != of(2)
