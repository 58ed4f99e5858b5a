"""The reference for resize.cc: one axis after another, with coordinates as exact fractions."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from hypothesis import strategies as st

import oarlock as ol
from oarlock.builtin_ops.ref_types import Arguments, Array, Ints

_HALF = Fraction(1, 2)

# From output o of m to its coordinate among n inputs, at scale s, in the region from a to b.
_TRANSFORMS: dict[str, Callable[..., Fraction | int]] = {
    "half_pixel": lambda o, m, n, s, a, b: (o + _HALF) / s - _HALF,
    "half_pixel_symmetric": lambda o, m, n, s, a, b: (n - m / s) / 2 + (o + _HALF) / s - _HALF,
    "pytorch_half_pixel": lambda o, m, n, s, a, b: (o + _HALF) / s - _HALF if m > 1 else 0,
    "align_corners": lambda o, m, n, s, a, b: Fraction(o * (n - 1), m - 1) if m > 1 else 0,
    "asymmetric": lambda o, m, n, s, a, b: o / s,
    "tf_half_pixel_for_nn": lambda o, m, n, s, a, b: (o + _HALF) / s,
    "tf_crop_and_resize": lambda o, m, n, s, a, b: (
        (n - 1) * (a + (b - a) * (Fraction(o, m - 1) if m > 1 else _HALF))
    ),
}
_ROUNDINGS: dict[str, Callable[[Fraction | int], int]] = {
    "round_prefer_floor": lambda at: math.ceil(at - _HALF),
    "round_prefer_ceil": lambda at: math.floor(at + _HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}
_POLICIES: dict[str, Callable[[list[Fraction]], Fraction] | None] = {
    "stretch": None,
    "not_larger": min,
    "not_smaller": max,
}


def _filter(mode: str, distance: Array, a: float) -> Array:
    d = np.abs(distance)
    if mode == "linear":
        return np.asarray(np.maximum(1 - d, 0))
    near, far = (a + 2) * d**3 - (a + 3) * d**2 + 1, a * d**3 - 5 * a * d**2 + 8 * a * d - 4 * a
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def _interpolated(
    x: Array,
    axis: int,
    places: list[Fraction | int],
    mode: str,
    stretch: Fraction | int,
    a: float,
    exclude_outside: bool,
) -> Array:
    n = x.shape[axis]
    reach = math.ceil({"linear": 1, "cubic": 2}[mode] * stretch)
    index = np.array([math.ceil(at) for at in places], int)[:, None] + np.arange(-reach, reach)
    weights = _filter(mode, (index - np.array(places, float)[:, None]) / float(stretch), a)
    if exclude_outside:
        weights *= (index >= 0) & (index < n)
    sums = weights.sum(axis=1, keepdims=True)
    weights = (weights / np.where(sums == 0, 1, sums)).astype(x.dtype)
    taps = np.moveaxis(x, axis, -1)[..., np.clip(index, 0, n - 1)]
    return np.asarray(np.moveaxis((taps * weights).sum(axis=-1), -1, axis))


def _rounded(x: Array | float, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "f":
        return np.asarray(x, dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(np.clip(np.rint(np.round(x, 7)), low, high).astype(dtype))


@st.composite
def _resizes(draw: st.DrawFn) -> Arguments:
    sides = st.sampled_from([3, 4, 1, 2, 5, 8, 17, 40, 70, 130])
    x = draw(st.lists(sides, min_size=1, max_size=4).filter(lambda x: math.prod(x) <= 30_000))
    axes = draw(st.permutations(range(len(x))))[: draw(st.integers(1, 3))]
    count = len(axes)
    given: Arguments = {
        "x": tuple(x),
        "axes": None if axes == list(range(len(x))) else [axis - len(x) for axis in axes],
        "mode": draw(st.sampled_from(["linear", "nearest", "cubic"])),
        "coordinate_transformation_mode": draw(st.sampled_from(list(_TRANSFORMS))),
        "nearest_mode": draw(st.sampled_from(list(_ROUNDINGS))),
        "cubic_coeff_a": draw(st.sampled_from([-0.75, -0.5])),
        "antialias": draw(st.booleans()),
        "exclude_outside": draw(st.booleans()),
        "extrapolation_value": draw(st.sampled_from([0.0, 9.5, -300.0])),
    }
    if given["coordinate_transformation_mode"] == "tf_crop_and_resize" and draw(st.booleans()):
        given["roi"] = np.array([draw(st.integers(-2, 10)) / 8 for _ in range(2 * count)], "f4")
    if draw(st.booleans()):
        scales = st.sampled_from([2, 0.5, 1, 1.5, 0.6, 0.7, 3, 1.1, 0.3])
        return given | {"scales": np.array([draw(scales) for _ in axes], np.float32)}
    return given | {
        "sizes": np.array([draw(st.integers(1, 2 * x[axis] + 1)) for axis in axes], np.int64),
        "keep_aspect_ratio_policy": draw(st.sampled_from(["stretch", *_POLICIES])),
    }


@ol.reference(inputs=_resizes())
def resize(
    x: Array,
    sizes: Array | None = None,
    scales: Array | None = None,
    axes: Ints | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    antialias: bool = False,
    exclude_outside: bool = False,
    keep_aspect_ratio_policy: str = "stretch",
    roi: Array | None = None,
    extrapolation_value: float = 0.0,
) -> Array:
    dtype = x.dtype
    if mode != "nearest" and dtype.kind != "f":
        if dtype not in (np.int8, np.uint8):
            raise TypeError(f"{dtype} is not interpolated")
        x = x.astype(np.float64)
    axes = range(x.ndim) if axes is None else axes
    ins = [x.shape[axis] for axis in axes]
    if sizes is None:
        assert scales is not None
        outs = [math.floor(np.float32(n) * np.float32(s)) for n, s in zip(ins, scales, strict=True)]
        ratios = [Fraction(float(np.float32(s))) for s in scales]
    else:
        ratios = [Fraction(int(m), n) for m, n in zip(sizes, ins, strict=True)]
        if choose := _POLICIES[keep_aspect_ratio_policy]:
            ratios = [choose(ratios)] * len(ratios)
        outs = [math.floor(n * s + _HALF) for n, s in zip(ins, ratios, strict=True)]
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = (
        np.reshape(roi, (2, -1)).T.tolist() if crops and roi is not None else [[0, 1]] * len(ins)
    )

    transform = _TRANSFORMS[coordinate_transformation_mode]
    outside = {}
    for axis, n, m, scale, region in zip(axes, ins, outs, ratios, regions, strict=True):
        if n == m and scale == 1 and region == [0, 1]:
            continue
        places = [transform(o, m, n, scale, *map(Fraction, region)) for o in range(m)]
        if crops:
            outside[axis] = np.array([not 0 <= at <= n - 1 for at in places], bool)
        if mode == "nearest":
            index = np.array([_ROUNDINGS[nearest_mode](at) for at in places], int)
            x = np.take(x, index, axis, mode="clip")
        else:
            stretch = 1 / scale if antialias and scale < 1 else 1
            x = _interpolated(x, axis, places, mode, stretch, cubic_coeff_a, exclude_outside)
    y = x.copy() if x.dtype == dtype else _rounded(x, dtype)
    for axis, mask in outside.items():
        np.moveaxis(y, axis, 0)[mask] = _rounded(extrapolation_value, dtype)
    return y
