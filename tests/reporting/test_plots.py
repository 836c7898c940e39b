"""Oracles: the policy called directly at each pixel's state, and the stopping distance v² / 2."""

import io

import numpy as np
import pytest
from matplotlib import rc_context
from numpy.testing import assert_allclose

import kernelrl as krl


def pixels(ax):
    """Return the centres x and y of a map's pixels, and their values."""
    image = ax.images[0]
    values, (left, right, bottom, top) = image.get_array(), image.get_extent()
    shares = (np.arange(len(values)) + 0.5) / len(values)
    x, y = np.meshgrid(left + (right - left) * shares, bottom + (top - bottom) * shares)
    return x.ravel(), y.ravel(), values.filled(np.nan).ravel()


@pytest.mark.parametrize("quantity", ["value", "support"])
def test_a_map_shows_the_chosen_slice(quantity, walk, smoothed, ax):
    policy = smoothed(walk(3, names=["a", "b", "c"]))
    assert getattr(krl.plots, quantity)(policy, ax, x="c", y="a", at={"b": 0.4}) is ax
    c, a, values = pixels(ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("c", "a")
    states = np.column_stack([a, np.full_like(a, 0.4), c])
    assert_allclose(values, getattr(policy, quantity)(states), atol=1e-9)


def test_text_actions_match_their_legend(tank, ax):
    krl.plots.action(tank[0], ax)
    level, flow, codes = pixels(ax)
    labels = np.array([text.get_text() for text in ax.get_legend().get_texts()])
    assert (labels[codes.astype(int)] == tank[0](np.column_stack([level, flow]))).all()


def test_each_component_of_an_action_has_a_map(walk, smoothed, ax):
    policy = smoothed(walk(labels=[(0, 7.5), (1, 2.5)], action_names=["pump", "dose"]))
    *state, codes = pixels(krl.plots.action(policy, ax, name="dose"))
    assert_allclose(np.array([2.5, 7.5])[codes.astype(int)], policy(np.transpose(state))[:, 1])


def test_the_default_axes_include_the_state_that_decides(walk, ax):
    data = walk(6)
    data.states, data.next_states = (np.roll(s, 4, axis=1) for s in (data.states, data.next_states))
    krl.plots.action(krl.KBRL(krl.kernels.Gaussian([3, 3, 3, 3, 0.1, 3]), 0.5).fit(data), ax)
    assert "state_4" in (ax.get_xlabel(), ax.get_ylabel())


def test_a_sine_and_a_cosine_become_one_angle(walk, smoothed, ax):
    def observed(states):
        return np.column_stack([np.sin(3 * states[:, 0]), np.cos(3 * states[:, 0]), states[:, 1]])

    plain = walk()
    rows = observed(plain.states), plain.actions, plain.rewards, observed(plain.next_states)
    policy = smoothed(krl.Transitions(*rows, names=["sin", "cos", "speed"]))
    angle, speed, values = pixels(krl.plots.value(policy, ax))
    assert ax.get_xlabel() == "atan2(sin, cos)"
    assert_allclose(values, policy.value(observed(np.column_stack([angle / 3, speed]))), atol=1e-9)


def test_a_copy_of_a_shown_state_follows_it(walk, smoothed, ax):
    data = walk(3)
    for states in data.states, data.next_states:
        states[:, 2] = 2 * states[:, 0]
    policy = smoothed(data)
    x, y, values = pixels(krl.plots.value(policy, ax, x=0, y=1))
    assert_allclose(values, policy.value(np.column_stack([x, y, 2 * x])), atol=1e-9)


def test_one_state_gives_a_curve(walk, smoothed, ax):
    policy = smoothed(walk(1))
    x, y = krl.plots.value(policy, ax).lines[0].get_data()
    assert_allclose(y, policy.value(x[:, None]))


def test_a_line_breaks_where_an_angle_wraps(walk, smoothed, ax):
    policy, angles = smoothed(walk(periods={0: 2.0})), np.arange(0.5, 1.6, 0.2)
    states = np.column_stack([angles, angles])
    run = krl.Transitions(states[:-1], np.ones(5), np.zeros(5), states[1:])
    heights = krl.plots.trajectories(policy, run, 0, ax).lines[0].get_ydata()
    assert_allclose(heights, [0.5, 0.7, 0.9, np.nan, -0.9, -0.7, -0.5])


def test_names_are_not_read_as_mathematics(walk, smoothed, ax):
    names = [r"cost in $\nonsense{$", "a\x00b"]
    policy = smoothed(walk(names=names, labels=["$1 to $2", r"$\frac$"]))
    krl.plots.action(policy, ax)
    with rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(drawing := io.StringIO(), format="svg")
    for text in names[0], "a b", "$1 to $2", r"$\frac$":
        assert f">{text}<" in drawing.getvalue()


def test_the_filter_is_infeasible_where_the_brake_cannot_stop_in_time(controller, ax):
    x, v, codes = pixels(krl.plots.feasibility(controller, ax))
    room = 0.05 - x - np.maximum(v, 0) ** 2 / 2
    assert (codes[room < 0] == 2).all()
    assert (codes[room > 0.3] < 2).all()  # the filter keeps some room in hand


def test_a_controllers_uncertainty_and_margins(controller, ax):
    *state, spread = pixels(krl.plots.uncertainty(controller, ax))
    expected = controller.cost_to_go(np.transpose(state), return_std=True)[1]
    assert_allclose(spread, expected, atol=1e-6)
    runs = krl.simulate(controller.system, controller, [-1.0, 0.5], 2.0)
    margins = krl.plots.trajectories(controller, runs, controller.system.constraints[0])
    assert_allclose(margins.lines[0].get_ydata(), 0.05 - runs.states[0, :, 0], atol=1e-12)


@pytest.mark.parametrize(
    ("plot", "options", "message"),
    [
        ("value", {"x": "levle"}, "Did you mean 'level'"),
        ("value", {"x": "flow", "y": "flow"}, "different states"),
        ("value", {"runs": [1, 2]}, "Transitions or a Simulation"),
        ("action", {"name": 3}, "not one of"),
        ("feasibility", {}, "for a Controller"),
        ("learning_curve", {}, "no learning curve"),
    ],
)
def test_bad_requests_are_refused(plot, options, message, tank, ax):
    with pytest.raises(krl.InputError, match=message):
        getattr(krl.plots, plot)(tank[0], ax, **options)
