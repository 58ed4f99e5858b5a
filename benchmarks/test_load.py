"""What it costs to import Oarlock and to load an op, each time in a new process."""

import functools
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent

# What precedes the timer, what is timed, and a call that proves the load.
TOOLS = {
    "oarlock": (
        "import oarlock as ol",
        "lib = ol.load('rms_norm.cc')",
        "y = lib.rms_norm(x, w, 0.0)",
    ),
    "tvm-ffi": (
        "import tvm_ffi.cpp",
        "lib = tvm_ffi.cpp.load('rms_norm', cpp_files='peers/rms_norm_tvm_ffi.cc')",
        "y = np.empty_like(x); lib.rms_norm(x, w, 0.0, y)",
    ),
    "torch": (
        "import torch.utils.cpp_extension as extension, torch",
        "lib = extension.load('rms_norm', 'peers/rms_norm_torch.cc', extra_cflags=['-O3'])",
        "y = lib.rms_norm(torch.from_numpy(x), torch.from_numpy(w), 0.0).numpy()",
    ),
}
CACHES = ("OARLOCK_CACHE", "TVM_FFI_CACHE_DIR", "TORCH_EXTENSIONS_DIR")


def seconds_of(before, timed, after="", **environment):
    code = f"import time\n{before}\nstart = time.perf_counter()\n{timed}\n"
    code += f"print(time.perf_counter() - start)\n{after}"
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])  # for ninja
    environment = {**os.environ, "PATH": path, **environment}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    return float(subprocess.check_output([sys.executable, "-c", code], cwd=HERE, env=environment))


def load(tool, cache):
    before, timed, call = TOOLS[tool]
    after = f"x, w = np.full((2, 8), 2.0), np.arange(8.0)\n{call}\nassert (y == w).all()"
    caches = dict.fromkeys(CACHES, str(cache))
    return seconds_of(f"import numpy as np\n{before}", timed, after, **caches)


def cold_load(tool):
    with tempfile.TemporaryDirectory() as cache:
        return load(tool, cache)


def test_a_cold_load_beside_tvm_ffi(race):
    pytest.importorskip("tvm_ffi")
    contenders = {tool: functools.partial(cold_load, tool) for tool in ("oarlock", "tvm-ffi")}
    seconds = race(contenders, rounds=3, self_timed=True)
    race.report("time over tvm-ffi's", seconds["oarlock"] / seconds["tvm-ffi"], at_most=0.3)


def test_a_cold_load_beside_torch(race):
    pytest.importorskip("torch")
    contenders = {tool: functools.partial(cold_load, tool) for tool in ("oarlock", "torch")}
    seconds = race(contenders, rounds=1, self_timed=True)
    race.report("speed over torch's", seconds["torch"] / seconds["oarlock"], at_least=35)


def test_a_warm_load(race, tmp_path):
    pytest.importorskip("tvm_ffi")
    contenders = {tool: functools.partial(load, tool, tmp_path) for tool in ("oarlock", "tvm-ffi")}
    for warm_up in contenders.values():
        warm_up()
    seconds = race(contenders, rounds=5, self_timed=True)
    race.report("time over tvm-ffi's", seconds["oarlock"] / seconds["tvm-ffi"], at_most=1.5)


def test_the_import(race):
    contenders = {
        "oarlock after numpy": lambda: seconds_of("import numpy", "import oarlock"),
        "numpy": lambda: seconds_of("", "import numpy"),
    }
    ours, numpys = race(contenders, rounds=9, self_timed=True).values()
    race.report("time over numpy's", ours / numpys, at_most=0.5)
