"""The papers' experiments: each protocol with the paper's algorithm, then with our defaults.

`run(name)` returns a `Reproduction`, and `EXPERIMENTS` holds the names.
"""

from kernelrl.reproduce.results import Reproduction
from kernelrl.reproduce.running import EXPERIMENTS, run

__all__ = ["EXPERIMENTS", "Reproduction", "run"]
