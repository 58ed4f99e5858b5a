"""What `make demo` runs: it builds an op, checks it, times it beside numpy, and tunes another."""

import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
from custom_op.rms_norm_ref import rms_norm

import oarlock as ol

HERE = Path(__file__).parent
RANDOM = np.random.default_rng(0)


def milliseconds(function: Callable[..., object], *arguments: object) -> float:
    return 1e3 * min(timeit.repeat(lambda: function(*arguments), number=1, repeat=15))


def main() -> int:
    print("1. Load examples/custom_op/rms_norm.cc", flush=True)
    start = time.perf_counter()
    library = ol.load(HERE / "custom_op" / "rms_norm.cc")
    print(f"{library} in {time.perf_counter() - start:.2f} s")

    print("\n2. Check values, gradient, memory and races on every CPU variant", flush=True)
    report = ol.check(library, devices="cpu")
    print(report)
    if not report.passed:
        return 1

    print(f"\n3. Time it on 4096 x 512 floats, on {ol.get_num_threads()} threads")
    x, weight = RANDOM.standard_normal((4096, 512), np.float32), RANDOM.random(512, np.float32)
    peer = milliseconds(rms_norm, x, weight)
    print(f"{'numpy':<18}{peer:6.2f} ms")
    for variant in (label for label in library.rms_norm.variants if "@cuda" not in label):
        ours = milliseconds(library.rms_norm.using(variant), x, weight)
        print(f"{variant:<18}{ours:6.2f} ms  {peer / ours:4.1f} times numpy's speed")

    print("\n4. Tune examples/tiled_matmul for 384 x 384 matrices", flush=True)
    tiles = {"ROWS": [4, 6], "VECTORS": [2, 3]}
    matmul = ol.load(HERE / "tiled_matmul" / "tiled_matmul.cc", knobs=tiles).matmul
    a, b = RANDOM.standard_normal((2, 384, 384), np.float32)
    print(ol.tune(matmul, a, b, budget=3))
    print(f"\nSuch calls now run {matmul.explain(a, b).variant}, in any process.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
