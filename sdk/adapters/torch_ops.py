"""`ol.to_torch`: an op in PyTorch's dispatcher, with its autograd and vmap rules.

Each op has two overloads. `default` is the user's. `general` also returns the `saved` outputs,
leaves out those that nobody wants, and takes leading batch dims; only the rules here call it.
"""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from oarlock.adapters import calls, shapes, torch_kernels, torch_onnx, torch_schema
from oarlock.adapters.gradients import Gradient
from oarlock.adapters.shapes import Spec, Values, each, leaves, refill
from oarlock.adapters.torch_kernels import DTYPES, Request
from oarlock.op_registry.introspection import schema_of
from oarlock.op_registry.op import Op

_library = torch.library.Library("oarlock", "FRAGMENT")
_adapters: dict[str, _Adapter] = {}
_lock = threading.RLock()


def to_torch(op: Op) -> Any:
    """The op as a PyTorch operator, for autograd, `torch.compile`, `torch.export` and `vmap`."""
    calls.require_op("ol.to_torch", op)
    return _adapter(op).plain


def _adapter(op: Op) -> _Adapter:
    with _lock:
        name = calls.identify(op)
        if name not in _adapters:
            # Other characters are spelled out, so that two names never become one.
            spelled = re.sub(r"^[^A-Za-z]|\W", _spell, name, flags=re.ASCII)
            _adapters[name] = _Adapter(op, spelled)
        return _adapters[name]


def _spell(match: re.Match[str]) -> str:
    return "__" if match[0] == "." and match.start() else f"u{ord(match[0]):x}_"


class _Adapter:
    def __init__(self, op: Op, name: str) -> None:
        schema = schema_of(op)
        self.op, self.schema, self.gradient = op, schema, Gradient(op)
        self.mutated = {param.name for param in schema.inputs if param.mut}
        self.saves = any(output.saved for output in schema.outputs)
        self.returned = tuple(not output.saved for output in schema.outputs)
        if self.mutated and any(output.is_list for output in schema.outputs):
            raise TypeError(
                f"{op.__name__}: PyTorch cannot trace an op that has a mut input and returns a list"
            )
        is_view = any(output.view for output in schema.outputs)
        aliasing = is_view and self.gradient.op is None
        signature = torch_schema.plain_signature(op.__name__, schema, aliasing=aliasing)
        self.backward = _adapter(self.gradient.op) if self.gradient.op else None

        self.plain = self._define(name, "default", signature)
        if aliasing:  # As PyTorch's own view, it needs no rule.
            for key in ("CompositeImplicitAutograd", "FuncTorchBatched"):
                _library.impl(self.plain, self._kernel(torch_kernels.view, self.plain), key)
            return
        self.general = self._define(name, "general", torch_schema.general_signature(schema))
        has_tensor = any(
            p.kind == "tensor" and not (p.optional or p.is_list or p.host) for p in schema.inputs
        )
        is_simple = has_tensor and not (self.mutated or is_view or self._has_stand_in_defaults())
        for overload in (self.plain, self.general):
            kernel = self._kernel(torch_kernels.run, overload)
            if is_simple and overload is self.plain:
                kernel = lambda *args: op(*map(torch_kernels.lend, args))  # noqa: E731
            _library.impl(overload, kernel, "CompositeExplicitAutograd")
            _library.impl(
                overload, functools.partial(self._autograd, overload), "Autograd", with_keyset=True
            )
            torch.library.register_fake(
                overload, self._kernel(torch_kernels.fake, overload), lib=_library
            )
            torch.library.register_vmap(
                overload, functools.partial(self._vmap, overload), lib=_library
            )

    def _define(self, name: str, overload: str, signature: str) -> Any:
        suffix = "" if overload == "default" else f".{overload}"
        _library.define(name + suffix + signature, tags=[torch.Tag.pt2_compliant_tag])
        defined = getattr(getattr(torch.ops.oarlock, name), overload)
        if overload == "default":
            torch_onnx.register(defined, self.op)
        return defined

    def _has_stand_in_defaults(self) -> bool:
        pairs = zip(self.schema.inputs, self.plain._schema.arguments, strict=True)
        return any(
            ours.default is not None and theirs.default_value is None for ours, theirs in pairs
        )

    def _kernel(self, function: Any, overload: Any) -> Any:
        return lambda *args: self._pack(overload, function(self._request(overload, args)))

    def _request(self, overload: Any, args: Sequence[Any]) -> Request:
        inputs = self.schema.inputs
        if overload is not self.plain:
            arguments = {param.name: value for param, value in zip(inputs, args, strict=False)}
            return Request(self.op, self.schema, arguments, args[-2], args[-1])
        # The dispatcher leaves out the last arguments where they are the defaults.
        arguments = {}
        for index, param in enumerate(inputs):
            value = args[index] if index < len(args) else None
            if value is None and (index >= len(args) or not param.optional):
                value = param.default
                if value is None and not param.optional:
                    raise TypeError(
                        f"{self.op.__name__}: {param.name} is missing, expected {param.text}"
                    )
                if param.kind == "dtype" and value is not None:
                    value = getattr(torch, value.name)
            arguments[param.name] = value
        return Request(self.op, self.schema, arguments, self.returned, 0)

    def _pack(self, overload: Any, outputs: Values) -> Any:
        """What the overload returns. `general` has an empty tensor for an absent output."""
        results = []
        for param in self.schema.outputs:
            value = outputs[param.name]
            if overload is self.plain and param.saved:
                continue
            if value is None and (
                overload is not self.plain or param.is_list or not param.optional
            ):
                value = [] if param.is_list else torch.empty(0)
            results.append(value)
        return calls.as_returned(results)

    def _unpack(self, overload: Any, returned: Any, request: Request) -> Values:
        params = [p for p in self.schema.outputs if overload is not self.plain or not p.saved]
        values = [returned] if len(params) == 1 else returned or ()
        found = {param.name: value for param, value in zip(params, values, strict=True)}
        return {
            param.name: found[param.name]
            if on and not shapes.is_void(self.schema, param, request.arguments)
            else None
            for param, on in zip(self.schema.outputs, request.wanted, strict=True)
        }

    def call(self, request: Request) -> Values:
        """Dispatches the request afresh."""
        returned = self.general(*request.arguments.values(), request.wanted, request.levels)
        return self._unpack(self.general, returned, request)

    def _autograd(self, overload: Any, keyset: Any, *args: Any) -> Any:
        below = keyset & torch._C._after_autograd_keyset
        records = torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
        if not records and forward_ad._current_level < 0:
            with torch._C._AutoDispatchBelowAutograd():
                return overload.redispatch(below, *args)

        request, target = self._request(overload, args), overload
        if records and self.saves:
            wanted = [
                p.saved or on for p, on in zip(self.schema.outputs, request.wanted, strict=True)
            ]
            request, target = request._replace(wanted=wanted), self.general
            args = (*request.arguments.values(), wanted, request.levels)
        if self.mutated:
            self._refuse_lost_gradients(request)
        outputs: Values = {}

        def run() -> Values:
            # Under torch.func, the transforms below this one need the modes that a Function clears.
            with (
                torch.set_grad_enabled(was_recording),
                forward_ad._set_fwd_grad_enabled(had_tangents),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                outputs.update(self._unpack(target, target.redispatch(below, *args), request))
            return outputs

        was_recording, had_tangents = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
        with enable_single_level_autograd_function():
            recorded = _Node.apply(self, request, run, *(x for _, x in request.tensors()))
        return self._pack(overload, refill(outputs, torch.Tensor, recorded))

    def _refuse_lost_gradients(self, request: Request) -> None:
        """Autograd doesn't follow what is written to a `mut` input, so the error cannot wait."""
        for name, tensor in request.tensors():
            has_tangent = forward_ad.unpack_dual(tensor).tangent is not None
            recorded = tensor.requires_grad and torch.is_grad_enabled()
            if has_tangent or (recorded and (name in self.mutated or self.backward is None)):
                raise NotImplementedError(
                    f"{self.op.__name__}: {name} requires grad, but an op has no gradient through a "
                    "mut input: call it under torch.no_grad(), or detach the tensor"
                )

    def _vmap(self, overload: Any, _: Any, in_dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        name = self.op.__name__
        for output in self.schema.outputs:
            if output.bounded:
                raise NotImplementedError(
                    f"{name}: vmap cannot stack {output.name}, whose length depends on the data"
                )
        request = self._request(overload, args)
        dims = [
            dim
            for arg, given in zip(args, in_dims, strict=True)
            for item, dim in (
                zip(arg, given, strict=True) if isinstance(arg, list) else [(arg, given)]
            )
            if isinstance(item, torch.Tensor)
        ]
        tensors = []
        for (param, tensor), dim in zip(request.tensors(), dims, strict=True):
            if dim is None and param in self.mutated:
                raise ValueError(f"{name}: {param} is changed in place, so vmap must batch it too")
            tensors.append(tensor.unsqueeze(0) if dim is None else tensor.movedim(dim, 0))
        arguments = refill(request.arguments, torch.Tensor, tensors)
        outputs = self.call(request._replace(arguments=arguments, levels=request.levels + 1))
        batched = {id(tensor) for _, tensor in leaves(outputs, torch.Tensor)}
        returned = self._pack(overload, outputs)
        return returned, torch.utils._pytree.tree_map(
            lambda x: 0 if id(x) in batched else None, returned
        )


class _Node(torch.autograd.function._SingleLevelFunction):  # type: ignore[misc]
    """An op's node in the autograd graph. Like a built-in op's, it serves one transform's level."""

    @staticmethod
    def forward(ctx: Any, adapter: _Adapter, request: Request, run: Any, *_: Any) -> Any:
        outputs, values = run(), dict(request.arguments)
        ctx.adapter, ctx.levels = adapter, request.levels
        ctx.inputs = [(name, x.shape, x.dtype, x.device) for name, x in request.tensors()]
        for param in adapter.schema.inputs:
            if param.host and not param.is_list and isinstance(values[param.name], list):
                ints = torch.tensor(values[param.name], dtype=torch.int64)
                values[param.name] = ints[(None,) * request.levels]
        kept = adapter.gradient.keep(values | outputs, request.describe)
        ctx.save_for_backward(*(tensor for _, tensor in leaves(kept, torch.Tensor)))
        ctx.kept = each(request.describe, kept, torch.Tensor)
        results = leaves(outputs, torch.Tensor)
        ctx.outputs = each(request.describe, outputs, torch.Tensor)
        ctx.results = [(name, x.shape, x.dtype, x.device) for name, x in results]
        ctx.set_materialize_grads(False)
        return tuple(tensor for _, tensor in results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        adapter, gradient = ctx.adapter, ctx.adapter.gradient
        names, needs = [name for name, *_ in ctx.inputs], ctx.needs_input_grad[3:]
        needed = [name for name, on in zip(names, needs, strict=True) if on]
        upstream, zeros, reached = [], [], False
        for (name, shape, dtype, device), grad in zip(ctx.results, grads, strict=True):
            if grad is not None and (obstacle := gradient.obstacle(name, needed)):
                zeros.append(_forbid(grad, obstacle))
            elif grad is not None:
                reached = True
            elif name in gradient.takes:
                grad = torch.zeros(shape, dtype=dtype, device=device)
            upstream.append(grad)

        found: Sequence[Any] = [None] * len(names)
        if reached:
            by_output = refill(ctx.outputs, Spec, upstream)
            arguments = refill(ctx.kept, Spec, ctx.saved_tensors)
            arguments |= {name: by_output[output] for output, name in gradient.takes.items()}
            backward = adapter.backward
            for param in backward.schema.inputs:
                if param.kind == "dtype" and isinstance(arguments[param.name], str):
                    arguments[param.name] = DTYPES[arguments[param.name]]
            request = Request(
                backward.op, backward.schema, arguments, gradient.wanted(needed), ctx.levels
            )
            # The engine sums the gradient of an input that wasn't batched.
            found = gradient.spread(backward.call(request), names, needed)
        if zeros:  # A compiler would drop the checks if no result depended on them.
            zero = sum(zeros)
            found = [
                (torch.zeros(shape, dtype=dtype, device=device) if x is None else x)
                + zero.to(device, dtype)
                if on
                else None
                for x, on, (_, shape, dtype, device) in zip(found, needs, ctx.inputs, strict=True)
            ]
        return None, None, None, *found

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError(
            f"{ctx.adapter.op.__name__} has no forward-mode derivative, since OL_GRAD gives the "
            "reverse one: use backward, torch.func.grad, vjp or jacrev"
        )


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


_library.define("require_zero(Tensor grad, str obstacle) -> Tensor")
_library.impl("require_zero", _require_zero, "CompositeExplicitAutograd")
torch.library.register_fake(
    "oarlock::require_zero", lambda grad, _: grad.new_zeros(()), lib=_library
)
torch.library.register_vmap(
    "oarlock::require_zero",
    lambda _, __, grad, obstacle: (torch.ops.oarlock.require_zero(grad, obstacle), None),
    lib=_library,
)
