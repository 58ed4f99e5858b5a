"""Data movement, pooling and resizing beside PyTorch, which gets the same memory layout."""

import numpy as np
import pytest

import oarlock as ol

torch = pytest.importorskip("torch")
F = torch.nn.functional


def both(*shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    return x, torch.from_numpy(x)


TRANSPOSES = [
    ((1024, 1024), (1, 0)),
    ((4096, 4096), (1, 0)),
    ((768, 3072), (1, 0)),
    ((1031, 1021), (1, 0)),
    ((128, 384), (1, 0)),
    ((37, 53), (1, 0)),
    ((100_003, 7), (1, 0)),
    ((5, 100_003), (1, 0)),
    ((1, 3, 224, 224), (0, 2, 3, 1)),
    ((1, 640, 640, 3), (0, 3, 1, 2)),
    ((8, 64, 56, 56), (0, 2, 3, 1)),
    ((8, 14, 14, 1024), (0, 3, 1, 2)),
    ((1, 128, 12, 32), (0, 2, 1, 3)),
    ((8, 512, 12, 64), (0, 2, 1, 3)),
    ((8, 128, 12, 64), (0, 2, 3, 1)),
    ((1, 16, 2, 2, 90, 160), (0, 1, 4, 2, 5, 3)),
    ((2, 3, 14, 16, 14, 16), (0, 2, 4, 3, 5, 1)),
    ((33, 65, 129), (2, 1, 0)),
    ((300, 301, 5), (1, 0, 2)),
    ((20_000, 3, 3), (0, 2, 1)),
    ((2, 500, 500, 2), (3, 1, 2, 0)),
]


@pytest.mark.parametrize(("shape", "perm"), TRANSPOSES, ids=str)
def test_transpose(beside_torch, shape, perm):
    x, t = both(*shape)
    transpose = ol.ops.transpose
    beside_torch("transpose", lambda: transpose(x, perm), lambda: t.permute(perm).contiguous())


@pytest.mark.parametrize(
    ("shape", "count", "axis"), [((30522, 384), 512, 0), ((512, 1000), 333, 1)], ids=str
)
def test_gather(beside_torch, shape, count, axis):
    x, t = both(*shape)
    ids = np.random.default_rng(0).integers(0, shape[axis], count)
    theirs = torch.from_numpy(ids)
    beside_torch(
        "gather", lambda: ol.ops.gather(x, ids, axis), lambda: t.index_select(axis, theirs)
    )


@pytest.mark.parametrize("shape", [(1, 160, 160, 24), (8, 128, 768), (50_001, 3)], ids=str)
def test_concat(beside_torch, shape):
    xs, ts = zip(*[both(*shape) for _ in range(4)], strict=True)
    beside_torch("concat", lambda: ol.ops.concat(xs, -1), lambda: torch.cat(ts, -1))


@pytest.mark.parametrize("step", [1, 2])
def test_slice(beside_torch, step):
    x, t = both(8, 128, 1152)
    beside_torch(
        "slice",
        lambda: ol.ops.slice(x, [384], [768], [2], [step]),
        lambda: t[..., 384:768:step].contiguous(),
    )


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_pad(beside_torch, mode):
    x, t = both(1, 32, 112, 112)
    beside_torch(
        "pad",
        lambda: ol.ops.pad(x, [1, 2, 1, 2], mode, axes=[2, 3]),
        lambda: F.pad(t, (2, 2, 1, 1), mode),
    )


POOLS = [((1, 112, 112, 64), 3, 2, 1), ((1, 20, 20, 256), 5, 1, 2), ((4, 57, 43, 19), 2, 2, 0)]


@pytest.mark.parametrize(("shape", "kernel", "stride", "pad"), POOLS, ids=str)
def test_max_pool(beside_torch, shape, kernel, stride, pad):
    x, t = both(*shape)
    t = t.permute(0, 3, 1, 2)
    beside_torch(
        "max_pool",
        lambda: ol.ops.max_pool(x, kernel, stride, pad),
        lambda: F.max_pool2d(t, kernel, stride, pad).permute(0, 2, 3, 1),
    )


@pytest.mark.parametrize(("shape", "kernel", "stride", "pad"), POOLS, ids=str)
def test_average_pool(beside_torch, shape, kernel, stride, pad):
    x, t = both(*shape)
    t = t.permute(0, 3, 1, 2)
    beside_torch(
        "average_pool",
        lambda: ol.ops.average_pool(x, kernel, stride, pad, count_include_pad=True),
        lambda: F.avg_pool2d(t, kernel, stride, pad).permute(0, 2, 3, 1),
    )


@pytest.mark.parametrize("shape", [(1, 7, 7, 2048), (1, 160, 160, 96)], ids=str)
def test_global_average(beside_torch, shape):
    x, t = both(*shape)
    t = t.permute(0, 3, 1, 2)
    beside_torch(
        "adaptive_average_pool",
        lambda: ol.ops.adaptive_average_pool(x),
        lambda: F.adaptive_avg_pool2d(t, 1).permute(0, 2, 3, 1),
    )


RESIZES = {
    "nearest": {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    "bilinear": {"mode": "linear"},
    "bicubic": {"mode": "cubic"},
}


@pytest.mark.parametrize("mode", RESIZES)
@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@pytest.mark.parametrize(("channels", "side", "to"), [(96, 40, 80), (3, 701, 224)])
def test_resize(beside_torch, channels, side, to, layout, mode):
    last = layout == "nhwc"
    x, t = both(1, side, side, channels) if last else both(1, channels, side, side)
    t = t.permute(0, 3, 1, 2) if last else t
    axes, back = ([1, 2], (0, 2, 3, 1)) if last else ([2, 3], (0, 1, 2, 3))
    beside_torch(
        "resize",
        lambda: ol.ops.resize(x, [to, to], axes=axes, **RESIZES[mode]),
        lambda: F.interpolate(t, [to, to], mode=mode).permute(back),
    )


def test_transpose_at_ten_times_the_size(race):
    """Both are far larger than the caches."""
    small, large = np.ones((3000, 4000), np.float32), np.ones((10_000, 12_000), np.float32)
    seconds = race(
        {"large": lambda: ol.ops.transpose(large), "small": lambda: ol.ops.transpose(small)},
        rounds=3,
    )
    race.report("time at ten times the size", seconds["large"] / seconds["small"], at_most=13)
