"""The CPU targets of a library.

Few sources gain from a dot product of bytes, so only those that ask get the target that has it.
A library may name its targets, and an op may exist on only some of them.
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence

from oarlock.builder import includes
from oarlock.builder.recipe import Recipe
from oarlock.builder.toolchain import MACHINE
from oarlock.op_registry import _native
from oarlock.op_registry.errors import BuildError

DOT_TARGETS = {"x86_64": "avx512vnni", "aarch64": "neondot"}
_ASKS = re.compile(rb"\b(?:widening_dot|__AVX512VNNI__|__ARM_FEATURE_DOTPROD)\b")


def asks_for_dot(recipe: Recipe) -> bool:
    """Whether its own C++ files name `widening_dot`, or the macro of such an instruction."""
    return includes.host_code_has(recipe, _ASKS)


def every_target(
    recipe: Recipe, usual: Sequence[str] = _native.TARGETS, machine: str = MACHINE
) -> list[str]:
    """All that it is built for, best first, where any library is built for the `usual` ones."""
    if recipe.targets:
        known = [*filter(None, [DOT_TARGETS.get(machine)]), *usual]
        if found := [target for target in known if target in recipe.targets]:
            return found
        raise BuildError(
            f"{recipe.name} is only for {', '.join(recipe.targets)}, "
            f"and {machine} has only {', '.join(known)}"
        )
    has_dot = machine in DOT_TARGETS and asks_for_dot(recipe)
    return [DOT_TARGETS[machine], *usual] if has_dot else list(usual)


def runnable_targets(recipe: Recipe) -> list[str]:
    """Those of them that this CPU runs and OARLOCK_MAX_ISA allows. Raises BuildError if none."""
    if recipe.targets:
        return runnable(f"{recipe.name} is only", recipe.targets)
    allowed = _native.cpu_targets(dot=True)
    return allowed if allowed[0] in _native.TARGETS or asks_for_dot(recipe) else allowed[1:]


def runnable(subject: str, targets: Collection[str]) -> list[str]:
    """Those that run here, best first. Raises BuildError, which starts "`subject` for", if none."""
    if found := [target for target in _native.cpu_targets(dot=True) if target in targets]:
        return found
    raise BuildError(f"{subject} for {', '.join(targets) or 'no target'}, and {_limit()}")


def _limit() -> str:
    is_capped = os.getenv("OARLOCK_MAX_ISA")
    cause = "OARLOCK_MAX_ISA and this CPU allow" if is_capped else "this CPU runs"
    return f"{cause} only {', '.join(_native.cpu_targets(dot=True))}"


def homes_of(ops: Mapping[str, Collection[str]]) -> dict[str, list[str]]:
    """From the ops of each target, the targets of each op that some target lacks."""
    names = sorted({name for each in ops.values() for name in each})
    homes = {name: [target for target in ops if name in ops[target]] for name in names}
    return {name: targets for name, targets in homes.items() if len(targets) < len(ops)}


def explain_absence(library: str, op: str, homes: Sequence[str]) -> str:
    """Why an op that these targets have is not in the library here."""
    text = f"{library}.{op} exists only on {', '.join(homes)}"
    if usable := [target for target in homes if target in _native.cpu_targets(dot=True)]:
        remedy = f'build it with targets=["{usable[0]}"]'
        return f"{text}, and a library has the ops of its best target: {remedy}"
    return f"{text}, and {_limit()}"
