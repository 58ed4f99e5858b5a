import numpy as np


def variance(x):
    return x.var(axis=-1)


def largest(x):
    return x.max()


def any_negative(x):
    return (x < 0).any()


def locked_sum(x):
    return x.sum()


def positives(x):
    return x[x > 0]


def transpose(x):
    return x.swapaxes(1, 2)


def filter(x, weight, bias):
    padded = np.pad(x, 1)
    return weight[0] * padded[:-2] + weight[1] * x + weight[2] * padded[2:] + 2 * bias


def rotate(x):
    x[...] = x[:, ::-1] * [-1, 1]


def spread(x):
    x[...] = 32 * x + 496
