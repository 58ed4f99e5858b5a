"""Writes an export's folder."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from string import Template
from typing import NamedTuple

from oarlock import __version__
from oarlock.builder import compilation, cross
from oarlock.builder.toolchain import INCLUDE_DIR
from oarlock.op_registry.files import is_part, replacing_together, scratch_folder
from oarlock.op_registry.library import Library
from oarlock.runtime.execution.predictor import Model, Predictor
from oarlock.runtime.exporting import linking, sources

FORMAT_VERSION = 1
_FIRST_LINE = "oarlock-export: "
_HERE = Path(__file__).parent
_TEMPLATES = {
    "oarlock.pc": "lib/pkgconfig",
    "oarlockConfig.cmake": "lib/cmake/oarlock",
    "oarlockConfigVersion.cmake": "lib/cmake/oarlock",
}


class Exported(NamedTuple):
    """What version.txt says."""

    version: str
    commit: str
    platform: str
    compiler: str
    targets: list[str]
    float64: bool
    """Whether the built-ins take it."""
    ops: list[str]


def export(
    model: Model,
    out: str | os.PathLike[str],
    *,
    target: str | None = None,
    libraries: Iterable[Library] = (),
    optimize: bool = True,
) -> Exported:
    """Writes the folder `out`, which is new, empty or an earlier export. A failure leaves it alone.

    The library gets the built-in families and the op libraries that the model calls, and
    `libraries` too. `target` is a triple of builder/cross.py.
    """
    platform = cross.find_platform(target)
    toolchain = cross.toolchain_for(platform)
    compiler = compilation.probe(toolchain)
    out = Path(out).resolve()
    _require_usable(out)
    libraries = list(libraries)
    graph = Predictor(model, optimize=optimize).graph
    float64 = sources.may_have_float64(graph)
    linked = sources.op_libraries((node.op for node in graph.nodes), libraries, float64=float64)
    exported = Exported(
        __version__,
        _commit(),
        platform.triple,
        f"{compiler.family} {compiler.version}",
        max([list(platform.targets), *(platform.targets_for(x.recipe) for x in linked)], key=len),
        float64,
        sorted(op for library in linked for op in library.ops),
    )
    with tempfile.TemporaryDirectory(prefix="oarlock-export-") as work:
        linker = linking.Linker(platform, toolchain, Path(work))
        [bench] = linker.compile(linked, [sources.bench_recipe()])
        with _staging(out) as folder:
            for name in ("bin", *_TEMPLATES.values()):
                (folder / name).mkdir(parents=True, exist_ok=True)
            linker.static_library(folder / "lib/liboarlock.a")
            linker.shared_library(folder / "lib/liboarlock.so")
            linker.program(bench, folder / "bin/oarlock-bench")
            for name, data in linker.bundled.items():
                (folder / "lib" / name).write_bytes(data)
            graph.save(folder / "model.oarlock")
            _write_headers(folder / "include")
            _write_descriptions(folder, exported, linker.static_link_flags())
    return exported


def _nearest_folder(out: Path) -> Path:
    return next(path for path in (out, *out.parents) if path.exists())


def _require_usable(out: Path) -> None:
    nearest = _nearest_folder(out)
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ValueError(f"{nearest} is no folder that can be written to")
    described = out / "version.txt"
    is_export = described.is_file() and described.read_bytes().startswith(_FIRST_LINE.encode())
    if nearest == out and not is_export and not all(map(is_part, os.listdir(out))):
        raise ValueError(f"{out} is neither empty nor an earlier export; pick another folder")


@contextlib.contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """An empty folder, whose files then become those of `out`."""
    with scratch_folder(_nearest_folder(out)) as aside:
        yield aside
        if aside.parent != out:
            out.parent.mkdir(parents=True, exist_ok=True)
            aside.rename(out)
            return
        # It stays itself: it may be a mount, a shell's working directory, or hold the user's files.
        with replacing_together() as replace:
            for path in sorted(path for path in aside.rglob("*") if path.is_file()):
                placed = out / path.relative_to(aside)
                placed.parent.mkdir(parents=True, exist_ok=True)
                with path.open("rb") as file:
                    shutil.copyfileobj(file, replace(placed, path.stat().st_mode & 0o777))


def _commit() -> str:
    """What setup.py recorded when Oarlock was installed."""
    recorded = _HERE / "commit.txt"
    return recorded.read_text().strip() if recorded.exists() else "unknown"


def _write_headers(include: Path) -> None:
    """The op headers too, with which a device's own compiler can build a library to load."""
    for header in Path(INCLUDE_DIR).rglob("*.h"):
        name = header.relative_to(INCLUDE_DIR)
        if "cuda" not in str(name):
            (include / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(header, include / name)


def _write_descriptions(folder: Path, exported: Exported, link_flags: list[str]) -> None:
    values = {
        "version": exported.version,
        "link_words": shlex.join(link_flags),
        "link_list": ";".join(link_flags),
    }
    for name, place in _TEMPLATES.items():
        template = _Template((_HERE / "templates" / f"{name}.in").read_text())
        (folder / place / name).write_bytes(os.fsencode(template.substitute(values)))
    lines = [f"{_FIRST_LINE}{FORMAT_VERSION}"]
    for key, value in exported._asdict().items():
        lines.append(f"{key}: {' '.join(value) if isinstance(value, list) else value}")
    (folder / "version.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    licence = importlib.metadata.distribution("nlohmann-json").read_text("licenses/LICENSE")
    (folder / "NOTICE.txt").write_text(
        f"The libraries contain nlohmann/json:\n\n{licence}", "utf-8"
    )


class _Template(Template):
    delimiter = "@"  # CMake and pkg-config have their own use for $.
