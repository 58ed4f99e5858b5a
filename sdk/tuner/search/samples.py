"""The samples and failures of the candidates that have been tried."""

from __future__ import annotations

import bisect
import contextlib
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from oarlock.tuner.candidates import Candidate
from oarlock.tuner.measuring.runner import Runner
from oarlock.tuner.measuring.verdicts import Failed
from oarlock.tuner.result import TIE, Trial

Round = dict[Candidate, float]

# Luck doesn't make a sample this much faster than another candidate's fastest.
_BEYOND_LUCK = 1.3
_MANY = 10


def typical(samples: Sequence[float]) -> float:
    """The lower quartile. Noise only adds time, and the very fastest sample is partly luck."""
    return sorted(samples)[len(samples) // 4]


class SampleLog:
    """A candidate that fails once is never tried again."""

    def __init__(self, runner: Runner) -> None:
        self.samples: dict[Candidate, list[float]] = {}
        """Of every candidate that was tried, in that order."""
        self.failures: dict[Candidate, Failed] = {}
        self.is_busy = False
        """Whether other programs use the cores. Threads then get one each only by rare luck."""
        self._rounds: list[Round] = []
        self._runner = runner
        self._rng = random.Random(0)

    @contextlib.contextmanager
    def trying(self, candidate: Candidate) -> Iterator[list[float]]:
        """Gives the candidate's samples, and takes note if it fails."""
        try:
            yield self.samples.setdefault(candidate, [])
        except Failed as failure:
            self.failures[candidate] = failure

    def passing(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Those that have not failed."""
        return [x for x in candidates if x not in self.failures]

    def time_round(self, candidates: Iterable[Candidate]) -> Round:
        """A sample of each, in a new order, so that no slow spell keeps hitting the same one."""
        times, order = {}, self.passing(candidates)
        for candidate in self._rng.sample(order, len(order)):
            with self.trying(candidate) as samples:
                times[candidate] = self._runner.sample(candidate)
                samples.append(times[candidate])
        self._rounds.append(times)
        return times

    def seconds(self, candidate: Candidate) -> float:
        """The fastest sample, since noise only adds time; of many, the next, since one is luck.

        For threads on a busy machine it is the median, since any number may be luck.
        """
        samples = self.samples[candidate]
        if self._may_be_lucky(candidate):
            return statistics.median_high(samples)
        return sorted(samples)[len(samples) >= _MANY]

    def _may_be_lucky(self, candidate: Candidate) -> bool:
        return self.is_busy and candidate.threads > 1

    def ahead_of(self, leader: Candidate, least_wins: int = 5) -> list[Candidate]:
        """Those that seem faster, by their times or in most shared rounds. The fastest first."""
        wins: dict[Candidate, list[bool]] = defaultdict(list)
        for times in self._rounds:
            for other in times if leader in times else ():
                wins[other].append(TIE * times[other] < times[leader])
        seconds, fastest = self.seconds(leader), min(self.samples[leader])
        ahead = [
            x
            for x in self.passing(self.samples)
            if TIE * self.seconds(x) < seconds
            or (_BEYOND_LUCK * min(self.samples[x]) < fastest and not self._may_be_lucky(x))
            or sum(wins[x]) >= max(0.75 * len(wins[x]), least_wins)
        ]
        return sorted(ahead, key=self.seconds)

    def doubts(self, leader: Candidate, prior: int = 1) -> dict[Candidate, float]:
        """For each other candidate, the chance that noise alone makes all its samples look so slow.

        The noise is how far all repeated samples were from their candidate's fastest. `prior` adds
        that many quiet samples, and as many that were hit as hard as can be.
        """
        fastest = {x: min(self.samples[x]) for x in self.passing(self.samples)}
        slowdowns = sorted(s / fastest[x] for x in fastest for s in sorted(self.samples[x])[1:])
        to_win = self.seconds(leader) / TIE

        def chance(x: Candidate) -> float:
            hit = len(slowdowns) - bisect.bisect_left(slowdowns, fastest[x] / to_win)
            return ((hit + prior) / max(len(slowdowns) + 2 * prior, 1)) ** len(self.samples[x])

        return {x: chance(x) for x in fastest if x != leader}

    def trial(self, candidate: Candidate) -> Trial:
        """What was seen of a candidate."""
        samples, failure = self.samples[candidate], self.failures.get(candidate)
        return Trial(
            candidate.variant,
            dict(candidate.knobs),
            candidate.threads,
            math.inf if failure else self.seconds(candidate),
            failure.status if failure else "ok",
            len(samples),
            failure.message if failure else "",
        )
