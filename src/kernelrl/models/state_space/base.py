"""What the models that `identify` returns have in common."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from kernelrl.archive import PathLike, write_archive
from kernelrl.checks import Array, as_count
from kernelrl.models.state_space.columns import Columns
from kernelrl.models.state_space.records import Records
from kernelrl.models.state_space.validation import HeldOut

if TYPE_CHECKING:
    from kernelrl.models.state_space.environment import ModelEnv, Process, Reward

__all__ = ["IdentifiedModel"]


class IdentifiedModel(ABC):
    """A model of a plant, in its log's own columns and units.

    Attributes:
        has_cost: whether it has a `system`, with a cost and limits, which `solve` takes.
        info: what was found, as plain JSON. `info["problems"]` lists reasons not to trust it.
        records: the rows on which it was chosen, which are all of them unless the log is long.
        held_out: its free runs on those.
        plausible: what stands behind `draws`.
    """

    kind: ClassVar[str] = "model"
    has_cost: ClassVar[bool] = False
    columns: Columns
    records: Records
    held_out: HeldOut
    plausible: Any
    info: dict[str, Any]

    @property
    def names(self) -> tuple[str, ...]:
        """The sensors."""
        return self.columns.names

    @property
    def action_names(self) -> tuple[str, ...]:
        """The first inputs."""
        return self.columns.action_names

    @property
    def signal_names(self) -> tuple[str, ...]:
        """The other inputs."""
        return self.columns.signal_names

    def draws(self, count: int, seed: int = 0) -> list[Self]:
        """Return models that the log makes plausible. They repeat after the first 16."""
        order = np.random.default_rng(as_count(seed, "seed", 0)).permutation(len(self.plausible))
        return [self._drawn(self.plausible[i]) for i in np.resize(order, as_count(count, "count"))]

    def env(self, reward: "Reward" = None, steps: int = 200, noise: bool = True) -> "ModelEnv":
        """Return a Gymnasium environment; see `ModelEnv`. The reward is by default the log's."""
        from kernelrl.models.state_space.environment import ModelEnv

        paid = self.info.get("reward") if reward is None else reward
        return ModelEnv(self._process(), self.columns, self.records, paid, steps, noise)

    def save(self, path: PathLike, force: bool = False) -> None:
        """Write a file that `kernelrl.load` reads. It holds `records` too."""
        write_archive(path, self.kind, *self.stored(), force)

    @abstractmethod
    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return the header and the arrays of its file."""

    @abstractmethod
    def _drawn(self, draw: Any) -> Self: ...

    @abstractmethod
    def _process(self) -> "Process": ...
