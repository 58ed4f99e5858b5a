"""Affine maps, gates, chains and reshapes go into their neighbours."""

import numpy as np
import pytest
from rewriting import graph_of, normal, optimized

from oarlock.runtime.passes import optimize

PIXELS = (None, None, None, 4)


def conv(g, x, size=1, inputs=4, outputs=4, groups=1, **attributes):
    weight = normal(size, size, inputs // groups, outputs) / 4
    return g.conv(x, weight, normal(outputs), groups=groups, **attributes)


def norm(g, x):
    return g.batch_norm(x, *normal(3, 4), np.float32([1, 2, 3, 4]))


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_an_affine_map_goes_into_the_unpadded_convolution_after_it(groups):
    def net(g, x):
        return conv(g, norm(g, (x - normal(4)) / 3) * normal(4) + 1, 3, 4, 8, groups)

    assert optimized(net, PIXELS) == ["conv"]


@pytest.mark.parametrize("padding", [{"pads": [0, 1, 0, 0]}, {"auto_pad": "same_upper"}])
def test_a_padded_convolution_takes_a_scale_but_no_shift(padding):
    assert optimized(lambda g, x: conv(g, (x + 1) * 2, 3, **padding), PIXELS) == ["add", "conv"]


def test_a_scalar_map_after_an_activation_goes_into_the_store():
    def net(g, x):
        y = (0.5 * g.hard_swish(conv(g, x)) - 2) / 3
        return conv(g, y, 3, pads=[1]), g.relu(g.relu(conv(g, y)) * -2 + x)

    assert optimized(net, PIXELS) == ["conv", "conv", "conv", "add", "relu"]


@pytest.mark.parametrize(("middle", "count"), [(4, 1), (9, 1), (1, 2)])
def test_two_projections_are_one_unless_that_is_more_work(middle, count):
    ops = optimized(lambda g, x: conv(g, conv(g, x, 1, 4, middle), 1, middle, 4), PIXELS)
    assert ops == ["conv"] * count


@pytest.mark.parametrize("between", [{"activation": "relu"}, {"pads": [1]}, {"strides": [2]}])
def test_projections_with_something_between_them_stay_two(between):
    assert optimized(lambda g, x: conv(g, conv(g, x, **between)), PIXELS) == ["conv", "conv"]


@pytest.mark.parametrize("transpose_b", [False, True])
def test_a_matmul_takes_a_scale_by_column_and_then_its_residual(transpose_b):
    def net(g, x):
        return x + normal(4) * g.matmul(x, normal(4, 4), normal(4), transpose_b=transpose_b)

    assert optimized(net, PIXELS) == ["matmul"]


def test_a_model_that_goes_channels_last_by_itself_keeps_no_transposes_inside():
    def net(g, x):
        y = g.channels_first(g.layer_norm(conv(g, x)), 4)
        return conv(g, g.channels_last(g.abs(y) * normal(4, 1, 1), 4))

    assert "transpose" not in optimized(net, PIXELS)


def test_a_gated_residual_is_one_multiplication():
    def net(g, x):
        return x + x * g.hard_sigmoid(conv(g, g.adaptive_average_pool(x)))

    assert optimized(net, PIXELS) == ["adaptive_average_pool", "conv", "multiply"]


def test_zero_padding_goes_into_a_convolution_across_a_transpose():
    def net(g, x):
        return conv(g, g.channels_last(g.pad(x, [0, 0, 1, 0, 0, 0, 2, 3]), 4), 3)

    assert optimized(net, (None, 4, None, None)) == ["transpose", "conv"]


def test_transposes_that_undo_each_other_across_a_reshape_go():
    def tokens(g, x):
        return g.transpose(g.reshape(g.channels_first(x, 4), [0, 4, -1], False), [0, 2, 1])

    assert optimized(tokens, PIXELS) == ["flatten"]


def test_a_channel_shuffle_keeps_its_transpose():
    def shuffle(g, x):
        return g.flatten(g.transpose(g.reshape(x, [0, 2, 2], False), [0, 2, 1]), 1)

    assert "transpose" in optimized(shuffle, (None, 4))


def test_elementwise_ops_in_a_row_are_one_node():
    def chain(g, x, z):
        return g.relu(g.maximum(g.tanh(x * z - 1), -z) / (2 + g.sigmoid(x)) + normal(8))

    assert optimized(chain, (None, 8), (None, 8), without=()) == ["elementwise"]


def test_a_chain_ends_at_a_second_reader_a_small_operand_and_an_op_that_it_lacks():
    def chain(g, x, z):
        shared = x + 1
        return g.gelu(shared * g.exp(z), "tanh") - shared

    ops = optimized(chain, (None, 8), (1, 8), without=())
    assert ops == ["add", "exp", "multiply", "gelu", "subtract"]


def test_a_long_chain_is_cut_at_the_limits_of_the_op():
    def chain(g, x):
        for _ in range(6):
            x = x * normal(8) + normal(8)
        for _ in range(40):
            x = g.tanh(x)
        return x + 1

    assert optimized(chain, (None, 8), without=()).count("elementwise") >= 3


def test_the_operand_that_dies_comes_first_so_that_the_result_can_take_its_place():
    graph = optimize(graph_of(lambda g, x: normal(8) * g.softmax(x), (None, 8)))
    assert graph.nodes[1].inputs["a"] == graph.nodes[0].outputs["y"]
