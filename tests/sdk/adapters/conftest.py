"""Ops that cover the schema language, and a call of each, for every framework to be held to."""

from types import SimpleNamespace
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import oarlock as ol
from oarlock.op_registry import dtypes


def _softmax(x):
    lse = np.log(np.exp(x).sum(-1))
    return np.exp(x - lse[..., None]), lse


def _softmax_grad(x, lse, grad_y):
    y = np.exp(x - lse[..., None])
    return y * (grad_y - (grad_y * y).sum(-1, keepdims=True))


def _largest_grad(index, grad_value, shape_x):
    grad = np.zeros(shape_x)
    grad[np.arange(len(index)), index] = grad_value
    return grad


def _unbroadcast(grad, shape):
    grad = grad.sum(tuple(range(grad.ndim - len(shape))))
    return grad.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def _centre(x, count):
    count += 1
    return x - x.mean()


def _python_ops():
    def define(*args, **kwargs):
        return ol.define(*args, **kwargs, library="adapted")

    return [
        define(
            "softmax(x: T[..., n]) -> (y: T[..., n], lse: saved T[...])",
            _softmax,
            grad=_softmax_grad,
        ),
        define(
            "largest(x: T[m, n]) -> (value: T[m], index: i32[m])",
            lambda x: (x.max(1), x.argmax(1)),
            grad=_largest_grad,
        ),
        define(
            "product(a: T[...a], b: T[...b]) -> (y: T[broadcast(...a, ...b)])",
            np.multiply,
            grad=lambda a, b, grad_y: (
                _unbroadcast(grad_y * b, a.shape),
                _unbroadcast(grad_y * a, b.shape),
            ),
        ),
        define(
            "shifted(x: T[..., n], bias: T[n] | None = None) -> (y: T[..., n])",
            lambda x, bias: x * x if bias is None else x * x + bias,
            grad=lambda x, bias, grad_y: (
                2 * x * grad_y,
                None if bias is None else _unbroadcast(grad_y, bias.shape),
            ),
        ),
        define(
            "join(xs: list[T[?]]) -> (y: T[?])",
            np.concatenate,
            shape=lambda xs: (sum(shape[0] for shape in xs), *xs[0][1:]),
            grad=lambda grad_y, shape_xs: np.split(
                grad_y, np.cumsum([s[0] for s in shape_xs])[:-1]
            ),
        ),
        define(
            "halves(x: T[n]) -> (ys: list[T[?]])",
            lambda x: [x[: len(x) // 2] * 2, x[len(x) // 2 :]],
            shape=lambda x: [[x[0] // 2], [x[0] - x[0] // 2]],
            grad=lambda grad_ys: np.concatenate([grad_ys[0] * 2, grad_ys[1]]),
        ),
        define(
            "repeat(x: T[n], times: host i64[1]) -> (y: T[?])",
            np.tile,
            shape=lambda x, times: (x[0] * times[0],),
            grad=lambda grad_y, times, shape_x: grad_y.reshape(times[0], *shape_x).sum(0),
        ),
        define(
            "widen(x: T[...], to: dtype[U] = f64) -> (y: U[...])",
            lambda x, to: x.astype(to),
            grad=("(grad_y) -> (grad_x)", lambda grad_y: grad_y),
        ),
        define(
            "padded(x: T[n], low: float = -inf, pads: list[int]) "
            "-> (y: T[max(n + pads[0], 2) + len(pads) - 2 + pads[1]])",
            lambda x, low, pads: np.pad(np.maximum(x, low), pads),
        ),
        define(
            "moments(x: T[n], gain: T[]) -> (total: T[], squares: T[])",
            lambda x, gain: (x.sum() * gain, (x * x).sum()),
            grad=(
                "(gain, grad_total, shape(x)) -> (grad_x)",
                lambda gain, grad_total, shape_x: np.full(shape_x, gain * grad_total),
            ),
        ),
        define(
            "centre(x: T[...], count: mut f32[]) -> (y: T[...])",
            _centre,
            grad=lambda grad_y: grad_y - grad_y.mean(),
        ),
    ]


@pytest.fixture(scope="session")
def ops(repo):
    libraries = [
        ol.load(repo / "tests/op_registry/forms.cc", name="adapted forms"),
        ol.load(repo / "tests/sdk/adapters/cube.cc"),
        ol.load(repo / "examples/custom_op/rms_norm.cc"),
        _python_ops(),
    ]
    return SimpleNamespace(**{op.__name__: op for library in libraries for op in library})


@pytest.fixture(scope="session")
def layouts(repo):
    """Ops that tell the address and the strides that their kernels got."""
    return ol.load(repo / "tests/op_registry/layouts.cc")


@pytest.fixture(scope="session")
def complex_ops():
    """Gradients as PyTorch defines them. `twist` isn't holomorphic; the others mix in reals."""

    def define(*args, **kwargs):
        return ol.define(*args, **kwargs, library="adapted_complex")

    ops = [
        define(
            "twist(a: T[n], b: T[n]) -> (y: T[n]) where T in (c64, c128)",
            lambda a, b: a * a * b.conj(),
            grad=lambda a, b, grad_y: (grad_y * (2 * a).conj() * b, grad_y.conj() * a * a),
        ),
        define(
            "phasor(x: f64[n]) -> (y: c128[n])",
            lambda x: np.exp(1j * x),
            grad=lambda y, grad_y: (grad_y.conj() * 1j * y).real,
        ),
        define(
            "energy(x: c128[n]) -> (y: f64[])",
            lambda x: np.square(np.abs(x)).sum(),
            grad=lambda x, grad_y: 2 * grad_y * x,
        ),
    ]
    return SimpleNamespace(**{op.__name__: op for op in ops})


@pytest.fixture(params=["u16", "u32", "u64", "f8e4m3", "f8e5m2", "c64", "c128"])
def rare(request):
    """A 3 x 4 array of each dtype that frameworks have little arithmetic for."""
    dtype = dtypes.to_numpy(request.param)
    return np.arange(1, 1 + 12 * dtype.itemsize, dtype=np.uint8).view(dtype).reshape(3, 4)


def _x(*shape, dtype=np.float64):
    return np.random.default_rng([1, *shape]).standard_normal(shape).astype(dtype)


_F32 = {"dtype": np.float32}
# An op's name, any remark, and its arguments.
DIFFERENTIABLE = {
    "rms_norm": (_x(2, 3, 5), _x(5), 1e-3),
    "softmax, with a saved output": (_x(3, 4),),
    "largest, with an integer output": (_x(3, 4),),
    "product, broadcast": (_x(3, 1), _x(2, 1, 4)),
    "shifted, with its optional input": (_x(3, 4), _x(4)),
    "shifted, without it": (_x(3, 4),),
    "join, of a list": ([_x(2, 3), _x(4, 3)],),
    "halves, giving a list of which one is used": (_x(5),),
    "repeat, with a host input": (_x(3), [2]),
    "widen, whose gradient needs a dtype": (_x(3),),
    "reshape, a view": (_x(2, 3), [3, 2]),
}
CALLS = DIFFERENTIABLE | {
    "rms_norm, of no rows": (_x(0, 8), _x(8)),
    "affine, f16": (_x(2, 3, dtype=np.float16), _x(3, dtype=np.float16), None, 0.5),
    "affine, bf16": (_x(2, 3, dtype=ml_dtypes.bfloat16), _x(3, dtype=ml_dtypes.bfloat16)),
    "windows, with dim arithmetic": (_x(11, **_F32), 3, 2),
    "row_sums, over an empty axis": (_x(8, 0, **_F32),),
    "reverse, which mixes all of its group": (_x(2, 3, **_F32),),
    "reverse, of a scalar": (_x(**_F32),),
    "keeps, which is told that nothing is recorded": (_x(3, **_F32),),
    "convert, to its default dtype": (_x(4, **_F32) * 5,),
    "flatten_all, giving a list": ([_x(2, 3), _x(4)],),
    "padded, with defaults that are hard to spell": (_x(4), 0.0, [1, 2]),
    "attributes, by default": (),
    "attributes, of every kind": ("relu", [3, 3], 7, [1.0, -0.25]),
    "zeros, of shapes alone": ((2, 1), (3, 4)),
    "packed, with a prepare function": (_x(4, **_F32), _x(4, **_F32)),
}


class Case(NamedTuple):
    op: ol.Op
    args: tuple

    def arrays(self):
        return self.flatten(self.args, np.ndarray)

    def given(self, arrays):
        """The arguments, with these in place of their arrays."""
        arrays = iter(arrays)

        def swap(arg):
            if isinstance(arg, list):
                return [swap(item) for item in arg]
            return next(arrays) if isinstance(arg, np.ndarray) else arg

        return [swap(arg) for arg in self.args]

    @staticmethod
    def flatten(tree, kind=object):
        if isinstance(tree, list | tuple):
            return [leaf for item in tree for leaf in Case.flatten(item, kind)]
        return [tree] if isinstance(tree, kind) else []

    def expected(self, arrays=None):
        return self.flatten(self.op(*self.given(self.arrays() if arrays is None else arrays)))

    def assert_gives(self, found, expected=None):
        """Exactly: the adapters run the very kernels of a direct call."""
        for ours, theirs in zip(found, expected or self.expected(), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)

    def batches(self, size):
        """For each choice of one array or all: vmap's axes, its arguments and its results."""
        arrays = self.arrays()
        for chosen in dict.fromkeys([*((i,) for i in range(len(arrays))), (*range(len(arrays)),)]):
            items = [
                [
                    np.asarray(x * x.dtype.type(1 + k / 8)) if i in chosen else x
                    for i, x in enumerate(arrays)
                ]
                for k in range(size)
            ]
            stacked = [
                np.stack(column, -1) if i in chosen else column[0]
                for i, column in enumerate(zip(*items, strict=True))
            ]
            results = [np.stack(column) for column in zip(*map(self.expected, items), strict=True)]
            if chosen:
                yield (
                    tuple(-1 if i in chosen else None for i in range(len(arrays))),
                    stacked,
                    results,
                )

    def weights(self):
        """The loss of the gradient tests is the first output times these, summed."""
        return _x(*self.expected()[0].shape)

    def gradients(self):
        """By central differences."""
        found = []
        for index, array in enumerate(self.arrays()):
            found.append(np.zeros(array.shape))
            for at in np.ndindex(array.shape):
                for sign in (1, -1):
                    arrays = [x.copy() for x in self.arrays()]
                    arrays[index][at] += sign * 1e-6
                    found[-1][at] += sign * (self.expected(arrays)[0] * self.weights()).sum() / 2e-6
        return found

    def assert_gradients(self, found):
        for ours, theirs in zip(found, self.gradients(), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-7, strict=True)


@pytest.fixture(params=CALLS)
def case(request, ops):
    return Case(getattr(ops, request.param.partition(",")[0]), CALLS[request.param])


@pytest.fixture(params=DIFFERENTIABLE)
def differentiable(request, ops):
    return Case(getattr(ops, request.param.partition(",")[0]), CALLS[request.param])


@pytest.fixture(scope="session")
def edited(tmp_path_factory):
    """Two builds of one op, which fill an output with 1 and with 2. Its shape differs too."""
    path, builds = tmp_path_factory.mktemp("edited") / "edited.cc", []
    for number in (1, 2):
        path.write_text(f"""
            #include <oarlock/op.h>
            void fill(ol::In<float>, ol::Out<float> y) {{
              for (int64_t i = 0; i < y.size(); ++i) y[i] = {number};
            }}
            void fill_shape(ol::Shape, ol::OutShape y) {{ y.set({{{{{number}}}}}); }}
            OL_OP(fill, "(x: f32[n]) -> (y: f32[?])", fill);
            OL_SHAPE(fill, fill_shape);
        """)
        builds.append(ol.load(path).fill)
    return SimpleNamespace(old=builds[0], new=builds[1], path=path)
