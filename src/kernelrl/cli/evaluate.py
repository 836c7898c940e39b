"""`kernelrl evaluate`: score a saved policy or controller."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kernelrl.cli.console import Json, Seed, finish, working
from kernelrl.cli.logs import LogOptions, read_log, takes_log_options
from kernelrl.cli.models import log_for_model
from kernelrl.cli.simulate import (
    Duration,
    Starts,
    Unknowns,
    conditions,
    evaluate_on_system,
    system_among,
)
from kernelrl.errors import InputError

__all__ = ["Against", "evaluate", "logs_among"]

Against = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[ENV | LOG... | SYSTEM]",
        help="By default, the environment or the system that it was made for.",
    ),
]


def logs_among(against: list[str] | None, log_options: LogOptions) -> list[str]:
    """Return the logs that a policy is to be tried on. Without any, refuse the log options."""
    from kernelrl.data.ids import is_id

    logs = against if against and (len(against) > 1 or not is_id(against[0])) else []
    if log_options and not logs:
        option = next(iter(log_options)).replace("_", "-")
        raise InputError(f"--{option} says how to read a log, but no log was named.")
    return logs


@takes_log_options
def evaluate(
    file: Annotated[Path, typer.Argument(help="A saved policy, controller or model.")],
    against: Against = None,
    episodes: Annotated[int, typer.Option(help="How many episodes or runs.")] = 100,
    max_steps: Annotated[int, typer.Option(help="Where to cut an endless episode.")] = 10_000,
    starts: Starts = None,
    duration: Duration = None,
    unknown: Unknowns = None,
    seed: Seed = 0,
    as_json: Json = False,
    *,
    log_options: LogOptions,
) -> None:
    """Score an agent on a log, in an environment or on a system; or a model on a log.

    A log is read as the policy's own log was, unless options say otherwise. On a system, --signal
    takes a schedule: steps as in target=0.6,0.9@5, or a CSV file.
    """
    import kernelrl as krl
    from kernelrl.data.ids import remembered_id

    policy = krl.load(file)
    if policy.kind == "model":
        log = log_for_model(policy, against, log_options)
        with working("Running"):
            runs = krl.evaluate(policy, log)
        finish(runs.figures(), str(runs), as_json)
    elif system := system_among(policy, against):
        options = {"episodes": episodes, "duration": duration, "seed": seed}
        options |= conditions(system, starts, log_options, unknown)
        evaluate_on_system(policy, system, as_json, **options)
    elif starts or unknown or duration is not None:
        raise InputError(
            "--from, --unknown and --duration are for controllers that run on a system."
        )
    elif logs := logs_among(against, log_options):
        data = read_log(logs, log_options, policy)
        with working("Estimating") as progress:
            estimate = krl.estimate(policy, data, seed, progress=progress)
        finish(asdict(estimate), str(estimate), as_json)
    else:
        env = against[0] if against else remembered_id(policy.info)
        if not env:
            raise InputError("Name an environment or a log on which to evaluate the policy.")
        with working("Evaluating") as progress:
            scores = krl.evaluate(
                policy, env, episodes, seed, max_steps=max_steps, progress=progress
            )
        result = {"mean": scores.mean, "interval": scores.interval, "returns": scores.returns}
        if scores.steps_outside is not None:
            result["steps_outside"] = scores.steps_outside
        finish(result, str(scores), as_json, int(bool(scores.steps_outside)))
