"""The conversions, bit for bit, and their refusals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oarlock as ol
from oarlock.builtin_ops import quantization_ref as reference

ONE, ZERO = np.float32(1), np.uint8(0)


@pytest.mark.parametrize("zero_point", [np.uint8(0), np.uint8(131), np.int8(-7), np.int8(127)])
def test_ties_go_to_even_before_the_zero_point_is_added(zero_point):
    x = np.r_[np.arange(-300, 300) + 0.5, np.inf, -np.inf, 3e9, -3e9, 1e30].astype(np.float32)
    x = np.random.default_rng(0).permutation(np.r_[x, x[-5:].repeat(8)])
    limits = np.iinfo(zero_point.dtype)
    expected = np.clip(np.rint(x) + int(zero_point), limits.min, limits.max)
    for variant in ol.ops.quantize.variants:
        quantize = ol.ops.quantize.using(variant)
        assert_array_equal(quantize(x, ONE, zero_point), expected)
        assert_array_equal(quantize(x, np.ones_like(x), zero_point), expected)
        assert (quantize(np.full(70, np.nan, np.float32), ONE, zero_point) == limits.min).all()


def test_it_divides_as_onnx_does():
    scale = np.float32(0.037)
    x = (np.arange(255, dtype=np.float32) + 0.5) * scale
    assert (np.rint(x / scale) != np.rint(x * (1 / scale))).any()
    assert_array_equal(ol.ops.quantize(x, scale, ZERO), np.rint(x / scale))


def test_a_short_last_block_has_a_scale_of_its_own():
    x = np.ones((2, 5), np.int8)
    scale = np.float32([[1, 2, 3], [4, 5, 6]])
    y = ol.ops.dequantize(x, scale, block_size=2)
    assert_array_equal(y, [[1, 1, 2, 2, 3], [4, 4, 5, 5, 6]])
    assert_array_equal(ol.ops.dequantize(x.T, scale.T, axis=0, block_size=2), y.T)
    assert_array_equal(ol.ops.quantize(y, scale, np.int8(0), block_size=2), x)


def test_a_difference_of_int32_does_not_wrap():
    assert ol.ops.dequantize(np.int32([2**31 - 1]), ONE, np.int32(-(2**31))) == np.float32(2**32)


@pytest.mark.parametrize("per_row", [False, True])
def test_dynamic_ranges_are_onnxs(per_row):
    x = np.random.default_rng(0).standard_normal((131, 389), np.float32)
    x[1], x[2], x[3] = 0, abs(x[2]), -abs(x[3])
    found = ol.ops.dynamic_quantize(x, per_row)
    for got, expected in zip(found, reference.dynamic_quantize(x, per_row), strict=True):
        assert_array_equal(got, expected, strict=True)
    back = ol.ops.dequantize(*found, block_size=x.shape[-1])
    assert_allclose(back, x, atol=0.51 * found[1].max())


def test_zeros_get_a_scale_of_one_and_nan_is_not_hidden():
    x = np.zeros((3, 9000), np.float32)
    assert ol.ops.dynamic_quantize(x)[1:] == (1, 0)
    x[2, 77] = np.nan
    assert np.isnan(ol.ops.dynamic_quantize(x)[1])
    assert_array_equal(ol.ops.dynamic_quantize(x, per_row=True)[1], [[1], [1], [np.nan]])


@pytest.mark.parametrize(
    ("scale", "zero_point", "options", "message"),
    [
        ((3,), (), {}, r"scale has shape \(3,\), expected one value or the shape \(4,\)"),
        ((4,), (3,), {}, r"zero_point has shape \(3,\), expected one value or scale's"),
        ((3, 1), (), {"block_size": 3}, r"the shape \(3, 2\) for axis -1"),
        ((4,), (), {"axis": 2}, "axis 2 is out of range"),
        ((), (), {"block_size": -1}, "block_size"),
    ],
)
def test_scales_of_the_wrong_shape_are_refused(scale, zero_point, options, message):
    x, scale = np.ones((3, 4), np.float32), np.ones(scale, np.float32)
    with pytest.raises((ValueError, ol.KernelError), match=message):
        ol.ops.quantize(x, scale, np.zeros(zero_point, np.uint8), **options)
