from .catalogue import EXPERIMENTS as EXPERIMENTS
from .results import Reproduction as Reproduction
from .running import run as run
