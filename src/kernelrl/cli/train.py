"""`kernelrl train` and `kernelrl collect`: the commands that step a simulator."""

from pathlib import Path
from typing import Annotated

import typer

from kernelrl.cli.console import Force, Json, Output, Seed, finish, note, working
from kernelrl.cli.constraints import Baseline, Constraints, controller_named, safety_text
from kernelrl.cli.solve import Effort
from kernelrl.errors import SimulatorError

__all__ = ["collect", "train"]

Env = Annotated[str, typer.Argument(help="A Gymnasium id, or MODULE:ID to import a module first.")]
Steps = Annotated[int, typer.Option(help="How many steps of the environment to take.")]
Method = Annotated[str | None, typer.Option(help="ikbsf or ctgp, in place of the default learner.")]
_INTERRUPTED = 130


def train(
    env: Env,
    output: Output = Path("policy.krl"),
    steps: Steps = 10_000,
    discount: Annotated[
        float | None, typer.Option(help="The weight of the next step's value.  [default: 0.99]")
    ] = None,
    seed: Seed = 0,
    method: Method = None,
    names: Annotated[str | None, typer.Option(help="What to call the state, as in x,v.")] = None,
    constraints: Constraints = None,
    baseline: Baseline = None,
    periodic: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[=PERIOD]", help="Angles, as in theta or heading=360."),
    ] = None,
    warm_start: Annotated[
        list[Path] | None,
        typer.Option(
            help="A log, or a saved policy or controller, to begin from. May be repeated."
        ),
    ] = None,
    effort: Effort = 1.0,
    workers: Annotated[int, typer.Option(help="Processes that each step a copy.")] = 1,
    resume: Annotated[Path | None, typer.Option(help="Go on from this trained policy.")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Learn a policy from a Gymnasium environment.

    Ctrl-C saves the policy learnt so far. One with problems is saved too, with exit status 1.
    """
    import kernelrl as krl
    from kernelrl.api.returns import trial_text
    from kernelrl.outputs import check_output

    check_output(output, "policy", force, warm_start or ())  # A resumed one may be replaced.
    try:
        with working("Training") as progress:
            policy = krl.train(
                env,
                steps,
                discount,
                seed,
                method=method,
                names=names.split(",") if names else None,
                constraints=constraints,
                baseline=controller_named(baseline) if baseline else None,
                periodic=periodic,
                warm_start=warm_start,
                effort=effort,
                workers=workers,
                resume=resume,
                progress=progress,
            )
    except SimulatorError as error:
        if error.policy:
            error.policy.save(output, force=force)
            note(f"Saved what was learnt first to {output}.")
        raise
    policy.save(output, force=force)
    taken, interrupted = policy.info["steps"], policy.info.get("interrupted", False)
    episodes = len(policy.info["episodes"])
    result = {
        "output": str(output),
        "steps": taken,
        "episodes": episodes,
        "interrupted": interrupted,
        "trial": policy.info["trial"],
        "safety": policy.info.get("safety"),
        "problems": policy.info["problems"],
    }
    lines = [trial_text(policy.info["trial"]), *safety_text(policy.info), *policy.info["problems"]]
    lines.append(f"Saved the policy to {output}, after {taken:,} steps.")
    finish(result, "\n".join(lines), as_json, _INTERRUPTED if interrupted else None)


def collect(
    env: Env,
    output: Output = Path("log.csv"),
    steps: Steps = 10_000,
    policy: Annotated[Path | None, typer.Option(help="Act by this policy, not at random.")] = None,
    seed: Seed = 0,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Record transitions from an environment, as .csv, .parquet or .npz."""
    import kernelrl as krl
    from kernelrl.data.logs.writing import check_suffix
    from kernelrl.outputs import check_output

    check_output(output, "log", force, filter(None, [policy]))
    check_suffix(output)
    with working("Collecting") as progress:
        data = krl.collect(env, policy and krl.load(policy), steps, seed, progress=progress)
    krl.write_transitions(data, output, force=force)
    result = {"output": str(output), "transitions": len(data)}
    finish(result, f"Saved {len(data):,} transitions to {output}.", as_json)
