"""Write files atomically, and never over a file that somebody would miss.

Without `force`, a file is replaced only if it is empty or is kernelrl's own of the same kind.

- A zip archive from `write_archive` names its kind in its header. No other program edits one.
- Every other kind is an ordinary file that users edit and append to, so it carries a seal where its
  format has room for a remark: "kernelrl KIND checksum DIGITS". The digits start the SHA-256 of the
  rest of the file. Any change breaks the seal, and makes the file the user's.
"""

import hashlib
import io
import json
import mmap
import os
import re
import secrets
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from kernelrl.checks import as_path
from kernelrl.errors import InputError

__all__ = ["DAMAGE", "HEADER", "PathLike", "blank_seal", "check_output", "replacing"]

PathLike = str | os.PathLike[str]

#: The member of an archive that names its format and its kind.
HEADER = "header.json"
#: What reading a damaged or a foreign file may raise.
DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, MemoryError),
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError),
)
_SEALED = frozenset({"export", "log", "plot", "report"})
_DIGITS = 16
_PNG, _CRC = b"\x89PNG", 4


def check_output(
    path: PathLike, kind: str, force: bool = False, inputs: Iterable[PathLike] = ()
) -> None:
    """Refuse an output that cannot be written, or that would replace a file that is not ours.

    One of the `inputs`, or somebody's file in a folder among them, is refused even with `force`.
    """
    try:
        cause = _obstacle(Path(os.path.realpath(as_path(path))), kind, force, inputs)
    except OSError as error:
        cause = error.strerror
    if cause:
        raise InputError(f"Cannot write {path}: {cause}.")


def blank_seal(kind: str) -> str:
    """Return the text that a file of a sealed kind must hold. `replacing` fills in its digits."""
    return f"kernelrl {kind} checksum {'0' * _DIGITS}"


@contextmanager
def replacing(path: PathLike, kind: str, force: bool = False) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` once it is whole. After any failure the old one stands."""
    check_output(path, kind, force)
    target = as_path(path).resolve()
    draft = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        with _Eager(io.FileIO(str(draft), "x")) as file:
            try:
                yield file
                if kind in _SEALED:
                    _seal(draft, kind)
                os.fsync(file.fileno())
                file.close()
                check_output(path, kind, force)
                if target.is_file():
                    draft.chmod(target.stat().st_mode)
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


class _Eager(io.BufferedWriter):
    """Holds nothing back. So of files written together, none is replaced if one does not fit."""

    def write(self, data: Any) -> int:
        count = super().write(data)
        self.flush()
        return count


def _obstacle(target: Path, kind: str, force: bool, inputs: Iterable[PathLike]) -> str | None:
    sources = [Path(os.path.realpath(as_path(source))) for source in inputs]
    taken = "it is an input; choose another output"
    if any(_same(target, source) for source in sources):
        return taken
    if not target.parent.is_dir():
        return f"there is no folder {target.parent}"
    if not os.access(target.parent, os.W_OK):
        return "its folder is read-only"
    try:
        size = target.stat().st_size
    except FileNotFoundError:
        return None
    if not target.is_file():  # Renaming would do away with a pipe or a device.
        return "it is a folder" if target.is_dir() else "it is not a regular file"
    inside = any(target.is_relative_to(source) for source in sources)
    if size == 0 or (force and not inside) or _is_own(target, kind):
        return None
    if inside:
        return taken
    return (
        f"it exists, and is not an unchanged {kind} from kernelrl. Choose another name, or "
        "replace it with force=True (--force)"
    )


def _same(one: Path, other: Path) -> bool:
    """Names that differ in case, or lie under different mounts, may still be one file."""
    try:
        return one.samefile(other)
    except OSError:
        return one == other


def _is_own(path: Path, kind: str) -> bool:
    try:
        if kind in _SEALED:
            with _mapped(path) as content:
                pattern = rf"kernelrl {kind} checksum ([0-9a-f]{{{_DIGITS}}})".encode()
                seals = [(seal[1], seal.end()) for seal in re.finditer(pattern, content)]
                return any(digits == _checksum(content, end) for digits, end in seals[:8])
        with zipfile.ZipFile(path) as archive, archive.open(HEADER) as member:
            header = json.loads(member.read(2**26))
            plain = all(name == HEADER or name.endswith(".npy") for name in archive.namelist())
            return plain and (header["format"], header["kind"]) == ("kernelrl", kind)
    except DAMAGE:
        return False


def _seal(draft: Path, kind: str) -> None:
    blank = blank_seal(kind).encode()
    with _mapped(draft) as content:
        start = content.find(blank)
        assert start >= 0, f"The {kind} has no seal."
        end = start + len(blank)
        patch = _checksum(content, end)
        if content[:4] == _PNG:  # The seal ends a text chunk, whose own checksum follows.
            chunk = content[content.rfind(b"tEXt", 0, start) : end - _DIGITS] + patch
            patch += zlib.crc32(chunk).to_bytes(_CRC)
    with draft.open("r+b") as file:
        file.seek(end - _DIGITS)
        file.write(patch)


def _checksum(content: mmap.mmap, end: int) -> bytes:
    """Return the digits of a seal that ends at `end`, from the bytes that sealing leaves alone."""
    with memoryview(content) as view:
        digest = hashlib.sha256(view[: end - _DIGITS])
        digest.update(view[end + _CRC * (content[:4] == _PNG) :])
    return digest.hexdigest()[:_DIGITS].encode()


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
