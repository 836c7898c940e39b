"""Print a PID controller as C, from the formulas that it runs on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from kernelrl.checks import Array
from kernelrl.export.formulas import program_function
from kernelrl.export.interface import Interface, Module, Status
from kernelrl.export.source import Source, filled
from kernelrl.laws.pid import PidLaw
from kernelrl.models.symbolic.program import Program
from kernelrl.models.symbolic.terms import variables

__all__ = ["pid_module"]

_REPLAYED = 16  # samples in the self-test
_TOLERANCE = 1e-4  # of an action's range, there


@dataclass(frozen=True, kw_only=True)
class _PidModule(Module):
    law: PidLaw

    _SELF_TEST: ClassVar[str] = "self_test_loop.c"

    @property
    def _header_words(self) -> dict[str, Any]:
        return super()._header_words | {"act": "", "with_memory": filled("pid.h", **self._words)}

    def _vectors(self) -> dict[str, Array]:
        """Return a run about readings that call for middling actions. The last two are invalid."""
        law, rng = self.law, np.random.default_rng(0)
        dtype, gains = (
            np.float32 if self.interface.single else float,
            law.proportional + law.initial[:, :-1],
        )
        wanted = law.limits.mean(axis=1) + 0.1 * self.spans * rng.normal(size=(_REPLAYED, 1))
        readings = ((wanted - law.initial[:, -1]) @ np.linalg.pinv(gains).T).astype(dtype)
        actions, memory = np.zeros((_REPLAYED, len(gains)), dtype), law.initial_memory
        for i in range(_REPLAYED - 2):
            applied = actions[i - 1].astype(float) if i else None
            actions[i], memory = law.update(readings[i].astype(float), memory, applied)
        return {
            "states": readings,
            "actions": actions,
            "statuses": np.repeat([Status.OK, Status.NOT_FINITE], [_REPLAYED - 2, 2]),
            "tolerances": (_TOLERANCE * self.spans).astype(dtype),
        }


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
    return _PidModule(
        kind="policy",
        interface=interface,
        source=source,
        public=filled("pid.c", **interface.words, **steps, remembered=size),
        state_names=names,
        action_names=action_names,
        spans=np.diff(law.limits)[:, 0],
        update=[f"return {interface.prefix}_update_applied(memory, reading, 0, action, 0);"],
        law=law,
    )
