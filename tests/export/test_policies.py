"""Exported policies against the Python policies, which share none of their code."""

import math
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import kernelrl as krl
from kernelrl.compute.jit import scalar
from kernelrl.export.source import Source
from kernelrl.expressions import FUNCTIONS
from kernelrl.kernels import Exponential, Gaussian, Kernel, Matern52
from kernelrl.laws.actions import ActionSet, Component
from kernelrl.laws.evidence import Evidence
from kernelrl.laws.network import Network
from kernelrl.laws.smoother import Projection, Smoother

OK, NOT_FINITE, ALL_FORBIDDEN = 0, 2, 3
THREE = ActionSet.listing(np.array([-5, 0, 7]))


class Rational(Kernel):
    @staticmethod
    @scalar
    def formula(q):
        return 1.0 / (1.0 + q), -0.25 * math.sqrt(q)


def made_up(action_set=THREE, kernel=Gaussian, neighbors=None, size=150, **fields):
    """Return a random policy on a position, an angle and a pressure, each in its own units."""
    rng = np.random.default_rng(0)
    states = rng.normal(size=(size, 3)) * [1, 3, 400] + [0, 0, 9000]
    matrix = rng.normal(size=(4, 4)) / np.array([[1], [1], [400], [1]])
    projection = Projection(np.array([0, 2 * np.pi, 0]), np.array([0, 0, 9000.0, 0]), matrix)
    table, *terms = (rng.normal(size=(rows, action_set.width)) for rows in (size, 4, 10))
    linear, quadratic = 0.1 * terms[0], 0.002 * terms[1]
    scores = Smoother(kernel, projection, projection(states), table, linear, neighbors, quadratic)
    marks = 1 + sum(len(component.values) for component in action_set.components)
    critic = Smoother(Gaussian, projection, scores.centres, rng.normal(size=(size, marks)))
    return krl.Policy(
        scores=(scores,),
        critic=critic,
        action_set=action_set,
        evidence=Evidence(states, projection),
        discount=0.9,
        **{"names": ("x", "angle", "pressure"), "action_names": ("u",), **fields},
    )


def corridor(actions=(-1, 1), count=600):
    """Return random steps in a square, whose reward is highest near its middle."""
    rng = np.random.default_rng(0)
    states, picks = rng.uniform(-1, 1, (count, 2)), rng.integers(2, size=count)
    following = states + 0.1 * (2 * picks[:, None] - 1) * [1, 0.3]
    rewards = -(following**2).sum(axis=1)
    return krl.Transitions(states, np.array(actions)[picks], rewards, following)


@pytest.mark.parametrize(
    ("kernel", "neighbors"), [(Gaussian, None), (Matern52, 6), (Exponential, 1), (Rational, None)]
)
def test_every_kernel_agrees(kernel, neighbors, tmp_path, run_c, near_and_far):
    box = ActionSet.from_space(spaces.Box(-30, 50, (2,), np.float64))
    policy = made_up(box, kernel, neighbors)
    states = near_and_far(policy.evidence.states)
    actions, statuses, _ = run_c(policy.export(tmp_path / "p.c"), states)
    assert_allclose(actions, policy(states), rtol=0, atol=1e-6)
    assert (statuses == OK).all()
    assert 0.3 < np.mean((actions > -30) & (actions < 50)) < 1  # limits are met, but not always


@pytest.mark.parametrize(
    "action_set",
    [
        ActionSet.from_space(spaces.MultiDiscrete([3, 4], start=[-1, 10])),
        ActionSet.from_space(spaces.Box(-900, 900, (1,), np.float32)),
        ActionSet.from_space(spaces.Box(-3, 3, (1,), np.float16)),
        ActionSet.from_space(spaces.Box(np.array([[-9, 2]]), np.array([[40, 2]]), dtype=np.int32)),
        ActionSet.listing(np.array([[0.1, 2], [0.3, 2], [0.3, -1]])),
        ActionSet((Component(np.array([0.5, 2.5])), Component.between(0, 9, 5)), (2,), "<f8"),
    ],
    ids=["components", "float32", "float16", "rounded", "vectors", "mixed"],
)
def test_every_kind_of_action_agrees(action_set, tmp_path, run_c, near_and_far):
    policy = made_up(action_set, size=30)
    states = near_and_far(policy.evidence.states)
    actions, _, _ = run_c(policy.export(tmp_path / "p.c"), states)
    assert_allclose(actions, policy(states).reshape(len(states), -1), rtol=0, atol=1e-9)


@pytest.mark.parametrize("method", ["KBRL", "KBSF"])
def test_estimators_agree_and_text_becomes_indices(method, tmp_path, run_c, near_and_far):
    data, kernel = corridor(("left", "right")), Gaussian(0.2)
    grid = np.indices((9, 9)).reshape(2, -1).T / 4 - 1
    shared = {"kernel": kernel, "discount": 0.9}
    sparse = {"representatives": grid, "representative_kernel": kernel, "neighbors": (5, 3)}
    estimator = krl.KBRL(**shared) if method == "KBRL" else krl.KBSF(**shared, **sparse)
    policy = estimator.fit(data).policy_
    states = near_and_far(data.states)
    written = policy.export(tmp_path / "p.c")
    indices = run_c(written, states)[0][:, 0].astype(int)
    clear = np.ptp(policy.q_values(states), axis=1) > 1e-9
    assert clear.mean() > 0.95
    assert_array_equal(policy.actions[indices][clear], policy(states)[clear])
    assert '_LABELS {"left", "right"}' in written.header.read_text()


def test_equally_near_centres_are_chosen_as_in_python(tmp_path, run_c):
    grid = np.indices((7, 7, 7)).reshape(3, -1).T.astype(float)
    centres = np.vstack([grid, grid[::3]])
    table = np.random.default_rng(0).uniform(-1, 1, (len(centres), 1))
    box = ActionSet.from_space(spaces.Box(-1, 1, (1,), np.float64))
    policy = replace(made_up(box), scores=(Smoother.of(Gaussian(1.0), centres, table, 3),))
    states = np.vstack([grid, grid + 0.5, grid * 1e30, grid * -1e300])
    actions, _, _ = run_c(policy.export(tmp_path / "p.c"), states)
    assert_allclose(actions, policy(states), rtol=0, atol=1e-12)


def test_single_precision_agrees_to_its_rounding(tmp_path, cc, run_c, near_and_far):
    policy = made_up(ActionSet.from_space(spaces.Box(-1, 1, (1,))), Matern52)
    states = near_and_far(policy.evidence.states, farthest=0.5).astype(np.float32).astype(float)
    written = policy.export(tmp_path / "p.c", precision="single")
    actions, statuses, _ = run_c(written, np.vstack([states, [[3e38, -3e38, 3e38]]]))
    assert_allclose(actions[:-1], policy(states), rtol=0, atol=1e-4)
    assert (statuses == OK).all() and abs(actions[-1, 0]) <= 1
    cc("-Wdouble-promotion -Wfloat-conversion -fsyntax-only", written.source)


def test_rules_mean_what_they_do_in_numpy(tmp_path, run_c):
    calls = [f"{f}({', '.join(['x', 'sqrt(angle)', '1'][:n])})" for f, n in FUNCTIONS.items()]
    operators = [f"(x {o} angle)" for o in [*"+-*/%<>", "**", "<=", ">=", "==", "!=", "and", "or"]]
    formulas = [*calls, *operators, "-x", "+x", "(not x)", "min(log(x), 1)", "- -pi", "x / 3"]
    rules = [f"{f} {test}" for f in formulas for test in (">= 0.5", "* 0", "== -1")]
    grid = np.indices((13, 13, 1)).reshape(3, -1).T / 2 - 3
    # The last entry of the state picks the one rule that is in force.
    forbid = tuple((0, f"where(pressure == {i}, {rule}, 0)") for i, rule in enumerate(rules))
    states = np.vstack([grid * [1, 1, 0] + [0, 0, i] for i in range(len(rules))])
    policy = made_up(ActionSet.listing(np.array([4])), size=3, forbid=forbid)
    actions, statuses, _ = run_c(policy.export(tmp_path / "p.c"), states, flags="-O0")
    forbidden = policy.rules.mask(states)[:, 0]
    assert_array_equal(statuses, np.where(forbidden, ALL_FORBIDDEN, OK))
    assert_array_equal(actions[:, 0], np.where(forbidden, np.nan, 4))


@pytest.mark.parametrize("precision", ["double", "single"])
def test_forbidden_actions_and_invalid_states(precision, tmp_path, run_c, near_and_far):
    policy = made_up(forbid=((0, "x > 0.1"), (2, "pressure < 9000")))
    states = near_and_far(policy.evidence.states, 2000, 0.5).astype(np.float32).astype(float)
    states[0, 0] = np.float32(0.1)  # just above the double 0.1
    invalid = np.array([[np.nan, 0, 0], [0, np.inf, 0], [0, 0, -np.inf]])
    written = policy.export(tmp_path / "p.c", precision=precision)
    actions, statuses, _ = run_c(written, np.vstack([states, invalid]))
    assert_array_equal(actions[:-3, 0], policy(states))
    assert (statuses[-3:] == NOT_FINITE).all() and np.isnan(actions[-3:]).all()


def test_names_stay_text(tmp_path, cc):
    names = ("*/ int x = ; /*", 'a\\\n#error "??/\n$body $name', "θ\u202e\x00")
    labels = ['"}; oops', "%s\\", "é??/0"]
    policy = made_up(
        ActionSet.listing(np.array(labels)),
        names=names,
        action_names=("int x",),
        forbid=((0, f"`{names[0]}` > 1"),),
    )
    written = policy.export(tmp_path / "2 fast-one.c")
    assert written.function == "policy_2_fast_one_act"
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "2 fast-one.h"\n'
        "static const char *labels[] = POLICY_2_FAST_ONE_ACTION_INT_X_LABELS;\n"
        "int main(void) { for (int i = 0; i < 3; i++) puts(labels[i]); return 0; }\n"
    )
    cc("-O0", tmp_path / "main.c", written.source, "-lm", "-o", tmp_path / "main")
    assert subprocess.check_output([tmp_path / "main"]).decode().splitlines() == labels
    assert written.source.read_text().isascii() and written.header.read_text().isascii()


def test_two_exports_link_together_and_alike_names_differ(tmp_path, cc):
    policy = made_up(size=5, names=("a b", "a_b", "A-B"))
    sources = [policy.export(tmp_path / name).source for name in ("left.c", "right.c")]
    cc("-O0 -DLEFT_SELF_TEST_MAIN -DRIGHT_SELF_TEST", *sources, "-lm", "-o", tmp_path / "both")
    assert subprocess.check_output([tmp_path / "both"]) == b"0 of 50 test vectors failed\n"


@pytest.mark.parametrize("stem", ["x", "R", "test", "real", "int"])
def test_any_name_compiles_beside_the_systems_headers(stem, tmp_path, cc):
    written = made_up(size=2).export(tmp_path / f"{stem}.c")
    includes = "".join(f"#include <{name}.h>\n" for name in ("stdio", "stdlib", "unistd", stem))
    (tmp_path / "main.c").write_text(includes)
    cc(f"-std=gnu99 -fsyntax-only -I{tmp_path}", tmp_path / "main.c", written.source)


def test_a_private_name_is_never_a_public_one():
    assert not Source().function("euler_step", "void $name(void) {}").endswith("_step")


def test_where_double_has_four_bytes_it_agrees_or_does_not_compile(tmp_path, cc):
    """Also where NAN is no constant, as in some versions of Microsoft's library."""
    (tmp_path / "main.c").write_text(
        "#include <math.h>\n#include <stdint.h>\n#include <stdio.h>\n#define double float\n"
        'float zero;\n#undef NAN\n#define NAN (zero / zero)\n#include "p.c"\n'
    )

    def run(policy, precision):
        policy.export(tmp_path / "p.c", precision=precision)
        cc("-O0 -DP_SELF_TEST_MAIN", tmp_path / "main.c", "-lm", "-o", tmp_path / "p")
        return subprocess.check_output([tmp_path / "p"])

    assert run(made_up(), "single") == b"0 of 50 test vectors failed\n"
    for policy, precision in (made_up(), "double"), (made_up(forbid=((0, "x > 0.1"),)), "single"):
        with pytest.raises(AssertionError, match="needs_a_double_of_8_bytes"):
            run(policy, precision)


def test_the_self_test_notices_damage(tmp_path, cc):
    source = made_up().export(tmp_path / "p.c").source
    source.write_text(source.read_text().replace("scores[i] > scores", "scores[i] < scores"))
    cc("-O0 -DP_SELF_TEST_MAIN", source, "-lm", "-o", tmp_path / "p")
    assert subprocess.run([tmp_path / "p"], capture_output=True).returncode == 1


@pytest.mark.parametrize("level", ["-Os", "-O2"])
def test_the_stated_size_bounds_the_object(level, tmp_path, compiled_size):
    for policy in made_up(size=2), made_up(neighbors=4, forbid=((0, "x % 2 > sin(angle)"),)):
        written = policy.export(tmp_path / "p.c")
        assert written.bytes - 3000 < compiled_size(written, level) <= written.bytes


def test_shrinking_meets_the_budget_and_reports_its_cost(tmp_path, run_c, compiled_size):
    data = corridor(count=1500)
    policy = krl.KBRL(kernel=Gaussian(0.15), discount=0.9).fit(data).policy_
    policy = replace(policy, forbid=((0, f"{policy.names[1]} > 0.8"),))
    written = policy.export(tmp_path / "p.c", max_bytes=3500)
    assert compiled_size(written, "-O2") <= written.bytes <= 3500
    states = np.random.default_rng(5).uniform(-1, 1, (4000, 2))
    actions = run_c(written, states)[0][:, 0]
    assert_array_equal(actions, written.exported(states))
    assert (actions[states[:, 1] > 0.8] == 1).all()
    agreement = np.mean(actions == policy(states))
    assert agreement > 0.96 and written.shrinking.agreement == pytest.approx(agreement, abs=0.01)
    q_values = policy.q_values(states)
    regret = q_values.max(axis=1) - np.where(actions > 0, q_values[:, 1], q_values[:, 0])
    assert written.shrinking.value_lost == pytest.approx(regret.mean() / (1 - 0.9), rel=0.5)
    written.exported.save(tmp_path / "small.krl")
    kept = krl.load(tmp_path / "small.krl")
    assert np.abs(kept.value(states) - policy.value(states)).mean() < 0.1  # values span 4


def test_shrinking_does_no_more_than_it_must(tmp_path):
    policy = made_up(ActionSet.from_space(spaces.Box(-1, 1, (1,))))
    whole = policy.export(tmp_path / "p.c").bytes
    assert policy.export(tmp_path / "p.c", max_bytes=whole).shrinking is None
    rounded = policy.export(tmp_path / "p.c", max_bytes=whole - 1).shrinking
    assert rounded.centres == (150, 150) and rounded.agreement == 1


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("p.h", {}, "must end in .c"),
        ('p".c', {}, "could not include"),
        ("math.c", {}, "hide the C library's math.h"),
        ("Features.c", {}, "hide the C library's features.h"),
        ("absent/p.c", {}, "Cannot write"),
        ("p.c", {"precision": "half"}, "'double' or 'single'"),
        ("p.c", {"max_bytes": 0}, "max_bytes must be"),
        ("p.c", {"max_bytes": 300}, "takes [0-9,]+ bytes"),
    ],
)
def test_bad_requests_write_nothing(name, options, message, tmp_path):
    with pytest.raises(krl.InputError, match=message):
        made_up().export(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_actions_that_floats_cannot_hold_are_refused(tmp_path):
    policy = made_up(ActionSet.listing(np.array([1, 2**24 + 1])))
    with pytest.raises(krl.InputError, match="too large to be exact"):
        policy.export(tmp_path / "p.c", precision="single")


def test_flags_that_would_hide_nan_are_refused(tmp_path, cc):
    source = made_up(size=2).export(tmp_path / "p.c").source
    with pytest.raises(AssertionError, match="without -ffast-math"):
        cc("-ffast-math -fsyntax-only", source)


@pytest.mark.parametrize(("precision", "tolerance"), [("double", 1e-9), ("single", 2e-3)])
def test_a_network_is_saved_and_exported(run_c, tmp_path, precision, tolerance):
    policy = made_up(ActionSet.from_space(spaces.Box(-1, 1, (2,), np.float64)))
    rng = np.random.default_rng(0)
    network = Network(*(0.2 * rng.normal(size=shape) for shape in [(5, 8), (9, 8), (13, 2)]))
    deep = replace(policy, scores=(replace(policy.scores[0], network=network),))
    deep.save(tmp_path / "p.krl")
    written = krl.load(tmp_path / "p.krl").export(tmp_path / "p.c", precision=precision)
    states = policy.evidence.states
    assert np.abs(deep(states) - policy(states)).mean() > 0.05
    assert_allclose(run_c(written, states)[0], deep(states), atol=tolerance)
