"""What an export compiles: the core in a few pieces, and the op libraries of a graph."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from oarlock import op_registry
from oarlock.builder import Recipe, cache
from oarlock.builder.toolchain import INCLUDE_DIR
from oarlock.builtin_ops import catalog
from oarlock.op_registry import dtypes, introspection
from oarlock.op_registry.library import Library
from oarlock.op_registry.op import Op
from oarlock.op_registry.registry import registry
from oarlock.runtime.ir.graph import Graph, ModelError
from oarlock.runtime.ir.schemas import schema_of

RUNTIME = Path(__file__).parent.parent
CORE = Path(op_registry.__file__).parent
INCLUDE_DIRS = (str(CORE), str(RUNTIME.parent), INCLUDE_DIR)
# The linker then drops what a program doesn't reach.
SECTION_FLAGS = ("-ffunction-sections", "-fdata-sections")

# A piece is one translation unit, which takes half as long as its files would apart. Each file
# goes to the first piece whose pattern it matches. What a planned run passes through is built for
# speed, and the rest for size.
_LEFT_OUT = ("core/probe.cc", "core/cuda_*.cc")
_PIECES = (
    ("running", "-O2", ("invoke.cc", "pool.cc", "services.cc", "executor.cc", "plan.cc")),
    ("schemas", "-Os", ("definition.cc", "derived_*", "expr_*", "lexer.cc", "schema.cc", "sign*")),
    ("planning", "-Os", ("runtime/core/*",)),
    ("calls", "-Os", ("core/*",)),
    ("json", "-Os", ("json.cc",)),
    ("c_api", "-Os", ("capi/*",)),
)


class OpLibrary(NamedTuple):
    """One to link in."""

    recipe: Recipe
    unit: str
    fingerprint: str
    """That of Python's build, so that each follows the other's tuning records."""
    ops: list[str]


def core_recipes() -> list[Recipe]:
    """All of the library but its ops."""
    folders = (CORE / "core", RUNTIME / "core", RUNTIME / "capi")
    rest = [path for x in folders for path in sorted(x.glob("*.cc"))]
    rest = [path for path in rest if not any(map(path.match, _LEFT_OUT))]
    recipes = []
    for name, level, patterns in _PIECES:
        files = [path for path in rest if any(map(path.match, patterns))]
        rest = [path for path in rest if path not in files]
        recipes.append(piece(name, files, level))
    return recipes


def bench_recipe() -> Recipe:
    """What oarlock-bench adds to the library."""
    return piece("bench", sorted((RUNTIME / "bench").glob("*.cc")), "-O1")


def piece(name: str, files: Iterable[Path], level: str) -> Recipe:
    """One translation unit of files that may include the core's headers."""
    import nlohmann_json  # type: ignore[import-untyped]

    names = (path.relative_to(CORE if CORE in path.parents else RUNTIME.parent) for path in files)
    text = "".join(f'#include "{each}"\n' for each in names)
    flags = (level, *SECTION_FLAGS, "-fvisibility-inlines-hidden", "-D_FILE_OFFSET_BITS=64")
    json_flag = f"-isystem{Path(nlohmann_json.__file__).with_name('include')}"
    source = cache.store_file(f"{name}.cc", text.encode())
    return Recipe(name, (source,), (*flags, json_flag), INCLUDE_DIRS)


def may_have_float64(graph: Graph) -> bool:
    """Whether an input, a constant, a dtype attribute or an op's fixed output brings it in."""
    found: list[Any] = [spec.dtype for spec in graph.inputs]
    if any(dtype is None for dtype in found):
        return True
    found += [array.dtype for array in graph.constants.values()]
    for node in graph.nodes:
        schema = schema_of(node.op)
        found += [
            node.attributes.get(x.name, x.default) for x in schema.inputs if x.kind == "dtype"
        ]
        found += [x.dtype for x in schema.outputs]
    return "f64" in map(dtypes.parse, found)


def op_libraries(
    names: Iterable[str], also: Iterable[Library] = (), *, float64: bool = True
) -> list[OpLibrary]:
    """The libraries of these registered ops, and those others. Refuses any without C++ sources.

    Without `float64`, the built-ins lose their kernels for it: a third of their size.
    """
    called: dict[Library, list[Op]] = {library: [] for library in also}
    for op in map(registry.__getitem__, sorted(set(names))):
        called.setdefault(introspection.library_of(op), []).append(op)
    by_unit = {x._handle.unit: _op_library(x, ops, float64) for x, ops in called.items()}
    return list(by_unit.values())


def _op_library(library: Library, called: list[Op], float64: bool) -> OpLibrary:
    name, origin = introspection.name_of(library), introspection.origin_of(library)
    if isinstance(origin, str):
        raise ModelError(
            f"the op library {name} is already built ({origin}), and an export compiles ops from "
            "their sources: give those with --ops"
        )
    if not isinstance(origin, Recipe):
        first = (called or list(library))[0]
        raise ModelError(f"{first.name} is written in Python, and an export runs without it")
    targets = introspection.targets_of(library)
    ops = [op for op in library if targets and introspection.variants_of(op, targets[0])]
    if lacking := [op.name for op in called or ([] if ops else library) if op not in ops]:
        raise ModelError(f"{lacking[0]} has only a CUDA form, and an export runs on the CPU")
    recipe = origin
    if name == catalog.LIBRARY:
        flags = ["-include", str(Path(__file__).with_name("trimming.h"))]
        flags += [] if float64 else ["-DOL_WITHOUT_FLOAT64"]
        if not any(map(introspection.forward_of, called)):
            ops = [op for op in ops if not introspection.forward_of(op)]
            flags.append("-DOL_INFERENCE_ONLY")
        # Without the family's options, which link other libraries for optional variants.
        recipe = Recipe(name, origin.sources, tuple(flags))
    handle = library._handle
    return OpLibrary(recipe, handle.unit, handle.fingerprint, [op.name for op in ops])
