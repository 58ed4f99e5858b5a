"""Python's evaluator of dims and conditions against the native core's, on numbers and symbols."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oarlock as ol
from oarlock.op_registry import _native, expressions, introspection
from oarlock.sizes import UNKNOWN, Symbol, broadcast, is_known, minimum

INPUTS = (
    "x: f32[n, ...g], z: f32[...h], xs: list[f32[?]], k: int, pads: list[int],"
    " w: f32[m, ...] | None, j: int | None, mode: str"
)
ALWAYS = [
    "n",
    "k",
    "pads[0]",
    "pads[k]",
    "len(pads)",
    "len(xs)",
    "rank(x)",
    "g[-1]",
    "0",
    "3",
    "-2",
]
OPTIONAL = ["m", "j", "rank(w)", "pads[j]"]


def joined(operands, *operators):
    return st.builds("({} {} {})".format, operands, st.sampled_from(operators), operands)


def integers(atoms):
    return st.recursive(
        st.sampled_from(atoms),
        lambda inner: (
            joined(inner, "+", "-", "*", "//", "%", "==", "<")
            | inner.map("-{}".format)
            | st.builds("{}({}, {}, 4)".format, st.sampled_from(["min", "max"]), inner, inner)
        ),
        max_leaves=5,
    )


numbers = integers(ALWAYS + OPTIONAL)
conditions = st.recursive(
    joined(numbers, "<", "<=", ">", ">=", "==", "!=", "< n <=")
    | st.builds("{} in (j, {}, m)".format, numbers, numbers)
    | st.sampled_from(["w is None", "j is not None", "mode == 'a'", "mode not in ('b', 'c')"]),
    lambda inner: joined(inner, "and", "or") | inner.map("not {}".format),
    max_leaves=3,
)
small = st.integers(-3, 5)
shapes = st.lists(st.sampled_from([1, 1, 3, 0]), min_size=1, max_size=3).map(tuple)
calls = st.fixed_dictionaries(
    {
        "x": st.builds(lambda n, rest: (n, *rest), st.integers(0, 9), shapes),
        "z": shapes,
        "xs": st.lists(shapes, max_size=2),
        "k": small,
        "pads": st.lists(small, min_size=1, max_size=3),
        "w": st.none() | shapes,
        "j": st.none() | small,
        "mode": st.sampled_from("ab"),
    }
)


def natively(rest, call):
    """The output's shape, or the error's message."""
    arrays = {name: np.empty(x, "f") for name, x in call.items() if isinstance(x, tuple)}
    arrays["xs"] = [np.empty(x, "f") for x in call["xs"]]
    op = ol.define(f"probe({INPUTS}) -> {rest}", lambda *_: None, library="expressions")
    try:
        return introspection.infer(op, call | arrays)["y"][0]
    except ValueError as error:
        return str(error)


def parsed(rest):
    return _native.parse_schema(f"({INPUTS}) -> {rest}")[1]


@settings(max_examples=300)
@given(conditions, calls)
def test_a_condition_is_true_false_absent_or_undefined_as_in_a_call(condition, call):
    schema = parsed(f"() where {condition}")
    # A `where` without a value is met, and so is its negation.
    met = [natively(f"(y: f32[]) where {sign}({condition})", call) for sign in ("", "not ")]
    bindings = expressions.bind_call(schema, call)
    try:
        value = expressions.evaluate(schema.conditions[0], bindings, schema.params)
    except expressions.UNDEFINED:
        assert "divides by zero" in met[0] or "out of range" in met[0]
    else:
        assert [x == () for x in met] == [value is not False, value is not True]


@settings(max_examples=300)
@given(integers(ALWAYS), calls)
def test_a_shape_is_that_of_a_call_on_numbers_and_on_symbols(dim, call):
    rest = f"(y: f32[{dim}, broadcast(...g, ...h), n])"
    schema, expected = parsed(rest), natively(rest, call)

    def shape(call, *algebra):
        bindings = expressions.bind_call(schema, call)
        return expressions.shape_of(schema.outputs[0], bindings, schema.params, *algebra)

    if isinstance(expected, str):
        if "negative" in expected:
            assert shape(call)[0] < 0
        else:
            with pytest.raises(expressions.UNDEFINED):
                shape(call)
        return
    assert shape(call) == expected

    values = {Symbol(): n for n in call["x"]}
    algebra = expressions.Algebra(minimum, lambda *_: UNKNOWN, broadcast, is_known)
    for size, real in zip(shape(call | {"x": (*values,)}, algebra, UNKNOWN), expected, strict=True):
        value = size.evaluate(values) if isinstance(size, Symbol) else size
        assert value is UNKNOWN or value in (None, real)
