"""The order in which candidates get their first look, for when the budget won't reach them all.

The logarithm of a candidate's time is modelled as a sum of effects: of its variant, its target,
each knob value and so on. Bayesian linear regression keeps an estimate and its uncertainty for
every candidate, and the next one tried is the one that could most plausibly be the fastest.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from oarlock.tuner.candidates import Candidate

# What the effects leave unexplained, the machine's noise included, as a standard deviation.
_RESIDUAL = 0.1
# How many standard deviations of optimism an estimate gets.
_OPTIMISM = 1.5
# A failure counts as this much slower than was expected, which steers away from its relatives.
_FAILURE = 0.4
# What puts a candidate behind all others.
_LAST = 1e3


def _effects(candidate: Candidate) -> Iterator[tuple[Hashable, float]]:
    """Each effect on the candidate, with the standard deviation of its prior."""
    name, target, knobs, threads = candidate
    yield "all", 1.0
    yield ("variant", name), 0.8
    yield ("target", target), 0.4
    yield ("threads", threads), 0.4
    yield ("variant on target", name, target), 0.2
    yield ("variant on threads", name, threads), 0.1
    for knob in knobs:
        yield ("knob", knob), 0.2
        yield ("knob of variant", name, knob), 0.1
        yield ("knob on threads", threads, knob), 0.05


def _code(candidate: Candidate) -> list[Hashable]:
    """What a hang may be blamed on."""
    return [candidate.name, *((candidate.name, knob) for knob in candidate.knobs)]


class CostModel:
    """Proposes each candidate once. Ties go to the earlier one."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        self._candidates = candidates
        self._index = {candidate: i for i, candidate in enumerate(candidates)}
        columns: dict[Hashable, int] = {}
        rows = [
            {columns.setdefault(effect, len(columns)): spread**2 for effect, spread in _effects(x)}
            for x in candidates
        ]
        self._columns = [list(row) for row in rows]
        # The covariance of each candidate's time with each effect.
        self._covariance = np.zeros((len(rows), len(columns)))
        for i, row in enumerate(rows):
            self._covariance[i, list(row)] = list(row.values())
        self._variance = self._covariance.sum(axis=1)
        self._mean = np.zeros(len(rows))
        self._tried = np.zeros(len(rows), bool)
        self._suspect = np.zeros(len(rows), bool)
        self._unit = 0.0
        self._hung: list[Candidate] = []
        self._returned: set[Hashable] = set()

    def propose(self, suspects_too: bool) -> Candidate | None:
        """An untried candidate. Those that will probably hang come last, or not at all."""
        hope = self._mean - _OPTIMISM * np.sqrt(np.maximum(self._variance, 0))
        closed = self._tried if suspects_too else self._tried | self._suspect
        best = int(np.argmin(np.where(closed, np.inf, hope + _LAST * self._suspect)))
        return None if closed[best] else self._candidates[best]

    def learn(self, candidate: Candidate, seconds: float | None, hung: bool = False) -> None:
        """Takes in a trial; `seconds` is None for one that failed."""
        i = self._index[candidate]
        self._tried[i] = True
        if seconds is None:
            surprise = _FAILURE
        else:
            self._unit = self._unit or seconds
            surprise = math.log(seconds / self._unit) - self._mean[i]
        # No matrix product here: BLAS's threads would spin on, beside the next timing.
        shared = self._covariance[:, self._columns[i]].sum(axis=1)
        gain = shared / (shared[i] + _RESIDUAL**2)
        self._mean += gain * surprise
        self._variance -= gain * shared
        self._covariance -= np.outer(gain, self._covariance[i])

        cleared = set() if hung else set(_code(candidate)) - self._returned
        self._returned |= cleared
        self._hung += [candidate] * hung
        if self._hung and (hung or cleared):
            self._find_suspects()

    def _find_suspects(self) -> None:
        """Those with the very code that hung, or with a part that hung twice and never returned."""
        hangs = Counter(part for candidate in self._hung for part in _code(candidate))
        blamed = {part for part, count in hangs.items() if count > 1} - self._returned
        same = {(candidate.name, candidate.knobs) for candidate in self._hung}
        self._suspect[:] = [
            (x.name, x.knobs) in same or not blamed.isdisjoint(_code(x)) for x in self._candidates
        ]
