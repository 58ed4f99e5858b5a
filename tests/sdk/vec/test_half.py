"""ol::f16 and ol::bf16 as scalars."""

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
  static_assert(sizeof(T) == 2 && std::is_trivial_v<T>);
  const T* x = static_cast<const T*>(from);
  T s = 0;
  s += x[0], s *= 4, s -= 1.0, s /= 0.5f;
  const T results[] = {s, x[0] * x[1], -x[1], x[0] + 1, 0.5 * x[1], x[0] < x[1], T{},
                       x[1] > 0 ? x[1] : T(0), T(ol::f16(x[0])), T(ol::bf16(x[0])), int(x[0])};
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
"""

pytestmark = pytest.mark.parametrize("name", ["f16", "bf16"])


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


def test_every_value_widens_exactly(call, halves, name):
    bits = np.arange(1 << 16, dtype=np.uint16)
    x = call(f"{name}_widen", bits, np.float32)
    assert_array_equal(x, halves.values(name, bits))
    assert_array_equal(np.signbit(x), bits >> 15)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_reals_round_once_to_nearest_even(call, halves, name, dtype):
    x = halves.hard_cases(name, dtype)
    bits = call(f"{name}_{x.dtype}", x, np.uint16)
    assert_array_equal(halves.values(name, bits), halves.nearest(name, x))
    assert_array_equal(bits >> 15, np.signbit(x))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_round_once_to_nearest_even(call, halves, name, dtype):
    info = np.iinfo(dtype)
    ties = [odd << shift for odd in (257, 259, 2049, 2051) for shift in range(info.bits - 12)]
    near = [sign * tie + step for tie in ties for step in (-1, 0, 1) for sign in (1, -1)]
    x = np.array([0, info.min, info.max, *near], dtype)
    bits = call(f"{name}_{x.dtype}", x, np.uint16)
    assert_array_equal(halves.values(name, bits), halves.nearest(name, x))


def test_generic_kernel_code_compiles_and_computes_in_float(call, name):
    x = call(f"{name}_float32", np.array([1.5, 3], np.float32), np.uint16)
    results = call(f"{name}_generic", x, np.float32, 11)
    assert_array_equal(results, [10, 4.5, -3, 2.5, 1.5, 1, 0, 3, 1.5, 1.5, 1])
