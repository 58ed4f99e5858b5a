import itertools

import numpy as np
import pytest

import oarlock as ol
from oarlock.op_registry.introspection import variants_of

DTYPES = [np.uint8, np.float16, np.float32, np.int64]


def numbered(shape, dtype):
    """Random bytes, so that a misplaced element shows in every dtype."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.random.default_rng(0).integers(0, 256, size, np.uint8).view(dtype).reshape(shape)


def assert_transposes(op, x, perm=None):
    y, expected = op(x, perm), np.transpose(x, perm)
    assert y.flags.c_contiguous
    assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
    assert y.tobytes() == expected.tobytes(), (x.shape, perm)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_pair_of_sides_around_a_tile_and_a_block(dtype):
    sides = [*range(1, 19), 31, 33, 127, 129, 200]
    for variant in variants_of(ol.ops.transpose):
        op = ol.ops.transpose.using(variant.label)
        for shape in itertools.product(sides, sides):
            assert_transposes(op, numbered(shape, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(3, 35, 2, 19), (2, 4, 150, 3), (9, 1, 17, 40), (5, 3, 2, 4, 8), (2, 91, 301, 3)]
)
def test_every_permutation(shape, dtype):
    x = numbered(shape, dtype)
    for perm in itertools.permutations(range(len(shape))):
        assert_transposes(ol.ops.transpose, x, perm)


@pytest.mark.parametrize(
    "shape", [(1031, 1021), (1024, 1024), (3, 100_003), (100_003, 3), (7, 50_000), (50_000, 7)]
)
def test_matrices_of_many_blocks(shape):
    assert_transposes(ol.ops.transpose, numbered(shape, np.float32))


def test_runs_that_are_not_aligned_to_their_own_size():
    x = numbered((1 + 40 * 50 * 4,), np.uint8)[1:].reshape(40, 50, 4)
    assert_transposes(ol.ops.transpose, x, (1, 0, 2))


@pytest.mark.parametrize("shape", [(), (5,), (0, 8), (8, 0, 2), (2,) * 14])
def test_degenerate_shapes(shape):
    assert_transposes(ol.ops.transpose, numbered(shape, np.float32))


@pytest.mark.parametrize(
    ("perm", "message"),
    [
        ([0], r"perm has 1 axes, expected one for each dim of x \(2, 3\)"),
        ([1, -1], "axis 1 is given twice"),
        ([0, 2], "axis 2 is out of range for rank 2"),
    ],
)
def test_what_is_no_permutation_is_refused(perm, message):
    with pytest.raises(ValueError, match=message):
        ol.ops.transpose(np.zeros((2, 3)), perm)
