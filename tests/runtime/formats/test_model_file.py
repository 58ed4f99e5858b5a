"""The `.oarlock` file."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from graphs import graph, in_new_process, node, ramp

import oarlock as ol
from oarlock import runtime as rt
from oarlock.op_registry import dtypes

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "模型 $1.OARLOCK"


def weighing(weight):
    spec = rt.Spec("x", np.dtype("f4"), ("batch", None))
    return graph([node("weigh", "y", "größe", x="x", weight="w")], ["y"], [spec], w=weight)


def test_version_1_still_loads_and_runs():
    x = np.float32([[1, -2, 3, -4], [0, 9, -9, 0]])
    got = rt.Predictor(FIXTURES / "v1.oarlock").run({"x": x})
    assert got["joined"].tolist() == [[-1.5, 4.5, -2.5, 1.5], [9.5, -7.5, 1.5, 0.5]]
    assert got["whole"].dtype == np.int32 and got["whole"].tolist() == [1, 0, 4, 0, 0, 9, 0, 1]


def test_version_2_still_loads_and_runs():
    got = rt.Predictor(FIXTURES / "v2.oarlock").run({})
    assert {name: (x.dtype.name, x.tolist()) for name, x in got.items()} == {
        "u16": ("uint16", [1, 65535]),
        "u32": ("uint32", [1, 2**32 - 1]),
        "u64": ("uint64", [1, 2**64 - 1]),
        "f8e4m3": ("float8_e4m3fn", [0.5, -448]),
        "f8e5m2": ("float8_e5m2", [0.5, -57344]),
        "c64": ("complex64", [1 + 2j, -3j]),
        "c128": ("complex128", [[0.1 + 0.2j, -3j]]),
    }


def test_only_a_file_with_a_later_dtype_has_version_2(path):
    safetensors = pytest.importorskip("safetensors")
    for weight, stored, version in [(ramp(2), [-2, -1], "1"), (np.array(1 + 2j), [1, 2], "2")]:
        weighing(weight).save(path)
        with safetensors.safe_open(path, "numpy") as file:
            assert file.metadata()["oarlock.version"] == version
            assert file.get_tensor("w").tolist() == stored
        np.testing.assert_array_equal(rt.load(path).constants["w"], weight, strict=True)
    path.write_bytes(path.read_bytes().replace(b'"F64"', b'"I64"'))
    with pytest.raises(rt.ModelError, match="damaged: the tensor 'w'"):
        rt.load(path)


def test_stored_sums_keep_their_dtype_however_often_they_are_saved(path):
    graph = rt.load(FIXTURES / "v1_sums.oarlock")
    graph.save(path)
    feeds = {spec.name: np.full(3, 100, spec.dtype) for spec in graph.inputs}
    feeds["i32"] = np.full(3, 2**30, np.int32)
    for model, optimize in ((graph, False), (graph, True), (path, True)):
        got = rt.Predictor(model, optimize=optimize).run(feeds)
        assert [y.dtype for y in got.values()] == [x.dtype for x in feeds.values()]
        assert [y.item() for y in got.values()] == [44, 44, -(2**30), 300]


def test_a_traced_sum_still_widens_once_it_is_saved(path):
    x = np.full(3, 100, np.int8)
    rt.trace(lambda x: ol.ops.sum(x) + 1, x).save(path)
    got = rt.Predictor(path).run({"x": x})["output"]
    assert (got.dtype, got) == (np.int64, 301)


def test_a_graph_comes_back_as_it_was_saved(path):
    ol.define(
        "forms(a: float, b: list[float], c: str, d: dtype[U], e: bool, f: int | None) -> (y: U[])",
        lambda a, b, c, d, e, f: np.zeros((), d),
    )
    attributes = {"a": -np.inf, "b": [0.1, np.inf], "c": "é\n", "d": "int8", "e": True, "f": None}
    saved = weighing(ramp(3, 2).T.astype(">f4"))
    saved.nodes.append(rt.Node("python.forms", {}, attributes, {"y": "z"}))
    for size, name in enumerate(dtypes.NUMPY_NAMES):
        saved.constants[name] = np.arange(size).astype(dtypes.to_numpy(name))
    saved.constants |= {"__metadata__": np.float64(2), "__metadata___": ramp(16)}
    saved.save(path)
    loaded = rt.load(path)
    assert (loaded.inputs, loaded.outputs, loaded.nodes) == (
        saved.inputs,
        saved.outputs,
        saved.nodes,
    )
    assert list(loaded.constants) == list(saved.constants)
    for name, array in loaded.constants.items():
        assert array.dtype.name == saved.constants[name].dtype.name and array.flags.aligned
        assert array.shape == saved.constants[name].shape and (array == saved.constants[name]).all()
    assert loaded.constants["__metadata___"].ctypes.data % 64 == 0


def test_the_safetensors_library_reads_it(path):
    safetensors = pytest.importorskip("safetensors")
    saved = weighing(ramp(3))
    saved.constants |= {"flag": np.ones(3, bool), "ids": np.arange(5), "none": ramp(0, 2)}
    saved.save(path)
    with safetensors.safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["oarlock.graph"])["libraries"] == ["graph_ops"]
        np.testing.assert_equal({x: file.get_tensor(x) for x in saved.constants}, saved.constants)


def test_weights_are_mapped_and_leave_memory_once_they_are_packed(path):
    weighing(np.ones(10**7, np.float32)).save(path)
    printed = in_new_process(f"""
        ops()
        rt.Predictor(graph(chain("flip", 1), "y"))
        x, before = np.ones((1, 10**7), np.float32), status("VmRSS")
        predictor = rt.Predictor({str(path)!r})
        loaded = status("VmRSS")
        assert all(predictor.run({{"x": x}})["y"].min() == 2 for _ in range(2))
        print(loaded - before, status("VmRSS") - before)
    """)
    loaded, packed = map(int, printed.split())
    assert loaded < 10_000 and 30_000 < packed < 60_000  # The weight has 39,063 KiB.


def test_saving_over_a_file_in_use_leaves_its_predictor_alone(path):
    weighing(ramp(4)).save(path)
    old = rt.Predictor(path)
    rt.load(path).save(path)
    weighing(ramp(4) + 1).save(path)
    feeds = {"x": np.ones((1, 4), np.float32)}
    assert [each.run(feeds)["y"][0, 0] for each in (old, rt.Predictor(path))] == [-4, -2]


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*OARLOCK"):
        weighing(ramp(4)).save(path)
    assert [x.read_bytes() for x in path.parent.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'version":"1', b'version":"3', "format version 3, but this Oarlock reads 2"),
        (b"oarlock.version", b"another.version", "without an Oarlock graph"),
        (b"graph_ops.weigh", b"elsewhere.weigh", "first load the op library 'elsewhere'"),
        (rb"\"x\":\"x\"", rb"\"x\":\"y\"", "form a cycle"),
        (b'"shape":[4]', b'"shape":[5]', "does not fill its bytes"),
        (b'"F32"', b'"U24"', "damaged: the tensor 'w'"),
        (b'{"__meta', b'["__meta', "the header is not JSON"),
    ],
)
def test_a_damaged_file_is_named(path, old, new, message):
    weighing(ramp(4)).save(path)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(rt.ModelError, match=f"^{re.escape(str(path))}: .*{message}"):
        rt.Predictor(path)


def test_every_truncation_and_any_deep_nesting_is_refused(path):
    weighing(ramp(4)).save(path)
    whole, deep = path.read_bytes(), b"[" * 10**6
    damaged = [whole + b"\0", len(deep).to_bytes(8, "little") + deep]
    for data in [*(whole[:size] for size in range(len(whole))), *damaged]:
        path.write_bytes(data)
        with pytest.raises(rt.ModelError, match=r"OARLOCK: it is (cut short|damaged)"):
            rt.load(path)


def test_a_missing_file_or_an_unknown_kind_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone.oarlock"):
        rt.load(tmp_path / "gone.oarlock")
    (tmp_path / "model.pt").touch()
    with pytest.raises(rt.ModelError, match=r"model.pt: .*\.oarlock, \.onnx"):
        rt.load(tmp_path / "model.pt")


@pytest.mark.parametrize("count", [1500, pytest.param(40_000, marks=pytest.mark.exhaustive)])
def test_garbled_files_load_or_are_refused_under_caps_on_memory_and_time(tmp_path, count):
    rt.Predictor(FIXTURES / "v1.oarlock")
    code = f"import model_file_fuzz; print(model_file_fuzz.main({str(tmp_path)!r}, {count}))"
    assert 0.02 * count < int(in_new_process(code)) < 0.9 * count


@pytest.mark.parametrize("name", ["model.onnx", "model.JSON", "model.pdmodel"])
def test_a_model_of_another_format_is_not_written_over(name, tmp_path):
    (tmp_path / name).write_bytes(b"the only copy")
    graph = rt.Graph([rt.Spec("x")], [rt.Spec("x")])
    with pytest.raises(ValueError, match=r"saved as a \.oarlock file"):
        graph.save(tmp_path / name)
    assert (tmp_path / name).read_bytes() == b"the only copy"
