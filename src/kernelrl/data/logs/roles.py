"""Recognise the roles of columns from the names that libraries and people give them."""

import re
from collections.abc import Sequence

from kernelrl.data.logs.cells import filled
from kernelrl.data.logs.names import find, key, listed, natural, words_of
from kernelrl.data.logs.options import FLAGS, STORED, Options, option
from kernelrl.data.logs.tables import Table
from kernelrl.errors import InputError

__all__ = ["CLOCK", "FORMULAS", "MARKS", "clock_of", "with_roles"]

#: The roles that take an expression, and those that place a row in its episode.
FORMULAS = ("reward", *FLAGS)
MARKS = ("episode", "stream", "step", "time")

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
    "time": "time timestamp datetime times timesec seconds",
}
#: Other names of clocks, as keys. The group is the unit, if there is one.
CLOCK = re.compile(
    r"(?:(?:elapsed|rel|relative|run|sim|test|log|local|utc|unix|epoch|up|event|date)?"
    r"(?:time|timestamp|zeit)(?:elapsed|ofday|stamp)?|elapsed|clock|epoch(?=.)|t(?=.)|xvalue)(?:in)?"
    r"([mμun]?s|m?secs?|(?:milli|micro|nano)?seconds|mins?|minutes|h|hrs?|hours|days)?"
    r"(?:utc|local|h?hmmss)?|(millis|micros|ms|secs?|minutes|hours)"
)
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


def with_roles(table: Table, given: Options) -> Options:
    """Return the options, with columns for each role that was not given but is recognised."""
    options, header = dict(given), table.columns
    lists = "state", "next_state", "action", "signal", "episode", "stream"
    named = [given.get(role, []) for role in lists]
    named += [[given[role]] for role in (*FORMULAS, "step", "time") if role in given]
    taken = {find(name, header) for names in named for name in names if name}
    free = [column for column in header if column not in taken and column != STORED]
    for role in ("action", *FORMULAS, "state", *MARKS):
        if role in given:
            continue
        found = clock_of(table, free) if role == "time" else _recognise(role, free, header)
        if role == "state" and not found:
            found = list(_next_columns(free, free))
        if role == "done" and not found and given.get("terminated"):
            found = _recognise("terminated", free, header)  # It still ends its episode.
        if role in MARKS:  # A recorder may leave a column empty that it has no use for.
            found = [column for column in found if filled(table.sample(column))]
        free = [column for column in free if column not in found]
        if found:
            options[role] = found if role in ("state", "action", "episode", "stream") else found[0]
    _require_roles(options, free)
    options.setdefault("reward", "")
    if "next_state" not in given:
        options["next_state"] = _next_state(options["state"], header, free)
    return options


def clock_of(table: Table, columns: Sequence[str]) -> list[str]:
    """Return the column with a clock's usual name, or else the most varied with a likely one."""
    likely = [c for c in columns if key(c) in ("date", "datum")]
    likely += [c for c in columns if CLOCK.fullmatch(key(c))]
    variety = {c: count for c in likely if (count := len(set(filled(table.sample(c))))) > 1}
    return _recognise("time", columns, []) or sorted(variety, key=lambda c: -variety[c])[:1]


def _require_roles(options: Options, free: Sequence[str]) -> None:
    examples = {
        "state": f"--state {','.join(free[:12]) or 'x,v'}",
        "action": "--action COLUMN",
    }
    if absent := [role for role in examples if not options.get(role)]:
        lines = [f"\n  Name it with {role}=, as in {examples[role]}" for role in absent]
        raise InputError(
            f"no column was recognised as the {' or the '.join(absent)}.{''.join(lines)}"
        )


def _next_state(state: Sequence[str], header: Sequence[str], free: Sequence[str]) -> list[str]:
    columns = [find(name, header) or name for name in state]
    pairs = _next_columns(columns, free)
    if pairs and len(pairs) < len(set(columns)):
        lacking = [column for column in columns if column not in pairs]
        raise InputError(
            f"there are next values of {listed(list(pairs))}, but not of {listed(lacking)}. Name "
            f"them all with {option('next_state')}, or pass an empty one to use the next row."
        )
    return [pairs[column] for column in columns] if pairs else []


def _recognise(role: str, columns: Sequence[str], header: Sequence[str]) -> list[str]:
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
    tails = {c: words[1:] for c in columns if (words := words_of(c))[:1] == [stem]}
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


def _next_columns(state: Sequence[str], columns: Sequence[str]) -> dict[str, str]:
    """Pair state columns with their next values: x with next_x, obs with new_obs."""

    def rest(words: list[str]) -> str:
        text = " ".join(words).replace("tp 1", "")
        return "".join(w for w in text.split() if w not in {*_NEXT, *_STEMS["state"]})

    later = {}
    for column in columns:
        words = words_of(re.sub(r"(?i)^(next|new(?=obs|state))", r"\1 ", column))
        if _NEXT & set(words):
            later[column] = rest(words)
    pairs = {}
    for column in state:
        words = words_of(column)
        own = rest(words[:-1] if words[1:] == ["t"] else words)
        matches = [other for other, text in later.items() if text == own]
        if len(matches) > 1:
            matches = [m for m in matches if column in m] or matches
        if len(matches) == 1 and not _NEXT & set(words):
            pairs[column] = matches[0]
    return pairs
