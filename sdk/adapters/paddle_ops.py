"""`ol.to_paddle`: an op as a function of Paddle's dynamic tensors, with its backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from oarlock.adapters import calls
from oarlock.adapters.gradients import Gradient
from oarlock.adapters.shapes import Spec, Values, each, leaves, refill
from oarlock.op_registry import dtypes, foreign, introspection
from oarlock.op_registry.op import Op

_SCHEMA_NAMES = {getattr(paddle, long): name for name, long in dtypes.NUMPY_NAMES.items()}


def to_paddle(op: Op) -> Callable[..., Any]:
    """The op as a function of Paddle tensors, whose autograd sees it. For dynamic mode."""
    calls.require_op("ol.to_paddle", op)
    adapter = _Adapter(op)
    schema = adapter.schema
    wanted = tuple(not output.saved for output in schema.outputs)

    def function(*args: Any, **kwargs: Any) -> Any:
        if not paddle.in_dynamic_mode():
            raise TypeError(f"{op.__name__}: ol.to_paddle is for dynamic mode, not a static graph")
        outputs = adapter.call(calls.bind(op, schema, args, kwargs), wanted)
        return calls.as_returned([outputs[p.name] for p in schema.outputs if not p.saved])

    return calls.named_after(op, function)


class _Adapter:
    def __init__(self, op: Op) -> None:
        self.op, self.schema, self.gradient = op, introspection.schema_of(op), Gradient(op)
        self.mutated = {param.name for param in self.schema.inputs if param.mut}
        self.backward = _Adapter(self.gradient.op) if self.gradient.op else None

    def call(self, arguments: Values, wanted: Sequence[bool]) -> Values:
        """The outputs, recorded for the backward pass if some input needs a gradient."""
        arguments = each(lambda dtype: _SCHEMA_NAMES.get(dtype, dtype), arguments, paddle.dtype)
        tensors = leaves(arguments, paddle.Tensor)
        needed = [name for name, x in tensors if not x.stop_gradient and x.is_floating_point()]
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
        if any(x.is_floating_point() for _, x in leaves(outputs, paddle.Tensor)):
            # Paddle marks the very tensors that `forward` returns.
            _Node.apply((self, arguments, outputs, needed), *(x for _, x in tensors))
        return outputs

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


def _detach(tensor: Any) -> Any:
    return tensor if tensor.stop_gradient else tensor.detach()


def _describe(tensor: Any) -> Spec:
    if isinstance(tensor, paddle.Tensor):
        return Spec(tuple(tensor.shape), _SCHEMA_NAMES[tensor.dtype])
    return Spec(np.shape(tensor), dtypes.from_numpy(np.asarray(tensor).dtype))


class _Node(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Records a call that has been made."""

    @staticmethod
    def forward(ctx: Any, call: tuple[_Adapter, Values, Values, list[str]], *tensors: Any) -> Any:
        ctx.adapter, arguments, outputs, ctx.needed = call
        ctx.inputs = [(name, not x.stop_gradient) for name, x in leaves(arguments, paddle.Tensor)]
        kept = ctx.adapter.gradient.keep(arguments | outputs, _describe)
        saved = leaves(kept, paddle.Tensor)
        ctx.save_for_backward(*(x for _, x in saved))
        ctx.versions = [(name, x.inplace_version) for name, x in saved]
        ctx.kept = each(_describe, kept, paddle.Tensor)
        ctx.outputs = each(_describe, outputs, paddle.Tensor)
        ctx.set_materialize_grads(False)
        return tuple(x for _, x in leaves(outputs, paddle.Tensor) if x.is_floating_point())

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        adapter, gradient = ctx.adapter, ctx.adapter.gradient
        saved = ctx.saved_tensor() if ctx.versions else ()
        for (name, version), tensor in zip(ctx.versions, saved, strict=True):
            if tensor.inplace_version != version:
                raise RuntimeError(
                    f"{adapter.op.__name__}: its gradient needs {name}, which has since been "
                    "changed in place"
                )
        remaining, upstream = iter(grads), []
        for name, spec in leaves(ctx.outputs, Spec):
            grad = next(remaining) if spec.dtype in dtypes.FLOATS else None
            if grad is not None and (obstacle := gradient.obstacle(name, ctx.needed)):
                raise NotImplementedError(obstacle)
            if grad is None and name in gradient.takes:
                grad = paddle.zeros(spec.shape, dtypes.NUMPY_NAMES[spec.dtype])
            upstream.append(grad)
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.inputs)
        by_output = refill(ctx.outputs, Spec, upstream)
        arguments = refill(ctx.kept, Spec, saved)
        arguments |= {name: by_output[output] for output, name in gradient.takes.items()}
        results = adapter.backward.call(arguments, gradient.wanted(ctx.needed))
        found = gradient.spread(results, [name for name, _ in ctx.inputs], ctx.needed)
        return tuple(x if on else None for x, (_, on) in zip(found, ctx.inputs, strict=True))
