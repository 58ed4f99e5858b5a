"""Tensors of other frameworks, which come and go by DLPack. The native call path asks here."""

import contextlib
import importlib
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.op_registry import _native, cuda, dtypes
from oarlock.op_registry.cuda import DeviceArray

Shape = tuple[int, ...]


class Framework(NamedTuple):
    """What DLPack leaves unsaid about a framework's tensors."""

    importer: str = ""
    """The module that has its `from_dlpack`."""
    immutable: bool = False
    """Capsules from before DLPack 1.0 cannot say that a tensor is read-only."""
    stream: Callable[[Any], int] | None = None
    """The current stream of a tensor's card, on which its memory is also allocated and freed."""
    empty: Callable[[Any, Shape, np.dtype[Any]], Any] | None = None
    """A new tensor on the card of the first argument."""
    on_card_of: Callable[[Any], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Makes a tensor's card the current one, for a framework that works only on that one."""
    knows_graphs: bool = False
    """Whether its allocator sets aside, for a CUDA graph, the memory that a capture has freed."""


def _torch_stream(tensor: Any) -> int:
    return int(sys.modules["torch"].cuda.current_stream(tensor.device).cuda_stream)


def _torch_empty(model: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
    return model.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype.name))


def _on_torch_card(tensor: Any) -> Any:
    return sys.modules["torch"].cuda.device(tensor.device)


def _paddle_stream(tensor: Any) -> int:
    paddle = sys.modules["paddle"]
    place = paddle.CUDAPlace(tensor.place.gpu_device_id())  # It refuses a tensor's own `Place`.
    return int(paddle.device.current_stream(place).stream_base.raw_stream)


def _paddle_empty(model: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
    if dtype.kind != "u" or dtype.itemsize == 1:
        return model.new_empty(list(shape), dtype=dtype.name)
    # Asked for uint16, Paddle allocates bfloat16, and it refuses the wider ones.
    signed = model.new_empty(list(shape), dtype=dtype.name.removeprefix("u"))
    return signed.view(getattr(sys.modules["paddle"], dtype.name))


def _cupy_stream(tensor: Any) -> int:
    with tensor.device:
        return int(sys.modules["cupy"].cuda.get_current_stream().ptr)


def _cupy_empty(model: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
    with model.device:
        return sys.modules["cupy"].empty(shape, dtype)


_JAX = Framework("jax.dlpack", immutable=True)
# By top-level package.
_FRAMEWORKS = {
    "torch": Framework(
        "torch",
        stream=_torch_stream,
        empty=_torch_empty,
        on_card_of=_on_torch_card,
        knows_graphs=True,
    ),
    "paddle": Framework("paddle", stream=_paddle_stream, empty=_paddle_empty, knows_graphs=True),
    "cupy": Framework(
        "cupy", stream=_cupy_stream, empty=_cupy_empty, on_card_of=lambda x: x.device
    ),
    "jax": _JAX,
    "jaxlib": _JAX,
}
_UNKNOWN = Framework()


def _package(kind: type) -> str:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((package for package in packages if package in _FRAMEWORKS), "")


def _framework(tensor: Any) -> Framework:
    return _FRAMEWORKS.get(_package(type(tensor)), _UNKNOWN)


class Exchange(NamedTuple):
    """DLPack's C exchange API, which checks nothing itself, and the guards that a tensor must pass.

    A guard is None, or a property or a method of the tensor's type.
    """

    api: Any
    flag: Any = None
    wanted: bool = False
    """The value that `flag` must have."""
    veto: Any = None
    """Must return False."""
    complex_veto: Any = None
    """The same, for complex tensors alone."""
    dtype: Any = None
    byte_dtypes: tuple[Any, ...] = ()
    """The value that `dtype` must have in a tensor that is exported as int8, and as uint8."""


def exchange(kind: Any) -> Exchange | None:
    """The quick way for tensors of this type. What cannot take it goes to `export`."""
    api = getattr(kind, "__dlpack_c_exchange_api__", None)
    if api is None or hasattr(kind, "_oarlock_call"):
        return None
    if (package := _package(kind)) == "torch":
        torch = sys.modules["torch"]
        # A subclass may have no data, or mean something else by it.
        if kind not in (torch.Tensor, torch.nn.Parameter):
            return None
        guards = kind.requires_grad, False, kind.is_neg, kind.is_conj
        return Exchange(api, *guards, kind.dtype, (torch.int8, torch.uint8))
    if package == "paddle":
        return Exchange(api, kind.stop_gradient, True)
    return Exchange(api)


def export(tensor: Any, label: str, stream: int = 0) -> tuple[Any, bool, int | None]:
    """A tensor's DLPack capsule, whether it may be written, and its framework's current stream.

    If it has no such stream, the producer makes `stream` wait for the data. `label` starts any
    error.
    """
    if getattr(tensor, "requires_grad", False) or not getattr(tensor, "stop_gradient", True):
        adapter = "to_paddle" if hasattr(tensor, "stop_gradient") else "to_torch"
        raise TypeError(
            f"{label} requires grad, which a direct call would lose: "
            f"call the op through ol.{adapter}(op), or pass tensor.detach()"
        )
    if hasattr(tensor, "is_neg") and tensor.is_neg():  # PyTorch exports these without their sign.
        raise TypeError(f"{label} is lazily negated: pass tensor.resolve_neg()")
    if hasattr(tensor, "is_conj") and tensor.is_conj():
        raise TypeError(f"{label} is lazily conjugated: pass tensor.resolve_conj()")
    framework, current = _framework(tensor), None
    if framework is _FRAMEWORKS["torch"]:  # It exports int4 and the like as 8-bit integers.
        _check_dtype(tensor, label)
    if not cuda.is_device_tensor(tensor):
        return _capsule(tensor, label), not framework.immutable, None
    if framework.stream:
        current = framework.stream(tensor)
    elif isinstance(tensor, DeviceArray) and not tensor.is_borrowed:
        current = 0
    elif _native.cuda_is_captured(tensor.__dlpack_device__()[1], stream):
        raise ValueError(
            f"{label} cannot be used in a CUDA graph, because a {type(tensor).__name__} has no "
            "current stream: convert it with from_dlpack before the capture"
        )
    # -1 asks the producer to order nothing.
    waiting = (stream or cuda.DEFAULT_STREAM) if current is None else -1
    with framework.on_card_of(tensor):
        return _capsule(tensor, label, stream=waiting), not framework.immutable, current


def _check_dtype(tensor: Any, label: str) -> None:
    if dtypes.parse(tensor.dtype) is None:
        raise TypeError(f"{label} has a dtype that no op takes: {tensor.dtype}")


def _capsule(tensor: Any, label: str, **options: int) -> Any:
    try:
        try:
            return tensor.__dlpack__(max_version=(1, 0), **options)
        except TypeError:  # The protocol's way to tell a producer from before 1.0.
            return tensor.__dlpack__(**options)
    except (BufferError, RuntimeError) as error:
        if _framework(tensor).importer:
            _check_dtype(tensor, label)
        raise TypeError(f"{label} cannot be passed by DLPack: {error}") from error


def _importer(model: Any) -> Any:
    if name := _framework(model).importer:
        return importlib.import_module(name)
    return model.__array_namespace__() if hasattr(model, "__array_namespace__") else None


def convert(array: NDArray[Any], model: Any) -> Any:
    """A result, as the kind of tensor that `model` is. It stays numpy's if that has no importer."""
    if (namespace := _importer(model)) is None:
        return array
    # A view of an immutable input: numpy won't export it to an importer from before 1.0.
    array = array if array.flags.writeable else array.copy()
    return _import(namespace, _Exporter(array) if dtypes.extends_numpy(array.dtype) else array)


def _import(namespace: Any, array: Any) -> Any:
    if getattr(namespace, "__name__", "") != _JAX.importer:
        return namespace.from_dlpack(array)
    with sys.modules["jax"].enable_x64(True):  # Or it would narrow 64-bit numbers.
        return namespace.from_dlpack(array)


class _Exporter:
    """Exports an array of a dtype such as bfloat16, which numpy refuses to do."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._bits, self._dtype = array.view(f"u{array.itemsize}"), dtypes.from_numpy(array.dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return _native.relabel_capsule(self._bits.__dlpack__(**options), self._dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._bits.__dlpack_device__()


# The rest is for tensors on a card.


def like(array: DeviceArray, model: Any) -> Any:
    """The array as the kind of tensor that `model` is, uncopied, if that has an importer."""
    namespace = _importer(model)
    return array if namespace is None else _import(namespace, array)


def as_device_array(tensor: Any, label: str = "the tensor") -> DeviceArray:
    """A view of the tensor, or of a dense copy, that is ready on the default stream."""
    if isinstance(tensor, DeviceArray):
        return tensor
    address, shape, dtype, card, owner, dense, stream = _native.describe_device_tensor(
        tensor, label
    )
    if _native.cuda_is_captured(card, stream):
        raise ValueError(
            f"{label} is on a stream that is being captured in a CUDA graph, "
            "and only an op's direct call can be captured"
        )
    if not dense:
        if not _framework(tensor).empty:
            raise TypeError(f"{label} is a strided {type(tensor).__name__}: pass a dense copy")
        return as_device_array(dense_copy(tensor, dtype, label), label)
    if stream:
        _native.CudaEvent(card, stream, False).hold_back(card, 0)
    return DeviceArray(address, shape, dtype, card, owner, is_borrowed=True)


def empty(model: Any, shape: Shape, dtype: np.dtype[Any], card: int) -> Any:
    """Uninitialised memory on the card of `model`: one of its kind, or else a DeviceArray."""
    framework = _framework(model)
    if framework.empty:
        return framework.empty(model, shape, dtype)
    if framework is not _JAX:
        return cuda.empty(shape, dtype, card)
    # JAX drops an imported buffer while its own kernels may still read it, which is safe only for
    # memory from its allocator. Bytes, since it would narrow a 64-bit dtype.
    jax, [device] = sys.modules["jax"], model.devices()
    with jax.ensure_compile_time_eval():
        block = jax.numpy.zeros(math.prod(shape) * dtype.itemsize, "uint8", device=device)
    return replace(as_device_array(block), shape=shape, dtype=dtype)


def dense_copy(tensor: Any, dtype: np.dtype[Any], op: str) -> Any:
    """A copy that a kernel can take."""
    if make := _framework(tensor).empty:
        copy = make(tensor, tuple(tensor.shape), dtype)
    else:
        source = as_device_array(tensor, f"{op}: an argument")
        copy = cuda.empty(source.shape, dtype, source.card)
    assign(copy, tensor, -1, op)
    return copy


def assign(destination: Any, source: Any, rows: int, op: str) -> None:
    """Copies between tensors of one kind: all of them, unless `rows` is a count."""
    if (framework := _framework(destination)).empty:
        if not destination.shape:  # Paddle cannot assign to a scalar.
            destination, source = destination.reshape((1,)), source.reshape((1,))
        part = ... if rows < 0 else slice(rows)
        with framework.on_card_of(destination):
            destination[part] = source[part]
    else:
        to, source = (as_device_array(x, f"{op}: an argument") for x in (destination, source))
        to.assign(source) if rows < 0 else to.first_rows(rows).assign(source.first_rows(rows))


def keep_for_replays(card: int, stream: int, tensor: Any) -> None:
    """Keeps a captured call's tensor for the life of the graph, unless its framework does."""
    if not _framework(tensor).knows_graphs:
        _native.cuda_keep_for_replays(card, stream, tensor)


def reshape(tensor: Any, shape: Shape) -> Any:
    """A view of a dense tensor."""
    return (tensor if _framework(tensor).importer else as_device_array(tensor)).reshape(shape)


def finish(tensor: Any, rows: int, model: Any) -> Any:
    """A result of the kind that `model` is: all of it, unless `rows` is a count."""
    if _framework(tensor).importer:
        return tensor if rows < 0 else tensor[:rows]
    array = as_device_array(tensor)
    return like(array if rows < 0 else array.first_rows(rows), model)
