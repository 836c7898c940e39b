"""Barrier-certified policy iteration (Ohnishi et al., 2018), with its settings chosen by runs.

Each round evaluates the policy by CTGP, CTKF, GPTD or DTKF with ever narrower kernels, and moves
to whichever of their greedy laws does best in closed loop, behind the safety filter. If that is
worse than the policy itself, the step is shortened, as in conservative policy iteration.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Floats
from kernelrl.kernels import Gaussian
from kernelrl.models.symbolic.simulation import simulate
from kernelrl.rkhs.adaptive import NormalizedLMS
from kernelrl.rkhs.gaussian_process import ExactGP
from kernelrl.rkhs.learning import Learner
from kernelrl.solvers.optimal_control.filtered import FilteredLaw
from kernelrl.solvers.optimal_control.ilqr import ILQR
from kernelrl.solvers.optimal_control.laws import LocalLaws
from kernelrl.solvers.optimal_control.policy_evaluation import PolicyEvaluation
from kernelrl.solvers.optimal_control.scenarios import Scenarios
from kernelrl.solvers.optimal_control.value_function import part_way

__all__ = ["Iteration", "policy_iteration"]


class _Method(NamedTuple):
    continuous: bool
    learner: Learner


_PROCESS = ExactGP(noise=0.01)
_FILTER = NormalizedLMS(step=1.0, coherence=0.8, eps=1e-3, passes=1000, anneal=True)
_METHODS = {
    "ctgp": _Method(True, _PROCESS),
    "ctkf": _Method(True, _FILTER),
    "gptd": _Method(False, _PROCESS),
    "dtkf": _Method(False, _FILTER),
}
_WIDTHS = 0.64 / 2.0 ** np.arange(5)  # of the ranges
_SAMPLES, _FEWEST_SAMPLES, _MOST_SAMPLES = 1200, 200, 3000
_MODELS_PER_SAMPLE, _SAMPLES_PER_RUN = 3, 6
_MOST_SCALING = 2.0  # of a cost-to-go; a larger error is left for the validation to report
_ROUNDS, _SHORTER_STEPS = 12, (0.5, 0.2)
_PROGRESS, _FAILURE = 0.004, 0.05  # changes in the cost that count, and that are a problem


class _Scored(NamedTuple):
    cost: float  # beyond that of resting
    laws: LocalLaws


class Iteration(NamedTuple):
    """The best of the rounds' laws, and the mean costs of the first policy and of each round's."""

    laws: LocalLaws
    costs: list[float]
    problems: list[str]


def policy_iteration(
    method: str,
    ilqr: ILQR,
    firsts: Sequence[LocalLaws],
    effort: float = 1.0,
    patience: int = 2,
    progress: Callable[[float], None] = lambda _: None,
) -> Iteration:
    """Iterate from the best of the `firsts`, until `patience` rounds in a row gain nothing."""
    problem, scenarios = ilqr.problem, Scenarios(ilqr, min(max(effort, 0.25), 1))
    samples = int(np.clip(effort * _SAMPLES, _FEWEST_SAMPLES, _MOST_SAMPLES))

    def scored(laws: LocalLaws) -> _Scored:
        costs = scenarios.run(FilteredLaw(laws, problem.guard))
        return _Scored(float(costs.mean()) - problem.floor, laws)

    def best_of(candidates: Iterable[_Scored]) -> _Scored:
        return min(candidates, key=lambda candidate: candidate.cost)

    def exceeds(one: _Scored, other: _Scored, share: float) -> bool:
        return bool(one.cost > other.cost + share * abs(other.cost) + scenarios.negligible)

    history = [best_of(map(scored, firsts))]
    for done in range(1, _ROUNDS + 1):
        old = history[-1]
        policy = FilteredLaw(old.laws, problem.guard)
        new = best_of(map(scored, _updates(_METHODS[method], scenarios, policy, samples)))
        if exceeds(new, old, _PROGRESS) and patience > 1:
            shorter = (part_way(old.laws, new.laws, share) for share in _SHORTER_STEPS)
            new = best_of([new, *map(scored, shorter)])
        history.append(new)
        progress(done / _ROUNDS)
        if done >= patience and not exceeds(
            best_of(history[:-patience]), best_of(history), _PROGRESS
        ):
            break
    best, base = best_of(history[1:]), problem.base_models(scenarios.starts)[0].mean()
    costs = [float(entry.cost + problem.floor + base) for entry in history]
    problems = [
        f"Policy iteration did not settle: its best round costs {min(costs[1:]):.4g}, and its "
        f"first policy {costs[0]:.4g}. It needs a smooth cost-to-go; the default method does not."
    ]
    return Iteration(
        _calibrated(best, scenarios), costs, problems * exceeds(best, history[0], _FAILURE)
    )


def _calibrated(scored: _Scored, scenarios: Scenarios) -> LocalLaws:
    """Scale the cost-to-go to what the runs cost, which changes no control.

    It was learnt for the policy before, and a filter gets its slopes right sooner than its height.
    """
    laws, floor = scored.laws, scenarios.problem.floor
    expected = laws.blend(scenarios.starts).cost_to_go.mean() - floor
    if not 0 < scored.cost < _MOST_SCALING * expected < _MOST_SCALING**2 * scored.cost:
        return laws
    parts = laws.values - floor, laws.gradients, laws.hessians
    return laws.raised(laws.system, *((scored.cost / expected - 1) * part for part in parts))


def _updates(
    method: _Method, scenarios: Scenarios, policy: FilteredLaw, samples: int
) -> Iterator[LocalLaws]:
    """Yield the greedy law of each estimate of the policy's cost-to-go."""
    problem, system = scenarios.problem, scenarios.problem.system

    def controls(states: Floats) -> Floats:
        return policy.choose(states).control

    starts, seed = problem.starts(samples // _SAMPLES_PER_RUN), int(problem.rng.integers(2**32))
    runs = simulate(system, policy, starts, scenarios.duration, seed=seed)
    evaluation = PolicyEvaluation(problem, controls, runs, method.continuous, samples)
    centres = evaluation.states(_MODELS_PER_SAMPLE * samples)
    kernels = (Gaussian(width * system.span, system.periods) for width in _WIDTHS)
    for value in evaluation.values(kernels, method.learner):
        yield value.greedy_laws(centres)
