"""Kernel-based stochastic factorisation, batch and incremental (Barreto et al. 2016)."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils.validation import check_is_fitted

from kernelrl.checks import Array, Floats, as_count, as_discount, as_positive, as_rows, by_name
from kernelrl.compute.devices import Device, engine_for
from kernelrl.compute.mdp import Matrix, solve_mdp
from kernelrl.compute.neighbors import Neighbors
from kernelrl.compute.placement import far_from_all
from kernelrl.compute.sweeps import SparseRows
from kernelrl.data.fingerprints import fingerprints
from kernelrl.data.transitions import Transitions, as_transitions
from kernelrl.errors import InputError
from kernelrl.kernels import Kernel
from kernelrl.laws.evidence import Evidence
from kernelrl.laws.smoother import Smoother
from kernelrl.smoothing.base import (
    SmoothingEstimator,
    as_kernel,
    by_action,
    check_entries,
    check_periods,
    without_forbidden,
)
from kernelrl.smoothing.kbrl import sample_smoothers
from kernelrl.smoothing.representatives import choose_representatives
from kernelrl.smoothing.statistics import Basis
from kernelrl.streaming.log import Log
from kernelrl.streaming.summaries import merge

__all__ = ["KBSF"]

Prepare = Callable[[Transitions], Transitions]


class KBSF(SmoothingEstimator):
    """Compress KBRL's model onto m representatives, and solve that small MDP for Qbar.

    `statistics` gives the model. A representative with no sample of an action, which the paper
    leaves open, borrows the row of the nearest representative that has one.

    Args:
        representatives: the states (m, d), or how many to place among the first data's end states.
        kernel: k, between representatives and the samples' start states.
        representative_kernel: kbar, between states and representatives. None takes `kernel`.
        neighbors: None for the dense form, or (mu, mu_bar) for a sparse one.
        additive: let every sample feed its mu nearest representatives, so that more samples always
            mean less noise. Otherwise each representative keeps its mu nearest samples.
        placement: how a number of representatives is placed.
        grow: an end state further than this many of kbar's widths from all representatives becomes
            one, up to `max_representatives`. None keeps them fixed.
        act: "representatives" averages Qbar's rows with kbar. "samples" puts max_a (D Qbar) into
            KBRL's formula, and so has to keep the samples.
        tol, max_iter: as in `mdp.solve_mdp`.
        device: "cpu" or "cuda", for the statistics and the sweeps. The policy acts on the CPU.

    After fitting, `q_` (m, A) is Qbar at `representatives_`.
    """

    def __init__(
        self,
        representatives: ArrayLike | int,
        kernel: Kernel,
        representative_kernel: Kernel | None = None,
        discount: float = 0.99,
        neighbors: tuple[int, int] | None = None,
        *,
        additive: bool = False,
        placement: Literal["k-means", "k-centres", "random"] = "k-means",
        grow: float | None = None,
        max_representatives: int = 5000,
        act: Literal["representatives", "samples"] = "representatives",
        tol: float = 1e-10,
        max_iter: int = 2000,
        seed: int = 0,
        device: Device = "cpu",
    ) -> None:
        self.representatives, self.kernel = representatives, kernel
        self.representative_kernel, self.discount = representative_kernel, discount
        self.neighbors, self.additive, self.placement = neighbors, additive, placement
        self.grow, self.max_representatives, self.act = grow, max_representatives, act
        self.tol, self.max_iter, self.seed, self.device = tol, max_iter, seed, device

    def fit(self, data: Transitions | Log, y: None = None) -> Self:
        """Start afresh from these transitions, or from a log that `open_log` streams."""
        for name in [name for name in vars(self) if name.endswith("_") and name[0] != "_"]:
            delattr(self, name)
        return self.partial_fit(data)

    def partial_fit(
        self,
        data: Transitions | Log,
        y: None = None,
        *,
        solve: bool = True,
        prepare: Prepare = Transitions.with_signals_as_states,
    ) -> Self:
        """Fold transitions in and forget them (iKBSF). Without `solve`, keep the policy for now.

        `prepare` rewrites the transitions first; those of a streamed log, stretch by stretch.
        """
        log = data if isinstance(data, Log) and data.stream else None
        if log and self.act == "samples":
            raise InputError("act='samples' keeps every sample, so it cannot take a streamed log.")
        if isinstance(data, Log):  # Representatives are placed among a streamed log's pilot.
            data = data.pilot().data if log else data.head
        data = prepare(as_transitions(data).require_rewards())
        as_discount(self.discount)
        engine_for(self.device)
        first = not hasattr(self, "basis_")
        like = data[:1] if first else self._like
        data.check_like(like)
        actions, taken = by_action(data.actions)
        basis = self._first_basis(data, len(actions)) if first else self._basis()
        statistics: dict[Any, Any] = {} if first else dict(self.statistics_)
        if self.grow is not None:
            basis = self._grown(basis, data.next_states[~data.terminated])
            statistics = {action: known.grown(len(basis)) for action, known in statistics.items()}
        _check_size(len(basis), basis.neighbors, len({*statistics, *_keys(actions)}))
        if log:
            added = log.fold(partial(_summarise, basis, prepare))
        else:
            added = _summarise_groups(basis, data, actions, taken)
        statistics = merge(statistics, added)
        self.basis_: Basis = basis
        self.statistics_: dict[Any, Any] = dict(sorted(statistics.items()))
        self.representatives_ = basis.representatives
        self._like: Transitions = like
        seen = None if first else self._seen
        self._seen: Array = log.fingerprints(seen) if log else fingerprints(data, seen)
        kept = [] if first else self._samples
        self._samples: list[Transitions] = [*kept, data] if self.act == "samples" else []
        return self.solve() if solve else self

    def solve(self) -> Self:
        """Solve the MDP of all the transitions so far, starting from the last solution."""
        check_is_fitted(self, "basis_")
        basis, actions = self._basis(), np.array(list(self.statistics_))
        transitions, rewards = _assemble(basis, list(self.statistics_.values()))
        allowed = without_forbidden(rewards, basis.representatives, actions, self._like)
        last = self.q_.max(axis=1) if hasattr(self, "q_") else np.zeros(1)
        solution = solve_mdp(
            transitions,
            allowed,
            self.discount,
            tol=as_positive(self.tol, "tol"),
            max_iter=as_count(self.max_iter, "max_iter"),
            start=np.pad(last, (0, len(basis) - len(last)), "mean"),
        )
        ahead = (transitions @ solution.values).reshape(rewards.shape)
        self.q_: Floats = rewards + self.discount * ahead
        mu, mu_bar = basis.neighbors or (None, None)
        average = Smoother.of(basis.representative_kernel, basis.representatives, self.q_, mu_bar)
        scores: tuple[Smoother, ...] = (average,)
        if self.act == "samples":
            data = Transitions.concatenate(self._samples)
            ahead = without_forbidden(average(data.next_states), data.next_states, actions, data)
            targets = data.rewards + self.discount * ahead.max(axis=1) * ~data.terminated
            scores = sample_smoothers(basis.kernel, data, by_action(data.actions)[1], targets, mu)
        evidence = Evidence(basis.representatives, scores[0].projection)
        self._publish(solution, scores, evidence, actions, self._like, self._seen)
        return self

    def _basis(self) -> Basis:
        """`set_params` may change the device between calls."""
        return replace(self.basis_, device=self.device)

    def _first_basis(self, data: Transitions, actions: int) -> Basis:
        kernel = as_kernel(self.kernel, "kernel")
        end_kernel = as_kernel(self.representative_kernel or kernel, "representative_kernel")
        check_periods(kernel, data)
        check_periods(end_kernel, data)
        if self.act not in ("representatives", "samples"):
            raise InputError(f"act must be 'representatives' or 'samples', not {self.act!r}.")
        neighbors = None
        if self.neighbors is not None or self.additive:
            if np.shape(self.neighbors) != (2,):  # type: ignore[arg-type]
                raise InputError(f"neighbors must be a pair (mu, mu_bar), not {self.neighbors!r}.")
            mu, mu_bar = (as_count(count, "neighbors") for count in self.neighbors or ())
            neighbors = mu, mu_bar
        if np.ndim(self.representatives) == 0:
            count = as_count(self.representatives, "representatives")
            _check_size(min(count, len(data)), neighbors, actions)  # before the work of placing
            rng = np.random.default_rng(as_count(self.seed, "seed", 0))
            ends = np.where(data.terminated[:, None], data.states, data.next_states)
            states = choose_representatives(ends, count, self.placement, end_kernel, rng)
        else:
            given = by_name(self.representatives, data.names)
            states = as_rows(given, "representatives", data.states.shape[1]).copy()
        return Basis(states, kernel, end_kernel, neighbors, self.additive, self.device)

    def _grown(self, basis: Basis, ends: Floats) -> Basis:
        distance, embed = as_positive(self.grow, "grow"), basis.representative_kernel.embed
        room = as_count(self.max_representatives, "max_representatives") - len(basis)
        added = far_from_all(embed(ends), embed(basis.representatives), distance, room)
        if not len(added):
            return basis
        return replace(basis, representatives=np.vstack([basis.representatives, ends[added]]))


def _keys(actions: Array) -> list[Any]:
    def frozen(action: Any) -> Any:
        return tuple(map(frozen, action)) if isinstance(action, list) else action

    return list(frozen(actions.tolist()))


def _summarise(basis: Basis, prepare: Prepare, data: Transitions, rows: Array) -> dict[Any, Any]:
    """Return each action's statistics of these rows."""
    if prepare is not Transitions.with_signals_as_states or data.signal_names:  # spare the copy
        data = prepare(data[rows])
        rows = np.arange(len(data))
    actions, taken = by_action(data.actions.take(rows, axis=0))
    return _summarise_groups(basis, data, actions, [rows[some] for some in taken])


def _summarise_groups(
    basis: Basis, data: Transitions, actions: Array, groups: list[Array]
) -> dict[Any, Any]:
    return dict(zip(_keys(actions), basis.summarise(data, groups), strict=True))


def _check_size(representatives: int, neighbors: tuple[int, int] | None, actions: int) -> None:
    if neighbors is None:
        remedy = "Use fewer representatives, or pass neighbors=(8, 6) for the sparse form."
        check_entries(actions * representatives**2, remedy)
    else:
        each = neighbors[0] * min(neighbors[1], representatives)
        check_entries(actions * representatives * each, "Use fewer representatives or neighbors.")


def _assemble(basis: Basis, statistics: list[Any]) -> tuple[Matrix, Floats]:
    """Return the transition matrix, with row i * A + a, and the rewards (m, A)."""
    m = len(basis)
    filled, rewards, flows = zip(*(known.model(basis) for known in statistics), strict=True)
    rows = np.column_stack([a * m + _lenders(basis, mask) for a, mask in enumerate(filled)])
    matrix: Any
    if basis.neighbors is None:
        matrix = np.vstack(flows)
    else:
        stacked = sparse.vstack(flows, format="csr")
        matrix = SparseRows(stacked.indptr, stacked.indices, stacked.data)
    return engine_for(basis.device).matrix(matrix)[rows.ravel()], np.concatenate(rewards)[rows]


def _lenders(basis: Basis, filled: Array) -> Array:
    """Return for each representative itself or, if its row is empty, the nearest with a row."""
    lenders, full = np.arange(len(basis)), np.flatnonzero(filled)
    if len(full) < len(basis):
        nearest = Neighbors(basis.centres[full]).query(basis.centres[~filled], 1)[1]
        lenders[~filled] = full[nearest[:, 0]]
    return lenders
