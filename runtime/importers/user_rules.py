"""The import rules that users add, and the message that invites one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from oarlock.runtime.ir.graph import ModelError

RULES: dict[tuple[str, str], Callable[..., Any]] = {}
"""By domain and operator."""


def add_import_rule(operator: str, rule: Callable[..., Any] | None, *, domain: str = "") -> None:
    """Says how later loads turn a model's `operator` into ops, in place of any built-in rule.

    `rule` is an op, or a function that calls ops. It gets a node's inputs in order, with None for
    an absent one, and its attributes as keywords. It returns the output, or a tuple of them.
    `domain` is an ONNX domain, or "paddle". A `rule` of None takes an earlier one away.
    """
    if not isinstance(operator, str) or not (rule is None or callable(rule)):
        raise TypeError("add_import_rule takes an operator's name, and then an op or a function")
    key = ("" if domain == "ai.onnx" else domain, operator)
    if rule is None:
        RULES.pop(key, None)
    else:
        RULES[key] = rule


def unsupported(nodes: Iterable[tuple[str, str]], also: str = "") -> ModelError:
    """The error that lists every operator without a rule, given each node's domain and operator."""
    counts = sorted(Counter(nodes).items())
    lines = [
        f"  {domain and f'{domain}.'}{operator} ({count} node{'s' * (count > 1)})"
        for (domain, operator), count in counts
    ]
    domain, operator = counts[0][0]
    call = f"rt.add_import_rule({operator!r}, op_or_function{domain and f', domain={domain!r}'})"
    advice = f"To add one, call {call} before rt.load. {also}".strip()
    return ModelError("\n".join(["it has operators that are not supported:", *lines, advice]))
