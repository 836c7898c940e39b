"""`train` by iKBSF or CTGP. Each replaces the planning and the exploration of the usual rounds."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from kernelrl.agents.policy import Policy
from kernelrl.api.rounds import Round, Run
from kernelrl.checks import Array, Floats
from kernelrl.compute.threads import serial_blas
from kernelrl.data.simulator import Simulator
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError
from kernelrl.laws.history import ages_in
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.models.regression.actors import as_actor, as_scores
from kernelrl.models.regression.model import Pessimism
from kernelrl.smoothing.kbsf import KBSF
from kernelrl.smoothing.settings import Settings
from kernelrl.smoothing.tuning import judging_effort, tune
from kernelrl.solvers.online.exploration import Scores
from kernelrl.solvers.online.learner import has_aim
from kernelrl.solvers.policy_search.ctgp import improve_by_ctgp
from kernelrl.solvers.policy_search.planner import Planner

__all__ = ["RUNS"]

_PESSIMISM = Pessimism(0.005)
_AIMLESS = 0.75  # the explorers' share of the episodes, while the rewards give nothing to aim for
_EPSILON = 0.15
_UPDATES = 4  # of iKBSF in a round
_MOVES, _LATE_MOVES = 3, 24  # of the search for its settings
_ROUNDS, _LATE_ROUNDS = 2, 8  # of CTGP


class _MethodRun(Run):
    """A run whose subclass makes a law from each round's models."""

    method: str
    planner: Planner | None

    def __init__(
        self,
        simulator: Simulator,
        discount: float,
        seed: int,
        rng: np.random.Generator,
        earlier: Policy | None,
        effort: float = 1.0,
    ) -> None:
        if simulator.tabular:
            raise InputError(
                f"method={self.method!r} needs a distance between states, and an observation of so "
                "many classes has none. The default method learns it as a table."
            )
        super().__init__(simulator, discount, seed, rng, earlier, effort)
        self.effort = effort

    def plan(self, rounds_left: int) -> Round | None:
        if not (self.simulator.recorded or self.known):
            return None
        data = self._experience()
        limit = np.bincount(data.episodes).max() if data.truncated.any() else np.inf
        effort = judging_effort(len(data))._replace(draws=0)
        with serial_blas():
            if self.view.revise(data, self.rng):
                self._forget(len(data.names))
            task = self.view.of(data), self.action_set, self.discount, _PESSIMISM, effort, self.rng
            self.planner = Planner(*task, time_limit=limit, barriers=self.learner.barriers)
            self.latest = self._round(data, self._learn(self.planner, late=rounds_left <= 2))
        return self.latest

    def equip(self, rounds_left: int, until: int) -> None:
        if (planner := self.planner) is None:
            return

        @cache
        def explorers() -> list[Scores]:
            with serial_blas():
                return planner.explorers()

        if has_aim(planner.ensemble.samples):
            self.behaviour.adopt(self._policy)
        else:
            self.behaviour.adopt(None, explorers, _AIMLESS)

    def _learn(self, planner: Planner, late: bool) -> Callable[..., KernelLaw]:
        """Set `scores` to the new policy's, and return what builds its law."""
        raise NotImplementedError

    def _policy(self, states: Floats) -> Floats:
        assert self.scores is not None
        return self.scores(states)

    def _round(self, data: Transitions, make: Callable[..., KernelLaw]) -> Round:
        own = self._own_info()

        def named(info: dict[str, Any], **fields: Any) -> KernelLaw:
            return make(info=info | own, **fields)

        return super()._round(data, named)

    def _own_info(self) -> dict[str, Any]:
        return {"method": self.method}


class _IncrementalKBSF(_MethodRun):
    """Within a round, new samples are folded into the sums and the MDP is solved again.

    Each round chooses its settings anew, and so starts from the sums of all the samples so far.
    """

    method = "ikbsf"
    _settings: Settings | None = None
    _estimator: KBSF
    _folded: Array  # how many steps of each of the simulator's episodes the sums hold

    def gather(self, until: int, actor: Scores | None = None) -> None:
        if actor is None and self._settings is not None:
            for mark in np.linspace(self.simulator.taken, until, _UPDATES + 1)[1:-1]:
                super().gather(int(mark))
                self._fold(self._settings)
        super().gather(until, actor)

    def _learn(self, planner: Planner, late: bool) -> Callable[..., KernelLaw]:
        moves, data = math.ceil(self.effort * (_LATE_MOVES if late else _MOVES)), planner.data
        settings = self._settings = tune(planner, moves, self.seed, self._settings)
        self._estimator = settings.kbsf(data, growing=True).fit(settings.prepared(data))
        own = self.simulator.transitions().episodes if self.simulator.recorded else ()
        law, self._folded = settings.law(self._estimator, data), np.bincount(np.array(own, int))
        [self.scores] = law.scores
        return partial(replace, law)

    def _fold(self, settings: Settings) -> None:
        if not self.simulator.recorded:
            return
        data = self.view.of(self.simulator.transitions())
        lengths = np.bincount(data.episodes)
        folded = np.pad(self._folded, (0, len(lengths) - len(self._folded)))
        if (new := ages_in(data) >= folded[data.episodes]).any():
            with serial_blas():
                self._estimator.partial_fit(settings.prepared(data[new]))
                [self.scores], self._folded = settings.scores(self._estimator, data), lengths

    def _policy(self, states: Floats) -> Floats:
        """ε-greedy, since each action is learnt from its own samples alone."""
        scores, random = super()._policy(states), self.rng.random(len(states)) < _EPSILON
        scores[random] = self.action_set.random(int(random.sum()), self.rng)
        return scores

    def _own_info(self) -> dict[str, Any]:
        assert self._settings is not None
        return super()._own_info() | {"settings": self._settings.summary(self._estimator)}


class _LearntCTGP(_MethodRun):
    """The first policy of a round is the last round's, or a rough plan if that does better."""

    method = "ctgp"

    def _learn(self, planner: Planner, late: bool) -> Callable[..., KernelLaw]:
        ensemble, whitening = planner.ensemble, planner.whitening
        known = [ensemble.assess(as_actor(last, whitening)) for last in self.learner.past[:1]]
        rounds = math.ceil(self.effort * (_LATE_ROUNDS if late else _ROUNDS))
        first = planner.proposals(known)[0]
        best = improve_by_ctgp(ensemble, first, rounds, planner.effort.centres)
        self.scores = as_scores(best.actor, whitening)
        self.learner.past = [self.scores]
        return partial(planner.policy, best.actor)


RUNS: dict[str, type[Run]] = {"ikbsf": _IncrementalKBSF, "ctgp": _LearntCTGP}
