"""The papers' experiments: each protocol with the paper's algorithm, then with our defaults.

`run(name)` returns a `Reproduction`, and `EXPERIMENTS` holds the names.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
