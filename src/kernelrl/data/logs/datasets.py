"""The datasets of Minari and d3rlpy, read through their public attributes."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from kernelrl.data import spaces
from kernelrl.data.logs.arrays import ArrayTable, flatten
from kernelrl.errors import InputError

__all__ = ["d3rlpy_table", "is_minari", "minari_table", "open_minari"]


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
