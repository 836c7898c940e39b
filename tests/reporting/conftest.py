import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure

import kernelrl as krl
from kernelrl.kernels import Gaussian

matplotlib.use("Agg")


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.fixture(scope="session")
def walk():
    """Return a maker of logs in which the first state is pushed towards 0, or away from it."""

    def make(dimensions=2, labels=(-1, 1), n=600, seed=0, **options):
        rng = np.random.default_rng(seed)
        states, picks = rng.uniform(-1, 1, (n, dimensions)), rng.integers(len(labels), size=n)
        ends = states.copy()
        ends[:, 0] += np.linspace(-0.1, 0.1, len(labels))[picks]
        return krl.Transitions(states, np.array(labels)[picks], -abs(ends[:, 0]), ends, **options)

    return make


@pytest.fixture(scope="session")
def smoothed():
    return lambda data: krl.KBRL(Gaussian(0.2, data.periods), 0.5).fit(data).policy_


@pytest.fixture(scope="session")
def tank_log(tmp_path_factory):
    """A CSV file of a level that a randomly worked valve moves, and that should be 0."""
    rng, lines = np.random.default_rng(0), ["episode,level,flow,action,reward"]
    for episode in range(30):
        level, flow = rng.uniform(-1, 1), 0.0
        for _ in range(30):
            pick = rng.integers(2)
            lines.append(f"{episode},{level},{flow},{['drain', 'fill'][pick]},{-abs(level)}")
            flow = 0.3 * flow + 0.1 * (2 * pick - 1) + rng.normal(0, 0.01)
            level += flow
    path = tmp_path_factory.mktemp("logs") / "tank.csv"
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(scope="session")
def tank(tank_log):
    data = krl.read_transitions(tank_log, state=["level", "flow"])
    return krl.fit(data, discount=0.9), data


@pytest.fixture(scope="session")
def docking():
    """Return a maker of systems: a mass with a brake of 1 must stop at 0, short of a wall."""

    def make(push=0.0, wall=0.05):
        return krl.System(
            {
                "x": {"range": [-3, 0.5], "rate": "v"},
                "v": {"range": [-2, 2], "rate": f"force + {push}"},
            },
            {"force": [-1, 1]},
            "x**2 + 0.05*v**2 + 0.02*force**2",
            sample_time=0.02,
            discount_rate=0.2,
            constraints=[f"x <= {wall}"],
        )

    return make


@pytest.fixture(scope="session")
def controller(docking):
    return krl.solve(docking(), effort=0.5)
