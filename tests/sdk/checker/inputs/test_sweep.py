"""What the plans of a check are sure to contain, whatever the seed."""

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import oarlock as ol
from oarlock.checker.inputs.cases import Unfit, make_arguments
from oarlock.checker.inputs.space import Space
from oarlock.checker.inputs.sweep import Sweep
from oarlock.op_registry import introspection


def inputs(schema, seed=0, scale=1, **narrowed):
    """Each input of the sweep. The core must accept every one."""
    op = ol.define(f"swept{schema}", lambda *_: None)
    variants = introspection.variants_of(op)
    space = Space(introspection.schema_of(op), ol.reference(**narrowed)(lambda: None))
    found = []
    for plan, _ in Sweep(space, variants, variants, seed).plans(scale):
        try:
            found.append(make_arguments(space, plan))
        except Unfit:
            continue
        introspection.infer(op, found[-1])
    return found


@pytest.mark.parametrize("seed", [0, 1])
def test_each_dim_is_empty_beside_each_width_and_long(seed):
    found = inputs("(a: f32[m, k], b: f32[k, n]) -> (c: f32[m, n])", seed)
    for sizes in zip(*((*x["a"].shape, x["b"].shape[1]) for x in found), strict=True):
        assert {0, 1, 7, 8, 9, 15, 16, 17, 63, 64, 65, 257} <= set(sizes)
        assert max(sizes) > 1000


def test_the_smallest_budget_still_has_the_essentials():
    found = inputs("(x: f32[n], bias: f32[n] | None = None, k: int = 1) -> ()", scale=1e-9)
    assert {0, 1, 1031} <= {len(x["x"]) for x in found}
    assert {x["bias"] is None for x in found} == {True, False}
    assert len({x["k"] for x in found}) > 2
    assert any(np.isnan(x["x"]).any() for x in found)


@pytest.mark.parametrize(
    "schema",
    [
        "(x: f32[m, n]) -> () where n % 96 == 0, m == 2 * n + 1",
        "(x: f32[c, l], w: f32[o, g], groups: int) -> () where c == g * groups, o % groups == 0",
        "(x: f32[...], axis: int) -> () where rank(x) == 5, -rank(x) <= axis < rank(x)",
        "(x: f32[n], pads: list[int]) -> (y: f32[n + pads[3]]) where len(pads) == 4, pads[0] > 9",
        "(x: f32[n], p: float, q: float) -> () where 0.61 < p < 0.62, q > p",
        "(x: f32[...a, n], y: f32[...b]) -> (z: f32[broadcast(...a, ...b)])",
    ],
)
def test_conditions_are_met_by_construction(schema):
    assert sum(x["x"].size > 0 for x in inputs(schema, scale=0.5)) > 40


def test_indices_reach_both_ends_and_repeat():
    found = inputs("(table: f32[v], ids: i32[n]) -> ()", ids=ol.indices("v"))
    pairs = [(len(x["table"]), x["ids"]) for x in found if x["ids"].size]
    assert all(ids.min() >= 0 and ids.max() < v for v, ids in pairs)
    assert any(v > 1000 and ids.max() == v - 1 for v, ids in pairs)
    assert any(len(set(ids)) < len(ids) for _, ids in pairs)


def test_a_strategy_gives_elements_attributes_or_arrays():
    found = inputs(
        "(p: f32[n], w: f32[n, k], mode: str) -> ()",
        scale=0.2,
        p=st.floats(0, 1, exclude_min=True, exclude_max=True),
        mode=st.sampled_from(["a", "b"]),
    )
    assert all(((x["p"] > 0) & (x["p"] < 1)).all() for x in found)
    assert any(np.count_nonzero(x["p"] == 0.5) > 1 for x in found)
    assert {x["mode"] for x in found} == {"a", "b"}

    whole = hnp.arrays(np.float32, st.integers(1, 9), elements=st.just(7))
    found = inputs("(p: f32[n], w: f32[n, k]) -> ()", scale=0.2, p=whole)
    assert all((x["p"] == 7).all() for x in found)
    assert len({len(x["w"]) for x in found}) > 4


def test_inputs_may_give_shapes_and_leave_out_defaults():
    strategy = st.fixed_dictionaries({"x": st.tuples(st.integers(1, 5), st.just(3))})
    found = inputs("(x: T[?], k: int = 4) -> ()", scale=0.1, inputs=strategy)
    assert {(x["x"].shape[1], x["k"]) for x in found} == {(3, 4)}
    assert len({x["x"].dtype for x in found}) > 1


@pytest.mark.parametrize(
    ("narrowed", "message"),
    [
        ({"y": st.none()}, "narrows 'y', which is not in"),
        ({"x": ol.indices("v")}, "names no dim"),
        ({"x": [1, 2]}, "expected ol.indices or a strategy"),
        ({"x": st.nothing()}, "gives no examples"),
        ({"inputs": st.just({"z": 1})}, "expected a dict of x"),
        ({"inputs": st.just({})}, "gives no x"),
    ],
)
def test_a_mistake_in_the_decorator_is_named(narrowed, message):
    with pytest.raises(ValueError, match=message):
        inputs("(x: i32[n]) -> ()", **narrowed)
