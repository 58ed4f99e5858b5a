"""Arguments of every layout, `out=` and `mut`, and what a bad argument is told."""

import weakref
from copy import deepcopy

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oarlock as ol


def floats(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)


def misaligned(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def reversed_(array):
    return array.ravel()[::-1].reshape(array.shape)


WRITABLE_LAYOUTS = {
    "dense": lambda: floats(3, 4),
    "transposed": lambda: floats(4, 3).T,
    "sliced": lambda: floats(6, 8)[::2, 1::2],
    "negative strides": lambda: floats(3, 4)[::-1, ::-1],
    "not vector-aligned": lambda: floats(13)[1:].reshape(3, 4),
    "misaligned": lambda: misaligned(floats(3, 4)),
    "byte-swapped": lambda: floats(3, 4).astype(np.dtype("f4").newbyteorder()),
}
LAYOUTS = {**WRITABLE_LAYOUTS, "zero strides": lambda: np.broadcast_to(floats(4), (3, 4))}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_input_of_any_layout_is_read_right(forms, layout):
    x = LAYOUTS[layout]()
    assert_array_equal(forms.reverse(x), reversed_(x).astype(np.float32), strict=True)


@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
def test_out_and_mut_of_any_layout_are_written_right(forms, layout):
    x, y = floats(3, 4) * 10, WRITABLE_LAYOUTS[layout]()
    expected = y + reversed_(x)
    assert forms.add_reversed(y, x) is None
    assert_array_equal(y, expected)
    assert forms.reverse(x, out=y) is y
    assert_array_equal(y, reversed_(x))


@pytest.mark.parametrize("shift", [0, 1, 7])
def test_out_and_mut_may_overlap_an_input(forms, shift):
    memory = floats(16)
    x, y = memory[:8], memory[shift : shift + 8]
    expected = y + x[::-1]
    forms.add_reversed(y, x)
    assert_array_equal(y, expected)
    expected = x[::-1].copy()
    assert_array_equal(forms.reverse(x, out=y), expected)


def test_only_a_reuses_output_is_computed_over_its_input(forms):
    x = floats(9)
    assert forms.in_place(x[:8], out=x[:8]).all()
    assert not forms.in_place(x[:8], out=x[1:]).any()
    assert not forms.in_place(x).any()


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u1", "i2", "i4", "l", "q", "?"])
def test_a_dense_argument_is_never_copied(forms, dtype):
    x = np.zeros((5, 3), dtype)[1:]
    x.flags.writeable = False
    assert forms.address(x) == x.ctypes.data


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_each_dtype_reaches_its_own_function(forms, dtype):
    x, weight = floats(2, 3).astype(dtype), floats(3).astype(dtype)
    assert_array_equal(forms.affine(x, weight, weight), x * weight + weight, strict=True)


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (), (0,)])
def test_empty_and_scalar_shapes(forms, shape):
    x = np.full(shape, 3, np.float32)
    assert_array_equal(forms.reverse(x), x, strict=True)


def test_a_numpy_scalar_is_a_tensor_without_dims(forms):
    assert_array_equal(forms.reverse(np.float32(2)), np.array(2, np.float32), strict=True)


def test_a_sum_over_an_empty_axis_writes_zeros(forms):
    assert_array_equal(forms.row_sums(floats(8, 0), out=floats(8)), np.zeros(8))


def test_a_kernel_is_not_called_when_every_output_is_empty(forms):
    # With no kernel to call shrink(), `forget` goes unnoticed.
    value, index = forms.positive(floats(0), forget=True)
    assert value.shape == index.shape == (0,)


def test_more_than_2_to_the_31_elements(forms):
    x = np.zeros(2**31 + 5, np.uint8)  # Its pages are never touched, so they take no memory.
    x[-1] = 1
    assert forms.last_nonzero(x) == 2**31 + 4


def test_arguments_go_by_position_or_name(forms):
    x, weight = floats(2, 3), floats(3)
    by_name = {"".join("shift"): np.float32(0.5), "weight": weight, "bias": None, "x": x}
    assert_array_equal(forms.affine(**by_name, out=None), x * weight + 0.5)
    assert_array_equal(forms.affine(x, weight, None, 2), x * weight + 2)


@pytest.mark.parametrize("variant", ["default", "views", "strings"])
def test_attributes_reach_our_types_and_the_standard_ones(forms, variant):
    op = forms.attributes.using(variant)
    assert op().tolist() == [0, 3, -1, 0.5]
    assert op("relu", np.array([4, 5]), np.int8(7), (1, 2.5)).tolist() == [1, 9, 7, 2.5]
    assert op(sizes=range(1000), gains=4).tolist() == [0, 499500, -1, 4]


@pytest.mark.parametrize("to", [np.float64, np.dtype("f8"), "float64", "f64", float])
def test_a_dtype_attribute_binds_its_variable(forms, to):
    assert forms.convert(floats(2), to).dtype == np.float64
    assert forms.convert(floats(2)).dtype == np.int32


def test_dims_are_computed(forms):
    assert forms.windows(floats(7), 3, stride=2).tolist() == [[1, 2, 3], [3, 4, 5], [5, 6, 7]]
    assert forms.zeros((4, 1, 0), (5, 1, 3)).shape == (4, 5, 0, 6)


def test_bounded_outputs_are_cut_to_their_length(forms):
    x = np.array([1, -1, 2, -3, 0], np.float32)
    value, index = forms.positive(x)
    assert (value.tolist(), index.tolist()) == ([1, 2], [0, 2])
    out = np.full(10, 9, np.float32)[::2]
    value, index = forms.positive(x, out=(out, None))
    assert out.tolist() == [1, 2, 9, 9, 9]
    assert value.tolist() == [1, 2]
    assert np.shares_memory(value, out)


def test_a_view_shares_its_inputs_memory(forms):
    x = floats(2, 3)
    x.flags.writeable = False
    y = forms.reshape(x, (3, 2))
    assert y.shape == (3, 2)
    assert np.shares_memory(x, y)
    assert not y.flags.writeable
    assert_array_equal(forms.reshape(x.T, np.array([9, 6])[1::2]), x.T.ravel())
    assert_array_equal(forms.reshape(x, [6], out=np.empty(6, np.float32)), x.ravel())


def test_lists_of_tensors_go_in_and_come_out(forms):
    xs = [floats(2, i).T for i in range(300)]
    for x, y in zip(xs, forms.flatten_all(xs), strict=True):
        assert_array_equal(y, x.ravel(), strict=True)
    assert forms.flatten_all([]) == []
    out = [floats(2), floats(4)]
    assert forms.flatten_all(xs[1:3], out=out)[1] is out[1]


X, W = floats(2, 3), floats(3)
READ_ONLY = np.broadcast_to(W, (3,))
PILED = np.lib.stride_tricks.as_strided(floats(3), strides=(0,))
SHARED = np.zeros(3, np.int64)

WRONG_TYPES = {
    "affine: x has dtype int32, expected float16, bfloat16, float32 or float64": lambda f: f.affine(
        X.astype("i4"), W
    ),
    "affine: bias has dtype float64, expected T = float32 from x": lambda f: f.affine(
        X, W, W.astype("f8")
    ),
    "reverse: x has dtype complex64, expected float32": lambda f: f.reverse(X.astype("c8")),
    "reverse: x has dtype object, expected float32": lambda f: f.reverse(X.astype(object)),
    "reverse: x is of type list, expected numpy or DLPack data": lambda f: f.reverse([1.0]),
    "reverse: x is None, expected f32[...]": lambda f: f.reverse(None),
    "affine: weight is missing, expected T[n]": lambda f: f.affine(X),
    "affine: x is given twice": lambda f: f.affine(X, W, x=X),
    "affine: there is no parameter eps": lambda f: f.affine(X, W, eps=1),
    "reverse: got 2 arguments, expected at most 1": lambda f: f.reverse(X, X),
    "windows: k is of type float, expected int": lambda f: f.windows(W, 2.0),
    "windows: k is of type bool, expected int": lambda f: f.windows(W, True),
    "affine: shift is of type str, expected float": lambda f: f.affine(X, W, shift="1"),
    "positive: forget is of type int, expected bool": lambda f: f.positive(W, 1),
    "attributes: sizes is or holds something of type float": lambda f: f.attributes(sizes=[1, 2.5]),
    "convert: to is 'half', expected one of the dtypes": lambda f: f.convert(X, "half"),
    "no kernel for (T = int32, U = int32)": lambda f: f.convert(X.astype("i4")),
    "flatten_all: xs[1] has dtype float64": lambda f: f.flatten_all([X, X.astype("f8")]),
    "reverse: out for y has dtype float64, expected float32": lambda f: f.reverse(
        W, out=np.ones(3)
    ),
    "positive: out must be a tuple of 2 arrays": lambda f: f.positive(W, out=W),
}
WRONG_VALUES = {
    "affine: weight has shape (2,), expected (n,) with n = 3 from x": lambda f: f.affine(X, W[:2]),
    "row_sums: x has shape (3,), expected (m, n)": lambda f: f.row_sums(W),
    "expected (...) with ... = (3,) from y": lambda f: f.add_reversed(W.copy(), X),
    "gate: pairs has shape (3,), expected (2 * h,) = (6,) with h = 3 from x": lambda f: f.gate(
        W, W
    ),
    "windows: expected stride >= 1, but was called with stride = 0": lambda f: f.windows(W, 1, 0),
    'but was called with mode = "gelu"': lambda f: f.attributes("gelu"),
    "attributes: expected limit > 0": lambda f: f.attributes(limit=0),
    "attributes: mode holds a NUL": lambda f: f.attributes("relu\0"),
    "windows: y would have the negative shape (-1, 5)": lambda f: f.windows(W, 5),
    "windows: k does not fit in 64 bits": lambda f: f.windows(W, 2**63),
    "windows: (l - k) overflows": lambda f: f.windows(W, -(2**63)),
    "whose size overflows": lambda f: f.zeros((2**40, 1), (2**40, 1)),
    "zeros: cannot broadcast(...a, ...b) with ...a = (2,) from a": lambda f: f.zeros((2,), (3, 1)),
    "x has 33 dims, expected at most 32": lambda f: f.reverse(np.ones((1,) * 33, np.float32)),
    "reshape: x has shape (2, 3), which cannot be viewed as (4,)": lambda f: f.reshape(X, [4]),
    "flatten_all: cannot flatten (1, 1, 1, 2)": lambda f: f.flatten_all([floats(1, 1, 1, 2)]),
    "reverse: out for y has shape (2, 3), expected (3,)": lambda f: f.reverse(W, out=X),
    "add_reversed: y is read-only": lambda f: f.add_reversed(READ_ONLY, W),
    "reverse: out for y is read-only": lambda f: f.reverse(W, out=READ_ONLY),
    "add_reversed: y has a stride of 0": lambda f: f.add_reversed(PILED, W),
    "out for starts overlaps visits": lambda f: f.chunks(3, 1, out=(SHARED, SHARED[::-1], None)),
}


@pytest.mark.parametrize("message", WRONG_TYPES | WRONG_VALUES)
def test_a_bad_argument_is_named_with_what_was_expected(forms, message):
    with pytest.raises(TypeError if message in WRONG_TYPES else ValueError) as raised:
        (WRONG_TYPES | WRONG_VALUES)[message](forms)
    assert message in str(raised.value)


def test_a_call_owes_nothing_to_the_one_before(forms):
    """`using` gives an op that has never been called, and so has no earlier call to go by."""
    random = np.random.default_rng(0)
    xs = [make() for make in LAYOUTS.values()] + [
        floats(4, 3),
        floats(12),
        floats(3, 4).astype("f8"),
    ]
    for _ in range(500):
        x = xs[random.integers(len(xs))]
        row = x.ravel()[: x.shape[-1]]
        choices = [{}, {}, {"bias": row}, {"bias": None}, {"shift": 1.5}, {"shift": 2.5}]
        options = choices[random.integers(len(choices))]
        out = np.empty_like(x) if random.integers(2) else None
        expected = forms.affine.using("default")(x, row, **options)
        assert_array_equal(forms.affine(x, row, **options, out=out), expected)
    sizes = [1]
    for total in (3, 5):
        sizes.append(2)
        assert forms.attributes(sizes=sizes)[1] == total
    for x in (floats(3), -floats(3), floats(3)):
        assert len(forms.positive(x)[0]) == (x > 0).sum()


def test_an_op_keeps_no_array_alive(forms):
    x = floats(3)
    alive = [weakref.ref(x), weakref.ref(forms.reverse(x))]
    del x
    assert [each() for each in alive] == [None, None]


def test_whatever_holds_an_op_can_be_copied(forms):
    assert deepcopy({"op": forms.reverse})["op"] is forms.reverse


def test_a_library_contains_its_ops_and_their_names(forms):
    assert "reverse" in forms
    assert forms.reverse in forms
    assert "absent" not in forms


def test_a_host_list_that_nests_too_deep_is_refused():
    op = ol.define("deep(scales: host f32[?]) -> ()", lambda scales: None)
    with pytest.raises(ValueError, match="scales has 64 dims, expected at most 32"):
        op(np.ones((1,) * 64).tolist())


def test_outputs_may_interleave(forms):
    both = np.zeros(6, np.int64)
    forms.chunks(3, 3, out=(both[::2], both[1::2], None))
    assert both.tolist() == [1, 0, 1, 0, 1, 0]


def test_an_argument_with_the_hook_takes_the_call(forms):
    class Traced:
        def _oarlock_call(self, op, args, kwargs):
            return op, args, kwargs

    traced = Traced()
    assert forms.affine(X, traced, shift=2) == (forms.affine, (X, traced), {"shift": 2})


def test_a_million_calls_leak_nothing(in_new_process):
    grown = in_new_process("""
        import sys
        x, out = np.ones((1, 8), np.float32), np.ones((1, 16), np.float32)[:, ::2]
        w = x[0]

        class Foreign:
            def __dlpack__(self, **options):
                return x.__dlpack__(**options)

        def calls(count):
            for _ in range(count):
                for _ in range(45):
                    forms.affine(x, w, shift=1.5)
                forms.affine(out, w, out=out)
                forms.positive(w)
                forms.flatten_all([x, out])
                forms.reverse(Foreign())
                try:
                    forms.fails("chunk")
                except ol.KernelError:
                    pass

        def state():
            pages = int(open("/proc/self/statm").read().split()[1])
            return np.array([pages, *map(sys.getrefcount, (x, w, out, x.dtype))])

        calls(1000)
        before = state()
        calls(20_000)
        print(*(state() - before))
    """)
    pages, *references = map(int, grown.split())
    assert pages < 64  # One 16-byte block from each turn of the loop would be 78 pages.
    assert references == [0, 0, 0, 0]


@pytest.mark.parametrize("size", [8192, 100_003, 3_000_000])
def test_a_large_output_is_aligned_and_otherwise_an_ordinary_array(forms, size):
    x = floats(size)
    outputs = [forms.reverse(x) for _ in range(4)]
    assert [y.ctypes.data % 64 for y in outputs] == [0] * 4
    for y, length in zip(outputs, [5, size - 3, size + 3, 4 * size], strict=True):
        y.resize(length, refcheck=False)
        assert_array_equal(y[:size], x[::-1][:length])
    assert np._core.multiarray.get_handler_name() == "default_allocator"
