"""`rt.quantize`, and the error that it reports for each layer."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock.runtime.execution.lowering import build_families
from oarlock.runtime.execution.predictor import Feeds, Model, Predictor
from oarlock.runtime.importers.loading import load
from oarlock.runtime.ir.graph import Array, Graph, Spec
from oarlock.runtime.ir.validation import validate
from oarlock.runtime.passes import builtins_that_may_appear, optimize
from oarlock.runtime.quantization import calibration, layers, rounding
from oarlock.runtime.quantization.rounding import Grids, Plan


class LayerError(NamedTuple):
    """What rounding does to one layer alone."""

    name: str
    op: str
    mode: str
    """`static`, `dynamic`, `weights`, or `float` for a layer that was kept so."""
    error: float
    """The root mean square of the change, over that of the float32 result."""

    def __str__(self) -> str:
        return f"{self.error:7.2%}  {self.mode:7}  {self.name} ({self.op})"


def quantize(
    graph: Model,
    calibration_feeds: Iterable[Feeds] | None = None,
    *,
    ranges: str = "minmax",
    percentile: float = 99.99,
    weight_bits: int = 7,
    keep_float: Iterable[str] = (),
    keep_worst: int = 0,
    report: Callable[[LayerError], object] | None = None,
) -> Graph:
    """A new graph with 8-bit weights, whose convolutions and matmuls compute in integers.

    `calibration_feeds` are typical inputs, each a dict as `Predictor.run` takes. They fix the range
    of each activation: all that was seen, or with `ranges="percentile"` all but its tails. Without
    them, matmuls find each row's range as they run. `weight_bits=8` is finer, but slower on x86
    without VNNI. The layers named in `keep_float`, and the `keep_worst` others with the largest
    errors, stay as they are. `report` is called with each layer's error: try `print`.
    """
    patterns = [keep_float] if isinstance(keep_float, str) else list(keep_float)
    _check_feeds(calibration_feeds)
    _check_options(ranges, percentile, weight_bits, patterns, keep_worst, report)
    fused, found = layers.fused(_opened(graph))
    kept = layers.named_by(patterns, found)

    seen: dict[str, calibration.Statistics] = {}
    samples: list[Feeds] = []
    if calibration_feeds is not None:
        watched = rounding.values_in_bytes([layer for layer in found if layer.has_integer_form])
        seen, samples = calibration.calibrate(fused, calibration_feeds, watched)
    plans = [rounding.plan_for(layer, seen.get(layer.input), weight_bits) for layer in found]

    def grids_for(plans: Sequence[Plan]) -> Grids:
        choose = calibration.RANGES[ranges]
        names = rounding.values_in_bytes([plan.layer for plan in plans if plan.mode == "static"])
        return {name: calibration.grid_over(*choose(seen[name], percentile)) for name in names}

    if report or keep_worst:
        errors = _errors(fused, plans, grids_for(plans), samples)
        kept.update(sorted(sorted(errors.keys() - kept), key=lambda x: -errors[x])[:keep_worst])
    if report:
        for plan in plans:
            name, op = plan.layer.node.name, plan.layer.node.op.rpartition(".")[2]
            report(LayerError(name, op, "float" if name in kept else plan.mode, errors[name]))
    plans = [plan for plan in plans if plan.layer.node.name not in kept]
    quantized = optimize(rounding.with_conversions(fused, plans, grids_for(plans)))
    # The passes leave some arrays shared with the caller's graph.
    quantized.constants = {name: array.copy() for name, array in quantized.constants.items()}
    return quantized


def _opened(model: Model) -> Graph:
    if not isinstance(model, Graph | str | os.PathLike):
        raise TypeError(f"quantize: expected a graph or a path, got {type(model).__name__}")
    graph = model if isinstance(model, Graph) else load(model)
    validate(graph)
    build_families(graph, builtins_that_may_appear(graph))
    return graph


def _check_feeds(feeds: Any) -> None:
    is_one_thing = isinstance(feeds, Mapping | str | bytes | np.ndarray)
    if feeds is not None and (is_one_thing or not isinstance(feeds, Iterable)):
        raise TypeError(
            f"quantize: calibration_feeds is of type {type(feeds).__name__}, expected an iterable "
            "of dicts of inputs, such as [{'x': x}]"
        )


def _check_options(
    ranges: Any, percentile: Any, weight_bits: Any, keep_float: Any, keep_worst: Any, report: Any
) -> None:
    is_percentile = isinstance(percentile, numbers.Real) and 50 < float(percentile) <= 100
    is_count = isinstance(keep_worst, numbers.Integral) and int(keep_worst) >= 0
    for name, value, is_right, expected in (
        ("ranges", ranges, ranges in [*calibration.RANGES], f"one of {[*calibration.RANGES]}"),
        ("percentile", percentile, is_percentile, "more than 50, and at most 100"),
        ("weight_bits", weight_bits, weight_bits in (7, 8), "7 or 8"),
        ("keep_float", keep_float, all(isinstance(x, str) for x in keep_float), "layers' names"),
        ("keep_worst", keep_worst, is_count, "a number of layers"),
        ("report", report, report is None or callable(report), "a function, such as print"),
    ):
        if not is_right:
            raise ValueError(f"quantize: {name} is {value!r}, expected {expected}")


def _errors(
    graph: Graph, plans: Sequence[Plan], grids: Grids, samples: Sequence[Feeds]
) -> dict[str, float]:
    """Each layer runs alone on the float graph's values. Without any, its weight is compared."""
    if not samples:
        return {
            plan.layer.node.name: _ratio(_energy(plan.weight_error()), _energy(plan.layer.weight))
            for plan in plans
        }
    alone = {plan.layer.node.name: Predictor(_alone(graph, plan, grids)) for plan in plans}
    ends = [spec.name for layer in alone.values() for spec in layer.inputs + layer.outputs]
    watcher = calibration.watcher(graph, ends)
    noise, signal = dict.fromkeys(alone, 0.0), dict.fromkeys(alone, 0.0)
    for feeds in samples:
        values = watcher.run(feeds)
        for name, layer in alone.items():
            for y, got in layer.run({x.name: values[x.name] for x in layer.inputs}).items():
                noise[name] += _energy(got - values[y])
                signal[name] += _energy(values[y])
    return {name: _ratio(noise[name], signal[name]) for name in alone}


def _alone(graph: Graph, plan: Plan, grids: Grids) -> Graph:
    node = plan.layer.node
    inputs = [Spec(name) for name in dict.fromkeys(node.reads()) if name not in graph.constants]
    constants = {name: graph.constants[name] for name in node.reads() if name in graph.constants}
    single = Graph(inputs, [*map(Spec, node.writes())], [node], constants)
    return rounding.with_conversions(single, [plan], grids)


def _energy(x: Array) -> float:
    return float(np.square(x, dtype=np.float64).sum())


def _ratio(noise: float, signal: float) -> float:
    """A result of zeros counts as wholly wrong if it changes at all."""
    return math.sqrt(noise / signal) if signal else float(noise > 0)
