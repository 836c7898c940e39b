"""The loop of `train`: rounds that alternate acting and planning."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from kernelrl.agents.policy import Policy, RecallingPolicy
from kernelrl.api.constrained import Guard
from kernelrl.api.contests import Contests
from kernelrl.api.returns import episodes_of, reward_problems
from kernelrl.api.trials import Trials
from kernelrl.checks import Array, Floats
from kernelrl.compute.threads import serial_blas
from kernelrl.data.fingerprints import fingerprints
from kernelrl.data.simulator import Simulator
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError, SimulatorError
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.history import History, typical_law
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.laws.smoother import Smoother
from kernelrl.models.regression.divergence import lowest_decent_reward
from kernelrl.models.regression.ensemble import Assessment
from kernelrl.models.regression.samples import check_dimensions
from kernelrl.models.table import TableModel
from kernelrl.solvers.online.counting import CountingExplorer
from kernelrl.solvers.online.exploration import Behaviour, EarlyResets, Scores
from kernelrl.solvers.online.learner import Learner
from kernelrl.solvers.online.memoryless import memoryless
from kernelrl.solvers.online.portfolio import Portfolio
from kernelrl.solvers.online.representation import Representation
from kernelrl.solvers.policy_search.planner import Planner
from kernelrl.solvers.tabular import TablePlanner

__all__ = ["Round", "Run"]

_FIRST_ROUND = 400
_GROWTH = 1.45
_STEPS_PER_UPDATE, _GROWTH_PER_UPDATE = 100, 0.01  # of the actor-critic
_DRESS_REHEARSAL = 0.87  # of the steps: the last plans are tried out on the rest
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
        known: transitions from before the run.
    """

    def __init__(
        self,
        simulator: Simulator,
        discount: float,
        seed: int,
        rng: np.random.Generator,
        earlier: Policy | None,
        effort: float = 1.0,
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
        self.learner = Learner(self.action_set, discount, effort, rng)
        self.view = Representation(self.action_set, len(simulator.names), simulator.count)
        self.trials, self.resets = Trials(simulator, self._episodes), EarlyResets(discount, rng)
        self.portfolio = Portfolio(self.learner, effort)
        self.contests = Contests(simulator, self.portfolio, self._restart, self._step)
        self.counter: CountingExplorer | None = None
        if simulator.tabular:
            self.counter = CountingExplorer(self.action_set, rng)
            simulator.watcher = self.counter.learn
        self._following = False
        self.known: list[Transitions] = []
        self.latest: Round | None = None
        self.planner: Planner | TablePlanner | None = None
        self.scores: Smoother | None = None
        self.report: Callable[[], object] = lambda: None
        self.guard: Guard | None = None
        if earlier:
            self._resume(earlier)

    def learn_from(self, log: Transitions) -> None:
        """Add transitions from before the run, whose episodes' rows are in order."""
        self.known.append(log)
        self.learner.teach(log.states, self.action_set.encode(log.actions))
        if self.counter:
            self.counter.learn_all(log)

    def follow(self, choose: Callable[[], Array]) -> None:
        """Follow a controller until there is a plan, and offer its imitation as one."""

        def scores(states: Floats) -> Floats:
            chosen = self.action_set.encode(choose())
            self.learner.teach(states, chosen)
            return chosen

        self.behaviour.adopt(scores)
        self._following = True

    def complete(self, steps: int, callback: Callable[[Round], bool | None] | None) -> Policy:
        """Take the steps, and return the last policy."""
        done = self.earlier.info["steps"] if self.earlier else 0
        self.portfolio.budget = done + steps
        try:
            marks = [mark - done for mark in _marks(done, done + steps)]
            if len(self.known) > bool(self.earlier) and not self.behaviour.has_policy:
                self.plan(len(marks) + 2)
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
        simulator, trials = self.simulator, self.trials
        first = not (simulator.taken or self.planner or self.behaviour.has_policy)
        if rounds_left == 2 and not first:
            trials.measure_chance(mark, partial(self.action_set.random, rng=self.rng))
        reserve, early = (
            trials.reserve(mark) if rounds_left == 1 and trials.baseline else (0, False)
        )
        if early and self.latest:
            self._try(self.latest.policy, mark, final=False)
            return self.plan(rounds_left)
        before = simulator.taken
        if isinstance(self.planner, Planner) and self.learner.best:
            hold = self.contests.hold_final if rounds_left == 1 else self.contests.hold
            hold(self.planner, mark - reserve)
        self.equip(rounds_left, mark - reserve)
        if self.portfolio.practises and not self.contests.chosen:
            self._practise(before, mark - reserve)
        self.gather(mark - reserve)
        if first and simulator.recorded:
            trials.baseline = episodes_of(simulator.transitions())
        planned = self.plan(rounds_left)
        if planned and reserve:
            self._try(planned.policy, mark, final=True)
            make = partial(replace, planned.policy)
            planned = self.latest = self._round(self._experience(), make)
        return planned

    def gather(self, until: int, actor: Scores | None = None) -> None:
        """Act until `until` steps of this run are taken, or one more would pass it."""
        simulator = self.simulator
        while simulator.taken + simulator.count <= until:
            ended = self._step(actor or self.behaviour)
            if actor is None:
                if self.resets.due(simulator.lengths[0]):
                    self._restart()
                    ended = [0]
                self.behaviour.notice(simulator.rewards, ended)

    def plan(self, rounds_left: int) -> Round | None:
        """Model the data so far. Nothing is planned while they give nothing to aim for."""
        if not (self.simulator.recorded or self.known):
            return None
        data = self._experience()
        with serial_blas():
            tabulate = TableModel.of_labels if self.simulator.tabular else TableModel.of
            if model := tabulate(data, self.action_set, self.discount):
                table = TablePlanner(model)
                self.planner, self.scores = table, table.cautious()
                self.view.adopt(History())
                self._forget(len(data.names))
                self.latest = self._round(data, partial(table.policy, self.scores))
            else:
                self._plan_on_models(data, rounds_left)
        return self.latest if self.scores else None

    def equip(self, rounds_left: int, until: int) -> None:
        """Give the behaviour the last plan and explorers."""
        planner, count = self.planner, self.simulator.count
        if planner is None or (self._following and self.scores is None):
            return
        if counter := self.counter:
            share = 1.0 if counter.has_untried else _SEARCHING if rounds_left > 2 else _SETTLED
            self.behaviour.adopt(self.scores, lambda: [counter], share)
            return
        counting = isinstance(planner, TablePlanner)  # It knows nothing of the untried.
        # Until something has ended an episode, a goal may still be out there.
        searching = rounds_left > 2 and (counting or not planner.data.terminated.any())
        searching &= not self.portfolio.practises
        share = _AIMLESS if self.scores is None else _SEARCHING if searching else _SETTLED
        self.resets.consider(
            planner.data, self.simulator.time_limit, possible=count == 1 and not counting
        )

        @cache  # A short round may well need none.
        def explorers() -> Sequence[Scores]:
            with serial_blas():
                return planner.explorers()

        with serial_blas():
            policy = self.scores if counting else self.portfolio.behaviour()
        self.behaviour.adopt(policy, explorers, share, lowest_decent_reward(planner.data))

    def _practise(self, learnt: int, until: int) -> None:
        """Act and update the actor-critic in turn. It has had its updates for `learnt` steps."""
        simulator = self.simulator
        while learnt < simulator.taken or learnt + simulator.count <= until:
            with serial_blas():
                self.portfolio.practise(self.view.of(self._experience()), simulator.taken - learnt)
            learnt = simulator.taken
            stride = max(_STEPS_PER_UPDATE, int(_GROWTH_PER_UPDATE * learnt), simulator.count)
            self.gather(min(until, learnt + stride))

    def _step(self, actor: Scores) -> list[int]:
        """Take one step in each copy, and return those whose episodes it ended."""
        simulator = self.simulator
        states = self.view.states(simulator.states, simulator.lengths)
        actions = self.action_set.decode(actor(states))
        actions = self.guard(actions) if self.guard else actions
        self.view.remember(states, actions)
        try:
            ended = simulator.step(actions)
        except Exception as error:
            raise self._failure(error) from error
        if simulator.taken % 128 < simulator.count:
            self.report()
        if self.guard and self.guard.ends_episode:
            self._restart()
            return [0]
        return ended

    def _restart(self, seed: int | None = None) -> Floats:
        """Reset every copy, and return their states."""
        try:
            self.simulator.restart(seed)
        except Exception as error:
            raise self._failure(error) from error
        return self.view.states(self.simulator.states, self.simulator.lengths)

    def _resume(self, earlier: Policy) -> None:
        same_actions = np.array_equal(earlier.action_set.table, self.action_set.table)
        if len(earlier.names) != len(self.simulator.names) or not same_actions:
            raise InputError("The run to resume had other observations or actions.")
        assert earlier.experience is not None
        self.learn_from(earlier.experience)
        self.learner.lessons.clear()  # Its policy is a better start than its exploration.
        law: KernelLaw = earlier
        self.view.periods = earlier.evidence.projection.periods
        if isinstance(earlier, RecallingPolicy):
            law = earlier.law
            self.view.adopt(earlier.history)
        self.learner.past = [scores for scores in law.scores if scores.linear is not None]
        self.behaviour.adopt(law.scores[0])

    def _episodes(self, actor: Scores, until: int) -> list[Transitions]:
        """Return new episodes of one actor, with no exploration."""
        simulator, before = self.simulator, self.simulator.recorded
        if simulator.taken + simulator.count > until:
            return []
        if any(simulator.lengths):
            self._restart()
        self.gather(until, actor)
        fresh = simulator.recorded > before
        return episodes_of(simulator.transitions()[before:]) if fresh else []

    def _try(self, policy: Policy, steps: int, final: bool) -> None:
        law = policy.law if isinstance(policy, RecallingPolicy) else policy
        self.trials.run(law, steps, final, self.view.timed if law is policy else self.view.of)

    def _experience(self) -> Transitions:
        parts = [self.simulator.transitions()] if self.simulator.recorded else []
        for own in parts:
            self.view.find_time_limit(own)
        parts = list(map(self.view.timed, parts))
        data = Transitions.concatenate([*self.known, *parts]) if self.known else parts[0]
        data.periods = self.view.declared
        return data

    def _plan_on_models(self, data: Transitions, rounds_left: int) -> None:
        learner, view = self.learner, self.view
        # The last round only mends the plan that was tried, so its states stay as they are.
        if (rounds_left > 1 or not learner.past) and view.revise(data, self.rng):
            self._forget(view.history.width(len(data.names), self.action_set))
        planner = self.planner = self.portfolio.learn(
            view.of(data), rounds_left, self.contests.chosen
        )
        self.scores = learner.past[0] if learner.best else None
        if learner.best:
            d, filtered = len(data.names), bool(self.guard)
            make = partial(_law_of, planner, learner.best, view.history, d, filtered)
            self.latest = self._round(data, make)

    def _forget(self, width: int) -> None:
        self.learner.forget(width)
        self.portfolio.forget()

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
            "trial": self.trials.figures,
            "problems": reward_problems(data) or self.trials.problems,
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


def _law_of(
    planner: Planner, best: Assessment, history: History, d: int, filtered: bool, **record: Any
) -> KernelLaw:
    """Return an actor's law for readings of d numbers, with memory if it or a filter needs that."""
    if not history:
        return planner.policy(best.actor, **record)
    law = planner.policy(best.actor)
    typical = replace(typical_law(law, d), **record)
    if not filtered and (scores := memoryless(planner, best, d)):
        return replace(typical, scores=(scores,))
    return RecallingPolicy.around(law, history, typical)


def _marks(done: int, total: int) -> list[int]:
    """Return the steps after which to plan: each a fixed factor more than the one before."""
    marks = [total, max(int(_DRESS_REHEARSAL * total), (done + total) // 2)]
    while marks[-1] > max(_FIRST_ROUND, _GROWTH * done):
        marks.append(int(marks[-1] / _GROWTH))
    return sorted({mark for mark in marks if mark > done})
