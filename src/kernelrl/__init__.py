"""Kernel reinforcement learning and safe optimal control.

The public names are listed in `__init__.pyi` and imported on first use, so that the command line
starts quickly.
"""

import lazy_loader

from kernelrl.envs.registry import register_tasks as _register_tasks

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

_register_tasks()
