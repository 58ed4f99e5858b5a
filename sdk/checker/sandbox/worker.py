"""The child process: runs kernels on guarded, poisoned memory, and says how each call ended.

It forks once more, so that a crash costs a fork and not a new interpreter.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import resource
import signal
import sys
import traceback
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import numpy as np

from oarlock.checker.arrays import Arguments, Array, fingerprint, flatten, name_of, transform
from oarlock.checker.sandbox import simulation
from oarlock.checker.sandbox.memory import Memory
from oarlock.op_registry import _native, cuda, introspection
from oarlock.op_registry.errors import BuildError, Error, KernelError
from oarlock.op_registry.library import Library, open_library
from oarlock.op_registry.macros import Macros, key_of
from oarlock.op_registry.op import Op
from oarlock.op_registry.schema import Param, Schema

# A hang is measured in CPU time, which load doesn't stretch. A deadlock uses none, so the clock
# also ends a call, after this many times as long.
_CLOCK_FACTOR = 10
_DEVICE_TARGETS = ("cuda", "cudasim")
_PLACEMENTS = {"shifted": "start", "shifted heap": "heap"}
_schema = functools.cache(introspection.schema_of)


class Code(NamedTuple):
    """Where a child finds a library."""

    name: str
    paths: tuple[tuple[str, str], ...] = ()
    """Each target's shared object."""
    built: str | None = None
    """Or else what `ol.load` was given."""
    knobs: Macros = ()
    """The macro knobs. `paths` has each combination that is to run, by its key."""

    def path_for(self, run: Run) -> str | None:
        """The shared object that has a run's kernel."""
        return dict(self.paths).get(key_of(self.knobs, run.variant.partition("@")[2], run.knobs))


@dataclass(frozen=True)
class Run:
    """Everything about a call but its arguments. The defaults are the simplest."""

    variant: str
    knobs: dict[str, int] = field(default_factory=dict)
    chunking: str = "whole"
    threads: int = 1
    placement: str = "end"
    """The probe's. "shifted" and "shifted heap" are as "start" and "heap", but each tensor is no
    more aligned than the schema promises."""
    poison: int = 0xFF
    """The byte that fills outputs and scratch. This one makes NaN and -1."""
    in_place: bool = False
    """Whether `reuses` outputs lie over their inputs."""
    unwanted: tuple[str, ...] = ()
    """The `saved` and `| None` outputs that are left out."""
    steps: int = 100_000_000
    """About how many accesses and switches the simulator makes, before it gives a call up."""
    unshifted: tuple[str, ...] = ()
    """The parameters that a shifted placement leaves where they are."""
    alignment: int = 0
    """The bytes to which it aligns the others, if that is more than the schema promises."""
    gaps: int | None = None
    """The byte between the elements of a strided tensor, if it is not `poison`."""
    padded: bool = False
    """Whether the tensors have room around them, in which a stray access does no harm."""

    @property
    def device(self) -> str:
        """ "cpu", "cuda" or "cudasim"."""
        target = self.variant.partition("@")[2]
        return target if target in _DEVICE_TARGETS else "cpu"

    def clear_of(self, accepted: Collection[str]) -> Run:
        """The run, on memory in which accepted faults of these kinds don't end the call."""
        is_sheltered = "out-of-bounds" in accepted or "misaligned" in accepted
        return replace(self, placement="start", padded=True) if is_sheltered else self


class Request(NamedTuple):
    """Its answer is an outcome for each run; without runs, one that holds the output shapes."""

    code: Code
    op: str
    arguments: Arguments
    runs: list[Run]
    seconds: float
    task: Callable[[Op], Outcome] | None = None
    """Or else this makes the one outcome."""
    strides: Mapping[str, tuple[int, ...]] = {}
    """By label and in elements, for the arguments that are not dense."""
    survives: frozenset[str] = frozenset()
    """The kinds of failure after which a call goes on, where it can."""


class Outcome(NamedTuple):
    """How a call ended."""

    kind: str
    """"returned", "refused" for arguments that the variant doesn't take, "too-large" for those
    that the simulator gives up on, or a kind of failure."""
    results: Arguments = {}  # noqa: RUF012 - never changed
    """The outputs and the `mut` inputs."""
    message: str = ""
    """If it returned, the undefined values that the simulator saw used."""
    most_chunks: int = 0
    survived: tuple[tuple[str, str], ...] = ()
    """The kind and message of each failure after which the call went on."""


class WorkerExit(NamedTuple):
    """What is sent in place of a request's outcomes if its worker ends."""

    status: int
    run: int
    """The index of the one that was under way."""


def supervise(connection: Connection, find: Callable[[Code], Library]) -> NoReturn:
    """Keeps a worker alive, and reports each that ends."""
    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for number in (signal.SIGALRM, signal.SIGPROF):
            signal.signal(number, signal.SIG_DFL)
        started = ctypes.c_int.from_buffer(mmap.mmap(-1, ctypes.sizeof(ctypes.c_int)))
        while True:
            connection.send("ready")
            worker = os.fork()
            if worker == 0:
                _serve(connection, functools.cache(find), started)
                break
            connection.send(WorkerExit(os.waitpid(worker, 0)[1], started.value))
    except (EOFError, BrokenPipeError, ConnectionResetError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _serve(connection: Connection, find: Callable[[Code], Library], started: ctypes.c_int) -> None:
    while (request := connection.recv()) is not None:
        started.value = 0
        try:
            op = find(request.code)[request.op]
        except Error as error:
            connection.send(str(error))
        else:
            connection.send(_answer(op, request, started))


def _answer(op: Op, request: Request, started: ctypes.c_int) -> list[Outcome]:
    with _time_limit(request.seconds):
        if request.task:
            return [request.task(op)]
        try:
            shapes = introspection.infer(op, request.arguments)
        except (TypeError, ValueError) as error:
            return [Outcome("refused", message=str(error))] * max(1, len(request.runs))
    outcomes = []
    # Most runs give the same bytes, and pickle sends a shared object once.
    distinct: dict[int, Arguments] = {}
    for index, run in enumerate(request.runs):
        started.value = index
        outcome = call(op, request, shapes, run)
        shared = distinct.setdefault(fingerprint(outcome.results), outcome.results)
        outcomes.append(outcome._replace(results=shared))
        if outcome.kind == "error" and run.device == "cuda":
            break  # After a fault, a card fails every call of this process.
    return outcomes or [Outcome("returned", shapes)]


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, seconds * _CLOCK_FACTOR)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)


def call(op: Op, request: Request, shapes: dict[str, Any], run: Run) -> Outcome:
    """One run, in this process. `shapes` is what `introspection.infer` gives."""
    schema = _schema(op)
    given = flatten(request.arguments)
    seed = zlib.crc32(repr([x.shape for x in given.values()]).encode())
    placement = _PLACEMENTS.get(run.placement, run.placement)
    probe = _native.Probe(run.chunking, placement, run.poison, seed)
    memory = Memory(probe, run.poison, run.poison if run.gaps is None else run.gaps, run.padded)
    arguments, outputs, writable = _lay_out(schema, request, shapes, run, memory)

    simulated = None
    if run.device == "cudasim" and (path := request.code.path_for(run)):
        simulated = simulation.device_of(path)
        backwards = run.chunking == "reversed"
        simulated.begin(run.steps, request.seconds, run.poison, backwards, request.survives)
        on_host = {param.name for param in schema.inputs if param.host}
        tensors = flatten({k: x for k, x in (arguments | outputs).items() if k not in on_host})
        simulated.watch(tensors, [x for x in tensors if name_of(x) in {*writable, *outputs}])
    with memory.gaps_forbidden(), _time_limit(request.seconds):
        outcome = _invoke(op, run, arguments, outputs, probe)
    if simulated:
        kind, message, suspects, survived = simulated.end()
        if kind:
            # An undefined value may have been the index.
            hints = suspects.splitlines() if kind == "out-of-bounds" else []
            return Outcome(kind, message="\nhint: ".join([message, *hints]), survived=survived)
        outcome = outcome._replace(message=outcome.message or suspects, survived=survived)
    if outcome.kind != "returned":
        return outcome

    # Where some stray accesses are accepted, those who know their lines judge them. That is
    # AddressSanitizer, or else the simulator, which cannot tell a gap from an element.
    is_delegated = run.padded and "out-of-bounds" in request.survives
    damage = "" if is_delegated and not simulated else memory.damage(only_gaps=is_delegated)
    found = [("out-of-bounds", f"it wrote {damage}")] if damage else []
    is_located = any(kind == "input-changed" for kind, _ in outcome.survived)
    for label, array in flatten(arguments).items() if not is_located else ():
        if name_of(label) not in writable and array.tobytes() != given[label].tobytes():
            found.append(("input-changed", _describe_change(label, given[label], array)))
    for kind, message in found:
        if kind not in request.survives:
            return Outcome(kind, message=message, survived=outcome.survived)
    results = outcome.results | {x.name: arguments[x.name] for x in schema.inputs if x.mut}
    return outcome._replace(
        results=transform(results, lambda _, x: x.copy()),
        most_chunks=probe.most_chunks,
        survived=(*outcome.survived, *found),
    )


def _lay_out(
    schema: Schema, request: Request, shapes: dict[str, Any], run: Run, memory: Memory
) -> tuple[Arguments, Arguments, set[str]]:
    """The arguments and the outputs in memory, and the names of the inputs that may change."""

    def place(param: Param, label: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        is_shifted = run.placement in _PLACEMENTS and param.name not in run.unshifted
        shift = max(dtype.itemsize, param.alignment, run.alignment) * is_shifted
        return memory.place(label, shape, dtype, param.alignment, shift, request.strides.get(label))

    def copy(label: str, array: Array) -> Array:
        placed = place(schema.params[name_of(label)], label, array.shape, array.dtype)
        placed[...] = array
        return placed

    arguments = transform(request.arguments, copy)
    writable = {param.name for param in schema.inputs if param.mut}
    outputs: Arguments = {}
    for param in schema.outputs:
        name, spec = param.name, shapes[param.name]
        if name in run.unwanted:
            outputs[name] = None
        elif spec is None or param.view:
            continue
        elif param.is_list:
            outputs[name] = [place(param, f"{name}[{i}]", *x) for i, x in enumerate(spec)]
        else:
            outputs[name] = own = place(param, name, *spec)
            over = arguments.get(param.reuses) if run.in_place and param.reuses else None
            is_alike = over is not None and (over.shape, over.dtype) == (own.shape, own.dtype)
            if is_alike and param.reuses not in request.strides:
                outputs[name] = over
                writable.add(str(param.reuses))
    return arguments, outputs, writable


def _invoke(
    op: Op, run: Run, arguments: Arguments, outputs: Arguments, probe: _native.Probe
) -> Outcome:
    try:
        pinned = op.using(run.variant, **run.knobs)
        results = introspection.run(pinned, arguments, outputs, threads=run.threads, services=probe)
    except BuildError as error:  # The combination of macro knobs was not built.
        return Outcome("refused", message=str(error))
    except KernelError as error:
        return Outcome("error", message=str(error))
    except Exception as error:
        # An op written in Python may raise anything, and has no variants to refuse a call.
        if isinstance(error, TypeError | ValueError) and not _came_from_python(error):
            return Outcome("refused", message=str(error))
        return Outcome("error", message=f"{type(error).__name__}: {error}")
    return Outcome("returned", results)


def _came_from_python(error: Exception) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    return frames[-1].filename not in (introspection.__file__, Op.using.__code__.co_filename)


def _describe_change(label: str, before: Array, after: Array) -> str:
    bits = f"V{before.itemsize}"
    index = tuple(map(int, np.argwhere(before.view(bits) != after.view(bits))[0]))
    return (
        f"it changed {label}{list(index) if index else ''} from {before[index]} to {after[index]}, "
        f"and {label} is not mut"
    )


def _open(code: Code) -> Library:
    if code.built:
        from oarlock.builder.prebuilt import open_built

        return open_built(code.built, code.name)
    paths = dict(code.paths)
    if "cuda" in paths:
        cuda.to_device(np.zeros(1))  # Starting the card takes seconds, which are no kernel's hang.
    declares = next((target for target in _DEVICE_TARGETS if target in paths), "")
    return open_library(
        code.name,
        list(paths),
        paths.__getitem__,
        fingerprint="",
        declares=declares,
        knobs=code.knobs,
        held=list(paths),
    )


def main() -> NoReturn:
    """The entry of a new interpreter, whose one argument is the descriptor of its socket."""
    supervise(Connection(int(sys.argv[1])), _open)
