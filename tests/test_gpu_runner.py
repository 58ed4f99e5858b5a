"""`make test-gpu`, on the fake driver."""

import re
import runpy
import subprocess
import sys
import time

import pytest

TROUBLE = """
import ctypes, os, pathlib, time
import pytest

pytestmark = pytest.mark.gpu

def test_fails(): assert 1 + 1 == 3
def test_crashes(): ctypes.string_at(0)
def test_breaks_the_card(): ctypes.CDLL("libcuda.so.1").fake_fail_kernels(700)
def test_passes(benchmark, record_property): record_property("figure", "speed: 0.5 (MISSED)")
def test_skips(): pytest.skip("it lacks a peer")
def test_hangs(): time.sleep(600)
def test_comes_last(): pass
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory, repo):
    make = runpy.run_path(repo / "tests/op_registry/fake_card.py")["environment"]
    return make(tmp_path_factory.mktemp("machine"))


@pytest.fixture
def start(environment, repo, tmp_path):
    """Starts a run of TROUBLE. Keywords change its environment."""
    (tmp_path / "test_trouble.py").write_text(TROUBLE)

    def start(*options, **settings):
        command = [sys.executable, repo / "tools/gpu_tests", tmp_path, "--jobs=1", *options]
        command += ["--report", start.report]
        return subprocess.Popen(command, env=environment | settings, stdout=subprocess.DEVNULL)

    start.report = tmp_path / "report.txt"
    return start


def outcomes(report):
    rows = re.findall(r"^    (\w+|not run) +[\d.]+ s  \S+::test_(\w+)", report, re.MULTILINE)
    return {test: outcome for outcome, test in rows}


def test_it_goes_on_after_a_failure_and_its_report_outlasts_being_stopped(start, tmp_path):
    (tmp_path / "test_broken.py").write_text("import no_such_module  # pytest.mark.gpu")
    with start() as run:
        report = ""
        while run.poll() is None and outcomes(report).get("hangs") != "running":
            time.sleep(0.05)
            report = start.report.read_text() if start.report.exists() else ""
        run.terminate()
    assert report.startswith("UNFINISHED") and "1 of the speed targets missed" in report
    assert outcomes(report) == {
        "fails": "FAILED",
        "crashes": "CRASHED",
        "breaks_the_card": "FAILED",
        "passes": "passed",
        "skips": "skipped",
        "hangs": "running",
        "comes_last": "not run",
    }
    facts = ["cuda:0: Fake H100", "numpy 2", "speed: 0.5", "1 skipped: it lacks a peer"]
    causes = ["assert (1 + 1) == 3", "Segmentation fault", "ILLEGAL_ADDRESS", "no_such_module"]
    assert [text for text in facts + causes if text not in report] == []
    assert run.returncode == 1 and start.report.read_text().startswith("FAILED: the run was stop")


@pytest.mark.exhaustive
def test_a_hang_costs_one_test_and_shows_its_stack(start):
    assert start("--only=::test_(hangs|comes_last)", "--timeout=20").wait() == 1
    report = start.report.read_text()
    assert outcomes(report) == {"hangs": "HUNG", "comes_last": "passed"}
    assert re.search(r'test_trouble.py", line \d+ in test_hangs', report)


@pytest.mark.parametrize(
    ("only", "cards", "verdict"),
    [
        ("passes|skips", "1", "PASSED"),
        ("skips", "1", "FAILED: no test has passed"),
        ("passes", "0", "FAILED: no card can be used: the NVIDIA driver finds no card"),
    ],
)
def test_it_succeeds_only_if_a_test_has_passed_on_a_card(start, only, cards, verdict):
    status = start(f"--only=::test_({only})", FAKE_CUDA_CARDS=cards).wait()
    assert start.report.read_text().startswith(verdict)
    assert status == (verdict != "PASSED")
