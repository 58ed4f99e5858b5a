"""The builds of a library that a check runs, each with a child process that can load it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, Self

from oarlock import builder
from oarlock.builder import Recipe
from oarlock.checker.arrays import Arguments
from oarlock.checker.sandbox import cuda_builds, macro_builds
from oarlock.checker.sandbox.child import HANG_SECONDS, Child, ChildError
from oarlock.checker.sandbox.emulation import Emulated, build_proxies
from oarlock.checker.sandbox.worker import Code, Outcome, Request, Run
from oarlock.op_registry import files, introspection, locks, macros
from oarlock.op_registry.errors import BuildError
from oarlock.op_registry.library import Library
from oarlock.op_registry.op import Op


class Sanitizer(NamedTuple):
    """How to build for a sanitizer, and how to start Python under it."""

    title: str
    runtime: str
    options: str
    finds: str
    """The kind of failure."""


SANITIZERS = {
    "address": Sanitizer(
        "AddressSanitizer",
        "asan",
        # malloc fills what it hands out with NaNs, as the probe does.
        "detect_leaks=0:quarantine_size_mb=16:malloc_context_size=0:allocator_may_return_null=1:"
        "malloc_fill_byte=255:max_malloc_fill_size=1048576:detect_stack_use_after_return=0",
        "out-of-bounds",
    ),
    "thread": Sanitizer(
        "ThreadSanitizer",
        "tsan",
        "die_after_fork=0:report_thread_leaks=0:suppress_equal_addresses=0",
        "race",
    ),
}
_FLAGS = ("-O1", "-g1", "-gdwarf-4", "-fno-omit-frame-pointer")
# Makes an uninitialised local show in the results. gcc has it from version 12.
_POISON_LOCALS = "-ftrivial-auto-var-init=pattern"


class Build(NamedTuple):
    """Shared objects, and the process that runs them."""

    child: Child
    code: Code
    sanitizer: str | None = None
    survives: frozenset[str] = frozenset()

    def run(
        self,
        op: str,
        arguments: Arguments,
        runs: Sequence[Run],
        seconds: float = HANG_SECONDS,
        strides: Mapping[str, tuple[int, ...]] | None = None,
    ) -> list[Outcome]:
        """An outcome for each run, as far as the first that ends the process."""
        request = Request(self.code, op, arguments, list(runs), seconds)
        return self.child.ask(request._replace(strides=strides or {}, survives=self.survives))

    def infer(self, op: str, arguments: Arguments) -> Outcome:
        """What `introspection.infer` gives, which may run the library's shape function."""
        return self.run(op, arguments, [])[0]

    def apply(self, op: str, task: Callable[[Op], Outcome], seconds: float) -> Outcome:
        """The outcome that a picklable function makes of the op, or the crash or hang."""
        return self.child.ask(Request(self.code, op, {}, [], seconds, task))[0]


def plain_code(library: Library, device: str = "cpu") -> Code:
    """The library for all of a device's targets, as a child finds it. Builds what is missing."""
    origin, name = introspection.origin_of(library), introspection.name_of(library)
    if not isinstance(origin, Recipe):
        return Code(name, built=origin if isinstance(origin, str) else None)
    if isinstance(origin, Emulated):
        return Code(name, tuple(build_proxies(origin).items()), knobs=origin.knobs)
    builder.require_unchanged(library)
    targets = introspection.targets_of(library)
    if device == "cpu":
        paths = builder.build([(origin, target) for target in targets])
        return Code(name, tuple(zip(targets, paths, strict=True)), knobs=origin.knobs)
    # The CPU's sources declare the ops.
    found = [(target, builder.build([(origin, target)])[0]) for target in targets[:1]]
    recipe = cuda_builds.watched(origin) if device == "cudasim" else origin
    return Code(name, (*found, (device, builder.build([(recipe, device)])[0])), knobs=origin.knobs)


def start_child(library: Library, environment: Mapping[str, str] | None = None) -> Child:
    """A child that can run the library. An op written in Python reaches it by a fork."""
    native = isinstance(introspection.origin_of(library), Recipe | str)
    return Child(environment=environment) if native else Child(inherit=library)


class Builds:
    """A library's builds for one device. The sanitizers' are made while the plain one runs.

    After a failure of a kind that it `survives`, a call goes on where it can. With `only`, no
    combination of macro knobs is built but the defaults and the one that has these values.
    """

    def __init__(
        self,
        library: Library,
        sanitizers: bool = True,
        device: str = "cpu",
        survives: frozenset[str] = frozenset(),
        eager: bool = True,
        only: Mapping[str, int] | None = None,
    ) -> None:
        self.library, self._survives = library, survives
        self.targets = targets = introspection.targets_of(library) if device == "cpu" else []
        self._keys = {
            target: macro_builds.keys_to_check(library, target, only)
            for target in (targets if device == "cpu" else [device])
        }
        self.sanitizer_targets = targets if _has_target_code(library) else targets[:1]
        """Only the best one, unless the source has code for particular targets."""
        self._origin = introspection.origin_of(library)
        self._children: dict[str | None, Child] = {None: start_child(library)}
        """By sanitizer."""
        self._enabled = sanitizers
        self._background = ThreadPoolExecutor(1)
        self._request = functools.cache(lambda *job: self._background.submit(self._prepare, *job))
        with contextlib.ExitStack() as stack:
            stack.push(self)
            for name in SANITIZERS if sanitizers and eager else ():
                for target in self.sanitizer_targets:
                    self._request(name, target)
            code = plain_code(library, device)
            others = [key for keys in self._keys.values() for key in keys[1:]]
            built = macro_builds.build_keys(library, others)
            self.not_built = {key: x for key, x in built.items() if isinstance(x, BuildError)}
            """By key, the combinations that don't compile."""
            paths = (*code.paths, *((key, x) for key, x in built.items() if isinstance(x, str)))
            self.plain = Build(self._children[None], code._replace(paths=paths), None, survives)
            stack.pop_all()

    def combinations(self, target: str) -> list[dict[str, int]]:
        """Those that can run on a target, each as its values that are not the defaults."""
        keys = self._keys.get(target, [target])
        return [macros.split_key(key)[1] for key in keys if key not in self.not_built]

    def sanitized(self, name: str, target: str) -> Build:
        """The build for a sanitizer. Raises ChildError, with why there is none."""
        if not self._enabled:
            raise ChildError("it was turned off")
        build: Build = self._request(name, target).result()
        return build

    def _prepare(self, name: str, target: str) -> Build:
        if not isinstance(self._origin, Recipe):
            raise ChildError("the op has no C++ source to build with it")
        if isinstance(self._origin, Emulated):
            raise ChildError(f"the build for {self._origin.triple} runs under qemu")
        try:
            if name not in self._children:
                self._children[name] = _start_under(SANITIZERS[name], self._survives)
            paths = _build_with(self._origin, name, self._keys[target])
        except (BuildError, ChildError) as error:
            raise ChildError(str(error).strip().splitlines()[0]) from error
        code = Code(self._origin.name, paths, knobs=self._origin.knobs)
        return Build(self._children[name], code, name, self._survives)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._background.shutdown(cancel_futures=True)
        for child in self._children.values():
            child.close()


def _has_target_code(library: Library) -> bool:
    texts = (files.read(path) or b"" for path in builder.own_files(library))
    return any(re.search(rb"__(AVX|FMA|F16C|SSE|BMI|ARM_FEATURE)", text) for text in texts)


def _build_with(recipe: Recipe, name: str, keys: list[str]) -> tuple[tuple[str, str], ...]:
    """The keys that compile, with their paths. The first must."""
    flags = (*recipe.flags, *_FLAGS, f"-fsanitize={name}")
    if name == "address":
        flags += ("-fsanitize-recover=address",)
        if _ask_compiler(_POISON_LOCALS, "-fsyntax-only", "-xc++", os.devnull)[0]:
            flags += (_POISON_LOCALS,)
    built = builder.build_each([(replace(recipe, flags=flags), key) for key in keys])
    if isinstance(built[0], BuildError):
        raise built[0]
    return tuple((key, x) for key, x in zip(keys, built, strict=True) if isinstance(x, str))


def _ask_compiler(*arguments: str) -> tuple[bool, str]:
    done = locks.run_process([*builder.compiler_command(), *arguments])
    return done.returncode == 0, os.fsdecode(done.stdout).strip()


def _start_under(sanitizer: Sanitizer, survives: frozenset[str]) -> Child:
    recovers = sanitizer.finds in survives
    options = f"symbolize=0:halt_on_error={int(not recovers)}:{sanitizer.options}"
    # clang finds gcc's runtime too, which serves its code where its own cannot be preloaded.
    names = f"libclang_rt.{sanitizer.runtime}-{os.uname().machine}.so", f"lib{sanitizer.runtime}.so"
    found = (_ask_compiler(f"-print-file-name={name}")[1] for name in names)
    # Before gcc 14, the runtimes cannot start where addresses have more than 28 random bits.
    launchers: list[list[str]] = [["setarch", "-R"], []] if shutil.which("setarch") else [[]]
    failure = ChildError(f"the compiler has no {names[-1]}")
    for runtime, launcher in itertools.product(filter(os.path.isabs, found), launchers):
        environment = {
            # The runtime intercepts C++ exceptions only if their library is there when it starts.
            "LD_PRELOAD": f"{runtime} libstdc++.so.6",
            f"{sanitizer.runtime.upper()}_OPTIONS": options,
        }
        child = Child(environment=environment, launcher=launcher, recovers=recovers)
        try:
            child.wait_until_ready()
            return child
        except ChildError as error:
            child.close()
            failure = error
    raise failure
