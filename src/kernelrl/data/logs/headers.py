"""Find the header in the first rows of a sheet or a text file, below any title."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kernelrl.data.logs.cells import is_numeric

__all__ = ["HEAD_ROWS", "Header", "find_header"]

#: How many of the first rows to search.
HEAD_ROWS = 120


@dataclass(frozen=True)
class Header:
    """Row `at` holds `names`, of which `score` stand above numbers. Data start at row `body`."""

    at: int
    body: int
    names: list[str]
    score: int

    def notes(self, grid: Sequence[Sequence[str]]) -> list[str]:
        """Say what was skipped."""
        title = [f"Skipped {self.at} row(s) above the header."] if self.at else []
        units = [f"Skipped the units below the header: {', '.join(grid[self.body - 1])}."]
        return title + (units if self.body > self.at + 1 else [])


def find_header(grid: Sequence[Sequence[str]]) -> Header | None:
    """Return the first row with the most different words above columns of numbers, if any."""
    numeric = [[is_numeric(cell) for cell in row] for row in grid]
    filled = [i for i, row in enumerate(numeric) if any(row)]
    lower = filled[len(filled) // 2 :]
    counts = Counter(j for i in lower for j, number in enumerate(numeric[i]) if number)
    columns = [j for j, count in counts.items() if 3 * count >= len(lower)]

    def score(i: int) -> int:
        words = {grid[i][j].strip() for j in columns if j < len(grid[i]) and not numeric[i][j]}
        return len(words - {""})

    at = max(range(filled[-1] if filled else 0), key=score, default=None)
    if at is None or not score(at):
        return None
    names = [cell.strip() for cell in grid[at]]
    names[0] = names[0].removeprefix("#").strip()
    while not names[-1] and len(names) > max(columns) + 1:
        names.pop()
    below = [cell.strip().lower() for cell in grid[at + 1]]
    faults = any(cell in ("nan", "n/a", "null") or cell.startswith("#") for cell in below)
    units = score(at + 1) > 0 and not any(numeric[at + 1]) and not faults
    named = [name or f"column_{j}" for j, name in enumerate(names)]
    return Header(at, at + 1 + units, named, score(at))
