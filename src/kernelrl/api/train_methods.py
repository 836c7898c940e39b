"""`train` by iKBSF or CTGP. Each replaces the planning and the exploration of the usual rounds."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from kernelrl.api.returns import reward_problems
from kernelrl.api.rounds import Round, Run
from kernelrl.checks import Array, Floats
from kernelrl.compute.threads import serial_blas
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.laws.smoother import Smoother
from kernelrl.models.regression.actors import as_actor, as_scores
from kernelrl.models.regression.model import Pessimism
from kernelrl.smoothing.kbsf import KBSF
from kernelrl.smoothing.settings import Settings
from kernelrl.smoothing.tuning import tune
from kernelrl.solvers.online.exploration import Scores
from kernelrl.solvers.policy_search.ctgp import improve_by_ctgp
from kernelrl.solvers.policy_search.effort import Effort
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
    _models: Planner | None = None
    _acting: Smoother | None = None

    def _learn(self, planner: Planner, late: bool) -> Callable[..., KernelLaw]:
        """Set `_acting` to the new policy's scores, and return what builds its law."""
        raise NotImplementedError

    def _details(self) -> dict[str, Any]:
        return {}

    def _policy(self, states: Floats) -> Floats:
        assert self._acting is not None
        return self._acting(states)

    def plan(self, rounds_left: int) -> Round | None:
        if not self.simulator.recorded:
            return None
        data = self._experience()
        limit = np.bincount(data.episodes).max() if data.truncated.any() else np.inf
        task = data, self.action_set, self.discount, _PESSIMISM
        effort = Effort.for_log(len(data))._replace(members=1, draws=0)
        with serial_blas():
            known = self.learner.barriers
            self._models = Planner(*task, effort, self.rng, time_limit=limit, barriers=known)
            self.latest = self._round(data, self._learn(self._models, late=rounds_left <= 2))
        return self.latest

    def equip(self, rounds_left: int, until: int) -> None:
        if self.simulator.tabular:
            raise InputError(
                f"method={self.method!r} needs a distance between states, and an observation of so "
                "many classes has none. The default method learns it as a table."
            )
        if (planner := self._models) is None:
            return

        @cache
        def explorers() -> list[Scores]:
            with serial_blas():
                return planner.explorers()

        if reward_problems(planner.data):
            self.behaviour.adopt(None, explorers, _AIMLESS)
        else:
            self.behaviour.adopt(self._policy)

    def _round(self, data: Transitions, make: Callable[..., KernelLaw]) -> Round:
        own = {"method": self.method} | self._details()

        def named(info: dict[str, Any], **fields: Any) -> KernelLaw:
            return make(info=info | own, **fields)

        return super()._round(data, named)


class _IncrementalKBSF(_MethodRun):
    """Within a round, new samples are folded into the sums and the MDP is solved again.

    Each round chooses its settings anew, and so starts from the sums of all the samples so far.
    """

    method = "ikbsf"
    _settings: Settings | None = None
    _estimator: KBSF
    _folded: Array  # how many steps of each episode the sums hold

    def _learn(self, planner: Planner, late: bool) -> Callable[..., KernelLaw]:
        moves, data = _LATE_MOVES if late else _MOVES, planner.data
        settings = self._settings = tune(planner, moves, self.seed, earlier=self._settings)
        self._estimator = settings.kbsf(data, growing=True).fit(settings.prepared(data))
        self._folded = np.bincount(self.simulator.transitions().episodes)
        law = settings.law(self._estimator, data)
        [self._acting] = law.scores
        return partial(replace, law)

    def _details(self) -> dict[str, Any]:
        return {"settings": self._settings.summary(self._estimator)} if self._settings else {}

    def _policy(self, states: Floats) -> Floats:
        """ε-greedy, since each action is learnt from its own samples alone."""
        scores, random = super()._policy(states), self.rng.random(len(states)) < _EPSILON
        scores[random] = self.action_set.random(int(random.sum()), self.rng)
        return scores

    def gather(self, until: int, actor: Scores | None = None) -> None:
        if actor is None and self._settings is not None:
            for mark in np.linspace(self.simulator.taken, until, _UPDATES + 1)[1:-1]:
                super().gather(int(mark))
                self._fold(self._settings)
        super().gather(until, actor)

    def _fold(self, settings: Settings) -> None:
        data = self.simulator.transitions()
        lengths = np.bincount(data.episodes)
        places = np.arange(len(data)) - (np.cumsum(lengths) - lengths)[data.episodes]
        folded = np.pad(self._folded, (0, len(lengths) - len(self._folded)))
        if (new := places >= folded[data.episodes]).any():
            with serial_blas():
                self._estimator.partial_fit(settings.prepared(data[new]))
                [self._acting], self._folded = settings.scores(self._estimator, data), lengths


class _LearntCTGP(_MethodRun):
    """The first policy of a round is the last round's, or a rough plan if that does better."""

    method = "ctgp"

    def _learn(self, planner: Planner, late: bool) -> Callable[..., KernelLaw]:
        ensemble, whitening, last = planner.ensemble, planner.whitening, self._acting
        usable = last is not None and (last.projection.periods == planner.data.periods).all()
        known = [ensemble.assess(as_actor(last, whitening))] if last and usable else []
        first, rounds = planner.proposals(known)[0], _LATE_ROUNDS if late else _ROUNDS
        best = improve_by_ctgp(ensemble, first, rounds, planner.effort.centres)
        self._acting = as_scores(best.actor, whitening)
        return partial(planner.policy, best.actor)


RUNS: dict[str, type[Run]] = {"ikbsf": _IncrementalKBSF, "ctgp": _LearntCTGP}
