"""Makes one pass over memory of elementwise ops in a row, and lets it write over a dead operand."""

from __future__ import annotations

from typing import Any

from oarlock.builtin_ops import catalog
from oarlock.runtime.ir.values import Operation, Value
from oarlock.runtime.passes.editing import Editor, Rules
from oarlock.runtime.passes.operands import is_float, is_repeated

# The words and the limits of the built-in `elementwise`.
_BINARY = ("add", "divide", "maximum", "minimum", "multiply", "subtract")
_UNARY = ("abs", "erf", "exp", "negative", "sqrt", *catalog.plain_activations())
_MOST_OPERANDS, _MOST_WORDS = 6, 32


def _formula(call: Operation) -> list[Value | str] | None:
    """What a call computes, in postfix."""
    if call.builtin == "elementwise":
        named = {str(i): x for i, x in enumerate([call["x"], *call["others"]])}
        words = [named.get(word, word) for word in call["formula"].split()]
        return words if {*named.values()} <= {*words} else None
    if call.arguments.get("approximate", "none") != "none":
        return None
    return [*(call[param] for param in ("x", "a", "b") if param in call.inputs), call.builtin or ""]


def _can_be_overwritten(x: Value, y: Value) -> bool:
    return x.writer is not None and x.readers == 1 and not is_repeated(x, y)


def _chain(g: Editor, call: Operation) -> Any:
    [y], own = call.writes, _formula(call)
    if own is None or not is_float(y):
        return None
    words: list[Value | str] = []
    for word in own:
        earlier = None
        # A small operand's own ops would be done again for each repeat of it.
        if isinstance(word, Value) and not is_repeated(word, y):
            earlier = word.only_from("elementwise", *_BINARY, *_UNARY)
        words += (earlier and _formula(earlier)) or [word]
    operands = [*dict.fromkeys(word for word in words if isinstance(word, Value))]
    fits = len(own) < len(words) <= _MOST_WORDS and len(operands) <= _MOST_OPERANDS
    if not fits or not any(word in _BINARY for word in words):
        return None
    operands.sort(key=lambda x: not _can_be_overwritten(x, y))
    text = " ".join(str(operands.index(x)) if isinstance(x, Value) else x for x in words)
    return g.elementwise(operands[0], operands[1:], text)


def _dead_operand_first(g: Editor, call: Operation) -> Any:
    """The result may take the place of `a`, but not of `b`."""
    a, b, y = call["a"], call["b"], call.writes[0]
    is_better = _can_be_overwritten(b, y) and not _can_be_overwritten(a, y)
    return g.again(call, a=b, b=a) if is_better else None


IN_PLACE: Rules = dict.fromkeys(("add", "multiply"), (_dead_operand_first,))
RULES: Rules = dict.fromkeys((*_BINARY, *_UNARY), (_chain,))
