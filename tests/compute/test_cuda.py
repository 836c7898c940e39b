"""The GPU engine against the CPU's, which the other tests hold to NumPy and SciPy.

These tests run on a GPU where there is one. Everywhere, one of them runs the rest again on Numba's
CUDA simulator, at tiny sizes and in a child process, since the simulator is chosen at import.
"""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import kernelrl as krl
from kernelrl.compute.devices import engine_for
from kernelrl.compute.jit import scalar
from kernelrl.kernels import Exponential, Gaussian, Kernel, Matern52

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
if SIMULATED:
    sys.setswitchinterval(1e-5)  # the simulator spins while it waits for its threads
FORMS = {
    "dense": {},
    "sparse": {"neighbors": (5, 3)},
    "additive": {"neighbors": (5, 3), "additive": True},
}


class Cauchy(Kernel):
    @staticmethod
    @scalar
    def formula(q):
        return 1.0 / (1.0 + q), 0.0 * q


@pytest.fixture
def gpu():
    try:
        return engine_for("cuda")
    except krl.InputError as error:
        if SIMULATED:
            raise
        pytest.skip(str(error))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def sized(simulated, real):
    return simulated if SIMULATED else real


def walk(rng, n):
    states, actions = rng.uniform(-1, 1, (n, 2)), rng.choice([-1, 1], n)
    ends = states + 0.05 * actions[:, None] + rng.normal(0, 0.05, (n, 2))
    return krl.Transitions(states, actions, ends[:, 0] - ends[:, 1] ** 2, ends, ends[:, 0] > 0.8)


def python(*arguments, **variables):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.skipif(SIMULATED, reason="this is the child process")
def test_everything_passes_on_the_simulator():
    status, output = python("-m", "pytest", "-q", __file__, NUMBA_ENABLE_CUDASIM="1")
    assert status == 0, output
    assert "passed, 2 skipped" in output


@pytest.mark.skipif(SIMULATED, reason="this is the child process")
def test_asking_for_a_missing_gpu_names_the_remedy():
    code = "import kernelrl as krl; krl.kernels.Gaussian().apply([0], [0], [1], device='cuda')"
    _, output = python("-c", code, CUDA_VISIBLE_DEVICES="")
    assert "InputError: device='cuda' is not available" in output
    assert "kernelrl[cuda]" in output


def test_an_unknown_device_is_refused(rng):
    for model in krl.KBRL(Gaussian(), device="gpu"), krl.KBSF(3, Gaussian(), device=None):
        with pytest.raises(krl.InputError, match="'cpu' or 'cuda'"):
            model.fit(walk(rng, 10))


@pytest.mark.parametrize("kind", [Gaussian, Exponential, Matern52, Cauchy])
@pytest.mark.parametrize("normalize", [False, True])
def test_kernel_sums(gpu, rng, kind, normalize):
    kernel = kind([0.5, 1.0, 2.0], periods=[None, 3.0, None])
    X, Y = rng.normal(size=(sized(6, 3001), 3)), rng.normal(size=(sized(11, 5003), 3))
    X[0], weights = Y[3], rng.normal(size=(len(Y), 3))
    expected = kernel.apply(X, Y, weights, normalize=normalize)
    found = kernel.apply(X, Y, weights, normalize=normalize, device="cuda")
    assert_allclose(found, expected, rtol=0, atol=1e-12 * abs(expected).max())


@pytest.mark.parametrize(("d", "columns"), [(1, 1), (70, 19)])
def test_kernel_sums_of_odd_shapes(gpu, rng, d, columns):
    X, Y, weights = rng.normal(size=(1, d)), rng.normal(size=(9, d)), rng.random((9, columns))
    found = Gaussian(5).apply(X, Y, weights, device="cuda")
    assert_allclose(found, Gaussian(5)(X, Y) @ weights, rtol=1e-13)


def test_the_exponential_is_accurate_over_its_range(gpu):
    x = np.linspace(0, 680, sized(60, 100_000))
    assert_allclose(Exponential().apply(x, [0], [1], device="cuda"), np.exp(-x), rtol=2e-13)


@pytest.mark.parametrize("kind", [Gaussian, Matern52])
def test_widely_spread_and_far_points_keep_their_accuracy(gpu, rng, kind):
    Y, weights = rng.normal(size=(9, 2)), rng.random(9)
    Y[5:] += 1e7
    X = np.vstack([Y + 0.5, [[1e308, -1e308], [3000.0, 0.0]]])
    for normalize in False, True:
        expected = kind().apply(X, Y, weights, normalize=normalize)
        found = kind().apply(X, Y, weights, normalize=normalize, device="cuda")
        assert_allclose(found, expected, rtol=1e-11)


@pytest.mark.parametrize("queries", [3, sized(10, 30_000)], ids=["scan", "index"])
@pytest.mark.parametrize(("m", "k"), [(1, 8), (33, 40), (sized(2100, 70_000), 8)])
@pytest.mark.parametrize("decimals", [0, 9], ids=["ties", "distinct"])
def test_neighbours(gpu, rng, queries, m, k, decimals):
    points, asked = (rng.normal(0, 2, (n, 3)).round(decimals) for n in (m, queries))
    arguments = Gaussian().points(points), asked, k
    found, expected = gpu.nearest(*arguments), engine_for("cpu").nearest(*arguments)
    assert_array_equal(found[1], expected[1])
    assert_allclose(found[0], expected[0], rtol=1e-15)


@pytest.mark.parametrize("neighbors", [None, 4])
def test_kbrl(gpu, rng, neighbors):
    data = walk(rng, sized(9 if neighbors else 5, 25_000 if neighbors else 2000))
    model = krl.KBRL(Exponential(0.3), sized(0.01, 0.95), neighbors=neighbors).fit(data)
    twin = clone(model).set_params(device="cuda").fit(data)
    assert_allclose(twin.values_, model.values_, rtol=0, atol=1e-8)  # both are solved to tol


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("kernel", [Matern52(0.4), Gaussian(1e-3)], ids=["wide", "underflowing"])
def test_kbsf_in_chunks_and_across_devices(gpu, rng, form, kernel):
    data = walk(rng, sized(26, 200_000))
    centres = rng.uniform(-1.5, 1.5, (sized(6, 9000 if form else 300), 2))
    model = krl.KBSF(centres, kernel, Exponential(0.2), sized(0.01, 0.9), **form).fit(data)
    twin = clone(model).partial_fit(data[:7], solve=False).set_params(device="cuda")
    twin = pickle.loads(pickle.dumps(twin.partial_fit(data[7:])))
    assert_allclose(twin.q_, model.q_, rtol=0, atol=1e-8)
    assert_allclose(twin.q_values(data.states[:9]), model.q_values(data.states[:9]), atol=1e-8)


def test_kbsf_of_a_log_that_stays_on_disk(gpu, rng, tmp_path):
    parts = [walk(rng, sized(8, 150_000)) for _ in range(2)]
    for i, part in enumerate(parts):
        krl.write_transitions(part, tmp_path / f"part{i}.parquet")
    log = krl.open_log(tmp_path / "part*.parquet", chunk_rows=sized(5, 50_000))
    centres = rng.uniform(-1.5, 1.5, (sized(4, 300), 2))
    model = krl.KBSF(centres, Gaussian(0.3), discount=sized(0.01, 0.9))
    twin = clone(model).set_params(device="cuda").fit(log)
    assert_allclose(twin.q_, model.fit(krl.Transitions.concatenate(parts)).q_, rtol=0, atol=1e-8)


def test_additive_sums_keep_small_rewards_beside_huge_ones(gpu):
    states = np.repeat([0.0, 10.0, 20.0], 4)
    data = krl.Transitions(states, [0] * 12, np.repeat([-1e150, 1e-150, 0], 4), states, [True] * 12)
    model = krl.KBSF([0, 10, 20], Gaussian(), neighbors=(1, 1), additive=True, device="cuda")
    assert_allclose(model.fit(data).q_[:, 0], [-1e150, 1e-150, 0], rtol=1e-14)


def test_a_fit_repeats_exactly_even_beside_other_threads(gpu, rng):
    data = walk(rng, sized(12, 3_000_000))
    model = krl.KBSF(data.states[: sized(2, 500)], Gaussian(0.1), discount=0.01, device="cuda")
    model.set_params(**FORMS["additive"])
    with ThreadPoolExecutor(sized(1, 3)) as threads:  # the simulator runs one kernel at a time
        first, *others = threads.map(lambda _: clone(model).fit(data).q_, range(3))
    assert_array_equal(others, [first, first])
