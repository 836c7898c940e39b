"""Value functions in a reproducing kernel Hilbert space: an operator combined with a learner.

A Bellman operator U maps a policy's value function to its cost, U V = R. Each observed cost is
therefore a linear functional of V, and estimating V is regression on those functionals (Ohnishi,
Yukawa, Johansson and Sugiyama, NeurIPS 2018). Operators say which functional a sample is; learners
do the regression, and know nothing of dynamics.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
