import subprocess
import sys

import numpy as np
import pytest
from onnx_models import assert_agrees, normal, onnx, parse, save

import oarlock as ol
from oarlock import runtime as rt


@pytest.fixture
def load(tmp_path):
    return lambda *args, **kwargs: rt.load(save(parse(*args, **kwargs), tmp_path))


@pytest.fixture
def add_rule():
    """`rt.add_import_rule`, for the length of a test."""
    added = []

    def add(operator, rule, domain=""):
        added.append((operator, domain))
        rt.add_import_rule(operator, rule, domain=domain)

    yield add
    for operator, domain in added:
        rt.add_import_rule(operator, None, domain=domain)


def run(graph, **feeds):
    return rt.Predictor(graph).run(feeds)


def test_inputs_keep_their_dtypes_and_named_dims_and_leave_out_weights(load):
    ends = "(float[batch, 3, ?] x, float[3] w, int64 i) => (float[batch, ?] y)"
    graph = load(ends + "{y = Gather<axis=1>(x, i)}", w=normal(3))
    assert graph.inputs == [
        rt.Spec("x", np.dtype(np.float32), ("batch", 3, None)),
        rt.Spec("i", np.dtype(np.int64), ()),
    ]
    assert graph.outputs == [rt.Spec("y", np.dtype(np.float32), ("batch", None))]
    assert graph.constants == {}


def test_nodes_and_values_keep_their_names(load):
    graph = load("(float[n] x) => (y) {[first] t = Mul(x, w) [second] y = Relu(t)}", w=normal(1))
    assert graph.nodes == [
        rt.Node("oarlock.multiply", {"a": "x", "b": "w"}, {}, {"y": "t"}, "first"),
        rt.Node("oarlock.relu", {"x": "t"}, {}, {"y": "y"}, "second"),
    ]


def test_an_output_may_be_an_input_a_constant_or_another_output(tmp_path):
    nodes = "a = Identity(x) r = Relu(x) b = Identity(r) c = Identity(w) d = Cast<to=1>(b)"
    model = parse(
        f"(float[n] x) => (b, a, r, c, d, float[n] x, float[2] w) {{{nodes}}}", w=normal(2)
    )
    assert_agrees(save(model, tmp_path), {"x": normal(5)})


def test_nodes_need_not_be_in_order(load):
    graph = load("(float[n] x) => (y) {y = Add(a, b) b = Neg(a) a = Relu(x)}")
    assert [node.name for node in graph.nodes] == ["a", "b", "y"]


def test_a_long_chain_in_reverse_order_loads(tmp_path):
    nodes = " ".join(f"v{i + 1} = Neg(v{i})" for i in reversed(range(20_000)))
    graph = rt.load(save(parse(f"(float[n] v0) => (v20000) {{{nodes}}}"), tmp_path))
    assert [node.name for node in graph.nodes] == [f"v{i + 1}" for i in range(20_000)]


def test_ranks_are_followed_through_shape_arithmetic(load):
    nodes = """s = Shape(x) n = Gather(s, zero) u = Unsqueeze<axes=[0]>(n) t = Slice(s, one, three)
        to = Concat<axis=0>(u, t, last) r = Reshape(x, to) y = Softmax<axis=3>(r)"""
    numbers = {"zero": 0, "one": [1], "three": [3], "last": [-1]}
    weights = {name: np.array(number) for name, number in numbers.items()}
    graph = load(f"(float[a, b, c, d, e] x) => (y) {{{nodes}}}", 11, **weights)
    assert graph.nodes[-1] == rt.Node("oarlock.softmax", {"x": "r"}, {}, {"y": "y"}, "y")


def test_every_unsupported_operator_is_listed_with_the_way_to_add_one(load):
    nodes = "a = Det(x) b = Det(a) c = Relu(b) d = acme.Warp(c) y = Hardmax(d)"
    with pytest.raises(rt.ModelError) as raised:
        load(f"(float[2, 2] x) => (y) {{{nodes}}}", domains=["acme"])
    first, *listed, advice = str(raised.value).splitlines()
    assert "model.onnx" in first
    assert listed == ["  Det (2 nodes)", "  Hardmax (1 node)", "  acme.Warp (1 node)"]
    assert "rt.add_import_rule('Det', " in advice


def test_a_domain_resolves_to_the_loaded_library_of_its_name(load, repo):
    ol.load(repo / "examples" / "custom_op" / "rms_norm.cc")
    text = "(float[b, 8] x) => (y) {y = rms_norm.rms_norm<eps=0.5>(x, w)}"
    x, w = normal(3, 8), normal(8)
    y = run(load(text, domains=["rms_norm"], w=w), x=x)["y"]
    np.testing.assert_allclose(y, x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5) * w, rtol=1e-5)


def test_an_ops_tensors_are_taken_in_order_around_attributes_gaps_and_lists(load):
    schema = (
        "mix(x: T[n], flip: bool, low: T[] | None, more: list[T[n]], to: dtype[U], tag: str)"
        " -> (total: U[n], size: i64[])"
    )

    def mix(x, flip, low, more, to, tag):
        assert (flip, low, tag) == (True, None, "abc")
        return (x + sum(more)).astype(np.float64), np.int64(len(more))

    ol.define(schema, mix, library="mixing")
    text = '(float[n] x) => (t, s) {t, s = mixing.mix<flip=1, to=11, tag="abc">(x, "", x, x)}'
    outputs = run(load(text, domains=["mixing"]), x=np.float32([1, 2]))
    np.testing.assert_equal(outputs, {"t": [3, 6], "s": 2})


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Softmax(x, x)", "takes 1 inputs but 2 were given"),
        ("ReduceSum(x, x, x)", "takes from 1 to 2 inputs but 3 were given"),
    ],
)
def test_too_many_inputs_are_counted_as_the_node_has_them(load, node, message):
    with pytest.raises(rt.ModelError, match=message):
        load(f"(float[n] x) => (y) {{y = {node}}}")


def test_a_rule_may_be_a_function_of_ops(load, add_rule):
    def elu(x, alpha=1.0):
        return ol.ops.where(ol.ops.greater(x, 0), x, alpha * (ol.ops.exp(x) - 1))

    add_rule("Elu", elu)
    x = normal(9)
    y = run(load("(float[n] x) => (y) {y = Elu<alpha=2.0>(x)}"), x=x)["y"]
    np.testing.assert_allclose(y, np.where(x > 0, x, 2 * np.expm1(x)), rtol=1e-5)


def test_a_rule_replaces_a_built_in_one_until_it_is_taken_away(load, add_rule):
    text = "(float[n] x) => (y) {y = Relu(x)}"
    add_rule("Relu", ol.ops.abs, "ai.onnx")
    assert load(text).nodes[0].op == "oarlock.abs"
    add_rule("Relu", None)
    assert load(text).nodes[0].op == "oarlock.relu"


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda x: None, "its rule returned None"),
        (lambda x: np.exp(x), "only ops can read a value"),
        (lambda x, beta: x, "missing .* 'beta'"),
        (lambda x: ol.ops.multiply(x, 0.5), "b is 0.5, which int64 cannot hold"),
        (lambda x: ol.ops.sum(x, axes=x), "axes must be a constant"),
    ],
)
def test_a_faulty_rule_is_reported_at_its_node(load, add_rule, rule, message):
    add_rule("Odd", rule, "acme")
    with pytest.raises(rt.ModelError, match=rf"node 'y' \(Odd\): .*{message}"):
        load("(int64[n] x) => (y) {y = acme.Odd(x)}", domains=["acme"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[1] x) => (y) {a = Add(x, y) y = Neg(a)}", "a cycle: 'a' -> 'y' -> 'a'"),
        ("(float[1] x) => (y) {y = Neg(y)}", "a cycle: 'y' -> 'y'"),
        ("(float[1] x) => (y) {y = Neg(z)}", "reads 'z', which nothing defines"),
        ("(float[1] x) => (y) {y = Neg(x) y = Abs(x)}", "'y' is defined twice"),
        ("(float[1] x) => (z) {y = Neg(x)}", "nothing defines the output 'z'"),
        ("(string[1] x) => (y) {y = Identity(x)}", "'x': the dtype string is not supported"),
        ("(seq(float[1]) x) => (y) {y = Identity(x)}", "only tensors are supported"),
    ],
)
def test_a_malformed_graph_is_refused(load, text, message):
    with pytest.raises(rt.ModelError, match=f"model.onnx: .*{message}"):
        load(text)


def with_functions(*bodies):
    """A graph that calls f0, where function i has the i-th body."""
    header = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    functions = [f"{header} f{i} (a) => (b) {{{body}}}" for i, body in enumerate(bodies)]
    return " ".join(["(float[n] x) => (y) {y = local.f0(x)}", *functions])


def test_a_models_functions_are_inlined_unless_they_have_a_rule(load, add_rule):
    text = with_functions("t = local.f1(a) b = Neg(t)", "b = Abs(a)")
    ops = [node.op for node in load(text, domains=["local"]).nodes]
    assert ops == ["oarlock.abs", "oarlock.negative"]
    add_rule("f1", ol.ops.relu, "local")
    assert load(text, domains=["local"]).nodes[0].op == "oarlock.relu"


def test_functions_without_an_end_are_refused(load):
    with pytest.raises(rt.ModelError, match=r"function f\d calls itself"):
        load(with_functions("b = local.f1(a)", "b = local.f0(a)"), domains=["local"])
    doubling = [f"t = local.f{i}(a) b = local.f{i}(t)" for i in range(1, 40)]
    with pytest.raises(rt.ModelError, match="expand to more than 1,000,000 nodes"):
        load(with_functions(*doubling, "b = Abs(a)"), domains=["local"])


def test_future_versions_are_refused(load, tmp_path):
    text = "(float[1] x) => (y) {y = Neg(x)}"
    with pytest.raises(rt.ModelError, match=r"model\.onnx: it has opset 999"):
        load(text, 999)
    model = parse(text)
    model.ir_version = onnx.IR_VERSION + 1
    with pytest.raises(rt.ModelError, match=r"model\.onnx: it has IR version"):
        rt.load(save(model, tmp_path))


def test_without_the_onnx_package_the_error_names_the_extra(tmp_path):
    path = save(parse("(float[1] x) => (y) {y = Neg(x)}"), tmp_path)
    code = (
        "import sys; sys.modules['onnx'] = None; import oarlock.runtime as r; r.load(sys.argv[1])"
    )
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert "ModelError" in done.stderr
    assert "oarlock[onnx]" in done.stderr.splitlines()[-1]


def test_loading_leaves_the_onnx_package_unimported_and_working(tmp_path):
    path = save(parse("(float[1] x) => (y) {y = Add(x, w)}", w=normal(1)), tmp_path)
    code = """if True:
        import pickle, sys, oarlock.runtime as rt
        rt.load(sys.argv[1])
        assert not {"onnx", "ml_dtypes"} & set(sys.modules)
        import onnx
        model = pickle.loads(pickle.dumps(onnx.load(sys.argv[1])))
        assert isinstance(model.graph.initializer[0], onnx.TensorProto)
        assert rt.onnx_backend.is_compatible(model)"""
    subprocess.run([sys.executable, "-c", code, path], check=True)
