"""Idiom recognition: rewrite rules for the ops that exporters decompose into primitives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from oarlock.builtin_ops import catalog
from oarlock.runtime.ir.values import Value
from oarlock.runtime.passes.operands import is_float
from oarlock.runtime.passes.patterns import Rewrite, Term, either


def _builtin(name: str) -> Callable[..., Any]:
    """`ol.ops.<name>`, without compiling the op."""
    return lambda x, *args, **kw: x.builder.call(f"{catalog.LIBRARY}.{name}", x, *args, **kw)


clip, erf, hard_sigmoid, mean, power, reciprocal, sigmoid, sqrt, tanh = map(
    _builtin,
    ("clip", "erf", "hard_sigmoid", "mean", "power", "reciprocal", "sigmoid", "sqrt", "tanh"),
)


def _over(x: Term, divisor: float) -> Term:
    return either(x / divisor, x * (1 / divisor))


def _product_over(x: Term, gate: Term, divisor: float) -> Term:
    return either(_over(x * gate, divisor), _over(x, divisor) * gate, x * _over(gate, divisor))


def _gelu(x: Term) -> Term:
    return _product_over(x, erf(_over(x, math.sqrt(2))) + 1, 2)


def _gelu_tanh(x: Term) -> Term:
    slope, k = math.sqrt(2 / math.pi), 0.044715
    cubic = either(power(x, 3) * k, x * x * x * k, x * k * x * x)
    quadratic = either(x * x * k, x * k * x)
    inner = either((x + cubic) * slope, x * slope * (quadratic + 1))
    return _product_over(x, tanh(inner) + 1, 2)


def _hard_sigmoid(x: Term) -> Term:
    return _over(clip(x + 3, 0, 6), 6)


def _hard_swish(x: Term) -> Term:
    return either(x * hard_sigmoid(x, 1 / 6, 0.5), _product_over(x, clip(x + 3, 0, 6), 6))


def _silu(x: Term) -> Term:
    return either(x * sigmoid(x), x * sigmoid(x * 1))


def _rms_norm(x: Term, *, eps: Term) -> Term:
    root = sqrt(mean(x * x, [-1], True) + eps)
    return either(x / root, x * reciprocal(root), x * (1 / root), x * power(root, -1))


def _layer_norm(x: Term, *, eps: Term) -> Term:
    return _rms_norm(x - mean(x, [-1], True), eps=eps)


def _becomes(op: str, **attributes: Any) -> Callable[..., Any]:
    def replacement(x: Value, **numbers: Any) -> Any:
        fits = is_float(x) and all(isinstance(n, float) and n >= 0 for n in numbers.values())
        return _builtin(op)(x, **attributes, **numbers) if fits else None

    return replacement


@functools.cache
def rewrites() -> list[Rewrite]:
    """Where two end at the same call, the earlier one wins."""
    return [
        Rewrite(_gelu, _becomes("gelu")),
        Rewrite(_gelu_tanh, _becomes("gelu", approximate="tanh")),
        Rewrite(_hard_swish, _becomes("hard_swish")),
        Rewrite(_hard_sigmoid, _becomes("hard_sigmoid", alpha=1 / 6, beta=0.5)),
        Rewrite(_silu, _becomes("silu")),
        Rewrite(_layer_norm, _becomes("layer_norm")),
        Rewrite(_rms_norm, _becomes("rms_norm")),
    ]
