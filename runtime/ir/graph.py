"""A graph, as plain data. Importers make one, passes rewrite it, and a predictor runs it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from oarlock.op_registry.errors import Error

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Values: TypeAlias = dict[str, str | list[str]]
"""For each of an op's tensor parameters, the name of its value, or a list's names."""

_LISTS = list, tuple


class ModelError(Error):
    """A model cannot be read, or cannot be run."""

    __module__ = "oarlock.runtime"


@contextlib.contextmanager
def errors_prefixed(path: str | os.PathLike[str]) -> Iterator[None]:
    """Starts the message of a ModelError with the model's path, unless it does already."""
    try:
        yield
    except ModelError as error:
        if not str(error).startswith(str(Path(path))):
            error.args = (f"{Path(path)}: {error}",)
        raise


@dataclass(frozen=True, slots=True)
class Spec:
    """An input or an output of a graph. None stands for what is not known."""

    name: str
    dtype: np.dtype[Any] | None = None
    shape: tuple[int | str | None, ...] | None = None
    """A str is a dynamic dim that has a name."""

    def shape_text(self) -> str:
        """As in "(batch, 3, ?)"."""
        if self.shape is None:
            return "(...)"
        dims = ["?" if dim is None else str(dim) for dim in self.shape]
        return f"({', '.join(dims)}{',' * (len(dims) == 1)})"

    def type_text(self) -> str:
        """As in "float32 (batch, 3, ?)"."""
        return f"{'any' if self.dtype is None else np.dtype(self.dtype)} {self.shape_text()}"

    def __str__(self) -> str:
        return f"{self.name}: {self.type_text()}"


@dataclass(slots=True)
class Node:
    """One call of a registered op, with its arguments by the names in its schema.

    A parameter that is left out takes its default; an output that is left out is not read.
    """

    op: str
    inputs: Values = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    """Each is None, a bool, a number, a list of numbers, or a str, which also names a dtype."""
    outputs: Values = field(default_factory=dict)
    name: str = ""

    def reads(self) -> Iterator[str]:
        """The names of the values that it takes."""
        return iter(flat(self.inputs))

    def operands(self) -> Iterator[tuple[str, str]]:
        """Each value that it takes, as the names of the parameter and of the value."""
        for param, names in self.inputs.items():
            for name in [names] if isinstance(names, str) else names:
                yield param, name

    def arguments(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords for a direct call of its op, given the values by their names."""
        return self.attributes | mapped(self.inputs, values.__getitem__)

    def writes(self) -> Iterator[str]:
        """The names of the values that it gives."""
        return iter(flat(self.outputs))


@dataclass(eq=False, repr=False)
class Graph:
    """Nodes in run order. Each value is named once: by an input, a constant or a node."""

    inputs: list[Spec] = field(default_factory=list)
    outputs: list[Spec] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)
    trainable: dict[str, bool] = field(default_factory=dict)
    """Where it is known of a constant: True for a weight, False for a buffer or a literal."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.oarlock` file, whole or not at all."""
        from oarlock.runtime.formats.model_file import write

        write(self, path)

    def summary(self, shapes: Mapping[str, Sequence[int]] | None = None) -> None:
        """Prints each node with its shapes and parameters. `shapes` gives inputs their sizes."""
        from oarlock.runtime.reports.summary import summarize

        print(summarize(self, shapes or {}))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(s.name for s in side) for side in (self.inputs, self.outputs))
        return f"<graph ({inputs}) -> ({outputs}), {len(self.nodes)} nodes>"


def flat(operands: Mapping[str, Any]) -> list[Any]:
    """The values of these parameters, or their names, in order."""
    return [
        x for part in operands.values() for x in (part if isinstance(part, _LISTS) else (part,))
    ]


def mapped(operands: Mapping[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
    """The same parameters, with the function applied to each single operand and each list item."""
    return {
        param: [*map(function, part)] if isinstance(part, _LISTS) else function(part)
        for param, part in operands.items()
    }
