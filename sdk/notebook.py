"""`%%oarlock`, the cell magic of IPython and Jupyter."""

from __future__ import annotations

import argparse
import contextlib
import keyword
import logging
import os
import re
import shlex
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from oarlock.builder import cache
from oarlock.builder.knobs import parse_knobs
from oarlock.loader import load_inline
from oarlock.op_registry.errors import BuildError, SchemaError
from oarlock.op_registry.library import Library

_USAGE = (
    "%%oarlock [NAME] [-I DIR] [-l LIBRARY] [--knob NAME=32,16,64] [--targets TARGETS] "
    "[--cuda-archs ARCHS] [COMPILER FLAG...]"
)
_FIRST_OP = re.compile(r"^\s*OL_OP\s*\(\s*(\w+)", re.MULTILINE)


def install(shell: Any) -> None:
    """Registers the magic with an InteractiveShell."""

    def oarlock(line: str, cell: str) -> Library:
        """Builds the cell's C++ or CUDA, and puts the library in the variable NAME.

        %%oarlock [NAME] [-I DIR] [-l LIBRARY] [--knob NAME=32,16,64] [--targets TARGETS]
                  [--cuda-archs ARCHS] [COMPILER FLAG...]

        NAME is the library's name too, and defaults to that of the cell's first op. Running the
        cell again reloads it.
        """
        name, options = _parse(line, cell)
        with _pointing_at_the_cell(name):
            # The blank line stands for the magic's own, so that the compiler counts as the editor.
            library = shell.user_ns[name] = load_inline(f"\n{cell}", name, **options)
        return library

    shell.register_magic_function(oarlock, "cell")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _without_traceback(ValueError(f"{message}\nusage: {_USAGE}"))


def _parse(line: str, cell: str) -> tuple[str, dict[str, Any]]:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("-I", dest="include_dirs", action="append")
    parser.add_argument("-l", dest="libraries", action="append")
    parser.add_argument("--knob", dest="knobs", action="append", default=[])
    parser.add_argument("--targets", action="append")
    parser.add_argument("--cuda-archs")
    words = shlex.split(line, comments=True)
    if words and not words[0].startswith("-"):
        name = words.pop(0)
    elif first := _FIRST_OP.search(cell):
        name = first[1]
    else:
        parser.error("the cell has no OL_OP to take a name from")
    if not name.isidentifier() or keyword.iskeyword(name):
        parser.error(f"{name!r} cannot name a variable")
    options, flags = parser.parse_known_args(words)
    try:
        options.knobs = parse_knobs(options.knobs)
    except ValueError as error:
        parser.error(str(error))
    # As a file would, the cell finds the headers beside it.
    beside = [f"-iquote{os.getcwd()}"] if re.search(r'#\s*include\s*"', cell) else []
    return name, {**vars(options), "flags": [*beside, *flags]}


@contextlib.contextmanager
def _pointing_at_the_cell(name: str) -> Iterator[None]:
    """Errors and warnings say `cell`, where they would name its copy in the cache."""
    copy = re.compile(rf"(?:{re.escape(cache.builds_folder())}/files/\w+/)?\b{name}\.c[cu](?=[:,])")

    def reword(record: logging.LogRecord) -> bool:
        record.msg, record.args = copy.sub("cell", record.getMessage()), ()
        return True

    logger = logging.getLogger("oarlock")
    logger.addFilter(reword)
    try:
        yield
    except (BuildError, SchemaError) as error:
        raise _without_traceback(type(error)(copy.sub("cell", str(error)))) from None
    finally:
        logger.removeFilter(reword)


def _without_traceback(error: Exception) -> Exception:
    """IPython shows only the message: the fault is in the cell, and in no line of Python."""
    render: Callable[[], list[str]] = f"{type(error).__name__}: {error}".splitlines
    vars(error)["_render_traceback_"] = render
    return error
