"""Rewrite rules that are written as two functions of ops: a pattern, and what replaces it."""

from __future__ import annotations

import functools
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from oarlock.builtin_ops import catalog
from oarlock.op_registry import locks
from oarlock.op_registry.op import Op
from oarlock.runtime.ir.graph import ModelError
from oarlock.runtime.ir.operands import from_front
from oarlock.runtime.ir.schemas import bind, builtin_name, plain_attribute, schema_of
from oarlock.runtime.ir.values import Operation, Value
from oarlock.runtime.passes.editing import Editor

MOST_CALLS = 64
"""In a pattern, counting each time that a shared part is read."""
_COMMUTATIVE = ("add", "equal", "logical_and", "logical_or", "maximum", "minimum", "multiply")


class Builtin(NamedTuple):
    """Stands for a built-in op in a pattern or a replacement, without building it."""

    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        symbol = next(x for x in args if isinstance(x, Term | Value))
        hook: Callable[..., Any] = symbol._oarlock_call
        return hook(self, args, kwargs)


def builtin(name: str) -> Builtin:
    """`ol.ops.<name>`, for rules that are made before any family is built."""
    return Builtin(f"{catalog.LIBRARY}.{name}")


def _operator(name: str, *, reflected: bool = False) -> Callable[[Term, Any], Any]:
    op = builtin(name)
    return lambda self, other: op(other, self) if reflected else op(self, other)


@dataclass(eq=False)
class Term:
    """A part of a pattern: a call of an op, a choice of other terms, or a parameter."""

    op: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    choices: Sequence[Term] = ()
    name: str = ""
    is_constant: bool = False

    def _oarlock_call(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Term:
        schema = schema_of(op.name)
        if sum(not output.saved for output in schema.outputs) != 1 or schema.outputs[0].is_list:
            raise TypeError(f"each op of a pattern has one output, but {op.name} is {schema.text}")
        arguments = bind(op.name, schema, args, kwargs)
        for param in schema.inputs:
            given = arguments.get(param.name, param.default)
            if param.kind != "tensor" and given is not None and not isinstance(given, Term):
                given = plain_attribute(param, given)
            arguments[param.name] = given
        if builtin_name(op.name) == "power" and np.array_equal(arguments["b"], 2):
            return either(Term(op.name, arguments), arguments["a"] * arguments["a"])
        return Term(op.name, arguments)

    @locks.cached_property
    def writers(self) -> frozenset[str]:
        """The ops that may write a tensor which it matches. Empty for a parameter."""
        return frozenset([self.op] if self.op else ()).union(*(x.writers for x in self.choices))

    @locks.cached_property
    def needs(self) -> frozenset[str]:
        """The ops that every match of it has."""
        if self.choices:
            return frozenset.intersection(*(choice.needs for choice in self.choices))
        return self.writers.union(*(x.needs for x in self.arguments.values() if type(x) is Term))

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a pattern may only pass its parameters to ops")

    __array__ = __bool__ = __float__ = _refuse
    __array_priority__ = 100  # numpy's operators then leave `array + term` to this class
    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)

    def __neg__(self) -> Any:
        return builtin("negative")(self)


def either(*choices: Term) -> Term:
    """Matches what any of these does."""
    return Term(choices=choices)


class _Match(NamedTuple):
    bound: dict[Term, Any]
    calls: frozenset[Operation]

    def binding(self, term: Term, value: Any) -> Iterator[_Match]:
        if term not in self.bound:
            yield _Match({**self.bound, term: value}, self.calls)
        elif self.bound[term] is value or (term.is_constant and _equal(self.bound[term], value)):
            yield self


class Rewrite:
    """A rule, in the form that `rt.add_rewrite_rule` describes."""

    def __init__(self, pattern: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        self._replacement, self._name = replacement, getattr(pattern, "__name__", repr(pattern))
        params = list(inspect.signature(pattern).parameters.values())
        if isinstance(pattern, Op):
            params = [param for param in params if param.kind != param.KEYWORD_ONLY]  # `out`
        if any(param.kind in (param.VAR_POSITIONAL, param.VAR_KEYWORD) for param in params):
            raise TypeError(f"the pattern {self._name} must name each of its parameters")
        terms = [Term(name=p.name, is_constant=p.kind == p.KEYWORD_ONLY) for p in params]
        self._tensors = [term for term in terms if not term.is_constant]
        self._constants = {term.name: term for term in terms if term.is_constant}
        self._root: Term = pattern(*self._tensors, **self._constants)
        if not isinstance(self._root, Term) or self._root.name:
            raise TypeError(f"the pattern {self._name} must return the result of one op")
        self._check(terms)

    def _check(self, parameters: list[Term]) -> None:
        unused, pending, count = set(parameters), [self._root], 0
        while pending:
            part = pending.pop()
            if isinstance(part, list | tuple):
                pending += part
            elif isinstance(part, Term):
                unused.discard(part)
                pending += [*part.arguments.values(), *part.choices[:1]]
                if (count := count + bool(part.op)) > MOST_CALLS:
                    raise ValueError(f"the pattern {self._name} has over {MOST_CALLS} calls")
        if unused:
            names = ", ".join(sorted(term.name for term in unused))
            raise TypeError(f"the pattern {self._name} never uses {names}")

    @property
    def roots(self) -> set[str]:
        """The ops at which a match may end, as a table of rules names them."""
        return {builtin_name(op) or op for op in self._root.writers}

    @property
    def needs(self) -> frozenset[str]:
        """The full names of ops without which a graph has no match."""
        return self._root.needs

    def __call__(self, g: Editor, call: Operation) -> Any:
        if len(call.writes) != 1:
            return None
        [y] = call.writes
        for match in _tensor_matches(self._root, y, _Match({}, frozenset()), 0):
            reads = Counter(x for inner in match.calls for x in inner.reads)
            inside = [x for inner in match.calls - {call} for x in inner.writes]
            if any(x.readers != reads[x] for x in inside):
                continue
            tensors = [match.bound[term] for term in self._tensors]
            constants = {name: match.bound[term] for name, term in self._constants.items()}
            with g.node(call.name, f"the rewrite rule {self._name}"):
                result = self._replacement(*tensors, **constants)
                if result is not None:
                    return _checked(g.constant(result) if type(result) is np.ndarray else result, y)
        return None


def _checked(new: Any, old: Value) -> Value:
    if not isinstance(new, Value):
        raise ModelError(f"the replacement returned {new!r}, expected the result of an op")
    pairs = [(new.dtype, old.dtype), (new.ndim, old.ndim)]
    pairs += zip(new.shape or (), old.shape or (), strict=False)
    if any(a is not None and b is not None and a != b for a, b in pairs):
        raise ModelError(
            f"the replacement gives {new.dtype} {new.shape} in place of {old.dtype} {old.shape}"
        )
    return new


def _tensor_matches(wanted: Any, x: Any, match: _Match, rank: int) -> Iterator[_Match]:
    """`rank` is the highest that a constant may have without adding to its reader's."""
    if isinstance(x, list):
        if isinstance(wanted, list | tuple) and len(wanted) == len(x):
            steps = [
                functools.partial(_tensor_matches, *p, rank=0) for p in zip(wanted, x, strict=True)
            ]
            yield from _all(steps, match)
    elif not isinstance(wanted, Term):
        if wanted is None or x is None:
            yield from [match] * (wanted is x)
        elif (
            value := _plain(x, rank if np.isscalar(wanted) or not np.ndim(wanted) else 0)
        ) is not None:
            yield from [match] * (_is_close(wanted, value, x.dtype) or _rounds_to(wanted, value, x))
    elif wanted.is_constant:
        if x is None or (value := _plain(x, rank)) is not None:
            yield from match.binding(wanted, None if x is None else value)
    elif wanted.name:
        yield from match.binding(wanted, x)
    elif _may_match(wanted, x):
        for bound in match.binding(wanted, x):
            if wanted in match.bound:
                yield bound
            elif wanted.choices:
                for choice in wanted.choices:
                    yield from _tensor_matches(choice, x, bound, rank)
            else:
                yield from _call_matches(wanted, x.writer, bound)


def _may_match(wanted: Any, x: Any) -> bool:
    """A quick test, which most tensors fail."""
    if type(x) is not Value:
        return not (isinstance(wanted, Term) and wanted.writers)
    if type(wanted) is not Term:
        return x.array is not None
    return not wanted.writers or (x.writer is not None and x.writer.op in wanted.writers)


def _call_matches(wanted: Term, call: Operation, match: _Match) -> Iterator[_Match]:
    orders = [wanted.arguments]
    if call.builtin in _COMMUTATIVE and call["a"] is not call["b"]:
        orders.append({"a": wanted.arguments["b"], "b": wanted.arguments["a"]})
    corners = _corner_parameters(call)
    params = [
        param
        for param in call.schema.inputs
        if param.name not in corners or not _equal(wanted.arguments[param.name], param.default)
    ]
    tensors = [param.name for param in params if param.name in call.inputs]
    for arguments in orders:
        if not all(_may_match(arguments[name], call[name]) for name in tensors):
            continue
        is_binary = call.inputs.keys() == {"a", "b"} and call.builtin != "matmul"
        rank = max([0, *(x.ndim or 0 for x in call.reads if is_binary and x.array is None)])
        steps = [
            functools.partial(_tensor_matches, arguments[p.name], call[p.name], rank=rank)
            if p.kind == "tensor"
            else functools.partial(_attribute_matches, arguments[p.name], call, p.name)
            for p in params
        ]
        yield from _all(steps, _Match(match.bound, match.calls | {call}))


def _corner_parameters(call: Operation) -> tuple[str, ...]:
    """Those that importers and passes set for odd inputs alone. A pattern need not state them."""
    if call.builtin == "mean":
        return ("zero_if_empty",)
    if call.builtin in ("attention", "self_attention"):
        return ("scored", "nan_rows", "broadcast")
    if call.builtin in ("average_pool", "max_pool"):
        pads, rank = call["pads"], len(call["kernel"])
        is_even = call["auto_pad"] == "none" and (len(pads) <= rank or pads[:rank] == pads[rank:])
        return ("convention",) if is_even and not call["ceil_mode"] else ()
    return ()


def _attribute_matches(wanted: Any, call: Operation, param: str, match: _Match) -> Iterator[_Match]:
    value = call[param]
    if isinstance(wanted, Term):
        yield from match.binding(wanted, value)
    elif isinstance(wanted, float) and value is not None:
        yield from [match] * _is_close(wanted, value, np.dtype(np.float32))
    elif wanted == value:
        yield match
    elif param in ("axis", "axes") and call.builtin and None not in (wanted, value):
        ours, theirs = (
            from_front(np.ravel(x).tolist(), call.reads[0].ndim) for x in (wanted, value)
        )
        yield from [match] * (ours is not None and ours == theirs)


def _all(steps: Sequence[Callable[[_Match], Iterator[_Match]]], match: _Match) -> Iterator[_Match]:
    if not steps:
        yield match
        return
    for further in steps[0](match):
        yield from _all(steps[1:], further)


def _plain(x: Value, rank: int) -> Any:
    """A constant as a number if it acts as a scalar, or else as an array."""
    is_scalar = x.array is not None and x.array.size == 1 and x.array.ndim <= rank
    return x.array.item() if x.array is not None and is_scalar else x.array


def _is_close(wanted: Any, value: Any, dtype: np.dtype[Any]) -> bool:
    """Exporters round constants: 1/6 comes as 0.166667, and in float64 models as a float32."""
    tolerance = 0 if dtype.kind != "f" else 1e-7 if dtype.itemsize == 8 else 1e-5
    if isinstance(wanted, int | float) and isinstance(value, float):
        return math.isclose(value, wanted, rel_tol=tolerance)
    if np.shape(wanted) != np.shape(value):
        return False
    if not tolerance:
        return bool(np.array_equal(wanted, value))
    return bool(np.allclose(value, wanted, rtol=tolerance, atol=0))


def _rounds_to(wanted: Any, value: Any, x: Value) -> bool:
    """Whether the value of `x` is as near to a number as the model's 16-bit floats can come."""
    are_numbers = isinstance(wanted, float) and isinstance(value, float)
    return are_numbers and x.stored_as is not None and value == float(x.stored_as.type(wanted))


def _equal(a: Any, b: Any) -> bool:
    return bool(np.array_equal(a, b))
