"""What a predictor needs to know of its device, and runs whose feeds are already there."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from oarlock.builtin_ops import catalog
from oarlock.op_registry import cuda, dtypes, foreign, introspection
from oarlock.op_registry.registry import registry
from oarlock.runtime._executor import Executor
from oarlock.runtime.execution.lowering import CPU, Device
from oarlock.runtime.execution.profiling import Event
from oarlock.runtime.ir.graph import Graph, ModelError
from oarlock.runtime.ir.schemas import builtin_name
from oarlock.runtime.passes import OPTIONAL_OPS


def parse(name: Any) -> Device:
    """The device that a predictor is asked for, which must be there."""
    if not isinstance(name, str):
        raise TypeError(f"Predictor: device is {name!r}, expected a str")
    if name in ("cpu", "cudasim"):
        return Device(name)
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)):
        raise ValueError(
            f"Predictor: device is {name!r}, expected 'cpu', 'cuda', 'cuda:N' or 'cudasim'"
        )
    if problem := cuda.missing():
        raise ValueError(
            f"Predictor: device is {name!r}, but {problem}. "
            "With 'cudasim' the same plan runs in the simulator"
        )
    card, count = int(match[1] or 0), len(cuda.cards())
    if card >= count:
        raise ValueError(f"Predictor: device is {name!r}, but the last card is cuda:{count - 1}")
    return Device("cuda", card)


def lacking(device: Device) -> list[str]:
    """The fused ops that would take their parts off the device."""
    if device == CPU:
        return []
    return [op for op in OPTIONAL_OPS if builtin_name(op) not in catalog.cuda_forms()]


def require_cpu_kernels(graph: Graph) -> None:
    """Raises ModelError for an op that is declared in a CUDA source."""
    for name in sorted({node.op for node in graph.nodes if not builtin_name(node.op)}):
        targets = introspection.targets_of(introspection.library_of(registry[name]))
        if not targets or not introspection.variants_of(registry[name], targets[0]):
            raise ModelError(
                f"{name} has only CUDA kernels, so it needs device='cuda' or 'cudasim'"
            )


def run_on_card(
    executor: Executor,
    card: int,
    names: Sequence[str],
    feeds: list[Any],
    timeout: float | None,
    events: list[Event] | None,
) -> list[Any]:
    """If any feed is on the card, the results stay there, as tensors of the first one's kind."""
    resident = {
        index: foreign.as_device_array(feed, f"the input {names[index]}")
        for index, feed in enumerate(feeds)
        if cuda.is_device_tensor(feed)
    }
    if not resident:
        return executor.run(feeds, timeout, events)
    for index, x in resident.items():
        if x.card != card:
            raise ValueError(f"the input {names[index]} is on cuda:{x.card}, expected cuda:{card}")
    described = {i: (str(dtypes.parse(x.dtype)), x.shape, x.address) for i, x in resident.items()}
    return [
        _hand_over(
            cuda.DeviceArray(address, shape, dtypes.to_numpy(dtype), card, owner),
            feeds[min(resident)],
        )
        for dtype, shape, address, owner in executor.run(feeds, timeout, events, described)
    ]


def _hand_over(result: cuda.DeviceArray, model: Any) -> Any:
    # A framework drops a tensor while its own streams may still read it, which is safe only for
    # memory from its allocator.
    theirs = foreign.as_device_array(foreign.empty(model, result.shape, result.dtype, result.card))
    theirs.assign(result)
    return foreign.like(theirs, model)
