"""What a call costs: on a tiny input, and on one that only memory limits."""

import timeit
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol

HERE = Path(__file__).parent
EXAMPLE = HERE.parent / "examples" / "custom_op"

COPY = """
#include <oarlock/op.h>
void copy(ol::In<float> x, ol::Out<float> y) {
  ol::parallel_for(x.size(), x.size() / ol::num_threads(), [&](int64_t begin, int64_t end) {
    __builtin_memcpy(&y[begin], &x[begin], (end - begin) * sizeof(float));
  });
}
OL_OP(copy, "(x: f32[...]) -> (y: f32[...])", copy);
"""

PUT_ROWS = """
#include <oarlock/op.h>
void put(ol::InOut<float> cache, ol::In<float> row, int64_t at) {
  __builtin_memcpy(cache.row(at), row.data(), row.size() * sizeof(float));
}
void put_both(ol::InOut<float> k, ol::InOut<float> v, ol::In<float> row, int64_t at) {
  put(k, row, at), put(v, row, at);
}
OL_OP(put, "(k: mut strided f32[b, n], row: f32[n], at: int) -> () where 0 <= at < b", put);
OL_OP(put_both,
      "(k: mut strided f32[b, n], v: mut strided f32[b, n], row: f32[n], at: int) -> ()"
      " where 0 <= at < b",
      put_both);
"""


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_tiny_call(race, dtype):
    x, weight = np.ones((1, 8), dtype), np.ones(8, dtype)
    names = {"op": ol.load(HERE / "rms_norm.cc").rms_norm, "add": np.add, "x": x, "w": weight}

    def timed(statement, calls=20_000):
        timer = timeit.Timer(statement, globals=names)
        return lambda: timer.timeit(calls) / calls

    names["other"] = x.reshape(1, 1, 8)
    contenders = {"oarlock": "op(x, w)", "np.add": "add(w, w)", "two": "op(x, w); op(other, w)"}
    seconds = race({name: timed(code) for name, code in contenders.items()}, self_timed=True)
    race.report("with new shapes in every call", seconds["two"] / 2 / seconds["np.add"])
    race.report("time over np.add's", seconds["oarlock"] / seconds["np.add"], at_most=1.25)


def test_a_tiny_call_on_torch_tensors(race):
    torch = pytest.importorskip("torch")
    op = ol.load(HERE / "rms_norm.cc").rms_norm
    names = {"op": op, "add": torch.add, "x": torch.ones(1, 8), "w": torch.ones(8)}

    def timed(statement, calls=10_000):
        timer = timeit.Timer(statement, globals=names)
        return lambda: timer.timeit(calls) / calls

    seconds = race({"oarlock": timed("op(x, w)"), "add": timed("add(w, w)")}, self_timed=True)
    race.report("time over torch.add's", seconds["oarlock"] / seconds["add"], at_most=1)


def test_writing_one_row_of_a_strided_cache(race):
    kv, row = np.zeros((16384, 2, 1024), "f4"), np.ones(1024, "f4")
    names = {"ops": ol.load_inline(PUT_ROWS, "cache"), "k": kv[:, 0], "v": kv[:, 1], "row": row}
    names |= {"put": names["ops"].put, "put_both": names["ops"].put_both}

    def timed(statement, calls=5_000):
        timer = timeit.Timer(statement, globals=names)
        return lambda: timer.timeit(calls) / calls

    contenders = {
        "oarlock": "put(k, row, 7)",
        "numpy": "k[8] = row",
        "oarlock, both": "put_both(k, v, row, 9)",
        "numpy, both": "k[10] = row; v[10] = row",
    }
    seconds = race({name: timed(code) for name, code in contenders.items()}, self_timed=True)
    assert kv.sum() == 6 * row.sum()
    race.report("time over numpy's", seconds["oarlock"] / seconds["numpy"], at_most=2)
    race.report("for both halves", seconds["oarlock, both"] / seconds["numpy, both"], at_most=5)


@pytest.mark.parametrize("threads", sorted({1, ol.get_num_threads()}))
def test_the_example_on_t5s_table(race, monkeypatch, request, threads):
    pytest.importorskip("huggingface_hub")
    monkeypatch.syspath_prepend(EXAMPLE)
    from t5_embeddings import t5_tensors

    before = ol.get_num_threads()
    request.addfinalizer(lambda: ol.set_num_threads(before))
    ol.set_num_threads(threads)
    op, copy = ol.load(EXAMPLE / "rms_norm.cc").rms_norm, ol.load_inline(COPY, "peer").copy
    table, weight = t5_tensors()
    out = np.empty_like(table)
    seconds = race(
        {"oarlock": lambda: op(table, weight, out=out), "memcpy": lambda: copy(table, out=out)},
        calls=3,
    )
    race.report("time over a copy's", seconds["oarlock"] / seconds["memcpy"], at_most=1.3)

    tracemalloc.start()
    op(table, weight, out=out)
    race.report("bytes of arrays allocated", tracemalloc.get_traced_memory()[1], at_most=1024)
    tracemalloc.stop()
