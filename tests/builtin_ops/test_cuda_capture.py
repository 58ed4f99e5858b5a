"""The built-ins that use scratch memory, check their indices or start cuBLAS, in a CUDA graph."""

import pytest

import oarlock as ol

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.mark.parametrize("name", ["sum", "gather", "cublas"])
def test_a_replay_gives_what_pytorch_gives(torch, name):
    if name == "cublas" and "cublas@cuda" not in ol.ops.matmul.variants:
        pytest.skip("the toolkit has no cuBLAS")
    x, indices = torch.zeros(3, 40_001, device="cuda"), torch.tensor([2, -3], device="cuda")
    ours, theirs = {
        "sum": (lambda: ol.ops.sum(x, [1]).flatten(), lambda: x.sum(1)),
        "gather": (lambda: ol.ops.gather(x, indices), lambda: x[indices]),
        "cublas": (lambda: ol.ops.matmul.using("cublas")(x, x.T), lambda: x @ x.T),
    }[name]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ours()
    for _ in range(2):
        x.random_(-3, 4)  # The sums are exact.
        graph.replay()
        assert torch.equal(y, theirs())
