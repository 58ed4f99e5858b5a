"""Examples from a reference's strategies: repeatable, well spread, and shrunk within them."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import oarlock as ol
from oarlock.checker.inputs import strategies
from oarlock.checker.replay import replay


def values(strategy):
    return [x.value for x in strategies.examples(strategy, 40, 0)]


def test_a_seed_gives_the_same_examples_whatever_is_imported(tmp_path):
    (tmp_path / "constants.py").write_text(f"NUMBERS = {list(range(101, 900, 7))}")
    program = (
        "import constants; from hypothesis import strategies as st\n"
        "from oarlock.checker.inputs.strategies import examples\n"
        "print([x.value for x in examples(st.integers(0, 1000), 40, 0)])"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.strip() == str(values(st.integers(0, 1000)))
    assert not (tmp_path / ".hypothesis").exists()


@pytest.mark.parametrize(
    ("strategy", "first", "ends"),
    [
        (st.integers(-1000, 777), 0, {-1000, 777}),
        (st.integers(3, 100_000), 3, {3, 100_000}),
        (st.tuples(st.integers(1, 5000), st.integers(2, 777)), (1, 2), {(5000, 777)}),
        (st.floats(0.25, 3), 0.25, {0.25, 3}),
    ],
)
def test_a_range_starts_with_its_simplest_value_and_has_both_ends(strategy, first, ends):
    assert values(strategy)[0] == first and ends <= set(values(strategy))


@pytest.mark.parametrize(
    "strategy", [st.integers(), st.integers(min_value=1), st.integers(max_value=0), st.floats(0)]
)
def test_an_unbounded_range_has_many_small_values(strategy):
    assert len({x for x in values(strategy) if 1 <= abs(x) <= 300}) >= 5


def test_a_wide_range_has_small_values_too():
    assert len({x for x in values(st.integers(0, 2**31 - 1)) if 0 < x < 2**16}) >= 3


def test_independent_sizes_are_often_equal():
    pairs = values(st.tuples(st.integers(1, 256), st.integers(1, 256)))
    assert 3 <= sum(m == n for m, n in pairs) <= 20


def test_a_long_example_is_made_once():
    made = []
    long = st.lists(st.floats(-1, 1), min_size=300, max_size=300).map(made.append)
    for found in strategies.examples(long, 5, 0):
        strategies.example(long, found.buffer)
    assert len(made) == 5


def failure_of(is_wrong, **narrowed):
    op = ol.define(
        "shrunk(x: f32[m, n], k: int = 1) -> (y: f32[m, n])",
        lambda x, k: np.ones_like(x) * is_wrong(x, k),
    )
    reference = ol.reference(**narrowed)(lambda x, k: np.zeros_like(x))
    [failure] = ol.check(op, reference, budget=0.5).failures
    return failure


SIDES = st.tuples(st.integers(2, 40), st.integers(1, 300))


@pytest.mark.parametrize(
    ("narrowed", "is_wrong", "smallest"),
    [
        ({"k": st.integers(-5000, 5000)}, lambda x, k: k > 1233, "k = 1234"),
        (
            {"inputs": st.fixed_dictionaries({"x": SIDES, "k": st.integers(-9, 9)})},
            lambda x, k: x.shape[1] > 136,
            "x: f32[2, 137]",
        ),
        (
            {"x": hnp.arrays("f4", SIDES, elements=st.just(1))},
            lambda x, k: len(x) > 20,
            "x: f32[21, 1]",
        ),
    ],
)
def test_a_failure_shrinks_within_its_strategy(narrowed, is_wrong, smallest, status_of):
    failure = failure_of(is_wrong, **narrowed)
    assert smallest in failure.message
    assert status_of(failure) == 1


def test_a_repro_from_another_version_of_hypothesis_still_finds_the_failure(capsys):
    inputs = st.fixed_dictionaries({"x": SIDES})
    repro = Path(failure_of(lambda x, k: len(x) > 20, inputs=inputs).repro)
    saved = runpy.run_path(str(repro))["FAILURE"]
    assert replay(saved | {"hypothesis": "6.0", "plan": saved["plan"] | {"drawn": "00"}}) == 1
    assert "x: f32[21, 1]" in capsys.readouterr().out
