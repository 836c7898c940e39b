"""What a model's `info` says: its structure, its held-out errors, and its problems."""

from typing import Any

import numpy as np

from kernelrl.models.state_space.excitation import Excitation
from kernelrl.models.state_space.model import StateSpaceModel
from kernelrl.models.state_space.records import Records
from kernelrl.models.state_space.scoring import FreeRuns, relative_spread, response_time
from kernelrl.models.state_space.selection import Selection

__all__ = ["summary"]

_VAGUE = 0.5  # the relative spread of a step response at which it is not known
_SHOWN, _SIGMAS = 0.15, 2.0  # what ends a dead time: of the impulse response's peak, and its error
_USELESS = 0.9  # of a sensor's spread


def summary(
    model: StateSpaceModel, found: Excitation, chosen: Selection, everything: Records
) -> dict[str, Any]:
    """Return the `info` of a model that was fitted to these records."""
    columns, lead = model.columns, model.lead
    names, steps = columns.input_names, _response_time(model)
    runs = FreeRuns(model.names, model.records, model.held_out)
    spread = runs.by_sensor(np.nan_to_num(np.nanstd(everything.readings, axis=0)))
    draws = np.array([draw.step_response(steps) for draw in model.plausible])
    uncertainty = relative_spread(lead.step_response(steps), draws)
    used = [names[j] for j in columns.used]
    info = {
        "rows": len(everything),
        "records": len(everything.lengths),
        "missing": int(np.isnan(everything.readings).sum()),
        "closed_loop": bool(chosen.closed_loop),
        "setpoints": [names[j] for j in found.setpoints],
        "unexcited": [names[j] for j in found.unexcited],
        "criterion": "prediction error" if chosen.members[0].model.filtered else "free-run error",
        "order": lead.model.order,
        "delays": dict(zip(used, _dead_times(model), strict=True)),
        "rank": lead.model.rank,
        "members": len(model.members),
        "noise": runs.by_sensor(columns.sensors.spread * np.sqrt(lead.noise.diagonal())),
        "held_out": runs.figures() | {"spread": spread},
        "response_time": steps,
        "uncertainty": dict(zip(used, uncertainty.tolist(), strict=True)),
    }
    return {"problems": _problems(model, found, info)} | info


def _dead_times(model: StateSpaceModel) -> list[int]:
    """Return the rows that each input waits, beyond the next one, before a sensor clearly shows it.

    The model's own delays may be shorter, if its states or a weight near 0 stand in for the rest.
    """
    delays = model.lead.model.delays
    rows = max(delays) + model.lead.model.order + 6
    lead, *draws = (each.step_response(rows) for each in (model.lead, *model.plausible))
    impulse = np.abs(np.diff(lead, axis=0))
    large = impulse >= _SHOWN * impulse.max(axis=(0, 1))
    errors = np.quantile(np.abs(np.nan_to_num(draws) - lead), 0.68, axis=0)
    shown = (large & (np.abs(lead) > _SIGMAS * errors)[1:]).any(axis=1)
    return np.maximum(shown.argmax(axis=0), delays).tolist()


def _pushes_the_wrong_way(model: StateSpaceModel, found: Excitation, action: int) -> bool:
    """Tell whether, on every draw, all the logged feedback to an action is positive feedback."""
    signs, rows = found.feedback[action], 3 * _response_time(model)
    effects = np.array([draw.step_response(rows)[..., action].sum(0) for draw in model.plausible])
    return bool(signs.any() and (effects * signs > 0)[:, signs != 0].all())


def _response_time(model: StateSpaceModel) -> int:
    """Return the rows that the slowest pole takes to settle or to grow, after the dead time."""
    slowest = np.abs(model.lead.poles()).max()
    return max(model.lead.model.delays) + response_time(slowest, model.records, 30)


def _problems(model: StateSpaceModel, found: Excitation, info: dict[str, Any]) -> list[str]:
    names, hold = model.action_names, max(3, info["response_time"] // 3)
    unknown = found.unexcited
    test = (
        "by random steps of about a tenth of the range, each held for "
        + ("about the plant's response time" if unknown else f"about {hold} rows")
        + ", for at least 20 steps"
    )
    suspects = [j for j in range(len(names)) if j not in unknown and not found.setpoints]
    causes = [
        (found.still, "{} never moves, so the log cannot show what it does. Move it {}."),
        (
            found.bound,
            "{} is a function of the readings and signals, as under feedback with a constant "
            "set-point, so the log cannot tell the plant from its controller. Move the set-point, "
            "or add to the action, {}.",
        ),
        (
            found.collinear,
            "{} moves together with other inputs, so the log cannot tell their effects apart. "
            "Move each on its own, {}.",
        ),
        (
            [j for j in suspects if _pushes_the_wrong_way(model, found, j)],
            "By this model, the log's feedback on {} pushes the wrong way. If the operator also "
            "offset a load that is not logged, the model has taken that load for the action's "
            "effect. Log it as a signal, or add to the action, {}.",
        ),
    ]
    problems = [text.format(names[j], test) for actions, text in causes for j in actions]
    problems += [
        f"The response to {name} is uncertain by {min(info['uncertainty'][name], 9.99):.0%} of its "
        f"size. Log for longer, or move it further, {test}."
        for j, name in enumerate(names)
        if j not in unknown and info["uncertainty"][name] > _VAGUE
    ]
    errors = info["held_out"]
    useless = all(errors["model"][y] >= _USELESS * errors["spread"][y] for y in model.names)
    if useless and not info["closed_loop"] and not problems:
        problems.append(
            "On held-out rows the model's free runs are no better than each sensor's mean. Log "
            f"what else moves the plant as a signal, or move the actions further, {test}."
        )
    return problems
