"""The loops and the optimiser, against a NumPy twin, finite differences and dense algebra."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from kernelrl.models.state_space.fitting import Problem, _Objective
from kernelrl.models.state_space.marquardt import Grams
from kernelrl.models.state_space.records import Records
from kernelrl.models.state_space.structure import Candidate


@pytest.fixture
def case():
    """A filtered model with two ridge functions, on two records with missing readings."""
    rng = np.random.default_rng(0)
    readings = np.where(rng.random((90, 2)) < 0.2, np.nan, rng.normal(size=(90, 2)))
    records = Records(readings, rng.normal(size=(90, 2)), np.array([0, 40, 90]))
    matrix, gain = 0.3 * rng.normal(size=(4, 5)), 0.1 * rng.normal(size=(2, 2))
    model = Candidate.linear(matrix, gain, (0, 3), rng.normal(size=(2, 2)))
    problem = Problem(records, rng.random(90))
    for _ in range(2):
        model = model.with_ridge(rng.normal(size=4), rng.normal(size=4), problem.run(model))
    return problem, model.changed(weights=0.1 * rng.normal(size=8))


def test_a_run_matches_its_numpy_twin(case):
    problem, model = case
    (G, K, P, w, c, s, _), records, expected = model.dynamics, problem.records, []
    for x, (first, end) in zip(model.initial, [(0, 40), (40, 90)], strict=True):
        for t in range(first, end):
            u = [records.inputs[max(first, t - 1 - lag), j] for j, lag in enumerate(model.delays)]
            a = np.exp(s) * (np.repeat(P @ [*x, *u], 4) - c)
            result = G @ [*x, *u, 1, *(w * a / np.hypot(1, a)).reshape(2, 4).sum(axis=1)]
            x = result[:2] + K @ np.nan_to_num(records.readings[t] - result[2:])
            expected.append(result[2:])
    assert_allclose(problem.run(model).predictions, expected, atol=1e-12)


def test_the_gradient_matches_finite_differences(case):
    problem, model = case
    goal = _Objective(problem, model, None)
    goal.guards = []  # Their gradients are approximate under a nonlinearity.
    normal = goal.linearise(goal.evaluate(goal.start, model.initial))

    def fall(step):
        shared, local = np.split(step, [len(goal.start)])
        return -goal.evaluate(goal.start + shared, model.initial + local.reshape(2, 2)).cost / 2

    slopes = [(fall(step) - fall(-step)) / 2e-6 for step in 1e-6 * np.eye(len(goal.start) + 4)]
    assert_allclose(np.append(normal.shared_gradient, normal.local_gradient), slopes, atol=1e-5)


def test_the_penalties_on_poles_have_the_right_gradient():
    records = Records(np.ones((50, 1)), np.ones((50, 1)), np.array([0, 50]))
    matrix = np.array([[0.99, 0.2, 1, 0], [-0.2, 0.98, 0, 0], [1, 0, 0, 0]])
    model = Candidate.linear(matrix, np.array([[0.5], [0.1]]), (0,), np.zeros((1, 2)))
    goal = _Objective(Problem(records, np.zeros(50)), replace(model, stable=True), None)
    normal = goal.linearise(goal.evaluate(goal.start, model.initial))

    def fall(step):
        return -goal.evaluate(goal.start + step, model.initial).cost / 2

    slopes = [(fall(step) - fall(-step)) / 2e-7 for step in 1e-7 * np.eye(len(goal.start))]
    assert np.abs(slopes).max() > 10
    assert_allclose(normal.shared_gradient, slopes, rtol=1e-4, atol=1e-5)


def test_a_change_of_basis_and_new_parts_leave_the_run_alone(case):
    problem, model = case
    run = problem.run(model)
    grown = model.whitened(run).with_state(0.5, np.ones(4)).with_steps(0, np.ones(2), np.zeros(2))
    assert_allclose(problem.run(grown).predictions, run.predictions, atol=1e-9)


def test_the_arrow_step_is_the_dense_least_squares_step():
    rng = np.random.default_rng(1)
    tables = rng.normal(size=(3, 20, 7))  # 4 shared columns, 2 of the record's own, and the errors
    each = tables.mT @ tables
    grams = Grams(each.sum(axis=0), each[:, 4:6])
    shared, local, _ = grams.normal(np.zeros(4), 0, np.zeros(2), 0).step(0)
    own = np.einsum("rs,rtj->rtsj", np.eye(3), tables[..., 4:6]).reshape(60, 6)
    dense = np.hstack([tables[..., :4].reshape(60, 4), own])
    step, [squares], *_ = np.linalg.lstsq(dense, tables[..., 6].ravel())
    assert_allclose(np.append(shared, local), step, atol=1e-12)
    assert_allclose(grams.squares_after(shared, local), squares)
