"""Which sources are built for the target that has a dot product of bytes."""

import os

import pytest

import oarlock as ol
from oarlock import builder
from oarlock.builder import cross, prebuilt, targets
from oarlock.builder.linking import elf
from oarlock.builder.toolchain import MACHINE
from oarlock.op_registry import _native

DOT = targets.DOT_TARGETS.get(MACHINE)
pytestmark = pytest.mark.skipif(not DOT, reason="this architecture has no such target")

SOURCE = """
#include <oarlock/op.h>
#include "answer.h"
void has_dot(ol::Out<bool> y) { y[0] = kAnswer; }
OL_OP(has_dot, "() -> (y: bool[])", has_dot);
"""
ASKS = """
#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool kAnswer = true;
#else
constexpr bool kAnswer = false;
#endif
"""


def recipe_with(folder, header):
    (folder / "answer.h").write_text(header)
    (folder / "asking.cc").write_text(SOURCE)
    return builder.make_recipe(folder / "asking.cc")


@pytest.mark.parametrize(
    ("header", "asks"),
    [(ASKS, True), ("s = widening_dot(a, b, s);", True), ("#include <oarlock/vec.h>", False)],
)
def test_a_source_asks_by_what_its_own_files_name(tmp_path, monkeypatch, header, asks):
    recipe = recipe_with(tmp_path, header)
    assert targets.every_target(recipe) == [DOT] * asks + _native.TARGETS
    on_arm = cross.find_platform("aarch64-linux-gnu").targets_for(recipe)
    assert on_arm == ["neondot"] * asks + ["baseline"]
    assert cross.find_platform("arm-linux-gnueabihf").targets_for(recipe) == ["baseline"]
    monkeypatch.setattr(_native, "cpu_targets", lambda dot: [DOT, "baseline"])
    assert targets.runnable_targets(recipe) == [DOT] * asks + ["baseline"]


def test_a_built_library_has_it_and_runs_it_only_where_it_can(tmp_path):
    recipe, out = recipe_with(tmp_path, ASKS), tmp_path / "out"
    prebuilt.write_libraries([(recipe, str(out))])
    path, runs_here = out / f"asking.{DOT}.so", DOT in _native.cpu_targets(dot=True)
    assert DOT in elf.targets_in(os.fspath(path), path.read_bytes())
    assert ol.load(out).has_dot() == ol.load(recipe.sources).has_dot() == runs_here
    if not runs_here:
        with pytest.raises(ol.BuildError, match=f"was built for {DOT}"):
            ol.load(path)
