"""Plan from a log, where a mistake cannot be found out by trying it.

Plans are made on cautious models. The best one then meets the log's own behaviour on models that
it has not been fitted to, and replaces that behaviour only if it clearly wins.
"""

from collections.abc import Callable

import numpy as np

from kernelrl.data.transitions import Transitions
from kernelrl.planning.expansion import Expansion
from kernelrl.planning.model import Caution, Model
from kernelrl.planning.study import Study
from kernelrl.policy.actions import ActionSet

__all__ = ["CAUTION", "cautious_actor"]

# When a log always does the same in the same state, a small doubt is all that shows that the
# effect of doing otherwise is unknown. So no doubt is harmless here.
CAUTION = Caution(0.02, harmless_doubt=1e-14)
_STERN = CAUTION._replace(slope=0.2)
_ITERATIONS = 12
_MARGIN = 2.0  # standard errors


def cautious_actor(
    data: Transitions,
    action_set: ActionSet,
    discount: float,
    rng: np.random.Generator,
    progress: Callable[[float], None] | None = None,
    learn: Callable[..., list[Model]] | None = None,
) -> tuple[Study, Expansion, bool]:
    """Return the study, the actor to use, and whether that is more than an imitation of the log."""
    report = progress or (lambda _: None)
    study = Study(data, action_set, discount, CAUTION, rng, members=2, learn=learn)
    report(0.3)
    imitation = study.simulation.assess(study.imitation())
    starts = study.proposals([imitation])[:2]
    report(0.5)
    best = study.improved(starts, _ITERATIONS)
    judge = study.simulation.with_caution(_STERN)
    lead, error = judge.assess(best.actor).lead(judge.assess(imitation.actor))
    improved = best.score > imitation.score and lead > _MARGIN * error
    return study, (best if improved else imitation).actor, improved
