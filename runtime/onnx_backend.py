"""The runtime as an ONNX backend: this module has the functions of `onnx.backend.base.Backend`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from oarlock.runtime.execution.predictor import Predictor
from oarlock.runtime.importers.onnx import importer, model_proto
from oarlock.runtime.ir.graph import ModelError

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._outputs = base.namedtupledict("Outputs", [spec.name for spec in predictor.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list in the inputs' order, a dict or one array. Outputs go by place or name."""
        if not isinstance(inputs, Mapping):
            names = [spec.name for spec in self._predictor.inputs]
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(names):
                raise ValueError(f"got {len(arrays)} inputs, expected {len(names)}: {names}")
            inputs = dict(zip(names, arrays, strict=True))
        feeds = {name: np.asarray(array) for name, array in inputs.items()}
        return self._outputs(*self._predictor.run(feeds).values())


def supports_device(device: str) -> bool:
    """Whether models can run on a device, which is named as in ONNX."""
    return device.upper() in ("CPU", "CPU:0")


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether the model can be imported."""
    try:
        importer.convert(model, model_proto.Storage())
    except ModelError:
        return False
    return supports_device(device)


def prepare(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
    """The model, ready to run. `threads` and `optimize` go to the predictor."""
    if not supports_device(device):
        raise ValueError(f"device is {device!r}, expected 'CPU'")
    options = {name: kwargs[name] for name in ("threads", "optimize") if name in kwargs}
    return _Prepared(Predictor(importer.convert(model, model_proto.Storage()), **options))


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
) -> tuple[Any, ...]:
    """Prepares a model, and runs it once."""
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: Any = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Runs one node on a list or a dict of arrays, in `opset_version`, by default the newest."""
    if not isinstance(inputs, Mapping):
        inputs = dict(zip(filter(None, node.input), inputs, strict=True))
    helper, arrays = onnx.helper, {name: np.asarray(array) for name, array in inputs.items()}
    infos = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
    graph = helper.make_graph([node], node.op_type, infos, outputs)
    return run_model(helper.make_model(graph, opset_imports=[opset]), arrays, device, **kwargs)
