"""The simulator finds every bug of the CUDA corpus, and accuses none of its correct ops.

CI runs a part. `pytest -m '' tests/sdk/checker/test_cuda_corpus.py` runs all of it.
"""

import runpy
from pathlib import Path

import pytest

import oarlock as ol

CORPUS = Path(__file__).with_name("cuda_corpus")
OPS = sorted(path.stem for path in CORPUS.glob("*.cu"))
BUGS = runpy.run_path(str(CORPUS / "bugs.py"))["BUGS"]

IN_CI = {"no barrier before reloading", "no fence before the ticket", "float4 on any pointer"}


@pytest.mark.parametrize("op", ["total", "histogram"])
def test_a_correct_op_passes_a_short_check(op, cuda_corpus):
    report = ol.check(ol.load(cuda_corpus.right(op)), budget=0.5, devices="cudasim")
    assert report.passed, report


@pytest.mark.exhaustive
@pytest.mark.parametrize("op", OPS)
def test_a_correct_op_passes_and_nvcc_takes_it(op, cuda_corpus):
    report = ol.check(ol.load(cuda_corpus.right(op)), seed=1)
    assert report.passed, report


@pytest.mark.parametrize(
    ("bug", "kinds", "text"),
    [
        pytest.param(name, *rest, id=name, marks=[] if name in IN_CI else pytest.mark.exhaustive)
        for name, _, _, _, *rest in BUGS
    ],
)
def test_a_bug_is_found_named_and_located(bug, kinds, text, cuda_corpus):
    path = cuda_corpus.wrong(bug)
    report = ol.check(ol.load(path), devices="cudasim")
    assert report.failures and report.failures[0].kind in kinds.split(), report
    if text:
        source = path.with_suffix(".cu")
        lines = [i for i, line in enumerate(source.read_text().splitlines(), 1) if text in line]
        assert any(f"{source}:{i}" in report.failures[0].message for i in lines), report


def test_every_edit_applies(cuda_corpus):
    for name, op, *_ in BUGS:
        edited = cuda_corpus.wrong(name).with_suffix(".cu")
        assert edited.read_text() != (CORPUS / f"{op}.cu").read_text()
