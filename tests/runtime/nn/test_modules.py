"""Modules, their modes, and the guards of optimisers."""

import gc
import tracemalloc

import numpy as np
import pytest

import oarlock as ol
from oarlock import runtime as rt
from oarlock.runtime import nn

ops = ol.ops
X = np.random.default_rng(0).standard_normal((32, 4), np.float32)


def summed(model):
    return nn.value_and_grad(model, lambda x: ops.sum(ops.tanh(model(x))))


class Own(nn.Module):
    buffers = ("seen",)

    def __init__(self):
        self.first = nn.Linear(4, 4, bias=False, rng=0)
        self.again = {"layer": self.first, "tied": [self.first.weight]}
        self.seen, self.order, self.gain = np.zeros(4, np.float32), np.arange(4), 1.0

    def __call__(self, x):
        self.seen = self.seen + ops.sum(x, [0])
        return (self.again["layer"](self.first(x)) @ self.again["tied"][0]) * self.gain


def test_an_array_that_stands_thrice_is_one_parameter_with_the_whole_gradient():
    model = Own()
    assert list(model.parameters()) == ["first.weight"]
    assert list(model.state()) == ["first.weight", "seen", "order"]
    expected = rt.grad(lambda w: ops.sum(ops.tanh(X @ w @ w @ w)))(model.first.weight)
    np.testing.assert_allclose(summed(model)(X)[1]["first.weight"], expected, rtol=1e-5)


def test_a_buffer_is_updated_once_by_each_step_and_a_changed_attribute_is_seen():
    model = Own()
    step = summed(model)
    assert step(X)[0] != 0
    model.gain = 0.0
    assert step(X)[0] == 0
    np.testing.assert_allclose(model.seen, 2 * X.sum(0), rtol=1e-5)


def test_a_layer_that_is_replaced_or_repeated_is_seen():
    model = nn.Sequential(nn.Linear(2, 2, rng=0), nn.MaxPool2d(2))
    step, images = summed(model), X.reshape(-1, 2, 2, 2)
    first, pool = model.layers
    for layers in ([first, pool], [first, nn.AvgPool2d(2)], [first, pool, first]):
        model.layers = layers
        np.testing.assert_allclose(step(images)[0], np.tanh(model(images)).sum(), rtol=1e-4)


def test_a_parameter_that_is_read_from_outside_the_model_is_refused():
    model = nn.Linear(4, 2)
    outside = [*model.parameters().values()]
    with pytest.raises(TypeError, match="reads weight from outside the model"):
        nn.value_and_grad(model, lambda x: ops.sum(model(x)) + ops.sum(x @ outside[0]))(X)
    with pytest.raises(TypeError, match=r"ignores params\.weight.*nn\.value_and_grad"):
        rt.grad(lambda params, x: ops.sum(model(x)))(model.parameters(), X)
    with pytest.raises(TypeError, match=r"for a module, use nn\.value_and_grad"):
        rt.grad(lambda model, x: ops.sum(model(x)))(model, X)


def test_a_penalty_on_the_parameters_has_its_gradient():
    def penalty():
        return sum(ops.sum(x * x) for x in model.parameters().values())

    model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm(2))
    expected = {name: 2 * x for name, x in model.parameters().items()}
    np.testing.assert_equal(nn.value_and_grad(model, penalty)()[1], expected)


def test_a_traced_value_that_is_kept_in_an_attribute_is_refused():
    class Keeper(nn.Linear):
        def __call__(self, x):
            self.last = super().__call__(x)
            return self.last

    with pytest.raises(TypeError, match=r"traced value in layers\.0\.last.*has_aux"):
        summed(nn.Sequential(Keeper(4, 2)))(X)


def test_the_gradient_of_a_scalar_may_be_scaled_before_the_step():
    params = {"gain": np.array(1.0)}
    nn.SGD(params, lr=1, max_norm=1).step({"gain": np.array(1.0) / 4})
    assert params["gain"] == 0.75


def test_a_failed_trace_leaves_the_model_as_it_was():
    model = Own()
    before = model.state()
    with pytest.raises(ValueError, match="matmul"):
        summed(model)(X[:, :1])
    assert all(x is before[name] for name, x in model.state().items())


def test_a_slice_of_a_sequential_shares_its_layers():
    model = nn.Sequential(nn.Linear(4, 3), ops.relu, nn.Linear(3, 2))
    model[:-1].freeze()
    assert len(model) == 3 and model[:-1](X).shape == (32, 3)
    assert list(model.parameters()) == ["layers.2.weight", "layers.2.bias"]


def test_frozen_layers_get_no_gradient_until_they_thaw():
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2, bias=False))
    step = summed(model)
    model[0].freeze()
    assert list(step(X)[1]) == ["layers.1.weight"]
    model.freeze(False)
    assert len(step(X)[1]) == 3
    with pytest.raises(ValueError, match="frozen"):
        summed(model.freeze())(X)


def test_dropout_draws_anew_in_each_step_and_rests_in_eval_mode():
    model = nn.Sequential(nn.LayerNorm(4), nn.Dropout(0.25, rng=0))
    step = nn.value_and_grad(model, lambda x: (ops.sum(y := model(x)), y), has_aux=True)
    x = np.tile(X, (100, 1))
    ((_, first), grads), ((_, second), _) = step(x), step(x)
    assert np.mean(first == 0) == pytest.approx(1 / 4, abs=0.02)
    assert np.mean((first == 0) & (second == 0)) == pytest.approx(1 / 16, abs=0.01)
    np.testing.assert_allclose(grads["layers.0.bias"], (first != 0).sum(0) / 0.75, rtol=1e-5)
    model.eval()
    np.testing.assert_allclose(step(x)[0][1], ops.layer_norm(x), atol=1e-6)


def test_a_trained_model_saves_and_runs_at_any_batch_size(tmp_path):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm(8), ops.relu, nn.Dropout(), nn.Linear(8, 2))
    nn.SGD(model, lr=0.1).step(summed(model)(X)[1])
    with pytest.raises(ValueError, match=r"model\.eval\(\)"):
        rt.trace(model, X)
    rt.trace(model.eval(), X).save(tmp_path / "m.oarlock")
    got = rt.Predictor(tmp_path / "m.oarlock").run({"x": X[:5]})["output"]
    np.testing.assert_allclose(got, model(X[:5]), atol=1e-5)


def test_an_imported_graph_may_be_cut_and_is_left_as_it_is():
    graph = rt.trace(nn.Sequential(nn.Linear(4, 3), ops.relu, nn.Linear(3, 2)), X)
    before = {name: x.copy() for name, x in graph.constants.items()}
    trunk = nn.Imported(graph, outputs=graph.nodes[1].writes())
    assert trunk(x=X).shape == (32, 3) and len(trunk.parameters()) == 2
    nn.Adam(trunk).step(summed(trunk)(X)[1])
    np.testing.assert_equal(graph.constants, before)
    with pytest.raises(ValueError, match=r"no value named relu0\.y; did you mean relu_0\.y"):
        nn.Imported(graph, outputs=["relu0.y"])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"c": np.ones(2)}, "no parameter c"),
        ({"b": np.ones(3)}, r"shape \(3,\), not \(2,\)"),
        ({"b": np.ones(2, np.float32)}, "float32, not float64"),
        ({"b": np.full(2, np.inf)}, "norm is inf"),
    ],
)
def test_a_step_that_is_refused_moves_nothing(bad, message):
    params = {"a": np.ones(2), "b": np.ones(2)}
    optimizer = nn.Adam(params, max_norm=1)
    with pytest.raises((TypeError, ValueError, FloatingPointError), match=message):
        optimizer.step({"a": np.ones(2), **bad})
    assert params["a"].tolist() == [1, 1] and not optimizer.state


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.SGD({}, lr=-1), "lr >= 0"),
        (lambda: nn.Adam({}, betas=(1, 0.9)), "beta1"),
        (lambda: nn.SGD([np.ones(1)], lr=1), "nn.Module or a flat dict"),
        (lambda: nn.Module()(X), "no __call__"),
        (lambda: nn.Linear(0, 3), "inputs is 0"),
        (lambda: nn.Conv2d(4, 6, 3, groups=4), "4 groups"),
        (lambda: nn.Sequential(nn.Flatten), "layer 0"),
        (lambda: nn.BatchNorm(4)(X[:1]), "too few values"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_steps_leave_nothing_behind():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm(8), nn.Dropout(), nn.Linear(8, 2))
    step, optimizer = summed(model), nn.Adam(model, max_norm=1)
    optimizer.step(step(X)[1])
    tracemalloc.start()
    try:
        held = []
        for _ in range(2):
            for _ in range(300):
                optimizer.step(step(X)[1])
            gc.collect()  # which empties Python's free lists
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[1] - held[0] < 300 * 16
