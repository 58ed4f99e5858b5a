"""The normalisations beside PyTorch's, and on rows that cancel."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oarlock as ol
from oarlock.builtin_ops import normalization_ref


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize("shape", [(2, 128, 384), (1001, 17), (2, 100_003)], ids=str)
def test_they_agree_with_pytorch(shape):
    torch = pytest.importorskip("torch")
    functional, row = torch.nn.functional, shape[-1:]
    x, weight, bias = normal(shape, row, row)
    tx, tw, tb = (torch.tensor(array).double() for array in (x, weight, bias))
    close = {"rtol": 1e-6, "atol": 1e-6}
    assert_allclose(
        ol.ops.layer_norm(x, weight, bias), functional.layer_norm(tx, row, tw, tb), **close
    )
    assert_allclose(ol.ops.rms_norm(x, weight), functional.rms_norm(tx, row, tw, 1e-6), **close)

    weight, bias, mean, deviation = normal(*[shape[1]] * 4)
    variance = 1 + deviation**2
    expected = functional.batch_norm(
        tx, *(torch.tensor(array).double() for array in (mean, variance, weight, bias))
    )
    assert_allclose(ol.ops.batch_norm(x, weight, bias, mean, variance, axis=1), expected, **close)


def test_layer_norm_of_a_constant_row_is_zero():
    assert_array_equal(ol.ops.layer_norm(np.full((2, 1001), 12345.678, np.float32)), 0)


@pytest.mark.parametrize(("offset", "outlier", "error"), [(1e4, 0, 1e-3), (0, 1e4, 1e-6)])
def test_layer_norm_keeps_its_digits_far_from_zero_and_beside_an_outlier(offset, outlier, error):
    x = normal((4, 4099))[0] + np.float32(offset)
    x[:, 0] += outlier
    expected = normalization_ref.layer_norm(x.astype(np.float64))
    assert_allclose(ol.ops.layer_norm(x), expected, rtol=1e-6, atol=error)


def test_parameters_of_the_wrong_length_are_refused():
    x, short = normal((2, 8), 7)
    with pytest.raises(ValueError, match=r"weight has shape \(7,\)"):
        ol.ops.layer_norm(x, short)
    with pytest.raises(ValueError, match=r"weight has shape \(7,\), expected \(8,\) from axis -1"):
        ol.ops.batch_norm(x, short, short, short, short)
