"""The checker finds every bug of the corpus, and accuses none of its correct ops.

CI runs a part. `pytest -m '' tests/sdk/checker/test_corpus.py` runs all of it.
"""

import runpy
from pathlib import Path

import pytest

import oarlock as ol

CORPUS = Path(__file__).with_name("corpus")
OPS = sorted(path.stem for path in CORPUS.glob("*.cc"))
BUGS = runpy.run_path(str(CORPUS / "bugs.py"))["BUGS"]

NEED_A_SANITIZER = {"local not initialised", "stack buffer one short"}
IN_CI = {
    *(name for name, *_ in BUGS[::4]),
    "shared accumulator",
    "stack buffer one short",
    "variance from raw moments",
    "float accumulator",
    "last of the ties",
    "halves away from zero",
    "gradient 1% off",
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
