"""The report's plots, on Matplotlib axes; docs/reports.md shows them.

Each function draws on `ax`, or on a new pyplot figure, and returns the axes. `policy` is a
`Policy`, a `Controller`, a fitted KBRL or KBSF, or a saved file. The maps share these options:

    x, y: the states on the axes, by name or position. By default, those that move the action most.
    at: values for the other states, by name. By default, those of a typical state.
    runs: `Transitions` or a `Simulation`, whose first six runs are drawn on top.

A map is faded where the support is below 0.5, and grey where a constraint is broken.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict, Unpack

from matplotlib.axes import Axes

from kernelrl.errors import InputError
from kernelrl.reporting import curves, maps
from kernelrl.reporting.planes import Plane, as_runs
from kernelrl.reporting.subject import as_subject, position

__all__ = [
    "action",
    "feasibility",
    "learning_curve",
    "response",
    "returns",
    "support",
    "trajectories",
    "uncertainty",
    "value",
]


class _View(TypedDict, total=False):
    x: str | int
    y: str | int
    at: Mapping[str, float]


def value(policy: Any, ax: Axes | None = None, *, runs: Any = None, **view: Unpack[_View]) -> Axes:
    """Map a policy's value, or a controller's cost-to-go."""
    return _map(maps.value, policy, ax, runs, view)


def action(
    policy: Any,
    ax: Axes | None = None,
    *,
    name: str | int = 0,
    runs: Any = None,
    **view: Unpack[_View],
) -> Axes:
    """Map the action's component `name`. A controller's is shown before its safety filter."""

    def draw(plane: Plane, ax: Axes) -> None:
        maps.action(plane, ax, position(name, [output.name for output in plane.subject.outputs]))

    return _map(draw, policy, ax, runs, view)


def support(
    policy: Any, ax: Axes | None = None, *, runs: Any = None, **view: Unpack[_View]
) -> Axes:
    """Map the support, with dots for states that the policy was made from."""
    return _map(maps.support, policy, ax, runs, view)


def uncertainty(
    controller: Any, ax: Axes | None = None, *, runs: Any = None, **view: Unpack[_View]
) -> Axes:
    """Map how far a controller's local models disagree on the cost-to-go."""
    return _map(maps.uncertainty, controller, ax, runs, view)


def feasibility(
    controller: Any, ax: Axes | None = None, *, runs: Any = None, **view: Unpack[_View]
) -> Axes:
    """Map where the safety filter leaves the control alone, corrects it, or is infeasible."""
    return _map(maps.feasibility, controller, ax, runs, view)


def learning_curve(policy: Any, ax: Axes | None = None) -> Axes:
    """Plot the returns of `train`'s episodes, or the cost after each stage of `solve`."""
    curves.learning_curve(as_subject(policy), ax := ax or _new_axes())
    return ax


def returns(evaluations: Any, ax: Axes | None = None) -> Axes:
    """Plot the episodes, mean and interval of an `Evaluation`, or of several by name."""
    groups = evaluations if isinstance(evaluations, Mapping) else {"policy": evaluations}
    if not all(hasattr(scores, "interval") for scores in groups.values()):
        raise InputError("returns plots what kernelrl.evaluate returns, or a dictionary of those.")
    curves.returns(groups, ax := ax or _new_axes())
    return ax


def response(runs: Any, name: str | int = 0, ax: Axes | None = None) -> Axes:
    """Plot a quantity of a `Simulation` against its set-point and limits, for the first six runs.

    It may be a tracked output (by default the first), a control, a state or a signal.
    """
    from kernelrl.models.symbolic.simulation import Simulation
    from kernelrl.reporting.traces import draw, traces

    if not isinstance(runs, Simulation):
        raise InputError(f"response plots what simulate returns, not {type(runs).__name__}.")
    found = traces(runs)
    trace = found[position(name, [trace.name for trace in found])]
    chosen = {f"run {i + 1}": i for i in range(len(runs.costs))[:6]}
    draw(trace, runs, chosen, ax := ax or _new_axes())
    return ax


def trajectories(policy: Any, runs: Any, name: str | int, ax: Axes | None = None) -> Axes:
    """Plot a state, an action or a constraint's margin against time, for the first six runs."""
    subject = as_subject(policy)
    index = position(name, curves.series(subject))
    if not (paths := as_runs(subject, runs)):
        raise InputError("trajectories needs runs: Transitions, or a Simulation.")
    curves.trajectories(subject, paths, index, ax := ax or _new_axes())
    return ax


def _map(
    draw: Callable[[Plane, Axes], None], policy: Any, ax: Axes | None, runs: Any, view: _View
) -> Axes:
    subject = as_subject(policy)
    plane, paths = Plane(subject, **view), as_runs(subject, runs)
    draw(plane, ax := ax or _new_axes())
    maps.overlay(plane, ax, paths)
    return ax


def _new_axes() -> Axes:
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]
