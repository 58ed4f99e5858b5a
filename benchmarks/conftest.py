"""What the benchmarks share. Every target is a ratio to a peer that ran in the same race."""

import contextlib
import os
import statistics
import threading
import time

import numpy as np
import pytest

import oarlock as ol

_RATIOS = []

# The built-ins whose geometric mean is the headline, and each one's speeds over PyTorch's.
_CORE_OPS = "add matmul relu tanh gelu softmax layer_norm rms_norm sum transpose".split()  # noqa: SIM905
_SPEEDS = {}


class Race:
    """Times contenders in turns, so that a slow spell of the machine hits all of them alike."""

    def __init__(self, benchmark, test):
        self._benchmark = benchmark
        self._test = test

    def _note(self, line):
        """For the summary, and for the report of `make test-gpu`."""
        _RATIOS.append(line)
        self._test.user_properties.append(("figure", line))

    def __call__(self, contenders, *, rounds=15, calls=1, pause=0.0, self_timed=False):
        """Gives each contender's median seconds for a call. The first contender is ours.

        `pause` lets one contender's idle threads stop spinning before the next is timed. With
        `self_timed`, a contender returns its own seconds, as one that starts a process must.
        """
        samples = {name: [] for name in contenders}

        def one_round():
            for name, function in contenders.items():
                time.sleep(pause)
                if self_timed:
                    samples[name].append(function())
                    continue
                function()  # brings its data into the cache, and wakes its threads
                start = time.perf_counter()
                for _ in range(calls):
                    function()
                samples[name].append((time.perf_counter() - start) / calls)

        self._benchmark.pedantic(one_round, rounds=rounds)
        medians = {name: statistics.median(seconds) for name, seconds in samples.items()}
        self._benchmark.extra_info["seconds"] = medians
        times = ", ".join(f"{name} {_duration(seconds)}" for name, seconds in medians.items())
        self._note(f"{self._test.name}: {times}")
        return medians

    def report(self, what, value, *, at_most=None, at_least=None):
        """Records a figure beside its target. A miss is shown; it doesn't fail the run."""
        self._benchmark.extra_info[what] = value
        line = f"    {what}: {value:.3g}"
        if at_most is not None:
            line += f" (target at most {at_most}: {'met' if value <= at_most else 'MISSED'})"
        if at_least is not None:
            line += f" (target at least {at_least}: {'met' if value >= at_least else 'MISSED'})"
        self._note(line)


def _duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 1e-9:.3g} ns"


@pytest.fixture
def race(benchmark, request):
    return Race(benchmark, request.node)


def _steady(function):
    """The median seconds of a call, in the second half of 8 ms: the first finds cold caches."""
    seconds, end = [], time.perf_counter() + 8e-3
    while (start := time.perf_counter()) < end or len(seconds) < 2:
        function()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[len(seconds) // 2 :])


@contextlib.contextmanager
def _workers_apart():
    """Keeps the other threads off this one's CPU, where PyTorch's would spin for a time slice."""
    cpus, caller = sorted(os.sched_getaffinity(0)), threading.get_native_id()

    def pin(own, others):
        for thread in map(int, os.listdir("/proc/self/task")):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread, own if thread == caller else others)

    pin(cpus[:1], cpus[1:] or cpus)
    try:
        yield
    finally:
        pin(cpus, cpus)


@pytest.fixture(params=[1, 2], ids=["1 thread", "2 threads"])
def beside_torch(request, race):
    """`beside_torch(op, ours, theirs)` races two calls, and gives our speed over PyTorch's."""
    torch = pytest.importorskip("torch")
    threads, before = request.param, (ol.get_num_threads(), torch.get_num_threads())

    def run(op, ours, theirs, rounds=7):
        np.testing.assert_allclose(ours(), theirs(), rtol=1e-3, atol=1e-2)
        contenders = {"oarlock": lambda: _steady(ours), "torch": lambda: _steady(theirs)}
        pause = 0.02 if threads > 1 else 0
        with _workers_apart():
            seconds = race(contenders, rounds=rounds, pause=pause, self_timed=True)
        speed = seconds["torch"] / seconds["oarlock"]
        race.report("speed over torch's", speed, at_least=0.9)
        _SPEEDS.setdefault(op, {}).setdefault(threads, []).append(speed)
        return speed

    ol.set_num_threads(threads)
    torch.set_num_threads(threads)
    yield run
    ol.set_num_threads(before[0])
    torch.set_num_threads(before[1])


def _speed_summary():
    """A line for each built-in, and one in which each core op weighs the same."""
    mean = statistics.geometric_mean
    cases = {op: [x for xs in speeds.values() for x in xs] for op, speeds in _SPEEDS.items()}
    for op, speeds in _SPEEDS.items():
        means = ", ".join(f"{mean(xs):.2f} on {threads}" for threads, xs in sorted(speeds.items()))
        yield f"{op}, speed over torch's by threads: {means}; worst case {min(cases[op]):.2f}"
    if core := [cases[op] for op in _CORE_OPS if op in cases]:
        overall, worst = mean(map(mean, core)), min(map(min, core))
        yield (
            f"geometric mean over {len(core)} of the {len(_CORE_OPS)} core ops: {overall:.2f}, "
            f"worst case {worst:.2f} (targets 1.2 and 0.9: "
            f"{'met' if overall >= 1.2 and worst >= 0.9 else 'MISSED'})"
        )


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    if _RATIOS:
        terminalreporter.section("beside the peers")
        terminalreporter.write_line("\n".join([*_RATIOS, *_speed_summary()]))


@pytest.fixture
def workers_apart():
    """For a race of its own with PyTorch. The pool's size is restored afterwards."""
    before = ol.get_num_threads()
    yield _workers_apart
    ol.set_num_threads(before)
