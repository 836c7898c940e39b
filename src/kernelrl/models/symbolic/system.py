"""A controlled stochastic differential equation with a cost and limits.

    dx = f(x, u, s, θ, t) dt + η dw          y = c(x, s, θ, t) + noise

The signals s are given at run time, and the unknowns θ are not. The task is to minimise the
expected integral of exp(-discount_rate t) times the cost rate, up to the goal or the horizon and
with a final cost there, with every barrier h_j >= 0 and u within its actuator's limits. In a
`plain` system f = f(x) + g(x) u, and the cost rate is Q(x) + r(x)·u + u·M(x) u / 2.
"""

import tomllib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.archive import PathLike
from kernelrl.checks import Array, Floats, as_floats, as_queries, same_length
from kernelrl.errors import InputError
from kernelrl.models.symbolic.calculus import along, degree, depends, jacobian
from kernelrl.models.symbolic.definition import Equations
from kernelrl.models.symbolic.native import Native, compile_terms
from kernelrl.models.symbolic.parsing import define
from kernelrl.models.symbolic.soundness import check_soundness
from kernelrl.models.symbolic.structure import extensions, is_affine, with_constants
from kernelrl.models.symbolic.tables import check_keys
from kernelrl.models.symbolic.terms import Term, dot, substitute

__all__ = ["System", "as_plain_system", "as_system", "read_system"]

MAX_FILE = 1_000_000


class System:
    """Equations of motion, a cost and limits. The arguments are the keys of a system file.

    Args:
        states: for each name, a table with `range`, `rate` and optionally `periodic` and `noise`.
        controls: for each name, a table with `range`, or with `values` and optionally `dwell`; and
            optionally `slew` and `delay`. A bare pair stands for a table with only a range.
        cost: the cost rate. It may use `previous(control)`.
        sample_time: how long each control is held.
        discount_rate: how fast, per unit of time, future costs lose weight.
        constraints: inequalities in anything but the controls.
        parameters: named constants or formulas, each of which may use those before it.
        goal: a condition that ends the task.
        dynamics: a function (x, u) -> rates, in place of every state's `rate`. Further arguments
            are taken by name.
        signals: for each quantity that is given at run time, its `range`.
        unknowns: for each constant that is not measured, its `range`.
        sensors: for each name, a table with `reading` and optionally `noise`. Without any, every
            state is read exactly.
        horizon: when the task ends. Formulas may then use `time`.
        final_cost: what is paid at the horizon or the goal.

    A formula is a number, text, a SymPy expression, or a function that uses NumPy. A function's
    arguments are either names that a formula may use, or the two vectors x and u.
    Methods take one state (d,) or many (n, d), and answer in kind. If a formula needs more than
    states and controls, `fixed` supplies the rest.
    """

    def __init__(
        self,
        states: Mapping[str, Any],
        controls: Mapping[str, Any],
        cost: Any,
        *,
        sample_time: float | str,
        discount_rate: float | str = 0.0,
        constraints: Sequence[Any] = (),
        parameters: Mapping[str, Any] | None = None,
        goal: Any = None,
        dynamics: Callable[..., Any] | None = None,
        signals: Mapping[str, Any] | None = None,
        unknowns: Mapping[str, Any] | None = None,
        sensors: Mapping[str, Any] | None = None,
        horizon: float | str | None = None,
        final_cost: Any = None,
    ) -> None:
        given = {"states": states, "controls": controls, "signals": signals, "unknowns": unknowns}
        model = {"parameters": parameters, "dynamics": dynamics, "sensors": sensors}
        task = {"cost": cost, "final_cost": final_cost, "constraints": constraints, "goal": goal}
        times = {"sample_time": sample_time, "discount_rate": discount_rate, "horizon": horizon}
        self._adopt(define({**given, **model, **task, **times}))
        check_soundness(self)
        self._adopt(self.equations.with_floored_roots())

    def _adopt(self, equations: Equations) -> None:
        self.equations, d = equations, len(equations.x)
        self.state_names: list[str] = [variable.value for variable in equations.x]
        self.control_names: list[str] = [variable.value for variable in equations.u]
        self.signal_names: list[str] = [variable.value for variable in equations.signals]
        self.unknown_names: list[str] = [variable.value for variable in equations.unknowns]
        self.sensor_names: list[str] = [sensor.name for sensor in equations.sensors]
        #: What a controller is given: the sensors, or else the states; then the signals.
        self.reading_names = [*(self.sensor_names or self.state_names), *self.signal_names]
        self.low, self.high = equations.ranges[:d].T.copy()
        self.control_low, self.control_high = equations.ranges[d:].T.copy()
        self.span, self.control_span = self.high - self.low, self.control_high - self.control_low
        #: The period of each state, or 0 where it has none.
        self.periods: Floats = self.span * equations.periodic
        self.discount_rate, self.sample_time = equations.discount_rate, equations.sample_time
        self.horizon = equations.horizon
        #: The constraint behind each barrier; `a <= x <= b` gives two.
        self.constraints = equations.labels
        self.noisy, self.has_goal = bool(equations.noise[0]), bool(equations.goal)
        self._compiled: dict[str, tuple[Native, tuple[int, ...]]] = {}

    def to_json(self) -> dict[str, Any]:
        """Return the system as plain data."""
        return self.equations.to_json()

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """Return the system that `to_json` gave."""
        return cls.of(Equations.from_json(saved))

    @classmethod
    def of(cls, equations: Equations) -> Self:
        """Return the system of equations that have been checked already."""
        system = cls.__new__(cls)
        system._adopt(equations)
        return system

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_json, (self.to_json(),)

    def __repr__(self) -> str:
        return f"System(states={self.state_names}, controls={self.control_names})"

    @property
    def extensions(self) -> list[str]:
        """What keeps the system from being `plain`, in words."""
        return extensions(self.equations)

    @cached_property
    def plain(self) -> bool:
        """Whether the control-affine solvers and `SafetyFilter` serve it as it is."""
        return not self.extensions

    def fixed(self, values: Mapping[str, float]) -> Self:
        """Return the system in which some signals or unknowns are these constants.

        The names "time" and "previous(CONTROL)" may be given too.
        """
        return self.of(with_constants(self.equations, values))

    def rates(self, states: ArrayLike, controls: ArrayLike) -> Floats:
        """Return the time derivatives, or for a discrete system the next states, (n, d)."""
        return self._evaluate("rates", lambda e: e.rates, states, controls)

    def drift(self, states: ArrayLike) -> Floats:
        """Return f, (n, d)."""
        return self._evaluate("f", lambda _: self._unforced(self._affine_rates()), states)

    def control_matrix(self, states: ArrayLike) -> Floats:
        """Return g, (n, d, m)."""
        return self._evaluate("g", lambda e: jacobian(self._affine_rates(), e.u), states)

    def diffusion(self, states: ArrayLike) -> Floats:
        """Return η, (n, d, Wiener processes)."""
        return self._evaluate("η", lambda e: e.noise, states)

    def covariance(self, states: ArrayLike) -> Floats:
        """Return η ηᵀ, (n, d, d)."""
        return self._evaluate(
            "A", lambda e: [[dot(a, b) for a in e.noise] for b in e.noise], states
        )

    def cost(self, states: ArrayLike, controls: ArrayLike) -> Floats:
        """Return the cost rate, (n,)."""
        return self._evaluate("cost", lambda e: e.cost, states, controls)

    def cost_terms(self, states: ArrayLike) -> tuple[Floats, Floats, Floats]:
        """Return Q (n,), r (n, m) and M (n, m, m)."""
        if "Q" not in self._compiled and degree(self.equations.cost, self.equations.u) > 2:
            raise InputError("The cost is not quadratic in the controls, so it has no Q, r and M.")
        return (
            self._evaluate("Q", lambda e: self._unforced([e.cost])[0], states),
            self._evaluate("r", lambda e: self._unforced(jacobian([e.cost], e.u)[0]), states),
            self._evaluate("M", lambda e: jacobian(jacobian([e.cost], e.u)[0], e.u), states),
        )

    def greedy(self, states: ArrayLike, gradients: ArrayLike) -> tuple[Floats, Floats]:
        """Return the unlimited controls that minimise u·M u / 2 + (r + gᵀ∇V)·u, and that M.

        Where a control costs next to nothing, M gets a ridge that keeps the control finite.
        """
        _, r, M = self.cost_terms(states)
        slopes = as_floats(gradients, "gradients")
        if slopes.shape != np.shape(states):
            raise InputError(f"gradients must have shape {np.shape(states)}, not {slopes.shape}.")
        pull = r + np.einsum("...ij,...i->...j", self.control_matrix(states), slopes)
        scale = np.abs(pull * self.control_span).sum(axis=-1)[..., None, None] + 1e-100
        ridge = 1e-6 * scale * np.diag(self.control_span**-2.0)
        M = np.where(np.linalg.eigvalsh(M - ridge)[..., :1, None] > 0, M, M + ridge)
        return -np.linalg.solve(M, pull[..., None])[..., 0], M

    def barriers(self, states: ArrayLike) -> Floats:
        """Return h, (n, barriers), which is at least 0 where the constraints hold."""
        return self._evaluate("h", lambda e: e.barriers, states)

    def barrier_gradients(self, states: ArrayLike) -> Floats:
        """Return the derivatives of h, (n, barriers, d)."""
        return self._evaluate("dh", lambda e: jacobian(e.barriers, e.x), states)

    def allows(self, states: ArrayLike) -> Any:
        """Return whether every constraint holds, (n,)."""
        return (self.barriers(states) >= 0).all(axis=-1)

    def goal_margins(self, states: ArrayLike) -> Floats:
        """Return a column that is at least 0 at the goal, (n, 1); or (n, 0) if there is none."""
        return self._evaluate("goal", lambda e: e.goal, states)

    def at_goal(self, states: ArrayLike) -> Any:
        """Return whether the goal condition holds, (n,)."""
        return (self.goal_margins(states) >= 0).any(axis=-1)

    @cached_property
    def relative_degrees(self) -> list[int | None]:
        """How often each barrier is differentiated before a control appears; None for never."""
        return [len(self.derivatives(h)) - 1 or None for h in self.equations.barriers]

    def derivatives(self, output: Term) -> list[Term]:
        """Return a term and its time derivatives up to the first with a control, if one has."""
        e, chain = self.equations, [output]
        for _ in e.x:
            chain += along(chain[-1:], e.x, e.rates)
            if degree(chain[-1], e.u):
                return chain
        return [output]

    def affecting(self, terms: Sequence[Term]) -> Array:
        """Return which states can ever affect these terms, at once or through other states."""
        e = self.equations
        found = np.array(depends(terms, e.x))
        for _ in e.x:
            used = [term for i in np.flatnonzero(found) for term in (e.rates[i], *e.noise[i])]
            found |= depends(used, e.x)
        return found

    def wrap(self, states: Floats) -> Floats:
        """Return the states with every periodic one brought into its range."""
        return states - self.periods * np.floor((states - self.low) / self.span)

    def difference(self, states: Floats, others: Floats) -> Floats:
        """Return states - others, the short way round where a state is periodic."""
        gap = states - others
        return gap - self.periods * np.rint(gap / self.span)

    def sample(self, count: int, seed: int | np.random.Generator = 0) -> Floats:
        """Return states drawn uniformly from the ranges."""
        return np.random.default_rng(seed).uniform(self.low, self.high, (count, len(self.low)))

    def sample_controls(self, count: int, seed: int | np.random.Generator = 0) -> Floats:
        """Return controls drawn uniformly from their ranges or values."""
        rng, shape = np.random.default_rng(seed), (count, len(self.control_low))
        controls = rng.uniform(self.control_low, self.control_high, shape)
        for j, actuator in enumerate(self.equations.actuators):
            if actuator.values:
                controls[:, j] = rng.choice(actuator.values, count)
        return controls

    def describe(self, state: Floats) -> str:
        """Return a state as text with its names."""
        return ", ".join(f"{n} = {x:.4g}" for n, x in zip(self.state_names, state, strict=True))

    def _affine_rates(self) -> list[Term]:
        if not is_affine(self.equations):
            raise InputError("The rates are not affine in the controls, so they have no f and g.")
        return self.equations.rates

    def _unforced(self, terms: list[Term]) -> list[Term]:
        return substitute(terms, dict.fromkeys(self.equations.u, 0))

    def _evaluate(
        self,
        name: str,
        build: Callable[[Equations], Any],
        states: ArrayLike,
        controls: ArrayLike | None = None,
    ) -> Floats:
        e = self.equations
        rows, single = as_queries(states, len(e.x))
        blocks = [rows]
        if controls is not None:
            blocks.append(as_queries(controls, len(e.u), "controls")[0])
            same_length(states=rows, controls=blocks[1])
        if name not in self._compiled:
            terms = np.array(build(e), object)
            inputs = e.x if controls is None else [*e.x, *e.u]
            others = e.variables[len(inputs) :]
            used = depends(list(terms.flat), others)
            if needed := [v.value for v, flag in zip(others, used, strict=True) if flag]:
                raise InputError(
                    f"This formula needs the value of {' and '.join(needed)}. Use the system that "
                    f"fixed({{{needed[0]!r}: ...}}) returns."
                )
            self._compiled[name] = compile_terms(inputs, list(terms.flat)), terms.shape
        native, shape = self._compiled[name]
        values = native(*blocks).reshape(len(rows), *shape)
        return values[0] if single else values


def read_system(path: PathLike) -> System:
    """Read a system from a TOML file. Nothing in the file is executed."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE + 1)
        tables = tomllib.loads(text) if len(text) <= MAX_FILE else None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a TOML file: {error}.") from None
    if tables is None:
        raise InputError(
            f"{path} is too long for a system file, which has at most {MAX_FILE:,} characters. "
            "For a log of decisions, use fit."
        )
    required = ["states", "controls", "cost", "sample_time"]
    optional = ["discount_rate", "constraints", "parameters", "goal", "horizon", "final_cost"]
    check_keys(tables, str(path), required, [*optional, "signals", "unknowns", "sensors"])
    try:
        return System(**tables)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def as_system(source: System | PathLike) -> System:
    """Return a system, reading it first if a path is given."""
    if isinstance(source, System):
        return source
    if not isinstance(source, str | Path):
        raise InputError(f"A System or the path of a system file is needed, not {source!r}.")
    return read_system(source)


def as_plain_system(source: System | PathLike, user: str) -> System:
    """Return a system as `as_system` does, but refuse in `user`'s name one that is not plain."""
    system = as_system(source)
    if not system.plain:
        raise InputError(
            f"{user} cannot serve a system that has {', '.join(system.extensions)}. solve can; "
            "and system.fixed(...) makes signals and unknowns constant."
        )
    return system
