"""The papers' algorithms that `method=` names, and the entry points that run them."""

from kernelrl.errors import InputError, suggestion

__all__ = ["METHODS", "as_method"]

METHODS = {
    "fit": ("kbrl", "kbsf"),
    "train": ("ikbsf", "ctgp"),
    "solve": ("ctgp", "ctkf", "gptd", "dtkf"),
}
_SOURCES = {"fit": "a log", "train": "a simulator", "solve": "equations"}


def as_method(method: object, entry: str) -> str | None:
    """Return the name in lower case, if this entry point runs it. None is the default method."""
    if method is None:
        return None
    name, own = str(method).lower(), METHODS[entry]
    if isinstance(method, str) and name in own:
        return name
    choices = f"{entry} takes {', '.join(map(repr, own))}, or no method for its default."
    if homes := [f"{_SOURCES[e]}, through {e}" for e, names in METHODS.items() if name in names]:
        raise InputError(f"The method {name!r} learns from {', or '.join(homes)}. {choices}")
    raise InputError(f"Unknown method {method!r}.{suggestion(name, own)} {choices}")
