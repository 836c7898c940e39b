"""Rows become the transitions that the log was built from, however its episodes are marked."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import kernelrl as krl

FLAGS = ["terminated", "truncated"]


def walk(states, **columns):
    return pd.DataFrame({"state": states, "action": 0, "reward": 1.0, **columns})


def pairs(data):
    return list(zip(data.states[:, 0], data.next_states[:, 0], strict=True))


def with_done(frame):
    return frame.assign(done=frame.terminated | frame.truncated).drop(columns=FLAGS)


def in_turns(frame):
    return frame.iloc[frame.groupby("episode").cumcount().argsort(kind="stable")]


@pytest.mark.parametrize("dropped", [[], ["episode"], ["truncated"], ["episode", "truncated"]])
def test_marks(read, log, dropped):
    log.check(read(log.full.drop(columns=dropped)))
    log.check(read(log.closed.drop(columns=dropped)))
    if len(dropped) < 2:
        log.check_steps(read(log.steps.drop(columns=dropped)))


def test_start_flags(read, log):
    steps = log.steps.assign(episode_starts=~log.steps.episode.duplicated())
    log.check_steps(read(steps.drop(columns=["episode", "truncated"])))
    data = read(steps.drop(columns=["episode", *FLAGS]), done="next(episode_starts)")
    assert (data.rows[data.terminated].tolist(), data.reading["time_limit"]) == ([8], 6)


@pytest.mark.parametrize("dropped", [[], ["episode"]])
def test_done_at_the_greatest_length_is_a_time_out(read, log, dropped):
    data = read(with_done(log.full).drop(columns=dropped))
    log.check(data)
    assert data.reading["time_limit"] == 6
    log.check_steps(read(with_done(log.steps).drop(columns=dropped)))
    assert read(with_done(log.full), time_limit=0).terminated.sum() == 4
    assert read(with_done(log.full[6:])).terminated.sum() == 3  # One longest episode is no limit.


def test_done_beside_another_flag(read, log):
    for other in FLAGS:
        log.check(read(with_done(log.full).assign(**{other: log.full[other]})))
    assert not read(log.full.assign(terminated=True, truncated=True), episode="").truncated.any()


def test_single_steps_are_not_time_outs(read):
    assert read(walk([1, 2, 3], done=True)).terminated.all()


def test_flags_on_closing_rows(read, log):
    log.check(read(log.closed.assign(**log.closed[FLAGS].shift().fillna(False))))


def test_interleaved(read, log):
    log.check(read(in_turns(log.closed)))
    log.check(read(in_turns(log.closed.assign(episode=log.closed.episode.map("run {}".format)))))
    log.check(read(in_turns(log.full)), rows=in_turns(log.full))


def test_streams_carry_on_after_a_termination(read):
    frame = walk([1, 11, 2, 12, 5, 13, 6, 14], env_id=[0, 1] * 4, terminal=np.arange(8) == 2)
    assert pairs(read(frame)) == [(1, 2), (2, 2), (11, 12), (12, 13), (13, 14), (5, 6)]


def test_environments_in_turn_without_ids(read, log):
    turns = in_turns(log.full[log.full.episode.isin([0, 2])])
    log.check(read(with_done(turns).drop(columns="episode")), rows=turns)


def test_shuffled_transitions_are_all_kept(read, log):
    shuffled = log.full.sample(frac=1, random_state=0)
    log.check(read(shuffled), rows=shuffled)
    assert_array_equal(read(with_done(shuffled)).terminated, shuffled.terminated)


def test_rows_out_of_order_are_sorted_by_their_step(read, log):
    frame = log.closed.assign(step=log.closed.groupby("episode").cumcount())
    log.check(read(frame.sort_values(["episode", "step"], ascending=[True, False])))
    assert pairs(read(walk([3, 2, 1], time=[30, 20, 10]))) == [(1, 2), (2, 3)]


@pytest.mark.parametrize("next_states", [False, True])
def test_reset_steps_of_vector_environments(read, next_states):
    envs, rows = gym.make_vec("CartPole-v1", 2, vectorization_mode="sync"), []
    before, resetting = envs.reset(seed=0)[0], np.zeros(2, dtype=bool)
    for _ in range(40):
        after, rewards, ends, cuts, _ = envs.step(np.ones(2, dtype=int))
        rows += zip(range(2), before, rewards, after, ends, cuts, resetting, strict=True)
        before, resetting = after, ends | cuts
    frame = pd.DataFrame(rows, columns=["env_id", "obs", "reward", "next_obs", *FLAGS, "idle"])
    data = read(frame.assign(action=1), **{} if next_states else {"next_state": ""})
    real = frame[~frame.idle]
    assert set(real.index[:-2]) <= set(data.rows) <= set(real.index)
    assert_array_equal(data.next_states, np.stack(frame.next_obs[data.rows]))


def test_rows_after_a_termination(read):
    frame = walk([0, 1, 3, np.nan, 0, 1], episode=[0, 0, 0, 0, 1, 1])
    data = read(frame, terminated="next(state) > 2")
    assert pairs(data) == [(0, 1), (1, 3), (0, 1)]
    assert data.reading["unused_rows"]["after_termination"] == 2
    data = read(walk([0, 3, 1, 2]), terminated="not next(state) <= 2")
    assert (data.terminated.tolist(), data.episodes.tolist()) == ([1, 0, 0], [0, 1, 1])


def test_padding_after_a_termination(read):
    frame = walk([0, 1, np.nan, np.nan], episode=0, terminal=[0, 1, 1, np.nan])
    assert pairs(read(frame)) == [(0, 1), (1, 1)]


def test_the_state_after_a_termination_may_be_nan(read, log, write):
    ended, table = log.full.terminated, log.full.copy()
    states, ends = table[["obs_0", "obs_1"]].to_numpy(), table[["next_obs_0", "next_obs_1"]]
    expected = np.where(ended.to_numpy()[:, None], states, ends)
    holed = ends.mask(ended).to_numpy()
    for given in holed, [None if np.isnan(row[0]) else row for row in holed]:
        data = krl.Transitions(states, table.action, table.reward, given, ended)
        assert_array_equal(data.next_states, expected)
    assert np.isnan(holed).any()
    with pytest.raises(krl.InputError, match="next_states holds NaN at row 8"):
        krl.Transitions(states, table.action, table.reward, holed, ended & (table.episode > 1))

    for columns in ["next_obs_0", "next_obs_1"], ["next_obs_1"]:
        table.update(log.full)
        table.loc[ended, columns] = np.nan
        assert_array_equal(read(table).next_states, expected)
    log.closed.loc[log.closed.terminated.shift() == 1, ["obs_0", "obs_1"]] = np.nan
    for closed in log.closed, log.closed.drop(columns="episode"):
        assert_array_equal(read(closed).next_states, expected)
    text = (
        "obs,action,reward,next_obs,terminated\n[1 2],0,1,[3 4],0\n" + "[3 4],1,1,[nan nan],1\n" * 2
    )
    assert_array_equal(read(write(text)).next_states, [[3, 4]] * 3)


def test_a_termination_does_not_read_the_next_episode(read):
    data = read(walk([0, 1, 9, 1], episode=[0, 0, 1, 1]), terminated="next(state) > 2")
    assert not data.terminated.any()


@pytest.mark.parametrize(
    ("late", "fix"),
    [
        ("abs(state) > 2", r"abs\(next\(state\)\) > 2"),
        ("next(state) > 2 or state < 0", r"next\(state\) > 2 or next\(state\) < 0"),
    ],
)
def test_late_termination_is_refused(read, late, fix):
    with pytest.raises(krl.InputError, match=f'one step late. Write "{fix}"'):
        read(walk([0, 1, 3]), terminated=late)


def test_expressions(read):
    frame = walk([0, 1, 3, 7], status=["ok", "ok", "tripped", "ok"], **{"Flow rate": [1, 2, 3, 4]})
    data = read(frame, reward="next(state) - `flow rate`", terminated="next(status) == 'tripped'")
    assert (data.rewards.tolist(), data.terminated.tolist()) == ([0, 1, 4], [0, 1, 0])
    with pytest.raises(krl.InputError, match=r"row 0: the reward .* is NaN or infinite"):
        read(frame, reward="1 / state")
    with pytest.raises(krl.InputError, match="row 1: terminated is 'flow rate', which is neither"):
        read(frame, terminated="flow rate")
    with pytest.raises(krl.InputError, match="row 1: the episode ends here"):
        read(walk([0, 1], terminal=[0, 1]), reward="next(state)")


@pytest.mark.parametrize("last_action", [np.nan, 0])
def test_reward_shift(read, log, last_action):
    late = log.closed.assign(**log.closed[["reward", *FLAGS]].shift()).fillna(
        dict.fromkeys(FLAGS, 0)
    )
    late["action"] = late.action.fillna(last_action)
    log.check(read(late, reward_shift=1))
    log.check(read(late.drop(columns="episode"), reward_shift=1))
    with pytest.raises(krl.InputError, match="--reward-shift"):
        read(late)


def test_an_empty_row_inside_an_episode_is_a_fault(read, log):
    log.closed.loc[2, ["action", "reward"]] = np.nan
    with pytest.raises(krl.InputError, match="row 2, column 'action'"):
        read(log.closed)
    log.full.loc[5, ["action", "reward"]] = np.nan
    with pytest.raises(krl.InputError, match="row 5, column 'action'"):
        read(log.full)


def test_lags(read):
    frame = walk([1, 2, 3, 4, 11, 12, 13, 14], episode=np.repeat([0, 1], 4), action=range(8))
    data = read(frame, lags=2, periodic={"state": 20})
    assert data.states.tolist() == [[3, 2, 1], [13, 12, 11]]
    assert data.next_states.tolist() == [[4, 3, 2], [14, 13, 12]]
    assert data.periods.tolist() == [20, 20, 20]
    data = read(frame, lags={"action": 1})
    assert (data.names, data.next_states[0].tolist()) == (("state", "action_lag1"), [3, 1])


def test_every_row_is_accounted_for(read, log):
    for frame in (log.full, log.closed, log.steps):
        assert read(frame, lags=1).reading["rows"] == len(frame)


def test_unmarked_resets_are_pointed_out(read):
    assert "leaps across its range 2 time(s)" in read(walk([*range(30)] * 3)).reading["notes"][0]


def test_a_next_state_that_is_the_reset(read, tmp_path):
    states = [0, 0.1, 0.2, -3, -2.9, -2.8, 2, 2.1, 2.2, 5]
    frame = walk(states[:-1], next_state=states[1:], truncated=[0, 0, 1] * 3)
    for ends in (
        frame,
        frame.rename(columns={"truncated": "done"}),
        frame.assign(episode=np.arange(9) // 3),
    ):
        data = read(ends)
        assert np.allclose(data.next_states - data.states, 0.1)
        assert (data.truncated.tolist(), data.reading["unused_rows"]["reset"]) == ([0, 1] * 3, 3)
    data = read(frame.rename(columns={"truncated": "terminated"}))
    assert [pair for pair, end in zip(pairs(data), data.terminated, strict=True) if end] == [
        (x, x) for x in states[2::3]
    ]
    assert len(read(frame.assign(state=range(9), next_state=range(1, 10)))) == 9  # Merely cut up
    kept = krl.Transitions(
        frame.state, frame.action, frame.reward, states[1:], None, frame.truncated
    )
    krl.write_transitions(kept, tmp_path / "log.csv")
    assert len(read(tmp_path / "log.csv")) == 9


def test_a_time_limit_ends_episodes_that_no_flag_ends(read, log):
    bare = log.steps.drop(columns=["episode", "truncated"])
    log.check_steps(read(bare, time_limit=6))
    log.check_steps(read(bare.rename(columns={"terminated": "done"}), time_limit=6))
    log.check(read(log.closed.drop(columns=["episode", "truncated"]), time_limit=6))
    data = read(walk([0, 1, 9, 1]), time_limit=2, terminated="next(state) > 5")
    assert (pairs(data), data.terminated.any()) == ([(0, 1), (9, 1)], False)


@pytest.mark.parametrize("blank", [["state"], ["state", "action", "reward", "done"]])
@pytest.mark.parametrize("marks", [{}, {"episode": np.arange(14) // 7}])
def test_a_blank_reading_costs_the_steps_that_need_it(read, blank, marks):
    frame = walk(np.arange(14.0), done=(np.arange(14) % 7 == 6) * 1.0, time=range(14), **marks)
    frame.loc[2, blank] = np.nan
    data = read(frame)
    assert pairs(data) == [(x, x + 1) for x in (0, 3, 4, 5, 7, 8, 9, 10, 11, 12)]
    assert data.reading["unused_rows"]["missing_reading"] == 2
    assert (data.truncated.nonzero()[0].tolist(), data.reading["episodes"]) == ([0, 3, 9], 3)
    assert read(frame, lags=1).states[:3].tolist() == [[4, 3], [5, 4], [8, 7]]


def test_blanks_in_a_record_of_readings(read):
    frame = pd.DataFrame({"y": range(9), "u": 1.0, "power": 2.0, "unused": np.nan})
    frame.loc[2, "u"] = frame.loc[6, "power"] = np.nan
    data = read(frame, state="y", action="u", reward="next(y) - power")
    assert pairs(data) == [(x, x + 1) for x in (0, 1, 3, 4, 5, 7)]


def test_a_blank_next_state(read, log):
    log.full.loc[1, "next_obs_0"] = log.full.loc[2, "obs_0"] = np.nan
    data = read(with_done(log.full).drop(columns="episode"))
    assert_array_equal(data.rewards, log.full.reward.drop([1, 2]))
    assert (data.terminated.sum(), data.truncated[0]) == (2, True)
