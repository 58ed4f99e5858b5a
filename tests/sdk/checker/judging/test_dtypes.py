"""Verdicts and inputs for the 8-bit floats, and the dtypes that `where T in` leaves."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.checker.inputs import values
from oarlock.checker.inputs.sweep import dtype_choices
from oarlock.checker.judging.tolerance import Judge
from oarlock.op_registry import _native, dtypes, introspection

REFERENCES = {
    "exact": lambda x, dtype: x,
    "cast": lambda x, dtype: x.astype(dtype),
    "clip": lambda x, dtype: np.clip(x, -448, 448),
}


@pytest.mark.parametrize(
    ("name", "reference", "x", "got", "is_wrong"),
    [
        ("f8e4m3", "exact", 1.1, 1.125, False),
        ("f8e4m3", "exact", 1.1, 1.0, True),
        ("f8e4m3", "exact", 1e3, 448, False),
        ("f8e4m3", "exact", 1e3, np.nan, False),
        ("f8e4m3", "exact", 1e3, -448, True),
        ("f8e4m3", "exact", np.inf, 448, False),
        ("f8e4m3", "cast", 1e3, 448, False),
        ("f8e4m3", "cast", np.nan, 448, True),
        ("f8e4m3", "clip", 1e3, np.nan, True),
        ("f8e5m2", "cast", 1e6, 57344, False),
        ("f8e5m2", "exact", 1e6, np.inf, False),
        ("f8e5m2", "exact", 1e6, 0, True),
    ],
)
def test_an_8_bit_float_rounds_to_nearest_and_may_saturate(name, reference, x, got, is_wrong):
    schema, dtype = (
        _native.parse_schema(f"f(x: f32[n]) -> (y: {name}[n])")[1],
        dtypes.to_numpy(name),
    )
    judge = Judge(schema, lambda x: REFERENCES[reference](x, dtype), {"x": np.float32([x])})
    assert (judge.verdict({"y": np.float32([got]).astype(dtype)}).status == "failed") == is_wrong


@pytest.mark.parametrize("name", ["f8e4m3", "f8e5m2", "c64"])
def test_no_regime_overflows_its_dtype(name):
    rng = np.random.default_rng(0)
    for regime in values.REGIMES.keys() - values.FINITE_STAND_INS.keys():
        assert np.isfinite(values.fill(regime, (9, 99), dtypes.to_numpy(name), rng)).all(), regime


def test_where_narrows_the_dtypes_that_are_drawn():
    op = ol.define("narrowed(x: T[n]) -> (y: T[n]) where T in (f16, u32)", np.copy)
    assert {x["T"] for x in dtype_choices(introspection.variants_of(op))} == {"f16", "u32"}
