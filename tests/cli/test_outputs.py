"""What the commands write: never over their own inputs, and with a cause when it fails."""

import json
import os
import resource
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from oarlock import runtime as rt
from oarlock.cli.main import main
from oarlock.runtime.execution import graph_cache

SOURCE = """
#include <oarlock/op.h>
#include <cstdio>
#include "factor.h"
void twice(ol::In<float> x, ol::Out<float> first, ol::Out<float> y) {
  std::puts("from the kernel");
  first[0] = x[0];
  for (int64_t i = 0; i < x.size(); ++i) y[i] = kFactor * x[i];
}
OL_OP(twice, "(x: f32[n]) -> (first: f32[1], y: f32[n]) where n >= 1", twice);
"""
MODEL = "m.oarlock --ops chatty.cc"
RUN = f"run {MODEL} --input x=x.npy"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "chatty.cc").write_text(SOURCE)
    (folder / "factor.h").write_text("constexpr float kFactor = 2;\n")
    (folder / "chatty_ref.py").write_text("def twice(x):\n    return x[:1], 2 * x\n")
    np.save(folder / "x.npy", np.ones(10**4, "f"))
    (folder / "link.html").symlink_to("m.oarlock")
    (folder / "out").mkdir()
    np.save(folder / "out" / "1.npy", np.ones(4, "f"))
    ol.load(folder / "chatty.cc")
    node = rt.Node("chatty.twice", {"x": "x"}, {}, {"first": "first", "y": "y"})
    inputs, outputs = [rt.Spec("x", np.dtype("f"), ("n",))], [rt.Spec("first"), rt.Spec("y")]
    for name in ("m.oarlock", "out/model.oarlock"):
        rt.Graph(inputs, outputs, [node], {}).save(folder / name)
    os.link(folder / "x.npy", folder / "hard.json")
    return folder


@pytest.fixture(autouse=True)
def in_the_project(project, monkeypatch):
    monkeypatch.chdir(project)


def contents():
    paths = (x for x in Path().rglob("*") if x.is_file() and x.suffix != ".pyc")
    return {path: path.read_bytes() for path in paths}


def command(line, limit=None):
    return subprocess.run(
        [sys.executable, "-m", "oarlock.cli", *line.split()],
        capture_output=True,
        text=True,
        timeout=600,
        preexec_fn=limit and (lambda: resource.setrlimit(limit[0], (limit[1], limit[1]))),
    )


@pytest.mark.parametrize(
    ("line", "read"),
    [
        (f"{RUN} --html m.oarlock", "m.oarlock"),
        (f"{RUN} --html link.html", "m.oarlock"),
        (f"{RUN} --trace hard.json", "x.npy"),
        (f"{RUN} --trace ./chatty.cc", "chatty.cc"),
        (f"{RUN} --html factor.h", "factor.h"),
        (f"run {MODEL} --input x=out/1.npy --save out", "out/1.npy"),
        (f"bench {MODEL} --shape n=4 --html m.oarlock", "m.oarlock"),
        (f"tune {MODEL} --shape n=4 --html m.oarlock", "m.oarlock"),
        (f"quantize {MODEL} --out out/../m.oarlock", "m.oarlock"),
        ("export out/model.oarlock --ops chatty.cc --out out", "out/model.oarlock"),
        ("bench chatty.cc --shape n=4 --html chatty_ref.py", "chatty_ref.py"),
        ("tune chatty.cc --shape n=4 --html factor.h", "factor.h"),
        ("tune chatty.cc x.npy --html x.npy", "x.npy"),
    ],
)
def test_a_command_refuses_to_write_over_what_it_reads(capsys, line, read):
    before = contents()
    assert main(line.split()) == 2
    assert f"{read}, which this command reads" in capsys.readouterr().err
    assert contents() == before


def test_a_page_never_replaces_the_tuning_file(capsys, tuning_file):
    tuning_file.touch()
    assert main(["tune", "chatty.cc", "--shape", "n=4", "--html", str(tuning_file)]) == 2
    assert "OARLOCK_TUNING and --html both name" in capsys.readouterr().err
    assert main(["bench", "chatty.cc", "--shape", "n=4", "--html", str(tuning_file)]) == 2
    assert "which this command reads" in capsys.readouterr().err


@pytest.mark.parametrize("read", ["chatty.cc", "factor.h", "m.oarlock"])
def test_the_tuning_file_never_replaces_an_input(capsys, monkeypatch, read):
    monkeypatch.setenv("OARLOCK_TUNING", read)
    before = contents()
    with warnings.catch_warnings(action="ignore"):  # It is a damaged tuning file.
        assert main(f"tune {MODEL} --shape n=4".split()) == 2
    assert f"{read}, which this command reads" in capsys.readouterr().err
    assert contents() == before


@pytest.mark.parametrize("body", ["Relu(w)", "own.Rectify(w)"])
@pytest.mark.parametrize(
    "line", ["run --html", "run --trace", "bench --html", "tune --html", "quantize --out"]
)
def test_no_output_replaces_a_models_external_data(capsys, tmp_path, monkeypatch, line, body):
    onnx = pytest.importorskip("onnx")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(graph_cache, "_SETTLED_SECONDS", 0)
    text = f'<opset_import: ["": 17, "own": 1]> g () => (float[4] y) {{ y = {body} }}'
    if "own" in body:
        text += '<domain: "own", opset_import: ["": 17]> Rectify (a) => (b) { b = Relu(a) }'
    model, data = onnx.parser.parse_model(text), "weights.oarlock"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(4, "f"), "w"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location=data, size_threshold=0)
    name, option = line.split()
    for _ in ("imported", "from the cache of graphs"):
        assert main([name, "m.onnx", option, data]) == 2
        assert f"{data}, which this command reads" in capsys.readouterr().err
        assert np.fromfile(data, "f").tolist() == [1, 1, 1, 1]


def test_two_options_cannot_name_one_file(capsys):
    assert main(f"{RUN} --html same --trace ./same".split()) == 2
    assert "--html and --trace both name" in capsys.readouterr().err


def test_what_a_kernel_prints_stays_out_of_the_json():
    done = command(f"{RUN} --json")
    assert json.loads(done.stdout)["outputs"][0]["values"] == [1]
    assert "from the kernel" in done.stderr


def test_a_full_disk_is_named_and_the_old_outputs_stay():
    before = contents()
    done = command(f"{RUN} --save out", limit=(resource.RLIMIT_FSIZE, 9000))
    assert (done.returncode, done.stderr) == (2, "oarlock run: out/1.npy: File too large\n")
    assert contents() == before


def test_too_little_memory_is_one_line_and_status_2():
    done = command(f"bench {MODEL} --shape n=300000000000", limit=(resource.RLIMIT_AS, 16 << 30))
    assert done.returncode == 2 and done.stderr.startswith("oarlock bench: out of memory: ")
    assert done.stderr.count("\n") == 1
