from pathlib import Path

import pytest

import oarlock as ol


@pytest.fixture(scope="session")
def staged_source():
    return Path(__file__).with_name("staged.cc")


@pytest.fixture(scope="session")
def staged(staged_source):
    """The ops of staged.cc, with every target built."""
    library = ol.load(staged_source)
    assert library.plain.variants
    return library


@pytest.fixture(autouse=True)
def _own_records_and_two_threads(tuning_file):
    before = ol.get_num_threads()
    ol.set_num_threads(2)
    yield
    ol.set_num_threads(before)
