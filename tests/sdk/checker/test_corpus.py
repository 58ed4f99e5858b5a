"""The checker finds every bug of the corpus, and accuses none of its correct ops.

CI runs a part. `pytest -m '' tests/sdk/checker/test_corpus.py` runs all of it.
"""

import runpy
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from oarlock.checker.judging.tolerance import Judge
from oarlock.op_registry import introspection

CORPUS = Path(__file__).with_name("corpus")
OPS = sorted(path.stem for path in CORPUS.glob("*.cc"))
BUGS = runpy.run_path(str(CORPUS / "bugs.py"))["BUGS"]

NEED_A_SANITIZER = {"local not initialised", "stack buffer one short", "harmless read of a gap"}
IN_CI = {
    *(name for name, *_ in BUGS[::4]),
    "shared accumulator",
    "stack buffer one short",
    "variance from raw moments",
    "float accumulator",
    "last of the ties",
    "halves away from zero",
    "gradient 1% off",
    "conjugate missing",
    "gradient coarser than stated",
}


@pytest.mark.parametrize("op", OPS)
def test_a_correct_op_passes_a_short_check(op, corpus):
    report = ol.check(ol.load(corpus.right(op)), budget=1, sanitizers=False)
    assert report.passed, report


@pytest.mark.exhaustive
@pytest.mark.parametrize("op", OPS)
def test_a_correct_op_passes_at_ten_seeds(op, corpus):
    library = ol.load(corpus.right(op))
    for seed in range(10):
        report = ol.check(library, seed=seed, sanitizers=seed == 0)
        assert report.passed, report


@pytest.mark.parametrize(
    ("bug", "kinds"),
    [
        pytest.param(name, kinds, id=name, marks=[] if name in IN_CI else pytest.mark.exhaustive)
        for name, *_, kinds in BUGS
    ],
)
def test_a_bug_is_found_and_named(bug, kinds, corpus):
    sanitizers = kinds == "race" or bug in NEED_A_SANITIZER
    library = ol.load(corpus.wrong(bug))
    # The least budget runs the inputs that every check starts with, and is enough for most.
    report = ol.check(library, sanitizers=sanitizers, budget=1e-3)
    report = ol.check(library, sanitizers=sanitizers) if report.passed else report
    if report.passed and sanitizers and any("did not run" in note for note in report.notes):
        pytest.skip(str(report.notes))
    assert not report.passed
    assert report.failures[0].kind in kinds.split(), report


def test_every_edit_applies(corpus):
    for name, op, *_ in BUGS:
        assert corpus.wrong(name).read_text() != (CORPUS / f"{op}.cc").read_text()


@pytest.mark.parametrize("row", [[1e13] * 3 + [0.01], [1e13] * 4 + [0]])
def test_overflow_on_the_way_to_a_product_is_no_bug(row, corpus):
    op, x = ol.load(corpus.right("product")).product, np.float32([row])
    judge = Judge(introspection.schema_of(op), lambda x: x.astype(np.float64).prod(1), {"x": x})
    assert not np.isfinite(op(x))
    assert judge.verdict({"y": op(x)}).status == "inconclusive"
    assert judge.verdict({"y": np.float32([-np.inf])}).status == "failed" or 0 in row
