"""Copies of the corpus's ops, right or with one edit, each beside its reference."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CORPUS = Path(__file__).with_name("corpus")
BUGS = {name: rest for name, *rest in runpy.run_path(str(CORPUS / "bugs.py"))["BUGS"]}


class Corpus:
    def __init__(self, folder):
        self.folder = folder

    def right(self, op):
        shutil.copy(CORPUS / "references.py", self.folder / f"{op}_ref.py")
        return Path(shutil.copy(CORPUS / f"{op}.cc", self.folder))

    def wrong(self, bug):
        op, old, new, _ = BUGS[bug]
        path = self.right(op)
        text = path.read_text()
        assert text.count(old) == 1
        path.write_text(text.replace(old, new))
        return path


@pytest.fixture
def corpus(tmp_path):
    return Corpus(tmp_path)


@pytest.fixture
def status_of():
    """Runs a failure's repro script, and gives its exit status."""

    def run(failure):
        done = subprocess.run([sys.executable, failure.repro], capture_output=True, text=True)
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode

    return run
