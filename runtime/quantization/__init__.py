"""`rt.quantize`: finds a graph's layers, watches their inputs, and rounds both to 8 bits."""

from oarlock.runtime.quantization.calibration import RANGES
from oarlock.runtime.quantization.quantizing import LayerError, quantize

__all__ = ["RANGES", "LayerError", "quantize"]
