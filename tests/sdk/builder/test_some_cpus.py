"""Ops and libraries that exist on only some CPUs."""

import json
import pickle
import platform
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from oarlock import runtime as rt
from oarlock.cli.main import main
from oarlock.fleet import cluster
from oarlock.op_registry import _native

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or "avx2" not in _native.cpu_targets(), reason="needs AVX2"
)

PARTLY = Path(__file__).with_name("knobbed.cc")
COPY = """
#include <immintrin.h>
#include <oarlock/op.h>
void copy(ol::In<float> x, ol::Out<float> y) {
  _mm256_storeu_ps(y.data(), _mm256_loadu_ps(x.data()));
}
OL_OP(copy, "(x: f32[8]) -> (y: f32[8])", copy);
"""
GUARDED = f"#ifdef __AVX2__\n{COPY}#endif\n"
X = np.arange(8, dtype=np.float32)
NEEDS = "exists only on avx512, avx2, and OARLOCK_MAX_ISA and this CPU allow only baseline"


@pytest.fixture
def lesser_cpu(monkeypatch):
    monkeypatch.setenv("OARLOCK_MAX_ISA", "baseline")


def load_partly():
    return ol.load(PARTLY, knobs={"T": [2], "N": [1]})


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    path = tmp_path_factory.mktemp("guarded") / "guarded.cc"
    path.write_text(GUARDED)
    return path


def test_an_op_under_ifdef_has_variants_on_those_targets_alone(guarded):
    op = ol.load(guarded).copy
    assert op.variants == [f"default@{x}" for x in _native.cpu_targets()[:-1]]
    assert op.using("default@avx2")(X).tolist() == X.tolist()
    with pytest.raises(ValueError, match="there is no variant default@baseline"):
        op.using("default@baseline")


def test_it_can_be_tuned(guarded, tuning_file):
    result = ol.tune(ol.load(guarded).copy, X, budget=1, reference=lambda x: x)
    assert {trial.status for trial in result.trials} == {"ok"}
    assert not any("baseline" in trial.variant for trial in result.trials)


def test_a_lesser_cpu_is_told_what_a_whole_library_needs(guarded, lesser_cpu):
    with pytest.raises(ol.BuildError, match=f"guarded.copy {NEEDS}"):
        ol.load(guarded)


def test_a_lesser_cpu_runs_the_other_ops_and_is_told_what_one_needs(monkeypatch):
    graph = rt.trace(load_partly().wide, np.ones(2))
    monkeypatch.setenv("OARLOCK_MAX_ISA", "baseline")
    lib = load_partly()
    assert lib.value(np.ones(1))[0] == 201
    with pytest.raises(AttributeError, match=f"knobbed.wide {NEEDS}"):
        lib.wide  # noqa: B018
    with pytest.raises(KeyError, match=NEEDS):
        ol.registry["knobbed.wide"]
    with pytest.raises(rt.ModelError, match=NEEDS):
        rt.Predictor(graph)
    with pytest.raises(AttributeError, match="has no op 'narrow'"):
        lib.narrow  # noqa: B018


def test_a_lesser_cpu_can_build_it_for_others(guarded, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OARLOCK_MAX_ISA", "baseline")
    assert main(["build", str(guarded), "--out", str(tmp_path), "--no-compile-commands"]) == 0
    manifest = json.loads((tmp_path / "guarded.oarlock.json").read_text())
    assert manifest["only_on"] == {"copy": ["avx512", "avx2"]}
    with pytest.raises(ol.BuildError, match=f"guarded.copy {NEEDS}"):
        ol.load(tmp_path)
    monkeypatch.delenv("OARLOCK_MAX_ISA")
    assert ol.load(tmp_path).copy.variants[-1] == "default@avx2"


def test_only_the_named_targets_are_built(shop, monkeypatch):
    shop.watch_compiler()
    source = shop.write("plain.cc", COPY)
    assert ol.load(source, targets=["avx2", "neondot"]).copy.variants == ["default@avx2"]
    monkeypatch.setenv("OARLOCK_MAX_ISA", "baseline")
    with pytest.raises(
        ol.BuildError, match=r"plain is only for avx512, avx2, and .* only baseline"
    ):
        ol.load(source, targets="avx2,avx512")
    assert shop.compiles == 1
    assert main(["build", str(source), "--targets=avx2", "--out", str(shop.folder / "out")]) == 0
    with pytest.raises(ol.BuildError, match=r"was built for avx2, and .* only baseline"):
        ol.load(shop.folder / "out")


def test_an_intrinsic_that_a_target_lacks_gets_a_hint(lesser_cpu):
    with pytest.raises(ol.BuildError, match=r"instructions that baseline lacks.*--targets"):
        ol.load_inline(COPY)


@pytest.mark.parametrize("targets", [[], "", ["avx"], ["cuda"]])
def test_bad_targets_are_refused(targets):
    with pytest.raises(ValueError, match=r"^targets: "):
        ol.load(PARTLY, targets=targets)


def test_an_onnx_runtime_library_says_what_it_needs(guarded, tmp_path, monkeypatch):
    ort = pytest.importorskip("onnxruntime")
    path = ol.onnxruntime_library(ol.load(guarded), tmp_path / "ops.so")
    monkeypatch.setenv("OARLOCK_MAX_ISA", "baseline")
    with pytest.raises(Exception, match=r"guarded.copy exists only on avx512, avx2, and this"):
        ort.SessionOptions().register_custom_ops_library(path)


def test_a_pickle_opens_on_a_lesser_cpu_unless_its_op_is_missing(shop):
    lib, path = load_partly(), shop.folder / "ops.pickle"
    path.write_bytes(pickle.dumps([pickle.dumps(lib.value), pickle.dumps(lib.wide)]))
    code = "import pickle\nfor x in pickle.load(open(sys.argv[1], 'rb')): print(pickle.loads(x))"
    printed = shop.run(code, path, OARLOCK_MAX_ISA="baseline")
    assert "<op knobbed.value" in printed
    assert f"knobbed.wide {NEEDS}" in printed


def test_a_fleet_leaves_out_the_kinds_that_lack_the_op(guarded):
    op, kinds = ol.load(guarded).copy, [cluster.Device("X", x, 2) for x in _native.TARGETS]
    with pytest.warns(UserWarning, match="needs avx2, which X baseline lacks"):
        assert cluster.able_to_run(op, kinds) == kinds[:2]
    with pytest.raises(ol.Error, match="needs avx2"):
        cluster.able_to_run(op, kinds[2:])
