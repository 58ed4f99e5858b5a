"""Macro knobs are checked like any knob, and an op is checked on the targets that have it."""

import pytest

import oarlock as ol
from oarlock.op_registry import introspection

QUICK = {"budget": 0.3, "sanitizers": False}

# The saved output's order depends on TILE, so a gradient must get it from the same build.
SQUARE = """#include <oarlock/op.h>
static_assert(TILE != 3, "no odd tiles");
int64_t place(int64_t i, int64_t n) { return (i + TILE) % n; }
void square(ol::In<float> x, ol::Out<float> y, ol::Out<float> kept) {
  float tile[ROOM];
  for (int64_t i = 0; i < x.size(); ++i) {
    volatile float& slot = tile[i % TILE];
    slot = x[i], y[i] = slot * slot;
    if (kept) kept[place(i, x.size())] = x[i];
  }
}
void square_grad(ol::In<float> kept, ol::In<float> g, ol::Out<float> dx) {
  for (int64_t i = 0; i < g.size(); ++i) dx[i] = SLOPE * g[i] * kept[place(i, g.size())];
}
OL_OP(square, "(x: f32[n]) -> (y: f32[n], kept: saved f32[n])", square);
OL_GRAD(square, "(kept, grad_y) -> (grad_x)", square_grad);
"""


def square(folder, room="TILE", slope="2", tiles=(2, 3, 4)):
    (folder / "square.cc").write_text(SQUARE.replace("ROOM", room).replace("SLOPE", slope))
    (folder / "square_ref.py").write_text("def square(x): return x * x")
    return ol.load(folder / "square.cc", knobs={"TILE": list(tiles)}, targets=["baseline"])


def test_a_bug_at_one_value_is_found_and_one_that_does_not_compile_is_noted(tmp_path, status_of):
    report = ol.check(square(tmp_path, slope="(TILE == 4 ? 2.1f : 2)"), **QUICK)
    [failure] = report.failures
    assert failure.op == "square_grad" and "only with TILE=4" in failure.message
    assert any("TILE=3 does not compile" in x and "no odd tiles" in x for x in report.notes)
    assert status_of(failure) == 1
    report = ol.check(square(tmp_path), **QUICK)
    assert report.passed, report
    assert status_of(failure) == 0


@pytest.mark.exhaustive
def test_each_combination_runs_under_the_sanitizers(tmp_path):
    report = ol.check(square(tmp_path, room="(TILE > 3 ? 3 : TILE)", tiles=(2, 4)), budget=0.5)
    assert report.failures[0].kind == "out-of-bounds", report
    assert "square.cc:8" in report.failures[0].message and "TILE=4" in report.failures[0].message


@pytest.mark.exhaustive
def test_each_combination_runs_in_the_simulator(tmp_path):
    (tmp_path / "same.cu").write_text("""#include <oarlock/cuda.h>
__global__ void kernel(const float* x, float* y, int n) {
  __shared__ float tile[32];
  const int i = blockIdx.x * THREADS + threadIdx.x;
  if (i < n) tile[threadIdx.x] = x[i], y[i] = *(volatile float*)&tile[threadIdx.x];
}
void same(ol::In<float> x, ol::Out<float> y) {
  if (int n = x.size()) ol::launch(kernel, n / THREADS + 1, THREADS, 0, x.data(), y.data(), n);
}
OL_OP(same, "(x: f32[n]) -> (y: f32[n])", same);
""")
    library = ol.load(tmp_path / "same.cu", knobs={"THREADS": [32, 64]})
    [failure] = ol.check(library, lambda x: x, budget=0.3, devices="cudasim").failures
    assert "same.cu:5" in failure.message and "only with THREADS=64" in failure.message


def test_an_op_is_checked_on_the_targets_that_have_it():
    text = """#include <oarlock/op.h>
void copy(ol::In<float> x, ol::Out<float> y) { y[0] = x[0]; }
OL_OP(anywhere, "(x: f32[1]) -> (y: f32[1])", copy);
#ifdef __AVX2__
OL_OP(wide, "(x: f32[1]) -> (y: f32[1])", copy);
#endif
"""
    library = ol.load_inline(text)
    if "avx2" not in introspection.targets_of(library):
        pytest.skip("this CPU has no AVX2")
    report = ol.check(library.wide, lambda x: x, **QUICK)
    assert report.passed, report
    header, row, *_ = str(report).splitlines()
    assert header.endswith("baseline") and row.endswith("not on this target")
