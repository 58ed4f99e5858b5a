"""A plugin wheel of each version of the ABI, and a tuning file, which every release opens.

Commit 0ac87eb made those of version 1 from `stored.cc`. The wheel of version 2 is `stored2.cc`,
with `knobs={"TILE": [32, 16, 64]}` and a tuning record for 64. They are never made again.
"""

import os
import platform
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import oarlock as ol
from oarlock import runtime as rt
from oarlock.op_registry import _native

FIXTURES = Path(__file__).with_name("fixtures")
X = np.array([1.0, 2.0, 3.0])
TUNED = """
import sys, numpy as np, oarlock as ol
from oarlock.tuner import inputs, records
scale = ol.load(sys.argv[1]).scale
for x in (np.ones(1000, "f4"), np.ones(60000, "f8")):
    choice = scale.explain(x)
    print(choice[0], choice.reason)
# A tuning on a busy machine may settle nothing, so this writes a record as a settled one does.
key = inputs.key_of(scale, inputs.copy_arguments(scale, [np.ones(4)], {}), 1)
records.save([ol.op_registry._native.format_record(key, "default@baseline", {}, 1, "1.00x")])
"""

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the wheel is for x86-64")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    for name in ("stored", "stored2"):
        with zipfile.ZipFile(FIXTURES / f"{name}-0.1.0-py3-none-linux_x86_64.whl") as wheel:
            wheel.extractall(folder)
    return folder


@pytest.fixture(scope="module")
def stored(site):
    return ol.load(site / "stored")


@pytest.fixture(scope="module")
def stored2(site):
    return ol.load(site / "stored2")


def python(code, *arguments, **environment):
    words = [sys.executable, "-W", "error::UserWarning", "-c", code, *arguments]
    done = subprocess.run(words, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_wheel_is_found_by_its_entry_point_and_imports(site):
    code = """
import numpy as np, oarlock as ol
print(ol.registry["stored.scale"](np.ones(2)))
import stored
print(stored.scale(np.ones(2), factor=3))
"""
    assert python(code, PYTHONPATH=str(site), PATH="") == "[2. 2.]\n[3. 3.]\n"


def test_every_variant_of_the_library_runs(stored):
    assert {"default@baseline", "once@baseline"} <= set(stored.scale.variants)
    for variant in stored.scale.variants:
        scale = stored.scale.using(variant, grain=4096)
        assert scale(X, X, factor=3).tolist() == [4, 8, 12]
        assert scale(X.astype("f4")).tolist() == [2, 4, 6]


def test_its_gradient_is_found(stored):
    gradient = rt.grad(lambda x: ol.ops.sum(stored.scale(x, factor=5)))
    assert gradient(X).tolist() == [5, 5, 5]


def test_its_lists_and_its_shape_function_work(stored):
    xs = [np.float16([1, 2, 3]), np.float16([4, 5])]
    assert stored.heads(xs, [2, 1]).tolist() == [1, 2, 4]
    with pytest.raises(ValueError, match="2 tensors, but 1 counts"):
        stored.heads(xs, [2])


def test_it_prepares_shrinks_mutates_and_fails(stored):
    x, limit, calls = np.int32([-5, -1, 0, 7]), np.array(1, "i4"), np.array(0)
    assert stored.keep(x, limit, calls, "below").tolist() == [-5]
    assert stored.keep(x, limit, calls, "above").tolist() == [7]
    assert calls == 2
    with pytest.raises(ol.KernelError, match="no such side"):
        stored.keep(x, limit, calls, "beside")


@pytest.mark.parametrize("built", [True, False], ids=["library", "source"])
def test_the_tuning_records_are_followed_and_survive_a_write(site, tmp_path, built):
    stored = (FIXTURES / "tuning_v1.txt").read_text()
    stored = stored.replace("AMD EPYC (family 23, model 49)", _native.cpu_model())
    (path := tmp_path / "tuning.txt").write_text(stored)
    settings = {"OARLOCK_MAX_ISA": "baseline", "OARLOCK_NUM_THREADS": "1"}
    origin = site / "stored" if built else FIXTURES / "stored.cc"
    assert python(TUNED, origin, OARLOCK_TUNING=str(path), **settings).splitlines() == [
        "once@baseline tuned on this device, with a gain of 1.03x",
        "default@baseline tuned on this device, with a gain of 1.00x",
    ]
    assert set(stored.splitlines()) < set(path.read_text().splitlines())


def test_the_wheel_of_abi_2_is_found_by_its_entry_point_and_imports(site):
    code = """
import numpy as np, oarlock as ol
print(ol.registry["stored2.tile"](np.ones(2, "f4")))
import stored2
print(stored2.tile(np.ones(2, "f4")))
"""
    assert python(code, PYTHONPATH=str(site), PATH="") == "32\n32\n"


def test_abi_2_reads_the_callers_strides(stored2):
    for variant in stored2.accumulate.variants:
        x, both = np.arange(6, dtype="f4").reshape(3, 2).T, np.ones((2, 2, 3), "f4")
        assert stored2.accumulate.using(variant)(x, both[:, 1]).tolist() == [1, 2, 6]
        assert both.tolist() == [[[1, 1, 1], [1, 3, 5]], [[1, 1, 1], [2, 4, 6]]]


@pytest.mark.parametrize("dtype", ["u2", "u4", "u8", ml_dtypes.float8_e5m2, "c16"])
def test_abi_2_gets_aligned_rows_of_the_dtypes_that_it_lists(stored2, dtype):
    x = np.arange(7).astype(dtype)[1:].reshape(2, 3)
    assert stored2.pack(x).tobytes() == x.tobytes()
    with pytest.raises(TypeError, match="x has dtype float32"):
        stored2.pack(np.ones((2, 3), "f4"))


def test_abi_2_has_typed_kernels_for_the_later_dtypes(stored2):
    y = stored2.power(np.complex64([1 + 2j, 0.5j, 100]))
    assert (y.dtype, y.tolist()) == (ml_dtypes.float8_e4m3fn, [5, 0.25, 448])


def test_abi_2_holds_the_default_and_the_tuned_value_of_a_macro_knob(stored2):
    x = np.ones(2, "f4")
    for variant in stored2.tile.variants:
        assert [stored2.tile.using(variant, TILE=tile)(x) for tile in (32, 64)] == [32, 64]
    with pytest.raises(ol.BuildError, match="TILE=16"):
        stored2.tile.using("default", TILE=16)
