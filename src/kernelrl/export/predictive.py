"""Print a predictive controller as C, translated from the loops that it runs on.

The arithmetic is always in double precision, since derivatives are finite differences.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernelrl.checks import Array
from kernelrl.export.controllers import action_limits
from kernelrl.export.formulas import program_function
from kernelrl.export.interface import Interface, Module, Vectors
from kernelrl.export.operands import Scalar, View, as_scalar
from kernelrl.export.records import constants, workspace
from kernelrl.export.source import Source, block, filled, literal, quoted
from kernelrl.export.translation import Translator
from kernelrl.models.symbolic import native
from kernelrl.models.symbolic.plant import Plant
from kernelrl.models.symbolic.rig import Rig
from kernelrl.models.symbolic.scenario import Scenario
from kernelrl.models.symbolic.system import System
from kernelrl.solvers.predictive.law import PredictiveLaw
from kernelrl.solvers.predictive.operations import most_operations, usual_operations
from kernelrl.solvers.predictive.step import ALONE, update

__all__ = ["predictive_module"]

_REPLAYED = 16  # samples in the self-test
_TOLERANCE = 2e-3  # of an action's range, there
_FRAMES = 4096  # bytes of stack for the numbers of the deepest chain of calls
_ROLES = {
    "advance": "Take one integration step of the model, with its cost and its barriers.",
    "evaluate": "The readings, barriers, rates and costs at a point.",
    "curvature": "A factor of the Hessian of the cost.",
    "final_curvature": "A factor of the Hessian of the final cost.",
}


def predictive_module(law: PredictiveLaw, interface: Interface, needs_memory: bool) -> Module:
    """Return the C of the whole loop: observer, look-ahead and filter."""
    source, system, words = Source(), law.system, interface.words
    work, work_bytes = workspace(source, law.work)
    translator = Translator(source, {native.call: _program_caller(source, law)})
    first, size = law.place("estimate"), len(law.tables.prior)
    places = np.r_[size - len(system.low) : size, : len(system.unknown_names)]
    public = filled(
        "predictive.c",
        **words,
        **action_limits(source, system, interface.single),
        update=translator.call(update, constants(source, law.tables), work).code,
        remembered=len(law.initial_memory),
        places=source.table("estimate_places", first + places),
    )
    if not needs_memory:
        public += filled("predictive_act.c", **words, effort=law.place("effort"), alone=ALONE)
    estimated = [*system.state_names, *system.unknown_names]
    pairs = zip(interface.places("estimate", estimated), estimated, strict=True)
    definitions = filled(
        "predictive_limits.h",
        **words,
        sample_time=literal(system.sample_time),
        bridge=law.settings.estimator.bridge,
        stack=_stack_bytes(law, work_bytes, needs_memory),
        operations=f"{most_operations(law, None if needs_memory else ALONE):.3g}",
        usual=f"{usual_operations(law):.2g}",
        estimates=block(f"{constant}, /* {quoted(name)} */" for constant, name in pairs),
        ranges=block(_ranges(system)),
    )
    return Module(
        kind="controller",
        interface=interface,
        source=source,
        public=public,
        state_names=system.reading_names,
        action_names=system.control_names,
        spans=system.control_span,
        definitions=definitions,
        replay=partial(_replay, law, interface.dtype),
        acts=not needs_memory,
        bridges=True,
        invalid="infinite",
        loop_header="predictive.h",
    )


def _program_caller(source: Source, law: PredictiveLaw) -> Callable[..., Scalar]:
    """Return what stands for a call of machine code by its address."""
    programs = {code.address: (name, code.program) for name, code in law.code.items()}
    inputs, stride = law.work.lanes.shape
    most = max(len(program.outputs) for _, program in programs.values())
    columns = partial(filled, "columns.c", inputs=inputs, outputs=most, stride=stride)

    def call(address: int, lanes: View, _first: int, out: View, _at: int, count: Any) -> Scalar:
        name, program = programs[address]
        if not program.outputs:
            return Scalar("(void)0", "void")
        function = program_function(source, f"model_{name}", program, _ROLES[name])
        arguments = function, len(program.outputs), lanes.code, out.code, as_scalar(count).code
        run = source.function("run_columns", columns())
        return Scalar(f"{run}({', '.join(map(str, arguments))})", "void")

    return call


def _stack_bytes(law: PredictiveLaw, work_bytes: int, needs_memory: bool) -> int:
    """Allow a slot for every result of the longest program, as if no register held any."""
    programs = [code.program for code in law.code.values()]
    slots = max(program.inputs + len(program.steps) + len(program.outputs) for program in programs)
    slots += (2 * len(law.work.target) + 4) * len(law.work.target)  # in the target's program
    slots += len(law.initial_memory) * (not needs_memory)
    return 256 * math.ceil((work_bytes + 8 * slots + _FRAMES) / 256)


def _ranges(system: System) -> list[str]:
    e, dt = system.equations, system.sample_time
    names = [*system.state_names, *system.control_names, *system.signal_names]
    kinds = ["state"] * len(e.x) + ["action"] * len(e.u) + ["signal"] * len(e.signals)
    rows = zip(
        [*kinds, *["unknown"] * len(e.unknowns)],
        [*names, *system.unknown_names],
        e.box,
        strict=False,
    )
    lines = [f"{kind} {quoted(name)}: {low:g} to {high:g}" for kind, name, (low, high) in rows]
    for j, a in enumerate(e.actuators, len(e.x)):
        lines[j] += f", one of {', '.join(f'{value:g}' for value in a.values)}" * bool(a.values)
        lines[j] += f", at most {a.slew:g} in a unit of time" * (a.slew < math.inf)
        lines[j] += f", held for {a.dwell * dt:g} or longer" * bool(a.dwell)
        lines[j] += f", acting {a.delay * dt:g} late" * bool(a.delay)
    lines += [f"sensor {quoted(s.name)}: noise of deviation {s.noise:g}" for s in e.sensors]
    return lines + [f"constraint {quoted(label)}" for label in dict.fromkeys(e.labels)]


def _replay(law: PredictiveLaw, dtype: type) -> Vectors:
    """Return a short run from near the target."""
    system, e, memory = law.system, law.system.equations, law.memories(1)
    start = 0.9 * law.tables.first_target[: len(e.x)] + 0.1 * system.sample(1)
    signals, unknowns = (
        np.tile(ends @ [0.4, 0.6], (1, _REPLAYED, 1))
        for ends in (e.signal_ranges, e.unknown_ranges)
    )
    rig = Rig(Plant(system, 4), Scenario(start, None, signals, unknowns), None)
    readings: Array = np.zeros((_REPLAYED, len(system.reading_names)), dtype)
    actions: Array = np.zeros((_REPLAYED, len(e.u)), dtype)
    statuses = np.zeros(_REPLAYED, int)
    for i in range(_REPLAYED):
        readings[i] = np.nan_to_num(rig.read()[0]).clip(-1e30, 1e30)
        given = readings[[i]].astype(float)
        given[0, 0] = {_REPLAYED - 2: np.nan, _REPLAYED - 1: np.inf}.get(i, given[0, 0])
        answers = law.step(memory, given, actions[[i - 1]] if i else None)
        actions[i], statuses[i] = answers.controls[0] * (i < _REPLAYED - 1), answers.statuses[0]
        rig.apply(actions[[i]].astype(float))
    return Vectors(readings, actions, statuses, _TOLERANCE * system.control_span)
