"""Frames and cloning, as scikit-learn specifies. The oracle is the same call on plain arrays."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import kernelrl as krl

STATES = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)) * [1, 3], columns=["x", "v"])
COSTS, SWAPPED, ARRAY = STATES["x"] ** 2, STATES[["v", "x"]], STATES.to_numpy()


@pytest.mark.parametrize(
    "name", ["CTGP", "CTKF", "GPTD", "DTKF", "ResidualGradient", "EmbeddedMDP"]
)
def test_columns_are_never_mixed_up(name):
    key = "drift" if name.startswith("CT") else "next_states"
    plain = getattr(krl, name)().fit(ARRAY, COSTS, **{key: -ARRAY}, anchors=(ARRAY[:1], 0))
    framed = clone(plain).fit(STATES, COSTS, **{key: -SWAPPED}, anchors=(SWAPPED[:1], 0))
    assert framed.feature_names_in_.tolist() == ["x", "v"]
    assert_allclose(framed.predict(STATES), plain.predict(ARRAY))
    assert_allclose(framed.predict(SWAPPED.iloc[3]), plain.predict(ARRAY[3]))
    assert_allclose(
        framed.score(STATES, COSTS, **{key: -SWAPPED}), plain.score(ARRAY, COSTS, **{key: -ARRAY})
    )
    for wrong in SWAPPED, STATES.rename(columns=str.upper), STATES[["x"]]:
        for call in (
            framed.predict,
            framed.gradient,
            lambda states: framed.predict_cost(states, **{key: ARRAY}),
            lambda states: framed.score(states, COSTS),
            lambda states: framed.partial_fit(states, COSTS, **{key: ARRAY}),
        ):
            with pytest.raises(krl.InputError, match="feature names should match"):
                call(wrong)
    assert not hasattr(framed.fit(ARRAY, COSTS, **{key: -ARRAY}), "feature_names_in_")


def test_kernels_and_representatives_take_frames_by_name():
    kernel = krl.kernels.Gaussian([1, 3])
    assert_array_equal(kernel(STATES, SWAPPED), kernel(ARRAY))
    data = krl.Transitions(STATES, np.arange(30) % 2, COSTS, SWAPPED / 2)
    model = krl.KBSF(SWAPPED[:5], kernel).fit(data)
    assert_array_equal(model.representatives_, ARRAY[:5])
    assert_array_equal(model.q_values(SWAPPED), model.q_values(ARRAY))


class Stretched(krl.kernels.Gaussian):
    def __init__(self, width=1.0, stretch=1.0):
        super().__init__(width)
        self.stretch = stretch

    def scales(self, dimensions):
        widths, periods = super().scales(dimensions)
        return widths * getattr(self, "stretch", 1), periods


class Passing(Stretched):
    def __init__(self, label=None, **keywords):
        super().__init__(**keywords)
        self.label = label


def test_a_kernel_keeps_its_own_arguments():
    for kernel in Stretched(2, stretch=3), Passing("a", width=2, stretch=3):
        copy = clone(krl.CTGP(kernel))
        assert copy.kernel is not kernel and vars(copy.kernel) == vars(kernel)
        assert_allclose(copy.kernel([[0]], [[6]]), np.exp(-0.5))
        assert copy.set_params(kernel__stretch=5).get_params()["kernel__stretch"] == 5
    assert repr(Stretched(2, 3)) == "Stretched(2, stretch=3)"
    with pytest.raises(krl.InputError, match="takes width, stretch, not strech"):
        Stretched().set_params(strech=2)
