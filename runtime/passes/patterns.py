"""Rewrite rules that are written as two functions of ops: a pattern, and what replaces it."""

from __future__ import annotations

import functools
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from oarlock.op_registry import locks
from oarlock.op_registry.op import Op
from oarlock.runtime.ir.builder import Builder
from oarlock.runtime.ir.graph import ModelError
from oarlock.runtime.ir.schemas import bind, builtin_name, plain_attribute, schema_of
from oarlock.runtime.ir.values import Operands, Operation, Value
from oarlock.runtime.passes.editing import Editor
from oarlock.runtime.passes.operands import COMMUTATIVE, from_front

MOST_CALLS = 64
"""In a pattern, counting each time that a shared part is read."""


class Term(Value):
    """A value of a pattern: a parameter, which has a name, an op's result, or a choice of terms."""

    choices: Sequence[Term] = ()
    matches_constant = False

    @locks.cached_property
    def writers(self) -> frozenset[str]:
        """The ops that may write a value which it matches. Empty for a parameter."""
        own = [self.writer.op] if self.writer else []
        return frozenset(own).union(*(choice.writers for choice in self.choices))

    @locks.cached_property
    def needs(self) -> frozenset[str]:
        """The ops that every match of it has."""
        if self.choices:
            return frozenset.intersection(*(choice.needs for choice in self.choices))
        operands = self.writer.reads if self.writer else []
        return self.writers.union(*(x.needs for x in operands if isinstance(x, Term)))

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a pattern may only pass its parameters to ops")

    __array__ = __bool__ = __float__ = _refuse


class _PatternBuilder(Builder):
    """A pattern has no dtypes, so an argument that is not a term stays a literal attribute."""

    def call(self, op: str, /, *args: Any, _list_size: int = 0, **kwargs: Any) -> Term:
        schema = schema_of(op)
        if sum(not output.saved for output in schema.outputs) != 1 or schema.outputs[0].is_list:
            raise TypeError(f"each op of a pattern has one output, but {op} is {schema.text}")
        given, y = bind(op, schema, args, kwargs), Term(self)
        terms: Operands = {}
        literals = {}
        for param in schema.inputs:
            x = given.get(param.name, param.default)
            if isinstance(x, Term):
                terms[param.name] = x
            else:
                is_attribute = param.kind != "tensor" and x is not None
                literals[param.name] = plain_attribute(param, x) if is_attribute else x
        call = self.append(op, schema, terms, literals, {schema.outputs[0].name: y})
        is_square = call.builtin == "power" and _equal(call["b"], 2)
        return either(y, call["a"] * call["a"]) if is_square else y

    def _infer(self, call: Operation) -> None:
        """A term matches any dtype and shape."""


def either(*choices: Term) -> Term:
    """Matches what any of these does."""
    term = Term(choices[0].builder)
    term.choices = choices
    return term


class _Match(NamedTuple):
    bound: dict[Term, Any]
    calls: frozenset[Operation]

    def binding(self, term: Term, value: Any) -> Iterator[_Match]:
        if term not in self.bound:
            yield _Match({**self.bound, term: value}, self.calls)
        elif self.bound[term] is value or (
            term.matches_constant and _equal(self.bound[term], value)
        ):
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
        g = _PatternBuilder()
        terms = [Term(g, name=param.name) for param in params]
        for term, param in zip(terms, params, strict=True):
            term.matches_constant = param.kind == param.KEYWORD_ONLY
        self._tensors = [term for term in terms if not term.matches_constant]
        self._constants = {str(term.name): term for term in terms if term.matches_constant}
        self._root: Term = pattern(*self._tensors, **self._constants)
        if not isinstance(self._root, Term) or self._root.name:
            raise TypeError(f"the pattern {self._name} must return the result of one op")
        self._check(terms)
        self.roots = {builtin_name(op) or op for op in self._root.writers}
        """The ops at which a match may end, as a table of rules names them."""
        self.needs = self._root.needs
        """The full names of ops without which a graph has no match."""

    def _check(self, parameters: list[Term]) -> None:
        unused, count = set(parameters), 0
        pending: list[Any] = [self._root]
        while pending:
            part = pending.pop()
            if isinstance(part, list | tuple):
                pending += part
            elif isinstance(part, Term):
                unused.discard(part)
                pending += part.choices[:1]
                if part.writer:
                    pending += [*part.writer.reads, *part.writer.attributes.values()]
                if (count := count + bool(part.writer)) > MOST_CALLS:
                    raise ValueError(f"the pattern {self._name} has over {MOST_CALLS} calls")
        if unused:
            names = ", ".join(sorted(str(term.name) for term in unused))
            raise TypeError(f"the pattern {self._name} never uses {names}")

    def __call__(self, g: Editor, call: Operation) -> Any:
        if len(call.writes) != 1:
            return None
        [y] = call.writes
        for match in _value_matches(self._root, y, _Match({}, frozenset()), 0):
            reads = Counter(x for inner in match.calls for x in inner.reads)
            inside = [x for inner in match.calls - {call} for x in inner.writes]
            if any(x.readers != reads[x] for x in inside):
                continue
            tensors = [match.bound[term] for term in self._tensors]
            constants = {name: match.bound[term] for name, term in self._constants.items()}
            with g.node(call.name, f"the rewrite rule {self._name}"):
                result = self._replacement(*tensors, **constants)
                if result is not None:
                    return _checked(g.returned_by("the replacement", result), y)
        return None


def _checked(new: Value, old: Value) -> Value:
    pairs = [(new.dtype, old.dtype), (new.ndim, old.ndim)]
    pairs += zip(new.shape or (), old.shape or (), strict=False)
    if any(a is not None and b is not None and a != b for a, b in pairs):
        raise ModelError(
            f"the replacement gives {new.dtype} {new.shape} in place of {old.dtype} {old.shape}"
        )
    return new


def _value_matches(wanted: Any, x: Any, match: _Match, rank: int) -> Iterator[_Match]:
    """`rank` is the highest that a constant may have without adding to its reader's."""
    if isinstance(x, list):
        if isinstance(wanted, list | tuple) and len(wanted) == len(x):
            steps = [
                functools.partial(_value_matches, *p, rank=0) for p in zip(wanted, x, strict=True)
            ]
            yield from _all(steps, match)
    elif not isinstance(wanted, Term):
        if wanted is None or x is None:
            yield from [match] * (wanted is x)
        elif (
            value := _plain(x, rank if np.isscalar(wanted) or not np.ndim(wanted) else 0)
        ) is not None:
            yield from [match] * (_is_close(wanted, value, x.dtype) or _rounds_to(wanted, value, x))
    elif wanted.matches_constant:
        if x is None or (value := _plain(x, rank)) is not None:
            yield from match.binding(wanted, None if x is None else value)
    elif wanted.name:
        yield from match.binding(wanted, x)
    elif _may_match(wanted, x):
        for bound in match.binding(wanted, x):
            if wanted in match.bound:
                yield bound
            elif wanted.writer:
                yield from _call_matches(wanted.writer, x.writer, bound)
            else:
                for choice in wanted.choices:
                    yield from _value_matches(choice, x, bound, rank)


def _may_match(wanted: Any, x: Any) -> bool:
    """A quick test, which most values fail."""
    if type(x) is not Value:
        return not (isinstance(wanted, Term) and wanted.writers)
    if type(wanted) is not Term:
        return x.array is not None
    return not wanted.writers or (x.writer is not None and x.writer.op in wanted.writers)


def _call_matches(wanted: Operation, call: Operation, match: _Match) -> Iterator[_Match]:
    orders: list[Any] = [wanted]
    if call.builtin in COMMUTATIVE and call["a"] is not call["b"]:
        orders.append({"a": wanted["b"], "b": wanted["a"]})
    implicit = _implicit_parameters(call)
    params = [
        param
        for param in call.schema.inputs
        if param.name not in implicit or not _equal(wanted[param.name], param.default)
    ]
    tensors = [param.name for param in params if param.name in call.inputs]
    for arguments in orders:
        if not all(_may_match(arguments[name], call[name]) for name in tensors):
            continue
        is_binary = call.inputs.keys() == {"a", "b"} and call.builtin != "matmul"
        rank = max([0, *(x.ndim or 0 for x in call.reads if is_binary and x.array is None)])
        steps = [
            functools.partial(_value_matches, arguments[p.name], call[p.name], rank=rank)
            if p.kind == "tensor"
            else functools.partial(_attribute_matches, arguments[p.name], call, p.name)
            for p in params
        ]
        yield from _all(steps, _Match(match.bound, match.calls | {call}))


def _implicit_parameters(call: Operation) -> tuple[str, ...]:
    """Those that importers and passes set only for edge cases. A pattern need not state them."""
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
