"""Runs tests in child processes, so that a crash, a hang or a failed card costs only one test."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from machine import ROOT
from report import Report, Result

_PYTEST = ("-q", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu and not exhaustive")
_POLL_SECONDS = 0.05
# For a process to print its stack, or to exit once its tests have ended.
_GRACE_SECONDS = 5
# A process takes seconds to import the frameworks and to start the card.
_SMALLEST_BATCH = 6


class Worker:
    """A pytest process, and whatever it starts."""

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        self._events = tempfile.NamedTemporaryFile()  # noqa: SIM115 - see stop
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._unread = b""
        self._last_event = time.monotonic()
        script = str(Path(__file__).with_name("worker.py"))
        self._process = subprocess.Popen(
            [sys.executable, "-P", script, self._events.name, *_PYTEST, *arguments],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            process_group=0,
        )

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def silent_seconds(self) -> float:
        return time.monotonic() - self._last_event

    def new_events(self) -> list[dict[str, Any]]:
        *lines, self._unread = (self._unread + self._events.read()).split(b"\n")
        if lines:
            self._last_event = time.monotonic()
        return [json.loads(line) for line in lines]

    def stop(self) -> Result:
        """Ends it, and gives the result of a test that it has not finished."""
        status, seconds = self._process.poll(), self.silent_seconds()
        if status is None:
            self._process.send_signal(signal.SIGABRT)  # pytest prints each thread's stack.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with self._events, self._log:
            self._log.seek(0)
            log = self._log.read().decode(errors="replace")
        # A stack starts with its innermost frames.
        _, mark, stacks = log.partition("Fatal Python error")
        output = mark + stacks[:4000] if mark else log[-4000:]
        if status is None:
            return Result("hung", seconds, f"{output}\nIt was stopped after {seconds:.0f} s")
        cause = signal.strsignal(-status) if status < 0 else f"status {status}"
        return Result("crashed", seconds, f"{output}\nIts process ended with: {cause}")


class Batch:
    """Tests of one file, which one worker runs in order."""

    def __init__(self, tests: list[str], worker: Worker) -> None:
        self.left, self.worker = tests, worker
        self.running: str | None = None
        self.has_started = False


class Scheduler:
    """Gives each test a result in the report. As a context, it leaves no process behind."""

    def __init__(self, report: Report, environment: Mapping[str, str], timeout: float) -> None:
        self._report, self._environment, self._timeout = report, environment, timeout
        self._workers: list[Worker] = []

    def __enter__(self) -> Scheduler:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in list(self._workers):
            self._stop(worker)

    def _start(self, arguments: Sequence[str]) -> Worker:
        self._workers.append(Worker(arguments, self._environment))
        return self._workers[-1]

    def _stop(self, worker: Worker) -> Result:
        self._workers.remove(worker)
        return worker.stop()

    def collect(self, files: Sequence[Path]) -> dict[Path, list[str]]:
        """The ids of each file's tests. A file that cannot be imported gets a result itself."""
        if not files:
            return {}
        worker = self._start(["--collect-only", *map(str, files)])
        while not worker.has_ended() and worker.silent_seconds() < self._timeout:
            time.sleep(_POLL_SECONDS)
        events, ending = worker.new_events(), self._stop(worker)
        listed = next((event["tests"] for event in events if event["event"] == "collected"), None)
        if listed is None and len(files) > 1:  # One of them has taken the process down.
            return {path: ids for file in files for path, ids in self.collect([file]).items()}
        if listed is None:
            self._report.record(os.path.relpath(files[0], ROOT), ending)
        for event in events:
            if event["event"] == "uncollected":
                self._report.record(event["test"], Result(event["outcome"], 0, event["detail"]))
        return {file: [test for path, test in listed or [] if path == str(file)] for file in files}

    def run(self, tests: Sequence[str], jobs: int) -> None:
        """Starts the tests in their order, in as many processes at a time."""
        size = max(_SMALLEST_BATCH, math.ceil(len(tests) / jobs / 2)) if jobs > 1 else len(tests)
        waiting: deque[list[str]] = deque()
        for _, group in itertools.groupby(tests, lambda test: test.partition("::")[0]):
            of_file = list(group)
            waiting += [of_file[at : at + size] for at in range(0, len(of_file), size)]
        batches: list[Batch] = []
        while waiting or batches:
            while waiting and len(batches) < jobs:
                batches.append(Batch(waiting[0], self._start(waiting.popleft())))
            time.sleep(_POLL_SECONDS)
            for batch in [batch for batch in batches if self._follow(batch)]:
                batches.remove(batch)
                if batch.left:
                    waiting.appendleft(batch.left)

    def _follow(self, batch: Batch) -> bool:
        """Takes a batch's news. If true, its worker is gone, and at least one test is done."""
        has_ended = batch.worker.has_ended()
        for event in batch.worker.new_events():
            if event["event"] == "start":
                batch.running, batch.has_started = event["test"], True
                self._report.record(event["test"], Result("running"))
            elif event["event"] == "result":
                fields = (event[name] for name in ("outcome", "seconds", "detail", "figures"))
                self._settle(batch, event["test"], Result(*fields))
        limit = self._timeout if batch.left else _GRACE_SECONDS
        if not has_ended and batch.worker.silent_seconds() < limit:
            return False
        ending = self._stop(batch.worker)
        if batch.running or not batch.has_started:
            self._settle(batch, batch.running or batch.left[0], ending)
        return True

    def _settle(self, batch: Batch, test: str, result: Result) -> None:
        batch.left.remove(test)
        batch.running = None
        self._report.record(test, result)
