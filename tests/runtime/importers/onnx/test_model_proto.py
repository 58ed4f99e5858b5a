import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx_models import normal, onnx, parse, save

from oarlock import runtime as rt

WEIGHT = normal(40, 50)


def product():
    return parse("(float[n, 40] x) => (y) {y = MatMul(x, w)}", w=WEIGHT)


def with_external_data(folder, **entries):
    model = product()
    [tensor] = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return save(model, folder)


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int64", "bool"])
@pytest.mark.parametrize("size", [0, 3, 5000])
def test_weights_are_read_from_initializers_and_constant_nodes(dtype, raw, size, tmp_path):
    array = (normal(size) * 9).astype(np.int8).astype(dtype)
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = onnx.helper.make_tensor("w", code, [size], array.tobytes() if raw else array, raw)
    model = parse("() => (w, c) {}")
    model.graph.initializer.append(tensor)
    model.graph.node.append(onnx.helper.make_node("Constant", [], ["c"], value=tensor))
    constants = rt.load(save(model, tmp_path)).constants
    np.testing.assert_equal(constants, {"w": array, "c": array})
    assert all(found.dtype == dtype and found.flags.aligned for found in constants.values())


def test_a_graph_outlives_its_model_file(tmp_path):
    path = save(product(), tmp_path / "模型 $1")
    graph = rt.load(path)
    path.write_bytes(b"")
    np.testing.assert_array_equal(graph.constants["w"], WEIGHT)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("offset", [0, 4096, 3])
def test_external_data_follows_its_file_only_if_it_is_mapped_and_aligned(offset, mmap, tmp_path):
    (tmp_path / "data").mkdir()
    (file := tmp_path / "data" / "w.bin").write_bytes(bytes(offset) + WEIGHT.tobytes() + bytes(5))
    model = with_external_data(tmp_path, location="data/w.bin", offset=offset)
    weight = rt.load(model, mmap=mmap).constants["w"]
    np.testing.assert_array_equal(weight, WEIGHT)
    assert weight.flags.aligned
    file.write_bytes(bytes(file.stat().st_size))
    np.testing.assert_array_equal(weight, 0 if mmap and offset != 3 else WEIGHT)


def test_a_model_and_its_data_may_be_links_into_one_folder(tmp_path):
    model = with_external_data(tmp_path / "blobs", location="w.bin")
    WEIGHT.tofile(tmp_path / "blobs" / "3f9a")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "model.onnx").symlink_to(model)
    (tmp_path / "snapshot" / "w.bin").symlink_to("../blobs/3f9a")
    np.testing.assert_array_equal(
        rt.load(tmp_path / "snapshot" / "model.onnx").constants["w"], WEIGHT
    )


@pytest.mark.parametrize("location", ["../w.bin", "{root}/w.bin", "link.bin", "up/w.bin"])
def test_external_data_outside_the_folder_is_refused(location, tmp_path):
    WEIGHT.tofile(tmp_path / "w.bin")
    path = with_external_data(tmp_path / "model", location=location.format(root=tmp_path))
    (path.parent / "link.bin").symlink_to(tmp_path / "w.bin")
    (path.parent / "up").symlink_to(tmp_path)
    with pytest.raises(
        rt.ModelError, match=r"model\.onnx: tensor 'w': .* outside the model's folder"
    ):
        rt.load(path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "other.bin"}, "there is no file .*other.bin"),
        ({"location": "."}, "there is no file"),
        ({"location": "w.bin", "offset": 4}, "8000 bytes from byte 4 of 'w.bin', which has 8000"),
        ({"location": "w.bin", "offset": -4}, "from byte -4"),
        ({"location": "w.bin", "offset": "four"}, "'four'"),
        (
            {"location": "w.bin", "length": 40},
            r"it has 40 bytes, but float32 \(40, 50\) takes 8000",
        ),
    ],
)
def test_external_data_that_is_not_all_there_is_refused(entries, message, tmp_path):
    WEIGHT.tofile(tmp_path / "w.bin")
    with pytest.raises(rt.ModelError, match=rf"model\.onnx: tensor 'w': .*{message}"):
        rt.load(with_external_data(tmp_path, **entries))


def test_a_model_in_memory_has_no_external_data(tmp_path):
    model = onnx.load(with_external_data(tmp_path, location="w.bin"), load_external_data=False)
    with pytest.raises(rt.ModelError, match="load the model by its path"):
        rt.onnx_backend.prepare(model)


def test_a_truncated_file_is_refused(tmp_path):
    whole = product().SerializeToString()
    for size in [*range(100), *range(len(whole) - 100, len(whole))]:
        (tmp_path / "cut.onnx").write_bytes(whole[:size])
        with pytest.raises(rt.ModelError, match=r"cut\.onnx"):
            rt.load(tmp_path / "cut.onnx")


@pytest.mark.parametrize("count", [1000, pytest.param(8000, marks=pytest.mark.exhaustive)])
def test_a_garbled_file_runs_or_is_refused_by_name(count, tmp_path):
    command = [sys.executable, Path(__file__).parents[2] / "onnx_fuzz.py", tmp_path, str(count)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600 + count / 20)
    assert done.returncode == 0, done.stdout + done.stderr
    loaded = int(done.stdout)
    assert count / 50 < loaded < count / 2
