"""`rt.grad` and `rt.value_and_grad`."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from oarlock.op_registry import dtypes, locks
from oarlock.op_registry.library import Library
from oarlock.op_registry.registry import loaded
from oarlock.runtime.ir.graph import Array, Graph, Spec
from oarlock.runtime.tracing import trees
from oarlock.runtime.tracing.dynamic_dims import require_fixed_sizes
from oarlock.runtime.tracing.guards import Guard, Place, make_guard
from oarlock.runtime.tracing.traced import Traced
from oarlock.runtime.tracing.tracer import Recording
from oarlock.runtime.training.grad_programs import LOSS, Program, Programs
from oarlock.runtime.training.nan_origin import explain_nan

MOST_SIGNATURES = 16
"""Each holds an arena as large as its activations."""

# A function may reach far more than it uses, as when it slices a data set. Comparing all that at
# each call would cost more than running it.
_SPARE_WATCHED_BYTES = 4 << 20
_WATCHED_BYTES_PER_CONSTANT_BYTE = 4
_ABSENT = trees.Leaf(None)


def value_and_grad(
    function: Callable[..., Any],
    *,
    has_aux: bool = False,
    activation_dtype: Any = None,
    check_nan: bool = True,
    threads: int | None = None,
) -> Differentiated:
    """A function that gives `(loss, gradient)`, where `function` gives a loss of one element.

    The gradient is by the first argument, and of its form: an array, or dicts, lists, tuples and
    dataclasses of them. `function` is traced once for each signature of the arguments: their
    arrays' shapes and dtypes, and their other values. It is traced again whenever anything else
    that it reads may have changed.

    With `has_aux`, `function` and the value are `(loss, anything else)`. `activation_dtype` may be
    "bfloat16", in which activations then wait for the backward pass. Unless `check_nan` is false, a
    NaN in the loss or a gradient is a FloatingPointError that names the op which made it.
    """
    return Differentiated(function, has_aux, activation_dtype, check_nan, threads)


def grad(function: Callable[..., Any], *, has_aux: bool = False, **options: Any) -> Any:
    """As `value_and_grad`, but it gives the gradient alone, or with `has_aux` `(gradient, aux)`."""
    both = value_and_grad(function, has_aux=has_aux, **options)

    def gradient_of(*args: Any, **kwargs: Any) -> Any:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return gradient_of


class _Trace(NamedTuple):
    """What one run of the function gave, and what it depended on."""

    program: Program
    inputs: list[str]
    constants: dict[str, Array]
    """Those that the program takes as feeds."""
    checked: list[str]
    """The outputs in which a NaN is an error."""
    aux: trees.TreeDef
    guard: Guard | None
    libraries: dict[str, Library]

    def is_current(self) -> bool:
        """Whether the function would do the same again."""
        return (
            bool(self.guard and self.guard.holds()) and self.libraries.items() <= loaded().items()
        )


class Differentiated:
    """What `value_and_grad` gives. Any number of threads may call it."""

    def __init__(
        self,
        function: Callable[..., Any],
        has_aux: bool,
        activation_dtype: Any,
        check_nan: bool,
        threads: int | None,
    ) -> None:
        if not callable(function):
            hint = ": nn.Imported makes a module of it" if isinstance(function, Graph) else ""
            raise TypeError(f"grad: expected a function, got {type(function).__name__}{hint}")
        stored = "f32" if activation_dtype is None else dtypes.parse(activation_dtype)
        if stored not in ("f32", "bf16"):
            raise ValueError(
                f"grad: activation_dtype is {activation_dtype!r}, expected bfloat16 or float32"
            )
        stored_dtype = dtypes.to_numpy(stored) if stored == "bf16" else None
        self._programs = Programs(MOST_SIGNATURES, stored_dtype, threads)
        self._function, self._has_aux, self._check_nan = function, has_aux, check_nan
        self._traces: dict[Hashable, _Trace] = {}
        self._misses = 0
        """The calls in a row that had to trace."""
        self._constant_bytes = 0
        self._lock = locks.WorkLock()

    def __call__(self, params: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return self.evaluate(params, args, kwargs)

    def evaluate(
        self,
        params: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        settings: Hashable = (),
        unwatched: Callable[[], Container[Place]] = tuple,
    ) -> tuple[Any, Any]:
        """A call, for a function that puts its arguments' arrays in the `unwatched` places.

        `settings` counts in the signature.
        """
        arrays: list[Any] = []
        treedefs = tuple([trees.flatten(x, arrays) for x in (params, args, kwargs)])
        if any(isinstance(x, Traced) for x in arrays):
            raise TypeError("grad: a gradient cannot be traced, nor differentiated again")
        signature = treedefs, settings, tuple([(x.dtype, x.shape) for x in arrays])
        with self._lock:
            trace = self._traces.pop(signature, None)
            if trace and trace.is_current():
                self._misses = 0
            else:
                trace = self._make_trace(treedefs, arrays, unwatched)
            if trace.guard:
                self._traces[signature] = trace
        feeds = dict(zip(trace.inputs, arrays, strict=True), **trace.constants)
        outputs = trace.program.predictor.run(feeds)
        for name in trace.checked:
            # The largest element is NaN if any is, and finding it needs no temporary.
            if np.isnan(outputs[name].max(initial=0)):
                cause = explain_nan(trace.program.plain, feeds, name)
                raise FloatingPointError(f"{name} is NaN: {cause}")
        results = iter(outputs.values())
        loss, aux = next(results), trees.unflatten(trace.aux, results)
        return (loss, aux) if self._has_aux else loss, trees.unflatten(treedefs[0], results)

    def _make_trace(
        self,
        treedefs: tuple[Any, ...],
        arrays: list[Array],
        unwatched: Callable[[], Container[Place]],
    ) -> _Trace:
        of_params, of_args, of_kwargs = treedefs
        titles = _parameter_names(self._function)
        params = [x for x in trees.leaves(of_params, next(titles)) if x[1] != _ABSENT]
        _require_floats(params, arrays)
        others = [x for item in of_args[2] for x in trees.leaves(item, next(titles))]
        leaves = [*params, *others, *trees.leaves(of_kwargs, "")]
        inputs = _distinct([name for name, leaf in leaves if leaf is None])
        gradients = {name: f"the gradient by {name}" for name in inputs[: len(params)]}

        before = self._make_guard(treedefs, unwatched)
        forward, aux = self._trace(treedefs, dict(zip(inputs, arrays, strict=True)), gradients)
        self._constant_bytes = sum(array.nbytes for array in forward.constants.values())
        program = self._programs.program_for(forward, gradients)
        alive = [x for x in self._traces.items() if x[1].program in self._programs]
        self._traces = dict(alive[1 - MOST_SIGNATURES :])
        fed = {name: x for name, x in forward.constants.items() if name not in program.embedded}
        checked = [LOSS, *gradients.values()] if self._check_nan else []
        # A function that changes what it reads has to run at each call.
        guard = before if before and before.holds() else None
        return _Trace(program, inputs, fed, checked, aux, guard, {**loaded()})

    def _make_guard(
        self, treedefs: tuple[trees.TreeDef, ...], unwatched: Callable[[], Container[Place]]
    ) -> Guard | None:
        self._misses += 1
        # After many misses in a row the next is likely one too, so the walk is mostly skipped.
        if self._misses > MOST_SIGNATURES and self._misses % MOST_SIGNATURES:
            return None
        roots = [self._function, *(x for treedef in treedefs for x in trees.objects(treedef))]
        most_bytes = _SPARE_WATCHED_BYTES + _WATCHED_BYTES_PER_CONSTANT_BYTE * self._constant_bytes
        return make_guard(roots, unwatched(), most_bytes)

    def _trace(
        self, treedefs: tuple[trees.TreeDef, ...], examples: dict[str, Array], by: Iterable[str]
    ) -> tuple[Graph, trees.TreeDef]:
        with Recording() as recording:
            stand_ins = itertools.starmap(recording.stand_in, examples.items())
            params, args, kwargs = (trees.unflatten(x, stand_ins) for x in treedefs)
            loss, aux = split_aux(self._function(params, *args, **kwargs), self._has_aux)
            _require_loss(loss)
            extras: list[Any] = []
            treedef = trees.flatten(aux, extras)
            graph = recording.graph({LOSS: loss} | {f"aux {i}": x for i, x in enumerate(extras)})
            require_fixed_sizes(graph, recording.read_axes)
            _require_read(graph, [name for name in by if recording.has_constant(examples[name])])
        return replace(graph, outputs=[Spec(spec.name) for spec in graph.outputs]), treedef


def split_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    """What a differentiated function returned, as its loss and its auxiliary data or None."""
    if has_aux and not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError("grad: with has_aux, the function must return (loss, aux)")
    return result if has_aux else (result, None)


def _parameter_names(function: Callable[..., Any]) -> Iterator[str]:
    """What messages call the positional arguments."""
    try:
        parameters = inspect.signature(function).parameters.values()
        names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    except ValueError:
        names = []
    return itertools.chain(names, (f"args.{i}" for i in itertools.count()))


def _distinct(names: list[str]) -> list[str]:
    """Keys may hold dots, or be numbers, so two places can have one name."""
    taken: dict[str, None] = {}
    for index, name in enumerate(names):
        taken[f"{name} ({index})" if name in taken else name] = None
    return [*taken]


def _require_floats(params: list[tuple[str, trees.Leaf | None]], arrays: list[Array]) -> None:
    if not params:
        raise ValueError("grad: the first argument holds no array to differentiate by")
    for name, leaf in params:
        if leaf is not None:
            kind = type(leaf.value)
            hint = ": for a module, use nn.value_and_grad" if hasattr(kind, "parameters") else ""
            raise TypeError(f"grad: {name} is of type {kind.__name__}, expected an array{hint}")
    for (name, _), array in zip(params, arrays, strict=False):
        if dtypes.parse(array.dtype) not in dtypes.DIFFERENTIABLE:
            raise TypeError(
                f"grad: {name} has dtype {array.dtype}, expected a floating-point or complex one"
            )


def _require_read(graph: Graph, captured: list[str]) -> None:
    """A parameter that comes into the graph only as a constant would get a gradient of zero."""
    read = {name for node in graph.nodes for name in node.reads()}
    if ignored := [name for name in captured if name not in read]:
        raise TypeError(
            f"grad: the function ignores {ignored[0]}, and reads the same array from elsewhere, as "
            "a constant: take it from the first argument, or for a module use nn.value_and_grad"
        )


def _require_loss(loss: Any) -> None:
    array = loss.example if isinstance(loss, Traced) else loss
    if not isinstance(array, np.ndarray | np.generic):
        hint = ": for (loss, anything else), pass has_aux=True" if isinstance(loss, tuple) else ""
        raise TypeError(f"grad: the function returns {loss!r:.60}, expected an array{hint}")
    if dtypes.parse(array.dtype) not in dtypes.FLOATS:
        raise TypeError(f"grad: the loss has dtype {array.dtype}, expected a real float")
    if array.size != 1:
        raise ValueError(
            f"grad: the loss has shape {array.shape}, expected a scalar: take its sum or its mean"
        )
