import ctypes
import pickle
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest

import oarlock as ol
from oarlock.op_registry import foreign

paddle = pytest.importorskip("paddle")


def tensor(array, grad=False):
    array = np.asarray(array)
    if array.dtype == ml_dtypes.bfloat16:
        return tensor(array.astype(np.float32)).astype("bfloat16")
    return paddle.to_tensor(array, place=paddle.CPUPlace(), stop_gradient=not grad)


def array_of(x):
    return x.numpy().view(ml_dtypes.bfloat16) if x.dtype == paddle.bfloat16 else x.numpy()


def test_a_call_gives_what_the_direct_one_does(case):
    returned = ol.to_paddle(case.op)(*case.given(map(tensor, case.arrays())))
    case.assert_gives(map(array_of, case.flatten(returned)))


def test_backward_matches_differences(differentiable):
    inputs = [tensor(x, grad=True) for x in differentiable.arrays()]
    returned = ol.to_paddle(differentiable.op)(*differentiable.given(inputs))
    (differentiable.flatten(returned)[0] * tensor(differentiable.weights())).sum().backward()
    differentiable.assert_gradients([x.grad.numpy() for x in inputs])


def test_paddle_grad_may_ask_about_one_input_of_several(differentiable):
    for index, expected in enumerate(differentiable.gradients()):
        inputs = [tensor(x, grad=True) for x in differentiable.arrays()]
        returned = ol.to_paddle(differentiable.op)(*differentiable.given(x * 1 for x in inputs))
        loss = (differentiable.flatten(returned)[0] * tensor(differentiable.weights())).sum()
        np.testing.assert_allclose(paddle.grad(loss, inputs[index])[0].numpy(), expected, atol=1e-7)


def test_it_trains_inside_a_layer(ops):
    norm = ol.to_paddle(ops.rms_norm)

    class Norm(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.weight = self.create_parameter([4])

        def forward(self, x):
            return norm(x, self.weight)

    x, goal = (
        np.random.default_rng(0).standard_normal((32, 4), np.float32),
        np.float32([1, 2, 3, 4]),
    )
    layer, target = Norm(), tensor(ops.rms_norm(x, goal))
    optimizer = paddle.optimizer.SGD(1.0, layer.parameters())
    for _ in range(50):
        paddle.nn.functional.mse_loss(layer(tensor(x)), target).backward()
        optimizer.step()
        optimizer.clear_grad()
    np.testing.assert_allclose(layer.weight.numpy(), goal, rtol=1e-4)


def test_strided_inputs_and_gradients(ops):
    data = np.arange(6.0).reshape(2, 3)
    x = tensor(data, grad=True)
    transposed = x.t()
    y = ol.to_paddle(ops.cube)(transposed)
    (paddle.concat([y, y], 1).t()[:2].sum() + y.sum()).backward()
    np.testing.assert_array_equal(x.grad.numpy(), 6 * data**2)


def test_dense_tensors_are_not_copied(ops):
    x = tensor(np.ones(5), grad=True)
    assert ol.to_paddle(ops.address)(x).item() == x.data_ptr()


def test_mut_bounded_and_dtype_attributes(ops):
    y, x = tensor(np.float32([1, 1, -9])), tensor(np.float32([1, 2, 3]))
    assert ol.to_paddle(ops.add_reversed)(y, x) is None
    assert [z.tolist() for z in ol.to_paddle(ops.positive)(y)] == [[4, 3], [0, 1]]
    assert ol.to_paddle(ops.convert)(x, to=paddle.float64).dtype == paddle.float64
    with pytest.raises(NotImplementedError, match="none through a mut input"):
        ol.to_paddle(ops.add_reversed)(y, tensor(x.numpy(), grad=True))


def test_changing_what_the_gradient_needs_is_an_error(ops):
    x = tensor(np.ones(3), grad=True) * 1
    y = ol.to_paddle(ops.cube)(x)
    x.add_(x.detach())
    with pytest.raises(Exception, match="changed in place"):
        y.sum().backward()
    y = ol.to_paddle(ops.exponential)(x).scale_(2)
    with pytest.raises(Exception, match="needs y, which has since been changed in place"):
        y.sum().backward()


def test_an_output_that_the_gradient_does_not_need_may_be_changed(ops):
    x = tensor([1.0, 2.0], grad=True)
    ol.to_paddle(ops.cube)(x).scale_(2).sum().backward()
    assert x.grad.tolist() == [6, 24]


def test_a_view_may_have_its_own_gradient(ops):
    x = tensor([1.0, 2.0], grad=True)
    ol.to_paddle(ops.reversal)(x).sum().backward()
    assert x.grad.tolist() == [-1, -1]


def test_second_derivatives(ops):
    x = tensor([1.0, 2.0], grad=True)
    [grad] = paddle.grad(ol.to_paddle(ops.cube)(x).sum(), x, create_graph=True)
    assert paddle.grad(grad.sum(), x)[0].tolist() == [6, 12]
    [grad] = paddle.grad(ol.to_paddle(ops.exponential)(x).sum(), x, create_graph=True)
    np.testing.assert_allclose(paddle.grad(grad.sum(), x)[0].numpy(), np.exp([1, 2]))
    [grad] = paddle.grad(ol.to_paddle(ops.shifted)(x).sum(), x, create_graph=True)
    with pytest.raises(Exception, match="shifted_grad has no gradient"):
        grad.sum().backward()


def test_a_retained_graph_may_be_passed_through_again(differentiable):
    inputs = [tensor(x, grad=True) for x in differentiable.arrays()]
    returned = ol.to_paddle(differentiable.op)(*differentiable.given(inputs))
    loss = (differentiable.flatten(returned)[0] * tensor(differentiable.weights())).sum()
    loss.backward(retain_graph=True)
    differentiable.assert_gradients([x.numpy() for x in paddle.grad(loss, inputs, None, True)])
    loss.backward()
    differentiable.assert_gradients([x.grad.numpy() / 2 for x in inputs])


def test_a_second_pass_through_a_freed_graph_is_an_error(ops):
    y = ol.to_paddle(ops.cube)(tensor(2.0, grad=True))
    y.backward()
    with pytest.raises(Exception, match="retain_graph=True"):
        y.backward()


@pytest.mark.parametrize("name", ["cube", "exponential"])
def test_a_gradient_penalty_goes_back_through_the_op(ops, name):
    def gradient(function):
        x = tensor([0.5, 1.0], grad=True)
        y = function(x)
        [slope] = paddle.grad((y * y).sum(), x, create_graph=True)
        (y + slope * slope).sum().backward()
        return x.grad.numpy()

    plain = {"cube": lambda x: x * x * x, "exponential": paddle.exp}[name]
    np.testing.assert_allclose(gradient(ol.to_paddle(getattr(ops, name))), gradient(plain))


def test_a_pass_gets_nothing_from_one_that_failed(ops):
    x = tensor(np.ones(2), grad=True)
    first, second = ol.to_paddle(ops.halves)(x)
    failing = second * 1 * 1 * 1
    hook = second.register_hook(lambda grad: 1 / 0)
    with pytest.raises(Exception, match="division by zero"):
        (first + failing).backward(retain_graph=True)
    hook.remove()
    second.backward()
    assert x.grad.tolist() == [0, 1]


def test_what_the_gradient_needs_is_freed_with_the_graph(ops):
    weight = np.ones(3)
    is_alive = weakref.ref(weight)
    y = ol.to_paddle(ops.product)(tensor(np.ones(3), grad=True), paddle.from_dlpack(weight))
    del weight
    y.backward(retain_graph=True)
    assert is_alive() is not None
    y.backward()
    assert is_alive() is None


def test_hooks_of_the_user_see_and_change_the_gradients(ops):
    x = tensor([1.0, 2.0], grad=True)
    with paddle.autograd.saved_tensors_hooks(paddle.Tensor.numpy, paddle.to_tensor):
        y = ol.to_paddle(ops.cube)(x)
    y.register_hook(lambda grad: grad * tensor([1.0, 10.0]))
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad.tolist() == [6, 240]


def recomputed(function, *inputs, use_reentrant=False):
    from paddle.distributed.fleet.utils import recompute

    return recompute(function, *inputs, use_reentrant=use_reentrant, preserve_rng_state=False)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recompute_gives_the_same_gradients(differentiable, use_reentrant):
    function = ol.to_paddle(differentiable.op)
    inputs = [tensor(x, grad=True) for x in differentiable.arrays()]

    def block(*inputs):
        return differentiable.flatten(function(*differentiable.given(x * 1 for x in inputs)))[0] * 1

    y = recomputed(block, *inputs, use_reentrant=use_reentrant)
    (y * tensor(differentiable.weights())).sum().backward()
    differentiable.assert_gradients([x.grad.numpy() for x in inputs])


@pytest.mark.parametrize("cut", [lambda x: x.t(), lambda x: x[1:], lambda x: x[:, 1:]])
def test_recompute_gives_a_view_its_own_elements_back(ops, cut):
    gradients = []
    for cube in (ol.to_paddle(ops.cube), lambda x: x**3):
        x = tensor(np.arange(6.0).reshape(2, 3), grad=True)
        run = recomputed if not gradients else lambda block, x: block(x)
        run(lambda x, cube=cube: cube(cut(x * 1)), x).sum().backward()
        gradients.append(x.grad.numpy())
    np.testing.assert_allclose(*gradients)


@pytest.mark.parametrize("name", ["cube", "exponential"])  # One keeps x, and the other y.
def test_recompute_frees_what_the_gradient_needs(ops, name):
    function, size = ol.to_paddle(getattr(ops, name)), 1 << 16

    def held_arrays(run):
        before = paddle.base.core.host_memory_stat_current_value("Allocated", 0)
        y = run(lambda x: function(function(function(x * 1) * 1) * 1).sum(), x)
        held = paddle.base.core.host_memory_stat_current_value("Allocated", 0) - before
        held += tracemalloc.get_traced_memory()[0]  # Our outputs may be numpy's memory.
        del y
        return round(held / (8 * size))

    x = tensor(np.zeros(size), grad=True)
    recomputed(lambda x: x * 1, x)  # It imports much.
    tracemalloc.start()
    try:
        assert held_arrays(lambda block, x: block(x)) >= 3
        assert held_arrays(recomputed) == 0
    finally:
        tracemalloc.stop()


def test_it_serves_where_a_plain_function_does(ops, monkeypatch):
    cube, x = ol.to_paddle(ops.cube), tensor([1.0, 2.0])
    monkeypatch.setattr(paddle.Tensor, "cubed", cube, raising=False)
    assert x.cubed().tolist() == paddle.jit.to_static(cube)(x).tolist() == [1, 8]


def test_the_function_can_be_pickled(ops):
    x = tensor([1.0, 2.0], grad=True)
    pickle.loads(pickle.dumps(ol.to_paddle(ops.cube)))(x).sum().backward()
    assert x.grad.tolist() == [3, 12]


def test_empty_tensors_have_gradients(ops):
    x, weight = tensor(np.ones((0, 3)), grad=True), tensor(np.ones(3), grad=True)
    ol.to_paddle(ops.rms_norm)(x, weight).sum().backward()
    assert (x.grad.shape, weight.grad.tolist()) == ([0, 3], [0, 0, 0])
    x = tensor([1.0], grad=True)
    paddle.concat(ol.to_paddle(ops.halves)(x)).sum().backward()
    assert x.grad.tolist() == [1]


def test_a_gradient_that_would_be_lost_is_an_error(ops):
    moments, x = ol.to_paddle(ops.moments), tensor(np.ones(2), grad=True)
    moments(x, tensor(2.0))[0].backward()
    assert x.grad.tolist() == [2, 2]
    with pytest.raises(Exception, match="doesn't take grad_squares"):
        sum(moments(x, tensor(2.0))).backward()
    with pytest.raises(Exception, match="yields no grad_gain"):
        moments(x, tensor(2.0, grad=True))[0].backward()
    with pytest.raises(Exception, match="reverse has no gradient"):
        ol.to_paddle(ops.reverse)(x.astype("float32")).sum().backward()


def test_handles_keep_their_code(edited):
    x = tensor(np.ones(3, np.float32))
    assert [ol.to_paddle(op)(x).tolist() for op in (edited.old, edited.new)] == [[1], [2, 2]]


def test_to_static_runs_the_op_between_its_graphs_but_cannot_hold_it_in_one(ops):
    cube = ol.to_paddle(ops.cube)

    def model(x):
        return cube(x * 2) + 1

    static = paddle.jit.to_static(model, full_graph=False)
    for value in (1.0, 2.0):
        x = tensor([value], grad=True)
        y = static(x)
        y.backward()
        assert (y.item(), x.grad.item()) == (8 * value**3 + 1, 24 * value**2)
    with pytest.raises(TypeError, match=r"cube: ol\.to_paddle is for dynamic mode"):
        paddle.jit.to_static(model, full_graph=True)(x)


def test_a_strided_view_is_read_and_changed_where_it_is(layouts):
    expected = np.arange(48, dtype=np.float32).reshape(3, 2, 8)
    whole = paddle.to_tensor(expected)
    facts = [whole.data_ptr() + 32, 16, 1]
    y, found = ol.to_paddle(layouts.read_rows_16)(whole[:, 1])
    assert found.tolist() == facts and y.tolist() == expected[:, 1].tolist()
    assert ol.to_paddle(layouts.bump_rows_16)(whole[:, 1]).tolist() == facts
    assert ol.to_paddle(layouts.bump_rows_16)(whole[:, 0, 1:4])[0].item() % 16 == 0
    expected[:, 1] += 1
    expected[:, 0, 1:4] += 1
    assert whole.tolist() == expected.tolist()


def test_each_dtype_passes_but_uint16_which_paddle_mistakes(layouts, rare):
    x, read = foreign.convert(rare, paddle.empty([0])), ol.to_paddle(layouts.read_dense)
    if rare.dtype == np.uint16:
        with pytest.raises(TypeError, match="y is uint16, which Paddle would take for bfloat16"):
            read(x)
        return
    y, _ = read(x)
    assert y.dtype == getattr(paddle, rare.dtype.name)
    assert ctypes.string_at(y.data_ptr(), rare.nbytes) == rare.tobytes()


def test_complex_gradients_are_those_of_paddles_own_operators(complex_ops):
    def gradients(twist, phasor, energy):
        a, b = np.random.default_rng(0).standard_normal((2, 6)).view(complex)
        inputs = [paddle.to_tensor(x, stop_gradient=False) for x in (a, b, a.imag.copy())]
        y = twist(*inputs[:2]) * phasor(inputs[2])
        loss = energy(y + inputs[0]) + (y * inputs[1]).real().sum()
        return [grad.numpy() for grad in paddle.grad(loss, inputs)]

    expected = gradients(
        lambda a, b: a * a * b.conj(),
        lambda x: paddle.complex(x.cos(), x.sin()),
        lambda x: (x * x.conj()).real().sum(),
    )
    found = gradients(*map(ol.to_paddle, vars(complex_ops).values()))
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-12, strict=True)
