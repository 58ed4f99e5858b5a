"""What `oarlock doctor` finds out about this machine."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from rich import filesize

from oarlock import builder, plugins
from oarlock.builder import cache, cache_writer, compilation, nvcc, recipe, toolchain
from oarlock.op_registry import _native, cuda
from oarlock.op_registry.errors import Error

_TRIAL = """\
#include <oarlock/op.h>

void twice(ol::In<float> x, ol::Out<float> y) {
  ol::parallel_for(x.size(), 64, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) y[i] = 2 * x[i];
  });
}

OL_OP(twice, "(x: f32[n]) -> (y: f32[n])", twice);
"""


@dataclass
class Finding:
    """The same facts as text and as data. `problem` says what is wrong and how to mend it."""

    lines: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None


def size_text(size_bytes: int) -> str:
    """A size for people to read."""
    return filesize.decimal(size_bytes)


def _versions() -> Finding:
    facts = {name: metadata.version(name) for name in ("oarlock", "numpy", "ninja")}
    facts |= {"python": platform.python_version(), "abi": str(_native.ABI_VERSION)}
    return Finding([", ".join(map(" ".join, facts.items())), sys.executable], facts)


def _cpu() -> Finding:
    model, features = _native.cpu_model(), _native.cpu_features()
    targets = _native.cpu_targets(dot=True)
    cpus, threads = _native.usable_cpus(), _native.get_num_threads()
    limit = os.environ.get("OARLOCK_MAX_ISA")
    lines = [
        f"{model} ({toolchain.MACHINE}); usable CPUs: {cpus}, threads: {threads}",
        f"features: {' '.join(features)}",
        f"targets: {' '.join(targets)}" + (f" (OARLOCK_MAX_ISA={limit})" if limit else ""),
    ]
    facts = {"model": model, "features": features, "targets": targets}
    return Finding(lines, {**facts, "usable_cpus": cpus, "threads": threads})


def _compiler() -> Finding:
    current = toolchain.current_toolchain()
    found = compilation.probe(current)
    others = [path for name in ("g++", "clang++") if (path := shutil.which(name))]
    lines = [f"{shlex.join(current.command)}: {found.family or 'unknown'} {found.version}"]
    lines += [f"{name}={os.environ[name]}" for name in ("CXXFLAGS", "LDFLAGS") if os.getenv(name)]
    lines += [f"on the PATH: {', '.join(others)}"] if others else []
    facts = {"command": current.command, "family": found.family, "version": found.version}
    oldest = toolchain.OLDEST_VERSIONS.get(found.family)
    major = found.version.partition(".")[0]
    too_old = oldest and major.isdigit() and int(major) < oldest
    problem = f"install {found.family} {oldest} or later, and name it in CXX" if too_old else None
    return Finding(lines, facts, problem)


def _gpu() -> Finding:
    """A machine without a card has no problem: it can still simulate."""
    cards, path = cuda.cards(), nvcc.find_nvcc()
    driver = cuda.driver_version() if cards else None
    toolkit = nvcc.probe().version if path else None
    lines = [
        f"cuda:{i}: {x.model}, {x.arch}, {size_text(x.memory_bytes)}" for i, x in enumerate(cards)
    ]
    lines += [f"the driver supports CUDA {_dotted(driver)}" if driver else str(cuda.missing())]
    lines += [f"nvcc: {path}, CUDA {_dotted(toolkit)}" if toolkit else "nvcc: not found"]
    lines += [f"{x}={os.environ[x]}" for x in ("OARLOCK_CUDA_ARCHS", "CUDACXX") if os.getenv(x)]
    lines += [
        f"the {card.model} gets only PTX, which its driver must compile: add {card.arch}"
        for card in cards
        if nvcc.code_for(_stated_archs(), card.arch) == "PTX"
    ]
    lines += [] if cards else ["CUDA sources run only in the simulator here"]
    facts = {
        "cards": [card._asdict() for card in cards],
        "driver": driver and _dotted(driver),
        "nvcc": path,
        "toolkit": toolkit and _dotted(toolkit),
    }
    return Finding(lines, facts, _gpu_problem(cards, driver, toolkit) if driver else None)


def _stated_archs() -> tuple[str, ...]:
    return recipe.read_archs("OARLOCK_CUDA_ARCHS", os.environ.get("OARLOCK_CUDA_ARCHS", ""))


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def _gpu_problem(
    cards: list[cuda.Card], driver: tuple[int, int], toolkit: tuple[int, int] | None
) -> str | None:
    if not toolkit:
        try:
            nvcc.command()
        except Error as error:
            return str(error)
        return None
    # Within a major version, machine code from a later toolkit runs on an earlier driver.
    if toolkit[0] > driver[0]:
        return (
            f"nvcc is CUDA {_dotted(toolkit)}, and its code won't run on a driver for CUDA "
            f"{_dotted(driver)}: update the driver, or name a CUDA {driver[0]} nvcc in CUDACXX"
        )
    known = nvcc.supported_archs()
    stated = _stated_archs()
    for arch in stated:
        if arch.rstrip("af") not in known:
            return (
                f"this nvcc cannot build for {arch} in OARLOCK_CUDA_ARCHS, only for {known[0]} to "
                f"{known[-1]}: take it out, or name another nvcc in CUDACXX"
            )
    for card in cards:
        code = nvcc.code_for(stated or [card.arch], card.arch)
        if code is None:
            return f"no code for OARLOCK_CUDA_ARCHS runs on the {card.model}: add {card.arch}"
        if code == "PTX" and toolkit > driver:
            return (
                f"OARLOCK_CUDA_ARCHS gives the {card.model} only PTX of CUDA {_dotted(toolkit)}, "
                f"which a driver for CUDA {_dotted(driver)} cannot compile: add {card.arch}"
            )
        if not stated and card.arch not in known:
            return (
                f"this nvcc cannot build for the {card.model}'s {card.arch}, only for {known[0]} "
                f"to {known[-1]}: name another in CUDACXX"
            )
    return None


def _cache() -> Finding:
    root, entries, cap_bytes = builder.cache_root(), cache_writer.entries(), cache_writer.size_cap()
    size_bytes = sum(entry.size_bytes for entry in entries)
    finding = Finding(
        [root, f"entries: {len(entries)}, {size_text(size_bytes)} of {size_text(cap_bytes)}"],
        {"path": root, "entries": len(entries), "size_bytes": size_bytes, "cap_bytes": cap_bytes},
    )
    try:
        with cache_writer.work_folder():
            pass
    except OSError as error:
        finding.problem = str(cache.unwritable(error))
    return finding


def _plugins() -> Finding:
    names = [plugin.name for plugin in plugins.installed()]
    plugins.provider.names()
    problems = [f"reinstall or uninstall {x}: {why}" for x, why in plugins.failures.items()]
    return Finding([", ".join(names) or "none"], {"names": names}, "\n".join(problems) or None)


def _trial() -> Finding:
    x = np.arange(1000, dtype=np.float32)
    try:
        with cache_writer.work_folder() as folder:  # A new path, so the cache cannot answer.
            source = Path(folder, "doctor.cc")
            source.write_text(_TRIAL)
            start = time.perf_counter()
            op = builder.open_recipe(builder.make_recipe(source)).twice
            seconds = time.perf_counter() - start
    except OSError as error:
        raise cache.unwritable(error) from error
    variant = op.explain(x).variant
    right = np.array_equal(op(x), 2 * x)
    return Finding(
        [f"built an op in {seconds:.2f} s and ran it as {variant}"],
        {"seconds": seconds, "variant": variant},
        None if right else "its result is wrong; try without CXXFLAGS, or with another CXX",
    )


TOPICS: dict[str, Callable[[], Finding]] = {
    "versions": _versions,
    "cpu": _cpu,
    "compiler": _compiler,
    "gpu": _gpu,
    "cache": _cache,
    "plugins": _plugins,
    "trial": _trial,
}


def examine(topic: str) -> Finding:
    """One of TOPICS. An error becomes its problem, so that the others are still looked at."""
    try:
        return TOPICS[topic]()
    except (Error, ValueError, OSError, ImportError) as error:
        return Finding(problem=str(error))
