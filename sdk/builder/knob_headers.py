"""The headers that give a compile its macro knobs.

Kernels name their sizes N, T or V, and so do the templates in headers, which `-DN=4` would break.
So a forced include defines the knobs, after the one that a CUDA compile starts with. And each of
Oarlock's headers is found through a wrapper, which hides the knobs while that header is read.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable
from pathlib import Path

from oarlock.builder import includes
from oarlock.builder.toolchain import INCLUDE_DIR
from oarlock.op_registry.errors import BuildError
from oarlock.op_registry.macros import Macros

DEFINITIONS = "knobs.h"

_CONTINUATION = re.compile(rb"\\\r?\n")
_DIRECTIVE = re.compile(rb"^[ \t]*#[ \t]*(\w+)[ \t]*(.*)", re.MULTILINE)


def write(folder: Path, knobs: Macros) -> None:
    """Fills a folder, which goes first on the include path. Each knob gets its first value."""
    (folder / "oarlock").mkdir(parents=True)
    lines = (f"#undef {name}\n#define {name} {values[0]}\n" for name, values in knobs)
    (folder / DEFINITIONS).write_text("".join(lines))
    hide = "".join(f'#pragma push_macro("{name}")\n#undef {name}\n' for name, _ in knobs)
    show = "".join(f'#pragma pop_macro("{name}")\n' for name, _ in knobs)
    for header in Path(INCLUDE_DIR, "oarlock").glob("*.h"):
        # Elsewhere than in a system header, -Wpedantic objects to #include_next.
        text = f"#pragma GCC system_header\n{hide}#include_next <oarlock/{header.name}>\n{show}"
        (folder / "oarlock" / header.name).write_text(text)


def require_overridable(knobs: Macros, texts: includes.Texts) -> None:
    """A `#define` in the source would win with at most a warning, and all values run alike."""
    for path, text in texts.items():
        code = includes.COMMENT.sub(b"", _CONTINUATION.sub(b"", text or b""))
        directives = _DIRECTIVE.findall(code.removeprefix(codecs.BOM_UTF8))
        for name, _ in knobs:
            if _overrides(name, directives):
                raise BuildError(
                    f"{path} has a #define of {name}, which would override that knob: "
                    f"remove it, or put it under #ifndef {name} with no #undef before it"
                )


def _overrides(name: str, directives: Iterable[tuple[bytes, bytes]]) -> bool:
    """Whether one defines it after an `#undef`, or under no condition that names it."""
    mention = re.compile(rf"\b{name}\b".encode())
    open_conditions: list[bytes] = []
    is_undefined = False
    for word, rest in directives:
        if word.startswith(b"if"):
            open_conditions.append(rest)
        elif word.startswith(b"elif") and open_conditions:
            open_conditions[-1] += b" " + rest
        elif word == b"endif":
            del open_conditions[-1:]
        elif word == b"undef" and mention.match(rest):
            is_undefined = True
        elif word == b"define" and mention.match(rest):
            is_guarded = any(map(mention.search, open_conditions))
            if is_undefined or not is_guarded:
                return True
    return False
