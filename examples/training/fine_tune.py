"""Teaches ResNet-50 new classes, and exports it for ARM: `python fine_tune.py MODEL FOLDER`.

MODEL is the model.onnx that ../classify_photo/export_resnet.py writes. The classes are the clothes
of Fashion-MNIST (Xiao, Rasul and Vollgraf, at Zalando), from Debian's dataset-fashion-mnist. It
needs `pip install 'oarlock[onnx]' matplotlib`, and Debian's g++-aarch64-linux-gnu.
"""

import argparse
import gzip
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from fitting import Examples, fit

import oarlock as ol
from oarlock import runtime as rt
from oarlock.runtime import nn

# Of ImageNet's red, green and blue, on which the model was trained.
MEAN = np.float32([0.485, 0.456, 0.406]).reshape(3, 1, 1)
DEVIATION = np.float32([0.229, 0.224, 0.225]).reshape(3, 1, 1)
SIDE = 96


class Classifier(nn.Module):
    """A pretrained network with a new last layer. Only its last convolutions go on learning."""

    def __init__(self, graph: rt.Graph, classes: int, convolutions: int = 3) -> None:
        old_head = [node for node in graph.nodes if node.op == "oarlock.matmul"][-1]
        last = [node for node in graph.nodes if node.op == "oarlock.conv"][-convolutions:]
        weights = [name for node in last for name in node.reads() if name in graph.constants]
        self.trunk = nn.Imported(graph, weights, outputs=old_head.inputs["a"])
        width = self.features(np.zeros((1, 28, 28), np.float32)).shape[1]
        self.head = nn.Linear(width, classes, rng=0)

    def features(self, grey: Any) -> Any:
        large = ol.ops.resize(grey, [SIDE, SIDE], axes=[1, 2], mode="linear")
        return self.trunk((ol.ops.expand_dims(large, [1]) - MEAN) / DEVIATION)

    def __call__(self, images: Any) -> Any:
        return self.head(self.features(images))


def clothes(folder: Path, part: str, count: int) -> Examples:
    """The first of a part's pictures. In an IDX file, the bytes follow a header of 16 or 8."""
    with gzip.open(folder / f"{part}-images-idx3-ubyte.gz") as file:
        pixels = np.frombuffer(file.read(16 + count * 784), np.uint8, offset=16)
    with gzip.open(folder / f"{part}-labels-idx1-ubyte.gz") as file:
        labels = np.frombuffer(file.read(8 + count), np.uint8, offset=8)
    return Examples(pixels.reshape(-1, 28, 28) / np.float32(255), labels.astype(np.int64))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--pictures", type=int, default=640, help="to train on; half more to test")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--target", default="aarch64-linux-gnu")
    args = parser.parse_args()
    training = clothes(args.data, "train", args.pictures)
    held_out = clothes(args.data, "t10k", args.pictures // 2)

    model = Classifier(rt.load(args.model), classes=10)
    optimizer = nn.SGD(model, lr=0.01, momentum=0.9, weight_decay=1e-4, max_norm=5)
    fit(model, optimizer, training, held_out, epochs=args.epochs, batch=16, folder=args.folder)

    path, out = args.folder / "model.oarlock", args.folder / args.target
    rt.trace(model, held_out.images[:2]).save(path)
    export = ["export", path, "--out", out, "--target", args.target]
    sys.exit(subprocess.call([sys.executable, "-m", "oarlock.cli", *export]))


if __name__ == "__main__":
    main()
