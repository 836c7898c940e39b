"""Identify a plant from its log."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from kernelrl.checks import as_count
from kernelrl.compute.threads import serial_blas
from kernelrl.data.logs.names import listed
from kernelrl.data.logs.options import LogOptions
from kernelrl.data.logs.reading import open_tables, read_transitions
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError, warn_of
from kernelrl.models.state_space.identification import identify_model
from kernelrl.streaming.log import Log
from kernelrl.streaming.summaries import Progress

if TYPE_CHECKING:
    from kernelrl.models.symbolic.system import System

__all__ = ["identify", "log_options_for"]


def identify(
    data: Any,
    seed: int = 0,
    *,
    system: Any = None,
    loads: str | Sequence[str] | None = None,
    time_step: float | None = None,
    verbose: bool = True,
    progress: Progress | None = None,
    **options: Unpack[LogOptions],
) -> Any:
    """Return a `StateSpaceModel` from a log's actions and signals to its states.

    It finds its own order, dead times and amount of nonlinearity. `model.info` holds them, the
    `held_out` errors, and the `problems`.

    Args:
        data: `Transitions`, a log from `open_log`, or anything that `read_transitions` takes. The
            states are the sensors. No reward is needed.
        system: a `System` or its file. The result is then a `GreyBoxModel`, which `solve` takes:
            the unknowns and what the equations miss are fitted. Columns are matched by name.
        loads: the system's unknowns that differ from day to day, and so keep their ranges. By
            default, those that are simply added to a rate or a reading.
        time_step: between rows, in the system's unit. By default the clock's, or `sample_time`.
        verbose, options: how to read a log, as for `read_transitions`.
        progress: is given the fraction done.
    """
    rng = np.random.default_rng(as_count(seed, "seed", 0))
    report = progress or (lambda _: None)
    model: Any
    if system is not None:
        from kernelrl.models.grey_box.identification import identify_system
        from kernelrl.models.symbolic.system import as_system

        system = as_system(system)
        log = _transitions(data, verbose, log_options_for(system, data, options))
        with serial_blas():
            model = identify_system(log, system, loads, time_step, rng, report)
    elif loads is not None or time_step is not None:
        raise InputError("loads= (--loads) and time_step= (--time-step) need a system.")
    else:
        log = _transitions(data, verbose, options)
        with serial_blas():
            model = identify_model(log, rng, report)
    model.info.update(seed=seed, reward=log.reward_formula, reading=log.reading)
    warn_of(model.info["problems"])
    return model


def log_options_for(system: "System", source: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options, completed by the columns that bear the system's names."""
    from kernelrl.models.grey_box.wiring import roles_for

    if isinstance(source, Transitions | Log):
        return dict(options)
    table = next(open_tables(source, None, options))
    roles = {
        role: found for role, found in roles_for(system.equations, table.columns).items() if found
    }
    chosen = roles | {name: value for name, value in options.items() if value is not None}
    wanted = {"state": system.sensor_names or system.state_names, "action": system.control_names}
    for role in (role for role in wanted if role not in chosen and not options.get("names")):
        raise InputError(
            f"{table.name} has no column for the system's {listed(wanted[role])}; it has "
            f"{listed(table.columns)}. Columns are matched by name, so rename them in the log "
            "or in the system."
        )
    return chosen


def _transitions(data: Any, verbose: bool, options: Any) -> Transitions:
    if not isinstance(data, Transitions | Log):
        return read_transitions(data, verbose=verbose, **options)
    if options:
        raise InputError(
            f"{next(iter(options))}= says how to read files, but the log has been read already. "
            "Pass its path, or leave the option out."
        )
    return data if isinstance(data, Transitions) else data.episodes()
