"""The CPU targets of a library.

Few sources gain from a dot product of bytes, so only those that ask get the target that has it.
"""

import re
from collections.abc import Sequence

from oarlock.builder import includes
from oarlock.builder.recipe import Recipe
from oarlock.builder.toolchain import MACHINE
from oarlock.op_registry import _native

DOT_TARGETS = {"x86_64": "avx512vnni", "aarch64": "neondot"}
_ASKS = re.compile(rb"\b(?:widening_dot|__AVX512VNNI__|__ARM_FEATURE_DOTPROD)\b")


def asks_for_dot(recipe: Recipe) -> bool:
    """Whether its own C++ files name `widening_dot`, or the macro of such an instruction."""
    texts = includes.scan(recipe.part_for("baseline")) if recipe.host_sources else {}
    return any(text and _ASKS.search(text) for text in texts.values())


def every_target(
    recipe: Recipe, usual: Sequence[str] = _native.TARGETS, machine: str = MACHINE
) -> list[str]:
    """All that it is built for, best first, where any library is built for the `usual` ones."""
    has_dot = machine in DOT_TARGETS and asks_for_dot(recipe)
    return [DOT_TARGETS[machine], *usual] if has_dot else list(usual)


def runnable_targets(recipe: Recipe) -> list[str]:
    """Those of them that this CPU runs and OARLOCK_MAX_ISA allows."""
    allowed = _native.cpu_targets(dot=True)
    return allowed if allowed[0] in _native.TARGETS or asks_for_dot(recipe) else allowed[1:]
