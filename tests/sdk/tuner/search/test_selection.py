"""The search's statistics, on a simulated machine with a clock of its own."""

import itertools
import math
import random

import pytest

from oarlock.op_registry.schema import Variant
from oarlock.tuner import candidates
from oarlock.tuner.candidates import Candidate
from oarlock.tuner.measuring.verdicts import Failed
from oarlock.tuner.result import TIE, Result, Trial
from oarlock.tuner.search.selection import Search

DEFAULT = Candidate("default", "avx2", (), 2)
TWINS = [
    Candidate(name, target, (), threads)
    for name, target, threads in itertools.product(
        ["default", "twin"], ["avx2", "baseline"], [2, 1]
    )
]
GRID = [DEFAULT] + [
    Candidate(name, target, (("m", m), ("n", n)), threads)
    for name, target, m, n, threads in itertools.product(
        "abc", ["avx2", "baseline"], range(6), range(6), [2, 1]
    )
]


class Machine:
    """Its noise has a jitter, spikes, and slow spells that last for many samples."""

    def __init__(self, cost, seed, noise=1.0, fault=lambda candidate, step: None, crowded=False):
        self.cost, self.noise, self.fault, self.crowded = cost, noise, fault, crowded
        self.rng, self.clock, self.spell = random.Random(seed), 0.0, 1.0

    def now(self):
        return self.clock

    def is_busy(self, threads):
        return self.crowded

    def _step(self, candidate, step):
        if status := self.fault(candidate, step):
            self.clock += 0.2 if status == "hang" else 0.005
            raise Failed(status, step)
        self.clock += 2 * self.cost(candidate)

    def verify(self, candidate):
        self._step(candidate, "verify")

    def vet(self, candidate):
        self._step(candidate, "vet")

    def sample(self, candidate, hopeless=math.inf):
        self._step(candidate, "sample")
        if self.rng.random() < 0.02:
            self.spell = 1 + self.noise * self.rng.choice([0, 0, 0.3])
        spike = self.rng.random() * 2 * (self.rng.random() < 0.15)
        jitter = abs(self.rng.gauss(0, 0.03))
        return self.cost(candidate) * self.spell * (1 + self.noise * (jitter + spike))


def landscape(candidate):
    """A bowl for each variant, with some roughness that no sum of effects explains."""
    if candidate == DEFAULT:
        return 4e-3
    m, n = (value for _, value in candidate.knobs)
    base, best_m, best_n = {"a": (1.15, 0, 1), "b": (1.0, 4, 3), "c": (1.3, 2, 2)}[candidate.name]
    bowl = 1 + 0.03 * (m - best_m) ** 2 + 0.02 * (n - best_n) ** 2
    rough = 1 + 0.05 * random.Random(str(candidate)).random()
    slowdown = (2.5 if candidate.target == "baseline" else 1) * (
        1.7 if candidate.threads == 1 else 1
    )
    return 1e-3 * base * bowl * rough * slowdown


@pytest.mark.parametrize("noise", [0, 1, 4])
def test_noise_does_not_make_a_winner_among_equals(noise):
    choices = [Search(Machine(lambda _: 1e-3, x, noise), TWINS, 10).run().best for x in range(100)]
    assert choices.count(DEFAULT) >= 99


def test_a_gain_of_a_tenth_is_found_under_noise_and_nothing_else_changes():
    def cost(candidate):
        return 0.9e-3 if candidate.name == "twin" else 1e-3

    choices = [Search(Machine(cost, seed), TWINS, 10).run().best for seed in range(50)]
    assert sum(choice.name == "twin" for choice in choices) >= 42
    assert choices.count(DEFAULT._replace(name="twin")) >= 40


class Spells(Machine):
    """For a share of the time, in spells of some length, everything is six times slower."""

    def __init__(self, cost, seed, share, length):
        super().__init__(cost, seed, noise=0.3)
        self.seed, self.share, self.length = seed, share, length

    def sample(self, candidate, hopeless=math.inf):
        is_slow = random.Random(self.seed * 10**6 + self.clock // self.length).random() < self.share
        self.clock += 1e-3
        return super().sample(candidate) * (6 if is_slow else 1)


THREE = [x._replace(name=name) for name in ("default", "slow", "quick") for x in TWINS[:4]]


def spelled(seeds, share, length, budget, quick=0.5):
    def cost(candidate):
        return 40e-6 * {"default": 1, "slow": 1.5, "quick": quick}[candidate.name]

    searches = [Search(Spells(cost, seed, share, length), THREE, budget) for seed in range(seeds)]
    return [(search, search.run()) for search in searches]


@pytest.mark.parametrize("quick", [0.5, 0.85])
@pytest.mark.parametrize(("share", "length"), [(0.4, 1e-3), (0.4, 3e-3), (0.4, 0.03), (0.7, 3e-3)])
def test_slow_spells_never_settle_on_a_loser_and_seldom_hide_the_winner(share, length, quick):
    settled = [choice.best for _, choice in spelled(20, share, length, 10, quick) if choice.settled]
    assert {x.name for x in settled} == {"quick"}
    assert len(settled) >= 18


@pytest.mark.parametrize("budget", [0.03, 0.1, 10])
def test_no_trial_is_shown_as_faster_than_a_settled_choice(budget):
    settled = [x for x in spelled(20, 0.4, 3e-3, budget) if x[1].settled]
    assert settled
    for search, choice in settled:
        fastest = min(search.log.trial(x).seconds for x in search.log.samples)
        assert search.log.trial(choice.best).seconds <= TIE * fastest


@pytest.mark.parametrize(
    ("other", "record", "marks"),
    [
        (1.2, "line", ["best, untuned", ""]),
        (0.98, "line", ["best, untuned", "tie"]),
        (0.8, "line", ["chosen, untuned", ""]),
        (0.8, None, ["undecided, untuned", ""]),
    ],
)
def test_a_choice_is_called_best_only_if_its_table_agrees(other, record, marks):
    trials = [Trial("default@avx2", {}, 2, 1.0, "ok"), Trial("default@avx2", {}, 1, other, "ok")]
    result = Result("op", "x", "cpu", 2, trials[0], trials, 2, 1.0, 1.0, [], record)
    assert [row[-1] for row in result.rows()[1:]] == marks
    assert result.verdict().startswith(marks[0].partition(",")[0])


def test_a_budget_too_short_to_try_all_still_comes_within_five_percent():
    least = min(map(landscape, GRID))
    misses = 0
    for seed in range(20):
        machine = Machine(landscape, seed)
        search = Search(machine, GRID, 2)
        misses += landscape(search.run().best) > 1.05 * least
        assert len(search.log.samples) < len(GRID) / 2
        assert machine.clock < 2.2
    assert misses <= 2


def test_losers_are_dropped_early_and_a_long_budget_is_not_used_up():
    machine = Machine(landscape, 0)
    search = Search(machine, GRID, 1000)
    best = search.run().best
    counts = sorted(map(len, search.log.samples.values()))
    assert len(counts) == len(GRID)
    assert counts[len(counts) // 2] == 1
    assert len(search.log.samples[best]) > 30
    assert machine.clock < 15


def test_nothing_is_settled_when_time_runs_out_on_a_small_gain():
    def cost(candidate):
        return 1.0 if candidate == DEFAULT else 0.9

    choice = Search(Machine(cost, 0, 0), [DEFAULT, TWINS[4]], 15).run()
    assert (choice.best, choice.settled) == (DEFAULT, False)


def test_fewer_threads_do_not_win_on_a_crowded_machine():
    def cost(candidate):
        return 1e-3 if candidate.threads == 1 else 1.2e-3

    assert Search(Machine(cost, 0), TWINS, 10).run().best.threads == 1
    assert Search(Machine(cost, 0, crowded=True), TWINS, 10).run().best == DEFAULT


def test_a_winner_that_crashes_in_its_very_last_samples_is_not_chosen():
    class Late(Machine):
        def is_busy(self, threads):
            self.fault = lambda candidate, step: "crash" if candidate.threads == 1 else None
            return True

    assert Search(Late(lambda x: 1e-3 * x.threads**2, 0), TWINS, 10).run().best.threads == 2


@pytest.mark.parametrize(
    ("status", "step"), [("hang", "verify"), ("wrong", "vet"), ("crash", "sample")]
)
def test_a_large_faulty_family_leaves_time_for_the_rest(status, step):
    def fault(candidate, now):
        return status if candidate.name == "b" and now == step else None

    best = Search(Machine(landscape, 0, fault=fault), GRID, 3).run().best
    assert landscape(best) < 1.15 * min(landscape(x) for x in GRID if x.name != "b")
    assert best.name != "b"


def test_a_wrong_default_is_replaced_even_when_it_used_up_the_budget():
    def fault(candidate, step):
        return "wrong" if candidate.name == "default" else None

    assert Search(Machine(lambda _: 1e-3, 0, fault=fault), TWINS, 0.001).run().best.name == "twin"


def test_an_earlier_winner_is_tried_first():
    best = min(GRID, key=landscape)
    assert Search(Machine(landscape, 0, 0), GRID, 0.08, incumbent=best).run().best == best


def test_thread_counts_are_the_cap_and_the_powers_of_two_below():
    assert [candidates.thread_counts(cap) for cap in (1, 2, 6)] == [[1], [2, 1], [6, 4, 2, 1]]


def test_a_vast_space_is_sampled_with_its_defaults_first():
    knobs = {f"k{i}": tuple(range(10)) for i in range(20)}
    settings = candidates._settings(Variant("v", "avx2", None, knobs, ()), [{}])
    assert len(set(settings)) == candidates.MOST_SETTINGS
    assert dict(settings[0]) == dict.fromkeys(knobs, 0)


def test_on_a_crowded_machine_a_lucky_sample_of_two_threads_neither_wins_nor_blocks_the_record():
    class Lucky(Machine):
        def sample(self, candidate, hopeless=math.inf):
            self.clock += 2e-3
            gets_both_cores = candidate.threads > 1 and self.rng.random() < 0.03
            return super().sample(candidate) * (0.62 if gets_both_cores else 1)

    def cost(candidate):
        return landscape(candidate._replace(threads=2)) / 6

    choices = [Search(Lucky(cost, seed, 0.1, crowded=True), GRID, 2).run() for seed in range(20)]
    settled = [cost(choice.best) for choice in choices if choice.settled]
    assert len(settled) >= 18 and max(settled) <= 1.1 * min(map(cost, GRID))


class Compiler:
    """Builds a batch in a second on the machine's clock. Knob "m" is a macro, and 5 is refused."""

    cores = 2

    def __init__(self, machine):
        self.machine, self.batches, self.built = machine, [], {"avx2", "baseline"}

    def key_of(self, candidate):
        m = dict(candidate.knobs).get("m")
        return candidate.target + (f"+m={m}+{candidate.name}" if m else "")

    def is_ready(self, candidate):
        return self.key_of(candidate) in self.built

    def has_failed(self, candidate):
        return self.is_ready(candidate) and ("m", 5) in candidate.knobs

    def build(self, candidates):
        self.batches.append([self.key_of(x) for x in candidates])
        self.built.update(self.batches[-1])
        self.machine.clock += math.ceil(len(candidates) / self.cores)


@pytest.mark.parametrize("budget", [0.5, 4, 10])
def test_builds_come_in_full_batches_and_keep_the_budget(budget):
    def fault(candidate, _):
        assert compiler.is_ready(candidate)
        return "error" if compiler.has_failed(candidate) else None

    machine = Machine(landscape, 0, fault=fault)
    compiler = Compiler(machine)
    search = Search(machine, GRID, budget, builds=compiler)
    best = search.run().best
    assert machine.clock - search.uncounted_seconds <= budget + 0.2
    assert search.uncounted_seconds == pytest.approx(2)
    assert [len(batch) for batch in compiler.batches] == [4] + [2] * (len(compiler.batches) - 1)
    keys = [key for batch in compiler.batches for key in batch]
    assert len(set(keys)) == len(keys)
    assert set(keys) <= {compiler.key_of(x) for x in search.log.samples}
    failed = [compiler.key_of(x) for x in search.log.failures]
    assert len(set(failed)) == len(failed)
    assert landscape(best) < (1.1 if budget == 10 else 2) * min(map(landscape, GRID))


def test_a_slow_spell_in_the_little_time_that_builds_leave_does_not_lose_a_clear_gain():
    class Stalling(Machine):
        def sample(self, candidate, hopeless=math.inf):
            self.clock += 0.04 * (self.clock > 9)
            return super().sample(candidate, hopeless)

    for seed in range(5):
        machine = Stalling(landscape, seed)
        assert Search(machine, GRID, 8, builds=Compiler(machine)).run().best != DEFAULT


@pytest.mark.parametrize("fastest", [1, 2, 3, 4])
def test_where_targets_run_alike_the_first_builds_try_every_value_of_a_macro(fastest):
    space = [
        Candidate("default", target, (("m", m),), threads)
        for target, m, threads in itertools.product(["avx2", "baseline"], range(5), [2, 1])
    ]
    machine = Machine(lambda x: 1e-4 if x.knobs == (("m", fastest),) else 1e-3, seed=fastest)
    compiler = Compiler(machine)
    best = Search(machine, space, 1, builds=compiler).run().best
    assert len(compiler.batches) == 1
    assert best.knobs == (("m", fastest),)
