"""Runs compiles and links through ninja, and reads what they leave behind."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import ninja

from oarlock.op_registry import _native, locks
from oarlock.op_registry.errors import BuildError

# Each step keeps its own log, and its output exists only if it succeeded.
_RULE = """\
rule step
  command = $words -o $out.part > $out.log 2>&1 && mv $out.part $out
"""
_ERROR = re.compile(r"\berror: |undefined reference|multiple definition|cannot find")
_MAX_LOG_LINES = 60

# By the number of usable CPUs, those on which no thread of this process runs a compiler.
_free_cpus: dict[int, threading.Semaphore] = {}
os.register_at_fork(after_in_child=_free_cpus.clear)


class Step(NamedTuple):
    """A command that takes `-o`. `output` and `needs` are plain names in the build's folder."""

    output: str
    words: Sequence[str]
    needs: Sequence[str] = ()


def run_steps(
    folder: Path, steps: Sequence[Step], environment: Mapping[str, str], keep_going: bool = False
) -> str | None:
    """Runs the steps, or until one fails. Gives None if none did, and else ninja's own output."""
    # Users' paths appear only in commands: ninja's syntax for paths cannot hold them all.
    edges = [
        f"build {step.output}: step {' '.join(step.needs)}\n"
        f"  words = {shlex.join(step.words).replace('$', '$$')}\n"
        for step in steps
    ]
    (folder / "build.ninja").write_bytes(os.fsencode(_RULE + "".join(edges)))
    with _cpus(sum(not step.needs for step in steps)) as count:
        try:
            done = locks.run_process(
                [os.path.join(ninja.BIN_DIR, "ninja"), f"-j{count}", f"-k{int(not keep_going)}"],
                cwd=folder,
                env=environment,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
        except OSError as error:
            raise BuildError(f"cannot run ninja: {error}. Run `pip install ninja`") from error
    return f"ninja ended with status {done.returncode}:\n{done.stdout}" if done.returncode else None


def log_of(folder: Path, step: Step) -> str | None:
    """What the step printed, or None if it never ran."""
    path = folder / f"{step.output}.log"
    return path.read_text("utf-8", "replace").rstrip() if path.exists() else None


def explain_failure(log: str, what: str) -> str:
    """The first error on a line of its own, then the output around it."""
    lines = log.splitlines()
    first = next((i for i, line in enumerate(lines) if _ERROR.search(line)), None)
    if first is None:
        return f"{what} failed" + (f":\n{log}" if log else ", and the compiler printed nothing")
    start = max(0, first - _MAX_LOG_LINES // 3)
    shown = lines[start : start + _MAX_LOG_LINES]
    if len(shown) < len(lines):
        shown.append(f"({len(lines) - len(shown)} more lines)")
    return "\n".join([lines[first], "", f"{what}:", *shown])


def read_dependencies(path: Path) -> list[str]:
    """The files that `-MD` listed. Make's syntax: `\\ ` is a space, `\\#` a hash, `$$` a dollar."""
    rule = os.fsdecode(path.read_bytes()).replace("\\\n", " ").partition("\n")[0]
    words = re.findall(r"(?:\\[ \t]|[^ \t])+", rule.partition(":")[2])
    return [re.sub(r"\\([ \t#])", r"\1", word).replace("$$", "$") for word in words]


@contextlib.contextmanager
def _cpus(wanted: int) -> Iterator[int]:
    """Takes up to `wanted` of the usable CPUs, and waits while other builds have them all."""
    usable = _native.usable_cpus()
    free = _free_cpus.setdefault(usable, threading.Semaphore(usable))
    count = sum(free.acquire(blocking=not taken) for taken in range(wanted))
    try:
        yield count
    finally:
        free.release(count)
