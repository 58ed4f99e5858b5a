"""The simulator gives what CUDA's programming guide says, and accuses none of its idioms."""

import math
import shutil
import subprocess
from pathlib import Path
from statistics import NormalDist

import ml_dtypes
import numpy as np
import pytest

import oarlock as ol
from oarlock.builder.toolchain import MACHINE

HERE = Path(__file__).parent
LANES = np.arange(32)


@pytest.fixture(scope="module")
def simulated():
    library = ol.load(HERE / "language.cu")
    return {op.__name__: op.using("default@cudasim") for op in library}


def test_warps_are_cut_from_a_block_with_x_fastest(simulated):
    y = simulated["indices"]()
    assert (y[..., 0] == np.arange(60) // 32 * 32 + 100 * np.arange(24)[:, None]).all()
    assert (y[..., 1] == 20).all()


@pytest.mark.parametrize("width", [1, 8, 32])
@pytest.mark.parametrize("operand", [0, 3, 8, 21])
def test_shuffles_stay_in_their_groups(simulated, operand, width):
    index, up, down, xor = simulated["shuffles"](operand, width)
    place, partner = LANES % width, LANES ^ operand
    assert (index == LANES - place + operand % width).all()
    assert (up == np.where(place >= operand, LANES - operand, LANES)).all()
    assert (down == np.where(place + operand < width, LANES + operand, LANES)).all()
    assert (xor == np.where(partner // width <= LANES // width, partner, LANES)).all()


def test_votes_count_the_living_lanes_of_their_masks(simulated):
    y = simulated["votes"]()
    assert y[4].tolist() == [0x55, 1, 0x50, 0x10000000, 182, -26, -0x05555555, 1]
    assert y[5].tolist() == [0xAA, 2, 0xA0, 0x10000000, 196, -27, 0x0AAAAAAA, 1]


def test_atomics_lose_nothing_when_blocks_run_at_once(simulated):
    y, total, n = np.zeros(8, np.int32), np.zeros(()), 256 * 128
    simulated["atomics"](y, total)
    assert y.tolist() == [n * (n - 1) // 2, -2 * n, n - 1, 1 - n, n % 7, -n % 7, n - 1, n]
    assert total == n / 2


@pytest.mark.parametrize("value", [1e-6, 0.1, 0.5, 0.7, 0.9999])
def test_maths_functions(simulated, value):
    x = np.float32(value)
    [y] = simulated["maths"](x[None])
    v, normal, half, bits = float(x), NormalDist(), np.float16(x), int(x.view(np.uint32))
    below = half if float(half) <= v else np.nextafter(half, np.float16(-1))
    above = half if float(half) >= v else np.nextafter(half, np.float16(2))
    expected = [
        *(v**-0.5, math.exp(v), math.sin(math.pi * v), math.cos(math.pi * v), normal.cdf(v)),
        *(normal.inv_cdf((1 + v) / 2) / 2**0.5, -normal.inv_cdf(v / 2) / 2**0.5),
        *(math.exp(v * v) * math.erfc(v), v, min(v, 0.5), round(v), 0, half, below, above),
        *(ml_dtypes.bfloat16(float(ml_dtypes.bfloat16(v)) + 1), bits.bit_count()),
        (bits & -bits).bit_length() - 1,
    ]
    np.testing.assert_allclose(y, np.float64(expected), rtol=1e-6, atol=1e-15)


def test_conversions_to_integers_saturate(simulated):
    y = simulated["maths"](np.float32([1e20, -1e20, np.nan, 2.5]))
    assert y[:, 10:12].tolist() == [[2**31 - 1, 2**32 - 1], [-(2**31), 0], [0, 0], [2, 2]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fault": 1}, r"assert\(fault != 1\) failed at .*language.cu:\d+"),
        ({"fault": 2}, r"__trap\(\) at .*language.cu:\d+, in thread \(3, 0, 0\)"),
        ({"fault": 3}, r"lane 0 waits at .* for lane 1, .* the barrier"),
        ({"rows": 65536}, "gridDim.y = 65536, where a device allows 1 to 65535"),
        ({"threads": 1025}, "blockDim.x = 1025"),
        ({"threads": 0}, "blockDim.x = 0"),
        ({"shared_bytes": 200_000}, "shared memory = 200000"),
    ],
)
def test_a_fault_fails_its_call_and_no_other(simulated, arguments, message):
    with pytest.raises(ol.KernelError, match=message):
        simulated["faults"](**arguments)
    simulated["faults"](threads=1024, shared_bytes=100_000)


def test_idioms_raise_no_alarm():
    report = ol.check(ol.load(HERE / "idioms.cu"), budget=1, devices="cudasim")
    assert report.passed, report


@pytest.mark.exhaustive
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_idioms_pass_the_whole_check(compiler, monkeypatch):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    monkeypatch.setenv("CXX", compiler)
    report = ol.check(ol.load(HERE / "idioms.cu"), devices="cudasim")
    assert report.passed, report


def test_fibers_switch_on_aarch64(tmp_path):
    compiler, emulator = shutil.which("aarch64-linux-gnu-g++"), shutil.which("qemu-aarch64")
    if MACHINE == "aarch64" or not (compiler and emulator):
        pytest.skip("it takes a cross compiler and qemu, on another machine than aarch64")
    program = tmp_path / "fibers"
    includes = [f"-I{ol.get_include()}"]
    flags = ["-std=c++17", "-O2", "-static", *includes]
    subprocess.run([compiler, *flags, HERE / "fibers.cc", "-o", program], check=True)
    assert subprocess.check_output([emulator, program], text=True) == "0 4950 100.5\n"
