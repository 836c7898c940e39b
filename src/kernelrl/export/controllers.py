"""Print a controller as C: its law and its safety filter, translated from the loops they run on.

The arithmetic is always in double precision, since the filter's clearances and finite differences
are finer than a float's rounding.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.neighbors import search
from kernelrl.export.budget import rounded
from kernelrl.export.formulas import program_function
from kernelrl.export.interface import Interface, Module, Status
from kernelrl.export.operands import Scalar, View, as_scalar
from kernelrl.export.smoothers import nearest_function, projection_function
from kernelrl.export.source import Source, block, filled, literal
from kernelrl.export.translation import Translator
from kernelrl.kernels import Gaussian
from kernelrl.laws.smoother import Projection
from kernelrl.models.symbolic import native
from kernelrl.models.symbolic.system import System
from kernelrl.safety.correction import correct
from kernelrl.safety.filter import SafetyFilter
from kernelrl.solvers.optimal_control.filtered import FilteredLaw
from kernelrl.solvers.optimal_control.laws import LocalLaws, _blend_rows, _embed, embed

__all__ = ["action_limits", "controller_module"]

_SAMPLES = 256
_ROLES = {
    "first_sample": "Take one step of the sample in which a control is tried.",
    "backup_sample": "Continue a rollout by one step of a backup policy.",
    "backup_law": "The control of a backup policy.",
}


def controller_module(controller: FilteredLaw, interface: Interface) -> Module:
    """Return the C of a controller with its safety filter."""
    source, system, laws = Source(), controller.system, controller.laws
    if interface.single:
        laws = LocalLaws(system, *map(rounded, laws.parts))
    public = filled(
        "controller.c",
        **interface.words,
        **_law(source, laws),
        **_filter(source, controller.guard, interface.single),
    )
    held = f"#define {interface.words['P']}_SAMPLE_TIME {literal(system.sample_time)}"
    return Module(
        kind="controller",
        interface=interface,
        source=source,
        public=public,
        state_names=system.state_names,
        action_names=system.control_names,
        samples=system.sample(_SAMPLES),
        answers=partial(_answers, controller),
        spans=system.control_span,
        definitions=f"\n/* The filter relies on each action being held this long. */\n{held}\n",
        declarations=filled("controller.h", **interface.words),
    )


def _law(source: Source, laws: LocalLaws) -> dict[str, Any]:
    """Return the template's words for what `LocalLaws.blend` does."""
    system, points = laws.system, embed(laws.system, laws.centres)
    d, outputs = len(system.low), laws._table(laws.centres[:1]).shape[1]

    def look_up(_start: int, _stop: int, _tree: Any, state: View, *results: View) -> Scalar:
        text = filled(
            "look_up.c",
            project=projection_function(
                source, Projection.of(Gaussian(system.span, system.periods), d)
            ),
            nearest=nearest_function(source, points, results[0].shape[1]),
            width=points.shape[1],
        )
        arguments = ", ".join(view.code for view in (state, *results))
        return Scalar(f"{source.function('look_up', text)}({arguments})", "void")

    # Python searches on vector instructions. C has its own search, which embeds the state itself.
    blend = Translator(source, {search: look_up, _embed: lambda _, state: state}).call(
        _blend_rows,
        0,
        1,
        _tables(source, **{f"model_{name}": part for name, part in laws.arrays().items()}),
        (),
        *_tables(source, state_ranges=laws._ranges, control_limits=laws._limits),
        laws._least,
        View("x", "double", (1, d), constant=True),
        View("blended", "double", (1, outputs)),
    )
    return {"blend": blend.code, "blended": outputs}


def _filter(source: Source, guard: SafetyFilter, single: bool) -> dict[str, Any]:
    """Return the template's words for what calling a `SafetyFilter` does."""
    system, (code, call) = guard.system, _programs(source, guard)
    d, m = len(system.low), len(system.control_low)
    tables = guard.tables._replace(code=code)._asdict()
    correction = Translator(source, {native.call: call}).call(
        correct,
        0,
        1,
        _tables(source, **{f"filter_{name}": part for name, part in tables.items()}),
        View("x", "double", (1, d), constant=True),
        View("nominal", "double", (1, m), constant=True),
        *_tables(source, filter_shapes=guard._shapes),
        View("out", "double", (1, m + 3)),
    )
    return {"correct": correction.code, "outputs": m + 3, **action_limits(source, system, single)}


def action_limits(source: Source, system: System, single: bool) -> dict[str, Any]:
    """Return the templates' `low` and `high`, within which an action stays even as a float."""
    low, high = system.control_low, system.control_high
    if single:
        low, high = _float_at_least(low), -_float_at_least(-high)
    return {"low": source.table("least_action", low), "high": source.table("most_action", high)}


def _programs(source: Source, guard: SafetyFilter) -> tuple[Array, Callable[..., Scalar]]:
    """Return the filter's code with numbers in the place of addresses, and what runs a number."""
    code, rows = guard.tables.code.copy(), 1
    cases: dict[str, int] = {}
    for b, backup in enumerate(guard.backups):
        natives = guard.rollouts.programs(backup)
        for (stem, comment), compiled in zip(_ROLES.items(), natives, strict=True):
            program = compiled.program
            name = program_function(source, stem, program, comment)
            case = f"{name}, {program.inputs}, {len(program.outputs)}, {int(compiled.repeat)}"
            code[b, guard.tables.code[b] == compiled.address] = cases.setdefault(case, len(cases))
            rows = max(rows, program.inputs, len(program.outputs))
    lanes = source.function("run_lanes", filled("lanes.c", lanes=native.WIDTH, rows=rows))
    lines = [f"if (number == {n}) {lanes}({case}, source, target);" for case, n in cases.items()]
    head = "static void $name(long number, const real *source, real *target)"
    run = source.function("run_program", f"{head}\n{{\n{block(lines)}\n}}")

    def call(number: Any, inputs: View, first: int, outputs: View, at: int, lanes: int) -> Scalar:
        assert (first, at, lanes) == (0, 0, native.WIDTH)
        return Scalar(f"{run}({as_scalar(number).code}, {inputs.code}, {outputs.code})", "void")

    return code, call


def _tables(source: Source, **arrays: Array) -> tuple[View, ...]:
    return tuple(View.of(source.table(name, values)) for name, values in arrays.items())


def _float_at_least(values: Floats) -> Floats:
    nearest = values.astype(np.float32)
    return np.where(nearest < values, np.nextafter(nearest, np.float32(np.inf)), nearest)


def _answers(controller: FilteredLaw, states: Floats) -> tuple[Floats, Array]:
    step = controller.choose(states)
    return step.control, np.where(step.status == "ok", Status.OK, Status.INFEASIBLE)
