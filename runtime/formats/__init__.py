"""The files that the runtime writes: models, and the safetensors that they are stored in."""

from dataclasses import dataclass, field
from pathlib import Path

SUFFIXES = {".oarlock": "oarlock", ".onnx": "onnx", ".json": "paddle", ".pdmodel": "paddle"}
"""The format of a model, by the end of its file's name."""


@dataclass
class Sources:
    """The files that an importer has read for a model."""

    files: list[Path] = field(default_factory=list)
    suffice: bool = True
    """Whether the graph depends on nothing else, such as the op libraries that are loaded."""
