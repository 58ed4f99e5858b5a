"""The files that the runtime writes: models, and the safetensors that they are stored in."""

SUFFIXES = {".oarlock": "oarlock", ".onnx": "onnx", ".json": "paddle", ".pdmodel": "paddle"}
"""The format of a model, by the end of its file's name."""
