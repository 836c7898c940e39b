"""Arrays as other tools keep them: MATLAB, stable-baselines3, Minari and d3rlpy."""

import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kernelrl.data import spaces
from kernelrl.data.logs.arrays import ArrayTable, flatten
from kernelrl.data.logs.names import key
from kernelrl.errors import InputError
from kernelrl.outputs import DAMAGE

__all__ = ["arrays_table", "d3rlpy_table", "is_minari", "matlab_table", "minari_table"]
__all__ += ["npz_table", "open_minari"]

_BUFFER = ("observations", "nextobservations", "actions", "rewards", "dones", "timeouts")


class _SavedArrays(Mapping[str, Any]):
    """The arrays of a .npz file, each read on demand. Any damage raises a ValueError."""

    def __init__(self, names: list[str], read: Callable[[str], Any]) -> None:
        self._names, self._read = names, read

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        try:
            return self._read(name)
        except DAMAGE as error:
            raise ValueError(error) from None

    def __contains__(self, name: object) -> bool:
        return name in self._names  # Mapping's own would read the array.

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def npz_table(path: Path) -> ArrayTable:
    """Open a .npz file's arrays. The file is open only while one of them is read."""
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                archive.open(member).close()  # Compares the name with its second copy.
                if member.comment:  # NumPy writes none, and a false one hides later arrays.
                    raise zipfile.BadZipFile
            names = [name.removesuffix(".npy") for name in archive.namelist()]
    except DAMAGE:
        raise InputError(f"{path} is damaged, or is not an archive from numpy.savez.") from None

    def read(name: str) -> Any:
        with path.open("rb") as file:
            return np.load(file, allow_pickle=False)[name]

    return arrays_table(str(path), _SavedArrays(names, read))


def arrays_table(name: str, arrays: Mapping[str, Any]) -> ArrayTable:
    """Wrap named arrays. A buffer, shaped (steps, environments, ...), gives its filled rows."""
    if isinstance(arrays, np.lib.npyio.NpzFile):
        arrays = _SavedArrays(arrays.files, arrays.__getitem__)
    elif not isinstance(arrays, _SavedArrays):
        arrays = flatten("", arrays)
    ring = "pos" in arrays and "full" in arrays
    try:
        ring = ring and np.size(arrays["pos"]) == np.size(arrays["full"]) == 1
        shape = np.shape(arrays.get("rewards", ()))
        if ring or (len(shape) == 2 and np.shape(arrays.get("observations", ()))[:-1] == shape):
            steps = np.arange(shape[0])
            if ring:
                pos, full = (int(np.ravel(arrays[k])[0]) for k in ("pos", "full"))
                # One that saves memory has overwritten the state in its oldest row.
                spoilt = "dones" in arrays and not any(k.startswith("next_obs") for k in arrays)
                steps = np.roll(steps, -pos)[spoilt:] if full else steps[:pos]
            kept = [k for k in arrays if key(k).startswith((*_BUFFER, "term", "trunc", "episode"))]
            grids = {k: np.asarray(arrays[k]) for k in kept}
            grids = {k: a[steps] for k, a in grids.items() if a.shape[: len(shape)] == shape}
            flat = {k: a.reshape(-1, *a.shape[len(shape) :]) for k, a in grids.items()}
            flat["env_index"] = np.tile(np.arange(np.prod(shape[1:], dtype=int)), len(steps))
            return ArrayTable(name, flat, flat)
    except ValueError as error:  # In any other log, it is reported by name when the array is read.
        if ring:
            raise InputError(
                f"{name}: the buffer's filled rows cannot be read ({error})."
            ) from None
    return ArrayTable(name, arrays, arrays)


def matlab_table(path: Path, columns: list[str] | None) -> ArrayTable:
    """Open a MAT-file's arrays. `columns` names those of its only matrix that fits."""
    from scipy.io import loadmat

    advice = "Save plain arrays, or structs of them, with save(FILE, '-v7')."
    try:
        variables = loadmat(path, simplify_cells=True)
    except Exception as error:  # A damaged file may raise almost anything.
        cause = "it is of version 7.3" if isinstance(error, NotImplementedError) else error
        raise InputError(f"{path} cannot be read as a MAT-file: {cause}. {advice}") from None
    arrays = {
        name: np.moveaxis(array, np.argmax(array.shape), 0)
        for name, array in flatten("", variables, list).items()
        if isinstance(array, np.ndarray) and array.size > 1 and name[:2] != "__"
    }
    fitting = [k for k, a in arrays.items() if columns and a.shape[1:] == (len(columns),)]
    if columns and len(fitting) == 1:
        arrays |= dict(zip(columns, arrays.pop(fitting[0]).T, strict=True))
    if not arrays:
        raise InputError(f"{path} has no arrays; a table or an iddata is MATLAB's own. {advice}")
    return ArrayTable(str(path), arrays, arrays)


def is_minari(path: Path) -> bool:
    """Tell whether a folder holds a Minari dataset."""
    return (path / "data" / "metadata.json").is_file()


def open_minari(path: Path) -> ArrayTable:
    """Open a dataset's folder, or the id of one on this machine. Nothing is downloaded."""
    try:
        import minari
    except ImportError:
        raise InputError(
            f"To read {path} as a Minari dataset, run: pip install 'kernelrl[minari]'"
        ) from None
    try:
        if is_minari(path):
            return minari_table(str(path), minari.MinariDataset(path / "data"))
        return minari_table(str(path), minari.load_dataset(path.as_posix(), download=False))
    except (OSError, ValueError, KeyError, ImportError, AssertionError) as error:
        raise InputError(f"{path} cannot be read as a Minari dataset: {error}") from None


def minari_table(name: str, dataset: Any) -> ArrayTable:
    """Return one row a transition, with observations flattened as a simulator's would be."""
    layout = spaces.layout_of(dataset.observation_space)

    def columns(episode: Any) -> dict[str, Any]:
        states = spaces.flatten(layout, episode.observations)[0]
        return {
            "episode": np.full(len(episode.rewards), episode.id),
            "observations": states[:-1],
            "next_observations": states[1:],
            **flatten("actions", episode.actions),
            "rewards": episode.rewards,
            "terminations": episode.terminations,
            "truncations": episode.truncations,
        }

    table = _joined(name, map(columns, dataset.iterate_episodes()))
    box = np.issubdtype(dataset.action_space.dtype or int, np.floating)
    names = spaces.names_in(layout) if "parts" in layout else None
    table.defaults = {"state": "observations", "names": names, "continuous": box or None}
    table.observations = layout
    return table


def d3rlpy_table(episodes: Iterable[Any]) -> ArrayTable:
    """Return one row a step. An episode says only whether its last step terminated it."""

    def columns(number: int, episode: Any) -> dict[str, Any]:
        steps = len(episode.rewards)
        return {
            "episode": np.full(steps, number),
            "observations": episode.observations,
            "actions": episode.actions,
            "rewards": episode.rewards,
            "terminals": (np.arange(steps) == steps - 1) & bool(episode.terminated),
        }

    return _joined("the dataset", (columns(*pair) for pair in enumerate(episodes)))


def _joined(name: str, episodes: Iterable[dict[str, Any]]) -> ArrayTable:
    parts = list(episodes)
    if not parts:
        raise InputError(f"{name} is empty: it has no episodes.")
    arrays = {column: np.concatenate([part[column] for part in parts]) for column in parts[0]}
    return ArrayTable(name, arrays, arrays)
