import math
import pickle
import re

import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose, assert_array_equal

import kernelrl as krl


def test_cartpole_matches_its_mass_matrix(examples):
    system = krl.read_system(examples / "cartpole.toml")
    states, forces = system.sample(20), system.sample_controls(20, seed=1)
    for (_, v, theta, omega), [force], rates in zip(
        states, forces, system.rates(states, forces), strict=True
    ):
        mass = [[1.1, 0.06 * np.cos(theta)], [np.cos(theta), 0.6]]
        a, alpha = np.linalg.solve(
            mass, [force + 0.06 * omega**2 * np.sin(theta), 9.8 * np.sin(theta)]
        )
        assert_allclose(rates, [v, a, omega, alpha], atol=1e-12)
    affine = system.drift(states) + system.control_matrix(states)[:, :, 0] * forces
    assert_allclose(affine, system.rates(states, forces), atol=1e-12)
    assert system.relative_degrees == [2, 2]


def test_cost_terms_noise_and_barriers_in_closed_form():
    system = krl.System(
        {
            "p": {"range": [-1, 1], "rate": "v", "noise": ["0.1", "p"]},
            "v": {"range": [-1, 1], "rate": "a + p*b", "noise": [0, 2]},
        },
        {"a": [-1, 1], "b": [-1, 1]},
        "p**2 + (a - 2*b - v)**2 + b**2",
        constraints=["abs(p) <= 0.5", "-1 < v < 0.8 and p*v < 1", "p > 0 or not v < 0"],
        sample_time=0.1,
    )
    x = [0.2, 0.3]
    Q, r, M = system.cost_terms(x)
    assert_allclose([Q, *r, *M.flat], [0.13, -0.6, 1.2, 2, -4, -4, 10])
    assert_allclose(system.covariance(x), [[0.05, 0.4], [0.4, 4]])
    assert_allclose(system.barriers(x), [0.3, 0.7, 1.3, 0.5, 0.94, 0.3])
    assert_allclose(system.barrier_gradients(x)[4], [-0.3, -0.2])
    assert system.relative_degrees == [2, 2, 1, 1, 1, 1]


THETA, TORQUE = sympy.symbols("theta torque")


@pytest.mark.parametrize(
    "rate",
    [
        lambda theta, torque, g: g * np.sin(theta) + torque,
        lambda x, u: 9.8 * np.sin(x)[0] + np.eye(1)[0] @ u,
        lambda theta, torque: 9.8 * sympy.sin(theta) + torque,
        9.8 * sympy.sin(THETA) + TORQUE,
    ],
)
def test_functions_and_sympy_give_a_system_that_can_be_saved(rate):
    states = {
        "theta": {"range": [-3, 3], "rate": "omega"},
        "omega": {"range": [-8, 8], "rate": rate},
    }
    system = krl.System(
        states, {"torque": (-4, 4)}, "theta**2", sample_time=0.01, parameters={"g": 9.8}
    )
    for copy in system, pickle.loads(pickle.dumps(system)):
        assert_allclose(copy.rates([1, 2], [3]), [2, 9.8 * math.sin(1) + 3])


def test_cost_and_constraints_see_a_periodic_state_within_its_range():
    states = {"a": {"range": ["-pi", "pi"], "periodic": True, "rate": "u"}}
    system = krl.System(states, {"u": (-1, 1)}, "a**2", constraints=["abs(a) < 1"], sample_time=0.1)
    assert system.cost([2 * np.pi + 0.5], [0]) == pytest.approx(0.25)
    assert_array_equal(system.allows([[-4 * np.pi], [3.0]]), [True, False])


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (
            "states.speed.rnage",
            [0, 1],
            "states.speed: the key 'rnage' is unknown. Did you mean 'range'?",
        ),
        (
            "states.speed.rate",
            "forse",
            "states.speed.rate: in 'forse', the name 'forse' is unknown",
        ),
        ("states.speed.range", [2, 2], "states.speed.range: [2, 2] is empty"),
        ("states.speed.range", [0, "position"], "states.speed.range must be a constant"),
        (
            "states.speed.range",
            [0, math.inf],
            "states.speed.range: inf holds a constant that is infinite",
        ),
        ("controls.force.range", 3, "controls.force.range must be a pair"),
        ("cost", "9**9**9**9", "cost: '9**9**9**9' holds a constant that is infinite"),
        ("cost", "'text'", "cost: in \"'text'\", text can only be compared"),
        (
            "states.speed.rate",
            "log(position) + force",
            "states.speed.rate is not a finite number at position = -",
        ),
        ("states.speed.noise", "force", "states.speed.noise may not use the controls"),
        (
            "states.speed.periodic",
            True,
            "states.position.rate does not repeat over the range of speed",
        ),
        ("states.speed.rate", lambda speed: math.sin(speed), "use NumPy's functions"),
        ("states.speed.rate", lambda speed: max(speed, 0), "np.maximum"),
        ("constraints", ["position"], "constraints[0] ('position') must be an inequality"),
        ("constraints", ["position > 9"], "no state within the ranges meets them all"),
        ("constraints", "position < 0", "constraints must be a list"),
        ("parameters", {"speed": 1}, "'speed' names more than one"),
        ("sample_time", 0, "sample_time must be above 0"),
        ("discount_rate", -1, "discount_rate must be at least 0"),
        ("states", {}, "states: there must be between 1 and"),
    ],
)
def test_mistakes_are_named_with_their_place(docking, path, value, message):
    *parents, key = path.split(".")
    table = docking
    for parent in parents:
        table = table[parent]
    table[key] = value
    with pytest.raises(krl.InputError, match=re.escape(message)):
        krl.System(**docking)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("discount_rate", "discount_rat", "Did you mean 'discount_rate'?"),
        ("sample_time = 0.02", "", "the key 'sample_time' is missing"),
        ("[controls.force]", "[controls.force", "is not a TOML file"),
        ('"force"', "\"open('made', 'w').write('')\"", "states.speed.rate: in "),
    ],
)
def test_file_errors_name_the_file_and_run_nothing(
    examples, tmp_path, monkeypatch, old, new, message
):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "mine.toml"
    path.write_text((examples / "docking.toml").read_text().replace(old, new))
    with pytest.raises(krl.InputError, match=f"mine.toml.*{re.escape(message)}"):
        krl.read_system(path)
    assert list(tmp_path.iterdir()) == [path]
