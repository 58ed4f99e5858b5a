"""The ops that move data, and their gradients, on dtypes of every size and kind."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oarlock as ol
from oarlock.builtin_ops import catalog, logic_ref, movement_ref, transpose_ref
from oarlock.op_registry import dtypes

REFERENCES = vars(movement_ref) | vars(transpose_ref) | vars(logic_ref)


def moves(make):
    """Calls, as an op's name and its arguments. make(*shape) gives a tensor."""
    x, mask = make(3, 37, 40), np.random.default_rng(0).random((3, 37, 40)) < 0.5
    yield from [("transpose", x, perm) for perm in ([0, 2, 1], [1, 0, 2], [2, 1, 0])]
    yield "transpose", make(5, 3, 2), None
    yield "gather", x, np.int64([[4, -5], [4, 2]]), 2
    yield "slice", x, *np.int64([[-1, 4], [-9, 12], [0, 2], [-2, 3]])
    yield "concat", [x, make(3, 2, 40)], 1
    yield "split", x, None, 2, 2
    yield "broadcast_to", make(3, 1, 1), np.int64([2, 3, 4, 20])
    yield "tile", make(3, 2), np.int64([2, 3])
    for mode, value in [("constant", None), ("constant", make()), ("reflect", None)]:
        yield "pad", make(3, 4), np.int64([1, 2, 2, 1]), mode, value
    yield "where", mask, x, make(37, 1)
    yield "where", mask.reshape(-1, 3), make(1480, 1), make(3)  # Short rows are gathered.
    yield "where", np.array([[True], [False]]), make(), make(2, 300)


@pytest.mark.parametrize("name", ["f8e4m3", "u16", "u32", "c64", "c128"])
@pytest.mark.parametrize("target", ["cpu", "cudasim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_bit_of_an_element_is_moved(name, target):
    rng, dtype = np.random.default_rng(0), dtypes.to_numpy(name)

    def make(*shape):  # Below 127, no byte is part of a NaN.
        return rng.integers(0, 127, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]

    for op_name, *arguments in moves(make):
        op = getattr(ol.ops, op_name)
        if target == "cpu" or op_name in catalog.cuda_forms():
            got = (op if target == "cpu" else op.using(f"default@{target}"))(*arguments)
            assert_array_equal(got, REFERENCES[op_name](*arguments), op_name, strict=True)
    value = make()
    assert_array_equal(ol.ops.full([3, 50], value), np.full((3, 50), value), strict=True)


@pytest.mark.parametrize("name", dtypes.DIFFERENTIABLE)
def test_a_gradient_that_sums_rounds_once(name):
    rng, dtype = np.random.default_rng(0), dtypes.to_numpy(name)
    g = rng.integers(0, 8, (40, 3)) + 1j * rng.integers(-7, 1, (40, 3))
    g = g if name in dtypes.COMPLEX else g.real
    grad_y, mask, indices = g.astype(dtype), g.real > 3, np.arange(40) % 2

    def assert_is(got, expected):
        assert_array_equal(got, np.asarray(expected).astype(dtype), strict=True)

    for index_dtype in (np.int32, np.int64):
        got = ol.ops.gather.grad(indices.astype(index_dtype), grad_y, 0, (3, 3))
        assert_is(got, [g[::2].sum(0), g[1::2].sum(0), 0 * g[0]])
    assert_is(ol.ops.broadcast_to.grad(grad_y, (3,)), g.sum(0))
    assert_is(ol.ops.broadcast_to.grad(grad_y[:0], (3,)), 0 * g[0])
    assert_is(ol.ops.pad.grad([38, 0], "edge", [0], grad_y, (2, 3)), [g[:-1].sum(0), g[-1]])
    grad_a, grad_b = ol.ops.where.grad(mask, grad_y, (3,), (40, 3))
    assert_is(grad_a, (g * mask).sum(0))
    assert_is(grad_b, g * ~mask)


@pytest.mark.parametrize("name", dtypes.COMPLEX)
@pytest.mark.parametrize("shapes", [((5, 300), (300,)), ((700, 1), (700, 3)), ((), (9,))])
def test_complex_numbers_add(name, shapes):
    rng, dtype = np.random.default_rng(0), dtypes.to_numpy(name)
    a, b = (np.asarray(rng.random(s) + 1j * rng.random(s), dtype) for s in shapes)
    assert_array_equal(ol.ops.add(a, b), a + b, strict=True)


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("names", [("c64", "f64"), ("f32", "c128"), ("c128", "c64")])
def test_the_gradient_of_a_complex_cast_is_pytorchs(names):
    torch = pytest.importorskip("torch")
    source, target = (getattr(torch, dtypes.NUMPY_NAMES[name]) for name in names)
    x = torch.ones(2, dtype=source, requires_grad=True)
    grad_y = torch.tensor([1 + 2j, -3j]).to(target)
    x.to(target).backward(grad_y)
    assert torch.equal(ol.ops.cast.grad(grad_y, source), x.grad)
