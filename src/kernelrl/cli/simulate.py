"""`kernelrl evaluate CONTROLLER SYSTEM`: run a controller on a system, and report on it."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelrl.cli.console import finish, working
from kernelrl.errors import InputError

if TYPE_CHECKING:
    from kernelrl.agents.controller import Controller

__all__ = ["Duration", "Starts", "evaluate_controller"]

MAX_EPISODES = 10_000

Starts = Annotated[
    list[str] | None,
    typer.Option(
        "--from",
        metavar="X1,X2,...",
        help="For a controller: a state to start from; may be repeated. By default, random "
        "states that it certifies.",
    ),
]
Duration = Annotated[
    float | None,
    typer.Option(help="For a controller: how long each run lasts. By default, until well settled."),
]


def evaluate_controller(
    controller: "Controller",
    source: str | None,
    starts: list[str] | None,
    episodes: int,
    duration: float | None,
    seed: int,
    as_json: bool,
) -> None:
    """Simulate on the system in a file, which may differ from the controller's own, or on that."""
    import numpy as np

    import kernelrl as krl
    from kernelrl.models.symbolic.simulation import divergences

    with working("Simulating"):
        system = controller.system if source is None else krl.read_system(source)
        if starts:
            states = np.array([_state(text, controller.system.state_names) for text in starts])
        else:
            states = _random_starts(controller, episodes, seed)
        duration = 3 * controller.info["duration"] if duration is None else duration
        runs = krl.simulate(system, controller, states, duration, seed=seed)
    problems = divergences(system, runs)
    result: dict[str, Any] = {
        "runs": len(states),
        "duration": runs.times[-1],
        "cost": _plain(runs.cost),
        "violation": _plain(runs.violation),
        "violating_runs": (runs.violations > 1e-9).sum(),
        "infeasible_runs": (runs.infeasible > 0).sum(),
        "certified_starts": controller.certifies(states).sum(),
        "reached": runs.reached.sum() if system.has_goal else None,
        "costs": list(map(_plain, runs.costs)),
        "starts": states,
        "problems": problems,
    }
    lines = [f"Mean cost {runs.cost:.5g} in {len(states)} runs of duration {runs.times[-1]:.4g}."]
    if problems:
        lines = ["There is no mean cost.", *problems]
    if system.has_goal:
        lines.append(f"{result['reached']} reached the goal.")
    if system.constraints:
        worst = f", by up to {runs.violation:.3g}" if result["violating_runs"] else ""
        lines.append(
            f"{result['violating_runs']} broke a constraint{worst}. {result['certified_starts']} "
            f"began in certified states, and the filter was infeasible in "
            f"{result['infeasible_runs']}."
        )
    finish(result, "\n".join(lines), as_json)


def _random_starts(controller: "Controller", count: int, seed: int) -> Any:
    """Return allowed states, those first that are certified and short of the goal."""
    from kernelrl.checks import as_count
    from kernelrl.safety.selection import allowed_states

    if as_count(count, "episodes") > MAX_EPISODES:
        raise InputError(f"--episodes may be at most {MAX_EPISODES:,}; repeat with other seeds.")
    states = allowed_states(controller.system, 20 * count, as_count(seed, "seed", 0))
    unfit = controller.system.at_goal(states) | ~controller.certifies(states)
    return states[unfit.argsort(kind="stable")[:count]]


def _state(text: str, names: list[str]) -> list[float]:
    try:
        return [float(part) for part, _ in zip(text.split(","), names, strict=True)]
    except ValueError:
        raise InputError(f"--from takes numbers for {','.join(names)}, not {text!r}.") from None


def _plain(number: float) -> float | None:
    """JSON has no infinity."""
    return float(number) if abs(number) < float("inf") else None
