"""What an op's gradient takes from the forward call, and what stops it, in any framework."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from oarlock.adapters.marshalling import pinned_variant
from oarlock.adapters.shapes import Spec, Values
from oarlock.op_registry.introspection import device_targets_of, library_of, schema_of, variants_of
from oarlock.op_registry.op import Op


def gradient_of(op: Op) -> Op | None:
    """Its gradient op. If `using` sends it to a card or the simulator, that goes along."""
    _, target = pinned_variant(op)
    if op.grad and target in device_targets_of(library_of(op)) and variants_of(op.grad, target):
        return op.grad.using(f"@{target}")
    return op.grad


class Gradient:
    """The wiring between an op and its OL_GRAD op, which it may lack."""

    def __init__(self, forward: Op) -> None:
        self.op = gradient_of(forward)
        self._name = forward.__name__
        schema = schema_of(forward)
        self._shapes = {param.name for param in schema.inputs if param.kind == "shape"}
        self._saved = {param.name for param in schema.outputs if param.saved}
        derived = schema_of(self.op) if self.op else None
        inputs, outputs = (derived.inputs, derived.outputs) if derived else ((), ())
        self._needs = {param.name: param.source for param in inputs if param.source}
        # Both by the name of the forward op's parameter.
        self.takes = {of: name for name, (role, of) in self._needs.items() if role == "grad_output"}
        self.yields = {param.source[1]: param for param in outputs if param.source}
        tensors = {param.name for param in schema.inputs if param.kind == "tensor"}
        results = {param.name for param in schema.outputs}
        self.is_complete = bool(self.op and tensors <= {*self.yields} and results <= {*self.takes})
        """Whether no call can meet an obstacle."""

    def keep(self, values: Mapping[str, Any], describe: Callable[[Any], Spec]) -> Values:
        """The gradient op's arguments, out of the forward's arguments and outputs.

        Each `grad_<output>` is None or an empty list, for `arguments` to fill in.
        """
        kept: Values = {}
        for name, (role, of) in self._needs.items():
            value = values[of]
            if role == "grad_output":
                kept[name] = [] if isinstance(value, list) else None
                continue
            if value is None or role in ("input", "output") or of in self._shapes:
                kept[name] = value
                continue
            specs = [describe(item) for item in (value if isinstance(value, list) else [value])]
            if role == "dtype":
                kept[name] = specs[0].dtype if specs else None
            else:
                kept[name] = [s.shape for s in specs] if isinstance(value, list) else specs[0].shape
        return kept

    def arguments(self, kept: Values, upstream: Iterable[tuple[str, Any]]) -> Values:
        """What was kept, with the gradient of each output tensor, given by its output's name."""
        arguments = dict(kept)
        for output, grad in upstream:
            name = self.takes[output]
            arguments[name] = grad if kept[name] is None else [*arguments[name], grad]
        return arguments

    def wanted(self, needed: Collection[str]) -> list[bool]:
        """Whether to compute each of the gradient op's outputs, when these inputs need theirs."""
        return [of in needed or not param.optional for of, param in self.yields.items()]

    def spread(
        self, results: Mapping[str, Any], names: Sequence[str], needed: Collection[str]
    ) -> tuple[Any, ...]:
        """A gradient or None for each input tensor. A list's name stands once for each tensor."""
        found = []
        for index, name in enumerate(names):
            grad = results[self.yields[name].name] if name in needed else None
            found.append(grad[index - names.index(name)] if isinstance(grad, list) else grad)
        return tuple(found)

    def obstacle(self, output: str, needed: Collection[str]) -> str | None:
        """Why no gradient can flow from this output to all of those inputs, if none can."""
        if self.op is None:
            second = ", which a second derivative needs" if self._name.endswith("_grad") else ""
            return f"{self._name} has no gradient{second}: give it an OL_GRAD"
        if output in self._saved:
            return (
                f"{self._name}: a second derivative would pass through the saved output {output}, "
                "which has no gradient: let OL_GRAD compute it again from the inputs"
            )
        if output not in self.takes:
            return (
                f"{self._name}: the loss depends on {output}, but OL_GRAD doesn't take "
                f"grad_{output}: add it, or stop the gradient at {output}"
            )
        for name in needed:
            if name not in self.yields:
                return (
                    f"{self._name}: {name} needs a gradient, but OL_GRAD yields no grad_{name}: "
                    f"add it, or stop the gradient at {name}"
                )
        return None
