"""The loop of `train`: rounds that alternate acting and planning."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from kernelrl.agents.policy import Policy
from kernelrl.api.constrained import Guard
from kernelrl.api.returns import ENOUGH, episodes_of, is_whole, reward_problems, trial
from kernelrl.compute.threads import serial_blas
from kernelrl.data.fingerprints import fingerprints
from kernelrl.data.simulator import Simulator
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError, SimulatorError
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.laws.smoother import Smoother
from kernelrl.models.regression.actors import as_actor, as_scores
from kernelrl.models.regression.divergence import lowest_decent_reward
from kernelrl.models.regression.expansion import Expansion
from kernelrl.models.regression.model import Pessimism
from kernelrl.models.regression.samples import Samples, check_dimensions
from kernelrl.models.table import TableModel
from kernelrl.solvers.online.counting import CountingExplorer
from kernelrl.solvers.online.exploration import Behaviour, Scores
from kernelrl.solvers.online.thompson import LEAST_EPISODES, ThompsonSampling
from kernelrl.solvers.policy_search.effort import Effort
from kernelrl.solvers.policy_search.planner import Planner
from kernelrl.solvers.tabular import TablePlanner

__all__ = ["Round", "Run"]

_FIRST_ROUND = 400
_GROWTH = 1.45
_DRESS_REHEARSAL = 0.87  # of the steps: the last plans are tried out on the rest
_TRIAL, _BASELINE = 0.04, 0.03  # of the steps: for the final policy, and for random actions
_MOST_RESERVED = 0.08  # of the steps; a longer trial comes before the last plan
_EPISODES = 30  # that are enough for either
_PESSIMISM = Pessimism(0.005)
_REMEMBERED = 4
_AIMLESS, _SEARCHING, _SETTLED = 0.75, 0.45, 0.1  # the explorers' share of the episodes


@dataclass(frozen=True, eq=False)
class Round:
    """What a callback is told: the steps so far, each whole episode's return, and the policy."""

    steps: int
    returns: list[float]
    _make: Callable[[], KernelLaw]

    @cached_property
    def policy(self) -> Policy:
        with serial_blas():
            law = self._make()
        return law if isinstance(law, Policy) else Policy.of(law)


class Run:
    """One call of `train`.

    Attributes:
        guard: keeps the constraints, if there are any, and gives each policy its safety filter.
        report: is called now and then.
    """

    def __init__(
        self,
        simulator: Simulator,
        discount: float,
        seed: int,
        rng: np.random.Generator,
        earlier: Policy | None,
    ) -> None:
        self.simulator, self.discount, self.seed, self.rng = simulator, discount, seed, rng
        self.action_set, self.earlier = ActionSet.from_space(simulator.action_space), earlier
        check_dimensions(len(simulator.names))
        self.action_set.check_size()
        if simulator.tabular and not self.action_set.is_list:
            raise InputError(
                "An observation of so many classes is learnt as a table, which needs Discrete "
                "actions. Wrap the environment so that it has those, or returns features."
            )
        self.behaviour = Behaviour(self.action_set, simulator.count, rng)
        self.counter: CountingExplorer | None = None
        if simulator.tabular:
            known = earlier.experience if earlier else None
            self.counter = CountingExplorer(self.action_set, rng, known)
            simulator.watcher = self.counter.learn
        self.selection: ThompsonSampling | None = None
        self.latest: Round | None = None
        self.planner: Planner | TablePlanner | None = None
        self.scores: Smoother | None = None
        self.past: list[Smoother] = []
        self.baseline: list[Transitions] = []  # episodes of random actions
        self.held = True  # whether those are the first round's
        self.trial: dict[str, Any] | None = None
        self.problems: list[str] = []
        self.report: Callable[[], object] = lambda: None
        self.guard: Guard | None = None
        if earlier:
            same_actions = np.array_equal(earlier.action_set.table, self.action_set.table)
            if len(earlier.names) != len(simulator.names) or not same_actions:
                raise InputError("The run to resume had other observations or actions.")
            self.past = [scores for scores in earlier.scores if scores.linear is not None]
            self.behaviour.adopt(earlier.scores[0])

    def complete(self, steps: int, callback: Callable[[Round], bool | None] | None) -> Policy:
        """Take the steps, and return the last policy."""
        done = self.earlier.info["steps"] if self.earlier else 0
        try:
            marks = [mark - done for mark in _marks(done, done + steps)]
            for rounds_left, mark in zip(range(len(marks), 0, -1), marks, strict=True):
                planned = self.advance(rounds_left, mark)
                if planned and callback and callback(planned) is False:
                    break
            assert self.latest is not None
            policy = self.latest.policy
        except KeyboardInterrupt:
            if self.latest is None:  # Even a poor policy keeps the steps for `resume`.
                self.plan(1)
            if self.latest is None:
                raise
            message = f"Interrupted; the policy is from step {self.latest.steps}."
            warnings.warn(message, stacklevel=3)
            policy = self.latest.policy
            policy.info["interrupted"] = True
        return policy

    def advance(self, rounds_left: int, mark: int) -> Round | None:
        """Act up to this many steps and plan. The last round ends by trying out its policy."""
        simulator, first = self.simulator, not (self.simulator.taken or self.earlier)
        if rounds_left == 2 and not first:
            self._measure_chance(mark)
        reserve = self._reserve(mark) if rounds_left == 1 and self.baseline else 0
        if reserve > _MOST_RESERVED * mark and self.latest:  # too many steps not to learn from
            self._try(self.latest.policy, mark, final=False)
            return self.plan(rounds_left)
        self.equip(rounds_left, mark - reserve)
        self.gather(mark - reserve)
        if first and simulator.recorded:
            self.baseline = episodes_of(simulator.transitions())
        planned = self.plan(rounds_left)
        if planned and reserve:
            self._try(planned.policy, mark, final=True)
            make = partial(replace, planned.policy)
            planned = self.latest = self._round(self._experience(), make)
        return planned

    def gather(self, until: int, actor: Scores | None = None) -> None:
        """Act until `until` steps of this run are taken, or one more would pass it."""
        simulator, behaviour = self.simulator, self.selection or self.behaviour
        while simulator.taken + simulator.count <= until:
            actions = self.action_set.decode((actor or behaviour)(simulator.states))
            actions = self.guard(actions) if self.guard else actions
            try:
                ended = simulator.step(actions)
            except Exception as error:
                raise self._failure(error) from error
            if actor is None:
                behaviour.notice(simulator.rewards, ended)
            if simulator.taken % 128 < simulator.count:
                self.report()

    def _episodes(self, actor: Scores, until: int) -> list[Transitions]:
        """Return new episodes of one actor, with no exploration."""
        simulator, before = self.simulator, self.simulator.recorded
        if simulator.taken + simulator.count > until:
            return []
        try:
            if any(simulator.lengths):
                simulator.restart()
        except Exception as error:
            raise self._failure(error) from error
        self.gather(until, actor)
        fresh = simulator.recorded > before
        return episodes_of(simulator.transitions()[before:]) if fresh else []

    def _measure_chance(self, mark: int) -> None:
        """Draw every action afresh for some episodes, if they are short or none is known.

        Otherwise the first round's serve, whose random actions were held for random times.
        """
        simulator, before = self.simulator, len(self.simulator.finished)
        length = simulator.count * (
            np.mean(list(map(len, self.baseline))) if self.baseline else np.inf
        )
        steps, known = min(_BASELINE * mark, _EPISODES * length), any(map(is_whole, self.baseline))
        if not self.baseline:
            steps = min((mark - simulator.taken) / 2, max(steps, _FIRST_ROUND))
        elif steps < (ENOUGH if known else 1) * length:
            return
        draw = partial(self.action_set.random, simulator.count, self.rng)
        episodes = self._episodes(lambda _: draw(), simulator.taken + int(steps))
        del simulator.finished[before:]  # they are no part of the learning curve
        if episodes and (not known or all(map(is_whole, episodes))):
            self.baseline, self.held = episodes, False

    def _reserve(self, steps: int) -> int:
        """Return how many of the last steps are for the trial: whole episodes, if there is room."""
        simulator, count = self.simulator, self.simulator.count
        recent = [length for *_, length in simulator.finished[-_EPISODES:]]
        length = max(*recent, *simulator.lengths, 1)
        usual = min(_TRIAL * steps / count, _EPISODES * length)
        wanted = length * int(
            max(1, usual / length, min(ENOUGH, _MOST_RESERVED * steps / count / length))
        )
        return count * min(wanted, (steps - simulator.taken) // count)

    def _try(self, policy: Policy, steps: int, final: bool) -> None:
        if own := self._episodes(policy.allowed_scores, steps):
            mark = getattr(self.simulator.env.spec, "reward_threshold", None)
            figures, self.problems = trial(policy, own, self.baseline, mark)
            self.trial = figures | {"final": final, "held": self.held}

    def _experience(self) -> Transitions:
        data, earlier = self.simulator.transitions(), self.earlier and self.earlier.experience
        return Transitions.concatenate([earlier, data]) if earlier else data

    def plan(self, rounds_left: int) -> Round | None:
        """Model the data so far. Nothing is planned while they give nothing to aim for."""
        if not self.simulator.recorded:
            return None
        data = self._experience()
        with serial_blas():
            tabulate = TableModel.of_labels if self.simulator.tabular else TableModel.of
            if model := tabulate(data, self.action_set, self.discount):
                table = TablePlanner(model)
                self.planner, self.scores = table, table.cautious()
                self.latest = self._round(data, partial(table.policy, self.scores))
            else:
                self._plan_on_models(data, rounds_left)
        return self.latest if self.scores else None

    def _plan_on_models(self, data: Transitions, rounds_left: int) -> None:
        late = rounds_left <= 2
        limit = np.bincount(data.episodes).max() if data.truncated.any() else np.inf
        effort = Effort.for_round(len(data), late, first=not self.past)
        task = data, self.action_set, self.discount, _PESSIMISM
        planner = Planner(*task, effort, self.rng, time_limit=limit)
        self.planner, self.scores = planner, None
        if self.selection:
            actor = as_actor(self.selection.winner(), planner.whitening)
        elif late or _has_aim(planner.ensemble.samples):
            actor = self._best_actor(planner, rounds_left)
        else:
            return
        self.scores = as_scores(actor, planner.whitening)
        self.past = [self.scores, *self.past[: _REMEMBERED - 1]]
        self.latest = self._round(data, partial(planner.policy, actor))

    def _best_actor(self, planner: Planner, rounds_left: int) -> Expansion:
        """Improve the best of the past plans and, unless this is the last round, of fresh ones."""
        known = [
            planner.ensemble.assess(as_actor(scores, planner.whitening)) for scores in self.past
        ]
        if rounds_left == 1 and known:
            return planner.improved([max(known, key=lambda assessment: assessment.score)]).actor
        ranked = planner.proposals(known, search=rounds_left % 2 == 0 or not known)
        return planner.improved(ranked[: 1 + (rounds_left == 2)]).actor

    def equip(self, rounds_left: int, until: int) -> None:
        """Give the behaviour the last plan and explorers, or at the end start Thompson sampling."""
        if self.planner is None:
            return
        if counter := self.counter:
            share = 1.0 if counter.has_untried else _SEARCHING if rounds_left > 2 else _SETTLED
            self.behaviour.adopt(self.scores, lambda: [counter], share)
            return
        lengths = [length for *_, length in self.simulator.finished[-LEAST_EPISODES:]]
        room = len(lengths) == LEAST_EPISODES and sum(lengths) <= until - self.simulator.taken
        if rounds_left == 1 and room and len(self.past) > 1 and isinstance(self.planner, Planner):
            self.selection = ThompsonSampling(self.past, self.simulator.count, self.rng)
            return
        # Until something has ended an episode, a goal may still be out there.
        counting = isinstance(self.planner, TablePlanner)  # It knows nothing of the untried.
        searching = rounds_left > 2 and (counting or not self.planner.data.terminated.any())
        share = _AIMLESS if self.scores is None else _SEARCHING if searching else _SETTLED
        planner, floor = self.planner, lowest_decent_reward(self.planner.data)

        @cache  # A short round may well need none.
        def explorers() -> Sequence[Scores]:
            with serial_blas():
                return planner.explorers()

        self.behaviour.adopt(self.scores, explorers, share, floor)

    def _round(self, data: Transitions, make: Callable[..., KernelLaw]) -> Round:
        """Return the round whose policy `make` builds, with a record of the run so far."""
        before: Any = self.earlier.info if self.earlier else {"steps": 0, "episodes": []}
        episodes = [[before["steps"] + end, total] for _, end, total, _ in self.simulator.finished]
        info: dict[str, Any] = {
            "method": "train",
            "env": getattr(self.simulator.env.spec, "id", None),
            "seed": self.seed,
            "steps": before["steps"] + self.simulator.taken,
            "episodes": before["episodes"] + episodes,
            "trial": self.trial,
            "problems": reward_problems(data) or self.problems,
        }
        record = {"info": info, "layout": self.simulator.structure, "experience": data}
        make = partial(make, fingerprints=fingerprints(data), **record)
        make = self.guard.shielding(make) if self.guard else make
        return Round(info["steps"], [total for _, total in info["episodes"]], make)

    def _failure(self, error: Exception) -> SimulatorError:
        cause = error if isinstance(error, InputError) else f"It raised {error!r}."
        failure = SimulatorError(f"The environment failed at step {self.simulator.taken}. {cause}")
        latest = self.plan(1)
        failure.policy = latest and latest.policy
        return failure


def _marks(done: int, total: int) -> list[int]:
    """Return the steps after which to plan: each a fixed factor more than the one before."""
    marks = [total, max(int(_DRESS_REHEARSAL * total), (done + total) // 2)]
    while marks[-1] > max(_FIRST_ROUND, _GROWTH * done):
        marks.append(int(marks[-1] / _GROWTH))
    return sorted({mark for mark in marks if mark > done})


def _has_aim(samples: Samples) -> bool:
    """Whether anything but the price of the action has been seen to affect the return."""
    if samples.terminated.any():
        return True
    prices = np.column_stack([samples.actions, samples.actions**2, np.abs(samples.actions)])
    prices = np.column_stack([prices, np.ones(len(prices))]).astype(float)
    unexplained = samples.rewards - prices @ np.linalg.lstsq(prices, samples.rewards)[0]
    return bool(np.abs(unexplained).max() > 1e-4)
