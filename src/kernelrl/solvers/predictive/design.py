"""From equations to a predictive controller."""

from collections.abc import Callable

import numpy as np

from kernelrl.compute.threads import serial_blas
from kernelrl.models.symbolic.system import System
from kernelrl.solvers.predictive.draft import Draft
from kernelrl.solvers.predictive.law import PredictiveLaw

__all__ = ["design"]


@serial_blas()
def design(
    system: System,
    rng: np.random.Generator,
    effort: float = 1.0,
    progress: Callable[[float], None] = lambda _: None,
) -> PredictiveLaw:
    """Return a controller for any system."""
    law = Draft.of(system).law
    progress(1.0)
    return law
