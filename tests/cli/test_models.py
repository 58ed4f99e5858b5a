"""`oarlock run`, and `bench` and `tune` for a model."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from graphs import SOURCE, graph, node, ops, ramp

from oarlock import runtime as rt
from oarlock.cli.main import main
from oarlock.op_registry import _native, introspection
from oarlock.runtime.execution import predictor
from oarlock.runtime.reports import inspection
from oarlock.tuner.candidates import candidates_for, for_node

NAME = "<script>alert(1)</script>"
RUN = "run", "model.oarlock", "--input", "x=x.npy"


def model(k=2.0):
    nodes = [
        node("weigh", "a", NAME, x="x", weight="w"),
        node("scale", "b", "second", x="a", k=k),
        node("scale", "c", "third", x="b", k=2.0),
        node("add", "d", a="c", b="a"),
        node("flat", "y", x="d"),
    ]
    return graph(nodes, ["y"], [rt.Spec("x", np.dtype("f4"), ("batch", 4))], w=ramp(4))


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model().save("model.oarlock")
    np.save("x.npy", ramp(1, 4))


@pytest.fixture
def oarlock(capsys):
    return lambda *words: (main([*words, "--json"]), json.loads(capsys.readouterr().out))


def command(*words):
    words = [sys.executable, "-m", "oarlock.cli", *map(str, words)]
    return subprocess.run(words, capture_output=True, text=True, timeout=600)


def test_run_gives_outputs_and_saves_them(oarlock):
    status, report = oarlock(*RUN, "--save", "out", "--profile", "--trace", "trace.json")
    expected = {"name": "y", "dtype": "float32", "shape": [4], "values": [40, 10, 0, 10]}
    assert (status, report["outputs"]) == (0, [expected])
    assert np.load("out/0.npy").tolist() == expected["values"]
    assert report["profile"][1]["name"] == "second"
    assert json.loads(Path("trace.json").read_text())["traceEvents"][0]["name"] == NAME


def test_run_gives_both_parts_of_a_complex_output(oarlock):
    z = np.array([1 + 2j, complex(-3, np.inf)], np.complex64)
    graph([], ["z"], [rt.Spec("z", z.dtype, z.shape)]).save("complex.oarlock")
    np.save("z.npy", z)
    status, report = oarlock("run", "complex.oarlock", "--input", "z=z.npy")
    expected = {"name": "z", "dtype": "complex64", "shape": [2], "values": [1, 2, -3, "inf"]}
    assert (status, report["outputs"]) == (0, [expected])


def test_a_new_process_needs_the_op_library():
    lacking, given = command(*RUN), command(*RUN, "--ops", SOURCE)
    assert lacking.returncode == 2 and "--ops" in lacking.stderr and "graph_ops" in lacking.stderr
    assert given.returncode == 0 and given.stdout.startswith("y: float32 (4,)\n[40. 10.")


def test_the_page_draws_every_edge_and_keeps_names_as_text(oarlock):
    assert oarlock(*RUN, "--html", "graph.html")[0] == 0
    page = Path("graph.html").read_text()
    assert (page.count("<circle"), page.count("<path")) == (7, 7)
    assert "<td>&lt;script&gt;" in page and "<td><script" not in page and "http" not in page


def test_compare_names_the_first_node_that_the_passes_broke(oarlock, monkeypatch):
    status, report = oarlock(*RUN, "--compare")
    assert (status, report["compare"]["passed"]) == (0, True)
    monkeypatch.setattr(predictor, "optimized", lambda *_, **__: model(k=2.01))
    status, report = oarlock(*RUN, "--compare")
    difference = report["compare"]["first_difference"]
    assert (status, difference["node"], difference["value"]) == (1, "second", "b")
    assert "at (0, 0), but 16.0 without" in difference["message"]


def test_compare_allows_rounding_and_equal_nans():
    feeds = {"x": np.float32([[np.nan, np.inf, 1, 2]])}
    assert inspection.first_difference(model(), model(k=2.0001), feeds) == (5, None)


def test_bench_gives_percentiles_throughput_and_memory(oarlock):
    shapes = "--shape", "batch=8", "--shape", "x=2x4"
    status, report = oarlock(
        "bench", "model.oarlock", *shapes, "--budget", "0.05", "--callers", "2"
    )
    assert status == 0 and report["peak_memory_bytes"] > 10**7
    assert [x["inputs"] for x in report["results"]] == [
        ["x: float32 (8, 4)"],
        ["x: float32 (2, 4)"],
    ]
    latency = report["results"][0]["latency_seconds"]
    assert 0 < latency["min"] <= latency["p50"] <= latency["p99"] <= latency["max"]
    assert report["results"][0]["runs"] >= 6 and report["results"][0]["runs_per_second"] > 0


def test_tune_takes_each_distinct_call_at_its_real_shapes(monkeypatch, tmp_path):
    monkeypatch.setenv("OARLOCK_TUNING", str(tmp_path / "tuning.txt"))
    options = "--shape", "batch=3", "--budget", "0.5", "--op", "scale", "--op", "flat", "--json"
    done = command("tune", "model.oarlock", "--ops", SOURCE, *options)
    assert done.returncode == 0, done.stderr
    (result,) = json.loads(done.stdout)["results"]
    assert result["op"] == "graph_ops.scale" and "3, 4" in result["call"].replace("x4", ", 4")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (RUN[:2], "the input x is missing; expected x: float32 (batch, 4)"),
        ((*RUN, "--input", "x=x.npy"), "given twice"),
        (("run", "x.npy"), "x.npy: expected a folder"),
        (("run", "gone.onnx"), "gone.onnx: No such file"),
        ((*RUN, "--html", "no/page.html"), "in a folder that exists"),
        ((*RUN, "--timeout", "0"), "timeout"),
        (("bench", "model.oarlock", "--shape", "n=1"), "there is no n in x: float32"),
        (("bench", "model.oarlock", "--set", "k=1"), "--set is not for a model"),
        (("tune", "oarlock.relu", "--no-optimize"), "only for a model"),
    ],
)
def test_bad_usage_is_named(oarlock, words, message):
    status, report = oarlock(*words)
    assert status == 2 and message in report["error"]


def test_tune_times_a_node_as_the_executor_runs_it_with_its_constants_prepared_once():
    x, w = ramp(3, 4), ramp(4)
    nodes = [node("either", "a", x="x", weight="w"), node("either", "y", x="x", weight="z")]
    calls = inspection.node_calls(graph(nodes, ["a", "y"], "xz", w=w), {"x": x, "z": w})
    (op, arguments, constant), (_, _, varying) = sorted(calls, key=lambda x: len(x[2].varying))
    assert (constant, varying) == (({"x"}, "packed"), ({"x", "weight"}, "default"))
    everything = candidates_for(op, arguments, 1)
    assert {x.name for x in for_node(everything, constant)} == {"packed"}
    assert for_node(everything, varying) == everything

    def prepares(use):
        keeper, before = _native.Keeper({*use.varying}), ops().counters()[0]
        for _ in range(3):
            y = introspection.run(op.using("packed"), arguments, services=keeper)["y"]
        np.testing.assert_array_equal(y, op(x, w))
        return ops().counters()[0] - before

    assert (prepares(constant), prepares(varying)) == (1, 3)
