"""The order in which candidates get their first look, for when the budget won't reach them all.

The logarithm of a candidate's time is modelled as a sum of effects: of its variant, its target,
each knob value and so on. Bayesian linear regression keeps an estimate and its uncertainty for
every candidate, and the next one tried is the one that could most plausibly be the fastest.
A candidate that must be built first has to promise more, and is built in a batch with others. Few
of those can be tried, so their knobs also get a smooth trend, which speaks for values never tried.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from oarlock.tuner.candidates import Candidate

Mask = NDArray[np.bool_]

# What the effects leave unexplained, the machine's noise included, as a standard deviation.
_RESIDUAL = 0.1
# How many standard deviations of optimism an estimate gets.
_OPTIMISM = 1.5
# A failure counts as this much slower than was expected, which steers away from its relatives.
_FAILURE = 0.4
# A build takes as long as hundreds of samples, so it must promise this much more.
_BUILD = 0.1
# One for another target than the untuned choice's must promise more still: that targets run alike
# with the defaults says little about a wider tile.
_BUILD_ELSEWHERE = 0.5
# The priors of a trend's terms: in one knob, in its square, and in the product of two knobs.
_SLOPE, _CURVE, _PRODUCT = 0.3, 0.2, 0.15
# Beside a trend, this share of the prior is left to each value's own effects.
_BESIDE_TREND = 0.4
# What puts a candidate behind all others.
_LAST = 1e3


def _effects(candidate: Candidate, knob_share: float) -> Iterator[tuple[Hashable, float]]:
    """Each effect on the candidate, with the standard deviation of its prior."""
    name, target, knobs, threads = candidate
    yield "all", 1.0
    yield ("variant", name), 0.8
    yield ("target", target), 0.4
    yield ("threads", threads), 0.4
    yield ("variant on target", name, target), 0.2
    yield ("variant on threads", name, threads), 0.1
    for knob in knobs:
        yield ("knob", knob), 0.2 * knob_share
        yield ("knob of variant", name, knob), 0.1 * knob_share
        yield ("knob on threads", threads, knob), 0.05 * knob_share


def _trends(candidates: Sequence[Candidate]) -> Iterator[dict[Hashable, tuple[float, float]]]:
    """For each candidate, the terms of a quadratic in its knobs: each one's value and prior.

    A knob counts by its rank among its values, from -1 to 1, since sizes tend to grow by factors.
    """
    ranks: dict[tuple[str, int], float] = {}
    knobs = sorted({knob for candidate in candidates for knob in candidate.knobs})
    for _, group in itertools.groupby(knobs, key=lambda knob: knob[0]):
        if len(values := list(group)) > 1:
            ranks.update(zip(values, np.linspace(-1, 1, len(values)).tolist(), strict=True))
    for candidate in candidates:
        own = [(knob[0], ranks[knob]) for knob in candidate.knobs if knob in ranks]
        terms: dict[Hashable, tuple[float, float]] = {}
        for (a, x), (b, y) in itertools.combinations_with_replacement(own, 2):
            terms["slope", candidate.name, a] = x, _SLOPE
            terms["product", candidate.name, a, b] = x * y, _CURVE if a == b else _PRODUCT
        yield terms


def _code(candidate: Candidate) -> list[Hashable]:
    """What a hang may be blamed on."""
    return [candidate.name, *((candidate.name, knob) for knob in candidate.knobs)]


class CostModel:
    """Proposes each candidate once. Ties go to the earlier one."""

    def __init__(
        self, candidates: Sequence[Candidate], key_of: Callable[[Candidate], str] = lambda _: ""
    ) -> None:
        """The first candidate is the untuned choice. Those with the same key share a build."""
        self._candidates = candidates
        self._index = {candidate: i for i, candidate in enumerate(candidates)}
        keys = list(map(key_of, candidates))
        self._keys = np.unique(keys, return_inverse=True)[1]
        self._combinations = np.array([key.partition("+")[2] for key in keys])
        self._unbuilt = np.zeros(len(candidates), bool)
        is_elsewhere = [x.target != candidates[0].target for x in candidates]
        self._build_cost = np.where(is_elsewhere, _BUILD_ELSEWHERE, _BUILD)
        has_trend = any("+" in key for key in keys)
        share = _BESIDE_TREND if has_trend else 1
        rows = [
            {effect: (1.0, spread) for effect, spread in _effects(x, share)} for x in candidates
        ]
        if has_trend:
            rows = [row | terms for row, terms in zip(rows, _trends(candidates), strict=True)]
        columns: dict[Hashable, int] = {}
        self._columns = [[columns.setdefault(x, len(columns)) for x in row] for row in rows]
        self._weights = [np.array([weight for weight, _ in row.values()]) for row in rows]
        # The covariance of each candidate's time with each effect.
        self._covariance = np.zeros((len(rows), len(columns)))
        self._variance = np.zeros(len(rows))
        for i, row in enumerate(rows):
            self._covariance[i, self._columns[i]] = [x * spread**2 for x, spread in row.values()]
            self._variance[i] = sum((x * spread) ** 2 for x, spread in row.values())
        self._mean = np.zeros(len(rows))
        self._tried = np.zeros(len(rows), bool)
        self._suspect = np.zeros(len(rows), bool)
        self._unit = 0.0
        self._hung: list[Candidate] = []
        self._returned: set[Hashable] = set()

    def propose(self, suspects_too: bool, unbuilt_too: bool = True) -> Candidate | None:
        """An untried candidate. Those that will probably hang come last, or not at all."""
        closed = self._tried if suspects_too else self._tried | self._suspect
        best = self._most_hopeful(closed if unbuilt_too else closed | self._unbuilt)
        return None if best is None else self._candidates[best]

    def _most_hopeful(self, closed: Mask) -> int | None:
        hope = self._mean - _OPTIMISM * np.sqrt(np.maximum(self._variance, 0))
        hope += self._build_cost * self._unbuilt + _LAST * self._suspect
        best = int(np.argmin(np.where(closed, np.inf, hope)))
        return None if closed[best] else best

    def note_unbuilt(self, is_ready: Callable[[Candidate], bool]) -> None:
        """Asks about one candidate of each build."""
        firsts = np.unique(self._keys, return_index=True)[1]
        self._unbuilt = np.array([not is_ready(self._candidates[i]) for i in firsts])[self._keys]

    def batch(self, first: Candidate, count: int) -> list[Candidate]:
        """It and others to build beside it. Each is chosen as if those before had run as expected,
        which spreads the batch over what is still unknown. A combination is built for a second
        target only if no other is left."""
        kept = self._variance.copy(), self._covariance.copy()
        closed, chosen = self._tried | self._suspect | ~self._unbuilt, [self._index[first]]
        while len(chosen) < count:
            self._update(chosen[-1], 0)
            closed |= self._keys == self._keys[chosen[-1]]
            barred = closed | np.isin(self._combinations, self._combinations[chosen])
            if (best := self._most_hopeful(closed if barred.all() else barred)) is None:
                break
            chosen.append(best)
        self._variance, self._covariance = kept
        return [self._candidates[i] for i in chosen]

    def drop_build(self, candidate: Candidate) -> None:
        """Proposes none that shares its build."""
        self._tried |= self._keys == self._keys[self._index[candidate]]

    def learn(self, candidate: Candidate, seconds: float | None, hung: bool = False) -> None:
        """Takes in a trial; `seconds` is None for one that failed."""
        i = self._index[candidate]
        self._tried[i] = True
        if seconds is None:
            surprise = _FAILURE
        else:
            self._unit = self._unit or seconds
            surprise = math.log(seconds / self._unit) - self._mean[i]
        self._update(i, surprise)

        cleared = set() if hung else set(_code(candidate)) - self._returned
        self._returned |= cleared
        self._hung += [candidate] * hung
        if self._hung and (hung or cleared):
            self._find_suspects()

    def _update(self, i: int, surprise: float) -> None:
        # No matrix product here: BLAS's threads would spin on, beside the next timing.
        shared = (self._covariance[:, self._columns[i]] * self._weights[i]).sum(axis=1)
        gain = shared / (shared[i] + _RESIDUAL**2)
        self._mean += gain * surprise
        self._variance -= gain * shared
        self._covariance -= np.outer(gain, self._covariance[i])

    def _find_suspects(self) -> None:
        """Those with the very code that hung, or with a part that hung twice and never returned."""
        hangs = Counter(part for candidate in self._hung for part in _code(candidate))
        blamed = {part for part, count in hangs.items() if count > 1} - self._returned
        same = {(candidate.name, candidate.knobs) for candidate in self._hung}
        self._suspect[:] = [
            (x.name, x.knobs) in same or not blamed.isdisjoint(_code(x)) for x in self._candidates
        ]
