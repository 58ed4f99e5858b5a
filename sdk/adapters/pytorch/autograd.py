"""An op's kernel at PyTorch's autograd level, which `torch.func` uses as well."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from oarlock.adapters.pytorch import private
from oarlock.adapters.pytorch.kernels import DTYPES, Request
from oarlock.adapters.pytorch.overloads import Overloads, library
from oarlock.adapters.shapes import Slot, Values, leaves, refill, split

_Key, _KeySet = torch.DispatchKey, torch.DispatchKeySet
# The keys of a call with no mode, transform or tensor subclass.
_PLAIN = {
    (_KeySet(device) | _KeySet(autograd)).raw_repr()
    for device, autograd in [(_Key.CPU, _Key.AutogradCPU), (_Key.CUDA, _Key.AutogradCUDA)]
}


def register(overloads: Overloads, run_default: Any, run_general: Any) -> None:
    """Gives both overloads their kernel at this level, given those that run on real tensors.

    `torch.library.register_autograd` won't do: it drops forward-mode tangents without a word, and
    supports neither `torch.func.grad` nor an operator that mutates.
    """
    default = _Kernel(overloads, overloads.default, run_default)
    general = _Kernel(overloads, overloads.general, run_general)
    default.general = general
    for kernel in (default, general):
        library.impl(kernel.overload, kernel.call, "Autograd", with_keyset=True)


class _Kernel:
    """Runs a call below autograd, and records it if anything may ask for a derivative."""

    def __init__(self, overloads: Overloads, overload: Any, run: Callable[..., Any]) -> None:
        self.overloads, self.overload, self.general, self._run = overloads, overload, self, run
        # What an operator has until it gets a kernel here. It passes on a call that needs no grad.
        self._fallback = torch.library.get_kernel(overload, "AutogradCPU")

    def call(self, keyset: Any, *args: Any) -> Any:
        overloads = self.overloads
        if not (_requires_grad(overloads, args) and torch.is_grad_enabled()):
            return self._pass_on(keyset, args)

        request, target = overloads.request(self.overload, args), self
        if overloads.saves:
            pairs = zip(overloads.schema.outputs, request.wanted, strict=True)
            request = request._replace(wanted=[output.saved or on for output, on in pairs])
            target, (_, args) = self.general, overloads.route(request)
        inputs, outputs = request.tensors(), {}
        if overloads.mutated:
            _refuse_lost_gradients(overloads, inputs)
        tensors = [tensor for _, tensor in inputs]
        if keyset.has(_Key.FuncTorchDynamicLayerBackMode):
            # Outside the node, whose `forward` would turn autograd off for the other levels too.
            returned = private.call_below_autograd(target.overload, keyset, args)
            call = overloads, target.overload, request, inputs, outputs, lambda: returned
            private.apply_at_this_level(OarlockOp, call, *tensors)
        else:
            run = lambda: target._pass_on(keyset, args)  # noqa: E731
            OarlockOp.apply((overloads, target.overload, request, inputs, outputs, run), *tensors)
        return overloads.pack(self.overload, outputs)

    def _pass_on(self, keyset: Any, args: Sequence[Any]) -> Any:
        if keyset.raw_repr() in _PLAIN:  # The dispatcher would only come back to Python.
            return self._run(*args)
        return self._fallback.call_boxed(keyset, *args)


def _requires_grad(overloads: Overloads, args: Sequence[Any]) -> bool:
    """Whether any tensor does. One with a forward-mode tangent is an error."""
    found = False
    for arg in args:
        if isinstance(arg, torch.Tensor):
            if unpack_dual(arg).tangent is not None:
                raise NotImplementedError(
                    f"{overloads.op.__name__} has no forward-mode derivative, since OL_GRAD gives "
                    "the reverse one: use backward, torch.func.grad, vjp or jacrev"
                )
            found |= arg.requires_grad
        elif isinstance(arg, list):
            found |= _requires_grad(overloads, arg)
    return found


def _refuse_lost_gradients(overloads: Overloads, inputs: list[tuple[str, Any]]) -> None:
    """Autograd doesn't follow what is written to a `mut` input, so the error cannot wait."""
    for name, tensor in inputs:
        if tensor.requires_grad and (name in overloads.mutated or not overloads.backward):
            raise NotImplementedError(
                f"{overloads.op.__name__}: {name} requires grad, but an op has no gradient through "
                "a mut input: call it under torch.no_grad(), or detach the tensor"
            )


class OarlockOp(torch.autograd.Function):  # type: ignore[misc]
    """Records a call, by marking the very tensors that `forward` puts in `outputs`."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Overloads, Any, Request, Any, Values, Any], *_: Any) -> Any:
        overloads, overload, request, inputs, outputs, run = call
        outputs |= overloads.unpack(overload, run(), request)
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


# It reads the gradient on the host, which a CUDA graph cannot.
library.define(
    "require_zero(Tensor grad, str obstacle) -> Tensor", tags=[torch.Tag.cudagraph_unsafe]
)
library.impl("require_zero", _require_zero, "CompositeExplicitAutograd")
torch.library.register_fake(
    "oarlock::require_zero", lambda grad, _: grad.new_zeros(()), lib=library
)
torch.library.register_vmap(
    "oarlock::require_zero",
    lambda _, __, grad, obstacle: (torch.ops.oarlock.require_zero(grad, obstacle), None),
    lib=library,
)
