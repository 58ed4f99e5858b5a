"""`ol.check` as its users meet it: references, reports, repro scripts and saved failures."""

import json
import os
import pickle
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from oarlock.builder import make_recipe, prebuilt
from oarlock.checker.sandbox import builds, worker
from oarlock.checker.sandbox.builds import Builds
from oarlock.checker.sandbox.worker import Run
from oarlock.checker.shards import Shard, conclude, run_shards
from oarlock.checker.trials.campaign import Effort

QUICK = {"budget": 0.5, "sanitizers": False}
UNARY = "(x: f32[n]) -> (y: f32[n])"


def kinds(report):
    return {failure.kind for failure in report.failures}


def needs_sanitizers(report):
    if any("did not run" in note for note in report.notes):
        pytest.skip(str(report.notes))


def line_of(path, text):
    return 1 + path.read_text().partition(text)[0].count("\n")


def test_a_correct_op_passes_on_every_variant_and_under_both_sanitizers(corpus):
    library = ol.load(corpus.right("softmax"))
    report = ol.check(library.softmax, budget=2)
    assert report.passed, report
    checked = {(item.op, item.variant) for item in report.coverage if item.passed}
    assert checked == {(op.__name__, variant) for op in library for variant in op.variants}
    needs_sanitizers(report)
    assert report.sanitizers == ["AddressSanitizer", "ThreadSanitizer"]


def test_a_failure_shows_the_smallest_input_both_values_and_the_pattern(corpus):
    library = ol.load(corpus.wrong("tail dropped"))
    report = ol.check(library, **QUICK)
    assert [failure.variant for failure in report.failures] == library.leaky_relu.variants
    message = report.failures[0].message
    assert "is never written" in message
    assert "and the reference gives" in message
    assert "only the last 1 of" in message
    assert message in str(report).replace("\n  ", "\n")


@pytest.mark.parametrize(
    ("bug", "hint"),
    [
        ("wrong at one knob value", "only with block=256"),
        ("wrong in place", "only in place"),
        ("eps ignored", "not at the default"),
        ("chunk starts at zero", "several chunks"),
        ("unwanted gradient written", "nobody wants grad_weight"),
        ("float accumulator", "that of float32"),
    ],
)
def test_a_hint_says_what_the_failure_needs(bug, hint, corpus):
    assert hint in str(ol.check(ol.load(corpus.wrong(bug)), sanitizers=False))


@pytest.mark.parametrize(
    ("bug", "op", "text"),
    [
        ("shared accumulator", "rms_norm", "dw[j] += g"),
        ("harmless read past the end", "softmax", "V::load(out + j) *"),
    ],
)
def test_a_sanitizer_names_the_line_and_its_repro_follows_the_fix(bug, op, text, corpus, status_of):
    path = corpus.wrong(bug)
    report = ol.check(ol.load(path), budget=1)
    needs_sanitizers(report)
    assert f"{path}:{line_of(path, text)}" in report.failures[0].message
    assert status_of(report.failures[0]) == 1
    corpus.right(op)
    assert status_of(report.failures[0]) == 0


@pytest.mark.parametrize(
    ("bug", "op"),
    [
        ("absent bias read", "conv1d"),
        ("counter that wraps", "row_max"),
        ("repeated indices overwritten", "embedding"),
        ("size kept from the first call", "rms_norm"),
    ],
)
def test_a_repro_exits_1_until_the_source_is_fixed(bug, op, corpus, status_of):
    failure = ol.check(ol.load(corpus.wrong(bug)), **QUICK).failures[0]
    assert status_of(failure) == 1
    corpus.right(op)
    assert status_of(failure) == 0


def test_one_seed_gives_one_report_also_once_its_failures_are_saved(corpus):
    library = ol.load(corpus.wrong("last of the ties"))
    first, second = (ol.check(library, seed=5, sanitizers=False).to_json() for _ in range(2))
    assert first == second
    assert json.loads(json.dumps(first))["passed"] is False


def test_a_saved_failure_is_tried_first_until_it_is_fixed(corpus):
    library = ol.load(corpus.wrong("index in 16 bits"))
    least = {"budget": 1e-3, "sanitizers": False}
    assert ol.check(library, **least).passed
    folder = Path(ol.check(library, sanitizers=False).failures[0].repro).parent
    (folder / "cpu-damaged.json").write_text('{"version": 1, "plan": [')
    assert not ol.check(library, seed=9, **least).passed
    assert ol.check(ol.load(corpus.right("embedding")), **least).passed
    assert not list(folder.glob("*.json"))


def test_a_missing_reference_fails_and_says_where_it_belongs(corpus, status_of):
    path = corpus.right("transpose")
    reference = path.with_name("transpose_ref.py")
    reference.unlink()
    [failure] = ol.check(ol.load(path), **QUICK).failures
    assert failure.kind == "reference"
    assert f"define transpose(x) in {reference}" in failure.message
    assert status_of(failure) == 1


def test_an_edited_reference_is_read_again(corpus):
    path = corpus.right("transpose")
    library = ol.load(path)
    for text, passes in (("return x.T", True), ("return x.T+1", False)):
        path.with_name("transpose_ref.py").write_text(f"\ufeffdef transpose(x):\r\n  {text}\r\n")
        assert ol.check(library, **QUICK).passed == passes


def test_indices_that_are_not_narrowed_get_a_hint(corpus):
    report = ol.check(ol.load(corpus.right("embedding")), lambda table, ids: table[ids], **QUICK)
    assert "ol.indices" in report.failures[0].message


def test_a_built_library_is_checked_without_sanitizers_and_says_so(corpus, tmp_path):
    path = corpus.wrong("harmless read before the start")
    prebuilt.write_libraries([(make_recipe(path), str(tmp_path))])
    report = ol.check(ol.load(tmp_path), budget=0.5)
    assert "bytes before the start of x" in report.failures[0].message

    report = ol.check(ol.define(f"same{UNARY}", np.copy), lambda x: x, budget=0.1)
    assert "AddressSanitizer did not run: the op has no C++ source" in str(report)


def test_a_compiler_without_sanitizers_is_a_note(corpus, monkeypatch):
    monkeypatch.setattr(builds, "_ask_compiler", lambda *_: (False, "libasan.so"))
    report = ol.check(ol.load(corpus.right("transpose")), budget=0.5)
    assert report.passed
    assert not report.sanitizers
    assert "ThreadSanitizer did not run: the compiler has no libtsan.so" in report.notes


def test_an_inline_op_with_a_given_reference_has_a_repro(corpus, status_of):
    library = ol.load_inline(corpus.right("transpose").read_text())
    offset = 1
    report = ol.check(library.transpose, reference=lambda x: x.T + offset, **QUICK)
    assert status_of(report.failures[0]) == 1


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: x + (len(x) > 16), "value"),
        (lambda x: x + 1 // len(x[1:]) * 0, "error"),
        (lambda x: os._exit(0) if len(x) == 19 else x, "crash"),
    ],
)
def test_an_op_written_in_python_is_checked_in_a_child(function, kind, status_of):
    report = ol.check(ol.define(f"same{UNARY}", function), lambda x: x, **QUICK)
    assert kinds(report) == {kind}
    assert status_of(report.failures[0]) == 1


def test_a_deadlock_is_a_hang(monkeypatch):
    monkeypatch.setattr(worker, "_CLOCK_FACTOR", 1)
    op = ol.define(f"sleeps{UNARY}", lambda x: time.sleep(60))
    with Builds(op._library, sanitizers=False) as builds:
        arguments = {"x": np.ones(1, np.float32)}
        [outcome] = builds.plain.run("sleeps", arguments, [Run("default")], seconds=0.2)
    assert outcome.kind == "hang"


def seldom(x):
    if len(x) != 19:
        raise ValueError("not this length")
    return x


@pytest.mark.parametrize(
    ("reference", "kind", "text"),
    [
        (seldom, "inconclusive", "ValueError: not this length"),
        (lambda x: x.nonsense, "reference", "AttributeError"),
        (lambda x: None, "reference", "expected real numbers"),
        (lambda values: values, "reference", "must take the arguments by name"),
    ],
)
def test_a_reference_that_mostly_fails_passes_nothing(reference, kind, text):
    [failure] = ol.check(ol.define(f"same{UNARY}", np.copy), reference, **QUICK).failures
    assert (failure.kind, failure.variant) == (kind, "")
    assert text in failure.message


def test_results_that_are_all_nan_pass_nothing():
    def nothing(x):
        return x * np.nan

    assert kinds(ol.check(ol.define(f"void{UNARY}", nothing), nothing, **QUICK)) == {"inconclusive"}


def test_a_reference_for_the_gradient_replaces_differences(corpus):
    path = corpus.wrong("gradient at a kink's other side")
    with path.with_name("leaky_relu_ref.py").open("a") as file:
        file.write("def leaky_relu_grad(x, grad_y, slope):\n    return grad_y * (x > 0)\n")
    assert ol.check(ol.load(path), **QUICK).passed


@pytest.mark.parametrize(("factor", "passes"), [("(1 - s)", True), ("(1.02f - s)", False)])
def test_a_second_derivative_is_checked_without_float64(factor, passes, corpus):
    path = corpus.right("softplus")
    path.write_text(re.sub(r",\s+\w+<double>", "", path.read_text()).replace("(1 - s)", factor))
    report = ol.check(ol.load(path), **QUICK)
    assert {failure.op for failure in report.failures} == (
        set() if passes else {"softplus_grad_grad"}
    )


def test_shares_of_a_check_add_up_to_the_whole(corpus):
    library = ol.load(corpus.right("midpoint"))
    efforts = [Effort(share=(i, 3), sanitizers=False) for i in range(3)]
    shards = [Shard(library.midpoint, None, effort) for effort in efforts]
    findings = [next(run_shards([shard])) for shard in shards]
    merged = conclude(shards, pickle.loads(pickle.dumps(findings)))
    assert merged == ol.check(library, sanitizers=False)


def test_bad_arguments_are_refused(corpus):
    library = ol.load(corpus.right("transpose"))
    with pytest.raises(TypeError, match="expected an op or a library, got str"):
        ol.check("transpose.cc")
    with pytest.raises(ValueError, match="budget is 0"):
        ol.check(library, budget=0)
    with pytest.raises(ValueError, match="reference names 'other'"):
        ol.check(library, {"other": np.transpose})


def test_the_plugin_makes_a_test_of_each_op(corpus, tmp_path):
    corpus.right("transpose")
    corpus.wrong("mean rounded toward zero")
    (tmp_path / "test_user.py").write_text(
        "from oarlock.pytest_plugin import checks\n"
        "test_ops = checks(['transpose.cc', 'midpoint.cc'], sanitizers=False)\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "oarlock.pytest_plugin", "-v", tmp_path]
    done = subprocess.run(
        [*command, "--oarlock-budget=0.5", "--oarlock-seed=7"],
        capture_output=True,
        text=True,
        cwd=tmp_path.parent,
        env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""},
    )
    assert "test_ops[transpose] PASSED" in done.stdout, done.stdout + done.stderr
    assert "test_ops[midpoint] FAILED" in done.stdout
    assert "(seed 7)" in done.stdout
