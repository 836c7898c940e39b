"""The few operations that the estimators ask of a device, and the CPU's version of them.

Arguments and results are NumPy arrays on either device, so nothing that an estimator keeps is tied
to one.
"""

from typing import Any, NamedTuple, Protocol

from kernelrl.checks import Array, Floats
from kernelrl.compute import sieve
from kernelrl.compute.flows import sparse_flows
from kernelrl.compute.jit import Loop
from kernelrl.compute.neighbors import Neighbors
from kernelrl.compute.points import Points
from kernelrl.compute.sums import kernel_matrix, kernel_sums, normalised_weights, shifted_matrix
from kernelrl.compute.sweeps import SparseRows
from kernelrl.compute.threads import thread_count

__all__ = ["Cpu", "Engine", "SampleArrays", "Side"]


class Side(NamedTuple):
    """The starts or the ends of n samples, and m representatives, as one kernel sees them."""

    formula: Loop
    points: Points
    centres: Floats


class SampleArrays(NamedTuple):
    """n samples. Their rewards and flags are at `starts.points.rows` of these longer arrays."""

    starts: Side
    ends: Side
    rewards: Floats
    terminated: Array


class Engine(Protocol):
    """A device.

    The two kinds of flows are the sums over samples t for each representative i, as `sparse_flows`
    describes them: the rows (shift, Σ k, Σ k r), and the matrix Σ k D.
    """

    #: How many chunks of samples are worth working on at a time.
    workers: int

    @property
    def chunk_bytes(self) -> int:
        """The working memory that one chunk should take."""

    def kernel_sums(
        self, formula: Loop, points: Points, centres: Points, weights: Floats, normalise: bool
    ) -> Floats:
        """Return K @ weights for weights (m, c). With `normalise`, each row of K sums to 1."""

    def nearest(self, points: Points, queries: Floats, k: int) -> tuple[Floats, Array]:
        """Return squared distances and indices as `Neighbors.query` does."""

    def dense_flows(self, steps: SampleArrays) -> tuple[Any, Floats]:
        """Return the flows with every sample feeding every representative."""

    def additive_flows(
        self, steps: SampleArrays, mu: int, mu_bar: int
    ) -> tuple[Any, tuple[Array, ...]]:
        """Return the flows among the nearest only, the matrix as (weights, columns, row starts)."""

    def matrix(self, rows: SparseRows | Floats) -> Any:
        """Return these rows as an `mdp.Matrix` whose products run on the device."""


class Cpu:
    chunk_bytes = 2**26

    def __init__(self) -> None:
        self.workers = thread_count()

    def kernel_sums(
        self, formula: Loop, points: Points, centres: Points, weights: Floats, normalise: bool
    ) -> Floats:
        return kernel_sums(formula, points.array(), centres.array(), weights, normalise)

    def nearest(self, points: Points, queries: Floats, k: int) -> tuple[Floats, Array]:
        return sieve.nearest(points.array(), queries, k)

    def dense_flows(self, steps: SampleArrays) -> tuple[Any, Floats]:
        starts, ends, rows = steps.starts, steps.ends, steps.starts.points.rows
        shift, weights = shifted_matrix(starts.formula, starts.centres, starts.points.array())
        shares = kernel_matrix(ends.formula, ends.points.array(), ends.centres, normalise=True)
        shares[steps.terminated[rows]] = 0.0
        return (shift, weights.sum(axis=1), weights @ steps.rewards[rows]), weights @ shares

    def additive_flows(
        self, steps: SampleArrays, mu: int, mu_bar: int
    ) -> tuple[Any, tuple[Array, ...]]:
        starts, ends, rows = steps.starts, steps.ends, steps.starts.points.rows
        squared, indices = Neighbors(ends.centres).query(ends.points.array(), mu_bar)
        targets = normalised_weights(ends.formula, squared), indices
        targets[0][steps.terminated[rows]] = 0.0
        sources = Neighbors(starts.centres).query(starts.points.array(), mu)
        size = len(starts.centres)
        return sparse_flows(starts.formula, sources, steps.rewards[rows], targets, size)

    def matrix(self, rows: SparseRows | Floats) -> Any:
        return rows
