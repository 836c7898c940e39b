"""Translated loops against the Python interpreter, on the points where C and Python differ."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kernelrl.export.operands import View
from kernelrl.export.source import Source
from kernelrl.export.translation import Translator


def scratch(x):
    return np.zeros(len(x)), np.empty((2, 2), np.int64)


def exchange(row, i):
    row[i], row[0] = row[0], row[i]
    i += 1
    return i / 2


def subtle(table, x, out):
    zeros, counts = scratch(x)
    a, b = x[0], x[-1]
    a, b = b, a + b
    out[0, 0], out[0, 1] = a - (b - a), a / (b * a) - -b
    stop = 3
    for i in range(stop):
        stop -= 1
        zeros[i] += exchange(x, i)
    counts[1, 0] = stop - 2
    out[0, 2] = zeros[2] + abs(counts[1, 0]) + (0 < a <= b or not a)
    out[1][:] = table[0] * table[1] + min(np.nan, a, 2) ** 2 if a < 0 else table[0] / table[1]
    out[1, 0] = max(a, np.nan) + x[0] ** 4 + table[-1] ** 3


def test_python_s_meaning_is_kept(tmp_path, cc):
    source, table = Source(), np.array([1.0, 3.0])
    arguments = View("x", "double", (3,)), View("out", "double", (2, 3))
    call = Translator(source, {}).call(subtle, View.of(source.table("t", table)), *arguments)
    public = f"void run(double *x, double *out) {{ {call.code}; }}"
    (tmp_path / "t.c").write_text(f"#include <math.h>\n{source.text(public)}\n")
    cc("-O1 -shared -fPIC", tmp_path / "t.c", "-lm", "-o", tmp_path / "t.so")
    x, ours, theirs = np.array([0.5, 1.5, 2.0]), np.empty((2, 3)), np.empty((2, 3))
    subtle(table, x.copy(), theirs)
    ctypes.CDLL(str(tmp_path / "t.so")).run(*map(np.ctypeslib.as_ctypes, (x, ours)))
    assert_array_equal(ours, theirs)


def widens(x):
    total = 0
    total += x[0]


def slices(x):
    x[0] = x[1:].sum()


@pytest.mark.parametrize("loop", [widens, slices])
def test_what_has_no_faithful_translation_is_refused(loop):
    with pytest.raises(NotImplementedError):
        Translator(Source(), {}).call(loop, View("x", "double", (3,)))
