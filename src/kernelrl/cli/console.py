"""What all commands share: common options, progress on standard error, and the result."""

import json
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer

__all__ = ["Discount", "Force", "Json", "Output", "Seed", "finish", "note", "working"]

Output = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]
Force = Annotated[
    bool, typer.Option("--force", help="Replace the output even if it is not kernelrl's own.")
]
Seed = Annotated[int, typer.Option(min=0, help="The same seed repeats the result.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Discount = Annotated[float, typer.Option(help="The weight of the next step's value, below 1.")]


def note(text: str) -> None:
    """Tell the user something on standard error."""
    print(text, file=sys.stderr)


@contextmanager
def working(title: str) -> Iterator[Callable[[float], None]]:
    """Show a progress bar, and yield a function that takes the fraction done.

    Inside it, compiling is announced and warnings are printed as plain lines.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    from kernelrl.compute.jit import on_compile

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    announce = cache(lambda: note("Compiling for this machine; later runs start at once."))
    with bar, on_compile(announce), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        task = bar.add_task(title, total=None)
        yield lambda fraction: bar.update(task, completed=fraction, total=1.0)


def finish(result: Mapping[str, Any], text: str, as_json: bool, status: int | None = None) -> None:
    """Print the result on standard output, as JSON or for people.

    A result that has "problems" ends the command with exit status 1, unless `status` is given.
    """
    print(json.dumps(result, default=lambda value: value.tolist()) if as_json else text)
    if status := int(bool(result.get("problems"))) if status is None else status:
        raise typer.Exit(status)
