import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oarlock as ol

SCALE = "scale(x: T[...], k: float = 2) -> (y: T[...])"
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_a_python_op_is_called_and_registered_like_any_other():
    op = ol.define(SCALE, np.multiply)
    assert ol.registry["python.scale"] is op
    assert op.variants == ["default@python"]
    assert_array_equal(op(X.T), 2 * X.T, strict=True)
    out = np.empty((3, 2), np.float32).T
    assert op(X, k=3, out=out) is out
    assert_array_equal(out, 3 * X)
    with pytest.raises(TypeError, match="scale: k is of type str"):
        op(X, "3")


def test_a_gradient_says_what_it_needs_by_its_parameters():
    op = ol.define(
        "dot(x: T[m, n], w: T[n], ids: I[m], k: float) -> (y: T[m])",
        lambda x, w, ids, k: x @ w,
        grad=lambda grad_y, w, shape_x: (np.outer(grad_y, w), np.full(shape_x[1], 7.0)),
    )
    grad_x, grad_w = op.grad(X[:, 1], X[1], X.shape)
    assert_array_equal(grad_x, np.outer(X[:, 1], X[1]))
    assert grad_w.tolist() == [7, 7, 7]
    assert ol.registry["python.dot_grad"] is op.grad


def test_mut_bounded_and_saved():
    def take(x):
        kept = x[x > 3]
        x[...] = 0
        return kept, x

    x = X.ravel().copy()
    op = ol.define("take(x: mut T[n]) -> (kept: T[<=n], rest: saved T[n])", take)
    assert op(x).tolist() == [4, 5]
    assert not x.any()


def test_open_shapes_come_from_the_shape_function():
    schema = "cut(x: T[?], at: host i64[]) -> (parts: list[T[?]])"
    with pytest.raises(ol.SchemaError, match="needs shape="):
        ol.define(schema, np.split)
    op = ol.define(
        schema, lambda x, at: [x[:at], x[at:]], shape=lambda x, at: [(at,), (x[0] - at,)]
    )
    assert [part.tolist() for part in op(X[0], 1)] == [[0], [1, 2]]


@pytest.mark.parametrize("beyond", [2**31, -(2**31) - 1])
def test_an_integer_result_is_narrowed_only_if_it_fits(beyond):
    op = ol.define("pair(n: int) -> (y: i32[2])", lambda n: np.int64([0, n]))
    assert op(2**31 - 1).tolist() == [0, 2**31 - 1]
    with pytest.raises(ol.KernelError, match=f"y has {beyond}, which int32 cannot hold"):
        op(beyond)


@pytest.mark.parametrize("dtype", ["u8", "u16", "u32", "u64"])
def test_a_signed_result_serves_an_unsigned_output_unless_it_is_negative(dtype):
    op = ol.define(f"pair(n: int) -> (y: {dtype}[2])", lambda n: [0, n])
    assert op(255).tolist() == [0, 255]
    with pytest.raises(ol.KernelError, match=r"y has -1, which uint\d+ cannot hold"):
        op(-1)


def test_a_result_beyond_f8e4m3_saturates_as_in_a_kernel():
    op = ol.define("narrow(x: f32[n]) -> (y: f8e4m3[n])", lambda x: x)
    y = op(np.float32([1.1, 1000, -np.inf, np.nan]))
    np.testing.assert_array_equal(y.astype("f4"), [1.125, 448, -448, np.nan])


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x, k: x[0], ol.KernelError, r"y has shape \(3,\), expected \(2, 3\)"),
        (lambda x, k: x * 1j, ol.KernelError, "y has dtype complex64, expected float32"),
        (lambda x, k: None, ol.KernelError, "y is None"),
        (lambda x, k: x.fill(0), ValueError, "read-only"),
        (lambda x, k: {}["mine"], KeyError, "mine"),
    ],
)
def test_a_wrong_result_is_refused_and_an_exception_passes_through(function, error, message):
    with pytest.raises(error, match=message):
        ol.define(SCALE, function)(X)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("(x: T[n]) -> (y: T[n])", "must start with the op's name"),
        (SCALE, r"the function cannot take \(x, k\)"),
        ("flat(x: T[m, n]) -> (y: view(x) T[m * n])", "a view has no function"),
    ],
)
def test_a_bad_definition_is_refused(schema, message):
    with pytest.raises(ol.SchemaError, match=message):
        ol.define(schema, lambda x: x)


def test_arguments_that_a_function_keeps_stay_valid():
    kept = []
    ol.define("keep(x: T[...]) -> ()", kept.append)(np.full(1 << 20, 3.0)[::2])
    gc.collect()
    assert (kept[0] == 3).all()


def test_a_replaced_op_lets_its_function_go():
    def first(x, k):
        return x

    alive = weakref.ref(first)
    ol.define(SCALE, first)
    ol.define(SCALE, np.multiply)
    del first
    gc.collect()
    assert alive() is None
