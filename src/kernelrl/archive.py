"""Keep arrays with a versioned JSON header in one zip file."""

import json
import zipfile
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from kernelrl.checks import Array, as_path
from kernelrl.errors import InputError
from kernelrl.outputs import DAMAGE, HEADER, PathLike, replacing

__all__ = ["PathLike", "read_archive", "write_archive"]

T = TypeVar("T")

FORMAT_VERSION = 2
MAX_UNPACKED_BYTES = 2**31
_HEADER_ROOM = 2**26


def write_archive(
    path: PathLike,
    kind: str,
    header: Mapping[str, Any],
    arrays: Mapping[str, Array],
    force: bool = False,
) -> None:
    """Save a JSON header and numeric arrays. `kind` tells `read_archive` what they make."""
    if sum(array.nbytes for array in arrays.values()) > MAX_UNPACKED_BYTES - _HEADER_ROOM:
        raise InputError(
            f"Cannot write {path}: a file holds at most {MAX_UNPACKED_BYTES >> 30} GiB. Use KBSF "
            "with act='representatives', or kernelrl.fit, whose policies do not keep the samples."
        )
    stamped = {"format": "kernelrl", "version": FORMAT_VERSION, "kind": kind, **header}
    with replacing(path, kind, force) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(HEADER), json.dumps(stamped, indent=1, allow_nan=False))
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
            header = json.loads(archive.read(HEADER))
            if header["version"] <= FORMAT_VERSION:
                arrays = {}
                for name in archive.namelist():
                    if name != HEADER:
                        with archive.open(name) as stream:
                            arrays[name.removesuffix(".npy")] = np.lib.format.read_array(stream)
                return build(header, arrays)
    except DAMAGE as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is damaged or is not a kernelrl file: {cause}") from error
    raise InputError(
        f"{path} has format version {header['version']}, and this kernelrl reads up to version "
        f"{FORMAT_VERSION}. Upgrade kernelrl."
    )
