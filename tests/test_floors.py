"""C++ includes point down the floors. import-linter holds the same for Python."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PYTHON = r"pybind11/.*|Python\.h|numpy/.*"

# The public headers share one folder, but each belongs to a floor.
ABI = ["include/oarlock/abi.h", "include/oarlock/dtypes.h"]
OP_HEADERS = [f"include/oarlock/{name}" for name in ("cuda.h", "detail", "op.h", "vec.h")]
C_API = ["include/oarlock/c_api.h", "include/oarlock/predictor.h"]

# For each folder or header, those that it may include, besides its own.
BELOW = {
    **{name: [] for name in ABI},
    "op_registry/core": ABI,
    "op_registry/binding": [*ABI, "op_registry/core"],
    **{name: [*ABI, *OP_HEADERS] for name in OP_HEADERS},
    "sdk/adapters/ort": [*ABI, "op_registry/core"],
    "sdk/checker/sandbox/emulator": [*ABI, "op_registry/core"],
    "sdk/checker/watcher": [*ABI, *OP_HEADERS],
    "builtin_ops": OP_HEADERS,
    "examples": [*OP_HEADERS, *C_API],
    "runtime/core": [*ABI, "op_registry/core"],
    **dict.fromkeys(C_API, C_API),
    "runtime/capi": [*ABI, "op_registry/core", "runtime/core", *C_API],
    "runtime/bench": ["op_registry/core", *OP_HEADERS, "runtime", *C_API],
    "runtime/binding": [*ABI, "op_registry", "runtime/core"],
}
SEARCHED = ["", "include", "op_registry", "runtime"]


def includes(folder):
    paths = [ROOT / folder, *(ROOT / folder).rglob("*")]
    sources = [path for path in paths if path.suffix in (".cc", ".cu", ".h")]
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


def test_every_public_header_has_a_floor():
    assert {str(path.relative_to(ROOT)) for path in ROOT.glob("include/*/*")} <= set(BELOW)
