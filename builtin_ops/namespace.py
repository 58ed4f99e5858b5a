"""`ol.ops`."""

from __future__ import annotations

from oarlock.builtin_ops import catalog, families
from oarlock.op_registry.op import Op


class Ops:
    """The built-in ops, as attributes. The first use of one builds its family."""

    def __getattr__(self, name: str) -> Op:
        if name not in catalog.entries():
            import difflib

            close = difflib.get_close_matches(name.lower(), catalog.entries())
            hint = f"did you mean {' or '.join(close)}?" if close else "`oarlock ops` lists them"
            raise AttributeError(f"there is no built-in op {name!r}; {hint}")
        [op] = families.load([name])
        setattr(self, name, op)
        return op

    def __dir__(self) -> list[str]:
        return list(catalog.entries())

    def __repr__(self) -> str:
        return f"<the {len(catalog.entries())} built-in ops>"


ops = Ops()
