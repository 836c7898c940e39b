"""Text files: delimited or aligned columns, JSON, and a serial monitor's name:value pairs."""

import csv
import gzip
import io
import json
import re
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy as shallow_copy
from dataclasses import replace
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np

from kernelrl.checks import Array
from kernelrl.data.logs.cells import literal
from kernelrl.data.logs.headers import HEAD_ROWS, find_header
from kernelrl.data.logs.options import Options, option
from kernelrl.data.logs.rows import Rows
from kernelrl.data.logs.sql import Database, SqlTable, path_sql
from kernelrl.errors import InputError

__all__ = ["text_table"]

_GZIP_RATIO, _HEAD = 4, 2**20
_WHOLE, _BLANK, _SHORT, _LONG = range(4)
_ALIGNED = re.compile(r'"[^"]*"|\S+(?: [(\[]\S*[)\]])?')  # A unit stays with its name.
_PAIR = re.compile(r"([^\W\d][\w .()/%°-]*?) *[:=] *((?:\d,\d|[^\s,;|])+)[\s,;|]*")
_ARROW = re.compile(r"^(\S+) -> ")  # The Arduino monitor's time stamp


class _File:
    """A file's lines, compressed or not. `head` holds the first of them."""

    def __init__(self, path: Path, encoding: str) -> None:
        self.path, self.encoding, self.packed = path, encoding, path.suffix.lower() == ".gz"
        with self.opened() as file:
            self.head = list(islice(io.StringIO(text := file.read(_HEAD)), HEAD_ROWS))
        if not text.strip():
            raise InputError(f"{path} is empty: it has no rows.")

    @contextmanager
    def opened(self) -> Iterator[Any]:
        opener: Any = gzip.open if self.packed else open
        try:
            with opener(self.path, "rt", encoding=self.encoding) as file:
                if file.read(1) != "\ufeff":
                    file.seek(0)
                yield file
        except UnicodeError:
            raise InputError(
                f"{self.path} is not {self.encoding} text. Name its encoding, such as cp1252 or "
                f"utf-16, with {option('encoding')}."
            ) from None
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{self.path} cannot be read: {error}.") from None

    def as_utf8(self, edit: Callable[[str], str] | None = None) -> "_File":
        """Return the file as DuckDB can read it: itself, or a passing copy, line for line."""
        if edit is None and self.encoding == "utf-8":
            return self
        copy, path = shallow_copy(self), Path(tempfile.mkdtemp(prefix="kernelrl-")) / "log"
        weakref.finalize(copy, shutil.rmtree, path.parent, True)
        with self.opened() as file, path.open("w", encoding="utf-8") as out:
            out.writelines(map(edit, file) if edit else file)
        copy.path, copy.encoding, copy.packed = path, "utf-8", False
        return copy

    def count(self) -> int:
        """Count the lines up to the last that is not empty."""
        count, last = 0, b""
        with self.opened() as file:
            file.seek(0)
            for last in iter(partial(file.buffer.read, 2**20), b""):
                count += int(np.count_nonzero(np.frombuffer(last, np.uint8) == 10))
        return count - last[len(last.rstrip(b"\r\n")) :].count(b"\n") + 1


def text_table(path: Path, options: Options, database: Database, is_json: bool) -> SqlTable:
    """Open a text file in the layout that its first lines show."""
    file = _File(path, options.get("encoding", "utf-8"))
    lower = [_ARROW.sub("", line).strip()[:500] for line in file.head[len(file.head) // 2 :]]
    pairs = [n > 1 and not rest for rest, n in (_PAIR.subn("", line) for line in lower if line)]
    if not is_json and 2 * sum(pairs) > len(pairs):
        return _JsonTable(str(path), file.as_utf8(_pairs_as_json), database)
    if not is_json:
        return _DelimitedTable(str(path), file, options.get("columns"), database)
    if not (start := "".join(file.head).lstrip()[:60]).startswith(("{", "[")):
        raise InputError(f"{path} should hold a JSON object on each line, but starts {start!r}.")
    with suppress(InputError):  # DuckDB makes T_1 of a T beside a t, and fails if they are nested.
        table = _JsonTable(str(path), file.as_utf8(), database)
        names = {name.casefold() for name in table.types}
        if not any(name.rpartition("_")[0] in names for name in names):
            return table
    spellings: dict[str, dict[str, int]] = {}

    def padded(text: re.Match[str]) -> str:
        known = spellings.setdefault(text[1].casefold(), {}) if text[2] else {}
        return f'"{text[1]}{" " * known.setdefault(text[1], len(known))}"{text[2] or ""}'

    edit = partial(re.compile(r'"((?:[^"\\]|\\.)*)"(\s*:)?').sub, padded)
    return _JsonTable(str(path), file.as_utf8(edit), database)


def _pairs_as_json(line: str) -> str:
    pairs = _PAIR.findall(_ARROW.sub(r"time:\1 ", line[:4000]))
    return json.dumps(dict(pairs)) + "\n" if line.strip() else "\n"


def _as_tabs(line: str) -> str:
    return "\t".join(_ALIGNED.findall(line)) + "\n"


class _TextTable(SqlTable):
    """Records that a user finds by their lines, below the first `above`."""

    file: _File
    unit, above, _one_line_each = "line", 0, False

    def length(self, column: str) -> int:
        size = self.file.path.stat().st_size * (_GZIP_RATIO if self.file.packed else 1)
        estimate = size * len(self.file.head) // sum(map(len, self.file.head))
        return estimate if self.unit == "line" else super().length(column)

    def numbers(self, records: Array) -> Array:
        if self.unit != "line" or self._one_line_each or not len(records):
            return records + (self.above + 1) * (self.unit == "line")
        lines = islice(chain(self._first_lines(), repeat(0)), records.min(), records.max() + 1)
        return np.fromiter(lines, np.int64)[records - records.min()]

    def _confirm(self, records: int) -> None:
        self._one_line_each = self.file.count() == self.above + records

    def _first_lines(self) -> Iterator[int]:
        with self.file.opened() as file:
            yield from (n for n, line in enumerate(file, 1) if not line.isspace())

    def _call(self, reader: str, settings: str) -> str:
        packing = "gzip" if self.file.packed else "uncompressed"
        file = f"{path_sql(self.file.path)}, compression = {packing!r}, hive_partitioning = false"
        return f"{reader}({file}, {settings})"


class _JsonTable(_TextTable):
    """One JSON object a line, or an array of them. Types are taken from the whole file."""

    def __init__(self, name: str, file: _File, database: Database) -> None:
        self.file = file
        detection = "sample_size = -1, map_inference_threshold = -1, field_appearance_threshold = 0"
        super().__init__(name, self._call("read_json", detection), database)
        # Each query would repeat the detection. And text stays text, whatever it looks like.
        guessed = re.compile(r"\b(DATE|TIME(STAMP)?( WITH TIME ZONE)?|UUID)(?=[\[,)]|$)")
        kinds = {name: guessed.sub("VARCHAR", str(kind)) for name, kind in self.types.items()}
        types = ", ".join(f"{literal(name)}: {literal(kind)}" for name, kind in kinds.items())
        self._bind(self._call("read_json", f"columns = {{{types}}}"))
        if self.unroll() or "".join(file.head).lstrip().startswith("["):
            self.unit = "row"


class _DelimitedTable(_TextTable):
    """CSV and its relatives. Every cell is read as text, so that no type is guessed."""

    def __init__(self, name: str, file: _File, names: list[str] | None, database: Database) -> None:
        lines = [line.removeprefix("# ") for line in file.head]
        forms = dict.fromkeys("\t;,|", lines) | {" ": list(map(_as_tabs, lines))}
        readers = {
            d: partial(csv.reader, form, delimiter=d.replace(" ", "\t"), skipinitialspace=True)
            for d, form in forms.items()
        }
        try:
            headers = {d: h for d, read in readers.items() if (h := find_header([*read()], names))}
        except csv.Error as error:
            raise InputError(f"{name} cannot be read: {error}.") from None
        if not headers and len(lines) == 1:
            raise InputError(f"{name} is empty: it has no rows. It holds {lines[0][:100]!r}.")
        if not headers:
            cause = f"has no rows of {len(names)} cells" if names else "has no header above numbers"
            raise InputError(
                f"{name} {cause}. It starts {''.join(lines)[:100]!r}. Name every column of a file "
                f"without a header with {option('columns')}, as in --columns time,heater,temp."
            )
        # Spaces split dates too, so a mark that splits the header and the rows alike beats them.
        even = {d for d, h in headers.items() if 1 < len(h.names) == lines[-1].count(d) + 1}
        rank = 0 if even - {" "} else 1.5  # of spaces, among the counts of columns of numbers
        self.delimiter = max(headers, key=lambda d: headers[d].score if d != " " else rank)
        header, reader = headers[self.delimiter], readers[self.delimiter]()
        self.above = max((reader.line_num for _ in islice(reader, header.body)), default=0)
        spaces = {line.count(" ") for line in lines[header.at :] if line.strip()}
        aligned = self.delimiter == " " and (spaces != {len(header.names) - 1} or "\t" in lines[-1])
        self.delimiter = "\t" if aligned else self.delimiter
        self.file, self.notes = file.as_utf8(_as_tabs if aligned else None), header.notes
        # Spare columns show lines that are too long. An empty cell stays empty text, so NULL shows
        # lines that are too short.
        count, fields = len(header.names), max(header.width, len(header.names)) + 2
        types = ", ".join(f"'c{j}': 'VARCHAR'" for j in range(fields))
        settings = (
            f"auto_detect = false, header = false, columns = {{{types}}}, skip = {self.above}, "
            f"delim = {literal(self.delimiter)}, quote = '\"', escape = '\"', nullstr = chr(1), "
            f"null_padding = true, strict_mode = false, buffer_size = {2**22}, parallel = true"
        )
        super().__init__(name, self._call("read_csv", settings), database)
        self.columns = header.names
        empty = [f"coalesce(trim(c{j}), '') = ''" for j in range(fields)]
        fits = " AND ".join([f"c{fields - 1} IS NULL", *empty[count:]])
        last = count - 1 - (header.names[-1] == "Comment")  # LabVIEW writes none that is empty.
        self.shape = (
            f"CASE WHEN {' AND '.join(empty)} THEN {_BLANK} WHEN c{last} IS NULL THEN {_SHORT} "
            f"WHEN c{count} IS NULL THEN {_WHOLE} WHEN {fits} THEN {_WHOLE} ELSE {_LONG} END"
        )

    def _shaped(self, rows: Rows, shapes: Array) -> Rows:
        rows = replace(rows, short=shapes == _SHORT)
        rows.refuse(
            shapes == _LONG,
            f"there are more fields than the header's {len(self.columns)}. Put quotes around any "
            f"cell that holds {self.delimiter!r}.",
        )
        return rows.take(shapes != _BLANK) if (shapes == _BLANK).any() else rows

    def _confirm(self, records: int) -> None:
        super()._confirm(records)
        if not self._one_line_each and (found := sum(1 for _ in self._first_lines())) != records:
            raise InputError(
                f"{self.name} has {found:,} records or {records:,}, depending on how its quotes "
                "and line ends are read. Save it again as plain CSV."
            )

    def _first_lines(self) -> Iterator[int]:
        """Yield each record's line. DuckDB passes over empty lines, and a cell may span several."""
        line = self.above + 1
        with self.file.opened() as file:
            body = islice(file, self.above, None)
            reader = csv.reader(body, delimiter=self.delimiter, skipinitialspace=True, strict=True)
            try:
                for record in reader:
                    if record:
                        yield line
                    line = self.above + reader.line_num + 1
            except csv.Error as error:
                raise InputError(f"{self.name}, line {line}: a quote is amiss ({error}).") from None
