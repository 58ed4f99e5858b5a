"""Macro knobs, and ops for some CPUs only, in the C library."""

import numpy as np
import pytest

import oarlock as ol
from oarlock import builder
from oarlock import runtime as rt
from oarlock.builder import prebuilt
from oarlock.op_registry import _native
from oarlock.runtime.exporting import export
from oarlock.tuner import inputs, records

SOURCE = """
#include <oarlock/op.h>
void tile(ol::In<float>, ol::Out<float> y) { y[0] = T; }
OL_OP(tile, "(x: f32[n]) -> (y: f32[1])", tile);
#ifdef __AVX2__
OL_OP(wide, "(x: f32[n]) -> (y: f32[1])", tile);
#endif
"""
KNOBS = {"T": [2, 4, 8]}
X = np.ones(3, np.float32)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "tiles.cc").write_text(SOURCE)
    return tmp_path / "tiles.cc"


def record(op, tile):
    key = inputs.key_of(op, {"x": X}, 1)
    variant = f"default@{_native.cpu_targets()[0]}"
    records.save([_native.format_record(key, variant, {"T": tile}, 1, "2.00x")])


@pytest.mark.parametrize("linked", [True, False])
def test_it_holds_the_recorded_combinations(shell, folder, source, tuning_file, tmp_path, linked):
    lib = ol.load(source, knobs=KNOBS)
    record(lib.tile, 4)
    if linked:
        export(rt.trace(lib.tile, X), tmp_path / "sdk")
        bench = [tmp_path / "sdk/bin/oarlock-bench"]
    else:
        recipe = builder.make_recipe(source, knobs=KNOBS)
        prebuilt.write_libraries([(recipe, str(tmp_path / "built"))])
        bench = [folder / "bin/oarlock-bench", "--ops", tmp_path / "built"]

    def run(op, *options, **more):
        rt.trace(op, X).save(model := tmp_path / "model.oarlock")
        return shell(*bench, model, "--shape=x=3", "--runs=1", "--threads=1", *options, **more)

    def tile():
        run(lib.tile, "--save", tmp_path / "out")
        return np.load(tmp_path / "out/0.npy")[0]

    assert tile() == 4
    record(lib.tile, 8)
    assert tile() == 2
    # The tuner on the device meets the combination, whose result is not the default's.
    assert "T=4" in run(lib.tile, "--tune", "--budget=0.2").stdout
    if "wide" in lib:
        refused = run(lib.wide, status=2, OARLOCK_MAX_ISA="baseline").stderr
        assert "tiles.wide exists only on avx512, avx2, and this process uses baseline" in refused
