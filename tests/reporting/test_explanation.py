"""Oracles: KBRL's and KBSF's formulas in NumPy, and the log's own text."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelrl as krl
from kernelrl.kernels import Gaussian


def gaussian_weights(states, state, width):
    weights = np.exp(-((states - state) ** 2).sum(axis=1) / (2 * width**2))
    return weights / weights.sum()


def test_kbrl_names_the_chosen_actions_heaviest_samples(walk, smoothed):
    data, state = walk(), np.array([0.5, 0.2])
    explanation = smoothed(data).explain(state, top=3)
    rows = np.flatnonzero(data.actions == -1)
    weights = gaussian_weights(data.states[rows], state, 0.2)
    heaviest = np.argsort(-weights)[:3]
    assert explanation.action == -1
    assert_allclose([w.weight for w in explanation.witnesses], weights[heaviest], rtol=1e-9)
    assert_array_equal([w.state for w in explanation.witnesses], data.states[rows[heaviest]])
    assert [int(w.source.split()[-1]) for w in explanation.witnesses] == rows[heaviest].tolist()


def test_kbsf_names_representatives(walk):
    centres, state = np.random.default_rng(1).uniform(-1, 1, (40, 2)), np.array([-0.4, 0.1])
    model = krl.KBSF(centres, Gaussian(0.2), Gaussian(0.3), discount=0.5).fit(walk())
    first, weights = (
        model.policy_.explain(state).witnesses[0],
        gaussian_weights(centres, state, 0.3),
    )
    assert first.source == f"representative {weights.argmax()}"
    assert first.weight == pytest.approx(weights.max())
    assert first.value == model.q_[weights.argmax(), 1]


def test_samples_that_the_evidence_lacks_come_back_in_the_users_units(walk):
    data, kernel = walk(periods={1: 2.0}), Gaussian([0.2, 0.3], [0, 2.0])
    policy = krl.KBSF(30, kernel, kernel, discount=0.5, act="samples").fit(data).policy_
    for witness in policy.explain([0.5, 0.9]).witnesses:
        row = np.abs(data.states - witness.state).sum(axis=1).argmin()
        assert_allclose(data.states[row], witness.state, atol=1e-12)
        assert data.actions[row] == witness.action


@pytest.mark.parametrize("method", ["fit", "KBRL"])
def test_the_terms_add_up_to_the_value(method, tank, walk, smoothed):
    policy = tank[0] if method == "fit" else smoothed(walk())
    explanation = policy.explain([0.3, 0.05], top=10_000)
    assert sum(w.weight * w.value for w in explanation.witnesses) == pytest.approx(
        explanation.value
    )
    assert explanation.actions[explanation.q_values.argmax()] == explanation.action


def test_a_saved_policy_points_to_the_lines_of_its_log(tank, tank_log, tmp_path):
    tank[0].save(tmp_path / "tank.krl")
    explanation = krl.load(tmp_path / "tank.krl").explain({"level": 0.6, "flow": 0.1})
    lines = tank_log.read_text().splitlines()
    for witness in explanation.witnesses:
        name, number = witness.source.split(", line ")
        _, level, flow, action, reward = lines[int(number) - 1].split(",")
        assert name.endswith("tank.csv")
        assert_allclose([*witness.state, witness.reward], np.array([level, flow, reward], float))
        assert witness.action == action
    assert "takes drain" in str(explanation)


def test_the_text_owns_up_to_guesses_and_rules(walk, smoothed):
    policy = smoothed(walk(names=["x", "y"], forbid={-1: "y > 0.5"}))
    assert "guess" not in str(policy.explain([0, 0]))
    assert "guess" in str(policy.explain([30, 0]))
    assert "forbidden" in str(policy.explain([0.5, 0.9]))


def test_bad_arguments_are_refused(tank):
    with pytest.raises(krl.InputError, match="one state at a time"):
        tank[0].explain(np.zeros((2, 2)))
    with pytest.raises(krl.InputError, match="top must be"):
        tank[0].explain([0, 0], top=0)
