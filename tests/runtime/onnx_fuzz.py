"""Loads and runs garbled copies of a model: `python onnx_fuzz.py FOLDER COUNT`.

It prints how many of them loaded. After a failure, FOLDER/garbled.onnx is the file at fault.
"""

import contextlib
import random
import resource
import signal
import sys
from pathlib import Path

import numpy as np
from onnx_models import normal, parse

import oarlock as ol
from oarlock import runtime as rt

SPARE_BYTES = 2 << 30
SECONDS_EACH = 120  # A garbled operator may be one whose family has yet to be built.

NODES = """
    c = Conv<pads=[1, 1, 1, 1], strides=[1, 1], group=1, kernel_shape=[3, 3]>(x, w, b)
    n = BatchNormalization<epsilon=0.1>(c, b, b, b, v)
    p, i = MaxPool<kernel_shape=[2, 2], auto_pad="SAME_UPPER">(n)
    k = Constant<value=float[4] {1, 1, 2, 2}>()
    r = Resize<mode="linear">(p, "", k)
    u = ConvTranspose<output_padding=[0, 0]>(r, w)
    g, h = Split<axis=1, num_outputs=2>(u)
    a = Concat<axis=0>(two, last)
    m = ReduceMean<keepdims=1>(g, a)
    s = Shape<start=0, end=1>(h)
    to = Concat<axis=0>(s, last)
    f = Reshape(m, to)
    l = Slice(f, two, last, last)
    z = ConstantOfShape<value=float[1] {1}>(two)
    e = Gemm<transB=1, alpha=0.5>(l, l, z)
    y = LayerNormalization<axis=-1>(e, z)
    j = Cast<to=1>(i)
"""


def garbled(data, weight_at, weight_size, rng):
    """A few bytes changed, dropped or repeated, anywhere but among the weight's numbers."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at = rng.randrange(len(data) - weight_size)
        at += weight_size * (at >= weight_at)
        byte = rng.choice([0, 1, 2, 127, 255, rng.randrange(256), data[at] ^ 1 << rng.randrange(8)])
        data[at : at + 1] = rng.choices([[byte], [], [byte, data[at]]], [18, 1, 1])[0]
    return data


def main(folder, count):
    w, path = normal(16, 8, 3, 3), Path(folder, "garbled.onnx")
    weights = {"w": w, "b": normal(16), "v": np.ones(16, np.float32)}
    weights.update(two=np.int64([2]), last=np.int64([-1]))
    data = parse(f"(float[n, 8, 4, 4] x) => (y, j) {{{NODES}}}", 18, **weights).SerializeToString()
    feeds = {"x": normal(2, 8, 4, 4)}
    path.write_bytes(data)
    rt.Predictor(path).run(feeds)

    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES, used + SPARE_BYTES))
    loaded, rng = 0, random.Random(0)
    for _ in range(count):
        signal.alarm(SECONDS_EACH)
        path.write_bytes(garbled(data, data.index(w.tobytes()), w.nbytes, rng))
        try:
            graph = rt.load(path)
        except rt.ModelError as error:
            assert str(path) in str(error), error
            continue
        loaded += 1
        with contextlib.suppress(rt.ModelError):
            predictor = rt.Predictor(graph, threads=1)
            # The feeds may no longer suit it.
            with contextlib.suppress(ol.Error, MemoryError, TypeError, ValueError):
                predictor.run(feeds)
    print(loaded)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
