"""Time CTGP's Gram matrix on 2,000 points against jitted JAX, in float64.

    python benchmarks/gram.py        # needs jax

JAX gets the Gaussian's closed form, written both with pairwise differences and with matrix
products, and is credited with the faster. Automatic differentiation of the kernel, which is what
a JAX user would write first, is timed too. Both sides start from NumPy arrays of states, drifts
and covariances. The target is a ratio of at least 5.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np

from kernelrl.kernels import Gaussian
from kernelrl.rkhs import Generator
from kernelrl.rkhs.functionals import gram

jax.config.update("jax_enable_x64", True)

POINTS, RATE, WIDTH = 2000, 0.1, 1.5


def ours(X, H, A):
    functionals = Generator(RATE).functionals(X, H, A)
    return gram(Gaussian(WIDTH), functionals, functionals)


@jax.jit
def pairwise(X, H, A):
    def entry(x, hx, Ax, y, hy, Ay):
        z = x - y
        px, py, rest = RATE + (z * hx).sum(), RATE - (z * hy).sum(), (hx * hy).sum()
        if Ax is not None:
            Axz, Ayz = (Ax * z).sum(axis=1), (Ay * z).sum(axis=1)
            px -= ((z * Axz).sum() - jnp.trace(Ax)) / 2
            py -= ((z * Ayz).sum() - jnp.trace(Ay)) / 2
            rest += (hx * Ayz - hy * Axz - Axz * Ayz).sum() + (Ax * Ay).sum() / 2
        return jnp.exp(-(z * z).sum() / 2) * (px * py + rest)

    return all_pairs(entry, X / WIDTH, H / WIDTH, None if A is None else A / WIDTH**2)


@jax.jit
def products(X, H, A):
    def inner(*pairs):
        """Σ left[i]·right[j] over the pairs, as one matrix product."""
        flat = ([part.reshape(len(X), -1) for part in side] for side in zip(*pairs, strict=True))
        left, right = map(jnp.hstack, flat)
        return left @ right.T

    X, H, one = X / WIDTH, H / WIDTH, jnp.ones(len(X))
    half = (X * X).sum(axis=1) / 2
    k = jnp.exp(inner((X, X), (-half, one), (one, -half)))
    p, rest = [(RATE + (X * H).sum(axis=1), one), (-H, X)], [(H, H)]
    if A is not None:
        A = A / WIDTH**2
        Ax, xx = jnp.einsum("iab,ib->ia", A, X), X[:, :, None] * X[:, None]
        p += [((jnp.einsum("iaa->i", A) - (X * Ax).sum(axis=1)) / 2, one), (Ax, X), (-A / 2, xx)]
        hx, Axx = H[:, :, None] * X[:, None], Ax[:, :, None] * X[:, None]
        rest = [(H - Ax, H - Ax), (hx - Axx, A), (A, hx - Axx + A / 2)]
        AX = A[:, :, :, None] * X[:, None, None]
        rest.append((AX, AX.swapaxes(2, 3)))
    return k * (inner(*p) * inner(*(pair[::-1] for pair in p)) + inner(*rest))


@jax.jit
def automatic(X, H, A):
    def generator(f, x, h, a):
        value = RATE * f(x) - jax.jvp(f, (x,), (h,))[1]
        return value if a is None else value - (a * jax.jacfwd(jax.jacfwd(f))(x)).sum() / 2

    def kernel(x, y):
        return jnp.exp(-((x - y) ** 2).sum() / (2 * WIDTH**2))

    def entry(x, hx, Ax, y, hy, Ay):
        return generator(lambda x: generator(lambda y: kernel(x, y), y, hy, Ay), x, hx, Ax)

    return all_pairs(entry, X, H, A)


def all_pairs(entry, *arrays):
    row = jax.vmap(entry, (None, None, None, 0, 0, 0))
    return jax.vmap(row, (0, 0, 0, None, None, None))(*arrays, *arrays)


def milliseconds(functions, arrays):
    """Return each function's median time. They take turns, so that drift affects all alike."""
    expected, times = ours(*arrays), {function: [] for function in functions}
    for function in functions:
        np.testing.assert_allclose(function(*arrays), expected, rtol=0, atol=1e-10)
    for _ in range(7):
        for function, taken in times.items():
            for _ in range(3 if sum(taken) < 0.7 else 0):
                start = time.perf_counter()
                jax.block_until_ready(function(*arrays))
                taken.append(time.perf_counter() - start)
    return {function: 1e3 * np.median(taken) for function, taken in times.items()}


def main():
    rng = np.random.default_rng(0)
    print("states  covariance  kernelrl  pairwise  products  automatic  ratio  (milliseconds)")
    for d in 2, 4, 6, 10:
        X, H, eta = *rng.normal(size=(2, POINTS, d)), rng.normal(size=(POINTS, d, d)) / d
        for A in None, eta @ eta.mT:
            # With more noisy states, these two hold gigabytes of intermediate arrays.
            skipped = {automatic} if A is not None and d > 2 else set()
            skipped |= {pairwise} if A is not None and d > 6 else set()
            functions = ours, pairwise, products, automatic
            times = milliseconds([f for f in functions if f not in skipped], (X, H, A))
            mine, *theirs = (times.get(function, np.nan) for function in functions)
            columns = "".join(f"{time:10.1f}" for time in (mine, *theirs))
            noise = "none" if A is None else "full"
            print(f"{d:6}{noise:>12}{columns}{np.nanmin(theirs) / mine:8.1f}", flush=True)


if __name__ == "__main__":
    main()
