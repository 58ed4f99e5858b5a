"""Correct ops whose formula is not their reference's, as Python ops that compute in their dtype.

They need no build, so they are the cheap way to try the tolerance on another kind of numerics.
"""

import math

import numpy as np
import pytest

import oarlock as ol

OPS = {}


def op(schema, reference, grad=None):
    """In the schema, F stands for each of f32 and f64."""

    def register(kernel):
        OPS[kernel.__name__] = (f"{kernel.__name__}{schema}", kernel, reference, grad)

    return register


def total(x):
    """A serial sum along the last axis."""
    return np.cumsum(x, -1)[..., -1] if x.shape[-1] else x.sum(-1)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@op(
    "(x: F[m, n]) -> (y: F[m, n]) where n >= 1",
    lambda x: (s := x - x.max(1, keepdims=True)) - np.log(np.exp(s).sum(1, keepdims=True)),
    lambda y, grad_y: grad_y - np.exp(y) * total(grad_y)[:, None],
)
def log_softmax(x):
    top = x.max(1)
    return x - (top + np.log(total(np.exp(x - top[:, None]))))[:, None]


def cosine_grad(a, b, grad_y, eps):
    p, q, dot = total(a * a) + eps, total(b * b) + eps, total(a * b)
    scale = (grad_y / (np.sqrt(p) * np.sqrt(q)))[:, None]
    return scale * (b - a * (dot / p)[:, None]), scale * (a - b * (dot / q)[:, None])


@op(
    "(a: F[m, n], b: F[m, n], eps: float = 1e-8) -> (y: F[m]) where eps > 0",
    lambda a, b, eps: (a * b).sum(1) / np.sqrt(((a * a).sum(1) + eps) * ((b * b).sum(1) + eps)),
    cosine_grad,
)
def cosine(a, b, eps):
    return total(a * b) * (1 / np.sqrt(total(a * a) + eps)) * (1 / np.sqrt(total(b * b) + eps))


@op(
    "(a: F[n], b: F[n], t: float = 0.3) -> (y: F[n]) where 0 < t < 1",
    lambda a, b, t: (1 - t) * a + t * b,
    lambda grad_y, t: (grad_y - t * grad_y, t * grad_y),
)
def lerp(a, b, t):
    return a + t * (b - a)


def huber_grad(a, b, grad_y, delta):
    slope = np.clip(a - b, -delta, delta) * (grad_y / len(a))
    return slope, -slope


@op(
    "(a: F[n], b: F[n], delta: float = 1.0) -> (y: F[]) where n >= 1, delta > 0",
    lambda a, b, delta: np.where(
        (d := abs(a - b)) < delta, d * d / 2, delta * (d - delta / 2)
    ).mean(),
    huber_grad,
)
def huber(a, b, delta):
    near = np.minimum(abs(a - b), delta)
    return total(near * (abs(a - b) - near / 2)) * (1 / len(a))


@op(
    "(x: F[m, c], mean: F[c], var: F[c], gain: F[c], eps: float = 1e-5) -> (y: F[m, c])"
    " where eps > 0",
    lambda x, mean, var, gain, eps: (x - mean) / np.sqrt(var + eps) * gain,
)
def batch_norm(x, mean, var, gain, eps):
    scale = gain / np.sqrt(var + eps)
    return (x - mean) * scale


def adam_reference(w, m, v, g, step, rate, beta):
    m[...] = 0.9 * m + 0.1 * g
    v[...] = beta * v + (1 - beta) * g**2
    w -= rate * (m / (1 - 0.9**step)) / (np.sqrt(v / (1 - beta**step)) + 1e-8)


@op(
    "(w: mut F[n], m: mut F[n], v: mut F[n], g: F[n], step: int, rate: float = 0.001,"
    " beta: float = 0.999) -> () where step >= 1, 0 <= beta < 1",
    adam_reference,
)
def adam(w, m, v, g, step, rate, beta):
    beta = w.dtype.type(beta)
    m[...] = 0.9 * m + 0.1 * g
    v[...] = beta * v + (1 - beta) * g * g
    w -= rate / (1 - 0.9**step) * m / (np.sqrt(v) / np.sqrt(1 - beta**step) + 1e-8)


@op("(x: F[n]) -> (y: F[]) where n <= 300", lambda x: x.astype(np.longdouble).sum())
def kahan(x):
    result = lost = x.dtype.type(0)
    for value in x:
        term = value - lost
        lost = ((result + term) - result) - term
        result += term
    return result


@op(
    "(x: F[n]) -> (y: F[n])",
    lambda x: x * np.tanh(np.logaddexp(0, x)),
    lambda x, grad_y: grad_y * ((t := np.tanh(np.log1p(np.exp(x)))) + x * (1 - t * t) * sigmoid(x)),
)
def mish(x):
    return x * np.tanh(np.log(1 + np.exp(x)))


@op(
    "(x: F[n], target: F[n]) -> (y: F[n])",
    lambda x, target: np.logaddexp(0, x) - x * target,
    lambda x, target, grad_y: (grad_y * (sigmoid(x) - target), -grad_y * x),
)
def bce(x, target):
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x))) - x * target


@op(
    "(x: F[n], threshold: float = 0.5) -> (y: F[n]) where threshold >= 0",
    lambda x, threshold: np.where(abs(x) <= threshold, 0, x),
    lambda x, grad_y, threshold: grad_y * (abs(x) > threshold),
)
def hard_shrink(x, threshold):
    return np.where(abs(x) <= threshold, 0, x)


@op(
    "(x: F[n], scale: float = 0.05) -> (y: F[n]) where scale > 0",
    lambda x, scale: np.clip(np.rint(np.float64(x) / scale), -128, 127) * scale,
)
def fake_quantize(x, scale):
    return np.clip(np.rint(x * (1 / scale)), -128, 127) * scale


def histogram_reference(x, bins, low, high):
    x = np.float64(x[(x >= low) & (x < high)])
    return np.bincount(
        np.minimum((x - low) / (high - low) * bins, bins - 1).astype(int), None, bins
    )


@op(
    "(x: F[n], bins: int, low: float = -1.0, high: float = 2.0) -> (counts: i64[bins])"
    " where bins >= 1, low < high",
    histogram_reference,
)
def histogram(x, bins, low, high):
    x = x[(x >= low) & (x < high)]
    return np.bincount(
        np.minimum((x - low) * (bins / (high - low)), bins - 1).astype(int), None, bins
    )


@op(
    "(x: F[m, d], centers: F[k, d]) -> (nearest: i64[m]) where k >= 1",
    lambda x, centers: np.linalg.norm(x[:, None] - centers, axis=2).argmin(1),
)
def nearest(x, centers):
    return total(((x[:, None] - centers) ** 2)[..., ::-1]).argmin(1)


def decayed(x, decay):
    y = np.zeros(x.shape, np.float64)
    for t in range(len(x)):
        y[t] = x[t] + (decay * y[t - 1] if t else 0)
    return y


@op(
    "(x: F[t, n], decay: float = 0.9) -> (y: F[t, n]) where t <= 200",
    decayed,
    lambda grad_y, decay: decayed(grad_y[::-1], decay)[::-1],
)
def scan(x, decay):
    y = x.copy()
    for t in range(1, len(x)):
        y[t] += decay * y[t - 1]
    return y


@op(
    "(x: F[n], c: F[k]) -> (y: F[n]) where 1 <= k <= 5",
    lambda x, c: (c * np.float64(x)[:, None] ** np.arange(len(c))).sum(1),
)
def horner(x, c):
    y = np.full_like(x, c[-1])
    for coefficient in c[-2::-1]:
        y = y * x + coefficient
    return y


@op(
    "(x: F[m, n]) -> (y: F[m]) where n >= 2",
    lambda x: np.sqrt(np.float64(x).var(1, ddof=1) + 1e-6),
    lambda x, y, grad_y: (
        (x - (total(x) / x.shape[1])[:, None]) * (grad_y / y / (x.shape[1] - 1))[:, None]
    ),
)
def deviation(x):
    centered = x - (total(x) * (1 / x.shape[1]))[:, None]
    return np.sqrt(total(centered * centered) / (x.shape[1] - 1) + 1e-6)


@op(
    "(table: F[v], at: F[n]) -> (y: F[n]) where v >= 2",
    lambda table, at: np.interp(at, np.arange(len(table)), table),
)
def interpolate(table, at):
    at = np.clip(at, 0, len(table) - 1)
    left = np.minimum(np.nan_to_num(at).astype(int), len(table) - 2)
    share = at - left.astype(at.dtype)
    mixed = table[left] * (1 - share) + table[left + 1] * share
    return np.where(share == 0, table[left], np.where(share == 1, table[left + 1], mixed))


@op(
    "(x: F[n]) -> (y: F[n])",
    lambda x: np.array([math.tanh(v) for v in x]),
    lambda y, grad_y: grad_y * (1 - y * y),
)
def tanh(x):
    e = np.expm1(-2 * abs(x))
    return np.copysign(e / (e + 2), x)


@op(
    "(x: i32[n], scale: float = 0.01) -> (q: i8[n]) where scale > 0",
    lambda x, scale: np.clip(np.rint(x * scale), -128, 127),
)
def requantize(x, scale):
    return np.clip(np.rint(np.float32(x) * np.float32(scale)), -128, 127).astype(np.int8)


@op("(x: i64[n]) -> (y: F[]) where n >= 1", lambda x: sum(map(int, x)) / len(x))
def integer_mean(x):
    return total(np.float64(x)) / len(x)


@op("(x: F[n]) -> (y: F[<=n])", lambda x: np.unique(x))
def unique(x):
    return np.unique(x[::-1])


def quietly(function):
    return function and np.errstate(all="ignore")(function)


def check(name, dtype, **options):
    schema, kernel, reference, grad = OPS[name]
    defined = ol.define(schema.replace("F[", f"{dtype}["), quietly(kernel), grad=quietly(grad))
    report = ol.check(defined, reference, sanitizers=False, **options)
    assert report.passed, report


@pytest.mark.parametrize("name", OPS)
def test_another_formula_passes(name):
    check(name, "f32", budget=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["f32", "f64"])
@pytest.mark.parametrize("name", OPS)
def test_another_formula_passes_at_three_seeds(name, dtype):
    for seed in range(3):
        check(name, dtype, seed=seed)
