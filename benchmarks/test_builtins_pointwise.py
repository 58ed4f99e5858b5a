"""The elementwise ops, reductions and normalisations beside PyTorch's, in float32."""

import numpy as np
import pytest

import oarlock as ol

torch = pytest.importorskip("torch")
F = torch.nn.functional

ACTIVATIONS = [(128, 384), (128, 1536), (1, 112, 112, 64), (8, 512, 3072), (37, 1001), (1009, 1013)]
ROWS = [(128, 384), (512, 768), (2048, 4096), (1, 4096), (37, 1001), (5000, 17), (3, 100_003)]
ADDENDS = [
    *[(shape, shape) for shape in ACTIVATIONS],
    ((512, 768), (768,)),
    ((1, 64, 56, 56), (64, 1, 1)),
    ((4, 512, 7, 7), (512, 1, 1)),
    ((1, 12, 128, 128), (1, 1, 1, 128)),
    ((224, 224, 3), (3,)),
    ((30_011, 5), (30_011, 1)),
    ((999, 1), (1, 333)),
    ((4001, 33), (33,)),
    ((3001, 16), (16,)),
    ((16, 128, 64), (128, 64)),
    ((8, 197, 100), (8, 1, 100)),
]
SOFTMAXES = [
    *[(shape, -1) for shape in [*ROWS, (12, 128, 128), (8, 30_522), (20_000, 3)]],
    ((1, 21, 128, 128), 1),
    ((1000, 333), 0),
    ((500, 100, 3), 1),
]
SUMS = [
    ((1 << 16,), None),
    ((1009, 1013), None),
    ((8, 512, 3072), None),
    *[(shape, -1) for shape in ROWS],
    *[(shape, 0) for shape in ROWS],
    ((8, 128, 384), 1),
    ((8, 64, 56, 56), (0, 2, 3)),
    ((8, 512, 7, 7), (2, 3)),
    ((8, 7, 7, 512), (1, 2)),
    ((100_003, 3), 0),
    ((20_000, 4, 3), 1),
]


def data(*shapes):
    """Arrays, and tensors of the same values. Each side has them from its own allocator."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    return *arrays, *map(torch.tensor, arrays)


@pytest.mark.parametrize("shapes", ADDENDS, ids=str)
def test_add(beside_torch, shapes):
    a, b, ta, tb = data(*shapes)
    beside_torch("add", lambda: ol.ops.add(a, b), lambda: torch.add(ta, tb))


@pytest.mark.parametrize("shape", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("name", ["relu", "tanh", "gelu"])
def test_activation(beside_torch, name, shape):
    x, tx = data(shape)
    ours = getattr(ol.ops, name)
    theirs = {"relu": torch.relu, "tanh": torch.tanh, "gelu": F.gelu}[name]
    beside_torch(name, lambda: ours(x), lambda: theirs(tx))


@pytest.mark.parametrize("case", SOFTMAXES, ids=str)
def test_softmax(beside_torch, case):
    (x, tx), axis = data(case[0]), case[1]
    beside_torch("softmax", lambda: ol.ops.softmax(x, axis), lambda: torch.softmax(tx, axis))


@pytest.mark.parametrize("shape", ROWS, ids=str)
def test_layer_norm(beside_torch, shape):
    row = shape[-1:]
    x, w, b, tx, tw, tb = data(shape, row, row)
    beside_torch(
        "layer_norm", lambda: ol.ops.layer_norm(x, w, b), lambda: F.layer_norm(tx, row, tw, tb)
    )


@pytest.mark.parametrize("shape", ROWS, ids=str)
def test_rms_norm(beside_torch, shape):
    row = shape[-1:]
    x, w, tx, tw = data(shape, row)
    beside_torch("rms_norm", lambda: ol.ops.rms_norm(x, w), lambda: F.rms_norm(tx, row, tw, 1e-6))


@pytest.mark.parametrize("case", SUMS, ids=str)
def test_sum(beside_torch, case):
    (x, tx), axes = data(case[0]), case[1]
    beside_torch("sum", lambda: ol.ops.sum(x, axes), lambda: torch.sum(tx, axes))


@pytest.mark.parametrize("name", ["relu", "softmax", "layer_norm", "sum"])
def test_time_at_ten_times_the_size(race, name):
    """Both sizes are beyond the caches."""
    op, large = getattr(ol.ops, name), np.ones((160_000, 1000), np.float32)
    seconds = race({"640 MB": lambda: op(large), "64 MB": lambda: op(large[:16_000])}, rounds=3)
    race.report("ratio", seconds["640 MB"] / seconds["64 MB"], at_most=15)
