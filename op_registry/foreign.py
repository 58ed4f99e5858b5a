"""Tensors of other frameworks, which come and go by DLPack. The native call path asks here."""

import importlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.op_registry import _native

# For each framework's top-level package: the module that has its `from_dlpack`.
_IMPORTERS = {"torch": "torch", "jax": "jax.dlpack", "jaxlib": "jax.dlpack", "paddle": "paddle"}
# Capsules from before DLPack 1.0 cannot say that a tensor is read-only.
_IMMUTABLE = ("jax", "jaxlib")


def _framework(tensor: Any) -> str:
    packages = (kind.__module__.partition(".")[0] for kind in type(tensor).__mro__)
    return next((package for package in packages if package in _IMPORTERS), "")


def export(tensor: Any, label: str) -> tuple[Any, bool]:
    """A tensor's DLPack capsule, and whether it may be written. `label` starts any error."""
    if getattr(tensor, "requires_grad", False):
        raise TypeError(
            f"{label} requires grad, which a direct call would lose: "
            "call the op through ol.to_torch(op), or pass tensor.detach()"
        )
    if hasattr(tensor, "is_neg") and tensor.is_neg():  # PyTorch exports these without their sign.
        raise TypeError(f"{label} is lazily negated: pass tensor.resolve_neg()")
    try:
        try:
            capsule = tensor.__dlpack__(max_version=(1, 0))
        except TypeError:  # The protocol's way to tell a producer from before 1.0.
            capsule = tensor.__dlpack__()
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{label} cannot be passed by DLPack: {error}") from error
    return capsule, _framework(tensor) not in _IMMUTABLE


def convert(array: NDArray[Any], model: Any) -> Any:
    """A result, as the kind of tensor that `model` is. It stays numpy's if that has no importer."""
    if framework := _framework(model):
        namespace = importlib.import_module(_IMPORTERS[framework])
        # A view of an immutable input: numpy won't export it to an importer from before 1.0.
        array = array if array.flags.writeable else array.copy()
    elif hasattr(model, "__array_namespace__"):
        namespace = model.__array_namespace__()
    else:
        return array
    return namespace.from_dlpack(_BFloat16(array) if array.dtype.kind == "V" else array)


class _BFloat16:
    """Exports a bfloat16 array, which numpy refuses to do."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._bits = array.view(np.uint16)

    def __dlpack__(self, **options: Any) -> Any:
        return _native.as_bfloat16(self._bits.__dlpack__(**options))

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._bits.__dlpack_device__()
