"""The compilers and targets that vec.h is tested on. Programs are built directly, without ninja."""

import platform
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

HERE = Path(__file__).parent
INCLUDE = HERE.parents[2] / "include"
FLAGS = ["-std=c++17", "-O3", "-fno-math-errno", "-Wall", "-Wextra", "-Werror", f"-I{INCLUDE}"]
QEMU = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
V3, V4 = "-march=x86-64-v3", "-march=x86-64-v4"
CPU_FLAGS = {
    V3: {"avx2", "fma", "f16c", "bmi2"},
    V4: {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
}


@dataclass(frozen=True)
class Target:
    command: tuple[str, ...]
    bytes: int
    emulator: tuple[str, ...] = ()

    @property
    def is_fused(self):
        is_arm = self.emulator == QEMU or platform.machine() == "aarch64"
        return bool(is_arm or CPU_FLAGS.keys() & self.command)

    @property
    def is_under_bochs(self):
        return bool(self.emulator) and self.emulator != QEMU

    def compile(self, source, output, *flags):
        cross = ["aarch64-linux-gnu-g++"] if self.emulator == QEMU else []
        for tool in [self.command[0], *cross]:
            if not shutil.which(tool):
                pytest.skip(f"{tool} is not installed")
        if CPU_FLAGS.keys() & self.command and platform.machine() != "x86_64":
            pytest.skip("an x86-64 target")
        command = [self.command[0], *FLAGS, *self.command[1:], *flags, source, "-o", output]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return output

    def program(self, name, folder):
        """Build NAME.cc, and return the command that runs it."""
        if self.emulator and not shutil.which(self.emulator[0]):
            pytest.skip(f"{self.emulator[0]} is not installed")
        present = set(Path("/proc/cpuinfo").read_text().split())
        for march in CPU_FLAGS.keys() & self.command:
            if CPU_FLAGS[march] - present and not self.emulator:
                pytest.skip(f"this CPU can't run {march}")
        return [*self.emulator, self.compile(HERE / f"{name}.cc", folder / name)]


TARGETS = {
    "gcc-baseline": Target(("g++",), 16),
    "gcc-avx2": Target(("g++", V3), 32),
    "gcc-avx512": Target(("g++", V4), 64),
    "gcc-neon": Target(("aarch64-linux-gnu-g++",), 16, QEMU),
    "clang-baseline": Target(("clang++",), 16),
    "clang-avx2": Target(("clang++", V3), 32),
    "clang-avx512": Target(("clang++", V4), 64),
    "clang-neon": Target(("clang++", "--target=aarch64-linux-gnu"), 16, QEMU),
    # AVX-512's width on portable code. Unoptimised, like a debug build, which also builds sooner.
    "clang-wide": Target(("clang++", "-DOL_VEC_BYTES=64", "-Wno-psabi", "-O0"), 64),
}


@pytest.fixture(scope="session")
def targets():
    return TARGETS


UNDER_BOCHS = [
    pytest.param(f"{compiler}-avx512 under Bochs", marks=pytest.mark.exhaustive)
    for compiler in ("gcc", "clang")
]


@pytest.fixture(scope="session", params=[*TARGETS, *UNDER_BOCHS])
def target(request):
    if request.param in TARGETS:
        return TARGETS[request.param]
    emulator = request.getfixturevalue("bochs")("avx512vnni")
    return replace(TARGETS[request.param.split()[0]], emulator=tuple(emulator))


class Probe:
    """A running probe.cc, restarted after a crash so that one failure doesn't cause the next."""

    def __init__(self, command):
        self.command = command
        self.process = None

    def __call__(self, dtype, kernel, n, data, out_size, out_dtype=None):
        if self.process is None:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(self.command, stdin=pipe, stdout=pipe)
        data = np.asarray(data).tobytes()
        out = np.empty(out_size, out_dtype or dtype)
        request = f"{dtype} {kernel} {n} {len(data)} {out.nbytes}"
        self.process.stdin.write(request.encode() + b"\n" + data)
        self.process.stdin.flush()
        if self.process.stdout.readinto(out) != out.nbytes:
            pytest.fail(f"the probe ended with status {self.close()} on: {request}")
        return out

    def size(self, dtype):
        return int(self(dtype, "size", 0, [], 1)[0])

    def close(self):
        process, self.process = self.process, None
        if process is None:
            return 0
        process.communicate()
        return process.returncode


@pytest.fixture(scope="session")
def probe(target, tmp_path_factory):
    running = Probe(target.program("probe", tmp_path_factory.mktemp("probe")))
    yield running
    assert running.close() == 0


@dataclass(frozen=True)
class SmallFloat:
    """A float of 8 or 16 bits, by its name in a schema, and what it should do."""

    name: str
    dtype: type

    @property
    def codes(self):
        size = np.dtype(self.dtype).itemsize
        return np.arange(256**size, dtype=f"u{size}")

    def values(self, codes):
        return codes.view(self.dtype).astype(np.float32)

    def signs(self, codes):
        return codes >> (8 * codes.itemsize - 1)

    def nearest(self, x):
        """With one rounding, which ml_dtypes doesn't promise."""
        info = ml_dtypes.finfo(self.dtype)
        with np.errstate(all="ignore"):
            x, most = x.astype(np.longdouble), float(info.max)
            exponent = np.maximum(np.frexp(x)[1] - 1, info.minexp)
            ulp = np.ldexp(np.longdouble(1), exponent - info.nmant)
            y = np.rint(x / ulp) * ulp
            beyond = most if self.name == "f8e4m3" else np.inf
            return np.where(abs(y) > most, np.copysign(beyond, y), y).astype(np.float32)

    def hard_cases(self, dtype):
        """Every value, every tie between two, and the neighbours of those in dtype."""
        with np.errstate(all="ignore"):
            exact = self.values(self.codes).astype(np.float64)
            ties = exact[1:] + np.diff(exact) / 2
            far = np.array([1e5, 1e38, 1e300, np.inf, 1e-40, 1e-300])
            x = np.concatenate([exact, ties, far, -far])
            x = x.astype(dtype)
            return np.concatenate([x, np.nextafter(x, dtype(np.inf)), np.nextafter(x, dtype(0))])


SMALL_FLOATS = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8e4m3": ml_dtypes.float8_e4m3fn,
    "f8e5m2": ml_dtypes.float8_e5m2,
}


@pytest.fixture(params=SMALL_FLOATS)
def small(request):
    return SmallFloat(request.param, SMALL_FLOATS[request.param])
