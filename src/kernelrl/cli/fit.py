"""`kernelrl fit`: from a log to a saved policy."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kernelrl.cli.console import Discount, Json, Output, Seed, finish, working
from kernelrl.cli.logs import LogOptions, Logs, read_log, takes_log_options

__all__ = ["fit"]

DryRun = Annotated[bool, typer.Option("--dry-run", help="Print how the log is read, and stop.")]


@takes_log_options
def fit(
    logs: Logs,
    output: Output = Path("policy.krl"),
    discount: Discount = 0.99,
    seed: Seed = 0,
    dry_run: DryRun = False,
    estimate: Annotated[bool, typer.Option(help="Also estimate the policy's value.")] = True,
    as_json: Json = False,
    *,
    log_options: LogOptions,
) -> None:
    """Learn a policy from a log of decisions.

    Columns with usual names are recognised; the options name the others.
    """
    import kernelrl as krl
    from kernelrl.checks import as_discount
    from kernelrl.data.logs.summary import describe

    as_discount(discount)
    data = read_log(logs, log_options, output=None if dry_run else output, verbose=not dry_run)
    result = {"transitions": len(data), "reading": data.reading}
    if dry_run:
        finish(result, describe(data), as_json)
        return
    with working("Fitting") as progress:
        policy = krl.fit(data, discount=discount, seed=seed, progress=progress)
    policy.save(output)
    lines = [f"Saved the policy to {output}."]
    result |= {"output": str(output), "improves_on_log": policy.info["improves_on_log"]}
    if not policy.info["improves_on_log"]:
        lines.append("The log gives no evidence for anything better, so the policy imitates it.")
    if estimate:
        with working("Estimating") as progress:
            verdict = krl.estimate(policy, data, seed, progress=progress)
        result["estimate"] = asdict(verdict)
        lines.append(str(verdict))
    finish(result, "\n".join(lines), as_json)
