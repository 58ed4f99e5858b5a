import os
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from oarlock import builder
from oarlock.builder import prebuilt
from oarlock.op_registry import _native, introspection

onnx = pytest.importorskip("onnx")
ort = pytest.importorskip("onnxruntime")
helper = onnx.helper

HERE = Path(__file__).parent
X = np.arange(-2, 4, dtype=np.float32).reshape(2, 3)
ROW = X[0]
PLAIN_SCRIPT = """
import sys, onnxruntime as ort
options = ort.SessionOptions()
options.register_custom_ops_library(sys.argv[1])
session = ort.InferenceSession(sys.argv[2], options)
del options
print(session.run(None, {})[0])
assert "oarlock" not in sys.modules
"""


@pytest.fixture(scope="module")
def nodes():
    return ol.load(HERE / "nodes.cc", flags=["-O1"])


@pytest.fixture(scope="module")
def options(ops, nodes):
    """Two libraries side by side."""
    return options_for(*(ol.onnxruntime_library(op) for op in (ops.affine, nodes.pick)))


def options_for(*paths):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    for path in paths:
        options.register_custom_ops_library(path)
    return options


def model_of(op, inputs=(), outputs=1, shapes=(), constant=(), **attributes):
    """One node, whose outputs have no declared type, and its feeds."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    arrays = {name: x for name, x in zip(names, inputs, strict=True) if name}
    weights = [onnx.numpy_helper.from_array(arrays.pop(name), name) for name in constant]
    shapes = {name: x.shape for name, x in arrays.items()} | dict(shapes)
    infos = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shapes[name])
        for name, x in arrays.items()
    ]
    results = [f"y{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    domain = op.name.rpartition(".")[0]
    node = helper.make_node(op.__name__, names, results, domain=domain)
    node.attribute.extend(
        helper.make_attribute(name, x, attr_type=onnx.AttributeProto.INTS if x == [] else None)
        for name, x in attributes.items()
    )
    untyped = [helper.make_empty_tensor_value_info(name) for name in results if name]
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(domain, 1)]
    graph = helper.make_graph([node], "one", infos, untyped, weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=9), arrays


def session_of(options, *args, **kwargs):
    model, feeds = model_of(*args, **kwargs)
    return ort.InferenceSession(model.SerializeToString(), options), feeds


def run(options, *args, **kwargs):
    session, feeds = session_of(options, *args, **kwargs)
    return session.run(None, feeds)


def assert_same(found, expected):
    expected = expected if isinstance(expected, list | tuple) else [expected]
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_each_dtype_runs_with_and_without_an_optional_input(ops, options, dtype):
    x, row = X.astype(dtype), ROW.astype(dtype)
    assert_same(run(options, ops.affine, [x, row]), ops.affine(x, row))
    assert_same(run(options, ops.affine, [x, row, None]), ops.affine(x, row))
    assert_same(run(options, ops.affine, [x, row, row], shift=0.5), ops.affine(x, row, row, 0.5))
    assert_same(run(options, ops.affine, [x[:0], row]), x[:0])


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"mode": "relu", "sizes": [3, 4], "limit": 7, "gains": [1.0, -0.25]},
        {"sizes": [], "gains": [2, 3]},
        {"sizes": 5, "gains": 2},
    ],
)
def test_attributes_mean_what_they_do_in_a_call(ops, options, attributes):
    assert_same(run(options, ops.attributes, **attributes), ops.attributes(**attributes))


@pytest.mark.parametrize(
    "name", ["limt", "limits", "lmiit", "linit", "Limit", "LIMIT", "lim", "size", "axis"]
)
@pytest.mark.parametrize("value", [7, 0.5, "text", [1, 2]], ids=str)
def test_a_misspelt_attribute_is_refused(ops, options, name, value):
    with pytest.raises(Exception, match=f"there is no attribute {name}; the op has .*limit"):
        session_of(options, ops.attributes, **{name: value})


def test_an_input_that_is_given_as_an_attribute_is_refused(ops, options):
    with pytest.raises(Exception, match="there is no attribute bias"):
        session_of(options, ops.affine, [X, ROW], bias=[1.0, 2.0, 3.0])


def test_a_float_attribute_has_32_bits(ops, options):
    assert run(options, ops.attributes, gains=[0.1])[0][3] == float(np.float32(0.1))


def test_a_dtype_attribute_gives_the_output_its_type(ops, options):
    assert_same(run(options, ops.convert, [X]), X.astype(np.int32))
    assert_same(run(options, ops.convert, [X], to=onnx.TensorProto.DOUBLE), X.astype(np.float64))


def test_where_no_shape_is_known_that_type_is_the_models(ops, options):
    model, feeds = model_of(ops.convert, [X], shapes={"x0": None}, to=onnx.TensorProto.DOUBLE)

    def declaring(element_type):
        model.graph.output[0].type.tensor_type.elem_type = element_type
        return ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)

    assert_same(declaring(onnx.TensorProto.DOUBLE), X.astype(np.float64))
    with pytest.raises(Exception, match="y has dtype float64, but the model gives it another"):
        declaring(onnx.TensorProto.INT8)


def test_lists_go_in_and_come_out(ops, nodes, options):
    for xs in ([X, ROW], [X > 0]):
        assert_same(run(options, ops.flatten_all, xs, len(xs)), ops.flatten_all(xs))
    assert_same(run(options, ops.flatten_all, [X, ROW], ["", "second"]), ROW)
    for xs, at in (([*X], np.array(1, np.int32)), ([*X.astype(float)], np.array(0))):
        assert_same(run(options, nodes.pick, [*xs, at], 2), nodes.pick(xs, at))
        assert_same(run(options, nodes.pick, [*xs, at], 2, last=1), nodes.pick(xs, at, True))


def test_bounded_outputs_have_the_length_that_the_kernel_set(ops, options):
    for x in (X.ravel(), ROW, ROW[:0]):
        assert_same(run(options, ops.positive, [x], 2), ops.positive(x))


def test_a_saved_output_is_computed_only_for_a_node_that_names_it(ops, options):
    assert_same(run(options, ops.keeps, [ROW]), np.array(False))
    assert_same(run(options, ops.keeps, [ROW], 2), [np.array(True), ROW])


def test_a_gradient_is_an_op_whose_optional_outputs_may_be_left_out(ops, options):
    expected = ops.affine_grad(ROW, ROW, X)
    assert_same(run(options, ops.affine_grad, [ROW, ROW, X], 2), expected)
    assert_same(run(options, ops.affine_grad, [ROW, ROW, X], ["", "bias"]), expected[1])


def test_views_shapes_and_host_inputs_run(ops, options):
    assert_same(run(options, ops.reshape, [X, np.array([3, 2])]), X.reshape(3, 2))
    assert_same(run(options, ops.zeros, [X[:, :1], X]), ops.zeros((2, 1), (2, 3)))


def test_shapes_are_inferred_as_far_as_they_are_certain(ops, nodes, options):
    def inferred(op, inputs, shapes=(), outputs=1, **attributes):
        session, _ = session_of(options, op, inputs, outputs, shapes, **attributes)
        shape = session.get_outputs()[0].shape
        return [None if str(dim).startswith(op.name) else dim for dim in shape]

    # Before 1.24, an op with an optional input gets no shapes.
    is_recent = tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 24)
    assert inferred(ops.affine, [X, ROW, None], {"x0": ["batch", None]}) == ["batch", 3] * is_recent
    assert inferred(ops.windows, [X.ravel()], k=2, stride=2) == [3, 2]
    assert inferred(ops.windows, [ROW], {"x0": ["length"]}, k=2) == [None, 2]
    assert inferred(ops.zeros, [X, X], {"x0": ["b", 1], "x1": ["c", 3]}) == ["b", "c", 6]
    assert inferred(ops.zeros, [X, X], {"x0": ["b"], "x1": ["c", "n"]}) == [None, None]
    assert inferred(ops.positive, [ROW], outputs=2) == [None]
    assert inferred(nodes.pad, [None, ROW], pads=[1, 2], side="both") == [6] * is_recent


def test_an_unknown_rank_is_not_taken_for_a_scalar(ops, options):
    model, feeds = model_of(ops.reverse, [X], shapes={"x0": None})
    model.graph.node.append(helper.make_node("Shape", ["y0"], ["shape"]))
    model.graph.output[0].name = "shape"
    [shape] = ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    assert shape.tolist() == [2, 3]


@pytest.mark.parametrize(
    ("op", "inputs", "keywords", "message"),
    [
        ("affine", [X, X[:, 0]], {}, r"affine: weight has shape \(2,\), expected \(n,\)"),
        ("affine", [X, ROW.astype(float)], {}, "weight has dtype float64, expected T = float32"),
        ("affine", [X, ROW.astype(np.uint16)], {}, "weight has dtype uint16"),
        ("affine", [X.astype(int), ROW], {}, r"tensor\(int64\)"),
        ("affine", [X, ROW], {"shift": "much"}, "the attribute shift has another type"),
        ("affine", [X, ROW], {"shift": onnx.numpy_helper.from_array(ROW)}, "shift is a tensor"),
        ("affine", [X, ROW], {"shift": ["a", "b"]}, "the attribute shift has another type"),
        ("windows", [ROW], {}, "the attribute k is missing"),
        ("windows", [ROW], {"k": 1.5}, "the attribute k has another type"),
        ("windows", [ROW], {"k": 1, "stride": 0}, "expected stride >= 1"),
        ("convert", [X], {"to": onnx.TensorProto.STRING}, "to has another type|inference failed"),
        ("flatten_all", [X, X], {"outputs": 3}, "ys has 2 tensors, but the node has 3"),
        ("positive", [ROW], {"outputs": 2, "forget": 1}, "did not set the length of index"),
        ("fails", [], {"how": "chunk"}, "item 99 of"),
        ("fails", [], {"how": "exception"}, "from the standard library"),
        ("fails", [], {"how": "scratch"}, "cannot allocate"),
    ],
)
def test_a_bad_node_or_a_failed_kernel_is_an_error(ops, options, op, inputs, keywords, message):
    with pytest.raises(Exception, match=message):
        run(options, getattr(ops, op), inputs, **keywords)


def test_chunks_cover_every_item_once_on_any_number_of_threads(ops):
    for threads in (1, 4):
        options = options_for(ol.onnxruntime_library(ops.chunks))
        options.intra_op_num_threads = threads
        visits, starts, _ = run(options, ops.chunks, outputs=3, n=1003, grain=10)
        assert (visits == 1).all()
        assert (np.diff(np.unique(starts)) >= 10).all()


def test_threads_share_a_session(ops, options):
    session, _ = session_of(options, ops.packed, [ROW, ROW], shapes={"x0": ["n"], "x1": ["n"]})
    rows = [np.arange(n, dtype=np.float32) for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: session.run(None, {"x0": x, "x1": x})[0], rows)
    assert_same(list(results), [2 * x * x for x in rows])


def test_a_constant_weight_is_prepared_once(nodes, options):
    for constant, step in ((["x1"], 0), ([], 1)):
        session, feeds = session_of(options, nodes.counted, [ROW, ROW], constant=constant)
        first, second = (session.run(None, feeds)[0] for _ in range(2))
        assert second - first == step


def test_a_tuning_record_is_followed(ops, tuning_file, tmp_path):
    key = _native.tuning_key(ops.which._handle, {"x": ROW}, _native.usable_cpus())
    record = _native.format_record(key, "plain@baseline", {"tile": 9}, 1, "2x")
    tuning_file.write_bytes(_native.merge_records(os.fsencode(tuning_file), [record])[0])
    options = options_for(ol.onnxruntime_library(ops.which, tmp_path / "tuned.so"))
    assert run(options, ops.which, [ROW])[0].tolist() == [1, 9]


def test_two_builds_of_one_library_each_run_their_own_code(edited):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        old, new = map(ol.onnxruntime_library, (edited.old, edited.new))
    assert len(caught) == (len(_native.TARGETS) > 1)
    assert all("has changed since" in str(warning.message) for warning in caught)
    for op, path in ((edited.old, old), (edited.new, new), (edited.old, old)):
        assert_same(run(options_for(path), op, [ROW]), op(ROW))
    with pytest.raises(Exception, match="Domain already set"):
        run(options_for(old, new), edited.new, [ROW])


def test_the_file_alone_serves_a_plain_script_and_picks_the_target(nodes, tmp_path, monkeypatch):
    prebuilt.write_libraries([(introspection.origin_of(nodes), str(tmp_path / "built"))])
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("OARLOCK_CACHE", str(tmp_path / "cache"))
    made = ol.onnxruntime_library(ol.load(tmp_path / "built").target)
    shutil.move(made, tmp_path / "op $1 库.so")
    shutil.rmtree(tmp_path / "built")
    shutil.rmtree(tmp_path / "cache")
    onnx.save(model_of(nodes.target)[0], tmp_path / "model.onnx")
    for cap, expected in (("", nodes.target()), ("baseline", 16)):
        command = [sys.executable, "-c", PLAIN_SCRIPT, "./op $1 库.so", "model.onnx"]
        environment = {**os.environ, "OARLOCK_MAX_ISA": cap}
        assert int(subprocess.check_output(command, cwd=tmp_path, env=environment)) == expected


def test_a_file_that_lost_its_ops_says_so(nodes, tmp_path):
    path = Path(ol.onnxruntime_library(nodes.pick, tmp_path / "cut.so"))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(Exception, match="has lost its ops"):
        options_for(str(path))


def test_what_no_node_can_say_is_refused_with_the_reason(ops, nodes):
    with pytest.raises(ValueError, match="add_reversed: it changes y in place"):
        ol.onnxruntime_library(ops.add_reversed)
    with pytest.raises(ValueError, match="it is written in Python"):
        ol.onnxruntime_library(ops.softmax)
    with pytest.warns(UserWarning, match="will lack nodes.two_lists: .* the list a ends and b"):
        assert ol.onnxruntime_library(nodes) == ol.onnxruntime_library(nodes.pick)
    with pytest.raises(TypeError, match=r"takes what ol\.load returns"):
        ol.onnxruntime_library("nodes.cc")


def test_our_declarations_agree_with_the_real_header(repo):
    headers = [*repo.glob("build/onnxruntime/include/**/onnxruntime_c_api.h")]
    if not headers:
        pytest.skip("needs conda-forge's onnxruntime-cpp in build/onnxruntime; see .ci/run")
    folders = [headers[0].parent, "sdk/adapters/ort", "op_registry", "include"]
    flags = ["-std=c++17", "-fsyntax-only", *(f"-I{repo / folder}" for folder in folders)]
    subprocess.run([*builder.compiler_command(), *flags, HERE / "ort_api.cc"], check=True)


@pytest.fixture(scope="module")
def layout_options(layouts):
    with pytest.warns(UserWarning, match="in place"):
        return options_for(ol.onnxruntime_library(layouts))


def test_tensors_are_aligned_and_rows_are_padded(layouts, layout_options):
    x = np.arange(7, dtype=np.float32)[1:].reshape(2, 3)
    for op, alignment, stride in [
        (layouts.read_dense_16, 16, 3),
        (layouts.read_rows_4096, 4096, 1024),
    ]:
        y, facts = run(layout_options, op, [x], 2)
        assert_same([y], x)
        assert (facts[0] % alignment, facts[1]) == (0, stride)
    assert_same(run(layout_options, layouts.positive, [X.ravel()]), X[X > 0])


def test_an_op_of_any_dtype_takes_unsigned_integers_and_8_bit_floats(layouts, layout_options, rare):
    if rare.dtype.kind == "c":
        pytest.skip("ONNX Runtime has no complex tensors")
    # Its Python API passes no 8-bit floats, so they come from a constant and end in a Cast.
    model, _ = model_of(layouts.read_rows_16, [rare], 2, constant=["x0"])
    model.graph.node.append(helper.make_node("Cast", ["y0"], ["wide"], to=onnx.TensorProto.FLOAT))
    model.graph.output[0].name, model.opset_import[0].version = "wide", 19
    wide, _ = ort.InferenceSession(model.SerializeToString(), layout_options).run(None, {})
    assert_same([wide], rare.astype(np.float32))


def test_an_op_that_needs_complex_tensors_is_refused_by_their_name(tmp_path):
    (tmp_path / "waves.cc").write_text("""
        #include <oarlock/op.h>
        OL_OP(flat, "(x: T[m, n]) -> (y: view(x) T[m * n]) where T in (c64, c128)");
        OL_OP(fixed, "(x: c128[m, n]) -> (y: view(x) c128[m * n])");
    """)
    with pytest.raises(ValueError, match=r"flat: it needs complex64.*fixed: it needs complex128"):
        ol.onnxruntime_library(ol.load(tmp_path / "waves.cc"))
