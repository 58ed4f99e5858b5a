"""`allow=`: the check goes on behind an accepted finding, and the report lists it."""

import numpy as np
import pytest
from hypothesis import strategies as st

import oarlock as ol

SOURCE = """#include <oarlock/op.h>
static volatile float seen, other;
void twice(ol::In<float> x, int64_t racy, int64_t stray, int64_t wrong, ol::Out<float> y) {
  const int64_t n = y.size();
  ol::parallel_for(n, 8, [&](int64_t begin, int64_t end) {
    if (racy & 1) seen = x[begin];
    if (racy & 2) other = x[begin];
    for (int64_t i = begin; i < end; ++i) y[i] = 2 * x[i];
  });
  if (stray & 1 && n) seen = x[n];
  if (stray & 2 && n > 16) other = x[n + 1];
  if (wrong & 1 && n > 16) y[3] = 7;
  if (wrong & 2 && n) const_cast<float&>(x[0]) = 5;
  if (wrong & 4 && n) y[0] = *ol::Scratch<float>(1).data();
}
OL_OP(twice, "(x: f32[n], racy: int, stray: int, wrong: int) -> (y: f32[n])", twice);
"""
FIRST_RACE, FIRST_STRAY = "race:twice.cc:6", "out-of-bounds:twice.cc:10"


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    path = tmp_path_factory.mktemp("accepted") / "twice.cc"
    path.write_text(SOURCE)
    library = ol.load(path)

    def run(allow, sanitizers=True, **bugs):
        pinned = {name: st.just(bugs.get(name, 0)) for name in ("racy", "stray", "wrong")}
        function = ol.reference(allow=allow, **pinned)(lambda x, racy, stray, wrong: 2 * x)
        report = ol.check(library, function, budget=0.3, sanitizers=sanitizers)
        if sanitizers and any("did not run" in note for note in report.notes):
            pytest.skip(str(report.notes))
        return report

    return run


def test_an_accepted_finding_is_listed_and_so_is_an_entry_that_matches_nothing(check):
    report = check([FIRST_RACE, "race:twice.cc:60", "stream", "overflow"], racy=1)
    assert report.passed, report
    assert {found["entry"] for found in report.to_json()["accepted"]} == {FIRST_RACE}
    assert f"accepted by '{FIRST_RACE}': twice (default@" in str(report)
    assert sum("matches nothing" in note for note in report.notes) == 3


@pytest.mark.parametrize(
    ("entry", "bugs", "second", "kind", "text"),
    [
        (FIRST_RACE, {"racy": 1}, {"racy": 3}, "race", "twice.cc:7"),
        (FIRST_STRAY, {"stray": 1}, {"stray": 3}, "out-of-bounds", "twice.cc:11"),
        (FIRST_STRAY, {"stray": 1}, {"wrong": 1}, "value", "y[3] is 7"),
        ("out-of-bounds", {"stray": 1}, {"wrong": 1}, "value", "y[3] is 7"),
        ("input-changed", {"wrong": 2}, {"wrong": 3}, "value", "y[3] is 7"),
        ("uninitialised", {"wrong": 4}, {"wrong": 5}, "value", "y[3] is 7"),
        ("value", {"wrong": 1}, {"wrong": 5}, "uninitialised", "y[0]"),
    ],
)
def test_a_second_bug_behind_an_accepted_one_is_found(entry, bugs, second, kind, text, check):
    report = check([entry], ":" in entry, **bugs)
    assert report.passed and report.accepted, report
    report = check([entry], ":" in entry, **bugs | second)
    assert {failure.kind for failure in report.failures} == {kind}, report
    assert text in report.failures[0].message


def test_a_line_is_not_taken_on_trust_without_a_sanitizer(check):
    report = check([FIRST_STRAY], sanitizers=False, stray=1)
    assert "only AddressSanitizer gives" in report.failures[0].message


def test_a_kernel_that_never_returns_does_not_pass():
    op = ol.define("refuses(x: f32[n]) -> (y: f32[n])", lambda x: 1 // 0)
    report = ol.check(op, ol.reference(allow=["error"])(lambda x: np.copy(x)), budget=0.01)
    assert [failure.kind for failure in report.failures] == ["inconclusive"]


KERNEL = """#include <oarlock/cuda.h>
__global__ void kernel(const float* x, float* y, int n, int* last) {
  const int i = blockIdx.x * 64 + threadIdx.x;
  if (i < n) y[i] = x[i];
  if (i < n) last[0] = i;
  if (i < n && n > LONG) last[1] = i;
}
void same(ol::In<float> x, ol::Out<float> y) {
  ol::DeviceScratch<int> last(2);
  if (int n = x.size()) ol::launch(kernel, n / 64 + 1, 64, 0, x.data(), y.data(), n, last.data());
}
OL_OP(same, "(x: f32[n]) -> (y: f32[n]) where n <= 100", same);
"""


def test_the_simulator_goes_on_and_a_repro_shows_only_the_second_race(tmp_path, status_of):
    path = tmp_path / "same.cu"
    path.write_text(KERNEL.replace("LONG", "16"))
    (tmp_path / "same_ref.py").write_text(
        "import oarlock as ol\n@ol.reference(allow=['race:same.cu:5'])\ndef same(x): return x\n"
    )
    report = ol.check(ol.load(path), budget=0.2, devices="cudasim")
    [failure] = report.failures
    assert "same.cu:6" in failure.message and "same.cu:5" in report.accepted[0].message
    assert status_of(failure) == 1
    path.write_text(KERNEL.replace("LONG", "100"))
    assert status_of(failure) == 0
