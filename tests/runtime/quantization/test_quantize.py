import copy
import subprocess
import tracemalloc

import numpy as np
import pytest
from rewriting import graph_of, names, normal
from small_models import pictures, resnet, sentences, transformer

import oarlock as ol
from oarlock import runtime as rt
from oarlock.runtime import nn
from oarlock.runtime.exporting import export
from oarlock.runtime.passes import optimize
from oarlock.runtime.quantization.calibration import RANGES, Statistics

CALIBRATION = [pictures(4, side) for side in (24, 28, 32)]


def error_of(quantized, graph, feeds):
    [got], [expected] = (rt.Predictor(g).run(feeds).values() for g in (quantized, graph))
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def reported(*arguments, **options):
    rows = []
    return rt.quantize(*arguments, report=rows.append, **options), rows


def size(graph):
    return sum(x.nbytes for x in graph.constants.values())


def dense(weight, bias=None):
    return graph_of(lambda g, x: g.matmul(x, weight, bias), (None, len(weight)))


@pytest.mark.parametrize("ranges", RANGES)
def test_a_convolutional_network_stays_in_bytes_from_its_first_layer_to_its_last(ranges):
    quantized = rt.quantize(resnet(), iter(CALIBRATION), ranges=ranges)
    ops = [op for op in names(quantized) if op not in ("transpose", "reshape")]
    body = ["quantized_conv", "max_pool", *["quantized_conv"] * 10]
    assert ops == ["quantize", *body, "adaptive_average_pool", "quantize", "quantized_matmul"]
    assert 0 < error_of(quantized, resnet(), pictures(3, 40)) < 0.03


@pytest.mark.parametrize("feeds", [None, [sentences(2, 9)]], ids=["alone", "calibrated"])
def test_a_transformer_rounds_each_row_and_keeps_its_attention_fused(feeds):
    quantized, rows = reported(graph := transformer(), feeds)
    assert [row.mode for row in rows] == ["weights"] * 2 + ["dynamic"] * 8
    ops = names(rt.Predictor(quantized).graph)
    assert [ops.count(op) for op in ("quantized_matmul", "self_attention", "matmul")] == [8, 2, 0]
    assert error_of(quantized, graph, sentences(3, 20)) < 0.04
    assert all(x.dtype == np.int8 for x in quantized.constants.values() if x.size > 200)


def test_without_calibration_convolutions_only_store_their_weights_in_bytes():
    quantized, rows = reported(resnet())
    assert [row.mode for row in rows] == ["weights"] * 11 + ["dynamic"]
    assert size(rt.Predictor(quantized).graph) < 0.45 * size(resnet())
    assert error_of(quantized, resnet(), pictures(2, 32)) < 0.02


def test_it_takes_a_path_changes_no_argument_and_saves(tmp_path):
    graph, feeds = resnet(), copy.deepcopy(CALIBRATION)
    graph.save(tmp_path / "float.oarlock")
    rt.quantize(graph, feeds).save(tmp_path / "a.oarlock")
    rt.quantize(tmp_path / "float.oarlock", feeds).save(tmp_path / "b.oarlock")
    assert graph.nodes == resnet().nodes
    np.testing.assert_equal([graph.constants, feeds], [resnet().constants, CALIBRATION])
    a, b = (rt.load(tmp_path / f"{x}.oarlock") for x in "ab")
    assert error_of(a, b, pictures(1, 24)) == error_of(rt.quantize(a, feeds), a, feeds[0]) == 0


def test_an_optimised_graph_gives_the_same_layers():
    optimized = optimize(resnet())
    assert "pointwise_depthwise_conv" in names(optimized)
    assert names(rt.quantize(optimized, CALIBRATION)) == names(rt.quantize(resnet(), CALIBRATION))


def test_a_custom_op_in_a_traced_module_stays_in_float():
    wave = ol.define("wave(x: f32[...]) -> (y: f32[...])", lambda x: np.sin(x))
    rng = np.random.default_rng(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 6, 3, rng=rng), nn.BatchNorm(6), ol.ops.relu, nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(54, 32, rng=rng), wave, nn.Linear(32, 5, bias=False, rng=rng)),
    )
    model.eval()
    graph = rt.trace(model, normal(2, 8, 8, 1))
    quantized = rt.quantize(graph, [{"x": normal(64, 8, 8, 1)}])
    ops = [op for op in names(quantized) if op not in ("flatten", "reshape")]
    layer = ["quantize", "quantized_matmul"]
    assert ops == ["quantize", "quantized_conv", "max_pool", layer[1], wave.name, *layer]
    assert error_of(quantized, graph, {"x": normal(7, 8, 8, 1)}) < 0.05


def test_branches_meet_in_bytes_and_an_output_between_layers_stays_float():
    a, b, c = normal(1, 1, 4, 3), normal(3, 3, 4, 5), normal(1, 1, 8, 4)

    def branches(g, x):
        y = g.conv(g.concat([g.conv(x, a), g.conv(x, b, pads=1)], -1), c)
        return g.conv(y, a), y

    graph, feeds = graph_of(branches, (None, 6, 6, 4)), {"x0": normal(8, 6, 6, 4)}
    quantized = rt.quantize(graph, [feeds])
    assert names(quantized).count("quantize") == 2 and "dequantize" not in names(quantized)
    got, expected = (rt.Predictor(g).run(feeds) for g in (quantized, graph))
    for name, y in expected.items():
        assert np.linalg.norm(got[name] - y) < 0.05 * np.linalg.norm(y)


def test_a_weight_that_layers_share_is_stored_once():
    weight = normal(64, 64) / 8

    def twice(g, x):
        shared = g.constant(weight)
        return g.matmul(g.tanh(g.matmul(x, shared)), shared)

    assert size(rt.quantize(graph_of(twice, (None, 64)))) < 0.3 * weight.nbytes


def test_eight_bits_are_finer_than_seven():
    graph, feeds = dense(normal(64, 32)), {"x0": normal(50, 64)}
    seven, eight = (rt.quantize(graph, weight_bits=bits) for bits in (7, 8))
    assert [g.nodes[-1].attributes["weight_bits"] for g in (seven, eight)] == [7, 8]
    assert error_of(eight, graph, feeds) < 0.85 * error_of(seven, graph, feeds)


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_the_bias_undoes_the_mean_error_of_the_weights(groups):
    weight, x = normal(3, 3, 8 // groups, 8), np.arange(8, dtype=np.float32) + normal(32, 9, 9, 8)
    graph = graph_of(lambda g, x: g.conv(x, weight, groups=groups), (None, 9, 9, 8))
    quantized = rt.quantize(graph, [{"x0": x}], ranges="minmax")
    got, expected = (rt.Predictor(g).run({"x0": x})["y0"] for g in (quantized, graph))
    assert np.abs((got - expected).mean((0, 1, 2))).max() < 0.02


def test_the_report_is_each_layers_own_error_and_the_worst_can_stay_in_float():
    # The second layer's large weights meet small inputs, so rounding loses all that matters.
    gains = np.float32([1] * 15 + [1000])
    first, second = normal(16, 16) / gains, normal(16, 16) * gains[:, None]
    graph = graph_of(lambda g, x: g.matmul(g.relu(g.matmul(x, first)), second), (None, 16))
    feeds = {"x0": normal(200, 16)}
    quantized, (good, bad) = reported(graph, [feeds])
    assert good.error < 0.02 and bad.error == pytest.approx(error_of(quantized, graph, feeds), 0.1)
    assert str(bad).split() == [f"{bad.error:.2%}", "static", bad.name, "(matmul)"]
    for options in ({"keep_worst": 1}, {"keep_float": [bad.name]}):
        better, rows = reported(graph, [feeds], **options)
        assert [row.mode for row in rows] == ["static", "float"]
        assert error_of(better, graph, feeds) < 0.02 < bad.error / 10


def test_a_layer_has_the_name_of_its_product():
    graph = resnet()
    for index, node in enumerate(graph.nodes):
        node.name = f"n{index}/{node.op.removeprefix('oarlock.')}"
    convs = [x.name.removesuffix("/conv") for x in graph.nodes if x.op == "oarlock.conv"]
    _, rows = reported(graph, keep_float=convs[3])
    assert sorted(row.name for row in rows[:-1]) == sorted(convs)
    assert [row.name for row in rows if row.mode == "float"] == [convs[3]]
    assert "quantized_conv" not in names(rt.quantize(graph, CALIBRATION, keep_float=["*/conv"]))
    with pytest.raises(ValueError, match="keep_float has 'n0', which names no layer"):
        rt.quantize(graph, keep_float=["n0"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("ranges", RANGES)
@pytest.mark.parametrize("value", [0, 3, -3, 1e-42, 1e30])
def test_zeros_and_constants_divide_by_nothing(value, ranges):
    weight = np.tile(np.float32([0, 1, -2, 1e-44]), (8, 1))
    graph, feeds = dense(weight, np.ones(4, np.float32)), {"x0": np.full((2, 8), value, np.float32)}
    for calibration in (None, [feeds]):
        quantized, [row] = reported(graph, calibration, ranges=ranges)
        got = rt.Predictor(quantized).run(feeds)["y0"]
        np.testing.assert_allclose(got, feeds["x0"] @ weight + 1, 0.01)
        assert row.error < 0.01


def test_layers_without_an_integer_form_still_run():
    long, up, broken = normal(40_000, 2), normal(2, 2, 3, 4), normal(4, 4)
    broken[0, 0] = np.inf
    for function, shape, modes in (
        (lambda g, x: g.matmul(x, long), (3, 40_000), ["weights"]),
        (lambda g, x: g.conv_transpose(x, up, strides=2), (1, 5, 5, 4), ["weights"]),
        (lambda g, x: g.tanh(g.matmul(x, broken)), (3, 4), []),
    ):
        graph, feeds = graph_of(function, shape), {"x0": normal(*shape)}
        quantized, rows = reported(graph, [feeds])
        assert [row.mode for row in rows] == modes and error_of(quantized, graph, feeds) < 0.02


def test_ranges_follow_their_definitions():
    x, seen = np.random.default_rng(0).laplace(size=(10, 100_000)).astype(np.float32), Statistics()
    x[0, 0] = 40
    for part in x:
        seen.add("x", part)
    assert RANGES["minmax"](seen, 99) == RANGES["percentile"](seen, 100) == (x.min(), 40)
    assert RANGES["percentile"](seen, 99) == pytest.approx(np.percentile(x, [1, 99]), 0.02)


def test_memory_does_not_grow_with_the_feeds_which_may_share_a_buffer():
    graph, x = dense(normal(64, 8)), normal(256, 64)

    def peak(count):
        tracemalloc.start()
        try:
            reported(graph, ({"x0": np.negative(x, out=x)} for _ in range(count)))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few = peak(8)
    assert peak(100) < few + 4 * x.nbytes


def with_one(value):
    x = np.ones((2, 4), np.float32)
    x[1, 2] = value
    return {"x0": x}


@pytest.mark.parametrize(
    ("feeds", "kind", "message"),
    [
        ([], ValueError, "calibration_feeds is empty"),
        (iter(()), ValueError, "calibration_feeds is empty"),
        (with_one(1), TypeError, "of type dict, expected an iterable of dicts"),
        ([np.ones((2, 4))], TypeError, "feed 0: it is of type ndarray"),
        ([{}], ValueError, "feed 0: the input x0 is missing"),
        ([{"x0": normal(0, 4)}], ValueError, r"feed 0: it is empty: x0 has shape \(0, 4\)"),
        ([with_one(1), {"x0": normal(2, 5)}], ValueError, r"feed 1: .*x0.*\(2, 5\)"),
        ([{"x0": np.ones((2, 4))}], TypeError, "feed 0: .*x0.*(f64|float64)"),
        ([with_one(1), with_one(np.nan)], ValueError, r"feed 1: x0 has nan at \(1, 2\)"),
        ([with_one(-np.inf)], ValueError, "feed 0: x0 has -inf"),
        ([with_one(-1)], ValueError, "feed 0: the model computes NaN or infinity"),
    ],
)
def test_bad_calibration_data_is_refused(feeds, kind, message):
    graph = graph_of(lambda g, x: g.matmul(g.sqrt(x), normal(4, 4)), (None, 4))
    with pytest.raises(kind, match=message):
        rt.quantize(graph, feeds)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("ranges", "best"), ("percentile", 0.99), ("percentile", np.nan), ("weight_bits", 4)),
        *(("keep_float", [1]), ("keep_worst", -1), ("report", True)),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(ValueError, match=f"quantize: {name} is .*, expected"):
        rt.quantize(dense(normal(4, 4)), **{name: value})


@pytest.mark.exhaustive
def test_an_exported_model_gives_the_same_values(tmp_path):
    quantized, feeds = rt.quantize(resnet(), CALIBRATION), pictures(2, 24)
    export(quantized, out := tmp_path / "out")
    np.save(tmp_path / "x.npy", feeds["x"])
    words = ["--input", f"x={tmp_path}/x.npy", "--save", tmp_path, "--seconds=0"]
    subprocess.run([out / "bin/oarlock-bench", out / "model.oarlock", *words], check=True)
    expected = rt.Predictor(quantized).run(feeds)["y"]
    np.testing.assert_allclose(np.load(tmp_path / "0.npy"), expected, atol=1e-5)
