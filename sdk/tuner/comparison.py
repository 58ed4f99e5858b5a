"""`oarlock bench`: every variant beside the reference, and the machine's bandwidth."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock.checker.arrays import Arguments, flatten, name_of
from oarlock.checker.judging import oracle
from oarlock.checker.references import domain_of, find_reference
from oarlock.op_registry import _native, cuda, introspection
from oarlock.op_registry.op import Op
from oarlock.op_registry.text import count, duration, table
from oarlock.progress import Progress
from oarlock.tuner import inputs
from oarlock.tuner.candidates import Candidate, applicable, chosen_by, untuned
from oarlock.tuner.measuring import timing_worker
from oarlock.tuner.measuring.runner import Runner, checked_budget
from oarlock.tuner.result import Trial
from oarlock.tuner.search.samples import SampleLog

BUDGET_SECONDS = 2.0
TUNED = "tuned"

_ALTERNATIONS, _ROUNDS = 5, 5
# Longer than BLAS's threads spin after the reference's last call.
_PAUSE_SECONDS = 0.1
# Each of the two arrays that are copied: well above a core's share of any cache.
_COPY_BYTES = 128 << 20


@dataclass(frozen=True)
class Comparison:
    """The timings of one call."""

    op: str
    call: str
    device: str
    bytes: int
    """What a call must read and write at the least: each input and each output once."""
    trials: dict[str, Trial]
    """By variant, each with its default knobs; then TUNED, if the call has a record."""
    reference_seconds: float | None
    notes: list[str]
    framework: str = "numpy"
    """The reference's."""

    def seconds(self) -> dict[str, float]:
        """The time of each contender that is right, with the reference last."""
        times = {name: x.seconds for name, x in self.trials.items() if x.status == "ok"}
        return times | ({self.framework: self.reference_seconds} if self.reference_seconds else {})

    def to_json(self) -> dict[str, Any]:
        """This call's part of what `oarlock bench --json` prints."""
        rates = {name: self.bytes / seconds / 1e9 for name, seconds in self.seconds().items()}
        variants = [
            {"name": name, **trial.to_json(), "gb_per_second": rates.get(name)}
            for name, trial in self.trials.items()
        ]
        return {**{k: v for k, v in vars(self).items() if k != "trials"}, "variants": variants}

    def rows(self, bandwidth: float) -> list[list[str]]:
        """The table, under its header."""
        rows = [["variant", "time", f"vs {self.framework}", "GB/s", "of bandwidth", ""]]
        times = self.seconds()
        for name in dict.fromkeys([*self.trials, *times]):
            trial = self.trials.get(name)
            if trial and name not in times:
                rows.append([name, "-", "-", "-", "-", f"{trial.status}: {trial.message}"])
                continue
            rate = self.bytes / times[name]
            peer = self.reference_seconds
            ratio = f"{peer / times[name]:.2f}x" if peer else "-"
            choice = f"{trial.label} on {count(trial.threads, 'thread')}" if trial else ""
            figures = duration(times[name]), ratio, f"{rate / 1e9:.3g}", f"{rate / bandwidth:.0%}"
            rows.append([name, *figures, choice if name == TUNED else ""])
        return rows

    def text(self, bandwidth: float) -> str:
        """The title, the table and the notes."""
        notes = (f"note: {note}" for note in self.notes)
        return "\n".join([f"{self.op}({self.call})", table(self.rows(bandwidth)), *notes])


def compare(
    op: Op, arguments: Arguments, budget: float, progress: Progress = lambda *_: None
) -> Comparison:
    """Verifies each variant, then times them and the reference alternately, within the budget."""
    budget = checked_budget("bench", budget)
    with Runner(op, arguments, find_reference(op), budget) as runner:
        contenders, log = _contenders(op, arguments), SampleLog(runner)
        for candidate in contenders.values():
            with log.trying(candidate):
                runner.verify(candidate)
        if runner.is_busy(inputs.thread_cap(op)):
            runner.notes.append("other programs are using the CPUs, so these times may be too long")
        deadline = runner.now() + budget

        def up_to(most: int) -> Iterator[int]:
            return itertools.takewhile(lambda i: not i or runner.now() < deadline, range(most))

        reference, changed = [], timing_worker.changed_by(op)
        for done in up_to(_ALTERNATIONS):
            progress(op.name, done / _ALTERNATIONS)
            time.sleep(_PAUSE_SECONDS)
            for _ in up_to(_ROUNDS):
                log.time_round(log.samples)
            if runner.reference:
                function = oracle.on_arrays(runner.reference)
                with np.errstate(all="ignore"):
                    reference += [
                        timing_worker.time_calls(function, arguments, changed)
                        for _ in up_to(_ROUNDS)
                    ]
    return Comparison(
        op=op.name,
        call=inputs.describe(arguments),
        device=inputs.device_of(op),
        bytes=_traffic(op, arguments),
        trials={name: log.trial(x) for name, x in contenders.items()},
        reference_seconds=min(reference, default=None),
        notes=runner.notes,
        framework=domain_of(runner.reference).framework,
    )


def _contenders(op: Op, arguments: Arguments) -> dict[str, Candidate]:
    cap = inputs.thread_cap(op)
    found = {x.label: chosen_by(op.using(x.label), arguments) for x in applicable(op, arguments)}
    if (choice := chosen_by(op, arguments)) != untuned(op, arguments, cap):
        found[TUNED] = choice
    return found


def _traffic(op: Op, arguments: Arguments) -> int:
    changed = timing_worker.changed_by(op)
    total = sum(x.nbytes * (1 + (name_of(k) in changed)) for k, x in flatten(arguments).items())
    specs = introspection.infer(op, arguments)
    for param in introspection.schema_of(op).outputs:
        if specs[param.name] is not None and not param.saved:
            items = specs[param.name] if param.is_list else [specs[param.name]]
            total += sum(math.prod(shape) * dtype.itemsize for shape, dtype in items)
    return total


def bandwidth_for(op: Op | None) -> float:
    """Bytes a second where the op runs: a card's peak, or what this CPU's threads can copy."""
    card = introspection.card_of(op) if op else None
    if card is None:
        return measure_bandwidth(_native.get_num_threads())
    return cuda.cards()[card].bytes_per_second


def measure_bandwidth(threads: int) -> float:
    """Bytes read and written a second by that many threads copying memory: the best of five."""
    source = np.ones(_COPY_BYTES, np.uint8)
    pieces = np.array_split(source.copy(), threads), np.array_split(source, threads)
    best = math.inf
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(np.copyto, *pieces))
            best = min(best, time.perf_counter() - start)
    return 2 * _COPY_BYTES / best
