"""A CUDA op inside the frameworks: in the simulator anywhere, and on a card where there is one."""

from pathlib import Path

import pytest

import oarlock as ol

PLACES = ["simulator", pytest.param("card", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def square():
    return ol.load(Path(__file__).with_name("square.cu")).square


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def require(has_cuda, framework):
    if not has_cuda:
        pytest.skip(f"this build of {framework} has no CUDA")


@pytest.mark.parametrize("place", PLACES)
def test_in_torch(square, torch, place):
    require(place == "simulator" or torch.cuda.is_available(), "PyTorch")
    op = ol.to_torch(square if place == "card" else square.using("default@cudasim"))
    x = torch.randn(70, 3, device="cuda" if place == "card" else "cpu").t().requires_grad_()
    for y in (op(x), torch.vmap(op)(x)):
        torch.testing.assert_close(y, x * x)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * x)
    torch.library.opcheck(op, (x,))


@pytest.mark.gpu
def test_torchs_current_stream_is_used(square, torch):
    require(torch.cuda.is_available(), "PyTorch")
    op, x = ol.to_torch(square), torch.zeros(4, 1000, device="cuda")
    op(x), torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # On any other stream, the op would run before the fill.
        x.fill_(3)
        assert op(x).eq(9).all()
        torch.cuda._sleep(10**8)
        x.fill_(4)
        assert torch.vmap(op)(x).eq(16).all()


@pytest.mark.gpu
def test_torch_captures_both_passes_in_a_cuda_graph(square, torch):
    require(torch.cuda.is_available(), "PyTorch")
    op, x = ol.to_torch(square), torch.zeros(4, 1000, device="cuda", requires_grad=True)

    def step():
        with torch.autocast("cuda", cache_enabled=False):
            y = op(x.half()) + torch.vmap(op)(x)
        return y.detach(), *torch.autograd.grad(y.sum(), x)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # PyTorch asks for a warm-up on a side stream.
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y, grad = step()
    x.detach().fill_(3)
    graph.replay()
    assert y.eq(18).all() and grad.eq(12).all()


@pytest.mark.parametrize("place", PLACES)
def test_in_jax(square, place):
    jax = pytest.importorskip("jax")
    require(place == "simulator" or jax.default_backend() == "gpu", "JAX")
    op = ol.to_jax(square if place == "card" else square.using("default@cudasim"))
    with jax.default_device(jax.devices("gpu" if place == "card" else "cpu")[0]):
        found = jax.jit(jax.vmap(jax.value_and_grad(op)))(jax.numpy.arange(3, dtype="float32"))
    assert [x.tolist() for x in found] == [[0, 1, 4], [0, 2, 4]]


@pytest.mark.parametrize("place", PLACES)
def test_in_paddle(square, place):
    paddle = pytest.importorskip("paddle")
    require(place == "simulator" or paddle.is_compiled_with_cuda(), "Paddle")
    op = ol.to_paddle(square if place == "card" else square.using("default@cudasim"))
    where = paddle.CUDAPlace(0) if place == "card" else paddle.CPUPlace()
    x = paddle.to_tensor([1.0, 3.0], place=where, stop_gradient=False)
    op(x).sum().backward()
    assert x.grad.tolist() == [2, 6]


def test_host_tensors_never_reach_a_cuda_kernel(square, torch):
    for function in (ol.to_torch(square), torch.vmap(ol.to_torch(square))):
        with pytest.raises(ValueError, match="CPU"):
            function(torch.ones(2))
