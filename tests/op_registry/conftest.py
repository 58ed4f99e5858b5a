import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import oarlock as ol

FORMS = Path(__file__).with_name("forms.cc")
FLAGS = ["-O1", "-Wall", "-Wextra", "-Werror"]


@pytest.fixture(scope="session")
def forms():
    """The ops of forms.cc. Building them also holds the headers to be free of warnings."""
    return ol.load(FORMS, flags=FLAGS)


@pytest.fixture
def in_new_process(forms):
    """Runs code in a new interpreter, where `forms` is loaded, and gives what it printed."""

    def run(code, env=None, timeout=120):
        prelude = (
            f"import numpy as np, oarlock as ol\nforms = ol.load({str(FORMS)!r}, flags={FLAGS})\n"
        )
        command = [sys.executable, "-c", prelude + textwrap.dedent(code)]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def set_threads():
    """ol.set_num_threads, until the test ends."""
    before = ol.get_num_threads()
    yield ol.set_num_threads
    ol.set_num_threads(before)
