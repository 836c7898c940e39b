"""Gymnasium ids, as users type them and as policies remember them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

__all__ = ["is_id", "remembered_id"]


def is_id(name: str) -> bool:
    """Tell an id, which is no file and has no suffix or wildcard, from the name of a log."""
    last = Path(name.rpartition(":")[2]).name
    return not Path(name).exists() and bool(re.fullmatch(r"[\w-]+|[\w.-]+-v\d+", last))


def remembered_id(info: Mapping[str, Any]) -> str | None:
    """Return the id that a policy was trained on, unless Gymnasium would import a module for it."""
    env = info.get("env")
    return env if isinstance(env, str) and ":" not in env else None
