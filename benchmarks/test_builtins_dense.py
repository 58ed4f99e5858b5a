"""matmul, convolution and attention beside PyTorch's, in float32."""

from pathlib import Path

import numpy as np
import pytest

import oarlock as ol

torch = pytest.importorskip("torch")
threadpoolctl = pytest.importorskip("threadpoolctl")
F = torch.nn.functional

PRODUCTS = [
    ((1024, 1024), (1024, 1024)),
    ((128, 384), (384, 1536)),
    ((128, 1536), (1536, 384)),
    ((4, 197, 768), (768, 768)),
    ((3136, 64), (64, 256)),
    ((49, 512), (512, 2048)),
    ((12, 128, 32), (12, 32, 128)),
    ((12, 128, 128), (12, 128, 32)),
    ((1, 2048), (2048, 1000)),
    ((8, 2048), (2048, 2048)),
    ((16, 2048), (2048, 2048)),
    ((64, 64), (64, 64)),
    ((257, 67), (67, 131)),
    ((999, 333), (333, 777)),
    ((4096, 1024), (1024,)),
    ((4096, 256), (256, 10)),
    ((1024, 1), (1, 1024)),
    ((100_000, 3), (3, 3)),
    ((50_000, 17), (17,)),
    ((16, 65_536), (65_536, 16)),
    ((10_000, 3, 3), (10_000, 3, 3)),
    ((1000, 16, 16), (1000, 16, 16)),
]
# (height and width, input channels, output channels, kernel, stride, groups)
LAYERS = [
    (224, 3, 64, 7, 2, 1),
    (224, 3, 32, 3, 2, 1),
    (56, 64, 64, 3, 1, 1),
    (14, 256, 256, 3, 1, 1),
    (7, 512, 512, 3, 1, 1),
    (56, 64, 256, 1, 1, 1),
    (7, 2048, 512, 1, 1, 1),
    (112, 16, 96, 1, 1, 1),
    (37, 19, 45, 3, 1, 1),
    (56, 128, 128, 3, 1, 32),
    (112, 32, 32, 3, 1, 32),
    (56, 144, 144, 3, 2, 144),
    (14, 384, 384, 3, 1, 384),
    (28, 240, 240, 5, 1, 240),
]
TRANSPOSED_LAYERS = [(80, 24, 24, 2, 2, 1), (160, 24, 1, 2, 2, 1), (32, 128, 64, 4, 2, 1)]
# (heads, queries, keys, depth, causal)
HEADS = [
    (12, 128, 128, 32, False),
    (12, 197, 197, 64, False),
    (4, 1024, 1024, 64, False),
    (4, 1024, 1024, 64, True),
    (32, 1, 1024, 128, False),
    (8, 40, 40, 15, False),
    (64, 49, 49, 32, False),
]


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize("shapes", PRODUCTS, ids=str)
def test_matmul(beside_torch, shapes):
    a, b = normal(*shapes)
    ta, tb = torch.tensor(a), torch.tensor(b)
    beside_torch("matmul", lambda: ol.ops.matmul(a, b), lambda: torch.matmul(ta, tb))


@pytest.mark.parametrize(
    ("name", "layer"),
    [("conv", x) for x in LAYERS] + [("conv_transpose", x) for x in TRANSPOSED_LAYERS],
    ids=str,
)
def test_convolution(beside_torch, name, layer):
    """Both sides are channels-last, and both repack the weight at every call."""
    size, c, o, kernel, stride, groups = layer
    channels = (c // groups, o) if name == "conv" else (o // groups, c)
    x, weight, bias = normal((1, size, size, c), (kernel, kernel, *channels), o)
    tx, tb = torch.tensor(x).permute(0, 3, 1, 2), torch.tensor(bias)
    tw = torch.tensor(weight).permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    ours, theirs, pad = getattr(ol.ops, name), getattr(F, f"{name}2d"), (kernel - 1) // 2
    beside_torch(
        name,
        lambda: ours(x, weight, bias, strides=[stride], pads=[pad], groups=groups),
        lambda: theirs(tx, tw, tb, stride=stride, padding=pad, groups=groups).permute(0, 2, 3, 1),
    )


@pytest.mark.parametrize("head", HEADS, ids=str)
def test_attention(beside_torch, head):
    heads, queries, keys, depth, causal = head
    arrays = normal(*[(1, heads, n, depth) for n in (queries, keys, keys)])
    tensors = [torch.tensor(x) for x in arrays]
    beside_torch(
        "attention",
        lambda: ol.ops.attention(*arrays, causal=causal),
        lambda: F.scaled_dot_product_attention(*tensors, is_causal=causal),
    )


@pytest.fixture(params=[1, 2], ids=["1 thread", "2 threads"])
def threads(request):
    before = ol.get_num_threads(), torch.get_num_threads()
    ol.set_num_threads(request.param)
    torch.set_num_threads(request.param)
    with threadpoolctl.threadpool_limits(request.param, "blas"):
        yield request.param
    ol.set_num_threads(before[0])
    torch.set_num_threads(before[1])


def test_sgemm_beside_numpy_and_the_fma_peak(race, threads):
    """The peak is that of one core, in the same race, times the threads."""
    peak, steps = ol.load(Path(__file__).with_name("fma_peak.cc")).fma_peak, 5_000_000
    a, b = normal((1024, 1024), (1024, 1024))
    ta, tb = torch.tensor(a), torch.tensor(b)
    contenders = {
        "oarlock": lambda: ol.ops.matmul(a, b),
        "numpy": lambda: a @ b,
        "torch": lambda: ta @ tb,
        "peak": lambda: peak(steps),
    }
    seconds = race(contenders, rounds=15, pause=0.1 * (threads - 1))
    speed, limit = 2 * 1024**3 / seconds["oarlock"], threads * peak(steps)[1] / seconds["peak"]
    race.report("GFLOP/s", speed / 1e9)
    race.report("share of the FMA peak", speed / limit)
    for peer in ("numpy", "torch"):
        race.report(f"speed over {peer}'s", seconds[peer] / seconds["oarlock"], at_least=1)


GROWING = {
    "matmul": lambda n: [(500 * n, 512), (512, 512)],
    "conv": lambda n: [(1, 56 * n, 56, 64), (3, 3, 64, 64)],
    "attention": lambda n: [(2, 512, 64), (2, 1024 * n, 64), (2, 1024 * n, 64)],
}


@pytest.mark.parametrize("name", GROWING)
def test_time_at_ten_times_the_work(race, name):
    op, small, large = getattr(ol.ops, name), normal(*GROWING[name](1)), normal(*GROWING[name](10))
    seconds = race({"large": lambda: op(*large), "small": lambda: op(*small)}, rounds=7)
    race.report("growth", seconds["large"] / seconds["small"], at_most=12)
