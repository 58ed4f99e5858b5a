"""`nn.value_and_grad`: a function that uses a module, made pure so that it can be traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from oarlock.runtime.nn.module import Contents, Module
from oarlock.runtime.tracing.traced import Traced
from oarlock.runtime.tracing.tracer import Recording
from oarlock.runtime.training import gradients


def value_and_grad(
    model: Module, function: Callable[..., Any], *, has_aux: bool = False, **options: Any
) -> Callable[..., tuple[Any, dict[str, Any]]]:
    """As `rt.value_and_grad`, with its options, but by the parameters of `model`.

    `function` takes a batch, calls the model, and gives the loss. The gradients come by the
    parameters' names. Buffers that the call assigns are updated.
    """
    Contents(model)

    def pure(parameters: dict[str, Any], state: dict[str, Any], args: Any, kwargs: Any) -> Any:
        contents, stand_ins = Contents(model), parameters | state
        contents.assign(stand_ins)
        try:
            result = function(*args, **kwargs)
            updates = contents.reassigned(stand_ins)
        finally:
            contents.assign(contents.arrays)
        _require_pure(contents, parameters, updates)
        loss, aux = gradients.split_aux(result, has_aux)
        return loss, (aux, updates)

    differentiated = gradients.value_and_grad(pure, has_aux=True, **options)

    def step(*args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        contents = Contents(model)
        if not (parameters := contents.parameters):
            raise ValueError("grad: the model has no parameters, or all of them are frozen")
        state = {name: x for name, x in contents.arrays.items() if name not in parameters}
        (loss, (aux, updates)), grads = differentiated.evaluate(
            parameters, (state, args, kwargs), {}, tuple(contents.settings), contents.places
        )
        contents.assign(updates)
        return (loss, aux) if has_aux else loss, grads

    return step


def _require_pure(before: Contents, parameters: dict[str, Traced], updates: dict[str, Any]) -> None:
    """Refuses a traced call whose graph would not do what the call does."""
    for name, stand_in in parameters.items():
        if name in updates:
            raise TypeError(f"grad: the call assigns the parameter {name}: name it in buffers")
        recording = stand_in.builder
        if isinstance(recording, Recording) and recording.has_constant(before.arrays[name]):
            raise TypeError(
                f"grad: the call reads {name} from outside the model, where it has no gradient: "
                "take it from the model, or from its parameters(), within the call"
            )
    after = Contents(before.modules[0])
    if kept := [name for name, x in after.arrays.items() if isinstance(x, Traced)]:
        after.assign(dict.fromkeys(kept))
        raise TypeError(
            f"grad: the call keeps a traced value in {kept[0]}, which later steps would not "
            "update: return it with has_aux=True, or make it an array that buffers names"
        )
