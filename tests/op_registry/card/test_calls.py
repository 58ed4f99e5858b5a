"""Direct calls on a card's tensors."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oarlock as ol
from oarlock.op_registry import cuda, foreign

pytestmark = pytest.mark.gpu

X = np.arange(12, dtype=np.float32).reshape(3, 4) - 4
W = np.float32([1, 2, 3, 4])


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_result_is_of_the_callers_kind(ops, kind, dtype):
    x = kind.put(X.astype(dtype))
    y = ops.scale(x, kind.put(W.astype(dtype)))
    assert type(y) is type(x)
    assert_array_equal(kind.get(y), (X * W).astype(dtype), strict=True)


def test_bfloat16_is_converted_on_the_card(ops):
    x, weight = (each.astype(ml_dtypes.bfloat16) for each in (X / 3, W / 7))
    assert_array_equal(ops.scale(cuda.to_device(x), cuda.to_device(weight)).numpy(), x * weight)


def test_a_kernel_gets_the_callers_own_memory_and_stream(ops, strided):
    with strided.side_stream() as stream:
        x = strided.put(X)[1:]
        assert strided.get(ops.report(x)).tolist() == [stream, strided.address(x)]


def test_empty_tensors_launch_nothing(ops, kind):
    assert tuple(ops.scale(kind.put(X[:0]), kind.put(W)).shape) == (0, 4)


def test_a_view_shares_its_inputs_memory(ops, kind):
    y = ops.flatten(x := kind.put(X))
    assert type(y) is type(x)
    assert_array_equal(kind.get(y), X.ravel())


def test_a_bounded_output_is_cut_to_its_length(ops, kind):
    kept = ops.positive(x := kind.put(X.ravel()))
    assert type(kept) is type(x)
    assert_array_equal(kind.get(kept), X[X > 0])


def test_a_kernel_knows_the_shapes_of_its_views(ops):
    facts = ops.outline(cuda.to_device(np.zeros((2, 1, 3, 1, 5, 7), np.float32)))
    assert facts.numpy().tolist() == [6, 210, 30, 2, 5, 7, 1, 0]


def test_strided_inputs_and_outputs_give_the_right_answer(ops, strided):
    out = strided.put(np.zeros((4, 3), np.float32)).T
    weight = strided.put(np.repeat(W, 2))[::2]
    assert ops.scale(strided.put(X.T.copy()).T, weight, out=out) is out
    assert_array_equal(strided.get(out), X * W)

    spaced = strided.put(np.zeros(24, np.float32))
    assert_array_equal(strided.get(ops.positive(strided.put(X.ravel()), out=spaced[::2])), X[X > 0])
    assert_array_equal(strided.get(spaced)[:14:2], X[X > 0])
    assert not strided.get(spaced)[13:].any()


def test_a_mut_argument_may_be_strided_or_overlap_an_input(ops, strided):
    y = strided.put(X.T.copy()).T
    ops.add_reversed(y, strided.put(X), 2)
    assert_array_equal(strided.get(y), X + 2 * X[::-1, ::-1])
    y = strided.put(X)
    ops.add_reversed(y, y, np.int64(1))
    assert_array_equal(strided.get(y), X + X[::-1, ::-1])


def test_a_mut_scalar_may_be_an_input_too(ops, strided):
    y = strided.put(np.array(3, np.float32))
    ops.add_reversed(y, y, 2)
    assert strided.get(y) == 9


def test_an_array_of_our_own_may_overlap_an_input(ops):
    y = cuda.to_device(X)
    ops.add_reversed(y, y, 1)
    assert_array_equal(y.numpy(), X + X[::-1, ::-1])


def test_out_alone_puts_a_call_on_the_card(ops):
    assert ops.demand(out=cuda.empty((1,), "float32")).numpy() == 7


def test_using_finds_a_variant_and_its_knobs_on_the_tensors_device(ops):
    x, weight = cuda.to_device(X), cuda.to_device(W)
    assert ops.scale.variants[-6:-3] == ["default@cuda", "hasty@cuda", "prepared@cuda"]
    assert ops.scale.explain(x, weight)[:3] == ("default@cuda", {"waste": 20000}, 1)
    assert ops.scale.using("default").explain(x, weight).variant == "default@cuda"
    assert ops.scale.using(waste=0).explain(x, weight).knobs == {"waste": 0}
    assert_array_equal(ops.scale.using("hasty")(x, weight).numpy(), X * W + 1)
    assert_array_equal(ops.scale.using("prepared")(x, weight).numpy(), X * W)
    assert_array_equal(ops.scale.grad(weight, x).numpy(), X * W)


def test_using_sends_numpy_arrays_to_the_card_and_back(ops):
    assert_array_equal(ops.scale.using("default@cuda")(X[::-1], W), X[::-1] * W, strict=True)
    y = X.copy()
    ops.add_reversed.using("default@cuda")(y, X, 1)
    assert_array_equal(y, X + X[::-1, ::-1])
    assert ops.report.using("default@cuda")(X[1:])[1] % 256 == X[1:].ctypes.data % 256


def test_tensors_in_the_wrong_place_are_refused(ops):
    x, weight = cuda.to_device(X), cuda.to_device(W)
    for call, message in [
        (lambda: ops.scale(x, W), "scale: weight is on the CPU, expected cuda:0 from x"),
        (lambda: ops.scale(X, weight), "scale: weight is on cuda:0, expected the CPU from x"),
        (lambda: ops.scale(x, weight, out=X.copy()), "out for y is on the CPU, expected cuda:0"),
        (lambda: ops.negate(x), "negate: x is on cuda:0, but the op has no CUDA kernel"),
        (lambda: ops.report(X), "report: it has only CUDA kernels"),
        (lambda: ops.scale.using("default@cudasim")(x, weight), "cudasim runs on arrays in host"),
        (lambda: ops.add_reversed(x, x, cuda.to_device(np.int64(1))), "factor is on cuda:0.*host"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="x has dtype float64, expected float16, bfloat16 or"):
        ops.scale(cuda.to_device(X.astype(float)), weight)


def test_a_launch_that_cannot_start_is_an_error_and_the_next_one_works(ops):
    out = cuda.empty((1,), "float32")
    for demand in ({"threads": 2048}, {"shared_bytes": 1 << 20}, {"blocks": 1 << 32}):
        with pytest.raises(ol.KernelError, match=rf"^demand: .*{next(iter(demand.values()))}"):
            ops.demand(**demand, out=out)
    assert ops.demand(shared_bytes=60 << 10, out=out).numpy() == 7


def test_running_out_of_memory_is_a_memory_error(ops):
    with pytest.raises(MemoryError, match=r"^demand: cannot allocate \d+ bytes on cuda:0, which"):
        ops.demand(scratch_bytes=1 << 44, out=cuda.empty((1,), "float32"))


def test_any_thread_may_call(ops):
    def call(i):
        return ops.scale(cuda.to_device(X + i), cuda.to_device(W)).numpy()

    with ThreadPoolExecutor(4) as pool:
        for i, y in enumerate(pool.map(call, range(16))):
            assert_array_equal(y, (X + i) * W)


def test_a_call_waits_for_nothing_and_keeps_scratch_on_its_stream(ops, strided, driver):
    x, out = strided.put(X), strided.put(np.zeros(2, np.int64))
    gc.collect()
    driver.journal()
    with strided.side_stream(77):
        ops.report(x, out=out)
    assert driver.journal() == ["allocate 77", "free 77"]


def test_each_card_runs_its_own_tensors(ops, kind, driver):
    x, weight = kind.put(X, 1), kind.put(W, 1)
    y = ops.scale.using("prepared")(x, weight)
    assert y.card == 1
    assert_array_equal(kind.get(y), X * W)
    with pytest.raises(ValueError, match="weight is on cuda:0, expected cuda:1 from x"):
        ops.scale(x, kind.put(W, 0))


def test_strided_tensors_need_not_be_on_the_current_card(ops, strided, driver):
    out = strided.put(np.zeros((4, 3), np.float32), 1).T
    ops.scale(strided.put(X.T.copy(), 1).T, strided.put(W, 1), out=out)
    assert_array_equal(strided.get(out), X * W)
    assert strided.current_card == 0


def test_the_streams_of_two_frameworks_are_ordered_both_ways(ops, fakes, driver):
    x, weight = fakes.TorchTensor.put(X), fakes.CupyArray.put(W)
    with x.side_stream(77), weight.side_stream(88):
        driver.journal()
        ops.scale(x, weight)
    waits = [line for line in driver.journal() if "waits" in line or "synchronize" in line]
    assert waits == ["stream 77 waits for 88", "stream 88 waits for 77"]


def test_a_jax_array_is_awaited_and_outlives_the_kernel(ops, fakes, driver):
    x, weight = fakes.JaxArray.put(X), fakes.JaxArray.put(W)
    alive = weakref.ref(x.memory)
    driver.fake_keep_events_pending(1)
    driver.journal()
    y = ops.scale(x, weight)
    assert fakes.JaxArray.waiting == cuda.DEFAULT_STREAM
    assert driver.journal()[-1] == f"stream {fakes.JAX_STREAM} waits for 0"
    del x
    time.sleep(0.02)
    assert alive() is not None
    driver.fake_keep_events_pending(0)
    assert eventually(lambda: alive() is None)
    with pytest.raises(ValueError, match="y is read-only"):
        ops.add_reversed(y, y, 1)


def test_an_unknown_producer_is_awaited_on_the_calls_stream(ops, fakes, driver):
    x, weight = fakes.TorchTensor.put(X), fakes.Unknown.put(W)
    with x.side_stream(77):
        ops.scale(x, weight)
    assert fakes.Unknown.waiting == 77
    assert_array_equal(ops.scale(weight, weight).numpy(), W * W)
    with pytest.raises(TypeError, match="scale: an argument is a strided Unknown: pass a dense"):
        ops.scale(weight[::2], weight[:2])


def test_a_borrowed_tensor_is_dense_and_ready_on_the_default_stream(fakes, driver):
    with fakes.CupyArray.side_stream(88):
        array = foreign.as_device_array(fakes.CupyArray.put(X).T)
    assert "stream 0 waits for 88" in driver.journal()
    assert_array_equal(array.numpy(), X.T)


def test_a_kernels_failure_is_reported_by_whoever_waits(ops, driver):
    y = ops.scale(cuda.to_device(X), cuda.to_device(W))
    driver.fake_fail_kernels(700)
    with pytest.raises(ol.KernelError, match=r"kernel has failed: .*CUDA_ERROR_ILLEGAL_ADDRESS"):
        y.numpy()


def test_calls_leave_no_memory_behind(ops, kind, driver):
    gc.collect()
    before = driver.fake_blocks()
    ops.scale.using("prepared")(kind.put(X), kind.put(W))
    ops.positive(kind.put(W))
    ops.scale.using("prepared@cuda")(X, W)
    with pytest.raises(ol.KernelError):
        ops.demand.using("default@cuda")(threads=2048)
    assert eventually(lambda: driver.fake_blocks() <= before)
