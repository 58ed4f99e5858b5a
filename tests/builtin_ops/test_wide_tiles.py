"""The GEMM families with the tiles of AVX-512, on portable code that any CPU runs."""

import pytest

import oarlock as ol
from oarlock.builtin_ops import catalog


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["matmul", "convolution", "attention"])
def test_64_byte_vectors_pass_the_checker(family):
    flags = ["-DOL_VEC_BYTES=64", "-Wno-psabi", "-O1"]
    library = ol.load(catalog.FOLDER / f"{family}.cc", name=f"wide_{family}", flags=flags)
    report = ol.check(library, budget=10, sanitizers=False, devices="cpu")
    assert report.passed, report
