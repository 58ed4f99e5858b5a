"""The checker fails an op whose trait or shape rule is false, and passes one whose is true."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.sizes import UNKNOWN, broadcast

UNARY = "(x: f64[...]) -> (y: f64[...]) elementwise"
BINARY = "(a: f64[...a], b: f64[...b]) -> (y: f64[broadcast(...a, ...b)]) elementwise"
ALONG = "(x: f64[...], axis: int = 0) -> (y: f64[...]) along(x, axis) where 0 <= axis < rank(x)"


def failures(schema, function, budget=None, **options):
    """A check ends at a failure, so one that expects it needs no budget."""
    op = ol.define(f"declared{schema}", function, library="declarations", **options)
    return ol.check(op, function, budget=budget).failures


def cyclic(a, b):
    shape = np.broadcast_shapes(a.shape, b.shape)
    return np.resize(a, shape) + np.resize(b, shape)


@pytest.mark.parametrize(
    ("schema", "function"),
    [
        (UNARY, lambda x: np.cumsum(x).reshape(x.shape)),
        (UNARY, lambda x: x - x.max(initial=0)),
        (UNARY, lambda x: x * (1, *x.shape)[-1]),
        (BINARY, cyclic),
        (ALONG, lambda x, axis: np.flip(x, -1)),
        (ALONG, lambda x, axis: np.flip(x, axis) * (1 + axis)),
    ],
    ids=["cumsum", "all-elements", "shape", "broadcast", "other-axis", "axis-as-number"],
)
def test_a_false_trait_fails(schema, function):
    [failure] = failures(schema, function)
    assert failure.kind == "trait" and "the schema declares" in failure.message


@pytest.mark.parametrize(
    ("schema", "function"),
    [
        (BINARY, lambda a, b: np.maximum(a, 2 * b)),
        (ALONG, lambda x, axis: np.flip(x, axis)),
        (
            "(x: f64[...], flat: bool = False) -> (y: f64[...]) elementwise if not flat",
            lambda x, flat: np.flip(x) if flat else -x,
        ),
    ],
    ids=["broadcast", "along", "conditional"],
)
def test_a_true_trait_passes(schema, function):
    assert failures(schema, function, budget=0.5) == []


def test_a_variant_whose_condition_fails_on_the_rearranged_input_disproves_nothing():
    """The variant rounds differently, since results that were seen before are not tested again."""
    source = """#include <oarlock/op.h>
    template <bool kDivides>
    void third(ol::In<float> x, ol::Out<float> y) {
      for (int64_t i = 0; i < x.size(); ++i) y[i] = kDivides ? x[i] / 3 : x[i] * (1.f / 3);
    }
    OL_OP(third, "(x: f32[n]) -> (y: f32[n]) elementwise", third<true>);
    OL_VARIANT_IF(third, even, "n % 2 == 0", third<false>);"""
    op = ol.load_inline(source, name="thirds").third
    assert ol.check(op, lambda x: x / 3, budget=1).failures == []


def doubled(x):
    return np.concatenate([x, x])


def doubling(shape_rule, budget=None):
    schema = "(x: f64[?]) -> (y: f64[?]) where rank(x) >= 1"
    return failures(
        schema, doubled, budget, shape=lambda x: (2 * x[0], *x[1:]), shape_rule=shape_rule
    )


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda x: x, "the shape rule gives"),
        (lambda x: (2 * x[0], *x[1:], 1), "the shape rule gives"),
        (lambda x: (2 * x[0], *(n if isinstance(n, int) else 3 for n in x[1:])), "?"),
        (lambda x: x.shape, "raised AttributeError"),
        (lambda tensor: tensor, "takes tensor, which is not in"),
    ],
    ids=["size", "rank", "only-symbolic", "raises", "misnamed"],
)
def test_a_false_shape_rule_fails(rule, words):
    [failure] = doubling(rule)
    assert failure.kind == "shape-rule" and words in failure.message


@pytest.mark.parametrize(
    "rule",
    [
        lambda x: (2 * x[0], *broadcast(x[1:], ())),
        lambda x: [UNKNOWN] * len(x),
        lambda x: (divmod(x[0] << 2, 2)[0], *x[1:]),
        lambda x: (2 * max(x[0], 0), *x[1:]),
    ],
    ids=["whole", "rank", "other-operators", "gives-up"],
)
def test_a_true_shape_rule_passes(rule):
    assert doubling(rule, budget=0.5) == []
