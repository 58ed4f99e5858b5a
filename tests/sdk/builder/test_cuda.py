"""Loading CUDA sources on a machine that may have neither a card nor nvcc."""

import numpy as np
import pytest

import oarlock as ol
from oarlock import builder
from oarlock.builder import cache, jobs, nvcc, toolchain
from oarlock.op_registry import cuda

needs_nvcc = pytest.mark.skipif(not nvcc.find_nvcc(), reason="there is no nvcc")
needs_no_card = pytest.mark.skipif(not cuda.missing(), reason="there is a card")

CUDA = """\
#include <oarlock/cuda.h>
__global__ void kernel(ol::In<double> x, ol::Out<double> y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }
void value(ol::In<double> x, ol::Out<double> y) { ol::launch(kernel, 1, x.size(), 0, x, y); }
"""
FORM = CUDA + "OL_CUDA(value, value);  // OL_OP(value, ...) is in op.cc\n"
OWN = CUDA + 'OL_OP(value, "(x: f64[n]) -> (y: f64[n])", value);\n'
CHEVRONS = (
    "ol::launch(kernel, 1, x.size(), 0, x, y)",
    "kernel<<<1, x.size(), 0, ol::stream()>>>(x, y)",
)


@pytest.fixture
def no_nvcc(monkeypatch):
    monkeypatch.setenv("CUDACXX", "no-such-nvcc")


def test_either_file_brings_the_other_and_cuda_is_built_only_when_needed(shop, no_nvcc):
    shop.watch_compiler()
    source, form = shop.op(), shop.write("op.cu", FORM)
    first, second = ol.load(source), ol.load(form)
    assert (shop.value(first), shop.value(second), shop.compiles) == (1, 1, 1)
    assert shop.value(first, "default@cudasim") == shop.value(second, "default@cudasim") == 2
    assert shop.value(first, "default") == 1

    shop.write("op.cu", FORM.replace("2 *", "3 *"))
    edited, compiles = ol.load(source), shop.compiles
    assert (shop.value(edited), shop.compiles) == (1, compiles)
    assert edited._handle.fingerprint == first._handle.fingerprint
    assert edited._handle.device_fingerprint != first._handle.device_fingerprint
    shop.write("op.cu", FORM.replace("2 *", "4 *"))
    with pytest.raises(ol.BuildError, match=r"op\.cu has changed since op was loaded"):
        shop.value(edited, "default@cudasim")


def test_a_cuda_only_op_loads_without_nvcc_and_is_simulated_only_when_asked(shop, no_nvcc):
    library = ol.load_inline(OWN)
    assert library.value.variants == ["default@cudasim"]
    assert shop.value(library, "default@cudasim") == 2
    with pytest.raises(ValueError, match=r'only CUDA kernels.*using\("default@cudasim"\)'):
        shop.value(library)
    with pytest.raises(ValueError, match="named in full, as default@cudasim"):
        shop.value(library, "default")
    if cuda.missing():
        with pytest.raises(ValueError, match="timed only on a card, never in the simulator"):
            ol.tune(library.value, np.ones(3))


def test_a_source_beyond_the_simulator_leaves_the_cpu_form_alone(shop, no_nvcc, monkeypatch):
    monkeypatch.setenv("OARLOCK_MAX_ISA", "baseline")
    shop.write("op.cu", FORM.replace(*CHEVRONS))
    library = ol.load(shop.op())
    assert (library.value.variants, shop.value(library)) == (["default@baseline"], 1)
    with pytest.raises(ol.BuildError, match="for cudasim"):
        library.value.using("default@cudasim")


def test_declaring_an_op_in_both_files_points_to_ol_cuda(shop, no_nvcc):
    shop.write("op.cu", OWN)
    with pytest.raises(ol.SchemaError, match=r"op\.cu:4: .*twice; .* with OL_CUDA\(value, "):
        ol.load(shop.op())


@needs_nvcc
@needs_no_card
def test_nvcc_loads_what_the_simulator_cannot_from_an_odd_path(shop):
    odd = "a b, $c: 'd' \"中文\""
    header = shop.write(f"{odd}/include/factor.h", "#define FACTOR NEAR\n")
    shop.write(f"{odd}/near.h", "#define NEAR 2\n")
    text = OWN.replace(*CHEVRONS).replace("2 *", "FACTOR *")
    source = shop.write(f"{odd}/$op.cu", '#include <factor.h>\n#include "near.h"\n' + text)
    options = {"include_dirs": header.parent, "flags": "-DPAIR=1,2 -Wall"}
    library = ol.load(source, **options)
    recipe = builder.make_recipe(source, cuda_archs="sm_90", **options)
    [built] = jobs.obtain(toolchain.current_toolchain(), [cache.Job(recipe, "cuda")])
    read = {path for path, digest in built.own.items() if digest}
    assert read == {str(source), str(header), str(source.with_name("near.h"))}
    assert (library.value.schema, library.value.variants) == ("(x: f64[n]) -> (y: f64[n])", [])
    with pytest.raises(ol.BuildError, match="NVIDIA driver"):
        library.value.using("default@cuda")


@needs_nvcc
@needs_no_card
def test_an_architecture_is_never_guessed(shop, monkeypatch):
    monkeypatch.delenv("OARLOCK_CUDA_ARCHS", raising=False)
    recipe = builder.make_recipe(shop.write("op.cu", OWN))
    with pytest.raises(ol.BuildError, match=r"cannot tell which CUDA arch.*OARLOCK_CUDA_ARCHS"):
        builder.build([(recipe, "cuda")])


def test_architectures_are_read_in_any_usual_spelling_and_the_argument_wins(shop, monkeypatch):
    monkeypatch.setenv("OARLOCK_CUDA_ARCHS", "10.0;90a, SM_80 8.0")
    source = shop.write("op.cu", OWN)
    assert nvcc.known_archs(builder.make_recipe(source)) == ("sm_80", "sm_90a", "sm_100")
    assert nvcc.known_archs(builder.make_recipe(source, cuda_archs=["8.6"])) == ("sm_86",)
    with pytest.raises(ValueError, match="cuda_archs: 'hopper' is no CUDA architecture"):
        ol.load(source, cuda_archs="hopper")


@pytest.mark.parametrize(
    ("archs", "ptx", "on_an_h100"),
    [
        ("sm_80 sm_100", ["80", "100"], "PTX"),
        ("sm_80 sm_86 sm_90", ["90"], "machine code"),
        ("sm_75 sm_86", ["75", "86"], "PTX"),
        ("sm_80 sm_90a sm_100", ["80", "100"], "machine code"),
        ("sm_100f sm_120", ["120"], None),
    ],
)
def test_ptx_fills_each_gap_between_architectures(shop, monkeypatch, archs, ptx, on_an_h100):
    monkeypatch.setenv("CUDACXX", "true")
    recipe = builder.make_recipe(shop.write("op.cu", OWN), cuda_archs=archs)
    words = nvcc.compile_words(toolchain.current_toolchain(), recipe)
    assert [word.rpartition("_")[2] for word in words if "code=compute_" in word] == ptx
    assert nvcc.code_for(recipe.cuda_archs, "sm_90") == on_an_h100
