"""A user's Python functions by value, for a process that cannot import their file."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import hashlib
import inspect
import io
import operator
import pickle
import sys
import uuid
from collections.abc import Callable, Collection, Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from oarlock.builder.linking import installed
from oarlock.op_registry import locks

_lock = locks.WorkLock()  # cloudpickle has one list of the modules that go by value.
_is_pickling = contextvars.ContextVar("is_pickling", default=False)
# What a class has whatever its text, or gains as it is used.
_INCIDENTAL = ("__dict__", "__module__", "__slotnames__", "__weakref__", "_abc_impl")
_SCRIPTS = ("__main__", "__mp_main__")
_CachedFunction = type(functools.cache(len))


def modules_of(values: Iterable[object]) -> set[ModuleType]:
    """The imported modules that define these functions or callable objects."""
    inner = (getattr(value, "func", value) for value in values if callable(value))  # of a partial
    found = (sys.modules.get(getattr(value, "__module__", "")) for value in inner)
    return {module for module in found if module}


def own_modules(values: Iterable[object]) -> set[ModuleType]:
    """Those of them that are the user's, and no installed package's."""
    return {
        module
        for module in modules_of(values)
        if module.__name__ not in sys.builtin_module_names
        and module.__name__.partition(".")[0] != "oarlock"
        and not installed.is_module(str(getattr(module, "__file__", "")))
    }


def dumps(value: object, by_value: Iterable[ModuleType]) -> bytes:
    """A pickle that holds the code of what it needs from these modules."""
    with _lock, contextlib.ExitStack() as stack:
        stack.callback(_is_pickling.reset, _is_pickling.set(True))
        for module in by_value:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        buffer = io.BytesIO()
        _Pickler(buffer, {*cloudpickle.list_registry_pickle_by_value(), *_SCRIPTS}).dump(value)
        return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle takes a `functools.cache` by its name, which may mean other code elsewhere."""

    def __init__(self, file: io.BytesIO, own: set[str]):
        super().__init__(file)
        self._own = own

    def reducer_override(self, value: Any) -> Any:
        if type(value) is _CachedFunction and value.__module__ in self._own:
            options = value.cache_parameters()
            cache = functools.partial(functools.lru_cache, typed=options["typed"])
            # That is, cache(maxsize)(function), without naming a function of ours.
            return functools.reduce, (operator.call, [cache, options["maxsize"], value.__wrapped__])
        return super().reducer_override(value)


def loads(pickled: bytes) -> Any:
    """Unpickles what `dumps` made, with classes of its own.

    cloudpickle would take a class that the process has, and put the pickled methods in it.
    """
    return _Unpickler(io.BytesIO(pickled)).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if module.startswith("cloudpickle") and name.startswith("_make_skeleton_"):
            # Of a class or an enum. The last but one argument is the id by which it is looked up.
            return lambda *args: found(*args[:-2], None, args[-1])
        return found


def is_pickling() -> bool:
    """Whether this thread is inside `dumps`."""
    return _is_pickling.get()


def digest(values: Collection[object], stand_in: Callable[[object], object]) -> str:
    """Covers what `dumps` would hold of these values, but not where their code came from.

    So it is the same in each process that runs one script. `stand_in` may give what counts of an
    object, or None. What cannot be pickled gets a digest that nothing else has.
    """
    buffer = io.BytesIO()
    own = {module.__name__ for module in own_modules(values)} | {*_SCRIPTS}
    try:
        _Digester(buffer, own, stand_in).dump(values)
    except (pickle.PicklingError, TypeError, ValueError, RecursionError):
        return uuid.uuid4().hex
    return hashlib.sha256(buffer.getbuffer()).hexdigest()


class _Digester(_Pickler):
    def __init__(self, file: io.BytesIO, own: set[str], stand_in: Callable[[object], object]):
        super().__init__(file, own)
        self._stand_in = stand_in
        self._seen: dict[int, tuple[int, object]] = {}

    def persistent_id(self, value: object) -> object:
        if isinstance(value, str):  # A pickle shows which equal strings are one object.
            return bytearray(value.encode(errors="surrogatepass"))
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        parts = self._parts(value)
        if parts is not None:
            self._seen[id(value)] = len(self._seen), value
        return parts

    def _parts(self, value: Any) -> object:
        if isinstance(value, CodeType):
            counts = value.co_argcount, value.co_kwonlyargcount, value.co_flags
            names = [*value.co_names], [*value.co_varnames]
            return counts, names, value.co_code, value.co_exceptiontable, [*value.co_consts]
        if type(value) in (set, frozenset) and all(type(item) is str for item in value):
            return type(value), sorted(value)  # Each process hashes strings in its own way.
        if not isinstance(value, FunctionType | type):
            return self._stand_in(value)
        is_own = value.__module__ in self._own or value.__module__ not in sys.modules
        if not is_own and "<" not in value.__qualname__:
            return None
        if isinstance(value, type):
            return value.__bases__, [x for x in vars(value).items() if x[0] not in _INCIDENTAL]
        known = value.__globals__
        used = [(name, known[name]) for name in _names(value.__code__) if name in known]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), cells, used


def _names(code: CodeType) -> list[str]:
    nested = (name for each in code.co_consts if inspect.iscode(each) for name in _names(each))
    return [*code.co_names, *nested]
