"""What `train` makes of its data after each round, and what it carries to the next."""

from collections import deque

import numpy as np

from kernelrl.checks import Floats
from kernelrl.data.transitions import Transitions
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.smoother import Smoother
from kernelrl.models.regression.actors import as_actor, as_scores
from kernelrl.models.regression.choices import Examples
from kernelrl.models.regression.ensemble import Assessment
from kernelrl.models.regression.limits import Barriers
from kernelrl.models.regression.model import Pessimism
from kernelrl.models.regression.samples import Samples
from kernelrl.models.regression.selection import DynamicsSelection
from kernelrl.solvers.online.exploration import Scores
from kernelrl.solvers.online.look_ahead import LookAhead
from kernelrl.solvers.policy_search.effort import Effort
from kernelrl.solvers.policy_search.planner import Planner
from kernelrl.solvers.policy_search.policy_gradient import IMITATED, ascend, imitation
from kernelrl.solvers.policy_search.policy_iteration import fit_actor, improve

__all__ = ["Learner", "has_aim"]

_PESSIMISM = Pessimism(0.005, lenient=True)
_REMEMBERED = 4
_LESSONS, _LEAST_LESSONS = 2000, 100
# What a look-ahead must gain, in typical values, to be worth following or catching up with.
_ROOM, _ROOM_OF_NETWORKS = 0.02, 0.005
_MOST_ITERATIONS = 12  # of policy iteration on a network
_HEAT = 0.25  # of the steps of gradient ascent, for each contender


class Learner:
    """Models of the data so far, and the best actor on them.

    Attributes:
        planner, best: of the last round. There is no best while nothing gives an aim.
        barriers: the limits that a safety filter keeps, if there is one.
        past: the last rounds' scores, the latest first.
        lessons: the latest states, with the scores that the look-ahead or the user chose there.
    """

    def __init__(
        self, action_set: ActionSet, discount: float, effort: float, rng: np.random.Generator
    ) -> None:
        self._action_set, self._discount = action_set, discount
        self._effort, self._rng = effort, rng
        self._dynamics = DynamicsSelection()
        self._has_room = False
        self.barriers: Barriers | None = None
        self.planner: Planner | None = None
        self.best: Assessment | None = None
        self.past: list[Smoother] = []
        self.lessons: deque[tuple[Floats, Floats]] = deque(maxlen=_LESSONS)

    def model(self, data: Transitions, rounds_left: int) -> Planner:
        """Model the data. There is no best actor until one is planned or adopted."""
        late, smooth = rounds_left <= 2, bool(self._action_set.ranged.all())
        effort = Effort.for_round(len(data), late, not self.past, smooth, self._effort)
        self._dynamics.prepare(effort.width, effort.descents)
        self.planner, self.best = self._planner(data, effort), None
        return self.planner

    def plan(self, rounds_left: int, locally: bool) -> Smoother:
        """Find the best actor on the models, or if `locally`, only improve the latest one."""
        assert self.planner is not None
        self.best = self._best(self.planner, rounds_left, locally)
        scores = as_scores(self.best.actor, self.planner.whitening)
        kept = self._last_word(self.planner, scores) if rounds_left == 1 and self.past else scores
        if kept is not scores:
            self.adopt(kept)
        return self._remembered(kept)

    def adopt(self, scores: Smoother) -> None:
        """Take a policy for the best, whatever the models say."""
        assert self.planner is not None
        self.best = self._assess(self.planner, self._remembered(scores))

    def teach(self, states: Floats, scores: Floats) -> None:
        """Take in choices that are worth imitating."""
        self.lessons.extend(zip(states[-_LESSONS:], scores[-_LESSONS:].copy(), strict=True))

    def forget(self, width: int) -> None:
        """Drop what does not suit new states of this width."""
        self.past = []
        if self.lessons and len(self.lessons[0][0]) != width:
            self.lessons.clear()

    def behaviour(self) -> Scores | None:
        """Return what to follow: the best actor or, while that gains much on it, a look-ahead."""
        if not (self.planner and self.best):
            return None
        return self._look_ahead(self.planner, self.best) if self._has_room else self.past[0]

    def _planner(self, data: Transitions, effort: Effort) -> Planner:
        limit = np.bincount(data.episodes).max() if data.truncated.any() else np.inf
        task = data, self._action_set, self._discount, _PESSIMISM, effort, self._rng
        return Planner(*task, time_limit=limit, dynamics=self._dynamics, barriers=self.barriers)

    def _last_word(self, planner: Planner, scores: Smoother) -> Smoother:
        """Return the last plan, if it beats the best earlier one on models that made neither.

        No real steps will try the last plan, and its gain may come from its own models' errors.
        Those can judge the earlier plans, though, of which the latest may have just failed.
        """
        judge = self._planner(planner.data, planner.effort)
        last, *earlier = (self._assess(judge, each).score for each in [scores, *self.past])
        best = np.argmax(np.add(earlier, [self._assess(planner, each).score for each in self.past]))
        return scores if last > earlier[best] else self.past[best]

    def _remembered(self, scores: Smoother) -> Smoother:
        self.past = [scores, *(each for each in self.past if each is not scores)][:_REMEMBERED]
        return scores

    def _look_ahead(self, planner: Planner, known: Assessment) -> LookAhead:
        return LookAhead(planner.ensemble, planner.whitening.projection, known, self.teach)

    def _examples(self, planner: Planner) -> Examples:
        states, scores = map(np.array, zip(*self.lessons, strict=True))
        return Examples(planner.whitening.projection(states), scores, np.ones(len(states)))

    def _assess(self, planner: Planner, scores: Smoother) -> Assessment:
        return planner.ensemble.assess(as_actor(scores, planner.whitening))

    def _best(self, planner: Planner, rounds_left: int, locally: bool) -> Assessment:
        """Improve the best of the past plans and, unless this is the last round, of fresh ones."""
        known = [self._assess(planner, scores) for scores in self.past[: 1 if locally else None]]
        if self.lessons and not known:
            examples = self._examples(planner)
            blank = planner.ensemble.blank(planner.effort.centres)
            known = [planner.ensemble.assess(fit_actor(blank, self._action_set.table, examples, 4))]
        ranked = sorted(known, key=lambda each: -each.score)
        search = rounds_left % 2 == 0 or not self.past
        if not locally and (search or (rounds_left > 1 and not ranked[0].actor.layers)):
            ranked = planner.proposals(known, search)
        best = ranked[0]
        if not best.actor.layers:
            kernels = [each for each in ranked if not each.actor.layers]
            best = planner.improved(kernels[: 1 + (rounds_left == 2)])
        return self._deepened(planner, best) if planner.effort.ascents else best

    def _deepened(self, planner: Planner, best: Assessment) -> Assessment:
        """Go on with a network, if a look-ahead shows room for improvement."""
        room = self._look_ahead(planner, best).headroom() * (1 - self._discount)
        self._has_room = room > _ROOM
        worthwhile = room > (_ROOM_OF_NETWORKS if best.actor.layers else _ROOM)
        best = self._ascended(planner, best) if worthwhile else best
        if best.actor.layers and planner.data.terminated.any():  # An ending has no gradient.
            effort = planner.effort
            iterations = min(effort.iterations, _MOST_ITERATIONS)
            best = improve(planner.ensemble, best, iterations, effort.states, effort.centres)
        return best

    def _ascended(self, planner: Planner, best: Assessment) -> Assessment:
        """Train networks from the best actor and from the look-ahead's choices."""
        ensemble, steps, starts = planner.ensemble, planner.effort.ascents, [best]
        if not best.actor.layers:
            points = ensemble.states_of(best, IMITATED)
            starts = [ensemble.assess(imitation(points, best.actor(points), self._rng))]
        if self._has_room and len(self.lessons) >= _LEAST_LESSONS:
            pupil = imitation(*self._examples(planner)[:2], self._rng)
            starts.append(ensemble.assess(pupil))
            starts = [ascend(ensemble, start, int(_HEAT * steps)) for start in starts]
            steps -= 2 * int(_HEAT * steps)
        found = ascend(ensemble, max(starts, key=lambda each: each.score), steps)
        return found if found.score > best.score else best


def has_aim(samples: Samples) -> bool:
    """Return whether anything but the price of the action has been seen to affect the return."""
    if samples.terminated.any():
        return True
    prices = np.column_stack([samples.actions, samples.actions**2, np.abs(samples.actions)])
    prices = np.column_stack([prices, np.ones(len(prices))]).astype(float)
    unexplained = samples.rewards - prices @ np.linalg.lstsq(prices, samples.rewards)[0]
    return bool(np.abs(unexplained).max() > 1e-4)
