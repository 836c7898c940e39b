"""Ways in which a log under feedback can mislead a model whose draws all agree.

Both tests are linear regressions on earlier rows, and so do not rest on the model's form. Neither
applies if the controller followed a logged set-point, which excites the plant on its own.
"""

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.state_space.model import StateSpaceModel

__all__ = ["feedback_problems"]

_LAGS = 8
_MOSTLY = 0.2  # the share of an action's surprises that the readings may leave unexplained
_EVIDENCE = 100.0  # a deviance, at which an action's effect is known to a tenth
_SPARSE = 6.0  # a kurtosis, which is 3 for Gaussian surprises
_REMEDY = "add random steps of about a tenth of the range to the action."
_FAINT = (
    "the actions follow almost wholly from the readings, and the little else in them barely shows "
    f"in the plant, so the log cannot tell the plant from its controller. Log again, and {_REMEDY}"
)
_CONFOUNDED = (
    "the actions react to the readings, and also to something slow that is not in the log. If that "
    "moves the plant too, the log misleads about what the actions do. Log it as a signal, or "
    f"{_REMEDY}"
)


def feedback_problems(model: StateSpaceModel, unexplained_memory: bool) -> list[str]:
    """Return why the model is not to be trusted, if it is not.

    With `unexplained_memory`, the actions depend on earlier rows in no known way. Steps explain
    that, as of a test signal or of a set-point that was not logged: their surprises are sparse.
    """
    if model.info["setpoints"] or model.info["unexcited"] or not model.info["closed_loop"]:
        return []
    records, m = model.records, len(model.action_names)
    readings, (actions, signals) = records.filled, np.hsplit(records.inputs, [m])
    rows = records.past(_LAGS)
    rows[records.starts[1:] - 1] = False  # A record's last inputs are only held.

    def past(values: Floats) -> list[Floats]:
        return [values[records.earlier(lag)] for lag in range(1, _LAGS + 1)]

    def squares(targets: Floats, *regressors: Floats) -> Floats:
        columns = np.column_stack([signals, *past(signals), *past(readings), *regressors])[rows]
        columns = columns[:, np.ptp(columns, axis=0) > 0]
        columns = (columns - columns.mean(axis=0)) / columns.std(axis=0)
        targets = targets[rows] - targets[rows].mean(axis=0)
        return (targets - columns @ np.linalg.lstsq(columns, targets, 1e-9)[0]) ** 2 + 1e-150

    surprises, own = squares(actions, *past(actions)), squares(actions, *past(actions), readings)
    gain = squares(readings).mean(axis=0) / squares(readings, *past(actions)).mean(axis=0)
    evidence = rows.sum() * np.log(gain).sum() - _LAGS * m * len(gain)
    if evidence < _EVIDENCE and (own.mean(axis=0) < _MOSTLY * surprises.mean(axis=0)).any():
        return [_FAINT]
    dense = (own**2).mean(axis=0) < _SPARSE * own.mean(axis=0) ** 2
    return [_CONFOUNDED] if unexplained_memory and dense.any() else []
