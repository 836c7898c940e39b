"""`kernelrl fit`: from a log to a saved policy."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelrl.cli.console import Discount, Force, Json, Output, Seed, finish, note, working
from kernelrl.cli.constraints import Constraints, safety_text
from kernelrl.cli.logs import LogOptions, Logs, open_logs, takes_log_options

__all__ = ["fit"]

Method = Annotated[str | None, typer.Option(help="kbrl or kbsf, in place of the default learner.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print how the log is read, and stop.")]
Track = Annotated[
    list[str] | None,
    typer.Option(metavar="SENSOR[=SIGNAL]", help="Hold these at set-points; no reward is needed."),
]
Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="A Dask scheduler, whose workers read the logs."),
]
ChunkRows = Annotated[
    int | None, typer.Option(min=1, help="Rows to read at a time; long logs are streamed anyway.")
]
Representatives = Annotated[
    int, typer.Option(min=1, help="How many states sum up a log of over 100,000 transitions.")
]


@takes_log_options
def fit(
    logs: Logs,
    output: Output = Path("policy.krl"),
    discount: Discount = 0.99,
    seed: Seed = 0,
    method: Method = None,
    track: Track = None,
    constraints: Constraints = None,
    dry_run: DryRun = False,
    estimate: Annotated[
        bool, typer.Option(help="Print the estimate of the policy's value.")
    ] = True,
    scheduler: Scheduler = None,
    chunk_rows: ChunkRows = None,
    representatives: Representatives = 5000,
    force: Force = False,
    as_json: Json = False,
    *,
    log_options: LogOptions,
) -> None:
    """Learn a policy from a log of decisions.

    Columns with usual names are recognised; the options name the others. A policy with
    problems is saved too, with warnings and exit status 1.
    """
    import kernelrl as krl
    from kernelrl.api.methods import as_method
    from kernelrl.checks import as_discount
    from kernelrl.data.logs.sources import expand
    from kernelrl.data.logs.summary import describe
    from kernelrl.outputs import check_output
    from kernelrl.solvers.offline.estimate import Estimate

    as_discount(discount)
    as_method(method, "fit")
    if not dry_run:
        check_output(output, "policy", force, expand(logs))
    how = {"scheduler": scheduler, "chunk_rows": chunk_rows}
    log = open_logs(logs, log_options, **how)
    result = {"transitions": len(log), "reading": log.reading}
    if dry_run:
        finish(result, describe(log.head), as_json)
        return
    note(describe(log.head))
    with working("Fitting") as progress:
        policy = krl.fit(
            log,
            discount,
            seed,
            method=method,
            track=",".join(track or []),
            constraints=constraints,
            representatives=representatives,
            progress=progress,
        )
    policy.save(output, force=force)
    keys = ["problems", "imitates", "improves_on_log", "set_aside"] + ["estimate"] * estimate
    result |= {"output": str(output)} | {key: policy.info[key] for key in keys}
    result |= {key: policy.info.get(key) for key in ("safety", "model", "reward")}
    lines = [
        f"Saved the policy to {output}.",
        _verdict(policy.info),
        *_memory(policy),
        *safety_text(policy.info),
    ]
    if estimate:
        lines.append(str(Estimate(**policy.info["estimate"])))
    finish(result, "\n".join(lines), as_json)


def _memory(policy: Any) -> list[str]:
    if not policy.needs_memory:
        return []
    info, kind = policy.info, "the PID controller that made the log"
    if not info["imitates"]:
        delays = ", ".join(f"{rows} from {name}" for name, rows in info["model"]["delays"].items())
        kind = (
            f"a predictive controller for the reward {info['reward'].strip()}, on a model of order "
            f"{info['model']['order']} with dead times in rows of {delays}"
        )
    return [f"It is {kind}.", f"It reads {', '.join(policy.names)}, and has memory: use start()."]


def _verdict(info: Mapping[str, Any]) -> str:
    if info["imitates"]:
        verdict = "The log gives no evidence for anything better, so the policy imitates it."
    elif info["improves_on_log"]:
        verdict = "The policy improves on the log."
    else:
        verdict = "The policy departs from the log, but is not shown to improve on it."
    return verdict + " Heed the warnings before you trust it." * bool(info["problems"])
