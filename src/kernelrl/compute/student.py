"""Student's interval."""

from scipy.special import stdtrit

from kernelrl.checks import Floats

__all__ = ["half_width"]


def half_width(values: Floats) -> float:
    """Return the 90% half-width for one more such value, or 0 for one alone. A mean's is 1 / √n."""
    return float(stdtrit(len(values) - 1, 0.95) * values.std(ddof=1)) if len(values) > 1 else 0.0
