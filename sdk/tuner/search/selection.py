"""Selects the fastest correct candidate by a deadline, in four steps.

1. Screening verifies and times candidates once each, the most promising first. It pauses
   to build combinations of macro knobs, in batches, so that no compiler runs beside a timing.
2. Successive halving times the faster ones alternately, and drops half of them at each stage.
3. A review times again each loser that noise may have slowed, and each that seems faster than the
   leader. The race's choice is reviewed too, and is not settled while another seems faster.
4. A final race, on fresh samples, compares the winner with the default and its other simpler
   relatives. A simpler candidate is kept unless it loses by more than the noise.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from oarlock.tuner.candidates import Candidate
from oarlock.tuner.measuring.builds import Builds
from oarlock.tuner.measuring.runner import Runner
from oarlock.tuner.search.cost_model import CostModel
from oarlock.tuner.search.samples import Round, SampleLog, typical

SMALL_SPACE = 32
"""Screening gets more of the budget for up to this many candidates, so as to reach them all."""
# The shares of the budget after which screening ends, in a large and a small space, and then the
# other steps. The rest is for the review of the race's choice.
_SCREENED, _SCREENED_IF_SMALL = 0.55, 0.75
_HALVED, _REVIEWED, _RACED = 0.8, 0.85, 0.92
# Builds may take this share of the budget. The shares above are of what they leave.
_BUILT = 0.75
# The first batch has at least this many builds. Like those of the targets, they are not counted.
_FIRST_BATCH = 4
# While none is right, screening goes on to the deadline, and past it up to this many candidates.
_LEAST_TRIED = 8
# Once hangs have cost this share, candidates that will probably hang are left out.
_HANGS = 0.25
# Halving starts with at most this many, and with none this many times slower than the leader.
_MOST_HALVED, _HOPELESS = 64, 4.0
# A stage takes about this many samples, and at most this many of one candidate.
_STAGE_SAMPLES, _STAGE_ROUNDS = 128, 24
# A loser is timed again while noise explains it with this chance, in a large and a small space...
_DOUBT, _DOUBT_IF_SMALL = 0.05, 1e-4
# ...with so many others in a round, up to so many samples...
_MOST_REVIEWED, _MOST_SAMPLES = 16, 31
# ...unless it is this many times slower, in calls too long for one interruption to do that.
_LOST, _LONG_SECONDS = 10.0, 0.03
_MOST_RACES = 3
# The final race and its review may each take this long, so that a tiny budget decides a clear case.
_GRACE_SECONDS = 0.1
# Builds leave the race little time. Rather than waste them, it may overrun by this share of theirs
# to get the few rounds that show a wide gap.
_GRACE_FOR_BUILDS = 0.2
# A caller does the chunks of helpers that get no core, so load alone stays under this gap.
_BUSY_GAP, _BUSY_ROUNDS = 1.5, 5


class Proof(NamedTuple):
    """Being faster by `ratio` in `wins` of `rounds` paired samples, and in the fastest sample."""

    rounds: int
    wins: int
    ratio: float


# Between equals, a sign test passes each of the last three less than once in 125 times. The first
# is for wide gaps, which noise cannot fake and which are not worth more calls of a slow loser.
_PROOFS = (Proof(3, 3, 2.0), Proof(7, 7, 1.02), Proof(15, 13, 1.02), Proof(31, 23, 1.02))
# Noise that hits samples singly hides a gain from a sign test, but it cannot make a sample faster.
# Between equals, one has this many fastest samples of both less than once in 500 times.
_FASTEST_TO_WIN = 9
# When time runs out first.
_HASTY_PROOFS = (Proof(1, 1, 4.0), Proof(3, 3, 1.3))


class Choice(NamedTuple):
    """How a search ended."""

    best: Candidate | None
    settled: bool
    """False if the timings did not show it to be the fastest."""
    gain: float = 1.0
    """How many times as fast as the default it ran in the final race."""


class Search:
    """One search. The first candidate is the default; `incumbent` is what an earlier one chose."""

    def __init__(
        self,
        runner: Runner,
        candidates: Sequence[Candidate],
        seconds: float,
        incumbent: Candidate | None = None,
        progress: Callable[[float], None] = lambda _: None,
        builds: Builds | None = None,
    ) -> None:
        self.log = SampleLog(runner)
        self.notes: list[str] = []
        self._runner, self._candidates, self._progress = runner, candidates, progress
        self._default = candidates[0]
        self._first = [self._default, *({incumbent} & set(candidates[1:]))]
        self._start, self._seconds = runner.now(), seconds
        self._vetted: set[Candidate] = set()
        self._builds, self._build_allowance = builds, _BUILT * seconds
        self._built_seconds = 0.0
        self._batch_seconds = 0.0
        """How long a batch of builds is expected to take."""
        self.uncounted_seconds = 0.0
        """What the first batch took."""

    def run(self) -> Choice:
        """Ends as soon as there is an answer, which may be well before the deadline."""
        self._screen()
        ranking = self._halve()
        if self._default.threads > 1:
            self.log.is_busy = self._runner.is_busy(self._default.threads)
        races = 0
        while ranking := self.log.passing(ranking):
            leader = self._review(ranking[0], 1 if races else _REVIEWED)
            if not self._is_vetted(leader, at_any_time=leader != ranking[0]):
                # Out of time, unless it has failed.
                ranking = [x for x in ranking if x != leader]
                continue
            best, settled, gain = self._race(leader)
            if best is None or not self._is_vetted(best, at_any_time=True):
                continue
            races += 1
            leader = self._review(best, self._with_grace(1))
            if best in self.log.failures:
                continue
            if leader != best and races < _MOST_RACES and self._spent() < 1:
                ranking = [leader, *ranking]
                continue
            choice = self._with_all_threads(
                best, Choice(best, settled and self._is_settled(best), gain)
            )
            if choice.best not in self.log.failures:
                return choice
        return Choice(None, True)

    def _is_settled(self, best: Candidate) -> bool:
        """Whether none seems faster. The default has won no race, so none may be in doubt."""
        doubts = self.log.doubts(best, prior=0) if best == self._default else {}
        few = (doubts[x] for x in doubts if len(self.log.samples[x]) < _MOST_SAMPLES)
        return not self.log.ahead_of(best) and max(few, default=0) <= _DOUBT

    def _review(self, leader: Candidate, end: float) -> Candidate:
        """The one that seems fastest, once the doubts are gone or `end` of the budget is spent."""
        log = self.log
        risk = _DOUBT_IF_SMALL if len(self._candidates) <= SMALL_SPACE else _DOUBT
        while leader not in log.failures:
            left = (end - self._spent()) * self._seconds - 2 * log.seconds(leader)
            lost = max(_LOST * log.seconds(leader), _LONG_SECONDS)
            doubts = log.doubts(leader)
            doubted = sorted((x for x in doubts if doubts[x] > risk), key=log.seconds)
            pool = []
            for x in dict.fromkeys([*log.ahead_of(leader, least_wins=1), *doubted]):
                cost = 2 * log.seconds(x) + 1e-3
                if len(log.samples[x]) < _MOST_SAMPLES and log.seconds(x) < lost and cost < left:
                    pool.append(x)
                    left -= cost
            if not pool:
                return next(iter(log.ahead_of(leader)), leader)
            log.time_round([leader, *pool[:_MOST_REVIEWED]])
        return leader

    def _with_all_threads(self, best: Candidate, choice: Choice) -> Choice:
        """Fewer threads win on a busy machine, which says nothing about the idle one."""
        twin = best._replace(threads=self._default.threads)
        if twin == best or twin in self.log.failures or not self._runner.is_busy(twin.threads):
            return choice
        with self.log.trying(twin):
            self._runner.verify(twin)
        for _ in range(_BUSY_ROUNDS):
            self.log.time_round([best, twin])
        if not self._is_vetted(twin, at_any_time=True):
            return choice
        if min(self.log.samples[twin]) > _BUSY_GAP * min(self.log.samples[best]):
            return choice
        self.notes.append("the machine is busy, so fewer threads were not taken to be faster")
        return Choice(twin, choice.settled, 1.0 if twin == self._default else choice.gain)

    def _spent(self) -> float:
        share = (self._runner.now() - self._start) / self._seconds
        self._progress(min(share, 1))
        return share

    def _with_grace(self, end: float) -> float:
        return max(end, self._spent() + _GRACE_SECONDS / self._seconds)

    def _is_vetted(self, candidate: Candidate, at_any_time: bool = False) -> bool:
        """Vets it if there is time, or if no other has been vetted."""
        has_fallback = not self._vetted <= self.log.failures.keys()
        if candidate not in self._vetted and candidate not in self.log.failures:  # noqa: SIM102
            if at_any_time or not has_fallback or self._spent() < 1:
                with self.log.trying(candidate):
                    self._runner.vet(candidate)
                    self._vetted.add(candidate)
        return candidate in self._vetted and candidate not in self.log.failures

    def _screen(self) -> None:
        builds = self._builds
        model = CostModel(self._candidates, *([builds.key_of] if builds else []))
        if builds:
            model.note_unbuilt(builds.is_ready)
        end = _SCREENED_IF_SMALL if len(self._candidates) <= SMALL_SPACE else _SCREENED
        queue, batch, lead, hangs = list(self._first), list[Candidate](), math.inf, 0.0
        while candidate := (
            queue.pop(0) if queue else model.propose(hangs < _HANGS, self._may_build(end))
        ):
            before = self._spent()
            may_go_on = before < 1 or len(self.log.samples) < _LEAST_TRIED
            if before > end and not (may_go_on and (lead == math.inf or candidate in batch)):
                break
            if builds and not builds.is_ready(candidate):
                batch = self._build_batch(builds, model, candidate)
                queue = list(dict.fromkeys([*batch, *queue]))
                continue
            with self.log.trying(candidate) as samples:
                self._runner.verify(candidate)
                samples.append(self._runner.sample(candidate, hopeless=2 * lead))
                # Each new leader is vetted now: else a fast family with one bug could fill the
                # later steps, and leave nothing to fall back on.
                if samples[0] < lead and self._is_vetted(candidate, at_any_time=True):
                    lead = samples[0]
            failure = self.log.failures.get(candidate)
            hung = failure is not None and failure.status == "hang"
            hangs += hung * (self._spent() - before)
            model.learn(candidate, None if failure else samples[0], hung)
            if builds and builds.has_failed(candidate):
                model.drop_build(candidate)

    def _may_build(self, end: float) -> bool:
        """Whether another batch would leave screening some time."""
        left = self._seconds - self._batch_seconds
        has_time = self._runner.now() - self._start < end * left
        return has_time and self._batch_seconds <= self._build_allowance

    def _build_batch(self, builds: Builds, model: CostModel, first: Candidate) -> list[Candidate]:
        """The search's clock stands still meanwhile, and its budget shrinks instead."""
        is_first, start = not self.uncounted_seconds, self._runner.now()
        batch = model.batch(first, max(builds.cores, _FIRST_BATCH * is_first))
        builds.build(batch)
        model.note_unbuilt(builds.is_ready)
        taken = self._runner.now() - start
        self._start += taken
        self._built_seconds += taken
        # One that fails ends early, so the longest is the better guess.
        self._batch_seconds = max(self._batch_seconds, taken / math.ceil(len(batch) / builds.cores))
        if is_first:
            self.uncounted_seconds = taken
        else:
            self._seconds -= min(taken, self._build_allowance)
            self._build_allowance -= min(taken, self._build_allowance)
        return batch

    def _halve(self) -> list[Candidate]:
        """Every candidate that has not failed, best first."""
        ranking = sorted(self.log.passing(self.log.samples), key=lambda x: self.log.samples[x][0])
        times = [self.log.samples[x][0] for x in ranking]
        count = min(sum(seconds <= _HOPELESS * times[0] for seconds in times), _MOST_HALVED)
        # A sample is a warm-up and a millisecond of calls or more; two of each must fit a stage.
        left = (_HALVED - self._spent()) * self._seconds
        while count > 2 and sum(4 * t + 2e-3 for t in times[:count]) * math.log2(count) > left:
            count -= 1
        pool, rounds = ranking[:count], list[Round]()
        while len(pool) > 1 and (spent := self._spent()) < _HALVED:
            end = spent + (_HALVED - spent) / math.ceil(math.log2(len(pool)))
            for _ in range(min(_STAGE_SAMPLES // len(pool), _STAGE_ROUNDS)):
                rounds.append(self.log.time_round(pool))
                pool = self.log.passing(pool)
                if self._spent() > end:
                    break
            pool = _ranked(pool, rounds)
            ranking = list(dict.fromkeys([*pool, *ranking]))
            pool = pool[: (len(pool) + 1) // 2]
        return ranking

    def _rivals(self, winner: Candidate) -> list[Candidate]:
        """The default, then the winner with some of its departures from that undone, most first."""
        default = self._default
        own_knobs = {x.variant: x.knobs for x in reversed(self._candidates)}

        def departures(x: Candidate) -> tuple[object, ...]:
            plain = default._replace(knobs=own_knobs[x.variant])
            return tuple(None if a == b else a for a, b in zip(x, plain, strict=True))

        def is_simpler(x: Candidate) -> bool:
            pairs = list(zip(departures(x), departures(winner), strict=True))
            return all(a in (None, b) for a, b in pairs) and any(a != b for a, b in pairs)

        bar = 2 * typical(self.log.samples[winner])
        close = [
            x
            for x in self.log.passing(self.log.samples)
            if x == default or min(self.log.samples[x]) < bar
        ]
        return sorted(
            filter(is_simpler, close), key=lambda x: [d is not None for d in departures(x)]
        )

    def _race(self, winner: Candidate) -> Choice:
        default, rivals, rounds = self._default, self._rivals(winner), list[Round]()
        end = self._with_grace(_RACED)
        overtime = _GRACE_FOR_BUILDS * self._built_seconds / self._seconds
        least_gain = _PROOFS[-1].ratio

        def beats(a: Candidate, b: Candidate, proofs: Sequence[Proof] = _PROOFS) -> bool:
            ratios = [each[b] / each[a] for each in rounds if a in each and b in each]
            fastest = min(self.log.samples[b]) / min(self.log.samples[a])
            of_a, of_b = (sorted(each[x] for each in rounds if x in each) for x in (a, b))
            has_fastest = (
                len(ratios) >= _FASTEST_TO_WIN
                and min(of_b[0] / of_a[_FASTEST_TO_WIN - 1], fastest) > least_gain
            )
            return has_fastest or any(
                len(ratios) >= proof.rounds
                and sum(ratio > proof.ratio for ratio in ratios[: proof.rounds]) >= proof.wins
                and fastest > min(proof.ratio, 1.3)
                for proof in proofs
            )

        in_time = True
        while rivals and in_time and len(rounds) < _PROOFS[-1].rounds:
            rounds.append(self.log.time_round([winner, *rivals]))
            if winner in self.log.failures:
                return Choice(None, False)
            rivals = [x for x in self.log.passing(rivals) if not beats(winner, x)]
            if default in rivals and winner not in self.log.ahead_of(default):
                losses = sum(each[default] <= least_gain * each[winner] for each in rounds)
                if losses > _PROOFS[-1].rounds - _PROOFS[-1].wins:
                    break  # No proof can be reached any more.
            has_overtime = default in rivals and len(rounds) < _HASTY_PROOFS[-1].rounds
            in_time = self._spent() < end + has_overtime * overtime

        if default in rivals and not in_time and beats(winner, default, _HASTY_PROOFS):
            rivals.remove(default)

        def is_as_fast(x: Candidate) -> bool:
            return not (_clearly_slower(x, winner, rounds) or winner in self.log.ahead_of(x))

        best = next((x for x in rivals if x == default or is_as_fast(x)), winner)
        if best == default:
            tried = len(self.log.samples) >= min(len(self._candidates), 2)
            return Choice(default, tried and (in_time or not rivals))
        ratios = [each[default] / each[best] for each in rounds if default in each and best in each]
        gain = statistics.median(ratios) if ratios else 1.0
        if ratios and gain <= least_gain:  # Noise has hit most rounds.
            gain = self.log.seconds(default) / self.log.seconds(best)
        return Choice(best, True, gain)


def _ranked(pool: Sequence[Candidate], rounds: Sequence[Round]) -> list[Candidate]:
    """By each one's time relative to the others' in the same round, which cancels drift."""
    if not pool:
        return []
    scales = [statistics.median(each[x] for x in pool) for each in rounds]
    return sorted(
        pool, key=lambda x: typical([each[x] / s for each, s in zip(rounds, scales, strict=True)])
    )


def _clearly_slower(rival: Candidate, winner: Candidate, rounds: Sequence[Round]) -> bool:
    """Short of proof, which is enough between two that are both better than the default."""
    ratio = typical([each[rival] for each in rounds]) / typical([each[winner] for each in rounds])
    return min(ratio, statistics.median(each[rival] / each[winner] for each in rounds)) > 1.03
