"""The errors and warnings that kernelrl raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches

__all__ = ["ConvergenceWarning", "InputError", "suggestion"]


class InputError(ValueError):
    """Bad input. The message names the cause and, where there is one, the remedy."""


class ConvergenceWarning(UserWarning):
    """A solver stopped before it reached the accuracy that it was asked for."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the known word nearest a misspelt one, or nothing."""
    close = get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
