"""The builds that check a library's CUDA sources: the simulator's watched one, and nvcc's."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from oarlock import builder
from oarlock.builder import Recipe, cudasim, includes, nvcc
from oarlock.builder.compilation import probe
from oarlock.builder.toolchain import current_toolchain
from oarlock.op_registry.errors import BuildError

# What nvcc builds for when no architecture is stated and there is no card: the simulator's.
_ARCH = "sm_80"

_WATCHER = Recipe(
    "watcher",
    (os.path.join(os.path.dirname(os.path.dirname(__file__)), "watcher", "watcher.cc"),),
    (cudasim.WATCHED, "-O2"),
    libraries=("dl",),
)
_WATCHED_FLAGS = (
    cudasim.WATCHED,
    *("-O1", "-g1", "-gdwarf-4", "-w", "-fno-plt", "-fno-lto", "-U_FORTIFY_SOURCE"),
    *("-fsanitize=thread,alignment", "-fsanitize-recover=alignment"),
)
# Every access must be reported as the source has it: none moved, merged or folded away.
_FAMILY_FLAGS = {
    "gcc": (
        *("--param=tsan-distinguish-volatile=1", "--param=tsan-instrument-func-entry-exit=0"),
        *("-fno-tree-loop-im", "-fno-tree-sink", "-fno-ipa-reference-addressable"),
    ),
    "clang": (
        *("-mllvm", "-tsan-distinguish-volatile", "-mllvm", "-tsan-instrument-read-before-write"),
        "-fno-sanitize-thread-func-entry-exit",
    ),
}

_BEYOND = {
    "<<<...>>> (ol::launch takes its place)": rb"<<<",
    "inline PTX": rb"\b(?:asm|__asm__|__asm)\b[\w\s]*\(",
    "one of CUDA's libraries": (
        rb"#\s*include\s*[<\"](?:(?:cub|thrust|cuda|cutlass|cute)/"
        rb"|mma\.h|cu(?:blas|dnn|rand|fft|sparse|solver|da_pipeline|da_fp8))"
    ),
}


def watched(recipe: Recipe) -> Recipe:
    """The recipe for the target `cudasim`, so that the checker's device sees every access."""
    [watcher] = builder.build([(_WATCHER, "baseline")])
    flags = (
        *recipe.flags,
        *_WATCHED_FLAGS,
        *_FAMILY_FLAGS.get(probe(current_toolchain()).family, ()),
    )
    return replace(recipe, flags=flags, libraries=(*recipe.libraries, watcher))


def compile_for_a_card(recipe: Recipe) -> str | None:
    """Builds with nvcc, and gives the architectures; None without an nvcc. Raises BuildError."""
    if not nvcc.find_nvcc():
        return None
    archs = nvcc.known_archs(recipe) or (_ARCH,)
    builder.build([(replace(recipe, cuda_archs=archs), "cuda")])
    return ", ".join(archs)


def why_skipped(recipe: Recipe, error: str) -> str:
    """Why sources that gave this error for the simulator are beyond it.

    Raises BuildError if they are simply wrong: nvcc decides that, where there is one.
    """
    texts = includes.scan(recipe.part_for("cudasim")).values()
    code = b"\n".join(includes.COMMENT.sub(b"", text) for text in texts if text)
    used = [what for what, pattern in _BEYOND.items() if re.search(pattern, code)]
    if not compile_for_a_card(recipe) and not used:
        raise BuildError(error)
    names = ", ".join(map(os.path.basename, recipe.cuda_sources))
    cause = f"it uses {' and '.join(used)}" if used else error.partition("\n")[0]
    return f"{names} is beyond the simulator's subset of CUDA: {cause}"
