from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import oarlock as ol

torch = pytest.importorskip("torch")
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


@pytest.fixture(scope="module")
def mixed():
    library = ol.load(Path(__file__).with_name("mixed.cc"))
    return SimpleNamespace(**{op.__name__: ol.to_torch(op) for op in library})


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def ones(*dtypes, **options):
    return [torch.ones(2, dtype=dtype, **options) for dtype in dtypes]


@pytest.mark.parametrize("low", [BF16, F16], ids=str)
@pytest.mark.parametrize("name", ["fixed", "single", "generic"])
@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_an_op_after_a_linear_layer_trains(mixed, name, low, wrap):
    torch.manual_seed(0)
    linear, w, x = torch.nn.Linear(8, 8), torch.randn(8, requires_grad=True), torch.randn(4, 8)

    def run(op, wrap):
        def model(x):
            with torch.autocast("cpu", low):
                return op(linear(x), w=w)

        y = wrap(model)(x)
        return y, *torch.autograd.grad(y.square().sum(), [linear.weight, w])

    expected = run(lambda h, w: h.float() * w, lambda f: f)
    torch.testing.assert_close(run(getattr(mixed, name), wrap), expected)


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("generic", (BF16, BF16), BF16),
        ("generic", (F32, F32), F32),
        ("generic", (F64, F64), F64),
        ("generic", (BF16, F32), F32),
        ("generic", (BF16, F16), F32),
        ("single", (BF16, BF16), F32),
        ("narrow", (F32, BF16), BF16),
        ("narrow", (F32, F32), BF16),
        ("narrow", (F16, F16), F16),
    ],
    ids=str,
)
def test_the_dtype_that_an_op_runs_in(mixed, name, given, expected):
    op = getattr(mixed, name)
    with torch.autocast("cpu", BF16):
        assert op(*ones(*given)).dtype == expected
        assert torch.vmap(op)(*(x[None] for x in ones(*given))).dtype == expected
        with torch.inference_mode():
            assert op(*ones(*given)).dtype == expected


def checkpointed(function):
    return lambda *args: torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=True)


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, compiled, torch.vmap, checkpointed],
    ids=["eager", "compiled", "vmap", "checkpointed"],
)
def test_a_gradient_without_a_16_bit_kernel_runs_in_float32(mixed, wrap):
    x = torch.tensor([[1, 2]], dtype=BF16, requires_grad=True)
    with torch.autocast("cpu", BF16):
        y = wrap(lambda x: mixed.generic(x, x.flatten() * 3))(x)
    y.sum().backward()
    assert y.dtype == x.grad.dtype == BF16
    assert x.grad.tolist() == [[6, 12]]


def test_such_a_gradient_under_func_grad_and_with_a_dtype_to_give(mixed):
    [x] = ones(BF16)
    with torch.autocast("cpu", BF16):
        by_func = torch.func.grad(lambda x: torch.vmap(mixed.generic)(x, x).sum())(x[None])
        through_f32 = torch.func.grad(lambda x: mixed.total(x))(x)
    torch.testing.assert_close([by_func, through_f32], [2 * x[None], x])


def test_a_graph_that_was_made_in_float32_follows_autocast(mixed):
    class Model(torch.nn.Linear):
        def forward(self, x):
            return mixed.fixed(super().forward(x), self.bias)

    model, x = Model(2, 2), torch.ones(2)
    graphs = torch.export.export(model, (x,)).module(), torch.fx.symbolic_trace(model)
    with torch.autocast("cpu", BF16):
        torch.testing.assert_close([graph(x) for graph in graphs], [model(x)] * 2)


def test_nothing_is_cast_outside_autocast_or_from_float64(mixed):
    with pytest.raises(TypeError, match="bfloat16"):
        mixed.fixed(*ones(BF16, F32))
    with torch.autocast("cpu", BF16), pytest.raises(TypeError, match="float64"):
        mixed.generic(*ones(F64, F32))


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("name", "dtypes"),
    [("store", (F32, BF16)), ("store", (BF16, F32)), ("store_f32", (BF16, BF16))],
    ids=str,
)
def test_a_mut_tensor_is_changed_and_keeps_its_dtype(mixed, name, dtypes, wrap):
    op, (cache, x) = getattr(mixed, name), ones(*dtypes)
    cache /= 3
    untouched = cache[1].item()
    with torch.autocast("cpu", BF16):
        wrap(lambda cache, x: op(cache, x))(cache, x[:1] * 5)
    assert cache.tolist() == [5, untouched]


def test_a_mut_tensor_is_neither_narrowed_nor_differentiated(mixed):
    with torch.autocast("cpu", BF16):
        with pytest.raises(TypeError, match=r"cache.*float32"):
            mixed.store_bf16(torch.ones(2), torch.ones(1))
        with pytest.raises(NotImplementedError, match="no gradient through a mut input"):
            mixed.store_f32(ones(BF16, requires_grad=True)[0] * 1, torch.ones(1))


def test_lists_indices_and_dtype_attributes(ops):
    text = "pick(x: f32[n], at: I[k], like: U[], to: dtype[U] = f16) -> (y: U[k])"
    pick = ol.to_torch(ol.define(text, lambda x, at, like, to: x[at].astype(to)))
    with torch.autocast("cpu", BF16):
        assert ol.to_torch(ops.join)(ones(BF16, F32)).dtype == F32
        arguments = torch.arange(3, dtype=BF16), torch.tensor([2]), torch.ones(())
        assert pick(*arguments).dtype == F16
        assert pick(*arguments, F32).tolist() == [2]


def test_the_users_own_rule_still_applies():
    op = ol.to_torch(ol.define("own_rule(x: T[n]) -> (y: T[n])", np.negative))
    torch.library.register_autocast(op, "cpu", F16)
    with torch.autocast("cpu", BF16):
        assert op(torch.ones(2)).dtype == F16


@pytest.mark.parametrize("low", [BF16, F16], ids=str)
def test_cuda_tensors_follow_cudas_autocast(mixed, request, low):
    """On fake tensors, which need no card."""
    from torch._subclasses import FakeTensorMode

    before = torch.get_autocast_dtype("cuda")
    request.addfinalizer(lambda: torch.set_autocast_dtype("cuda", before))
    request.addfinalizer(lambda: torch.set_autocast_enabled("cuda", False))
    with FakeTensorMode():
        x, w = ones(low, F32, device="cuda")
        with torch.autocast("cpu"), pytest.raises(TypeError):
            mixed.fixed(x, w)
        torch.set_autocast_dtype("cuda", low)
        torch.set_autocast_enabled("cuda", True)
        assert [mixed.fixed(x, w).dtype, mixed.narrow(x, w).dtype] == [F32, low]
        with pytest.raises(TypeError):
            mixed.fixed(*ones(low, F32))
