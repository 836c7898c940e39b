"""Choose an engine by its device's name."""

from typing import Literal

from kernelrl.compute.engine import Cpu, Engine
from kernelrl.errors import InputError

__all__ = ["Device", "engine_for"]

Device = Literal["cpu", "cuda"]


def engine_for(device: object) -> Engine:
    """Return the engine of "cpu" or "cuda", or say why there is none."""
    if device == "cpu":
        return Cpu()
    if device == "cuda":
        from kernelrl.compute.cuda import open_engine

        return open_engine()
    raise InputError(f"device must be 'cpu' or 'cuda', not {device!r}.")
