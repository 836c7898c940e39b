"""Units, the order of the states and a constant added to the cost change nothing that matters.

The oracle is the same task written another way.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelrl as krl


def crane(metre=1.0, second=1.0, newton=1.0, order=1, offset=0.0):
    """Return a trolley with drag near a wall, and the factors from SI to its units."""
    x, v, u = f"(x/{metre})", f"(v*{second / metre})", f"(u/{newton})"
    units = np.array([metre, metre / second])
    states = [
        ("x", {"range": [-4 * metre, 0.5 * metre], "rate": "v"}),
        ("v", {"range": 2 * units[1] * np.array([-1, 1]), "rate": f"({u} - 0.2*sin({v}))*a"}),
    ]
    system = krl.System(
        dict(states[::order]),
        {"u": (-newton, newton)},
        f"({x}**2 + 0.1*{v}**2 + 0.05*{u}**2 + {offset}) / {second}",
        parameters={"a": metre / second**2},
        constraints=[f"x <= {0.1 * metre}", f"abs(v) <= {1.4 * units[1]}"],
        sample_time=0.05 * second,
        discount_rate=0.2 / second,
    )
    return system, lambda states: (states * units)[:, ::order], newton, second


VARIANTS = {
    "small": {"metre": 1e-6, "second": 1e-3, "newton": 1e-9},
    "large": {"metre": 1e7, "second": 3600.0, "newton": 1e5},
    "reordered": {"order": -1},
    "offset": {"offset": -1e4},
}


@pytest.fixture(scope="module")
def plain():
    return krl.solve(crane()[0], effort=0.25)


@pytest.mark.parametrize("name", VARIANTS)
def test_the_filter_and_the_controller_are_the_same(plain, name):
    system, convert, newton, second = crane(**VARIANTS[name])
    other = krl.solve(system, effort=0.25)
    states, nominal = plain.system.sample(500, seed=5), plain.system.sample_controls(500, seed=6)
    mine, theirs = plain.guard(states, nominal), other.guard(convert(states), newton * nominal)
    assert_array_equal(theirs.status, mine.status)
    # Another order draws other samples, and so measures slightly other clearances.
    safe, tolerance = mine.status == "ok", 1e-3 if name == "reordered" else 1e-6
    assert_allclose(theirs.control[safe] / newton, mine.control[safe], atol=tolerance)

    starts, offset = states[plain.certifies(states)][:40], VARIANTS[name].get("offset", 0)
    cost = krl.simulate(plain.system, plain, starts, 10).cost
    other_cost = krl.simulate(system, other, convert(starts), 10 * second).cost
    assert other_cost + offset * np.expm1(-2) / 0.2 == pytest.approx(cost, rel=0.003)
    expected = other.cost_to_go(convert(starts)).mean() - offset / 0.2
    assert expected == pytest.approx(cost, rel=0.01)
