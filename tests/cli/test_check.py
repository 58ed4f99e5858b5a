"""`oarlock check`: its exit statuses, and what it writes where."""

import json
import os
import pty
import subprocess
import sys

import pytest

SOURCE = """\
#include <oarlock/op.h>
#include <cstdio>
void twice(ol::In<float> x, ol::Out<float> y) {
  std::puts("a kernel that prints");
  for (int64_t i = 0; i < x.size(); ++i) y[i] = FACTOR * x[i];
}
OL_OP(twice, "(x: f32[n]) -> (y: f32[n])", twice);
"""
REFERENCE = "print('a reference that prints')\ndef twice(x):\n    return 2 * x\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a 'folder' $here")
    (folder / "twice.cc").write_text(SOURCE)
    (folder / "twice_ref.py").write_text(REFERENCE)
    return folder


def check(folder, *words):
    command = [sys.executable, "-m", "oarlock.cli", "check", "--budget=0.3", "--no-sanitizers"]
    return subprocess.run([*command, *words], cwd=folder, capture_output=True, text=True)


def test_a_correct_op_exits_0_with_a_table_and_leaves_no_files(folder):
    done = check(folder, "twice.cc", "-DFACTOR=2")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.split()[:2] == ["op", "variant"]
    assert done.stdout.splitlines()[-1] == "passed (seed 0)"
    assert "checking" not in done.stderr
    assert sorted(os.listdir(folder)) == ["twice.cc", "twice_ref.py"]


def test_a_bug_exits_1_with_one_json_object_and_a_repro(folder):
    done = check(folder, "twice.cc", "-DFACTOR=3", "--json", "--seed=4")
    report = json.loads(done.stdout)
    assert (done.returncode, report["passed"], report["seed"]) == (1, False, 4)
    failure = report["failures"][0]
    assert set(failure) == {"op", "variant", "kind", "message", "repro"}
    assert (failure["op"], failure["kind"]) == ("twice", "value")
    assert subprocess.run([sys.executable, failure["repro"]], capture_output=True).returncode == 1


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["missing.cc"], "No such file"),
        (["twice.cc"], "FACTOR"),
        (["twice.cc", "-DFACTOR=2", "--op=thrice"], "the ops are twice"),
        (["twice.cc", "-DFACTOR=2", "--budget=-1"], "expected a positive number"),
    ],
)
def test_bad_input_exits_2(folder, words, text):
    done = check(folder, *words)
    assert done.returncode == 2
    assert text in done.stderr
    assert "Traceback" not in done.stderr


def test_a_reference_that_cannot_be_imported_exits_2(tmp_path):
    (tmp_path / "twice.cc").write_text(SOURCE)
    (tmp_path / "twice_ref.py").write_text("def twice(x:\n")
    done = check(tmp_path, "twice.cc", "-DFACTOR=2")
    assert done.returncode == 2
    assert "twice_ref.py: SyntaxError" in done.stderr


def test_progress_goes_to_a_terminal(folder, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "oarlock.cli", "check", "twice.cc", "-DFACTOR=2"]
    command += ["--budget=0.3", "--no-sanitizers"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=theirs):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):  # how a terminal says that its other end has closed
            while True:
                shown += os.read(ours, 1 << 16)
    os.close(ours)
    assert b"checking twice" in shown
