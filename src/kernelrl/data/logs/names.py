"""Find columns by name, however they are spelt, and recognise the names that libraries use."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from kernelrl.data.logs.options import option
from kernelrl.errors import InputError

__all__ = [
    "find",
    "key",
    "listed",
    "locate",
    "natural",
    "next_columns",
    "quoted",
    "recognise",
    "rename",
]

_SINGLE = {
    "reward": "reward rewards rew rews rewardt",
    "terminated": "terminated terminateds termination terminations terminal terminals isterminal "
    "isterminated",
    "truncated": "truncated truncateds truncation truncations timeout timeouts istruncated "
    "timelimittruncated infotimelimittruncated infostimelimittruncated",
    "done": "done dones isdone episodedone episodeend episodeends endofepisode",
    "start": "episodestart episodestarts isfirst newepisode",
    "closing": "islast",
    "episode": "episode episodes episodeid episodeids epsid epid ep episodeindex episodeidx "
    "episodenumber episodenum episodeno trajectory trajectoryid trajid traj",
    "stream": "envid envindex envidx agentid agentindex runid rollout rolloutid trialid "
    "patientid subjectid",
    "step": "step steps t timestep timesteps stepid stepindex stepidx stepnumber iteration "
    "transitionnumber",
    "time": "time timestamp datetime times timesec seconds date",
}
_STEMS = {
    "state": ("state", "states", "obs", "observation", "observations"),
    "action": ("action", "actions", "act", "acts"),
}
_LETTERS = {"state": "s", "action": "a", "reward": "r"}
_NEXT = {"next", "new", "prime", "tp"}
# Words that make state_... or action_... something other than a part of the state or action.
_ABOUT = {
    *("prev", "previous", "last", "prob", "probs", "probability", "probabilities", "logp", "log"),
    *("logprob", "logits", "dist", "mask", "space", "value", "values", "name", "id", "time"),
    *("timestamp", "count", "noise", "mean", "std", "dim", "shape", "entropy"),
}
_TOKEN = re.compile(r""""[^"]*"|'[^']*'|`([^`]+)`|(?<![\w.])([^\W\d]\w*(?:\[\d+\])?)(?!\w|\s*\()""")


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=\d)", " ", name.replace("'", " prime "))
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", spaced).casefold())


def key(name: str) -> str:
    """Return a name without its letter case, spaces and punctuation."""
    return "".join(_words(name))


def natural(text: str) -> list[str | int]:
    """Return a sort key that puts part2 before part10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", text))]


def listed(columns: Sequence[str], most: int = 40) -> str:
    """Join names for a message."""
    more = f" and {len(columns) - most} more" if len(columns) > most else ""
    return ", ".join(columns[:most]) + more


def quoted(name: str) -> str:
    """Return a name as an expression must spell it."""
    return name if name.isidentifier() else f"`{name}`"


def rename(text: str, replace: Callable[[str], str | None]) -> str:
    """Rewrite the names in an expression; None leaves one as it is."""

    def substitute(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        return (name and replace(name)) or match[0]

    return _TOKEN.sub(substitute, text)


def find(name: str, columns: Sequence[str]) -> str | None:
    """Return the column of that name, or else the one that differs only in case or spacing."""
    for form in (str.strip, str.casefold, key):
        wanted = form(name)
        matches = [column for column in columns if wanted and form(column) == wanted]
        if len(matches) > 1:
            raise InputError(f"{name!r} could mean any of the columns {matches}; rename one.")
        if matches:
            return matches[0]
    return None


def locate(name: str, columns: Sequence[str]) -> tuple[str, int | None] | None:
    """Return the column that a name means and, for obs_2 or obs[2], the place in its vectors."""
    if column := find(name, columns):
        return column, None
    part = re.fullmatch(r"(.+?)[_\[](\d+)\]?", name)
    return (column, int(part[2])) if part and (column := find(part[1], columns)) else None


def recognise(role: str, columns: Sequence[str], header: Sequence[str]) -> list[str]:
    """Return those of `columns` that have a usual name for the role.

    The letters s, a and r count only where the `header` has all three.
    """
    if role in _STEMS:
        choices = [family for stem in _STEMS[role] for family in _families(stem, columns)]
    else:
        names = _SINGLE[role].split()
        choices = [[column] for name in names for column in columns if key(column) == name]
    if not choices and role in _LETTERS and all(_letter(x, header) for x in _LETTERS.values()):
        return _letter(_LETTERS[role], columns)
    if role in ("episode", "stream"):
        return [column for (column,) in choices]
    if len(choices) > 1 and role not in ("step", "time"):
        either = " or ".join(listed(choice) for choice in choices)
        raise InputError(f"The {role} could be {either}. Choose with {option(role)}.")
    return choices[0] if choices else []


def _letter(letter: str, columns: Sequence[str]) -> list[str]:
    found = [column for column in columns if re.fullmatch(letter + r"\d*", key(column))]
    return sorted(found, key=lambda column: natural(key(column)))


def _families(stem: str, columns: Sequence[str]) -> list[list[str]]:
    """Return the column called `stem` and those numbered after it, or else all named after it."""
    tails = {c: words[1:] for c in columns if (words := _words(c))[:1] == [stem]}
    alone = [[column] for column, tail in tails.items() if tail in ([], ["t"])]
    numbered = [column for column, tail in tails.items() if "".join(tail).isdigit()]
    named = [
        column
        for column, tail in tails.items()
        if tail and not (_NEXT | _ABOUT) & set(tail) and tail[0] not in ("in", "out")
    ]
    if numbered or len({re.sub(r"\d+", "", key(column)) for column in named}) == 1:
        named = sorted(numbered or named, key=lambda column: natural(key(column)))
    return alone + ([named] if numbered or (named and not alone) else [])


def next_columns(state: Sequence[str], columns: Sequence[str]) -> dict[str, str]:
    """Pair state columns with their next values: x with next_x, obs with new_obs."""

    def rest(words: list[str]) -> str:
        text = " ".join(words).replace("tp 1", "")
        return "".join(w for w in text.split() if w not in {*_NEXT, *_STEMS["state"]})

    later = {}
    for column in columns:
        words = _words(re.sub(r"(?i)^(next|new(?=obs|state))", r"\1 ", column))
        if _NEXT & set(words):
            later[column] = rest(words)
    pairs = {}
    for column in state:
        words = _words(column)
        own = rest(words[:-1] if words[1:] == ["t"] else words)
        matches = [other for other, text in later.items() if text == own]
        if len(matches) > 1:
            matches = [m for m in matches if column in m] or matches
        if len(matches) == 1 and not _NEXT & set(words):
            pairs[column] = matches[0]
    return pairs
