"""`ol.tune`, on kernels whose times and faults are staged."""

import json
import math
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import oarlock as ol
from oarlock.builder import make_recipe, prebuilt
from oarlock.op_registry import _native
from oarlock.tuner.measuring.runner import Runner

BEST = _native.cpu_targets()[0]
X = np.random.default_rng(0).standard_normal(64, np.float32)
# Small searches end by themselves, long before this.
BUDGET = 60


def name_of(choice):
    return choice.variant.partition("@")[0]


def statuses(result):
    found = {}
    for trial in result.trials:
        found.setdefault(name_of(trial), set()).add(trial.status)
    return found


def test_the_fastest_variant_and_knob_win_and_old_handles_run_them(staged, tuning_file):
    op = staged.plain
    assert "tuned" not in op.explain(X).reason
    result = ol.tune(op, X, budget=BUDGET)
    assert (name_of(result.best), result.best.knobs) == ("quick", {"delay": 50})
    assert result.gain > 3
    assert result.saved_to == str(tuning_file)
    variant, knobs, threads, reason = op.explain(X)
    assert (variant, knobs, threads) == (result.best.variant, {"delay": 50}, result.best.threads)
    assert reason.startswith("tuned")
    np.testing.assert_array_equal(op(X), 2 * X)

    targets = len(_native.cpu_targets())
    assert len(result.trials) == result.candidates == (1 + 3) * targets * 2
    assert result.trials[0].variant == f"default@{BEST}"
    assert 600e-6 <= result.trials[0].seconds < math.inf
    assert f"best: {result.best.variant} delay=50" in str(result)
    assert json.loads(json.dumps(result.to_json()))["best"]["knobs"] == {"delay": 50}


def test_a_later_process_follows_the_record_unless_tuning_is_off(staged, staged_source):
    ol.tune(staged.plain, X, budget=BUDGET)
    code = (
        "import sys, numpy as np, oarlock as ol; ol.set_num_threads(2)\n"
        "print(ol.load(sys.argv[1]).plain.explain(np.ones(50, 'f')).variant)"
    )

    def chosen(**settings):
        command = [sys.executable, "-W", "error", "-c", code, staged_source]
        return subprocess.check_output(command, env=os.environ | settings, text=True)

    assert chosen().startswith("quick@")
    assert chosen(OARLOCK_TUNING="off").startswith("default@")


def test_an_in_place_op_is_applied_zero_times(staged):
    y, x = np.ones(128, np.float32)[::2], X.copy()
    result = ol.tune(staged.accumulate, y, x=x, budget=BUDGET)
    assert name_of(result.best) == "quick"
    assert statuses(result) == {"default": {"ok"}, "quick": {"ok"}}
    assert (y == 1).all()
    np.testing.assert_array_equal(x, X)


def test_out_is_left_alone(staged):
    out = np.zeros_like(X)
    ol.tune(staged.ragged, X, out=out, budget=0.2)
    assert not out.any()


def test_no_candidate_fills_the_gaps_of_another(staged):
    x = X.copy()
    result = ol.tune(staged.wrong, x, budget=BUDGET)
    assert name_of(result.best) == "fills"
    wrong = dict.fromkeys(["stale", "gap", "off", "scribbles"], {"wrong"})  # noqa: RUF024
    assert statuses(result) == {"default": {"ok"}, "fills": {"ok"}, **wrong}
    assert "y[63] is nan" in next(x.message for x in result.trials if name_of(x) == "gap")
    np.testing.assert_array_equal(x, X)


def test_one_percent_is_wrong_on_a_large_input_too(staged):
    x = np.random.default_rng(0).standard_normal(1 << 19, np.float32)
    assert statuses(ol.tune(staged.plain_grad, x, budget=20))["off"] == {"wrong"}


def test_crashes_and_hangs_are_recorded_and_cost_little(staged):
    result = ol.tune(staged.fatal, X, budget=20)
    assert name_of(result.best) == "quick"
    assert statuses(result) == {
        **dict.fromkeys(["default", "quick"], {"ok"}),  # noqa: RUF024
        **dict.fromkeys(["crashes", "exits", "overruns"], {"crash"}),  # noqa: RUF024
        **dict.fromkeys(["spins", "sleeps"], {"hang"}),  # noqa: RUF024
        "refuses": {"error"},
    }
    assert result.seconds < 20
    assert all(trial.seconds == math.inf for trial in result.trials if trial.status != "ok")
    assert "not today" in str(result)


@pytest.mark.parametrize("x", [X, np.zeros(64, np.float32)], ids=["random", "zeros"])
def test_a_winner_must_be_right_on_a_ragged_shape_of_its_bucket(staged, x):
    result = ol.tune(staged.ragged, x, budget=BUDGET)
    assert name_of(result.best) == "quick"
    assert "with x (63,)" in next(x.message for x in result.trials if x.status == "wrong")
    np.testing.assert_array_equal(staged.ragged(X[:61]), 2 * X[:61])


def test_a_winner_must_be_right_in_its_saved_outputs(staged):
    result = ol.tune(staged.saving, X, budget=BUDGET)
    assert name_of(result.best) == "quick"
    assert "wrong" in statuses(result)["miscounts"]


def test_a_tie_keeps_the_default(staged):
    result = ol.tune(staged.tied, X, budget=BUDGET)
    assert result.best == result.trials[0]
    assert staged.tied.explain(X)[:3] == (f"default@{BEST}", {"unread": 1}, 2)


def test_a_wrong_default_is_not_chosen(staged):
    result = ol.tune(staged.bad_default, X, budget=BUDGET)
    assert name_of(result.best) == "right"
    assert "the untuned choice failed" in str(result)
    np.testing.assert_array_equal(staged.bad_default(X), 2 * X)


def test_without_a_right_candidate_nothing_is_recorded(staged, tuning_file):
    with pytest.warns(UserWarning, match="no candidate is right"):
        result = ol.tune(staged.hopeless, X, budget=BUDGET)
    assert result.best is None
    assert not tuning_file.exists()


def test_a_gradient_without_a_reference_is_held_against_its_default(staged):
    result = ol.tune(staged.plain.grad, X, budget=BUDGET)
    assert name_of(result.best) == "quick"
    assert statuses(result)["off"] == {"wrong"}
    assert "no reference" in result.notes[0]


def test_a_given_reference_stands_in_for_the_file(staged):
    result = ol.tune(staged.bad_default, X, reference=lambda x: 2.02 * x, budget=BUDGET)
    assert statuses(result) == {"default": {"ok"}, "right": {"wrong"}}


def test_a_reference_that_is_too_slow_gives_way_to_the_default(staged):
    def endless(x):
        while True:
            x = x + 0

    result = ol.tune(staged.ragged, X[:1], reference=endless, budget=1)
    assert "too slow" in result.notes[0]
    assert result.trials[0].status == "ok"


def test_a_record_never_displaces_a_conditional_variant_that_it_did_not_meet(staged):
    result = ol.tune(staged.conditional, X[:63], budget=BUDGET)
    assert set(statuses(result)) == {"default", "quick"}
    assert name_of(staged.conditional.explain(X[:61])) == "quick"
    assert name_of(staged.conditional.explain(X[:62])) == "even"


@pytest.mark.skipif(BEST == "baseline", reason="needs a CPU with two targets")
def test_a_lesser_target_can_win(staged):
    assert ol.tune(staged.targets, X, budget=BUDGET).best.variant == "default@baseline"
    assert staged.targets.explain(X).variant == "default@baseline"


def test_fewer_threads_can_win(staged):
    assert ol.tune(staged.threads, X, budget=BUDGET).best.threads == 1
    assert staged.threads.explain(X).threads == 1


def test_the_budget_is_kept(repo):
    op = ol.load(repo / "examples/tiled_matmul/tiled_matmul.cc").matmul
    assert op.variants
    a = np.random.default_rng(0).standard_normal((200, 200), np.float32)
    start = time.monotonic()
    result = ol.tune(op, a, a, budget=1.5)
    assert time.monotonic() - start < 10
    assert 1 <= len(result.trials) < result.candidates
    assert {trial.status for trial in result.trials} == {"ok"}
    np.testing.assert_allclose(op(a[:199], a), a[:199] @ a, atol=1e-4)


def test_a_crowded_machine_is_noticed(staged):
    with Runner(staged.plain, {"x": X}, None, 1) as runner:
        assert runner.is_busy(4 * os.cpu_count())


def test_built_libraries_inline_ones_built_ins_and_python_ops_can_be_tuned(staged_source, tmp_path):
    prebuilt.write_libraries([(make_recipe(staged_source, name="built"), str(tmp_path))])
    inline = ol.load_inline(staged_source.read_text(), name="tuned_inline")
    for library in (ol.load(tmp_path), inline):
        assert name_of(ol.tune(library.conditional, X[:63], budget=BUDGET).best) == "quick"
        assert name_of(library.conditional.explain(X[:63])) == "quick"
    halve = ol.define("halve(x: f32[n]) -> (y: f32[n])", lambda x: x / 2)
    for op in (halve, ol.ops.softmax):
        # These times are not staged. On a busy machine, targets that nearly tie stay undecided.
        results = (ol.tune(op, X, budget=BUDGET) for _ in range(20))
        assert next(x for x in results if x.saved_to).best.status == "ok"
        assert op.explain(X).reason.startswith("tuned")


def test_dlpack_tensors_and_pinned_handles_can_be_tuned(staged):
    class Tensor:
        __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__

    assert name_of(ol.tune(staged.ragged.using("default"), Tensor(), budget=BUDGET).best) == "quick"


def test_with_tuning_off_nothing_is_recorded(staged, monkeypatch):
    monkeypatch.setenv("OARLOCK_TUNING", "OFF")
    result = ol.tune(staged.ragged, X, budget=BUDGET)
    assert (name_of(result.best), result.saved_to) == ("quick", None)
    assert staged.ragged.explain(X).reason.endswith("OARLOCK_TUNING is off")


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((X,), {"budget": 0}, ValueError, "budget is 0"),
        ((X,), {"budget": math.nan}, ValueError, "budget is nan"),
        ((X,), {"budget": "5"}, TypeError, "budget is '5'"),
        ((X,), {"reference": 3}, TypeError, "reference is 3"),
        ((X,), {"reference": lambda y: y}, ValueError, "its reference fails"),
        ((X,), {"client": 3}, TypeError, "client is 3"),
        ((X,), {"speed": 1}, TypeError, "no parameter speed"),
        ((X.astype(np.int32),), {}, TypeError, "x has dtype int32"),
        ((), {}, TypeError, "x is missing"),
    ],
)
def test_bad_arguments_are_refused(staged, args, options, error, message):
    with pytest.raises(error, match=message):
        ol.tune(staged.plain, *args, **options)


def test_a_library_is_not_an_op(staged):
    with pytest.raises(TypeError, match="expected an op, got Library"):
        ol.tune(staged, X)
