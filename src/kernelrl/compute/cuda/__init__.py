"""The engine for NVIDIA GPUs. Only `open_engine` imports Numba's CUDA target."""

from kernelrl.compute.engine import Engine
from kernelrl.errors import InputError

__all__ = ["open_engine"]

_REMEDY = (
    "It needs an NVIDIA GPU, its driver, and `pip install 'kernelrl[cuda]'`. "
    "Pass device='cpu' to do without."
)


def open_engine() -> Engine:
    """Return the engine of the current GPU, or say why there is none."""
    try:
        from numba import config, cuda

        simulated = config.ENABLE_CUDASIM  # type: ignore[attr-defined]
        if not simulated and getattr(cuda, "implementation", None) != "NVIDIA":
            raise ImportError("numba-cuda is not installed")
        cuda.current_context()
    except Exception as error:  # the driver, its bindings and Numba each have errors of their own
        cause = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"device='cuda' is not available: {cause}. {_REMEDY}") from error
    from kernelrl.compute.cuda.engine import Cuda

    return Cuda()
