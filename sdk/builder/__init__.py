"""From sources to opened libraries: recipes, the compiler, the cache and built libraries.

What is named here is what a warm load needs, and it imports little. The modules that start
processes (`compilation`, `ninja_run`) or need setuptools (`extension`) are imported on demand.
"""

from oarlock.builder.cache import cache_root
from oarlock.builder.jobs import build, build_each
from oarlock.builder.opening import declares_ops, open_recipe, own_files, require_unchanged
from oarlock.builder.recipe import Recipe, make_recipe
from oarlock.builder.toolchain import compiler_command

__all__ = [
    "Recipe",
    "build",
    "build_each",
    "cache_root",
    "compiler_command",
    "declares_ops",
    "make_recipe",
    "open_recipe",
    "own_files",
    "require_unchanged",
]
