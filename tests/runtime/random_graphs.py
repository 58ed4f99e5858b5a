"""Random graphs that are dense in what the passes look for, and in near misses of it."""

import math
import random

import numpy as np

from oarlock import runtime as rt
from oarlock.runtime.ir.builder import Builder

CHANNELS = 4


class Maker:
    """Every value is `[n, 4, h, w]` or broadcasts to it. Heights and widths may also be 4."""

    def __init__(self, seed):
        self.g, self.numbers = Builder(), np.random.default_rng(seed)
        self.pick = random.Random(seed).choice
        dims = ("n", CHANNELS, "h", "w")
        self.values = [self.g.input(rt.Spec(name, np.dtype(np.float64), dims)) for name in "xz"]

    def normal(self, *shape):
        return self.numbers.standard_normal(shape)

    def kept(self, x):
        """Lets a later step read it too, or makes it an output."""
        self.values.append(x)
        return x

    def conv(self, x):
        g, size, groups = self.g, self.pick([1, 3]), self.pick([1, 2])
        op, pads = self.pick([g.conv, g.conv_transpose]), [size // 2]
        if size == 3 and self.pick([False, True]):
            mode, value = self.pick([("constant", None), ("constant", 1.0), ("edge", None)])
            x = self.kept(g.pad(x, [0, 0, 1, 0, 0, 0, 0, 2], mode, value))
            op, pads = g.conv, [0, 0, 1, 0]
        channels = (CHANNELS // groups, CHANNELS)
        weight, bias = self.normal(size, size, *channels) / 4, self.pick([None, self.normal(4)])
        y = op(g.channels_last(x, 4), weight, bias, pads=pads, groups=groups)
        return g.channels_first(y, 4)

    def matmul(self, x):
        y = self.g.matmul(self.g.channels_last(x, 4), self.normal(CHANNELS, CHANNELS) / 2)
        y = self.g.add(y, self.normal(*self.pick([(4,), (1,), (1, 1, 4)])))
        return self.g.channels_first(self.pick([self.activation, self.norm])(y), 4)

    def batch_norm(self, x):
        return self.g.batch_norm(x, *self.normal(3, CHANNELS), abs(self.normal(4)) + 0.5, axis=1)

    def constant(self, x):
        g = self.g
        c = abs(self.normal(*self.pick([(), (1,), (4, 1, 1), (1, 4, 1, 1)]))) + 0.5
        op = self.pick([g.add, g.subtract, g.multiply, g.maximum])
        return self.pick([lambda: op(x, c), lambda: op(c, x), lambda: g.divide(x, c)])()

    def binary(self, x):
        op = self.pick([self.g.add, self.g.add, self.g.subtract, self.g.minimum])
        return op(x, self.pick(self.values[:2] + self.images))

    def activation(self, x):
        g = self.g
        return self.pick(
            [
                *(g.relu, g.sigmoid, g.tanh, g.hard_swish, g.silu, g.gelu, g.hard_sigmoid, g.abs),
                lambda x: g.gelu(x, "tanh"),
                lambda x: g.leaky_relu(x, 0.3),
                lambda x: g.clip(x, *self.pick([(0, 6), (None, 0.5), (-1, None), (1, -1)])),
                lambda x: x * g.sigmoid(x),
                lambda x: x * g.clip(x + 3, 0, 6) / self.pick([6, 6, 5]),
                lambda x: x * 0.5 * (1 + g.erf(x / self.pick([math.sqrt(2), 1.4]))),
            ]
        )(x)

    def norm(self, x):
        g, axes = self.g, self.pick([[-1], [3], [1], [2, 3]])
        centered = x - g.mean(x, axes, True)
        return centered / g.sqrt(g.mean(g.power(centered, 2.0), axes, True) + 0.1)

    def gate(self, x):
        g = self.g
        op, axes = self.pick([g.mean, g.max]), self.pick([[2, 3], [1], [-1, 0]])
        pooled = self.pick(
            [
                lambda: op(x, axes, True),
                lambda: g.expand_dims(op(x, axes), axes),
                lambda: self.conv(g.channels_first(g.adaptive_max_pool(g.channels_last(x, 4)), 4)),
            ]
        )()
        return g.add(pooled, x)

    def movement(self, x):
        g, axis = self.g, self.pick([1, -3, 2, 3])
        return self.pick(
            [
                lambda: g.concat(g.split(x, [1, 3], 1, _list_size=2)[::-1], 1),
                lambda: g.slice(x, [-1], [-99], [axis], [-1]),
                lambda: g.softmax(x, axis),
                lambda: g.reshape(g.flatten(x, 2), g.shape(x)),
                lambda: g.resize(g.resize(x, None, [1, 1, 2, 3]), g.shape(x, 2), axes=[2, 3]),
                lambda: g.transpose(g.relu(g.transpose(x, [2, 0, 3, 1])), [1, 3, 0, 2]),
                lambda: g.slice(g.concat([x, g.abs(x)], 1), [0, 2], [99, 6]),
            ]
        )()

    def graph(self, steps):
        self.images, x = [], self.values[0]
        kinds = [self.conv, self.activation, self.constant, self.binary] * 2
        kinds += [self.conv, self.matmul, self.batch_norm, self.norm, self.gate, self.movement]
        for _ in range(steps):
            self.images.append(self.pick(kinds)(x))
            x = self.pick(self.images[-1:] * 6 + self.images[-3:])
        outputs = [x, self.pick(self.images), self.pick(self.values)]
        return self.g.finish([(rt.Spec(f"y{i}"), y) for i, y in enumerate(outputs)])

    def feeds(self):
        """`z` is often broadcast against `x`, though their dims have the same names."""
        shape = (self.pick([1, 2]), CHANNELS, self.pick([1, 4, 5]), self.pick([3, 4]))
        return {"x": self.normal(*shape), "z": self.normal(*self.pick([shape, (1, 4, 1, 1)]))}
