"""Why a worker died, from its wait status and from what it printed."""

from __future__ import annotations

import functools
import os
import re
import shutil
import signal

from oarlock.builder.toolchain import INCLUDE_DIR
from oarlock.checker.sandbox.worker import Outcome, Request
from oarlock.op_registry import locks

_SIGNAL_HINTS = {
    signal.SIGFPE: "an integer division by zero, or of the lowest value by -1",
    signal.SIGSEGV: (
        "a null or wild pointer, a full stack, or an aligned load of a tensor or a row "
        "that the schema doesn't declare `aligned(N)`"
    ),
    signal.SIGILL: "a trap, or an instruction that this CPU lacks",
}
_FRAME = re.compile(r"#\d+ .*[(/]([^(/]+)\+(0x[0-9a-f]+)\)")
_ACCESS = re.compile(r"^\s*(?:previous )?(?:atomic )?(read|write) of size (\d+)", re.I | re.M)
_REPORT = re.compile(r"(?:ERROR|WARNING): (\w+Sanitizer): (data race|[\w-]+)")
_OFFSETS = re.compile(r"\{at((?: 0x[0-9a-f]+)*)\}")
_NOT_THE_USERS = (os.path.realpath(INCLUDE_DIR), "/usr/include/", "/usr/lib/")


def sanitizer_reports(log: str, path: str | None) -> list[tuple[str, str]]:
    """The kind of failure and a sentence, for each report in the log, about that library."""
    objects = [path] if path else []
    _, *parts = _REPORT.split(log)
    return [
        ("race", _race(rest, objects))
        if error == "data race"
        else _memory_error(tool, error, rest, objects)
        for tool, error, rest in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    ]


def explain(
    status: int, log: str, request: Request, path: str | None, recovers: bool
) -> tuple[str, str]:
    """The kind of failure, and a sentence. A sanitizer that `recovers` may not be the cause."""
    code = os.waitstatus_to_exitcode(status)
    if code == -signal.SIGPROF:
        return "hang", f"it was still running after {request.seconds:g} s of CPU time"
    if code == -signal.SIGALRM:
        return "hang", "it neither returned nor computed, as in a deadlock"
    if (reports := sanitizer_reports(log, path)) and (not recovers or "ABORTING" in log):
        return reports[-1 if recovers else 0]
    if found := re.search(r"^oarlock fault: (.*)$", log, re.M):
        return "out-of-bounds", f"it touched memory {found[1]}"

    said = "".join(f"; it last printed: {line[:300]}" for line in log.strip().splitlines()[-1:])
    if code >= 0:
        return "crash", f"it ended the process with status {code}{said}"
    hint = _SIGNAL_HINTS.get(-code)  # type: ignore[call-overload]
    return "crash", f"it crashed with {signal.Signals(-code).name}{f' ({hint})' if hint else said}"


def with_lines(outcome: Outcome, path: str | None) -> Outcome:
    """The outcome, with a file and a line for each place that the simulator gave as offsets."""
    if not path or not (outcome.message or outcome.survived):
        return outcome

    def place(found: re.Match[str]) -> str:
        lines = (_line_of(path, offset) for offset in found[1].split())
        return next((f" at {line}" for line in lines if line), "")

    survived = tuple((kind, _OFFSETS.sub(place, text)) for kind, text in outcome.survived)
    return outcome._replace(message=_OFFSETS.sub(place, outcome.message), survived=survived)


def _race(report: str, objects: list[str]) -> str:
    stacks = [stack for stack in report.split("\n\n") if _ACCESS.search(stack)][:2]
    sides = [
        f"a {access[1].lower()}{_place(stack, objects)}"
        for stack in stacks
        if (access := _ACCESS.search(stack))
    ]
    return f"two threads touch the same memory with nothing to order them: {' and '.join(sides)}"


def _memory_error(tool: str, error: str, report: str, objects: list[str]) -> tuple[str, str]:
    place = _place(report.split("\n\n")[0], objects)
    access = _ACCESS.search(report)
    what = f"a {access[1].lower()} of {access[2]} bytes" if access else error
    where = re.search(r"is located (\d+ bytes [\w ]+ \d+-byte) region", report)
    detail = f", {where[1]} block" if where and "overflow" in error else ""
    if where and "inside" in where[1] and error in ("use-after-poison", "unknown-crash"):
        detail = ", in a gap beside the elements of a strided or aligned tensor"
    kind = "out-of-bounds" if access else "crash"
    return kind, f"{what}{place}{detail} ({tool}: {error})"


def _place(stack: str, objects: list[str]) -> str:
    """The innermost line of the user's own code. Symbolising only that keeps reports cheap."""
    paths = {os.path.basename(path): path for path in objects}
    for module, offset in _FRAME.findall(stack):
        path = paths.get(module)
        if path and (line := _line_of(path, offset)):
            return f" at {line}"
    return ""


@functools.lru_cache(maxsize=256)
def _line_of(path: str, offset: str) -> str | None:
    if not shutil.which("addr2line"):
        return f"{path}+{offset}"
    listing = locks.run_process(["addr2line", "-i", "-e", path, offset]).stdout
    for file, line in re.findall(r"^(.+):([1-9]\d*)", os.fsdecode(listing), re.M):
        if not os.path.realpath(file).startswith(_NOT_THE_USERS):
            return f"{os.path.normpath(file)}:{line}"
    return None
