"""The reference for matmul.cc."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import oarlock as ol
from oarlock.builtin_ops.activation_ref import ACTIVATIONS, fused
from oarlock.builtin_ops.ref_types import Arguments, Array

# Thin sides, the edges of tiles, and sizes of several blocks or tasks.
_SIZES = st.one_of(st.integers(1, 9), st.integers(0, 70), st.sampled_from([16, 64, 131, 300]))


@st.composite
def _products(draw: st.DrawFn) -> Arguments:
    m, n, k = draw(_SIZES), draw(_SIZES), draw(_SIZES | st.sampled_from([530, 1100]))
    batch_dims = 0 if max(m, n) * k > 20_000 else 2
    batches = draw(mutually_broadcastable_shapes(num_shapes=2, max_dims=batch_dims, max_side=3))
    transpose_a, transpose_b = draw(st.booleans()), draw(st.booleans())
    a = (*batches.input_shapes[0], *((k, m) if transpose_a else (m, k)))
    b = (*batches.input_shapes[1], *((n, k) if transpose_b else (k, n)))
    vectors = draw(st.sampled_from(["", "", "", "", "", "", "a", "b", "ab"]))
    a, b = (k,) if "a" in vectors else a, (k,) if "b" in vectors else b
    y = np.broadcast_shapes(a[:-2], b[:-2]) + (m,) * (len(a) > 1) + (n,) * (len(b) > 1)
    return {
        "a": a,
        "b": b,
        "bias": draw(st.sampled_from([None, (n if len(b) > 1 else 1,)])),
        "residual": draw(st.sampled_from([None, y])),
        "transpose_a": transpose_a,
        "transpose_b": transpose_b,
        **draw(ACTIVATIONS),
    }


@ol.reference(inputs=_products())
def matmul(
    a: Array,
    b: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: str = "none",
    alpha: float | None = None,
    beta: float | None = None,
) -> Array:
    if a.dtype.kind == "i" and activation != "none":
        raise ValueError("integers take no activation")
    y = (a.mT if transpose_a and a.ndim > 1 else a) @ (b.mT if transpose_b and b.ndim > 1 else b)
    if bias is not None:
        y = y + (bias if b.ndim > 1 else bias[0])
    if residual is not None:
        y = y + residual
    return fused(y, activation, alpha, beta)
