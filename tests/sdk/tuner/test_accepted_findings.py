"""The tuner on kernels whose reference accepts a finding."""

import numpy as np
import pytest

import oarlock as ol

SOURCE = """#include <oarlock/op.h>
static volatile float seen;
void reads(ol::In<float> x, ol::Out<float> y) {
  for (int64_t i = 0; i < y.size(); ++i) y[i] = x[i], seen = x[i + 1];
}
void writes(ol::In<float> x, ol::Out<float> y) { reads(x, y), y[y.size()] = 0; }
OL_OP(same, "(x: f32[n]) -> (y: f32[n])", reads);
OL_VARIANT(same, writes, writes);
"""


def test_an_accepted_stray_read_is_tuned_and_a_stray_write_is_not(tmp_path):
    (tmp_path / "same.cc").write_text(SOURCE)
    op, x = ol.load(tmp_path / "same.cc", targets=["baseline"]).same, np.ones(64, np.float32)
    with pytest.warns(UserWarning, match="no candidate is right"):
        ol.tune(op, x, budget=1, reference=lambda x: x)
    reference = ol.reference(allow=["out-of-bounds:same.cc:4"])(lambda x: x)
    trials = ol.tune(op, x, budget=1, reference=reference).trials
    assert {(trial.variant, trial.status, trial.message) for trial in trials} == {
        ("default@baseline", "ok", ""),
        ("writes@baseline", "crash", "it wrote 0 bytes past the end of y"),
    }
