"""References for training.cc."""

import numpy as np

import oarlock as ol
from oarlock.builtin_ops.ref_types import Array
from oarlock.builtin_ops.softmax_ref import log_softmax


@ol.reference(labels=ol.indices("c"))
def cross_entropy(logits: Array, labels: Array) -> Array:
    chosen = np.take_along_axis(log_softmax(logits), labels[..., None].astype(np.int64), -1)
    return np.asarray(-np.mean(chosen))


def _mix(x: Array) -> Array:
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return np.asarray(x ^ x >> 16)


def dropout(x: Array, seed: Array, rate: float = 0.5) -> Array:
    halves = np.array([int(seed) % 2**32, int(seed) % 2**64 >> 32], np.uint32)
    low = _mix(halves[:1] + np.uint32(0x9E3779B9))
    high = _mix(halves[1:] ^ low)
    draws = _mix(_mix(np.arange(x.size, dtype=np.uint32) + low) ^ high).reshape(x.shape)
    return np.asarray(x * (draws >= int(rate * 2**32)) / (1 - rate))


def batch_norm_train(
    x: Array, weight: Array, bias: Array, eps: float = 1e-5
) -> tuple[Array, Array, Array]:
    batch = tuple(range(x.ndim - 1))
    mean, variance = x.mean(batch), x.var(batch)
    return (x - mean) / np.sqrt(variance + eps) * weight + bias, mean, variance
