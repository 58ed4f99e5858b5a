"""For a plugin's setup.py. Its wheels come from the same build and cache as `ol.load`'s."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import setuptools
from setuptools.command.build_ext import build_ext as setuptools_build_ext
from setuptools.errors import CompileError

from oarlock.builder import includes, prebuilt
from oarlock.builder.knobs import Knobs, read_knobs
from oarlock.builder.recipe import Recipe, StrPath, make_recipe, read_targets, strings
from oarlock.op_registry.errors import BuildError, SchemaError

_INIT = '''\
"""Operators built with Oarlock. This file is generated."""

import os as _os

try:
    import oarlock as _oarlock
except ModuleNotFoundError as _error:
    if _error.name == "oarlock":
        _error.msg = f"{__name__} needs Oarlock: install it from its repository"
    raise

_library = _oarlock.load(_os.path.dirname(__file__))
globals().update({op.__name__: op for op in _library})
__all__ = [op.__name__ for op in _library]


def __getattr__(name):
    return getattr(_library, name)  # It says what an op for other CPUs needs.
'''


class OpExtension(setuptools.Extension):
    """An op library, built for every target into the package `name`, which offers its ops.

    The other arguments are those of `ol.load`. CUDA sources are built if `cuda_archs` or
    OARLOCK_CUDA_ARCHS states architectures.
    """

    def __init__(
        self,
        name: str,
        sources: StrPath | Iterable[StrPath],
        *,
        flags: str | Iterable[str] | None = None,
        include_dirs: StrPath | Iterable[StrPath] | None = None,
        libraries: StrPath | Iterable[StrPath] | None = None,
        cuda_flags: str | Iterable[str] | None = None,
        cuda_archs: str | Iterable[str] | None = None,
        knobs: Knobs | None = None,
        targets: str | Iterable[str] | None = None,
    ) -> None:
        if not all(part.isidentifier() for part in name.split(".")):
            raise ValueError(
                f"an extension's name must be one that Python can import, not {name!r}"
            )
        super().__init__(
            name,
            strings("source", sources),
            include_dirs=strings("include_dirs", include_dirs),
            libraries=strings("libraries", libraries),
        )
        self.flags = _words("flags", flags)
        self.cuda_flags = _words("cuda_flags", cuda_flags)
        self.cuda_archs = _words("cuda_archs", cuda_archs)
        self.knobs = dict(read_knobs(knobs))
        self.targets = None if targets is None else read_targets(targets)

    def _recipe(self) -> Recipe:
        return make_recipe(
            self.sources,
            name=self.name,
            flags=self.flags,
            include_dirs=self.include_dirs,
            libraries=self.libraries,
            cuda_flags=self.cuda_flags,
            cuda_archs=self.cuda_archs,
            knobs=self.knobs,
            targets=self.targets,
        )


def _words(what: str, given: str | Iterable[str] | None) -> str | list[str]:
    return given if isinstance(given, str) else strings(what, given)


class build_ext(setuptools_build_ext):
    """Builds each OpExtension through ninja, and any other extension as setuptools does."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self._ops = [x for x in self.extensions or () if isinstance(x, OpExtension)]
        self.extensions = [x for x in self.extensions or () if not isinstance(x, OpExtension)]

    def run(self) -> None:
        folders = [self._folder(extension, self.inplace) for extension in self._ops]
        try:
            outputs = [(x._recipe(), folder) for x, folder in zip(self._ops, folders, strict=True)]
            prebuilt.write_libraries(outputs)
            for recipe, folder in outputs:
                _try_to_open(recipe, folder)
        except (BuildError, SchemaError, ValueError) as error:
            raise CompileError(str(error)) from None
        for extension, folder in zip(self._ops, folders, strict=True):
            if self._needs_init(extension):
                Path(folder, "__init__.py").write_text(_INIT)
        if self.extensions:
            super().run()
        elif wheel := self.distribution.command_obj.get("bdist_wheel"):
            _untie_from_python(wheel)

    def get_source_files(self) -> list[str]:
        """What an sdist needs: also the headers and shape rules that lie inside the project."""
        texts = {path: text for x in self._ops for path, text in includes.scan(x._recipe()).items()}
        paths = [os.path.relpath(path) for path, text in texts.items() if text is not None]
        paths += [os.path.relpath(path) for x in self._ops for path in x._recipe().shape_rule_files]
        return super().get_source_files() + [x for x in paths if not x.startswith(os.pardir)]

    def get_outputs(self) -> list[str]:
        return sorted({*super().get_outputs(), *self._outputs(False)})

    def get_output_mapping(self) -> dict[str, str]:
        ours = zip(self._outputs(False), self._outputs(True), strict=True) if self.inplace else ()
        return {**super().get_output_mapping(), **dict(ours)}

    def _outputs(self, inplace: bool) -> list[str]:
        return [
            os.path.join(self._folder(extension, inplace), name)
            for extension in self._ops
            for name in prebuilt.file_names(extension._recipe())
            + self._bundled(extension)
            + ["__init__.py"] * self._needs_init(extension)
        ]

    def _bundled(self, extension: OpExtension) -> list[str]:
        """The shared libraries and combinations that came along, which only a build tells."""
        folder = self._folder(extension, self.inplace)
        manifest = os.path.join(folder, extension.name + prebuilt.MANIFEST_SUFFIX)
        paths = prebuilt.files_of(manifest) if os.path.exists(manifest) else []
        own = prebuilt.file_names(extension._recipe())
        return [name for name in map(os.path.basename, paths) if name not in own]

    def _folder(self, extension: OpExtension, inplace: bool) -> str:
        if inplace:
            build_py: Any = self.get_finalized_command("build_py")
            return str(build_py.get_package_dir(extension.name))
        return os.path.join(self.build_lib, *extension.name.split("."))

    def _needs_init(self, extension: OpExtension) -> bool:
        """A package that the project writes itself loads the library itself."""
        written = Path(self._folder(extension, inplace=True), "__init__.py")
        return not written.exists() or written.read_bytes() == _INIT.encode()


def _try_to_open(recipe: Recipe, folder: str) -> None:
    """Raises the SchemaError that an import would."""
    # It may need another CPU, or libraries that are only there.
    with contextlib.suppress(BuildError):
        prebuilt.open_built(os.path.join(folder, recipe.name + prebuilt.MANIFEST_SUFFIX))


def _untie_from_python(wheel: Any) -> None:
    """Tags the wheel `py3-none-PLATFORM`: an op library has no Python in it."""
    get_tag = wheel.get_tag
    wheel.get_tag = lambda: ("py3", "none", get_tag()[2])
