"""What a check does with CUDA sources: which devices it uses, what it skips, and what it says."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import oarlock as ol
from oarlock.builder import nvcc
from oarlock.cli.main import main
from oarlock.op_registry import cuda

needs_nvcc_alone = pytest.mark.skipif(
    not nvcc.find_nvcc() or not cuda.missing(), reason="it takes an nvcc and no GPU"
)

SOURCE = """\
#include <oarlock/cuda.h>{helpers}
__global__ void kernel(const float* x, float* y, int n) {{
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  {body}
}}
void twice(ol::In<float> x, ol::Out<float> y) {{
  const int n = x.size();
  {launch}
}}
OL_OP(twice, "(x: f32[n]) -> (y: f32[n])", twice);
"""
BODY = "if (i < n) y[i] = 2 * x[i];"
LAUNCH = "ol::launch(kernel, (n + 63) / 64, 64, 0, x.data(), y.data(), n);"
CHEVRONS = "kernel<<<n, 64>>>(x.data(), y.data(), n);"


@pytest.fixture
def twice(tmp_path):
    (tmp_path / "twice_ref.py").write_text("def twice(x):\n    return 2 * x\n")

    def write(body=BODY, launch=LAUNCH, helpers=""):
        (tmp_path / "twice.cu").write_text(SOURCE.format(body=body, launch=launch, helpers=helpers))
        return str(tmp_path / "twice.cu")

    return write


@pytest.fixture
def no_nvcc(monkeypatch):
    monkeypatch.setenv("CUDACXX", "no-such-nvcc")


@pytest.fixture
def command(capsys):
    def run(*words):
        status = main(["check", *words, "--budget", "0.1", "--json"])
        return status, json.loads(capsys.readouterr().out)

    return run


def test_a_repro_fails_until_the_kernel_is_mended(twice, status_of):
    source = twice("if (i <= n) y[i] = 2 * x[i % n];")
    [failure] = ol.check(ol.load(source), devices="cudasim").failures
    assert (failure.variant, failure.kind) == ("default@cudasim", "out-of-bounds")
    assert f"at {source}:4: thread (1, 0, 0) of block (0, 0, 0) writes y[1]" in failure.message
    assert status_of(failure) == 1
    twice()
    assert status_of(failure) == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("body", "launch", "kind", "text"),
    [
        (f"{BODY} if (!i) const_cast<float&>(*x) = 1;", LAUNCH, "input-changed", "writes x[0]"),
        (
            BODY,
            "ol::Scratch<float> s(n);" + LAUNCH.replace("x.data", "s.data"),
            "out-of-bounds",
            "twice.cu:4",
        ),
        (BODY, LAUNCH.replace("x.data()", "nullptr"), "out-of-bounds", "null pointer"),
        (BODY, "cudaMemset(y.data(), 0, 8 * n);" + LAUNCH, "out-of-bounds", "fill at"),
        (
            f"if (i) __syncthreads(); else {{\n__syncthreads(); }} {BODY}",
            LAUNCH,
            "barrier",
            "other",
        ),
        (f"__shared__ float s[13000]; s[i % 64] = 0; {BODY}", LAUNCH, "launch", "52000"),
        ("while (*(volatile float*)x == x[0]) {}", LAUNCH, "hang", "still running"),
    ],
)
def test_rarer_faults_are_named(twice, body, launch, kind, text):
    [failure] = ol.check(ol.load(twice(body, launch)), devices="cudasim").failures
    assert failure.kind == kind and text in failure.message, failure


@pytest.mark.exhaustive
def test_a_launch_beyond_the_limits_is_not_blamed_on_negative_indices(twice):
    source = Path(twice(launch=LAUNCH.replace("(n + 63) / 64, 64", "1, n + 1")))
    source.write_text(source.read_text().replace("float", "int").replace("f32", "i32"))
    [failure] = ol.check(ol.load(source), devices="cudasim").failures
    assert failure.kind == "launch" and "ol.indices" not in failure.message, failure


@pytest.mark.skipif(not cuda.missing(), reason="there is a GPU")
def test_without_a_gpu_both_the_cpu_and_the_simulator_are_checked(cuda_corpus, no_nvcc, command):
    status, report = command(str(cuda_corpus.right("scale")), "--no-sanitizers")
    assert (status, report["passed"]) == (0, True)
    passed = {x["variant"] for x in report["coverage"] if x["passed"]}
    assert {"default@baseline", "default@cudasim"} <= passed
    assert "simulator" in str(report["notes"]) and "no nvcc" in str(report["notes"])


@needs_nvcc_alone
def test_a_kernel_that_reaches_a_host_function_fails_by_nvcc(twice, command):
    helpers = """
float on_host(float x) { return 2 * x; }
template <class T> __host__ __device__ T anywhere(T x) { return on_host(x); }
"""
    status, report = command(twice("if (i < n) y[i] = anywhere(x[i]);", helpers=helpers))
    [failure] = report["failures"]
    assert (status, failure["kind"]) == (1, "build") and "on_host" in failure["message"]


@pytest.mark.exhaustive
@needs_nvcc_alone
def test_nvcc_tells_a_file_beyond_the_subset_from_a_wrong_one(twice, command):
    status, report = command(twice(launch=CHEVRONS))
    assert (status, report["passed"], report["failures"]) == (2, False, [])
    assert "<<<" in report["skipped"][0]
    status, report = command(twice("typo;", CHEVRONS))
    assert status == 2 and "typo" in report["error"]


def test_without_nvcc_the_source_tells_them_apart(twice, no_nvcc, command):
    status, report = command(twice(launch=CHEVRONS))
    assert (status, report["passed"], report["failures"]) == (2, False, [])
    assert "<<<" in report["skipped"][0]
    status, report = command(twice("typo;  // not <<<"))
    assert status == 2 and "typo" in report["error"]


def test_a_skipped_cuda_form_keeps_a_right_cpu_op_from_passing(cuda_corpus, no_nvcc):
    source = cuda_corpus.right("scale")
    beside = source.with_suffix(".cu")
    beside.write_text(f"#include <cub/cub.cuh>\n{beside.read_text()}")
    library = ol.load(source)
    report = ol.check(library, budget=0.1, sanitizers=False)
    assert not report.passed and not report.failures and "SKIPPED" in str(report)
    assert ol.check(library, budget=0.1, sanitizers=False, devices="cpu").passed
    with pytest.raises(ValueError, match="devices is 'gpu'; scale has cpu, cudasim, cuda"):
        ol.check(library, devices="gpu")


def test_with_a_card_the_values_are_checked_on_it(twice, tmp_path_factory):
    words = [sys.executable, "-m", "oarlock.cli", "check", "--json", "--budget=0.1"]
    fake_card = runpy.run_path(str(Path(__file__).parents[2] / "op_registry" / "fake_card.py"))
    machine = fake_card["environment"](tmp_path_factory.mktemp("card"))
    source = twice("if (i < n) y[i] = i == 65 ? 0 : 2 * x[i];")
    done = subprocess.run([*words, "--device=cuda", source], env=machine, capture_output=True)
    [failure] = json.loads(done.stdout)["failures"]
    assert (failure["variant"], failure["kind"]) == ("default@cuda", "value")
    assert "y[65]" in failure["message"]
    twice()
    assert subprocess.run([sys.executable, failure["repro"]], env=machine).returncode == 0
