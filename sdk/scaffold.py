"""The project that `oarlock new` makes."""

from __future__ import annotations

import keyword
import os
import re
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from string import Template

from oarlock import compile_database
from oarlock.builder.recipe import SOURCE_SUFFIXES, Recipe
from oarlock.op_registry.files import absolute, scratch_folder

_TEMPLATES = Path(__file__).with_name("templates")

# The project's package would hide these, or its files use the name for something else.
_TAKEN = {
    *sys.stdlib_module_names,
    *("oarlock", "numpy", "ml_dtypes", "hypothesis", "ninja", "rich", "setuptools", "pip"),
    *("pytest", "conftest", "setup", "build", "build_backend", "test", "np"),
}


def create_project(folder: Path, *, cuda: bool = False) -> list[Path]:
    """Writes all of the project's files or none. The folder's name is the op's."""
    name = folder.name
    if not re.fullmatch(r"[A-Za-z](\w{0,62}[A-Za-z0-9])?", name, re.ASCII):
        raise ValueError(
            f"{name!r} cannot name an op and a package: use up to 64 ASCII letters, digits and "
            "inner underscores, starting with a letter"
        )
    if keyword.iskeyword(name) or name in _TAKEN:
        raise ValueError(f"{name!r} already means something to Python; try {name}_op")
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} already exists; remove it or pick another name")

    texts: dict[str, str] = defaultdict(str)
    # A template in cuda/ continues the plain one of its name.
    templates = sorted(_TEMPLATES.glob("*.in")) + sorted(_TEMPLATES.glob("cuda/*.in")) * cuda
    for template in templates:
        text = Template(template.read_text()).substitute(name=name)
        texts[template.stem.replace("NAME", name)] += text
    folder.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(folder.parent) as aside:
        for file_name, text in texts.items():
            (aside / file_name).write_text(text)
        sources = [absolute(str(folder / x)) for x in texts if x.endswith(SOURCE_SUFFIXES)]
        recipe = Recipe(name, tuple(sources))
        entries = [compile_database.entry_for(recipe, source) for source in sources]
        (aside / compile_database.FILE_NAME).write_bytes(compile_database.encode(entries))
        if folder.is_dir():
            shutil.copymode(folder, aside)
        aside.rename(folder)  # Fails unless the folder is absent or empty.
    return [folder / file_name for file_name in (*texts, compile_database.FILE_NAME)]
