"""The project that `oarlock new` makes, from pip's isolated build to a machine with no compiler."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile

import pytest

import oarlock as ol
from oarlock.builder import nvcc
from oarlock.op_registry import _native, introspection
from oarlock.scaffold import create_project

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
BUILD = ["-c", "import build_backend; build_backend.build_wheel('.')"]
USE = """
import sys, numpy as np, oarlock as ol
from oarlock import runtime as rt
x = np.array([50.0])
if sys.argv[1] == "import":
    import squash
    print(squash.squash(x)[0])
    rt.trace(lambda x: squash.squash(x, 3.0), x).save("model.oarlock")
else:
    print(*rt.Predictor(sys.argv[1], optimize=False).run({"x": x}).popitem()[1])
"""
ON_A_CARD = """
#include <oarlock/cuda.h>
__global__ void fill(float* y) { y[threadIdx.x] = 1; }
void ones(ol::Out<float> y) { ol::launch(fill, 1, 4, 0, y.data()); }
OL_OP(ones, "() -> (y: f32[4])", ones);
"""


def run(*command, cwd, status=0, **environment):
    """With PIP_NO_INDEX, a build that asked for any package would fail."""
    environment = {**os.environ, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", **environment}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a $ folder") / "squash"
    create_project(folder)
    (folder / "extra.h").write_text("#pragma once\n")
    with open(folder / "squash.cc", "a") as source:
        source.write('#include "extra.h"\n')
    return folder


@pytest.fixture(scope="module")
def wheel(project):
    run(*PIP, "wheel", ".", cwd=project)
    [wheel] = project.glob("*.whl")
    return wheel


@pytest.fixture
def use(wheel, tmp_path):
    """Runs USE where the wheel is installed, with no compiler and a cache that can't be made."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    bare = {"PATH": "", "OARLOCK_CACHE": f"{os.devnull}/cache", "PYTHONPATH": "site"}
    return lambda *words, **more: run(
        sys.executable, "-c", USE, *words, cwd=tmp_path, **bare, **more
    )


def test_pip_builds_one_wheel_with_every_target_for_every_python(wheel):
    assert "-py3-none-linux_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if ".dist-info" not in name}
        assert b"Requires-Dist" not in archive.read("squash-0.1.0.dist-info/METADATA")
    built = {f"squash/squash.{target}.so" for target in _native.TARGETS}
    assert files == {*built, "squash/__init__.py", "squash/squash.oarlock.json"}


def test_without_a_compiler_the_package_and_saved_graphs_have_the_ops(use):
    assert use("import").stdout == "1.0\n"
    assert use("model.oarlock").stdout == "3.0\n"


def test_an_onnx_model_finds_the_op_beside_plugins_that_are_broken(use, tmp_path):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 9, opset_import: ["squash": 1]>
        g (double[1] x) => (double[1] y) { y = squash.squash<scale = 2.0>(x) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    site = tmp_path / "site"
    for name, entries in (("cut", "cut = cut"), ("garbled", "no equals sign")):
        info = site / f"{name}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[oarlock.ops]\n{entries}\n")
    for library in shutil.copytree(site / "squash", site / "cut").glob("*.so"):
        os.truncate(library, 1000)
    done = use("model.onnx")
    assert done.stdout == "2.0\n"
    assert "plugin cut failed to load: BuildError" in done.stderr
    assert "plugin garbled failed to load" in done.stderr


def test_a_graph_that_needs_a_broken_plugin_says_why(use, tmp_path):
    use("import")
    (tmp_path / "site/squash/squash.oarlock.json").write_text("{")
    error = use("model.oarlock", status=1).stderr.partition("ModelError: ")[2]
    assert "the plugin squash failed to load" in error and "is damaged" in error


def test_without_oarlock_the_import_and_the_build_say_what_is_missing(use, project, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    config = tmp_path / "bare/pyvenv.cfg"  # It names the Python that made it, which has Oarlock.
    config.write_text(config.read_text().partition("command = ")[0])
    python = tmp_path / "bare/bin/python"
    done = run(python, "-c", "import squash", cwd=tmp_path / "site", status=1)
    assert "squash needs Oarlock" in done.stderr
    build = f"import subprocess, sys; sys.exit(subprocess.call([sys.executable, *{BUILD}]))"
    done = run(python, "-c", build, cwd=project, status=1, PATH="")
    assert "building squash needs Oarlock" in done.stderr


def test_a_tool_that_makes_its_own_python_builds_an_sdist_with_the_headers(project, tmp_path):
    build = [sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path]
    run(*build, cwd=project, PATH=os.defpath)  # so that the `oarlock` command is not found
    with tarfile.open(tmp_path / "squash-0.1.0.tar.gz") as archive:
        names = {os.path.basename(name) for name in archive.getnames()}
    assert {"squash.cc", "extra.h", "build_backend.py", "squash_ref.py"} <= names


@pytest.mark.exhaustive
def test_a_bad_schema_fails_the_build_and_not_the_import(tmp_path):
    create_project(project := tmp_path / "squash")
    source = project / "squash.cc"
    source.write_text(source.read_text().replace("(y: T[...])", "(y: T[n])"))
    assert "squash.cc:30" in run(sys.executable, *BUILD, cwd=project, status=1).stderr


@pytest.mark.skipif(not nvcc.find_nvcc(), reason="needs nvcc")
@pytest.mark.exhaustive
def test_cuda_architectures_are_built_only_when_asked_for(tmp_path):
    create_project(project := tmp_path / "squash")
    (project / "squash.cu").write_text(ON_A_CARD)
    for archs, expected in (("sm_80 sm_90", ["cuda"]), ("", [])):
        run(sys.executable, *BUILD, cwd=project, OARLOCK_CUDA_ARCHS=archs)
        with zipfile.ZipFile(*project.glob("*.whl")) as archive:
            archive.extractall(site := tmp_path / f"site{len(expected)}")
        manifest = json.loads((site / "squash/squash.oarlock.json").read_text())
        assert list(manifest["targets"]) == [*_native.TARGETS, *expected]
        assert (site / "squash/squash.cuda.so").exists() == bool(expected)
        library = ol.load(site / "squash")
        assert introspection.device_targets_of(library) == expected
        assert ("ones" in library) == bool(expected)
