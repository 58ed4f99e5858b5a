"""widening_dot, on every target and on the two that have it as an instruction."""

import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

WORDS = 4096
KINDS = [(np.uint8, np.int8), (np.int8, np.int8), (np.int16, np.int16)]


def assert_exact(command):
    rng = np.random.default_rng(0)
    data = rng.integers(0, 256, (3, WORDS, 4), np.uint8)
    data[:, 1024:] = rng.choice([0, 127, 128, 255], (3, WORDS - 1024, 4))
    ends = np.array([0xFFFFFFFF, 0x80808080, 0x7F7F7F7F, 0x80008000, 0x7FFF7FFF], np.uint32)
    data[:2, :25] = np.stack(np.meshgrid(ends, ends)).view(np.uint8).reshape(2, 25, 4)
    output = subprocess.run(command, input=data.tobytes(), capture_output=True, check=True).stdout
    for (a, b), got in zip(KINDS, np.frombuffer(output, np.int32).reshape(3, WORDS), strict=True):
        terms = np.c_[data[0].view(a).astype(np.int64) * data[1].view(b), data[2].view(np.int32)]
        np.testing.assert_array_equal(got, terms.sum(1).astype(np.int32), f"{a} by {b}")


def test_nothing_saturates_and_the_sums_wrap(target, tmp_path):
    assert_exact(target.program("dot", tmp_path))


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(
    ("isa", "flag", "instruction"),
    [("avx512", "-mavx512vnni", "vpdpbusd"), ("neon", "-march=armv8.2-a+dotprod", "sdot")],
)
def test_the_instruction_is_used_where_there_is_one(
    targets, compiler, isa, flag, instruction, tmp_path
):
    plain = targets[f"{compiler}-{isa}"]
    target = replace(plain, command=(*plain.command, flag))
    source = Path(__file__).with_name("dot.cc")
    assert instruction in target.compile(source, tmp_path / "dot.s", "-S").read_text()
    target.compile(source, tmp_path / "dot.o", "-c")
    if target.emulator or "avx512_vnni" in Path("/proc/cpuinfo").read_text().split():
        assert_exact(target.program("dot", tmp_path))


@pytest.mark.exhaustive
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_vnni_is_exact_under_bochs(targets, bochs, compiler, tmp_path):
    plain = targets[f"{compiler}-avx512"]
    target = replace(plain, command=(*plain.command, "-mavx512vnni"), emulator=bochs("avx512vnni"))
    assert_exact(target.program("dot", tmp_path))
