"""`oarlock check --target`: a build for another platform, checked under qemu."""

import json
import subprocess
import sys

import pytest

import oarlock as ol
from oarlock.builder import cross
from oarlock.builtin_ops import catalog

ARM64, ARM32 = "aarch64-linux-gnu", "arm-linux-gnueabihf"

# Each BUG is in code that only ARM compiles, or that only ARM gets wrong.
SOURCE = """
#include <oarlock/op.h>
#include <oarlock/vec.h>
#ifdef __ARM_NEON
#include <arm_neon.h>
#endif

void widen(ol::In<int8_t> x, ol::Out<int32_t> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = BUG == 1 ? char(x[i]) : x[i];
}
OL_OP(widen, "(x: i8[n]) -> (y: i32[n])", widen);

void twice(ol::In<float> x, ol::Out<float> y) {
  ol::parallel_for(x.size(), 16, [&](int64_t i, int64_t end) {
    for (; i < end; ++i) y[i] = 2 * x[i];
  });
}
OL_OP(twice, "(x: f32[n]) -> (y: reuses(x) f32[n])", twice);
OL_GRAD(twice, "(grad_y) -> (grad_x)", twice);

#ifdef __ARM_NEON
void by_neon(ol::In<float> x, ol::Out<float> y) {
  int64_t i = 0;
  for (; i + (BUG == 2 ? 1 : 4) <= x.size(); i += 4) {
    vst1q_f32(&y[i], vmulq_n_f32(vld1q_f32(&x[i]), 2));
  }
  for (; i < x.size(); ++i) y[i] = 2 * x[i];
  if (BUG == 3 && x.size() > 9) const_cast<float&>(x[9]) = 0;
  if (BUG == 4 && x.size() > 9) __builtin_trap();
}
OL_VARIANT(twice, neon, by_neon);
#endif
"""
REFERENCE = """
def widen(x): return x.astype("int32")
def twice(x): return 2 * x
"""


def check(triple, *words):
    platform = cross.find_platform(triple)
    if platform.is_host:
        pytest.skip(f"this machine is {triple}")
    try:
        cross.emulator(platform, cross.toolchain_for(platform))
    except ol.BuildError as error:
        pytest.skip(str(error))
    command = [sys.executable, "-m", "oarlock.cli", "check", "--json", "--target", triple, *words]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout)


def write(folder, bug):
    (folder / "arm_ref.py").write_text(REFERENCE)
    (folder / "arm.cc").write_text(f"#define BUG {bug}\n{SOURCE}")
    return folder / "arm.cc"


@pytest.mark.parametrize("triple", [ARM64, pytest.param(ARM32, marks=pytest.mark.exhaustive)])
def test_a_variant_that_only_arm_has_is_checked_and_its_repro_follows_the_fix(tmp_path, triple):
    report = check(triple, write(tmp_path, 2), "--budget", "1")
    [failure] = report["failures"]
    assert (failure["variant"], failure["kind"]) == ("neon@baseline", "out-of-bounds")
    passed = {x["op"] for x in report["coverage"] if x["passed"]}
    assert passed == {"widen", "twice", "twice_grad"}
    assert subprocess.run([sys.executable, failure["repro"]], capture_output=True).returncode == 1
    write(tmp_path, 0)
    assert subprocess.run([sys.executable, failure["repro"]], capture_output=True).returncode == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("triple", [ARM64, ARM32])
@pytest.mark.parametrize(
    ("bug", "kinds"), [(0, []), (1, ["value"]), (3, ["input-changed"]), (4, ["crash"])]
)
def test_each_kind_of_bug_crosses_the_emulator(tmp_path, triple, bug, kinds):
    report = check(triple, write(tmp_path, bug), "--budget", "2")
    assert [failure["kind"] for failure in report["failures"]] == kinds


@pytest.mark.exhaustive
@pytest.mark.parametrize("triple", [ARM64, ARM32])
def test_strides_and_alignment_cross_the_emulator(triple, corpus):
    assert check(triple, corpus.right("halve"), "--budget", "1")["passed"]
    for bug, text in (
        ("gap cleared", "into a gap"),
        ("more alignment than declared", "aligned(32)"),
    ):
        [failure] = check(triple, corpus.wrong(bug))["failures"]
        assert text in failure["message"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("triple", [ARM64, ARM32])
@pytest.mark.parametrize("family", ["convolution", "matmul", "movement", "optimizers", "pooling"])
def test_the_built_ins_pass_on_arm(triple, family):
    report = check(triple, catalog.FOLDER / f"{family}.cc", "--budget", "10")
    assert report["passed"], report["failures"]
