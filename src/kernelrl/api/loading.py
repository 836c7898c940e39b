"""Open any file that kernelrl saved."""

from typing import Any

from kernelrl.archive import PathLike, read_archive
from kernelrl.checks import Array

__all__ = ["load"]


def load(path: PathLike) -> Any:
    """Return the agent or the model in a file. Nothing in the file is executed."""
    return read_archive(path, _restore)


def _restore(header: dict[str, Any], arrays: dict[str, Array]) -> Any:
    if header["kind"] == "policy" and "origin" in header:
        from kernelrl.agents.fitted import PidPolicy, PredictivePolicy

        return (PidPolicy if header["law"] == "pid" else PredictivePolicy).restore(header, arrays)
    if header["kind"] == "policy" and "shield" in header:
        from kernelrl.agents.shielded import ShieldedPolicy

        return ShieldedPolicy.restore(header, arrays)
    if header["kind"] == "policy":
        from kernelrl.agents.policy import Policy

        return Policy.restore(header, arrays)
    if header["kind"] == "controller" and header.get("law") == "predictive":
        from kernelrl.agents.predictive import PredictiveController

        return PredictiveController.restore(header, arrays)
    if header["kind"] == "controller" and "observer" in header:
        from kernelrl.agents.offset_free import OffsetFreeController

        return OffsetFreeController.restore(header, arrays)
    if header["kind"] == "controller":
        from kernelrl.agents.controller import Controller

        return Controller.restore(header, arrays)
    if header["kind"] == "model" and "grey_box" in header:
        from kernelrl.models.grey_box.model import GreyBoxModel

        return GreyBoxModel.restore(header, arrays)
    if header["kind"] == "model":
        from kernelrl.models.state_space.model import StateSpaceModel

        return StateSpaceModel.restore(header, arrays)
    raise ValueError(f"it holds a {header['kind']!r}, which is unknown")
