"""How another process gets the op and the reference that this one has, as they are by then."""

from __future__ import annotations

import base64
import os
import pickle
import sys
from dataclasses import asdict
from typing import Any

from oarlock.builder import Recipe, open_recipe
from oarlock.builder.prebuilt import open_built
from oarlock.checker.references import Function
from oarlock.checker.sandbox.emulation import open_for
from oarlock.op_registry import introspection
from oarlock.op_registry.op import Op

Source = dict[str, Any]
"""Plain data, which survives JSON and `repr`."""


def describe(op: Op, reference: Function | None) -> Source:
    """`reference` is one that was given, and so cannot be found by its name."""
    library = introspection.library_of(op)
    origin = introspection.origin_of(library)
    source: Source = {"op": op.__name__, "library": introspection.name_of(library)}
    source["schema"] = op.schema
    functions = [] if reference is None else [reference]
    if isinstance(origin, Recipe):
        source["recipe"] = asdict(origin)
    elif isinstance(origin, str):
        source["built"] = origin
    else:
        functions += origin.args
    if functions:
        source["path"] = [os.path.abspath(folder) for folder in sys.path]
        source["pickled"] = _pickle((reference, origin), functions)
    return source


def restore(source: Source) -> tuple[Op | None, Function | None]:
    """The op, if its library still has it, and the reference, if one was given."""
    reference = origin = None
    if "pickled" in source:
        if source["pickled"] is None:
            raise ValueError(f"the reference of {source['op']} cannot be pickled; put it in a file")
        sys.path += [folder for folder in source["path"] if folder not in sys.path]
        reference, origin = pickle.loads(base64.b64decode(source["pickled"]))
    if "triple" in source.get("recipe", ()):
        fields = {**source["recipe"]}
        library = open_for(triple=fields.pop("triple"), recipe=Recipe(**fields))
    elif "recipe" in source:
        library = open_recipe(Recipe(**source["recipe"]))
    elif "built" in source:
        library = open_built(source["built"], source["library"])
    else:
        assert origin is not None
        made = origin()  # A repro script may hold a call of `ol.define`, which gives the op.
        library = introspection.library_of(made) if isinstance(made, Op) else made
    return vars(library).get(source["op"]), reference


def _pickle(value: Any, functions: list[Any]) -> str | None:
    """Functions go by name where `import` will find them, so that a fix is seen; else by value."""
    from oarlock.fleet.functions import dumps, modules_of

    by_value = [module for module in modules_of(functions) if not _importable(module)]
    try:
        return base64.b64encode(dumps(value, by_value)).decode()
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError):
        return None


def _importable(module: Any) -> bool:
    if module.__name__.partition(".")[0] in (*sys.stdlib_module_names, "oarlock"):
        return True
    file = os.path.abspath(getattr(module, "__file__", None) or "")
    stems = [os.path.abspath(os.path.join(x, *module.__name__.split("."))) for x in sys.path]
    return any(file in (f"{stem}.py", os.path.join(stem, "__init__.py")) for stem in stems)
