"""An op as Python sees it. A call itself never enters this file: it is a native vectorcall."""

from __future__ import annotations

import contextlib
import inspect
from typing import TYPE_CHECKING, Any, NamedTuple

from oarlock.op_registry import _native
from oarlock.op_registry.errors import BuildError

if TYPE_CHECKING:
    from oarlock.op_registry.library import Library

Pin = tuple[str | None, dict[str, Any]]
"""The arguments of one `using`. A variant without a target suits another CPU too."""


class Explanation(NamedTuple):
    """What a call would run, and why."""

    variant: str
    knobs: dict[str, int]
    threads: int
    reason: str

    def _repr_html_(self) -> str:
        from oarlock.op_registry import markup

        knobs = ", ".join(f"{name}={value}" for name, value in self.knobs.items())
        cells = self.variant, knobs, str(self.threads), self.reason
        return markup.block(markup.table([self._fields, cells], numbers=(2,)))


class Op(_native.Caller):
    """An operator. Call it with arrays; `out=` takes arrays to write the outputs to."""

    def __init__(self, handle: _native.Op, library: Library, pins: tuple[Pin, ...] = ()) -> None:
        self._handle = handle
        self._library = library
        self._pins = pins
        self.__name__ = self.__qualname__ = handle.name
        self.__doc__ = f"{handle.name}{handle.text}"

    @property
    def name(self) -> str:
        """Its name in the registry: `library.op`."""
        return self._handle.qualified_name

    @property
    def schema(self) -> str:
        """The schema's text."""
        return self._handle.text

    @property
    def grad(self) -> Op | None:
        """The op that OL_GRAD declared for this one. It keeps the macro knobs of a `using`."""
        name = self._handle.gradient
        if not name:
            return None
        gradient = self._library[name]
        pin = self._handle.gradient_pin(gradient._handle)
        return gradient.using(pin[0], **pin[1]) if pin else gradient

    @property
    def variants(self) -> list[str]:
        """Every `variant@target` that can run here, best target first. Builds all the targets.

        A CUDA target that lacks a card or doesn't build is left out; `using` it says why.
        """
        found = self._handle.variants()
        for target in self._library._handle.device_targets:
            with contextlib.suppress(BuildError):
                found += self._handle.variants(target)
        return [variant.label for variant in found]

    def using(self, variant: str | None = None, /, **knobs: Any) -> Op:
        """The same op, held to one variant and to these knob values, whatever was tuned.

        `variant` is "name@target", or "name" for the best target that has it. Without one, knobs
        apply to whichever variant an untuned call would run. A new combination of macro knobs is
        built now, and raises BuildError if it doesn't compile.
        """
        # A knob may be named `variant` too, but its value is a number.
        if variant is None and isinstance(knobs.get("variant"), str):
            variant = knobs.pop("variant")
        return Op(
            self._handle.using(variant, knobs), self._library, (*self._pins, (variant, knobs))
        )

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """What a call with these arguments would run, and why. It runs nothing."""
        return Explanation(*self._handle.explain(args, kwargs))

    @property
    def __signature__(self) -> inspect.Signature:
        schema = self._handle.schema()
        parameters: list[inspect.Parameter] = []
        kind: Any = inspect.Parameter.POSITIONAL_OR_KEYWORD
        for param in schema.inputs:
            # A schema may put a required parameter after a default; a Python signature may not.
            if not param.has_default and any(p.default is not p.empty for p in parameters):
                kind = inspect.Parameter.KEYWORD_ONLY
            default = param.default if param.has_default else inspect.Parameter.empty
            parameters.append(
                inspect.Parameter(param.name, kind, default=default, annotation=_Text(param.text))
            )
        returned = [
            f"{output.name}: {output.text}" for output in schema.outputs if not output.saved
        ]
        if returned and all(p.name != "out" for p in parameters):
            parameters.append(
                inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)
            )
        return inspect.Signature(parameters, return_annotation=_Text(f"({', '.join(returned)})"))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self._library)._reduce(self)

    def __copy__(self) -> Op:
        return self

    def __deepcopy__(self, memo: object) -> Op:
        """Like a function, it is shared by the copies of whatever holds it."""
        return self

    def __repr__(self) -> str:
        pinned = f" using {self._handle.pinned}" if self._handle.pinned else ""
        return f"<op {self.name}{self.schema}{pinned}>"


class _Text(str):
    """An annotation that a signature prints without quotes."""

    def __repr__(self) -> str:
        return str(self)
