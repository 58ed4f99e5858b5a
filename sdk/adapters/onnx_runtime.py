"""`ol.onnxruntime_library`.

Its file is a copy of `_ort`, which is `ort/*.cc` and the core, built once with this package, and
then the sections that `ort/embedded_library.cc` reads from the end backwards:

    (value, its size, key, its size)...  the number of those  "oarlock cargo 1\\n"

Numbers are 64-bit little-endian. The keys are `name`, `fingerprint`, `op` for each op to offer,
`knobs` for the macro knobs, `only_on` for each op that some targets lack (its name, then those that
have it), and the key of each of the library's shared objects.
"""

from __future__ import annotations

import importlib.util
import os
import struct
import warnings
from collections.abc import Sequence
from types import ModuleType

from oarlock.adapters import onnx_nodes
from oarlock.builder import Recipe, cache, prebuilt
from oarlock.builder.recipe import CPU_TARGETS, StrPath
from oarlock.op_registry import dtypes, files, introspection, macros
from oarlock.op_registry.errors import BuildError
from oarlock.op_registry.library import Library
from oarlock.op_registry.op import Op

_MAGIC = b"oarlock cargo 1\n"
_NUMBER = struct.Struct("<Q")


def onnxruntime_library(library: Library | Op | ModuleType, path: StrPath | None = None) -> str:
    """The path of a custom-op library, for `SessionOptions.register_custom_ops_library`.

    It offers the library's ops in the domain of the library's name. An op or a plugin's package
    means its library. The file holds every CPU target, and needs neither Oarlock nor Python.
    It is written to `path`, or else to a folder of the cache that is never evicted or cleared.
    """
    wanted = _ops_of(library)
    whole = introspection.library_of(wanted[0])
    name = introspection.name_of(whole)
    obstacles = {op.__name__: _obstacle(op) for op in whole}
    refusals = [f"{op.name}: {why}" for op in wanted if (why := obstacles[op.__name__])]
    if len(refusals) == len(wanted):
        raise ValueError(f"ONNX Runtime cannot run {'; '.join(refusals)}")
    for refusal in refusals:
        warnings.warn(f"ONNX Runtime will lack {refusal}", stacklevel=2)

    sections = [("name", name.encode()), ("fingerprint", whole._handle.fingerprint.encode())]
    sections += [("op", op.encode()) for op, why in obstacles.items() if not why]
    sections += [("knobs", macros.as_text(macros.knobs_of(whole)).encode())]
    code = prebuilt.cpu_code(whole, _keep)
    targets = [key for key in code if key in CPU_TARGETS]
    homes = prebuilt.homes_in(code)
    for op in (op for op, why in obstacles.items() if not why):
        if "baseline" not in (found := homes.get(op, targets)):
            sections.append(("only_on", " ".join([op, *found]).encode()))
    data = _host() + _pack_sections([*sections, *code.items()])
    if path is None:
        return _keep(f"{name}.onnxruntime.so", data)
    file = files.absolute(os.fsdecode(path))
    os.makedirs(os.path.dirname(file), exist_ok=True)
    files.write_file(file, data, 0o777)
    return file


def _keep(name: str, data: bytes) -> str:
    return cache.store_file(name, data, os.path.join(cache.cache_root(), "onnxruntime"))


def _ops_of(given: object) -> list[Op]:
    """Those that the caller will miss. A gradient comes along where it can."""
    if isinstance(given, Op):
        return [given]
    members = vars(given).values() if isinstance(given, Library | ModuleType) else ()
    ops = [op for op in members if isinstance(op, Op) and not introspection.forward_of(op)]
    if len({introspection.library_of(op) for op in ops}) != 1:
        raise TypeError(f"onnxruntime_library takes what ol.load returns, not {given!r}")
    return ops


def _obstacle(op: Op) -> str | None:
    library = introspection.library_of(op)
    if not isinstance(introspection.origin_of(library), Recipe | str):
        return "it is written in Python, and a custom-op library is native code"
    targets = introspection.targets_of(library)
    if not targets or not introspection.variants_of(op, targets[0]):
        return "it has only CUDA kernels, and the library is for the CPU execution provider"
    if dtype := _unavoidable_complex_dtype(op, targets[0]):
        return f"it needs {dtypes.NUMPY_NAMES[dtype]}, and ONNX Runtime has no complex tensors"
    return onnx_nodes.obstacle(introspection.schema_of(op))


def _unavoidable_complex_dtype(op: Op, target: str) -> str | None:
    schema = introspection.schema_of(op)
    fixed = [p.dtype for p in (*(p for p in schema.inputs if not p.optional), *schema.outputs)]
    kernels = [x for variant in introspection.variants_of(op, target) for x in variant.dtypes]
    needs = [
        [dtype for dtype in (*fixed, *kernel.values()) if dtype in dtypes.COMPLEX]
        for kernel in kernels or [{}]
    ]
    return needs[0][0] if all(needs) else None


def _host() -> bytes:
    spec = importlib.util.find_spec("oarlock.adapters._ort")
    data = files.read(spec.origin) if spec and spec.origin else None
    if data is None:
        raise BuildError("this installation lacks oarlock.adapters._ort; install Oarlock again")
    return data


def _pack_sections(sections: Sequence[tuple[str, bytes]]) -> bytes:
    parts = [part for key, value in sections for part in (value, key.encode())]
    sized = b"".join(part + _NUMBER.pack(len(part)) for part in parts)
    return sized + _NUMBER.pack(len(sections)) + _MAGIC
