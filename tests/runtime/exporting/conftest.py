"""One small export for this machine, which most tests share, and ways to run what is in it."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from oarlock import runtime as rt
from oarlock.builder import compiler_command
from oarlock.runtime.exporting import export

HERE = Path(__file__).parent


class Shell:
    """Runs a command, and requires its exit status."""

    def __call__(self, *words, status=0, cwd=None, **environment):
        done = subprocess.run(
            [*map(str, words)],
            cwd=cwd,
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
            timeout=3600,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def report(self, *words, **options):
        return json.loads(self(*words, "--json", **options).stdout)

    def program(self, source, folder, path, *flags):
        """Builds a test's C++ program against an export's static library."""
        library = [f"-I{folder}/include", folder / "lib/liboarlock.a", "-pthread", "-ldl"]
        self(*compiler_command(), "-std=c++17", *flags, HERE / source, *library, "-o", path)
        return path


@pytest.fixture(scope="session")
def shell():
    return Shell()


@pytest.fixture(scope="session")
def ops():
    return ol.load(HERE / "export_ops.cc")


@pytest.fixture(scope="session")
def make_model(ops):
    """`(x: [rows, 4], shift: [4]) -> (y, positives, width)`, with `scale` in its weights."""

    def make(scale=1):
        weight = scale * np.arange(1, 5, dtype=np.float32)

        def model(x, shift):
            y = ops.weigh(ops.weigh(x, weight), shift)
            return {"y": ol.ops.softmax(y), "positives": ops.positives(y), "width": ops.width(x)}

        graph = rt.trace(model, np.ones((2, 4), np.float32), weight)
        graph.inputs[0] = rt.Spec("x", np.dtype("f4"), ("rows", 4))
        graph.outputs[0] = rt.Spec("y", np.dtype("f4"), ("rows", 4))
        return graph

    return make


@pytest.fixture(scope="session")
def feeds():
    rng = np.random.default_rng(0)
    return {"x": rng.standard_normal((3, 4), np.float32), "shift": rng.random(4, np.float32)}


@pytest.fixture(scope="session")
def folder(make_model, tmp_path_factory):
    """Moved after it was written, to a path with a space."""
    root = tmp_path_factory.mktemp("export")
    export(make_model(), root / "made")
    return (root / "made").rename(root / "moved here")
