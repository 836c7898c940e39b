"""The C of a predictive controller against Python's loop, and against what its header states."""

import ctypes
import re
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
