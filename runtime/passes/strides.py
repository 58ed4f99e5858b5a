"""Where the elements of a reshaped, transposed or sliced tensor lie in the one that it came from.

Exporters spell one rearrangement in many ways. Its strides are the same in all of them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from oarlock.sizes import Size, Sizes, exact_quotient, quotient


class Run(NamedTuple):
    """A count of elements, and the stride between them."""

    size: Size
    stride: Size


class View(NamedTuple):
    """An axis is a list of runs, the outermost first: none for a size of 1, and mostly one."""

    axes: list[list[Run]]
    offset: int = 0

    def is_dense(self) -> bool:
        """Whether its elements lie one after another."""
        return [run.stride for run in _merged(self.axes)] in ([], [1])

    def transposed(self, perm: Sequence[int]) -> View:
        return View([self.axes[axis] for axis in perm], self.offset)

    def reshaped(self, sizes: Sizes) -> View | None:
        """None where a new axis would end in the middle of a run."""
        runs, axes = _merged(self.axes)[::-1], []
        for wanted in sizes:
            axis: list[Run] = []
            while wanted != 1:
                if not runs or wanted == 0:
                    return None
                size, stride = run = runs.pop()
                if (rest := exact_quotient([wanted], [size])) is not None:
                    axis.append(run)
                    wanted = rest
                elif (left := exact_quotient([size], [wanted])) is not None:
                    axis.append(Run(wanted, quotient([stride, left])))
                    runs.append(Run(left, stride))
                    break
                else:
                    return None
            axes.append(axis)
        return None if runs else View(axes, self.offset)

    def narrowed(self, axis: int, start: int, size: Size) -> View | None:
        """`size` indices of an axis, from `start` on."""
        runs = self.axes[axis]
        if len(runs) != 1 or not isinstance(stride := runs[0].stride, int):
            return None
        axes = list(self.axes)
        axes[axis] = [] if size == 1 else [Run(size, stride)]
        return View(axes, self.offset + start * stride)


def dense(sizes: Sizes) -> View:
    """A tensor of these sizes, as it is."""
    runs = [Run(size, quotient(sizes[axis + 1 :])) for axis, size in enumerate(sizes)]
    return View([[] if run.size == 1 else [run] for run in runs])


def _merged(axes: Iterable[list[Run]]) -> list[Run]:
    merged: list[Run] = []
    for run in (run for axis in axes for run in axis):
        if merged and merged[-1].stride == quotient(run):
            run = Run(quotient([merged.pop().size, run.size]), run.stride)
        merged.append(run)
    return merged
