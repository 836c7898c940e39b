"""Against the real stable-baselines3, which `make test-sb3` installs along with PyTorch."""

import gymnasium as gym
import pytest

import kernelrl as krl

sb3 = pytest.importorskip("stable_baselines3")


@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1"])
def test_evaluate_policy_scores_a_policy_as_evaluate_does(task):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    policy = krl.train(task, 600)
    theirs, _ = evaluate_policy(policy, make_vec_env(task, seed=3), n_eval_episodes=3)
    assert theirs == pytest.approx(krl.evaluate(policy, task, 3, seed=3).mean, rel=1e-5)


def test_their_agents_can_be_recorded():
    agent = sb3.PPO("MlpPolicy", gym.make("CartPole-v1"), seed=0)
    data = krl.collect("CartPole-v1", agent, steps=50)
    assert data.actions.tolist() == agent.predict(data.states, deterministic=True)[0].tolist()
