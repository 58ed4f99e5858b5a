"""Passes: rewrites that keep what a graph computes, whatever the CPU that will run it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

from oarlock.runtime.ir.graph import Graph
from oarlock.runtime.ir.schemas import builtin_name
from oarlock.runtime.ir.validation import validate
from oarlock.runtime.ir.values import Operation, is_half
from oarlock.runtime.passes import (
    attention,
    chains,
    conv_pairs,
    fusion,
    idioms,
    integer_layers,
    layout,
    qdq,
    reshaping,
    simplifying,
)
from oarlock.runtime.passes.editing import Editor, Rule, Rules
from oarlock.runtime.passes.patterns import Rewrite

OPTIONAL_OPS = (
    "oarlock.attention",
    "oarlock.elementwise",
    "oarlock.pointwise_depthwise_conv",
    "oarlock.self_attention",
)
"""The fused ops that `optimize` can do without, as for a device that lacks them."""

_USER_REWRITES: dict[Callable[..., Any], Rewrite] = {}
_MAY_INTRODUCE = {
    "clip": ("hard_swish",),
    "conv": ("expand_dims",),
    "dequantize": ("quantized_matmul",),
    "dynamic_quantize": ("quantized_matmul",),
    "erf": ("gelu",),
    "power": ("multiply",),
    "shape": ("gather",),
    "sqrt": ("layer_norm",),
    "tanh": ("gelu",),
}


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


def optimize(graph: Graph, *, fuse: bool = True, without: Collection[str] = ()) -> Graph:
    """A new graph with the same inputs and outputs. It shares arrays with this one.

    It introduces none of the OPTIONAL_OPS that `without` names. With `fuse` off, it only folds,
    removes, recognises idioms and moves transposes, and leaves out the user's rules.
    """
    validate(graph)
    # Weights of 16-bit floats count as the float32 that they will become.
    sizes = (x.nbytes * (1 + is_half(x.dtype)) for x in graph.constants.values())
    fold = simplifying.folding(sum(sizes))
    g = Editor(graph)
    del graph  # A weight that is replaced can then be freed, unless the caller holds it.
    rewrites = list(_USER_REWRITES.values()) if fuse else []
    users = _table((rewrite, _once(rewrite)) for rewrite in rewrites)
    with np.errstate(all="ignore"):
        g.sweep(users)
        for rules in _sweeps(g, fold, fuse, without):
            g.sweep(rules)
            g.sweep(users)  # Each sweep may make something new for them to match.
    return g.graph()


def has_user_rules() -> bool:
    """Whether `add_rewrite_rule` affects what `optimize` gives."""
    return bool(_USER_REWRITES)


def builtins_that_may_appear(graph: Graph) -> set[str]:
    """The bare names of built-ins that `optimize` may introduce, so that one build covers them."""
    names = {builtin_name(op) or "" for op in {node.op for node in graph.nodes}}
    added = {added for name in names for added in _MAY_INTRODUCE.get(name, ())}
    weights = {x for node in graph.nodes if node.op == "oarlock.softmax" for x in node.writes()}
    may_attend = "matmul" in names and not weights <= {spec.name for spec in graph.outputs}
    return added | ({"attention", "transpose"} if may_attend else set())


def _sweeps(g: Editor, fold: Rule, fuse: bool, without: Collection[str]) -> Iterator[Rules]:
    """Each sweep's rules, chosen by what the sweeps before it have left."""

    def is_wanted(op: str, needs: str) -> bool:
        return (
            fuse
            and f"oarlock.{op}" not in without
            and any(x.builtin == needs for x in g.operations)
        )

    if any(x.builtin in ("cast", "dequantize") for x in g.operations):
        yield qdq.RULES
    fold = qdq.except_weights(fold)
    yield _joined(qdq.WEIGHTS, simplifying.rules(fold))
    yield _idioms(g)
    if is_wanted("attention", "softmax"):
        yield {"shape": [reshaping.shared_shape], "matmul": [attention.decomposed]}
    yield layout.rules()
    yield _joined(simplifying.rules(fold), {"transpose": [reshaping.idle_transposes]})
    yield _idioms(g)
    if not fuse:
        return
    yield fusion.RULES
    if is_wanted("self_attention", "attention"):
        yield {
            **dict.fromkeys(reshaping.RESHAPES, (reshaping.shorter_reshape,)),
            "attention": [attention.of_one_projection],
            "transpose": [simplifying.merge_transposes, reshaping.idle_transposes],
        }
    if any(x.builtin == "dequantize" for x in g.operations):
        yield integer_layers.RULES
    yield _joined({} if "oarlock.elementwise" in without else chains.RULES, chains.IN_PLACE)
    if is_wanted("pointwise_depthwise_conv", "conv"):
        yield {"conv": [conv_pairs.pointwise_depthwise]}


def _joined(first: Rules, second: Rules) -> Rules:
    return {op: [*first.get(op, ()), *second.get(op, ())] for op in {*first, *second}}


def _idioms(g: Editor) -> Rules:
    ops = {call.op for call in g.operations if call.is_live}
    return _table((rewrite, rewrite) for rewrite in idioms.rewrites() if rewrite.needs <= ops)


def _table(rules: Iterable[tuple[Rewrite, Rule]]) -> Rules:
    table: dict[str, list[Rule]] = {}
    for rewrite, rule in rules:
        for op in rewrite.roots:
            table.setdefault(op, []).append(rule)
    return table


def _once(rule: Rule) -> Rule:
    """Keeps a rule off its own results, in case they hold its pattern."""
    done: set[int] = set()

    def apply(g: Editor, call: Operation) -> Any:
        result = None if call.origin in done else rule(g, call)
        if result is not None:
            done.add(call.origin)
        return result

    return apply
