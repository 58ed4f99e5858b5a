import copy
import io
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import oarlock as ol

torch = pytest.importorskip("torch")


def tensor(array, grad=False):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.tensor(array.astype(np.float32)).bfloat16()
    return torch.tensor(array, requires_grad=grad)


def arrays(case, returned):
    return [
        x.float().numpy().astype(ml_dtypes.bfloat16) if x.dtype == torch.bfloat16 else x.numpy()
        for x in case.flatten(returned)
    ]


def function_of(case):
    op = ol.to_torch(case.op)
    return lambda *tensors: op(*case.given(tensors))


def loss_of(case):
    function, weights = function_of(case), tensor(case.weights())
    return lambda *tensors: (case.flatten(function(*tensors))[0] * weights).sum()


def randn(*shape, grad=False, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=grad)


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def test_a_call_gives_what_the_direct_one_does(case):
    case.assert_gives(arrays(case, function_of(case)(*map(tensor, case.arrays()))))


def test_opcheck_passes(case):
    args = case.given(map(tensor, case.arrays()))
    torch.library.opcheck(ol.to_torch(case.op), tuple(args))


def test_opcheck_passes_with_gradients(differentiable):
    args = differentiable.given(tensor(x, grad=True) for x in differentiable.arrays())
    torch.library.opcheck(ol.to_torch(differentiable.op), tuple(args))


def test_backward_and_func_grad_match_differences(differentiable):
    loss, inputs = loss_of(differentiable), [tensor(x, grad=True) for x in differentiable.arrays()]
    differentiable.assert_gradients(torch.autograd.grad(loss(*inputs), inputs))
    by_func = torch.func.grad(loss, tuple(range(len(inputs))))(*(x.detach() for x in inputs))
    differentiable.assert_gradients(by_func)


@pytest.mark.parametrize("size", [2, 40])
def test_vmap_equals_a_loop_whichever_inputs_it_batches(case, size):
    for axes, stacked, expected in case.batches(size):
        found = torch.vmap(function_of(case), axes)(*map(tensor, stacked))
        case.assert_gives(arrays(case, found), expected)


def test_vmap_and_grad_compose_both_ways(differentiable):
    loss, (first, *rest) = loss_of(differentiable), map(tensor, differentiable.arrays())
    batch, axes = torch.stack([first, first * 2, first + 1]), (0, *[None] * len(rest))
    every = tuple(range(len(axes)))
    looped = [torch.func.grad(loss, every)(item, *rest) for item in batch]
    stacked = [torch.stack(column) for column in zip(*looped, strict=True)]
    torch.testing.assert_close(
        torch.vmap(torch.func.grad(loss, every), axes)(batch, *rest), stacked
    )
    total = torch.func.grad(lambda *x: torch.vmap(loss, axes)(*x).sum(), every)(batch, *rest)
    torch.testing.assert_close(total, [stacked[0], *(x.sum(0) for x in stacked[1:])])


def test_nested_vmap_and_batches_that_threads_share(ops):
    op, x, weights = ol.to_torch(ops.rms_norm), randn(300, 64), randn(7, 64)
    found = torch.vmap(torch.vmap(op, (0, None)), (None, 0))(x, weights)
    assert torch.equal(found, torch.stack([op(x, weight) for weight in weights]))


def test_vmap_refuses_what_cannot_be_stacked(ops):
    x = torch.ones(2, 3)
    with pytest.raises(NotImplementedError, match="value, whose length depends on the data"):
        torch.vmap(ol.to_torch(ops.positive))(x)
    with pytest.raises(ValueError, match="y is changed in place"):
        torch.vmap(ol.to_torch(ops.add_reversed), (None, 0))(x[0], x)
    first = ol.define("first(n: host i64[]) -> (y: i64[?])", np.arange, shape=lambda n: [n])
    with pytest.raises(ValueError, match=r"\(2,\) for one item of the batch, and \(1,\)"):
        torch.vmap(ol.to_torch(first))(torch.tensor([1, 2]))


def test_one_graph_serves_every_size(ops):
    windows, product, padded = map(ol.to_torch, (ops.windows, ops.product, ops.padded))

    def function(x):
        frames = windows(x, 3, 2)
        return product(frames, frames[:, :1]).sum(1), padded(x.detach(), pads=[1, 2])

    fast = compiled(function)
    for index, length in enumerate([11, 20, 33]):
        x = randn(length, grad=True, dtype=torch.float32)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found = fast(x)
        torch.testing.assert_close(found, function(x))
        grads = [torch.autograd.grad(y.sum(), x) for y in (found[0], function(x)[0])]
        torch.testing.assert_close(*grads)


def test_inductor_with_padded_strides_mut_and_saved_outputs(ops):
    norm, softmax, centre = map(ol.to_torch, (ops.rms_norm, ops.softmax, ops.centre))

    def function(x, weight, count):
        return centre(softmax(norm(x.t(), weight)), count)

    fast = compiled(function, "inductor")
    for rows in (3, 6):
        x, weight = randn(5, 32)[:, :rows].requires_grad_(), randn(5, grad=True)
        results = []
        for each in (fast, function):
            count = torch.zeros(())
            y = each(x, weight, count)
            results.append([y, count, *torch.autograd.grad(y, (x, weight), y.detach())])
        torch.testing.assert_close(*results)
        assert results[0][1] == 1


@pytest.mark.exhaustive
def test_inductor_on_every_form(case):
    # The tracer looks at the arrays that are being replaced, and can't read numpy's bfloat16.
    blank = case._replace(args=case.given(np.zeros(1) for _ in case.arrays()))
    fast = compiled(function_of(blank), "inductor")
    case.assert_gives(arrays(case, fast(*map(tensor, case.arrays()))))


def test_compiled_vmap_and_shape_functions(ops):
    norm, join = ol.to_torch(ops.rms_norm), ol.to_torch(ops.join)

    def function(x):
        return join([torch.vmap(norm)(x, x), x])

    fast = compiled(function)
    for x in (randn(3, 4), randn(5, 6)):
        torch.testing.assert_close(fast(x), function(x))


@pytest.fixture
def data_dependent():
    """What `fullgraph=True` implies after PyTorch 2.9."""
    settings = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
    with torch._dynamo.config.patch(settings):
        yield


def test_a_shape_that_depends_on_a_host_tensor_compiles(ops, data_dependent):
    repeat = ol.to_torch(ops.repeat)
    fast = compiled(lambda x, times: repeat(x, times) + 1)
    assert [len(fast(randn(3), torch.tensor([times]))) for times in (2, 4)] == [6, 12]


def test_a_bounded_output_has_a_length_that_depends_on_data(ops, data_dependent):
    op, x = ol.to_torch(ops.positive), torch.tensor([1.0, -1, 2, -2, -3])
    torch.library.opcheck(op, (x,))
    assert [y.tolist() for y in compiled(lambda x: op(x))(x)] == [[1, 2], [0, 2]]


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_sizes_open(ops, strict):
    softmax, join = ol.to_torch(ops.softmax), ol.to_torch(ops.join)
    repeat = ol.to_torch(ops.repeat)
    model = Module(lambda x: (join([softmax(x), x]) * 2, repeat(x[:, 0], [2])))
    sizes = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(model, (randn(3, 4),), dynamic_shapes=sizes, strict=strict)
    assert softmax in [node.target for node in program.graph.nodes]
    torch.export.save(program, file := io.BytesIO())
    x = randn(7, 4)
    torch.testing.assert_close(torch.export.load(file).module()(x), model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscripts_tracer_follows_sizes_into_arguments(ops):
    affine, repeat, halves = (ol.to_torch(op) for op in (ops.affine, ops.repeat, ops.halves))

    def function(x):
        return affine(x, x, shift=x.size(0)), *halves(repeat(x, [x.shape[0] - 1]))

    torch.jit.save(torch.jit.trace(function, randn(3)), file := io.BytesIO())
    x = randn(5)
    torch.testing.assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(x), function(x))


def test_mut_changes_the_tensor_and_its_version(ops):
    op, base = ol.to_torch(ops.add_reversed), torch.zeros(2, 6)
    torch.library.opcheck(op, (torch.ones(3), torch.ones(3)))
    op(base[0, ::2], torch.tensor([1.0, 2, 3]))
    torch.vmap(op, out_dims=None)(base, base)
    assert base.tolist() == [[3, 1, 2, 2, 1, 3], [0] * 6]
    loss = (base * randn(6, grad=True)).sum()
    op(base, base)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    for args in [
        (torch.ones(2, requires_grad=True) * 1, base[0, :2]),
        (base[0, :2], torch.ones(2, requires_grad=True)),
    ]:
        with pytest.raises(NotImplementedError, match="no gradient through a mut input"):
            op(*args)


def test_a_view_shares_memory_unless_it_has_its_own_gradient(ops):
    x = randn(2, 3, grad=True)
    assert ol.to_torch(ops.reshape)(x, torch.tensor([6])).data_ptr() == x.data_ptr()
    ol.to_torch(ops.reversal)(x).sum().backward()
    assert torch.equal(x.grad, -torch.ones_like(x))


def test_backward_takes_strided_and_zero_stride_gradients(ops):
    x, weight = randn(4, 6, grad=True), randn(6, grad=True)
    peer = lambda x, weight: torch.nn.functional.rms_norm(x, [6], weight, 1e-6)  # noqa: E731
    for loss in (torch.sum, lambda y: torch.cat([y, x], 1).square().sum(), lambda y: y.t()[0, 1]):
        ours, theirs = (loss(f(x, weight)) for f in (ol.to_torch(ops.rms_norm), peer))
        torch.testing.assert_close(*(torch.autograd.grad(y, (x, weight)) for y in (ours, theirs)))


def test_dense_tensors_are_not_copied(ops):
    x, address = randn(4, 3, grad=True), ol.to_torch(ops.address)
    assert address(x) == x.data_ptr()
    assert torch.vmap(address)(x).tolist() == [row.data_ptr() for row in x]


def test_only_what_is_needed_is_computed_and_kept(ops):
    assert ol.to_torch(ops.keeps)(torch.ones(2, requires_grad=True))
    y = ol.to_torch(ops.row_sums)(torch.ones(2, 3, requires_grad=True))
    assert y.grad_fn.saved_tensors == ()


def test_second_derivatives(ops):
    cube, x = ol.to_torch(ops.cube), randn(4, grad=True)
    assert torch.autograd.gradgradcheck(cube, x)
    assert torch.autograd.gradgradcheck(ol.to_torch(ops.exponential), x)
    hessian = torch.func.jacrev(torch.func.grad(lambda x: cube(x).sum()))(x)
    torch.testing.assert_close(hessian, torch.diag(6 * x))
    [grad] = torch.autograd.grad(ol.to_torch(ops.shifted)(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="shifted_grad has no gradient"):
        grad.sum().backward()


def test_forward_mode_is_an_error(ops):
    cube, x = ol.to_torch(ops.cube), randn(3)
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.func.jvp(cube, (x,), (x,))
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.func.hessian(lambda x: cube(x).sum())(x)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        cube(torch.autograd.forward_ad.make_dual(x, x))
    with pytest.raises(NotImplementedError, match="no forward-mode"), torch.no_grad():
        torch.func.jacfwd(torch.vmap(lambda x: ol.to_torch(ops.join)([x[None]])))(x)


def test_forward_mode_may_pass_an_op_by(ops):
    cube, x, c = ol.to_torch(ops.cube), randn(3), randn(2, 3)
    found = torch.vmap(lambda c: torch.func.hessian(lambda x: (x * x * cube(c)).sum())(x))(c)
    torch.testing.assert_close(found, torch.diag_embed(2 * c**3))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(ops, reentrant):
    softmax, x = ol.to_torch(ops.softmax), randn(2, 3, grad=True)
    torch.utils.checkpoint.checkpoint(softmax, x, use_reentrant=reentrant)[0, 0].backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(x.softmax(1)[0, 0], x)[0])


def test_the_operator_compiles_alone_and_below_a_frame_that_is_skipped(ops):
    cube, x = ol.to_torch(ops.cube), randn(3, grad=True)
    skipped = torch.compiler.disable(lambda x: cube(x), recursive=False)
    for function in (compiled(cube), torch.compile(lambda x: skipped(x), backend="aot_eager")):
        torch.testing.assert_close(torch.autograd.grad(function(x).sum(), x)[0], 3 * x * x)


def test_at_a_graph_break_a_kernel_is_not_compiled():
    traced = []

    def kernel(x):
        traced.append(torch.compiler.is_compiling())
        return x[x > 0]

    op = ol.to_torch(ol.define("above_zero(x: T[n]) -> (y: T[<=n])", kernel))
    fast = torch.compile(lambda x: op(x * 2) + 1, backend="aot_eager")
    assert [fast(torch.tensor([x, 1.0])).tolist() for x in (-1, 2)] == [[3], [5, 3]]
    assert traced == [False, False]


def test_a_shape_function_reads_a_literal_host_tensor_while_tracing():
    text = "count(x: T[], n: host i64[]) -> (y: T[?])"
    count = ol.to_torch(ol.define(text, lambda x, n: np.full(n, x), shape=lambda x, n: [n]))
    program = torch.export.export(Module(lambda x: count(x, torch.tensor(3))), (randn(),))
    assert program.module()(randn()).shape == (3,)
    assert torch.vmap(count, (0, None))(randn(2), torch.tensor(3)).shape == (2, 3)


def test_an_op_that_waits_for_the_card_is_kept_out_of_cuda_graphs(ops):
    assert torch.Tag.cudagraph_unsafe in ol.to_torch(ops.positive).tags
    assert torch.Tag.cudagraph_unsafe not in ol.to_torch(ops.cube).tags


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_a_gradient_that_would_be_lost_is_an_error(ops, wrap):
    reverse, moments = ol.to_torch(ops.reverse), ol.to_torch(ops.moments)
    y = wrap(lambda x: reverse(x))(torch.ones(3, requires_grad=True))
    with pytest.raises(NotImplementedError, match="reverse has no gradient"):
        y.sum().backward()
    x, function = randn(3, grad=True), wrap(lambda *args: moments(*args))
    function(x, torch.tensor(2.0).double())[0].backward()
    assert x.grad.tolist() == [2, 2, 2]
    with pytest.raises(NotImplementedError, match="doesn't take grad_squares"):
        sum(function(x, randn())).backward()
    with pytest.raises(NotImplementedError, match="yields no grad_gain"):
        function(x, randn(grad=True))[0].backward()


def test_errors_keep_their_types_and_words(ops):
    with pytest.raises(ValueError, match=r"weight has shape \(3,\), expected \(n,\) with n = 4"):
        ol.to_torch(ops.rms_norm)(randn(2, 4, grad=True), randn(3))
    with pytest.raises(TypeError, match="pads is missing"):
        ol.to_torch(ops.padded)(randn(2))
    with pytest.raises(ol.KernelError, match="item 99"):
        ol.to_torch(ops.fails)("chunk")
    with pytest.raises(TypeError, match="takes one op"):
        ol.to_torch(np.add)
    with pytest.raises(TypeError, match="cannot express the default of cap"):
        ol.to_torch(ol.define("capped(cap: float | None = inf) -> ()", print))


def test_handles_keep_their_variant_and_knobs(ops):
    handles = ops.which, ops.which.using("plain"), ops.which.using("plain", tile=9)
    found = [ol.to_torch(op)(torch.ones(3)).tolist() for op in handles]
    assert found == [[0, 32], [1, 7], [1, 9]]


def test_an_edited_op_is_a_new_operator(edited):
    model, x = Module(None), torch.ones(3)
    fast = compiled(model)
    for op, expected in [(edited.old, [1]), (edited.new, [2, 2]), (edited.old, [1])]:
        model.function = ol.to_torch(op)
        assert fast(x).tolist() == copy.deepcopy(model)(x).tolist() == expected
    assert ol.to_torch(ol.load(edited.path).fill) is ol.to_torch(edited.new)


def test_python_ops_of_one_name_stay_apart():
    made = [ol.define("twin(x: T[n]) -> (y: T[n])", function) for function in (np.sign, np.square)]
    assert [ol.to_torch(op)(torch.tensor([3.0])).item() for op in made] == [1, 9]


def test_the_name_is_the_same_in_another_process(edited):
    code = (
        "import sys, oarlock as ol; from oarlock.adapters.marshalling import identify;"
        "print(identify(ol.load(sys.argv[1]).fill).replace('.', '__'))"
    )
    name = subprocess.check_output([sys.executable, "-c", code, edited.path], text=True).strip()
    assert str(ol.to_torch(edited.new)) == f"oarlock.{name}.default"


def test_a_built_in():
    softmax, x = ol.to_torch(ol.ops.softmax), randn(3, 4, 5, grad=True)
    results = torch.vmap(softmax)(x, axis=0), x.softmax(1)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, x) for y in results))
