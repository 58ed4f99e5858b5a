"""The usual layers. Images are channels-last, and first values are drawn as PyTorch draws them.

`rng` is a seed or a `numpy.random.Generator`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from oarlock.builtin_ops.namespace import ops
from oarlock.runtime.ir.graph import Array
from oarlock.runtime.nn.module import Module
from oarlock.runtime.tracing.traced import Traced

Random: TypeAlias = np.random.Generator | int | None
Pair: TypeAlias = int | Sequence[int]


class Sequential(Module):
    """Layers, ops or functions, each called on the result of the one before it."""

    def __init__(self, *layers: Callable[[Any], Any] | Module) -> None:
        self.layers: list[Any] = [*layers]
        for index, layer in enumerate(layers):
            if isinstance(layer, type) or not callable(layer):
                raise TypeError(f"Sequential: layer {index} is {layer!r}, expected one to call")

    def __call__(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, index: int | slice) -> Any:
        """A slice is a Sequential of the same layers."""
        return Sequential(*self.layers[index]) if isinstance(index, slice) else self.layers[index]


class Linear(Module):
    """`x @ weight + bias`, with `weight[inputs, outputs]`."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = True, rng: Random = None) -> None:
        _require_sizes(self, inputs=inputs, outputs=outputs)
        self.weight, self.bias = _drawn((inputs, outputs), bias, rng)

    def __call__(self, x: Any) -> Any:
        return ops.matmul(x, self.weight, self.bias)


class Conv2d(Module):
    """Of `x[n, height, width, inputs]`, with `weight[*kernel_size, inputs // groups, outputs]`."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        *,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        rng: Random = None,
    ) -> None:
        height, width = np.broadcast_to(kernel_size, 2).tolist()
        _require_sizes(
            self, inputs=inputs, outputs=outputs, groups=groups, kernel_size=min(height, width)
        )
        if inputs % groups or outputs % groups:
            raise ValueError(f"Conv2d: {groups} groups don't divide both {inputs} and {outputs}")
        self.weight, self.bias = _drawn((height, width, inputs // groups, outputs), bias, rng)
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups

    def __call__(self, x: Any) -> Any:
        window = {"strides": self.stride, "pads": self.padding, "dilations": self.dilation}
        return ops.conv(x, self.weight, self.bias, groups=self.groups, **window)


class BatchNorm(Module):
    """Over the last axis. In training, the running statistics move by `momentum` to the batch's."""

    buffers = ("running_mean", "running_variance")

    def __init__(self, channels: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        _require_sizes(self, channels=channels)
        self.weight, self.bias = np.ones(channels, np.float32), np.zeros(channels, np.float32)
        self.running_mean, self.running_variance = self.bias.copy(), self.weight.copy()
        self.eps, self.momentum = eps, float(momentum)

    def __call__(self, x: Any) -> Any:
        if not self.training:
            statistics = self.running_mean, self.running_variance
            return ops.batch_norm(x, self.weight, self.bias, *statistics, self.eps)
        _require_step(self, x, self.running_mean)
        count = math.prod(x.shape[:-1])
        if count < 2:
            raise ValueError(f"BatchNorm: x has shape {x.shape}, too few values to train on")
        y, mean, variance = ops.batch_norm_train(x, self.weight, self.bias, self.eps)
        kept, unbiased = 1 - self.momentum, self.momentum * count / (count - 1)
        self.running_mean = self.running_mean * kept + mean * self.momentum
        self.running_variance = self.running_variance * kept + variance * unbiased
        return y


class LayerNorm(Module):
    """Over the last axis."""

    def __init__(self, size: int, eps: float = 1e-5) -> None:
        _require_sizes(self, size=size)
        self.weight, self.bias = np.ones(size, np.float32), np.zeros(size, np.float32)
        self.eps = eps

    def __call__(self, x: Any) -> Any:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)


class _Pool2d(Module):
    def __init__(self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> None:
        self.kernel_size, self.padding = kernel_size, padding
        self.stride = kernel_size if stride is None else stride


class MaxPool2d(_Pool2d):
    """The stride is the kernel's size unless it is given."""

    def __call__(self, x: Any) -> Any:
        return ops.max_pool(x, self.kernel_size, self.stride, self.padding)


class AvgPool2d(_Pool2d):
    """The stride is the kernel's size unless it is given. Padding counts as zeros."""

    def __call__(self, x: Any) -> Any:
        window = self.kernel_size, self.stride, self.padding
        return ops.average_pool(x, *window, count_include_pad=True)


class AdaptiveAvgPool2d(Module):
    """Averages any image down to this size."""

    def __init__(self, size: Pair = 1) -> None:
        self.size = size

    def __call__(self, x: Any) -> Any:
        return ops.adaptive_average_pool(x, self.size)


class Flatten(Module):
    """Merges all axes but the first."""

    def __call__(self, x: Any) -> Any:
        return ops.flatten(x, 1)


class Dropout(Module):
    """Its seed is a buffer that counts up, so a checkpoint brings back the same sequence."""

    buffers = ("seed",)

    def __init__(self, rate: float = 0.5, *, rng: Random = None) -> None:
        if not 0 <= rate < 1:
            raise ValueError(f"Dropout: rate is {rate}, expected at least 0 and under 1")
        self.rate = rate
        self.seed: Any = np.array(np.random.default_rng(rng).integers(2**62))

    def __call__(self, x: Any) -> Any:
        if not self.training or not self.rate:
            return x
        _require_step(self, x, self.seed)
        self.seed = self.seed + 1
        return ops.dropout(x, self.seed, self.rate)


def _drawn(shape: tuple[int, ...], bias: bool, rng: Random) -> tuple[Array, Array | None]:
    """A weight and a bias, uniform within 1 / sqrt(terms in an output)."""
    generator, bound = np.random.default_rng(rng), math.prod(shape[:-1]) ** -0.5
    weight = generator.uniform(-bound, bound, shape).astype(np.float32)
    return weight, generator.uniform(-bound, bound, shape[-1]).astype(np.float32) if bias else None


def _require_step(layer: Module, x: Any, buffer: Any) -> None:
    """Any other trace would freeze one step's randomness, or leave a traced value in the layer."""
    if isinstance(x, Traced) and not isinstance(buffer, Traced):
        raise ValueError(
            f"{type(layer).__name__} is in training mode, which only nn.value_and_grad of its "
            "model can trace: call model.eval() first"
        )


def _require_sizes(layer: Module, **sizes: Any) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 1:
            kind = type(layer).__name__
            raise ValueError(f"{kind}: {name} is {size!r}, expected an int of at least 1")
