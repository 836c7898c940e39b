"""`method=` on tasks whose best policies are known in closed form."""

import json
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import solve_continuous_are, solve_discrete_are
from typer.testing import CliRunner

import kernelrl as krl
from kernelrl.cli import app
from kernelrl.smoothing.kbsf import KBSF
from kernelrl.solvers.optimal_control.laws import LocalLaws
from kernelrl.solvers.optimal_control.multistart import sized_ilqr
from kernelrl.solvers.optimal_control.policy_iteration import policy_iteration
from kernelrl.solvers.optimal_control.problem import Problem

SYSTEMS = Path(__file__).parents[2] / "examples" / "systems"
DISCOUNT, PUSH, PRICE = 0.9, 0.3, 0.2
#: The cost-to-go of `Drift` is RICCATI x², where its limit is not met.
RICCATI = solve_discrete_are(DISCOUNT**0.5, DISCOUNT**0.5 * PUSH, 1, PRICE).item()
GAIN = DISCOUNT * PUSH * RICCATI / (PRICE + DISCOUNT * PUSH**2 * RICCATI)


class Drift(gym.Env):
    """x' = x + PUSH u, at a cost of x² + PRICE u². Discrete actions push by -1, 0 or 1."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def __init__(self, action_space=None):
        self.action_space = action_space or gym.spaces.Box(-1.5, 1.5, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.age = self.np_random.uniform(-1, 1), 0
        return np.array([self.x]), {}

    def step(self, action):
        u = np.ravel(action)[0] - (self.action_space.dtype.kind == "i")
        reward = -(self.x**2) - PRICE * u**2
        self.x, self.age = self.x + PUSH * u, self.age + 1
        return np.array([self.x]), reward, False, self.age == 10, {}


def excess(policy):
    """Return how far a continuous policy's discounted cost is above Riccati's."""
    starts = x = np.linspace(-0.9, 0.9, 20)[:, None]
    cost = 0.0
    for step in range(60):
        u = policy(x)
        cost, x = cost + DISCOUNT**step * np.mean(x**2 + PRICE * u**2), x + PUSH * u
    return cost / (RICCATI * np.mean(starts**2)) - 1


def reloaded(agent, folder):
    agent.save(folder / "agent.krl")
    return krl.load(folder / "agent.krl")


@pytest.mark.parametrize("method", ["kbrl", "KBSF"])
def test_fit_nears_riccati_and_knows_its_value(method, tmp_path):
    """A few levels stand for the continuous action, which costs some per cent."""
    data = krl.collect(Drift(), steps=1200)
    policy = reloaded(krl.fit(data, DISCOUNT, method=method), tmp_path)
    assert policy.info["method"] == method.lower() and policy.info["improves_on_log"]
    assert 0 <= excess(policy) < 0.1
    assert policy.value([0.8]) == pytest.approx(-RICCATI * 0.8**2, rel=0.2)
    assert policy.actions[policy.q_values([0.8]).argmax()] < 0


def test_fit_keeps_rules_labels_and_given_representatives():
    raw = krl.collect(Drift(gym.spaces.Discrete(3)), steps=900)
    words = np.array(["left", "stay", "right"])[raw.actions]
    rest = raw.rewards, raw.next_states, raw.terminated, raw.truncated
    data = krl.Transitions(raw.states, words, *rest, names=["x"], forbid={"left": "x > 0.9"})
    grid = np.linspace(-1.5, 1.5, 31)[:, None]
    with warnings.catch_warnings(action="ignore"):  # The rule traps the policy, as it may say.
        policy = krl.fit(data, DISCOUNT, method="kbsf", representatives=grid)
    assert policy([[-0.6], [0.0], [0.6], [1.0]]).tolist() == ["right", "stay", "left", "stay"]
    assert policy.info["settings"]["representatives"] == len(grid)


def test_fit_says_when_the_log_cannot_support_the_policy():
    with pytest.warns(krl.ProblemWarning, match="could not be checked"):
        policy = krl.fit(krl.collect(Drift(), steps=60), DISCOUNT, method="kbrl")
    assert not policy.info["improves_on_log"]


@pytest.mark.parametrize(("method", "margin"), [("ikbsf", 0.1), ("ctgp", 0.02)])
def test_train_nears_riccati_and_resumes(method, margin, tmp_path):
    first = reloaded(krl.train(Drift(), 400, DISCOUNT, method=method, effort=0.25), tmp_path)
    policy = krl.train(Drift(), 400, method=method, resume=first, effort=0.5)
    assert (policy.info["method"], policy.info["steps"]) == (method, 800)
    assert 0 <= excess(policy) < margin


def test_ikbsf_folds_each_step_once_between_its_rounds(monkeypatch):
    """Copies of a task interleave their steps, so the new ones are not the last rows."""
    folded, fold = [], KBSF.partial_fit

    def spy(estimator, data):
        fresh = not hasattr(estimator, "basis_")
        folded.extend([] if fresh else data.states[:, 0])
        return fold(estimator, data)

    monkeypatch.setattr(KBSF, "partial_fit", spy)
    env = gym.vector.SyncVectorEnv([lambda: Drift(gym.spaces.MultiDiscrete([3, 2]))] * 3)
    policy = krl.train(env, 600, DISCOUNT, method="ikbsf", effort=0.1)
    assert len(set(folded)) > 20 and set(folded) <= set(policy.experience.states[:, 0])
    assert len(folded) < 600 / 2
    assert_array_equal(policy([[-0.7], [0.7]])[:, 0], [2, 0])


def test_ctgp_learns_behind_the_barrier():
    """The best resting place, 0, is beyond the limit, and the baseline stays far from both."""

    class Above(Drift):
        def reset(self, **options):
            self.x = 1 + abs(super().reset(**options)[0][0]) / 2
            return np.array([self.x]), {}

    def baseline(x):
        return np.clip(1.2 - x, -1, 1)

    limits = {"names": ["x"], "constraints": ["x >= 0.5"], "baseline": baseline}
    policy = krl.train(Above(), 600, DISCOUNT, method="ctgp", effort=0.5, **limits)
    run = krl.collect(Above(), policy, steps=100)
    assert min(policy.experience.next_states.min(), run.next_states.min()) >= 0.5
    assert run.next_states[run.truncated].max() < 0.6


@pytest.mark.parametrize("method", ["ctgp", "ctkf", "gptd", "dtkf"])
def test_solve_finds_a_nonlinear_closed_form(method, tmp_path):
    """For x' = -x³ + u at a cost of x² + u², Hamilton-Jacobi gives u = x³ - x √(1 + x⁴)."""
    states = {"x": {"range": [-2, 2], "rate": "-x**3 + u"}}
    system = krl.System(states, {"u": (-5, 5)}, "x**2 + u**2", sample_time=0.02)
    controller = reloaded(krl.solve(system, method=method, effort=0.25), tmp_path)
    x = np.array([[-1.5], [-0.8], [0.4], [1.2]])
    assert_allclose(controller(x), x**3 - x * np.sqrt(1 + x**4), atol=0.05)  # the LQR's is -x
    assert controller.info["method"] == method and not controller.info["problems"]
    assert min(controller.info["rounds"][1:]) < controller.info["rounds"][0]


@pytest.mark.parametrize("method", ["ctgp", "gptd"])
def test_solve_allows_for_noise_that_grows_with_the_state(method):
    """dx = u dt + σ x dw costs what x' = σ² x / 2 + u does. The first policy is not that LQR."""
    states = {"x": {"range": [-2, 2], "rate": "u", "noise": "x / 2"}}
    system = krl.System(
        states, {"u": (-20, 20)}, "x**2 + u**2", sample_time=0.01, discount_rate=0.2
    )
    gain, x = solve_continuous_are(1 / 8 - 0.1, 1, 1, 1).item(), np.array([[0.5], [-1]])
    problem = Problem(krl.SafetyFilter(system), np.random.default_rng(0))
    ilqr, lqr = sized_ilqr(problem, [problem.regulator]), problem.regulator.parts
    hasty = LocalLaws(system, *lqr._replace(gains=np.full((1, 1, 1), -3.0)))
    problem.regulator = LocalLaws(system, *lqr._replace(hessians=0 * lqr.hessians))  # no prior
    laws = policy_iteration(method, ilqr, [hasty], effort=0.25).laws
    assert_allclose(laws(x), -gain * x, rtol=0.01)  # sampling lowers it by 0.5%


def test_the_command_line_takes_a_method(tmp_path):
    output = str(tmp_path / "dock.krl")
    line = ["solve", str(SYSTEMS / "docking.toml"), "--method", "ctkf", "--effort", "0.25"]
    done = CliRunner().invoke(app, [*line, "-o", output, "--json"])
    result = json.loads(done.stdout)
    assert done.exit_code == 0
    assert (result["method"], result["violating_runs"]) == ("ctkf", 0) and result["gap"] < 0.05


@pytest.mark.parametrize(
    ("entry", "source", "method", "message"),
    [
        ("fit", "unread.csv", "kbfs", "Did you mean 'kbsf'"),
        ("fit", "unread.csv", "ikbsf", "a simulator, through train"),
        ("train", "CartPole-v1", "kbrl", "a log, through fit"),
        ("train", "CartPole-v1", 3, "Unknown method 3"),
        ("train", "Taxi-v4", "ikbsf", "needs a distance"),
        ("solve", SYSTEMS / "plants" / "reactor.toml", "ctgp", "unlike the default"),
    ],
)
def test_a_method_that_cannot_serve_is_refused(entry, source, method, message):
    with pytest.raises(krl.InputError, match=message):
        getattr(krl, entry)(source, method=method)
