"""The keys for signals, unknowns, sensors, actuators and a horizon, and what is read from them."""

import json
import math
import re

import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose

import kernelrl as krl
from kernelrl.models.symbolic.definition import Actuator
from kernelrl.models.symbolic.program import as_text
from kernelrl.models.symbolic.tracking import tracked


def scalar(rate="u - x", cost="x**2", control=(-1, 1), **options):
    states = {"x": {"range": [-2, 2], "rate": rate}}
    return krl.System(states, {"u": control}, cost, **{"sample_time": 0.1, **options})


def test_every_example_plant_reads_and_survives_json(examples):
    paths = sorted((examples / "plants").glob("*.toml"))
    assert len(paths) >= 10
    for path in paths:
        system = krl.read_system(path)
        copy = krl.System.from_json(json.loads(json.dumps(system.to_json(), allow_nan=False)))
        assert not system.plain
        assert (copy.to_json(), copy.extensions) == (system.to_json(), system.extensions)


def test_the_servo_is_what_its_file_says(servo):
    system = krl.System(**servo)
    assert (system.reading_names, system.unknown_names) == (["encoder", "target"], ["load"])
    assert system.equations.actuators == [Actuator(slew=200, delay=1)]
    with pytest.raises(krl.InputError, match="needs the value of load"):
        system.rates([0, 1], [2])
    known = system.fixed({"load": 3, "target": 1})
    assert_allclose(known.rates([0, 1], [2]), [1, 40 - 5 - 20 + 3])
    assert known.cost([0, 1], [2]) == pytest.approx(1.001)
    with pytest.raises(krl.InputError, match="Did you mean 'load'"):
        system.fixed({"lod": 3})


@pytest.mark.parametrize(
    ("options", "extension"),
    [
        ({"rate": "tan(u)"}, "not affine"),
        ({"cost": "x**2 + abs(u)"}, "not convex and quadratic"),
        ({"cost": "x**2 - u**2"}, "not convex and quadratic"),
        ({"cost": "(u - previous(u))**2"}, "previous()"),
        ({"control": {"values": [0, 1]}}, "values"),
        ({"horizon": 1}, "a horizon"),
        ({"goal": "x > 1", "final_cost": "x"}, "a final cost"),
    ],
)
def test_what_only_plain_systems_can_do_is_refused_by_name(options, extension):
    assert scalar().plain
    with pytest.raises(krl.InputError, match=f"SafetyFilter cannot .*{re.escape(extension)}"):
        krl.SafetyFilter(scalar(**options))


def test_affine_and_quadratic_parts_are_not_made_up():
    with pytest.raises(krl.InputError, match="not affine"):
        scalar("tan(u)").control_matrix([0])
    with pytest.raises(krl.InputError, match="not quadratic"):
        scalar(cost="abs(u)").cost_terms([0])


@pytest.mark.parametrize(
    ("sample_time", "delay", "samples"),
    [
        (0.005, 0.005, 1),
        (0.1, 0.3, 3),
        (0.1, 0.7, 7),
        (0.0333333, 0.1, 3),
        ("1/3", 2, 6),
        (1, 0, 0),
    ],
)
def test_rounding_does_not_spoil_a_whole_delay(sample_time, delay, samples):
    system = scalar(
        control={"values": [1, 0], "delay": delay, "dwell": delay}, sample_time=sample_time
    )
    assert system.equations.actuators == [Actuator(math.inf, samples, (0, 1), samples)]


def test_a_dwell_is_rounded_up():
    assert scalar(control={"values": [0, 1], "dwell": 0.21}).equations.actuators[0].dwell == 3


def test_a_name_of_the_users_hides_the_time():
    assert scalar("time*u", parameters={"time": 3}).rates([0], [1]) == 3
    assert scalar("time*u", parameters={"time": 3}, horizon=1).rates([0], [1]) == 3
    assert scalar("time*u", horizon=1).fixed({"time": 0.5}).rates([0], [1]) == 0.5


U, PREVIOUS = sympy.Symbol("u"), sympy.Function("previous")


@pytest.mark.parametrize(
    "cost",
    [
        lambda u, previous, price: price * (u - previous(u)) ** 2,
        sympy.Symbol("price") * (U - PREVIOUS(U)) ** 2,
    ],
)
def test_functions_and_sympy_reach_the_new_names(cost):
    system = krl.System(
        {"level": (0, 1)},
        {"u": (0, 1)},
        cost,
        dynamics=lambda x, u, leak: u - leak * x,
        signals={"price": (1, 2)},
        unknowns={"leak": (1, 3)},
        sample_time=0.1,
    ).fixed({"price": 2, "leak": 3, "previous(u)": 0.25})
    assert_allclose([*system.rates([0.5], [1]), system.cost([0.5], [1])], [-0.5, 2 * 0.75**2])


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("signals.target.rnage", 1, "signals.target: the key 'rnage' is unknown. Did you mean"),
        ("signals.target.range", [1, 1], "signals.target.range: [1, 1] is empty"),
        ("signals.target", 3, "signals.target must be a table"),
        ("signals.speed", [0, 1], "states.speed and signals.speed"),
        (
            "signals",
            {f"s{i}": [0, 1] for i in range(17)},
            "signals: there must be between 0 and 16",
        ),
        ("unknowns.load.range", [2, 1], "unknowns.load.range: [2, 1] is empty"),
        ("unknowns.load.range", [0, "target"], "unknowns.load.range must be a constant"),
        ("unknowns.load", {}, "unknowns.load: the key 'range' is missing"),
        ("sensors.encoder.nose", 1, "sensors.encoder: the key 'nose' is unknown. Did you mean"),
        ("sensors.encoder.noise", -1, "sensors.encoder.noise must be at least 0"),
        ("sensors.encoder.reading", "angel", "sensors.encoder.reading: in 'angel'"),
        ("sensors.encoder.reading", "volts", "sensors.encoder.reading may not use the controls"),
        ("sensors.encoder.reading", 2, "sensors.encoder.reading is the constant 2"),
        ("sensors.encoder.reading", "1/angle", "sensors.encoder.reading: 1/angle is undefined"),
        ("sensors.encoder", {"noise": 1}, "sensors.encoder: the key 'reading' is missing"),
        ("sensors.target", {"reading": "angle"}, "signals.target and sensors.target"),
        ("controls.volts.delay", 0.0075, "controls.volts.delay: 0.0075 is 1.5 samples"),
        ("controls.volts.delay", 1e-6, "controls.volts.delay: 1e-06 is 0.0002 samples"),
        ("controls.volts.delay", -0.005, "controls.volts.delay must be at least 0"),
        ("controls.volts.delay", 100, "there may be at most 250"),
        ("controls.volts.slew", 0, "controls.volts.slew must be above 0"),
        ("controls.volts.dwell", 1, "controls.volts.dwell needs 'values'"),
        ("controls.volts.values", [0, 1], "controls.volts: give either 'range' or 'values'"),
        ("controls.volts", {"slew": 1}, "controls.volts: the key 'range' is missing"),
        ("controls.volts", {"values": [1]}, "controls.volts.values must be a list of 2 to 16"),
        ("controls.volts", {"values": [1, 1]}, "controls.volts.values must be different"),
        ("controls.volts", {"values": [0, 9], "slew": 1}, "controls.volts.slew allows a change"),
        ("horizon", 0, "horizon must be at least one sample_time"),
        ("horizon", 0.012, "horizon: 0.012 is 2.4 samples"),
        ("horizon", 0.005, "controls.volts.delay must be shorter than the horizon"),
        ("final_cost", "angle", "final_cost is paid at the horizon or the goal"),
        ("cost", "time*angle", "the task has no horizon"),
        ("cost", "previous(angle)", "previous() takes a control"),
        ("cost", "angle/target", "cost: angle/target is undefined at target = 0"),
        ("states.speed.rate", "previous(volts)", "states.speed.rate may not use previous()"),
        ("states.speed.rate", "volts/load", "volts/load is undefined at load = 0"),
        ("states.speed.rate", "1/(volts - 1)", "is undefined at volts = 1"),
        ("constraints", ["volts <= 3"], "constraints[0] ('volts <= 3') may not use the controls"),
    ],
)
def test_mistakes_are_named_with_their_place(servo, path, value, message):
    *parents, key = path.split(".")
    table = servo
    for parent in parents:
        table = table[parent]
    table[key] = value
    with pytest.raises(krl.InputError, match=re.escape(message)):
        krl.System(**servo)


@pytest.mark.parametrize(
    ("most", "options"),
    [
        (16, lambda n: {"signals": {f"s{i}": (0, 1) for i in range(n)}}),
        (12, lambda n: {"unknowns": {f"k{i}": (0, 1) for i in range(n)}}),
        (32, lambda n: {"sensors": {f"y{i}": {"reading": "x"} for i in range(n)}}),
        (16, lambda n: {"control": {"values": list(range(n))}}),
        (250, lambda n: {"control": {"range": [0, 1], "delay": n * 0.1}}),
        (10_000, lambda n: {"control": {"values": [0, 1], "dwell": n * 0.1}}),
        (100_000, lambda n: {"horizon": n * 0.1}),
    ],
)
def test_each_size_may_reach_its_limit_and_not_pass_it(most, options):
    assert not krl.System.from_json(scalar(**options(most)).to_json()).plain
    with pytest.raises(krl.InputError, match=f"{most:,}"):
        scalar(**options(most + 1))


def test_a_formula_need_only_be_defined_where_it_is_used():
    assert scalar("1/u", control={"values": [-1, 1]}).rates([0], [-1]) == -1
    assert scalar(horizon=1, final_cost="x/time").horizon == 1
    with pytest.raises(krl.InputError, match="undefined at time = 0"):
        scalar("u/time", horizon=1)


@pytest.mark.parametrize(
    ("key", "value"),
    [("horizon", -1), ("signals", []), ("sensors", []), ("outputs", ["y"]), ("unknowns", [1, 2])],
)
def test_saved_parts_that_do_not_fit_are_refused(servo, key, value):
    with pytest.raises(ValueError):
        krl.System.from_json(krl.System(**servo).to_json() | {key: value})


@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        ("abs(r - x) + u**2", [("x", "r", 2)]),
        ("0.1*y**2 + ((x - r)/3)**2", [("x", "r", 2), ("y", "0", 4)]),
        ("1 - cos(a - r)", [("a", "r", 2)]),
        ("max(abs(x - r) - 0.2, 0)**2", [("x", "r", 2)]),
        ("(x - r)*2*(x - r) + (x - r)*(y - q) + (y - q)**2", [("x", "r", 2), ("y", "q", 1)]),
        ("(x - r - q)**2", [("x", "r + q", 3)]),
        ("(flow - q)**2", [("flow", "q", 1)]),
        ("max(x - r, 0)**2 + r*(y - q) + (u - r)**2", []),
    ],
)
def test_the_cost_says_what_tracks_what(cost, expected):
    states = {"x": {"range": [-2, 2], "rate": "u"}, "y": {"range": [-2, 2], "rate": "x"}}
    states["a"] = {"range": [-np.pi, np.pi], "rate": "x", "periodic": True}
    options = {"signals": {"r": [-1, 1], "q": [0, 1]}, "parameters": {"flow": "1 + x*y"}}
    system = krl.System(states, {"u": [-1, 1]}, cost, sample_time=0.1, **options)
    found = tracked(krl.System.from_json(system.to_json()).equations)
    assert [(item.name, as_text(item.setpoint), item.span) for item in found] == expected
