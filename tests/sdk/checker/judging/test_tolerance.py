"""The verdict on one input. numpy plays the kernel, in the dtype that a kernel would use."""

import math

import ml_dtypes
import numpy as np
import pytest

from oarlock.checker.judging.tolerance import Judge
from oarlock.op_registry import _native

RNG = np.random.default_rng(0)
NORMAL = RNG.standard_normal(200)
F32 = np.float32


def verdict(reference, kernel, x, **options):
    schema = _native.parse_schema("(x: T[?]) -> (y: T[?])")[1]
    with np.errstate(all="ignore"):
        y = np.asarray(kernel(x))
    return Judge(schema, lambda x: reference(x), {"x": x}, **options).verdict({"y": y}).status


def serial_sum(x):
    return np.cumsum(x)[-1]


def exact_gelu(x):
    return x * np.array([math.erfc(-v / math.sqrt(2)) for v in x]) / 2


def gelu_by_erf(x):
    return x * (1 + np.array([math.erf(v / math.sqrt(2)) for v in x], x.dtype)) / 2


def raw_variance(x):
    return np.mean(x * x) - np.mean(x) ** 2


def truncated(x):
    return (np.exp(x.astype(F32)).view(np.uint32) >> 16).astype(np.uint16).view(x.dtype)


RIGHT = {
    "serial sum of one value": (np.sum, serial_sum, np.full(70_000, 0.1, F32)),
    "sum that cancels": (np.sum, serial_sum, np.r_[NORMAL, -NORMAL, 1e-2].astype(F32)),
    "tail that cancels": (exact_gelu, gelu_by_erf, np.linspace(-6, -4, 9, dtype=F32)),
    "the reference's own formula": (raw_variance, raw_variance, (NORMAL + 200).astype(F32)),
    "finer than the reference": (lambda x: np.exp(x) - 1, np.expm1, NORMAL * 1e-7),
    "far from zero": (np.var, lambda x: np.var(x[::-1]), (NORMAL + 1e4).astype(F32)),
    "forced overflow": (lambda x: np.exp(x / np.float64(1)), np.exp, F32([1, 2, 3, 100])),
    "a floor that rounding flips": (
        lambda x: np.floor(x * np.float64(10)),
        lambda x: np.floor(x * F32(10)),
        F32([0.7, 0.25, 0.33, 0.9, 0.45]),
    ),
    "half precision": (np.exp, lambda x: np.exp(x), NORMAL.astype(np.float16)),
    "a NaN that is masked": (lambda x: x[0] + 0 * x[1], lambda x: x[0], F32([1, np.nan])),
    "an integer that cannot fit": (
        lambda x: x.astype(np.int64) * 2,
        lambda x: x * 2,
        np.int8([1, 2, 100]),
    ),
    "a reference that overflows": (
        lambda x: (x + x) // 2,
        lambda x: x,
        np.int8([1, 2, 100]),
    ),
}
WRONG = {
    "float32 inside": (np.exp, lambda x: np.exp(x.astype(F32)).astype(x.dtype), NORMAL),
    "zeros": (lambda x: x * x, np.zeros_like, (NORMAL * 1e-7).astype(F32)),
    "zeros in float64": (lambda x: x * x, np.zeros_like, NORMAL * 1e-10),
    "a hundredth of a percent": (np.tanh, lambda x: np.tanh(x) * F32(1.0001), F32(NORMAL[:9])),
    "raw moments": (np.var, raw_variance, (NORMAL + 1e4).astype(F32)),
    "raw moments in float64": (np.var, raw_variance, NORMAL + 1e8),
    "avoidable overflow": (
        lambda x: np.logaddexp(0, x),
        lambda x: np.log1p(np.exp(x)),
        F32([1, 100]),
    ),
    "a tie": (np.rint, lambda x: np.floor(x + F32(0.5)), F32([0.5, 1.25, 2.5])),
    "a swallowed NaN": (lambda x: np.maximum(x, 0), lambda x: np.fmax(x, 0), F32([1, np.nan])),
    "a lost infinity": (np.max, lambda x: np.max(x, initial=-3e38), F32([-np.inf])),
    "truncation": (np.exp, truncated, RNG.standard_normal(2000).astype(ml_dtypes.bfloat16)),
    "one integer in 2^62": (lambda x: x, lambda x: x - 1, np.int64([1 << 62])),
}


@pytest.mark.parametrize("case", RIGHT)
def test_rounding_is_not_a_failure(case):
    assert verdict(*RIGHT[case]) == "passed"


@pytest.mark.parametrize("case", WRONG)
def test_a_real_error_is(case):
    assert verdict(*WRONG[case]) == "failed"


def test_results_that_all_overflow_are_inconclusive():
    assert verdict(np.exp, np.exp, F32([200, 300])) == "inconclusive"


def test_nan_for_an_infinity_is_right_only_if_infinities_can_cancel():
    case = np.sum, lambda x: np.sum(x - x), F32([1, np.inf])
    assert verdict(*case, infinities_cancel=True) == "passed"
    assert verdict(*case, infinities_cancel=False) == "failed"
