"""`kernelrl report`: one page on a saved policy or controller."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelrl.cli.console import Force, Json, Output, Seed, finish, working
from kernelrl.cli.evaluate import Against, logs_among
from kernelrl.cli.logs import LogOptions, read_log, takes_log_options
from kernelrl.cli.models import log_for_model
from kernelrl.cli.simulate import Duration, Starts, Unknowns, conditions, system_among
from kernelrl.errors import InputError

__all__ = ["report"]

Episodes = Annotated[
    int | None, typer.Option(help="How many episodes or runs. By default, about a second's worth.")
]


@takes_log_options
def report(
    file: Annotated[Path, typer.Argument(help="A saved policy, controller or model.")],
    against: Against = None,
    output: Output = Path("report.html"),
    episodes: Episodes = None,
    starts: Starts = None,
    duration: Duration = None,
    unknown: Unknowns = None,
    title: Annotated[str | None, typer.Option(help="The page's heading.")] = None,
    seed: Seed = 0,
    force: Force = False,
    as_json: Json = False,
    *,
    log_options: LogOptions,
) -> None:
    """Write a page that says how good a policy or controller is, and where not to trust it.

    A log is read as the policy's own log was, unless options say otherwise. On a system, --signal
    takes a schedule: steps as in target=0.6,0.9@5, or a CSV file.
    """
    import kernelrl as krl
    from kernelrl.data.logs.sources import expand
    from kernelrl.outputs import check_output

    check_output(output, "report", force, [file, *(against or [])])
    policy = krl.load(file)
    source: Any = against[0] if against else None
    given: dict[str, Any] = {}
    if policy.kind == "model":
        check_output(output, "report", force, expand(against) if against else [])
        source = log_for_model(policy, against, log_options)
    elif system := system_among(policy, against):
        source, given = system, conditions(system, starts, log_options, unknown)
    elif starts or unknown:
        raise InputError("--from and --unknown are for controllers that run on a system.")
    elif policy.kind == "policy" and (logs := logs_among(against, log_options)):
        check_output(output, "report", force, expand(logs))
        source = read_log(logs, log_options, policy)
    with working("Reporting") as progress:
        verdict = krl.report(
            policy,
            source,
            output,
            episodes=episodes,
            duration=duration,
            seed=seed,
            title=title or f"Report on {file.name}",
            force=force,
            progress=progress,
            **given,
        ).verdict
    result = {"output": str(output), **asdict(verdict)}
    finish(result, f"{verdict}\nSaved the report to {output}.", as_json, status=0)
