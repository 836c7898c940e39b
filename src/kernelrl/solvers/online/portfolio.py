"""What `train` follows and returns: its plans or, while those disappoint, whatever earns most.

A plan seeks out its model's errors, such as a hinge that spins by itself. So under continuous
actions each is tried in the task first. After some that fall short, the next contest also has the
last winner, some linear policies and an actor-critic that rests on real steps. After more, the
model only improves the winner, since its ranking is not to be trusted.
"""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from kernelrl.data.transitions import Transitions
from kernelrl.laws.smoother import Smoother
from kernelrl.models.regression.actors import as_scores
from kernelrl.solvers.online.actor_critic import ActorCritic
from kernelrl.solvers.online.contest import Standings
from kernelrl.solvers.online.exploration import Scores
from kernelrl.solvers.online.learner import Learner, has_aim
from kernelrl.solvers.policy_search.evolution import linear_actor
from kernelrl.solvers.policy_search.planner import Planner

__all__ = ["Portfolio"]

_LEAST_SAMPLES = 800  # Before that every plan disappoints, and there are no steps to spare.
_LEAST_BUDGET = 8000  # steps. In a shorter run, an actor-critic cannot catch up with the plans.
_SAMPLES_PER_RIVAL, _MOST_RIVALS, _SEARCH = 4000, 6, 0.7
_DOUBT, _DISTRUST, _REDEEMED = 1.5, 3.0, 0.5  # in plans that fell short
_WINS_TO_SKIP_A_PLAN = 2
_UPDATES, _MOST_UPDATES = 100, 1.2  # for each step; the first is over the root of the samples
_WARM_UP = 1000  # steps' worth of updates


class _Origin(Enum):
    PLAN = auto()  # this round's
    ACTOR_CRITIC = auto()
    OTHER = auto()


class _Entrant(NamedTuple):
    scores: Smoother
    origin: _Origin


class Portfolio:
    """The learner's plans and their rivals.

    Attributes:
        budget: the steps of the whole run.
        practises: whether the actor-critic acts and learns in this round.
    """

    def __init__(self, learner: Learner, effort: float) -> None:
        self._learner, self._effort, self.budget = learner, effort, 0
        self.forget()

    def forget(self) -> None:
        """Start afresh, as on new states."""
        self.practises = self._favoured = False
        self._actor_critic: ActorCritic | None = None
        self._entrants: list[_Entrant] = []
        self._rivals: list[_Entrant] = []
        self._champion: _Entrant | None = None
        self._wins, self._shortfalls = 0, 0.0  # of the actor-critic in a row, and of the plans

    @property
    def is_long(self) -> bool:
        """Whether the run has steps to spare for contests."""
        return self.budget >= _LEAST_BUDGET

    @property
    def contested(self) -> bool:
        """Whether the plans have anything to beat."""
        return self._doubts or self.practises

    @property
    def entrants(self) -> list[Smoother]:
        """The policies to try before the next round, the favourite first. There may be none."""
        return [entrant.scores for entrant in self._entrants + self._rivals]

    @property
    def finalists(self) -> list[Smoother]:
        """The policies of which to return one, the favourite first."""
        return (self.contested and [each.scores for each in self._entrants]) or self._learner.past

    def learn(self, data: Transitions, rounds_left: int, chosen: Smoother | None) -> Planner:
        """Model the data, and find the next entrants unless the final policy is `chosen`."""
        planner = self._learner.model(data, rounds_left)
        self._entrants, self._rivals, trusted = [], [], chosen or self._incumbent()
        last = rounds_left == 1 and trusted  # A new plan would go untried.
        if not last and (rounds_left <= 2 or has_aim(planner.ensemble.samples)):
            self._enter(planner, rounds_left)
        if trusted:
            self._learner.adopt(trusted)
        return planner

    def settle(self, standings: Standings, planner: Planner) -> None:
        """Take in how the first `entrants` fared."""
        entrants = (self._entrants + self._rivals)[: len(standings.disappointing)]
        winner, planned = entrants[standings.winner], False
        for entrant, disappointing in zip(entrants, standings.disappointing, strict=True):
            if entrant.origin is _Origin.PLAN:
                change = 1.0 if disappointing else -_REDEEMED
                self._shortfalls, planned = max(self._shortfalls + change, 0), True
        own = winner.origin is _Origin.ACTOR_CRITIC
        self._wins = own * (1 + planned * self._wins)
        self._champion = winner if own else _Entrant(winner.scores, _Origin.OTHER)
        self._favoured = own or (self._doubts and bool(standings.disappointing[standings.winner]))
        # Having lost to a policy that keeps its promise, it sits out every other round.
        self.practises = self._favoured or (self._doubts and not self.practises)
        self._learner.adopt(winner.scores)
        if self.practises:
            self._prepare(winner, planner)

    def behaviour(self) -> Scores | None:
        return self._actor_critic if self.practises else self._learner.behaviour()

    def practise(self, data: Transitions, steps: int) -> None:
        """Let the actor-critic learn from the data, of which so many steps are new."""
        assert self._actor_critic is not None
        share = min(_UPDATES / len(data) ** 0.5, _MOST_UPDATES)
        self._actor_critic.learn(data, int(self._effort * share * steps))

    @property
    def _doubts(self) -> bool:
        return self._shortfalls >= _DOUBT

    def _incumbent(self) -> Smoother | None:
        """Return what to hand over if the run stops here, unless that is the new plan."""
        if self._favoured and self._actor_critic:
            return self._actor_critic.scores
        return self._champion.scores if self._doubts and self._champion else None

    def _enter(self, planner: Planner, rounds_left: int) -> None:
        entrants, data = [self._champion] if self._champion else [], planner.data
        if self._wins < _WINS_TO_SKIP_A_PLAN:
            plan = self._learner.plan(rounds_left, locally=self._shortfalls >= _DISTRUST)
            entrants.insert(0, _Entrant(plan, _Origin.PLAN))
        if self.practises and self._actor_critic:
            own = _Entrant(self._actor_critic.scores, _Origin.ACTOR_CRITIC)
            entrants.insert(0 if self._favoured else 1, own)
        smooth = planner.ensemble.action_set.ranged.all()
        if smooth and self.is_long and len(data) >= _LEAST_SAMPLES:
            self._entrants = entrants if self.contested else entrants[:1]
            # Where episodes terminate, a contest needs its steps for whole ones.
            if self._doubts and rounds_left > 2 and not data.terminated.any():
                self._rivals = _linear_rivals(planner)

    def _prepare(self, winner: _Entrant, planner: Planner) -> None:
        """Let the actor-critic go on from the winner, if that had anything to beat."""
        own = winner.origin is _Origin.ACTOR_CRITIC
        if self._actor_critic is None:
            self._actor_critic = ActorCritic(planner)
        elif own:
            self._actor_critic.scores = winner.scores
        else:
            self._actor_critic.imitate(winner.scores, planner)
        self._actor_critic.adopt(planner)
        if not own:
            self.practise(planner.data, _WARM_UP)


def _linear_rivals(planner: Planner) -> list[_Entrant]:
    """Return the results of separate searches. Those that lose correct the model where it erred."""
    count = int(np.clip(len(planner.data) / _SAMPLES_PER_RIVAL, 1, _MOST_RIVALS))
    actors = (linear_actor(planner.ensemble, 2, _SEARCH) for _ in range(count))
    return [_Entrant(as_scores(actor, planner.whitening), _Origin.OTHER) for actor in actors]
