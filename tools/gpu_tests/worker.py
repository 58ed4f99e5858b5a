"""Runs pytest, and appends what happens to a file, as a line of JSON for each event.

Usage: worker.py EVENTS PYTEST_ARGUMENT...
"""

from __future__ import annotations

import ctypes
import json
import os
import sys
from collections.abc import Callable, Generator
from typing import Any, TextIO

import pytest


def card_error() -> str | None:
    """Waits for the first card. After an error, it is of no more use to this process."""
    driver, context, name = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_char_p()
    status = (
        driver.cuInit(0)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or driver.cuCtxPushCurrent_v2(context)
        or driver.cuCtxSynchronize()
        or driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    )
    if not status:
        return None
    driver.cuGetErrorName(status, ctypes.byref(name))
    return name.value.decode() if name.value else f"CUDA error {status}"


class Rounds:
    """What the benchmarks use of pytest-benchmark's fixture. They take their own times."""

    def __init__(self) -> None:
        self.extra_info: dict[str, Any] = {}

    def pedantic(self, function: Callable[[], object], rounds: int) -> None:
        for _ in range(rounds):
            function()


class Recorder:
    """A pytest plugin. It ends the process once a test has left the card in error."""

    def __init__(self, events: TextIO) -> None:
        self._events = events
        self._phases: list[pytest.TestReport] = []

    def _send(self, event: str, **fields: Any) -> None:
        print(json.dumps({"event": event, **fields}), file=self._events, flush=True)

    @staticmethod
    def _id(item: pytest.Item) -> str:
        return f"{os.path.relpath(item.path)}::{item.nodeid.partition('::')[2]}"

    @pytest.fixture
    def benchmark(self) -> Rounds:
        return Rounds()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._send("uncollected", test=report.nodeid, **_outcome([report]))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._send("collected", tests=[(str(x.path), self._id(x)) for x in session.items])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._phases.append(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._phases = []
        self._send("start", test=self._id(item))
        result = yield
        outcome = _outcome(self._phases)
        if error := card_error():
            detail = f"{outcome['detail']}\nIt left the card in error: {error}".strip()
            outcome = {"outcome": "failed", "detail": detail}
        self._send(
            "result",
            test=self._id(item),
            seconds=sum(phase.duration for phase in self._phases),
            figures=[value for name, value in item.user_properties if name == "figure"],
            **outcome,
        )
        if error:
            os._exit(1)  # Cleaning up on a failed card may hang.
        return result


def _outcome(phases: list[Any]) -> dict[str, str]:
    if failed := [phase for phase in phases if phase.failed]:
        texts = [text for phase in failed for text in (phase.capstderr[-2000:], phase.longreprtext)]
        return {"outcome": "failed", "detail": "\n".join(texts).strip()}
    if skipped := [phase for phase in phases if phase.skipped]:
        why = getattr(skipped[0], "wasxfail", None)
        reason = skipped[0].longrepr[2] if why is None else f"expected to fail: {why}"
        return {"outcome": "skipped", "detail": reason.removeprefix("Skipped: ")}
    return {"outcome": "passed", "detail": ""}


if __name__ == "__main__":
    with open(sys.argv[1], "a", encoding="utf-8") as file:
        sys.exit(pytest.main(sys.argv[2:], plugins=[Recorder(file)]))
