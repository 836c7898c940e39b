"""Identify a plant from its log."""

from typing import Any, Unpack

import numpy as np

from kernelrl.checks import as_count
from kernelrl.compute.threads import serial_blas
from kernelrl.data.logs.options import LogOptions
from kernelrl.data.logs.reading import read_transitions
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError, warn_of
from kernelrl.models.state_space.identification import identify_model
from kernelrl.models.state_space.model import StateSpaceModel
from kernelrl.streaming.log import Log
from kernelrl.streaming.summaries import Progress

__all__ = ["identify"]


def identify(
    data: Any,
    seed: int = 0,
    *,
    verbose: bool = True,
    progress: Progress | None = None,
    **options: Unpack[LogOptions],
) -> StateSpaceModel:
    """Return a stochastic state-space model from a log's actions and signals to its states.

    It finds its own order, dead times and amount of nonlinearity. `model.info` holds them, the
    `held_out` errors, and the `problems`.

    Args:
        data: `Transitions`, a log from `open_log`, or anything that `read_transitions` takes. The
            states are the sensors. No reward is needed.
        verbose, options: how to read a log, as for `read_transitions`.
        progress: is given the fraction done.
    """
    rng = np.random.default_rng(as_count(seed, "seed", 0))
    log = _transitions(data, verbose, options)
    with serial_blas():
        model = identify_model(log, rng, progress or (lambda _: None))
    model.info.update(seed=seed, reward=log.reward_formula, reading=log.reading)
    warn_of(model.info["problems"])
    return model


def _transitions(data: Any, verbose: bool, options: Any) -> Transitions:
    if not isinstance(data, Transitions | Log):
        return read_transitions(data, verbose=verbose, **options)
    if options:
        raise InputError(
            f"{next(iter(options))}= says how to read files, but the log has been read already. "
            "Pass its path, or leave the option out."
        )
    return data if isinstance(data, Transitions) else data.episodes()
