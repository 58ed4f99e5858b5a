"""Attention is found in its usual spellings, and nothing else is taken for it."""

import numpy as np
import pytest
from rewriting import normal, optimized

HEADS, DEPTH, WIDTH = 2, 4, 8
TOKENS = (None, None, WIDTH)
LOWEST = np.finfo(np.float32).min
FUSED = ["matmul", "self_attention", "matmul"]


def linear(g, x, width=WIDTH):
    return x @ (normal(WIDTH, width) / 8) + normal(width)


def reshaped(g, x, *last):
    """As exporters write `x.view(*x.shape[:2], *last)`."""
    shape = g.shape(x)
    parts = [g.expand_dims(g.gather(shape, np.array(axis)), [0]) for axis in (0, 1)]
    return g.reshape(x, g.concat([*parts, np.array(last)]), False)


def heads(g, x):
    return g.transpose(reshaped(g, x, -1, DEPTH), [0, 2, 1, 3])


def apart(g, x):
    return [heads(g, linear(g, x)) for _ in range(3)]


def split(g, x):
    """GPT-2's product is on rows."""
    rows = g.matmul(g.reshape(x, [-1, WIDTH]), normal(WIDTH, 3 * WIDTH) / 8, normal(3 * WIDTH))
    qkv = g.reshape(rows, g.concat([g.shape(x, 0, 2), np.array([3 * WIDTH])]))
    return [heads(g, part) for part in g.split(qkv, [WIDTH] * 3, 2, _list_size=3)]


def stacked(g, x, order=(0, 1, 2)):
    """SVTR and timm."""
    qkv = g.transpose(reshaped(g, linear(g, x, 3 * WIDTH), 3, HEADS, DEPTH), [2, 0, 3, 1, 4])
    first, *others = order
    return [g.squeeze(g.slice(qkv, [first], [first + 1]), [0])] + [
        g.gather(qkv, np.array(i)) for i in others
    ]


def swapped(g, k):
    return g.transpose(k, [0, 1, 3, 2])


def divided(g, q, k):
    return g.softmax(q @ swapped(g, k) / 2)


def later(g, q):
    """Where a key comes after its query."""
    steps = g.arange(0, g.gather(g.shape(q), np.array(2)))
    return g.greater(steps, g.expand_dims(steps, [1]))


def scaled_on_both_sides(g, q, k):
    """PyTorch's scaled_dot_product_attention."""
    mask = g.where(later(g, q), np.float32(-np.inf), np.float32(0))
    weights = g.softmax((q * 0.7) @ (swapped(g, k) * 0.7) + mask, 3)
    return g.where(g.isnan(weights), np.float32(0), weights)


def filled(g, q, k, fill=LOWEST):
    """DistilBERT reads the shape of its scores."""
    scores = (q / 2) @ swapped(g, k)
    return g.softmax(
        g.where(g.broadcast_to(later(g, q), g.shape(scores)), np.float32(fill), scores)
    )


def masked_twice(g, q, k):
    scores = g.where(g.logical_not(later(g, q)), g.matmul(q, k, transpose_b=True) * 0.5, LOWEST)
    return g.softmax(normal(HEADS, 1, 6) + scores)


def layer(projection=apart, weighing=divided, also=lambda **_: ()):
    def function(g, x):
        q, k, v = projection(g, x)
        weights = weighing(g, q, k)
        y = reshaped(g, g.transpose(weights @ v, [0, 2, 1, 3]), WIDTH)
        return linear(g, y) + x, *also(k=k, weights=weights)

    return function


def heavy(ops):
    """Without those that make masks and shapes."""
    kept = ("attention", "matmul", "self_attention", "softmax", "transpose")
    return [op for op in ops if op in kept]


@pytest.mark.parametrize("projection", [apart, split, stacked])
def test_a_layer_is_two_products_around_one_attention(projection):
    assert optimized(layer(projection), TOKENS) == FUSED


@pytest.mark.parametrize("projection", [apart, split])
@pytest.mark.parametrize("weighing", [scaled_on_both_sides, filled, masked_twice])
def test_masks_and_scales_are_taken_in(projection, weighing):
    assert heavy(optimized(layer(projection, weighing), TOKENS)) == FUSED


@pytest.mark.parametrize("shape", [(1, 1, WIDTH), (1, 5, WIDTH), (HEADS, HEADS, WIDTH)])
def test_fixed_sizes_that_are_one_or_alike_mislead_nothing(shape):
    assert "softmax" not in optimized(layer(stacked), shape)


def test_the_length_may_come_before_the_batch():
    def projection(g, x):
        qkv = reshaped(g, linear(g, g.transpose(x, [1, 0, 2]), 3 * WIDTH), 3, HEADS, DEPTH)
        return [g.transpose(g.gather(qkv, np.array(i), 2), [1, 2, 0, 3]) for i in range(3)]

    assert "self_attention" in optimized(layer(projection), TOKENS)


def interleaved(g, x):
    """GPT-NeoX has each head's query, key and value together."""
    qkv = g.transpose(reshaped(g, linear(g, x, 3 * WIDTH), HEADS, 3 * DEPTH), [0, 2, 1, 3])
    return g.split(qkv, None, 3, 3, _list_size=3)


@pytest.mark.parametrize(
    "projection",
    [
        interleaved,
        lambda g, x: stacked(g, x, (1, 0, 2)),
        lambda g, x: [*apart(g, x)[:1], *apart(g, g.abs(x))[1:]],
        lambda g, x: [heads(g, g.relu(linear(g, x))) for _ in range(3)],
        lambda g, x: [part * 2 for part in apart(g, x)],
        lambda g, x: [reshaped(g, linear(g, x), HEADS, DEPTH) for _ in range(3)],
    ],
)
def test_heads_that_lie_otherwise_get_plain_attention(projection):
    def function(g, x):
        q, k, v = projection(g, x)
        return divided(g, q, k) @ v

    assert "attention" in optimized(function, TOKENS)


def test_keys_that_are_an_output_are_not_computed_twice():
    ops = optimized(layer(also=lambda k, weights: [k]), TOKENS)
    assert (ops.count("matmul"), ops.count("attention")) == (4, 1)


@pytest.mark.parametrize(
    "function",
    [
        layer(also=lambda k, weights: [weights]),
        layer(weighing=lambda g, q, k: g.softmax(q @ swapped(g, k), 2)),
        layer(weighing=lambda g, q, k: filled(g, q, k, -3)),
        layer(weighing=lambda g, q, k: g.softmax((q @ swapped(g, k) + normal(6)) * 0.5)),
        layer(weighing=lambda g, q, k: g.softmax(q @ swapped(g, k) * normal(HEADS, 1, 1))),
        lambda g, x: g.softmax(x @ g.transpose(x, [0, 2, 1]) + normal(3, 1, 1, 1)) @ x,
    ],
)
def test_a_near_miss_keeps_its_softmax(function):
    assert "softmax" in optimized(function, TOKENS)


def test_ops_that_are_ruled_out_do_not_appear():
    assert "attention" in optimized(layer(), TOKENS, without=["oarlock.self_attention"])
    assert "softmax" in optimized(layer(), TOKENS, without=["oarlock.attention"])
    assert optimized(layer(), TOKENS, fuse=False).count("add") == 5
