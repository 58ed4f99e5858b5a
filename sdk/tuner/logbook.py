"""The samples and failures of the candidates that have been tried."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from oarlock.tuner.candidates import Candidate
from oarlock.tuner.result import Trial
from oarlock.tuner.verdicts import Failed

Round = dict[Candidate, float]


class Tester(Protocol):
    """See `rig.Rig`. Tests of the statistics stand a simulated machine in for it."""

    def now(self) -> float: ...
    def is_crowded(self, threads: int) -> bool: ...
    def verify(self, candidate: Candidate) -> None: ...
    def vet(self, candidate: Candidate) -> None: ...
    def sample(self, candidate: Candidate, hopeless: float = ...) -> float: ...


def typical(samples: Sequence[float]) -> float:
    """The lower quartile. Noise only adds time, and the very fastest sample is partly luck."""
    return sorted(samples)[len(samples) // 4]


class Logbook:
    """A candidate that fails once is never tried again."""

    def __init__(self, rig: Tester) -> None:
        self.samples: dict[Candidate, list[float]] = {}
        """Of every candidate that was tried, in that order."""
        self.failures: dict[Candidate, Failed] = {}
        self._rig = rig
        self._rng = random.Random(0)

    @contextlib.contextmanager
    def trying(self, candidate: Candidate) -> Iterator[list[float]]:
        """Gives the candidate's samples, and takes note if it fails."""
        try:
            yield self.samples.setdefault(candidate, [])
        except Failed as failure:
            self.failures[candidate] = failure

    def sound(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Those that have not failed."""
        return [x for x in candidates if x not in self.failures]

    def time_round(self, candidates: Iterable[Candidate]) -> Round:
        """A sample of each, in a new order, so that no slow spell keeps hitting the same one."""
        times, order = {}, self.sound(candidates)
        for candidate in self._rng.sample(order, len(order)):
            with self.trying(candidate) as samples:
                times[candidate] = self._rig.sample(candidate)
                samples.append(times[candidate])
        return times

    def trial(self, candidate: Candidate) -> Trial:
        """What was seen of a candidate."""
        samples, failure = self.samples[candidate], self.failures.get(candidate)
        return Trial(
            candidate.variant,
            dict(candidate.knobs),
            candidate.threads,
            math.inf if failure else min(samples),
            failure.status if failure else "ok",
            len(samples),
            failure.message if failure else "",
        )
