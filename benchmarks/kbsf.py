"""Time whole fits of sparse KBSF against SciPy, on 1e6 transitions and 2,000 representatives.

    python benchmarks/kbsf.py [ROUNDS]

SciPy's version searches with cKDTree on all cores, builds its trees the quick way and on several
threads, multiplies with scipy.sparse, finds D only for the samples that K keeps, and solves by
modified policy iteration to the same bound. The sides take turns, and their action values are
checked against each other. The target is a ratio of at least 3.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy import sparse
from scipy.spatial import cKDTree

import kernelrl as krl
from kernelrl.compute.threads import thread_count
from kernelrl.kernels import Gaussian

SAMPLES, REPRESENTATIVES, ACTIONS = 10**6, 2000, 2
MU, MU_BAR, WIDTH, DISCOUNT, TOL = 8, 6, 0.3, 0.99, 1e-10


def transitions(rng, d):
    """Return noisy steps from states that fill a cube."""
    states, actions = rng.uniform(-1, 1, (SAMPLES, d)), rng.integers(ACTIONS, size=SAMPLES)
    ends = 0.95 * states + 0.1 * (actions[:, None] - 0.5) + rng.normal(0, 0.05, states.shape)
    return krl.Transitions(states, actions, -(ends**2).sum(axis=1), ends, ends[:, 0] > 0.98)


def ours(data, centres, additive):
    options = {"discount": DISCOUNT, "neighbors": (MU, MU_BAR), "additive": additive, "tol": TOL}
    return krl.KBSF(centres, Gaussian(WIDTH), **options).fit(data).q_


def nearest_kernel(tree, queries, k):
    distances, columns = tree.query(queries, k, workers=thread_count())
    values, starts = np.exp(-0.5 * (distances / WIDTH) ** 2), np.arange(0, columns.size + 1, k)
    return sparse.csr_array((values.ravel(), columns.ravel(), starts), (len(queries), tree.n))


def normalised(matrix, keep=1.0):
    matrix.data *= np.repeat(keep / matrix.sum(axis=1), np.diff(matrix.indptr))
    return matrix


def with_scipy(data, centres, additive):
    tree = cKDTree(centres)

    def model(action):
        rows = np.flatnonzero(data.actions == action)
        states = data.states.take(rows, axis=0)
        if additive:
            K = nearest_kernel(tree, states, MU).T.tocsr()
        else:
            K = nearest_kernel(cKDTree(states, 64, False, balanced_tree=False), centres, MU)
            used, columns = np.unique(K.indices, return_inverse=True)
            K, rows = sparse.csr_array((K.data, columns, K.indptr)), rows[used]
        K, D = normalised(K), nearest_kernel(tree, data.next_states.take(rows, axis=0), MU_BAR)
        return K @ normalised(D, ~data.terminated[rows]), K @ data.rewards[rows]

    with ThreadPoolExecutor(thread_count()) as threads:
        P, r = zip(*threads.map(model, range(ACTIONS)), strict=True)
    return policy_iteration(sparse.vstack(P, format="csr"), np.concatenate(r), len(centres))


def policy_iteration(P, r, m):
    v = np.zeros(m)
    while True:
        q = (r + DISCOUNT * (P @ v)).reshape(-1, m)
        residual, v = abs(q.max(axis=0) - v).max(), q.max(axis=0)
        if residual * DISCOUNT / (1 - DISCOUNT) <= TOL * abs(v).max():
            return q.T
        rows = q.argmax(axis=0) * m + np.arange(m)
        system = sparse.eye_array(m, format="csr") - DISCOUNT * P[rows]
        v = v + sparse.linalg.bicgstab(system, r[rows] - system @ v, rtol=1e-3)[0]


def main(rounds=3):
    rng = np.random.default_rng(0)
    print("form      dimensions  kernelrl     SciPy  ratio  (seconds)")
    for d in 4, 8:
        data = transitions(rng, d)
        centres = data.states[:REPRESENTATIVES]
        for additive in False, True:
            ours(data[:200_000], centres, additive)
            times, results = {ours: [], with_scipy: []}, {}
            for _ in range(int(rounds)):
                for fit, taken in times.items():
                    start = time.perf_counter()
                    results[fit] = fit(data, centres, additive)
                    taken.append(time.perf_counter() - start)
            np.testing.assert_allclose(*results.values(), rtol=1e-7)
            mine, theirs = map(np.median, times.values())
            form = "additive" if additive else "sparse"
            print(f"{form:10}{d:10}{mine:10.3f}{theirs:10.3f}{theirs / mine:7.1f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
