"""The names that a function's code may read, and what it does with each, from its bytecode."""

from __future__ import annotations

import dis
import functools
import re
import types
from typing import Literal, NamedTuple

_GLOBALS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_CELLS = frozenset({"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"})
_ATTRIBUTES = frozenset({"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"})
_PADDING = frozenset({"EXTENDED_ARG", "PRECALL"})
# With these, code reads attributes that it doesn't name.
_REFLECTIVE = frozenset(
    {"__dict__", "__getattribute__", "asdict", "astuple", "attrgetter", "dir", "getattr"}
    | {"hasattr", "methodcaller", "replace", "vars"}
)
_FIELD_WITH_ATTRIBUTE = re.compile(r"{\w*[.[]")
# A dataclass has these, which only look at a class.
_COMPARING_CLASSES = frozenset({"__delattr__", "__eq__", "__repr__", "__setattr__"})

# The patterns below see one letter for each instruction. `~` is any other, or a jump target.
_LETTERS = {
    **dict.fromkeys([*_GLOBALS, *_CELLS, "LOAD_FAST", "LOAD_FAST_BORROW"], "v"),
    **dict.fromkeys(["LOAD_ATTR", "LOAD_METHOD"], "."),
    **dict.fromkeys(["LOAD_CONST", "LOAD_SMALL_INT"], "c"),
} | {"BINARY_SUBSCR": "[", "[]": "[", "+=": "+", "COPY": "=", "CALL": "("}
_COUNTS_UP = re.compile(r"c\+|c==")  # `x += 1` and `x[0] += 1`
_LEN_CALL = re.compile(r"v\.*(\()")
_GETATTR_CALL = re.compile(r"v\.*(c)[cv]?(\()")

MAKERS = frozenset({"__init__", "__new__", "__post_init__"})
"""What calling a class runs."""


class Use(NamedTuple):
    """What code does with a value that it has just loaded. `add` appends to it or counts it up."""

    kind: Literal["whole", "attribute", "item", "len", "add"]
    key: str = ""


WHOLE = frozenset({Use("whole")})
Names = dict[str, frozenset[Use]]


class Reads(NamedTuple):
    """Of some code, and of the functions, classes and comprehensions in it."""

    globals: Names
    cells: Names
    attributes: Names
    imports: list[str]
    """A relative one has an empty name."""
    is_reflective: bool


@functools.lru_cache(maxsize=1024)
def reads_of(code: types.CodeType) -> Reads:
    """It errs on the side of too many."""
    variables: Names = {}
    cells: Names = {}
    attributes: Names = {}
    imports, texts, pending, is_reflective = [], [], [code], False
    while pending:
        part = pending.pop()
        pending += [x for x in part.co_consts if isinstance(x, types.CodeType)]
        texts += [x for x in part.co_consts if isinstance(x, str)]
        steps = _Steps(part)
        for i, step in enumerate(steps.all):
            if name := steps.attribute_got_at(i):
                attributes[name] = WHOLE
                continue
            for opnames, names in (_GLOBALS, variables), (_CELLS, cells), (_ATTRIBUTES, attributes):
                if step.opname in opnames:
                    names[step.argval] = names.get(step.argval, frozenset()) | {steps.use_of(i)}
            if step.opname == "IMPORT_NAME":
                imports.append("" if steps.all[i - 2].argval else step.argval)
            is_reflective |= step.opname == "MATCH_CLASS"
    gets_class = "type" in variables or "cls" in code.co_varnames or "__class__" in attributes
    if gets_class and code.co_name not in _COMPARING_CLASSES:
        attributes |= dict.fromkeys(MAKERS, WHOLE)  # It may call the class of any object.
    is_reflective |= not _REFLECTIVE.isdisjoint([*variables, *attributes])
    is_reflective |= any(map(_FIELD_WITH_ATTRIBUTE.search, texts))
    return Reads(variables, cells, attributes, imports, is_reflective)


class _Steps:
    """The instructions of one code object."""

    def __init__(self, code: types.CodeType) -> None:
        self.all: list[dis.Instruction] = []
        letters, is_target = [], False
        for step in dis.get_instructions(code):
            is_target |= step.is_jump_target
            if step.opname not in _PADDING:
                word = step.argrepr if step.opname == "BINARY_OP" else step.opname
                letters.append("~" if is_target else _LETTERS.get(word, "~"))
                self.all.append(step)
                is_target = False
        self._letters = "".join(letters)
        calls = (self._call_at(i, ["len"], _LEN_CALL) for i in range(len(self.all)))
        self._measured = {x.start(1) - 1 for x in calls if x and self.all[x.start(1)].arg == 1}

    def use_of(self, i: int) -> Use:
        """What becomes of the value that this instruction loads."""
        key = self.all[i + 1].argval
        if self._letters.startswith(".", i + 1):
            return Use("add") if key == "append" else Use("attribute", key)
        if self._letters.startswith("c[", i + 1) and isinstance(key, str):
            return Use("item", key)
        if _COUNTS_UP.match(self._letters, i + 1):
            return Use("add")
        return Use("len" if i in self._measured else "whole")

    def attribute_got_at(self, i: int) -> str | None:
        """The `name` of a `getattr(x, "name")` that starts here."""
        if call := self._call_at(i, ["getattr", "hasattr"], _GETATTR_CALL):
            name, count = self.all[call.start(1)].argval, self.all[call.start(2)].arg
            if count == call.start(2) - call.start(1) + 1 and name not in _REFLECTIVE:
                return str(name)
        return None

    def _call_at(self, i: int, names: list[str], rest: re.Pattern[str]) -> re.Match[str] | None:
        is_named = self.all[i].opname == "LOAD_GLOBAL" and self.all[i].argval in names
        return rest.match(self._letters, i + 1) if is_named else None
