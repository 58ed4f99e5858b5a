"""A pass changes nothing but rounding: not NaNs, infinities, shapes, dtypes or digits."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from rewriting import graph_of, names, run

from oarlock.runtime.passes import optimize

LOWEST = np.finfo(np.float32).min
CHANNELS = 4


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_unchanged(graph, better, *inputs, tolerance=1e-5):
    """The tolerance is relative to an output's largest finite element."""
    feeds = {spec.name: x for spec, x in zip(graph.inputs, inputs, strict=True)}
    got = run(better, feeds)
    for name, expected in run(graph, feeds).items():
        if expected.dtype.kind == "f":
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            bound = tolerance * float(largest)
        else:
            bound = 0
        assert_allclose(got[name], expected, 0, bound, err_msg=f"{names(graph)}", strict=True)
    for a, b in itertools.combinations([*got.values(), *inputs], 2):
        assert not np.shares_memory(a, b)


def kept(function, *inputs):
    """The ops of the optimised graph, whose dims are all dynamic, once it has agreed."""
    graph = graph_of(function, *([None] * x.ndim for x in inputs))
    assert_unchanged(graph, better := optimize(graph), *inputs)
    return names(better)


def added(g, scores, mask):
    return scores + mask


def filled(g, scores, mask):
    return g.where(g.less(mask, np.float32(-1)), LOWEST, scores)


def filled_with_infinity(g, scores, mask):
    return g.where(g.greater(mask, np.float32(-1)), scores, np.float32(-np.inf))


def filled_twice_and_added(g, scores, mask):
    return filled(g, filled_with_infinity(g, scores, g.negative(mask)) + mask, mask)


def attention(masking, *, guarded=False, scale=0.5):
    def function(g, q, k, v, mask):
        weights = g.softmax(masking(g, (q * scale) @ g.transpose(k * scale, [0, 2, 1]), mask))
        return (g.where(g.isnan(weights), np.float32(0), weights) if guarded else weights) @ v

    return function


MASKINGS = [added, filled, filled_with_infinity, filled_twice_and_added]


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("masking", MASKINGS)
def test_attention_has_nans_where_its_spelling_has(masking, guarded):
    graph = graph_of(attention(masking, guarded=guarded), *[[None] * 3] * 4)
    better = optimize(graph)
    assert "softmax" not in names(better)
    for place, value in itertools.product(range(4), [np.nan, np.inf, -np.inf, 1e30]):
        inputs = [normal(2, 7, 4), normal(2, 9, 4), normal(2, 9, 3), normal(2, 7, 9)]
        inputs[3][0, 0] = inputs[3][:, :, 2] = -np.inf  # a query, and a key
        inputs[place][0, 2, 1] = inputs[place][1, 4, 0] = value
        assert_unchanged(graph, better, *inputs)


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize(
    ("batch", "queries", "keys"), [(1, 7, 9), (3, 1, 9), (3, 7, 1), (1, 1, 1)], ids=str
)
def test_a_mask_enlarges_fused_scores_too(masking, batch, queries, keys):
    q, k, v = normal(batch, queries, 4), normal(batch, keys, 4), normal(1, 9, 3)
    assert "attention" in kept(attention(masking), q, k, v, normal(3, 7, 9))


@pytest.mark.parametrize("empty", range(4))
def test_attention_may_be_empty(empty):
    batch, queries, keys, depth = (0 if i == empty else 3 for i in range(4))
    q, k, v = normal(batch, queries, depth), normal(batch, keys, depth), normal(batch, keys, 2)
    assert "attention" in kept(attention(added), q, k, v, normal(batch, queries, keys))


def test_a_mask_enlarges_the_batch_of_a_whole_layer():
    def layer(g, x, mask):
        q, k, v = (
            g.transpose(g.reshape(x @ w, [0, 0, 2, 2], False), [0, 2, 1, 3])
            for w in normal(3, 4, 4)
        )
        y = g.softmax(q @ g.transpose(k, [0, 1, 3, 2]) + mask) @ v
        return g.reshape(g.transpose(y, [0, 2, 1, 3]), [0, 0, 4], False) @ normal(4, 4) + x

    graph = graph_of(layer, (None, None, 4), (None, 1, 1, None))
    better = optimize(graph)
    assert "self_attention" in names(better)
    assert_unchanged(graph, better, normal(1, 5, 4), normal(3, 1, 1, 5))


def test_scales_that_keep_scores_in_range_stay_on_their_operands():
    q, k = normal(1, 7, 4) * 1e20, normal(1, 9, 4) * 1e20
    assert "attention" in kept(
        attention(added, scale=1e-20), q, k, normal(1, 9, 3), normal(1, 7, 9)
    )


def pointwise(g, x, weight=None, bias=None):
    return g.conv(x, normal(1, CHANNELS, CHANNELS) if weight is None else weight, bias)


def every(value):
    return np.full(CHANNELS, value, np.float32)


IDENTITY = np.eye(CHANNELS, dtype=np.float32)
CENTRINGS = {
    "before": lambda g, x, mean, sd: pointwise(g, (x - mean) / sd),
    "batch_norm before": lambda g, x, mean, sd: pointwise(
        g, g.batch_norm(x, every(1), every(0), every(mean), every(sd**2), 0.0)
    ),
    "batch_norm after": lambda g, x, mean, sd: g.batch_norm(
        x @ IDENTITY, every(1), every(0), every(mean), every(sd**2), 0.0
    ),
    "after": lambda g, x, mean, sd: (x @ IDENTITY - mean) / sd,
    "after an activation": lambda g, x, mean, sd: (
        (g.relu(pointwise(g, x, IDENTITY[None])) - mean) / sd
    ),
    "in a convolution": lambda g, x, mean, sd: pointwise(
        g, pointwise(g, x, IDENTITY[None], every(-mean)), normal(1, 4, 4) / sd
    ),
}


@pytest.mark.parametrize(("mean", "sd"), [(101325, 50), (48.85, 0.001), (1, 1e-4), (0.45, 0.225)])
@pytest.mark.parametrize("centring", CENTRINGS)
def test_data_far_from_zero_keeps_its_digits(centring, mean, sd):
    graph = graph_of(lambda g, x: CENTRINGS[centring](g, x, mean, sd), (None, None, CHANNELS))
    assert_unchanged(graph, better := optimize(graph), mean + sd * normal(2, 50, CHANNELS))
    assert len(better.nodes) == 1 or mean > 4 * sd


@pytest.mark.parametrize(("mean", "sd"), [(101325, 50), (48.85, 1e-3), (15, 1e-3), (1, 1e-4)])
def test_a_shift_that_comes_with_no_deviation_stays_before_a_convolution(mean, sd):
    graph = graph_of(lambda g, x: pointwise(g, x - mean) / sd, (None, None, CHANNELS))
    assert_unchanged(graph, optimize(graph), mean + sd * normal(2, 50, CHANNELS))


@pytest.mark.parametrize("activation", ["none", "relu"])
def test_a_small_shift_is_not_lost_in_a_large_one(activation):
    def function(g, x):
        return g.conv(x, IDENTITY[None], activation=activation) - 1e6 + 0.03

    graph = graph_of(function, (None, None, CHANNELS))
    assert_unchanged(graph, optimize(graph), 1e6 + normal(2, 50, CHANNELS))


@pytest.mark.parametrize(
    "function",
    [
        lambda g, x: pointwise(g, x * 1e-30, normal(1, 4, 4) * 1e-20),
        lambda g, x: x @ (normal(4, 4) * 1e-20) * 1e-30,
        lambda g, x: g.relu(pointwise(g, x)) * 1e-25 * 1e-25,
        lambda g, x: pointwise(
            g, pointwise(g, x, normal(1, 4, 4) * 1e-25), normal(1, 4, 4) * 1e-25
        ),
    ],
)
def test_factors_are_not_joined_into_zero(function):
    graph = graph_of(function, (None, None, CHANNELS))
    assert_unchanged(graph, optimize(graph), normal(2, 5, CHANNELS) * 1e30)


def test_padding_still_meets_an_infinite_weight():
    weight = normal(3, 1, CHANNELS, CHANNELS)
    weight[0, 0, 0, 0] = np.inf
    padding = [0, 1, 0, 0] * 2
    kept(lambda g, x: g.conv(g.pad(x, padding), weight), normal(1, 3, 16, CHANNELS))


class RandomGraph:
    """Steps of the kinds that the passes look for, on `[n, CHANNELS, h, w]` in any order."""

    def __init__(self, g, seed):
        self.g, self.rng = g, np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def __call__(self, *values):
        values = list(values)
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(self.rng.integers(2, 9)):
            x = values[-1] if self.rng.random() < 0.85 else self.pick(*values)
            values.append(
                self.pick(*steps, self.step_conv, self.step_constant)(x, self.pick(*values))
            )
        return values[-1], *[self.pick(*values)] * self.pick(0, 0, 1), self.ending(values[-1])

    def ending(self, x):
        g, start = self.g, self.pick(0, 1, -1, 4)
        counts = g.cast(g.isnan(x), self.pick("int8", "int32", "int64"))
        return self.pick(
            lambda: g.shape(x, start, self.pick(None, 2, 0)),
            lambda: self.pick(g.sum, g.wrapping_sum)(counts * 100, self.pick([1], [0, -1], None)),
            lambda: (
                g.power(counts + 11, np.array(2, counts.dtype)) / 7
                if counts.dtype == np.int64
                else counts + 1
            ),
            lambda: g.flatten(g.transpose(x, [0, 2, 3, 1]), 1, 3),
        )()

    def step_conv(self, x, _):
        g, size, groups = self.g, self.pick(1, 1, 3), self.pick(1, 1, 2, CHANNELS)
        weight = self.normal(size, size, CHANNELS // groups, CHANNELS) / (2 * size)
        pads = [size // 2]
        if self.pick(False, True):
            x, pads = g.pad(x, [0, 0, *pads * 2] * 2), [0]
        bias = self.pick(None, self.normal(CHANNELS))
        y = g.conv(g.channels_last(x, 4), weight, bias, pads=pads, groups=groups)
        return g.channels_first(y, 4)

    def step_product(self, x, _):
        weight, g = self.normal(CHANNELS, CHANNELS) / 2, self.g
        y = g.matmul(g.channels_last(x, 4), weight, transpose_b=self.pick(False, True))
        return g.channels_first(y, 4)

    def step_constant(self, x, _):
        shape = self.pick((), (), (1,), (CHANNELS, 1, 1), (1, CHANNELS, 1, 1))
        constant = np.asarray(self.rng.uniform(0.5, 2, shape) * self.pick(1, -1), np.float32)
        g = self.g
        return self.pick(g.add, g.subtract, g.multiply, g.divide)(x, constant)

    def step_binary(self, x, other):
        g = self.g
        return self.pick(g.add, g.add, g.subtract, g.multiply, g.maximum)(
            *self.pick((x, other), (other, x))
        )

    def step_activation(self, x, _):
        g = self.g
        return self.pick(
            *(g.relu, g.tanh, g.sigmoid, g.gelu, g.leaky_relu, g.hard_sigmoid, g.negative),
            lambda x: g.clip(x, np.float32(-1), self.pick(None, np.float32(2))),
            lambda x: x * g.sigmoid(x),
            lambda x: x * g.clip(x + 3, np.float32(0), np.float32(6)) / 6,
            lambda x: x * (g.erf(x / 2**0.5) + 1) * 0.5,
        )(x)

    def step_normalisation(self, x, _):
        g = self.g
        if self.pick(False, True):
            return g.batch_norm(x, *self.normal(3, CHANNELS), every(2), axis=1)
        x = g.channels_last(x, 4)
        x = self.pick(x, x - g.mean(x, [-1], True))
        y = x / g.sqrt(g.mean(x * x, [-1], True) + 0.1) * self.normal(CHANNELS)
        return g.channels_first(y, 4)

    def step_gate(self, x, _):
        return x + x * self.g.sigmoid(self.g.mean(x, [2, 3], True))

    def step_rearrangement(self, x, _):
        g, axis = self.g, self.pick(1, -3)
        return self.pick(
            lambda: g.concat(g.split(x, [1, CHANNELS - 1], axis, _list_size=2)[::-1], axis),
            lambda: g.slice(x, [-1], [-CHANNELS - 1], [axis], [-1]),
            lambda: g.reshape(g.flatten(x, 2), g.shape(x)),
            lambda: g.softmax(x, self.pick(1, 2, -1)),
            lambda: g.max(x, [self.pick(2, -1)], True),
            lambda: g.mean(x, [0], True),
        )()


def check_random_graph(seed):
    rng = np.random.default_rng(seed)
    shapes = [(2, CHANNELS, 3, 5), tuple(rng.choice([n, 1]) for n in (2, CHANNELS, 3, 5))]
    shapes[1] = (shapes[1][0], CHANNELS, *shapes[1][2:])
    is_dynamic = seed % 2
    specs = [(None, CHANNELS, None, None) if is_dynamic else shape for shape in shapes]
    graph = graph_of(lambda g, *xs: RandomGraph(g, seed)(*xs), *specs)
    better = optimize(graph)
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    assert_unchanged(graph, better, *inputs, tolerance=1e-4)
    inputs[seed // 2 % 2].flat[seed % CHANNELS] = np.nan
    assert_unchanged(graph, better, *inputs, tolerance=1e-4)
    if is_dynamic:
        assert_unchanged(graph, better, *inputs[::-1], tolerance=1e-4)
        assert_unchanged(graph, better, *(x[:0] for x in inputs))


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(100, 2000, 100))]
)
def test_random_graphs_give_what_they_gave(first):
    for seed in range(first, first + 100):
        check_random_graph(seed)
