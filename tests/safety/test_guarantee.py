"""Plants that fool a filter which trusts samples. Their integrators are the tests' own."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import brentq

import kernelrl as krl

RUNAWAY = {"T": (20, 120, "(2*exp((T - 40)/15) - (0.2 + 0.8*u)*(T - 20))/60")}


def system(states, controls, constraints, sample_time):
    tables = {name: {"range": ends, "rate": rate} for name, (*ends, rate) in states.items()}
    return krl.System(tables, controls, "1", constraints=constraints, sample_time=sample_time)


def least_room(guard, rates, room, nominal, starts, samples, steps=50):
    """Run the certified starts by the midpoint rule. Every status must be ok."""
    x, h = starts[guard.certifies(starts)], guard.system.sample_time / steps
    assert len(x) > 0.3 * len(starts)
    least = np.inf
    for _ in range(samples):
        control, status, _ = guard(x, nominal(x))
        assert (status == "ok").all()
        for _ in range(steps):
            halfway = x.T + h / 2 * np.array(rates(x.T, control.T))
            x = x + h * np.array(rates(halfway, control.T)).T
            least = min(least, room(x.T).min())
    return least


def runaway(x, u):
    return [(2 * np.exp((x[0] - 40) / 15) - (0.2 + 0.8 * u[0]) * (x[0] - 20)) / 60]


def check_runaway(guard):
    """Full cooling holds the reactor below its unstable equilibrium, and no higher."""
    tipping = brentq(lambda T: runaway([T], [1.0])[0], 80, 100)
    assert guard.certifies([[tipping - 0.5], [tipping + 1e-6]]).tolist() == [True, False]
    starts = np.linspace(80, 93, 6)[:, None]
    assert least_room(guard, runaway, lambda x: tipping - x[0], np.zeros_like, starts, 200, 8) > 0
    for lost in 94.5, 96, 99.9, 110:
        assert guard([lost], [0.0])[:2] == ([1.0], "infeasible")


def test_slow_motion_near_a_tipping_point_is_not_taken_for_rest():
    check_runaway(krl.SafetyFilter(system(RUNAWAY, {"u": (0, 1)}, ["T <= 100"], 1)))


def test_a_filter_of_format_version_1_is_proved_anew():
    """Its backup took any change below its envelope for rest."""
    law = {"name": "brake", "brakes": 1, "home": [0.0], "offset": [0.5], "gain": [[0.0]]}
    ending = {"envelope": [0.1], "tail": [0.0], "dwell": 0, "horizon": 22}
    saved = {"disturbance": [0.0], "backup_limits": [[0.0], [1.0]], "barriers": [[70], [7e-6], [0]]}
    saved["backups"] = [law | ending | {"reserve": False, "recedes": False}]
    reactor = system(RUNAWAY, {"u": (0, 1)}, ["T <= 100"], 1)
    guard = krl.SafetyFilter.from_json(saved, reactor)
    check_runaway(krl.SafetyFilter.from_json(json.loads(json.dumps(guard.to_json())), reactor))


def test_a_small_obstacle_is_not_jumped_between_steps():
    states = {"x": (-10, 10, "p"), "y": (-10, 10, "q"), "p": (-5, 5, "a"), "q": (-5, 5, "b")}
    puck = system(states, dict.fromkeys("ab", (-4, 4)), ["hypot(x, y) >= 0.3"], 0.1)
    least = least_room(
        krl.SafetyFilter(puck),
        lambda x, u: [x[2], x[3], *u],
        lambda x: np.hypot(x[0], x[1]) - 0.3,
        lambda x: np.clip(-9 * x[:, :2], -4, 4),
        puck.sample(200),
        120,
        steps=20,
    )
    assert 0 <= least < 1e-3


def test_one_rock_does_not_hide_the_next():
    rocks = "min(hypot(x + 6, y - 1) - 0.5, hypot(x - 6, y) - 1.5) >= 0"
    states, controls = {"x": (-10, 10, "1 + a"), "y": (-10, 10, "b")}, {"a": (-0.3, 0.3)}
    least = least_room(
        krl.SafetyFilter(system(states, controls | {"b": (-0.1, 0.1)}, [rocks], 0.1)),
        lambda x, u: [1 + u[0], u[1]],
        lambda x: np.minimum(np.hypot(x[0] + 6, x[1] - 1) - 0.5, np.hypot(x[0] - 6, x[1]) - 1.5),
        lambda x: np.c_[np.full(len(x), 0.3), np.clip(-50 * x[:, 1], -0.1, 0.1)],
        np.random.default_rng(0).uniform([-10, 0], [-6, 1], (60, 2)),
        220,
        steps=8,
    )
    assert 0 <= least < 0.01


def test_dry_friction_helps_the_brake_and_breaks_no_limit():
    states = {"x": (-1.2, 1.2, "v"), "v": (-2, 2, "u - 0.8*sign(v)")}
    guard = krl.SafetyFilter(system(states, {"u": (-1, 1)}, ["abs(x) <= 1"], 0.05))
    x, v = (states := guard.system.sample(4000)).T
    room, certified = 1 - np.maximum(abs(x), abs(x + v * abs(v) / 3.6)), guard.certifies(states)
    assert certified[room > 0.01].all() and not certified[room < 0].any()
    least = least_room(
        guard,
        lambda x, u: [x[1], u[0] - 0.8 * np.sign(x[1])],
        lambda x: 1 - abs(x[0]),
        lambda x: np.sign(x[:, :1]),
        states[:40],
        120,
        steps=100,
    )
    assert 0 <= least < 0.01


def test_an_aircraft_that_can_circle_within_its_fence_is_certified():
    """At full rudder it flies a circle of radius 1, to either side."""
    states = {"x": (-5, 5, "2*cos(a)"), "y": (-5, 5, "2*sin(a)"), "a": (-4, 4, "w")}
    guard = krl.SafetyFilter(system(states, {"w": (-2, 2)}, ["abs(x) <= 4", "abs(y) <= 4"], 0.05))
    x, y, a = (states := guard.system.sample(3000)).T
    centres = [np.maximum(abs(x - side * np.sin(a)), abs(y + side * np.cos(a))) for side in (1, -1)]
    assert guard.certifies(states)[np.min(centres, axis=0) < 2.97].all()
    least = least_room(
        guard,
        lambda x, u: [2 * np.cos(x[2]), 2 * np.sin(x[2]), u[0]],
        lambda x: 4 - np.maximum(abs(x[0]), abs(x[1])),
        lambda x: np.zeros(len(x)),
        states[:40],
        200,
        steps=10,
    )
    assert 0 <= least < 0.03


def test_a_slow_plant_needs_no_long_rollout():
    """With the heater off, neither temperature ever passes the higher of the two."""
    states = {"shell": (0, 100, "(200*u - shell)/3e4"), "core": (0, 120, "(shell - core)/1e5")}
    guard = krl.SafetyFilter(system(states, {"u": (0, 1)}, ["core <= 100"], 1))
    states = guard.system.sample(500)
    assert guard.certifies(states)[states.max(axis=1) < 99.9].all()
    assert guard.backups[0].horizon < 1000


def test_a_disturbed_reactor_is_nearly_all_certified():
    """The Klatt-Engell reactor, in hours. The disturbance is under 1% of what its flow can do."""
    k1, k3 = "1.287e12*exp(-9758.3/(Tr+273.15))", "9.043e9*exp(-8560/(Tr+273.15))"
    heat = f"({k1}*(4.2*Ca - 11*Cb) - {k3}*Ca**2*41.85)/-2.812 + F*(130-Tr) + 30.8*(Tk-Tr)"
    states = {
        "Ca": (0.1, 2, f"F*(5.1-Ca) - {k1}*Ca - {k3}*Ca**2"),
        "Cb": (0.1, 2, f"-F*Cb + {k1}*(Ca - Cb)"),
        "Tr": (100, 142, heat),
        "Tk": (100, 142, "Q/10 + 86.7*(Tr-Tk)"),
    }
    limits = ["0.1 <= Ca <= 2", "0.1 <= Cb <= 2", "50 <= Tr <= 140", "50 <= Tk <= 140"]
    reactor = system(states, {"F": (5, 100), "Q": (-8500, 0)}, limits, 0.005)
    states = reactor.sample(400)
    assert (
        krl.SafetyFilter(reactor, {"Tr": 1}).certifies(states[reactor.allows(states)]).mean() > 0.95
    )


def test_a_filter_that_certifies_next_to_nothing_says_so():
    """The motor can only hold |x| < 0.02."""
    with pytest.warns(krl.ConvergenceWarning, match="certifies only [1-4]%"):
        krl.SafetyFilter(
            system({"x": (-1, 1, "x + u")}, {"u": (-0.02, 0.02)}, ["abs(x) <= 1"], 0.1)
        )


@pytest.mark.skipif(not shutil.which("cc"), reason="the attacker's integrator is in C")
@pytest.mark.parametrize("seed", [*range(9, 16), 17, 34, 262])
def test_random_systems_withstand_attack(seed):
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "random_systems.py"))
    _, share, violation, _ = script["attack"](seed)
    assert share > 0.3
    assert violation <= 1e-6
