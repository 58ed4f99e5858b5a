"""The C API, through ctypes on the shared library."""

import ctypes as c
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from oarlock import runtime as rt
from oarlock.builder import compiler_command, prebuilt
from oarlock.builder.cache import Job
from oarlock.builder.jobs import obtain
from oarlock.builder.toolchain import current_toolchain
from oarlock.builtin_ops import families
from oarlock.op_registry import _native, introspection

ARGUMENT, FILE, MODEL, LIBRARY, KERNEL, MEMORY, TIMEOUT, CAPACITY = range(1, 9)
TYPES = {
    "float32": 0x220,
    "float64": 0x240,
    "int8": 0x8,
    "uint8": 0x108,
    "int32": 0x20,
    "int64": 0x40,
    "uint16": 0x110,
    "uint32": 0x120,
    "uint64": 0x140,
    "complex64": 0x540,
    "complex128": 0x580,
    "float8_e4m3fn": 0xA08,
    "float8_e5m2": 0xC08,
}
DIMS = c.POINTER(c.c_int64)


def struct(**fields):
    def init(self, **values):
        c.Structure.__init__(self, **{"struct_size": c.sizeof(self), **values})

    members = [("struct_size", c.c_uint32), *fields.items()]
    return type("Struct", (c.Structure,), {"_fields_": members, "__init__": init})


HEAD = {"type": c.c_int32, "rank": c.c_int32, "name": c.c_char_p, "shape": DIMS}
Spec = struct(**HEAD, dim_names=c.POINTER(c.c_char_p))
Array = struct(**HEAD, data=c.c_void_p, bytes=c.c_size_t)
Buffer = struct(
    data=c.c_void_p,
    capacity=c.c_size_t,
    bytes=c.c_size_t,
    type=c.c_int32,
    rank=c.c_int32,
    shape=c.c_int64 * 32,
)
Event = struct(
    index=c.c_int32,
    node=c.c_char_p,
    op=c.c_char_p,
    variant=c.c_char_p,
    start_seconds=c.c_double,
    seconds=c.c_double,
)
Profile = c.CFUNCTYPE(None, c.c_void_p, c.POINTER(Event))
Options = struct(threads=c.c_int32, borrow_memory=c.c_int32, mmap=c.c_int32)
RunOptions = struct(timeout_seconds=c.c_double, profile=Profile, profile_state=c.c_void_p)


class Refused(Exception):
    pass


class Api:
    """`api.name(...)` calls `oarlock_name`, and raises Refused("STATUS: message")."""

    def __init__(self, path):
        self.raw = c.CDLL(str(path))
        self.raw.oarlock_last_error.restype = c.c_char_p

    def __getattr__(self, name):
        def call(*arguments):
            converted = [c.c_size_t(x) if type(x) is int else x for x in arguments]
            if status := getattr(self.raw, f"oarlock_{name}")(*converted):
                raise Refused(f"{status}: {self.raw.oarlock_last_error().decode()}")

        return call

    def get(self, kind, name, *arguments):
        value = kind()
        getattr(self, name)(*arguments, c.byref(value))
        return value

    def open(self, source, **options):
        if isinstance(source, bytes):
            arguments = "predictor_open_memory", source, len(source)
        else:
            arguments = "predictor_open", os.fsencode(source)
        return self.get(c.c_void_p, *arguments, c.byref(Options(**options)))

    def read(self, result):
        outputs = {}
        for i in range(self.get(c.c_size_t, "result_count", result).value):
            x = self.get(c.POINTER(Array), "result_output", result, i).contents
            [dtype] = [name for name, code in TYPES.items() if code == x.type]
            values = np.frombuffer(c.string_at(x.data, x.bytes), dtype)
            outputs[x.name.decode()] = values.reshape(x.shape[: x.rank])
        self.raw.oarlock_result_free(result)
        return outputs

    def run(self, predictor, inputs, **options):
        inputs = arrays_of(inputs) if isinstance(inputs, dict) else inputs
        arguments = predictor, inputs, len(inputs), c.byref(RunOptions(**options))
        return self.read(self.get(c.c_void_p, "predictor_run", *arguments))

    def events(self, predictor, feeds):
        seen = []

        def note(_, event):
            seen.append({name: getattr(event[0], name) for name, _ in Event._fields_})

        self.run(predictor, feeds, profile=Profile(note))
        return seen


def arrays_of(feeds, **changes):
    """The changes are to the first."""
    arrays = (Array * len(feeds))()
    arrays.keep = feeds
    for i, (name, x) in enumerate(feeds.items()):
        fields = {"type": TYPES[x.dtype.name], "rank": x.ndim, "name": name.encode()}
        fields |= {"shape": dims(*x.shape), "data": x.ctypes.data, "bytes": x.nbytes}
        arrays[i] = Array(**fields | ({} if i else changes))
    return arrays


def dims(*sizes):
    return c.cast((c.c_int64 * len(sizes))(*sizes), DIMS)


def refused(status, text):
    return pytest.raises(Refused, match=f"^{status}: .*{text}")


@pytest.fixture(scope="session")
def api(folder):
    return Api(folder / "lib/liboarlock.so")


@pytest.fixture
def predictor(api, folder):
    handle = api.open(folder / "model.oarlock")
    yield handle
    api.raw.oarlock_predictor_free(handle)


@pytest.fixture
def expected(folder, feeds):
    return rt.Predictor(folder / "model.oarlock", optimize=False).run(feeds)


@pytest.fixture
def opened(api, tmp_path):
    def open_graph(graph):
        graph.save(tmp_path / "graph.oarlock")
        return api.open(tmp_path / "graph.oarlock")

    return open_graph


def test_outputs_are_pythons_bit_for_bit(api, predictor, feeds, expected):
    np.testing.assert_equal(api.run(predictor, feeds), expected)
    np.testing.assert_equal(api.run(predictor, dict(reversed(feeds.items()))), expected)
    np.testing.assert_equal(api.run(predictor, arrays_of(feeds, name=None)), expected)


def test_a_file_of_version_2_gives_what_it_does_in_python(api):
    path = Path(__file__).parents[1] / "fixtures/v2.oarlock"
    expected = rt.Predictor(path).run({})
    for predictor in (api.open(path), api.open(path, mmap=1)):
        for got, wanted in zip(api.run(predictor, {}).values(), expected.values(), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


def test_an_input_at_any_address_reaches_an_aligned_op(api, ops, opened):
    x = np.frombuffer(b"\0" + np.arange(6.0).tobytes(), complex, offset=1).reshape(3, 1)
    predictor = opened(rt.trace(lambda x: ops.conjugate(x), x))
    for feed in (x, x.copy()):
        np.testing.assert_array_equal(api.run(predictor, {"x": feed})["output"], x.conj())


def test_specs_give_names_types_and_dynamic_dims(api, predictor):
    assert api.get(c.c_size_t, "predictor_input_count", predictor).value == 2
    assert api.get(c.c_size_t, "predictor_output_count", predictor).value == 3
    x = api.get(c.POINTER(Spec), "predictor_input", predictor, 0).contents
    assert (x.name, x.type, x.shape[: x.rank]) == (b"x", TYPES["float32"], [-1, 4])
    assert x.dim_names[:2] == [b"rows", b""]
    with refused(ARGUMENT, "the index is 3, but there are 3"):
        api.get(c.POINTER(Spec), "predictor_output", predictor, 3)


def test_empty_and_misaligned_inputs_work(api, predictor, feeds, expected):
    odd = np.frombuffer(b"\0" + feeds["x"].tobytes(), np.float32, offset=1).reshape(3, 4)
    np.testing.assert_equal(api.run(predictor, feeds | {"x": odd}), expected)
    empty = arrays_of(feeds | {"x": feeds["x"][:0]}, data=None)
    assert api.run(predictor, empty)["y"].shape == (0, 4)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("borrow", [0, 1])
def test_a_model_opens_from_memory_at_any_address(api, folder, feeds, expected, offset, borrow):
    data = (folder / "model.oarlock").read_bytes()
    memory = c.create_string_buffer(b"\0" * offset + data)
    arguments = c.byref(memory, offset), len(data), c.byref(Options(borrow_memory=borrow))
    predictor = api.get(c.c_void_p, "predictor_open_memory", *arguments)
    if not borrow:
        c.memset(memory, 0, len(memory))
    np.testing.assert_equal(api.run(predictor, feeds), expected)


def test_a_result_outlives_its_predictor(api, folder, feeds, expected):
    predictor = api.open(folder / "model.oarlock")
    result = api.get(c.c_void_p, "predictor_run", predictor, arrays_of(feeds), 2, None)
    api.raw.oarlock_predictor_free(predictor)
    np.testing.assert_equal(api.read(result), expected)


def test_the_callers_buffers_are_written_only_if_all_fit(api, predictor, feeds, expected):
    memory = np.full((3, 64), 7, np.uint8)
    buffers = (Buffer * 3)(*(Buffer(data=row.ctypes.data, capacity=64) for row in memory))
    buffers[2].capacity = 15
    with refused(CAPACITY, "the output width takes 16 bytes, but its buffer has 15"):
        api.predictor_run_into(predictor, arrays_of(feeds), 2, None, buffers, 3)
    assert (memory == 7).all()
    assert [tuple(x.shape[: x.rank]) for x in buffers] == [x.shape for x in expected.values()]
    buffers[2].capacity = 16
    api.predictor_run_into(predictor, arrays_of(feeds), 2, None, buffers, 3)
    for row, output in zip(memory, expected.values(), strict=True):
        assert row.tobytes() == output.tobytes().ljust(64, b"\7")
    with refused(ARGUMENT, "got 2 output buffers, expected y: float32"):
        api.predictor_run_into(predictor, arrays_of(feeds), 2, None, buffers, 2)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"shape": dims(4, 3)}, r"x has shape \(4, 3\), expected \(rows, 4\)"),
        ({"shape": dims(4, 4)}, "x has 48 bytes of data, but .* takes 64"),
        ({"shape": dims(-1, 4)}, "invalid shape"),
        ({"shape": dims(2**62, 4)}, "invalid shape"),
        ({"shape": None}, "null shape"),
        ({"rank": 33}, "rank 33"),
        ({"rank": -1}, "rank -1"),
        ({"data": None}, "0 bytes of data"),
        ({"type": 0x20}, "x has dtype int32, expected float32"),
        ({"type": 0x10220}, "no type"),
        ({"name": b"z"}, "there is no input z; expected x: float32"),
        ({"name": b"shift"}, "shift is given twice"),
        ({"struct_size": 0}, "struct_size"),
    ],
)
def test_a_bad_input_is_a_status(api, predictor, feeds, changes, text):
    with refused(ARGUMENT, text):
        api.run(predictor, arrays_of(feeds, **changes))


def test_every_null_pointer_is_a_status(api, predictor, folder, feeds):
    out, inputs = c.byref(c.c_void_p()), arrays_of(feeds)
    result = api.get(c.c_void_p, "predictor_run", predictor, inputs, 2, None)
    calls = {
        "cpu_target": [out],
        "get_num_threads": [out],
        "load_ops": [b"x.so", None],
        "predictor_open": [bytes(folder / "model.oarlock"), None, out],
        "predictor_open_memory": [b"x", 1, None, out],
        "predictor_input_count": [predictor, out],
        "predictor_output_count": [predictor, out],
        "predictor_input": [predictor, 0, out],
        "predictor_output": [predictor, 0, out],
        "predictor_run": [predictor, inputs, 2, None, out],
        "predictor_run_into": [predictor, inputs, 2, None, (Buffer * 3)(*[Buffer()] * 3), 3],
        "predictor_swap": [predictor, predictor],
        "result_count": [result, out],
        "result_output": [result, 0, out],
    }
    for name, arguments in calls.items():
        for i in [i for i, x in enumerate(arguments) if not isinstance(x, int | None)]:
            with refused(ARGUMENT, "is null"):
                getattr(api, name)(*arguments[:i], None, *arguments[i + 1 :])
    api.raw.oarlock_predictor_free(None)
    api.raw.oarlock_result_free(None)


def test_the_first_headers_options_work_whatever_follows_them(api, folder, tmp_path):
    path = shutil.copy(folder / "model.oarlock", tmp_path / "model")
    first = Options(struct_size=12, threads=1, mmap=1)
    assert api.get(c.c_void_p, "predictor_open", bytes(path), c.byref(first))
    assert str(path) not in Path("/proc/self/maps").read_text()
    with refused(ARGUMENT, "struct_size"):
        api.open(path, struct_size=8)


def test_a_model_is_mapped_only_on_request(api, folder, feeds, expected, tmp_path):
    path = shutil.copy(folder / "model.oarlock", tmp_path / "model")
    copied, mapped = api.open(path), api.open(path, mmap=1)
    assert str(path) in Path("/proc/self/maps").read_text()
    np.testing.assert_array_equal(api.run(mapped, feeds)["y"], expected["y"])
    api.raw.oarlock_predictor_free(mapped)
    path.write_bytes(b"")
    np.testing.assert_array_equal(api.run(copied, feeds)["y"], expected["y"])


def test_a_later_headers_options_work_until_they_set_what_is_new(api, folder):
    later = struct(threads=c.c_int32, borrow_memory=c.c_int32, mmap=c.c_int32, new=c.c_int32)
    path = bytes(folder / "model.oarlock")
    assert api.get(c.c_void_p, "predictor_open", path, c.byref(later()))
    with refused(ARGUMENT, "a field that this library does not know"):
        api.get(c.c_void_p, "predictor_open", path, c.byref(later(new=1)))
    with refused(ARGUMENT, "threads is -1"):
        api.open(folder / "model.oarlock", threads=-1)


def test_the_pools_size_can_be_set(api):
    api.set_num_threads(c.c_int32(3))
    with refused(ARGUMENT, "the number of threads is 0"):
        api.set_num_threads(c.c_int32(0))
    assert api.get(c.c_int32, "get_num_threads").value == 3


def test_a_failed_kernel_names_its_node_and_spoils_nothing(api, predictor, feeds, expected):
    with refused(KERNEL, "node positives.*x has a NaN at 0"):
        api.run(predictor, feeds | {"x": feeds["x"] * np.nan})
    np.testing.assert_equal(api.run(predictor, feeds), expected)


def test_a_run_times_out_and_is_profiled(api, ops, opened):
    feeds = {"x": np.ones(2, np.float32)}
    predictor = opened(rt.trace(lambda x: ops.twice(ops.twice(x)), feeds["x"]))
    with refused(TIMEOUT, "passed its timeout"):
        api.run(predictor, feeds, timeout_seconds=1e-3)
    with refused(ARGUMENT, "negative or NaN"):
        api.run(predictor, feeds, timeout_seconds=np.nan)
    assert api.run(predictor, feeds, timeout_seconds=np.inf)
    first, second = api.events(predictor, feeds)
    assert (first["op"], second["index"]) == (b"export_ops.twice", 1)
    assert first["variant"].decode() == f"default@{_native.cpu_targets()[0]}"
    assert second["start_seconds"] >= first["seconds"] >= 3e-3


def test_attributes_of_every_kind_arrive(api, ops, opened):
    x, arguments = np.ones(1, "f4"), (-(2**63), 0.1, True, 'é"😀', [1, 2], [-np.inf, np.nan])
    predictor = opened(rt.trace(lambda x: ops.echo(x, *arguments), x))
    np.testing.assert_equal([*api.run(predictor, {"x": x}).values()], [ops.echo(x, *arguments)])


def test_a_swap_takes_only_a_model_that_fits(api, predictor, opened, make_model, feeds):
    spec = api.get(c.POINTER(Spec), "predictor_input", predictor, 0).contents
    narrow, wider = make_model(2), make_model(2)
    narrow.inputs[0], wider.inputs[0] = rt.Spec("x", np.dtype("f4"), (3, 4)), rt.Spec("x")
    with refused(MODEL, r"its inputs are x: float32 \(3, 4\).*in place of x: float32 \(rows, 4"):
        api.predictor_swap(predictor, opened(narrow))
    api.predictor_swap(predictor, other := opened(wider))
    api.raw.oarlock_predictor_free(other)
    np.testing.assert_equal(api.run(predictor, feeds), rt.Predictor(wider).run(feeds))
    assert spec.dim_names[0] == b"rows"
    assert api.get(c.POINTER(Spec), "predictor_input", predictor, 0).contents.rank == -1


def test_what_is_no_model_file_is_a_status(api, folder, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, text in [("absent", "No such file"), ("", "regular file"), ("pipe", "regular file")]:
        with refused(FILE, text):
            api.open(tmp_path / name)
    whole = (folder / "model.oarlock").read_bytes()
    for damaged in [*(whole[:length] for length in range(len(whole))), whole + b"\0"]:
        with refused(MODEL, "the model: it is (cut short|damaged)"):
            api.open(damaged)
    for header, text in [(b"[" * 10**6, "nested"), (b'{"a":[' + b"0," * 4_000_001, "more than")]:
        with refused(MODEL, text):
            api.open(len(header).to_bytes(8, "little") + header)


def node(graph):
    return graph["nodes"][0]


@pytest.mark.parametrize(
    ("edit", "status", "text"),
    [
        (lambda g, h: h["__metadata__"].update({"oarlock.version": "3"}), MODEL, "version 3"),
        (lambda g, h: h["__metadata__"].pop("oarlock.version"), MODEL, "without an Oarlock"),
        (lambda g, h: h[min(g["constants"])].update(shape=[5]), MODEL, "no valid dtype, shape"),
        (lambda g, h: g.update(constants={"w": "lost"}), MODEL, "lacks the tensor lost"),
        (lambda g, h: g.update(nodes={}), MODEL, "'nodes' is an object, expected a list"),
        (lambda g, h: g["nodes"].reverse(), MODEL, "nothing defines"),
        (lambda g, h: g["nodes"].append(node(g)), MODEL, "defined twice"),
        (lambda g, h: g["outputs"].append({"name": "y"}), MODEL, "y is repeated"),
        (lambda g, h: g["inputs"][0].update(shape=[-1]), MODEL, "negative dim"),
        (lambda g, h: node(g)["inputs"].pop("weight"), MODEL, "weight is missing"),
        (lambda g, h: node(g)["inputs"].update(x=["x"]), MODEL, "x takes one name"),
        (lambda g, h: node(g)["inputs"].update(y="x"), MODEL, "no tensor input y"),
        (lambda g, h: node(g)["attributes"].update(x=1), MODEL, "no attribute x"),
        (lambda g, h: node(g).update(op="oarlock.conv"), LIBRARY, "lacks oarlock.conv"),
    ],
)
def test_an_invalid_graph_is_a_status(api, folder, edit, status, text):
    whole = (folder / "model.oarlock").read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:end])
    graph = json.loads(header["__metadata__"]["oarlock.graph"])
    edit(graph, header)
    header["__metadata__"]["oarlock.graph"] = json.dumps(graph)
    encoded = json.dumps(header).encode()
    with refused(status, text):
        api.open(len(encoded).to_bytes(8, "little") + encoded + whole[end:])


def constant_op(value):
    source = f"""#include <oarlock/op.h>
    void give(ol::In<float>, ol::Out<float> y) {{ y[0] = {value}; }}
    OL_OP(give, "(x: f32[1]) -> (y: f32[1])", give);"""
    return ol.load_inline(source, name="loaded_later")


def test_built_op_libraries_load_and_the_latest_wins(shell, api, opened, tmp_path):
    feeds = {"x": np.ones(1, np.float32)}
    for value in (1, 2):
        recipe = introspection.origin_of(library := constant_op(value))
        prebuilt.write_libraries([(recipe, str(tmp_path / f"built{value}"))])
    graph = rt.trace(lambda x: {"y": library.give(x)}, feeds["x"])
    with refused(LIBRARY, "lacks loaded_later.give"):
        opened(graph)
    predictors, one_file = [], tmp_path / "file.so"
    for value in (1, 2):
        api.load_ops(bytes(tmp_path / f"built{value}"), None)
        predictors.append(opened(graph))
    for value in (1, 2):
        shutil.copy(tmp_path / f"built{value}/loaded_later.baseline.so", one_file)
        api.load_ops(bytes(one_file), b"loaded_later")
        predictors.append(opened(graph))
    for file in tmp_path.glob("built*/*.so"):
        file.write_bytes(b"")
    assert [api.run(x, feeds)["y"][0] for x in predictors] == [1, 2, 1, 2]

    (tmp_path / "short.so").write_bytes(one_file.read_bytes()[:5000])
    shutil.copy(__file__, tmp_path / "text.so")
    shell(*compiler_command(), "-shared", "-xc", os.devnull, "-o", tmp_path / "other.so")
    causes = {"short.so": "truncated", "text.so": "not a shared", "other.so": "other.so is not an"}
    for name, text in {**causes, "": "0 files"}.items():
        with refused(LIBRARY, text):
            api.load_ops(bytes(tmp_path / name), None)


def test_a_loaded_tuning_file_is_followed_until_another_is(api, ops, opened, tmp_path):
    feeds, path = {"x": np.ones(2, np.float32)}, tmp_path / "tuning.txt"
    predictor = opened(rt.trace(lambda x: ops.twice(x), feeds["x"]))
    key = _native.tuning_key(ops.twice._handle, feeds, api.get(c.c_int32, "get_num_threads").value)
    with refused(FILE, "No such file"):
        api.load_tuning(bytes(path))
    path.write_text(f"# oarlock tuning 1\n{key} | by_knob@baseline delay=0 | threads=1 | 9.00x\n")
    api.load_tuning(bytes(path))
    with refused(FILE, "is damaged"):
        api.load_tuning(__file__.encode())
    assert api.events(predictor, feeds)[0]["variant"] == b"by_knob@baseline"
    api.load_tuning(None)
    assert api.events(predictor, feeds)[0]["variant"].startswith(b"default@")


def test_each_stored_sum_keeps_its_meaning(api, opened, repo):
    recipe = introspection.origin_of(families.open_family("reduction"))
    [built] = obtain(current_toolchain(), [Job(recipe, "baseline")])
    api.load_ops(os.fsencode(built.path), b"oarlock")
    x = np.full(3, 100, np.int8)
    feeds = {"i8": x, "u8": np.uint8(x), "i32": np.int32(x), "f32": np.float32(x)}
    got = api.run(api.open(repo / "tests/runtime/fixtures/v1_sums.oarlock"), feeds)
    assert [y.dtype for y in got.values()] == [x.dtype for x in feeds.values()]
    assert [y.item() for y in got.values()] == [44, 44, 300, 300]

    [y] = api.run(opened(rt.trace(lambda x: ol.ops.sum(x), x)), {"x": x}).values()
    assert (y.dtype, y) == (np.int64, 300)
