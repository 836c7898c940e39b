"""The published methods, as names for pairs of an operator and a learner.

|                | Gaussian process | normalised LMS | gradient descent |
|----------------|------------------|----------------|------------------|
| generator      | CTGP             | CTKF           |                  |
| sampled step   | GPTD             | DTKF           | ResidualGradient |
| mean embedding | EmbeddedMDP      |                |                  |

`ValueEstimator` documents their methods, and makes the other pairs.
"""

from dataclasses import KW_ONLY, dataclass

from numpy.typing import ArrayLike

from kernelrl.kernels import Kernel
from kernelrl.rkhs.adaptive import GradientDescent, NormalizedLMS
from kernelrl.rkhs.estimator import Tune, ValueEstimator
from kernelrl.rkhs.gaussian_process import ExactGP, SparseGP
from kernelrl.rkhs.operators import Generator, MeanEmbedding, SampledStep

__all__ = ["CTGP", "CTKF", "DTKF", "GPTD", "EmbeddedMDP", "ResidualGradient"]


@dataclass(repr=False, eq=False)
class _Continuous(ValueEstimator):
    kernel: Kernel | None = None
    discount_rate: float = 0.1

    @property
    def operator(self) -> Generator:  # type: ignore[override]
        return Generator(self.discount_rate)


@dataclass(repr=False, eq=False)
class _Discrete(ValueEstimator):
    kernel: Kernel | None = None
    discount: float = 0.99

    @property
    def operator(self) -> SampledStep | MeanEmbedding:  # type: ignore[override]
        return SampledStep(self.discount)


@dataclass(repr=False, eq=False)
class _GaussianProcess:
    noise: ArrayLike = 0.1
    _: KW_ONLY
    amplitude: float = 1.0
    coherence: float | None = None
    tune: Tune = False

    @property
    def learner(self) -> ExactGP | SparseGP:
        if self.coherence is None:
            return ExactGP(self.noise, self.amplitude)
        return SparseGP(self.noise, self.amplitude, self.coherence)


@dataclass(repr=False, eq=False, kw_only=True)
class _Filter:
    step: float = 0.5
    coherence: float = 0.95
    eps: float = 1e-6
    passes: int = 1
    anneal: bool = False

    @property
    def learner(self) -> NormalizedLMS:
        return NormalizedLMS(self.step, self.coherence, self.eps, self.passes, self.anneal)


@dataclass(repr=False, eq=False)
class CTGP(_GaussianProcess, _Continuous):  # type: ignore[misc]
    """Continuous-time Gaussian process (G.1 to G.5): `fit(states, costs, drift=, covariance=)`.

    Args:
        kernel: Gaussian or Matern52.
        discount_rate: β. At zero, give `fit` an anchor, since only the gradient is determined.
        noise: the costs' standard deviation, one for each sample, or their covariance matrix.
        amplitude: the value function's prior standard deviation.
        coherence: None for the exact posterior, or the threshold of an on-line dictionary.
        tune: choose the widths, noise and amplitude by marginal likelihood.
    """


@dataclass(repr=False, eq=False)
class GPTD(_GaussianProcess, _Discrete):  # type: ignore[misc]
    """Gaussian process temporal differences (E.14 to E.18): `fit(states, costs, next_states=)`.

    The arguments are those of `CTGP`, with a discount for each step. `fit` also takes
    `terminated` and `episodes`. Episode labels select the noise covariance noise² H H' (H as in
    E.16), without which random transitions bias the estimate.
    """


@dataclass(repr=False, eq=False)
class CTKF(_Filter, _Continuous):  # type: ignore[misc]
    """Continuous-time kernel adaptive filter: `fit(states, costs, drift=, covariance=)`.

    `step`, `coherence`, `eps`, `passes` and `anneal` are those of `NormalizedLMS`.
    """


@dataclass(repr=False, eq=False)
class DTKF(_Filter, _Discrete):  # type: ignore[misc]
    """Discrete-time kernel adaptive filter: `fit(states, costs, next_states=, terminated=)`.

    `step`, `coherence`, `eps`, `passes` and `anneal` are those of `NormalizedLMS`.
    """


@dataclass(repr=False, eq=False, kw_only=True)
class ResidualGradient(_Discrete):
    """The residual gradient method (E.12): `fit(states, costs, next_states=, terminated=)`.

    `step`, `decay` and `passes` are those of `GradientDescent`; a step up to 0.5 is always stable.
    """

    step: float = 0.5
    decay: float = 0.0
    passes: int = 1

    @property
    def learner(self) -> GradientDescent:  # type: ignore[override]
        return GradientDescent(self.step, self.decay, self.passes)


@dataclass(repr=False, eq=False)
class EmbeddedMDP(_GaussianProcess, _Discrete):  # type: ignore[misc]
    """A Gaussian process on a learnt transition model: `fit(states, costs, next_states=)`.

    Averaging over successors removes the bias of random transitions, with no need for episodes.
    `ridge` and `contraction` are those of `MeanEmbedding`, and the other arguments those of `GPTD`.
    """

    _: KW_ONLY
    ridge: float = 0.1
    contraction: bool = False

    @property
    def operator(self) -> MeanEmbedding:  # type: ignore[override]
        return MeanEmbedding(self.discount, self.ridge, self.contraction)
