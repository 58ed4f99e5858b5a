"""The 8-bit products: exact sums on every variant and target, rounding, and refusals."""

import itertools
import platform
import re
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oarlock as ol
from oarlock import builder
from oarlock.builder import cross
from oarlock.builtin_ops import catalog, families
from oarlock.builtin_ops import quantized_products_ref as reference
from oarlock.checker.sandbox import emulation

ONE, ZERO = np.float32(1), np.uint8(0)
RANGES = {7: (-64, 64), 8: (-128, 127)}

# (x, weight, attributes)
LAYERS = [
    ((1, 37, 41, 3), (7, 7, 3, 64), {"strides": [2], "pads": [3]}),
    ((2, 14, 14, 70), (3, 3, 70, 131), {"pads": [1]}),
    ((1, 7, 7, 1100), (1, 1, 1100, 70), {}),
    ((1, 9, 9, 30), (1, 1, 10, 27), {"groups": 3}),
    ((3, 18, 19, 24), (1, 1, 24, 40), {"strides": [2]}),
    ((1, 33, 17, 19), (3, 5, 19, 45), {"pads": [2, 1], "dilations": [2, 3], "strides": [3, 2]}),
    ((2, 27, 25, 75), (3, 3, 1, 75), {"pads": [1], "groups": 75}),
    ((1, 900, 1), (5, 1, 1), {"pads": [2], "strides": [2]}),
    ((2, 5, 6, 7, 10), (2, 3, 3, 5, 18), {"pads": [1, 0, 2], "groups": 2}),
]


def forms(op, bits, is_depthwise=False):
    """The op on each variant that applies."""
    applies = {"default": True, "seven_bit": bits == 7, "depthwise": is_depthwise}
    return [op.using(label) for label in op.variants if applies[label.partition("@")[0]]]


def assert_exact_product(a, a_zero_point, b, b_zero_point, bits):
    """With scales of 1, the result is the 32-bit sum as a float32."""
    sums = (a.astype(np.int64) - a_zero_point) @ (b.astype(np.int64) - b_zero_point)
    for matmul in forms(ol.ops.quantized_matmul, bits):
        y = matmul(a, ONE, a_zero_point, b, ONE, b_zero_point, weight_bits=bits)
        assert_array_equal(y, sums.astype(np.float32))


@pytest.mark.parametrize("bits", RANGES)
@pytest.mark.parametrize("k", [4, 255, 32768])
def test_the_sums_are_exact_at_the_ends_of_every_range(bits, k):
    a = np.uint8([255, 0, 255, 0, 255]).repeat(k).reshape(5, k)
    b = np.tile(np.int8(RANGES[bits] * 9), (k, 1))
    a[4, 0] = 254
    for a_zero_point, b_zero_point in itertools.product([0, 255], [0, -128, 127]):
        assert_exact_product(a, np.uint8(a_zero_point), b, np.int8(b_zero_point), bits)


def test_words_share_16_bits_only_where_they_cannot_overflow():
    """Two neighbouring weights of each of two words, which add up to just either side of 128."""
    a = np.full((4, 8), 255, np.uint8)
    for sign, last, half in itertools.product([1, -1], [1, 2, 64], [0, 2]):
        b = np.zeros((8, 40), np.int8)
        b[[half, half + 1, half + 4, half + 5], 21] = sign * np.array([64, 32, 31, last])
        assert_exact_product(a, ZERO, b, np.int8(0), 7)


@pytest.mark.parametrize("spread", [8, 20, 30, 200])
def test_the_sums_are_exact_however_many_words_find_partners(spread):
    rng = np.random.default_rng(spread)
    b = np.clip(rng.normal(0, spread, (1001, 75)), -64, 64).astype(np.int8)
    worst = np.where(b.T > 0, 255, 0), np.where(b.T < 0, 255, 0), rng.integers(0, 256, (9, 1001))
    a = np.concatenate(worst).astype(np.uint8)
    a_zero_point = rng.integers(0, 256, (len(a), 1), np.uint8)
    assert_exact_product(a, a_zero_point, b, rng.integers(-9, 9, 75, np.int8), 7)


@pytest.mark.parametrize("bits", RANGES)
@pytest.mark.parametrize(("x", "weight", "attributes"), LAYERS)
def test_a_layer_is_exact_and_rounds_to_the_nearest_byte(x, weight, attributes, bits):
    rng, outputs = np.random.default_rng(0), weight[-1]
    is_depthwise = weight[-2] == 1 and outputs == attributes.get("groups", 1)
    x = rng.integers(0, 256, x, np.uint8)
    weight = rng.integers(*RANGES[bits], weight, np.int8, endpoint=True)
    operands = x, ONE, np.uint8(77), weight, ONE, rng.integers(-5, 5, outputs, np.int8)
    sums = reference.quantized_conv(*operands, **attributes)
    step = np.float32(sums.std() / 70)
    residual = rng.integers(0, 256, sums.shape, np.uint8)
    ending = {"residual": residual, "residual_scale": step / 3, "residual_zero_point": np.uint8(9)}
    ending |= {"bias": sums.reshape(-1, outputs)[0].astype(np.float32), "activation": "relu"}
    steps = reference.quantized_conv(*operands, **ending, **attributes) / step
    ending |= {"y_scale": step, "y_zero_point": np.uint8(31), "to": "u8"}
    for conv in forms(ol.ops.quantized_conv, bits, is_depthwise):
        y = conv(*operands, **attributes, weight_bits=bits)
        assert_array_equal(y, sums.astype(np.float32))
        y = conv(*operands, **ending, **attributes, weight_bits=bits)
        assert np.abs(y - np.minimum(steps + 31, 255)).max() < 0.5001


@pytest.mark.parametrize("value", [65, -65])
def test_every_variant_refuses_a_false_claim_of_seven_bits(value):
    x, weight = np.ones((1, 5, 1), np.uint8), np.int8([1, value, 1]).reshape(3, 1, 1)
    for conv in forms(ol.ops.quantized_conv, 7, is_depthwise=True):
        with pytest.raises(ol.KernelError, match=f"holds {value}, expected -64 to 64"):
            conv(x, ONE, ZERO, weight, ONE, weight_bits=7)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a_scale": np.ones(2, np.float32)}, "a_scale has shape .* each of the 3 rows"),
        ({"b_zero_point": np.ones(4, np.int8)}, "b_zero_point has shape .* each of the 5 columns"),
        ({"y_scale": ONE}, "for a float32 result, expected to='u8'"),
        ({"y_scale": np.ones(5, np.float32), "to": "u8"}, "y_scale has shape .* one value"),
        ({"weight_bits": 4}, "weight_bits"),
        ({"a": np.ones((1, 32769), np.uint8), "b": np.ones((32769, 1), np.int8)}, "32768"),
    ],
)
def test_a_product_refuses_bad_arguments(changes, message):
    arguments = {"a": np.ones((3, 4), np.uint8), "a_scale": ONE, "a_zero_point": ZERO}
    arguments |= {"b": np.ones((4, 5), np.int8), "b_scale": ONE}
    with pytest.raises((ValueError, ol.KernelError), match=message):
        ol.ops.quantized_matmul(**arguments | changes)


def test_a_window_whose_sum_could_overflow_is_refused():
    x, weight = np.ones((1, 3, 11_000), np.uint8), np.ones((3, 11_000, 2), np.int8)
    with pytest.raises(ol.KernelError, match="33000 terms, expected at most 32768"):
        ol.ops.quantized_conv(x, ONE, ZERO, weight, ONE)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="an x86-64 target")
def test_the_vnni_tile_is_in_registers():
    [path] = builder.build([(families.recipe_of("quantized_products"), "avx512vnni")])
    words = ["objdump", "-d", "--no-show-raw-insn", path]
    code = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    loops = [x for x in re.split(r"\tj[a-z]+ ", code) if x.count("vpdpbusd %zmm") == 16]
    assert any(not re.search(r"%zmm.*\(%r[sb]p\)|\(%r[sb]p\).*%zmm", x) for x in loops)
    assert "vpmaddubsw" not in code


@pytest.mark.parametrize(
    ("family", "triple", "targets"),
    [
        ("quantized_products", "aarch64-linux-gnu", ["neondot", "baseline"]),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("quantized_products", "arm-linux-gnueabihf", ["baseline"]),
                ("quantization", "aarch64-linux-gnu", ["baseline"]),
                ("quantization", "arm-linux-gnueabihf", ["baseline"]),
            ]
        ),
    ],
)
def test_a_family_passes_the_checker_on_arm(family, triple, targets):
    arm = cross.find_platform(triple)
    if arm.is_host:
        pytest.skip("test_every_op.py checks this machine's targets")
    try:
        cross.emulator(arm, cross.toolchain_for(arm))
    except ol.BuildError as error:
        pytest.skip(str(error))
    recipe = builder.make_recipe(catalog.FOLDER / f"{family}.cc")
    assert arm.targets_for(recipe) == targets
    report = ol.check(emulation.open_for(recipe, triple), budget=4, sanitizers=False)
    assert report.passed and all(target in str(report) for target in targets), str(report)


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", [[], ["-DBUILTIN_DOT_TERM=uint8_t"]], ids=["avx512", "vnni"])
def test_the_tiles_of_avx512_pass_the_checker_on_portable_code(method):
    flags = ["-DOL_VEC_BYTES=64", "-Wno-psabi", "-O1", *method]
    library = ol.load(catalog.FOLDER / "quantized_products.cc", name="wide_integers", flags=flags)
    report = ol.check(library, budget=6, sanitizers=False)
    assert report.passed, str(report)
