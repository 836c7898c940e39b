"""Columns get their roles by name, and what cannot be decided is asked for."""

import json
import math

import numpy as np
import pandas as pd
import pytest

import kernelrl as krl


def table(header):
    names = header.split()
    return pd.DataFrame(np.arange(3.0)[:, None] + 10 * np.arange(len(names)), columns=names)


@pytest.mark.parametrize(
    ("header", "state", "next_state", "action"),
    [
        ("obs prev_actions actions action_prob rewards new_obs", "obs", "new_obs", "actions"),
        ("obs10 obs2 obs_time act rew", "obs2 obs10", "", "act"),
        (
            "State_X State_V Action_A Action_B action_logp Reward",
            "State_X State_V",
            "",
            "Action_A Action_B",
        ),
        ("x v action reward v_next x_next", "x v", "x_next v_next", "action"),
        ("state_x action reward next_x", "state_x", "next_x", "action"),
        ("observation action reward nextState", "observation", "nextState", "action"),
        ("state state_next state_in_0 action reward", "state", "state_next", "action"),
        ("s0 s1 a r s0' s1'", "s0 s1", "s0' s1'", "a"),
        ("obs_t action_t reward_t obs_tp1", "obs_t", "obs_tp1", "action_t"),
    ],
)
def test_usual_names(read, header, state, next_state, action):
    options = read(table(header)).reading["options"]
    found = [" ".join(options[role]) for role in ("state", "next_state", "action")]
    assert found == [state, next_state, action]


@pytest.mark.parametrize(
    ("header", "options", "message"),
    [
        ("x v action reward", {}, "(?s)--state x,v.*Columns: x, v, action, reward"),
        ("state u", {}, "--action COLUMN"),
        ("state obs action reward", {}, "could be state or obs.*--state"),
        ("x v next_x action reward", {"state": "x,v"}, "but not of v"),
        ("speed action reward", {"state": "sped"}, "Did you mean 'speed'"),
        ("state action reward", {"reward": "2 * stat"}, "Did you mean 'state'"),
        ("state action reward", {"reward": "1 + 'a'"}, "text can only be compared"),
        ("state action reward", {"rewards": "r"}, "Did you mean 'reward'"),
        ("state action reward", {"state": "action", "action": "action"}, "both state and action"),
        ("state action reward", {"lags": -1}, "lags must be"),
        ("state action reward", {"lags": 5}, "no transition is left"),
        ("state action reward", {"max_gap": 2}, "needs a clock"),
        ("state action reward", {"periodic": "angle"}, "not in the state"),
        ("state action reward", {"forbid": "state > 1"}, "ACTION: CONDITION"),
        ("state action reward", {"forbid": {3: "state > 1"}}, "never takes.*10, 11"),
        ("state action reward", {"forbid": {10: "reward > 1"}}, "'reward' is unknown"),
        ("state action reward", {"forbid": {10: "true", 11: "state > 0"}}, "no action.*row 1"),
    ],
)
def test_refusals(read, header, options, message):
    with pytest.raises(krl.InputError, match=message):
        read(table(header), **options)


def test_names_follow_the_options_and_exact_spelling_wins(read):
    data = read(table("Cart_Pos T t u"), state=["cart pos", "T"], action="U", reward=1)
    assert (data.names, data.states[0].tolist()) == (("cart pos", "T"), [0, 10])


def test_action_shapes(read):
    frame = table("state u w reward") + 0.5
    assert read(frame, action="u").actions.shape == (2,)
    assert read(frame, action="u", vector_action=True).actions.shape == (2, 1)
    assert read(frame, action="u,w").actions.tolist() == [[10.5, 20.5], [11.5, 21.5]]


def test_angles(read):
    frame = table("x theta action reward")
    assert read(frame, state="x,theta", periodic=["theta"]).periods.tolist() == [0, 2 * math.pi]
    assert read(frame, state="x,theta", periodic="X=2*pi,theta=360").periods[1] == 360
    with pytest.raises(krl.InputError, match="theta=360"):
        read(frame * 90, state="x,theta", periodic="theta")


def test_rules_use_the_users_values_and_names(read):
    log = {"obs": [[0, 1], [2, 3], [4, 5]], "action": ["heat", "idle", "idle"], "reward": [1] * 3}
    data = read(log, names="temp,flow", forbid=["heat: TEMP > 1", "heat: flow < 0"])
    assert data.forbid == {"heat": "(temp > 1) or (flow < 0)"}
    log["action"] = [[0, 1], [1, 1], [0, 0]]
    assert read(log, forbid={(0, 1): "obs[0] > 1"}).forbid == {(0, 1): "obs_0 > 1"}


def test_a_reading_serves_for_the_next_log(read, log):
    options = {"state": "x,v", "action": "u", "reward": "-next(x)", "lags": 1, "periodic": "x"}
    first = read(table("x v u"), **options, forbid={21: "x > 5"})
    reading = json.loads(json.dumps(first.reading, allow_nan=False))
    again = read(table("x v u")[["u", "v", "x"]], like=reading)
    assert (again.names, again.states.tolist()) == (first.names, first.states.tolist())
    assert again.forbid == first.forbid
    assert read(table("x v u") + 0.5, like=reading).forbid == {}
    assert read(log.full, like=reading).states.shape[1] == 4


def test_the_reading_is_printed(log, capsys):
    krl.read_transitions(log.full.assign(extra=1))
    text = capsys.readouterr().err
    assert "19 transitions in 4 episode(s)" in text
    assert "ignored     extra" in text
    assert f"{log.full.obs_0[0]:.4g}" in text
