"""Finds the kinds of device in a Dask cluster, and runs each job on a worker of its kind."""

from __future__ import annotations

import contextlib
import fcntl
import importlib.metadata
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from oarlock.op_registry import _native, introspection, locks
from oarlock.op_registry.errors import Error
from oarlock.op_registry.op import Op

CONNECT_SECONDS = 10.0
"""How long a scheduler has to answer, and then to have a first worker."""
REPLACE_SECONDS = 30.0
"""How long a job waits for a worker of its kind to come back, once the last has died."""
_POLL_SECONDS = 0.2


class Device(NamedTuple):
    """Workers that agree in all of this are interchangeable."""

    model: str
    target: str
    threads: int

    def __str__(self) -> str:
        return f"{self.model} {self.target}"


class Job(NamedTuple):
    """`task()` is pickled. An `exclusive` one has its worker's machine to itself."""

    device: Device
    task: Callable[[], Any]
    exclusive: bool


@contextlib.contextmanager
def connected(client: Any) -> Iterator[Any]:
    """The Dask client itself, or a new one for a scheduler's address."""
    try:
        import distributed
    except ImportError as error:
        raise Error("a fleet needs Dask: pip install 'oarlock[dask]'") from error
    if isinstance(client, distributed.Client):
        yield client
    elif isinstance(client, str) and client.strip():
        connect: Any = distributed.Client  # It has no annotations.
        with connect(client, timeout=CONNECT_SECONDS, set_as_default=False) as own:
            yield own
    else:
        raise TypeError(f"client is {client!r}, expected a Dask client or a scheduler's address")


def devices(client: Any) -> dict[Device, list[str]]:
    """The addresses of the workers of each kind. It waits a little for a first one."""
    deadline = time.monotonic() + CONNECT_SECONDS
    while not (found := _survey(client)):
        if time.monotonic() > deadline:
            raise Error(f"the cluster at {client.scheduler.address} has no workers")
        time.sleep(_POLL_SECONDS)
    return found


def able_to_run(op: Op, kinds: Collection[Device]) -> list[Device]:
    """Those with the instructions that the op needs. Warns of the rest; raises if that is all."""
    targets = [variant.target for variant in introspection.variants_of(op)]
    if not targets or "baseline" in targets:
        return list(kinds)
    # A kind is known by its best target short of the dot product, so that one is left to a trial.
    least = targets[-1] if targets[-1] in _native.TARGETS else _native.TARGETS[0]
    enough = _native.TARGETS[: _native.TARGETS.index(least) + 1]
    able = [kind for kind in kinds if kind.target in enough]
    if lesser := ", ".join(str(kind) for kind in kinds if kind not in able):
        problem = f"{op.name} needs {targets[-1]}, which {lesser} lacks"
        if not able:
            raise Error(problem)
        warnings.warn(problem, stacklevel=5)
    return able


def _survey(client: Any) -> dict[Device, list[str]]:
    found: dict[Device, list[str]] = {}
    for address, reply in sorted(client.run(_describe_worker, on_error="return").items()):
        if isinstance(reply, OSError):
            continue  # It has just died.
        if isinstance(reply, BaseException):
            raise Error(f"the worker {address} cannot run Oarlock: {reply!r}")
        version, device = reply
        if version != _version():
            raise Error(f"the worker {address} has Oarlock {version}, not {_version()}")
        found.setdefault(device, []).append(address)
    return found


def _version() -> str:
    return importlib.metadata.version("oarlock")


def _describe_worker() -> tuple[str, Device]:
    # Dask sets OMP_NUM_THREADS=1 for its workers, but records are for the machine's other programs.
    chosen = os.environ.get("OARLOCK_NUM_THREADS")
    threads = _native.get_num_threads() if chosen else _native.usable_cpus()
    return _version(), Device(_native.cpu_model(), _native.cpu_targets()[0], threads)


def run(client: Any, jobs: Sequence[Job]) -> Iterator[tuple[Job, Any]]:
    """Each job with its result, as they end; with None if its kind of device has gone for good.

    Dask itself moves a dead worker's job to another of those that it was offered to. A replacement
    has a new address, so a job whose workers have all died is offered again.
    """
    offers: dict[int, tuple[Any, list[str]]] = {}
    last_seen = dict.fromkeys(range(len(jobs)), time.monotonic())
    alive: set[str] = set()
    try:
        while last_seen:
            if (now_alive := set(client.nthreads())) != alive or len(offers) < len(last_seen):
                alive, kinds = now_alive, _survey(client)
            for index in list(last_seen):
                job = jobs[index]
                future, workers = offers.get(index, (None, []))
                if future is not None and future.done():
                    # If the result was lost with its worker, the job is pending again.
                    with contextlib.suppress(TimeoutError):
                        result = _result_of(future, job)
                        del offers[index], last_seen[index]
                        yield job, result
                elif alive.intersection(workers):
                    last_seen[index] = time.monotonic()
                elif workers := kinds.get(job.device, []):
                    offers[index] = _offer(client, job, workers), workers
                elif time.monotonic() - last_seen[index] > REPLACE_SECONDS:
                    offers.pop(index, None)
                    del last_seen[index]
                    yield job, None
            time.sleep(_POLL_SECONDS * bool(last_seen))
    finally:
        for future, _ in offers.values():
            future.release()


def _offer(client: Any, job: Job, workers: list[str]) -> Any:
    with warnings.catch_warnings():
        # The arguments stay in the task, which the scheduler keeps: scattered data can be lost.
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(_work, job, workers=workers, pure=False)


def _result_of(future: Any, job: Job) -> Any:
    from distributed import KilledWorker

    try:
        return future.result(timeout=CONNECT_SECONDS)
    except KilledWorker as error:
        raise Error(
            f"several workers of {job.device} died in turn while running one job"
        ) from error


def _work(job: Job) -> Any:
    """Workers of one machine share a lock, which dies with its holder."""
    path = os.path.join(tempfile.gettempdir(), f"oarlock-fleet-{os.getuid()}.lock")
    operation = fcntl.LOCK_EX if job.exclusive else fcntl.LOCK_SH
    with locks.file_lock(path, operation, os.O_NOFOLLOW, 0o600):
        return job.task()
