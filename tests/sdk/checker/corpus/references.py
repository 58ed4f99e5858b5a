"""The references of the corpus, in the many styles in which people write them."""

import math

import numpy as np
from hypothesis import strategies as st

import oarlock as ol


def rms_norm(x, weight, eps=1e-6):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * weight


def layer_norm(x, weight, bias=None, eps=1e-5):
    y = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + eps) * weight
    return y if bias is None else y + bias


def softmax(x, temperature=1.0):
    e = np.exp((x - x.max(-1, keepdims=True)) / temperature)
    return e / e.sum(-1, keepdims=True)


def gelu(x, form="erf"):
    x = x.astype(np.float64)
    if form == "tanh":
        return x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2


def matmul(a, b):
    return a @ b


def row_sum(x):
    return x.sum(-1)


def row_max(x):
    return x.max(1), x.argmax(1)


@ol.reference(ids=ol.indices("v"))
def embedding(table, ids):
    return table[ids]


def conv1d(x, w, bias=None, stride=1, pad=0):
    x = np.pad(x, ((0, 0), (pad, pad)))
    k = w.shape[2]
    y = np.zeros((len(w), (x.shape[1] - k) // stride + 1))
    for o in range(y.shape[0]):
        for t in range(y.shape[1]):
            y[o, t] = (x[:, t * stride : t * stride + k] * w[o]).sum()
    return y if bias is None else y + bias[:, None]


def quantize(x, scale=0.1, zero=0):
    return np.clip(np.rint(x.astype(np.float64) / scale) + zero, -128, 127).astype(np.int8)


@ol.reference(x=st.floats(-1000, 1000) | st.integers(-8, 8))
def absmax(x):
    scale = np.abs(x).max(1, initial=0) / 127
    return np.rint(x / np.where(scale > 0, scale, 1)[:, None]), scale


def midpoint(a, b):
    sums = a.astype(np.int64) + b
    return sums // 2, sums.sum()


def momentum(w, v, g, rate, decay=0.9, nesterov=False):
    v[...] = decay * v + g
    w -= rate * (g + decay * v if nesterov else v)


def above(x, threshold=0.3):
    return np.flatnonzero(x > threshold)


def attention(q, k, v, causal=True):
    scores = q @ k.T / math.sqrt(q.shape[1])
    if causal:
        scores = np.where(np.tri(len(q), dtype=bool), scores, -np.inf)
    return softmax(scores) @ v


@ol.reference(labels=ol.indices("n"))
def cross_entropy(x, labels):
    return np.logaddexp.reduce(x.astype(np.float64), axis=1) - x[np.arange(len(x)), labels]


def divide(a, b):
    return a / b


@st.composite
def parts(draw):
    sizes = st.integers(0, 5) | st.integers(0, 40)
    shape = draw(st.lists(sizes, min_size=1, max_size=3))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    before, after = shape[: axis % len(shape)], shape[axis % len(shape) + 1 :]
    lengths = draw(st.lists(sizes, min_size=1, max_size=4))
    return {"xs": [(*before, length, *after) for length in lengths], "axis": axis}


@ol.reference(inputs=parts())
def concat(xs, axis=0):
    return np.concatenate(xs, axis)


def softplus(x):
    return np.logaddexp(0, x)


def leaky_relu(x, slope=0.01):
    return np.where(x > 0, x, x * slope)


def moments(x, correction=0):
    x = np.asarray(x, np.float64)
    return x.mean(0), x.var(0, ddof=correction)


def median(x):
    return np.median(x)


def rope(x, gain, position):
    angle = position[:, None] * 10000.0 ** (-np.arange(len(gain)) / len(gain))
    turned = (x[:, 0::2] + 1j * x[:, 1::2]) * gain * np.exp(1j * angle)
    return np.stack([turned.real, turned.imag], -1).reshape(x.shape)


def product(x):
    return x.astype(np.float64).prod(1)


def transpose(x):
    return x.T


def picks_the_same_values(got, expected, x):
    return len(set(got)) == len(got) and np.array_equal(x[got], x[expected])


@ol.reference(x=st.integers(-50, 50), compare=picks_the_same_values)
def top_k(x, k):
    return np.argsort(-x, kind="stable")[:k]


@ol.reference(slots=ol.indices("blocks * size", unique=True, padding=-1))
def kv_write(cache, keys, slots):
    real = slots >= 0
    cache[np.divmod(slots[real], cache.shape[1])] = keys[real]


@ol.reference(starts=ol.offsets("nnz"), columns=ol.indices("n"))
def csr_product(starts, columns, values, x):
    y = np.zeros(len(starts) - 1, x.dtype)
    np.add.at(y, np.repeat(np.arange(len(y)), np.diff(starts)), values * x[columns])
    return y


def row_dot(a, b):
    return np.exp((a * b).mean(axis=1))


def halve(x):
    x *= 0.5
    return x


def rotate(z, w, angle):
    return z * w * np.exp(1j * angle), np.abs(z) ** 2


def requantize(x, scale):
    return np.clip(x * scale, -448, 448)


def scramble(x):
    y = (x ^ (x >> 7)) * 40503
    return y, y > x


@ol.reference(atol=1e-4)
def coarse_tanh(x):
    return np.tanh(x)
