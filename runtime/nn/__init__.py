"""Layers, optimisers and checkpoints: enough to train a network of ops, or to fine-tune one."""

from oarlock.runtime.nn.checkpoints import load_checkpoint, save_checkpoint
from oarlock.runtime.nn.imported import Imported
from oarlock.runtime.nn.layers import (
    AdaptiveAvgPool2d,
    AvgPool2d,
    BatchNorm,
    Conv2d,
    Dropout,
    Flatten,
    LayerNorm,
    Linear,
    MaxPool2d,
    Sequential,
)
from oarlock.runtime.nn.module import Module
from oarlock.runtime.nn.optimizers import SGD, Adam
from oarlock.runtime.nn.stepping import value_and_grad

__all__ = [
    "SGD",
    "Adam",
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BatchNorm",
    "Conv2d",
    "Dropout",
    "Flatten",
    "Imported",
    "LayerNorm",
    "Linear",
    "MaxPool2d",
    "Module",
    "Sequential",
    "load_checkpoint",
    "save_checkpoint",
    "value_and_grad",
]
