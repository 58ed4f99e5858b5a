"""Applies rewrite rules to a graph, in sweeps that each visit every operation once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from oarlock.runtime.ir.builder import Builder
from oarlock.runtime.ir.graph import Graph, flat, mapped
from oarlock.runtime.ir.values import Operation, Value

Rule: TypeAlias = Callable[["Editor", Operation], Any]
"""Gives what replaces a call's outputs, a value or a list of them, or None to leave it alone."""
Rules: TypeAlias = Mapping[str, Sequence[Rule]]
"""By the op that they apply to: a built-in's bare name, another op's full name, or ANY_OP."""

ANY_OP = "*"


class Editor(Builder):
    """A copy of a valid graph, which shares only its arrays, and never writes to them.

    A rule looks at an operation and at those before it, and adds new ones as an importer does. An
    operation is removed as soon as nothing reads it. A name passes only to a value with the same
    contents.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        named = self.inline(graph, [*map(self.input, graph.inputs)])
        self._outputs = [(spec, named[spec.name]) for spec in graph.outputs]
        for _, y in self._outputs:
            y.readers += 1
        _remove_dead(self.operations)

    def again(self, call: Operation, /, **changes: Any) -> Any:
        """Calls the same op, with some of its arguments changed."""
        arguments = {**call.attributes, **call.inputs, **changes}
        return self.call(call.op, _list_size=len(call.writes), **arguments)

    def sweep(self, rules: Rules) -> None:
        """Offers each operation to its op's rules, up to the first that replaces it."""
        if not rules:
            return
        pending, self.operations = self.operations, []
        revised: set[Value] = set()
        general = rules.get(ANY_OP, ())
        for call in pending:
            if not call.is_live:
                continue
            for x in call.reads:
                if x.successor or x in revised:
                    self._reconnect(call, revised)
                    break
            self._name, self._origin = call.name, call.origin
            for rule in (*rules.get(call.builtin or call.op, ()), *general):
                if self._apply(rule, call):
                    break
            else:
                self.operations.append(call)

    def graph(self) -> Graph:
        """The rewritten graph. It ends the editing."""
        return self.finish(self._outputs)

    def _apply(self, rule: Rule, call: Operation) -> bool:
        before = len(self.operations)
        result = rule(self, call)
        if result is not None:
            news = result if isinstance(result, list | tuple) else [result]
            for old, new in zip(call.writes, news, strict=True):
                old.successor, new.readers, old.readers = new, new.readers + old.readers, 0
                if new.name is None:
                    new.name = old.name
            _remove_dead([call])
        if len(self.operations) > before:
            _remove_dead(self.operations[before:])
        return result is not None

    def _reconnect(self, call: Operation, revised: set[Value]) -> None:
        """Makes a call read what has replaced its inputs, and infers again if that tells more."""
        old, call.inputs = call.reads, mapped(call.inputs, Value.current)
        call.reads = flat(call.inputs)
        if revised.isdisjoint([*old, *call.reads]) and _facts(old) == _facts(call.reads):
            return
        before = _facts(call.writes)
        self._infer(call)
        if before != _facts(call.writes):
            revised.update(call.writes)


def _remove_dead(calls: Iterable[Operation]) -> None:
    """Dead code elimination, from these operations back towards the inputs."""
    pending = list(calls)
    while pending:
        call = pending.pop()
        if call.is_live and not any(y.readers for y in call.writes):
            call.is_live = False
            for x in map(Value.current, call.reads):
                x.readers -= 1
                if not x.readers:
                    x.array = None
                    pending += [x.writer] if x.writer else []


def _facts(values: list[Value]) -> list[Any]:
    """All that inference reads of them. To numpy, None equals float64."""
    return [(x.dtype is None, x.dtype, x.sizes, x.items, x.array is None) for x in values]
