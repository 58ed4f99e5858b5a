"""Applies rules to a graph, in sweeps that each visit every call once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from oarlock.runtime.ir.builder import Builder, Names, bind
from oarlock.runtime.ir.calls import Call, Tensor, Tensors, flat, items_of
from oarlock.runtime.ir.graph import Graph, Node, Values
from oarlock.runtime.ir.schemas import builtin_name, plain_attribute, schema_of
from oarlock.runtime.ir.shape_inference import infer
from oarlock.runtime.ir.sizes import Unknown

Rule: TypeAlias = Callable[["Editor", Call], Any]
"""Gives what replaces a call's outputs, a tensor or a list of them, or None to leave it alone."""
Rules: TypeAlias = Mapping[str, Sequence[Rule]]
"""By the op that they apply to: a built-in's bare name, another op's full name, or ANY_OP."""

ANY_OP = "*"


class Editor(Builder):
    """A copy of a valid graph, which shares only its arrays, and never writes to them.

    A rule looks at a call and at those before it, and makes new calls as an importer does. A call
    goes as soon as nothing reads it. A name passes only to a tensor with the same contents.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._specs = list(graph.inputs), list(graph.outputs)
        self.calls: list[Call] = []
        self._origin = 0
        named = {name: self.constant(array, name=name) for name, array in graph.constants.items()}
        for spec in graph.inputs:
            x = named[spec.name] = Tensor(self._deferred, spec.dtype, None, name=spec.name)
            if spec.shape is not None:
                # Nothing makes a feed obey the names of dims, so they prove nothing.
                x.shape = tuple(None if isinstance(n, str | None) else int(n) for n in spec.shape)
                x.sizes = tuple(Unknown() if n is None else n for n in x.shape)
        for index, node in enumerate(graph.nodes):
            named.update((x, Tensor(self._deferred, None, None, name=x)) for x in node.writes())
            self._source, self._origin = node.name, index
            params = {param.name: param for param in schema_of(node.op).inputs}
            attributes = {k: plain_attribute(params[k], v) for k, v in node.attributes.items()}
            inputs, outputs = (_each(side, named.get) for side in (node.inputs, node.outputs))
            self._append(node.op, inputs, attributes, outputs)
        self._taken = set(named)
        self._feeds = {named[spec.name] for spec in graph.inputs}
        self._results = [named[spec.name] for spec in graph.outputs]
        for y in self._results:
            y.readers += 1
        self._drop_unread(self.calls)

    def constant(self, data: Any, dtype: Any = None, name: str | None = None) -> Tensor:
        array = np.asarray(data, dtype)
        x = Tensor(self._deferred, array.dtype, array.shape, array, name)
        x.sizes, x.items = array.shape, items_of(array)
        return x

    def call(self, op: str, /, *args: Any, list_size: int = 0, **kwargs: Any) -> Any:
        schema = schema_of(op)
        inputs, attributes = self._arguments(schema, bind(op, schema, args, kwargs))
        outputs: Tensors = {}
        for param in schema.outputs:
            if not param.saved:
                count = list_size if param.is_list else 1
                made = [Tensor(self._deferred, None, None) for _ in range(count)]
                outputs[param.name] = made if param.is_list else made[0]
        self._append(op, _each(inputs, _current), attributes, outputs)
        results = tuple(outputs.values())
        return results[0] if len(results) == 1 else results

    def again(self, call: Call, **changes: Any) -> Any:
        """Calls the same op, with some of its arguments changed."""
        arguments = {**call.attributes, **call.inputs, **changes}
        return self.call(call.op, list_size=len(call.writes), **arguments)

    def sweep(self, rules: Rules) -> None:
        """Offers each call to its op's rules, up to the first that replaces it."""
        if not rules:
            return
        pending, self.calls = self.calls, []
        revised: set[Tensor] = set()
        general = rules.get(ANY_OP, ())
        for call in pending:
            if not call.is_live:
                continue
            if [x for x in call.reads if x.successor or x in revised]:
                _reconnect(call, revised)
            self._source, self._origin = call.name, call.origin
            for rule in (*rules.get(call.builtin or call.op, ()), *general):
                if self._apply(rule, call):
                    break
            else:
                self.calls.append(call)

    def graph(self) -> Graph:
        """The graph as it now is."""
        inputs, outputs = self._specs
        results = [_current(y) for y in self._results]
        # Outputs keep their names, so of two that are now one tensor, one is a view of the other.
        claimed = self._feeds | {
            y for y, x in zip(results, outputs, strict=True) if y.name == x.name
        }
        for i, (y, spec) in enumerate(zip(results, outputs, strict=True)):
            if y.name != spec.name and y in claimed:
                self._source = spec.name
                results[i] = self.expand_dims(y, [])
            results[i].name = spec.name
            claimed.add(results[i])

        graph = Graph(inputs, outputs)
        value_names, node_names = Names(self._taken), Names(())
        calls = [call for call in self.calls if call.is_live]
        for call in calls:
            for param, x in [*call.inputs.items(), *call.outputs.items()]:
                for part in x if isinstance(x, list) else [x]:
                    if part.name is None:
                        part.name = value_names.fresh(f"{call.name or call.op}/{param}")
            reads: Values = _each(call.inputs, lambda x: x.name)
            writes: Values = _each(call.outputs, lambda x: x.name)
            attributes = _each(call.attributes, lambda value: value)
            name = call.name and node_names.fresh(call.name)
            graph.nodes.append(Node(call.op, reads, attributes, writes, name))
        for x in [*(x for call in calls for x in call.reads), *results]:
            if x.name is not None and x.array is not None:
                graph.constants[x.name], x.array = x.array, None  # Cycles would keep it alive.
        return graph

    def _append(
        self, op: str, inputs: Tensors, attributes: dict[str, Any], outputs: Tensors
    ) -> None:
        place = self._source, self._origin
        call = Call(op, builtin_name(op), schema_of(op), inputs, attributes, outputs, *place)
        for x in call.reads:
            x.readers += 1
        for y in call.writes:
            y.writer = call
        infer(call)
        self.calls.append(call)

    def _apply(self, rule: Rule, call: Call) -> bool:
        before = len(self.calls)
        result = rule(self, call)
        if result is not None:
            news = result if isinstance(result, list | tuple) else [result]
            for old, new in zip(call.writes, news, strict=True):
                old.successor, new.readers, old.readers = new, new.readers + old.readers, 0
                if new.name is None:
                    new.name = old.name
            self._drop_unread([call])
        if len(self.calls) > before:
            self._drop_unread(self.calls[before:])
        return result is not None

    def _drop_unread(self, calls: Iterable[Call]) -> None:
        pending = list(calls)
        while pending:
            call = pending.pop()
            if call.is_live and not any(y.readers for y in call.writes):
                call.is_live = False
                for x in map(_current, call.reads):
                    x.readers -= 1
                    if not x.readers:
                        x.array = None
                        pending += [x.writer] if x.writer else []


def _reconnect(call: Call, revised: set[Tensor]) -> None:
    """Makes a call read what has replaced its inputs, and infers again only if that tells more."""
    old, call.inputs = call.reads, _each(call.inputs, _current)
    call.reads = flat(call.inputs)
    if revised.isdisjoint([*old, *call.reads]) and _facts(old) == _facts(call.reads):
        return
    before = _facts(call.writes)
    infer(call)
    if before != _facts(call.writes):
        revised.update(call.writes)


def _facts(tensors: list[Tensor]) -> list[Any]:
    """All that inference reads of them. To numpy, None equals float64."""
    return [(x.dtype is None, x.dtype, x.sizes, x.items, x.array is None) for x in tensors]


def _current(x: Tensor) -> Tensor:
    while x.successor:
        x = x.successor
    return x


def _each(arguments: Mapping[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
    return {
        param: [function(x) for x in part] if isinstance(part, list) else function(part)
        for param, part in arguments.items()
    }
