"""Stand-ins for PyTorch, Paddle, CuPy and JAX on the fake driver, with as much as a call uses.

Each passes its tensors as the real one does: by the C exchange API, by a versioned capsule with a
current stream, and by an unversioned capsule without one. Each refuses what the real one's source
refuses.
"""

import contextlib
import ctypes
import math
import sys
import weakref
from ctypes import byref, c_char_p, c_int, c_int32, c_size_t, c_void_p, py_object
from types import SimpleNamespace

import numpy as np

from oarlock.op_registry import cuda, foreign

_driver = ctypes.CDLL("libcuda.so.1")
_driver.fake_record.restype = ctypes.c_bool
_recorded = []
_api = ctypes.pythonapi
_pointer_of = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", _api))
_rename = ctypes.PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_SetName", _api))
_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", _api))
_GLOBAL, _RELAXED = 0, 2
_VERSIONED, _USED, _EXCHANGE = (
    b"dltensor_versioned",
    b"used_dltensor_versioned",
    b"dlpack_exchange_api",
)


@contextlib.contextmanager
def _entered(card):
    context = c_void_p()
    _driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), card)
    _driver.cuCtxPushCurrent_v2(context)
    try:
        yield
    finally:
        _driver.cuCtxPopCurrent_v2(ctypes.byref(context))


@contextlib.contextmanager
def _allocating(card):
    """As a framework's allocator calls the driver: whatever is being captured."""
    mode = c_int(_RELAXED)
    _driver.cuThreadExchangeStreamCaptureMode(byref(mode))
    with _entered(card):
        yield
    _driver.cuThreadExchangeStreamCaptureMode(byref(mode))


def _free(card, address):
    with _allocating(card):
        _driver.cuMemFree_v2(address)


def _allocate(shape, dtype, card):
    address, dtype = c_void_p(), np.dtype(dtype)
    size_bytes = c_size_t(max(1, math.prod(shape) * dtype.itemsize))
    _driver.cuInit(0)
    with _allocating(card):
        assert _driver.cuMemAlloc_v2(byref(address), size_bytes) == 0
    weakref.finalize(owner := set(), _free, card, address)
    return cuda.DeviceArray(address.value, tuple(shape), dtype, card, owner)


def _unowned(view):
    return np.asarray(SimpleNamespace(__array_interface__=view.__array_interface__))


class Graph:
    """What a capture has recorded. It keeps `pool`, and nothing else that its work uses."""

    def __init__(self, card):
        self.card, self.handle, self.pool = card, c_void_p(), []

    def replay(self):
        with _entered(self.card):
            _driver.cuGraphLaunch(self.handle, None)

    def __del__(self):
        with _entered(self.card):
            _driver.cuGraphDestroy(self.handle)


class Tensor:
    """A numpy view of device memory, which it touches only with the card's context current."""

    stream = 0
    current_card = 0
    pool = None
    """The memory that has been allocated during a capture."""
    keeps_pool = False
    waiting = None
    """The stream that was last told to wait for a tensor of this kind."""

    def __init__(self, view, memory):
        self.view, self.memory, self.shape, self.card = view, memory, view.shape, memory.card

    dtype = property(lambda self: sys.intern(self.view.dtype.name))

    @classmethod
    def over(cls, memory):
        raw = (ctypes.c_char * memory.nbytes).from_address(memory.address)
        raw.memory = memory
        return cls(np.ndarray(memory.shape, memory.dtype, raw), memory)

    @classmethod
    def put(cls, array, card=0):
        tensor = cls.empty(array.shape, array.dtype, card)
        tensor.write(array)
        return tensor

    @classmethod
    def empty(cls, shape, dtype, card):
        memory = _allocate(shape, dtype, card)
        if cls.pool is not None and cls.keeps_pool:
            cls.pool.append(memory)
        return cls.over(memory)

    def write(self, array):
        with _entered(self.card):
            self.view[...] = array

    def get(self):
        with _entered(self.card):
            return self.view.copy()

    def address(self):
        return self.view.ctypes.data

    @classmethod
    @contextlib.contextmanager
    def side_stream(cls, stream=77):
        cls.stream = stream
        try:
            yield stream
        finally:
            cls.stream = 0

    @classmethod
    @contextlib.contextmanager
    def on_card(cls, card):
        before, cls.current_card = cls.current_card, card
        try:
            yield
        finally:
            cls.current_card = before

    @classmethod
    @contextlib.contextmanager
    def capture(cls, card=0, is_blocking=False):
        """Gives a Graph, and raises RuntimeError at the end if the capture has failed."""
        stream, graph = c_void_p(), Graph(card)
        with _entered(card):
            _driver.cuStreamCreate(byref(stream), not is_blocking)
            _driver.cuStreamBeginCapture_v2(stream, _GLOBAL)
        graph.on_stream = lambda: cls.side_stream(stream.value)
        cls.pool = graph.pool
        try:
            with graph.on_stream():
                yield graph
        finally:
            cls.pool = None
            error = _driver.cuStreamEndCapture(stream, byref(graph.handle))
        if error:
            raise RuntimeError(f"the capture has failed with error {error}")

    @property
    def T(self):
        return type(self)(self.view.T, self.memory)

    def reshape(self, shape):
        return type(self)(self.view.reshape(shape), self.memory)

    def __getitem__(self, index):
        return type(self)(self.view[index], self.memory)

    def __setitem__(self, index, source):
        # A recorded copy knows addresses, and keeps no memory alive.
        to, source = _unowned(self.view[index]), _unowned(source.view)
        work = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: np.copyto(to, source))
        if _driver.fake_record(c_void_p(self.stream), work, None):
            _recorded.append(work)
        else:
            with _entered(self.card):
                work(None)

    def __dlpack_device__(self):
        return 2, self.card

    def __dlpack__(self, stream=None, max_version=None):
        assert stream != 0, "DLPack forbids it"
        type(self).waiting = stream
        capsule = self.view.__dlpack__(max_version=max_version)
        tensor = (
            _pointer_of(capsule, _VERSIONED) + 32
            if max_version
            else _pointer_of(capsule, b"dltensor")
        )
        (c_int32 * 2).from_address(tensor + 8)[:] = self.__dlpack_device__()
        return capsule


class TorchTensor(Tensor):
    __module__ = "torch"
    requires_grad = property(lambda self: False)
    device = property(lambda self: self.card)
    keeps_pool = True

    def is_conj(self):
        return False

    def is_neg(self):
        return False

    def new_empty(self, shape, dtype):
        return self.empty(shape, dtype, self.card)

    def __dlpack__(self, stream=None, max_version=None):
        if self.card != self.current_card:
            raise BufferError("the tensor's card is not the current one")
        return super().__dlpack__(stream, max_version)


class Place:
    """Of a Paddle tensor, wherever it is."""

    def __init__(self, card):
        self.card = card

    def gpu_device_id(self):
        return self.card


class CUDAPlace(Place):
    pass


class PaddleTensor(Tensor):
    __module__ = "paddle"
    stop_gradient = property(lambda self: True)
    place = property(lambda self: Place(self.card))
    keeps_pool = True

    def new_empty(self, shape, *, dtype):
        return self.empty(shape, dtype, self.card)

    def __setitem__(self, index, source):
        if not self.shape:
            raise ValueError("set_value takes no scalar")
        super().__setitem__(index, source)


def _paddle_stream(place):
    if not isinstance(place, CUDAPlace):
        raise TypeError("the place is no CUDAPlace")
    return SimpleNamespace(stream_base=SimpleNamespace(raw_stream=PaddleTensor.stream))


@ctypes.PYFUNCTYPE(c_int, py_object, ctypes.POINTER(c_void_p))
def _from_object(tensor, managed):
    capsule = Tensor.__dlpack__(tensor, max_version=(1, 0))
    managed[0] = _pointer_of(capsule, _VERSIONED)
    return _rename(capsule, _USED)


def _with_exchange_api(kind):
    @ctypes.PYFUNCTYPE(c_int, c_int32, c_int32, ctypes.POINTER(c_void_p))
    def current_stream(device_type, card, stream):
        stream[0] = kind.stream
        return 0

    # The version 1.0, no older table, and then the five functions.
    table = (c_void_p * 7)(1, 0, 0, ctypes.cast(_from_object, c_void_p))
    table[6] = ctypes.cast(current_stream, c_void_p)
    kind.kept = table, current_stream
    kind.__dlpack_c_exchange_api__ = _capsule(ctypes.addressof(table), _EXCHANGE, None)
    return kind


class CupyArray(Tensor):
    __module__ = "cupy"
    device = property(lambda self: self.on_card(self.card))

    def __setitem__(self, index, source):
        if self.card != self.current_card:
            raise ValueError("the array's card is not the current one")
        super().__setitem__(index, source)


class JaxArray(Tensor):
    __module__ = "jaxlib._jax"

    def __dlpack__(self, stream=None, max_version=None):
        return super().__dlpack__(stream)

    def devices(self):
        return {self.card}


class Unknown(Tensor):
    """Of no framework that Oarlock has heard of."""


@_with_exchange_api
class UnknownWithStream(Tensor):
    """The same, but it names its current stream."""


_with_exchange_api(TorchTensor)
_with_exchange_api(PaddleTensor)


def _from_dlpack(kind, array):
    array.__dlpack__(stream=JAX_STREAM if kind is JaxArray else kind.stream or cuda.DEFAULT_STREAM)
    return kind.over(foreign.as_device_array(array))


JAX_STREAM = 55
KINDS = {"torch": TorchTensor, "paddle": PaddleTensor, "cupy": CupyArray, "jax": JaxArray}
MODULES = {
    "torch": SimpleNamespace(
        Tensor=TorchTensor,
        nn=SimpleNamespace(Parameter=None),
        cuda=SimpleNamespace(
            current_stream=lambda _: SimpleNamespace(cuda_stream=TorchTensor.stream),
            device=TorchTensor.on_card,
        ),
        from_dlpack=lambda array: _from_dlpack(TorchTensor, array),
        **{name: name for name in ("float16", "float32", "int8", "uint8", "int64")},
    ),
    "paddle": SimpleNamespace(
        CUDAPlace=CUDAPlace,
        device=SimpleNamespace(current_stream=_paddle_stream),
        from_dlpack=lambda array: _from_dlpack(PaddleTensor, array),
    ),
    "cupy": SimpleNamespace(
        from_dlpack=lambda array: _from_dlpack(CupyArray, array),
        empty=lambda *spec: CupyArray.empty(*spec, CupyArray.current_card),
        cuda=SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=CupyArray.stream)),
    ),
    "jax": SimpleNamespace(
        ensure_compile_time_eval=contextlib.nullcontext,
        enable_x64=contextlib.nullcontext,
        numpy=SimpleNamespace(
            zeros=lambda size, dtype, device: JaxArray.put(np.zeros(size, dtype), device)
        ),
    ),
    "jax.dlpack": SimpleNamespace(
        __name__="jax.dlpack", from_dlpack=lambda array: _from_dlpack(JaxArray, array)
    ),
}
