"""Write files atomically, and keep arrays with a versioned JSON header in one zip file."""

import io
import json
import os
import secrets
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, TypeVar

import numpy as np

from kernelrl.checks import Array, as_path
from kernelrl.errors import InputError

__all__ = ["PathLike", "read_archive", "replacing", "write_archive"]

PathLike = str | os.PathLike[str]
T = TypeVar("T")

FORMAT_VERSION = 1
MAX_UNPACKED_BYTES = 2**31
_HEADER, _HEADER_ROOM = "header.json", 2**26
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, MemoryError),
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError),
)


class _Eager(io.BufferedWriter):
    """Holds nothing back. So of files written together, none is replaced if one does not fit."""

    def write(self, data: Any) -> int:
        count = super().write(data)
        self.flush()
        return count


@contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` once it is whole. After any failure the old one stands."""
    target = as_path(path).resolve()
    if target.exists() and not target.is_file():  # Renaming would do away with a pipe or a device.
        raise InputError(f"Cannot write {path}: it is not a regular file.")
    draft = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        with _Eager(io.FileIO(str(draft), "x")) as file:
            try:
                yield file
                os.fsync(file.fileno())
                file.close()
                if target.is_file():
                    draft.chmod(target.stat().st_mode)
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def write_archive(
    path: PathLike, kind: str, header: Mapping[str, Any], arrays: Mapping[str, Array]
) -> None:
    """Save a JSON header and numeric arrays. `kind` tells `read_archive` what they make."""
    if sum(array.nbytes for array in arrays.values()) > MAX_UNPACKED_BYTES - _HEADER_ROOM:
        raise InputError(
            f"Cannot write {path}: a file holds at most {MAX_UNPACKED_BYTES >> 30} GiB. Use KBSF "
            "with act='representatives', or kernelrl.fit, whose policies do not keep the samples."
        )
    stamped = {"format": "kernelrl", "version": FORMAT_VERSION, "kind": kind, **header}
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(stamped, indent=1, allow_nan=False))
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def read_archive(path: PathLike, build: Callable[[dict[str, Any], dict[str, Array]], T]) -> T:
    """Return `build(header, arrays)`. Whatever goes wrong in either is reported as damage."""
    if not (source := as_path(path)).is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with zipfile.ZipFile(source) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB")
            header = json.loads(archive.read(_HEADER))
            if header["version"] <= FORMAT_VERSION:
                names = [name for name in archive.namelist() if name != _HEADER]
                arrays = {
                    name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                    for name in names
                }
                return build(header, arrays)
    except _DAMAGE as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is damaged or is not a kernelrl file: {cause}") from error
    raise InputError(
        f"{path} has format version {header['version']}, and this kernelrl reads up to version "
        f"{FORMAT_VERSION}. Upgrade kernelrl."
    )
