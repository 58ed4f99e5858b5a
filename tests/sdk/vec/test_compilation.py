"""What compilers and sanitizers make of vec.h. Only the sanitizer test needs the target's CPU."""

import re
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent

TILE = """
using V = ol::Vec<float>;
void tile(const float* a, const float* b, float* c, int64_t k) {
  V sums[6][2];
  for (int64_t p = 0; p < k; ++p, a += 6, b += 2 * V::size) {
    const V b0 = V::load(b), b1 = V::load(b + V::size);
#pragma GCC unroll 6
    for (int i = 0; i < 6; ++i) {
      sums[i][0] = fma(a[i], b0, sums[i][0]);
      sums[i][1] = fma(a[i], b1, sums[i][1]);
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < 12; ++i) sums[i / 2][i % 2].store(c + i * V::size);
}
"""
TRANSPOSE = """
void flip(float* p) {
  V rows[V::size];
  for (int i = 0; i < V::size; ++i) rows[i] = V::load(p + i * V::size);
  transpose(rows);
  for (int i = 0; i < V::size; ++i) rows[i].store(p + i * V::size);
}
"""
OVERRUN = """
int main(int argc, char**) {
  float* p = new float[3]();
  ol::Vec<float>::load(p, 2 + argc).store(p, 3);
  __asm__ volatile("" : : "r"(p) : "memory");
  delete[] p;
}
"""


def write(folder, code):
    source = folder / "source.cc"
    source.write_text("#include <oarlock/vec.h>\n" + code)
    return source


def assembly(target, folder, code, *flags):
    return target.compile(write(folder, code), folder / "source.s", "-S", *flags).read_text()


@pytest.mark.parametrize("name", ["gcc-avx512", "clang-avx512"])
def test_every_operation_assembles_for_avx512(targets, name, tmp_path):
    targets[name].compile(HERE / "probe.cc", tmp_path / "probe.o", "-c", "-O1")


def test_the_portable_code_compiles_for_32_bit_arm(targets, tmp_path):
    (tmp_path / "cstdint").write_text("#include <stdint.h>\n")  # in place of a cross C++ library
    code = """
    template <class T, class U> void run(U* p, int n) {
      auto v = ol::Vec<T>::load(p, n, 1);
      v = exp(v) + log(v) + tanh(v) + erf(v) + erfc(v) + sqrt(v) + floor(v) + reduce_max(v);
      (v + any(v > 0)).store(p, n);
    }
    template void run<float>(ol::f16*, int);
    template void run<double>(double*, int);
    """
    flags = ["--target=armv7a-linux-gnueabihf", "-mfpu=neon-vfpv4", "-ffreestanding"]
    assert "vfma" in assembly(targets["clang-baseline"], tmp_path, code, *flags, f"-I{tmp_path}")


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(("isa", "register"), [("avx2", "ymm"), ("avx512", "zmm")])
def test_tiles_stay_in_registers_and_are_fused(targets, compiler, isa, register, tmp_path):
    text = assembly(targets[f"{compiler}-{isa}"], tmp_path, TILE + TRANSPOSE, "-ffp-contract=off")
    assert len(re.findall(rf"vfmadd\d+ps.*%{register}", text)) == 12
    assert not re.search(r"\(%r[sb]p\)|memcpy", text)


@pytest.mark.parametrize("name", ["gcc-avx2", "clang-avx2", "gcc-avx512", "clang-avx512"])
def test_relu_is_one_instruction(targets, name, tmp_path):
    text = assembly(targets[name], tmp_path, "auto relu(ol::Vec<float> v) { return max(v, 0); }")
    assert re.findall(r"^\t(v\w+)", text, re.M) == ["vxorps", "vmaxps"]


@pytest.mark.parametrize("name", ["gcc-baseline", "clang-baseline"])
def test_names_shared_with_the_standard_library_are_not_ambiguous(targets, name, tmp_path):
    code = """
    #include <algorithm>
    #include <cmath>
    using namespace std;
    auto f(ol::Vec<float> a, ol::f16 h) {
      return max(a, a) + min(a, a) + max(a, h) + clamp(a, a, a) + clamp(a, 0, a) + fma(a, a, a) +
             exp(a) + abs(a) + round(a) + copysign(a, a);
    }
    """
    assert not re.search(r"_ZSt3(max|min)", assembly(targets[name], tmp_path, code, "-O0"))


def test_only_cstdint_is_included():
    root = HERE.parents[2] / "include"
    headers, foreign = [root / "oarlock" / "vec.h"], set()
    for header in headers:
        for name in re.findall(r'^#include [<"](.*?)[>"]', header.read_text(), re.M):
            own = [x for x in (header.parent / name, root / name) if x.exists()]
            headers += [x for x in own if x not in headers]
            foreign |= set() if own else {name}
    assert len(headers) > 5 and foreign == {"cstdint"}


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("ol::Vec<ol::f16> v;", "16-bit floats into a Vec<float>"),
        ("auto f(double* p) { return ol::Vec<float>::load(p); }", "wider than its lanes"),
        ("auto v = exp(ol::Vec<int32_t>(1));", "take float or double lanes"),
    ],
)
def test_misuse_is_named_in_the_first_error(targets, tmp_path, code, message):
    with pytest.raises(AssertionError) as failure:
        assembly(targets["gcc-baseline"], tmp_path, code)
    assert message in re.findall(r"error: .*", str(failure.value))[0]


def test_address_sanitizer_sees_exactly_the_lanes_of_a_partial_load(targets, tmp_path):
    flags = ["-fsanitize=address", "-march=native"]
    program = targets["gcc-baseline"].compile(write(tmp_path, OVERRUN), tmp_path / "run", *flags)
    environment = {"ASAN_OPTIONS": "detect_leaks=0:symbolize=0"}
    subprocess.run([program], check=True, env=environment)
    overrun = subprocess.run([program, "one more"], capture_output=True, text=True, env=environment)
    assert "heap-buffer-overflow" in overrun.stderr
