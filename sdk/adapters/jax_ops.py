"""`ol.to_jax`: an op as an XLA custom call. The handler is op_registry/binding/xla.cc."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from oarlock.adapters import jax_sharding, marshalling, shapes
from oarlock.adapters.forms import Form
from oarlock.adapters.gradients import Gradient
from oarlock.adapters.shapes import Slot, Spec, Values, each, leaves, refill, split
from oarlock.op_registry import _native, dtypes
from oarlock.op_registry.introspection import schema_of
from oarlock.op_registry.op import Op
from oarlock.op_registry.schema import Param

# The number is the version of the words' format, which compiled programs hold.
_TARGET = "oarlock_call_1"
_SCHEMA_NAMES = {dtypes.to_numpy(name): name for name in dtypes.NUMPY_NAMES}
# What JAX makes of each, without `jax_enable_x64`.
_NARROWED = {"float64": "float32", "int64": "int32", "uint64": "uint32", "complex128": "complex64"}

for _platform, _handler in _native.XLA_HANDLERS.items():
    jax.ffi.register_ffi_target(_TARGET, _handler, platform=_platform)


def to_jax(op: Op) -> Callable[..., Any]:
    """The op as a function of JAX arrays, for use under `jit`, `grad` and `vmap`.

    Arrays never change in JAX, so it returns the new value of each `mut` input after its outputs.
    """
    marshalling.require_op("ol.to_jax", op)
    adapter = _Adapter(op)
    schema = adapter.schema
    wanted = tuple(not output.saved for output in schema.outputs)
    returned = [p.name for p in schema.outputs if not p.saved] + adapter.mutated

    def function(*args: Any, **kwargs: Any) -> Any:
        results = adapter.call(marshalling.bind(op, schema, args, kwargs), wanted)
        return marshalling.as_returned([results[name] for name in returned])

    return Form(to_jax, op, function)


to_jax.__module__ = "oarlock"  # Stored pickles name it.


class _Adapter:
    def __init__(self, op: Op) -> None:
        self.op, self.schema = op, schema_of(op)
        for output in self.schema.outputs:
            if output.bounded:
                raise TypeError(
                    f"{op.__name__}: JAX cannot express the bounded output {output.name}: its "
                    "length depends on the data, and jit needs every shape beforehand. "
                    "Return a padded output and a count instead"
                )
        self.mutated = [param.name for param in self.schema.inputs if param.mut]
        if not self.schema.outputs and not self.mutated:
            raise TypeError(f"{op.__name__}: JAX cannot express an op without any result")
        self.name = marshalling.identify(op)
        self.gradient = Gradient(op)
        self.backward = _Adapter(self.gradient.op) if self.gradient.op else None

    def call(self, arguments: Values, wanted: Sequence[bool]) -> Values:
        """The outputs, and then the `mut` inputs' new values. One that isn't wanted is None."""
        for param in self.schema.inputs:
            value = arguments[param.name]
            if param.kind != "tensor":
                self._require_known(param, value, "an attribute")
                arguments[param.name] = jax.tree.map(_to_host, value)
            elif param.is_list and isinstance(value, list):
                arguments[param.name] = [self._convert(param, item) for item in value]
            else:
                arguments[param.name] = self._convert(param, value)
        described = each(_describe, arguments, jax.Array)
        call = self.plan(described, wanted)
        arrays = [array for _, array in leaves(arguments, jax.Array)]
        results = refill(call.results, Spec, _apply(call, *arrays))
        for output in self.schema.outputs:
            if shapes.is_void(self.schema, output, arguments):
                results[output.name] = None
        return results

    def plan(self, arguments: Values, wanted: Sequence[bool]) -> _Call:
        """Checks a call whose arrays are Specs."""
        outputs = shapes.infer(self.op, self.schema, arguments)
        results = {
            name: x if on else None for (name, x), on in zip(outputs.items(), wanted, strict=True)
        }
        results |= {name: arguments[name] for name in self.mutated}
        for name, spec in leaves(results, Spec):
            self._require_width(name, dtypes.to_numpy(spec.dtype))
        words = marshalling.encode(self.schema, arguments, wanted)
        specs = tuple(spec for _, spec in leaves(arguments, Spec))
        return _Call(self.name, words, specs, self, arguments, results)

    def _convert(self, param: Param, value: Any) -> Any:
        """A JAX array; or a numpy array, for `host` data that goes into the program itself."""
        if value is None:
            return None
        if param.host and not param.mut:
            if shapes.has_shape_function(self.schema):
                self._require_known(param, value, "read by the shape function")
                return marshalling.host_array(param, value)
            if not isinstance(value, jax.Array):
                traced = _is_traced(value)
                return jax.numpy.asarray(value) if traced else marshalling.host_array(param, value)
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            self._require_width(param.name, value.dtype)
        if isinstance(value, np.ndarray | np.generic):
            value = jax.numpy.asarray(value.astype(value.dtype.newbyteorder("="), copy=False))
        if not isinstance(value, jax.Array) or value.dtype not in _SCHEMA_NAMES:
            kind = value.dtype if isinstance(value, jax.Array) else type(value).__name__
            raise TypeError(
                f"{self.op.__name__}: {param.name} is of type {kind}, "
                f"expected a JAX or numpy array: {param.text}"
            )
        if not all(isinstance(size, int) for size in value.shape):
            raise TypeError(
                f"{self.op.__name__}: {param.name} has the symbolic shape {value.shape}, "
                "but ol.to_jax needs concrete sizes"
            )
        return value

    def _require_known(self, param: Param, value: Any, why: str) -> None:
        if _is_traced(value):
            raise TypeError(
                f"{self.op.__name__}: {param.name} is {why}, so it cannot be traced: "
                "pass a Python value, and name it in jit's static_argnames"
            )

    def _require_width(self, name: str, dtype: np.dtype[Any]) -> None:
        if (narrowed := _NARROWED.get(dtype.name)) and not jax.config.jax_enable_x64:
            raise TypeError(
                f"{self.op.__name__}: {name} is {dtype.name}, which JAX would narrow to "
                f'{narrowed}: call jax.config.update("jax_enable_x64", True), or use {narrowed}'
            )


def _is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def _to_host(value: Any) -> Any:
    return value.tolist() if isinstance(value, jax.Array) else value


def _describe(array: Any) -> Spec:
    return Spec(tuple(array.shape), _SCHEMA_NAMES[array.dtype])


@dataclass(frozen=True)
class _Call:
    """All of a call but its arrays, which are Specs here. It is what `jit` caches by."""

    name: str
    words: bytes
    specs: tuple[Spec, ...]
    adapter: _Adapter = field(compare=False)
    arguments: Values = field(compare=False)
    results: Values = field(compare=False)


@functools.partial(jax.jit, static_argnums=0)
def _apply(call: _Call, *arrays: Any) -> list[Any]:
    """The results' arrays, in the order of their leaves."""
    adapter, schema = call.adapter, call.adapter.schema

    def with_params(values: Values, items: Sequence[Any]) -> list[jax_sharding.Named]:
        params = {param.name: param for param in (*schema.inputs, *schema.outputs)}
        return list(zip([params[name] for name, _ in leaves(values, Spec)], items, strict=True))

    inputs = with_params(call.arguments, arrays)
    for param, array in inputs:
        if jax_sharding.manual_axes(array).unreduced:
            raise TypeError(
                f"{adapter.op.__name__}: {param.name} is a partial sum: reduce it with jax.lax.psum"
            )
    unified = jax_sharding.unify(arrays)
    if any(output.view for output in schema.outputs) and adapter.gradient.op is None:
        results = _execute(call, *unified)
    elif any(spec.dtype in dtypes.DIFFERENTIABLE for _, spec in leaves(call.results, Spec)):
        results = _differentiable(call, *unified)
    else:
        results = _execute(call, *jax.lax.stop_gradient(unified))
    return [jax_sharding.shard(*pair, inputs) for pair in with_params(call.results, results)]


def _execute(call: _Call, *arrays: Any) -> list[Any]:
    adapter, results = call.adapter, leaves(call.results, Spec)
    if views := [output.view for output in adapter.schema.outputs if output.view]:
        arguments = refill(call.arguments, Spec, arrays)
        pairs = zip(views, results, strict=True)
        return [jax.numpy.reshape(arguments[view], spec.shape) for view, (_, spec) in pairs]
    return _custom_call(call, (), arrays)


def _custom_call(call: _Call, batch: tuple[int, ...], arrays: Sequence[Any]) -> list[Any]:
    """Each array has a leading dim for each of `batch`, of that size or 1. The handler loops."""
    inputs, results = leaves(call.arguments, Spec), leaves(call.results, Spec)
    changed = [index for index, (name, _) in enumerate(inputs) if name in call.adapter.mutated]
    aliases = {old: new for new, old in enumerate(changed, len(results) - len(changed))}

    def run(*arrays: Any) -> list[Any]:
        types = [
            jax_sharding.result_type((*batch, *y.shape), dtypes.to_numpy(y.dtype), arrays)
            for _, y in results
        ]
        function = jax.ffi.ffi_call(_TARGET, types, input_output_aliases=aliases)
        return list(function(*arrays, op=call.name, words=np.frombuffer(call.words, np.int64)))

    # JAX's own rule for a custom call overlooks that a batch may lie along a mesh axis.
    def run_batch(size: int, is_batched: list[bool], *arrays: Any) -> tuple[list[Any], list[bool]]:
        items = [  # Each item needs its own copy of what the op changes.
            x if on else jax.lax.broadcast(x, [size if changed else 1])
            for x, on in zip(arrays, is_batched, strict=True)
        ]
        return _custom_call(call, (size, *batch), jax_sharding.unify(items)), [True] * len(results)

    batchable = jax.custom_batching.custom_vmap(run)
    batchable.def_vmap(run_batch)
    return list(batchable(*arrays))


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Recorded:
    """What the backward pass needs besides arrays."""

    needed: list[str]
    """The inputs that are being differentiated."""
    kept: Values
    """The gradient op's arguments, without their arrays."""


def _forward(call: _Call, *primals: Any) -> tuple[list[Any], Any]:
    adapter, arrays = call.adapter, [primal.value for primal in primals]
    names = [name for name, _ in leaves(call.arguments, Spec)]
    needed = [name for name, primal in zip(names, primals, strict=True) if primal.perturbed]
    wanted = [p.saved or call.results[p.name] is not None for p in adapter.schema.outputs]
    saving = adapter.plan(call.arguments, wanted)
    # Differentiable itself, for a second derivative's sake.
    results = refill(saving.results, Spec, _differentiable(saving, *arrays))
    kept = adapter.gradient.keep(refill(call.arguments, Spec, arrays) | results, _describe)
    returned = {name: results[name] for name, spec in call.results.items() if spec is not None}
    kept, residuals = split(kept, jax.Array)
    return [array for _, array in leaves(returned, jax.Array)], (_Recorded(needed, kept), residuals)


def _backward(call: _Call, saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    (recorded, residuals), gradient = saved, call.adapter.gradient
    inputs, zero = leaves(call.arguments, Spec), jax.custom_derivatives.SymbolicZero
    upstream, reached = [], False
    for (name, spec), grad in zip(leaves(call.results, Spec), cotangents, strict=True):
        if isinstance(grad, zero) or spec.dtype not in dtypes.DIFFERENTIABLE:
            grad = jax.numpy.zeros(spec.shape, dtypes.to_numpy(spec.dtype))
        elif name in call.adapter.mutated:
            raise NotImplementedError(
                f"{call.adapter.op.__name__}: the loss depends on the new value of {name}, but an "
                "op has no gradient through a mut input: pass it through jax.lax.stop_gradient"
            )
        elif obstacle := gradient.obstacle(name, recorded.needed):
            raise NotImplementedError(obstacle)
        else:
            reached = True
        if name in gradient.takes:
            upstream.append((name, _conjugate(grad)))
    if not reached or call.adapter.backward is None:
        return (None,) * len(inputs)
    arguments = gradient.arguments(refill(recorded.kept, Slot, residuals), upstream)
    results = call.adapter.backward.call(arguments, gradient.wanted(recorded.needed))
    results = each(_conjugate, results, jax.Array)
    return gradient.spread(results, [name for name, _ in inputs], recorded.needed)


def _conjugate(grad: Any) -> Any:
    """JAX's complex cotangents are the conjugates of PyTorch's gradients, which OL_GRAD follows."""
    return jax.numpy.conj(grad) if jax.numpy.iscomplexobj(grad) else grad


_differentiable = jax.custom_vjp(_execute, nondiff_argnums=(0,))
_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
