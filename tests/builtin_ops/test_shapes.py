import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oarlock as ol

X = np.arange(24, dtype=np.float32).reshape(2, 1, 3, 4)


@pytest.mark.parametrize(
    ("op", "arguments", "shape"),
    [
        ("reshape", [(4, -1)], (4, 6)),
        ("reshape", [[0, -1, 0], False], (2, 4, 3)),
        ("squeeze", [], (2, 3, 4)),
        ("squeeze", [-3], (2, 3, 4)),
        ("squeeze", [[]], (2, 1, 3, 4)),
        ("expand_dims", [[-1, 0]], (1, 2, 1, 3, 4, 1)),
        ("flatten", [], (24,)),
        ("flatten", [1, -1], (2, 3, 4)),
        ("flatten", [4], (2, 1, 3, 4, 1)),
    ],
)
def test_views_share_memory(op, arguments, shape):
    y = getattr(ol.ops, op)(X, *arguments)
    assert_array_equal(y, X.reshape(shape), strict=True)
    assert np.shares_memory(y, X)


def test_a_view_of_a_strided_array_has_its_elements_in_order():
    assert_array_equal(ol.ops.reshape(X.T, [-1]), X.T.reshape(-1))


def test_arange_takes_python_numbers_with_numpys_dtypes():
    assert_array_equal(ol.ops.arange(2, 9), np.arange(2, 9), strict=True)
    assert_array_equal(ol.ops.arange(1.0, 0.0, -0.25), np.arange(1, 0, -0.25), strict=True)


def test_arange_is_exact_across_all_of_int64():
    bounds = (-(2**63), 2**63 - 1, 2**62 + 1)
    assert ol.ops.arange(*bounds).tolist() == list(range(*bounds))
    assert ol.ops.arange(5, -(2**63), -(2**63)).tolist() == [5, 5 - 2**63]


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("reshape", [X, [5, 5]], r"cannot be viewed as \(5, 5\)"),
        ("reshape", [X, [-1, -1]], "at most one -1"),
        ("reshape", [X, [-2, -12]], "at most one -1"),
        ("reshape", [X, [5, -1]], "no one size for the -1"),
        ("reshape", [X[:0], [0, -1]], "no one size for the -1"),
        ("reshape", [X, [2**40, 2**40, -1]], "too large"),
        ("reshape", [X, [1, 1, 1, 24, 0], False], "copies dim 4"),
        ("reshape", [X, [1] * 40], "at most 32 dims"),
        ("squeeze", [X, [0]], "expected 1 at axis 0"),
        ("expand_dims", [X, [5]], "axis 5 is out of range for rank 5"),
        ("expand_dims", [X, [0, -6]], "axis 0 is given twice"),
        ("full", [[2, -1], np.float32(1)], "no negative size"),
        ("full", [[2**62, 4], np.float32(1)], "overflows"),
        ("arange", [0, 1, 0], "step is 0"),
        ("arange", [0.0, np.inf], "no length that a tensor can have"),
        ("arange", [0.0, np.nan], "no length that a tensor can have"),
        ("arange", [-(2**63), 2**63 - 1], "too long"),
    ],
)
def test_impossible_shapes_are_refused(op, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(ol.ops, op)(*arguments)
