"""`ol.to_torch`: registers an op's kernels and rules with PyTorch's dispatcher."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from oarlock.adapters import marshalling
from oarlock.adapters.gradients import gradient_of
from oarlock.adapters.pytorch import autograd, kernels, onnx_export, tracer
from oarlock.adapters.pytorch.kernels import Request, lend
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

    op, default = overloads.op, overloads.default
    onnx_export.register(default, op)
    tracer.register(default)
    if overloads.aliases:
        for key in ("CompositeImplicitAutograd", "FuncTorchBatched"):
            library.impl(default, kernel(kernels.view, default), key)
        return
    for overload in (default, overloads.general):
        is_direct = overload is default and _is_a_direct_call(overloads)
        run = (
            (lambda *args: op(*map(lend, args)))
            if is_direct
            else kernel(kernels.run, overload)
        )
        overloads.kernels.append(run)
        library.impl(overload, run, "CompositeExplicitAutograd")
        record = functools.partial(autograd.kernel, overloads, overload)
        library.impl(overload, record, "Autograd", with_keyset=True)
        torch.library.register_fake(overload, kernel(kernels.fake, overload), lib=library)
        torch.library.register_vmap(
            overload, functools.partial(_vmap, overloads, overload), lib=library
        )


def _is_a_direct_call(overloads: Overloads) -> bool:
    """Whether the op itself takes and gives just what the dispatcher does."""
    inputs = overloads.schema.inputs
    return (
        any(p.kind == "tensor" and not (p.optional or p.is_list or p.host) for p in inputs)
        and not (overloads.mutated or overloads.is_view)
        and not (overloads.stand_ins or overloads.may_be_void)
    )


def _vmap(overloads: Overloads, overload: Any, _: Any, in_dims: Sequence[Any], *args: Any) -> Any:
    """Gives every tensor one more leading dim, which the native loop walks."""
    name, request = overloads.op.__name__, overloads.request(overload, args)
    for output in overloads.schema.outputs:
        if output.bounded:
            raise NotImplementedError(
                f"{name}: vmap cannot stack {output.name}, whose length depends on the data"
            )
    tree = torch.utils._pytree
    pairs = zip(tree.tree_leaves(args), tree.tree_leaves(in_dims), strict=True)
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
    return returned, tree.tree_map(lambda x: 0 if id(x) in batched else None, returned)
