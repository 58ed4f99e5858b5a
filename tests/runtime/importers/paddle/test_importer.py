"""Paddle files that are written here, without Paddle: custom operators, rules, and damage."""

import json
import struct
import subprocess
import sys

import model_zoo
import numpy as np
import pytest

import oarlock as ol
from oarlock import runtime as rt
from oarlock.runtime.importers.protobuf import varint

X, W = np.float32([[1, -2, 3], [4, 5, -6]]), np.float32([10, 20, 30])


def encode(*fields):
    """A protobuf message of (number, value) pairs."""
    parts = []
    for number, value in fields:
        if isinstance(value, int):
            parts += [varint(number << 3), varint(value % 2**64)]
        elif isinstance(value, float):
            parts += [varint(number << 3 | 5), struct.pack("<f", value)]
        else:
            data = value.encode() if isinstance(value, str) else value
            parts += [varint(number << 3 | 2), varint(len(data)), data]
    return b"".join(parts)


def description(*dims):
    return encode((1, 5), *((2, dim) for dim in dims))


def weights(*dims):
    return struct.pack("<IQIi", 0, 0, 0, len(head := description(*dims))) + head + W.tobytes()


def as_pdmodel(kinds, version=3_000_000, attribute="k", inputs=None, unread=()):
    """A chain of operators, each with the inputs X and Weight, and the attribute `k = 0.5`.

    Their result is Out. `inputs` renames the two, and `unread` names further outputs.
    """

    def variable(name, dims, is_parameter=0):
        kind = encode((1, 7), (3, encode((1, description(*dims)))))
        return 3, encode((1, name), (2, kind), (3, is_parameter))

    def op(kind, inputs, output, attribute):
        slots = [(1, encode((1, slot), (2, name))) for slot, name in sorted(inputs.items())]
        slots += [(2, encode((1, slot), (2, slot))) for slot in unread if kind in kinds]
        return 4, encode(*slots, (2, encode((1, "Out"), (2, output))), (3, kind), (4, attribute))

    column, k = encode((1, "col"), (2, 0), (3, 0)), encode((1, attribute), (2, 1), (4, 0.5))
    names = ["x", *(f"t{i}" for i in range(1, len(kinds))), "y"]
    x, w = inputs or ("X", "Y" if kinds[0].startswith("elementwise") else "Weight")
    block = encode(
        variable("w", [3], 1),
        *(variable(name, [-1, 3]) for name in names),
        op("feed", {"X": "feed"}, "x", column),
        *(op(kind, {x: names[i], w: "w"}, names[i + 1], k) for i, kind in enumerate(kinds)),
        op("fetch", {"X": "y"}, "fetch", column),
    )
    return encode((1, block), (4, encode((1, version))))


def as_json(kinds, version=4, dialect="3"):
    """The same chain."""

    def value(number, dims=(-1, 3)):
        return {"%": number, "TT": {"#": "0.t_dtensor", "D": [{"#": "0.t_f32"}, dims, "NCHW"]}}

    def op(kind, inputs, output, **attributes):
        listed = [{"N": name, "AT": {"#": "", "D": data}} for name, data in attributes.items()]
        return {"#": kind, "A": listed, "I": [{"%": x} for x in inputs], "O": [value(output)]}

    ops = [
        {"#": "p", "A": [0, 1, 1, "w"], "O": value(1, [3])},
        op("1.data", [], 2, name="x"),
        *(op(f"{dialect}.{kind}", [i + 2, 1], i + 3, k=0.5) for i, kind in enumerate(kinds)),
        op("1.fetch", [len(kinds) + 2], len(kinds) + 3, name="y", col=0),
    ]
    program = {"regions": [{"blocks": [{"ops": ops}]}]}
    return json.dumps(
        {"base_code": {"magic": "pir", "version": version}, "program": program}
    ).encode()


WRITERS = {".json": as_json, ".pdmodel": as_pdmodel}
ADDITIONS = {".json": as_json(["add"], dialect="1"), ".pdmodel": as_pdmodel(["elementwise_add"])}


@pytest.fixture(params=WRITERS)
def suffix(request):
    return request.param


def save(folder, suffix, data, parameters=None):
    (folder / "model.pdiparams").write_bytes(weights(3) if parameters is None else parameters)
    (folder / f"model{suffix}").write_bytes(data)
    return folder / f"model{suffix}"


def run(path):
    return rt.Predictor(path).run({"x": X})["y"]


def test_a_folder_stands_for_its_one_model_whatever_the_case_of_its_suffix(tmp_path, suffix):
    save(tmp_path, suffix.upper(), ADDITIONS[suffix])
    (tmp_path / "config.json").write_text("{}")
    np.testing.assert_array_equal(run(tmp_path), X + W)
    assert rt.load(tmp_path).inputs == [rt.Spec("x", np.dtype(np.float32), (None, 3))]


def test_a_folder_with_no_model_or_with_two_is_refused(tmp_path):
    with pytest.raises(rt.ModelError, match="but it has: none"):
        rt.load(tmp_path)
    for name in ("a.json", "a.pdiparams", "b.pdmodel", "b.pdiparams"):
        (tmp_path / name).touch()
    with pytest.raises(rt.ModelError, match=r"but it has: a\.json, b\.pdmodel"):
        rt.load(tmp_path)


def test_json_may_start_with_a_byte_order_mark(tmp_path):
    path = save(tmp_path, ".json", b"\xef\xbb\xbf" + ADDITIONS[".json"] + b"\r\n")
    np.testing.assert_array_equal(run(path), X + W)


def test_a_custom_operator_resolves_to_the_op_of_its_name(tmp_path, suffix):
    schema = "paddle_blend(x: T[..., n], weight: T[n], k: float) -> (y: T[..., n])"
    ol.define(schema, lambda x, weight, k: x * k - weight)
    path = save(tmp_path, suffix, WRITERS[suffix](["paddle_blend"]))
    np.testing.assert_array_equal(run(path), X * 0.5 - W)


def test_a_users_rule_gets_the_inputs_and_the_attributes(tmp_path, suffix):
    path = save(tmp_path, suffix, WRITERS[suffix](["mix"]))
    rt.add_import_rule("mix", lambda x, weight, k: ol.ops.relu(x) * k - weight, domain="paddle")
    try:
        np.testing.assert_array_equal(run(path), np.maximum(X, 0) * 0.5 - W)
    finally:
        rt.add_import_rule("mix", None, domain="paddle")


@pytest.fixture
def run_with(tmp_path):
    def run_rule(rule, kind="mix", **options):
        rt.add_import_rule(kind, rule, domain="paddle")
        try:
            return run(save(tmp_path, ".pdmodel", as_pdmodel([kind], **options)))
        finally:
            rt.add_import_rule(kind, None, domain="paddle")

    return run_rule


def difference_op(outputs="y: T[...a]", function=lambda x, weight, bias, k: x - weight):
    inputs = "x: T[...a], weight: T[...b], bias: T[...b] | None = None, k: float = 0"
    return ol.define(f"paddle_difference({inputs}) -> ({outputs})", function)


def difference(x, weight, bias=None, k=0):
    return x - weight


@pytest.mark.parametrize("inputs", [("X", "W"), ("Zed", "WEIGHT"), ("x", "Weight_")], ids=str)
def test_inputs_of_a_pdmodel_go_by_name_or_by_elimination(run_with, inputs):
    for rule in (difference, difference_op(), lambda x, weight, /, **_: x - weight):
        np.testing.assert_array_equal(run_with(rule, inputs=inputs), X - W)


def test_the_input_that_is_left_may_go_to_a_variadic_parameter(run_with):
    np.testing.assert_array_equal(run_with(lambda x, *rest, k: x - rest[0]), X - W)


def test_inputs_of_a_pdmodel_are_never_taken_in_sorted_order(run_with):
    for rule in (difference, difference_op(), lambda *inputs, k: inputs[0] - inputs[1]):
        with pytest.raises(rt.ModelError, match="doesn't keep the order of its inputs Gain, Input"):
            run_with(rule, inputs=("Input", "Gain"))


def test_a_rule_for_a_known_operator_gets_its_inputs_in_paddles_order(run_with):
    y = run_with(lambda a, b, k: a - b, "lookup_table_v2", inputs=("Ids", "W"))
    np.testing.assert_array_equal(y, X - W)
    y = run_with(lambda a, b, k: a - b, "layer_norm", inputs=("X", "Scale"))
    np.testing.assert_array_equal(y, X - W)


def test_outputs_of_a_pdmodel_go_by_name_too(run_with):
    def both(x, weight, bias=None, k=0):
        return x - weight, x + weight

    named = difference_op("y: T[...a], mean: T[...a]", both)
    for rule in (difference, named, lambda x, weight, k: {"Out": x - weight, "Mean": x + weight}):
        np.testing.assert_array_equal(run_with(rule, unread=["Mean"]), X - W)
    for rule in (both, difference_op("y: T[...a], z: T[...a]", both)):
        with pytest.raises(rt.ModelError, match="doesn't keep the order of its outputs Mean, Out"):
            run_with(rule, unread=["Mean"])


def test_one_tensor_is_taken_out_of_a_list(tmp_path):
    document = json.loads(as_json(["combine", "slice"], dialect="0"))
    pick = document["program"]["regions"][0]["blocks"][0]["ops"][3]
    pick |= {"I": pick["I"][:1], "A": [{"N": "index", "AT": {"#": "", "D": 1}}]}
    np.testing.assert_array_equal(run(save(tmp_path, ".json", json.dumps(document).encode())), W)


def test_all_unsupported_operators_are_listed_at_once(tmp_path, suffix):
    with pytest.raises(rt.ModelError) as caught:
        rt.load(save(tmp_path, suffix, WRITERS[suffix](["rnn", "yolo_box", "rnn"])))
    for part in ("paddle.rnn (2 nodes)", "paddle.yolo_box (1 node)", "domain='paddle'"):
        assert part in str(caught.value)


def test_an_operator_that_paddle_has_fused_is_refused(tmp_path):
    path = save(tmp_path, ".pdmodel", as_pdmodel(["elementwise_add"], attribute="fuse_relu"))
    with pytest.raises(rt.ModelError, match="fuse_relu is not supported"):
        rt.load(path)


def test_a_future_version_is_refused(tmp_path, suffix):
    with pytest.raises(rt.ModelError, match="the newest known is"):
        rt.load(save(tmp_path, suffix, WRITERS[suffix](["add"], version=5_000_000)))


def test_every_truncation_is_refused_with_the_files_name(tmp_path, suffix):
    model, parameters = ADDITIONS[suffix], weights(3)
    cases = [(model[:end], parameters, f"model{suffix}") for end in range(len(model))]
    cases += [(model, parameters[:end], "model.pdiparams") for end in range(len(parameters))]
    for data, kept, name in cases:
        with pytest.raises(rt.ModelError, match=name):
            rt.load(save(tmp_path, suffix, data, kept))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (weights(3) * 2, "holds more than the model's 1 parameters"),
        (weights(2**40), r"at 'w', it has float32 \(1099511627776,\), expected float32 \(3,\)"),
    ],
)
def test_another_models_weights_are_refused(tmp_path, suffix, parameters, message):
    with pytest.raises(rt.ModelError, match=message):
        rt.load(save(tmp_path, suffix, ADDITIONS[suffix], parameters))


def test_missing_weights_are_named(tmp_path, suffix):
    path = save(tmp_path, suffix, ADDITIONS[suffix])
    path.with_suffix(".pdiparams").unlink()
    with pytest.raises(rt.ModelError, match=r"model\.pdiparams: No such file"):
        rt.load(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"layers": 3}', "not a Paddle program"),
        (b"[" * 100_000, "not a Paddle program"),
        (ADDITIONS[".json"].replace(b'[{"%": 2}', b'[{"%": 3}'), "output of an earlier node"),
    ],
    ids=["other", "deep", "cyclic"],
)
def test_other_deep_or_cyclic_json_is_refused(tmp_path, data, message):
    with pytest.raises(rt.ModelError, match=message):
        rt.load(save(tmp_path, ".json", data))


@pytest.mark.parametrize("count", [40, pytest.param(400, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    "model",
    ["json/windows/model.json", "json/sequences/model.json", "pdmodel/windows/model.pdmodel"],
)
def test_garbled_files_load_or_are_refused(repo, tmp_path, model, count):
    script, path = repo / "tests/runtime/paddle_fuzz.py", model_zoo.folder("paddle_small") / model
    command = [sys.executable, script, path, tmp_path, str(count)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 0 < int(done.stdout) < count


def test_a_float16_model_computes_in_float32_from_op_to_op(tmp_path):
    program = as_json(["multiply", "divide"], dialect="1").replace(b"t_f32", b"t_f16")
    head = encode((1, 4), (2, 3))
    parameters = struct.pack("<IQIi", 0, 0, 0, len(head)) + head + np.float16(W).tobytes()
    x = np.float16(X * 10_000)
    y = rt.Predictor(save(tmp_path, ".json", program, parameters)).run({"x": x})["y"]
    np.testing.assert_array_equal(y, x, strict=True)
