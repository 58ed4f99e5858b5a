"""Optimisers, which change parameters in place by the ops of the `optimizers` family."""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from oarlock.builtin_ops.namespace import ops
from oarlock.runtime.ir.graph import Array
from oarlock.runtime.nn.module import Module

Learner = Module | Mapping[str, Array]


def arrays_of(model: Learner) -> Mapping[str, Array]:
    """All of a module's arrays, or those of a dict that stands for one."""
    if isinstance(model, Module):
        return model.state()
    if isinstance(model, Mapping) and all(isinstance(x, np.ndarray) for x in model.values()):
        return model
    raise TypeError(f"expected an nn.Module or a flat dict of numpy arrays, got {model!r:.60}")


def _as_reals(x: Array) -> Array:
    """A complex array's parts, as a view with one more dim. Each learns alone, as in PyTorch."""
    return x[..., None].view(x.real.dtype) if x.dtype.kind == "c" else x


class Optimizer(abc.ABC):
    """`settings` names the attributes that may change between steps. A checkpoint holds them."""

    settings: ClassVar[tuple[str, ...]]

    def __init__(self, model: Learner, max_norm: float | None) -> None:
        arrays_of(model)
        self.model, self.max_norm = model, max_norm
        self.state: dict[str, dict[str, Array]] = {}
        """What it remembers of each parameter that has had a gradient."""
        self.grad_norm: float | None = None
        """The global norm of the last gradients, before clipping; only with `max_norm`."""
        self.check_settings()

    def step(self, grads: Mapping[str, Array]) -> None:
        """Moves the parameters that have a gradient here. If it raises, none has moved."""
        params = arrays_of(self.model)
        self._require_gradients(grads, params)
        grads = {name: _as_reals(grad) for name, grad in grads.items()}
        scale = 1.0 if self.max_norm is None else self._clipping(grads, self.max_norm)
        for name, grad in grads.items():
            state = self.state.get(name) or self.new_state(params[name])
            slots = {slot: _as_reals(x) for slot, x in state.items()}
            self._apply(_as_reals(params[name]), grad, slots, scale)
            self.state[name] = state

    def check_settings(self) -> None:
        """Raises if a step would."""
        if self.max_norm is not None and not self.max_norm > 0:
            raise ValueError(f"{type(self).__name__}: max_norm is {self.max_norm}, expected over 0")
        param = np.zeros(1, np.float32)
        self._apply(param, param.copy(), self.new_state(param), 1.0)

    @abc.abstractmethod
    def new_state(self, param: Array) -> dict[str, Array]:
        """What it starts from for a parameter."""

    @abc.abstractmethod
    def _apply(self, param: Array, grad: Array, state: dict[str, Array], scale: float) -> None: ...

    def _require_gradients(self, grads: Any, params: Mapping[str, Array]) -> None:
        title = f"{type(self).__name__}.step"
        if not isinstance(grads, Mapping):
            raise TypeError(f"{title}: expected a dict of gradients, got {type(grads).__name__}")
        for name, grad in grads.items():
            if (param := params.get(name)) is None:
                raise ValueError(f"{title}: the model has no parameter {name}")
            if not param.flags.writeable or param.dtype.char not in "fdFD":
                raise TypeError(
                    f"{title}: {name} is no float32 or float64 array that can change, "
                    "nor a complex one"
                )
            if not isinstance(grad, np.ndarray | np.generic):
                raise TypeError(f"{title}: the gradient by {name} is {grad!r:.60}, no numpy array")
            if grad.dtype != param.dtype:
                raise TypeError(
                    f"{title}: the gradient by {name} is {grad.dtype}, not {param.dtype}"
                )
            if grad.shape != param.shape:
                raise ValueError(
                    f"{title}: the gradient by {name} has shape {grad.shape}, not {param.shape}"
                )

    def _clipping(self, grads: Mapping[str, Array], max_norm: float) -> float:
        kinds = {grad.dtype for grad in grads.values()}
        lists = ([grad for grad in grads.values() if grad.dtype == kind] for kind in kinds)
        self.grad_norm = norm = math.hypot(*(float(ops.global_norm(xs)) for xs in lists))
        if not math.isfinite(norm):
            raise FloatingPointError(f"the gradients' norm is {norm}, so they cannot be clipped")
        return max_norm / norm if norm > max_norm else 1.0


class SGD(Optimizer):
    """Gradient descent with momentum and L2 decay. `max_norm` clips the gradients' global norm."""

    settings = ("lr", "momentum", "weight_decay", "nesterov", "max_norm")

    def __init__(
        self,
        model: Learner,
        lr: float,
        *,
        momentum: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        max_norm: float | None = None,
    ) -> None:
        self.lr, self.momentum, self.weight_decay = lr, momentum, weight_decay
        self.nesterov = nesterov
        super().__init__(model, max_norm)

    def new_state(self, param: Array) -> dict[str, Array]:
        return {"velocity": np.zeros(param.shape, param.dtype)} if self.momentum else {}

    def _apply(self, param: Array, grad: Array, state: dict[str, Array], scale: float) -> None:
        settings = self.lr, self.momentum, self.weight_decay, self.nesterov
        ops.sgd_step(param, grad, state.get("velocity"), *settings, scale)


class Adam(Optimizer):
    """Adam with L2 decay, or AdamW if `decoupled`. `max_norm` is as in SGD."""

    settings = ("lr", "betas", "eps", "weight_decay", "decoupled", "max_norm")

    def __init__(
        self,
        model: Learner,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled: bool = False,
        max_norm: float | None = None,
    ) -> None:
        self.lr, self.betas, self.eps = lr, betas, eps
        self.weight_decay, self.decoupled = weight_decay, decoupled
        super().__init__(model, max_norm)

    def new_state(self, param: Array) -> dict[str, Array]:
        mean, square = (np.zeros(param.shape, param.dtype) for _ in range(2))
        return {"mean": mean, "square": square, "steps": np.zeros((), np.int64)}

    def _apply(self, param: Array, grad: Array, state: dict[str, Array], scale: float) -> None:
        step, (beta1, beta2) = int(state["steps"]) + 1, self.betas
        settings = self.lr, beta1, beta2, self.eps, self.weight_decay, self.decoupled
        ops.adam_step(param, grad, state["mean"], state["square"], step, *settings, scale)
        state["steps"][()] = step
