"""Print a policy as C: its scores, its rules, and the action that they pick."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.errors import InputError
from kernelrl.export.formulas import rules_function
from kernelrl.export.interface import Interface, Module, Status
from kernelrl.export.smoothers import smoother_function
from kernelrl.export.source import Source, block, filled, literal, quoted
from kernelrl.laws.actions import ActionSet, Component
from kernelrl.laws.kernel_law import KernelLaw

__all__ = ["decoding", "numbered", "policy_module"]

_TIE = {False: 1e-9, True: 1e-3}  # of the scores' size, in double and in single precision


def policy_module(policy: KernelLaw, interface: Interface) -> Module:
    """Return the C of a policy."""
    source, (action_set, labels) = Source(interface.single), numbered(policy.action_set)
    lines, first = [], 0
    for smoother in policy.scores:
        lines.append(f"{smoother_function(source, smoother)}(state, scores + {first});")
        first += smoother.table.shape[1]
    if policy.forbid:
        best = f"scores[{_highest(source)}(scores, {first})]"
        lines.append(f"{rules_function(source, policy.rules)}(state, scores);")
        lines.append(f"if ({best} == -INFINITY) return {interface.words['P']}_ALL_FORBIDDEN;")
    lines += decoding(source, action_set)
    spans = [
        np.full(c.values[0].size, float(np.ptp(c.values)) if c.continuous else 0.0)
        for c in action_set.components
    ]
    names = _column_names(policy)
    lists = [
        f"#define {constant}_LABELS {{{', '.join(map(quoted, texts))}}}\n"
        for constant, texts in zip(interface.places("action", names), labels, strict=False)
    ]
    about = "\n/* An action that is text comes out as an index into its list. */\n"
    return Module(
        kind="policy",
        interface=interface,
        source=source,
        public=filled("policy.c", **interface.words, scores=first, body=block(lines)),
        state_names=policy.names,
        action_names=names,
        samples=policy.evidence.states,
        answers=partial(_answers, policy, action_set, _TIE[interface.single]),
        spans=np.concatenate(spans),
        definitions=about + "".join(lists) if lists else "",
    )


def numbered(action_set: ActionSet) -> tuple[ActionSet, list[list[str]]]:
    """Return the actions with indices in the place of text, and each column's texts in order."""
    if np.dtype(action_set.dtype).kind not in "US":
        return action_set, []
    components, labels = [], []
    for component in action_set.components:
        columns = component.values.reshape(len(component.values), -1).T.astype(str).tolist()
        texts = [list(dict.fromkeys(column)) for column in columns]
        indices = [list(map(t.index, column)) for t, column in zip(texts, columns, strict=True)]
        components.append(Component(np.transpose(indices).reshape(component.values.shape)))
        labels += texts
    return replace(action_set, components=tuple(components), dtype="<i8"), labels


def _column_names(policy: KernelLaw) -> list[str]:
    names, count = list(policy.action_names), int(np.prod(policy.action_set.shape))
    return names if len(names) == count else [f"{names[0]}_{i}" for i in range(count)]


def _highest(source: Source) -> str:
    return source.function("highest", filled("highest.c"))


def decoding(source: Source, action_set: ActionSet) -> Iterator[str]:
    """Yield the lines that do what `ActionSet.decode` does."""
    column, dtype = 0, np.dtype(action_set.dtype)
    for component, span in zip(action_set.components, action_set.spans, strict=True):
        values = component.values.astype(dtype).reshape(len(component.values), -1)
        if dtype.kind in "iu" and np.abs(values).max() > 2 ** (24 if source.single else 53):
            raise InputError(
                f"The action {np.abs(values).max()} is too large to be exact in this precision. "
                "Export in double precision, or number the actions from 0."
            )
        if component.continuous:
            yield from _scaling(source, component, dtype, f"scores[{span.start}]", column)
        else:
            table, size = source.table("choices", values.astype(float)), values.shape[1]
            best = f"{_highest(source)}(scores + {span.start}, {component.width})"
            yield f"const int choice_{column} = {best};"
            for j in range(size):
                yield f"action[{column + j}] = {table}[choice_{column} * {size} + {j}];"
        column += values.shape[1]


def _scaling(
    source: Source, component: Component, dtype: np.dtype, score: str, column: int
) -> Iterator[str]:
    ends, f = component.values[[0, -1]].astype(float), source.suffix
    low, high = (literal(end, source.single) for end in ends)
    half, middle = (literal(x, source.single) for x in (np.ptp(ends) / 2, ends.mean()))
    action = f"action[{column}]"
    yield f"{action} = fmin{f}(fmax{f}({score} * {half} + {middle}, {low}), {high});"
    if component.values.dtype.kind == "i":
        yield f"{action} = floor{f}({action} + 0.5{f});"
    elif dtype == np.float32:
        yield f"{action} = (float){action};"
    elif dtype == np.float16:
        yield f"const real unit_{column} = exp2{f}(fmax{f}(logb{f}({action}), -14) - 10);"
        yield f"{action} = rint{f}({action} / unit_{column}) * unit_{column};"


def _answers(
    policy: KernelLaw, action_set: ActionSet, tie: float, states: Floats
) -> tuple[Floats, Array]:
    scores = policy.allowed_scores(states, strict=False)
    actions = action_set.decode(scores).reshape(len(states), -1).astype(float)
    sizes = np.abs(scores).max(axis=1, where=np.isfinite(scores), initial=1e-30)
    for first, stop, continuous in action_set.table:
        if not continuous:
            close = scores[:, first:stop].max(axis=1) - tie * sizes <= scores[:, first:stop].T
            actions[close.sum(axis=0) > 1] = np.nan
    stuck = np.isneginf(scores).all(axis=1)
    actions[stuck] = 0.0
    return actions, np.where(stuck, Status.ALL_FORBIDDEN, Status.OK)
