"""The options of `train` and `fit` that concern constraints, and what is said of them."""

from collections.abc import Mapping
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelrl.errors import InputError

__all__ = ["Baseline", "Constraints", "controller_named", "safety_text"]

Constraints = Annotated[
    list[str] | None,
    typer.Option(
        "--constraint",
        "--constraints",
        help='A limit that a safety filter keeps, as in "core <= 100". It may be repeated.',
    ),
]
Baseline = Annotated[
    str | None,
    typer.Option(
        metavar="FILE|MODULE:NAME",
        help="A careful controller that keeps the constraints: a saved one, or a Python function.",
    ),
]


def controller_named(text: str) -> Any:
    """Return the agent in a file, or what a module calls by a name."""
    import kernelrl as krl

    module, _, name = text.partition(":")
    if Path(text).exists() or not all(part.isidentifier() for part in name.split(".")):
        return krl.load(text)
    try:
        return reduce(getattr, name.split("."), import_module(module))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot find the baseline {text!r}: {error}.") from error


def safety_text(info: Mapping[str, Any]) -> list[str]:
    """Return a line on the constraints, if the policy has any."""
    if not (safety := info.get("safety")):
        return []
    return [
        f"Its samples broke the constraints {safety['breaches']:,} time(s). The safety filter "
        f"vouches for {safety['certified_states']:.0%} of their states within them, and "
        f"changes the law's action in {safety['overruled']:.0%}."
    ]
