import re

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import oarlock as ol
from oarlock.op_registry import _native, introspection


def parse(text):
    return _native.parse_schema(text)[1]


VALID = [
    "() -> ()",
    "(x: T[]) -> (y: T[])",
    "(x: T[n, c, ...], w: T[c]) -> (y: T[..., c, n])",
    "(a: T[...a, m, k], b: T[...b, k, n]) -> (c: T[broadcast(...a, ...b), m, n])",
    "(x: T[b, l], k: int, pads: list[int] = [0, 0]) -> (y: T[b, max(l + pads[0] - k, 0) // 2])",
    "(x: T[m, k], k: int) -> (y: T[m])",
    "(xs: list[T[?]], axis: int = -1) -> (ys: list[T[?]]) where len(xs) >= 1",
    "(y: mut T[...], x: T[...] | None = None) -> ()",
    "(x: T[?], shape: host i64[r]) -> (y: view(x) T[?]) where -rank(x) <= r < 8",
    "(x: T[m, n]) -> (y: wide(T)[m])",
    "(a: T[...a], b: T[...b], c: T[]) -> (y: T[broadcast(...a, ...b)]) elementwise",
    "(x: T[...], axis: int) -> (y: T[?]) along(x, axis) if axis > 0, channels_last where axis < 4",
    "(x: T[m, n]) -> (y: reuses(x) T[m, n], lse: saved f32[m], index: i64[<=m * n, 2])",
    "(x: T[...], to: dtype[U] = bf16) -> (y: U[...])",
    "(mask: bool[n], flip: bool = True) -> (y: bool[n]) where not flip or n % 2 == 0",
    "(v: T[n, v], min: float = -inf, max: float | None = None) -> (y: T[v]) where max is not None",
    "(x: T[B, N], act: str = \"it's\") -> (y: T[N, B]) where act not in ('a', 'b'), B != N",
    "(a: mut strided aligned(16) T[m, n], b: strided(all) list[T[?]] | None = None) -> ()",
    "(x: aligned(1) T[n]) -> (y: reuses(x) aligned(4096) T[n], z: saved aligned(8) T[n])",
    "(strided: T[aligned], all: int, aligned: int = 1) -> (y: T[all]) where aligned in (1, 2)",
    "(x: T[B, T]) -> () where T in (1, B), T in (f32, bool), B > 0",
    "(x: T[n, f32]) -> () where n in (f32, 2)",
]


@pytest.mark.parametrize("text", VALID)
def test_a_schema_keeps_its_text(text):
    assert str(parse(text)) == text


def test_white_space_and_last_commas_are_free():
    text = "\r\n( x: T[ n, ],\r\n\teps: float = 1e-6, )\n  -> (y: T[n],) where n > 0,\n"
    assert str(parse(text)) == "( x: T[ n, ], eps: float = 1e-6, ) -> (y: T[n],) where n > 0,"


def test_defaults_have_their_python_types():
    schema = parse(
        "(a: int = -9223372036854775808, b: float = 2, c: float = -.5e+1, d: bool = False,"
        " e: str = 'é', f: list[int] = (), g: list[float] = [1, 2.5], h: dtype[U] = u8,"
        " i: int | None = None) -> ()"
    )
    expected = [-(2**63), 2.0, -5.0, False, "é", [], [1.0, 2.5], np.dtype("uint8"), None]
    assert repr([param.default for param in schema.inputs]) == repr(expected)


def test_layouts_and_lists_of_dtypes_are_plain_data():
    schema = parse(
        "(a: mut strided aligned(16) T[n], b: strided(all) U[n], c: T[n]) -> (y: aligned(8) T[n])"
        " where T in (f32, f16), n > 1"
    )
    layouts = [(param.strided, param.alignment) for param in schema.inputs + schema.outputs]
    assert layouts == [("rows", 16), ("all", 0), (None, 0), (None, 8)]
    assert schema.dtypes == {"T": ("f16", "f32")}
    assert [str(condition) for condition in schema.conditions] == ["n > 1"]


# The caret stands before the text that the error must point at.
INVALID = {
    "(x ^T[n]) -> ()": "expected ':'",
    "(x: T[n] ^y: T[n]) -> ()": "expected ',' or ')'",
    "(x: T[n]) ^": "expected '->', found the end",
    "(x: T[n]) -> ^T[n]": "outputs in parentheses",
    "(x: T[n]) -> () ^when n > 0": "expected 'where' or a trait",
    "(x: T[n]) -> () where n > 0 ^elementwise": "expected the end",
    "(x: T[...]) -> () ^elementwise": "needs an output",
    "(x: T[n]) -> (y: T[n // 2]) ^elementwise": "needs a shape such as",
    "(x: T[n, n]) -> (y: T[n, n]) ^elementwise": "needs a shape such as",
    "(x: T[?]) -> (y: T[?]) ^elementwise": "needs a shape such as",
    "(x: T[m, n]) -> (y: T[n, m]) ^elementwise": "needs x to have the shape of y",
    "(x: T[..., n], w: T[n]) -> (y: T[..., n]) ^elementwise": "needs w to have the shape of y",
    "(x: T[...]) -> (y: T[...], total: T[]) ^elementwise": "needs total to have the shape",
    "(x: T[n]) -> (y: T[n]) ^elementwise where n % 8 == 0": "n % 8 == 0 restricts them",
    "(x: T[n]) -> (y: T[n]) ^elementwise if n > 1": "but not on shapes",
    "(x: T[n]) -> (y: T[n]) elementwise ^elementwise": "declared twice",
    "(x: T[...]) -> (y: T[...]) along(x, ^axis)": "there is no parameter axis",
    "(x: T[...], axis: float) -> (y: T[...]) ^along(x, axis)": "takes its axes as an int",
    "(x: T[m, n], axis: int) -> (y: T[m, n]) ^along(x, axis)": "needs x to have the shape",
    "(x: T[...], z: T[...], axis: int) -> (y: T[...]) ^along(x, axis)": "moves only x",
    "(x: T[n]) -> (y: T[n]) ^channels_last": "needs an output with a batch",
    "(x: ^float32[n]) -> ()": "unknown type float32",
    "(x: T^) -> ()": "expected a shape",
    "(x: T[n], ^x: T[n]) -> ()": "declared twice",
    "(^lambda: float) -> ()": "reserved word",
    "(x: T[n]) -> (y: T[^m])": "nothing gives m a value",
    "(x: T[2 * ^h]) -> ()": "must stand bare",
    "(x: T[^...a, ...b]) -> ()": "as its only group",
    "(x: T[n]) -> (^y: U[n])": "no required input has the dtype U",
    "(x: T[n], b: T[k] | None) -> (y: T[^k])": "when an optional parameter is None",
    "(x: T[n], k: float) -> (y: T[^k])": "k is not an int",
    "(x: T[n]) -> (y: T[n ^/ 2])": "division is '//'",
    "(x: T[n]) -> (y: T[n, ^<=n])": "only the first dim",
    "(^x: T[<=n]) -> ()": "only an output can be bounded",
    "(y: T[n], ^x: wide(T)[n]) -> ()": "only an output can be wide",
    "(^k: mut int) -> ()": "only a tensor",
    "(^k: int = None) -> ()": "needs '| None'",
    "(k: int = ^1.5) -> ()": "whole number",
    "(k: int = ^9223372036854775808) -> ()": "out of range",
    "(k: float = ^1e-6f) -> ()": "not a number",
    "(s: str = ^'open) -> ()": "no closing quote",
    "(s: str = 'é', t: ^字) -> ()": "unexpected character",
    "(^s: list[str]) -> ()": "a list holds",
    "(x: T[n]) -> (^k: int)": "an output is a tensor",
    "(x: T[n]) -> (^ys: list[T[n]])": "OL_SHAPE",
    "(x: T[n]) -> (y: view(^z) T[n])": "z is not a plain",
    "(x: T[n]) -> (^y: view(x) f32[n])": "dtype of x",
    "(x: T[n]) -> () where ^n": "not a condition",
    "(s: str) -> () where ^s == 1": "compares a str with a number",
    "(s: str) -> () where ^s > 'a'": "not a number",
    "(k: list[int]) -> () where ^k > 0": "is a list",
    "(k: int) -> () where ^len(k) > 0": "takes a list",
    "(k: int) -> () where ^k is None": "never None",
    "(k: int) -> () where ^abs(k) > 0": "min, max, len or rank",
    "(x: aligned(^12) T[n]) -> ()": "a power of two, from 1 to 4096",
    "(x: aligned(^0) T[n]) -> ()": "a power of two",
    "(x: aligned(^-16) T[n]) -> ()": "a power of two",
    "(x: aligned(^16.0) T[n]) -> ()": "a power of two",
    "(x: T[n]) -> (y: aligned(^8192) T[n])": "from 1 to 4096",
    "(x: aligned ^T[n]) -> ()": "as in aligned(16)",
    "(x: strided(^rows) T[n]) -> ()": "expected 'all'",
    "(x: T[n]) -> (y: ^strided T[n])": "an output is dense",
    "(x: T[n]) -> (y: aligned(16) ^strided T[n])": "an output is dense",
    "(x: strided ^mut T[n]) -> ()": "mut is out of place",
    "(x: aligned(16) ^strided T[n]) -> ()": "strided is out of place",
    "(x: list[^strided T[n]]) -> ()": "before its whole type",
    "(x: T[n]) -> (y: aligned(16) ^saved T[n])": "saved is out of place",
    "(k: ^strided int) -> ()": "only a tensor can be strided",
    "(s: ^aligned(8) shape[n]) -> ()": "only a tensor can be aligned",
    "(s: host ^strided i64[n]) -> ()": "a host tensor cannot be strided",
    "(x: strided T[m, n]) -> (y: ^view(x) T[m * n])": "a view has no kernel",
    "(x: T[m, n]) -> (y: view(x) ^aligned(16) T[m * n])": "a view has no kernel",
    "(x: T[n]) -> () where T in (f32, ^float16)": "expected a dtype (f16, bf16, ",
    "(x: T[n]) -> () where T in (^f33)": "found 'f33'",
    "(x: T[B, T]) -> () where T in (f32, ^8)": "expected a dtype",
    "(x: T[n]) -> () where ^U in (f32)": "U is not a dtype variable of this schema, which has T",
    "(x: T[n]) -> () where ^T in ()": "at least one dtype",
    "(x: T[n]) -> () where T in (f32, ^f32)": "f32 is listed twice",
    "(x: T[n]) -> () where T in (f32), ^T in (f16)": "the dtypes of T are listed twice",
    "(x: T[n]) -> () where T in (f32) ^or n > 1": "expected ',' or the end",
    "(x: T[n]) -> () where ^T not in (f32)": "T is a dtype variable",
    "(to: dtype[U] = f64) -> () where ^U in (f32)": "lacks f64, the default of to",
}


@pytest.mark.parametrize(("marked", "cause"), INVALID.items())
def test_an_error_names_its_cause_and_points_at_the_column(marked, cause):
    text, column = marked.replace("^", ""), marked.index("^")
    with pytest.raises(ol.SchemaError) as raised:
        parse(text)
    message, source, caret = str(raised.value).splitlines()
    assert cause in message
    assert message.endswith(f"(column {column + 1})")
    assert (source, caret) == (f"  {text}", f"  {' ' * column}^")


def test_an_error_in_a_later_line_gives_that_line():
    with pytest.raises(
        ol.SchemaError, match=r"\(line 2, column 7\)\n     y: \?\) -> \(\)\n {8}\^$"
    ):
        parse("(x: T[n],\n   y: ?) -> ()")


def with_lists_of_ten(count):
    inputs = ", ".join(f"x{i}: T{i}[]" for i in range(count))
    ten = "f16, bf16, f32, f64, i8, u8, i16, i32, i64, bool"
    return f"({inputs}) -> () where " + ", ".join(f"T{i} in ({ten})" for i in range(count))


LIMITS = {
    "10000 combinations": (with_lists_of_ten, 4),
    "8192 bytes": (lambda n: "() -> ()".ljust(n), 8192),
    "64 parameters": (lambda n: f"({', '.join(f'a{i}: int' for i in range(n))}) -> ()", 64),
    "32 dims": (lambda n: f"(x: T[{'n, ' * n}]) -> ()", 32),
    "64 deep": (lambda n: f"(k: int) -> (y: f32[{'(' * n}k{')' * n}])", 64),
    "at most 64 deep": (lambda n: f"(k: int) -> (y: f32[{'+'.join('k' * n)}])", 64),
    "nests at most 64": (lambda n: f"(k: bool) -> () where {'not ' * (n - 1)}k", 64),
}


@pytest.mark.parametrize("cause", LIMITS)
def test_a_limit_is_reached_and_not_passed(cause):
    make, limit = LIMITS[cause]
    parse(make(limit))
    for size in (limit + 1, limit * 8):
        with pytest.raises(ol.SchemaError, match=cause):
            parse(make(size))


TOKEN = re.compile(r"\.\.\.\w*|\w+|->|//|[<>=!]=|\S")
TOKENS = sorted({token for text in VALID for token in TOKEN.findall(text)})


@st.composite
def damaged_schemas(draw):
    tokens = TOKEN.findall(draw(st.sampled_from(VALID)))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(tokens)))
        tokens[at : at + draw(st.integers(0, 2))] = draw(
            st.lists(st.sampled_from(TOKENS), max_size=2)
        )
    return " ".join(tokens)


@settings(max_examples=1500)
@given(damaged_schemas() | st.text())
@example("(s: str = 'a\0b') -> ()")
def test_any_text_is_a_schema_or_an_error_inside_it(text):
    try:
        schema = parse(text)
    except ol.SchemaError as error:
        assert 1 <= int(re.search(r"column (\d+)\)\n", str(error))[1]) <= len(text) + 1
    else:
        assert str(parse(str(schema))) == str(schema)


def _binary(operands, *operators):
    return st.tuples(operands, st.sampled_from(operators), operands).map(" ".join)


integers = st.recursive(
    st.sampled_from(["n", "k", "pads[0]", "pads[-1]", "len(pads)", "0", "1", "3", "-2"]),
    lambda inner: (
        _binary(inner, "+", "-", "*", "//", "%")
        | inner.map("({})".format)
        | inner.map("-{}".format)
        | st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner)
    ),
    max_leaves=8,
)
conditions = st.recursive(
    _binary(integers, "<", "<=", ">", ">=", "==", "!=", "< n <=")
    | st.builds("{} {} (1, n, k)".format, integers, st.sampled_from(["in", "not in"])),
    lambda inner: (
        _binary(inner, "and", "or") | inner.map("not {}".format) | inner.map("({})".format)
    ),
    max_leaves=4,
)
values = st.fixed_dictionaries(
    {
        "n": st.integers(0, 9),
        "k": st.integers(-9, 9),
        "pads": st.lists(st.integers(-9, 9), min_size=1, max_size=3),
    }
)


def accepts(condition, values):
    schema = f"probe(x: T[n], k: int, pads: list[int]) -> () where {condition}"
    arguments = {"x": np.empty(values["n"]), "k": values["k"], "pads": values["pads"]}
    try:
        introspection.infer(ol.define(schema, lambda x, k, pads: None), arguments)
    except ValueError as error:
        return "divides by zero" if "divides by zero" in str(error) else False
    return True


def in_python(expression, values):
    try:
        return eval(expression, dict(values))
    except ZeroDivisionError:
        return "divides by zero"


@settings(max_examples=300)
@given(integers, values)
def test_arithmetic_is_pythons(expression, values):
    expected = in_python(expression, values)
    if isinstance(expected, str):
        assert accepts(f"{expression} == 0", values) == expected
    else:
        assert accepts(f"{expression} == {expected}", values) is True


@settings(max_examples=300)
@given(conditions, values)
def test_conditions_are_pythons(condition, values):
    assert accepts(condition, values) == in_python(condition, values)


def test_a_condition_can_index_a_group_of_dims():
    op = ol.define("f(k: f32[...k, n], i: int) -> () where k[i] == 3", lambda k, i: None)
    x = np.zeros((2, 3, 4), np.float32)
    op(x, 1), op(x, -1)
    with pytest.raises(ValueError, match=r"k\[i\] == 3"):
        op(x, 0)
    with pytest.raises(ValueError, match=r"k\[i\] is out of range"):
        op(x, 2)
