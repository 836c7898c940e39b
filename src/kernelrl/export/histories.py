"""Print a policy with a delay line as C, which does what `laws.history.History` does."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.export.interface import Interface, Module
from kernelrl.export.policies import decoding, policy_module
from kernelrl.export.smoothers import smoother_function
from kernelrl.export.source import filled, literal
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.history import History
from kernelrl.laws.kernel_law import KernelLaw

__all__ = ["recalling_module"]


def recalling_module(
    law: KernelLaw,
    history: History,
    d: int,
    interface: Interface,
    filtered: tuple[Module, str] | None = None,
) -> Module:
    """Return the C of a law of stacked states, whose first d numbers are the reading.

    A law behind a safety filter brings its module, and the function that acts and gives a status.
    """
    module, action_set = filtered[0] if filtered else policy_module(law, interface), law.action_set
    source, words, k = module.source, interface.words, action_set.width
    earlier, width = d * history.readings, len(law.names)
    first_action = 1 + earlier
    if filtered:
        acting, status = [f"const int status = {filtered[1]}(state, action);"], "status"
    else:
        acting = [
            f"real scores[{k}];",
            f"{smoother_function(source, law.scores[0])}(state, scores);",
        ]
        acting, status = [*acting, *decoding(source, action_set)], f"{words['P']}_OK"
    update = [
        f"real state[{width}], *const lags = memory->values + 1;",
        f"for (int k = 0; k < {d}; k++)",
        f"    if (!isfinite(reading[k])) return {words['P']}_NOT_FINITE;",
        f"for (int k = 0; k < {width}; k++) {{",
        f"    const int read = k < {d} || (k < {d + earlier} && memory->values[0] == 0);",
        f"    state[k] = read ? reading[k % {d}] : lags[k - {d}];",
        "}",
        *acting,
        "memory->values[0] = 1;",
        f"for (int k = 0; k < {width - d}; k++) lags[k] = state[k < {earlier} ? k : k + {d - k}];",
        *(_encoding(action_set, first_action, source.single) if history.actions else ()),
        f"return {status};",
    ]

    def answers(readings: Floats) -> tuple[Floats, Array]:
        fresh = np.tile(history.fresh(d, action_set), (len(readings), 1))
        assert module.answers is not None
        return module.answers(history.stacked(readings, fresh))

    return replace(
        module,
        public=filled("recalling.c", **words),
        state_names=law.names[:d],
        samples=module.samples[:, :d],
        answers=answers,
        update=update,
    )


def _encoding(action_set: ActionSet, first: int, single: bool) -> Iterator[str]:
    """Yield the lines that write the action's scores to the memory, as `ActionSet.encode` does."""
    for j, (component, span) in enumerate(
        zip(action_set.components, action_set.spans, strict=True)
    ):
        place, values = first + span.start, component.values.astype(float)
        if component.continuous:
            low, scale = (literal(x, single) for x in (values[0], 2 / np.ptp(values)))
            yield f"memory->values[{place}] = (action[{j}] - {low}) * {scale} - 1;"
        else:
            for i, value in enumerate(values):
                yield f"memory->values[{place + i}] = action[{j}] == {literal(value, single)};"
