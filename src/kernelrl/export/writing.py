"""Write an agent as a C file and its header."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kernelrl.checks import as_count, as_path
from kernelrl.errors import InputError
from kernelrl.export.budget import Budget, Shrinking
from kernelrl.export.interface import Interface, Module, identifier
from kernelrl.outputs import PathLike, blank_seal, check_output, replacing

__all__ = ["Export", "export"]

# ISO C's headers, and those that the usual C libraries include from them.
_SYSTEM_HEADERS = re.findall(
    r"\S+",
    """assert complex ctype errno fenv float inttypes iso646 limits locale math setjmp signal
    stdalign stdarg stdatomic stdbit stdbool stdckdint stddef stdint stdio stdlib stdnoreturn string
    tgmath threads time uchar wchar wctype
    _ansi _mingw _newlib_version alloca availability corecrt endian features features-time64 newlib
    picolibc sal stdc-predef stdint-gcc strings unistd vadefs vcruntime""",
)
# X_OK and its kin are POSIX's macros, S_OK is Windows', and va_start is C's.
_TAKEN_PREFIXES = "F", "R", "W", "X", "S", "VA"


@dataclass(frozen=True)
class Export:
    """What `export` wrote.

    Attributes:
        function: the name of the C function that acts.
        bytes: a bound on the compiled code and constants.
        exported: the agent that the C agrees with. After shrinking it is a new one.
        shrinking: what `max_bytes` cost, or None if nothing had to shrink.
    """

    source: Path
    header: Path
    function: str
    precision: str
    bytes: int
    exported: Any
    shrinking: Shrinking | None

    def __repr__(self) -> str:
        text = (
            f"Wrote {self.function}() to {self.source} and {self.header}. "
            f"It compiles to at most {self.bytes:,} bytes."
        )
        return f"{text}\n{self.shrinking}" if self.shrinking else text


def export(
    agent: Any, path: PathLike, precision: str, max_bytes: int | None, seed: int, force: bool
) -> Export:
    """Write an agent to `path` and to the header beside it."""
    source, seed = _checked(path), as_count(seed, "seed", 0)
    header = source.with_suffix(".h")
    check_output(source, "export", force)
    check_output(header, "export", force)
    if precision not in ("double", "single"):
        raise InputError(f"precision must be 'double' or 'single', not {precision!r}.")
    interface = Interface(_prefix(source.stem), single=precision == "single")
    most = None if max_bytes is None else as_count(max_bytes, "max_bytes")
    module, shrinking = _module(agent, interface), None
    if most is not None and module.size > most:
        budget = Budget(most, lambda candidate: _module(candidate, interface).size)
        agent, shrinking = agent.shrunk(budget, seed)
        module = _module(agent, interface)
    code, declarations = module.code(header.name), module.header()
    seal = f"\n/* {blank_seal('export')} */\n"
    with (
        replacing(source, "export", force) as source_file,
        replacing(header, "export", force) as header_file,
    ):
        source_file.write((code + seal).encode())
        header_file.write((declarations + seal).encode())
    function = f"{interface.prefix}_{'update' if agent.needs_memory else 'act'}"
    return Export(source, header, function, precision, module.size, agent, shrinking)


def _module(agent: Any, interface: Interface) -> Module:
    module = replace(agent.to_c(interface), memory=agent.initial_memory.tolist())
    if module.memory and not (module.update or module.loop_header):
        raise InputError(f"This {agent.kind} has memory, and there is no C for it.")
    return module


def _checked(path: PathLike) -> Path:
    source = as_path(path)
    if source.suffix != ".c":
        raise InputError(f"Cannot export to {str(path)!r}: the name must end in .c.")
    if not re.fullmatch(r"[\w .,+=@()-]+", source.name):
        raise InputError(
            f"Cannot export to {str(path)!r}: C could not include a header of that name. Use "
            "letters, digits, underscores and hyphens."
        )
    if source.stem.lower() in _SYSTEM_HEADERS:
        raise InputError(
            f"Cannot export to {str(path)!r}: its header would hide the C library's "
            f"{source.stem.lower()}.h. Choose another name, such as {source.stem}_policy.c."
        )
    return source


def _prefix(stem: str) -> str:
    prefix = identifier(stem)
    free = prefix[:1].isalpha() and prefix.upper() not in _TAKEN_PREFIXES
    return prefix if free else f"policy_{prefix}".rstrip("_")
