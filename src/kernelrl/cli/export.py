"""`kernelrl export`: from a saved policy or controller to C."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kernelrl.cli.console import Force, Json, Seed, finish, working
from kernelrl.errors import InputError

__all__ = ["export"]

Source = Annotated[
    Path | None,
    typer.Option("--output", "-o", help="The .c file to write; by default, FILE's name with .c."),
]
Precision = Annotated[str, typer.Option(metavar="double|single", help="Use doubles or floats.")]
MaxBytes = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Shrink it to this compiled size, such as 32768 or 32K."),
]
Save = Annotated[
    Path | None, typer.Option(help="Also save what was exported, to evaluate it after shrinking.")
]


def export(
    file: Annotated[Path, typer.Argument(help="A saved policy or controller.")],
    output: Source = None,
    precision: Precision = "double",
    max_bytes: MaxBytes = None,
    save: Save = None,
    seed: Seed = 0,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a policy, or a controller with its safety filter, as a C99 file and its header."""
    import kernelrl as krl
    from kernelrl.api.models import refuse_model
    from kernelrl.outputs import check_output

    most = None if max_bytes is None else _bytes(max_bytes)
    agent = refuse_model(krl.load(file))
    source = output or file.with_suffix(".c")
    check_output(source, "export", force, [file])
    check_output(source.with_suffix(".h"), "export", force, [file])
    if save:
        check_output(save, agent.kind, force, [file, source, source.with_suffix(".h")])
    with working("Exporting"):
        written = agent.export(source, precision=precision, max_bytes=most, seed=seed, force=force)
    if save:
        written.exported.save(save, force=force)
    result = {
        "output": str(written.source),
        "header": str(written.header),
        "function": written.function,
        "precision": written.precision,
        "bytes": written.bytes,
        "shrinking": written.shrinking and asdict(written.shrinking),
    }
    finish(result, str(written), as_json)


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,12}) ?([KM]?)(?:I?B)?", text.upper())
    if not match:
        raise InputError(f"--max-bytes takes a size such as 32768, 32K or 1M, not {text!r}.")
    return int(match[1]) * {"": 1, "K": 2**10, "M": 2**20}[match[2]]
