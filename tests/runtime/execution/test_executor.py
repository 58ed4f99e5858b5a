"""Planning and running: buffers, stages, segments, prepared bytes and the cache of plans."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from graphs import chain, graph, in_new_process, node, ops, plain, ramp, random_graph

import oarlock as ol
from oarlock import runtime as rt
from oarlock.op_registry import _native
from oarlock.tuner import records


def eagerly(model, x):
    values = {"x": x, **model.constants}
    for each in model.nodes:
        tensors = {param: values[name] for param, name in each.inputs.items()}
        results = ol.registry[each.op](**tensors, **each.attributes)
        values |= zip(each.writes(), results if len(each.outputs) > 1 else [results], strict=True)
    return [values[spec.name] for spec in model.outputs]


@pytest.mark.parametrize("graphs", [500, pytest.param(20_000, marks=pytest.mark.exhaustive)])
def test_random_graphs_give_what_eager_calls_give(graphs):
    for seed in range(graphs):
        model, rng = random_graph(random.Random(seed)), np.random.default_rng(seed)
        predictor = rt.Predictor(model, optimize=False)
        feeds = [rng.standard_normal(n, np.float32) for n in (40, 0, 40, 7, 40, 1)]
        before = [x.copy() for x in feeds]
        results = [list(predictor.run({"x": x}).values()) for x in feeds]
        np.testing.assert_equal(results, [eagerly(model, x) for x in before], f"seed {seed}")
        np.testing.assert_equal([feeds, model.constants["w"]], [before, ramp(6)], f"seed {seed}")


def addresses(op, length):
    nodes = []
    for each in chain(op, length):
        nodes += [each, node("address", f"at_{each.outputs['y']}", x=each.outputs["y"])]
    outputs = [each.outputs["y"] for each in nodes[1::2]]
    return {int(at) for at in plain(nodes, outputs).run({"x": ramp(100)}).values()}


def test_buffers_are_reused_once_their_values_are_dead():
    found = addresses("flip", 20)
    assert len(found) == 2 and all(at % 64 == 0 for at in found)


def test_an_op_that_reuses_its_input_runs_in_place():
    assert len(addresses("scale", 20)) == 1


def test_a_view_of_a_feed_is_the_feed():
    x = ramp(3, 4)
    got = plain([node("flat", "v", x="x"), node("address", "at", x="v")], ["at"]).run({"x": x})
    assert got["at"] == x.ctypes.data


def test_outputs_share_memory_with_nothing():
    nodes = [node("flip", "y", x="x"), node("flat", "a", x="y"), node("flat", "b", x="x")]
    x, w = ramp(4), ramp(4)
    predictor = plain(nodes, ["y", "a", "b", "x", "w"], w=w)
    arrays = [x, w, *predictor.run({"x": x}).values(), *predictor.run({"x": x}).values()]
    del predictor
    assert all(array.flags.writeable for array in arrays)
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])
    assert arrays[3].tolist() == [1, 0, -1, -2]


def test_a_node_that_needs_only_shapes_runs_once_for_each():
    nodes = [node("flip", "v", x="x"), node("measure", "n", x="v"), node("ramp", "y", length="n")]
    predictor, before = plain(nodes, ["y"]), ops().counters()[1]
    assert [len(predictor.run({"x": ramp(n)})["y"]) for n in (3, 5, 3, 5, 3)] == [3, 5, 3, 5, 3]
    assert ops().counters()[1] - before == 2


def test_a_host_input_that_is_a_feed_is_part_of_the_key():
    predictor = plain([node("ramp", "y", length="x")], ["y"])
    assert [len(predictor.run({"x": np.int64([n])})["y"]) for n in (3, 5, 3, 0)] == [3, 5, 3, 0]


@pytest.mark.parametrize(("weight", "prepares"), [("w", 1), ("folded", 1), ("fed", 40)])
def test_constant_weights_are_prepared_once_for_all_shapes_and_threads(weight, prepares):
    nodes = [node("scale", "folded", x="w", k=1), node("weigh", "y", x="x", weight=weight)]
    predictor, before = plain(nodes, ["y"], ["x", "fed"], w=ramp(4)), ops().counters()[0]

    def run(rows):
        return predictor.run({"x": ramp(rows, 4), "fed": ramp(4)})["y"]

    with ThreadPoolExecutor(4) as pool:
        for rows, y in enumerate(pool.map(run, range(1, 41)), 1):
            np.testing.assert_array_equal(y, ramp(rows, 4) * 2 * ramp(4))
    assert ops().counters()[0] - before == prepares


@pytest.mark.parametrize(("weight", "variant"), [("w", "packed@"), ("x", "default@")])
def test_a_variant_that_prepares_runs_where_that_is_free(weight, variant):
    model = graph([node("either", "y", x="x", weight=weight)], ["y"], w=ramp(4))
    predictor = rt.Predictor(model, profile=True)
    assert predictor.run({"x": ramp(4)})["y"].tolist() == [8, 2, 0, 2]
    assert predictor.profile().rows[0].variant.startswith(variant)


def test_a_record_that_is_tuned_later_applies(tmp_path, monkeypatch):
    predictor, feeds = plain([node("knob", "y", x="x")], ["y"]), {"x": ramp(4)}
    assert predictor.run(feeds)["y"] == 1
    with monkeypatch.context() as patch:
        patch.setenv("OARLOCK_TUNING", str(tmp_path / "tuning.txt"))
        key = _native.tuning_key(ops().knob._handle, feeds, ol.get_num_threads())
        variant = ops().knob.explain(**feeds).variant
        records.save([_native.format_record(key, variant, {"level": 2}, 1, "2x")])
        assert predictor.run(feeds)["y"] == 2
    _native.follow_tuning_file()
    assert predictor.run(feeds)["y"] == 1


def test_python_ops_run_in_graphs_and_may_keep_their_arguments():
    kept = []

    def above(x, least):
        kept.append(x)
        if least < 0:
            raise ZeroDivisionError("from Python")
        return x[x > least]

    op = ol.define("above(x: f32[n], least: float) -> (y: f32[<=n])", above)

    def predictor(least):
        middle = rt.Node(op.name, {"x": "a"}, {"least": least}, {"y": "b"})
        return plain([node("flip", "a", x="x"), middle, node("flip", "y", x="b")], ["y"])

    assert predictor(0).run({"x": ramp(100_000)})["y"].tolist() == list(range(1, 99_998))
    with pytest.raises(ZeroDivisionError, match="from Python"):
        predictor(-1).run({"x": ramp(3)})
    np.testing.assert_array_equal(kept[0], ramp(100_000)[::-1])


def test_a_bounded_output_without_a_length_is_an_error():
    with pytest.raises(ol.KernelError, match=r"node lazy: .*y\.shrink"):
        plain([node("forget", "y", "lazy", x="x")], ["y"]).run({"x": ramp(3)})


def test_a_value_too_large_to_allocate_is_a_memory_error():
    predictor = plain([node("ramp", "v", length="x"), node("flip", "y", x="v")], ["y"])
    for length in (2**58, 2**61 - 1):
        with pytest.raises(MemoryError):
            predictor.run({"x": np.int64([length])})
    assert predictor.run({"x": np.int64([2])})["y"].tolist() == [1, 0]


def test_threads_with_different_shapes_get_the_serial_results():
    for seed in range(8):
        model = random_graph(random.Random(seed))
        predictor = rt.Predictor(model, optimize=False)
        feeds = [ramp(n % 300) for n in range(0, 7 * 600, 7)]  # More shapes than the cache holds.
        with ThreadPoolExecutor(6) as pool:
            results = list(pool.map(lambda x, run=predictor.run: run({"x": x}), feeds))
        for got, x in zip(results, feeds, strict=True):
            assert all(map(np.array_equal, got.values(), eagerly(model, x)))


def test_memory_levels_off_over_10000_shapes():
    growth = in_new_process("""
        nodes = [node("measure", "n", x="x"), node("ramp", "r", length="n"), *chain("flip", 20)]
        predictor = plain([*nodes, node("positives", "p", x="y"), node("flip", "q", x="p")], "rq")
        x = ramp(10_000)
        for count, n in enumerate(np.random.default_rng(0).permutation(10_000)):
            predictor.run({"x": x[:n]})
            if count == 2000:
                early = status("VmRSS")
        print(status("VmRSS") - early)
    """)
    assert int(growth) < 4096


def test_an_arena_that_one_large_run_left_is_given_back():
    freed = in_new_process("""
        predictor = plain([*chain("flip", 2), node("count_positives", "n", x="y")], "n")
        predictor.run({"x": np.ones(10**7, np.float32)})
        large = status("VmRSS")
        for _ in range(300):
            predictor.run({"x": ramp(8)})
        print(large - status("VmRSS"))
    """)
    assert int(freed) > 70_000


POOL = """
    import os, time
    def predictor(threads):
        return rt.Predictor(graph([node("threads", "y", x="x")], "y"), threads=threads)
    def used(threads):
        return int(predictor(threads).run({"x": ramp(1)})["y"])
"""


def test_predictors_and_eager_calls_share_one_pool_that_idles_at_no_cost():
    printed = in_new_process(f"""{POOL}
    ol.set_num_threads(3)
    before = status("Threads")
    print(used(None), used(2), used(64), ops().threads(ramp(1)), status("Threads") - before)
    time.sleep(0.3)
    start = time.process_time()
    time.sleep(0.3)
    print(time.process_time() - start < 0.03)
    """)
    assert printed.split() == ["3", "2", "3", "3", "2", "True"]


def test_a_predictor_follows_affinity_and_omp_num_threads():
    pinned = f"{POOL}\n    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(used(8))"
    assert in_new_process(pinned) == "1"
    assert (
        in_new_process(f"{POOL}\n    print(used(8))", os.environ | {"OMP_NUM_THREADS": "1"}) == "1"
    )


def test_a_predictor_runs_in_a_forked_child_and_under_a_daemon_thread_at_exit():
    printed = in_new_process(f"""{POOL}
    import threading
    ol.set_num_threads(2)
    shared = predictor(2)
    run = lambda: int(shared.run({{"x": ramp(1)}})["y"])
    run()
    if not os.fork():
        os._exit(run())
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    threading.Thread(target=lambda: all(iter(run, 0)), daemon=True).start()
    time.sleep(0.05)
    """)
    assert printed == "2"
