"""The shared objects that candidates run in. Each combination of macro knobs has its own."""

from __future__ import annotations

from collections.abc import Iterable

from oarlock.builder import Recipe, combinations, opening
from oarlock.checker.sandbox.builds import plain_code
from oarlock.checker.sandbox.worker import Code
from oarlock.op_registry import _native, introspection, macros
from oarlock.op_registry.errors import BuildError
from oarlock.op_registry.library import Library
from oarlock.tuner.candidates import Candidate
from oarlock.tuner.measuring.verdicts import Failed


class Builds:
    """Creating it builds a device's targets. Combinations wait until they are asked for."""

    def __init__(self, library: Library, device: str) -> None:
        self.defaults = plain_code(library, device)
        self.cores = _native.usable_cpus()
        self._library = library
        self._macros = macros.knobs_of(library) if _has_sources(library) else ()
        self._found: dict[str, str | BuildError] = dict(self.defaults.paths)
        self._looked_up = set(self._found)

    def key_of(self, candidate: Candidate) -> str:
        """Candidates with the same key share a build."""
        return macros.key_of(self._macros, candidate.target, dict(candidate.knobs))

    def is_ready(self, candidate: Candidate) -> bool:
        """Whether it takes no compiler to run it, or to know that it doesn't compile."""
        key = self.key_of(candidate)
        if key == candidate.target:
            return True
        if key not in self._looked_up:
            self._looked_up.add(key)
            if built := opening.find_later(self._library, key):
                self._found[key] = built.path
        return key in self._found

    def has_failed(self, candidate: Candidate) -> bool:
        """Whether it is known not to compile."""
        return isinstance(self._found.get(self.key_of(candidate)), BuildError)

    def build(self, candidates: Iterable[Candidate]) -> None:
        """Builds them side by side, and returns when every compiler has ended."""
        self._found |= combinations.build_keys(self._library, map(self.key_of, candidates))

    def code_for(self, candidate: Candidate) -> Code:
        """Builds it if need be. Raises Failed, with the compiler's first error."""
        key = self.key_of(candidate)
        if key == candidate.target:
            return self.defaults
        keys = combinations.with_needed(introspection.origin_of(self._library), [key])
        if not self._found.keys() >= set(keys):
            self.build([candidate])
        paths = []
        for each in keys:
            if isinstance(path := self._found[each], BuildError):
                first_error = str(path).partition("\n")[0]
                raise Failed("error", f"it does not compile: {first_error}")
            paths.append((each, path))
        return self.defaults._replace(paths=(*self.defaults.paths, *paths))


def _has_sources(library: Library) -> bool:
    return isinstance(introspection.origin_of(library), Recipe)
