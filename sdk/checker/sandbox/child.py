"""The parent's end of a child process, in which a crash or a hang is only an outcome."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from oarlock.checker.sandbox import crashes, worker
from oarlock.checker.sandbox.worker import Outcome, Request, WorkerExit
from oarlock.op_registry.errors import Error
from oarlock.op_registry.library import Library

HANG_SECONDS = 3.0
"""The CPU time after which a call counts as hung."""

_MOST_LOG_BYTES = 1 << 20


class ChildError(Error):
    """A child process could not start or load a library, or its supervisor has gone."""


class Child:
    """Runs the ops of any library, or else those of the one Python library that it inherits.

    `recovers` says that it runs under a sanitizer which goes on after a report.
    """

    def __init__(
        self,
        *,
        inherit: Library | None = None,
        environment: Mapping[str, str] | None = None,
        launcher: Sequence[str] = (),
        recovers: bool = False,
    ) -> None:
        self.recovers = recovers
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 - see close
        self._process: subprocess.Popen[bytes] | None = None
        self._ready = False
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        with theirs:
            if inherit is None:
                self._pid = self._spawn(theirs.fileno(), environment or {}, launcher)
            else:
                self._pid = self._fork(theirs, inherit)

    def _spawn(self, descriptor: int, extra: Mapping[str, str], launcher: Sequence[str]) -> int:
        program = "from oarlock.checker.sandbox.worker import main; main()"
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path))),
            "PYTHONFAULTHANDLER": "",
            "OPENBLAS_NUM_THREADS": "1",  # a process with threads cannot fork safely
            "OARLOCK_TUNING": "off",
            **extra,
        }
        self._process = subprocess.Popen(
            [*launcher, sys.executable, "-P", "-c", program, str(descriptor)],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env=environment,
            pass_fds=[descriptor],
            process_group=0,
        )
        return self._process.pid

    def _fork(self, theirs: socket.socket, library: Library) -> int:
        with warnings.catch_warnings(action="ignore"):
            pid = os.fork()
        if pid == 0:
            try:
                os.setpgid(0, 0)
                faulthandler.disable()
                self._connection.close()
                for descriptor in (1, 2):
                    os.dup2(self._log.fileno(), descriptor)
                sys.stdout = sys.stderr = open(2, "w", closefd=False)  # noqa: SIM115
                worker.supervise(Connection(theirs.detach()), lambda _: library)
            finally:
                os._exit(0)
        os.setpgid(pid, pid)
        return pid

    def wait_until_ready(self) -> None:
        """Raises ChildError if the process died while starting."""
        if not self._ready:
            self._receive()
            self._ready = True

    def restart(self) -> None:
        """Replaces the worker, with whatever state kernels have left in it."""
        self.wait_until_ready()
        self._connection.send(None)
        self._receive()
        self._ready = False

    def ask(self, request: Request) -> list[Outcome]:
        """The request's outcomes. If its worker dies, the last says why."""
        if not self.recovers:
            return self._ask(request)
        outcomes = []
        for run in request.runs:  # One at a time, since the log doesn't say whose a report is.
            [outcome] = self._ask(request._replace(runs=[run]))
            reports = crashes.sanitizer_reports(self._read_log(), request.code.path_for(run))
            outcomes.append(outcome._replace(survived=(*reports, *outcome.survived)))
            if not self._ready:
                break
        return outcomes

    def _ask(self, request: Request) -> list[Outcome]:
        self.wait_until_ready()
        self._log.truncate(0)
        self._connection.send(request)
        reply = self._receive()
        if isinstance(reply, str):
            raise ChildError(reply)
        paths = [request.code.path_for(run) for run in request.runs] or [None]
        if not isinstance(reply, WorkerExit):
            if reply[-1].kind == "error" and any(run.device == "cuda" for run in request.runs):
                self.restart()
            return list(map(crashes.with_lines, reply, paths))
        self._ready = False
        kind, message = crashes.explain(
            reply.status, self._read_log(), request, paths[reply.run], self.recovers
        )
        # Outcomes travel together, so those of the earlier runs have died with the worker.
        earlier = self.ask(request._replace(runs=request.runs[: reply.run])) if reply.run else []
        return [*earlier, Outcome(kind, message=message)] if len(earlier) == reply.run else earlier

    def _receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            lines = self._read_log().strip().splitlines() or ["it gave no reason"]
            raise ChildError(f"the checker's child process ended: {lines[-1]}") from None

    def _read_log(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        data = os.pread(self._log.fileno(), _MOST_LOG_BYTES, max(0, size - _MOST_LOG_BYTES))
        return data.decode(errors="replace")

    def close(self) -> None:
        """Ends the process and its worker."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)
        if self._process:
            self._process.wait()
        else:
            os.waitpid(self._pid, 0)
        self._connection.close()
        self._log.close()
