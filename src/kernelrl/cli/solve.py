"""`kernelrl solve`: from a system file to a saved controller."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelrl.cli.console import Force, Json, Output, Seed, finish, working
from kernelrl.errors import InputError

__all__ = ["solve"]

SystemFile = Annotated[
    Path,
    typer.Argument(help="A TOML file of equations, a cost and limits, or a model fitted to one."),
]
Effort = Annotated[float, typer.Option(help="Scales the work: 0.25 is quick, 4 is thorough.")]
Method = Annotated[
    str | None, typer.Option(help="ctgp, ctkf, gptd or dtkf, for that policy iteration alone.")
]
Disturbance = Annotated[
    list[str] | None,
    typer.Option(metavar="STATE=BOUND", help="A bound on an unknown term in a state's rate."),
]


def solve(
    system: SystemFile,
    output: Output = Path("controller.krl"),
    effort: Effort = 1.0,
    method: Method = None,
    disturbance: Disturbance = None,
    seed: Seed = 0,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Find a near-optimal controller that keeps a system's limits.

    A poor controller is saved too, with a warning and exit status 1.
    """
    import kernelrl as krl
    from kernelrl.outputs import check_output

    check_output(output, "controller", force, [system])
    bounds, started = dict(map(_bound, disturbance or [])), time.perf_counter()
    with working("Solving") as progress:
        controller = krl.solve(
            system, seed=seed, effort=effort, method=method, disturbance=bounds, progress=progress
        )
    controller.save(output, force=force)
    result = {"output": str(output), **controller.info, "seconds": time.perf_counter() - started}
    finish(result, _summary(result, bool(controller.system.constraints)), as_json)


def _bound(text: str) -> tuple[str, float]:
    name, _, bound = text.partition("=")
    try:
        return name.strip(), float(bound)
    except ValueError:
        raise InputError(f"--disturbance takes STATE=BOUND, such as v=0.2, not {text!r}.") from None


def _summary(result: Mapping[str, Any], constrained: bool) -> str:
    lines = [f"The controller is {result['verdict']}.", *result["problems"]]
    if result["cost"] is not None:
        price = result["resting_rate"]
        beyond = f", beyond {price:.3g} in each unit of time for resting" * bool(price)
        lines.append(
            f"Its mean cost from {result['runs']} new starts is {result['cost']:.4g}{beyond}."
        )
    if look := result.get("look_ahead"):
        lines.append(
            f"It looks {look['time']:.4g} units of time ahead in {look['stages']} stages, and "
            f"bridges a missing reading for {result['bridge']:.4g}."
        )
    elif result["gap"] is not None:
        lines.append(f"Without noise it is {result['gap']:+.1%} from the best paths found.")
    if result["failing_runs"] and not result["problems"]:
        lines.append(f"{result['failing_runs']:.1%} of the runs did not get where they should.")
    if constrained:
        lines.append(
            f"{result['violating_runs']:.1%} of the runs broke a constraint. The safety filter "
            f"certifies {result['certified']:.1%} of the {'starts' if look else 'allowed states'}."
        )
    return "\n".join([*lines, f"Saved it to {result['output']} after {result['seconds']:.1f} s."])
