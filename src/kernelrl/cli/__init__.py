"""The command line: each command parses its options, calls the public API and prints.

Command modules import the rest of kernelrl inside their functions, so that --help is quick.
"""

import io
import sys

import typer

from kernelrl.cli.evaluate import evaluate
from kernelrl.cli.export import export
from kernelrl.cli.fit import fit
from kernelrl.cli.identify import identify
from kernelrl.cli.report import report
from kernelrl.cli.reproduce import reproduce
from kernelrl.cli.solve import solve
from kernelrl.cli.train import collect, train
from kernelrl.errors import InputError

__all__ = ["app", "main"]

app = typer.Typer(
    help="Good, safe controllers from a simulator, a log or equations.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for _command in (train, fit, identify, solve, collect, evaluate, report, reproduce, export):
    app.command()(_command)


def main() -> None:
    """Run a command. Bad input gives one message and exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A log's names may not fit its encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
