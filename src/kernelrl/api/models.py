"""Identified models in the other calls: a model's system, and its score on a log."""

from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import is_zipfile

from kernelrl.api.loading import load
from kernelrl.data.ids import is_id
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError

if TYPE_CHECKING:
    from kernelrl.models.state_space.scoring import FreeRuns

__all__ = [
    "check_log",
    "evaluate_model",
    "is_model",
    "reading_for",
    "refuse_model",
    "system_to_solve",
]


def is_model(source: Any) -> bool:
    """Return whether this came from `identify`."""
    return getattr(source, "kind", None) == "model"


def refuse_model(source: Any) -> Any:
    """Return anything but a model, of which say how to get an agent."""
    if not is_model(source):
        return source
    how = "solve it (kernelrl solve MODEL)" if source.has_cost else _fit_instead(source)
    raise InputError(f"This is a model of a plant, and an agent is needed. To get one, {how}.")


def system_to_solve(source: Any) -> tuple[Any, list[str]]:
    """Return a model's system and its problems, from its file too. Anything else just passes."""
    if isinstance(source, str | Path) and Path(source).is_file() and is_zipfile(source):
        if not is_model(saved := load(source)):
            raise InputError(f"{source} holds a {saved.kind}, and a system or a model is needed.")
        source = saved
    if not is_model(source):
        return source, []
    if not source.has_cost:
        raise InputError(
            f"This model has no cost and no limits, so there is nothing to solve. Either "
            f"{_fit_instead(source)}; or identify it with a system file (system=, --system)."
        )
    return source.system, [f"In the model: {problem}" for problem in source.info["problems"]]


def _fit_instead(model: Any) -> str:
    name = model.names[0]
    return f"give its log to fit, with a reward or with track={[name]} (--track {name})"


def reading_for(model: Any) -> dict[str, Any]:
    """Return the keywords that read a log as the model's own was, or else by its columns' names."""
    if "options" in (reading := model.info.get("reading") or {}):
        return {"like": reading}
    signals = {"signal": model.signal_names} if model.signal_names else {}
    return {"state": model.names, "action": model.action_names, **signals}


def check_log(source: Any) -> None:
    """Refuse an environment or a system where a model needs a log."""
    named = isinstance(source, str | Path) and (
        is_id(str(source)) or Path(source).suffix == ".toml"
    )
    if named or hasattr(source, "action_space") or hasattr(source, "equations"):
        raise InputError("A model is tried on a log, not in an environment or on a system.")


def evaluate_model(model: Any, log: Any = None) -> "FreeRuns":
    """Return a model's free runs on a log, read as its own was; or else its held-out ones."""
    from kernelrl.models.state_space.scoring import FreeRuns, free_runs, records_for
    from kernelrl.streaming.log import Log
    from kernelrl.streaming.opening import open_log

    if log is None:
        return FreeRuns(model.names, model.records, model.held_out)
    check_log(log)
    if not isinstance(log, Transitions | Log):
        log = open_log(log, verbose=False, **reading_for(model))
    if isinstance(log, Log):
        log = log.episodes() if log.stream else log.head
    return free_runs(model, records_for(model, log))
