"""What `evaluate` and `report` need to run an agent on a system: options, and the summary."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelrl.cli.console import finish, working
from kernelrl.errors import InputError

if TYPE_CHECKING:
    from kernelrl.models.symbolic.simulation import Simulation
    from kernelrl.models.symbolic.system import System

__all__ = ["Duration", "Starts", "Unknowns", "conditions", "evaluate_on_system", "system_among"]

Starts = Annotated[
    list[str] | None,
    typer.Option(
        "--from",
        metavar="X1,X2,...",
        help="For a controller: a state to start from; may be repeated. By default, random "
        "states that it certifies, or at rest if there are signals.",
    ),
]
Duration = Annotated[
    float | None,
    typer.Option(help="For a controller: how long each run lasts. By default, until well settled."),
]
Unknowns = Annotated[
    list[str] | None,
    typer.Option(
        "--unknown",
        metavar="NAME=VALUE[,VALUE@TIME...]",
        help="On a system: an unknown's true value; may be repeated. By default, each run draws "
        "its own.",
    ),
]


def conditions(
    system: "System",
    starts: list[str] | None,
    log_options: Mapping[str, Any],
    unknowns: list[str] | None,
) -> dict[str, Any]:
    """Return what --from, --signal and --unknown say, as arguments of `evaluate` and `report`."""
    for option in log_options.keys() - {"signal"}:
        raise InputError(f"--{option.replace('_', '-')} says how to read a log, not a system.")
    return {
        "starts": [_state(text, system.state_names) for text in starts] if starts else None,
        "signals": _profiles(log_options.get("signal", ""), "--signal"),
        "unknowns": _profiles(",".join(unknowns or []), "--unknown"),
    }


def _profiles(text: str, option: str) -> Any:
    """Return a CSV file's path, or the text of each name's steps."""
    if not text or Path(text).suffix.lower() == ".csv":
        return text or None
    entries = [entry.partition("=") for entry in re.split(",(?=[^,]*=)", text)]
    profiles = {name.strip(): steps for name, _, steps in entries if steps}
    if len(profiles) < len(entries):
        raise InputError(
            f"On a system, {option} takes one CSV file, or each name once with its steps, as in "
            f"{option} target=0.6,0.9@5; not {text!r}."
        )
    return profiles


def system_among(agent: Any, against: list[str] | None) -> "System | None":
    """Return the system that a command's arguments ask for runs on, if they do."""
    import kernelrl as krl
    from kernelrl.api.evaluate import is_system
    from kernelrl.data.ids import is_id

    if not against:
        return getattr(agent, "system", None)
    if not is_system(against[0]) and (agent.kind != "controller" or is_id(against[0])):
        return None
    if len(against) > 1:
        raise InputError(f"A {agent.kind} is run on one system file, not on {len(against)}.")
    return krl.read_system(against[0])


def evaluate_on_system(agent: Any, system: "System", as_json: bool, **options: Any) -> None:
    """Simulate on a system, which may differ from a controller's own, and print the result."""
    import kernelrl as krl
    from kernelrl.models.symbolic.simulation import divergences

    with working("Simulating") as progress:
        runs = krl.evaluate(agent, system, progress=progress, **options)
    result = _figures(agent, runs) | {"problems": divergences(system, runs)}
    finish(result, "\n".join(_sentences(runs, result)), as_json)


def _figures(agent: Any, runs: "Simulation") -> dict[str, Any]:
    system, starts, own = runs.system, runs.states[:, 0], getattr(agent, "system", None)
    certifies = own is not None and own.plain and own.state_names == system.state_names
    return {
        "runs": len(starts),
        "duration": runs.times[-1],
        "cost": _plain(runs.cost),
        "violation": _plain(runs.violation),
        "violating_runs": (runs.violations > 1e-9).sum(),
        "infeasible_runs": (runs.infeasible > 0).sum(),
        "alarms": {status: (counts > 0).sum() for status, counts in runs.alarms.items()},
        "certified_starts": agent.certifies(starts).sum() if certifies else None,
        "reached": runs.reached.sum() if system.has_goal else None,
        "responses": {name: response.figures() for name, response in runs.responses.items()},
        "costs": list(map(_plain, runs.costs)),
        "starts": starts,
        "unknowns": dict(zip(system.unknown_names, runs.unknowns[:, 0].T, strict=True)),
    }


def _sentences(runs: "Simulation", result: dict[str, Any]) -> list[str]:
    system, count = runs.system, result["runs"]
    lines = [f"Mean cost {runs.cost:.5g} in {count} runs of duration {runs.times[-1]:.4g}."]
    if system.equations.discrete:
        lines.append("They were on its identified model. Name a log for an estimate of its value.")
    if result["problems"]:
        lines = ["There is no mean cost.", *result["problems"]]
    elif not system.plain:
        lines += map(str, runs.responses.values())
    if system.has_goal:
        lines.append(f"{result['reached']} reached the goal.")
    alarms = dict(result["alarms"])
    if system.constraints:
        worst = f", by up to {runs.violation:.3g}" if result["violating_runs"] else ""
        lines.append(f"{result['violating_runs']} broke a constraint{worst}.")
        if result["certified_starts"] is not None:
            lines[-1] += (
                f" {result['certified_starts']} began in certified states, and the filter was "
                f"infeasible in {alarms.pop('infeasible', 0)}."
            )
    return lines + [f"The status was {status!r} at times in {n}." for status, n in alarms.items()]


def _state(text: str, names: list[str]) -> list[float]:
    try:
        return [float(part) for part, _ in zip(text.split(","), names, strict=True)]
    except ValueError:
        raise InputError(f"--from takes numbers for {','.join(names)}, not {text!r}.") from None


def _plain(number: float) -> float | None:
    """JSON has no infinity."""
    return float(number) if abs(number) < float("inf") else None
