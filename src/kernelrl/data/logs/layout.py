"""Decide which columns play which role, from the options and a table's first rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

from kernelrl.data.logs import cells
from kernelrl.data.logs.clocks import clock_fields
from kernelrl.data.logs.formulas import Formula, compared_with_text, refuse_late
from kernelrl.data.logs.names import find, key, listed, locate, quoted, rename
from kernelrl.data.logs.options import FLAGS, Options, option
from kernelrl.data.logs.roles import FORMULAS, MARKS, with_roles
from kernelrl.data.logs.rows import Field
from kernelrl.data.logs.tables import Table
from kernelrl.errors import InputError, suggestion
from kernelrl.expressions import CONSTANTS, Expression

__all__ = ["Layout", "decide"]

T = TypeVar("T")

_MAX_WIDTH = 256


@dataclasses.dataclass(frozen=True)
class Layout:
    """How to read a log. `options` has every role filled in; `given` lists those the user set."""

    options: Options
    given: frozenset[str]
    state: dict[str, Field]
    next_state: list[Field]
    action: dict[str, Field]
    signals: dict[str, Field]
    formulas: dict[str, Formula]
    marks: dict[str, list[Field]]
    lags: dict[str, tuple[Field, int]]
    findings: dict[str, Any] = dataclasses.field(default_factory=dict)

    def settle(self, question: str, answer: T) -> T:
        """Return the answer that the first rows to meet this question gave."""
        return self.findings.setdefault(question, answer)

    def fields(self) -> list[Field]:
        """Return all that must be read, the state first."""
        groups = [self.state.values(), self.next_state, self.action.values(), *self.marks.values()]
        groups += [self.signals.values(), *(formula.fields for formula in self.formulas.values())]
        groups.append([field for field, _ in self.lags.values()])
        return list(dict.fromkeys(field for group in groups for field in group))

    @property
    def width(self) -> int:
        """How many values a row takes in memory."""
        return len(self.fields()) + len(self.lags)

    @property
    def logs_rewards(self) -> bool:
        """Whether the reward is a column of its own, as opposed to being worked out of readings."""
        reward = self.formulas["reward"]
        return reward.bare and not set(reward.now.values()) & set(self.state.values())

    @property
    def reward_formula(self) -> str | None:
        """The reward in the names of the state, the action and the signals, if they settle it."""
        reward = self.formulas["reward"]
        spelt = {f: quoted(n) for n, f in (self.signals | self.action | self.state).items()}
        if not (reward.later or reward.earlier):
            following = zip(self.next_state, self.state, strict=False)
            spelt |= {field: f"next({quoted(name)})" for field, name in following}
        if self.options.get("reward_shift") or not spelt.keys() >= set(reward.fields):
            return None
        names = {n: spelt[f] for n, f in (reward.now | reward.later | reward.earlier).items()}
        return rename(reward.expression.text, names.get) if self.options["reward"] else None

    def length(self, table: Table) -> int:
        """Return roughly how many rows a table has."""
        return table.length(self.fields()[0].column)


def decide(table: Table, given: Options) -> Layout:
    """Return the layout of a table. Roles that are not `given` are recognised by name."""
    try:
        return _Decision(table, with_roles(table, given)).layout(frozenset(given))
    except InputError as error:
        if str(error).startswith(table.name):
            raise
        raise InputError(f"{table.name}: {error}\nColumns: {listed(table.columns)}.") from None


class _Decision:
    """Turns the names in the options into fields."""

    def __init__(self, table: Table, options: Options) -> None:
        self.table, self.options = table, options
        self.known: dict[str, Field] = {}
        if "decimal" not in options:
            roles = "state", "action", "signal", *FORMULAS
            texts = [key(str(options.get(role, ""))) for role in roles]
            used = [c for c in table.columns if any(key(c) in text for text in texts)]
            unique = [column for column in used if table.columns.count(column) == 1]
            options["decimal"] = cells.decimal_mark(c for u in unique for c in table.sample(u))

    def layout(self, given: frozenset[str]) -> Layout:
        options = self.options
        state, action = self._fields("state"), self._action()
        if "names" in options:
            if len(set(options["names"])) != len(state) or len(options["names"]) != len(state):
                raise InputError(f"names needs a different name for each of {listed(list(state))}.")
            state = dict(zip(options["names"], state.values(), strict=True))
        if both := [name for name, field in action.items() if field in state.values()]:
            raise InputError(
                f"{both[0]!r} is both state and action. To make the previous action a part of the "
                f"state, use {option('lags')}."
            )
        following = list(self._fields("next_state").values())
        if following and len(following) != len(state):
            raise InputError(
                f"the state has {len(state)} numbers, the next state {len(following)}."
            )
        signals = self._fields("signal") if options.get("signal") else {}
        if both := [n for n, field in signals.items() if field in (action | state).values()]:
            raise InputError(f"{both[0]!r} is a signal, and also a state or an action.")
        self.known = signals | action | state
        formulas = {role: self._formula(role) for role in FORMULAS if options.get(role)}
        formulas.setdefault("reward", Formula(Expression("0"), {}, {}, {}))
        marks = {role: self._marks(role) for role in MARKS}
        if "max_gap" in options and not marks["time"] + marks["step"]:
            raise InputError(f"max_gap needs a clock; name its column with {option('time')}.")
        layout = Layout(
            options, given, state, following, action, signals, formulas, marks, self._lags(state)
        )
        _check_timing(layout)
        return layout

    def _column(self, name: str, role: str) -> str:
        column = find(name, self.table.columns)
        if column is None:
            hint = suggestion(name, [*self.table.columns, *self.known])
            raise InputError(f"{role} names {name!r}, but there is no such column.{hint}")
        return column

    def _parts(self, name: str, role: str) -> dict[str, Field]:
        """Return the numbers that a name stands for: a column, a vector, or obs_2 within one."""
        column, at = locate(name, self.table.columns) or (self._column(name, role), None)
        width = self.table.width(column, self.options["decimal"])
        if width > _MAX_WIDTH:
            raise InputError(
                f"{column!r} holds {width:,} numbers a row, like an image, and the limit is "
                f"{_MAX_WIDTH}. Reduce them to a few features first."
            )
        if at is not None and width:
            if at >= width:
                raise InputError(f"{role} names {name!r}, but {column!r} has {width} number(s).")
            return {name.replace("[", "_").rstrip("]"): Field(column, at=at, width=width)}
        column = self._column(name, role)
        if width <= 1:
            return {name: Field(column, width=width)}
        return {f"{name}_{i}": Field(column, at=i, width=width) for i in range(width)}

    def _fields(self, role: str) -> dict[str, Field]:
        names = self.options[role]
        if len(names) > 1 and (whole := self._with_commas(names)):
            names = [whole]
        pairs = [pair for name in names for pair in self._parts(name, role).items()]
        if role != "next_state" and len({field for _, field in pairs}) < len(pairs):
            raise InputError(f"{role} names a column twice: {listed(names)}.")
        return dict(pairs)

    def _with_commas(self, names: Sequence[str]) -> str | None:
        """Return the column whose own name has the commas at which an option was split."""
        return find(",".join(names), [column for column in self.table.columns if "," in column])

    def _action(self) -> dict[str, Field]:
        fields = self._fields("action")
        words = [n for n, f in fields.items() if cells.are_labels(self.table.sample(f.column))]
        if not self.options.get("labels", bool(words)):
            return fields
        if len(self.options["action"]) > 1:
            raise InputError("an action that is text must be one column; join them into one.")
        name = self.options["action"][0]
        return {name: Field(self._column(name, "action"), "label")}

    def _marks(self, role: str) -> list[Field]:
        names = self.options.get(role) or []
        if role in ("step", "time") and names:
            return clock_fields(self.table, str(names))
        return [Field(self._column(name, role), "label") for name in names]

    def _single(self, name: str, role: str) -> Field:
        alias = find(name, list(self.known)) if name not in self.known else name
        if alias and (name not in self.table.columns or self.known[alias].column == name):
            return self.known[alias]
        parts = self._parts(name, role)
        if len(parts) > 1:
            raise InputError(f"{role} needs one number, but {name!r} holds {listed(list(parts))}.")
        return next(iter(parts.values()))

    def _formula(self, role: str) -> Formula:
        text = self.options[role]
        named = text.casefold() in map(str.casefold, self.table.columns)
        if named and "`" not in text and not cells.is_numeric(text):
            text = f"`{text}`"
        expression = Expression(
            rename(text, lambda name: f"`{name}`" if "[" in name else None), role
        )
        worded = compared_with_text(expression)

        def fields(kind: str) -> dict[str, Field]:
            names = [n for n in expression.names(kind) if n not in CONSTANTS or self._has(n)]
            return {
                n: Field(self._column(n, role), "label") if n in worded else self._single(n, role)
                for n in names
            }

        formula = Formula(expression, fields("name"), fields("next"), fields("previous"))
        for name, field in formula.now.items() if formula.bare and role in FLAGS else ():
            if field not in self.known.values() and not field.width:
                formula.now[name] = field._replace(kind="flag")
        for name, field in (formula.now | formula.later | formula.earlier).items():
            if field.kind == "label" and name not in worded:
                raise expression.error(f"{name!r} is text; compare it with a label in quotes.")
        return formula

    def _has(self, name: str) -> bool:
        return name in self.known or name in self.table.columns

    def _lags(self, state: dict[str, Field]) -> dict[str, tuple[Field, int]]:
        counts = self.options.get("lags", 0)
        if not isinstance(counts, dict):
            counts = dict.fromkeys(state, counts)
        lags: dict[str, tuple[Field, int]] = {}
        for name, count in counts.items():
            parts = {name: self.known[name]} if name in self.known else self._parts(name, "lags")
            if any(field.kind == "label" for field in parts.values()):
                raise InputError(f"lags: {name!r} is text, and a state holds only numbers.")
            if len(lags) + count * len(parts) > _MAX_WIDTH:
                raise InputError(
                    f"lags may add at most {_MAX_WIDTH} numbers to the state. Lag fewer columns, "
                    "or resample the log to longer steps."
                )
            for part, field in parts.items():
                lags |= {f"{part}_lag{k}": (field, k) for k in range(1, count + 1)}
        return lags


def _check_timing(layout: Layout) -> None:
    """Refuse expressions that would be read a step early or late."""
    reward = layout.formulas["reward"]
    if layout.options.get("reward_shift") and reward.later:
        raise reward.expression.error("next() with reward_shift looks two rows on; use just one.")
    if "terminated" in layout.formulas:
        timely = {*layout.action.values(), *layout.next_state} - set(layout.state.values())
        refuse_late(layout.formulas["terminated"], layout.state.values(), timely)
