"""What every test shares: a cache of its own, and Hypothesis settings that are seeded and quick."""

import contextlib
import functools
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "tests", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("tests")


SKIPPED = "oarlock/skipped"


def pytest_addoption(parser):
    parser.addoption(
        "--last-skipped",
        action="store_true",
        help="run the tests that the last run without this option skipped, and more_with_peers",
    )


def pytest_configure(config):
    """Keeps a run out of the user's cache. OARLOCK_TEST_CACHE names one that outlives the run."""
    if not hasattr(config, "workerinput"):  # An xdist worker inherits its controller's.
        cache = os.environ.get("OARLOCK_TEST_CACHE")
        if not cache:
            cache = tempfile.mkdtemp(prefix="oarlock-tests-")
            config.add_cleanup(lambda: shutil.rmtree(cache))
        os.environ["OARLOCK_CACHE"] = cache
    for setting in ("OARLOCK_MAX_ISA", "OARLOCK_NUM_THREADS", "OARLOCK_TUNING", "OMP_NUM_THREADS"):
        os.environ.pop(setting, None)
    import oarlock

    oarlock.get_num_threads()  # settles the pool's size


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--last-skipped"):
        return
    if (skipped := config.cache.get(SKIPPED, None)) is None:
        raise pytest.UsageError("--last-skipped: no earlier run is on record; start with make test")
    # A module that skips as a whole is on record by its path.
    items[:] = [
        item
        for item in items
        if item.get_closest_marker("more_with_peers")
        or any(node.nodeid in skipped for node in item.listchain())
    ]


def pytest_terminal_summary(terminalreporter, config):
    if hasattr(config, "cache") and not config.getoption("--last-skipped"):
        config.cache.set(SKIPPED, [x.nodeid for x in terminalreporter.stats.get("skipped", [])])


def pytest_collection_finish():
    """Importing Paddle sets this to 1, which would leave every new process with one thread."""
    os.environ.pop("OMP_NUM_THREADS", None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from oarlock.op_registry import cuda

        if problem := cuda.missing():
            pytest.skip(problem)


@pytest.fixture(scope="session")
def repo():
    """The root of the checkout."""
    return Path(__file__).parent.parent


@pytest.fixture(scope="session")
def bochs():
    """`bochs(target)` gives the words that run a program on an emulated CPU with that target."""
    import bochs_machine

    if problem := bochs_machine.missing():
        pytest.skip(problem)
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda target: stack.enter_context(bochs_machine.boot(target)))


@pytest.fixture
def tuning_file(tmp_path, monkeypatch):
    """The path of a tuning file of the test's own, which doesn't exist yet."""
    from oarlock.op_registry import _native

    path = tmp_path / "tuning.txt"
    monkeypatch.setenv("OARLOCK_TUNING", str(path))
    _native.follow_tuning_file()
    yield path
    monkeypatch.undo()
    _native.follow_tuning_file()
