"""Random chains of reshapes and transposes keep their meaning, and get shorter."""

import functools
import random

import numpy as np
from rewriting import graph_of, run

from oarlock.runtime.passes import optimize


def rearranged(seed, g, x):
    """Each axis is a list of the input's, so that axes can be merged and then cut again."""
    rng, sizes = random.Random(seed), g.shape(x)
    axes = [[axis] for axis in range(x.ndim)]
    for _ in range(5):
        if rng.random() < 0.5:
            perm = rng.sample(range(len(axes)), len(axes))
            x, axes = g.transpose(x, perm), [axes[axis] for axis in perm]
            continue
        flat = [part for axis in axes for part in axis]
        if rng.random() < 0.2:
            rng.shuffle(flat)
        cuts = sorted(rng.sample(range(len(flat) + 1), rng.randint(1, 3)))
        axes = [flat[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        one = g.constant([1])
        target = [
            functools.reduce(g.multiply, [g.gather(sizes, [i]) for i in a], one) for a in axes
        ]
        if rng.random() < 0.5:
            target[rng.randrange(len(target))] = g.constant([-1])
        x = g.reshape(x, g.concat(target))
    return x


def test_a_chain_gives_the_same_elements_with_fewer_transposes():
    counts = np.zeros(2)
    for seed in range(150):
        pick = random.Random(seed).choice
        shape = [pick([None, None, 1, 2, 3]) for _ in range(4)]
        graph = graph_of(functools.partial(rearranged, seed), tuple(shape))
        better, sizes = optimize(graph), [n or pick([1, 2, 3, 5]) for n in shape]
        feeds = {"x0": np.arange(np.prod(sizes), dtype=np.float32).reshape(sizes)}
        got, expected = (run(g, feeds)["y0"] for g in (better, graph))
        np.testing.assert_array_equal(got, expected, f"seed {seed}", strict=True)
        counts += [sum(x.op == "oarlock.transpose" for x in g.nodes) for g in (better, graph)]
    assert counts[0] < 0.6 * counts[1]
