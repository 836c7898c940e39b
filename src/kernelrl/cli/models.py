"""What the commands take and print for identified models."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelrl.cli.logs import LogOptions, read_log
from kernelrl.errors import InputError

__all__ = ["Loads", "SystemFile", "TimeStep", "log_for_model", "physics"]

SystemFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Fit this system's unknowns, and what its equations miss."),
]
Loads = Annotated[
    str | None,
    typer.Option(
        metavar="NAMES", help="The unknowns that differ from day to day, as in inflow,wind."
    ),
]
TimeStep = Annotated[
    float | None,
    typer.Option(help="The time between rows in the system's unit, if not the clock's."),
]


def log_for_model(model: Any, against: list[str] | None, log_options: LogOptions) -> Any:
    """Return the log on which a model is to be tried, or None for its own held-out rows."""
    from kernelrl.api.models import check_log, reading_for

    if against:
        check_log(against[0])
        roles = {key: value for key, value in reading_for(model).items() if key != "like"}
        return read_log(against, roles | log_options, model)
    if log_options:
        option = next(iter(log_options)).replace("_", "-")
        raise InputError(f"--{option} says how to read a log, but no log was named.")
    return None


def physics(info: Mapping[str, Any]) -> list[str]:
    """Return the lines that tell of a grey-box model's unknowns and corrections."""
    lines = [
        f"{name} = {u['value']:.5g} ± {u['error']:.2g} ({u['kind']}); solve allows for "
        f"{u['range'][0]:.4g} to {u['range'][1]:.4g}."
        for name, u in info["unknowns"].items()
    ]
    corrections = [
        f"The rate of {c['rate']} gains a function of {' and '.join(c['of'])}, typically "
        f"{c['size']:.3g} in size."
        for c in info["corrections"]
    ]
    return [
        *lines,
        *(corrections or ["No correction of the rates earned its place."]),
        *info["notes"],
    ]
