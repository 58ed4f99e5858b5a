"""`ol.to_torch`: registers an op's kernels and rules with PyTorch's dispatcher."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from oarlock.adapters import marshalling
from oarlock.adapters.gradients import gradient_of
from oarlock.adapters.pytorch import autograd, kernels, onnx_export
from oarlock.adapters.pytorch.kernels import Request, lend
from oarlock.adapters.pytorch.operators import Operator
from oarlock.adapters.pytorch.overloads import Overloads, library
from oarlock.adapters.shapes import Values, leaves, refill
from oarlock.op_registry import locks
from oarlock.op_registry.op import Op

_registered: dict[str, Overloads] = {}
_lock = locks.WorkLock()


def to_torch(op: Op) -> Any:
    """The op as a PyTorch operator, for autograd, `torch.compile`, `torch.export` and `vmap`."""
    marshalling.require_op("ol.to_torch", op)
    return _overloads_of(op).default


to_torch.__module__ = "oarlock"  # Stored pickles name it.


def _overloads_of(op: Op) -> Overloads:
    with _lock:
        name = marshalling.identify(op)
        if name not in _registered:
            # Other characters are spelled out, so that two names never become one.
            spelled = re.sub(r"^[^A-Za-z]|\W", _spell, name, flags=re.ASCII)
            grad = gradient_of(op)
            overloads = Overloads(op, spelled, _overloads_of(grad) if grad else None)
            _implement(overloads)
            _registered[name] = overloads
        return _registered[name]


def _spell(match: re.Match[str]) -> str:
    return "__" if match[0] == "." and match.start() else f"u{ord(match[0]):x}_"


def _implement(overloads: Overloads) -> None:
    def kernel(function: Callable[[Request], Values], overload: Any) -> Callable[..., Any]:
        return lambda *args: overloads.pack(overload, function(overloads.request(overload, args)))

    def fake(request: Request) -> Values:
        onnx_export.notice_export(default, op)
        return kernels.fake(request)

    op, default, general = overloads.op, overloads.default, overloads.general
    Operator.adopt(overloads, to_torch)
    onnx_export.register(default, op)
    if overloads.aliases:
        for key in ("CompositeImplicitAutograd", "FuncTorchBatched"):
            library.impl(default, kernel(kernels.view, default), key)
        return
    on_real_tensors = kernels.run_mutating if overloads.mutated else kernels.run
    runs = {overload: kernel(on_real_tensors, overload) for overload in (default, general)}
    if _is_a_direct_call(overloads):
        runs[default] = _direct_call(overloads, runs[default])
    for overload, run in runs.items():
        library.impl(overload, run, "CompositeExplicitAutograd")
        # PyTorch's own rule for these keys expects a changed tensor to be returned.
        for key in ("Conjugate", "Negative") if overloads.mutated else ():
            library.impl(overload, torch.library.fallthrough_kernel, key)
        torch.library.register_fake(overload, kernel(fake, overload), lib=library)
        torch.library.register_vmap(
            overload, functools.partial(_vmap, overloads, overload), lib=library
        )
    autograd.register(overloads, runs[default], runs[general])


def _is_a_direct_call(overloads: Overloads) -> bool:
    """Whether the op itself takes and gives just what the dispatcher does."""
    inputs = overloads.schema.inputs
    return any(
        p.kind == "tensor" and not (p.optional or p.is_list or p.host) for p in inputs
    ) and not (overloads.is_view or overloads.stand_ins or overloads.may_be_void)


def _direct_call(overloads: Overloads, run: Callable[..., Any]) -> Callable[..., Any]:
    """A quicker form of `run`, which makes no Request."""
    op = overloads.op
    changed = [index for index, param in enumerate(overloads.schema.inputs) if param.mut]

    def mutate(*args: Any) -> Any:
        if any(map(kernels.is_lazy, args)):
            return run(*args)
        returned = op(*map(lend, args))
        for index in changed:
            if index < len(args) and args[index] is not None:
                torch.autograd.graph.increment_version(args[index])
        return returned

    return mutate if changed else lambda *args: op(*map(lend, args))


def _vmap(overloads: Overloads, overload: Any, _: Any, in_dims: Sequence[Any], *args: Any) -> Any:
    """Gives every tensor one more leading dim, which the native loop walks."""
    name, request = overloads.op.__name__, overloads.request(overload, args)
    for output in overloads.schema.outputs:
        if output.bounded:
            raise NotImplementedError(
                f"{name}: vmap cannot stack {output.name}, whose length depends on the data"
            )
    pairs = zip(_flatten(args), _flatten(in_dims), strict=True)
    dims = [dim for arg, dim in pairs if isinstance(arg, torch.Tensor)]
    tensors = []
    for (param, tensor), dim in zip(request.tensors(), dims, strict=True):
        if dim is None and param in overloads.mutated:
            raise ValueError(f"{name}: {param} is changed in place, so vmap must batch it too")
        tensors.append(tensor.unsqueeze(0) if dim is None else tensor.movedim(dim, 0))
    arguments = refill(request.arguments, torch.Tensor, tensors)
    outputs = overloads.call(request._replace(arguments=arguments, levels=request.levels + 1))
    batched = {id(tensor) for _, tensor in leaves(outputs, torch.Tensor)}
    returned = overloads.pack(overload, outputs)

    def out_dims(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(out_dims, value))
        return 0 if id(value) in batched else None

    return returned, out_dims(returned)


def _flatten(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _flatten(item)]
    return [value]
