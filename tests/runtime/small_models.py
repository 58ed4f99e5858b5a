"""MiniLM and ResNet-50 in miniature, spelt as their ONNX files are once they are imported."""

import math

import numpy as np

from oarlock import runtime as rt
from oarlock.runtime.ir.builder import Builder

WORDS, WIDTH, HEADS = 50, 24, 3


def _weights():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32) / math.prod(shape[:-1]) ** 0.5


def transformer(layers=2, last=lambda g, x: x):
    g, weight = Builder(), _weights()
    ids, mask = (g.input(rt.Spec(x, np.dtype(np.int64), ("n", "l"))) for x in ("ids", "mask"))

    def size(x, axis):
        return g.expand_dims(g.gather(g.shape(x), np.int64(axis)), [0])

    def reshaped(x, *dims):
        return g.reshape(x, g.concat([size(x, 0), size(x, 1), *np.int64(dims)[:, None]]), False)

    def dense(x, inputs, outputs):
        return g.add(weight(outputs), g.matmul(x, weight(inputs, outputs)))

    def norm(x):
        centred = x - g.mean(x, [-1], True)
        deviation = g.sqrt(g.mean(g.power(centred, np.float32(2)), [-1], True) + 1e-12)
        return centred / deviation * weight(WIDTH) + weight(WIDTH)

    mask = (1.0 - g.cast(g.expand_dims(g.expand_dims(mask, [1]), [2]), "float32")) * -3.4e38
    positions = g.slice(np.arange(64)[None], [0], size(ids, 1), [1])
    x = norm(g.gather(weight(WORDS, WIDTH), ids) + g.gather(weight(64, WIDTH), positions))
    for _ in range(layers):
        q, k, v = (reshaped(dense(x, WIDTH, WIDTH), HEADS, WIDTH // HEADS) for _ in "qkv")
        scores = g.matmul(g.transpose(q, [0, 2, 1, 3]), g.transpose(k, [0, 2, 3, 1]))
        weights = g.softmax(scores / math.sqrt(WIDTH // HEADS) + mask)
        heads = g.transpose(g.matmul(weights, g.transpose(v, [0, 2, 1, 3])), [0, 2, 1, 3])
        x = norm(dense(reshaped(heads, WIDTH), WIDTH, WIDTH) + x)
        hidden = dense(x, WIDTH, 4 * WIDTH)
        hidden = hidden * (g.erf(hidden / math.sqrt(2)) + 1.0) * 0.5
        x = norm(dense(hidden, 4 * WIDTH, WIDTH) + x)
    return g.finish([(rt.Spec("y"), last(g, x))])


def sentences(batch, length):
    ids = np.random.default_rng(length).integers(WORDS, size=(batch, length))
    mask = np.arange(length) < length - np.arange(batch)[:, None]
    return {"ids": ids, "mask": mask.astype(np.int64)}


def resnet():
    """Its last block is MobileNetV2's."""
    g, weight = Builder(), _weights()
    x = g.input(rt.Spec("x", np.dtype(np.float32), ("n", 3, "h", "w")))

    def nchw(op, x, *arguments, **attributes):
        return g.channels_first(op(g.channels_last(x, 4), *arguments, **attributes), 4)

    def conv(x, size, inputs, outputs, stride=1, groups=1):
        window = {"strides": [stride], "pads": [size // 2], "groups": groups}
        return nchw(g.conv, x, weight(size, size, inputs, outputs), weight(outputs), **window)

    def bottleneck(x, inputs, stride):
        y = g.relu(conv(g.relu(conv(x, 1, inputs, 8)), 3, 8, 8, stride))
        return g.relu(conv(y, 1, 8, 32) + (x if inputs == 32 else conv(x, 1, inputs, 32, stride)))

    x = nchw(g.max_pool, g.relu(conv(x, 7, 3, 8, 2)), [3], strides=[2], pads=[1])
    x = bottleneck(bottleneck(x, 8, 2), 32, 1)
    y = g.clip(conv(g.clip(conv(x, 1, 32, 48), 0, 6), 3, 1, 48, groups=48), 0, 6)
    x = g.flatten(nchw(g.adaptive_average_pool, x + conv(y, 1, 48, 32)), 1)
    return g.finish([(rt.Spec("y"), g.matmul(x, weight(10, 32), weight(10), transpose_b=True))])


def pictures(batch, side):
    return {"x": np.random.default_rng(side).standard_normal((batch, 3, side, side), np.float32)}
