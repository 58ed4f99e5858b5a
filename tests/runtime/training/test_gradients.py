"""`rt.grad` and `rt.value_and_grad`."""

import collections
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oarlock as ol
from oarlock import runtime as rt

ops = ol.ops


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def by_differences(function, x, step=1e-6):
    gradient = np.zeros_like(x)
    for index in np.ndindex(x.shape):
        move = np.zeros_like(x)
        move[index] = step
        gradient[index] = (function(np.asarray(x + move)) - function(np.asarray(x - move))) / (
            2 * step
        )
    return gradient


def positives():
    return ol.define(
        "above_zero(x: T[n]) -> (y: T[<=n])",
        lambda x: x[x > 0],
        grad=lambda x, grad_y: np.where(x > 0, np.append(grad_y, 0)[np.cumsum(x > 0) - 1], 0),
    )


def saving():
    return ol.define(
        "cube(x: T[...], k: float = 2) -> (y: T[...], unused: T[...], square: saved T[...])",
        lambda x, k: (k * x**3, -x, x * x),
        grad=lambda square, k, grad_y, grad_unused: 3 * k * square * grad_y - grad_unused,
    )


FUNCTIONS = {
    "fan-out": lambda x: ops.tanh(x) * x + x / (x * x + 1.0) - x,
    "one value twice in a node": lambda x: x * x + (x + x),
    "broadcast": lambda x: (ops.sum(x, [0]) * normal(5, 1, 1)) - ops.mean(x, [1], True) / 3.0,
    "reflected operators": lambda x: 2.0 - normal(2, 3) @ x * 3.0 + 1.0 / ops.exp(ops.sum(x, [0])),
    "views": lambda x: ops.squeeze(ops.expand_dims(ops.reshape(x, [2, -1]), [0])) * normal(2, 6),
    "an unused part": lambda x: ops.split(x, [1, 2, 1], axis=1)[1],
    "lists": lambda x: ops.concat([x, normal(3, 2), ops.exp(x), x], axis=1) * normal(3, 14),
    "integers on the way": lambda x: ops.gather(x, ops.argmax(x, axis=0)),
    "a mask": lambda x: ops.where(ops.greater(x, np.zeros(())), x * x, ops.sigmoid(x)),
    "a computed shape": lambda x: ops.broadcast_to(ops.max(x), ops.shape(x)) * x,
    "a saved output": lambda x: saving()(x, k=0.5)[0],
    "a default attribute": lambda x: ops.add(*saving()(x)),
    "a bounded output": lambda x: ops.exp(ops.expand_dims(positives()(ops.flatten(x)), [0])),
    "a spelled-out norm": lambda x: x / ops.sqrt(ops.mean(x * x, [-1], True) + 1e-3),
    "a fused activation": lambda x: ops.matmul(x, x, transpose_b=True, activation="gelu"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_gradient_equals_differences(name):
    def loss(x):
        return ops.sum(ops.tanh(FUNCTIONS[name](x) / 4.0))

    x = normal(3, 4)
    value, gradient = rt.value_and_grad(loss)(x)
    np.testing.assert_allclose(value, loss(x), rtol=1e-12)
    np.testing.assert_allclose(gradient, by_differences(loss, x), rtol=1e-5, atol=1e-8)


def test_traced_values_have_powers_signs_and_comparisons():
    x = np.array([-2.0, 3.0])
    gradient = rt.grad(lambda x: ops.sum(ops.where(x > 0, (+x) ** 3, abs(x) * 5)))(x)
    assert gradient.tolist() == [-5, 27]


def test_a_users_cxx_op_takes_part(repo):
    op = ol.load(repo / "examples" / "custom_op" / "rms_norm.cc").rms_norm
    x, weight = normal(3, 4), normal(4)
    gradient = rt.grad(lambda weight, x: ops.sum(ops.exp(op(x, weight, eps=0.1))))(weight, x)
    expected = by_differences(lambda weight: np.exp(op(x, weight, eps=0.1)).sum(), weight)
    np.testing.assert_allclose(gradient, expected, rtol=1e-6)


def test_gradients_have_the_form_of_the_parameters_and_share_no_memory():
    pair = collections.namedtuple("pair", "a b")
    params = {"sum": pair(np.ones(2), np.ones(2)), "unused": [np.ones((2, 3), np.float32)]}
    params |= {"sum.0": np.float64(3), 7: np.ones(0)}
    grads = rt.grad(lambda p: ops.sum(p["sum"].a + p["sum"].b) * p["sum.0"])(params)
    assert list(grads) == list(params) and grads["sum.0"] == 4 and grads[7].shape == (0,)
    assert grads["sum"].a.tolist() == grads["sum"].b.tolist() == [3, 3]
    assert not np.shares_memory(*grads["sum"])
    np.testing.assert_array_equal(grads["unused"][0], np.zeros((2, 3), np.float32), strict=True)


@pytest.mark.parametrize(("loss", "expected"), [(lambda p, x: p, 1), (lambda p, x: ops.sum(x), 0)])
def test_the_loss_may_be_the_parameter_or_ignore_it(loss, expected):
    assert rt.grad(loss)(np.array(2.0), np.ones(3)) == expected


def test_a_function_is_traced_once_for_each_signature():
    traces = []

    def loss(w, x, *, k=1):
        traces.append(k)
        return ops.sum(w * x) * k

    gradient, w = rt.grad(loss), np.ones(2)
    assert [gradient(w, x)[0] for x in (w, 2 * w, np.ones((3, 2)), w)] == [1, 2, 3, 1]
    assert len(traces) == 2
    assert [gradient(w, w, k=k)[0] for k in (5, 6, 5)] == [5, 6, 5]
    assert gradient(w.astype(np.float32), w.astype(np.float32)).dtype == np.float32
    assert traces == [1, 1, 5, 6, 1]


def test_aux_comes_back_and_needs_no_gradient():
    def loss(w):
        return ops.sum(w * w), {"best": ops.argmax(w), "floor": [ops.floor(w)], "note": "text"}

    (value, aux), gradient = rt.value_and_grad(loss, has_aux=True)(np.array([0.5, 2.0]))
    assert (value, gradient.tolist(), aux["best"], aux["note"]) == (4.25, [1, 4], 1, "text")
    assert rt.grad(loss, has_aux=True)(np.array([1.5]))[1]["floor"][0].tolist() == [1]


def test_threads_share_one_function():
    gradient = rt.grad(lambda x: ops.sum(x * x))
    xs = [normal(1 + i % 20, seed=i) for i in range(60)]
    with ThreadPoolExecutor(4) as pool:
        for x, got in zip(xs, pool.map(gradient, xs), strict=True):
            np.testing.assert_array_equal(got, 2 * x)


def plain(x):
    return ol.define("plain(x: T[...]) -> (y: T[...])", lambda x: x)(x)


def one_sided(x):
    grad = "(grad_y) -> (grad_a)", lambda grad_y: grad_y
    return ol.define("lopsided(a: T[n], b: T[n]) -> (y: T[n])", np.add, grad=grad)(x, x)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: ops.sum(plain(x)), rt.ModelError, r"python\.plain has no gradient: give it"),
        (lambda x: ops.sum(ops.floor(x)), rt.ModelError, r"oarlock\.floor has no gradient"),
        (lambda x: ops.sum(one_sided(x)), rt.ModelError, "lopsided has no gradient by b"),
        (lambda x: ops.sum(x if ops.sum(x) > 0 else -x), TypeError, "control flow"),
        (lambda x: ops.sum(x) / len(positives()(x)), TypeError, "depends on data"),
        (lambda x: x, ValueError, r"the loss has shape \(3,\), expected a scalar"),
        (lambda x: ops.argmax(x), TypeError, "the loss has dtype int64"),
        (lambda x: (ops.sum(x), x), TypeError, "has_aux=True"),
        (rt.grad(ops.sum), TypeError, "differentiated again"),
    ],
)
def test_what_has_no_gradient_is_refused(function, error, message):
    with pytest.raises(error, match=message):
        rt.grad(function)(np.ones(3))


def test_an_absent_parameter_has_no_gradient():
    params = {"bias": None, "weight": np.ones((2, 1))}
    grads = rt.grad(lambda p, x: ops.sum(ops.matmul(x, p["weight"], p["bias"])))(params, np.eye(2))
    np.testing.assert_equal(grads, {"bias": None, "weight": np.ones((2, 1))})


def test_a_parameter_may_be_compared_with_its_first_value():
    start = np.array([1.0, 2.0])
    assert rt.grad(lambda w: ops.sum(w * start))(start).tolist() == [1, 2]


def test_an_op_without_a_gradient_may_work_on_the_data():
    assert rt.grad(lambda w, x: ops.sum(w * plain(x)))(np.ones(1), np.full(1, 3.0)) == 3


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"w": np.ones(2, int)}, "params.w has dtype int64"),
        ({"w": 1.0}, "params.w is of type float"),
        ({}, "no array"),
    ],
)
def test_parameters_are_floating_point_arrays(params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rt.grad(lambda params: None)(params)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda w, x: ops.sum(ops.exp(ops.log(ops.tanh(w) - 2.0))),
            r"the loss is NaN: oarlock\.log .*made the first one, from x between -2 and -1",
        ),
        (
            lambda w, x: ops.sum(ops.exp(w * 1e3) * w - ops.exp(w * 2e3)),
            r"oarlock\.subtract .*; the infinity comes from oarlock\.",
        ),
        (lambda w, x: ops.sum(w * x), r"the input x has one, which oarlock\.multiply .*reads"),
        (lambda w, x: ops.sum(ops.sqrt(w) * w), r"the gradient by w is NaN: oarlock\.sqrt_grad"),
    ],
)
def test_a_nan_is_traced_to_the_op_that_made_it(function, message):
    arguments = np.array([0.0, 9.0]), np.array([1, np.nan])
    with pytest.raises(FloatingPointError, match=message):
        rt.value_and_grad(function)(*arguments)
    loss, gradient = rt.value_and_grad(function, check_nan=False)(*arguments)
    assert np.isnan(loss) or np.isnan(gradient).any()


def test_bfloat16_activations_keep_the_loss_and_move_gradients_by_a_rounding():
    def loss(weights, x):
        for weight in weights:
            x = ops.tanh(ops.layer_norm(x @ weight))
        return ops.mean(x * x)

    weights = [normal(32, 32, seed=i).astype(np.float32) for i in range(3)]
    x = normal(16, 32).astype(np.float32)
    exact_loss, exact = rt.value_and_grad(loss)(weights, x)
    mixed_loss, mixed = rt.value_and_grad(loss, activation_dtype="bfloat16")(weights, x)
    assert mixed_loss == exact_loss
    for got, want in zip(mixed, exact, strict=True):
        assert got.dtype == np.float32
        assert 1e-4 < np.linalg.norm(got - want) / np.linalg.norm(want) < 2e-2


@pytest.mark.parametrize(
    "last", [lambda y: ops.max(y, [1]), lambda y: ops.clip(y, max=np.array(0.7, np.float32))]
)
def test_bfloat16_activations_spare_what_a_gradient_compares(last):
    def loss(bias, x):
        return ops.sum(last(x + bias))

    bias, x = np.zeros(8, np.float32), normal(16, 8).astype(np.float32)
    mixed = rt.grad(loss, activation_dtype="bfloat16")(bias, x)
    np.testing.assert_array_equal(mixed, rt.grad(loss)(bias, x))
