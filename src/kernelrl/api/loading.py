"""Open any file that kernelrl saved."""

from pkgutil import resolve_name
from typing import Any

from kernelrl.archive import PathLike, read_archive
from kernelrl.checks import Array

__all__ = ["load"]

# By a header's kind, and then by its law or one of its keys; the first match counts. Only the class
# that a file needs is imported.
_CLASSES = {
    "policy": {
        "pid": "agents.fitted:PidPolicy",
        "origin": "agents.fitted:PredictivePolicy",
        "shield": "agents.shielded:ShieldedPolicy",
        "kind": "agents.policy:Policy",
    },
    "controller": {
        "predictive": "agents.predictive:PredictiveController",
        "observer": "agents.offset_free:OffsetFreeController",
        "kind": "agents.controller:Controller",
    },
    "model": {
        "grey_box": "models.grey_box.model:GreyBoxModel",
        "kind": "models.state_space.model:StateSpaceModel",
    },
}


def load(path: PathLike) -> Any:
    """Return the agent or the model in a file. Nothing in the file is executed."""
    return read_archive(path, _restore)


def _restore(header: dict[str, Any], arrays: dict[str, Array]) -> Any:
    for mark, name in _CLASSES.get(header["kind"], {}).items():
        if mark in header or mark == header.get("law"):
            return resolve_name(f"kernelrl.{name}").restore(header, arrays)
    raise ValueError(f"it holds a {header['kind']!r}, which is unknown")
