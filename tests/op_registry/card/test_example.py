"""The example's CUDA form against its CPU form, at the widths where its kernels change course."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.op_registry import cuda

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("shape", [(0, 8), (5, 1), (9, 64), (3, 513), (3, 4096), (201, 8200)])
def test_the_example_and_its_gradient_agree_with_the_cpu(repo, shape):
    op = ol.load(repo / "examples/custom_op/rms_norm.cu").rms_norm
    rng = np.random.default_rng(0)
    x, weight, upstream = (rng.normal(size=s).astype("f4") for s in (shape, shape[1:], shape))
    placed = [cuda.to_device(each) for each in (x, weight, upstream)]
    found = op(*placed[:2]), *op.grad(*placed)
    for ours, expected in zip(found, (op(x, weight), *op.grad(x, weight, upstream)), strict=True):
        np.testing.assert_allclose(ours.numpy(), expected, rtol=1e-4, atol=1e-4)
