"""`kernelrl identify`: from a log to a saved model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelrl.cli.console import Force, Json, Output, Seed, finish, note, working
from kernelrl.cli.logs import LogOptions, Logs, takes_log_options
from kernelrl.cli.models import Loads, SystemFile, TimeStep, physics

__all__ = ["identify"]

DryRun = Annotated[bool, typer.Option("--dry-run", help="Print how the log is read, and stop.")]


@takes_log_options
def identify(
    logs: Logs,
    output: Output = Path("model.krl"),
    system: SystemFile = None,
    loads: Loads = None,
    time_step: TimeStep = None,
    seed: Seed = 0,
    dry_run: DryRun = False,
    force: Force = False,
    as_json: Json = False,
    *,
    log_options: LogOptions,
) -> None:
    """Identify a model of a plant from its log.

    The state's columns are the sensors, and no reward is needed. A model with problems is
    saved too, with warnings and exit status 1. With --system, columns are matched by name, and
    solve takes the model.
    """
    import kernelrl as krl
    from kernelrl.api.identify import log_options_for
    from kernelrl.data.logs.sources import expand
    from kernelrl.data.logs.summary import describe
    from kernelrl.outputs import check_output

    if not dry_run:
        check_output(output, "model", force, [*expand(logs), *([system] if system else [])])
    with working("Reading"):
        if plant := system and krl.read_system(system):
            log_options = log_options_for(plant, logs, log_options)
        data = krl.read_transitions(logs, verbose=False, **log_options)
    if dry_run:
        finish({"transitions": len(data), "reading": data.reading}, describe(data), as_json)
        return
    note(describe(data))
    with working("Identifying") as progress:
        model = krl.identify(
            data, seed, system=plant, loads=loads, time_step=time_step, progress=progress
        )
    model.save(output, force=force)
    found = physics(model.info) if system else _structure(model.info)
    lines = [f"Saved the model to {output}.", *found, "", *_errors(model.info)]
    finish({"output": str(output)} | model.info, "\n".join(lines), as_json)


def _structure(info: Mapping[str, Any]) -> list[str]:
    shape = f"{info['rank']} nonlinear function(s)" if info["rank"] else "no nonlinearity"
    loop = "closed" if info["closed_loop"] else "open"
    lines = [f"It has order {info['order']} and {shape}. The log is {loop}-loop."]
    lines += [
        f"{name}: a dead time of {delay} row(s); its step response is known to "
        f"{min(info['uncertainty'][name], 9.99):.0%}."
        for name, delay in info["delays"].items()
    ]
    return lines + [
        f"{name} is a set-point, not an input of the plant." for name in info["setpoints"]
    ]


def _errors(info: Mapping[str, Any]) -> list[str]:
    errors = info["held_out"]
    table = {key: errors[key] for key in ("model", "linear", "spread")} | {
        "one step": info["noise"]
    }
    width = max(map(len, info["noise"]))
    lines = [
        f"Root-mean-square error of held-out free runs, up to {errors['horizon']:,} rows long:",
        " " * width + "".join(f"{title:>11}" for title in table),
    ]
    return lines + [
        f"{name:{width}}" + "".join(f"{column[name]:11.3g}" for column in table.values())
        for name in info["noise"]
    ]
