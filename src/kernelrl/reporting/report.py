"""Try out a policy or a controller, and write one page about it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from glob import glob
from html import escape
from pathlib import Path
from typing import Any

from kernelrl.agents.shielded import ShieldedPolicy
from kernelrl.api.evaluate import is_system
from kernelrl.api.loading import load
from kernelrl.api.models import is_model
from kernelrl.checks import as_count, as_path
from kernelrl.data.ids import is_id, remembered_id
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError
from kernelrl.outputs import PathLike, blank_seal, check_output, replacing
from kernelrl.reporting.page import page
from kernelrl.reporting.shields import add_safety
from kernelrl.reporting.subject import Subject, as_agent, as_subject, has_maps
from kernelrl.reporting.verdict import Findings, Judgement
from kernelrl.streaming.log import Log

__all__ = ["Report", "report"]


@dataclass(frozen=True, repr=False)
class Report:
    """A verdict, and the self-contained page that opens with it. A notebook shows the page."""

    verdict: Judgement
    html: str

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the page, atomically. Only `force` replaces a file but an unchanged report."""
        with replacing(path, "report", force) as file:
            file.write(f"{self.html}<!-- {blank_seal('report')} -->\n".encode("utf-8", "replace"))

    def __repr__(self) -> str:
        return str(self.verdict)

    def _repr_html_(self) -> str:
        size = "width: 100%; height: 48rem; border: 0"
        return f'<iframe sandbox style="{size}" srcdoc="{escape(self.html)}"></iframe>'


def report(
    policy: Any,
    against: Any = None,
    output: PathLike | None = None,
    *,
    episodes: int | None = None,
    duration: float | None = None,
    starts: Any = None,
    signals: Any = None,
    unknowns: Any = None,
    seed: int = 0,
    title: str | None = None,
    force: bool = False,
    progress: Callable[[float], None] | None = None,
) -> Report:
    """Say how good an agent or a model is, how sure that is, and where not to trust it.

    Args:
        policy: a `Policy`, a `Controller`, a fitted KBRL or KBSF, a model from `identify`, or the
            path of a saved file.
        against: for a policy, an environment, its id, `Transitions` or a log's paths; for any
            agent, a `System` or its file; for a model, a log. By default, what it was made for.
        output: the HTML file to write, if any.
        episodes: how many episodes or runs. By default, as many as take about a second.
        duration: how long a controller's runs last. By default, as long as in its solve.
        starts, signals, unknowns: on a system, as for `evaluate`. With any of them, the page is one
            of time traces.
        force: replace `output` even if it is not an unchanged report.
    """
    source = load(policy) if isinstance(policy, str | Path) else policy
    agent, seed = source if is_model(source) else as_agent(source), as_count(seed, "seed", 0)
    episodes = None if episodes is None else as_count(episodes, "episodes")
    if isinstance(against, str | Path) and Path(against).suffix == ".html":
        raise InputError(f"To write the report to {against}, pass it as output.")
    if output is not None:
        schedules = [given for given in (signals, unknowns) if isinstance(given, str | Path)]
        check_output(output, "report", force, _files([policy, against, *schedules]))
    title = title or f"Report on a {agent.kind}"
    conditions = {"starts": starts, "signals": signals, "unknowns": unknowns}
    given = [name for name, value in conditions.items() if value is not None]
    if (system := _system(agent, against)) is None and given:
        raise InputError(f"{given[0]} is for runs on a system.")
    if is_model(agent):
        from kernelrl.reporting.model_page import model_page
        from kernelrl.reporting.models import ModelTests, judge_model

        verdict = judge_model(tests := ModelTests.of(agent, against))
        result = Report(verdict, model_page(verdict, tests, title, seed))
    elif system is None and not has_maps(agent):
        result = _of_pid(agent, _opened(agent, against), episodes, seed, title)
    elif system is None:
        subject = as_subject(agent)
        findings = _try_policy(subject, _opened(agent, against), episodes, seed, progress)
        result = _with_maps(subject, findings, title)
    elif agent.kind == "controller" and has_maps(agent) and system.plain and not given:
        from kernelrl.reporting.controllers import on_system

        subject = as_subject(agent)
        result = _with_maps(subject, on_system(subject, system, episodes, duration, seed), title)
    else:
        from kernelrl.reporting.tracking import judge_loop, loop_page

        conditions["duration"] = duration
        verdict, runs = judge_loop(agent, system, episodes, seed, conditions, progress)
        if agent.kind == "policy" and not is_system(against):
            from kernelrl.reporting.fitted import evidence_on

            verdict.ground_in(evidence_on(agent, _opened(agent, against), episodes, seed)[0])
        result = Report(verdict, loop_page(_with_problems(verdict, agent), runs, title))
    if output is not None:
        result.save(output, force=force)
    return result


def _system(agent: Any, against: Any) -> Any:
    """Return the system on which the agent is to be simulated, if there is one."""
    if is_model(agent):
        return None
    if against is None or (agent.kind != "controller" and not is_system(against)):
        return getattr(agent, "system", None)
    from kernelrl.models.symbolic.system import as_system

    return as_system(against)


def _with_problems(verdict: Judgement, agent: Any) -> Judgement:
    method = "solve" if agent.kind == "controller" else agent.info.get("method", "learning")
    verdict.adopt(agent.info["problems"], method)
    return verdict


def _with_maps(subject: Subject, findings: Findings, title: str) -> Report:
    if isinstance(subject.source, ShieldedPolicy):
        add_safety(findings.verdict, subject.source)
    return Report(_with_problems(findings.verdict, subject.source), page(subject, findings, title))


def _of_pid(policy: Any, against: Any, episodes: int | None, seed: int, title: str) -> Report:
    from kernelrl.reporting.fitted import evidence_on, pid_page

    verdict, steps = evidence_on(policy, against, episodes, seed)
    verdict.cautions.append("Far from where its log ran, since its gains are the same everywhere.")
    return Report(_with_problems(verdict, policy), pid_page(policy, verdict, steps, title))


def _files(given: Any) -> list[PathLike]:
    """Return the files that arguments name, whether singly, in lists or by a glob."""
    if isinstance(given, list | tuple):
        return [path for item in given for path in _files(item)]
    if not isinstance(given, str | os.PathLike):
        return []
    return [given, *glob(str(as_path(given)), recursive=True)]  # noqa: PTH207


def _opened(agent: Any, against: Any) -> Any:
    """Return a log as `Transitions`, and anything else as it is."""
    if isinstance(against, Path | list) or (isinstance(against, str) and not is_id(against)):
        from kernelrl.streaming.opening import open_log

        against = open_log(against, like=agent.info.get("reading") or None)
    if isinstance(against, Log):
        return against.episodes() if against.stream else against.head
    return against


def _try_policy(
    subject: Subject,
    against: Any,
    episodes: int | None,
    seed: int,
    progress: Callable[[float], None] | None,
) -> Findings:
    from kernelrl.reporting.policies import in_environment, on_log, untried

    info = subject.source.info
    if isinstance(against, Transitions) or (against is None and info.get("estimate")):
        return on_log(subject, against, seed, progress)
    if against is not None:
        return in_environment(subject, against, episodes, seed)
    if (env := remembered_id(info)) is None:
        return untried(subject)
    try:
        findings = in_environment(subject, env, episodes, seed)
    except InputError as error:
        return untried(subject, f"It could not be run in {env}, where it was trained. {error}")
    findings.verdict.how_sure.append(
        "The environment was made from its id, without any wrappers or settings used in training."
    )
    return findings
