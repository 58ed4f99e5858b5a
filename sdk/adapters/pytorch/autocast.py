"""Under `torch.autocast`, casts an op's floating-point arguments to dtypes that it has kernels for.

Autocast hands an op any mix of float32 and a 16-bit dtype. A call that is valid stays as it is.
Any other runs in float32 if the op can, and else in autocast's dtype.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from oarlock.adapters.marshalling import pinned_variant
from oarlock.adapters.pytorch.kernels import DTYPES, SCHEMA_NAMES
from oarlock.adapters.shapes import Values
from oarlock.op_registry import introspection
from oarlock.op_registry.op import Op
from oarlock.op_registry.schema import Param

_DEVICES = ("cpu", "cuda")
_NARROW = (torch.float16, torch.bfloat16)
# Autocast itself leaves every other dtype alone, such as float64, 8-bit floats and complex.
_CASTABLE = {"f16", "bf16", "f32"}

Given = tuple[tuple[str, str | None], ...]
"""The name and dtype of each tensor and `dtype[U]` attribute. None is a dtype that no op takes."""


class Autocast:
    """The casts of one op."""

    def __init__(self, op: Op) -> None:
        self._op = op
        self._params = {param.name: param for param in introspection.schema_of(op).inputs}
        self._plans: dict[tuple[Given, str, str], dict[str, Any]] = {}

    def call(self, dispatch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `dispatch` with the arguments cast, if autocast is on for their device."""
        given, device = self._survey(dict(zip(self._params, args, strict=False)) | kwargs)
        if device not in _DEVICES or not torch.is_autocast_enabled(device):
            return dispatch(*args, **kwargs)
        plan = self._plan(given, device, SCHEMA_NAMES.get(torch.get_autocast_dtype(device), "f32"))
        if not plan:
            return dispatch(*args, **kwargs)
        copies: dict[tuple[int, Any], Any] = {}  # A tensor that is passed twice stays one tensor.
        changed = []

        def cast(name: str, value: Any) -> Any:
            if name in plan and isinstance(value, list | tuple):
                return [cast(name, item) for item in value]
            if name not in plan or not isinstance(value, torch.Tensor) or value.dtype == plan[name]:
                return value
            if (key := (id(value), plan[name])) not in copies:
                copies[key] = value.to(plan[name])
            if self._params[name].mut:
                changed.append((value, copies[key]))
            return copies[key]

        returned = dispatch(
            *map(cast, itertools.chain(self._params, itertools.repeat("")), args),
            **{name: cast(name, value) for name, value in kwargs.items()},
        )
        for tensor, copy in changed:
            tensor.copy_(copy)
        return returned

    def widen(self, arguments: Values) -> Values:
        """A gradient op's arguments, in float32 where it has no kernel for their 16-bit dtype.

        The forward call can't choose for it: under `vmap` or reentrant checkpointing, it doesn't
        know that a backward pass will follow. Autograd narrows the results again.
        """
        if not any(map(_is_narrow, arguments.values())):
            return arguments
        widened = dict(arguments)
        for name, dtype in self._plan(*self._survey(arguments), "f32").items():
            if isinstance(value := arguments[name], list):
                widened[name] = [item.to(dtype) for item in value]
            else:
                widened[name] = value.to(dtype) if isinstance(value, torch.Tensor) else dtype
        return widened

    def _survey(self, arguments: Values) -> tuple[Given, str]:
        """The arguments' dtypes, and their type of device."""
        given, device = [], "cpu"
        for name, param in self._params.items():
            value = arguments.get(name)
            if param.kind == "dtype":
                if value is None and param.default and not (param.optional and name in arguments):
                    value = getattr(torch, param.default.name)
                if isinstance(value, torch.dtype):
                    given.append((name, SCHEMA_NAMES.get(value)))
            elif param.kind == "tensor":
                for item in value if isinstance(value, list | tuple) else [value]:
                    if isinstance(item, torch.Tensor):
                        given.append((name, SCHEMA_NAMES.get(item.dtype)))
                        device = device if item.is_cpu else item.device.type
        return tuple(given), device

    def _plan(self, given: Given, device: str, low: str) -> dict[str, Any]:
        """The `torch.dtype` for each parameter that needs a cast."""
        if (plan := self._plans.get(key := (given, device, low))) is None:
            plan = self._plans[key] = self._choose(*key)
        return plan

    def _choose(self, given: Given, device: str, low: str) -> dict[str, Any]:
        """Empty if no cast helps, so that the op's own error names the user's dtypes."""
        variables: dict[str, list[tuple[Param, str | None]]] = {}
        fixed = {}
        for name, dtype in given:
            param = self._params[name]
            if param.variable:
                variables.setdefault(param.variable, []).append((param, dtype))
            elif param.dtype in _candidates([(param, dtype)], low):
                fixed[name] = param.dtype
        choices = itertools.product(*(_candidates(uses, low) for uses in variables.values()))
        bindings = [dict(zip(variables, choice, strict=True)) for choice in choices]
        bindings = _with_kernels(self._op, device, bindings)
        if not bindings:
            return {}
        chosen = fixed | {p.name: bindings[0][v] for v, uses in variables.items() for p, _ in uses}
        return {
            name: DTYPES[target]
            for name, dtype in given
            if (target := chosen.get(name)) and target != dtype
        }


def _is_narrow(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_narrow, value))
    return getattr(value, "dtype", value) in _NARROW


def _candidates(uses: Sequence[tuple[Param, str | None]], low: str) -> list[str | None]:
    """The dtypes that these arguments may all be given, best first."""
    present = {dtype for _, dtype in uses}
    as_it_is = [*present] if len(present) == 1 else []
    if not present <= _CASTABLE:
        return as_it_is
    if asked := [dtype for param, dtype in uses if _is_asked_for(param)]:
        candidates = asked[:1]
    else:
        candidates = [*as_it_is, "f32", low]
    # A `mut` tensor may be a large cache, so the others follow it. It is never narrowed, which
    # would round the elements that the op leaves alone.
    if changed := {dtype for param, dtype in uses if param.mut}:
        lossless = [*changed, "f32"] if len(changed) == 1 else ["f32"]
        return [dtype for dtype in lossless if not asked or dtype in candidates]
    return candidates


def _is_asked_for(param: Param) -> bool:
    """Whether it is a dtype that the user gave. Those that OL_GRAD adds follow the tensors."""
    return param.kind == "dtype" and not (param.source and param.source[0] == "dtype")


def _with_kernels(
    op: Op, device: str, bindings: list[dict[str, str | None]]
) -> list[dict[str, str | None]]:
    """Those for which the op has a kernel at every size: in its pinned variant, or its default."""
    library = introspection.library_of(op)
    name, target = pinned_variant(op)
    if device == "cuda" and "cuda" in introspection.device_targets_of(library):
        target = "cuda"
    targets = [target] if target else introspection.targets_of(library)
    variants = introspection.variants_of(op, targets[0]) if targets else []
    variant = next((x for x in variants if x.name == name), variants[0] if variants else None)
    if variant is None or not variant.dtypes:
        return bindings
    return [
        binding
        for binding in bindings
        if any(
            all(kernel.get(variable) in (None, dtype) for variable, dtype in binding.items())
            for kernel in variant.dtypes
        )
    ]
