"""Levenberg-Marquardt steps that keep the unknowns within their ranges."""

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.state_space.marquardt import Normal

__all__ = ["within"]

_PINNED = 1e12  # times a parameter's own curvature


class _Bounded(Normal):
    leading: Floats

    def step(self, damping: float) -> tuple[Floats, Floats, float]:
        """Pin the parameter that would leave its range soonest, and solve again for the others."""
        k, normal = len(self.leading), Normal(*(part.copy() for part in self))
        free = np.ones(k, bool)
        while True:
            shared, local, _ = normal.step(damping)
            allowed = shared[:k].clip(-self.leading, 1 - self.leading)
            if not (out := np.flatnonzero(free & (np.abs(allowed) < np.abs(shared[:k])))).size:
                break
            j = out[(allowed[out] / shared[out]).argmin()]
            stiffness, free[j] = _PINNED * normal.shared[j, j], False
            normal.shared[j, j] += stiffness
            normal.shared_gradient[j] += stiffness * (1 + damping) * allowed[j]
        shared[:k] = allowed
        promise = shared @ (2 * self.shared_gradient - self.shared @ shared)
        promise += 2 * np.vdot(local, self.local_gradient - self.cross @ shared)
        return shared, local, float(promise - np.einsum("si,sij,sj", local, self.local, local))


def within(normal: Normal, leading: Floats) -> Normal:
    """Return normal equations whose steps keep the first parameters, now `leading`, in [0, 1]."""
    bounded = _Bounded(*normal)
    bounded.leading = leading.clip(0, 1)
    return bounded
