"""The elementwise families, at sizes and on values that a brief check may not reach."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import oarlock as ol
from oarlock.builtin_ops import activation_ref, catalog
from oarlock.op_registry import dtypes

DTYPES = [dtypes.to_numpy(name) for name in dtypes.INFO]
INTEGERS = [dtype for dtype in DTYPES if dtype.kind in "iu"]


def numbers(shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng(seed).integers(-100, 100, shape)).astype(dtype)


@st.composite
def broadcast_shapes(draw, count):
    """Sizes lie on both sides of a short row, a gathered tile and the longest run."""
    result, room = [], 300_000
    for size in draw(st.lists(st.sampled_from([2, 3, 1, 7, 31, 32, 171, 513, 4099]), max_size=5)):
        result.append(size if size <= room else 1)
        room //= result[-1]
    ranks = st.integers(0, len(result))
    return [
        tuple(draw(st.sampled_from([size, 1])) for size in result[draw(ranks) :])
        for _ in range(count)
    ]


@given(broadcast_shapes(2), st.sampled_from([np.float32, np.float64, np.int16, np.uint8]))
def test_two_operands_broadcast_as_in_numpy(shapes, dtype):
    a, b = (numbers(shape, dtype, seed) for seed, shape in enumerate(shapes))
    assert_array_equal(ol.ops.subtract(a, b), np.subtract(a, b), strict=True)
    assert_array_equal(ol.ops.greater(a, b), a > b, strict=True)


@given(broadcast_shapes(3), st.sampled_from(DTYPES))
def test_three_operands_broadcast_as_in_numpy(shapes, dtype):
    condition, a, b = (
        numbers(shapes[0]) > 0,
        numbers(shapes[1], dtype),
        numbers(shapes[2], dtype, 1),
    )
    assert_array_equal(ol.ops.where(condition, a, b), np.where(condition, a, b), strict=True)


@pytest.mark.parametrize("other", [(3001, 37), (37,), (3001, 1), ()])
def test_a_result_may_replace_its_first_operand(other):
    a, b = numbers((3001, 37)), numbers(other, seed=1)
    expected = np.maximum(a + b, 0)
    ol.ops.relu(ol.ops.add(a, b, out=a), out=a)
    assert_array_equal(a, expected)


def test_shapes_that_do_not_broadcast_and_mixed_dtypes_are_refused():
    with pytest.raises(ValueError, match=r"add: .*\(2, 3\).*\(4,\)"):
        ol.ops.add(numbers((2, 3)), numbers(4))
    with pytest.raises(TypeError, match="add: b has dtype float64"):
        ol.ops.add(numbers(3), numbers(3, np.float64))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_integers_wrap_and_divide_toward_zero(dtype):
    lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    a, b = np.array([[7, -7, 7, lowest], [2, 2, -2, -1]], dtype)
    assert ol.ops.divide(a, b).tolist() == [3, -3, -3, lowest]
    assert ol.ops.add(dtype(highest), dtype(1)) == lowest
    assert ol.ops.abs(dtype(lowest)) == ol.ops.negative(dtype(lowest)) == lowest
    with pytest.raises(ol.KernelError, match="division by zero"):
        ol.ops.divide(a, dtype(0))


def test_powers_keep_the_dtype_of_the_base():
    assert_array_equal(ol.ops.power(np.int32([4, 2]), np.float32([0.5, 40])), [2, 2**31 - 1])
    assert_array_equal(ol.ops.power(np.float32([2]), np.int64(-2)), np.float32([0.25]), strict=True)
    assert ol.ops.power(np.int64(3), np.int32(39)).item() == 3**39
    assert ol.ops.power(np.int32(3), np.int32(39)).item() == (3**39 + 2**31) % 2**32 - 2**31
    with pytest.raises(ol.KernelError, match="negative power -1"):
        ol.ops.power(np.int32(2), np.int32(-1))


def test_clip_gives_the_upper_bound_when_the_bounds_cross():
    x = np.float32([-5, 0, 5, np.nan])
    assert_array_equal(ol.ops.clip(x, np.float32(2), np.float32(1)), [1, 1, 1, np.nan])


@pytest.mark.parametrize(
    ("name", "torch_name", "options"),
    [
        ("gelu", "gelu", {}),
        ("gelu", "gelu", {"approximate": "tanh"}),
        ("silu", "silu", {}),
        ("sigmoid", "sigmoid", {}),
        ("leaky_relu", "leaky_relu", {}),
        ("hard_swish", "hardswish", {}),
    ],
)
def test_activations_agree_with_pytorch(name, torch_name, options):
    torch = pytest.importorskip("torch")
    x = np.linspace(-120, 120, 100_003, dtype=np.float32)
    expected = getattr(torch.nn.functional, torch_name)(torch.tensor(x).double(), **options)
    assert_allclose(getattr(ol.ops, name)(x, **options), expected, rtol=1e-6, atol=5e-7)


@pytest.mark.parametrize("name", catalog.activations())
def test_a_formula_takes_exactly_the_activations_without_parameters(name):
    x = np.linspace(-8, 8, 101)
    if name in catalog.plain_activations():
        got = ol.ops.elementwise(x, [], f"0 {name}")
        assert_allclose(got, activation_ref.fused(x, name), atol=1e-14)
    else:
        with pytest.raises(ValueError, match="neither a function"):
            ol.ops.elementwise(x, [], f"0 {name}")


def test_a_formula_gives_the_bits_of_its_ops_also_over_its_first_operand():
    rng = np.random.default_rng(0)
    x, z = rng.standard_normal((2, 3, 700, 24), np.float32)
    gate = rng.standard_normal((3, 1, 24), np.float32)
    expected = ol.ops.subtract(ol.ops.tanh(ol.ops.add(ol.ops.multiply(z, gate), x)), x)
    ol.ops.elementwise(x, [z, gate], "1 2 multiply 0 add tanh 0 subtract", out=x)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("", "leaves one value"),
        ("0", "ends in a function"),
        ("0 1 relu", "leaves one value"),
        ("0 add", "add lacks a value"),
        ("0 2 add", "word 2 .* an operand from 0 to 1"),
        ("0 1 ad", "word 3 .* neither a function"),
        ("0" + " abs" * 32, "more than 32 words"),
    ],
)
def test_a_bad_formula_is_refused(formula, message):
    with pytest.raises(ValueError, match=message):
        ol.ops.elementwise(np.ones(3), [np.ones(3)], formula)
