"""The options that describe a log, declared once for every command that reads one."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelrl.cli.console import note, working

if TYPE_CHECKING:
    from kernelrl.data.transitions import Transitions
    from kernelrl.streaming.log import Log

__all__ = ["LogOptions", "Logs", "open_logs", "read_log", "takes_log_options"]

Logs = Annotated[
    list[str],
    typer.Argument(
        metavar="LOG...",
        help="Text, Parquet, JSON, Excel, .mat or .npz files, a glob, or a Minari dataset.",
    ),
]
#: The log options that were given on the command line, as keywords of `read_transitions`.
LogOptions = dict[str, Any]

_OPTIONS: dict[str, tuple[Any, str | None, str]] = {
    "state": (list[str], "COLUMNS", "The state before the action, as in x,v."),
    "next_state": (list[str], "COLUMNS", "The state after it; by default the next row's."),
    "action": (list[str], "COLUMNS", "The action: numbers, vectors or text."),
    "signal": (list[str], "COLUMNS", "Known at run time, but not moved by actions: set-points."),
    "limits": (list[str], "ACTION=LOW:HIGH", "An actuator's range, as in valve=0:100."),
    "reward": (str, "EXPR", "A column, or an expression like '-abs(next(x) - 1)'."),
    "terminated": (str, "EXPR", "True where the action ended the task, like 'next(x) > 2'."),
    "truncated": (str, "EXPR", "True where the recording stopped but the task did not."),
    "done": (str, "EXPR", "True for either; time-outs are found by their length."),
    "start": (str, "EXPR", "True in an episode's first row."),
    "closing": (str, "EXPR", "True in a row that holds only an episode's last state."),
    "episode": (list[str], "COLUMNS", "The episode's id."),
    "stream": (list[str], "COLUMNS", "Tells apart machines recorded side by side."),
    "step": (str, "COLUMN", "A step counter; no transition spans a gap in it."),
    "time": (str, "COLUMN", "A clock; no transition spans a gap in it."),
    "max_gap": (float, "TIME", "The longest step; by default 1.5 usual steps."),
    "resample": (str, "TIME", "Take each column's latest reading at this step, as in 5*60."),
    "time_limit": (int, "STEPS", "The length at which an episode times out; 0 for none."),
    "reward_shift": (int, "0|1", "1 if rewards and end flags stand a row after their action."),
    "names": (list[str], "NAMES", "What to call the state's numbers."),
    "periodic": (list[str], "NAME[=PERIOD]", "Angles, as in theta or heading=360."),
    "lags": (list[str], "N|NAME=N", "Earlier readings to add to the state."),
    "forbid": (list[str], "RULE", "'ACTION: CONDITION', like 'heat: temp > 90'. May be repeated."),
    "continuous": (bool, None, "Whether actions between the logged ones are possible."),
    "vector_action": (bool, None, "Give a single action as an array of one number."),
    "labels": (bool, None, "Take the actions as text, exactly as they are written."),
    "columns": (list[str], "NAMES", "Names for the columns of a file that has no header."),
    "decimal": (str, ".|,", "The decimal mark, where the numbers leave it in doubt."),
    "encoding": (str, "NAME", "A codec, such as cp1252 or utf-16; by default utf-8."),
    "sheet": (str, "NAME", "The workbook's sheet."),
}


def takes_log_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command all the log options, gathered in its parameter `log_options`."""

    @wraps(command)
    def gathering(**arguments: Any) -> None:
        values = {name: arguments.pop(name, None) for name in _OPTIONS}
        given = {name: value for name, value in values.items() if value not in (None, [])}
        joined = {n: ",".join(v) for n, v in given.items() if isinstance(v, list) and n != "forbid"}
        command(**arguments, log_options=given | joined)

    own = inspect.signature(command).parameters
    parameters = [own[name] for name in own if name != "log_options"] + [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind | None, typer.Option(metavar=metavar, help=text)],
        )
        for name, (kind, metavar, text) in _OPTIONS.items()
    ]
    gathering.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathering


def open_logs(logs: list[str], log_options: LogOptions, **how: Any) -> "Log":
    """Open the logs with `open_log`'s further options `how`."""
    from kernelrl.streaming.opening import open_log

    with working("Reading") as progress:
        return open_log(logs, verbose=False, progress=progress, **how, **log_options)


def read_log(logs: list[str], log_options: LogOptions, policy: Any) -> "Transitions":
    """Read logs as the policy's own was. If they are too long to hold, sample whole episodes."""
    from kernelrl.data.logs.summary import describe

    log = open_logs(logs, log_options, like=policy.info.get("reading") or None)
    note(describe(log.head))
    if log.stream is None:
        return log.head
    data = log.episodes()
    note(f"Using a random sample of its episodes, with {len(data):,} transitions.")
    return data
