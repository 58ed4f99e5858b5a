"""The tuner on strided and aligned tensors, on every kind of dtype, and on indices and offsets."""

import json

import ml_dtypes
import numpy as np
import pytest

import oarlock as ol
from oarlock.cli.main import main
from oarlock.op_registry import _native
from oarlock.tuner import comparison, inputs

SOURCE = """
#include <oarlock/op.h>

#include <complex>

void dawdle() {
  for (volatile int i = 0; i < 50000; i = i + 1) continue;
}

void rows(ol::In<float> x, ol::Out<float> y) {
  for (int64_t i = 0; i < y.size(); ++i) y[i] = x[i * x.stride(0) + (x.dim(1) - 1) * x.stride(1)];
}
void slowly(ol::In<float> x, ol::Out<float> y) { dawdle(), rows(x, y); }
void as_if_dense(ol::In<float> x, ol::Out<float> y) {
  for (int64_t i = 0; i < y.size(); ++i) y[i] = x[(i + 1) * x.dim(1) - 1];
}
void if_transposed(ol::In<float> x, ol::Out<float> y) {
  x.stride(0) == 1 ? rows(x, y) : slowly(x, y);
}
OL_OP(last, "(x: strided(all) f32[m, n]) -> (y: f32[m]) where n >= 1", slowly);
OL_VARIANT(last, as_if_dense, as_if_dense);
OL_VARIANT(last, if_transposed, if_transposed);

void bump(ol::InOut<float> x) {
  for (int64_t i = 0; i < x.dim(0); ++i) {
    OL_CHECK(reinterpret_cast<uintptr_t>(x.row(i)) % 64 == 0, "misaligned");
    for (int64_t j = 0; j < x.dim(1); ++j) x.row(i)[j] += 1;
  }
}
OL_OP(bump, "(x: mut strided aligned(64) f32[m, n]) -> ()", bump);

template <class T>
void copy(ol::In<T> x, ol::Out<T> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i];
}
template <class T>
void first(ol::In<T> x, ol::Out<T> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[0];
}
#define EACH(f) f<std::complex<float>>, f<ol::f8e4m3>, f<ol::f8e5m2>, f<uint64_t>
OL_OP(copy, "(x: T[n]) -> (y: T[n])", EACH(copy));
OL_VARIANT(copy, first, EACH(first));

template <bool kPairs>
void sums(ol::In<float> x, ol::In<int64_t> starts, ol::Out<float> y) {
  OL_CHECK(starts[y.size()] == x.size(), "the offsets must end at n");
  if (!kPairs) dawdle();
  for (int64_t i = 0; i < y.size(); ++i) {
    y[i] = 0;
    for (int64_t j = starts[i]; j < starts[i + 1]; ++j) y[i] += x[j];
  }
  if (kPairs && x.size() % 2) y[0] += 1;
}
OL_OP(sums, "(x: f32[n], starts: i64[m]) -> (y: f32[m - 1]) where m >= 1", sums<false>);
OL_VARIANT(sums, pairs, sums<true>);

void nearly(ol::In<float> x, ol::Out<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = 1.001f * x[i];
}
OL_OP(nearly, "(x: f32[n]) -> (y: f32[n])", nearly);
"""
REFERENCES = """
import numpy as np
import oarlock as ol

def last(x): return x[:, -1]
def bump(x): x += 1
def copy(x): return x

@ol.reference(starts=ol.offsets("n"))
def sums(x, starts): return np.diff(np.append(0, np.cumsum(x))[starts])

@ol.reference(framework="torch", rtol=2e-3)
def nearly(x): return x.clone()
"""
TARGET = _native.cpu_targets()[0]
X = np.random.default_rng(0).standard_normal((16, 32), np.float32)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("real") / "real.cc"
    path.write_text(SOURCE)
    path.with_name("real_ref.py").write_text(REFERENCES)
    return path


@pytest.fixture
def lib(source):
    ol.set_num_threads(1)
    return ol.load(source, targets=TARGET)


def statuses(result):
    return {trial.variant.partition("@")[0]: trial.status for trial in result.trials}


@pytest.mark.parametrize("view", [X, X.T, X[::2, 1:], np.broadcast_to(X[0], (5, 32))])
def test_a_copy_keeps_the_strides_and_the_alignment(lib, view):
    copy = inputs.copy_arguments(lib.last, [view], {})["x"]
    assert not np.shares_memory(copy, view) and np.array_equal(copy, view)
    assert (copy.strides, copy.ctypes.data % 4096) == (view.strides, view.ctypes.data % 4096)


def test_a_transposed_call_is_timed_as_one_and_has_a_record_of_its_own(lib):
    assert ol.tune(lib.last, X.T, budget=5).best.variant == f"if_transposed@{TARGET}"
    assert "tuned" in lib.last.explain(X.T).reason
    assert "no record for x=f32[32,16]" in lib.last.explain(X.T.copy()).reason


def test_a_variant_that_ignores_strides_does_not_win_on_dense_arguments(lib):
    assert statuses(ol.tune(lib.last, X, budget=2))["as_if_dense"] == "wrong"
    assert lib.last(X[:, :31]).tolist() == X[:, 30].tolist()


def test_a_mut_argument_that_does_not_fit_is_tuned_on_a_copy_that_does(lib):
    x = X[:, 1:].copy()
    assert statuses(ol.tune(lib.bump, x, budget=2)) == {"default": "ok"}
    assert np.array_equal(x, X[:, 1:])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("c64", "c8"),
        ("f8e4m3", ml_dtypes.float8_e4m3fn),
        ("f8e5m2", ml_dtypes.float8_e5m2),
        ("u64", "u8"),
    ],
)
def test_each_kind_of_dtype_is_tuned_and_benched(lib, source, name, dtype, capsys):
    result = ol.tune(lib.copy, np.arange(16).astype(dtype), budget=2)
    assert statuses(result) == {"default": "ok", "first": "wrong"}
    assert f"x={name}[16]" in result.record
    options = ["--op=copy", "--shape=n=64", "--dtype", name, "--budget=0.1", "--targets", TARGET]
    assert main(["bench", str(source), *options]) == 1
    assert "wrong: " in capsys.readouterr().out


def test_offsets_are_drawn_anew_for_the_uneven_shape(lib, source, capsys):
    result = ol.tune(lib.sums, X[0], np.array([0, 3, 3, 20, 32]), budget=2)
    assert statuses(result) == {"default": "ok", "pairs": "wrong"}
    options = ["--op=sums", "--shape=n=64,m=8", "--budget=2", "--targets", TARGET]
    assert main(["tune", str(source), *options]) == 0


def test_a_pytorch_reference_and_its_stated_error(lib):
    pytest.importorskip("torch")
    assert statuses(ol.tune(lib.nearly, X[0], budget=5)) == {"default": "ok"}
    compared = comparison.compare(lib.nearly, {"x": X[0]}, 0.1)
    assert list(compared.seconds()) == [f"default@{TARGET}", "torch"]
    assert "vs torch" in compared.text(1e9)
    assert json.dumps(compared.to_json())
