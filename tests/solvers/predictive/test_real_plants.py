"""The observer, dead time, the limits and the statuses, on plants that the tests integrate."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm

import kernelrl as krl

TANK = {"level": {"range": [0, 2], "rate": "(valve - 0.5*level)/10"}}
TASK = {"sample_time": 1, "signals": {"target": [0.5, 1.5]}}
ERROR = "(level - target)**2"


@pytest.fixture(scope="module")
def gauged(drafted):
    """A tank behind a lagging pump, with an unknown leak, a noisy gauge and a late, slow valve."""
    return drafted(
        {
            "flow": {"range": [0, 1.2], "rate": "(valve - flow)/3"},
            "level": {"range": [0, 2], "rate": "(flow - 0.4*level - leak)/10"},
        },
        {"valve": {"range": [0, 1.2], "slew": 0.1, "delay": 3}},
        ERROR,
        unknowns={"leak": [0, 0.2]},
        sensors={"gauge": {"reading": "level", "noise": 0.002}},
        constraints=["level <= 1.53"],
        **TASK,
    )


def pumped(leak):
    return lambda x, u: [(u[0] - x[0]) / 3, (x[0] - 0.4 * x[1] - leak) / 10]


def test_the_observer_is_the_kalman_filter(gauged):
    design, loop = gauged.law.settings.estimator, gauged.start()
    rates = np.array([[0, 0, 0, 0], [0, -1 / 3, 0, 1 / 3], [-0.1, 0.1, -0.04, 0], [0, 0, 0, 0]])
    F, B = np.hsplit(expm(rates)[:3], [3])  # for (leak, flow, level)
    mean, P, truth = design.prior, design.prior_covariance, np.array([0.12, 0.55, 1.0])
    for k in range(30):
        if k:
            mean, truth = F @ mean + 0.55 * B[:, 0], F @ truth + 0.55 * B[:, 0]
            P = F @ P @ F.T + np.diag(design.drift)
        gain = P[2] / (P[2, 2] + 0.002**2)
        mean, P = mean + gain * (truth[2] - mean[2]), P - np.outer(gain, P[2])
        loop.step([truth[2], 1.0], applied=[0.55])
    estimate = [loop.estimate[name] for name in ("leak", "flow", "level")]
    assert_allclose(estimate, mean, atol=1e-5)  # the errors of Runge-Kutta steps
    assert estimate[0] == pytest.approx(0.12, abs=1e-3)


@pytest.mark.parametrize("leak", [0.0, 0.2])
def test_the_limit_holds_and_no_offset_stays_at_either_end_of_an_unknown(gauged, drive, leak):
    noise, held = np.random.default_rng(0).normal(0, 0.002, 200), 0.2 + leak

    def read(x, k):
        return {"gauge": x[1] + noise[k], "target": 1.5}

    states, _, statuses = drive(gauged, pumped(leak), [held, 0.5], read, 200, [held], [3])
    assert states[:, 1].max() <= 1.53 and set(statuses) == {"ok"}
    assert states[-300:, 1].mean() == pytest.approx(1.5, abs=0.005)


@pytest.mark.parametrize(("gain", "load"), [(1.0, -0.15), (1.4, 0.0)])
def test_an_undeclared_load_or_gain_leaves_no_offset_and_is_reported(drafted, drive, gain, load):
    controller = drafted(TANK, {"valve": [0, 1.2]}, ERROR, **TASK)

    def rates(x, u):
        return (gain * u[0] - 0.5 * x + load) / 10

    states, _, statuses = drive(controller, rates, [1.0], lambda x, k: [*x, 1.2], 120, [0.5])
    assert states[-1, 0] == pytest.approx(1.2, abs=1e-4) and statuses[-1] == "outside"


def test_different_delays_only_shift_the_responses(drafted, drive):
    def responses(delays):
        controller = drafted(
            {name: {"range": [-2, 2], "rate": f"(u{name} - {name})/5"} for name in "ab"},
            {
                f"u{name}": {"range": [-2, 2], "delay": d}
                for name, d in zip("ab", delays, strict=True)
            },
            "(a - r)**2 + (b - r)**2 + 0.1*(ua - r)**2 + 0.1*(ub - r)**2",
            sample_time=1,
            signals={"r": [-1, 1]},
        )
        run = drive(
            controller, lambda x, u: (u - x) / 5, [0, 0], lambda x, k: [*x, 1], 30, [0, 0], delays
        )
        return run[0]

    prompt, late = responses([0, 0]), responses([2, 7])
    assert_allclose(late[10:110, 0], prompt[:100, 0], atol=0.01)  # the grids differ
    assert_allclose(late[35:135, 1], prompt[:100, 1], atol=0.01)


def test_the_limit_holds_when_a_measured_load_jumps_at_the_worst_moment(drafted, drive):
    controller = drafted(
        {"level": {"range": [0, 2], "rate": "(valve + rain - 0.8)/10"}},
        {"valve": {"range": [0, 1.2], "slew": 0.1, "delay": 2}},
        "(level - 1.5)**2",
        sample_time=1,
        signals={"rain": [0, 0.4]},
        constraints=["level <= 1.5"],
    )
    for jump in 8, 12, 16, 60:
        rain = [0.0]

        def read(x, k, jump=jump, rain=rain):
            rain[0] = 0.4 * (k > jump)  # it began just after the last reading
            seen, rain[0] = rain[0], 0.4 * (k >= jump)
            return [*x, seen]

        def rates(x, u, rain=rain):
            return [(u[0] + rain[0] - 0.8) / 10]

        levels = drive(controller, rates, [1.0], read, 90, [0.8], [2])[0][:, 0]
        assert levels.max() <= 1.5
    # Three samples pass before the valve answers, and it then takes three more to close enough.
    assert levels[295] == pytest.approx(1.5 - 0.04 * 3 - 0.03 - 0.02 - 0.01, abs=0.02)


def test_a_return_from_manual_is_bumpless_and_nothing_winds_up(gauged):
    loop, x = gauged.start(), np.array([0.3, 0.5])
    for _ in range(300):  # held far from the set-point
        step = loop.step([x[1], 1.5], applied=[0.3])
    assert step.control[0] == pytest.approx(0.4)  # one slew step from what was applied
    assert loop.estimate["leak"] == pytest.approx(0.1, abs=1e-3)


def test_a_missing_reading_is_bridged_for_the_stated_time(gauged, drive):
    bridge = gauged.law.settings.estimator.bridge
    gaps = [{"target": 1.2}, {"gauge": None, "target": 1.2}, [np.nan, 1.2]]

    def read_all(x, k):
        return [x[1], 1.0 if k < 40 else 1.2]

    def read(x, k):
        return gaps[k % 3] if 40 <= k <= 40 + bridge else read_all(x, k)

    states, _, statuses = drive(gauged, pumped(0.1), [0.5, 1.0], read, 50 + bridge, [0.5], [3])
    assert statuses[39:] == ["ok", *["missing"] * bridge, "lost", *["ok"] * 9]
    sighted = drive(gauged, pumped(0.1), [0.5, 1.0], read_all, 50 + bridge, [0.5], [3])[0]
    assert_allclose(states, sighted, atol=0.002)  # the gauge's noise
    loop = gauged.start()
    for _ in range(bridge):
        loop.step([None, 1.0])
    with pytest.warns(krl.InfeasibleWarning, match="missing for longer"):
        loop([None, 1.0])


def test_a_signal_or_an_unknown_beyond_its_range_shows_in_the_status(gauged, drive):
    assert gauged.start().step([1.0, 0.3]).status == "outside"
    states, _, statuses = drive(
        gauged, pumped(0.4), [0.8, 1], lambda x, k: [x[1], 1], 99, [0.8], [3]
    )
    assert statuses[-1] == "outside" and states[-1, 1] == pytest.approx(1.0, abs=0.005)


def test_a_start_beyond_a_limit_is_infeasible_until_the_plant_is_back(gauged, drive):
    states, _, statuses = drive(
        gauged, pumped(0), [0.7, 1.75], lambda x, k: [x[1], 1], 60, [0.7], [3]
    )
    beyond = np.r_[True, states[4:-1:5, 1] > 1.53]
    assert {status for status, out in zip(statuses, beyond, strict=True) if out} == {"infeasible"}
    assert statuses[-1] == "ok"


def test_sensors_that_cannot_reveal_a_limited_state_are_refused():
    system = krl.System(
        {"place": {"range": [-1, 1], "rate": "speed"}, "speed": {"range": [-1, 1], "rate": "u"}},
        {"u": [-1, 1]},
        "speed**2",
        sample_time=0.1,
        sensors={"tachometer": {"reading": "speed"}},
        constraints=["place <= 0.8"],
    )
    with pytest.raises(krl.InputError, match="cannot reveal the state 'place'"):
        krl.solve(system)


def test_a_set_point_that_the_limits_keep_out_of_reach_is_a_problem():
    system = krl.System(
        {"level": {"range": [0, 2], "rate": "(valve + rain - 0.8)/10"}},
        {"valve": {"range": [0, 1.2], "delay": 4}},
        ERROR,
        sample_time=1,
        signals={"target": [1.0, 1.45], "rain": [0, 0.4]},
        constraints=["level <= 1.5"],
    )
    with pytest.warns(krl.ProblemWarning, match="level stays up to"):
        assert krl.solve(system, effort=0.25).info["verdict"] == "poor"
    with pytest.raises(krl.InputError, match=r"\[unknowns\]"):
        krl.solve(system, disturbance={"level": 0.1})
