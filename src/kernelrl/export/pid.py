"""Print a PID controller as C, from the formulas that it runs on."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from kernelrl.checks import Array
from kernelrl.export.formulas import program_function
from kernelrl.export.interface import Interface, Module, Status, Vectors
from kernelrl.export.source import Source, filled
from kernelrl.laws.pid import PidLaw
from kernelrl.models.symbolic.program import Program
from kernelrl.models.symbolic.terms import variables

__all__ = ["pid_module"]

_REPLAYED = 16  # samples in the self-test
_TOLERANCE = 1e-4  # of an action's range, there


def pid_module(
    law: PidLaw, names: Sequence[str], action_names: Sequence[str], interface: Interface
) -> Module:
    """Return the C of the loop. It is in double precision, so its integral misses nothing."""
    source, size = Source(), len(law.initial_memory)
    reading, memory, applied = map(variables, (len(names), size, len(action_names)))
    steps = {}
    for name, given in {"own": None, "told": applied}.items():
        actions, following = law.formulas(reading, memory, given)
        program = Program.of([*reading, *memory, *applied], [*actions, *following])
        comment = "From the reading, the memory and what was applied, to the action and the memory."
        steps[name] = program_function(source, f"{name}_step", program, comment)
    return Module(
        kind="policy",
        interface=interface,
        source=source,
        public=filled("pid.c", **interface.words, **steps, remembered=size),
        state_names=names,
        action_names=action_names,
        spans=np.diff(law.limits)[:, 0],
        replay=partial(_replay, law, interface.dtype),
        acts=False,
        loop_header="pid.h",
    )


def _replay(law: PidLaw, dtype: type) -> Vectors:
    """Return a run about readings that call for middling actions."""
    gains, spans = law.proportional + law.initial[:, :-1], np.diff(law.limits)[:, 0]
    noise = np.random.default_rng(0).normal(size=(_REPLAYED, 1))
    wanted = law.limits.mean(axis=1) + 0.1 * spans * noise
    readings = ((wanted - law.initial[:, -1]) @ np.linalg.pinv(gains).T).astype(dtype)
    actions: Array = np.zeros((_REPLAYED, len(gains)), dtype)
    memory = law.initial_memory
    for i in range(_REPLAYED - 2):
        applied = actions[i - 1].astype(float) if i else None
        actions[i], memory = law.update(readings[i].astype(float), memory, applied)
    statuses = np.repeat([Status.OK, Status.NOT_FINITE], [_REPLAYED - 2, 2])
    return Vectors(readings, actions, statuses, _TOLERANCE * spans)
