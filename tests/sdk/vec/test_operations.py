"""Every exact operation of vec.h against numpy, on every target."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

REALS = ["float32", "float64"]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
DTYPES = REALS + INTEGERS
# Lane type, and the name of a type in memory that it converts from and to.
CONVERSIONS = [
    *itertools.product(["float32", "float64", "int32", "int64"], ["int8", "bool"]),
    *itertools.product(["float64", "int64"], ["float32", "int32"]),
    ("float32", "uint8"),
    ("float32", "int16"),
]


def divide(a, b):
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b


ON_ALL = {
    "add": lambda a, b, c: a + b,
    "subtract": lambda a, b, c: a - b,
    "multiply": lambda a, b, c: a * b,
    "divide": lambda a, b, c: divide(a, b),
    "negative": lambda a, b, c: -a,
    "with_scalars": lambda a, b, c: 7 - a * 2,
    "fma_scalar": lambda a, b, c: 2 * a + 1,
    "maximum": lambda a, b, c: np.maximum(a, b),
    "minimum": lambda a, b, c: np.minimum(a, b),
    "relu": lambda a, b, c: np.maximum(a, 0),
    "scalar_first": lambda a, b, c: np.clip(a, 1, 5),
    "clamp": lambda a, b, c: np.minimum(np.maximum(a, b), c),
    "abs": lambda a, b, c: np.abs(a),
    "floor": lambda a, b, c: np.floor(a) if a.dtype.kind == "f" else a,
    "ceil": lambda a, b, c: np.ceil(a) if a.dtype.kind == "f" else a,
    "round": lambda a, b, c: np.round(a),
    "select": lambda a, b, c: np.where(a < b, c, a),
    "equal": lambda a, b, c: a == b,
    "not_equal": lambda a, b, c: a != b,
    "less_equal": lambda a, b, c: a <= b,
    "greater": lambda a, b, c: a > b,
    "greater_equal": lambda a, b, c: a >= b,
    "mask_logic": lambda a, b, c: (((a < b) & ~(b < c)) | (a == c)) ^ ~(a < c),
}
ON_REALS = {
    "sqrt": lambda a, b, c: np.sqrt(a),
    "copysign": lambda a, b, c: np.copysign(a, b),
    "next_bits": lambda a, b, c: (a.view(f"i{a.itemsize}") + 1).view(a.dtype),
}
ON_INTEGERS = {
    "fma": lambda a, b, c: a * b + c,
    "bit_logic": lambda a, b, c: ((a & b) | ~c) ^ b,
    "shift_left": lambda a, b, c: a << 3,
    "shift_right": lambda a, b, c: a >> 3,
    "shift_by_lane": lambda a, b, c: (a << (b & 7)) >> (c & 7),
}
# As in numpy, either zero may be the larger.
ANY_ZERO = {"maximum", "minimum", "relu", "clamp"}


def operands(dtype):
    """Three rows: all triples of the type's edge cases, then random values, ending in a tail."""
    rng = np.random.default_rng(0)
    if dtype in REALS:
        info = np.finfo(dtype)
        whole = 1 / info.eps
        edges = [0, 0.3, 0.5, 1, 1.5, 2.5, whole - 0.5, whole + 1, info.smallest_subnormal]
        edges = np.array([*edges, info.max, np.inf, np.nan], dtype)
        edges = np.concatenate([edges, -edges])
        noise = rng.normal(0, 10, (3, 1001)).astype(dtype)
    else:
        info = np.iinfo(dtype)
        edges = np.array([0, 1, 2, 7, -1, -2]).astype(dtype)
        edges = np.append(edges, np.array([info.min, info.min + 1, info.max], dtype))
        noise = rng.integers(info.min, info.max, (3, 1002), dtype)
    return np.hstack([np.reshape(np.meshgrid(edges, edges, edges), (3, -1)), noise])


def apply(probe, kernel, a, b=0, c=0):
    rows = np.array(np.broadcast_arrays(a, a.dtype.type(b), a.dtype.type(c)))
    return probe(a.dtype.name, kernel, a.size, rows, a.size).reshape(a.shape)


def test_a_vector_is_as_wide_as_the_target(probe, target):
    for dtype in DTYPES:
        assert probe.size(dtype) * np.dtype(dtype).itemsize == target.bytes


@pytest.mark.parametrize("dtype", DTYPES)
def test_lanewise_operations_agree_with_numpy(probe, dtype):
    rows = operands(dtype)
    for name, reference in (ON_ALL | (ON_REALS if dtype in REALS else ON_INTEGERS)).items():
        with np.errstate(all="ignore"):
            expected = reference(*rows).astype(dtype)
        got = apply(probe, name, *rows)
        assert_array_equal(got, expected, err_msg=name)
        if name not in ANY_ZERO:
            zero = expected == 0
            assert_array_equal(np.signbit(got[zero]), np.signbit(expected[zero]), err_msg=name)


def test_fma_rounds_once_where_the_target_can(probe, target):
    for dtype in REALS:
        eps = np.finfo(dtype).eps
        got = apply(probe, "fma", np.full(19, 1 + eps), 1 - eps, -1)
        assert_array_equal(got, -eps * eps if target.is_fused else 0)


def test_conversion_to_integers_truncates(probe):
    for dtype, large in [("float32", 2e9), ("float64", 9e18)]:
        a = np.array([-large, -2.9, -0.5, 0, 0.9, 1.5, 77.99, large], dtype)
        assert_array_equal(apply(probe, "truncate", a), np.trunc(a))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_lane_counts_across_a_vector(probe, dtype):
    size = probe.size(dtype)
    eye = np.eye(size)
    blocks = [eye, 1 - eye, 0 * eye, np.random.default_rng(0).integers(-99, 99, (50, size))]
    if dtype in REALS:
        blocks.append(np.where(eye, np.nan, 1))
    a = np.vstack(blocks).astype(dtype if dtype in REALS else int).astype(dtype)
    for name, expected in {
        "reduce_sum": a.sum(1, dtype),
        "reduce_max": a.max(1),
        "reduce_min": a.min(1),
        "any": a.any(1),
        "all": a.all(1),
    }.items():
        assert_array_equal(apply(probe, name, a)[:, 0], expected, err_msg=name)
    ramp = np.arange(3, size + 3, dtype=dtype)
    assert_array_equal(apply(probe, "iota", ramp), ramp)
    assert_array_equal(apply(probe, "lanes", ramp, 8, 5), [1, *[8] * (size - 2), 4])


def test_transpose_swaps_rows_and_lanes(probe):
    for dtype in [*REALS, "int32", "int64"]:
        size = probe.size(dtype)
        square = np.arange(size * size, dtype=dtype).reshape(size, size)
        assert_array_equal(probe(dtype, "transpose", 0, square, square.shape), square.T)


def test_partial_loads_and_stores_stop_short_of_a_guard_page(probe):
    for dtype, stored in [*zip(DTYPES, DTYPES, strict=True), *CONVERSIONS]:
        size = probe.size(dtype)
        for n in range(2 * size + 2):
            data = (np.arange(n) % 100 + 1).astype(stored)
            assert_array_equal(probe(dtype, f"load:{stored}", n, data, n), data)
            assert_array_equal(
                probe(dtype, f"store:{stored}", n, data.astype(dtype), n, stored), data
            )
            filled = [*data, *[9] * size][:size]
            assert_array_equal(probe(dtype, f"fill:{stored}", n, data[:size], size), filled)


def test_a_count_is_clamped_to_the_vector(probe):
    for dtype in DTYPES:
        size = probe.size(dtype)
        for count in [-(2**40), -1, *range(size + 2), 256, 2**32]:
            kept = np.arange(size) < count
            assert_array_equal(probe(dtype, "first", count, [], size), kept)
            stored = probe(dtype, "store_count", count, [], size + 1)
            assert_array_equal(stored, [*np.arange(1, size + 1) * kept, 0])


def test_loads_and_stores_convert_as_a_cast_does(probe):
    for dtype, stored in CONVERSIONS:
        narrow = np.array([0, 1, 1, 0] * 9, bool) if stored == "bool" else operands(stored).ravel()
        if dtype in INTEGERS and stored in REALS:
            narrow = narrow[np.abs(narrow) < 1e18]
        with np.errstate(all="ignore"):
            wide = narrow.astype(dtype)
        assert_array_equal(probe(dtype, f"load:{stored}", wide.size, narrow, wide.size), wide)
        if stored == "bool" or (dtype in REALS) == (stored in REALS):
            wide = operands(dtype).ravel()
        with np.errstate(all="ignore"):
            expected = wide.astype(stored)
        got = probe(dtype, f"store:{stored}", wide.size, wide, wide.size, stored)
        assert_array_equal(got, expected, err_msg=f"{dtype} to {stored}")


def test_small_floats_load_exactly_and_store_to_nearest_even(probe, target, small):
    name, middle = small.name, small.codes.size // 4
    for codes in [small.codes, *(small.codes[middle : middle + n] for n in range(18))]:
        x = probe("float32", f"load:{name}", codes.size, codes, codes.size)
        assert_array_equal(x, small.values(codes))
        assert_array_equal(np.signbit(x), small.signs(codes))
    cases = small.hard_cases(np.float32)
    if name == "f16" and target.is_under_bochs:
        # Bochs 2.7's vcvtps2ph rounds an exact tie away from zero. A real CPU rounds it to even.
        with np.errstate(invalid="ignore"):
            wide = np.abs(cases).astype(np.float64)
            below, above = (small.nearest(wide * (1 + e)) for e in (-1e-12, 1e-12))
        cases = cases[~(below < above)]
    for x in [cases, *(cases[middle : middle + n] for n in range(18))]:
        codes = probe("float32", f"store:{name}", x.size, x, x.size, small.codes.dtype)
        assert_array_equal(small.values(codes), small.nearest(x))
        assert_array_equal(small.signs(codes), np.signbit(x))
