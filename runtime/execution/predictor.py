"""`rt.Predictor`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from oarlock.op_registry.errors import KernelError
from oarlock.runtime._executor import Executor
from oarlock.runtime.execution import devices
from oarlock.runtime.execution.graph_cache import optimized
from oarlock.runtime.execution.lowering import ANY_THREADS, CPU, lower
from oarlock.runtime.execution.profiling import Event, Profile, Recorder
from oarlock.runtime.formats import Sources
from oarlock.runtime.importers import user_rules
from oarlock.runtime.importers.loading import load_listing
from oarlock.runtime.ir.constants import read_only, sealed
from oarlock.runtime.ir.graph import Array, Graph, ModelError, Spec, errors_prefixed
from oarlock.runtime.passes import has_user_rules

Feeds = Mapping[str, Any]
Model = Graph | str | os.PathLike[str]


class _Version(NamedTuple):
    """All that a swap replaces. A run reads it once, so it never mixes two models."""

    graph: Graph
    executor: Executor
    run: Callable[[list[Any], float | None, list[Event] | None], list[Any]]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    recorder: Recorder | None
    files: list[Path]


class Predictor:
    """Runs a graph, or the model at a path. Any number of threads may share one.

    `threads` caps its share of the process's pool. `device` is `"cpu"`, `"cuda"`, `"cuda:1"` and so
    on, or `"cudasim"` for the simulator. `optimize=False` runs the graph as it is, and
    `profile=True` times every node. `mmap` is that of `load`. It keeps the op code that it was
    made with, and a copy of any constant that could change.
    """

    def __init__(
        self,
        model: Model,
        threads: int | None = None,
        device: str = "cpu",
        optimize: bool = True,
        profile: bool = False,
        *,
        mmap: bool = False,
    ) -> None:
        if isinstance(threads, bool) or not isinstance(threads, int | np.integer | None):
            raise TypeError(f"Predictor: threads is {threads!r}, expected an int or None")
        if threads is not None and threads < 1:
            raise ValueError(f"Predictor: threads is {threads}, expected at least 1")
        self._device = devices.parse(device)
        self._threads = min(int(threads or ANY_THREADS), ANY_THREADS)
        self._optimize, self._profile, self._mmap = optimize, profile, mmap
        self._version = self._open(model)

    @property
    def inputs(self) -> list[Spec]:
        """What `run` takes."""
        return list(self._version.graph.inputs)

    @property
    def outputs(self) -> list[Spec]:
        """What `run` gives."""
        return list(self._version.graph.outputs)

    @property
    def graph(self) -> Graph:
        """The graph that runs, after any passes. Changing it has no effect on the predictor."""
        return self._version.graph

    def run(self, feeds: Feeds, timeout: float | None = None) -> dict[str, Array]:
        """The outputs by name, in the graph's order, as new arrays.

        If a feed is a tensor on the predictor's card, they are tensors of its kind there.
        Once `timeout` seconds have passed, no further node starts, and TimeoutError is raised.
        """
        version = self._version
        if timeout is not None:
            _check_timeout(timeout)
        arrays = _in_order(version, feeds)
        if version.recorder is None:
            results = version.run(arrays, timeout, None)
        else:
            with version.recorder.recording() as events:
                results = version.run(arrays, timeout, events)
        return dict(zip(version.output_names, results, strict=False))

    def warm_up(self, *feeds: Feeds) -> None:
        """Plans, packs weights and touches memory for feeds like these, outside of any profile.

        Without any, it runs zeros, with 1 for each dynamic dim.
        """
        version = self._version
        _warm_up(version, feeds or [_zeros(version.graph.inputs)])

    def swap(self, model: Model, *warm_up: Feeds) -> None:
        """Replaces the model, once the new one is ready and has run the `warm_up` feeds.

        Runs that have begun end on the old model. If the new one fails, takes less than the old one
        or lacks one of its outputs, this raises, and the old one stays.
        """
        version = self._open(model)
        if problems := _incompatibilities(self._version.graph, version.graph):
            raise ModelError(f"the new model cannot take over: {'; '.join(problems)}")
        _warm_up(version, warm_up)
        self._version = version

    def profile(self, *, reset: bool = False) -> Profile:
        """The time of each node in the runs so far. `reset` then starts afresh."""
        recorder = self._version.recorder
        if recorder is None:
            raise ValueError("this predictor records no profile: make it with profile=True")
        return recorder.profile(reset)

    def __repr__(self) -> str:
        return f"<predictor of {self.graph!r}>"

    def _open(self, model: Model) -> _Version:
        if isinstance(model, Graph):
            return self._make_version(model)
        if not isinstance(model, str | os.PathLike):
            raise TypeError(f"Predictor: expected a graph or a path, got {type(model).__name__}")
        with errors_prefixed(model):
            return self._make_version(model)

    def _make_version(self, model: Model) -> _Version:
        sources = Sources()
        if self._optimize:
            graph = optimized(model, sources, devices.lacking(self._device), self._mmap)
        else:
            graph = model if isinstance(model, Graph) else load_listing(model, sources, self._mmap)
        graph = Graph([*graph.inputs], [*graph.outputs], [*graph.nodes], {**graph.constants})
        # The executor packs some constants, and reads others in each run.
        is_shared = isinstance(model, Graph) or user_rules.RULES or has_user_rules()
        for name, array in graph.constants.items():
            if isinstance(array, np.ndarray):  # Else it is a scalar, or for `lower` to refuse.
                graph.constants[name] = sealed(array) if is_shared else read_only(array)
        executor = lower(graph, self._threads, self._device).executor
        if self._device == CPU:
            devices.require_cpu_kernels(graph)
        names = tuple(spec.name for spec in graph.inputs)
        on_card = functools.partial(devices.run_on_card, executor, self._device.card, names)
        return _Version(
            graph,
            executor,
            on_card if self._device.kind == "cuda" else executor.run,
            names,
            tuple(spec.name for spec in graph.outputs),
            Recorder(graph) if self._profile else None,
            sources.files,
        )


def model_files(predictor: Predictor) -> list[Path]:
    """The files that its model and weights were imported from."""
    return predictor._version.files


def _zeros(inputs: Iterable[Spec]) -> dict[str, Array]:
    """Feeds of zeros, with 1 for each dynamic dim."""
    feeds = {}
    for spec in inputs:
        if spec.dtype is None or spec.shape is None:
            raise ValueError(f"the model leaves the input {spec} open, so it needs an example")
        shape = [1 if dim is None or isinstance(dim, str) else dim for dim in spec.shape]
        feeds[spec.name] = np.zeros(shape, spec.dtype)
    return feeds


def _warm_up(version: _Version, examples: Iterable[Feeds]) -> None:
    for feeds in examples:
        try:
            version.run(_in_order(version, feeds), None, None)
        except (ValueError, KernelError) as error:
            error.add_note("This was a warm-up run.")
            raise


def _in_order(version: _Version, feeds: Feeds) -> list[Any]:
    if type(feeds) is not dict and not isinstance(feeds, Mapping):
        raise TypeError(f"feeds is of type {type(feeds).__name__}, {_expected(version)} in a dict")
    try:
        arrays = [feeds[name] for name in version.input_names]
    except KeyError:
        _refuse_names(version, feeds)
    if len(feeds) != len(arrays):
        _refuse_names(version, feeds)
    return arrays


def _refuse_names(version: _Version, feeds: Feeds) -> NoReturn:
    problems = [f"the input {name} is missing" for name in version.input_names if name not in feeds]
    problems += [f"there is no input {name}" for name in feeds if name not in version.input_names]
    raise ValueError(f"{', '.join(problems)}; {_expected(version)}") from None


def _expected(version: _Version) -> str:
    return f"expected {', '.join(map(str, version.graph.inputs)) or 'no inputs'}"


def _check_timeout(timeout: Any) -> None:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float | np.integer | np.floating):
        raise TypeError(f"timeout is {timeout!r}, expected a number of seconds")
    if not timeout >= 0:
        raise ValueError(f"timeout is {timeout}, expected 0 or more seconds")


def _incompatibilities(old: Graph, new: Graph) -> list[str]:
    before, after = ({spec.name: spec for spec in graph.inputs} for graph in (old, new))
    outputs = {spec.name for spec in new.outputs}
    return [
        *(f"it needs the input {name} too" for name in after if name not in before),
        *(f"it has no input {name}" for name in before if name not in after),
        *(
            f"it takes {after[name]} in place of {spec}"
            for name, spec in before.items()
            if name in after and not _covers(after[name], spec)
        ),
        *(f"it has no output {spec.name}" for spec in old.outputs if spec.name not in outputs),
    ]


def _covers(new: Spec, old: Spec) -> bool:
    if new.dtype is not None and (old.dtype is None or new.dtype != old.dtype):
        return False
    if new.shape is None or old.shape is None or len(new.shape) != len(old.shape):
        return new.shape is None
    pairs = zip(new.shape, old.shape, strict=True)
    return all(dim is None or isinstance(dim, str) or dim == was for dim, was in pairs)
