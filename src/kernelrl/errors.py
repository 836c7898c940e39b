"""The errors and warnings that kernelrl raises on purpose."""

import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

__all__ = [
    "ConvergenceWarning",
    "InfeasibleWarning",
    "InputError",
    "ProblemWarning",
    "SimulatorError",
    "suggestion",
    "warn_of",
]


class InputError(ValueError):
    """Bad input. The message names the cause and, where there is one, the remedy."""


class SimulatorError(InputError):
    """An environment raised, or returned something unusable. `policy` is what was learnt first."""

    policy: Any = None


class ConvergenceWarning(UserWarning):
    """A solver stopped before it reached the accuracy that it was asked for."""


class InfeasibleWarning(UserWarning):
    """A safety filter found no control that is sure to keep the constraints."""


class ProblemWarning(ConvergenceWarning):
    """`train`, `fit` or `solve` found a reason not to trust its result; see `info["problems"]`."""


def warn_of(problems: Iterable[str]) -> None:
    """Warn of each problem, at the line that called `train`, `fit` or `solve`."""
    for problem in problems:
        warnings.warn(problem, ProblemWarning, stacklevel=3)


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the known word nearest a misspelt one, or nothing."""
    close = get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
