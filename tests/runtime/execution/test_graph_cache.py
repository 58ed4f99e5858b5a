"""An optimised graph is kept, and found again only by what it was made of."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from oarlock import runtime as rt
from oarlock.builder import cache_writer
from oarlock.runtime.execution import graph_cache
from oarlock.runtime.execution.predictor import model_files
from oarlock.runtime.passes import optimize

onnx = pytest.importorskip("onnx")

X = {"x": np.ones(300, np.float32)}
SCALE = """#include <oarlock/op.h>
void scale(ol::In<float> x, ol::Out<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = FACTOR * x[i];
}
OL_OP(scale, "(x: f32[n]) -> (y: f32[n])", scale);
"""


@pytest.fixture
def imports(tmp_path, monkeypatch):
    """A cache of graphs of its own, and the list of the models that have been imported."""
    seen, load = [], graph_cache.load_listing
    monkeypatch.setattr(graph_cache, "_folder", lambda: tmp_path / "cache/builds-1/graphs")
    monkeypatch.setattr(graph_cache, "_SETTLED_SECONDS", -1)
    monkeypatch.setattr(graph_cache, "_IMPORTED_AT", time.time())
    monkeypatch.setattr(graph_cache, "load_listing", lambda *x: seen.append(x[0]) or load(*x))
    return seen


def save(path, weight, **options):
    helper, kind = onnx.helper, onnx.TensorProto.FLOAT
    x, y = (helper.make_tensor_value_info(name, kind, [300]) for name in "xy")
    w = onnx.numpy_helper.from_array(np.full(300, weight, np.float32), "w")
    graph = helper.make_graph([helper.make_node("Add", ["x", "w"], ["y"])], "g", [x], [y], [w])
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path, **options
    )
    return path


def result(path):
    return rt.Predictor(path).run(X)["y"][0]


def entries(tmp_path):
    return sorted(tmp_path.glob("cache/*/graphs/*/*.oarlock"))


def test_a_model_is_imported_once_until_it_changes(imports, tmp_path):
    path = save(tmp_path / "m.onnx", 1)
    assert (result(path), result(path), len(imports)) == (2, 2, 1)
    old = rt.Predictor(path)
    assert (result(save(path, 5)), result(path), len(imports)) == (6, 6, 2)
    assert old.run(X)["y"][0] == 2
    assert len(entries(tmp_path)) == 1


def test_external_data_counts_as_the_model(imports, tmp_path):
    path = save(tmp_path / "m.onnx", 1, save_as_external_data=True, location="w.bin")
    assert (result(path), result(path), len(imports)) == (2, 2, 1)
    np.full(300, 7, np.float32).tofile(tmp_path / "w.bin")
    assert result(path) == 8


def test_other_passes_make_their_own_graph(imports, tmp_path, monkeypatch):
    result(path := save(tmp_path / "m.onnx", 1))
    monkeypatch.setattr(graph_cache, "_own_code", lambda: "another version")
    assert (result(path), len(imports)) == (2, 2)


def test_every_file_that_runs_while_a_graph_is_made_counts_towards_its_key(tmp_path):
    path, ran = save(tmp_path / "m.onnx", 1), set()
    sys.setprofile(lambda frame, *_: ran.add((frame.f_globals.get("__name__"), frame.f_code)))
    try:
        optimize(rt.load(path))
    finally:
        sys.setprofile(None)
    ours = {code.co_filename for name, code in ran if str(name).startswith("oarlock.")}
    ours = set(filter(os.path.isfile, ours))  # A dataclass's methods have no file.
    assert any(file.endswith("op_registry/dtypes.py") for file in ours)
    assert ours <= set(graph_cache._own_files())


def test_only_the_listed_folders_are_left_out_of_the_key():
    counted = set(graph_cache._own_files())
    for package, skipped in graph_cache._UNINVOLVED.items():
        root = Path(sys.modules[package].__file__).parent
        for file in root.rglob("*.py"):
            top = file.relative_to(root).parts[0]
            if f"{package}.{top}" not in graph_cache._UNINVOLVED:
                assert (str(file) in counted) == (top not in skipped), file


def test_a_predictor_knows_its_models_files_without_importing_it_again(imports, tmp_path):
    path = save(tmp_path / "m.onnx", 1, save_as_external_data=True, location="w.bin")
    for options in ({}, {}, {"optimize": False}):
        assert model_files(rt.Predictor(path, **options)) == [path, tmp_path / "w.bin"]
    assert len(imports) == 1


def test_a_users_rule_neither_finds_a_graph_nor_leaves_one(imports, tmp_path):
    result(path := save(tmp_path / "m.onnx", 3))
    for add, key in ((rt.add_import_rule, "Add"), (rt.add_rewrite_rule, ol.ops.add)):
        add(key, ol.ops.multiply)
        try:
            assert result(path) == 3
        finally:
            add(key, None)
        assert result(path) == 4


@pytest.mark.parametrize("name", ["*.oarlock", "files.json"])
@pytest.mark.parametrize("kept", [0, 20, -1])
def test_a_damaged_entry_is_made_again(imports, tmp_path, name, kept):
    result(path := save(tmp_path / "m.onnx", 1))
    [file] = entries(tmp_path)[0].parent.glob(name)
    file.write_bytes(file.read_bytes()[:kept])
    assert (result(path), result(path), len(imports)) == (2, 2, 2)


@pytest.mark.parametrize("mmap", [False, True])
def test_one_changed_bit_anywhere_makes_the_graph_again(imports, tmp_path, mmap):
    result(path := save(tmp_path / "m.onnx", 1))
    data = entries(tmp_path)[0].read_bytes()
    for count, at in enumerate([data.index(b'\\"x\\"') + 2, len(data) - 1200, len(data) - 1], 2):
        entries(tmp_path)[0].write_bytes(data[:at] + bytes([data[at] ^ 2]) + data[at + 1 :])
        y = rt.Predictor(path, mmap=mmap).run(X)["y"]
        assert (set(y), result(path), len(imports)) == ({2}, 2, count)


def test_a_predictor_outlives_its_cached_graph(imports, tmp_path):
    path = save(tmp_path / "m.onnx", 1)
    predictors = [rt.Predictor(path), rt.Predictor(path)]
    predictors.append(rt.Predictor(save(path, 2)))
    cache_writer.evict(entries(tmp_path)[0].parent)
    assert not entries(tmp_path)
    assert [each.run(X)["y"][0] for each in predictors] == [2, 2, 3]


def test_a_custom_op_that_is_folded_away_is_not_kept(imports, tmp_path):
    model = onnx.load(path := save(tmp_path / "m.onnx", 1))
    model.graph.node[0].input[1] = "scaled"
    model.graph.node.insert(0, onnx.helper.make_node("scale", ["w"], ["scaled"], domain="folded"))
    model.opset_import.add(domain="folded", version=1)
    onnx.save(model, path)
    for factor in (2, 3):
        ol.load_inline(SCALE, "folded", flags=[f"-DFACTOR={factor}"])
        assert result(path) == 1 + factor


def test_a_process_that_runs_older_code_than_is_installed_keeps_nothing(
    imports, tmp_path, monkeypatch
):
    monkeypatch.setattr(graph_cache, "_IMPORTED_AT", 0)
    assert (result(save(tmp_path / "m.onnx", 1)), entries(tmp_path)) == (2, [])


def test_a_file_that_may_still_be_changing_is_not_kept(imports, tmp_path, monkeypatch):
    monkeypatch.setattr(graph_cache, "_SETTLED_SECONDS", 3600)
    assert (result(save(tmp_path / "m.onnx", 1)), entries(tmp_path)) == (2, [])


def test_a_cache_that_cannot_be_written_costs_only_time(imports, tmp_path):
    (tmp_path / "cache").touch()
    assert result(save(tmp_path / "m.onnx", 1)) == 2


def test_graphs_keep_within_half_of_the_cap(imports, tmp_path, monkeypatch):
    paths = [save(tmp_path / f"{i}.onnx", i) for i in range(3)]
    result(paths[0])
    monkeypatch.setenv("OARLOCK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OARLOCK_CACHE_SIZE", "2K")
    result(paths[1])
    [first] = entries(tmp_path)
    monkeypatch.setenv("OARLOCK_CACHE_SIZE", "4K")
    result(paths[2])
    [last] = entries(tmp_path)
    assert last != first
    cache_writer.clear()
    assert entries(tmp_path) == []
