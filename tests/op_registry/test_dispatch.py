"""Which function a call reaches, and what its host gives it."""

import inspect
import pydoc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oarlock as ol
from oarlock.op_registry import _native, introspection

TARGETS = _native.cpu_targets()


def ones(n, dtype=np.float32):
    return np.ones(n, dtype)


@pytest.mark.parametrize(
    ("x", "variant", "number"),
    [
        (ones(3), "default", 0),
        (ones(2), "even", 2),
        (ones(4), "fourth", 3),
        (ones(0), "even", 2),
        (ones(4, np.float64), "default", 0),
    ],
)
def test_the_last_condition_that_holds_wins(forms, x, variant, number):
    assert forms.which(x)[0] == number
    explanation = forms.which.explain(x)
    assert explanation.variant == f"{variant}@{TARGETS[0]}"
    assert explanation.knobs == {"tile": 32}
    assert ("n % " in explanation.reason) == (variant != "default")


def test_variants_are_listed_for_each_target_that_has_them(forms):
    assert forms.which.variants == [
        f"{name}@{target}"
        for target in TARGETS
        for name in ["default", "plain", "even", "fourth"] + ["wide"] * target.startswith("avx")
    ]


def test_using_fixes_the_variant_and_the_knobs(forms):
    x = ones(4)
    assert forms.which.using("default@baseline")(x).tolist() == [0, 32]
    assert forms.which.using("default", tile=64)(x).tolist() == [0, 64]
    assert forms.which.using(tile=64)(x).tolist() == [3, 64]
    assert forms.which.using("plain")(x).tolist() == [1, 7]
    assert forms.which.using(variant="plain", tile=9)(x).tolist() == [1, 9]
    chained = forms.which.using("plain@baseline").using(tile=9)
    assert chained.explain(x)[:2] == ("plain@baseline", {"tile": 9})
    assert forms.which(x).tolist() == [3, 32]


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda op: op.using("fast"), ValueError, "no variant fast; the variants are default@"),
        (lambda op: op.using("wide@baseline"), ValueError, "no variant wide@baseline"),
        (lambda op: op.using("default@sparc"), ValueError, "cannot run here; the targets are"),
        (lambda op: op.using(size=1), ValueError, "no knob size; its knobs are tile"),
        (lambda op: op.using("plain", tile=32), ValueError, "is 32, expected one of 7, 9"),
        (lambda op: op.using(tile="32"), TypeError, "expected a 64-bit int"),
        (lambda op: op.using("even")(ones(3)), ValueError, "needs n % 2 == 0.* n = 3 from x"),
        (lambda op: op.using("plain")(ones(3, "f8")), TypeError, r"no kernel for \(T = float64\)"),
    ],
)
def test_using_refuses_what_the_op_does_not_offer(forms, attempt, error, message):
    with pytest.raises(error, match=message):
        attempt(forms.which)


def test_a_prepare_function_runs_before_every_call_of_its_variant(forms):
    x, weight = ones(5), ones(5)
    assert_array_equal(forms.packed(x, weight), 2 * x)
    weight *= 3
    assert_array_equal(forms.packed(x, weight), 6 * x)
    with pytest.raises(ol.KernelError, match="nothing was prepared"):
        forms.packed.using("unprepared")(x, weight)


def test_a_saved_output_exists_only_for_those_who_record_it(forms):
    assert not forms.keeps(ones(2))
    outputs = introspection.run(forms.keeps, {"x": ones(2)})
    assert outputs["recorded"]
    assert outputs["copy"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("chunk", ol.KernelError, "fails: item 99 of (1,) is 0.5"),
        ("exception", ol.KernelError, "fails: from the standard library"),
        ("int", ol.KernelError, "not a std::exception"),
        ("knob", ol.KernelError, 'ol::knob("absent") names no knob'),
        ("axis", ol.KernelError, "axis 2 is out of range for rank 1"),
        ("scratch", MemoryError, f"cannot allocate {2**60} bytes"),
    ],
)
@pytest.mark.parametrize("threads", [1, 4])
def test_a_failure_in_a_chunk_stops_the_kernel(forms, set_threads, threads, how, error, message):
    set_threads(threads)
    y = np.zeros(1, np.int64)
    with pytest.raises(error) as raised:
        forms.fails(how, out=y)
    assert message in str(raised.value)
    assert y[0] == 0
    assert forms.fails("not at all")[0] == 1


def test_a_bounded_output_must_be_given_its_length(forms):
    with pytest.raises(ol.KernelError, match=r"did not set the length of index with index\.shrink"):
        forms.positive(ones(3), forget=True)


def test_scratch_is_aligned_and_its_own(forms):
    for size in [0, 1, 100, 100, 30, 5000, 2**25 + 1, *(5**i for i in range(10)), 100]:
        assert forms.scratch(size).tolist() == [0, 0]


def test_help_and_signature_show_the_schema(forms):
    assert f"affine{forms.affine.schema}" in pydoc.render_doc(
        forms.affine, renderer=pydoc.plaintext
    )
    assert str(inspect.signature(forms.affine)) == (
        "(x: T[..., n], weight: T[n], bias: T[n] | None = None, shift: float = 0.0, *, out=None)"
        " -> (y: T[..., n])"
    )
    assert all(inspect.signature(op) for op in forms)


def test_a_library_shows_only_its_ops(forms):
    assert {name for name in dir(forms) if name[0] != "_"} == {op.__name__ for op in forms}
    with pytest.raises(AttributeError, match="forms has no op 'afine'; its ops are affine, "):
        _ = forms.afine
