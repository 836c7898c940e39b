"""The errors and warnings that kernelrl raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

__all__ = ["ConvergenceWarning", "InfeasibleWarning", "InputError", "SimulatorError", "suggestion"]


class InputError(ValueError):
    """Bad input. The message names the cause and, where there is one, the remedy."""


class SimulatorError(InputError):
    """An environment raised, or returned something unusable. `policy` is what was learnt first."""

    policy: Any = None


class ConvergenceWarning(UserWarning):
    """A solver stopped before it reached the accuracy that it was asked for."""


class InfeasibleWarning(UserWarning):
    """A safety filter found no control that is sure to keep the constraints."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the known word nearest a misspelt one, or nothing."""
    close = get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
