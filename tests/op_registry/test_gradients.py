"""The op that OL_GRAD's string derives from the forward schema."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oarlock as ol
from oarlock.op_registry import introspection


def derive(schema, picks):
    return ol.define(f"derived{schema}", lambda *_: None, grad=(picks, print), shape=print).grad


@pytest.mark.parametrize(
    ("schema", "picks", "expected"),
    [
        (
            "(x: T[..., n], w: T[n], eps: float = 1e-6) -> (y: T[..., n]) where n >= 1, eps > 0",
            "(y, w, grad_y) -> (grad_x, grad_w | None)",
            "(y: T[..., n], w: T[n], grad_y: T[..., n]) -> (grad_x: T[..., n], grad_w: T[n] | None)"
            " where n >= 1",
        ),
        (
            "(x: T[m, n]) -> (out: T[m], lse: saved f32[m])",
            "(lse, grad_out, shape(x)) -> (grad_x)",
            "(lse: f32[m], grad_out: T[m], shape_x: shape[m, n]) -> (grad_x: T[m, n])",
        ),
        (
            "(a: T[...a], b: T[...b]) -> (y: T[broadcast(...a, ...b)])",
            "(b, grad_y) -> (grad_a)",
            "(b: T[...b], grad_y: T[broadcast(...a, ...b)], shape_a: shape[...a])"
            " -> (grad_a: T[...a])",
        ),
        (
            "(x: T[...], to: dtype[U]) -> (y: U[...])",
            "(grad_y) -> (grad_x)",
            "(grad_y: U[...], dtype_x: dtype[T]) -> (grad_x: T[...])",
        ),
        (
            "(xs: list[T[?]]) -> (y: T[?])",
            "(grad_y) -> (grad_xs)",
            "(grad_y: T[?], shape_xs: list[shape[?]]) -> (grad_xs: list[T[?]])",
        ),
        (
            "(x: T[n]) -> (value: T[<=n], index: i64[<=n])",
            "(index, grad_value) -> (grad_x)",
            "(index: i64[length_index], grad_value: T[length_value], shape_x: shape[n])"
            " -> (grad_x: T[n]) where length_value <= n, length_index <= n",
        ),
    ],
)
def test_the_schema_gains_what_it_needs_to_check_and_allocate(schema, picks, expected):
    assert derive(schema, picks).schema == expected


@pytest.mark.parametrize(
    ("picks", "cause"),
    [
        ("(z) -> (grad_x)", "z is neither a parameter"),
        ("(grad_lse) -> (grad_x)", "grad_lse is neither"),
        ("(x, x) -> (grad_x)", "x is named twice"),
        ("(shape(k)) -> (grad_x)", "no tensor k"),
        ("(state) -> (grad_x)", "state is mut"),
        ("(x) -> (dx)", "dx is not grad_<input>"),
        ("(x) -> (grad_k)", "grad_k is not grad_<input> of a tensor"),
        ("(x) -> (grad_ids)", "ids is not floating-point"),
        ("(x) -> ()", "at least one"),
    ],
)
def test_a_bad_pick_is_named(picks, cause):
    schema = "(x: T[n], ids: i64[n], state: mut T[n], k: int) -> (y: T[n], lse: saved T[])"
    with pytest.raises(ol.SchemaError, match=cause):
        derive(schema, picks)


def test_a_gradient_is_an_op_of_its_library(forms):
    assert forms.affine.grad is forms.affine_grad
    assert forms.reverse.grad is None
    assert introspection.forward_of(forms.affine_grad) is forms.affine


def test_a_kernel_takes_only_what_it_picked(forms):
    grad_y = np.array([1, 2], np.float32)
    assert forms.row_sums_grad(grad_y, (2, 3)).tolist() == [[1, 1, 1], [2, 2, 2]]
    assert forms.windows_grad((3,), np.ones((2, 2), np.float32), k=2).tolist() == [1, 2, 1]
    with pytest.raises(ValueError, match=r"grad_y has shape \(3, 2\), expected .* = \(2, 2\)"):
        forms.windows_grad((3,), np.ones((3, 2), np.float32), k=2)


def test_a_gradient_is_absent_with_its_input_or_when_unwanted(forms):
    weight, grad_y = np.array([2, 3], np.float32), np.ones((4, 2), np.float32)
    grad_x, grad_bias = forms.affine_grad(weight, None, grad_y)
    assert_array_equal(grad_x, grad_y * weight)
    assert grad_bias is None
    arguments = {"weight": weight, "bias": weight, "grad_y": grad_y}
    outputs = introspection.run(forms.affine_grad, arguments, {"grad_x": None})
    assert outputs["grad_x"] is None
    assert outputs["grad_bias"].tolist() == [4, 4]
