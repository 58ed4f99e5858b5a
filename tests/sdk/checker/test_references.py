"""What `@ol.reference` can say: PyTorch, a stated error, finite inputs, indices and offsets."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import strategies as st

import oarlock as ol
from oarlock.checker.inputs import indexing
from oarlock.checker.inputs.cases import Unfit, make_arguments
from oarlock.checker.inputs.space import Space
from oarlock.checker.inputs.sweep import Sweep
from oarlock.checker.judging import oracle
from oarlock.checker.judging.tolerance import Judge
from oarlock.op_registry import _native, dtypes

QUICK = {"budget": 0.5, "sanitizers": False}
UNARY = "(x: f32[n]) -> (y: f32[n])"


def parsed(text):
    return _native.parse_schema(f"f{text}")[1]


def drawn(schema, **options):
    space = Space(parsed(schema), ol.reference(**options)(lambda: None))
    found = []
    for plan, _ in Sweep(space, [], [], 0).plans(0.4):
        try:
            found.append(make_arguments(space, plan))
        except Unfit:
            continue
    assert len(found) > 50
    return found


def test_unique_indices_fill_a_bound_that_is_an_expression():
    schema = "(cache: f32[blocks, size], slots: i32[n], spare: int = 0) -> () where spare >= 0"
    found = drawn(schema, slots=ol.indices("blocks * size - spare", unique=True))
    pairs = [(x["slots"].tolist(), x["cache"].size - x["spare"]) for x in found]
    assert all(len(set(ids)) == len(ids) and set(ids) <= set(range(end)) for ids, end in pairs)
    assert any(len(ids) == end > 3 for ids, end in pairs)
    assert any(len(ids) > 250 for ids, _ in pairs)


def test_padding_may_repeat_and_stand_anywhere():
    found = drawn("(x: f32[v], ids: i64[n]) -> ()", ids=ol.indices("v", unique=True, padding=-1))
    for x in found:
        real = x["ids"][x["ids"] != -1].tolist()
        assert len(set(real)) == len(real) and set(real) <= set(range(len(x["x"])))
    shares = {float(np.mean(x["ids"] == -1)) for x in found if x["ids"].size > 2}
    assert {0, 1} < shares
    assert any(x["ids"][0] == -1 != x["ids"][-1] for x in found if x["ids"].size)


def test_offsets_rise_from_zero_to_their_end():
    found = drawn("(starts: i32[r], x: f32[n]) -> ()", starts=ol.offsets("n"))
    assert all(x["starts"][0] == 0 and x["starts"][-1] == len(x["x"]) for x in found)
    steps = [np.diff(x["starts"]) for x in found]
    assert all((step >= 0).all() for step in steps)
    assert any(0 in step and step.max() > 1 for step in steps)
    assert any(step.size == 0 for step in steps)


def test_indices_and_offsets_are_drawn_again_for_other_shapes():
    schema = parsed("(starts: i32[r], ids: i64[n], x: f32[v]) -> ()")
    function = ol.reference(starts=ol.offsets("n"), ids=ol.indices("v", unique=True))(lambda: None)
    given = {"starts": np.zeros(4, np.int32), "ids": np.zeros(5, np.int64), "x": np.zeros(5)}
    again = indexing.redrawn(schema, function, given)
    assert sorted(again["ids"]) == [0, 1, 2, 3, 4] and again["starts"][-1] == 5
    assert indexing.redrawn(schema, function, given | {"x": np.zeros(4)}) is None


def test_finite_keeps_nan_and_infinity_from_the_kernel_and_the_reference():
    op, seen = ol.define(f"relu{UNARY}", lambda x: np.where(x > 0, x, 0)), []

    def relu(x):
        seen.append(np.isfinite(x).all())
        return np.maximum(x, 0)

    assert not ol.check(op, relu, **QUICK).passed
    seen.clear()
    assert ol.check(op, ol.reference(finite=True)(relu), **QUICK).passed
    assert all(seen)


def test_an_argument_with_an_option_s_name_still_takes_a_strategy():
    found = drawn(
        "(x: f32[n], rtol: float, finite: bool, allow: int) -> ()",
        rtol=st.just(0.25),
        finite=st.just(True),
        allow=ol.indices(3),
    )
    assert {(x["rtol"], x["finite"]) for x in found} == {(0.25, True)}
    assert {x["allow"] for x in found} == {0, 1, 2}
    assert any(np.isnan(x["x"]).any() for x in found)


@pytest.mark.parametrize(
    ("dtype", "stated", "got", "passes"),
    [
        ("f32", {"rtol": 1e-2}, 100.9, True),
        ("f32", {"rtol": 1e-2}, 101.1, False),
        ("f32", {"rtol": 1e-2, "atol": 0.2}, 101.1, True),
        ("f32", {"rtol": 0.2}, 115, True),
        ("f32", {"rtol": 0.2}, np.nan, False),
        ("f16", {"rtol": {np.float16: 1e-2}}, 100.9, True),
        ("f32", {"rtol": {"f16": 1e-2}}, 100.9, False),
        ("i32", {"rtol": 0.1}, 101, False),
        ("i32", {"atol": 1}, 101, True),
        ("i32", {"atol": 1}, 102, False),
    ],
)
def test_a_stated_error_is_allowed_and_no_more(dtype, stated, got, passes):
    x = np.full(1, 100, dtypes.to_numpy(dtype))
    judge = Judge(parsed("(x: T[n]) -> (y: T[n])"), ol.reference(**stated)(lambda x: x), {"x": x})
    status = judge.verdict({"y": np.full_like(x, got)}).status
    assert status == ("passed" if passes else "failed")


def test_the_report_states_the_error_of_an_op_and_its_gradient(corpus):
    path = corpus.right("coarse_tanh")
    with path.with_name("coarse_tanh_ref.py").open("a") as file:
        file.write("def coarse_tanh_grad(x, grad_y):\n    return grad_y / np.cosh(x) ** 2\n")
    stated = ol.reference(rtol={"f32": 1e-3}, atol=1e-3)(lambda x: np.tanh(x))
    report = ol.check(ol.load(path), stated, **QUICK)
    assert report.passed, report
    assert "coarse_tanh_grad may be off by rtol={'f32': 0.001}, atol=0.001" in str(report)
    [forward, _] = json.loads(json.dumps(report.to_json()))["approximations"]
    assert forward == {"op": "coarse_tanh", "rtol": {"f32": 1e-3}, "atol": 1e-3}


@pytest.mark.parametrize(("slope", "kinds"), [(1.001e-3, set()), (1.05e-3, {"gradient"})])
def test_a_stated_rtol_is_relative_to_a_small_gradient_too(slope, kinds):
    def gradient(grad_y):
        return grad_y * np.float32(slope)

    op = ol.define(f"small{UNARY}", lambda x: x * np.float32(1e-3), grad=gradient)
    report = ol.check(op, ol.reference(rtol=1e-3)(lambda x: x * 1e-3), **QUICK)
    assert {failure.kind for failure in report.failures} == kinds


@pytest.mark.parametrize(
    ("decorator", "passes"), [("", True), ("@ol.reference(atol=1e-4)\n", False)]
)
def test_a_gradient_s_reference_is_allowed_what_differences_are_unless_it_states_its_own(
    decorator, passes, corpus
):
    path = corpus.right("coarse_tanh")
    with path.with_name("coarse_tanh_ref.py").open("a") as file:
        file.write(f"{decorator}def coarse_tanh_grad(x, grad_y): return grad_y / np.cosh(x) ** 2\n")
    assert ol.check(ol.load(path), **QUICK).passed == passes


def test_a_repro_keeps_the_options_of_a_pickled_reference(status_of):
    op = ol.define(f"off{UNARY}", lambda x: x * np.float32(1.01 if len(x) > 8 else 1.001))
    [failure] = ol.check(op, ol.reference(rtol=2e-3)(lambda x: x), **QUICK).failures
    assert "x: f32[9]" in failure.message
    assert status_of(failure) == 1


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: ol.reference(framework="jax"), ValueError, 'expected "numpy" or "torch"'),
        (lambda: ol.reference(rtol=-1), ValueError, "rtol is -1, expected a finite number"),
        (lambda: ol.reference(atol=np.nan), ValueError, "atol is nan"),
        (lambda: ol.reference(atol={"f16": "1"}), TypeError, r"atol\['f16'\] is '1'"),
        (lambda: ol.reference(rtol={"half": 1}), ValueError, "has the key 'half'"),
        (lambda: ol.reference(finite="yes"), TypeError, "expected True or False"),
        (lambda: ol.reference(allow="race"), TypeError, "expected a list"),
        (lambda: ol.reference(allow=["races"]), ValueError, "KIND is one of"),
        (lambda: ol.reference(allow=["race:a.cu"]), ValueError, "KIND:FILE:LINE"),
        (lambda: ol.indices(1.5), TypeError, "the bound is 1.5"),
        (lambda: ol.indices("n", padding=0.5), TypeError, "padding is 0.5"),
        (lambda: ol.offsets(None), TypeError, "the end is None"),
        (lambda: drawn("(i: i32[n]) -> ()", i=ol.indices("n *")), ValueError, "no expression"),
        (lambda: drawn("(i: i32[n]) -> ()", i=ol.offsets("n * m")), ValueError, "names no dim"),
        (lambda: drawn("(i: i32[]) -> ()", i=ol.offsets(3)), ValueError, "a row of numbers"),
        (lambda: drawn("(p: float) -> ()", p=ol.indices(3)), ValueError, "gives integers"),
    ],
)
def test_a_bad_value_is_named(make, error, text):
    with pytest.raises(error, match=text):
        make()


def test_pytorch_is_imported_only_for_a_reference_in_it():
    program = (
        "import sys, numpy, oarlock as ol\n"
        f"op = ol.define('same{UNARY}', numpy.copy)\n"
        "assert ol.check(op, lambda x: x, budget=0.01) and 'torch' not in sys.modules\n"
        "sys.modules['torch'] = None\n"
        "ol.check(op, ol.reference(framework='torch')(lambda x: x))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'ValueError: @ol.reference(framework="torch") needs PyTorch' in done.stderr


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def in_torch(function, **options):
    return ol.reference(framework="torch", **options)(function)


def test_a_pytorch_reference_checks_values_and_gradients(torch, corpus):
    def csr_product(starts, columns, values, x):
        rows = torch.repeat_interleave(starts.diff())
        return torch.zeros(len(starts) - 1).index_add(0, rows, values * x[columns])

    function = in_torch(csr_product, starts=ol.offsets("nnz"), columns=ol.indices("n"))
    path = corpus.right("csr_product")
    report = ol.check(ol.load(path), function, **QUICK)
    assert report.passed, report
    assert torch.get_default_dtype() == torch.float32
    path.write_text(path.read_text().replace("= g[i] *", "= 1.002f * g[i] *"))
    assert {x.kind for x in ol.check(ol.load(path), function, **QUICK).failures} == {"gradient"}


@pytest.mark.parametrize("name", list(dtypes.NUMPY_NAMES))
def test_every_dtype_goes_to_pytorch_and_back(name, torch):
    def copy(x, into, dtype):
        into.copy_(x)
        return x.to(dtype)

    dtype = dtypes.to_numpy(name)
    x = np.array([0, 1, 3]).astype(dtype)
    schema = parsed("(x: T[n], into: mut T[n], dtype: dtype[U]) -> (y: U[n])")
    arguments = {"x": x, "into": np.zeros_like(x), "dtype": dtype}
    judge = Judge(schema, in_torch(copy), arguments)
    assert judge.verdict({"y": x, "into": x}).status == "passed"
    assert judge.verdict({"y": x, "into": x[::-1]}).status == "failed"
    assert oracle.on_arrays(in_torch(copy))(**arguments).dtype == getattr(torch, dtype.name)
    assert arguments["into"].tobytes() == x.tobytes()


def test_threads_do_not_see_each_other_s_default_dtype(torch):
    def default(x):
        time.sleep(0.002)
        return torch.tensor(torch.get_default_dtype() == x.dtype)

    def ask(dtype):
        return oracle.ask(parsed(UNARY), in_torch(default), {"x": np.ones(1, dtype)}).tensors["y"]

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(ask, ["f4", "f8"] * 8))
    assert torch.get_default_dtype() == torch.float32


def test_a_pytorch_reference_may_name_float32(torch):
    schema, x = parsed("(x: f32[n, n]) -> (y: f32[n, n])"), np.eye(2, dtype=np.float32) * 3
    judge = Judge(schema, in_torch(lambda x: x.float() @ x), {"x": x})
    assert judge.verdict({"y": x @ x}).status == "passed"


def test_compare_gets_tensors_of_one_dtype(torch):
    function = in_torch(lambda x: x, compare=lambda got, expected: torch.allclose(got, expected))
    x = np.ones(2, np.float32)
    judge = Judge(parsed(UNARY), function, {"x": x})
    assert [judge.verdict({"y": y}).status for y in (x, x + 1)] == ["passed", "failed"]


def test_pytorch_s_cast_of_a_nan_proves_nothing(torch):
    schema, function = parsed("(x: f32[n]) -> (y: i32[n])"), in_torch(lambda x: x.int())
    for value, status in ((np.nan, "inconclusive"), (2, "failed")):
        judge = Judge(schema, function, {"x": np.float32([value])})
        assert judge.verdict({"y": np.int32([7])}).status == status


def test_a_quadratic_pytorch_reference_shows_its_memory(torch):
    function = in_torch(lambda x: (x[:, None] - x).abs().sum(1))
    assert oracle.peak_bytes(parsed(UNARY), function, {"x": np.ones(1000)}) >= 8e6
