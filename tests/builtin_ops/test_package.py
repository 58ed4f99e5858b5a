"""`ol.ops`, the registry and `oarlock build --builtins`, mostly on two toy families."""

import json
import os
import pty
import subprocess
import sys

import pytest

import oarlock as ol
from oarlock.builtin_ops import catalog

FAMILY = """#include <oarlock/op.h>
void NAME(ol::Out<int64_t> y) { y[0] = VALUE; }
// Gives
// a number.
OL_OP(NAME, "() -> "
            "(y: i64[])", NAME);
"""
PRELUDE = """
import sys, pathlib, oarlock as ol
from oarlock.builtin_ops import catalog
catalog.FOLDER = pathlib.Path(sys.argv[1])
"""


@pytest.fixture
def run(tmp_path):
    """Runs code in a new process with a cold cache, whose families are `first` and `second`."""
    (tmp_path / "first.cc").write_text(FAMILY.replace("NAME", "one").replace("VALUE", "1"))
    (tmp_path / "second.cc").write_text(FAMILY.replace("NAME", "two"))
    (tmp_path / "second_build.py").write_text("def options(): return {'flags': ['-DVALUE=2']}")

    def run(code, stderr=None, **environment):
        return subprocess.run(
            [sys.executable, "-c", PRELUDE + code, tmp_path],
            env={**os.environ, "OARLOCK_CACHE": str(tmp_path / "cache"), **environment},
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            check=True,
        ).stdout

    return run


def test_listing_needs_no_compiler(run):
    code = """
from oarlock.cli.main import main
assert dir(ol.ops) == ["one", "two"] and "oarlock.two" in ol.registry
assert ol.registry.get("oarlock.three") is None
main(["ops"])
"""
    assert "oarlock.one() -> (y: i64[])\n" in run(code, CXX="no-such-compiler")


def test_threads_and_the_registry_get_one_op_and_families_keep_each_others(run):
    run("""
from concurrent.futures import ThreadPoolExecutor
ops = list(ThreadPoolExecutor(4).map(lambda _: ol.ops.one, range(4)))
assert ol.registry["oarlock.two"]() == 2 and ops[0]() == 1
assert all(op is ol.registry["oarlock.one"] is vars(ol.ops)["one"] for op in ops)
assert ol.ops.one.__doc__.endswith("Gives a number.")
""")


def test_a_first_use_tells_a_terminal_what_it_builds_in_one_run(run):
    reader, terminal = pty.openpty()
    code = "from oarlock.builtin_ops import families; families.load(['one', 'two'])"
    try:
        run(code, stderr=terminal)
        run(code + "; print('warm', file=sys.stderr)", stderr=terminal)
        said = b""
        while b"warm" not in said:
            said += os.read(reader, 4096)
    finally:
        os.close(reader), os.close(terminal)
    assert said.startswith(b"oarlock: building first, second for ")
    assert said.count(b"building") == 1


def test_building_ahead_leaves_a_first_use_nothing_to_do(run):
    code = "from oarlock.cli.main import main; sys.exit(main(['build', '--builtins', '--json']))"
    printed = json.loads(run(code))
    assert list(printed["families"]) == ["first", "second"]
    assert printed["ops"] == ["oarlock.one", "oarlock.two"]
    run("ol.ops.one(), ol.ops.two(); assert 'oarlock.builder.compilation' not in sys.modules")


@pytest.mark.parametrize("arguments", [[], ["--builtins", "x.cc"], ["--builtins", "--out", "x"]])
def test_the_build_command_wants_files_or_builtins(arguments):
    command = [sys.executable, "-m", "oarlock.cli", "build", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and "--builtins" in result.stderr


def test_a_failed_first_use_is_not_remembered(run):
    run("""
import os, pytest
os.environ["CXX"] = "no-such-compiler"
with pytest.raises(ol.BuildError):
    ol.ops.one
del os.environ["CXX"]
assert ol.ops.one() == 1
""")


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(AttributeError, match="no built-in op 'LayerNorm'; did you mean layer_norm"):
        _ = ol.ops.LayerNorm


def test_every_declaration_is_found_once():
    sources = [path.read_text(encoding="utf-8") for path in catalog.FOLDER.glob("*.cc")]
    assert sum(text.count("OL_OP(") for text in sources) == len(catalog.entries())
