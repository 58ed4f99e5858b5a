import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oarlock as ol
from oarlock.op_registry.introspection import variants_of

X = np.arange(6, dtype=np.float32).reshape(2, 3)
LOWEST, HIGHEST = -(2**63), 2**63 - 1


def random(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(0, 120, shape).astype(dtype)


def test_runs_of_every_length_are_copied_whole():
    for variant in variants_of(ol.ops.slice):
        for n in [*range(1, 140), 1023, 1024, 1025, 40_000]:
            x = random(3, n + 2, dtype=np.uint8)
            assert_array_equal(ol.ops.slice.using(variant.label)(x, [1], [-1], [1]), x[:, 1:-1])


@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("shape", [(300_001,), (3, 70_001), (70_001, 3), (40, 51, 62)])
def test_large_slices_with_every_kind_of_step(shape, dtype):
    x = random(*shape, dtype=dtype)
    for steps in itertools.product([1, 2, -1, -3], repeat=len(shape)):
        starts, ends = zip(*[(0, HIGHEST) if s > 0 else (-1, LOWEST) for s in steps], strict=True)
        expected = x[tuple(slice(None, None, step) for step in steps)]
        assert_array_equal(ol.ops.slice(x, starts, ends, steps=steps), expected, strict=True)


def test_a_backward_slice_that_starts_before_the_axis_takes_its_first_element():
    assert ol.ops.slice(np.arange(5), [-9], [LOWEST], steps=[-1]).tolist() == [0]


@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gather_at_real_sizes(axis, index_dtype):
    x = random(50, 61, 33)
    indices = np.random.default_rng(0).integers(-33, 33, (7, 19)).astype(index_dtype)
    assert_array_equal(ol.ops.gather(x, indices, axis), np.take(x, indices, axis), strict=True)


@pytest.mark.parametrize("index", [3, -4, HIGHEST, LOWEST])
def test_an_index_out_of_range_is_an_error_before_anything_is_written(index):
    out = np.full((2, 2), -1, np.float32)
    message = f"index {index} is out of range for axis 1, which has size 3"
    with pytest.raises(ol.KernelError, match=message):
        ol.ops.gather(X, np.array([0, index]), 1, out=out)
    assert (out == -1).all()


def test_nothing_can_be_gathered_from_an_empty_axis():
    with pytest.raises(ol.KernelError, match="which has size 0"):
        ol.ops.gather(np.zeros((0, 3)), np.array([0]))


@pytest.mark.parametrize(
    ("rows", "sizes"),
    [(1, [70_000, 0, 50_001]), (3, [9000, 1]), (5000, [1, 24, 3, 0, 64]), (2, [700, 13] * 100)],
)
def test_split_undoes_concat_however_the_work_is_shared(rows, sizes):
    xs = [random(rows, n, 2) + i for i, n in enumerate(sizes)]
    joined = ol.ops.concat(xs, 1)
    assert_array_equal(joined, np.concatenate(xs, 1), strict=True)
    for part, x in zip(ol.ops.split(joined, sizes, 1), xs, strict=True):
        assert_array_equal(part, x, strict=True)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize(
    ("shape", "widths"),
    [
        ((2, 90, 101, 5), [(0, 0), (3, 2), (1, 4), (0, 0)]),
        ((3, 130, 127), [(1, 0), (0, 2), (20, 33)]),
        ((1, 2, 3), [(4, 5), (7, 6), (11, 10)]),
    ],
)
def test_pad_agrees_with_numpy_also_where_borders_are_wider_than_x(shape, widths, mode):
    x = random(*shape)
    pads = np.array(widths).T.ravel()
    assert_array_equal(ol.ops.pad(x, pads, mode), np.pad(x, widths, mode), strict=True)


@pytest.mark.parametrize("pads", [[-5, 4], [4, -5], [LOWEST + 1, HIGHEST - 1]])
def test_cropping_more_than_there_is_leaves_the_constant(pads):
    assert_array_equal(ol.ops.pad(X, pads, value=np.float32(7), axes=[1]), np.full((2, 2), 7))


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("gather", [X, np.array([0]), 2], "axis 2 is out of range for rank 2"),
        ("slice", [X, [0], [1], [0], [0]], "expected no 0"),
        ("slice", [X, [0, 0], [1, 1], [1, -1]], "axis 1 is given twice"),
        ("slice", [X, [0] * 3, [1] * 3], "axis 2 is out of range"),
        ("slice", [X, [0, 0], [1]], r"ends has shape \(1,\)"),
        ("concat", [[]], r"len\(xs\) >= 1"),
        ("concat", [[X, X.T]], r"xs\[1\] has shape \(3, 2\), expected \(2, 3\)"),
        ("concat", [[X, X[0]]], r"xs\[1\] has shape \(3,\)"),
        ("split", [X], "either sizes or parts"),
        ("split", [X, [1, 2]], "must add up to 2"),
        ("split", [X, [1]], "must add up to 2"),
        ("split", [X, [HIGHEST, HIGHEST, 4]], "must add up to 2"),
        ("split", [X, [-1, 3]], "no negative size"),
        ("split", [X, None, 0, 10**9], "expected 1 to 65536"),
        ("pad", [X, [1, 1]], "pads has 2 values, expected 4"),
        ("pad", [X, [-2, 0, -1, 0]], "no possible size"),
        ("pad", [X, [HIGHEST, 0, HIGHEST, 0]], "no possible size"),
        ("pad", [X, [-2, 0, 1, 0], "edge"], "nothing to repeat on axis 0"),
        ("pad", [X, [0] * 4, "mirror"], "expected mode in"),
        ("tile", [X, [-1]], "no negative count"),
        ("tile", [X, [HIGHEST]], "too large"),
        ("broadcast_to", [X, [2, 1]], r"does not broadcast to \(2, 1\)"),
        ("broadcast_to", [X[:1], [3]], "does not broadcast"),
        ("broadcast_to", [X, [4, 3], True], "does not broadcast"),
        ("broadcast_to", [X, [-1, 2, 3]], "does not broadcast"),
    ],
)
def test_impossible_arguments_are_refused(op, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(ol.ops, op)(*arguments)


@pytest.mark.exhaustive
def test_more_than_2_to_the_31_elements():
    y = ol.ops.broadcast_to(np.uint8([[1], [2], [3]]), [3, 2**30])
    assert ol.ops.slice(y, [-1], [HIGHEST], [1]).tolist() == [[1], [2], [3]]
