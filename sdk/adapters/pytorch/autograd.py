"""An op's kernel at PyTorch's autograd level, which `torch.func` uses as well."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from oarlock.adapters.pytorch.kernels import DTYPES, Request
from oarlock.adapters.pytorch.overloads import Overloads, library
from oarlock.adapters.shapes import Slot, Values, leaves, refill, split

_CPU = torch._C.DispatchKey.CPU


def kernel(overloads: Overloads, overload: Any, keyset: Any, *args: Any) -> Any:
    """Runs the call below autograd, and records it if anything may ask for a derivative."""
    records = torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
    if not records and forward_ad._current_level < 0:
        return _redispatch(overloads, overload, keyset, args)

    request, target = overloads.request(overload, args), overload
    if records and overloads.saves:
        pairs = zip(overloads.schema.outputs, request.wanted, strict=True)
        request = request._replace(wanted=[output.saved or on for output, on in pairs])
        target, args = overloads.route(request)
    inputs = request.tensors()
    if overloads.mutated:
        _refuse_lost_gradients(overloads, inputs)
    # Outside the node, whose `forward` would turn autograd off for torch.func's other levels too.
    returned = _redispatch(overloads, target, keyset, args)
    outputs = overloads.unpack(target, returned, request)
    call, tensors = (overloads, request, inputs, outputs), [tensor for _, tensor in inputs]
    if torch._C._are_functorch_transforms_active():
        with enable_single_level_autograd_function():
            _Node.apply(call, *tensors)
    else:
        _Node.apply(call, *tensors)
    return returned if target is overload else overloads.pack(overload, outputs)


def _redispatch(overloads: Overloads, overload: Any, keyset: Any, args: Sequence[Any]) -> Any:
    below = keyset & torch._C._after_autograd_keyset
    with torch._C._AutoDispatchBelowAutograd():
        # With no mode, transform or subclass left, the dispatcher would only come back to Python.
        if below.highestPriorityTypeId() == _CPU:
            return overloads.kernels[overload is overloads.general](*args)
        return overload.redispatch(below, *args)


def _refuse_lost_gradients(overloads: Overloads, inputs: list[tuple[str, Any]]) -> None:
    """Autograd doesn't follow what is written to a `mut` input, so the error cannot wait."""
    for name, tensor in inputs:
        has_tangent = forward_ad.unpack_dual(tensor).tangent is not None
        records = tensor.requires_grad and torch.is_grad_enabled()
        if has_tangent or (records and (name in overloads.mutated or not overloads.backward)):
            raise NotImplementedError(
                f"{overloads.op.__name__}: {name} requires grad, but an op has no gradient through "
                "a mut input: call it under torch.no_grad(), or detach the tensor"
            )


class _Node(torch.autograd.function._SingleLevelFunction):  # type: ignore[misc]
    """Records a call that has been made, by marking the very tensors that `forward` returns.

    Like a built-in op's node, it serves one level of torch.func, and the dispatcher does the rest.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Overloads, Request, Any, Values], *_: Any) -> Any:
        overloads, request, inputs, outputs = call
        values = request.arguments | outputs
        for name in overloads.as_ints:  # The gradient op takes a tensor.
            if values[name] is not None:
                values[name] = torch.tensor(values[name], dtype=torch.int64)[
                    (None,) * request.levels
                ]
        kept, saved = split(overloads.gradient.keep(values, request.describe), torch.Tensor)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        results = leaves(outputs, torch.Tensor)
        # Zeros are needed only beside another output's gradient, or in place of a missing one.
        summarise = _names if len(results) == 1 and overloads.gradient.is_complete else _layouts
        ctx.call = overloads, request.levels, kept, summarise(inputs), summarise(results)
        return tuple([tensor for _, tensor in results])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        overloads, levels, kept, inputs, results = ctx.call
        gradient, backward = overloads.gradient, overloads.backward
        names, needs = [name for name, _ in inputs], ctx.needs_input_grad[1:]
        needed = list(itertools.compress(names, needs))
        upstream, checks, reached = [], [], False
        for (name, layout), grad in zip(results, grads, strict=True):
            if grad is None:
                grad = torch.zeros(**layout) if layout and name in gradient.takes else None
            elif not gradient.is_complete and (obstacle := gradient.obstacle(name, needed)):
                checks.append(_forbid(grad, obstacle))
            else:
                reached = True
            if name in gradient.takes:
                upstream.append((name, grad))

        found: Sequence[Any] = [None] * len(names)
        if reached:
            arguments = gradient.arguments(refill(kept, Slot, ctx.saved_tensors), upstream)
            for name in backward.dtypes:
                arguments[name] = DTYPES.get(arguments[name], arguments[name])
            wanted = gradient.wanted(needed)
            request = Request(backward.op, backward.schema, arguments, wanted, levels)
            # The engine sums the gradient of an input that wasn't batched.
            found = gradient.spread(backward.call(request), names, needed)
        for zero in checks:  # A compiler would drop a check on which no result depends.
            found = [
                _add(grad, zero, layout) if on else None
                for grad, on, (_, layout) in zip(found, needs, inputs, strict=True)
            ]
        return None, *found

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError(
            f"{ctx.call[0].op.__name__} has no forward-mode derivative, since OL_GRAD gives the "
            "reverse one: use backward, torch.func.grad, vjp or jacrev"
        )


def _names(tensors: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    return [(name, None) for name, _ in tensors]


def _layouts(tensors: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    return [(name, {"size": x.shape, "dtype": x.dtype, "device": x.device}) for name, x in tensors]


def _add(grad: Any, zero: Any, layout: dict[str, Any]) -> Any:
    grad = torch.zeros(**layout) if grad is None else grad
    return grad + zero.to(grad)


def _forbid(grad: Any, obstacle: str) -> Any:
    """Raises when the backward pass runs, unless the gradient is all zeros; gives a scalar zero.

    `torch.compile` traces the backward pass of code that may never run it, and hands zeros to
    outputs that the loss doesn't use. So only the data can tell whether a gradient would be lost.
    """
    if grad.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(obstacle)
    return torch.ops.oarlock.require_zero(grad.detach(), obstacle)


def _require_zero(grad: Any, obstacle: str) -> Any:
    if grad.any():
        raise NotImplementedError(obstacle)
    return grad.new_zeros(())


library.define("require_zero(Tensor grad, str obstacle) -> Tensor")
library.impl("require_zero", _require_zero, "CompositeExplicitAutograd")
torch.library.register_fake(
    "oarlock::require_zero", lambda grad, _: grad.new_zeros(()), lib=library
)
torch.library.register_vmap(
    "oarlock::require_zero",
    lambda _, __, grad, obstacle: (torch.ops.oarlock.require_zero(grad, obstacle), None),
    lib=library,
)
