"""All that the design of a predictive controller settles, which is what its file holds."""

import math
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.models.symbolic.calculus import depends
from kernelrl.models.symbolic.definition import MAX_DWELL, Equations

__all__ = [
    "MOST_CENTRES",
    "MOST_STAGES",
    "MOST_STEPS",
    "Estimator",
    "LookAhead",
    "Scales",
    "Settings",
    "Terminal",
    "carries_controls",
    "feature_count",
]

MOST_STAGES, MOST_STEPS, MOST_CENTRES, MOST_ITERATIONS = 64, 4096, 4096, 64


@dataclass(frozen=True, eq=False)
class Scales:
    """Typical sizes: of one sample's cost, of each barrier, and what plans keep clear of those.

    `suspicion` is the factor on an exposure at which the backup is run. `lure` (n, n + 1) is L
    in a cost rate |L (x, 1)| that draws plans to a goal which the cost does not show; or empty.
    """

    cost: float
    barriers: Floats
    clearances: Floats
    suspicion: float
    lure: Floats


@dataclass(frozen=True, eq=False)
class Estimator:
    """The observer. The estimate is (unknowns, loads, states); see `Tables` for the arrays.

    Attributes:
        loads: (n, loads), what each undeclared load adds to the rates when it is 1.
        bridge: the samples for which a reading may be missing.
    """

    loads: Floats
    prior: Floats
    prior_covariance: Floats
    noise: Floats
    drift: Floats
    frictions: Floats
    most_boost: float
    bridge: int


@dataclass(frozen=True, eq=False)
class Terminal:
    """The value at the end of the look-ahead; see `Tables` for the arrays.

    Attributes:
        rests: whether there is an optimal equilibrium; `target` is that at middling signals.
        widths: of the kernel along each feature; empty without a kernel value function.
    """

    rests: bool
    target: Floats
    rest_weights: Floats
    costate_bounds: Floats
    hessian: Floats
    widths: Floats
    centres: Floats
    values: Floats
    basin: float


@dataclass(frozen=True, eq=False)
class LookAhead:
    """The grid and the work of one sample; see `Tables`. `stiff` picks the implicit integrator."""

    nodes: Array
    steps: Array
    stiff: bool
    window: int
    rounds: int
    iterations: int
    exact: bool
    explores: bool


@dataclass(frozen=True, eq=False)
class Settings:
    """The four parts of a design."""

    scales: Scales
    estimator: Estimator
    terminal: Terminal
    look_ahead: LookAhead

    def arrays(self) -> dict[str, Array]:
        """Return every field of every part, as in "terminal.target"."""
        parts = {part.name: getattr(self, part.name) for part in fields(self)}
        return {
            f"{name}.{field.name}": np.asarray(getattr(part, field.name))
            for name, part in parts.items()
            for field in fields(part)
        }

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array], e: Equations) -> Self:
        """Undo `arrays`. Loops check no index, so whatever does not fit raises ValueError."""

        def read(name: str, kind: Any) -> Any:
            if not np.isfinite(array := arrays[name].astype(float)).all():
                raise ValueError(f"{name} is not finite")
            if kind in (int, float, bool):
                return kind(array.item())
            return array.astype(np.int64) if kind is Array else array

        parts: dict[str, Any] = {part.name: part.type for part in fields(cls)}
        settings = cls(
            **{
                name: kind(*(read(f"{name}.{field.name}", field.type) for field in fields(kind)))
                for name, kind in parts.items()
            }
        )
        if not (_shapes_fit(settings, e) and _grid_fits(settings.look_ahead, e)):
            raise ValueError("the controller's settings do not fit its system")
        return settings


def carries_controls(e: Equations) -> list[bool]:
    """Return, for each control, whether a slew limit or the cost needs its previous value."""
    pairs = zip(e.actuators, depends([e.cost], e.previous), strict=True)
    return [used or (a.slew < math.inf and not a.values) for a, used in pairs]


def feature_count(e: Equations) -> int:
    """Return the kernel value function's inputs: the states, two for an angle, and the signals."""
    return len(e.x) + sum(e.periodic) + len(e.signals)


def _shapes_fit(settings: Settings, e: Equations) -> bool:
    scales, estimator, terminal = settings.scales, settings.estimator, settings.terminal
    n, m, loads = len(e.x), len(e.u), estimator.loads.shape[-1]
    size, carried = len(e.unknowns) + loads + n, n + m * any(carries_controls(e))
    centres = terminal.values.size
    features = feature_count(e) * bool(centres)
    shapes = [
        ([scales.barriers, scales.clearances], (len(e.barriers),)),
        ([scales.lure], (n * bool(scales.lure.size), n + 1)),
        ([estimator.loads], (n, loads)),
        ([estimator.prior, estimator.drift], (size,)),
        ([estimator.frictions], (size,)),
        ([estimator.prior_covariance, estimator.noise], (size, size)),
        ([terminal.target], (n + m,)),
        ([terminal.rest_weights, terminal.costate_bounds], (n,)),
        ([terminal.hessian], (carried, carried)),
        ([terminal.widths], (features,)),
        ([terminal.centres], (centres, features)),
        ([terminal.values], (centres,)),
    ]
    positive = [scales.cost, terminal.basin, *scales.barriers, *terminal.widths]
    return (
        all(array.shape == shape for arrays, shape in shapes for array in arrays)
        and loads <= n
        and centres <= MOST_CENTRES
        and min(positive) > 0
        and 0 < estimator.bridge < 2**31
    )


def _grid_fits(look: LookAhead, e: Equations) -> bool:
    if look.steps.ndim != 1 or look.nodes.shape != (len(look.steps) + 1,):
        return False
    nodes, lengths = set(look.nodes.tolist()), np.diff(look.nodes)
    lags = {a.delay - min(other.delay for other in e.actuators) for a in e.actuators}
    valued = any(a.values for a in e.actuators)
    return bool(
        0 < len(lengths) <= MOST_STAGES
        and look.nodes[0] == 0
        and look.nodes[-1] < 2**31
        and lengths.min() > 0
        and nodes >= lags | {lag + 1 for lag in lags}
        and 0 < look.steps.min() <= look.steps.max() <= MOST_STEPS
        and (not e.discrete or (look.steps == lengths).all())
        and (0 < look.window <= 8 * MAX_DWELL if valued else look.window == 0)
        and 0 <= look.rounds <= MOST_ITERATIONS
        and 0 < look.iterations <= MOST_ITERATIONS
    )
