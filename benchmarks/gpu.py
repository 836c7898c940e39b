"""Time device="cuda" against JAX and PyTorch on the same GPU, and against all the CPU's cores.

    python benchmarks/gpu.py sums          # needs jax and torch, both built for CUDA
    python benchmarks/gpu.py statistics
    python benchmarks/gpu.py fits

Everything is float64, and starts and ends as NumPy arrays, so the times include the transfers.
Compiling is left out on all sides, and results are checked against each other. The targets are a
ratio of 2 for the sums, and of 10 for the additive statistics.
"""

import os
import sys
import time

import numpy as np
from sklearn.base import clone

import kernelrl as krl
from kernelrl.compute.threads import thread_count
from kernelrl.kernels import Gaussian

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# XLA's autotuner takes very long on these sums. Set XLA_FLAGS="" to wait for it.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")

BLOCK = 4096  # rows of the kernel matrix that a peer computes at a time


def timed(function, *arguments, repeats=5):
    """Return the median seconds after a first call, and the result."""
    result, times = function(*arguments), []
    for _ in range(repeats):
        start = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - start)
    return np.median(times), result


def peers():
    """Return each library's compiled sums, by differences, by inner products and by BLAS.

    The first two spell the dimensions out, so that the compilers fuse them into one kernel.
    """
    import jax
    import jax.numpy as jnp
    import torch

    jax.config.update("jax_enable_x64", True)
    torch._dynamo.config.recompile_limit = 64

    def differences(xp, X, YT, half, w):
        squared = sum((X[:, k, None] - YT[k]) ** 2 for k in range(len(YT)))
        return (xp.exp(-0.5 * squared) * w).sum(1)

    def products(xp, X, YT, half, w):
        start = -half - 0.5 * (X * X).sum(1)[:, None]
        return (xp.exp(sum((X[:, k, None] * YT[k] for k in range(len(YT))), start)) * w).sum(1)

    def blas(xp, X, YT, half, w):
        return (xp.exp(X @ YT - half - 0.5 * (X * X).sum(1)[:, None]) * w).sum(1)

    def with_jax(block):
        @jax.jit
        def run(X, Y, w):
            fixed = Y.T, 0.5 * (Y * Y).sum(1), w
            return jax.lax.map(lambda x: block(jnp, x, *fixed), X.reshape(-1, BLOCK, X.shape[1]))

        return lambda *arrays: np.asarray(run(*arrays)).ravel()

    def with_torch(block):
        compiled = torch.compile(block, dynamic=False)

        def run(*arrays):
            X, Y, w = (torch.from_numpy(array).cuda() for array in arrays)
            fixed = Y.T.contiguous(), 0.5 * (Y * Y).sum(1), w
            return torch.cat([compiled(torch, x, *fixed) for x in X.split(BLOCK)]).cpu().numpy()

        return run

    return {
        f"{library} {block.__name__}": wrap(block)
        for library, wrap in (("JAX", with_jax), ("PyTorch", with_torch))
        for block in (differences, products, blas)
    }


def sums(sizes=(2**18, 2**15)):
    rng, others = np.random.default_rng(0), peers()
    print("points, dimensions, kernelrl,", ", ".join(others), "(ms), ratio, relative gap to CPU")
    for n in sizes:
        for d in 2, 4, 8, 16:
            arrays = *rng.normal(size=(2, n, d)), rng.random(n)
            mine, found = timed(lambda *a: Gaussian().apply(*a, device="cuda"), *arrays)
            gap = abs(found[:500] / Gaussian().apply(arrays[0][:500], *arrays[1:]) - 1).max()
            theirs, results = zip(
                *(timed(f, *arrays, repeats=3) for f in others.values()), strict=True
            )
            np.testing.assert_allclose(results, [found] * len(results), rtol=1e-11)
            columns = "".join(f"{1e3 * seconds:9.1f}" for seconds in (mine, *theirs))
            print(f"{n:7}{d:4}{columns}{min(theirs) / mine:7.2f}{gap:8.0e}", flush=True)


def transitions(n, d=6):
    """Return noisy steps of two actions from states that fill a cube."""
    rng = np.random.default_rng(0)
    states, actions = rng.uniform(-1, 1, (n, d)), rng.integers(2, size=n)
    ends = 0.95 * states + 0.1 * (actions[:, None] - 0.5) + rng.normal(0, 0.05, (n, d))
    return krl.Transitions(states, actions, -(ends**2).sum(axis=1), ends, ends[:, 0] > 0.98)


def compare(name, model, work, values, cpu_repeats):
    (slow, expected), (fast, found) = (
        timed(lambda on: work(clone(model).set_params(device=on)), device, repeats=repeats)
        for device, repeats in (("cpu", cpu_repeats), ("cuda", 2 + cpu_repeats))
    )
    gap = abs(values(found) - values(expected)).max() / abs(values(expected)).max()
    assert gap < 1e-9
    print(f"{name:44}{slow:9.3f}{fast:9.3f}{slow / fast:7.1f}{gap:8.0e}", flush=True)


def statistics(n=10**7):
    data = transitions(n)
    print(f"KBSF's statistics: seconds on {thread_count()} threads and on the GPU, ratio, gap in Q")
    for form, m, options in (
        ("additive", 5000, {"neighbors": (8, 6), "additive": True}),
        ("sparse", 5000, {"neighbors": (8, 6)}),
        ("dense", 200, {}),
    ):
        compare(
            f"{form}, {n:,} samples, m = {m:,}",
            krl.KBSF(data.next_states[:m], Gaussian(0.3), **options),
            lambda model: model.partial_fit(data, solve=False),
            lambda model: model.solve().q_,
            3 if options else 1,
        )


def fits():
    print(f"Whole fits: seconds on {thread_count()} threads and on the GPU, ratio, gap in values")
    kernel = Gaussian(0.3)
    for name, n, model in (
        ("KBRL, exact", 20_000, krl.KBRL(kernel)),
        ("KBRL, 32 neighbours", 10**6, krl.KBRL(kernel, neighbors=32)),
        ("KBSF, additive", 10**7, krl.KBSF(5000, kernel, neighbors=(8, 6), additive=True)),
    ):
        data = transitions(n)
        compare(
            f"{name}, {n:,} samples",
            model,
            lambda model, data=data: model.fit(data),
            lambda model: model.q_ if hasattr(model, "q_") else model.values_,
            1,
        )


if __name__ == "__main__":
    for part in sys.argv[1:] or ("sums", "statistics", "fits"):
        {"sums": sums, "statistics": statistics, "fits": fits}[part]()
