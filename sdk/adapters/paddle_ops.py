"""`ol.to_paddle`: an op as a function of Paddle's dynamic tensors, with its backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from oarlock.adapters import marshalling, paddle_autograd
from oarlock.adapters.forms import Form
from oarlock.adapters.gradients import Gradient
from oarlock.adapters.shapes import Slot, Spec, Values, each, leaves, refill, split
from oarlock.op_registry import dtypes, foreign, introspection
from oarlock.op_registry.op import Op

_SCHEMA_NAMES = {
    getattr(paddle, x.numpy_name): x.name for x in dtypes.INFO.values() if x.paddle >= 0
}
_DIFFERENTIABLE = {dtype for dtype, name in _SCHEMA_NAMES.items() if name in dtypes.DIFFERENTIABLE}


def to_paddle(op: Op) -> Callable[..., Any]:
    """The op as a function of Paddle tensors, whose autograd sees it. For dynamic mode."""
    marshalling.require_op("ol.to_paddle", op)
    adapter = _Adapter(op)

    def function(*args: Any, **kwargs: Any) -> Any:
        return _call_dynamically(adapter, args, kwargs)

    return Form(to_paddle, op, function)


to_paddle.__module__ = "oarlock"  # Stored pickles name it.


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
        outputs = adapter.call(marshalling.bind(op, schema, args, kwargs), wanted)
    finally:
        paddle.framework.core.set_eval_frame(translator)
    return marshalling.as_returned([outputs[p.name] for p in schema.outputs if not p.saved])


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
        return self.record(arguments, outputs)

    def record(self, arguments: Values, outputs: Values) -> Values:
        """The outputs of a call that has been made, linked to its inputs."""
        tensors = [y for _, y in leaves(outputs, paddle.Tensor)]
        if not (floats := [y for y in tensors if y.dtype in _DIFFERENTIABLE]):
            return outputs
        inputs = [x for _, x in leaves(arguments, paddle.Tensor) if _needs_gradient(x)]
        linked = iter(paddle_autograd.link(inputs, floats, _Backward(self, arguments, outputs)))
        tensors = [next(linked) if y.dtype in _DIFFERENTIABLE else y for y in tensors]
        return refill(outputs, paddle.Tensor, tensors)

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
        outputs = each(lambda array: foreign.convert(array, paddle.empty([0])), outputs, np.ndarray)
        for name, tensor in leaves(outputs, paddle.Tensor):
            if _SCHEMA_NAMES[tensor.dtype] == "u16":
                raise TypeError(
                    f"{self.op.__name__}: {name} is uint16, which Paddle would take for bfloat16"
                )
        return outputs


def _needs_gradient(tensor: Any) -> bool:
    return not tensor.stop_gradient and tensor.dtype in _DIFFERENTIABLE


def _detach(tensor: Any) -> Any:
    return tensor if tensor.stop_gradient else tensor.detach()


def _describe(tensor: Any) -> Spec:
    if isinstance(tensor, paddle.Tensor):
        return Spec(tuple(tensor.shape), _SCHEMA_NAMES[tensor.dtype])
    return Spec(np.shape(tensor), dtypes.from_numpy(np.asarray(tensor).dtype))


def _places(kept: Sequence[Any], tensors: Sequence[Any]) -> dict[int, list[int]]:
    """For the index of each of the tensors that is kept, where it stands among those."""
    places: dict[int, list[int]] = {}
    indices = {id(tensor): index for index, tensor in enumerate(tensors)}
    for place, tensor in enumerate(kept):
        if id(tensor) in indices:
            places.setdefault(indices[id(tensor)], []).append(place)
    return places


class _Backward:
    """The backward pass of one call. Of that call's memory, it holds only what is `Saved`."""

    def __init__(self, adapter: _Adapter, arguments: Values, outputs: Values) -> None:
        self.adapter = adapter
        inputs, results = leaves(arguments, paddle.Tensor), leaves(outputs, paddle.Tensor)
        self.inputs = [(name, _needs_gradient(x)) for name, x in inputs]
        self.outputs = [(name, _describe(y)) for name, y in results]
        self.kept, tensors = split(
            adapter.gradient.keep(arguments | outputs, _describe), paddle.Tensor
        )
        self.saved = paddle_autograd.Saved([*map(_detach, tensors)]) if tensors else None

        # For a second derivative: where the kept tensors belong in the graph.
        linked = [x for _, x in inputs if _needs_gradient(x)]
        floats = [y for _, y in results if y.dtype in _DIFFERENTIABLE]
        self.output_places = _places(tensors, floats)
        self.input_places = _places(tensors, linked)
        self.shells = [
            paddle_autograd.hollow(x) if self.output_places or i in self.input_places else None
            for i, x in enumerate(linked)
        ]

    def unpack(self) -> Values:
        """The gradient op's arguments. With `create_graph`, they are part of the graph."""
        tensors = self.saved.unpack() if self.saved else []
        for (name, _), tensor in zip(leaves(self.kept, Slot), tensors, strict=True):
            if tensor is None:
                raise RuntimeError(
                    f"{self.adapter.op.__name__}: its gradient needs {name}, which has since been "
                    "changed in place"
                )
        if paddle.is_grad_enabled():
            self.attach(tensors)
        return refill(self.kept, Slot, tensors)

    def attach(self, tensors: list[Any]) -> None:
        if self.output_places:
            specs = [spec for _, spec in self.outputs if spec.dtype in dtypes.DIFFERENTIABLE]
            outputs = [paddle.zeros([], dtypes.NUMPY_NAMES[spec.dtype]) for spec in specs]
            for index, places in self.output_places.items():
                outputs[index] = tensors[places[0]]
            outputs = paddle_autograd.link(self.shells, outputs, self)
            for index, places in self.output_places.items():
                for place in places:
                    tensors[place] = outputs[index]
        for index, places in self.input_places.items():
            filled = paddle_autograd.hollow(self.shells[index])
            filled.data = tensors[places[0]]
            for place in places:
                tensors[place] = filled

    def __call__(self, grads: list[Any]) -> list[Any]:
        adapter, gradient, kept = self.adapter, self.adapter.gradient, self.unpack()
        needed = [name for name, on in self.inputs if on]
        remaining, upstream = iter(grads), []
        for name, spec in self.outputs:
            grad = next(remaining) if spec.dtype in dtypes.DIFFERENTIABLE else None
            if grad is not None and (obstacle := gradient.obstacle(name, needed)):
                raise NotImplementedError(obstacle)
            if name in gradient.takes:
                dtype = dtypes.NUMPY_NAMES[spec.dtype]
                upstream.append((name, paddle.zeros(spec.shape, dtype) if grad is None else grad))
        assert adapter.backward, "without one, there is an obstacle"
        results = adapter.backward.call(gradient.arguments(kept, upstream), gradient.wanted(needed))
        found = gradient.spread(results, [name for name, _ in self.inputs], needed)
        return [x for x, (_, on) in zip(found, self.inputs, strict=True) if on]
