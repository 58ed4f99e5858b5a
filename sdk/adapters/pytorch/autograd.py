"""An op's kernel at PyTorch's autograd level, which `torch.func` uses as well."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from oarlock.adapters.pytorch import private
from oarlock.adapters.pytorch.kernels import DTYPES, Request
from oarlock.adapters.pytorch.overloads import Overloads, library
from oarlock.adapters.shapes import Slot, leaves, refill

_Key, _KeySet = torch.DispatchKey, torch.DispatchKeySet
_SLOT = Slot()
_IN_TRANSFORM = _Key.FuncTorchDynamicLayerBackMode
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
        self._tensors = [
            (index, param.name, param.is_list)
            for index, param in enumerate(overloads.schema.inputs)
            if param.kind == "tensor" and param.name not in overloads.as_ints
        ]
        taken = overloads.backward.schema.inputs if overloads.backward else ()
        self.saves = [
            param.name
            for param in taken
            if param.kind == "tensor" and param.source and param.source[0] != "grad_output"
        ]
        """The gradient's parameters that are tensors of the forward call."""
        outputs = overloads.schema.outputs
        is_single = len(outputs) == 1 and not (
            outputs[0].is_list or outputs[0].optional or overloads.saves or overloads.may_be_void
        )
        self.needs_no_zeros = is_single and overloads.gradient.is_complete
        """Zeros are needed only beside another output's gradient, or in place of a missing one."""

    def call(self, keyset: Any, *args: Any) -> Any:
        overloads, names, tensors, requires_grad = self.overloads, [], [], False
        for index, name, is_list in self._tensors:
            if index < len(args) and (arg := args[index]) is not None:
                for tensor in arg if is_list else (arg,):
                    if unpack_dual(tensor).tangent is not None:
                        _refuse_forward_mode(overloads)
                    requires_grad |= tensor.requires_grad
                    names.append(name)
                    tensors.append(tensor)
        if not (requires_grad and torch.is_grad_enabled()):
            return self.pass_on(keyset, args)

        request, target = overloads.request(self.overload, args), self
        if overloads.saves:
            pairs = zip(overloads.schema.outputs, request.wanted, strict=True)
            request = request._replace(wanted=[output.saved or on for output, on in pairs])
            target, (_, args) = self.general, overloads.route(request)
        if overloads.mutated:
            _refuse_lost_gradients(overloads, request.tensors())
        call = _Call(target, keyset, args, request, names)
        if keyset.has(_IN_TRANSFORM):
            # Outside the node, whose `forward` would turn autograd off for the other levels too.
            call.returned = private.call_below_autograd(target.overload, keyset, args)
            private.apply_at_this_level(OarlockOp, call, *tensors)
        else:
            OarlockOp.apply(call, *tensors)
        if target is self:
            return call.returned
        outputs = overloads.unpack(target.overload, call.returned, request)
        return overloads.pack(self.overload, outputs)

    def pass_on(self, keyset: Any, args: Sequence[Any]) -> Any:
        """Only with grad mode off, or where nothing requires grad."""
        if keyset.raw_repr() in _PLAIN:  # The dispatcher would only come back to Python.
            return self._run(*args)
        return self._fallback.call_boxed(keyset, *args)


@dataclass(slots=True)
class _Call:
    """A call to record. The node makes it, unless it has returned already."""

    kernel: _Kernel
    keyset: Any
    args: Sequence[Any]
    request: Request
    names: list[str]
    """The parameter of each input tensor."""
    returned: Any = ...


def _refuse_forward_mode(overloads: Overloads) -> None:
    raise NotImplementedError(
        f"{overloads.op.__name__} has no forward-mode derivative, since OL_GRAD gives the "
        "reverse one: use backward, torch.func.grad, vjp or jacrev"
    )


def _refuse_lost_gradients(overloads: Overloads, inputs: list[tuple[str, Any]]) -> None:
    """Autograd doesn't follow what is written to a `mut` input, so the error cannot wait."""
    for name, tensor in inputs:
        if tensor.requires_grad and (name in overloads.mutated or not overloads.backward):
            raise NotImplementedError(
                f"{overloads.op.__name__}: {name} requires grad, but an op has no gradient through "
                "a mut input: call it under torch.no_grad(), or detach the tensor"
            )


class OarlockOp(torch.autograd.Function):  # type: ignore[misc]
    """Records a call, by marking the very tensors that it has returned."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Any) -> Any:
        kernel, request = call.kernel, call.request
        if call.returned is ...:
            call.returned = kernel.pass_on(call.keyset, call.args)
        overloads = kernel.overloads
        outputs = overloads.unpack(kernel.overload, call.returned, request)
        values = request.arguments | outputs
        for name in overloads.as_ints:  # The gradient op takes a tensor.
            if values[name] is not None:
                values[name] = torch.tensor(values[name], dtype=torch.int64)[
                    (None,) * request.levels
                ]
        kept, saved = overloads.gradient.keep(values, request.describe), []
        for name in kernel.saves:
            if isinstance(value := kept[name], list):
                kept[name] = [_SLOT] * len(value)
                saved += value
            elif value is not None:
                kept[name] = _SLOT
                saved.append(value)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.call = overloads, request.levels, kept, call.names
        if kernel.needs_no_zeros:
            ctx.layouts = None, [(overloads.schema.outputs[0].name, None)]
            return call.returned
        results = leaves(outputs, torch.Tensor)
        ctx.layouts = [*map(_layout, tensors)], [(name, _layout(y)) for name, y in results]
        return tuple([tensor for _, tensor in results])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (overloads, levels, kept, names), (inputs, results) = ctx.call, ctx.layouts
        gradient, backward, needs = overloads.gradient, overloads.backward, ctx.needs_input_grad[1:]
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
            arguments, wanted = backward.autocast.widen(arguments), gradient.wanted(needed)
            request = Request(backward.op, backward.schema, arguments, wanted, levels)
            # The engine sums the gradient of an input that wasn't batched.
            found = gradient.spread(backward.call(request), names, needed)
        for zero in checks:  # A compiler would drop a check on which no result depends.
            found = [
                _add(grad, zero, layout) if on else None
                for grad, on, layout in zip(found, needs, inputs, strict=True)
            ]
        return None, *found


def _layout(tensor: Any) -> dict[str, Any]:
    return {"size": tensor.shape, "dtype": tensor.dtype, "device": tensor.device}


def _add(grad: Any, zero: Any, layout: dict[str, Any]) -> Any:
    grad = torch.zeros(**layout) if grad is None else grad
    return (_widened(grad) + zero.to(grad.device)).to(grad.dtype)


def _widened(grad: Any) -> Any:
    """PyTorch has no arithmetic on 8-bit floats."""
    return grad.float() if grad.element_size() == 1 else grad


def _forbid(grad: Any, obstacle: str) -> Any:
    """Raises when the backward pass runs, unless the gradient is all zeros; gives a scalar zero.

    `torch.compile` traces the backward pass of code that may never run it, and hands zeros to
    outputs that the loss doesn't use. So only the data can tell whether a gradient would be lost.
    """
    if grad.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(obstacle)
    return torch.ops.oarlock.require_zero(grad.detach(), obstacle)


def _require_zero(grad: Any, obstacle: str) -> Any:
    if _widened(grad).any():
        raise NotImplementedError(obstacle)
    return _zero(grad, obstacle)


def _zero(grad: Any, _: str) -> Any:
    return grad.new_zeros((), dtype=torch.float32)


# It reads the gradient on the host, which a CUDA graph cannot.
library.define(
    "require_zero(Tensor grad, str obstacle) -> Tensor", tags=[torch.Tag.cudagraph_unsafe]
)
library.impl("require_zero", _require_zero, "CompositeExplicitAutograd")
torch.library.register_fake("oarlock::require_zero", _zero, lib=library)
torch.library.register_vmap(
    "oarlock::require_zero",
    lambda _, __, grad, obstacle: (torch.ops.oarlock.require_zero(grad, obstacle), None),
    lib=library,
)
