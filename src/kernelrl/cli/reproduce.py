"""`kernelrl reproduce`: run one of the papers' experiments, or list them."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kernelrl.cli.console import Force, Json, Seed, finish, note, working

__all__ = ["reproduce"]


def reproduce(
    name: Annotated[str | None, typer.Argument(help="Leave it out for the list.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The plot: .png, .svg or .pdf.  [default: NAME.png]"),
    ] = None,
    samples: Annotated[int | None, typer.Option(help="How many samples each run gets.")] = None,
    runs: Annotated[int | None, typer.Option(help="How many runs to average.")] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Use the paper's samples and runs; it can take hours.")
    ] = False,
    only: Annotated[
        str | None, typer.Option(metavar="paper|defaults", help="Run just one of the two sides.")
    ] = None,
    seed: Seed = 0,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Run a paper's experiment with its algorithm and with our defaults.

    Prints tables with the published figures, and saves a plot.
    """
    if name is None:
        _list(as_json)
        return
    from kernelrl.outputs import check_output
    from kernelrl.reproduce import run
    from kernelrl.reproduce.plots import plot_format

    if output:
        plot_format(output)
    output = output or Path(f"{Path(name).name}.png")
    check_output(output, "plot", force)
    options: dict[str, Any] = {"samples": samples, "runs": runs, "full": full, "only": only}
    with working("Reproducing") as progress:
        result = run(name, seed=seed, progress=progress, **options)
    # The tables come first, so that a plot which cannot be written does not lose them.
    finish(result.to_json() | {"output": str(output)}, str(result), as_json)
    result.plot(output, force=force)
    note(f"Saved the plot to {output}.")


def _list(as_json: bool) -> None:
    from kernelrl.reproduce import EXPERIMENTS

    listing, lines = {}, [f"{'NAME':<14}{'':<33}{'samples x runs':<16}with --full"]
    for name, experiment in EXPERIMENTS.items():
        sizes = {"default": experiment.default, "full": experiment.full}
        listing[name] = {"title": experiment.title} | {k: s._asdict() for k, s in sizes.items()}
        default, full = (f"{size.samples:,} x {size.runs}" for size in sizes.values())
        lines.append(f"{name:<14}{experiment.title:<33}{default:<16}{full}")
    finish(listing, "\n".join(lines), as_json)
