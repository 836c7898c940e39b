"""Streamed and Dask fits against the fit in memory, and corrected models against the true one."""

import json
import os
import shutil
import socket
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import kernelrl as krl
from kernelrl.cli import app
from kernelrl.compute.threads import serial_blas, thread_count
from kernelrl.laws.actions import ActionSet
from kernelrl.models.regression.correction import corrected_models
from kernelrl.models.regression.model import learn_model
from kernelrl.models.regression.samples import Whitening
from kernelrl.streaming import cluster as dask_module
from kernelrl.streaming.log import Log

STATES = np.random.default_rng(5).normal(size=(200, 2))
SETTINGS = {"discount": 0.9, "representatives": 500}


def assert_agree(one, other):
    assert_allclose(one.q_values(STATES), other.q_values(STATES), rtol=0, atol=1e-9)


@pytest.fixture(scope="module")
def in_memory(fleet):
    return krl.fit(fleet.data, **SETTINGS)


@pytest.fixture(scope="module")
def streamed(fleet):
    return krl.open_log(fleet.glob, chunk_rows=20_000, verbose=False)


@pytest.fixture(scope="module")
def on_dask(fleet, cluster):
    return krl.open_log(fleet.glob, chunk_rows=4000, scheduler=cluster.address, verbose=False)


@pytest.fixture
def damaged(fleet, tmp_path, monkeypatch):
    folder = Path(shutil.copytree(Path(fleet.glob).parent, tmp_path / "logs"))
    for name in ("_LEAST_CHUNK", "_MOST_CHUNK"):  # so that the fault lies beyond the log's head
        monkeypatch.setattr(f"kernelrl.streaming.streamed.{name}", 4000)
    content = bytearray((folder / "part3.parquet").read_bytes())
    content[4:400] = bytes(396)
    (folder / "part3.parquet").write_bytes(content)
    return folder


def test_the_command_streams_the_same_policy_and_keeps_its_estimate(fleet, in_memory, tmp_path):
    options = ["--chunk-rows", "30000", "--discount", "0.9", "--representatives", "500", "--json"]
    output = tmp_path / "policy.krl"
    run = CliRunner().invoke(app, ["fit", fleet.glob, *options, "-o", str(output)])
    printed, policy = json.loads(run.stdout), krl.load(output)
    assert_agree(policy, in_memory)
    assert policy.info["transitions"] == len(fleet.data)
    assert policy.info["estimate"] == printed["estimate"]
    assert printed["estimate"]["in_sample"]
    assert printed["estimate"]["value"] > printed["estimate"]["logged_value"]


@pytest.mark.parametrize(
    "form", [{}, {"neighbors": (8, 4)}, {"neighbors": (3, 4), "additive": True}], ids=str
)
def test_kbsf_from_shards(form, fleet, streamed, on_dask):
    def fitted(data):
        return krl.KBSF(STATES[:40], krl.kernels.Gaussian(0.4), discount=0.9, **form).fit(data)

    whole = fitted(fleet.data)
    assert_agree(fitted(streamed), whole)
    assert_agree(fitted(on_dask), whole)


@pytest.mark.parametrize("remote", [False, True])
def test_a_damaged_shard_is_named_and_nothing_is_written(remote, damaged, cluster):
    how = ["--scheduler", cluster.address] if remote else ["--chunk-rows", "4000"]
    run = CliRunner().invoke(app, ["fit", str(damaged), *how, "-o", str(damaged / "policy.krl")])
    assert isinstance(run.exception, krl.InputError)
    assert "part3.parquet cannot be read" in str(run.exception)
    assert not (damaged / "policy.krl").exists()


def test_dask_gives_the_same_policy_though_a_worker_is_killed(on_dask, in_memory, cluster):
    assert on_dask.fold(lambda *_: [os.getpid()]).count(cluster.workers[0].pid) > 0
    policy = krl.fit(on_dask, **SETTINGS, progress=lambda _: cluster.workers[0].kill())
    assert cluster.workers[0].poll() is not None
    assert_agree(policy, in_memory)


def test_a_task_takes_one_core_and_leaves_its_process_as_it_was(monkeypatch):
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 3)
    assert dask_module._work(lambda _: thread_count(), None) == 1
    assert thread_count() == 3


def test_an_absent_scheduler_is_reported(fleet, monkeypatch):
    monkeypatch.setattr(dask_module, "_CONNECTING", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(krl.InputError, match="No Dask scheduler answers"):
            krl.fit(fleet.glob, scheduler=f"tcp://127.0.0.1:{deaf.getsockname()[1]}")


@pytest.mark.parametrize(("continuous", "representatives"), [(False, STATES), (True, 1000)])
def test_every_sample_lowers_the_error(continuous, representatives, fleet):
    """A pilot of 2,000 samples has the noise of 2,000; the correction should leave far less."""
    rng, n = np.random.default_rng(0), 400_000
    states = rng.normal(size=(n, 2))
    actions = rng.uniform(-1, 1, n) if continuous else rng.integers(-1, 2, n)
    means = states + fleet.mean_move(states, actions)
    data = krl.Transitions(states, actions, states[:, 0], means + 0.3 * rng.normal(size=(n, 2)))
    whitening = Whitening.of(data[:2000], ActionSet.from_log(actions))
    pilot = whitening.samples(data[:2000])
    truth = whitening.samples(krl.Transitions(states, actions, data.rewards, means)[-5000:])

    def error(count):
        how = {"representatives": representatives}
        fold = Log.in_memory(data[:count]).fold
        (model,) = corrected_models(whitening, pilot, np.random.default_rng(1), 1, fold=fold, **how)
        return np.std(model.dynamics.function(truth.regressors())[:, :2] - truth.increments)

    with serial_blas():
        errors = [error(count) for count in (2000, 40_000, n)]
    # Each step has ten times the samples or more. 0.68 is a rate of n^(-1/6); no gain gives 1.
    assert errors[1] < 0.68 * errors[0]
    assert errors[2] < 0.68 * errors[1]


def test_enriching_the_pilot_does_not_make_endings_likelier(fleet):
    """Endings come at random here, so the model's chance should be the log's own rate."""
    rng, n = np.random.default_rng(0), 500_000
    states, zeros = rng.normal(size=(n, 1)), np.zeros(n)
    data = krl.Transitions(
        states, zeros, zeros + 1, states * 0.9, rng.random(n) < 0.002, None, zeros
    )
    pilot, weights = Log.in_memory(data).pilot()
    samples = Whitening.of(pilot, ActionSet.from_log(pilot.actions)).samples(pilot)
    with serial_blas():
        model = learn_model(replace(samples, weights=weights), rng)
    chance = np.exp(model.terminations[0].function(0.9 * samples.inputs[-5000:])[:, 0])
    assert pilot.terminated.mean() > 0.01
    assert_allclose(np.median(chance), 0.002, rtol=0.3)
