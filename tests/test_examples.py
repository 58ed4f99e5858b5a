import re
import subprocess
import sys
from pathlib import Path

import model_zoo
import numpy as np
import pytest

import oarlock as ol
from oarlock.op_registry import _native, introspection


def run(script, *arguments):
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_demo_checks_times_and_tunes(repo):
    printed = run(repo / "examples" / "demo.py")
    for expected in ["rms_norm_grad", "passed", "numpy", "default@baseline", "tuned"]:
        assert expected in printed


def test_rms_norm_agrees_with_numpy_on_t5s_table(repo):
    pytest.importorskip("huggingface_hub")
    printed = run(repo / "examples" / "custom_op" / "t5_embeddings.py")
    ran = f"default@{_native.cpu_targets()[0]} and {ol.get_num_threads()} threads"
    assert f"(32128, 512) float32 on {ran}" in printed


def test_rms_norms_gradient_is_the_same_on_any_number_of_threads(repo):
    op = ol.load(repo / "examples" / "custom_op" / "rms_norm.cc").rms_norm_grad
    x, grad_y = np.random.default_rng(0).standard_normal((2, 999, 301), np.float32)
    arguments = {"x": x, "weight": x[0], "grad_y": grad_y}
    alone, shared = (introspection.run(op, arguments, threads=threads) for threads in (1, 5))
    np.testing.assert_equal(alone, shared)


def train(repo, script, *arguments):
    for module in ("matplotlib", "mlxtend"):
        pytest.importorskip(module)
    return run(repo / "examples" / "training" / script, *arguments)


def test_lenet_learns_digits_through_its_own_op(repo, tmp_path):
    printed = train(repo, "mnist.py", tmp_path)
    trained, quantized = map(float, re.findall(r"reads ([\d.]+)% of the 1000", printed))
    assert trained >= 96 and round(trained - quantized, 1) <= 0.5
    assert (tmp_path / "curves.png").stat().st_size
    assert ol.check(ol.load(repo / "examples/training/swish.cc"), budget=1, sanitizers=False).passed


@pytest.mark.exhaustive
def test_the_mlp_learns_digits_and_goes_on_from_its_checkpoint(repo, tmp_path):
    first, again = (train(repo, "mnist.py", tmp_path, "--network", "mlp") for _ in range(2))
    assert "going on from" in again and again.splitlines()[-1] == first.splitlines()[-1]
    assert float(re.search(r"reads ([\d.]+)%", first)[1]) >= 92


@pytest.mark.exhaustive
def test_resnet_learns_clothes_and_is_exported_for_arm(repo, tmp_path):
    if not Path("/usr/share/datasets/fashion-mnist").exists():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    printed = train(repo, "fine_tune.py", model_zoo.folder("resnet50") / "model.onnx", tmp_path)
    assert float(re.findall(r"accuracy ([\d.]+)%", printed)[-1]) >= 70
    assert (tmp_path / "aarch64-linux-gnu" / "bin" / "oarlock-bench").exists()
