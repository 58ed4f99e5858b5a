"""Copies of the corpus's ops, right or with one edit, each beside its reference."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


class Corpus:
    def __init__(self, name, folder):
        self.home, self.folder = Path(__file__).with_name(name), folder
        bugs = runpy.run_path(str(self.home / "bugs.py"))["BUGS"]
        self.bugs = {name: rest for name, *rest in bugs}

    def right(self, op):
        """The source to load: the C++ one, if there is one."""
        shutil.copy(self.home / "references.py", self.folder / f"{op}_ref.py")
        return min(Path(shutil.copy(path, self.folder)) for path in self.home.glob(f"{op}.c[cu]"))

    def wrong(self, bug):
        """The edit is made in the CUDA source, if there is one."""
        op, old, new, *_ = self.bugs[bug]
        loaded = self.right(op)
        path = max(self.folder.glob(f"{op}.c[cu]"))
        text = path.read_text()
        assert text.count(old) == 1
        path.write_text(text.replace(old, new))
        return loaded


@pytest.fixture
def corpus(tmp_path):
    return Corpus("corpus", tmp_path)


@pytest.fixture
def cuda_corpus(tmp_path):
    return Corpus("cuda_corpus", tmp_path)


@pytest.fixture
def status_of():
    """Runs a failure's repro script, and gives its exit status."""

    def run(failure):
        done = subprocess.run([sys.executable, failure.repro], capture_output=True, text=True)
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode

    return run
