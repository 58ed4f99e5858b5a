"""What has been loaded is free of its files, unless they were mapped by choice."""

import os

import numpy as np
import pytest

from oarlock import runtime as rt
from oarlock.runtime.formats import snapshots

SIZES = [300, 300_000]
UNUSABLE = "model.oarlock/no folder"


def saved(path, size):
    weight = np.arange(size, dtype=np.float32)
    rt.Graph([], [rt.Spec("w", weight.dtype, weight.shape)], [], {"w": weight}).save(path)
    return weight


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("cache", "temporary"), [("a", UNUSABLE), (UNUSABLE, "a"), [UNUSABLE] * 2])
def test_a_model_may_be_written_over(tmp_path, monkeypatch, size, cache, temporary):
    weight = saved(path := tmp_path / "model.oarlock", size)
    monkeypatch.setenv("OARLOCK_CACHE", str(tmp_path / cache))
    monkeypatch.setenv("TMPDIR", str(tmp_path / temporary))
    graph, predictor = rt.load(path), rt.Predictor(path, optimize=False)
    for contents in (bytes(path.stat().st_size), b""):
        path.write_bytes(contents)
        np.testing.assert_array_equal(graph.constants["w"], weight)
        np.testing.assert_array_equal(predictor.run({})["w"], weight)
    assert not graph.constants["w"].flags.writeable
    assert [x for x in tmp_path.rglob("*") if x.is_file()] == [path]


def test_mmap_gives_the_file_itself(tmp_path):
    saved(path := tmp_path / "model.oarlock", 300)
    graphs = rt.load(path, mmap=True), rt.Predictor(path, optimize=False, mmap=True).graph
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.float32(-1).tobytes())
    assert [graph.constants["w"][-1] for graph in graphs] == [-1, -1]


@pytest.mark.parametrize("size", SIZES)
def test_a_file_that_is_written_while_it_is_read_is_refused(tmp_path, monkeypatch, size):
    saved(path := tmp_path / "model.oarlock", size)
    copy = snapshots._copy_on_disk
    monkeypatch.setattr(snapshots, "_copy_on_disk", lambda *x: os.truncate(path, 9) or copy(*x))
    with pytest.raises(rt.ModelError, match="written to while it was being read"):
        rt.load(path)
