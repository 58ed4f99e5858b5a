"""Calls that are captured in a CUDA graph."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oarlock as ol
from oarlock import runtime as rt
from oarlock.op_registry import cuda

pytestmark = pytest.mark.gpu

X = np.arange(12, dtype=np.float32).reshape(3, 4) - 4
W = np.float32([1, 2, 3, 4])


# It comes first, so that the process has made no call before it.
def test_a_replay_runs_every_step_on_the_inputs_of_its_time(ops, capturing):
    x, weight, total = capturing.put(X), capturing.put(W), capturing.put(0 * X)
    with capturing.capture() as graph:
        y = ops.scale(ops.scale.using("prepared")(x, weight), weight)
        ops.add_reversed(total, x, 1)
        seen = ops.report(x)  # by way of scratch memory
    assert not capturing.get(total).any()
    for step in (1, 2):
        capturing.write(x, X * step)
        capturing.write(weight, W + step)
        graph.replay()
        assert_array_equal(capturing.get(y), X * step * (W + step) ** 2)
    assert_array_equal(capturing.get(total), 3 * X[::-1, ::-1])
    assert capturing.get(seen)[1] == capturing.address(x)


def test_copies_of_strided_tensors_are_replayed_in_memory_that_nobody_else_gets(ops, capturing):
    x, out = (capturing.put(np.zeros((4, 3), np.float32)).T for _ in range(2))
    weight = capturing.put(W)
    with capturing.capture() as graph:
        ops.scale(ops.scale(x, weight), weight, out=out)
    gc.collect()
    with graph.on_stream():
        others = [capturing.put(X + 100) for _ in range(8)]
    capturing.write(x, X)
    graph.replay()
    assert_array_equal(capturing.get(out), X * W * W)
    for other in others:
        assert_array_equal(capturing.get(other), X + 100)


def test_a_bounded_output_is_refused_and_the_capture_goes_on(ops, capturing):
    x, weight = capturing.put(X), capturing.put(W)
    with capturing.capture() as graph:
        with pytest.raises(ValueError, match=r"^positive: cannot be captured.* length of kept"):
            ops.positive(weight)
        y = ops.scale(x, weight)
    graph.replay()
    assert_array_equal(capturing.get(y), X * W)


def test_a_predictor_and_the_tuner_are_refused(ops, capturing, tuning_file):
    node = rt.Node("placed.scale", {"x": "x", "weight": "w"}, {}, {"y": "y"})
    model = rt.Graph([rt.Spec("x")], [rt.Spec("y")], [node], {"w": W})
    predictor, x, weight = rt.Predictor(model, device="cuda"), capturing.put(X), capturing.put(W)
    with capturing.capture():
        ops.scale(x, weight)
        with pytest.raises(ValueError, match="the input x is on a stream that is being captured"):
            predictor.run({"x": x})
        with pytest.raises(ValueError, match="being captured in a CUDA graph"):
            ol.tune(ops.scale, x, weight)


def test_freeing_and_the_calls_of_other_threads_leave_a_capture_alone(ops, capturing):
    x, weight, garbage = capturing.put(X), capturing.put(W), cuda.to_device(X)
    with ThreadPoolExecutor(1) as pool, capturing.capture() as graph:
        del garbage
        assert_array_equal(pool.submit(lambda: cuda.to_device(X).numpy()).result(), X)
        y = ops.scale(x, weight)
    graph.replay()
    assert_array_equal(capturing.get(y), X * W)


def test_a_capture_holds_only_the_calls_own_work(ops, capturing, driver):
    x = capturing.put(X)
    with capturing.capture():
        driver.journal()
        ops.report(x)
        assert driver.journal() == [f"{what} {capturing.stream}" for what in ("allocate", "free")]


def test_a_graph_keeps_what_its_framework_would_not_until_it_is_destroyed(ops, capturing, driver):
    x = capturing.put(X)
    gc.collect()
    before, values = driver.fake_blocks(), W.copy()
    host = weakref.ref(values)
    with capturing.capture() as graph:
        y = ops.upload(x, values)
        dropped = weakref.ref(ops.scale.using("prepared")(x, y))
    del values
    assert host() is not None and (dropped() is None) == capturing.keeps_pool
    graph.replay()
    assert_array_equal(capturing.get(y), W)
    del graph, y
    time.sleep(0.001)  # Python runs what other threads have left for it when it takes the GIL.
    assert host() is None and driver.fake_blocks() == before


def test_a_graph_keeps_what_a_failed_call_has_queued_a_copy_into(ops, fakes, driver):
    x, out = fakes.CupyArray.put(X, 1).T, fakes.CupyArray.put(np.zeros(2, np.int64), 1)
    with x.capture(1) as graph, pytest.raises(ValueError, match="no memory pools"):
        ops.report(x, out=out)
    gc.collect()
    other = fakes.CupyArray.put(X + 100, 1)
    graph.replay()
    assert_array_equal(other.get(), X + 100)


def test_an_op_that_waits_for_its_stream_is_named_and_so_is_the_next(ops, fakes, driver):
    x = fakes.CupyArray.put(X)
    with pytest.raises(RuntimeError, match="the capture has failed"), x.capture():
        with pytest.raises(ol.KernelError, match=r"^upload: the capture .* must not wait"):
            ops.upload(x, W, waits=True)
        with pytest.raises(ol.KernelError, match=r"^report: the capture .* or before it"):
            ops.report(x)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("other", ["CupyArray", "JaxArray", "Unknown"])
def test_a_tensor_whose_stream_is_not_captured_is_refused(ops, fakes, driver, other, first):
    pair = [fakes.TorchTensor.put(W), getattr(fakes, other).put(W)]
    with pair[0].capture(), pytest.raises(ValueError, match=r"^scale: .* in a CUDA graph, because"):
        ops.scale(pair[first], pair[1 - first])


def test_a_framework_that_oarlock_cannot_allocate_for_needs_out(ops, fakes, driver):
    x, out = fakes.UnknownWithStream.put(W), fakes.UnknownWithStream.put(0 * W)
    with x.capture() as graph:
        with pytest.raises(ValueError, match="pass dense tensors, and out="):
            ops.scale(x, x)
        ops.scale(x, x, out=out)
    graph.replay()
    assert_array_equal(out.get(), W * W)


def test_scratch_is_refused_on_a_card_without_pools(ops, fakes, driver):
    x = fakes.TorchTensor.put(X, 1)
    with x.capture(1), pytest.raises(ValueError, match=r"^report: cannot be .* no memory pools"):
        ops.report(x)


def test_watching_an_earlier_call_leaves_a_capture_alone(ops, fakes, driver):
    weight = fakes.JaxArray.put(W)
    alive = weakref.ref(weight.memory)
    driver.fake_keep_events_pending(1)
    ops.scale(weight, weight)
    del weight
    with fakes.TorchTensor.capture():
        time.sleep(0.05)
        assert alive() is not None


def test_a_free_waits_for_the_end_of_a_blocking_streams_capture(fakes, driver):
    time.sleep(0.05)  # for what earlier calls have left to be freed
    gc.collect()
    before, garbage = driver.fake_blocks(), cuda.to_device(X)
    with fakes.CupyArray.capture(is_blocking=True):
        del garbage
    cuda.to_device(X)
    assert driver.fake_blocks() == before
