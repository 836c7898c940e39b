"""Find the header in the first rows of a sheet or a text file, below any title."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kernelrl.data.logs.cells import is_numeric, is_word

__all__ = ["HEAD_ROWS", "Header", "find_header"]

#: How many of the first rows to search.
HEAD_ROWS = 120


class Header(NamedTuple):
    """Row `at` has `width` cells. Data start at row `body`, with numbers below `score` names."""

    at: int
    width: int
    body: int
    names: list[str]
    score: int
    notes: list[str]


def find_header(grid: Sequence[Sequence[str]], given: Sequence[str] | None) -> Header | None:
    """Return the first row with the most different words above columns of numbers, if any.

    Names that are `given` for every column stand in for a header that lacks them, or for none.
    """
    numeric = [[is_numeric(cell) for cell in row] for row in grid]
    filled = [i for i, row in enumerate(numeric) if any(row)]
    lower = filled[len(filled) // 2 :]
    counts = Counter(j for i in lower for j, number in enumerate(numeric[i]) if number)
    columns = [j for j, count in counts.items() if 3 * count >= len(lower)]
    if not columns:
        return None
    words = [{row[j].strip() for j in columns if j < len(row) and is_word(row[j])} for row in grid]
    worded = [sum(map(is_word, set(row))) * (i not in filled) for i, row in enumerate(grid)]
    labview = [row[:1] == ["X_Value"] for row in grid]  # Its settings hold rows of words too.
    at = max(range(filled[-1]), key=lambda i: (labview[i], len(words[i]), worded[i]), default=0)
    names = [cell.strip().lstrip("#%" * (j == 0)).strip() for j, cell in enumerate(grid[at])]
    if given and not set(given) <= set(names):
        used = max(j + 1 for i in lower for j, cell in enumerate(grid[i]) if cell.strip())
        whole = [i for i in filled if len(grid[i]) > max(columns)]
        whole = [i for i in whole if len(words[i]) <= sum(numeric[i][j] for j in columns)]
        if whole and used <= len(given) <= max(len(grid[i]) for i in lower):
            notes = [f"Skipped {whole[0]} row(s) above the numbers."] * bool(whole[0])
            return Header(whole[0], len(grid[whole[0]]), whole[0], [*given], len(columns), notes)
    amid = at - 1 in filled and not words[at - 1] and at in filled  # A slip among the numbers
    unsplit = len(names) < 2 and any(re.search(r"\S[,;|\s]+\S", grid[i][0]) for i in lower)
    if not words[at] or at == filled[-1] or amid or unsplit:
        return None
    while not names[-1] and len(names) > max(columns) + 1:
        names.pop()
    faults = any(re.match(r" *(#|\d+[-/:.]\d)", cell) for cell in grid[at + 1])  # A row of data
    units = bool(words[at + 1]) and not any(numeric[at + 1]) and not faults
    notes = [f"Skipped {at} row(s) above the header."] * bool(at)
    notes += [f"Skipped the units below the header: {', '.join(grid[at + 1])}."] * units
    named = [name or f"column_{j}" for j, name in enumerate(names)]
    return Header(at, len(grid[at]), at + 1 + units, named, len(words[at]), notes)
