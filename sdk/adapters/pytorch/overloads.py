"""The two overloads of an op in PyTorch's dispatcher, and how a call passes through either.

`default` is the user's. `general` also returns the `saved` outputs, leaves out those that nobody
wants, and takes leading batch dims; only the autograd and vmap rules call it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from oarlock.adapters import marshalling, shapes
from oarlock.adapters.gradients import Gradient
from oarlock.adapters.pytorch import signatures
from oarlock.adapters.pytorch.autocast import Autocast
from oarlock.adapters.pytorch.kernels import Request
from oarlock.adapters.shapes import Values
from oarlock.op_registry.introspection import schema_of
from oarlock.op_registry.op import Op

library = torch.library.Library("oarlock", "FRAGMENT")


class Overloads:
    """Defines them, without kernels. `backward` has those of the op's gradient."""

    def __init__(self, op: Op, name: str, backward: Overloads | None) -> None:
        schema = schema_of(op)
        self.op, self.schema, self.gradient, self.backward = op, schema, Gradient(op), backward
        self.autocast = Autocast(op)
        self.mutated = {param.name for param in schema.inputs if param.mut}
        if self.mutated and any(output.is_list for output in schema.outputs):
            raise TypeError(
                f"{op.__name__}: PyTorch cannot trace an op that has a mut input and returns a list"
            )
        self.is_view = any(output.view for output in schema.outputs)
        # As one of PyTorch's own views, it needs no rule.
        self.aliases = self.is_view and backward is None
        self.saves = any(output.saved for output in schema.outputs)
        self.as_ints = [p.name for p in schema.inputs if signatures.passes_as_ints(schema, p)]
        self.dtypes = [param.name for param in schema.inputs if param.kind == "dtype"]

        self._names = [param.name for param in schema.inputs]
        self._outputs = [param.name for param in schema.outputs]
        self._returned = tuple(not output.saved for output in schema.outputs)
        self._defaults = {
            p.name: getattr(torch, p.default.name) if p.kind == "dtype" and p.default else p.default
            for p in schema.inputs
        }
        # Whether `default` says all that `general` would, for a call without a batch.
        self._is_plain = not self.saves and not any(output.optional for output in schema.outputs)
        models = {output.name: shapes.model_of(schema, output) for output in schema.outputs}
        self.may_be_void = [
            output for output in schema.outputs if (model := models[output.name]) and model.optional
        ]

        signature = signatures.plain_signature(op.__name__, schema, aliasing=self.aliases)
        tags = [torch.Tag.pt2_compliant_tag]
        if any(output.bounded for output in schema.outputs):  # The host waits for its length.
            tags.append(torch.Tag.cudagraph_unsafe)
        self.default = _define(name, "default", signature, tags)
        self.general = _define(name, "general", signatures.general_signature(schema), tags)
        self.stand_ins = signatures.stand_ins(schema)
        """The inputs for which None means that they weren't given."""

    def request(self, overload: Any, args: Sequence[Any]) -> Request:
        """The call that the dispatcher made with these arguments."""
        given = dict(zip(self._names, args, strict=False))
        if overload is self.general:
            return Request(self.op, self.schema, given, args[-2], args[-1])
        # The dispatcher leaves out the last arguments where they are the defaults.
        arguments = self._defaults | given
        for param in self.stand_ins:
            if arguments[param.name] is None:
                if not param.has_default:
                    raise TypeError(
                        f"{self.op.__name__}: {param.name} is missing, expected {param.text}"
                    )
                arguments[param.name] = self._defaults[param.name]
        return Request(self.op, self.schema, arguments, self._returned, 0)

    def route(self, request: Request) -> tuple[Any, tuple[Any, ...]]:
        """The simpler overload that can serve a request, and its arguments."""
        if self._is_plain and not request.levels:
            return self.default, (*request.arguments.values(),)
        return self.general, (*request.arguments.values(), request.wanted, request.levels)

    def call(self, request: Request) -> Values:
        """Dispatches a request."""
        overload, args = self.route(request)
        return self.unpack(overload, overload(*args), request)

    def pack(self, overload: Any, outputs: Values) -> Any:
        """What the overload returns. An empty tensor stands in where it can't return None."""
        results, is_general = [], overload is self.general
        for param in self.schema.outputs:
            value = outputs[param.name]
            if param.saved and not is_general:
                continue
            if value is None and (is_general or param.is_list or not param.optional):
                value = [] if param.is_list else torch.empty(0)
            results.append(value)
        return marshalling.as_returned(results)

    def unpack(self, overload: Any, returned: Any, request: Request) -> Values:
        """The inverse of `pack`."""
        if self._is_plain and not self.may_be_void:
            values = (returned,) if len(self._outputs) == 1 else returned or ()
            return dict(zip(self._outputs, values, strict=True))
        count = len(self._outputs) if overload is self.general else sum(self._returned)
        remaining, outputs = iter([returned] if count == 1 else returned or ()), {}
        for name, is_returned, on in zip(
            self._outputs, self._returned, request.wanted, strict=True
        ):
            value = next(remaining) if is_returned or overload is self.general else None
            outputs[name] = value if on else None
        for output in self.may_be_void:
            if shapes.is_void(self.schema, output, request.arguments):
                outputs[output.name] = None
        return outputs


def _define(name: str, overload: str, signature: str, tags: list[Any]) -> Any:
    suffix = "" if overload == "default" else f".{overload}"
    library.define(name + suffix + signature, tags=tags)
    return getattr(getattr(torch.ops.oarlock, name), overload)
