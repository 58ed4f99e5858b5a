import subprocess
import sys

import numpy as np
import pytest

import oarlock as ol
from oarlock.op_registry import _native, introspection


def run(script):
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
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
