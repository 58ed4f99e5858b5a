"""Strides and alignment: what is drawn, and what a failure says."""

import ctypes
import itertools

import numpy as np
import pytest

import oarlock as ol
from oarlock.checker.arrays import offsets_of
from oarlock.checker.inputs import views
from oarlock.checker.sandbox.memory import Memory
from oarlock.op_registry import _native, introspection

QUICK = {"budget": 0.3, "sanitizers": False}


@pytest.mark.parametrize(
    ("mut", "strided", "aligned"),
    list(itertools.product(("", "mut"), ("strided", "strided(all)"), ("", "aligned(16)"))),
)
def test_views_are_all_that_the_schema_allows_and_nothing_else(mut, strided, aligned):
    op = ol.define(f"viewed(x: {mut} {strided} {aligned} f32[...]) -> ()", lambda x: None)
    schema, seen = introspection.schema_of(op), set()
    shapes = (5,), (3, 1), (2, 5), (3, 2, 4), (2, 1, 3, 5)
    for shape, style, seed in itertools.product(shapes, ("dense", *views.STYLES), range(6)):
        values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        values = views.repeating(schema.inputs[0], values, (style, seed))
        strides = views.strides_of(schema, {"x": values}, {"x": (style, seed)}).get("x")
        memory = Memory(_native.Probe("whole", "end", 255, 0), 255, 255, False)
        x = memory.place("x", shape, values.dtype, 16 * bool(aligned), 0, strides)
        x[...] = values
        steps = tuple(step // 4 for step in x.strides)
        assert np.array_equal(x, values) and not memory.damage()
        assert introspection.fits(op, "x", x.ctypes.data, "f32", shape, steps)
        overlaps = len(set(offsets_of(shape, steps).flat)) < x.size
        seen |= {"zero"} if 0 in steps else {"windows"} if overlaps else set()
        if shape == (3, 2, 4):
            seen |= {"last"} if steps[2] != 1 else set()
            seen |= {"swapped"} if 0 < steps[0] < steps[1] and not overlaps else set()
    last = {"last"} if strided == "strided(all)" else set()
    assert seen == {"swapped", *last, *(() if mut else ("zero", "windows"))}


@pytest.mark.parametrize(
    ("offset", "text", "is_gap"),
    [(-1, "4 bytes before", False), (1, "into a gap", True), (3, "0 bytes past", False)],
)
def test_a_stray_write_shows_on_padded_memory(offset, text, is_gap):
    memory = Memory(_native.Probe("whole", "start", 255, 0), 255, 255, padded=True)
    x = memory.place("x", (2,), np.dtype(np.float32), strides=(2,))
    ctypes.memset(x.ctypes.data + 4 * offset, 0, 4)
    assert text in memory.damage()
    assert bool(memory.damage(only_gaps=True)) == is_gap


def test_an_ignored_stride_is_shrunk_shown_and_replayed(corpus, status_of):
    [failure, *_] = ol.check(ol.load(corpus.wrong("row stride ignored")), **QUICK).failures
    assert "it reads a gap between the elements of keys" in failure.message
    assert "keys: f32[2, 1]" in failure.message
    assert "only when keys is a view, with strides (2, 1)" in failure.message
    assert "cache is a view" not in failure.message
    assert status_of(failure) == 1
    corpus.right("kv_write")
    assert status_of(failure) == 0


def test_a_write_into_a_gap_is_located(corpus):
    [failure, *_] = ol.check(ol.load(corpus.wrong("gap cleared")), sanitizers=False).failures
    assert "it wrote into a gap of cache, the one after cache[" in failure.message


def test_a_hint_names_the_alignment_to_declare(corpus):
    path = corpus.right("halve")
    path.write_text(path.read_text().replace("strided aligned(16) f32[..., n]", "f32[..., 4]"))
    path.write_text(path.read_text().replace("[..., n]", "[..., 4]"))
    [failure, *_] = ol.check(ol.load(path), **QUICK).failures
    assert failure.kind == "misaligned"
    assert "only when x is no more aligned" in failure.message
    assert "`aligned(16)`" in failure.message


@pytest.mark.exhaustive
def test_the_simulator_takes_strides_and_alignment(tmp_path):
    source = """#include <oarlock/cuda.h>
__global__ void kernel(const float* x, float4* y, int64_t stride) {
  y[blockIdx.x] = *(const float4*)(x + blockIdx.x * stride);
}
void rows(ol::In<float> x, ol::Out<float> y) {
  if (x.size()) ol::launch(kernel, x.dim(0), 1, 0, x.data(), (float4*)y.data(), x.stride(0));
}
OL_OP(rows, "(x: strided aligned(16) f32[m, 4]) -> (y: aligned(16) f32[m, 4])", rows);
"""

    def check(old, new):
        (tmp_path / "rows.cu").write_text(source.replace(old, new))
        return ol.check(ol.load(tmp_path / "rows.cu"), lambda x: x, budget=0.3, devices="cudasim")

    assert check("", "").passed
    assert "x is a view, with strides" in str(check("x.stride(0)", "4"))
    assert "only when y is no more aligned" in str(check("y: aligned(16)", "y:"))
