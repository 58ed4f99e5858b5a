"""Tensors of other frameworks, by DLPack."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oarlock as ol

X = np.arange(12, dtype=np.float32).reshape(3, 4)


class Current:
    """A producer that offers nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class Old(Current):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def jnp():
    return pytest.importorskip("jax.numpy")


@pytest.mark.parametrize("producer", [Current, Old])
def test_any_producer_is_read_and_written_in_place(forms, producer):
    assert forms.address(producer(X[1:])) == X[1:].ctypes.data
    y = np.zeros((4, 3), np.float32).T
    forms.add_reversed(producer(y), producer(X[::-1, ::-1]))
    assert_array_equal(y, X)


def test_a_producers_memory_is_held_by_a_view_and_then_let_go(forms):
    array = X.copy()
    alive = weakref.ref(array)
    view = forms.reshape(Current(array), [12])
    del array
    assert alive() is not None
    del view
    gc.collect()
    assert alive() is None


def test_a_read_only_export_is_not_written(forms):
    with pytest.raises(ValueError, match="y is read-only"):
        forms.add_reversed(Current(np.broadcast_to(X, X.shape)), X)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_torch_tensors_go_in_uncopied_and_come_out(forms, torch, dtype):
    x = torch.tensor(X, dtype=getattr(torch, dtype))
    assert forms.address(x[1:]).item() == x[1:].data_ptr()
    torch.testing.assert_close(forms.affine(x.T, x[:, 0]), x.T * x[:, 0], rtol=0, atol=0)


def test_torch_tensors_serve_as_out_mut_lists_and_empties(forms, torch):
    x, y = torch.tensor(X), torch.zeros(4, 3).T
    assert forms.reverse(x, out=y) is y
    forms.add_reversed(y, x)
    assert torch.equal(y, 2 * x.flip(0, 1))
    assert [type(each) for each in forms.flatten_all([x, X])] == [torch.Tensor] * 2
    assert forms.reverse(torch.empty(0, 8)).shape == (0, 8)
    assert forms.convert(x, torch.float64).dtype == torch.float64
    assert forms.positive(x[0])[1].tolist() == [1, 2, 3]


def test_a_tensor_that_requires_grad_is_refused(forms, torch):
    with pytest.raises(TypeError, match=r"reverse: x requires grad.*ol\.to_torch"):
        forms.reverse(torch.ones(3, requires_grad=True))


def test_a_lazily_negated_torch_tensor_is_never_read_with_the_wrong_sign(forms, torch):
    with pytest.raises(TypeError, match=r"resolve_neg"):
        forms.reverse(torch.tensor([1 + 2j]).conj().imag)


def test_a_tensor_without_memory_is_refused(forms, torch):
    with pytest.raises(TypeError, match="reverse: x cannot be passed by DLPack"):
        forms.reverse(torch.ones(3, device="meta"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_jax_arrays_go_in_and_come_out(forms, jnp, dtype):
    x = jnp.asarray(X, dtype)
    y = forms.affine(x, x[0])
    assert type(y) is type(x)
    assert_array_equal(np.asarray(y), np.asarray(x * x[0]), strict=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_view_of_a_jax_array_is_a_jax_array(forms, jnp, dtype):
    x = jnp.asarray(X, dtype)
    y = forms.reshape(x, [12])
    assert type(y) is type(x)
    assert_array_equal(np.asarray(y), np.asarray(x).ravel(), strict=True)


@pytest.mark.parametrize("value", [np.int64(2**40 + 1), np.float64(1 + 2**-40)], ids=str)
def test_a_jax_result_keeps_its_64_bits_without_x64_mode(forms, jnp, value):
    x, wide = jnp.asarray(X), np.full(3, value)
    fill = ol.define(f"fill(x: f32[...]) -> (y: {value.dtype.kind}64[3])", lambda x: wide)
    for y in (fill(x), forms.reshape(fill(x), [3])):
        assert type(y) is type(x)
        assert_array_equal(np.asarray(y), wide, strict=True)
    assert jnp.zeros(1, float).dtype == np.float32


def test_a_jax_array_is_never_written(forms, jnp):
    with pytest.raises(ValueError, match="y is read-only"):
        forms.add_reversed(jnp.asarray(X), X)


def test_a_torch_result_outlives_its_call_and_the_next_call_gets_new_memory(forms, torch):
    x = torch.tensor(X)
    first, second = forms.reverse(x), forms.reverse(2 * x)
    assert type(forms.reverse(X)) is np.ndarray
    gc.collect()
    assert torch.equal(2 * first, second)
    with pytest.raises(TypeError, match="requires grad"):
        forms.reverse(torch.nn.Parameter(x))
    with pytest.raises(TypeError, match="reverse: x cannot be passed by DLPack"):
        forms.reverse(x.to_sparse())


def test_paddle_tensors_pass_as_themselves(forms):
    paddle = pytest.importorskip("paddle")
    x, y = paddle.to_tensor(X), paddle.zeros([3, 4])
    assert forms.address(x).item() == x.data_ptr()
    result = forms.affine(x.T, x[:, 0])
    assert type(result) is paddle.Tensor and result.stop_gradient
    assert_array_equal(result.numpy(), X.T * X[:, 0], strict=True)
    assert forms.reverse(x, out=y) is y
    assert_array_equal(y.numpy(), X[::-1, ::-1])
    assert forms.reverse(paddle.zeros([0, 8])).shape == [0, 8]
    x.stop_gradient = False
    with pytest.raises(TypeError, match=r"reverse: x requires grad.*ol\.to_paddle"):
        forms.reverse(x)


def test_a_repeated_call_looks_at_each_torch_tensor_anew(forms, torch):
    x = torch.tensor(X[:, :3].copy())
    misaligned = torch.frombuffer(bytearray(b"\0" + x.numpy().tobytes()), dtype=x.dtype, offset=1)
    for other in (x.T, x[:2], x[:1].expand(3, 3), misaligned.view(3, 3), 2 * x):
        forms.reverse(x)
        assert torch.equal(forms.reverse(other), other.flip(0, 1))
    for refused in (torch._neg_view(x), x.clone().requires_grad_()):
        forms.reverse(x)
        with pytest.raises(TypeError, match=r"resolve_neg|requires grad"):
            forms.reverse(refused)
    expected = x.flip(0, 1)
    forms.reverse(x)
    assert torch.equal(forms.reverse(x, out=x), expected)
