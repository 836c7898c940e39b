"""The C of a predictive controller against Python's loop, and against what its header states."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import kernelrl as krl
from kernelrl.agents.predictive import PredictiveController
from kernelrl.solvers.predictive.draft import Draft

PLANTS = Path(__file__).parents[2] / "examples" / "systems" / "plants"


def drafted(name):
    return PredictiveController(Draft.of(krl.read_system(PLANTS / f"{name}.toml")).law)


def stated(written, name):
    return float(re.search(rf"#define LOOP_{name} (\S+)", written.header.read_text())[1])


def test_the_c_loop_costs_what_pythons_does_and_fits_what_it_states(tmp_path, cc, compiled_size):
    controller = drafted("servo")
    written = controller.export(tmp_path / "loop.c")
    assert written.function == "loop_update" and "loop_act" not in written.header.read_text()
    assert compiled_size(written, "-O2 -fstack-usage") <= written.bytes <= 64 * 1024
    frames = re.findall(r"\t(\d+)\t", (tmp_path / "loop.su").read_text())
    assert sum(map(int, frames)) <= stated(written, "STACK_BYTES")

    cc("-shared -fPIC", written.source, "-o", tmp_path / "loop.so", "-lm")
    code, memory = ctypes.CDLL(str(tmp_path / "loop.so")), np.empty(controller.initial_memory.size)
    code.loop_start(memory.ctypes)

    def in_c(reading):
        action = np.zeros(1)
        assert code.loop_update(memory.ctypes, reading.ctypes, action.ctypes) in (0, 1)
        return action

    task = {"duration": 1.0, "signals": {"target": 2.0}, "unknowns": {"load": 9}}
    costs = [krl.simulate(controller.system, c, [-1, 0], **task).cost for c in (in_c, controller)]
    assert costs[0] == pytest.approx(costs[1], rel=1e-3)
    estimate = np.zeros(3)
    code.loop_estimate(memory.ctypes, estimate.ctypes)
    assert estimate[0] == pytest.approx(2.0, abs=0.01)


@pytest.mark.parametrize(("name", "precision"), [("thermostat", "single"), ("batch", "double")])
def test_the_self_test_passes_under_the_sanitisers(tmp_path, cc, name, precision):
    written = drafted(name).export(tmp_path / "loop.c", precision=precision)
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all -DLOOP_SELF_TEST_MAIN"
    cc(flags, written.source, "-lm", "-o", tmp_path / "loop")
    done = subprocess.run(
        [tmp_path / "loop"], capture_output=True, env={"ASAN_OPTIONS": "detect_leaks=0"}
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_budget_below_its_code_is_refused(tmp_path):
    with pytest.raises(krl.InputError, match="Raise max_bytes"):
        drafted("lane").export(tmp_path / "loop.c", max_bytes=8192)


COUNTING = """
#include <math.h>
#include <stdint.h>
#include <stdio.h>
static long operations;
struct Real {
    double value;
    Real() = default;
    template <class T> constexpr Real(T x) : value(x) {}
    template <class T> explicit operator T() const { return (T)value; }
    Real operator-() const { return -value; }
};
#define SUM(o) static Real operator o(Real a, Real b) { operations++; return a.value o b.value; } \\
    static void operator o##=(Real &a, Real b) { a = a o b; }
#define TEST(o) static bool operator o(Real a, Real b) { return a.value o b.value; }
#define CALL(f) static Real f(Real a) { operations++; return f(a.value); }
SUM(+) SUM(-) SUM(*) SUM(/) TEST(<) TEST(>) TEST(<=) TEST(>=) TEST(==) TEST(!=)
CALL(sqrt) CALL(fabs) CALL(floor) CALL(exp) CALL(log)
static bool isnan(Real a) { return isnan(a.value); }
static bool isfinite(Real a) { return isfinite(a.value); }
#define double Real
#include "loop.c"

int main(void)
{
    loop_memory memory;
    long most = 0;
    loop_start(&memory);
    for (int k = 0; k < 50; k++) {  /* readings that no plant could give */
        Real reading[2] = {k * k % 7 - 3, k % 5 - 2}, action[1];
        operations = 0;
        loop_update(&memory, reading, action);
        most = operations > most ? operations : most;
    }
    printf("%ld", most);
}
"""


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_no_call_takes_more_operations_than_the_header_states(tmp_path):
    """The file is compiled as C++, with a number that counts in the place of double."""
    written = drafted("servo").export(tmp_path / "loop.c")
    code = written.source.read_text()
    code = re.sub(r"\bnew\b", "new_", code).replace("(long)(", "(long)Real(")
    written.source.write_text(code)
    (tmp_path / "count.cc").write_text(COUNTING)
    subprocess.run(["c++", "-w", "-fpermissive", "count.cc"], cwd=tmp_path, check=True)
    counted = int(subprocess.check_output([tmp_path / "a.out"]))
    assert counted < stated(written, "MOST_OPERATIONS") < 100 * counted
