"""The tests here need a card. tests/op_registry/test_fake_card.py also runs them on a fake one."""

import contextlib
import ctypes
import gc
import importlib.util
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from oarlock.op_registry import cuda

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def ops():
    return ol.load(HERE / "placed.cc")


@pytest.fixture(scope="session")
def fakes():
    """The module of stand-ins for frameworks."""
    if not cuda.cards()[0].model.startswith("Fake"):
        pytest.skip("it looks inside the fake driver")
    spec = importlib.util.spec_from_file_location("fake_frameworks", HERE / "fake_frameworks.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def driver(fakes, monkeypatch):
    """The fake driver, with fake frameworks in the place of the real ones."""
    for name, module in fakes.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    library = ctypes.CDLL("libcuda.so.1")
    library.fake_journal.restype = ctypes.c_char_p
    library.journal = lambda: library.fake_journal().decode().splitlines()
    yield library
    library.fake_keep_events_pending(0)
    library.fake_fail_kernels(0)
    assert library.fake_depth() == 0, "a context was left current"


def _graph(launch, synchronize, on_stream):
    def replay():
        synchronize()
        launch()
        synchronize()

    return types.SimpleNamespace(replay=replay, on_stream=on_stream)


def _torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")

    @contextlib.contextmanager
    def side_stream():
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            yield stream.cuda_stream

    @contextlib.contextmanager
    def capture():
        gc.collect()  # An earlier test's graph, if destroyed during this capture, would fail it.
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        # A capture that fails leaves its stream current.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
            yield _graph(graph.replay, torch.cuda.synchronize, lambda: torch.cuda.stream(stream))

    return types.SimpleNamespace(
        put=lambda x: torch.tensor(x, device="cuda"),
        get=lambda x: x.cpu().numpy(),
        write=lambda tensor, x: tensor.copy_(torch.tensor(x)),
        address=lambda x: x.data_ptr(),
        side_stream=side_stream,
        capture=capture,
    )


def _paddle():
    paddle = pytest.importorskip("paddle")
    if not paddle.is_compiled_with_cuda():
        pytest.skip("this Paddle has no CUDA")

    @contextlib.contextmanager
    def side_stream():
        with paddle.device.stream_guard(stream := paddle.device.Stream()):
            yield stream.stream_base.raw_stream

    return types.SimpleNamespace(
        put=lambda x: paddle.to_tensor(x, place=paddle.CUDAPlace(0)),
        get=lambda x: x.numpy(),
        address=lambda x: x.data_ptr(),
        side_stream=side_stream,
    )


def _cupy():
    cupy = pytest.importorskip("cupy")

    @contextlib.contextmanager
    def side_stream():
        with cupy.cuda.Stream(non_blocking=True) as stream:
            yield stream.ptr

    @contextlib.contextmanager
    def capture():
        graph, synchronize = None, cupy.cuda.Device().synchronize
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                yield _graph(lambda: graph.launch(stream), synchronize, lambda: stream)
            finally:
                graph = stream.end_capture()

    return types.SimpleNamespace(
        put=cupy.asarray,
        get=cupy.asnumpy,
        write=lambda array, x: cupy.copyto(array, cupy.asarray(x)),
        address=lambda x: x.data.ptr,
        side_stream=side_stream,
        capture=capture,
    )


def _jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    return types.SimpleNamespace(
        put=jax.numpy.asarray, get=np.asarray, address=lambda x: x.unsafe_buffer_pointer()
    )


def _own():
    return types.SimpleNamespace(
        put=cuda.to_device, get=cuda.DeviceArray.numpy, address=lambda x: x.address
    )


def _framework(request):
    """`put` and `get` move arrays, and `side_stream` makes a new stream current.

    `capture` records a graph, which has `replay`, and `on_stream` to make its stream current.
    """
    name, is_fake = request.param, cuda.cards()[0].model.startswith("Fake")
    if is_fake and name != "own":
        request.getfixturevalue("driver")
        return request.getfixturevalue("fakes").KINDS[name]
    return {"torch": _torch, "paddle": _paddle, "cupy": _cupy, "jax": _jax, "own": _own}[name]()


kind = pytest.fixture(_framework, name="kind", params=["torch", "paddle", "cupy", "jax", "own"])
strided = pytest.fixture(_framework, name="strided", params=["torch", "paddle", "cupy"])
capturing = pytest.fixture(_framework, name="capturing", params=["torch", "cupy"])
