"""What an op costs inside a framework, beside that framework's own ways."""

import functools
import timeit
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol

EXAMPLE = Path(__file__).parent.parent / "examples" / "custom_op" / "rms_norm.cc"
torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def op():
    return ol.load(EXAMPLE).rms_norm


@pytest.fixture(scope="module")
def custom_op(op):
    """The same kernels, registered by hand as PyTorch's manual advises."""
    grad = op.grad

    def data(x):
        return x.detach() if x.requires_grad else x

    @torch.library.custom_op("peer::rms_norm", mutates_args=())
    def forward(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
        return op(data(x), data(weight), eps)

    @torch.library.custom_op("peer::rms_norm_grad", mutates_args=())
    def backward(
        x: torch.Tensor, weight: torch.Tensor, grad_y: torch.Tensor, eps: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return grad(data(x), data(weight), grad_y, eps)

    def keep(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.eps = inputs[2]

    forward.register_autograd(
        lambda ctx, grad_y: (*backward(*ctx.saved_tensors, grad_y, ctx.eps), None),
        setup_context=keep,
    )
    return forward


def timed(function, calls):
    return lambda: timeit.timeit(function, number=calls) / calls


@pytest.mark.parametrize("mode", ["plain", "recorded", "with backward"])
def test_a_tiny_call(race, op, custom_op, mode):
    x, weight = (torch.ones(shape, requires_grad=mode != "plain") for shape in [(1, 8), (8,)])
    upstream = torch.ones(1, 8)

    def step(function):
        if mode == "with backward":
            return lambda: torch.autograd.grad(function(x, weight), (x, weight), upstream)
        return lambda: function(x, weight)

    contenders = {"to_torch": ol.to_torch(op), "custom_op": custom_op}
    seconds = race({name: timed(step(f), 200) for name, f in contenders.items()}, self_timed=True)
    race.report("time over custom_op's", seconds["to_torch"] / seconds["custom_op"], at_most=1)


@pytest.mark.parametrize("threads", [1, 2])
def test_forward_and_backward_at_a_real_size(race, request, op, threads):
    for module in (ol, torch):
        request.addfinalizer(functools.partial(module.set_num_threads, module.get_num_threads()))
        module.set_num_threads(threads)
    x, weight = torch.randn(8, 512, 768, requires_grad=True), torch.randn(768, requires_grad=True)
    upstream, ours = torch.randn(x.shape), ol.to_torch(op)

    def step(forward):
        return lambda: torch.autograd.grad(forward(), (x, weight), upstream)

    contenders = {
        "to_torch": step(lambda: ours(x, weight)),
        "torch": step(lambda: torch.nn.functional.rms_norm(x, [768], weight, 1e-6)),
    }
    torch.testing.assert_close(*(each() for each in contenders.values()), rtol=1e-3, atol=1e-3)
    seconds = race(contenders, rounds=7, pause=0.02)
    race.report("speed over torch's", seconds["torch"] / seconds["to_torch"], at_least=1)


def test_vmap_beside_one_call(race, op):
    x, weight, ours = torch.randn(4096, 768), torch.randn(768), ol.to_torch(op)
    mapped = torch.vmap(ours, (0, None))
    seconds = race({"vmap": lambda: mapped(x, weight), "one call": lambda: ours(x, weight)})
    race.report("time over one call's", seconds["vmap"] / seconds["one call"])


def test_writing_one_row_of_a_view_of_a_cache(race):
    op = ol.load(Path(__file__).with_name("put_row.cc")).put_row
    ours, row, index = ol.to_torch(op), torch.randn(1024), torch.tensor([7])
    kv = torch.zeros(8192, 2, 1024)

    @torch.library.custom_op("peer::put_row", mutates_args=["cache"])
    def custom_op(cache: torch.Tensor, row: torch.Tensor, index: int) -> None:
        op(cache, row, index)

    contenders = {
        "to_torch": lambda: ours(kv[:, 0], row, 7),
        "custom_op": lambda: custom_op(kv[:, 0], row, 7),
        "index_copy_": lambda: kv[:, 0].index_copy_(0, index, row[None]),
    }
    for write in contenders.values():
        kv.zero_()
        write()
        assert torch.equal(kv[7, 0], row) and kv.count_nonzero() == len(row)
    seconds = race({name: timed(f, 200) for name, f in contenders.items()}, self_timed=True)
    race.report("time over custom_op's", seconds["to_torch"] / seconds["custom_op"], at_most=1)
    # A copy of the view, which has 32 MiB, would take a thousand times as long.
    race.report("time over PyTorch's own", seconds["to_torch"] / seconds["index_copy_"], at_most=10)


def test_a_tiny_call_under_jit(race, op):
    jax = pytest.importorskip("jax")
    x, weight = jax.numpy.ones((1, 8)), jax.numpy.ones(8)
    contenders = {
        "to_jax": jax.jit(ol.to_jax(op)),
        "jax.numpy": jax.jit(lambda x, w: x * jax.lax.rsqrt((x * x).mean(-1)[:, None] + 1e-6) * w),
    }
    np.testing.assert_allclose(*(each(x, weight) for each in contenders.values()), rtol=1e-6)
    seconds = race(
        {
            name: timed(lambda each=each: each(x, weight).block_until_ready(), 500)
            for name, each in contenders.items()
        },
        self_timed=True,
    )
    race.report("time over jax.numpy's", seconds["to_jax"] / seconds["jax.numpy"])
