"""Judge a policy: by running it, by an estimate from a log, or by saying that neither was done."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from kernelrl.agents.shielded import ShieldedPolicy
from kernelrl.api.estimate import estimate
from kernelrl.api.fit import WORSE
from kernelrl.api.returns import episodes_of, promise, shortfalls, trial_text
from kernelrl.data.episodes import logged_value
from kernelrl.data.fingerprints import fingerprints
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InfeasibleWarning
from kernelrl.laws.explanation import THIN_SUPPORT, shown
from kernelrl.reporting import curves
from kernelrl.reporting.coordinates import thinned
from kernelrl.reporting.planes import Run, as_runs
from kernelrl.reporting.subject import Subject
from kernelrl.reporting.verdict import (
    MISJUDGED,
    Findings,
    Grade,
    Judgement,
    Plots,
    between,
    ranges,
    region,
    share,
)
from kernelrl.solvers.offline.estimate import Estimate

__all__ = ["in_environment", "judge_episodes", "judge_estimate", "on_log", "untried"]

_RECORDED_STEPS, _SCORED_STEPS = 3000, 15_000
_EPISODES = 5, 100
_STRAYING = 0.05  # a share of steps far from the data that deserves a caution
_SCATTERED, _COMPARED = 2048, 20_000
_ALIKE = 0.1  # of a continuous action's range


def in_environment(subject: Subject, env: Any, episodes: int | None, seed: int) -> Findings:
    """Judge fresh episodes, and say where they leave the policy's data or belie its values."""
    verdict, data, plot = judge_episodes(subject.source, env, episodes, seed)
    verdict.cautions += _coverage(subject, data, "the steps it took in the sample episodes")
    verdict.cautions += _misjudged(subject, data)
    return Findings(verdict, as_runs(subject, data), "fresh episodes under the policy", plot)


def judge_episodes(
    policy: Any, env: Any, episodes: int | None, seed: int
) -> tuple[Judgement, Transitions, Plots]:
    """Score fresh episodes beside random actions. By default, as many as fit a number of steps."""
    from kernelrl.api.collect import collect
    from kernelrl.api.evaluate import evaluate, run_episodes

    name, mark = _task(env)
    data = collect(env, policy, _RECORDED_STEPS, seed)
    if episodes is None:
        episodes = int(np.clip(_SCORED_STEPS * (data.episodes.max() + 1) // len(data), *_EPISODES))
    scores = evaluate(policy, env, episodes, seed)
    draws = policy.action_set.random(10_007, np.random.default_rng(seed))
    actions = cycle(policy.action_set.decode(draws))
    random: Any = partial(_following, actions)
    if isinstance(policy, ShieldedPolicy):  # or they might earn more by breaking the limits
        random = policy.asking(lambda states: [next(actions) for _ in np.atleast_2d(states)])
    with warnings.catch_warnings(action="ignore", category=InfeasibleWarning):
        chance = run_episodes(random, env, max(episodes // 3, _EPISODES[0]), seed)
    verdict = _scored(scores, chance, mark, name)
    verdict.figures |= {"env": name, "episodes": episodes, "pass_mark": mark}
    if scores.steps_outside is not None:
        verdict.figures["steps_outside"] = scores.steps_outside
    groups = {"policy": scores, "random actions": chance}
    return verdict, data, {f"Returns in {name}": lambda ax: curves.returns(groups, ax, mark)}


def on_log(
    subject: Subject, data: Transitions | None, seed: int, progress: Callable[[float], None] | None
) -> Findings:
    """Judge an estimate from a log, and compare the policy's data and actions with the log's."""
    verdict, plot = judge_estimate(subject.source, data, seed, progress)
    verdict.cautions += _coverage(subject, data, "this log's rows")
    if data is not None:
        verdict.how_good.append(_agreement(subject, thinned(data, _COMPARED)))
    return Findings(verdict, as_runs(subject, data), "logged episodes, not the policy's own", plot)


def judge_estimate(
    policy: Any, data: Transitions | None, seed: int, progress: Callable[[float], None] | None
) -> tuple[Judgement, Plots]:
    """Estimate from a log. A saved estimate serves for the policy's own log, or for none."""
    if data is None or _has_estimate_for(policy, data):
        result = Estimate(**policy.info["estimate"])
    else:
        result = estimate(policy, data, seed, progress=progress)
    verdict = _estimated(result)
    own = data is None or _was_fitted_to(policy, data)
    if own and policy.info.get("improves_on_log") and verdict.grade == "fair":
        verdict.grade = "good"
        verdict.headline = "From the same starts, it does better than the log."
    if policy.info.get("imitates"):
        imitates = "Its log gave no evidence for anything better, so it imitates it."
        if verdict.grade == "good" and own:
            verdict.grade, verdict.headline = "fair", imitates
        else:
            verdict.how_good.append(imitates)
    plot: Plots = {"Estimated value": lambda ax: curves.estimate(result, ax)}
    return verdict, plot if result.interval else {}


def untried(subject: Subject, reason: str = "") -> Findings:
    """Say what little is known of a policy with no environment and no log."""
    info, experience = subject.source.info, subject.source.experience
    verdict = Judgement("unknown", "This policy has not been tested.")
    verdict.how_good.append(f"{reason} Name an environment or a log to find out.".strip())
    verdict.how_sure.append("The values below are the policy's own beliefs, and are unchecked.")
    if info.get("trial"):
        verdict.headline = "This policy has been tried only briefly, as its training ended."
        verdict.how_good.insert(0, trial_text(info["trial"]))
    elif totals := [total for _, total in info.get("episodes", [])[-5:]]:
        verdict.how_good.append(
            f"Its last {len(totals)} training episodes, with exploration, averaged "
            f"{shown(np.mean(totals))}."
        )
    verdict.cautions += _coverage(subject, None, "")
    runs: list[Run] = []
    if experience is not None:
        latest = np.isin(experience.episodes, np.unique(experience.episodes)[-4:])
        runs = as_runs(subject, experience[latest])
    return Findings(verdict, runs, "the last training episodes, with exploration")


def _following(actions: Iterator[Any], _observation: Any) -> Any:
    return next(actions)


def _task(env: Any) -> tuple[str, float | None]:
    """Return the environment's name and the reward threshold that it declares."""
    from kernelrl.data.simulator import opened

    if isinstance(env, str):
        with opened(env, 0) as simulator:
            env = simulator.env
    spec = getattr(env, "spec", None)
    return (spec.id, spec.reward_threshold) if spec else ("the environment", None)


def _scored(scores: Any, chance: Any, mark: float | None, name: str) -> Judgement:
    (low, high), count, totals = scores.interval, len(scores.returns), scores.returns
    grade, headline = _graded(scores, chance, mark, name)
    good = [
        f"Its mean return in {name} is {shown(scores.mean)}, against {shown(chance.mean)} for "
        "random actions.",
        f"Single episodes gave {between((totals.min(), totals.max()))}." * bool(np.ptp(totals)),
    ]
    if np.ptp(np.append(scores.lengths, chance.lengths)):
        good.append(
            f"Episodes lasted {scores.lengths.mean():,.0f} steps on average, against "
            f"{chance.lengths.mean():,.0f}."
        )
    sure = f"The mean is of {count} fresh episodes, and its 90% interval is {between((low, high))}."
    if not np.ptp(totals):
        sure = f"Each of {count} fresh episode(s) gave that same return."
    rare = 1 - 0.1 ** (1 / count)  # a chance at which one trial in ten would see no failure
    unseen = (
        f"A failure that strikes in under {max(rare, 0.01):.0%} of episodes may have gone unseen."
    )
    figures = {"mean": scores.mean, "interval": [low, high], "random_mean": chance.mean}
    problems = [headline] * (grade == "poor")
    return Judgement(
        grade, headline, list(filter(None, good)), [sure, unseen], [], figures, problems
    )


def _graded(scores: Any, chance: Any, mark: float | None, name: str) -> tuple[Grade, str]:
    """Every grade but "unknown" rests on an interval, or on the tests that `train` makes."""
    (low, high), count = scores.interval, len(scores.returns)
    if count < _EPISODES[0]:
        return "unknown", f"Too few episodes were run to judge it: {count}."
    if mark is not None and low >= mark:
        return "good", f"It passes the mark of {mark:g} that {name} sets."
    for problem in shortfalls(scores.returns, chance.returns, mark):
        return "poor", problem
    if scores.mean - chance.mean <= np.hypot(high - low, np.ptp(chance.interval)) / 2:
        return "unknown", f"Its returns vary too much to judge it by {count} episodes."
    if mark is None:
        return (
            "unrated",
            "It beats random actions, but the task sets no mark to say if that is enough.",
        )
    short = (
        f"{'falls short of' if high < mark else 'is not clearly above'} the pass mark of {mark:g}"
    )
    if low >= (chance.mean + mark) / 2:
        return "fair", f"It {short}, but is over halfway there from random actions."
    return "unrated", f"It beats random actions, but {short}."


def _estimated(result: Estimate) -> Judgement:
    logged = f"What the log did is worth {shown(result.logged_value)}."
    if result.interval is None:
        headline = "The log cannot tell how good this policy is."
        sure = [
            f"There is no estimate: {result.reason}",
            "Try the policy out before relying on it.",
        ]
        return Judgement("unknown", headline, [logged], sure, [], asdict(result))
    grade: Grade
    if result.interval[0] > result.logged_value:
        grade, headline = "good", "By an estimate from the log, it does better than the log did."
    elif result.interval[1] >= result.logged_value:
        grade, headline = "fair", "The estimate's interval holds the value of what the log did."
    elif result.value and result.logged_value - result.value <= WORSE * abs(result.logged_value):
        grade = "fair"
        headline = "By an estimate from the log, it does a little worse than the log."
    else:
        grade, headline = "poor", "By an estimate from the log, it does worse than the log did."
    good = f"Its value is about {shown(result.value)}, at discount {result.discount:g}."
    sure = [
        f"The 90% interval is {between(result.interval)}, and the log covers "
        f"{share(result.coverage)} of what the policy does.",
        "It was run only on models of the log. They mislead if the logged actions depended on "
        "something that the state leaves out.",
    ]
    if result.in_sample:
        sure.append("The policy was learnt from these rows too; another log is a sterner test.")
    problems = [headline] * (grade == "poor")
    return Judgement(grade, headline, [good, logged], sure, [], asdict(result), problems)


def _was_fitted_to(policy: Any, data: Transitions) -> bool:
    same_size = len(data) == policy.info.get("transitions")
    return same_size and np.array_equal(policy.fingerprints, fingerprints(data))


def _has_estimate_for(policy: Any, data: Transitions) -> bool:
    """Fingerprints cover the states, and the log's value shows a change of reward or endings."""
    saved = policy.info.get("estimate")
    return bool(
        saved
        and _was_fitted_to(policy, data)
        and np.isclose(saved["logged_value"], logged_value(data, policy.discount), 1e-9, 0)
    )


def _agreement(subject: Subject, data: Transitions) -> str:
    gaps = np.abs(subject.actions(data.states) - subject.numbers(data.actions))
    slack = [_ALIKE * output.span * output.continuous for output in subject.outputs]
    nearly = f", to within {_ALIKE:.0%} of its range," * any(slack)
    alike = (gaps <= slack).all(axis=1).mean()
    return f"It takes the logged action{nearly} in {share(alike)} of the log's rows."


def _coverage(subject: Subject, data: Transitions | None, steps_are: str) -> list[str]:
    policy, states = subject.source, subject.scattered(_SCATTERED)
    thin = policy.support(states) < THIN_SUPPORT
    cautions = [
        f"Outside the ranges of its data{ranges(subject)}. It still acts there, but by guessing."
    ]
    if thin.mean() >= 0.01:
        cautions.append(
            f"Within those ranges, {share(min(thin.mean(), 0.999))} of the combinations of values "
            "are far from any data." + region(subject, states, thin)
        )
    if data is not None:
        strays = (policy.support(thinned(data.states, _COMPARED)) < THIN_SUPPORT).mean()
        if strays >= _STRAYING:
            cautions.append(f"{share(strays).capitalize()} of {steps_are} are far from its data.")
    return cautions


def _misjudged(subject: Subject, data: Transitions) -> list[str]:
    """Compare the sample episodes' rewards with what the values foretold of those same steps."""
    discount = subject.source.discount
    found = promise(lambda x: np.nan_to_num(subject.values(x)), discount, episodes_of(data))
    size = max(abs(found.expected), abs(found.earned))
    if abs(found.expected - found.earned) <= max(found.margin, MISJUDGED * size):
        return []
    return [
        f"Its own values are off: it expects {shown(found.expected)} over the sample episodes' "
        f"steps, and earns {shown(found.earned)}, both after discounting."
    ]
