"""Predictors on a device. The simulator runs the plans that a card does, in memory of its own."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import model_zoo
import numpy as np
import pytest
import small_models
from graphs import chain, graph, node, ramp, random_graph

import oarlock as ol
from oarlock import runtime as rt
from oarlock.cli.main import main
from oarlock.op_registry import cuda


@pytest.fixture(params=["cudasim", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@functools.cache
def cuda_only():
    return ol.load(Path(__file__).parents[1] / "cuda_only.cu")


def run_counting(predictor, feeds):
    """The outputs, and how many copies the run made between the host and the device."""
    executor = predictor._version.executor
    before = executor.device_copies()
    return predictor.run(feeds), executor.device_copies() - before


def assert_stays_on_device(model, all_feeds, device, optimize):
    """It agrees with the CPU, and copies nothing but its feeds and outputs."""
    on_cpu = rt.Predictor(model, optimize=optimize)
    predictor = rt.Predictor(model, device=device, optimize=optimize)
    for feeds in all_feeds:
        outputs, copies = run_counting(predictor, feeds)
        assert copies == len(feeds) + len(outputs)
        for name, expected in on_cpu.run(feeds).items():
            bound = 1e-4 * np.abs(expected).max()
            np.testing.assert_allclose(outputs[name], expected, 0, bound, False, strict=True)
    return {each.op.removeprefix("oarlock.") for each in predictor.graph.nodes}


@pytest.mark.parametrize("optimize", [True, False])
def test_a_small_transformer_stays_on_the_device(device, optimize):
    feeds = [small_models.sentences(*shape) for shape in [(2, 9), (1, 35), (2, 9)]]
    ops = assert_stays_on_device(small_models.transformer(), feeds, device, optimize)
    assert ({"self_attention", "layer_norm"} if optimize else {"softmax", "mean", "erf"}) <= ops


@pytest.mark.parametrize("optimize", [True, False])
def test_a_small_resnet_stays_on_the_device(device, optimize):
    feeds = [small_models.pictures(*shape) for shape in [(2, 20), (1, 33)]]
    ops = assert_stays_on_device(small_models.resnet(), feeds, device, optimize)
    assert ("relu" in ops) != optimize


def real_feeds(name, small):
    if name != "minilm":
        return {"pixel_values": small_models.pictures(*((1, 32) if small else (3, 224)))["x"]}
    ids, mask = small_models.sentences(*((2, 5) if small else (4, 128))).values()
    return {"input_ids": ids * 500, "attention_mask": mask, "token_type_ids": ids % 2}


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("name", ["minilm", "resnet50", "mobilenet_v2"])
@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cudasim", marks=pytest.mark.exhaustive),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_real_model_stays_on_the_device(device, name, optimize):
    model = rt.load(model_zoo.folder(name) / "model.onnx")
    assert_stays_on_device(model, [real_feeds(name, device == "cudasim")], device, optimize)


def test_a_model_mixes_a_users_cuda_op_with_one_that_has_only_a_cpu_form(device):
    cuda_only()
    model, feeds = small_models.transformer(layers=1), small_models.sentences(1, 5)
    expected = rt.Predictor(model).run(feeds)["y"].ravel()[::-1] ** 3
    tail = [
        node("flip", "flipped", x="y"),
        rt.Node("cuda_only.cube", {"x": "flipped"}, {}, {"y": "z"}),
    ]
    model = graph([*model.nodes, *tail], ["z"], model.inputs, **model.constants)
    predictor = rt.Predictor(model, device=device, profile=True)
    outputs, copies = run_counting(predictor, feeds)
    np.testing.assert_allclose(outputs["z"].ravel(), expected, rtol=1e-3, atol=1e-5)
    assert copies == 2 + 2 + 1
    *_, before, flip, cube = (row.variant for row in predictor.profile().rows)
    assert before == cube == f"default@{device}" != flip


def test_random_graphs_of_both_sides_give_what_the_cpu_gives(device):
    for seed in range(300):
        model, rng = random_graph(random.Random(seed)), np.random.default_rng(seed)
        on_cpu, predictor = (rt.Predictor(model, device=x, optimize=False) for x in ("cpu", device))
        for n in (40, 0, 40, 7):
            feeds = {"x": rng.integers(-4, 5, n).astype(np.float32)}
            expected = on_cpu.run(feeds)
            for name, got in predictor.run(feeds).items():
                np.testing.assert_allclose(
                    got, expected[name], 1e-6, err_msg=f"seed {seed}", strict=True
                )


def test_threads_that_share_a_predictor_get_the_serial_results(device):
    nodes = [node("scale", "a", x="x"), node("flip", "b", x="a"), node("add", "y", a="b", b="a")]
    predictor = rt.Predictor(graph(nodes, ["y"]), device=device)
    feeds = [ramp(n % 200) for n in range(0, 7 * 300, 7)]  # More shapes than the cache holds.
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: predictor.run({"x": x})["y"], feeds))
    np.testing.assert_equal(results, [2 * (x + x[::-1]) for x in feeds])


def test_weights_are_copied_once_and_feeds_into_other_memory(device):
    x, weight = ramp(4), ramp(4) + 1
    nodes = [
        node("address", "of_x", x="x"),
        node("add", "sum", a="x", b="w"),
        node("weigh", "y", x="sum", weight="w"),
    ]
    predictor = rt.Predictor(graph(nodes, ["of_x", "y"], w=weight), device=device, optimize=False)
    expected = (x + weight) * 2 * weight
    for _ in range(2):
        outputs, copies = run_counting(predictor, {"x": x})
        assert outputs["of_x"] != x.ctypes.data and copies == 3
        np.testing.assert_array_equal(outputs["y"], expected)
        weight[:] = np.nan


def test_a_value_that_two_nodes_read_on_the_other_side_is_copied_once(device):
    nodes = [node("scale", "a", x="x"), node("flat", "view", x="a")]
    nodes += [node("flip", "y", x="a"), node("flip", "z", x="view")]
    predictor = rt.Predictor(graph(nodes, ["y", "z"]), device=device, optimize=False)
    outputs, copies = run_counting(predictor, {"x": ramp(2, 3)})
    assert copies == 2
    np.testing.assert_array_equal(outputs["z"], 2 * ramp(6)[::-1])


def test_a_dtype_without_a_cuda_kernel_runs_on_the_cpu(device):
    model = rt.Graph(
        [rt.Spec("x")], [rt.Spec("y")], [rt.Node("oarlock.relu", {"x": "x"}, {}, {"y": "y"})], {}
    )
    predictor = rt.Predictor(model, device=device)
    for dtype, expected_copies in [(np.float32, 2), (np.int8, 0)]:
        outputs, copies = run_counting(predictor, {"x": np.array([-1, 2], dtype)})
        assert (outputs["y"].tolist(), copies) == ([0, 2], expected_copies)
    with pytest.raises(TypeError, match="relu: x has dtype bool"):
        predictor.run({"x": np.array([True])})


def test_one_value_serves_a_host_parameter_and_a_device_one_and_errors_name_the_node(device):
    cuda_only()
    nodes = [
        rt.Node("cuda_only.both_sides", {"first": x, "second": x}, {}, {"y": y}, y)
        for x, y in ("xa", "ay")
    ]
    predictor = rt.Predictor(graph(nodes, ["y"]), device=device)
    with pytest.raises(ol.KernelError, match="node a: both_sides: first is negative"):
        predictor.run({"x": np.int64([-1])})
    assert predictor.run({"x": np.int64([3])})["y"].tolist() == [12]


def test_a_cuda_only_op_of_constants_waits_for_the_device(device):
    cuda_only()
    model = graph([rt.Node("cuda_only.cube", {"x": "w"}, {}, {"y": "y"})], ["y"], (), w=ramp(3))
    assert rt.Predictor(model, device=device).run({})["y"].tolist() == [-8, -1, 0]
    with pytest.raises(rt.ModelError, match=r"cuda_only\.cube.*device='cuda'"):
        rt.Predictor(model)


def test_a_timeout_stops_a_run_between_nodes(device):
    nodes = [node("nap", "x", x="input", milliseconds=60), *chain("scale", 2)]
    predictor = rt.Predictor(graph(nodes, ["y"], ["input"]), device=device, optimize=False)
    predictor.warm_up({"input": ramp(3)})
    with pytest.raises(TimeoutError):
        predictor.run({"input": ramp(3)}, timeout=0.05)
    np.testing.assert_array_equal(predictor.run({"input": ramp(3)}, 600)["y"], 4 * ramp(3))


def test_the_command_line_runs_and_profiles_on_the_device(device, tmp_path, capsys):
    graph(chain("scale", 2), ["y"]).save(tmp_path / "model.oarlock")
    np.save(tmp_path / "x.npy", ramp(3))
    words = [str(tmp_path / "model.oarlock"), "--input", f"x={tmp_path / 'x.npy'}", "--profile"]
    assert main(["run", *words, "--device", device, "--compare"]) == 0
    printed = capsys.readouterr().out
    assert "[-8. -4.  0.]" in printed and f"default@{device}" in printed
    assert ("say nothing of a card" in printed) == (device == "cudasim")


def test_a_card_that_is_not_there_is_refused_with_the_reason():
    count = len(cuda.cards())
    with pytest.raises(ValueError, match="the last card" if count else "NVIDIA driver.*'cudasim'"):
        rt.Predictor(graph([], ["x"]), device=f"cuda:{count}")
