"""What `.pdmodel` calls the operators, inputs and attributes that `.json` has renamed."""

from __future__ import annotations

from typing import NamedTuple

from oarlock.runtime.importers.paddle.rules import ROUNDING, UNARY


class Legacy(NamedTuple):
    """How an operator of `.pdmodel` reaches its rule."""

    rule: str
    inputs: tuple[str, ...] = ("X",)
    """The slots that are the rule's first parameters."""
    renamed: dict[str, str] = {}  # noqa: RUF012
    """The parameters of other slots and of attributes. Of two that are given, the later wins."""
    output: str = "Out"


def _tensor_forms(param: str, *slots: str) -> dict[str, str]:
    return dict.fromkeys(slots, param)


_CONVOLUTIONS = ("conv2d", "conv2d_transpose", "depthwise_conv2d", "depthwise_conv2d_transpose")
_ELEMENTWISE = {
    "add": "add",
    "div": "divide",
    "max": "maximum",
    "min": "minimum",
    "mul": "multiply",
    "sub": "subtract",
}
_SAME = ("assign", "gelu", "log_softmax", "relu6", "softmax", "swish", *ROUNDING, *UNARY)
_LAYOUT = {"data_layout": "data_format"}
_RESIZED = {"OutSize": "out_size", "SizeTensor": "size_tensor", "Scale": "scale_tensor", **_LAYOUT}
_REDUCED = {"dim": "axis", "keep_dim": "keepdim", "out_dtype": "dtype"}
_BOUNDS = {
    f"{bound.title()}{form}": bound
    for bound in ("starts", "ends", "strides")
    for form in ("TensorList", "Tensor")
}
_VALUES = (f"{kind}_values" for kind in ("bool", "fp32", "fp64", "int32", "int64"))

OPERATORS = {
    **{op: Legacy(op) for op in _SAME},
    **{op: Legacy(op, ("Input", "Filter"), output="Output") for op in _CONVOLUTIONS},
    **{f"elementwise_{op}": Legacy(rule, ("X", "Y")) for op, rule in _ELEMENTWISE.items()},
    **{f"reduce_{op}": Legacy(op, renamed=_REDUCED) for op in ("max", "mean", "min", "sum")},
    "arg_max": Legacy("argmax"),
    "arg_min": Legacy("argmin"),
    "assign_value": Legacy("assign_value", (), _tensor_forms("values", *_VALUES)),
    "batch_norm": Legacy("batch_norm", ("X", "Mean", "Variance", "Scale", "Bias"), _LAYOUT, "Y"),
    "bilinear_interp_v2": Legacy("bilinear_interp", renamed=_RESIZED),
    "cast": Legacy("cast", renamed={"out_dtype": "dtype"}),
    "clip": Legacy("clip", renamed={"Min": "min", "Max": "max"}),
    "concat": Legacy("concat", renamed={"AxisTensor": "axis"}),
    "dropout": Legacy("dropout", renamed={"dropout_prob": "p", "dropout_implementation": "mode"}),
    "expand_v2": Legacy("expand", renamed=_tensor_forms("shape", "expand_shapes_tensor", "Shape")),
    "fill_constant": Legacy(
        "full",
        (),
        _tensor_forms("shape", "ShapeTensorList", "ShapeTensor") | {"ValueTensor": "value"},
    ),
    "flatten_contiguous_range": Legacy("flatten"),
    "hard_sigmoid": Legacy("hardsigmoid"),
    "hard_swish": Legacy("hardswish"),
    "layer_norm": Legacy("layer_norm", ("X", "Scale", "Bias"), output="Y"),
    "leaky_relu": Legacy("leaky_relu", renamed={"alpha": "negative_slope"}),
    "lookup_table_v2": Legacy("embedding", ("Ids", "W")),
    "matmul": Legacy(
        "matmul", ("X", "Y"), {"transpose_X": "transpose_x", "transpose_Y": "transpose_y"}
    ),
    "matmul_v2": Legacy("matmul", ("X", "Y"), {"trans_x": "transpose_x", "trans_y": "transpose_y"}),
    "max_pool2d_with_index": Legacy("max_pool2d_with_index", renamed={"ksize": "kernel_size"}),
    "nearest_interp_v2": Legacy("nearest_interp", renamed=_RESIZED),
    "pad3d": Legacy("pad3d", renamed={"Paddings": "paddings", "value": "pad_value"}),
    "pool2d": Legacy("pool2d", renamed={"ksize": "kernel_size"}),
    "pow": Legacy("pow", renamed=_tensor_forms("y", "factor", "FactorTensor")),
    "prelu": Legacy("prelu", ("X", "Alpha")),
    "reshape2": Legacy("reshape", renamed=_tensor_forms("shape", "Shape", "ShapeTensor")),
    "scale": Legacy("scale", renamed={"ScaleTensor": "scale"}),
    "shape": Legacy("shape", ("Input",)),
    "slice": Legacy("slice", ("Input",), _BOUNDS),
    "split": Legacy("split", renamed={"AxisTensor": "axis", "SectionsTensorList": "sections"}),
    "squeeze2": Legacy("squeeze", renamed={"axes": "axis"}),
    "stack": Legacy("stack", output="Y"),
    "strided_slice": Legacy("strided_slice", ("Input",), _BOUNDS),
    "transpose2": Legacy("transpose", renamed={"axis": "perm"}),
    "unsqueeze2": Legacy(
        "unsqueeze", renamed=_tensor_forms("axis", "axes", "AxesTensorList", "AxesTensor")
    ),
}

FUSED_BY_PADDLE = (
    *("fuse_activation", "fuse_brelu", "fuse_relu", "fuse_relu_before_depthwise_conv"),
    *("fuse_residual_connection", "fuse_with_relu", "fused_reshape_Out", "fused_transpose_Out"),
    *("fused_reshape_X", "fused_reshape_Y", "fused_transpose_X", "fused_transpose_Y"),
)
"""Attributes that Paddle's own passes set, and that change what an operator computes."""
