"""What the floors above may ask of an op, beyond what its users can."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from oarlock.op_registry import _native
from oarlock.op_registry.errors import BuildError
from oarlock.op_registry.library import Library
from oarlock.op_registry.op import Op
from oarlock.op_registry.schema import Schema, Variant


def schema_of(op: Op) -> Schema:
    """The parsed schema."""
    return op._handle.schema()


def variants_of(op: Op, target: str | None = None) -> list[Variant]:
    """The variants on one of the library's targets, or on all the CPU's. Builds what it needs."""
    return op._handle.variants(target)


def forward_of(op: Op) -> Op | None:
    """The op whose gradient this is."""
    return next((other for other in op._library if other._handle.gradient == op.__name__), None)


def library_of(op: Op) -> Library:
    """The library that the op came in."""
    return op._library


def name_of(library: Library) -> str:
    """What its ops' names start with."""
    return library._handle.name


def targets_of(library: Library) -> list[str]:
    """The CPU's targets that it can run on here, best first. None if all its sources are CUDA."""
    return library._handle.targets


def device_targets_of(library: Library) -> list[str]:
    """`cuda` and `cudasim`, if it has CUDA sources. Either may have an obstacle."""
    return library._handle.device_targets


def obstacle(library: Library, target: str) -> str | None:
    """Why one of its targets cannot run here, or None. Builds it."""
    try:
        variants_of(next(iter(library)), target)
    except BuildError as error:
        return str(error)
    return None


def on_card(op: Op, card: int | None) -> Op:
    """The op, for which arrays in host memory count as that card's, if one is given."""
    return op if card is None else Op(op._handle.on_card(card), op._library, op._pins)


def card_of(op: Op) -> int | None:
    """What `on_card` has set."""
    return op._handle.card


def origin_of(library: Library) -> Any:
    """What its loader remembered about it."""
    return library._origin


def infer(op: Op, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the arguments as a call would, and gives each output's `(shape, dtype)`, by name.

    It reads only `host` tensors, so the others may be stand-ins from `np.broadcast_to`. A list
    output gives a list of pairs, an absent one None, and a bounded one its bound.
    """
    return op._handle.infer(dict(arguments))


def fits(
    op: Op, name: str, address: int, dtype: str, shape: Sequence[int], strides: Sequence[int]
) -> bool:
    """Whether such memory reaches the kernel as it is, for that input or output.

    `dtype` is as a schema writes it, and `strides` count elements.
    """
    return _native.fits(op._handle, name, address, dtype, tuple(shape), tuple(strides))


def run(
    op: Op,
    arguments: Mapping[str, Any],
    outputs: Mapping[str, Any] | None = None,
    *,
    threads: int | None = None,
    services: _native.Services | None = None,
) -> dict[str, Any]:
    """Calls the op with every choice in the caller's hands; gives all its outputs by name.

    `outputs` may hold an array to write an output to, or None to say that nobody wants a `saved`
    or `| None` output. The rest are allocated, `saved` ones too. Arrays that fit reach the
    kernel at their own addresses. `services` stands in for the thread pool and scratch memory.
    """
    return op._handle.run(dict(arguments), dict(outputs or {}), threads or 0, services)
