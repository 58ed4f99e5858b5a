"""What a library declares is held against its functions when it loads."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.op_registry import introspection

PRELUDE = """#include <oarlock/op.h>
using In = ol::In<float>; using Out = ol::Out<float>;
void f(In, double, Out) {}
#define SCHEMA "(x: T[n], eps: float) -> (y: T[n])"
"""
OP = "OL_OP(op, SCHEMA, f);"

MISTAKES = {
    "void g(In, float, Out) {} OL_OP(op, SCHEMA, g);": (
        "parameter 2 is of a type that cannot be passed, expected double for eps: float"
    ),
    "void g(In, Out, double) {} OL_OP(op, SCHEMA, g);": (
        "parameter 2 is ol::Out<float>, expected double for eps"
    ),
    "void g(In, double, ol::Out<double>) {} OL_OP(op, SCHEMA, g);": (
        "is ol::Out<double>, expected ol::Out<float> for y: T[n] with T from x"
    ),
    "void g(ol::In<char16_t>, double, Out) {} OL_OP(op, SCHEMA, g);": "expected ol::In<T> for x",
    "void g(In, double) {} OL_OP(op, SCHEMA, g);": "no parameter for y",
    'OL_OP(op, "(x: T[n], eps: float) -> ()", f);': "takes 3 parameters, expected 2 (x, eps)",
    'OL_OP(op, "(x: mut T[n], eps: float) -> (y: T[n])", f);': "expected ol::InOut<T> for x",
    'OL_OP(op, "(x: f64[n], eps: float) -> (y: f32[n])", f);': "expected ol::In<double> for x",
    'OL_OP(op, "(x: T[n], eps: float | None) -> (y: T[n])", f);': "ol::Optional<double> for eps",
    'OL_OP(op, "(x: T[n], eps: float) -> (y: T[?])", f);': "needs OL_SHAPE",
    'OL_OP(op, "(x: T[n]) -> (y: T[m])", f);': "OL_OP(op): nothing gives m a value",
    'OL_OP(op, SCHEMA " where T in (f16)", f);': "leaves none of the functions (column 42)",
    "OL_OP(op, SCHEMA);": "no function is listed",
    "OL_OP(op, SCHEMA, f, f);": "functions 1 and 2 have the same dtypes",
    OP + OP: "the op op is declared twice",
    OP + 'OL_GRAD(op, "(x, grad_y) -> (grad_x)", f);': "expected ol::In<float> for grad_y",
    OP + "OL_VARIANT(other, fast, f);": "no OL_OP or OL_GRAD declares the op other",
    OP + "OL_VARIANT(op, default, f);": "there already is a variant default",
    OP + 'OL_VARIANT_IF(op, big, "m > 8", f);': "nothing gives m a value",
    OP + "OL_KNOB(op, tile, 8, 8);": "the knob tile lists 8 twice",
    OP + "OL_VARIANT_KNOB(op, fast, tile, 8);": "the op has no variant fast",
    OP + 'OL_PREPARE(op, default, "(y)", f);': "y is not an attribute or a read-only input",
}


@pytest.mark.parametrize(("source", "cause"), MISTAKES.items(), ids=MISTAKES.values())
def test_a_mistake_is_an_error_at_load_with_its_line(source, cause):
    with pytest.raises(ol.SchemaError) as raised:
        ol.load_inline(PRELUDE + source, name="mistaken", flags=["-O0"])
    assert cause in str(raised.value)
    assert ":5: OL_" in str(raised.value)
    assert "mistaken.op" not in ol.registry


def test_records_may_come_in_any_order_and_from_any_source(tmp_path):
    (tmp_path / "more.cc").write_text(
        PRELUDE.replace("void", "static void") + "OL_VARIANT(op, b, f);"
    )
    (tmp_path / "main.cc").write_text(PRELUDE + "OL_VARIANT(op, a, f);" + OP)
    library = ol.load([tmp_path / "main.cc", tmp_path / "more.cc"])
    assert [label.partition("@")[0] for label in library.op.variants[:3]] == ["default", "a", "b"]


def test_the_latest_load_of_a_name_replaces_all_its_ops():
    first = ol.load_inline(PRELUDE + OP + "OL_OP(gone, SCHEMA, f);", name="replaced")
    assert ol.registry["replaced.gone"] is first.gone
    second = ol.load_inline(PRELUDE + OP, name="replaced")
    assert [name for name in ol.registry if name.startswith("replaced.")] == ["replaced.op"]
    assert ol.registry["replaced.op"] is second.op
    with pytest.raises(TypeError):
        ol.registry["replaced.op"] = first.op


def test_a_kernel_for_any_dtype_gets_none_that_came_after_its_abi_version():
    source = """#include <oarlock/abi.h>
#undef OARLOCK_ABI_VERSION
#define OARLOCK_ABI_VERSION 1
#include <oarlock/op.h>
void f(ol::In<ol::Any>) {}
OL_OP(op, "(x: T[n]) -> ()", f);
"""
    op = ol.load_inline(source, name="older", flags=["-O0"]).op
    op(np.ones(1, bool))
    with pytest.raises(TypeError, match=r"x has dtype complex128, expected float16, .* or bool"):
        op(np.ones(1, "c16"))
    assert len(introspection.variants_of(op)[0].dtypes) == 10
