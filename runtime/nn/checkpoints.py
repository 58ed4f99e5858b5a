"""Checkpoints: a model's arrays and its optimiser's state, in one safetensors file.

docs/training.md describes it.
"""

from __future__ import annotations

import contextlib
import copy
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from oarlock.runtime.formats import tensor_file
from oarlock.runtime.formats.snapshots import snapshot
from oarlock.runtime.formats.tensor_file import checked, field, parse_json
from oarlock.runtime.ir.graph import Array, ModelError, errors_prefixed
from oarlock.runtime.nn.imported import Imported
from oarlock.runtime.nn.module import Contents, Module
from oarlock.runtime.nn.optimizers import Learner, Optimizer, arrays_of


def save_checkpoint(
    path: str | os.PathLike[str],
    model: Learner,
    optimizer: Optimizer | None = None,
    progress: Mapping[str, Any] | None = None,
) -> None:
    """Writes the file whole, or not at all. `progress` is yours: any dict that JSON can hold."""
    tensors = {f"model.{name}": np.asarray(x) for name, x in arrays_of(model).items()}
    metadata = {"oarlock.progress": _json({**(progress or {})})}
    if optimizer is not None:
        settings = {name: getattr(optimizer, name) for name in optimizer.settings}
        metadata["oarlock.optimizer"] = _json({"kind": _kind(optimizer), "settings": settings})
        for name, state in optimizer.state.items():
            tensors |= {f"optimizer.{slot}.{name}": x for slot, x in state.items()}
    version = tensor_file.version_for(tensors)
    tensor_file.write(path, tensors, {"oarlock.checkpoint": version, **metadata})


def load_checkpoint(
    path: str | os.PathLike[str], model: Learner, optimizer: Optimizer | None = None
) -> dict[str, Any]:
    """Restores the model, and the optimiser with its settings, and gives the `progress`.

    A file that doesn't fit them is a ModelError, which leaves both as they were.
    """
    arrays_of(model)
    with errors_prefixed(path), contextlib.ExitStack() as undo:
        file = tensor_file.TensorFile(snapshot(Path(path)))
        file.require_version("oarlock.checkpoint", "checkpoint")
        tensors = file.tensors()
        saved = _under("model.", tensors)
        if isinstance(model, Module):
            for module in (contents := Contents(model)).modules:
                if isinstance(module, Imported):
                    module._untie(_under(contents.prefix_of(module), saved), undo)
        arrays = {str(name): x for name, x in arrays_of(model).items()}
        _require_alike("the model", saved, arrays)
        progress = parse_json(field(str, file.metadata, "oarlock.progress"), "the progress")
        restored = _restored(optimizer, file, _under("optimizer.", tensors)) if optimizer else None
        undo.pop_all()
    fixed = [x for x, array in arrays.items() if not array.flags.writeable]
    if isinstance(model, Module):
        Contents(model).assign({name: saved.pop(name).copy() for name in fixed})
    elif fixed:
        raise ValueError(f"load_checkpoint: {fixed[0]} is read-only")
    for name, array in saved.items():
        arrays[name][...] = array
    if optimizer is not None:
        vars(optimizer).update(vars(restored))
    return progress


def _restored(
    optimizer: Optimizer, file: tensor_file.TensorFile, tensors: dict[str, Array]
) -> Optimizer:
    """A copy of the optimiser, with the file's settings and state."""
    if "oarlock.optimizer" not in file.metadata:
        raise ModelError("it was saved without an optimiser")
    fields = parse_json(field(str, file.metadata, "oarlock.optimizer"), "the optimiser")
    if (kind := field(str, fields, "kind")) != _kind(optimizer):
        raise ModelError(f"it has the state of {kind:.40}, but the optimiser is {_kind(optimizer)}")
    restored, settings = copy.copy(optimizer), checked(dict, fields.get("settings"), "'settings'")
    for name in settings.keys() & set(optimizer.settings):
        value = settings[name]
        setattr(restored, name, tuple(value) if isinstance(value, list) else value)
    try:
        restored.check_settings()
    except (TypeError, ValueError) as error:
        raise ModelError(f"it is damaged: {error}") from None
    restored.state = {}
    params = {str(name): (name, x) for name, x in arrays_of(optimizer.model).items()}
    for key, tensor in tensors.items():
        slot, _, name = key.partition(".")
        if name not in params:
            raise ModelError(f"it has the optimiser's state for {name}, which the model lacks")
        restored.state.setdefault(params[name][0], {})[slot] = tensor.copy()
    for name, state in restored.state.items():
        if expected := restored.new_state(params[str(name)][1]):
            _require_alike(f"the optimiser's state for {name}", state, expected)
    return restored


def _kind(optimizer: Optimizer) -> str:
    return type(optimizer).__name__


def _json(value: Any) -> str:
    def plain(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic):
            return item.tolist()
        raise TypeError(f"save_checkpoint: JSON cannot hold {item!r:.60}")

    return json.dumps(value, default=plain)


def _under(prefix: str, tensors: dict[str, Array]) -> dict[str, Array]:
    return {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}


def _require_alike(owner: str, saved: Mapping[str, Array], own: Mapping[str, Array]) -> None:
    problems = [f"it lacks {name}" for name in own if name not in saved]
    for name, x in saved.items():
        if name not in own:
            problems.append(f"it has {name} too")
        elif (x.dtype, x.shape) != (own[name].dtype, own[name].shape):
            problems.append(
                f"its {name} is {x.dtype} {x.shape}, not {own[name].dtype} {own[name].shape}"
            )
    if problems:
        more = f"; and {len(problems) - 5} more" * (len(problems) > 5)
        raise ModelError(f"it doesn't fit {owner}: {'; '.join(problems[:5])}{more}")
