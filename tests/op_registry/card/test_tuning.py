"""The tuner on a card."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.op_registry import cuda

pytestmark = pytest.mark.gpu

X = np.random.default_rng(0).normal(size=(4, 16)).astype(np.float32)


def test_the_fastest_right_candidate_is_recorded_for_the_cards_model(ops, tuning_file):
    x, weight = cuda.to_device(X), cuda.to_device(X[0])
    result = ol.tune(ops.scale, x, weight, reference=lambda x, weight: x * weight, budget=30)
    assert (result.best.variant, result.best.knobs) == ("default@cuda", {"waste": 0})
    statuses = {trial.variant: trial.status for trial in result.trials}
    assert statuses == {"default@cuda": "ok", "hasty@cuda": "wrong", "prepared@cuda": "ok"}
    assert result.device == f"{cuda.cards()[0].model} cuda"
    assert result.device in tuning_file.read_text()

    assert ops.scale.explain(x, weight).knobs == {"waste": 0}
    assert "tuned" not in ops.scale.explain(X, X[0]).reason
    for card, other in enumerate(cuda.cards()):
        reason = ops.scale.explain(cuda.to_device(X, card), cuda.to_device(X[0], card)).reason
        assert ("tuned on" in reason) == (other.model == cuda.cards()[0].model)


def test_tuning_leaves_the_callers_tensors_alone(ops, tuning_file):
    y = cuda.to_device(X)
    result = ol.tune(ops.add_reversed, y, cuda.to_device(X), 2, budget=5)
    assert result.best.variant == "default@cuda"
    np.testing.assert_array_equal(y.numpy(), X)


def test_an_op_without_tensors_is_timed_and_a_slow_first_call_is_no_hang(ops, tuning_file):
    result = ol.tune(ops.demand, budget=2)
    statuses = {trial.variant: trial.status for trial in result.trials}
    assert statuses == {"default@cuda": "ok", "loading@cuda": "ok"}
