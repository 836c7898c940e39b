from . import envs as envs
from . import kernels as kernels
from .data.transitions import Transitions as Transitions
from .errors import ConvergenceWarning as ConvergenceWarning
from .errors import InputError as InputError
