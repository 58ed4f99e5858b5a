"""`oarlock export`: a model, and a C library that holds the core and the model's ops."""

from oarlock.runtime.exporting.folder import Exported, export

__all__ = ["Exported", "export"]
