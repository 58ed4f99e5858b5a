"""Unsigned integers, 8-bit floats and complex numbers under PyTorch."""

import numpy as np
import pytest

import oarlock as ol

torch = pytest.importorskip("torch")


def tensor(array):
    return torch.tensor(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(*(x.contiguous().view(torch.uint8) for x in (a, b)))


def randn(count, dtype=torch.complex128):
    generator = torch.Generator().manual_seed(count)
    return torch.randn(count, dtype=dtype, generator=generator)


def test_a_view_of_each_passes_through_calls_vmap_and_autocast(layouts, rare):
    read, x = ol.to_torch(layouts.read_rows), tensor(rare)[:, 1:]
    y, facts = read(x)
    assert same_bits(y, x) and facts.tolist() == [x.data_ptr(), 4, 1]
    assert same_bits(torch.vmap(read)(x)[0], x)
    with torch.autocast("cpu", torch.bfloat16):
        assert same_bits(read(x)[0], x)
    assert read(x.to("meta"))[0].dtype == x.dtype


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_dtype_that_no_op_takes_is_named(layouts, device):
    with pytest.raises(TypeError, match="float8_e4m3fnuz"):
        ol.to_torch(layouts.read_rows)(torch.empty(2, dtype=torch.float8_e4m3fnuz, device=device))


def test_autocast_follows_where_and_casts_neither_to_nor_from_8_bit_floats_or_complex(layouts):
    copy = ol.to_torch(layouts.copy_floats)
    schema = "narrow(x: T[n]) -> (y: T[n]) where T in (f8e4m3, c64)"
    narrow = ol.to_torch(ol.define(schema, lambda x: x, library="autocast_rare"))
    x = torch.ones(3)
    with torch.autocast("cpu", torch.bfloat16):
        assert copy(x.bfloat16()).dtype == torch.float32
        for op, dtype in [
            (copy, torch.float8_e4m3fn),
            (copy, torch.complex64),
            (narrow, torch.float32),
            (narrow, torch.bfloat16),
        ]:
            with pytest.raises(TypeError, match=str(dtype).removeprefix("torch.")):
                op(x.to(dtype))
    with pytest.raises(TypeError, match="float64"):
        copy(x.double().to("meta"))


def test_complex_gradients_pass_gradcheck(complex_ops):
    twist, phasor, energy = map(ol.to_torch, vars(complex_ops).values())
    a, b = (x.requires_grad_() for x in randn(6).reshape(2, 3).clone())
    angle = randn(3, torch.float64).requires_grad_()
    for function, inputs in [(twist, (a, b)), (phasor, (angle,)), (energy, (a,))]:
        assert torch.autograd.gradcheck(function, inputs, check_batched_grad=True)
    torch.library.opcheck(twist, (a.detach().requires_grad_(), b.detach().requires_grad_()))


def test_lazy_conjugates_and_negatives_are_followed(complex_ops):
    twist, a = ol.to_torch(complex_ops.twist), randn(3).requires_grad_()
    ours, theirs = twist(a.conj(), a).conj(), (a.conj() ** 3).conj()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, a, a.detach()) for y in (ours, theirs)))
    rows = randn(6).reshape(2, 3)
    torch.testing.assert_close(torch.vmap(twist)(rows.conj(), rows), rows.conj() ** 3)


@pytest.mark.parametrize("batched", [False, True])
def test_mut_tensors_may_be_lazily_conjugated_or_negated(batched):
    def accumulate(z, r, step):
        z += step
        r += step.imag

    schema = "accumulate(z: mut c128[...], r: mut strided(all) f64[...], step: c128[...]) -> ()"
    op = ol.to_torch(ol.define(schema, accumulate, library="lazy_signs"))
    z, other, step = randn(9).reshape(3, 3).clone().unbind()
    z, r, step = z.conj(), other.conj().imag, step.conj()
    assert z.is_conj() and r.is_neg()
    expected = z + step, r + step.imag
    torch.vmap(op, out_dims=None)(z, r, step) if batched else op(z, r, step)
    torch.testing.assert_close((z, r), expected)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.complex64], ids=str)
def test_a_missing_gradient_is_an_error_unless_zeros_arrive(layouts, dtype):
    x = torch.ones(3).to(dtype).requires_grad_()
    y, _ = ol.to_torch(layouts.read_dense)(x)
    [grad] = torch.autograd.grad(y, x, torch.zeros_like(y), retain_graph=True)
    assert same_bits(grad, torch.zeros_like(x))
    with pytest.raises(NotImplementedError, match="has no gradient"):
        torch.autograd.grad(y, x, x.detach())
