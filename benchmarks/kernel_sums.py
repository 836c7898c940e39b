"""Time Gaussian.apply against JAX, PyKeOps and scikit-learn, in float64 on all cores.

    python benchmarks/kernel_sums.py        # needs jax and pykeops

All sides go from NumPy arrays to a NumPy array, take turns, and are checked against each other.
JAX is credited with the fastest of two formulas at two block sizes, and scikit-learn works in
blocks that stay in the cache. The target is a ratio of at least 2.
"""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from pykeops.numpy import LazyTensor
from sklearn.metrics.pairwise import rbf_kernel

from kernelrl.kernels import Gaussian

jax.config.update("jax_enable_x64", True)

POINTS, ROUNDS = 8192, 3


def differences(X, Y, w):
    squared = sum((X[:, k, None] - Y[:, k]) ** 2 for k in range(X.shape[1]))
    return jnp.exp(-0.5 * squared) @ w


def products(X, Y, w):
    return jnp.exp(X @ Y.T - 0.5 * (X * X).sum(1)[:, None] - 0.5 * (Y * Y).sum(1)) @ w


@partial(jax.jit, static_argnums=(0, 1))
def with_jax(formula, rows, X, Y, w):
    return jax.lax.map(lambda x: formula(x, Y, w), X.reshape(-1, rows, X.shape[1])).ravel()


def with_keops(X, Y, w):
    return (-0.5 * LazyTensor(X[:, None]).sqdist(LazyTensor(Y[None]))).exp() @ w


def with_sklearn(X, Y, w):
    return np.concatenate([rbf_kernel(x, Y, gamma=0.5) @ w for x in np.split(X, len(X) // 256)])


SIDES = {
    "kernelrl": [Gaussian().apply],
    "JAX": [partial(with_jax, f, rows) for f in (differences, products) for rows in (64, 512)],
    "PyKeOps": [with_keops],
    "sklearn": [with_sklearn],
}


def rates(arrays):
    """Return each side's billions of pairs a second, from its best version's median time."""
    expected = Gaussian().apply(*arrays)
    times = {function: [] for functions in SIDES.values() for function in functions}
    for _ in range(1 + ROUNDS):
        for function, taken in times.items():
            time.sleep(0.2)  # so that no side shares a core with the last one's spinning threads
            start = time.perf_counter()
            result = np.asarray(function(*arrays))
            taken.append(time.perf_counter() - start)
            np.testing.assert_allclose(result, expected, rtol=1e-11)
    best = (min(np.median(times[f][1:]) for f in functions) for functions in SIDES.values())
    return [POINTS**2 / seconds / 1e9 for seconds in best]


def main():
    rng = np.random.default_rng(0)
    print("dimensions" + "".join(f"{name:>10}" for name in SIDES), " ratio  (1e9 pairs a second)")
    for d in 2, 4, 8, 16:
        mine, *theirs = rates((*rng.normal(size=(2, POINTS, d)), rng.random(POINTS)))
        columns = "".join(f"{rate:10.2f}" for rate in (mine, *theirs))
        print(f"{d:10}{columns}{mine / max(theirs):7.1f}", flush=True)


if __name__ == "__main__":
    main()
