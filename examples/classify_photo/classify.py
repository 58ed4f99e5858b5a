"""Classifies a photograph: `python classify.py FOLDER [PHOTO]`.

FOLDER is what export_resnet.py wrote. It needs `pip install 'oarlock[onnx]' scikit-image`, whose
photograph of a cat is the default.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from skimage import data

import oarlock as ol
from oarlock import runtime as rt

# Of ImageNet's red, green and blue, on which the model was trained.
MEAN = np.float32([0.485, 0.456, 0.406])
DEVIATION = np.float32([0.229, 0.224, 0.225])


def pixel_values(photo: Image.Image) -> NDArray[np.float32]:
    """A batch of one picture, `[1, 3, 224, 224]`."""
    pixels = np.asarray(photo.convert("RGB").resize((224, 224)), np.float32) / 255
    return ((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)[None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("photo", type=Path, nargs="?")
    args = parser.parse_args()
    photo = Image.open(args.photo) if args.photo else Image.fromarray(data.chelsea())
    labels = json.loads((args.folder / "config.json").read_bytes())["id2label"]

    predictor = rt.Predictor(args.folder / "model.onnx")
    logits = predictor.run({"pixel_values": pixel_values(photo)})["logits"]

    [chances] = ol.ops.softmax(logits)
    for index in np.argsort(-chances)[:5]:
        print(f"{chances[index]:6.1%}  {index:3}  {labels[str(index)]}")


if __name__ == "__main__":
    main()
