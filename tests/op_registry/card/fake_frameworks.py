"""Stand-ins for PyTorch, CuPy and JAX on the fake driver, with as much as a direct call uses.

Each passes its tensors as the real one does: by the C exchange API, by a versioned capsule with a
current stream, and by an unversioned capsule without one.
"""

import contextlib
import ctypes
from ctypes import c_char_p, c_int, c_int32, c_void_p, py_object
from types import SimpleNamespace

import numpy as np

from oarlock.op_registry import cuda, foreign

_driver = ctypes.CDLL("libcuda.so.1")
_api = ctypes.pythonapi
_pointer_of = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", _api))
_rename = ctypes.PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_SetName", _api))
_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", _api))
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


class Tensor:
    """A numpy view of device memory, which it touches only with the card's context current."""

    stream = 0
    waiting = None
    """The stream that was last told to wait for a tensor of this kind."""

    def __init__(self, view, memory):
        self.view, self.memory, self.shape, self.card = view, memory, view.shape, memory.card

    @classmethod
    def over(cls, memory):
        raw = (ctypes.c_char * memory.nbytes).from_address(memory.address)
        raw.memory = memory
        return cls(np.ndarray(memory.shape, memory.dtype, raw), memory)

    @classmethod
    def put(cls, array, card=0):
        return cls.over(cuda.to_device(array, card))

    def get(self):
        with _entered(self.card):
            return self.view.copy()

    def address(self):
        return self.view.ctypes.data

    @classmethod
    @contextlib.contextmanager
    def side_stream(cls, stream=77):
        cls.stream = stream
        yield stream
        cls.stream = 0

    @property
    def T(self):
        return type(self)(self.view.T, self.memory)

    def reshape(self, shape):
        return type(self)(self.view.reshape(shape), self.memory)

    def __getitem__(self, index):
        return type(self)(self.view[index], self.memory)

    def __setitem__(self, index, source):
        with _entered(self.card):
            self.view[index] = source.view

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

    def is_neg(self):
        return False

    def new_empty(self, shape, dtype):
        return self.over(cuda.empty(shape, dtype, self.card))


@ctypes.PYFUNCTYPE(c_int, py_object, ctypes.POINTER(c_void_p))
def _from_object(tensor, managed):
    capsule = tensor.__dlpack__(max_version=(1, 0))
    managed[0] = _pointer_of(capsule, _VERSIONED)
    return _rename(capsule, _USED)


@ctypes.PYFUNCTYPE(c_int, c_int32, c_int32, ctypes.POINTER(c_void_p))
def _current_stream(device_type, card, stream):
    stream[0] = TorchTensor.stream
    return 0


# The version 1.0, no older table, and then the five functions.
_TABLE = (c_void_p * 7)(1, 0, 0, ctypes.cast(_from_object, c_void_p))
_TABLE[6] = ctypes.cast(_current_stream, c_void_p)
TorchTensor.__dlpack_c_exchange_api__ = _capsule(ctypes.addressof(_TABLE), _EXCHANGE, None)


class CupyArray(Tensor):
    __module__ = "cupy"
    current_card = 0

    @property
    @contextlib.contextmanager
    def device(self):
        CupyArray.current_card = self.card
        yield
        CupyArray.current_card = 0


class JaxArray(Tensor):
    __module__ = "jaxlib._jax"

    def __dlpack__(self, stream=None, max_version=None):
        return super().__dlpack__(stream)

    def devices(self):
        return {self.card}


class Unknown(Tensor):
    """Of no framework that Oarlock has heard of."""


def _from_dlpack(kind, array):
    array.__dlpack__(stream=JAX_STREAM if kind is JaxArray else kind.stream or cuda.DEFAULT_STREAM)
    return kind.over(foreign.as_device_array(array))


JAX_STREAM = 55
KINDS = {"torch": TorchTensor, "cupy": CupyArray, "jax": JaxArray, "unknown": Unknown}
MODULES = {
    "torch": SimpleNamespace(
        Tensor=TorchTensor,
        nn=SimpleNamespace(Parameter=None),
        cuda=SimpleNamespace(
            current_stream=lambda _: SimpleNamespace(cuda_stream=TorchTensor.stream)
        ),
        from_dlpack=lambda array: _from_dlpack(TorchTensor, array),
        **{name: name for name in ("float16", "float32", "int64")},
    ),
    "cupy": SimpleNamespace(
        from_dlpack=lambda array: _from_dlpack(CupyArray, array),
        empty=lambda *spec: CupyArray.over(cuda.empty(*spec, CupyArray.current_card)),
        cuda=SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=CupyArray.stream)),
    ),
    "jax": SimpleNamespace(
        ensure_compile_time_eval=contextlib.nullcontext,
        numpy=SimpleNamespace(
            zeros=lambda size, dtype, device: JaxArray.put(np.zeros(size, dtype), device)
        ),
    ),
    "jax.dlpack": SimpleNamespace(from_dlpack=lambda array: _from_dlpack(JaxArray, array)),
}
