"""CUDA kernels beside PyTorch's, on tensors well beyond a card's L2 cache, timed by events."""

from pathlib import Path

import pytest

import oarlock as ol
from oarlock.op_registry import cuda

EXAMPLE = Path(__file__).parent.parent / "examples" / "custom_op" / "rms_norm.cu"
CALLS = 20

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("shape", [(131072, 384), (65536, 1024), (16384, 4096)], ids=str),
]


@pytest.fixture(scope="module")
def torch():
    if problem := cuda.missing():
        pytest.skip(problem)
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.fixture
def x(torch, shape):
    torch.manual_seed(0)
    return torch.randn(shape, device="cuda")


@pytest.fixture
def contest(torch, race, x):
    """Races two calls that must each read or write `passes` tensors of the size of `x`."""

    def timed(function):
        def calls():
            for _ in range(CALLS):
                function()

        function()
        # PyTorch's default stream is the one that these events are on.
        return lambda: cuda.seconds(calls, x.device.index) / CALLS

    def run(ours, theirs, passes=2):
        torch.testing.assert_close(ours(), theirs(), rtol=1e-3, atol=1e-2)
        seconds = race({"oarlock": timed(ours), "torch": timed(theirs)}, self_timed=True)
        card = cuda.cards()[x.device.index]
        race.report("speed over torch's", seconds["torch"] / seconds["oarlock"], at_least=1)
        share = passes * x.nbytes / seconds["oarlock"] / card.bytes_per_second
        race.report(f"share of the peak bandwidth of the {card.model}", share)

    return run


def test_the_example(torch, contest, x):
    op, weight = ol.load(EXAMPLE).rms_norm, torch.randn_like(x[0])
    contest(lambda: op(x, weight), lambda: torch.rms_norm(x, weight.shape, weight, 1e-6))


def test_the_examples_gradient(torch, contest, x):
    op, weight, upstream = ol.load(EXAMPLE).rms_norm, torch.randn_like(x[0]), torch.randn_like(x)
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = torch.rms_norm(leaves[0], weight.shape, leaves[1], 1e-6)
    contest(
        lambda: op.grad(x, weight, upstream),
        lambda: torch.autograd.grad(y, leaves, upstream, retain_graph=True),
        passes=3,
    )


def test_softmax(torch, contest, x):
    op = ol.ops.softmax
    contest(lambda: op(x), lambda: torch.softmax(x, -1))


def test_layer_norm(torch, contest, x):
    op, weight, bias = ol.ops.layer_norm, torch.randn_like(x[0]), torch.randn_like(x[0])
    contest(lambda: op(x, weight, bias), lambda: torch.layer_norm(x, weight.shape, weight, bias))
