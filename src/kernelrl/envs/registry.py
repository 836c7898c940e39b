"""Put the tasks in Gymnasium's registry without being the one to import Gymnasium.

That import alone would use up most of the time that the command line may take to start.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

__all__ = ["register_tasks"]

# Name: entry point, steps in an episode, arguments. A continuous-time task counts its own steps,
# because their number depends on its interval.
_TASKS = {
    "PuddleWorld": ("puddle:PuddleWorld", 300, {}),
    "OnePole": ("poles:Poles", 3000, {"poles": 1}),
    "TwoPoles": ("poles:Poles", 3000, {"poles": 2}),
    "ThreePoles": ("poles:Poles", 3000, {"poles": 3}),
    "HIV": ("hiv:HIV", 200, {}),
    "Helicopter": ("helicopter:Helicopter", 6000, {}),
    "ContinuousTimeMountainCar": ("continuous:MountainCar", None, {}),
    "ContinuousTimePendulum": ("continuous:Pendulum", None, {}),
}


def register_tasks() -> None:
    """Register the tasks now if Gymnasium is loaded, and otherwise as soon as it is."""
    if gymnasium := sys.modules.get("gymnasium"):
        _register(gymnasium)
    else:
        sys.meta_path.insert(0, _AwaitGymnasium())


def _register(gymnasium: ModuleType) -> None:
    for name, (entry_point, steps, arguments) in _TASKS.items():
        if (task_id := f"kernelrl/{name}-v0") not in gymnasium.registry:
            gymnasium.register(
                task_id, f"{__package__}.{entry_point}", max_episode_steps=steps, kwargs=arguments
            )


class _AwaitGymnasium:
    """An import hook: it lets the usual finders load Gymnasium, registers the tasks and leaves."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "gymnasium":
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is not None:
            self._loader, spec.loader = spec.loader, self
        return spec

    def create_module(self, spec: Any) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        _register(module)
