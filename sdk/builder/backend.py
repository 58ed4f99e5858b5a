"""The other end of a plugin's `build_backend.py`: runs one of setuptools' hooks (PEP 517)."""

from __future__ import annotations

import json
import sys
from pathlib import Path

FORMAT_VERSION = 1


def serve(path: str) -> None:
    """Replaces the request in this file with the hook's result."""
    file = Path(path)
    request = json.loads(file.read_bytes())
    if request["version"] != FORMAT_VERSION:
        sys.exit("this project's build_backend.py is from a later Oarlock; upgrade yours")
    from setuptools import build_meta

    # What the project lists under `requires` is in the build's own environment.
    sys.path += [folder for folder in request["path"] if folder not in sys.path]
    file.write_text(json.dumps(getattr(build_meta, request["hook"])(*request["arguments"])))
