"""What the benchmarks share. Every target is a ratio to a peer that ran in the same race."""

import statistics
import time

import pytest

_RATIOS = []


class Race:
    """Times contenders in turns, so that a slow spell of the machine hits all of them alike."""

    def __init__(self, benchmark, title):
        self._benchmark = benchmark
        self._title = title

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
        _RATIOS.append(f"{self._title}: {times}")
        return medians

    def report(self, what, value, *, at_most=None, at_least=None):
        """Records a figure beside its target. A miss is shown; it doesn't fail the run."""
        self._benchmark.extra_info[what] = value
        line = f"    {what}: {value:.3g}"
        if at_most is not None:
            line += f" (target at most {at_most}: {'met' if value <= at_most else 'MISSED'})"
        if at_least is not None:
            line += f" (target at least {at_least}: {'met' if value >= at_least else 'MISSED'})"
        _RATIOS.append(line)


def _duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 1e-9:.3g} ns"


@pytest.fixture
def race(benchmark, request):
    return Race(benchmark, request.node.name)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    if _RATIOS:
        terminalreporter.section("beside the peers")
        terminalreporter.write_line("\n".join(_RATIOS))
