"""The floats of 8 and 16 bits as scalars."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_array_equal

SOURCE = """
#include <oarlock/detail/half.h>

#include <type_traits>

template <class From, class To>
void cast(const void* from, void* to, long n) {
  for (long i = 0; i < n; ++i) static_cast<To*>(to)[i] = static_cast<const From*>(from)[i];
}

template <class T>
void generic(const void* from, void* to, long) {
  static_assert(sizeof(T) <= 2 && std::is_trivial_v<T>);
  const T* x = static_cast<const T*>(from);
  T s = 0;
  s += x[0], s *= 4, s -= 1.0, s /= 0.5f;
  const T results[] = {s, x[0] * x[1], -x[1], x[0] + 1, 0.5 * x[1], x[0] < x[1], T{},
                       x[1] > 0 ? x[1] : T(0), T(ol::f8e4m3(x[0])), T(ol::bf16(x[0])), int(x[0])};
  cast<T, float>(results, to, 11);
}

#define EXPORT(name, ...) extern "C" void name(void* a, void* b, long n) { __VA_ARGS__(a, b, n); }
#define EXPORT_ALL(T)                      \\
  EXPORT(T##_widen, cast<ol::T, float>)    \\
  EXPORT(T##_float32, cast<float, ol::T>)  \\
  EXPORT(T##_float64, cast<double, ol::T>) \\
  EXPORT(T##_int32, cast<int32_t, ol::T>)  \\
  EXPORT(T##_int64, cast<int64_t, ol::T>)  \\
  EXPORT(T##_generic, generic<ol::T>)
EXPORT_ALL(f16)
EXPORT_ALL(bf16)
EXPORT_ALL(f8e4m3)
EXPORT_ALL(f8e5m2)
"""


@pytest.fixture(scope="module", params=["gcc-baseline", "clang-baseline"])
def call(request, targets, tmp_path_factory):
    source = tmp_path_factory.mktemp("half") / "half.cc"
    source.write_text(SOURCE)
    path = targets[request.param].compile(source, source.with_suffix(".so"), "-shared", "-fPIC")
    library = ctypes.CDLL(path)

    def run(function, x, dtype, size=None):
        y = np.empty(size or x.size, dtype)
        library[function](x.ctypes, y.ctypes, ctypes.c_long(x.size))
        return y

    return run


def test_every_value_widens_exactly(call, small):
    x = call(f"{small.name}_widen", small.codes, np.float32)
    assert_array_equal(x, small.values(small.codes))
    assert_array_equal(np.signbit(x), small.signs(small.codes))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_reals_round_once_to_nearest_even(call, small, dtype):
    x = small.hard_cases(dtype)
    codes = call(f"{small.name}_{x.dtype}", x, small.codes.dtype)
    assert_array_equal(small.values(codes), small.nearest(x))
    assert_array_equal(small.signs(codes), np.signbit(x))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_round_once_to_nearest_even(call, small, dtype):
    info = np.iinfo(dtype)
    odds = (9, 11, 17, 19, 257, 259, 2049, 2051)
    ties = [odd << shift for odd in odds for shift in range(info.bits - 12)]
    near = [sign * tie + step for tie in ties for step in (-1, 0, 1) for sign in (1, -1)]
    x = np.array([0, info.min, info.max, *near], dtype)
    codes = call(f"{small.name}_{x.dtype}", x, small.codes.dtype)
    assert_array_equal(small.values(codes), small.nearest(x))


def assert_rounds_as_ml_dtypes(call, small, x):
    with np.errstate(all="ignore"):
        # ml_dtypes makes NaN of what f8e4m3 cannot hold, where we saturate.
        expected = (np.clip(x, -448, 448) if small.name == "f8e4m3" else x).astype(small.dtype)
    codes = call(f"{small.name}_{x.dtype}", x, small.codes.dtype)
    differs = codes != expected.view(codes.dtype)
    assert np.isnan(x[differs]).all() and np.isnan(small.values(codes[differs])).all()


def test_hard_cases_round_as_in_ml_dtypes(call, small):
    assert_rounds_as_ml_dtypes(call, small, small.hard_cases(np.float32))


@pytest.mark.exhaustive
@pytest.mark.parametrize("call", ["gcc-baseline"], indirect=True)
@pytest.mark.parametrize("small", ["f8e4m3", "f8e5m2"], indirect=True)
def test_every_float_rounds_to_8_bits_as_in_ml_dtypes_and_pytorch(call, small):
    torch = pytest.importorskip("torch")
    dtype, lower = getattr(torch, small.dtype.__name__), np.arange(1 << 20, dtype=np.uint32)
    for upper in range(1 << 12):
        x = (lower | upper << 20).view(np.float32)
        assert_rounds_as_ml_dtypes(call, small, x)
        theirs = torch.from_numpy(x).to(dtype).view(torch.uint8).numpy()
        assert np.isnan(x[call(f"{small.name}_float32", x, np.uint8) != theirs]).all()


def test_generic_kernel_code_compiles_and_computes_in_float(call, small):
    x = call(f"{small.name}_float32", np.array([1.5, 3], np.float32), small.codes.dtype)
    results = call(f"{small.name}_generic", x, np.float32, 11)
    product = small.nearest(np.float32(4.5))
    assert_array_equal(results, [10, product, -3, 2.5, 1.5, 1, 0, 3, 1.5, 1.5, 1])
