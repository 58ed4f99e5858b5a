"""`strided` and `aligned`: what reaches a kernel as it is, and what is copied."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import oarlock as ol
from oarlock import runtime as rt
from oarlock.op_registry import _native, dtypes, introspection

LAYOUTS = ["dense", "rows", "all", "dense_16", "rows_16", "all_16", "rows_2", "rows_4096"]
examples = settings(max_examples=300, deadline=None, derandomize=True)


@pytest.fixture(scope="module")
def ops():
    flags = ["-O1", "-Wall", "-Wextra", "-Werror"]
    return ol.load(Path(__file__).with_name("layouts.cc"), flags=flags)


def address(x):
    return x.__array_interface__["data"][0]


def numbers(*shape, dtype="f4", offset=0):
    """0, 1, 2 and so on, from `offset` elements past the start of a page."""
    count, size = np.prod(shape, dtype=int), np.dtype(dtype).itemsize
    block = np.zeros((count + offset) * size + 4096, "u1")
    x = np.ndarray(shape, dtype, block, -address(block) % 4096 + offset * size)
    x[...] = np.arange(count).reshape(shape)
    return x


def places(x):
    """The address of each element, found the long way."""
    steps = sum(i * stride for i, stride in zip(np.indices(x.shape), x.strides, strict=True))
    return address(x) + np.broadcast_to(steps, x.shape)


def share(a, b):
    return bool(set(places(a).flat) & set(places(b).flat))


def meets(x, layout):
    """The contract, from the elements' addresses."""
    kind, _, declared = layout.partition("_")
    at, alignment = places(x), max(int(declared or 1), x.itemsize)
    if kind == "dense":
        return at.flat[0] % alignment == 0 and (np.diff(at.ravel()) == x.itemsize).all()
    at = np.atleast_1d(at)
    return (
        (at % x.itemsize == 0).all()
        and (at[..., 0] % alignment == 0).all()
        and all((np.diff(at, axis=axis) >= 0).all() for axis in range(at.ndim))
        and (kind == "all" or (np.diff(at) == x.itemsize).all())
    )


@st.composite
def slices_of(draw, base, shape):
    """A view with this shape, made as users make them: by slicing and transposing."""
    order = draw(st.permutations(range(len(shape))) | st.just(range(len(shape))))
    index = []
    for dim, whole in zip((shape[axis] for axis in order), base.shape, strict=True):
        step = draw(st.sampled_from([1, 1, 1, 2, -1]))
        span = max(dim - 1, 0) * abs(step) + 1
        start = draw(st.sampled_from([0, min(4, whole - span)]) | st.integers(0, whole - span))
        index.append((start, start + span * bool(dim), step))
    x = base[(*(slice(a, b) for a, b, _ in index), ...)]
    return x[(*(slice(None, None, step) for *_, step in index), ...)].transpose(np.argsort(order))


shapes = st.lists(st.sampled_from([2, 3, 4, 1, 0]), max_size=4).map(tuple)
element_types = st.sampled_from(["f4", "f8", "i1", "c16"])


@st.composite
def views(draw):
    shape, dtype = draw(shapes), draw(element_types)
    whole = [draw(st.integers(7, 8)) for _ in shape]
    base = numbers(*whole, dtype=dtype, offset=draw(st.sampled_from([0, 0, 1])))
    return base, draw(slices_of(base, shape))


@st.composite
def any_strides(draw):
    """Broadcast, self-overlapping, negative, or off the grid of elements."""
    shape, dtype = draw(shapes), np.dtype(draw(element_types))
    unit = draw(st.sampled_from([dtype.itemsize, dtype.itemsize, 1]))
    strides = [unit * draw(st.sampled_from([1, 0, 2, 3, 4, 8, 16, 20, -4])) for _ in shape]
    block = numbers(8192, dtype="u1") % 61
    block = block[-address(block) % 64 :]
    return block, np.ndarray(shape, dtype, block, 1024 + unit * draw(st.integers(0, 1)), strides)


def check_what_the_kernel_saw(x, layout, facts):
    kind, _, declared = layout.partition("_")
    start, strides = facts[0], facts[1:]
    alignment = max(int(declared or 1), x.itemsize)
    assert (strides >= 0).all()
    if declared or x.size:
        assert start % alignment == 0
    if kind != "dense":
        assert not (strides[:-1] * x.itemsize % alignment).any()
    if kind != "all" and x.ndim:
        assert strides[-1] == 1


@examples
@given(views() | any_strides(), st.sampled_from(LAYOUTS))
def test_an_input_is_copied_only_if_it_breaks_the_contract(ops, drawn, layout):
    _, x = drawn
    op = ops[f"read_{layout}"]
    for _ in range(2):  # The second call is a remembered one.
        y, facts = op(x)
        assert y.tobytes() == x.tobytes()
        check_what_the_kernel_saw(x, layout, facts)
        if x.size:
            assert (facts[0] == address(x)) == meets(x, layout)
    if x.size and not any(stride % x.itemsize for stride in x.strides):
        strides = [stride // x.itemsize for stride in x.strides]
        name = dtypes.from_numpy(x.dtype)
        assert introspection.fits(op, "x", address(x), name, x.shape, strides) == meets(x, layout)


@examples
@given(views(), st.sampled_from(LAYOUTS))
def test_a_mut_slice_is_changed_in_place_and_its_gaps_are_not(ops, drawn, layout):
    base, x = drawn
    expected = base.copy()
    expected.reshape(-1)[(places(x).ravel() - address(base)) // x.itemsize] += 1
    facts = ops[f"bump_{layout}"](x)
    assert_array_equal(base, expected)
    check_what_the_kernel_saw(x, layout, facts)
    if x.size:
        assert (facts[0] == address(x)) == meets(x, layout)


@examples
@given(any_strides())
def test_a_kernel_never_gets_a_mut_tensor_that_overlaps_itself(ops, drawn):
    _, x = drawn
    if x.size and any(dim > 1 and not step for dim, step in zip(x.shape, x.strides, strict=True)):
        with pytest.raises(ValueError, match="x has a stride of 0, but the op writes to it"):
            ops.bump_all(x)
        return
    _, *strides = ops.bump_all(x)
    offsets = [np.dot(index, strides) for index in np.ndindex(x.shape)]
    assert len(set(offsets)) == x.size


@examples
@given(st.data(), st.lists(st.integers(1, 3), min_size=1, max_size=3))
def test_slices_of_one_array_act_as_separate_arrays_or_are_refused(ops, data, shape):
    base = numbers(*[6] * len(shape))
    k, v, x = (data.draw(slices_of(base, shape)) for _ in range(3))
    expected = base.copy()
    if share(k, v):
        with pytest.raises(ValueError, match="v overlaps k, and the op writes to both"):
            ops.store(k, v, x)
    else:
        for to, values in ((k, x.ravel()[::-1]), (v, -x.ravel())):
            expected.reshape(-1)[(places(to).ravel() - address(base)) // 4] = values
        for at, each in zip(ops.store(k, v, x), (k, v, x), strict=True):
            if meets(each, "all") and not share(k, x) and not share(v, x):
                assert at == address(each)
    assert_array_equal(base, expected)


def test_the_halves_of_a_cache_are_not_copied(ops):
    kv = numbers(50, 3, 4, 8)
    k, v, x = kv[:, 0], kv[:, 1], kv[:, 2]
    assert ops.store(k, v, x).tolist() == [address(k), address(v), address(x)]
    assert_array_equal(v, -x)


def test_where_a_row_comes_from_its_own_cache_only_the_row_is_copied(ops):
    cache = numbers(5, 2, 4)[:, 1]
    assert ops.put_row(cache, cache[3], 3) == address(cache)
    assert cache[3].tolist() == [31, 30, 29, 28]


def test_a_remembered_call_takes_each_calls_own_strides(ops):
    base = numbers(6, 6)
    forms = [base[:3, :3], numbers(3, 3), base[::2, 1:4], base[:3, :3].T, base[::-2, :3]]
    forms += [np.broadcast_to(base[0, :3], (3, 3)), base[:3, :3].astype(">f4")]
    for first, second in itertools.permutations(forms, 2):
        for x in (first, second):
            assert_array_equal(ops.read_rows(x)[0], x)
            assert_array_equal(ops.read_rows_16(x)[0], x)


def test_pytorchs_views_are_not_copied(ops):
    torch = pytest.importorskip("torch")
    base = torch.arange(48.0).reshape(4, 2, 6)
    for x in (base[:, 1], base[:2].reshape(4, 6), base[:, 0], base[0, 0].expand(4, 6)):
        y, facts = ops.read_rows(x)
        assert facts.tolist() == [x.data_ptr(), *x.stride()]
        assert torch.equal(y, x)
    assert ops.bump_rows(base[:, 1])[0] == base[:, 1].data_ptr()
    assert base[1, :, 0].tolist() == [12, 19]


def test_a_stride_that_says_nothing_is_safe_as_a_leading_dimension(ops):
    one_row = np.ndarray((1, 5), "f4", numbers(8), strides=(-3, 4))
    assert ops.read_rows(one_row)[1].tolist() == [address(one_row), 5, 1]
    assert ops.read_rows_16(one_row)[1].tolist() == [address(one_row), 8, 1]
    assert ops.read_rows_16(numbers(4, 3, 5)[:0, :, ::-1])[1].tolist()[1:] == [24, 8, 1]


def test_a_dense_view_has_strides_too(ops):
    assert [ops.stride_at(numbers(2, 3, 4), axis) for axis in (0, 1, -1)] == [12, 4, 1]
    with pytest.raises(ol.KernelError, match="axis 3 is out of range for rank 3"):
        ops.stride_at(numbers(2, 3, 4), 3)


@pytest.mark.parametrize("count", [0, 1, 5, 9000])
def test_a_new_output_is_aligned(ops, count):
    for _ in range(4):
        y, at = ops.twice(x := numbers(count))
        assert_array_equal(y, 2 * x)
        assert at[1] % 128 == 0
        assert at[1] == address(y) or not count


def test_out_is_written_directly_if_it_is_aligned_and_by_a_copy_if_not(ops):
    x = numbers(3, 4)
    for out, is_direct in [
        (numbers(3, 4), True),
        (numbers(3, 4, offset=4), False),
        (numbers(4, 3).T, False),
    ]:
        y, at = ops.twice(x, out=(out, None))
        assert y is out
        assert_array_equal(out, 2 * x)
        assert at[1] % 128 == 0
        assert (at[1] == address(out)) == is_direct


def test_reuses_works_in_place_only_element_for_element(ops):
    x = numbers(4, 4)
    assert ops.twice(x, out=(x, None))[1].tolist() == [address(x)] * 2
    assert_array_equal(x, 2 * numbers(4, 4))
    for x in (numbers(4, 4, offset=1), numbers(4, 3)):
        expected = 2 * x
        assert_array_equal(ops.twice(x, out=(x, None))[0], expected)
    x = numbers(4, 4)
    broadcast = np.broadcast_to(x[0], (4, 4))
    assert_array_equal(ops.twice(broadcast, out=(x, None))[0], [[0, 2, 4, 6]] * 4)


def test_a_bounded_output_that_is_copied_keeps_its_length(ops):
    out = numbers(4, offset=1)
    assert ops.positive(np.float32([5, -1, 7, 0]), out=out).tolist() == [5, 7]
    assert out.tolist() == [5, 7, 2, 3]
    assert ops.positive(np.float32([5, -1, 7, 0])).tolist() == [5, 7]


def test_each_tensor_of_a_list_is_judged_alone(ops):
    base = numbers(2, 2, 4)
    ys = [base[:, 0, :3], base[:, 1, 1:], numbers(2, 3)]
    expected = [y + 1 + ys[2][::-1] for y in ys]
    x = ys[2][::-1].copy()
    at = ops.add_to_all(ys)
    assert [start == address(y) for start, y in zip(at, ys, strict=True)] == [True, False, False]
    assert not (at % 16).any()
    ops.add_to_all(ys, x)
    assert_array_equal(ys, expected)


def test_a_prepare_function_gets_what_was_declared_in_calls_and_in_graphs(ops):
    two = np.float32(2)
    for w in (numbers(3, 5), numbers(3, 8)[:, :5], numbers(3, 8, offset=1)):
        assert_array_equal(ops.unpack(two, w), 2 * w.ravel())
        graph = rt.trace(lambda scale, w=w: ops.unpack(scale, w), two)
        [y] = rt.Predictor(graph).run({"scale": two}).values()
        assert_array_equal(y, 2 * w.ravel())


def test_a_gradient_inherits_the_layouts(ops):
    assert ops.twice.grad.schema == (
        "(x: strided(all) aligned(16) f32[...], grad_y: aligned(128) f32[...])"
        " -> (grad_x: aligned(16) f32[...])"
    )
    x = numbers(3, 5, offset=1)
    assert_array_equal(ops.twice.grad(x.T, x.T, out=numbers(5, 3, offset=1)), 2 * x.T)


def test_a_python_op_gets_the_same_in_calls_and_in_graphs():
    seen = []

    def add(y, x):
        seen.append((y, x))
        y += x

    op = ol.define(
        "add_rows(y: mut strided f32[m, n], x: strided aligned(64) f32[m, n]) -> ()", add
    )
    y, x = numbers(3, 2, 5)[:, 1], numbers(3, 5)
    expected = y + x
    op(y, x)
    assert_array_equal(y, expected)
    assert (address(seen[0][0]), seen[0][0].strides) == (address(y), y.strides)
    assert meets(seen[0][1], "rows_64")
    assert_array_equal(seen[0][1], x)

    copy = ol.define(
        "copy_rows(x: strided aligned(64) f32[m, n]) -> (y: aligned(512) f32[m, n])",
        lambda x: x + meets(x, "rows_64"),
    )
    [result] = rt.Predictor(rt.trace(lambda x: copy(x), x)).run({"x": x}).values()
    assert_array_equal(result, x + 1)


def test_the_tuner_copies_a_strided_argument_by_its_values(ops):
    x = numbers(3, 2, 4)[:, 1]
    assert_array_equal(_native.copy_arguments(ops.read_rows._handle, (x,), {})["x"], x)


@pytest.mark.parametrize("placement", ["start", "end", "heap"])
def test_a_probe_places_memory_at_an_alignment(ops, placement):
    probe = _native.Probe("whole", placement, 0, 0)
    assert address(probe.place("x", (3,), np.dtype("f4"), 1024)) % 1024 == 0
    y = introspection.run(ops.read_rows_4096, {"x": numbers(3, 5)}, services=probe)["y"]
    assert_array_equal(y, numbers(3, 5))
    assert not probe.damage()


def test_a_list_of_dtypes_narrows_a_kernel_of_any_dtype_and_its_gradient(ops):
    assert ops.copy_floats.grad.schema.endswith("where T in (f16, f32)")
    for op, name in [(ops.copy_floats, "x"), (ops.copy_floats.grad, "grad_y")]:
        assert op(np.float16([1, 2])).tolist() == [1, 2]
        message = f"{name} has dtype float64, expected float16 or float32"
        with pytest.raises(TypeError, match=message):
            op(np.ones(2))
        assert introspection.variants_of(op)[0].dtypes == ({"T": "f16"}, {"T": "f32"})


def test_a_list_of_dtypes_drops_the_functions_for_others(ops):
    assert introspection.variants_of(ops.copy_some)[0].dtypes == ({"T": "f32"}, {"T": "i8"})
    for dtype in ("float64", "int64"):
        with pytest.raises(TypeError, match=f"x has dtype {dtype}, expected float32 or int8"):
            ops.copy_some(np.ones(2, dtype))


def test_a_list_of_dtypes_holds_for_views_and_python_ops(ops):
    with pytest.raises(TypeError, match="x has dtype float64, expected int32 or int64"):
        ops.flatten_ints(np.ones((2, 2)))
    cast = ol.define(
        "listed_cast(x: T[n], to: dtype[U] = f16) -> (y: U[n]) where T in (f32,), U in [f16, f64]",
        lambda x, to: x,
        grad=("(grad_y) -> (grad_x)", lambda grad_y: grad_y),
    )
    assert cast(np.ones(1, "f4"), "float64").dtype == "float64"
    with pytest.raises(TypeError, match="to is int8, expected float16 or float64"):
        cast(np.ones(1, "f4"), "int8")
    assert introspection.schema_of(cast.grad).dtypes == {"T": ("f32",), "U": ("f16", "f64")}


def test_a_list_of_dtypes_says_which_inputs_have_a_gradient():
    schema = "weigh(x: T[n], w: W[n], k: K[n]) -> (y: T[n], z: K[n]) where W in (c64), K in (i32)"
    op = ol.define(
        schema, lambda x, w, k: (x * w, k), grad=lambda x, w, grad_y: (w.conj(), x.conj())
    )
    assert [output.name for output in introspection.schema_of(op.grad).outputs] == [
        "grad_x",
        "grad_w",
    ]
    x = np.complex64([1j])
    assert_array_equal(op.grad(x, 2 * x, x), [[-2j], [-1j]])
    with pytest.raises(ol.SchemaError, match="k is not floating-point"):
        ol.define(schema, lambda x, w, k: (x, k), grad=("(grad_y) -> (grad_k)", print))
