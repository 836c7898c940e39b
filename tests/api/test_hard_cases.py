"""Tasks that mislead a smooth model. Oracles: exact values of finite MDPs, and expectations."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import kernelrl as krl

DISCOUNT = 0.95


def exact_value(env, policy=None):
    """The start's value in a toy-text environment, under a policy or at best."""
    table, values = env.unwrapped.P, np.zeros(env.observation_space.n)
    choices = policy and [policy(state) for state in table]

    def worth(outcomes):
        return sum(p * (pay + DISCOUNT * values[to] * (not end)) for p, to, pay, end in outcomes)

    for _ in range(300):
        q = np.array([list(map(worth, actions.values())) for actions in table.values()])
        values = q[np.arange(len(q)), choices] if policy else q.max(axis=1)
    return values[env.reset(seed=0)[0]]


@pytest.mark.parametrize("slippery", [True, False])
def test_a_few_repeating_states_are_solved_as_a_table(slippery):
    env = gym.make("FrozenLake-v1", is_slippery=slippery)
    fitted = krl.fit(krl.collect(env, steps=40_000), DISCOUNT)
    for policy in fitted, krl.train(env, 10_000, DISCOUNT):
        assert exact_value(env, policy) > 0.85 * exact_value(env)
    estimate = krl.estimate(fitted, krl.collect(env, steps=40_000, seed=1))
    assert not estimate.in_sample
    assert estimate.interval[0] < exact_value(env, fitted) < estimate.interval[1]


def bandit(n, rng):
    states = rng.normal(size=(n + 1, 2))
    return states[:-1], rng.integers(2, size=n), states[1:]


def test_a_rare_large_loss_is_no_outlier():
    rng = np.random.default_rng(0)
    states, bets, after = bandit(10_000, rng)
    rewards = bets * np.where(rng.random(10_000) < 0.02, -200, 1)  # a bet loses 3 on average
    assert krl.fit(krl.Transitions(states, bets, rewards, after), 0.9)(states).mean() < 0.1


def test_one_lucky_try_is_no_evidence():
    states, actions, after = bandit(1000, np.random.default_rng(0))
    actions[500] = 2
    assert (krl.fit(krl.Transitions(states, actions, actions, after), 0.9)(states) == 1).all()


def test_a_table_is_explained_by_the_rows_of_that_state():
    rng = np.random.default_rng(0)
    states, actions = rng.integers(6, size=(2, 1000)), rng.integers(3, size=1000)
    policy = krl.fit(krl.Transitions(states[0], actions, actions == states[0] % 3, states[1]), 0.5)
    for state in range(6):
        [witness] = policy.explain([state]).witnesses
        row = int(witness.source.removeprefix("row "))
        assert (states[0, row], actions[row]) == (state, state % 3)


def test_labelled_states_go_by_their_labels():
    states, actions, after = bandit(400, np.random.default_rng(0))
    now, later = (pd.DataFrame(rows, columns=["temp", "hum"]) for rows in (states, after))
    data = krl.Transitions(now, actions, actions * now.temp, later[["hum", "temp"]])
    assert (data.next_states == after).all()
    policy = krl.fit(data, 0.5)
    assert (policy(now[["hum", "temp"]]) == policy(states)).all()
    assert policy(pd.Series({"hum": -2.0, "temp": 1.0})) == policy({"temp": 1, "hum": -2}) == 1
    with pytest.raises(krl.InputError, match=r"lacks \['hum'\]"):
        policy(now.rename(columns={"hum": "humid"}))
