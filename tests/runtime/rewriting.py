"""What the tests of the passes share."""

import numpy as np

from oarlock import runtime as rt
from oarlock.runtime.ir.builder import Builder
from oarlock.runtime.passes import optimize

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def graph_of(function, *shapes, dtype=np.float32):
    g = Builder()
    inputs = [g.input(rt.Spec(f"x{i}", np.dtype(dtype), shape)) for i, shape in enumerate(shapes)]
    results = function(g, *inputs)
    results = results if isinstance(results, tuple) else [results]
    return g.finish([(rt.Spec(f"y{i}"), y) for i, y in enumerate(results)])


def names(graph):
    return [node.op.removeprefix("oarlock.") for node in graph.nodes]


def run(graph, feeds):
    return rt.Predictor(graph, threads=1, optimize=False).run(feeds)


def sizes_for(shape):
    """Dynamic dims differ from each other. Inputs agree on each axis, so that they broadcast."""
    return [n or (2, 6, 10, 8, 12)[axis] for axis, n in enumerate(shape)]


def optimized(function, *shapes, dtype=np.float32, without=("oarlock.elementwise",), **options):
    """The ops of the optimised graph, once it has agreed with the plain one.

    Chains of elementwise ops are left apart unless asked for, since they would hide what is left.
    """
    graph = graph_of(function, *shapes, dtype=dtype)
    feeds = {x.name: (3 * normal(*sizes_for(x.shape))).astype(dtype) for x in graph.inputs}
    better = optimize(graph, without=without, **options)
    np.testing.assert_equal(list(got := run(better, feeds)), [y.name for y in graph.outputs])
    for name, expected in run(graph, feeds).items():
        np.testing.assert_allclose(got[name], expected, 1e-4, 1e-4, strict=True)
    return names(better)


def conv(g, x, size=3, stride=1):
    y = g.conv(g.channels_last(x, 4), normal(size, size, 4, 4) / 4, None, None, stride, size // 2)
    return g.channels_first(y, 4)


def batch_norm(g, x):
    return g.batch_norm(x, *normal(3, 4), np.float32([1, 2, 3, 4]), axis=1)


IMAGE = (None, 4, None, None)
