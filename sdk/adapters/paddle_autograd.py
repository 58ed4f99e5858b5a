"""A node of Paddle's autograd graph whose backward pass is a Python function.

A `PyLayer` cannot serve: Paddle drops its context in the first backward pass, and crashes in the
next. So the node is made of Paddle's own, which pass scalar tokens, while hooks on them carry the
gradients past:

    input -> tap -+                 +- port -> output
                  +- hub -> square -+
    input -> tap -+                 +- port -> output
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import paddle

Backward: TypeAlias = Callable[[list[Any]], Sequence[Any]]
"""From each output's gradient, or None if the loss doesn't depend on it, to each input's."""

_zeros: dict[tuple[Any, str, int], Any] = {}


def link(inputs: Sequence[Any], outputs: Sequence[Any], backward: Backward) -> list[Any]:
    """Views of the outputs, whose gradients flow to the inputs by `backward`."""
    one = np.ones(())
    node = _Node(backward, len(outputs), weakref.ref(one))
    taps = [
        _hooked(_view(x), _zero(x), functools.partial(node.give, index))
        for index, x in enumerate(inputs)
    ]
    total = paddle.add_n([paddle.cast(tap, paddle.float64) for tap in taps])
    square = _hooked(total, paddle.from_dlpack(one), node.run).square()
    return [
        _view(_hooked(paddle.cast(square, y.dtype), y, functools.partial(node.take, index)))
        for index, y in enumerate(outputs)
    ]


def hollow(tensor: Any) -> Any:
    """A tensor whose gradient flows to this one, but which holds none of its memory."""
    shell = _view(tensor)
    shell.data = _zero(tensor, tensor.ndim)
    return shell


class Saved:
    """Tensors kept for a backward pass as Paddle's own ops keep theirs.

    That is through `saved_tensors_hooks`, by which `recompute` drops them and computes them again.
    """

    def __init__(self, tensors: Sequence[Any]) -> None:
        # `recompute` gives a tensor back without its strides.
        dense = [x if x.is_contiguous() else paddle.assign(x) for x in tensors]
        self._versions = [(weakref.ref(x), x.inplace_version) for x in dense]
        contexts: list[Any] = []
        _Keeper.apply(dense, contexts.append)
        [self._context] = contexts

    def unpack(self) -> list[Any | None]:
        """The tensors, with None for one that has since been changed in place."""
        pairs = zip(self._context.saved_tensor(), self._versions, strict=True)
        return [
            None if x.inplace_version != version and x is original() else x
            for x, (original, version) in pairs
        ]


class _Keeper(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Only a layer's context calls the hooks. This layer is in no graph, so no pass drops it."""

    @staticmethod
    def forward(context: Any, tensors: list[Any], take: Callable[[Any], None]) -> Any:
        context.save_for_backward(*tensors)
        take(context)
        return tensors[0].detach()  # A layer must have an output.


def _zero(like: Any, rank: int = 0) -> Any:
    """Data that stands in for a tensor's. Nothing writes to it, so all calls share it."""
    key = like.dtype, str(like.place), rank
    if key not in _zeros:
        _zeros[key] = paddle.full([1] * rank, 0, like.dtype, device=like.place)
    return _zeros[key]


def _view(tensor: Any) -> Any:
    """`reshape` would return the tensor itself, and `view` refuses an empty one."""
    return paddle.transpose(tensor, [*range(tensor.ndim)])


def _hooked(tensor: Any, data: Any, hook: Callable[[Any], Any]) -> Any:
    """The tensor keeps its place in the graph, with other data and a hook on its gradient."""
    tensor.data = data
    tensor.register_hook(hook)
    return tensor


class _Node:
    """What the hooks share. In a pass, Paddle calls `take`, then `run`, then `give`."""

    def __init__(self, backward: Backward, output_count: int, hub_data: Callable[[], Any]) -> None:
        self._backward: Backward | None = backward
        self._output_count = output_count
        self._hub_data = hub_data
        """A weak reference to what `square` saves, which Paddle frees unless `retain_graph`."""
        self._was_saved = False
        self._upstream: dict[int, Any] = {}
        self._downstream: dict[int, Any] = {}

    def take(self, index: int, grad: Any) -> Any:
        self._was_saved = self._hub_data() is not None  # `saved_tensors_hooks` may save a copy.
        self._upstream.pop(index, None)
        self._upstream[index] = grad
        return paddle.full([], 1, grad.dtype, device=grad.place)  # A hook must keep these two.

    def run(self, token: Any) -> None:
        # The token is twice the number of ports in this pass. Earlier ones are of a failed pass.
        arrived = dict([*self._upstream.items()][-round(token.item() / 2) :])
        backward, self._upstream = self._backward, {}
        assert backward, "Paddle refuses to pass through a square that it has freed"
        if self._was_saved and self._hub_data() is None:
            self._backward = None  # It holds the tensors that the gradient needs.
        with paddle.set_grad_enabled(token.grad_fn is not None):  # That is, with `create_graph`.
            grads = backward([arrived.get(index) for index in range(self._output_count)])
        self._downstream = dict(enumerate(grads))

    def give(self, index: int, _: Any) -> Any:
        return self._downstream.pop(index)
