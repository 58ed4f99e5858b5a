"""`strided` and `aligned` on a card."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from oarlock import runtime as rt
from oarlock.op_registry import _native, cuda

pytestmark = pytest.mark.gpu

KV = np.arange(48, dtype=np.float32).reshape(3, 2, 2, 4)
ODD = np.arange(15, dtype=np.float32).reshape(3, 5)


def test_the_halves_of_a_cache_are_not_copied(ops, strided):
    kv = strided.put(KV)
    k, v = kv[:, 0], kv[:, 1]
    seen = strided.get(ops.swap(k, v))
    assert seen[:4].tolist() == [strided.address(k), 4, strided.address(v), 1]
    assert (seen[4] % 2048, seen[5]) == (0, 1)
    assert_array_equal(strided.get(kv), KV[:, ::-1])


def test_rows_are_padded_and_written_back(ops, strided):
    a, b = strided.put(ODD), strided.put(-ODD.T.copy()).T
    seen = strided.get(ops.swap(a, b))
    assert (seen[0] % 16, *seen[1:4]) == (0, 8, strided.address(b), 3)
    assert_array_equal(strided.get(a), -ODD)
    assert_array_equal(strided.get(b), ODD)


def test_a_misaligned_slice_is_copied_and_its_gaps_are_left(ops, strided):
    a, b = strided.put(ODD), strided.put(-ODD[:, 1:4].copy())
    assert strided.get(ops.swap(a[:, 1:4], b))[0] % 16 == 0
    assert_array_equal(strided.get(a), ODD * [1, -1, -1, -1, 1])


def test_every_kind_of_tensor_gets_its_rows_padded(ops, kind):
    assert_array_equal(kind.get(ops.copy_rows(kind.put(ODD))), ODD)


def test_rows_are_padded_in_one_copy_or_else_one_by_one(ops, driver, monkeypatch):
    x = cuda.to_device(ODD)
    for most_pitch, copies in [("32", ["copy rows 0"]), ("16", ["copy 0"] * 3)]:
        monkeypatch.setenv("FAKE_CUDA_PITCH", most_pitch)
        driver.journal()
        assert_array_equal(ops.copy_rows(x).numpy(), ODD)
        assert [line for line in driver.journal() if line.startswith("copy")] == copies


def test_the_padded_copy_is_replayed(ops, capturing):
    x = capturing.put(0 * ODD)
    with capturing.capture() as graph:
        y = ops.copy_rows(x)
    capturing.write(x, ODD)
    graph.replay()
    assert_array_equal(capturing.get(y), ODD)


@pytest.mark.parametrize("target", ["cuda", "cudasim"])
def test_slices_of_one_host_array_go_there_and_back(ops, target):
    kv = KV.copy()
    ops.swap.using(f"default@{target}")(kv[:, 0], kv[:, 1])
    assert_array_equal(kv, KV[:, ::-1])
    assert_array_equal(ops.copy_rows.using(f"default@{target}")(ODD), ODD)


def test_a_graph_pads_rows(ops):
    graph = rt.trace(lambda x: ops.copy_rows(x), ODD)
    [y] = rt.Predictor(graph, device="cuda").run({"x": ODD}).values()
    assert_array_equal(y, ODD)


def test_the_tuner_copies_a_strided_argument_by_its_values(ops, strided):
    x = strided.put(KV)[:, 1, 0]
    assert_array_equal(_native.copy_arguments(ops.copy_rows._handle, (x,), {})["x"], KV[:, 1, 0])
