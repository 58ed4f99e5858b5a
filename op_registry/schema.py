"""A parsed schema as plain data, for the floors above. The parser is in the native core."""

from dataclasses import dataclass, field
from typing import Any, Literal

from oarlock.op_registry import locks
from oarlock.op_registry.dtypes import widened

Kind = Literal["tensor", "shape", "int", "float", "bool", "str", "dtype"]
Role = Literal["input", "output", "grad_output", "shape", "dtype", "grad_input"]


@dataclass(frozen=True)
class Expr:
    """A node of a dim or a condition. `text` is its source.

    | op | value | args |
    |---|---|---|
    | `const` | an int, float or str; True and False are 1 and 0 | |
    | `dim`, `group` | its name; a group's starts with `...` | |
    | `attribute`, `len`, `rank`, `is_none` | the parameter's name | |
    | `index` | the list's name | the index |
    | `+ - * // % < <= > >= == != and or` | | two |
    | `neg`, `not` | | one |
    | `min`, `max`, `broadcast` | | two or more; `broadcast` takes groups |
    | `in` | | the value, then its options |

    A node that reads something absent has no value. A `where` condition without a value is met;
    a variant's is not.
    """

    op: str
    value: Any
    args: tuple["Expr", ...]
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Param:
    """An input, an attribute or an output."""

    name: str
    text: str
    kind: Kind
    is_list: bool
    optional: bool
    has_default: bool
    default: Any
    dtype: str | None
    """A tensor's fixed dtype, such as "f32"."""
    variable: str | None
    """The dtype variable of a tensor or of a `dtype[U]` attribute."""
    dims: tuple[Expr, ...] | None
    """None for `T[?]` and for attributes."""
    mut: bool
    host: bool
    saved: bool
    bounded: bool
    """The first dim is an upper bound."""
    view: str | None
    reuses: str | None
    source: tuple[Role, str] | None
    """In a gradient op: what this is, and of which of the forward op's parameters."""
    wide: bool = False
    """Its dtype is `wide(variable)`."""
    strided: Literal["rows", "all"] | None = None
    """Which dims may have any stride of 0 or more. With "rows", the last dim is dense."""
    alignment: int = 0
    """The bytes of `aligned(N)`, or 0. If it is strided, each row is aligned too."""

    def dtype_given(self, bound: str) -> str:
        """Its dtype, where its variable stands for `bound`."""
        return widened(bound) if self.wide else bound


@dataclass(frozen=True)
class Trait:
    """`name(args) if condition`: a promise to the passes. The arguments name inputs."""

    name: Literal["elementwise", "along", "channels_last"]
    args: tuple[str, ...]
    condition: Expr | None

    def __str__(self) -> str:
        return f"{self.name}({', '.join(self.args)})" if self.args else self.name


@dataclass(frozen=True)
class Schema:
    """`inputs` holds tensors and attributes, in the order in which a call passes them."""

    text: str
    inputs: tuple[Param, ...]
    outputs: tuple[Param, ...]
    conditions: tuple[Expr, ...]
    variables: tuple[str, ...]
    traits: tuple[Trait, ...] = ()
    dtypes: dict[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    """What `where T in (...)` allows each variable that it names. It is not among `conditions`."""

    @locks.cached_property
    def params(self) -> dict[str, Param]:
        """The inputs by name."""
        return {param.name: param for param in self.inputs}

    @locks.cached_property
    def open_outputs(self) -> list[str]:
        """The names of the outputs whose shape is `[?]`."""
        return [output.name for output in self.outputs if output.dims is None]

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Variant:
    """One implementation of an op, on one target."""

    name: str
    target: str
    condition: Expr | None
    knobs: dict[str, tuple[int, ...]]
    """Each knob's values; the first is its default."""
    dtypes: tuple[dict[str, str | None], ...]
    """Each combination of the variables' dtypes that it serves; None takes every dtype."""

    @property
    def label(self) -> str:
        """The name that `using` takes."""
        return f"{self.name}@{self.target}"
