"""A log that stays in its files, and is read again for each pass."""

from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from kernelrl.data.logs import meaning
from kernelrl.data.logs.endings import find_endings, time_limit
from kernelrl.data.logs.options import option
from kernelrl.data.logs.rows import Rows
from kernelrl.data.logs.sequence import arrange
from kernelrl.data.logs.steps import Account, pair, to_transitions
from kernelrl.data.logs.summary import summarise
from kernelrl.data.logs.tables import Table
from kernelrl.errors import InputError
from kernelrl.streaming.passes import Pass
from kernelrl.streaming.shards import Shards
from kernelrl.streaming.summaries import Progress, Summarise
from kernelrl.streaming.survey import Survey
from kernelrl.streaming.windows import HaloTooNarrow, OutOfPhase, Reach, Tally, in_phase

__all__ = ["Stream"]

_CELLS = 2**21  # in a chunk, by default
_LEAST_CHUNK, _MOST_CHUNK = 2**13, 2**17
_HEAD_CHUNKS, _HEAD = 2, 10_000
_USUAL_HALOS, _WIDEST_HALO = (2**12, 2**14), 2**17


class Stream:
    """Shards, with what their first rows settle about reading them.

    `head` holds the first transitions. After the survey it has the whole log's `reading` and rules.
    """

    def __init__(
        self, shards: Shards, first: Table, chunk_rows: int | None, scheduler: Any
    ) -> None:
        self.shards, self.scheduler, layout = shards, scheduler, shards.layout
        usual = min(max(_CELLS // layout.width, _LEAST_CHUNK), _MOST_CHUNK)
        self.size, self._columns, self._transitions = chunk_rows or usual, first.columns, 0
        rows = self._first_rows(_HEAD_CHUNKS * max(usual, self.size))
        # With an empty span these rows report no faults, since the last ones lack their context.
        chain = arrange(quiet := replace(rows, span=(0, 0)), layout)
        ends = find_endings(chain, layout)
        layout.findings["in phase"] = in_phase(chain, ends, layout)
        reach = Reach.of(quiet, chain, ends, layout)
        self.halo = min(max(2 * reach.episodes, _USUAL_HALOS[0]), _USUAL_HALOS[1], self.size)
        self._widen(reach.needed, rows.place(0))
        head = pair(chain, ends, layout)[0] or to_transitions(rows, layout)[0]  # which says why not
        head.reading = {"sources": shards.sources(), "observations": first.observations}
        head.periods = meaning.periods(head, layout)
        jumps = [f"In the first {len(rows):,} rows: {n}" for n in meaning.jump_notes(head, layout)]
        self.head, self._notes = head[np.arange(min(len(head), _HEAD))], [*first.notes, *jumps]

    def survey(self, progress: Progress, new_rules: bool) -> Survey:
        """Take the first pass, and complete `head`."""
        layout, (tally, survey) = self.shards.layout, self._settled(progress)
        self._transitions, pilot = tally.transitions, survey.pilot(self.head).data
        self.head.forbid, on_rules = meaning.rules(pilot, layout, strict=new_rules)
        notes = self._notes + [f"In one chunk: {note}" for note in tally.notes]
        notes += [f"In a sample of {len(pilot):,} transitions: {note}" for note in on_rules]
        limit = layout.options.get("time_limit", layout.findings.get("time_limit", 0))
        account = Account(tally.unused, tally.gaps, limit if tally.longest else 0, notes)
        self.head.reading |= summarise(pilot, layout, account, self._columns) | survey.counts
        self.head.reading["rows"] = tally.transitions + sum(tally.unused.values())
        return survey

    def fold(self, summarise: Summarise, progress: Progress) -> Any:
        """Take a further pass, after the survey."""
        try:
            tally, summary = self._run(summarise, progress) or (None, None)
        except (HaloTooNarrow, OutOfPhase):
            tally = None
        if tally is None or tally.transitions != self._transitions:
            raise InputError(
                f"The log that starts with {self.shards.paths[0]} changed while it was being read. "
                "Leave out any shard that is still being written."
            )
        return summary

    def _settled(self, progress: Progress) -> tuple[Tally, Survey]:
        """Survey the log, and start again if later rows overturn what the first ones settled."""
        layout = self.shards.layout
        while True:
            try:
                tally, survey = self._run(Survey.of, progress)
            except HaloTooNarrow as narrow:
                self._widen(*narrow.args)
                continue
            except OutOfPhase:
                layout.findings["in phase"] = False
                continue
            limit = time_limit(tally.longest, tally.done_there)
            inferred = tally.longest and "time_limit" not in layout.options
            if not inferred or layout.findings["time_limit"] == limit:
                return tally, survey
            layout.findings["time_limit"] = limit

    def _run(self, summarise: Summarise, progress: Progress) -> Any:
        size = max(self.size, 2 * self.halo)
        return Pass(self.shards, size, self.halo, summarise).run(self.scheduler, progress)

    def _first_rows(self, count: int) -> Rows:
        held: list[Rows] = []
        with closing(self.shards.blocks(range(len(self.shards)), count // 8)) as blocks:
            for rows in blocks:
                held.append(rows)
                if sum(map(len, held)) >= count:
                    break
        if not held:
            raise InputError(f"{self.shards.paths[0]} is empty: it has no rows.")
        return Rows.concatenate(held)

    def _widen(self, needed: int, place: str) -> None:
        widest = max(_WIDEST_HALO, self.size)
        if needed >= widest:
            raise InputError(
                f"Near {place}, reading a step takes the {needed:,} rows around it, and a streamed "
                f"log shows {widest:,}. Sort the log by episode and time; or if `done` is never a "
                f"time-out, set {option('time_limit')} to 0; or spend more memory with a larger "
                f"{option('chunk_rows')}."
            )
        self.halo = min(max(self.halo, 2 * needed, 8), widest)
