from .adaptive import GradientDescent as GradientDescent
from .adaptive import NormalizedLMS as NormalizedLMS
from .estimator import ValueEstimator as ValueEstimator
from .gaussian_process import ExactGP as ExactGP
from .gaussian_process import SparseGP as SparseGP
from .operators import Generator as Generator
from .operators import MeanEmbedding as MeanEmbedding
from .operators import SampledStep as SampledStep
