"""Failures on disk: a script for the user, and a record that the next check tries first.

CACHE/failures-1/OP-DIGEST/DEVICE-LEVEL-VARIANT.json    the latest failure of each variant
CACHE/failures-1/OP-DIGEST/repro_DIGEST.py

Each is an entry of the cache, which builder/cache_writer.py knows by its name.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import pprint
import tempfile
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from oarlock.builder import cache_root, cache_writer, hashing
from oarlock.checker.inputs import strategies
from oarlock.checker.inputs.space import Plan, frozen
from oarlock.checker.sandbox.worker import Run
from oarlock.checker.serialization import Source
from oarlock.checker.trials.triage import Evidence
from oarlock.checker.trials.trial import Invocation
from oarlock.op_registry import files

FORMAT_VERSION = 1
_SETTINGS = ("CXX", "CXXFLAGS", "CUDACXX", "OARLOCK_CUDA_ARCHS")

_SCRIPT = '''\
"""Loads an op as its source is now. Exits 1 while this failure is there, and 0 once it is gone."""

import sys
from math import inf, nan

from oarlock.checker.replay import replay

FAILURE = {failure}

if __name__ == "__main__":
    sys.exit(replay(FAILURE))
'''


def encode(evidence: Evidence) -> dict[str, Any]:
    """Evidence as plain data, without its message."""
    plan, call, sanitizer, kind, *_ = evidence
    shrunk = {name: buffer.hex() for name, buffer in plan.shrunk.items()}
    return {
        "version": FORMAT_VERSION,
        "kind": kind,
        "plan": asdict(plan) | {"drawn": plan.drawn and plan.drawn.hex(), "shrunk": shrunk},
        "hypothesis": strategies.VERSION,
        "level": call.level,
        "run": asdict(call.run),
        "after": call.after,
        "sanitizer": sanitizer,
    }


def has_valid_buffers(record: dict[str, Any]) -> bool:
    """Whether strategies still give the examples that they gave when the record was written."""
    return bool(record.get("hypothesis") == strategies.VERSION)


def decode(record: dict[str, Any]) -> Evidence:
    """Raises ValueError, LookupError or TypeError for what `encode` did not write."""
    if record["version"] != FORMAT_VERSION:
        raise ValueError(f"this failure was saved in format {record['version']}; check again")
    plan, run = record["plan"], record["run"]
    choices = {name: frozen(value) for name, value in plan["choices"].items()}
    drawn, shrunk = None, {}
    if has_valid_buffers(record):
        drawn = plan["drawn"] and bytes.fromhex(plan["drawn"])
        shrunk = {name: bytes.fromhex(text) for name, text in plan["shrunk"].items()}
    views = {name: frozen(view) for name, view in plan.get("views", {}).items()}
    settings = {name: frozen(value) for name, value in run.items()}
    return Evidence(
        Plan(plan["dtypes"], choices, plan["regimes"], plan["seed"], drawn, shrunk, views),
        Invocation(record["level"], Run(**settings), (*record["after"],)),
        record["sanitizer"],
        record["kind"],
        "",
    )


def _folder(source: Source) -> str:
    key = hashing.digest_of(*map(source.get, ("library", "schema", "recipe", "built")))
    return os.path.join(cache_root(), f"failures-{FORMAT_VERSION}", f"{source['op'][:80]}-{key}")


def _paths(source: Source, device: str) -> list[str]:
    return sorted(glob.glob(os.path.join(glob.escape(_folder(source)), f"{device}-*.json")))


def load(source: Source, device: str) -> list[Evidence]:
    """The op's saved failures on a device. A damaged one is none."""
    found = []
    for path in _paths(source, device):
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            found.append(decode(json.loads(files.read(path) or b"")))
    return found


def save(source: Source, device: str, failures: Iterable[Evidence]) -> None:
    """Replaces the op's saved failures on a device, if the cache can be written."""
    with contextlib.suppress(OSError):
        stale = set(_paths(source, device))
        for evidence in failures:
            os.makedirs(_folder(source), exist_ok=True)
            name = f"{device}-{evidence.call.level}-{evidence.call.run.variant}.json"
            path = os.path.join(_folder(source), name)
            files.write_file(path, json.dumps(encode(evidence)).encode())
            stale.discard(path)
        for path in stale:
            os.remove(path)


def write_script(source: Source, failure: dict[str, Any]) -> str:
    """The path of a script that hands the failure to `replay`."""
    settings = {name: os.environ[name] for name in _SETTINGS if name in os.environ}
    data = {**failure, "source": source, "environment": settings, "version": FORMAT_VERSION}
    text = _SCRIPT.format(failure=pprint.pformat(data, width=100, sort_dicts=False)).encode()
    name = f"repro_{hashing.digest(text)[:12]}.py"
    try:
        os.makedirs(_folder(source), exist_ok=True)
        path = os.path.join(_folder(source), name)
        files.write_file(path, text)
    except OSError:
        path = os.path.join(tempfile.mkdtemp(prefix="oarlock-"), name)
        files.write_file(path, text)
    cache_writer.trim_if_due()
    return path
