"""A library: the ops of one load, as its attributes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from oarlock.op_registry import _native, macros
from oarlock.op_registry.op import Op

WhyAbsent = Callable[[str], str | None]
"""For the name of an op that only other CPUs have, says what it needs."""


class Library:
    """The ops of one load. It is iterable, and has no public attribute but its ops."""

    __slots__ = ("__dict__", "__weakref__", "_handle", "_origin", "_why_absent")

    _reduce: ClassVar[Callable[[Library | Op], tuple[Any, ...]]]
    """How to pickle it or an op, which only the floor that loads libraries can say."""

    def __init__(
        self, handle: _native.Library, origin: Any, why_absent: WhyAbsent = lambda _: None
    ) -> None:
        self._handle = handle
        self._origin = origin
        self._why_absent = why_absent
        _native.follow_tuning_file()
        vars(self).update({op.name: Op(op, self) for op in handle.ops()})

    def __iter__(self) -> Iterator[Op]:
        return iter(vars(self).values())

    def __len__(self) -> int:
        return len(vars(self))

    def __contains__(self, item: object) -> bool:
        return item in vars(self) or item in vars(self).values()

    def __getitem__(self, name: str) -> Op:
        if name not in vars(self) and isinstance(name, str) and (reason := self._why_absent(name)):
            raise KeyError(reason)
        op: Op = vars(self)[name]
        return op

    def __getattr__(self, name: str) -> Op:
        if name.startswith("_"):
            raise AttributeError(name)
        raise AttributeError(
            self._why_absent(name)
            or f"{self._handle.name} has no op {name!r}; its ops are {', '.join(vars(self))}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduce()

    def __copy__(self) -> Library:
        return self

    def __deepcopy__(self, memo: object) -> Library:
        return self

    def __repr__(self) -> str:
        return f"<library {self._handle.name}: {', '.join(vars(self))}>"

    def _repr_html_(self) -> str:
        from oarlock.op_registry import markup

        return markup.block(markup.table([("op", "schema"), *((x.name, x.schema) for x in self)]))


def open_library(
    name: str,
    targets: Sequence[str],
    locate: Callable[[str], str | os.PathLike[str]],
    *,
    fingerprint: str,
    origin: Any = None,
    unit: str | None = None,
    declares: str = "",
    device_fingerprint: str = "",
    knobs: macros.Macros = (),
    held: Sequence[str] | None = None,
    why_absent: WhyAbsent = lambda _: None,
) -> Library:
    """Opens a library for the first of `targets`, without registering it.

    `locate(key)` gives the path of a shared object, and may build it. A key is a target, perhaps
    with values of the macro `knobs`. It is called when that key is first needed; if it raises, it
    is called again the next time. `held` lists every key of a library that can build no others.

    `fingerprint` identifies the source, whatever the target and the machine. `origin` is whatever
    the loader wants to remember. Registering a library drops the earlier one of the same `unit`,
    which is its name unless several libraries share that.

    `cuda` and `cudasim` come after the CPU's targets. `declares` names one of them that is read at
    once, for the ops that only CUDA sources declare; `device_fingerprint` identifies those sources.
    """
    handle = _native.open_library(
        name,
        unit or name,
        fingerprint,
        [target for target in targets if "+" not in target],
        lambda key: os.fsencode(locate(key)),
        declares,
        device_fingerprint,
        macros.as_text(knobs),
        None if held is None else list(held),
    )
    return Library(handle, origin, why_absent)
