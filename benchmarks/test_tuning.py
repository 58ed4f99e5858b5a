"""The tuner beside an exhaustive search, and what a record costs a call."""

import functools
import itertools
import statistics
import time
import timeit
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from oarlock.op_registry import _native, introspection
from oarlock.tuner import inputs, records
from oarlock.tuner.candidates import candidates_for

EXAMPLES = Path(__file__).parent.parent / "examples"
SIZE = 400
# An exhaustive search as KernelTuner runs one by default: a verified call, then seven timed ones.
ITERATIONS = 7


@pytest.fixture(autouse=True)
def _own_records(tmp_path, monkeypatch):
    monkeypatch.setenv("OARLOCK_TUNING", str(tmp_path / "tuning.txt"))


@pytest.fixture(scope="module")
def matmul():
    """With everything built, so that neither search spends time on that."""
    knobs = {"ROWS": [4, 6], "VECTORS": [2, 3]}
    op = ol.load(EXAMPLES / "tiled_matmul/tiled_matmul.cc", knobs=knobs).matmul
    for variant, rows, vectors in itertools.product(op.variants, *knobs.values()):
        op.using(variant, ROWS=rows, VECTORS=vectors)
    return op


def square(size):
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    return {"a": a, "b": b}


def runner(op, arguments, variant, knobs, threads):
    pinned = op.using(variant, **dict(knobs))
    return lambda: introspection.run(pinned, arguments, threads=threads)["c"]


def exhaustive(op, arguments):
    """Every candidate, fastest first. It has no child process and no poison to pay for."""
    expected, times = np.einsum("mk,kn", *arguments.values()), {}
    for x in candidates_for(op, arguments, ol.get_num_threads()):
        call = runner(op, arguments, x.variant, x.knobs, x.threads)
        assert np.allclose(call(), expected, atol=1e-3)
        samples = []
        for _ in range(ITERATIONS):
            start = time.perf_counter()
            call()
            samples.append(time.perf_counter() - start)
        times[x.variant, x.knobs, x.threads] = statistics.median(samples)
    return sorted(times, key=times.get)


def test_five_searches_beside_the_exhaustive_one(race, matmul, tmp_path):
    arguments = square(SIZE)
    start = time.perf_counter()
    ranking = exhaustive(matmul, arguments)
    whole = time.perf_counter() - start
    assert len(ranking) >= 200

    chosen, taken = [], []
    for _ in range(5):
        (tmp_path / "tuning.txt").unlink(missing_ok=True)  # No search starts from the last one's.
        start = time.perf_counter()
        best = ol.tune(matmul, **arguments, budget=0.19 * whole).best
        taken.append(time.perf_counter() - start)
        chosen.append((best.variant, tuple(best.knobs.items()), best.threads))

    # The exhaustive search is noisy too, so its first eight are timed again to find its best.
    names = {x: f"#{ranking.index(x) + 1}" for x in (*chosen, *ranking[:8])}
    seconds = race({name: runner(matmul, arguments, *x) for x, name in names.items()}, rounds=101)
    ours = [seconds[names[x]] for x in chosen]
    least = min(seconds[names[x]] for x in ranking[:8])
    race.report(f"seconds of the exhaustive search of {len(ranking)} candidates", whole)
    race.report("longest search / exhaustive search", max(taken) / whole, at_most=0.2)
    race.report("median choice / exhaustive best", statistics.median(ours) / least, at_most=1.05)
    race.report("slowest choice / exhaustive best", max(ours) / least, at_most=1.05)
    race.report("slowest choice / fastest choice", max(ours) / min(ours), at_most=1.05)


@pytest.mark.parametrize("size", [4, 24, SIZE])
def test_tuned_beside_untuned(race, matmul, size):
    a, b = square(size).values()
    ol.tune(matmul, a, b, budget=2)
    untuned = matmul.using()
    contenders = {"tuned": lambda: matmul(a, b), "untuned": lambda: untuned(a, b)}
    seconds = race(contenders, rounds=51, calls=max(1, 4000 // size**2))
    race.report("tuned / untuned", seconds["tuned"] / seconds["untuned"], at_most=1.05)


def test_a_lookup_beside_a_call_without_records(race, monkeypatch, tmp_path):
    """One handle, with and without 100 records that all name the untuned choice."""
    op = ol.load(EXAMPLES / "custom_op/rms_norm.cc").rms_norm
    x, weight, variant = (
        np.ones((1, 8), "f"),
        np.ones(8, "f"),
        f"default@{_native.cpu_targets()[0]}",
    )
    cap, lines = ol.get_num_threads(), []
    for rows, columns in np.ndindex(10, 10):
        tensors = np.empty((1 << rows, 1 << columns), "f"), np.empty(1 << columns, "f")
        key = inputs.key_of(op, inputs.copy_arguments(op, tensors, {}), cap)
        lines.append(_native.format_record(key, variant, {}, cap, "1.00x"))
    records.save(lines)

    def timed(handle, file, reason):
        monkeypatch.setenv("OARLOCK_TUNING", str(tmp_path / file))
        assert reason in handle.explain(x, weight).reason
        return min(timeit.repeat(lambda: handle(x, weight), number=1000, repeat=3)) / 1000

    contenders = {
        "recorded": lambda: timed(op, "tuning.txt", "tuned"),
        "unrecorded": lambda: timed(op, "none.txt", "no record"),
        "pinned": functools.partial(timed, op.using(), "none.txt", "using"),
    }
    seconds = {name: x * 1e9 for name, x in race(contenders, rounds=201, self_timed=True).items()}
    race.report("ns for a lookup", seconds["recorded"] - seconds["unrecorded"], at_most=50)
    race.report("ns for an op without records", seconds["unrecorded"] - seconds["pinned"])
