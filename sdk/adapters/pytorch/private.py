"""All that the adapter needs of PyTorch's private names.

Each is looked up when its feature is used, so a release of PyTorch that moves one breaks only that
feature, with an error that says so. Calls, autograd, autocast, `vmap`, `torch.compile` and
`torch.export` need none of them.
"""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

_FUNC = "torch.func's grad, vjp or jacrev"
_TRACER = "torch.jit.trace with a size as an op's argument"
_EXPORTER = "torch.onnx.export with dynamo=True"
_HOST_TENSOR = "tracing an op whose shape function reads a tensor"


def _lacks(feature: str, name: str) -> NotImplementedError:
    return NotImplementedError(
        f"ol.to_torch cannot support {feature} on PyTorch {torch.__version__}, which lacks {name}. "
        "Its other features are not affected. Upgrade Oarlock, or use an earlier PyTorch"
    )


def _find(feature: str, name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise _lacks(feature, name.replace(":", ".")) from error


# torch.func. It refuses a torch.autograd.Function that is applied inside the dispatcher.


def call_below_autograd(overload: Any, keyset: Any, args: Sequence[Any]) -> Any:
    """Leaves grad mode on, which the transforms around this one need."""
    with _find(_FUNC, "torch._C:_AutoDispatchBelowAutograd")():
        return overload.redispatch(keyset & _find(_FUNC, "torch._C:_after_autograd_keyset"), *args)


def apply_at_this_level(function: type, *args: Any) -> None:
    """Applies an autograd function to the innermost transform alone, as a built-in op does."""
    base = _find(_FUNC, "torch.autograd.function:_SingleLevelFunction")
    with _find(_FUNC, "torch._functorch.utils:enable_single_level_autograd_function")():
        _with_base(function, base).apply(*args)


@functools.cache
def _with_base(function: type, base: type) -> Any:
    methods = {name: vars(function)[name] for name in ("forward", "backward")}
    return type(function.__name__, (base,), methods)


# TorchScript's tracer.


def traced_graph() -> Any:
    """The graph that is being recorded."""
    return _find(_TRACER, "torch._C:_get_tracing_state")().graph()


def traced_value(tensor: Any) -> Any:
    """What stands for a tensor in that graph."""
    return _find(_TRACER, "torch._C:_get_value_trace")(tensor)


# The default ONNX exporter. It takes translations only as an argument of each export.

_translations: dict[Any, Callable[..., Any]] = {}


def teach_onnx_exporter(overload: Any, translate: Callable[..., Any]) -> None:
    """Has it call `translate(fx_node, *args, **kwargs)`, unless the user gives a translation."""
    _translations[overload] = translate
    module = "torch.onnx._internal.exporter._dispatching"
    dispatch = _find(_EXPORTER, f"{module}:dispatch")
    if getattr(dispatch, "func", None) is not _dispatch:
        _find(_EXPORTER, module).dispatch = functools.partial(_dispatch, dispatch)


def _dispatch(original: Callable[..., Any], node: Any, *args: Any, **kwargs: Any) -> Any:
    function, message = original(node, *args, **kwargs)
    if function is None and node.target in _translations:
        function = functools.partial(_translations[node.target], node)
    return function, message


def add_onnx_node(node: Any) -> None:
    """Appends a node to the graph, during a translation."""
    _find(_EXPORTER, "torch.onnx._internal.exporter._core:current_tracer.nodes").append(node)


# Fake tensors, for an op whose shape function reads a `host` input.


def constant_of(fake: Any) -> Any:
    """The real tensor behind a small literal. Without one, the output's sizes stay open."""
    return getattr(fake, "constant", None)


def read_while_tracing(tensor: Any) -> Any:
    """`tolist` of a real tensor, which a tracer would first turn into a fake one."""
    with _find(_HOST_TENSOR, "torch.utils._python_dispatch:_disable_current_modes")():
        return tensor.tolist()


def allow_unused(symbols: Iterable[Any]) -> None:
    """Lets the ints that the dispatcher has just read out of a tensor appear in no output."""
    for symbol in symbols:
        try:
            pending = symbol.node.shape_env.pending_fresh_unbacked_symbols
            if symbol.node.expr in pending:
                pending.remove(symbol.node.expr)
        except AttributeError as error:
            raise _lacks(_HOST_TENSOR, str(error.name)) from error
