"""The references of the CUDA corpus. A copy of this file goes beside each op."""

import numpy as np

import oarlock as ol


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def matmul(a, b):
    return a @ b


def total(x):
    return x.sum()


@ol.reference(ids=ol.indices("bins"))
def histogram(ids, like):
    return np.bincount(ids, minlength=like.size)


def cumsum(x):
    return x.cumsum(axis=1)


def scale(x, factor):
    return x * factor
