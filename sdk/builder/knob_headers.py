"""The headers that give a compile its macro knobs.

Kernels name their sizes N, T or V, and so do the templates in headers, which `-DN=4` would break.
So a forced include defines the knobs, after the one that a CUDA compile starts with. And each of
Oarlock's headers is found through a wrapper, which hides the knobs while that header is read.
"""

from __future__ import annotations

import re
from pathlib import Path

from oarlock.builder import includes
from oarlock.builder.toolchain import INCLUDE_DIR
from oarlock.op_registry.errors import BuildError
from oarlock.op_registry.macros import Macros

DEFINITIONS = "knobs.h"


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
    """A `#define` in the source would win with only a warning, and every value would run alike."""
    code = {path: includes.COMMENT.sub(b"", text) for path, text in texts.items() if text}
    for name, _ in knobs:
        definition = re.compile(rf"#[ \t]*define[ \t]+{name}\b".encode())
        test = re.compile(rf"(?:#[ \t]*ifn?def[ \t]+|\bdefined[ \t(]+){name}\b".encode())
        for path, text in code.items():
            if definition.search(text) and not test.search(text):
                raise BuildError(
                    f"{path} has a #define of {name}, which would override that knob: "
                    f"remove it, or put it under #ifndef {name}"
                )
