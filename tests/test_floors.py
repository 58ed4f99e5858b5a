"""C++ includes point down the floors. import-linter holds the same for Python."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PYTHON = r"pybind11/.*|Python\.h|numpy/.*"

# For each folder, the folders whose headers it may include, besides its own.
BELOW = {
    "op_registry/include": [],
    "op_registry/core": ["op_registry/include"],
    "op_registry/binding": ["op_registry/include", "op_registry/core"],
    "sdk/include": ["op_registry/include"],
    "sdk/adapters/ort": ["op_registry/include", "op_registry/core"],
    "sdk/checker/sandbox/emulator": ["op_registry/include", "op_registry/core"],
    "builtin_ops": ["sdk/include"],
    "examples": ["sdk/include", "runtime/include"],
    "runtime/core": ["op_registry/include", "op_registry/core"],
    "runtime/include": [],
    "runtime/capi": ["op_registry/include", "op_registry/core", "runtime/core", "runtime/include"],
    "runtime/bench": ["op_registry/core", "sdk/include", "runtime"],
    "runtime/binding": ["op_registry", "runtime/core"],
}
SEARCHED = ["", "op_registry", "op_registry/include", "sdk/include", "runtime", "runtime/include"]


def includes(folder):
    sources = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".cc", ".h")]
    assert sources
    for source in sources:
        for name in re.findall(r'^#include [<"](.*)[>"]', source.read_text("utf-8"), re.MULTILINE):
            yield source, name


@pytest.mark.parametrize("folder", BELOW)
def test_includes_point_down(folder):
    allowed = [ROOT / each for each in [folder, *BELOW[folder]]]
    for source, name in includes(folder):
        places = [source.parent / name, *(ROOT / each / name for each in SEARCHED)]
        found = next((place.resolve() for place in places if place.is_file()), None)
        assert not found or any(map(found.is_relative_to, allowed)), f"{source} includes {name}"
        assert "binding" in folder or not re.fullmatch(PYTHON, name), f"{source} includes {name}"


@pytest.mark.parametrize("folder", ["builtin_ops", "examples"])
def test_ops_use_the_public_headers_only(folder):
    assert [(source, name) for source, name in includes(folder) if "oarlock/detail" in name] == []
