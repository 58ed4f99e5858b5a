"""Writes ResNet-50 to a folder, as model.onnx and its labels: `python export_resnet.py FOLDER`.

It needs `pip install onnx torch transformers`, and downloads 102 MB the first time.
"""

import sys
from pathlib import Path

import torch
from transformers import PreTrainedModel, ResNetForImageClassification


def export(model: PreTrainedModel, folder: Path) -> None:
    """Exports an image classifier, for batches and pictures of any size."""
    model.config.save_pretrained(folder)
    torch.onnx.export(
        model.eval(),
        (torch.zeros(1, 3, 224, 224),),
        folder / "model.onnx",
        input_names=["pixel_values"],
        output_names=["logits"],
        dynamic_axes={"pixel_values": {0: "batch", 2: "height", 3: "width"}},
        dynamo=False,
        opset_version=17,
    )


def export_resnet(folder: Path) -> None:
    name = "microsoft/resnet-50"
    export(ResNetForImageClassification.from_pretrained(name, use_kernels=False), folder)


if __name__ == "__main__":
    export_resnet(Path(sys.argv[1]))
