"""softmax and log_softmax at real sizes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oarlock as ol
from oarlock.builtin_ops import softmax_ref


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(
    "shape", [(1_000_003,), (100_003, 3), (3, 21, 531), (300, 131), ()], ids=str
)
def test_every_axis_is_accurate_for_each_element_and_in_place(name, shape):
    x = np.asarray(np.random.default_rng(0).uniform(995, 1005, shape), np.float32)
    for axis in range(-1, x.ndim):
        expected, y = getattr(softmax_ref, name)(x.astype(np.float64), axis), x.copy()
        getattr(ol.ops, name)(y, axis, out=y)
        assert_allclose(y, expected, rtol=2e-6, atol=1e-6 * (name == "log_softmax"))


@pytest.mark.parametrize(("dtype", "margin"), [(np.float32, 22), (np.float64, 45)])
@pytest.mark.parametrize("n", [3, 70])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_near_certain_elements_logarithm_is_not_rounded_to_zero(dtype, margin, n, axis):
    x = ((np.eye(n) - 1) * margin).astype(dtype)
    expected = x - np.log1p((n - 1) * np.exp(-float(margin)))
    assert_allclose(ol.ops.log_softmax(x, axis), expected, rtol=1e-5)


def test_masked_elements_get_zero_and_a_wholly_masked_row_nan():
    x = np.float32([[0, -np.inf, 0], [-np.inf] * 3])
    expected = [[0.5, 0, 0.5], [np.nan] * 3]
    assert_array_equal(ol.ops.softmax(x), expected)
    assert_array_equal(ol.ops.softmax(x.T, axis=0).T, expected)


def test_an_axis_out_of_range_is_refused():
    with pytest.raises(ValueError, match=r"softmax: .*axis = 2"):
        ol.ops.softmax(np.zeros((2, 3)), axis=2)
