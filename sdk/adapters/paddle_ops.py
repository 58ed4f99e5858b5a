"""`ol.to_paddle`: an op as a function of Paddle's dynamic tensors, with its backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from oarlock.adapters import calls
from oarlock.adapters.gradients import Gradient
from oarlock.adapters.shapes import Spec, Values, each, leaves
from oarlock.op_registry import dtypes, foreign, introspection
from oarlock.op_registry.op import Op

_SCHEMA_NAMES = {getattr(paddle, long): name for name, long in dtypes.NUMPY_NAMES.items()}


def to_paddle(op: Op) -> Callable[..., Any]:
    """The op as a function of Paddle tensors, whose autograd sees it. For dynamic mode."""
    calls.require_op("ol.to_paddle", op)
    adapter = _Adapter(op)

    def function(*args: Any, **kwargs: Any) -> Any:
        return _call_dynamically(adapter, args, kwargs)

    return calls.named_after(op, function)


def _call_dynamically(adapter: _Adapter, args: tuple[Any, ...], kwargs: Values) -> Any:
    op, schema = adapter.op, adapter.schema
    if not paddle.in_dynamic_mode():
        raise TypeError(
            f"{op.__name__}: ol.to_paddle is for dynamic mode, so it cannot be part of a static "
            "graph, as paddle.jit.save and to_static(full_graph=True) make one"
        )
    # `to_static` breaks its graph at this function, but would go on translating what it calls.
    translator = paddle.framework.core.set_eval_frame(None)
    try:
        wanted = [not output.saved for output in schema.outputs]
        outputs = adapter.call(calls.bind(op, schema, args, kwargs), wanted)
    finally:
        paddle.framework.core.set_eval_frame(translator)
    return calls.as_returned([outputs[p.name] for p in schema.outputs if not p.saved])


paddle.jit.marker.force_dynamic(_call_dynamically)


class _Adapter:
    def __init__(self, op: Op) -> None:
        self.op, self.schema, self.gradient = op, introspection.schema_of(op), Gradient(op)
        self.mutated = {param.name for param in self.schema.inputs if param.mut}
        self.backward = _Adapter(self.gradient.op) if self.gradient.op else None

    def call(self, arguments: Values, wanted: Sequence[bool]) -> Values:
        """The outputs, recorded for the backward pass if some input needs a gradient."""
        arguments = each(lambda dtype: _SCHEMA_NAMES.get(dtype, dtype), arguments, paddle.dtype)
        needed = [name for name, x in leaves(arguments, paddle.Tensor) if _needs_gradient(x)]
        if not needed or not paddle.is_grad_enabled():
            return self.run(arguments, wanted)
        for name in needed:
            if name in self.mutated or (self.mutated and self.backward is None):
                raise NotImplementedError(
                    f"{self.op.__name__}: {name} needs a gradient, but an op has none through a "
                    "mut input: call it under paddle.no_grad(), or detach the tensor"
                )
        outputs = self.run(
            arguments, [p.saved or on for p, on in zip(self.schema.outputs, wanted, strict=True)]
        )
        views = [output for output in self.schema.outputs if output.view]
        if views and self.backward is None:
            return {p.name: arguments[p.view or ""].reshape(outputs[p.name].shape) for p in views}
        self.record(arguments, outputs)
        return outputs

    def record(self, arguments: Values, outputs: Values) -> None:
        """Links the outputs of a call that has been made to its inputs."""
        if not any(x.is_floating_point() for _, x in leaves(outputs, paddle.Tensor)):
            return
        tensors = [x for _, x in leaves(arguments, paddle.Tensor) if _needs_gradient(x)]
        # paddle.grad refuses a PyLayer's gradient for an input that it wasn't asked about, but of
        # a list it looks at the first alone. So the first is one that depends on all the others.
        anchors = [_Anchor.apply(*tensors)] if len(tensors) > 1 else []
        _Node.apply((self, arguments, outputs), anchors + tensors)

    def run(self, arguments: Values, wanted: Sequence[bool]) -> Values:
        """The outputs, unseen by autograd."""
        unwanted = {
            p.name: None for p, on in zip(self.schema.outputs, wanted, strict=True) if not on
        }
        outputs = introspection.run(self.op, each(_detach, arguments, paddle.Tensor), unwanted)
        for name, tensor in leaves(arguments, paddle.Tensor):
            if name in self.mutated:
                tensor._bump_inplace_version()
        # An op without any tensor among its inputs gives numpy's.
        return each(lambda array: foreign.convert(array, paddle.empty([0])), outputs, np.ndarray)


def _needs_gradient(tensor: Any) -> bool:
    return not tensor.stop_gradient and bool(tensor.is_floating_point())


def _detach(tensor: Any) -> Any:
    return tensor if tensor.stop_gradient else tensor.detach()


def _describe(tensor: Any) -> Spec:
    if isinstance(tensor, paddle.Tensor):
        return Spec(tuple(tensor.shape), _SCHEMA_NAMES[tensor.dtype])
    return Spec(np.shape(tensor), dtypes.from_numpy(np.asarray(tensor).dtype))


class _Anchor(paddle.autograd.PyLayer):  # type: ignore[misc]
    """A tensor that depends on all of these, and adds nothing to their gradients."""

    @staticmethod
    def forward(ctx: Any, *tensors: Any) -> Any:
        ctx.count = len(tensors)
        return paddle.zeros([])

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        return (None,) * ctx.count


class _Node(paddle.autograd.PyLayer):  # type: ignore[misc]
    """An op's node in the autograd graph. Paddle marks the very tensors that `forward` returns."""

    @staticmethod
    def forward(ctx: Any, call: tuple[_Adapter, Values, Values], _: Any) -> Any:
        ctx.adapter, arguments, outputs = call
        ctx.inputs = [(name, _needs_gradient(x)) for name, x in leaves(arguments, paddle.Tensor)]
        ctx.outputs = [(name, _describe(x)) for name, x in leaves(outputs, paddle.Tensor)]
        # An output itself would hold this node, which would hold it, and neither would be freed.
        aliases = each(paddle.Tensor.detach, outputs, paddle.Tensor)
        ctx.kept = ctx.adapter.gradient.keep(arguments | aliases, _describe)
        ctx.call = (arguments, aliases) if ctx.kept.keys() & outputs.keys() else None
        ctx.versions = [x.inplace_version for _, x in leaves(ctx.kept, paddle.Tensor)]
        ctx.set_materialize_grads(False)
        return tuple(x for _, x in leaves(outputs, paddle.Tensor) if x.is_floating_point())

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        adapter, gradient = ctx.adapter, ctx.adapter.gradient
        needed = [name for name, on in ctx.inputs if on]
        if all(grad is None for grad in grads):
            return [None] * (len(needed) + (len(needed) > 1))
        for (name, x), version in zip(leaves(ctx.kept, paddle.Tensor), ctx.versions, strict=True):
            if x.inplace_version != version:
                raise RuntimeError(
                    f"{adapter.op.__name__}: its gradient needs {name}, which has since been "
                    "changed in place"
                )
        if ctx.call and paddle.is_grad_enabled():  # A second derivative passes through outputs too.
            adapter.record(*ctx.call)
        remaining, upstream = iter(grads), []
        for name, spec in ctx.outputs:
            grad = next(remaining) if spec.dtype in dtypes.FLOATS else None
            if grad is not None and (obstacle := gradient.obstacle(name, needed)):
                raise NotImplementedError(obstacle)
            if name in gradient.takes:
                dtype = dtypes.NUMPY_NAMES[spec.dtype]
                upstream.append((name, paddle.zeros(spec.shape, dtype) if grad is None else grad))
        arguments = gradient.arguments(ctx.kept, upstream)
        results = adapter.backward.call(arguments, gradient.wanted(needed))
        found = gradient.spread(results, [name for name, _ in ctx.inputs], needed)
        wanted = [x for x, (_, on) in zip(found, ctx.inputs, strict=True) if on]
        return [paddle.zeros([])] * (len(wanted) > 1) + wanted
