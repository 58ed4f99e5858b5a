"""Fuses a pointwise convolution with the depthwise one that reads it."""

from __future__ import annotations

from typing import Any

import numpy as np

from oarlock.runtime.ir.values import Operation
from oarlock.runtime.passes.editing import Editor

_PER_CONV = ("weight", "bias", "activation", "alpha", "beta", "scale", "shift")


def _is_pointwise(conv: Operation) -> bool:
    return bool(
        (conv["weight"].shape or ())[:-2] == (1, 1)
        and (conv["groups"], conv["auto_pad"]) == (1, "none")
        and _is_all(conv["strides"], 1)
        and _is_all(conv["dilations"], 1)
        and _is_all(conv["pads"], 0)
    )


def _is_depthwise(conv: Operation) -> bool:
    """With a window and a count of channels that the fused op takes."""
    match conv["weight"].shape, conv["strides"]:
        case (int(height), 3 | 5, 1, int(channels)), [*_, 1 | 2]:
            return (
                height <= 9 and conv["groups"] == channels >= 16 and _is_all(conv["dilations"], 1)
            )
    return False


def _is_all(values: list[int], value: int) -> bool:
    return list(values) in ([value], [value] * 2, [value] * 4)


def pointwise_depthwise(g: Editor, second: Operation) -> Any:
    """The rule, for `conv`."""
    first = second["x"].only_from("conv")
    if not first or first["residual"] or second["residual"] or second["x"].dtype != np.float32:
        return None
    if not _is_pointwise(first) or not _is_depthwise(second):
        return None
    return g.pointwise_depthwise_conv(
        first["x"],
        **{f"first_{name}": first[name] for name in _PER_CONV},
        **{name: second[name] for name in (*_PER_CONV, "strides", "pads", "auto_pad")},
    )
