"""Knobs that are macros, from a load to a built library."""

import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from oarlock import builder
from oarlock import runtime as rt
from oarlock.adapters import marshalling
from oarlock.builder import combinations, knob_headers, nvcc, prebuilt
from oarlock.cli.main import main
from oarlock.op_registry import _native, introspection
from oarlock.tuner import inputs, records

SOURCE = Path(__file__).with_name("knobbed.cc")
KNOBS = {"T": [2, 4, 5, 7, 13], "N": [1, -1]}
BEST = _native.cpu_targets()[0]
X = np.ones(9)
ON_A_CARD = """
#include <oarlock/cuda.h>
__global__ void fill(double* y) {
  __shared__ double tile[T];
  tile[T - 1] = 100 * T + N, y[0] = tile[T - 1];
}
void value(ol::In<double>, ol::Out<double> y) { ol::launch(fill, 1, 1, 0, y.data()); }
OL_OP(value, "(x: f64[n]) -> (y: f64[1])", value);
"""


@pytest.fixture
def lib():
    return ol.load(SOURCE, knobs=KNOBS)


def record(op, *args, variant=f"default@{BEST}", **knobs):
    key = inputs.key_of(op, inputs.copy_arguments(op, args, {}), ol.get_num_threads())
    records.save([_native.format_record(key, variant, knobs, 1, "2.00x")])


def test_the_first_values_are_the_default_and_using_picks_others(lib):
    assert lib.value(X)[0] == 201
    assert lib.value.using("default", T=4)(X)[0] == 401
    assert lib.value.using(T=4).using(N=-1)(X)[0] == 399
    assert lib.value.using(T=4).using("default")(X)[0] == 201
    assert lib.value.using(T=4).using("@baseline")(X)[0] == 401
    assert lib.value.using(T=4).explain(X).knobs == {"N": 1, "T": 4}


def test_they_combine_with_variants_and_ordinary_knobs(lib):
    assert lib.value.using("scaled", T=4, scale=10)(X)[0] == 4010
    _, scaled = introspection.variants_of(lib.value, BEST)
    assert scaled.knobs == {"scale": (1, 10), "N": (1, -1), "T": (2, 4, 5, 7, 13)}


def test_a_gradient_comes_from_the_combination_of_its_op(lib):
    assert lib.value.grad(X)[0] == 201
    assert lib.value.using("scaled", T=4, scale=10).grad(X)[0] == 401


@pytest.mark.parametrize(
    ("variant", "knobs", "error", "message"),
    [
        ("default", {"T": 13}, ol.BuildError, "^.*13 is no tile(.|\n)*with N=1, T=13"),
        ("default", {"T": 7}, ol.SchemaError, "value has one schema on .* and another .* T=7"),
        ("default", {"T": 3}, ValueError, "value: the knob T is 3, expected one of 2, 4, 5"),
        ("scaled", {"T": 5}, ValueError, "no variant scaled@.* with T=5"),
        ("default", {"U": 1}, ValueError, "no knob U; its knobs are N, T"),
    ],
)
def test_using_says_why_a_combination_cannot_run(lib, variant, knobs, error, message):
    with pytest.raises(error, match=message):
        lib.value.using(variant, **knobs)


def test_a_combination_cannot_change_the_shape_of_an_output(lib, tuning_file):
    assert lib.tiles.using(N=-1)(X).tolist() == [-1, -1]
    with pytest.raises(ValueError, match="with T=4 its shape function gives other shapes"):
        lib.tiles.using(T=4)(X)
    record(lib.tiles, X, T=4)
    assert lib.tiles(X).tolist() == [1, 1]
    record(lib.tiles, X, N=-1)
    assert lib.tiles(X).tolist() == [-1, -1]


def test_a_record_builds_its_combination_and_a_graph_prepares_with_it(lib, tuning_file):
    weight = np.ones(3)
    graph = rt.trace(lambda x: lib.packed(x, weight), X)
    graph.inputs[0] = rt.Spec("x", X.dtype, ("n",))
    record(lib.packed, X, weight, T=4, N=1)
    assert lib.packed(X, weight).tolist() == [4, 4]
    predictor = rt.Predictor(graph, optimize=False)
    for x, tile in [(X[:2], 2), (X, 4), (X[:2], 2)]:
        assert predictor.run({"x": x}).popitem()[1].tolist() == [tile, tile]


@pytest.mark.parametrize(
    ("tile", "reason"), [(13, "13 is no tile"), (7, "one schema"), (3, "expected one of")]
)
def test_a_record_whose_combination_cannot_run_is_ignored(lib, tuning_file, tile, reason):
    record(lib.value, X, T=tile)
    assert lib.value(X)[0] == 201
    assert reason in lib.value.explain(X).reason


def test_records_of_a_load_with_other_knobs_are_not_followed(lib, tuning_file):
    record(lib.value, X, T=4)
    assert ol.load(SOURCE, knobs=dict(reversed(KNOBS.items()))).value(X)[0] == 401
    other = ol.load(SOURCE, knobs={"T": [2, 4], "N": [-1]})
    assert other.value(X)[0] == 199
    assert "another version of its source" in other.value.explain(X).reason


def test_a_pickle_keeps_the_knobs_and_the_pin(lib, shop):
    path = shop.folder / "op.pickle"
    path.write_bytes(pickle.dumps(lib.value.using("default", T=4)))
    code = "import pickle; print(pickle.load(open(sys.argv[1], 'rb'))(np.ones(1))[0])"
    assert shop.run(code, path) == "401.0"


def test_a_combination_is_built_once_when_needed_and_from_what_was_loaded(shop):
    shop.watch_compiler()
    source = shop.op("V", "#include <oarlock/vec.h>\n#ifndef V\n#define V 9\n#endif")
    lib = ol.load(source, knobs={"V": range(1, 4)})
    assert (shop.value(lib), shop.compiles) == (1, 1)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: lib.value.using(V=2)(X)[0], range(4))) == {2}
    assert ol.load(source, knobs={"V": [2, 3]}).value(X)[0] == 2
    assert shop.compiles == 2
    shop.op("-V")
    with pytest.raises(ol.BuildError, match="has changed since op was loaded"):
        lib.value.using(V=3)


def test_a_built_library_holds_the_recorded_combinations(lib, tuning_file, tmp_path, monkeypatch):
    folder = tmp_path / "built"
    options = ["--knob", "T=2,4,5,7,13", "--knob=N=1,-1", "--targets", BEST]
    command = ["build", str(SOURCE), "--out", str(folder), "--no-compile-commands", *options]
    record(lib.value, X, T=4, N=1)
    record(lib.value, X[:2], T=13)
    with pytest.warns(UserWarning, match=rf"will lack {BEST}\+T=13: .*13 is no tile"):
        assert main(command) == 0
    record(lib.value, X[:4], T=5)
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        built = ol.load(folder)
        assert [built.value(X[:n])[0] for n in (9, 2, 4)] == [401, 201, 201]
        with pytest.raises(ol.BuildError, match="knobbed was built without T=5"):
            built.value.using(T=5)
    assert combinations.combinations_of(built, BEST, 9) == [{"N": 1, "T": 2}, {"N": 1, "T": 4}]
    assert len(prebuilt.files_of(str(folder))) == len(os.listdir(folder)) == 3

    tuning_file.unlink()
    assert main(command) == 0
    assert sorted(os.listdir(folder)) == [f"knobbed.{BEST}.so", "knobbed.oarlock.json"]


def test_a_damaged_list_of_knobs_is_refused(tmp_path):
    manifest = {"version": 1, "name": "x", "fingerprint": "", "targets": {}, "knobs": "T=a"}
    (tmp_path / "x.oarlock.json").write_text(json.dumps(manifest))
    with pytest.raises(ol.BuildError, match="is damaged"):
        ol.load(tmp_path)


def test_an_onnx_runtime_library_holds_the_recorded_combinations(tuning_file, tmp_path):
    onnx, ort = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    lib = ol.load(SOURCE, knobs=KNOBS, targets=BEST)
    record(lib.value, X, T=4)
    options = ort.SessionOptions()
    options.register_custom_ops_library(ol.onnxruntime_library(lib.value, tmp_path / "ops.so"))
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18, "knobbed": 1]>'
        "model (double[n] x) => (double[n] y) { y = knobbed.value(x) }"
    )
    options.intra_op_num_threads = ol.get_num_threads()
    session = ort.InferenceSession(model.SerializeToString(), options)
    assert [session.run(None, {"x": x})[0][0] for x in (X, X[:2])] == [401, 201]


def test_a_cuda_source_takes_them_in_the_simulator():
    lib = ol.load_inline(ON_A_CARD, "knobbed_card", knobs={"T": [2, 4], "N": [1]})
    assert lib.value.using("default@cudasim")(X)[0] == 201
    assert lib.value.using("default@cudasim", T=4)(X)[0] == 401


@pytest.mark.skipif(not nvcc.find_nvcc(), reason="needs nvcc")
def test_nvcc_takes_the_names_that_its_own_headers_use(tmp_path):
    source = tmp_path / "card.cu"
    source.write_text(f"{ON_A_CARD}static_assert(T == 4 && N == 1);")
    recipe = builder.make_recipe(source, knobs={"T": [2, 4], "N": [1]}, cuda_archs="sm_80")
    assert builder.build([(recipe, "cuda+T=4")])


def test_a_knob_that_only_the_cuda_source_names_is_not_tried_on_the_cpu(shop):
    shop.write("op.cu", "// WIDTH\nstatic_assert(BLOCK);")
    lib = ol.load(shop.op("WIDTH"), knobs={"WIDTH": [1, 2], "BLOCK": [32, 64]})
    tried = [combinations.combinations_of(lib, target, 9) for target in (BEST, "cudasim")]
    assert [[tuple(x.values()) for x in each] for each in tried] == [
        [(32, 1), (32, 2)],
        [(32, 1), (64, 1)],
    ]


def test_a_sample_of_a_large_space_has_the_defaults_and_every_value():
    knobs = {name: range(7, 17) for name in "ABCDEFGHIJKL"}
    rows = combinations.sample(knobs, 12)
    assert set(rows[0].values()) == {7}
    assert len({tuple(row.values()) for row in rows}) == 12
    assert all({row[name] for row in rows} == set(knobs[name]) for name in knobs)


@pytest.mark.parametrize(
    ("knobs", "error", "message"),
    [
        (["T"], TypeError, "expected a dict"),
        ({3: [1]}, TypeError, "a name is a string"),
        ({"T=1 -w": [1]}, ValueError, "cannot name a macro"),
        ({"T\n": [1]}, ValueError, "cannot name a macro"),
        ({"defined": [1]}, ValueError, "cannot name a macro"),
        ({"T": 4}, TypeError, "expected a list of integers"),
        ({"T": {1, 2}}, TypeError, "with the default first"),
        ({"T": "12"}, TypeError, "expected a list of integers"),
        ({"T": [1.5]}, TypeError, "the value 1.5, expected an integer"),
        ({"T": []}, ValueError, "no values"),
        ({"T": [1, 1]}, ValueError, "lists 1 twice"),
        ({"T": [2**63]}, ValueError, "64-bit"),
        ({"T": range(10**12)}, ValueError, "more than 1024 values"),
        ({f"K{i}": [1] for i in range(33)}, ValueError, "at most 32"),
        ({"FIXED": [1]}, ValueError, "the flags cannot define it too"),
    ],
)
def test_bad_knobs_are_refused(knobs, error, message):
    with pytest.raises(error, match=message):
        ol.load(SOURCE, knobs=knobs, flags="-D FIXED=2")


@pytest.mark.parametrize("option", ["T", "T=", "T=1,,2", "T=a", "T=1.5"])
def test_the_command_line_refuses_a_bad_knob(option, capsys):
    assert main(["ops", str(SOURCE), "--knob", option]) == 2
    assert "as in TILE=32,16,64" in capsys.readouterr().err


@pytest.mark.parametrize(
    "lines",
    [
        "#define V 1",
        "#ifdef V\n#undef V\n#endif\n#define V 1",
        "#ifdef V\n#undef V\n#define V 1\n#endif",
        "#ifndef GUARD\n#define V 1\n#if defined(V) && V > 4\n#error\n#endif\n#endif",
    ],
)
def test_a_source_cannot_override_a_knob(shop, lines):
    with pytest.raises(ol.BuildError, match=r"op.cc has a #define of V.*under #ifndef V"):
        ol.load(shop.op("V", lines), knobs={"V": [1, 2]})


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf#ifndef V\r\n#  define V 1\r\n#endif\r\n#undef V\r\n",
        b"#if 1 && \\\n  !defined(V)\n#if A\n#define V 1\n#else\n#define V 2\n#endif\n#endif",
        b"#if A\n#elif !V\n#define V 1\n#endif",
        b"/*\n#define V 1\n*/\n#define V2 V\n#define W V",
    ],
)
def test_a_source_may_have_a_default_for_a_knob(text):
    knob_headers.require_overridable((("V", (1, 2)),), {"op.cc": text, "absent.h": None})


def test_a_knob_that_no_source_mentions_is_pointed_out(shop):
    with pytest.warns(UserWarning, match="no source of op mentions the knob TLIE"):
        ol.load(shop.op(), knobs={"TLIE": [1, 2]})


def test_a_name_cannot_be_both_kinds_of_knob():
    with pytest.raises(ol.SchemaError, match="scale is both an OL_KNOB and a macro knob"):
        ol.load_inline(
            "#include <oarlock/op.h>\n#undef scale\nvoid f(ol::Out<float>) {}\n"
            'OL_OP(f, "() -> (y: f32[1])", f);\nOL_KNOB(f, scale, 1);',
            knobs={"scale": [1]},
        )


def test_a_plugin_holds_the_recorded_combinations_and_says_what_an_op_needs(tuning_file, tmp_path):
    op = ol.load(SOURCE, name="plugged", knobs=KNOBS).value
    record(op, X, T=4)
    extension = f"ol.OpExtension('plugged', [{str(SOURCE)!r}], knobs={KNOBS})"
    setup = f"setup(ext_modules=[{extension}], cmdclass={{'build_ext': ol.build_ext}})"
    (tmp_path / "setup.py").write_text(
        f"import oarlock as ol\nfrom setuptools import setup\n{setup}"
    )

    def run(*words, **environment):
        options = {"cwd": tmp_path, "env": os.environ | environment, "text": True}
        done = subprocess.run([sys.executable, *words], capture_output=True, **options)
        return done.stdout + done.stderr

    run("setup.py", "build_ext", "--build-lib", ".")
    use = "import plugged, numpy; print(plugged.value(numpy.ones(9))[0]); plugged.wide"
    assert run("-c", use, CXX="no-such-compiler").startswith("401.0")
    if BEST != "baseline" and "avx2" in _native.TARGETS:
        printed = run("-c", use, CXX="no-such-compiler", OARLOCK_MAX_ISA="baseline")
        assert printed.startswith("201.0") and "plugged.wide exists only on avx512, avx2" in printed


def test_frameworks_see_an_edit_of_a_header_that_only_one_combination_reads(tmp_path):
    (tmp_path / "tiles.cc").write_text(
        "#include <oarlock/op.h>\n#if TILE == 1\n#define VALUE 0\n#else\n"
        '#define HEADER "wide.h"\n#include HEADER\n#endif\n'
        'void f(ol::Out<float> y) { y[0] = VALUE; }\nOL_OP(f, "() -> (y: f32[1])", f);\n'
    )

    def name_with(value):
        (tmp_path / "wide.h").write_text(f"#define VALUE {value}\n")
        op = ol.load(tmp_path / "tiles.cc", knobs={"TILE": [1, 2]}).f.using(TILE=2)
        assert op()[0] == value
        return marshalling.identify(op)

    assert name_with(1) == name_with(1) != name_with(22)
