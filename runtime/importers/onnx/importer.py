"""Turns an ONNX model into a graph, node by node."""

from __future__ import annotations

import functools
import graphlib
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oarlock.op_registry.op import Op
from oarlock.op_registry.registry import registry
from oarlock.runtime.formats import Sources
from oarlock.runtime.importers import trainable, user_rules
from oarlock.runtime.importers.onnx import gathers, layers, quantized, rules
from oarlock.runtime.importers.onnx.model_proto import Storage, dtype_of, messages
from oarlock.runtime.importers.onnx.rules import OnnxBuilder, Rule
from oarlock.runtime.ir.graph import Graph, ModelError, Spec
from oarlock.runtime.ir.schemas import schema_of
from oarlock.runtime.ir.values import Value, listed

if TYPE_CHECKING:
    import onnx

NEWEST_OPSET = 29
"""A later opset may give an operator another meaning."""

RULES = {**rules.RULES, **gathers.RULES, **layers.RULES, **quantized.RULES}

_MOST_NODES = 1_000_000
# What exporters call a dim that has no name. Two of them need not be equal.
_NAMELESS = ("", "?", "None")


def read(path: Path, sources: Sources, *, mmap: bool = False) -> Graph:
    """The graph of an ONNX file. The files that it reads are added to `sources`."""
    try:
        storage = Storage(path, mmap=mmap)
        graph = convert(model := storage.model(), storage)
    except MemoryError as error:
        raise ModelError(f"its tensors don't fit in memory: {error}") from error
    sources.files += storage.files()
    sources.suffice = not model.functions  # One stays a node if an op of its name is loaded.
    return graph


def convert(model: onnx.ModelProto, storage: Storage) -> Graph:
    """The graph of a model, whose tensors `storage` reads."""
    g = OnnxBuilder()
    g.opset = _opset(model)
    source = _with_functions_inlined(model).graph
    nodes = list(source.node)
    rules = _rules(nodes, g.opset)

    values = {t.name: g.constant(storage.array(t), name=t.name) for t in source.initializer}
    for sparse in source.sparse_initializer:
        with g.node(sparse.values.name, "sparse initializer"):
            values[sparse.values.name] = g.constant(storage.sparse_array(sparse))
    # An input that has an initializer is a weight: old files had to list those.
    specs = [_spec(info) for info in source.input if info.name not in values]
    given = [*values, *(spec.name for spec in specs)]
    values.update((spec.name, g.input(spec)) for spec in specs)

    for node in _in_run_order(nodes, given):
        inputs, outputs = _without_trailing_gaps(node.input), _without_trailing_gaps(node.output)
        g.output_count = len(outputs)
        with g.node(node.name or next(filter(None, outputs), node.op_type), node.op_type):
            attributes = {a.name: _attribute(a, storage) for a in node.attribute}
            arguments = [values[name] if name else None for name in inputs]
            results = _results(g, _apply(rules[_key(node)], g, arguments, attributes), len(outputs))
        for name, value in zip(outputs, results, strict=False):
            if name:
                values[name], value.name = value, value.name or name

    graph = g.finish(_outputs(source, values))
    values.clear()
    trainable.tie_copies(graph)
    graph.constants = {name: storage.kept(array) for name, array in graph.constants.items()}
    graph.trainable = trainable.marks(graph, trainable.declared_by_onnx(source))
    return graph


def _opset(model: onnx.ModelProto) -> int:
    if not model.graph.output or not model.opset_import:
        missing = "opset" if model.graph.output else "graph with outputs"
        raise ModelError(f"it is truncated or not an ONNX model: it has no {missing}")
    standard = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    opset = max(standard, default=0)
    if model.ir_version > messages.IR_VERSION:
        raise ModelError(
            f"it has IR version {model.ir_version}, and the onnx package that is installed reads"
            f" none after {messages.IR_VERSION}"
        )
    if opset > NEWEST_OPSET:
        raise ModelError(f"it has opset {opset}, and Oarlock knows none after {NEWEST_OPSET}")
    return opset


def _with_functions_inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """A function of the model stays a node if the user has a rule or an op for it."""
    bodies: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for function in model.functions:
        key = _text(function.domain), _text(function.name)
        if key not in user_rules.RULES and ".".join(key) not in registry:
            bodies.setdefault(key, []).extend(map(_key, function.node))
    if not bodies:
        return model
    import onnx.inliner

    try:
        sizes: dict[tuple[str, str], int] = {}
        for key in graphlib.TopologicalSorter(bodies).static_order():
            sizes[key] = 1 + sum(sizes[inner] for inner in bodies.get(key, ()))
        if sum(sizes.get(_key(node), 1) for node in model.graph.node) > _MOST_NODES:
            raise ModelError(f"its functions expand to more than {_MOST_NODES:,} nodes")
        return onnx.inliner.inline_selected_functions(model, list(bodies))
    except graphlib.CycleError as error:
        raise ModelError(f"its function {error.args[1][0][1]} calls itself") from None
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(f"its functions cannot be inlined: {error}") from None


def _key(node: onnx.NodeProto) -> tuple[str, str]:
    return "" if node.domain == "ai.onnx" else str(node.domain), str(node.op_type)


def _rules(nodes: Sequence[onnx.NodeProto], opset: int) -> dict[tuple[str, str], Rule]:
    """A rule for each operator of the model: the user's, ours, or an op of the domain's name."""
    keys = [_key(node) for node in nodes]
    rules: dict[tuple[str, str], Rule] = {}
    for domain, operator in set(keys):
        rule = user_rules.RULES.get((domain, operator))
        if isinstance(rule, Op):
            rules[domain, operator] = functools.partial(_call_op, rule.name)
        elif rule:
            rules[domain, operator] = functools.partial(_call_function, rule)
        elif not domain and operator in RULES:
            if opset < 1:
                raise ModelError(f"it uses {operator}, but names no version of ONNX's operators")
            rules[domain, operator] = RULES[operator]
        elif f"{domain}.{operator}" in registry:
            rules[domain, operator] = functools.partial(_call_op, f"{domain}.{operator}")
    if missing := [key for key in keys if key not in rules]:
        also = "A node also resolves to the op of its name in a loaded library named as its domain."
        raise user_rules.unsupported(missing, also)
    return rules


def _apply(
    rule: Rule, g: OnnxBuilder, inputs: list[Value | None], attributes: dict[str, Any]
) -> Any:
    try:
        return rule(g, *inputs, **attributes)
    except TypeError as error:
        # Python reports a node that doesn't fit its rule as a bad call of a function.
        message = re.sub(r"^[\w.<>]+\(\) (got an )?", "", str(error))
        message = re.sub(r"keyword(-only)? argument", "attribute", message)
        if counted := re.match(r"takes .* but (\d+)", message):  # It counts `g` and bound ones.
            extra = int(counted[1]) - len(inputs)
            message = re.sub(r"\d+(?= (to|pos|w))", lambda n: str(int(n[0]) - extra), message)
        raise ModelError(message.replace("positional argument", "input")) from error


def _call_function(rule: Rule, g: OnnxBuilder, /, *inputs: Any, **attributes: Any) -> Any:
    return rule(*inputs, **attributes)


def _call_op(op: str, g: OnnxBuilder, /, *inputs: Value | None, **attributes: Any) -> list[Value]:
    """Inputs and outputs are the op's tensors in order. A list takes what the others leave."""
    schema = schema_of(op)
    params = [param for param in schema.inputs if param.kind in ("tensor", "shape")]
    left = list(inputs)
    for i, param in enumerate(params):
        count = max(len(left) - len(params[i + 1 :]), 0) if param.is_list else 1
        if left:
            attributes[param.name], left = left[:count] if param.is_list else left[0], left[count:]
    if left:
        raise ModelError(f"it has {len(inputs)} inputs, but the op is {op}{schema.text}")
    for param in schema.inputs:
        if param.kind == "dtype" and isinstance(attributes.get(param.name), int):
            attributes[param.name] = dtype_of(attributes[param.name])
    singles = sum(not (output.is_list or output.saved) for output in schema.outputs)
    results = g.call(op, _list_size=g.output_count - singles, **attributes)
    parts = results if isinstance(results, tuple) else [results]
    return [value for part in parts for value in listed(part)]


def _results(g: OnnxBuilder, returned: Any, count: int) -> list[Value]:
    results = list(returned) if isinstance(returned, list | tuple) else [returned]
    if len(results) < count:
        raise ModelError(f"it has {count} outputs, but its rule gives {len(results)}")
    return [g.returned_by("its rule", result) for result in results]


def _without_trailing_gaps(names: Iterable[str]) -> list[str]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _in_run_order(nodes: list[onnx.NodeProto], given: Collection[str]) -> list[onnx.NodeProto]:
    """ONNX wants nodes sorted, but tools that edit graphs don't all keep them so."""
    named = [(name, -1) for name in given]
    named += [(name, i) for i, node in enumerate(nodes) for name in node.output if name]
    writers: dict[str, int] = {}
    for name, i in named:
        if _text(name) in writers:
            raise ModelError(f"the value {name!r} is defined twice")
        writers[name] = i
    needs = {}
    for i, node in enumerate(nodes):
        _text(node.name)
        try:
            needs[i] = {writers[name] for name in node.input if name} - {-1}
        except KeyError as error:
            raise ModelError(
                f"a {node.op_type} node reads {error}, which nothing defines"
            ) from None
    if all(max(earlier, default=-1) < i for i, earlier in needs.items()):
        return nodes
    try:
        return [nodes[i] for i in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        cycle = [repr(next(filter(None, nodes[i].output))) for i in error.args[1]]
        shown = " -> ".join(cycle if len(cycle) <= 8 else [*cycle[:7], "..."])
        raise ModelError(f"its graph has a cycle: {shown}") from None


def _text(name: str | bytes) -> str:
    """Protobuf gives bytes for a string that isn't UTF-8."""
    if isinstance(name, bytes):
        raise ModelError(f"it is garbled: the name {name[:80]!r} is not UTF-8")
    return name


def _spec(info: onnx.ValueInfoProto) -> Spec:
    kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
    if kind not in (None, "tensor_type"):
        raise ModelError(f"{info.name!r} has a {kind}; only tensors are supported")
    try:
        dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
    except ModelError as error:
        raise ModelError(f"{info.name!r}: {error}") from None
    shape = tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Spec(_text(info.name), dtype, shape)


def _dim(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in _NAMELESS else _text(dim.dim_param)


def _outputs(source: onnx.GraphProto, values: dict[str, Value]) -> list[tuple[Spec, Value]]:
    outputs = {}
    for spec in map(_spec, source.output):
        if spec.name not in values:
            raise ModelError(f"nothing defines the output {spec.name!r}")
        value = values[spec.name]
        dtype = spec.dtype if value.dtype is None else value.dtype
        outputs[spec.name] = Spec(spec.name, dtype, spec.shape), value
    return list(outputs.values())


# By `AttributeProto.AttributeType`.
_ATTRIBUTES: dict[int, Callable[[onnx.AttributeProto, Storage], Any]] = {
    1: lambda attribute, _: attribute.f,
    2: lambda attribute, _: attribute.i,
    3: lambda attribute, _: attribute.s.decode(),
    4: lambda attribute, storage: storage.array(attribute.t),
    6: lambda attribute, _: attribute.floats[:],
    7: lambda attribute, _: attribute.ints[:],
    8: lambda attribute, _: [text.decode() for text in attribute.strings],
    9: lambda attribute, storage: [storage.array(tensor) for tensor in attribute.tensors],
    11: lambda attribute, storage: storage.sparse_array(attribute.sparse_tensor),
}


def _attribute(attribute: onnx.AttributeProto, storage: Storage) -> Any:
    if attribute.type not in _ATTRIBUTES:
        kind = attribute.AttributeType.Name(attribute.type).lower()
        raise ModelError(f"{attribute.name} is of the type {kind}, which is not supported")
    return _ATTRIBUTES[attribute.type](attribute, storage)
