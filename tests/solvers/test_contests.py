"""Contests and the actor-critic, on plants that NumPy simulates and Riccati's equation solves."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit
from numpy.testing import assert_allclose
from scipy.linalg import solve_discrete_are

import kernelrl as krl
from kernelrl.laws.actions import ActionSet
from kernelrl.models.regression.actors import as_scores
from kernelrl.models.regression.ensemble import Rollouts
from kernelrl.solvers.online import contest, portfolio
from kernelrl.solvers.online.actor_critic import ActorCritic
from kernelrl.solvers.online.learner import Learner
from kernelrl.solvers.online.replay import Replay
from kernelrl.solvers.policy_search.evolution import with_gains

A, B, LENGTH = np.array([[1, 0.2], [0, 0.95]]), np.array([[0], [0.3]]), 25
P = solve_discrete_are(A, B, np.eye(2), np.eye(1))
GAIN = np.linalg.solve(1 + B.T @ P @ B, B.T @ P @ A)


class Cart(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, load=0.0):
        self.load = load

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-0.5, 0.5, 2)
        return self.x, {}

    def step(self, u):
        cost, self.x = self.x @ self.x + u @ u, A @ self.x + B @ (u + self.load)
        return self.x, -cost, False, False, {}


def cart(load=0.0):
    return TimeLimit(Cart(load), LENGTH)


def excess_cost(policy):
    ours, best = (krl.evaluate(each, cart(), 20).mean for each in (policy, lambda x: -GAIN @ x))
    return ours / best - 1


@pytest.fixture(scope="module")
def planner():
    rng = np.random.default_rng(0)
    data = krl.collect(cart(), lambda x: (rng.normal(0, 0.3, 1) - x.sum()).clip(-1, 1), 1000)
    return Learner(ActionSet.from_space(Cart.action_space), 0.95, 1.0, rng).model(data, 5)


def feedback(gain, planner):
    """Return the actor u = -gain @ x."""
    whitening = planner.whitening
    offset, slopes = -gain @ whitening.states(np.zeros((1, 2))).T, -gain @ whitening.inverse.T
    return with_gains(planner.ensemble.blank(2), np.hstack([slopes, offset]))


def test_replayed_residuals_give_the_real_steps_of_a_plant_that_the_model_never_saw(planner):
    whitening, ensemble, load = planner.whitening, planner.ensemble.undiscounted(), 0.1
    data = krl.collect(cart(load), lambda x: -0.5 * GAIN @ x, LENGTH)
    samples = whitening.samples(data)
    starts, replayed = Replay(samples, ensemble.models[0], ensemble.rng).draw(64, 3, noise=0.0)
    rollouts = Rollouts(ensemble, starts, replayed=3).restart(starts, replayed=replayed)
    rollouts.run(feedback(0.5 * GAIN, planner), 3)
    rows = np.linalg.norm(starts[:, None] - samples.points, axis=2).argmin(axis=1)
    inside = rows < LENGTH - 2
    ends = whitening.states(rollouts.states[0])
    assert_allclose(ends[inside], data.next_states[rows[inside] + 2], atol=1e-3)
    earned = rollouts.earned[0] * whitening.reward_unit + 3 * whitening.reward_offset
    real = np.convolve(data.rewards, np.ones(3), "valid")
    assert_allclose(earned[inside], real[rows[inside]], atol=5e-3)


@pytest.mark.parametrize(("load", "winner", "disappointing"), [(0.0, 0, False), (0.8, 1, True)])
def test_real_returns_overrule_the_model(planner, load, winner, disappointing):
    """Under a load that the model knows nothing of, a stiffer gain beats the model's optimum."""
    policies = [as_scores(feedback(k * GAIN, planner), planner.whitening) for k in (1, 2.5, 0.05)]
    room = [20 * LENGTH]

    def play(policy, seed, length):
        env, total = Cart(load), 0.0
        state = start = env.reset(seed=seed)[0]
        for _ in range(length):
            state, reward, *_ = env.step(policy(state[None])[0].clip(-1, 1))
            total, room[0] = total + reward, room[0] - 1
        return start[None], np.array([total])

    standings = contest.contest(policies, play, LENGTH, lambda: room[0], planner)
    assert (standings.winner, standings.disappointing[0]) == (winner, disappointing)
    assert room[0] >= 0


def test_the_actor_critic_nears_the_regulator(planner):
    learner = ActorCritic(planner)
    learner.adopt(planner)
    learner.learn(planner.data, 800)
    assert excess_cost(lambda x: learner.scores(x[None])[0].clip(-1, 1)) < 0.1


@pytest.mark.parametrize("copies", [1, 2])
def test_a_run_whose_plans_all_disappoint_still_ends_well_within_its_steps(monkeypatch, copies):
    settled, settle = [], portfolio.Portfolio.settle

    def distrustful(self, standings, planner):
        settle(self, standings._replace(disappointing=standings.disappointing | True), planner)
        settled.append(self.practises)

    monkeypatch.setattr(portfolio.Portfolio, "settle", distrustful)
    monkeypatch.setattr(portfolio, "_LEAST_BUDGET", 0)
    monkeypatch.setattr(portfolio, "_LEAST_SAMPLES", 0)
    env = gym.vector.SyncVectorEnv([cart] * copies) if copies > 1 else cart()
    policy = krl.train(env, 1500 * copies, discount=0.95, effort=0.3)
    assert any(settled)
    assert policy.info["steps"] <= 1500 * copies
    assert excess_cost(policy) < 0.03
