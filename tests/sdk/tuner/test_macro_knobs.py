"""The tuner on knobs that are macros."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.builder import combinations, make_recipe, prebuilt
from oarlock.op_registry import _native
from oarlock.tuner import comparison

SOURCE = """
#include <oarlock/op.h>
static_assert(WAIT != 2, "2 is ruled out");
void wait(ol::In<float> x, ol::Out<float> y) {
  for (volatile int i = 0; i < WAIT * 2000; i = i + 1) continue;
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] + (WAIT == 0);
}
OL_OP(wait, "(x: f32[n]) -> (y: f32[n])", wait);
"""
OPTIONS = {"knobs": {"WAIT": [100, 0, 2, 5, 300]}, "targets": _native.cpu_targets()[0]}
X = np.arange(8, dtype=np.float32)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("waits") / "waits.cc"
    path.write_text(SOURCE)
    path.with_name("waits_ref.py").write_text("def wait(x): return x\n")
    return path


def test_the_fastest_right_combination_wins_and_ships(source, tmp_path, monkeypatch):
    ol.set_num_threads(1)
    op = ol.load(source, **OPTIONS).wait
    result = ol.tune(op, X, budget=20)
    trials = {trial.knobs["WAIT"]: trial for trial in result.trials}
    assert {k: x.status for k, x in trials.items()} == {
        100: "ok",
        0: "wrong",
        2: "error",
        5: "ok",
        300: "ok",
    }
    assert "2 is ruled out" in trials[2].message
    assert op.explain(X).knobs == result.best.knobs == {"WAIT": 5}
    assert comparison.compare(op, {"x": X}, 0.1).trials["tuned"].knobs == {"WAIT": 5}

    prebuilt.write_libraries([(make_recipe(source, **OPTIONS), str(tmp_path / "built"))])
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(combinations, "build_keys", None)
    shipped = ol.load(tmp_path / "built").wait
    assert shipped.explain(X).knobs == {"WAIT": 5}
    again = ol.tune(shipped, X, budget=20)
    assert [trial.knobs["WAIT"] for trial in again.trials] == [100, 5]
