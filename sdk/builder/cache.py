"""The cache's layout, and finding a build in it. Reading it takes no lock and needs no writing.

    ROOT/builds-1/STEM-TARGET-SLOT/KEY/{STEM.TARGET.so, build.json}
    ROOT/builds-1/files/DIGEST/NAME    inline sources, and private copies of built libraries
    ROOT/builds-1/libraries/KEY/NAME   copies of shared libraries that leave their names free
    ROOT/builds-1/graphs/, shipments/  optimised graphs, and what a fleet's worker was sent
    ROOT/builds-1/.work/, .locks/      builds under way

SLOT covers what is known before a build: the command lines, the ABI version and the sources.
KEY covers what only the build tells: the compiler and every other file that it read. An entry
appears by one rename and never changes, so a path always means the same code.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from oarlock.builder import hashing
from oarlock.builder.recipe import Recipe, stem
from oarlock.builder.toolchain import MACHINE, Toolchain, hides_debug_paths, link_flags
from oarlock.op_registry import _native, files, macros
from oarlock.op_registry.errors import BuildError

FORMAT_VERSION = 1
MANIFEST = "build.json"
# Goes up when the same slot would get other code, or another kind of manifest.
_BUILDER_VERSION = 2


Contents = dict[str, str | None]
"""The digest of each of some files; None says that there is no such file."""


Stamped = list[tuple[str, str | None, list[int] | None]]
"""Files with their digests, and the stamps by which they are known without being read."""


class Job(NamedTuple):
    """One shared object to find or to build."""

    recipe: Recipe
    target: str
    """Or a key, which `narrowed` turns into its target."""

    def narrowed(self) -> Job:
        """With only what goes into the shared object: its part, and one value for each knob."""
        recipe = self.recipe.part_for(self.target).fixed_at(self.target)
        return Job(recipe, macros.target_of(self.target))


class Built(NamedTuple):
    """An entry of the cache."""

    path: str
    fingerprint: str
    own: Contents
    """The user's sources and headers, and the places where a new header would hide one."""
    others: Stamped
    """The rest of what became its code: other headers, archives, objects and linker scripts."""
    shared: Stamped
    """The shared libraries that it was linked to, by `hashing.size_and_time`.

    They are large, and none of their code is in the build, so a copied cache need not read them.
    """


def cache_root() -> str:
    """The folder of everything that Oarlock keeps between runs. It may not exist yet."""
    root = os.environ.get("OARLOCK_CACHE")
    if not root:
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "oarlock")
    return files.absolute(os.path.expanduser(root))


def builds_folder() -> str:
    """The part of the cache that the builder owns."""
    return os.path.join(cache_root(), f"builds-{FORMAT_VERSION}")


def unwritable(error: OSError) -> BuildError:
    """The error for a cache that refuses a write."""
    return BuildError(
        f"cannot write to the cache {cache_root()}: {error.strerror}. "
        "Set OARLOCK_CACHE to a folder that you can write to"
    )


def label(job: Job) -> str:
    """The first source's stem, as far as it is safe in any file name."""
    name = stem(job.recipe.sources[0])[:40]
    return "".join(c if c.isascii() and c.isalnum() else "_" for c in name)


def slot_of(toolchain: Toolchain, job: Job, known: Contents) -> str:
    """A narrowed job's folder of entries. `known` overrides the disk, and learns what is read."""
    key = hashing.digest_of(
        _BUILDER_VERSION,
        _native.ABI_VERSION,
        MACHINE,
        toolchain.setting,
        toolchain.environment,
        toolchain.compile_flags,
        job.recipe.flags,
        link_flags(toolchain, *job),
        hides_debug_paths(toolchain, job.recipe),
        [(path, _digest(path, known)) for path in job.recipe.sources],
        *(_nvcc_inputs(toolchain, job.recipe) if job.target == "cuda" else ()),
        *job.recipe.knobs,
    )
    return os.path.join(builds_folder(), f"{label(job)}-{job.target}-{key}")


def _nvcc_inputs(toolchain: Toolchain, recipe: Recipe) -> list[Any]:
    from oarlock.builder import nvcc

    added = [os.environ.get(f"NVCC_{name}") for name in ("PREPEND_FLAGS", "APPEND_FLAGS", "CCBIN")]
    words = nvcc.compile_words(toolchain, recipe)
    return [nvcc.identity(), words, recipe.cuda_flags, added, toolchain.portable]


def find(toolchain: Toolchain, slot: str, known: Contents) -> Built | None:
    """The entry of the slot that a build would reproduce, if there is a whole one."""
    try:
        with os.scandir(slot) as entries:
            latest_first = sorted(entries, key=_last_use, reverse=True)
    except OSError:
        return None
    for entry in latest_first:
        # A manifest that is damaged in any way is a miss.
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            manifest = json.loads(files.read(os.path.join(entry.path, MANIFEST)) or b"")
            path = os.path.join(entry.path, manifest["file"])
            if (
                _is_current(manifest, toolchain, known)
                and hashing.file_digest(path) == manifest["digest"]
            ):
                mark_used(entry.path)
                return Built(path, *(manifest[field] for field in Built._fields[1:]))
    return None


def _last_use(entry: os.DirEntry[str]) -> int:
    try:
        return entry.stat().st_mtime_ns
    except OSError:  # Evicted meanwhile.
        return 0


def _is_current(manifest: dict[str, Any], toolchain: Toolchain, known: Contents) -> bool:
    if any(_digest(path, known) != digest for path, digest in manifest["own"].items()):
        return False
    if toolchain.command:
        return (
            manifest["compiler"] == toolchain.identity
            and not any(changed(manifest["others"], known))
            and not any(changed(manifest["shared"], known, hashing.size_and_time))
        )
    # A machine without a compiler lacks its files too, or has those of another version.
    given = [row for row in manifest["others"] if not row[0].startswith(tuple(manifest["system"]))]
    return not any(map(os.path.exists, changed(given, known)))


def changed(
    stamped: Stamped, known: Contents, stamp_of: Callable[[str], list[int] | None] = hashing.stamp
) -> Iterator[str]:
    """Those of the files whose contents are different now."""
    for path, digest, stamp in stamped:
        if (stamp is None or stamp_of(path) != stamp) and _digest(path, known) != digest:
            yield path


def _digest(path: str, known: Contents) -> str | None:
    if path not in known:
        known[path] = hashing.file_digest(path)
    return known[path]


def mark_used(entry: str) -> None:
    """Puts the entry at the back of the queue for eviction, if the cache can be written."""
    with contextlib.suppress(OSError):
        os.utime(entry)


def store_file(name: str, data: bytes, shelf: str | None = None) -> str:
    """Keeps the data as a file of this name, in a folder named after its contents.

    That folder is an entry of the cache, unless it is on another `shelf`.
    """
    entry = os.path.join(shelf or os.path.join(builds_folder(), "files"), hashing.digest(data))
    path = os.path.join(entry, name)
    mark_used(entry)
    if files.read(path) != data:
        try:
            os.makedirs(entry, exist_ok=True)
            files.write_file(path, data)
        except OSError as error:
            raise unwritable(error) from error
    return path
