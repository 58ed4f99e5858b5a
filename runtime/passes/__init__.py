"""Passes: rewrites that keep what a graph computes, whatever the CPU that will run it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from oarlock.runtime.graph import Graph
from oarlock.runtime.passes import fusion, layout, simplifying, spellings
from oarlock.runtime.passes.calls import Call
from oarlock.runtime.passes.editing import Editor, Rule, Rules
from oarlock.runtime.passes.patterns import Rewrite
from oarlock.runtime.validation import validate

_USER_REWRITES: dict[Callable[..., Any], Rewrite] = {}


def add_rewrite_rule(pattern: Callable[..., Any], replacement: Callable[..., Any] | None) -> None:
    """Makes later predictors call `replacement` wherever a graph has the ops of `pattern`.

    Both are functions that call ops and return one result; the replacement may be an op itself. A
    positional parameter matches any tensor. A keyword-only one matches a constant or an attribute.
    The replacement gets what matched, and may return None to leave that place alone.
    A `replacement` of None takes the pattern's rule away.
    """
    if not callable(pattern) or not (replacement is None or callable(replacement)):
        raise TypeError("add_rewrite_rule takes a function, and then a function or an op")
    if replacement is None:
        _USER_REWRITES.pop(pattern, None)
    else:
        _USER_REWRITES[pattern] = Rewrite(pattern, replacement)


def optimize(graph: Graph) -> Graph:
    """A new graph with the same inputs and outputs. It shares arrays with this one."""
    validate(graph)
    fold = simplifying.folding(sum(array.nbytes for array in graph.constants.values()))
    g = Editor(graph)
    del graph  # A weight that is replaced can then be freed, unless the caller holds it.
    users = _table((rewrite, _once(rewrite)) for rewrite in list(_USER_REWRITES.values()))
    spelled = _table((rewrite, rewrite) for rewrite in spellings.rewrites())
    # Users' rules go first, and again whenever ours have made something new for them to match.
    steps = [
        *(users, simplifying.rules(fold), users, spelled, users),
        *(layout.rules(), simplifying.rules(fold), users, spelled, fusion.RULES, users),
    ]
    with np.errstate(all="ignore"):
        for rules in filter(None, steps):
            g.sweep(rules)
    return g.graph()


def _table(rules: Iterable[tuple[Rewrite, Rule]]) -> Rules:
    table: dict[str, list[Rule]] = {}
    for rewrite, rule in rules:
        for op in rewrite.roots:
            table.setdefault(op, []).append(rule)
    return table


def _once(rule: Rule) -> Rule:
    """Keeps a rule off its own results, in case they hold its pattern."""
    done: set[int] = set()

    def apply(g: Editor, call: Call) -> Any:
        result = None if call.origin in done else rule(g, call)
        if result is not None:
            done.add(call.origin)
        return result

    return apply
