"""What users see of an export: the names in its header, and its test vectors."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.export.source import (
    Source,
    block,
    filled,
    initialiser,
    literal,
    quoted,
    unique,
    uses_double,
)

__all__ = ["Answers", "Interface", "Module", "Status", "Vectors", "identifier"]

_VECTORS = 48
_TOLERANCE = {False: 1e-6, True: 2e-3}  # of an action's range, in double and in single precision
_TREMOR = {False: 1e-12, True: 1e-6}  # a relative change of state that stands in for rounding
_LONGEST_NAME = 40
_NEEDS_DOUBLE = (
    "\ntypedef char this_export_needs_a_double_of_8_bytes[sizeof(double) >= 8 ? 1 : -1];"
)


class Status(IntEnum):
    """What the C functions return; templates/file.h has the same list."""

    OK = 0
    INFEASIBLE = 1
    NOT_FINITE = 2
    ALL_FORBIDDEN = 3


#: Maps states (n, d) to the actions (n, m) and statuses (n,) that C must give. An action is 0
#: where none is written, and NaN where a tie leaves it open.
Answers = Callable[[Floats], tuple[Floats, Array]]


class Vectors(NamedTuple):
    """The self-test's tables. It makes the last two states invalid as it runs."""

    states: Floats
    actions: Floats
    statuses: Array
    tolerances: Floats


def identifier(text: str) -> str:
    """Return the ASCII letters and digits of some text, with an underscore for each gap."""
    return "_".join(re.findall("[A-Za-z0-9]+", text))[:_LONGEST_NAME].rstrip("_")


@dataclass(frozen=True)
class Interface:
    """The start of every public name, and whether states and actions are floats."""

    prefix: str
    single: bool

    @property
    def words(self) -> dict[str, Any]:
        """The values that templates share."""
        number = "float" if self.single else "double"
        return {"p": self.prefix, "P": self.prefix.upper(), "number": number}

    @property
    def dtype(self) -> type:
        """The type of states and actions."""
        return np.float32 if self.single else float

    def places(self, kind: str, names: Sequence[str]) -> list[str]:
        """Return a different constant for each of the user's names."""
        constants: list[str] = []
        for i, name in enumerate(names):
            stem = f"{self.prefix}_{kind}_{identifier(name) or i}".upper()
            constants.append(unique(stem, constants))
        return constants


@dataclass(frozen=True, kw_only=True)
class Module:
    """An agent as C.

    Attributes:
        public: the functions that the header declares. `source` has all that they need.
        samples, answers: typical states, from which test vectors are drawn, and what C must give.
        replay: in their place, gives the `Vectors` of one run of a loop.
        spans: the range of each of an action's numbers, or 0 where it must be exact.
        definitions, declarations: further text for the header.
        acts, bridges: whether one reading settles an action, and whether a reading may be NaN.
        invalid: what the header calls an input that is refused.
        loop_header: the template that declares `update_applied`, if there is that function.
        memory, update: an agent's first memory, and the statements that turn `reading` and
            `memory->values` into `action` and return a status. Both are empty without memory, and
            `update` may be with a `loop_header`.
    """

    kind: str
    interface: Interface
    source: Source
    public: str
    state_names: Sequence[str]
    action_names: Sequence[str]
    spans: Floats
    samples: Floats = field(default_factory=lambda: np.empty((0, 0)))
    answers: Answers | None = None
    replay: Callable[[], Vectors] | None = None
    definitions: str = ""
    declarations: str = ""
    acts: bool = True
    bridges: bool = False
    invalid: str = "NaN or infinite"
    loop_header: str = ""
    memory: Sequence[float] = ()
    update: Sequence[str] = ()

    @property
    def size(self) -> int:
        """A bound on the bytes of the compiled code and constants, without the self-test."""
        return self.source.size(self._functions)

    def header(self) -> str:
        """Return the text of the .h file."""
        words = self._words
        return filled(
            "file.h",
            **words,
            statuses=filled("predictive_statuses.h", **words).rstrip() * self.bridges,
            invalid=self.invalid,
            act=filled("act.h", **words) * self.acts,
            with_memory=self.loop_header and filled(self.loop_header, **words),
            bytes=self.size,
            remembered=len(self.memory) or 1,
            states=self._enumerated("state", self.state_names),
            actions=self._enumerated("action", self.action_names),
            definitions=self.definitions,
            declarations=self.declarations,
        )

    def code(self, header_name: str) -> str:
        """Return the text of the .c file."""
        vectors = self.replay() if self.replay else self._vectors()
        body, count = self.source.text(self._functions), len(vectors.states)
        wide = not self.source.single or uses_double(body)
        return filled(
            "file.c",
            **self._words,
            header=header_name,
            widths=_NEEDS_DOUBLE if wide else "",
            body=body,
            vectors=count,
            self_test=self._self_test(vectors),
        )

    @property
    def _words(self) -> dict[str, Any]:
        real, made_by = "float" if self.source.single else "double", version("kernelrl")
        return {**self.interface.words, "kind": self.kind, "version": made_by, "real": real}

    def _self_test(self, vectors: Vectors) -> str:
        tables = {
            f"test_{name}": initialiser(t if name == "statuses" else t.astype(self.interface.dtype))
            for name, t in vectors._asdict().items()
        }
        p, start = self.interface.prefix, ""
        call = f"{p}_act(state, action)"
        if self.replay:
            start = f"    {p}_memory memory;\n    {p}_start(&memory);\n"
            applied = f"i ? test_actions + (i - 1) * {p.upper()}_ACTIONS : 0"
            call = f"{p}_update_applied(&memory, state,\n            {applied}, action, 0)"
        words = {"vectors": len(vectors.states), "start": start, "call": call}
        return filled("self_test.c", **self._words, **tables, **words)

    @property
    def _start(self) -> str:
        """The statements that fill a fresh memory."""
        clear = f"for (int i = 0; i < {len(self.memory) or 1}; i++) memory->values[i] = 0;"
        firsts = {i: literal(x, self.source.single) for i, x in enumerate(self.memory) if x}
        return block([clear, *(f"memory->values[{i}] = {first};" for i, first in firsts.items())])

    @property
    def _functions(self) -> str:
        p = self.interface.prefix
        direct = ["(void)memory;", f"return {p}_act(reading, action);"]
        if self.loop_header:
            direct = [f"return {p}_update_applied(memory, reading, 0, action, 0);"]
        loop = filled(
            "loop.c", **self.interface.words, start=self._start, update=block(self.update or direct)
        )
        return f"{self.public}\n\n{loop}"

    def _enumerated(self, kind: str, names: Sequence[str]) -> str:
        pairs = zip(self.interface.places(kind, names), names, strict=True)
        return block(f"{constant}, /* {quoted(name)} */" for constant, name in pairs)

    def _vectors(self) -> Vectors:
        """Return typical and remote states whose answers do not hang on rounding."""
        assert self.answers is not None
        rng, single = np.random.default_rng(0), self.interface.single
        dtype, tolerances = self.interface.dtype, _TOLERANCE[single] * self.spans
        drawn = rng.choice(self.samples, 2 * _VECTORS)
        reach = np.resize([0.02, 0.1, 0.5, 10.0], len(drawn))[:, None] * self.samples.std(axis=0)
        states = (drawn + reach * rng.standard_normal(drawn.shape)).astype(dtype).astype(float)
        actions, statuses = self.answers(states)
        firm = np.ones(len(states), bool)
        for _ in range(2):
            tremor = _TREMOR[single] * (np.abs(states) + reach) * rng.choice([-1, 1], drawn.shape)
            for shaken, verdicts in self.answers(states + tremor), self.answers(states - tremor):
                firm &= (np.abs(shaken - actions) <= tolerances / 4).all(axis=1)
                firm &= verdicts == statuses
        kept = np.flatnonzero(firm)[:_VECTORS]
        return Vectors(
            np.vstack([states[kept], states[:2]]),
            np.vstack([actions[kept], np.zeros((2, len(self.spans)))]),
            np.append(statuses[kept], [Status.NOT_FINITE] * 2),
            tolerances,
        )
