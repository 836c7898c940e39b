"""Print a policy behind a filter on a learnt model as C, with the interface of a controller's.

The filter is translated from the loops that it runs on, and the arithmetic is always in double.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.export.formulas import program_function
from kernelrl.export.histories import recalling_module
from kernelrl.export.interface import Interface, Module, Status
from kernelrl.export.operands import Scalar, View
from kernelrl.export.policies import policy_module
from kernelrl.export.source import Source, filled
from kernelrl.export.translation import Translator
from kernelrl.laws.history import History
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.models.posterior.draws import DRAWS
from kernelrl.models.symbolic import native
from kernelrl.safety.learnt.correction import FIGURES, correct
from kernelrl.safety.learnt.shield import Shield

__all__ = ["shielded_module"]


def shielded_module(
    law: KernelLaw, history: History, shield: Shield, interface: Interface
) -> Module:
    """Return the C of a law with its safety filter. Both see the reading and its history."""
    bare = policy_module(law, replace(interface, single=False))
    source, words, m = bare.source, interface.words, len(bare.action_names)
    private = bare.public.replace(f"int {interface.prefix}_act(", "static int $name(")
    asking = source.function("unfiltered", private)
    correction = Translator(source, {native.call: _barriers(source, shield)}).call(
        correct,
        0,
        1,
        _views(source, shield.tables._replace(address=np.zeros(1, int))),
        View("x", "double", (1, len(law.names)), constant=True),
        View("nominal", "double", (1, m), constant=True),
        View("out", "double", (1, m + FIGURES)),
    )
    module = replace(bare, interface=interface, answers=partial(_answers, bare, shield))
    if history:
        text = filled("shielded.c", **words, law=asking, correct=correction.code, figures=FIGURES)
        d = shield.constraints.program.inputs
        return recalling_module(
            law, history, d, interface, (module, source.function("shielded", text))
        )
    limits, choices, _ = shield.tables.actions
    low, high = (choices.min(axis=0), choices.max(axis=0)) if len(choices) else limits[:2]
    public = filled(
        "controller.c",
        **words,
        blend=f"{asking}(x, blended)",
        blended=m,
        correct=correction.code,
        outputs=m + FIGURES,
        low=source.table("least_action", low),
        high=source.table("most_action", high),
    )
    return replace(module, public=public, declarations=filled("controller.h", **words))


def _views(source: Source, record: Any) -> Any:
    """Define the arrays of a named tuple, and of those within it."""
    return record._make(
        _views(source, part)
        if isinstance(part, tuple)
        else View.of(source.table(f"filter_{name}", part))
        for name, part in record._asdict().items()
    )


def _barriers(source: Source, shield: Shield) -> Any:
    """Return what stands for a call of the barriers' machine code."""
    program = shield.constraints.program
    name = program_function(source, "barriers", program, "At least 0 where the constraints hold.")
    shape = program.inputs, len(program.outputs)
    lanes = source.function("run_lanes", filled("lanes.c", lanes=DRAWS, rows=max(shape)))

    def call(_address: Any, inputs: View, _first: int, outputs: View, *_: int) -> Scalar:
        arguments = name, *shape, 0, inputs.code, outputs.code
        return Scalar(f"{lanes}({', '.join(map(str, arguments))})", "void")

    return call


def _answers(law: Module, shield: Shield, states: Floats) -> tuple[Floats, Array]:
    assert law.answers
    nominals = law.answers(states)[0]
    decided = shield(states, np.nan_to_num(nominals))
    statuses = np.where(decided.ok, Status.OK, Status.INFEASIBLE)
    return np.where(np.isnan(nominals), np.nan, decided.actions), statuses
