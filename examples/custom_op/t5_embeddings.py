"""Runs the example op on real tensors: T5-small's embedding table, through its first RMSNorm.

It needs `pip install huggingface_hub safetensors`, and downloads 242 MB the first time.
"""

from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from rms_norm_ref import rms_norm
from safetensors import safe_open

import oarlock as ol


def t5_tensors() -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The embedding table, and the weight of the encoder's first norm."""
    path = hf_hub_download("google-t5/t5-small", "model.safetensors")
    with safe_open(path, framework="numpy") as model:
        return (
            model.get_tensor("shared.weight"),
            model.get_tensor("encoder.block.0.layer.0.layer_norm.weight"),
        )


def main() -> None:
    op = ol.load(Path(__file__).with_name("rms_norm.cc")).rms_norm
    table, weight = t5_tensors()
    y = op(table, weight)
    exact = rms_norm(table.astype(np.float64), weight.astype(np.float64))
    np.testing.assert_allclose(y, exact, rtol=1e-6)
    ran = op.explain(table, weight)
    print(f"{table.shape} {table.dtype} on {ran.variant} and {ran.threads} threads")
    print(f"agrees with numpy in float64; the largest difference is {abs(y - exact).max():.1e}")


if __name__ == "__main__":
    main()
