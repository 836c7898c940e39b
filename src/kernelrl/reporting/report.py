"""Try out a policy or a controller, and write one page about it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from glob import glob
from html import escape
from pathlib import Path
from typing import Any

from kernelrl.checks import as_count, as_path
from kernelrl.data.ids import is_id, remembered_id
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError
from kernelrl.outputs import PathLike, blank_seal, check_output, replacing
from kernelrl.reporting.page import page
from kernelrl.reporting.subject import Subject, as_subject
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
    seed: int = 0,
    title: str | None = None,
    force: bool = False,
    progress: Callable[[float], None] | None = None,
) -> Report:
    """Say how good a policy or a controller is, how sure that is, and where not to trust it.

    Args:
        policy: a `Policy`, a `Controller`, a fitted KBRL or KBSF, or the path of a saved file.
        against: for a policy, an environment, its id, `Transitions` or a log's paths; for a
            controller, a `System` or its file. By default, what it was made for.
        output: the HTML file to write, if any.
        episodes: how many episodes or runs. By default, as many as take about a second.
        duration: how long a controller's runs last. By default, as long as in its solve.
        force: replace `output` even if it is not an unchanged report.
    """
    subject, seed = as_subject(policy), as_count(seed, "seed", 0)
    episodes = None if episodes is None else as_count(episodes, "episodes")
    if isinstance(against, str | Path) and Path(against).suffix == ".html":
        raise InputError(f"To write the report to {against}, pass it as output.")
    if output is not None:
        check_output(output, "report", force, _files([policy, against]))
    if subject.system:
        from kernelrl.models.symbolic.system import as_system
        from kernelrl.reporting.controllers import on_system

        system = subject.system if against is None else as_system(against)
        findings = on_system(subject, system, episodes, duration, seed)
    else:
        findings = _try_policy(subject, against, episodes, seed, progress)
    info = subject.source.info
    method = "solve" if subject.system else info.get("method", "learning")
    findings.verdict.adopt(info["problems"], method)
    result = Report(
        findings.verdict, page(subject, findings, title or f"Report on a {subject.source.kind}")
    )
    if output is not None:
        result.save(output, force=force)
    return result


def _files(given: Any) -> list[PathLike]:
    """Return the files that arguments name, whether singly, in lists or by a glob."""
    if isinstance(given, list | tuple):
        return [path for item in given for path in _files(item)]
    if not isinstance(given, str | os.PathLike):
        return []
    return [given, *glob(str(as_path(given)), recursive=True)]  # noqa: PTH207


def _try_policy(
    subject: Subject,
    against: Any,
    episodes: int | None,
    seed: int,
    progress: Callable[[float], None] | None,
) -> Findings:
    from kernelrl.reporting.policies import in_environment, on_log, untried

    info = subject.source.info
    if isinstance(against, Path | list) or (isinstance(against, str) and not is_id(against)):
        from kernelrl.streaming.opening import open_log

        against = open_log(against, like=info.get("reading") or None)
    if isinstance(against, Log):
        against = against.episodes() if against.stream else against.head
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
