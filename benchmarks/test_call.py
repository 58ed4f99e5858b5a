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
