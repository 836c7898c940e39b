"""The papers' tasks as Gymnasium environments, with their scoring protocols.

Importing this package loads neither Gymnasium nor Numba.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
