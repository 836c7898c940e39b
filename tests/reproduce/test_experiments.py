import json
from itertools import product

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernelrl as krl
from kernelrl.reproduce import run
from kernelrl.reproduce.hiv import vote
from kernelrl.reproduce.mountain_car import car_system, drive
from kernelrl.reproduce.pendulum import pendulum_system
from kernelrl.reproduce.running import PROCEDURES

CAR, PENDULUM = "kernelrl/ContinuousTimeMountainCar-v0", "kernelrl/ContinuousTimePendulum-v0"


@pytest.fixture(scope="module")
def puddle():
    return run("puddle-world", runs=1, only="paper")


def lines(result, title):
    """Return a curve's means, by method."""
    [by] = [by for curve, by in result.curves.items() if curve.title == title]
    return {method: [at.mean for at in line.values()] for method, line in by.items()}


def test_kbsf_approaches_kbrl(puddle):
    """Random actions score about -9, and no policy more than 4."""
    curve = lines(puddle, "KBSF against KBRL")
    assert curve["KBSF"][-1] > curve["KBSF"][0]
    assert curve["KBSF"][-1] == pytest.approx(puddle.rows["KBRL"].score.mean, abs=1)
    assert puddle.rows["KBRL"].score.mean > 2


def test_ikbsf_equals_batch(puddle):
    """The two models are equal but for rounding, which may break a tie between actions."""
    curve = lines(puddle, "iKBSF against batch")
    assert_allclose(curve["iKBSF"][-3:], curve["batch KBSF"][-3:], atol=0.01)


@pytest.mark.parametrize("name", ["one-pole", "two-poles", "three-poles", "hiv", "helicopter"])
def test_smallest_run_reports_the_papers_method_beside_its_figure(name):
    result = run(name, samples=100, runs=1, only="paper")
    method, figure = next(iter(PROCEDURES[name].published.items()))
    assert result.rows[method].published == figure
    assert np.isfinite(result.rows[method].score.mean)
    assert len(json.loads(json.dumps(result.to_json(), allow_nan=False))["curves"]) == 1


@pytest.mark.parametrize(("name", "door"), [("one-pole", "fit"), ("three-poles", "train")])
def test_defaults_get_the_same_number_of_samples(name, door, monkeypatch):
    calls = []

    def learner(*arguments):
        calls.append(arguments)
        return lambda states: np.zeros(len(states))

    monkeypatch.setattr(f"kernelrl.reproduce.experiment.{door}", learner)
    result = run(name, samples=150, runs=2, only="defaults")
    assert [len(call[0]) if door == "fit" else call[1] for call in calls] == [150, 150]
    assert calls[0][-1] != calls[1][-1]  # the seeds
    assert result.rows[f"krl.{door}"].score.values == [0, 0]  # always pushing left saves nothing


def test_a_run_does_not_depend_on_the_number_of_runs():
    def steps(**options):
        result = run("one-pole", samples=500, only="paper", **options)
        return result.rows["KBSF"].details["steps balanced"].values

    assert steps(runs=1) == steps(runs=2)[:1] != steps(runs=1, seed=1)


def test_kbsf_keeps_one_pole_up():
    """Always pushing one way drops the pole from every start."""
    details = run("one-pole", runs=1, only="paper").rows["KBSF"].details
    assert details["a pole fell"].mean < 0.25


def test_no_controller_saves_more_of_the_two_poles_corners_than_the_bound():
    """Unstable modes z' = λ z + b F return only from c·z <= F ∫ |c·exp(-λ t) b| dt, for all c."""
    task = gym.make("kernelrl/TwoPoles-v0").unwrapped
    A, B = task.linearized()
    rates, modes = np.linalg.eig(A.T)
    rates, modes = rates[rates.real > 0.1].real, modes[:, rates.real > 0.1].real
    times, angles = np.arange(5e-4, 4, 1e-3), np.linspace(0, 2 * np.pi, 1440)
    normals = np.column_stack([np.cos(angles), np.sin(angles)]) * rates / (B.T @ modes)
    reach = 10e-3 * np.abs(normals @ (modes.T @ B * np.exp(-np.outer(rates, times)))).sum(axis=1)
    corners = np.array(list(product([-1, 1], repeat=6))) * task.start_box
    saved = [(size * corners @ modes @ normals.T <= reach).all(axis=1).mean() for size in (1, 0.5)]
    assert saved == [0.625, 1]


def test_vote_takes_the_majority():
    policies = [lambda states, ballot=ballot: ballot for ballot in ([3, 0], [1, 2], [3, 2])]
    assert vote(policies, np.zeros((2, 6))).tolist() == [3, 2]


@pytest.mark.parametrize(
    ("task", "system", "refund"),
    [(CAR, lambda: car_system(True), 0), (PENDULUM, pendulum_system, 0.01 * 300)],
)
def test_systems_are_the_tasks_own_equations(task, system, refund):
    task, system, rng = gym.make(task).unwrapped, system(), np.random.default_rng(0)
    states, controls = rng.uniform(0, 0.7, (20, 2)), rng.uniform(-1, 1, (20, 1))
    assert_allclose(system.rates(states, controls), task.drift(states, controls), atol=1e-12)
    assert_allclose(system.cost(states, controls) + refund, task.cost_rate(states, controls))
    if system.noisy:
        assert_allclose(system.covariance(states[0]), task.covariance)
    else:
        assert_allclose(system.barriers(states)[:, 0], task.barrier(states), atol=1e-12)


def test_barrier_crossings_match_episodes_run_one_by_one():
    def pump(states):
        return np.sign(states[..., 1:] - 0.5)

    env, crossed = gym.make(CAR), []
    for start in env.unwrapped.draw_starts(100, np.random.default_rng(1)):
        path, over = [env.reset(options={"state": start})[0]], False
        while not over:
            state, _, terminated, truncated, _ = env.step(pump(path[-1]))
            path, over = [*path, state], terminated or truncated
        crossed.append(env.unwrapped.barrier(np.array(path)).min() < 0)
    assert 0 < np.mean(crossed) < 1
    assert drive(pump, seed=0)[1] == np.mean(crossed)


def test_car_improves_and_the_barrier_holds():
    rows = run("mountain-car", samples=200, runs=1, only="paper").rows
    unsafe = {name: row.details["episodes past the barrier"].mean for name, row in rows.items()}
    assert unsafe["first policy"] > 0
    assert [unsafe[f"{name}, barrier"] for name in ("CTGP", "CTKF", "GPTD", "DTKF")] == [0] * 4
    assert rows["CTGP"].score.mean < rows["first policy"].score.mean


def test_pendulum_stays_up_after_five_updates():
    result = run("pendulum", runs=1)
    curve = lines(result, "After each update")["CTGP at 0.01 s"]
    assert curve[0] < 1 and curve[-1] > 9
    assert result.rows["krl.solve"].score.mean > 9


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("one_pole", {}, "Did you mean 'one-pole'"),
        ("hiv", {"samples": 99}, "samples must be a whole number of at least 100"),
        ("hiv", {"samples": 10**9}, "at most 120,000 samples"),
        ("hiv", {"runs": 0}, "runs must be"),
        ("hiv", {"only": "ours"}, "'paper' or 'defaults'"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(krl.InputError, match=message):
        krl.reproduce.run(name, **options)
