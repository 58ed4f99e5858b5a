"""The tuner beside KernelTuner's C back end, on one kernel, one space of macros and one budget."""

import math
import statistics
import time
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from oarlock.builder import toolchain
from oarlock.op_registry import _native

kernel_tuner = pytest.importorskip("kernel_tuner")

HERE = Path(__file__).parent
SIZE, BUDGET, REPEATS = 384, 8, 3
SPACE = {
    "ROWS": [2, 1, 4, 6, 8, 12],
    "VECTORS": [1, 2, 3, 4],
    "BLOCK_K": [16, 48, 128, 384],
    "BLOCK_M": [24, 96, 384],
}
# Its default strategy, brute force, takes no time limit.
STRATEGIES = ("random_sample", "genetic_algorithm", "bayes_opt")
TARGET = _native.cpu_targets()[0]


@pytest.fixture(autouse=True)
def _one_thread():
    """The kernel has no other, and thread counts are no part of the peer's space."""
    before = ol.get_num_threads()
    ol.set_num_threads(1)
    yield
    ol.set_num_threads(before)


def load():
    return ol.load(HERE / "blocked_matmul.cc", knobs=SPACE, targets=TARGET).matmul


def peers_choice(strategy, a, b, seconds):
    """With its default of a verified call and seven timed ones, and the same compiler flags."""
    flags = [*toolchain.BASE_FLAGS, *toolchain.TARGET_FLAGS[toolchain.MACHINE, TARGET]]
    flags.remove("-fvisibility=hidden")
    results, _ = kernel_tuner.tune_kernel(
        "matmul",
        (HERE / "peers/blocked_matmul_kernel_tuner.cc").read_text(),
        SIZE,
        [a, b, np.zeros_like(a), np.int32(SIZE)],
        SPACE,
        lang="C",
        compiler_options=[*flags, f"-I{HERE / 'peers'}"],
        answer=[None, None, np.einsum("mk,kn", a, b), None],
        atol=1e-2,
        strategy=strategy,
        strategy_options={"time_limit": seconds, "max_fevals": math.prod(map(len, SPACE.values()))},
        quiet=True,
    )
    timed = [x for x in results if isinstance(x.get("time"), float | np.floating)]
    best = min(timed, key=lambda x: x["time"])
    return {name: int(best[name]) for name in SPACE}, len(timed)


@pytest.mark.filterwarnings("ignore:.*block_size_names", "ignore:.*thread block dimensions")
def test_its_choice_beside_kernel_tuners(race, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The peer compiles there.
    a, b = np.random.default_rng(0).standard_normal((2, SIZE, SIZE), np.float32)
    runs = {name: [] for name in ("oarlock", *STRATEGIES)}
    taken = []
    for repeat in range(REPEATS):
        monkeypatch.setenv("OARLOCK_CACHE", str(tmp_path / f"cache{repeat}"))
        monkeypatch.setenv("OARLOCK_TUNING", str(tmp_path / f"tuning{repeat}.txt"))
        start = time.perf_counter()
        result = ol.tune(load(), a, b, budget=BUDGET, reference=lambda a, b: a @ b)
        taken.append(time.perf_counter() - start)
        runs["oarlock"].append((result.best.knobs, len(result.trials)))
        # The peer gets all the time that ours took, with the load and every build.
        for strategy in STRATEGIES:
            runs[strategy].append(peers_choice(strategy, a, b, taken[-1]))

    def label(knobs):
        return "x".join(str(knobs[name]) for name in SPACE)

    op, c = load(), np.empty_like(a)
    choices = {label(x): op.using("default", **x) for each in runs.values() for x, _ in each}
    seconds = race({name: lambda x=x: x(a, b, out=c) for name, x in choices.items()}, rounds=101)
    medians = {
        name: statistics.median(seconds[label(knobs)] for knobs, _ in each)
        for name, each in runs.items()
    }
    race.report("seconds for each search", statistics.median(taken))
    for name, each in runs.items():
        race.report(f"combinations tried by {name}", statistics.median(n for _, n in each))
    for name in STRATEGIES:
        race.report(f"our choice / {name}'s", medians["oarlock"] / medians[name], at_most=1.0)
