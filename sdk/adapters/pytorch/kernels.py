"""What PyTorch runs for an op: on real tensors, on a batch of them, and on fake ones."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from oarlock.adapters import marshalling, shapes
from oarlock.adapters.pytorch import private
from oarlock.adapters.shapes import Shape, Spec, Values, each, leaves, refill
from oarlock.op_registry import _native, dtypes, foreign, introspection
from oarlock.op_registry.op import Op
from oarlock.op_registry.schema import Schema

DTYPES = {name: getattr(torch, long) for name, long in dtypes.NUMPY_NAMES.items()}
SCHEMA_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_MOST_OVERLAP_STEPS = 10_000  # The exact answer can take exponential time.
_ALGEBRA = shapes.Algebra(
    torch.sym_min, torch.sym_max, lambda a, b: tuple(torch.broadcast_shapes(a, b))
)


class Request(NamedTuple):
    """One call, whichever overload it came by."""

    op: Op
    schema: Schema
    arguments: Values
    wanted: Sequence[bool]
    """Whether to compute each output."""
    levels: int
    """How many batch dims every tensor starts with. One that isn't batched has 1 there."""

    def tensors(self) -> list[tuple[str, Any]]:
        """Each input tensor, with its parameter's name."""
        return leaves(self.arguments, torch.Tensor)

    def describe(self, tensor: Any) -> Spec:
        """One item of the batch."""
        if tensor.dtype not in SCHEMA_NAMES:
            name = next(name for name, other in self.tensors() if other is tensor)
            raise TypeError(
                f"{self.op.__name__}: {name} has dtype {tensor.dtype}, which no op takes"
            )
        return Spec(tuple(tensor.shape)[self.levels :], SCHEMA_NAMES[tensor.dtype])


def lend(value: Any) -> Any:
    """An argument as a direct call takes it. Autograd has had its turn."""
    if isinstance(value, torch.Tensor):
        return value.data if value.requires_grad else value  # Quicker than `detach`.
    return [lend(item) for item in value] if isinstance(value, list) else value


def run(request: Request) -> Values:
    """The outputs of a call on real tensors. An absent one is None."""
    schema = request.schema
    if any(output.view for output in schema.outputs):
        return each(torch.clone, view(request), torch.Tensor)
    if request.levels:
        return _run_batch(request)
    arguments = {name: lend(value) for name, value in request.arguments.items()}
    unwanted = {
        p.name: None for p, on in zip(schema.outputs, request.wanted, strict=True) if not on
    }
    outputs = introspection.run(request.op, arguments, unwanted)
    # An op without any tensor among its inputs gives numpy's.
    return each(lambda array: foreign.convert(array, torch.empty(0)), outputs, np.ndarray)


def run_mutating(request: Request) -> Values:
    """`run`, for an op with a `mut` input. Its tensors may be lazily conjugated or negated."""
    given, params = request.tensors(), request.schema.params
    tensors = [x.resolve_conj().resolve_neg() if is_lazy(x) else x for _, x in given]
    outputs = run(request._replace(arguments=refill(request.arguments, torch.Tensor, tensors)))
    for (name, tensor), resolved in zip(given, tensors, strict=True):
        if params[name].mut:
            if resolved is not tensor:
                tensor.copy_(resolved)
            torch.autograd.graph.increment_version(tensor)
    return outputs


def is_lazy(value: Any) -> bool:
    """Whether an argument has a tensor whose conjugation or negation is only a flag."""
    if isinstance(value, torch.Tensor):
        return bool(value.is_conj() or value.is_neg())
    return isinstance(value, list) and any(map(is_lazy, value))


def view(request: Request) -> Values:
    """The outputs of an op of views, as PyTorch's own."""
    batch, specs = _batch_shape(request), _infer(request)
    outputs = {}
    for output in request.schema.outputs:
        tensor = request.arguments[output.view or ""]
        if request.levels:
            tensor = tensor.expand(*batch, *tensor.shape[request.levels :])
        outputs[output.name] = tensor.contiguous().view((*batch, *specs[output.name].shape))
    return outputs


def fake(request: Request) -> Values:
    """Outputs without data, whose sizes are as symbolic as the inputs'."""
    specs = _infer(request)
    for output in request.schema.outputs:
        if shapes.is_void(request.schema, output, request.arguments):
            specs[output.name] = None
        elif output.bounded:
            bound, *rest = specs[output.name].shape
            limit = bound if isinstance(bound, int) else None
            length = torch.library.get_ctx().new_dynamic_size(max=limit) if limit != 0 else 0
            specs[output.name] = Spec((length, *rest), specs[output.name].dtype)
    return _allocate(request, specs)


def _device(request: Request) -> Any:
    hosts = {param.name for param in request.schema.inputs if param.host}
    devices = {tensor.device for name, tensor in request.tensors() if name not in hosts}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise ValueError(f"{request.op.__name__}: its tensors are on {found}, expected one device")
    return devices.pop() if devices else torch.device("cpu")


def _batch_shape(request: Request) -> Shape:
    leading = [tensor.shape[: request.levels] for _, tensor in request.tensors()]
    return tuple(
        next((size for size in sizes if not isinstance(size, int) or size != 1), 1)
        for sizes in zip(*leading, strict=True)
    )


def _allocate(request: Request, specs: Values) -> Values:
    batch, device = _batch_shape(request), _device(request)

    def empty(spec: Spec) -> Any:
        return torch.empty((*batch, *spec.shape), dtype=DTYPES[spec.dtype], device=device)

    kept = zip(specs.items(), request.wanted, strict=True)
    return each(empty, {name: spec if on else None for (name, spec), on in kept}, Spec)


def _run_batch(request: Request) -> Values:
    """One native loop over the items. Folding them into `...` would be wrong for many ops."""
    schema, outputs = request.schema, _allocate(request, _infer(request))
    device, params = _device(request), {param.name: param for param in schema.inputs}
    arguments, buffers, changed = _with_host_tensors(request), [], []
    inputs = [(params[name], tensor) for name, tensor in leaves(arguments, torch.Tensor)]
    for index, (param, given) in enumerate(inputs):
        tensor = given.cpu() if param.host else given
        others = (x for i, (_, x) in enumerate(inputs) if i != index)
        if not _fits(request.op, param.name, tensor) or (param.mut and _overlaps(tensor, others)):
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        buffers.append(tensor)
        if param.mut and tensor is not given:
            changed.append((given, tensor))
    buffers += [tensor for _, tensor in leaves(outputs, torch.Tensor)]
    if device.type not in ("cpu", "cuda"):
        raise TypeError(f"{request.op.__name__}: its tensors are on {device}, expected cpu or cuda")
    place = None
    if device.type == "cuda":
        place = device.index, torch.cuda.current_stream(device).cuda_stream
        # A captured copy from host memory reads it in every replay.
        if (on_host := [x for x in buffers if x.is_cpu]) and _native.cuda_is_captured(*place):
            _native.cuda_keep_for_replays(*place, on_host)
    _native.run_on_buffers(
        request.op._handle,
        marshalling.encode(schema, each(request.describe, arguments, torch.Tensor), request.wanted),
        [(x.data_ptr(), SCHEMA_NAMES[x.dtype], x.shape, x.is_cpu, x.stride()) for x in buffers],
        place,
    )
    for tensor, copy in changed:
        tensor.copy_(copy)
    return outputs


def _fits(op: Op, name: str, x: Any) -> bool:
    """If a whole batch fits its parameter, so does each item."""
    return introspection.fits(op, name, x.data_ptr(), SCHEMA_NAMES[x.dtype], x.shape, x.stride())


def _overlaps(tensor: Any, others: Iterable[Any]) -> bool:
    """Whether it may share an element with one of them. `kv[:, 0]` and `kv[:, 1]` share none."""

    def outline(x: Any) -> Any:  # Never read, so it may be on a card.
        interface = {
            "version": 3,
            "data": (x.data_ptr(), True),
            "typestr": f"|V{x.element_size()}",
            "shape": tuple(x.shape),
            "strides": tuple(stride * x.element_size() for stride in x.stride()),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    return any(
        np.may_share_memory(outline(tensor), outline(x), max_work=_MOST_OVERLAP_STEPS)  # type: ignore[arg-type]
        for x in others
        if tensor.numel() and x.numel()
    )


def _with_host_tensors(request: Request) -> Values:
    """The arguments, with an unbatched tensor for each `host` input that has come as ints."""
    arguments, unbatched = request.arguments, (None,) * request.levels
    return arguments | {
        param.name: torch.tensor(arguments[param.name], dtype=torch.int64, device="cpu")[unbatched]
        for param in request.schema.inputs
        if param.host and not param.is_list and isinstance(arguments[param.name], list)
    }


def _infer(request: Request) -> Values:
    """A Spec for each output, of one item of the batch."""
    op, schema = request.op, request.schema
    arguments = each(request.describe, request.arguments, torch.Tensor)
    if shapes.has_shape_function(schema):
        return _ask_shape_function(request, arguments)
    symbols = _symbols(arguments)
    if not symbols:
        return shapes.infer(op, schema, arguments)
    if not any(map(_depends_on_data, symbols)):  # For the errors that a call would raise.
        shapes.infer(op, schema, _replace_symbols(_example, arguments))
    evaluator = shapes.Symbols(schema, arguments, _ALGEBRA)
    return {output.name: evaluator.output(output) for output in schema.outputs}


def _ask_shape_function(request: Request, arguments: Values) -> Values:
    """OL_SHAPE is compiled code, which can only be asked about numbers.

    So symbolic sizes are fixed, and `torch.compile` traces again for others. Where that can't be
    done, the answer for an example gives the ranks, and the sizes are left open until the call.
    """
    op, schema, unknown = request.op, request.schema, []
    for param in schema.inputs:
        for _, tensor in leaves({param.name: request.arguments[param.name]}, torch.Tensor):
            if not param.host:
                continue
            array = None if param.is_list else _values_of(tensor, request.levels)
            if array is None:
                unknown.append(param.name)
            else:
                arguments[param.name] = array
    symbols = _symbols(arguments)
    unknown += ["a size or a host value" for x in symbols if _depends_on_data(x)]
    # Only a fake kernel has a context, and a view that is PyTorch's own has no such kernel.
    context = torch.library.get_ctx()
    if not unknown and not (symbols and context and torch.compiler.is_exporting()):
        return shapes.infer(op, schema, _replace_symbols(int, arguments))
    refusal = f"{op.__name__}: its shape function needs data that is unknown while tracing"
    if context is None:
        raise TypeError(f"{refusal}: {unknown[0]}")
    numbers = _symbols(each(lambda _: None, arguments, Spec))
    private.allow_unused(filter(_depends_on_data, numbers))
    example = _replace_symbols(_example, arguments)
    try:
        specs = shapes.infer(op, schema, example)
    except ValueError as error:
        if not unknown:
            raise
        raise TypeError(f"{refusal}: {unknown[0]}") from error
    evaluator = shapes.Symbols(schema, arguments, _ALGEBRA)

    def unfixed(spec: Spec) -> Spec:
        return Spec(tuple(context.new_dynamic_size() for _ in spec.shape), spec.dtype)

    specs = each(unfixed, {p.name: specs[p.name] for p in schema.outputs if p.dims is None}, Spec)
    return {
        p.name: specs[p.name] if p.dims is None else evaluator.output(p) for p in schema.outputs
    }


def _values_of(tensor: Any, levels: int) -> Any:
    """The first item of a `host` tensor as an array, or None if it has no data."""
    is_fake = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_fake or tensor.is_meta:
        tensor = private.constant_of(tensor)
    if tensor is None or 0 in tensor.shape[:levels]:
        return None
    is_traced = is_fake or torch.compiler.is_compiling()
    items = private.read_while_tracing(tensor) if is_traced else tensor.tolist()
    values: Any = np.array(items, dtypes.to_numpy(SCHEMA_NAMES[tensor.dtype]))
    return values.reshape(tensor.shape)[(*[0] * levels, ...)]


def _depends_on_data(symbol: Any) -> bool:
    from torch.fx.experimental import symbolic_shapes  # Slow to import, but a tracer has done so.

    return bool(symbolic_shapes.has_free_unbacked_symbols(symbol))


def _example(symbol: Any) -> int:
    """Its value in the call that is being traced, without tying the graph to that."""
    from torch.fx.experimental import symbolic_shapes

    # Its name since PyTorch 2.12, in 2.11, and before.
    names = "optimization_hint", "size_hint", "hint_int"
    hint = next(getattr(symbolic_shapes, x) for x in names if hasattr(symbolic_shapes, x))
    return 1 if _depends_on_data(symbol) else int(hint(symbol))


def _replace_symbols(function: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _replace_symbols(function, item) for name, item in value.items()}
    if isinstance(value, Spec):
        return Spec(_replace_symbols(function, value.shape), value.dtype)
    if isinstance(value, list | tuple):
        return type(value)(_replace_symbols(function, item) for item in value)
    return function(value) if isinstance(value, torch.SymInt) else value


def _symbols(arguments: Values) -> list[Any]:
    found: list[Any] = []
    _replace_symbols(found.append, arguments)
    return found
