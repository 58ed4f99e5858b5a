"""What a reference that is written in PyTorch needs. Only such a reference imports this."""

from __future__ import annotations

import contextlib
import math
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from oarlock.op_registry import dtypes

_CASTS = re.compile(r"to|type(_as)?|long|int|short|char|byte|copy_|__setitem__")
_POLES = re.compile(r"div|log|reciprocal|rsqrt|pow|atanh|gamma")
_DECAYS = re.compile(r"exp|sigmoid|softmax")
# PyTorch has one default dtype for all threads, and a Dask worker checks several ops at once.
_DEFAULT_DTYPE_LOCK = threading.RLock()


def to_torch(value: Any) -> Any:
    """Arrays as tensors on the same memory, and dtypes as PyTorch's, in any lists and dicts."""
    if isinstance(value, np.dtype):
        return getattr(torch, value.name)
    if isinstance(value, np.ndarray):
        if not dtypes.extends_numpy(value.dtype):
            return torch.from_numpy(value)
        return torch.from_numpy(value.view(f"u{value.itemsize}")).view(to_torch(value.dtype))
    return _map(to_torch, value)


def to_numpy(value: Any) -> Any:
    """Tensors as arrays, in any lists and tuples. float32 holds the narrower floats exactly."""
    if not isinstance(value, torch.Tensor):
        return _map(to_numpy, value)
    is_narrow = value.is_floating_point() and value.itemsize < 4
    return (value.float() if is_narrow else value).numpy(force=True)


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: function(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(function, value))
    return value


@contextlib.contextmanager
def default_dtype(dtype: np.dtype[Any]) -> Iterator[None]:
    """Makes `torch.zeros(n)` and the like match the arguments: PyTorch seldom mixes dtypes."""
    with _DEFAULT_DTYPE_LOCK:
        before = torch.get_default_dtype()
        torch.set_default_dtype(to_torch(dtype))
        try:
            yield
        finally:
            torch.set_default_dtype(before)


class Observer(TorchFunctionMode):  # type: ignore[misc]
    """Sees in each operation what numpy tells by itself: floating-point signals, and memory."""

    def __init__(self) -> None:
        super().__init__()
        self.signals: set[str] = set()
        self.most_bytes = 0
        """Of any one result."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        before = _magnitudes([args, kwargs])  # First, since it may work in place.
        result = func(*args, **(kwargs or {}))
        written = args[0] if name == "__setitem__" else result
        for x in _tensors(written):
            self.most_bytes = max(self.most_bytes, x.numel() * x.itemsize)
            self.signals.update(_signals(name, before, x))
        if name == "scaled_dot_product_attention" and len(args) > 1:  # It hides its scores.
            self.most_bytes = max(self.most_bytes, 8 * args[0].shape[-2] * args[1].shape[-2])
        return result


def _signals(name: str, before: list[float], result: Any) -> Iterator[str]:
    """`before` has the largest magnitude of each floating-point operand."""
    if not _is_float(result):
        limit = 2.0 ** max(31, 8 * result.itemsize - 1)
        if _CASTS.fullmatch(name) and result.dtype != torch.bool:
            yield from ("cast" for size in before if not size < limit)
    elif before and "empty" not in name:
        values = to_numpy(result)
        if np.isnan(values).any() and not any(map(math.isnan, before)):
            yield "invalid"
        if np.isinf(values).any() and all(map(math.isfinite, before)):
            yield "divide" if _POLES.search(name) else "overflow"
        if _DECAYS.search(name) and not values.all():
            yield "underflow"


def _is_float(x: Any) -> bool:
    return bool(x.is_floating_point() or x.is_complex())


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return [leaf for item in items for leaf in _leaves(item)]
    return [value]


def _tensors(value: Any) -> list[Any]:
    """The dense ones: a sparse tensor's values were seen when it was made."""
    return [x for x in _leaves(value) if isinstance(x, torch.Tensor) and x.layout == torch.strided]


def _magnitudes(value: Any) -> list[float]:
    """The largest of each floating-point tensor or number, which is NaN if any element is."""
    arrays = [to_numpy(x) for x in _tensors(value) if _is_float(x) and x.numel()]
    return [float(np.abs(x).max()) for x in arrays] + [
        abs(x) for x in _leaves(value) if isinstance(x, float)
    ]
