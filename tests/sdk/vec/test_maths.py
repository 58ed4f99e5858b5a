"""exp, log, tanh, erf and erfc stay within the errors that docs/vectors.md states."""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

PAGE = Path(__file__).parents[3] / "docs" / "vectors.md"


def stated_ulps():
    rows = re.findall(r"^\| `(\w+)\(v\)` \| ([\d.]+) \| ([\d.]+) \|", PAGE.read_text(), re.M)
    return {
        (name, dtype): float(bound)
        for name, *bounds in rows
        for dtype, bound in zip(["float32", "float64"], bounds, strict=True)
    }


def check(target, folder, float_stride, double_samples):
    command = [*target.program("accuracy", folder), str(float_stride), str(double_samples)]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    measured = {(name, dtype): (ulps, x) for name, dtype, ulps, x in map(str.split, lines)}
    stated = stated_ulps()
    assert measured.keys() == stated.keys()
    if target.is_under_bochs:
        del measured["log", "float64"]  # Its reference, logl, is 6 ulps off in Bochs 2.7's x87.
    for key, (ulps, x) in measured.items():
        assert float(ulps) <= stated[key], f"{key} is {ulps} ulps off at {x}"


def test_sampled_errors_are_within_the_stated_ulps(target, tmp_path):
    thinning = 31 if target.emulator else 1
    check(target, tmp_path, 16381 * thinning, 100_000 // thinning)


@pytest.mark.exhaustive
def test_densely_sampled_errors_are_within_the_stated_ulps(target, tmp_path):
    if target.is_under_bochs:
        pytest.skip("too slow under Bochs")
    thinning = 101 if target.emulator else 1
    check(target, tmp_path, 13 * thinning, 20_000_000 // thinning)


def test_the_softmax_on_the_page_agrees_with_numpy(targets, tmp_path):
    source = tmp_path / "softmax.cc"
    example = re.search(r"```cpp\n(.*?)```", PAGE.read_text(), re.S)[1]
    entry = 'extern "C" void run(double* x, double* y, int n) { softmax_row(x, y, n); }'
    source.write_text(example + entry)
    path = targets["gcc-baseline"].compile(source, tmp_path / "softmax.so", "-shared", "-fPIC")
    for n in range(1, 10):
        x, y = np.random.default_rng(n).normal(-1000, 3, n), np.empty(n)
        ctypes.CDLL(path).run(x.ctypes, y.ctypes, n)
        e = np.exp(x - x.max())
        np.testing.assert_allclose(y, e / e.sum(), rtol=1e-14)
