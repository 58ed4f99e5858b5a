"""The arguments that trials run on: a copy of the caller's, and a ragged sibling in its bucket."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from oarlock.checker.arrays import Arguments, Array, flatten, is_float, name_of, transform
from oarlock.checker.inputs import indexing, values
from oarlock.checker.references import Function, domain_of
from oarlock.op_registry import _native, cuda, dtypes, expressions, introspection
from oarlock.op_registry.op import Op
from oarlock.op_registry.schema import Variant
from oarlock.tuner import layouts

Shapes = dict[str, tuple[int, ...]]

# Of other values for one size. Each costs a call.
_MOST_REFUSALS = 3


def placed(op: Op, card: int | None) -> Op:
    """The op as it is to be timed: on this card, or on the first if it has only CUDA kernels."""
    if card is None and introspection.variants_of(op, _first_target(op)):
        return op
    if problem := cuda.missing():
        raise ValueError(
            f"{op.__name__}: CUDA kernels are timed only on a card, never in the simulator, "
            f"and {problem}"
        )
    return introspection.on_card(op, card or 0)


def _first_target(op: Op) -> str | None:
    return next(iter(introspection.targets_of(introspection.library_of(op))), None)


def variants_for(op: Op, *, every_target: bool = True) -> list[Variant]:
    """Those of the op's card, or else of the CPU's targets, or of the best of those."""
    if introspection.card_of(op) is None:
        return introspection.variants_of(op, None if every_target else _first_target(op))
    has_cuda = "cuda" in introspection.device_targets_of(introspection.library_of(op))
    if found := has_cuda and introspection.variants_of(op, "cuda"):
        return found
    raise ValueError(f"{op.__name__} has no CUDA kernel")


def thread_cap(op: Op) -> int:
    """The most threads that a call may use."""
    return _native.get_num_threads() if introspection.card_of(op) is None else 1


def device_of(op: Op) -> str:
    """What the op's records call the device."""
    return _native.tuning_device(introspection.library_of(op)._handle, introspection.card_of(op))


def copy_arguments(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    """Every input by name, with tensors as new numpy arrays. Refuses as a call does.

    A copy lies as its original does, if the kernel would get that as it is.
    """
    given = op._handle, tuple(args), dict(kwargs)
    params, found = introspection.schema_of(op).params, _native.layouts_of(*given)

    def lay_out(label: str, x: Array) -> Array:
        own = found.get(label) or layouts.fitting(params[name_of(label)], x)
        return layouts.laid_out(x, layouts.Layout(*own))

    return transform(_native.copy_arguments(*given), lay_out)


def key_of(op: Op, arguments: Arguments, cap: int) -> str:
    """The key of the call's record. It reads only `host` tensors."""
    return _native.tuning_key(op._handle, arguments, cap)


def sibling(
    op: Op,
    arguments: Arguments,
    accepts: Callable[[Arguments], bool] | None = None,
    reference: Function | None = None,
) -> Arguments | None:
    """Other arguments with the same key, or None if there are none worth a trial.

    Their sizes are odd and unlike each other, as far as the schema allows. Values are the caller's,
    cropped or stretched, which keeps sorted ones sorted; but a float tensor of one value, which
    hides most bugs, is redrawn, and so are the reference's indices and offsets. `strided` tensors
    get gaps. With `accepts`, a size changes only if that takes the result.
    """
    schema, rng = introspection.schema_of(op), np.random.default_rng(0)
    params, given = schema.params, flatten(arguments)

    def resized(shapes: Shapes) -> Arguments | None:
        other = transform(arguments, functools.partial(resize, shapes))
        return indexing.redrawn(schema, reference, other)

    def is_usable(shapes: Shapes) -> bool:
        other = resized(shapes)
        return other is not None and (not accepts or accepts(other))

    def spread(label: str, x: Array) -> Array:
        param = params[name_of(label)]
        return layouts.with_gaps(param, x, given[label]) if param.strided else x

    def resize(shapes: Shapes, label: str, x: Array) -> Array:
        if params[name_of(label)].host or not x.size:
            return x
        if is_float(x.dtype) and x.size > 1 and (x == x.flat[0]).all():
            return values.fill("unit", shapes[label], x.dtype, rng)
        axes = zip(shapes[label], x.shape, strict=True)
        indices = (np.arange(new) * min(new, old) // max(new, 1) for new, old in axes)
        return np.asarray(x[np.ix_(*indices)])

    # Without either, every size that keeps the key will do, and no values need be made to tell.
    needs_values = accepts or domain_of(reference).narrowed
    other = resized(_ragged_shapes(op, arguments, is_usable if needs_values else lambda _: True))
    other = transform(other or arguments, spread)
    pairs = zip(given.values(), flatten(other).values(), strict=True)
    is_same = all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)
    return None if is_same and not layouts.strides_of(other) else other


def _ragged_shapes(op: Op, arguments: Arguments, accepts: Callable[[Shapes], bool]) -> Shapes:
    """Moves one size at a time, and keeps each move after which the call has the same key."""
    params = {param.name: param for param in introspection.schema_of(op).inputs}
    given = {label: x.shape for label, x in flatten(arguments).items()}
    choices: expressions.Bindings = {}
    for name, param in params.items():
        if param.kind == "tensor" and param.is_list:
            choices[f"len({name})"] = len(arguments[name] or ())
        elif param.kind not in ("tensor", "shape"):
            choices[name] = arguments[name]
    sizes: expressions.Bindings = {}
    for label, shape in given.items():
        if params[name_of(label)].dims is None:
            sizes[f"shape({label})"] = shape
        expressions.bind(params[name_of(label)], shape, sizes)

    def shapes_at(sizes: expressions.Bindings) -> Shapes:
        return {
            label: sizes[f"shape({label})"]
            if params[name_of(label)].dims is None
            else expressions.shape_of(params[name_of(label)], choices | sizes, params)
            for label in given
        }

    def key_at(shapes: Shapes) -> str:
        return key_of(op, transform(arguments, lambda label, x: _stand_in(x, shapes[label])), 1)

    def keeps_key(shapes: Shapes) -> bool:
        if any(params[name_of(k)].host and shapes[k] != shape for k, shape in given.items()):
            return False
        return key_at(shapes) == key

    key, best = key_at(given), given
    for nth, (size, move) in enumerate(_moves(sizes)):
        refusals = 0
        for other in _near(size, nth):
            try:
                if not keeps_key(shapes := shapes_at(moved := move(sizes, other))):
                    continue
            except (TypeError, KeyError, *expressions.UNDEFINED):
                continue  # KeyError: a dim that only an absent input binds.
            if accepts(shapes):
                sizes, best = moved, shapes
                break
            if (refusals := refusals + 1) == _MOST_REFUSALS:
                break
    return best


def _stand_in(x: Array, shape: tuple[int, ...]) -> Array:
    return x if shape == x.shape and x.flags.c_contiguous else np.empty(shape, x.dtype)


Move = Callable[[expressions.Bindings, int], expressions.Bindings]


def _moves(sizes: expressions.Bindings) -> Iterator[tuple[int, Move]]:
    """A named dim moves alone. Unnamed axes of one size move together: they may have to match."""

    def set_dim(name: str, sizes: expressions.Bindings, new: int) -> expressions.Bindings:
        return {**sizes, name: new}

    def set_axes(old: int, sizes: expressions.Bindings, new: int) -> expressions.Bindings:
        return {
            name: tuple(new if x == old else x for x in value) if type(value) is tuple else value
            for name, value in sizes.items()
        }

    for name, value in sizes.items():
        if isinstance(value, int):
            yield value, functools.partial(set_dim, name)
    unnamed = (value for value in sizes.values() if isinstance(value, tuple))
    for size in dict.fromkeys(itertools.chain(*unnamed)):
        yield size, functools.partial(set_axes, size)


def _near(size: int, nth: int) -> list[int]:
    """Other sizes of the bucket: odd ones first, then ever rounder ones, for `n % 8 == 0`."""
    odd = (size - 2) | 1
    steps = (sign << power for power in range(9) for sign in (-1, 1))
    others = [odd - 2 * nth, odd, odd + 4, *(size + step for step in steps)]
    bucket = (size - 1).bit_length()
    return [x for x in others if 0 < x != size > 0 and (x - 1).bit_length() == bucket]


def describe(arguments: Arguments) -> str:
    """As in "x: f32[64, 128], eps=1e-06"."""

    def shown(name: str, value: Any) -> str:
        tensors = flatten({name: value}).values()
        if not tensors:
            return f"{name}={value.name if isinstance(value, np.dtype) else repr(value)}"
        types = [f"{dtypes.from_numpy(x.dtype)}{list(x.shape)}" for x in tensors]
        more = f" and {len(types) - 1} more" if len(types) > 1 else ""
        return f"{name}: {types[0]}{more}"

    return ", ".join(shown(name, value) for name, value in arguments.items() if value is not None)
