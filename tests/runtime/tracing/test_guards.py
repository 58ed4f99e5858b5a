"""A gradient follows whatever its function reads, and traces no more than it must."""

import argparse
import collections
import dataclasses
import enum
import functools
import itertools
import logging
import operator
import os
import sys
import types
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import oarlock as ol
from oarlock import runtime as rt
from oarlock.runtime import nn
from oarlock.runtime.ir import constants
from oarlock.runtime.tracing import tracer
from oarlock.runtime.training import grad_programs

ops = ol.ops
W = np.ones(3, np.float32)
SHARED = None
Pair = collections.namedtuple("Pair", "x other")


def twos():
    return np.full(3, 2, np.float32)


class Plain:
    def __init__(self, x):
        self.x = x

    def get(self):
        return self.x

    @property
    def view(self):
        return self.x[::-1]

    def __getitem__(self, index):
        return self.x[index]


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


@dataclasses.dataclass
class Record:
    x: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object


class Mode(enum.Enum):
    SMALL, LARGE = 2.0, 7.0


def matched(box):
    match box:
        case Record(value):
            return value


def module_of(x):
    module = types.ModuleType("settings")
    module.x = x
    return module


def behind_a_metaclass(x):
    box = Plain(x)
    return type("Meta", (type,), {"box": property(lambda _: box)})("Holder", (), {})


def set_x(box, x):
    box.x = x


def set_item(key):
    return lambda box, x: box.__setitem__(key, x)


# How a holder of an array is made, read, and given another one.
HOLDERS = {
    "attribute": (Plain, lambda box: box.x, set_x),
    "method": (Plain, lambda box: box.get(), set_x),
    "property": (Plain, lambda box: box.view, set_x),
    "special method": (Plain, lambda box: box[:], set_x),
    "getattr": (Plain, lambda box: getattr(box, "xy"[0]), set_x),
    "vars": (Plain, lambda box: next(iter(vars(box).values())), set_x),
    "slot": (Slotted, lambda box: box.x, set_x),
    "class": (lambda x: type("Holder", (), {"x": x}), lambda box: box.x, set_x),
    "hidden class attribute": (lambda x: type("Holder", (), {"x": x})(), lambda box: box.x, set_x),
    "metaclass": (behind_a_metaclass, lambda box: box.box.x, lambda box, x: set_x(box.box, x)),
    "literal getattr": (Plain, lambda box: getattr(box, "x", None), set_x),
    "module": (module_of, lambda box: box.x, set_x),
    "dataclass": (Record, lambda box: box.x, set_x),
    "pattern": (Record, matched, set_x),
    "frozen": (Frozen, lambda box: box.x, lambda box, x: object.__setattr__(box, "x", x)),
    "namespace": (lambda x: types.SimpleNamespace(x=x), lambda box: box.x, set_x),
    "options": (lambda x: argparse.Namespace(x=x), lambda box: box.x, set_x),
    "dict": (lambda x: {"x": x}, lambda box: box["x"], set_item("x")),
    "UserDict": (lambda x: collections.UserDict(x=x), lambda box: box["x"], set_item("x")),
    "ChainMap": (lambda x: collections.ChainMap({"x": x}), lambda box: box["x"], set_item("x")),
    "list": (lambda x: [x], lambda box: box[-1], list.append),
    "deque": (lambda x: collections.deque([x], 1), lambda box: box[0], collections.deque.append),
    "named tuple": (lambda x: Pair([x], 0), lambda box: box.x[0], lambda b, x: b.x.insert(0, x)),
}


@pytest.mark.parametrize("is_argument", [False, True])
@pytest.mark.parametrize("holder", HOLDERS)
def test_an_array_in_a_holder_is_read_at_each_call(holder, is_argument):
    make, read, replace = HOLDERS[holder]
    box, runs = make(x := twos()), []
    arguments = (W, box) if is_argument else (W,)
    gradient = rt.grad(lambda w, box=box: runs.append(1) or ops.sum(w * read(box)))
    assert gradient(*arguments)[1] == gradient(*arguments)[1] == 2 and len(runs) == 1
    x[1] = 5
    assert gradient(*arguments)[1] == 5
    replace(box, twos() + 5)
    assert gradient(*arguments)[1] == 7


def from_global():
    return SHARED


def from_import():
    from settings_of_a_test import x

    return x


def test_globals_imports_closures_defaults_and_partials_are_read_at_each_call(monkeypatch):
    x, box = twos(), Plain(None)
    box.x, module = x, module_of(x)
    monkeypatch.setitem(globals(), "SHARED", x)
    monkeypatch.setitem(sys.modules, "settings_of_a_test", module)
    readers = [from_global, from_import, lambda: x, box.get, lambda x=x: x, lambda *, x=x: x]
    readers += [functools.partial(np.add, x, 0), functools.partial(lambda x: x, x=x), x.copy]
    op = ol.define("plus_shared(x: f32[n]) -> (y: f32[n])", lambda x: x + SHARED)
    pick, each = operator.attrgetter("x"), np.frompyfunc(lambda i: x[i], 1, 1)
    made = type("Made", (), {"__init__": lambda self: set_x(self, +SHARED)})()
    readers += [lambda: op(W * 0), lambda: pick(box), lambda: each(0), lambda: type(made)().x]
    gradients = [rt.grad(lambda w, read=read: ops.sum(w * read())) for read in readers]
    for value in 2, 5:
        x[:] = value
        assert [gradient(W)[0] for gradient in gradients] == [value] * len(readers)
    x = module.x = box.x = twos() + 5
    monkeypatch.setitem(globals(), "SHARED", x)
    assert [gradient(W)[0] for gradient in gradients[:4]] == [7] * 4


@pytest.mark.parametrize(
    ("use", "values"),
    [
        (lambda w, k: w * k, [2.0, 3.0, 2]),
        (lambda w, k: w * w if k else -w, [True, False, True]),
        (lambda w, k: ops.leaky_relu(-w, k), [0.5, 0.25]),
        (lambda w, k: w * float(np.copysign(1, k)), [0.0, -0.0]),
        (lambda w, k: w * k.value, list(Mode)),
        (lambda w, k: getattr(ops, k)(w), ["tanh", "exp"]),
        (lambda w, k: ops.slice(w, [0], [k]), [1, 2, 3]),
    ],
)
def test_numbers_and_flags_are_read_at_each_call(use, values):
    closed, given = rt.grad(lambda w: ops.sum(use(w, k))), rt.grad(lambda w, k: ops.sum(use(w, k)))
    for k in values:
        fresh = rt.grad(lambda w, k=k: ops.sum(use(w, k)))(W)
        assert closed(W).tolist() == given(W, k).tolist() == fresh.tolist()


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16, "int8"])
@pytest.mark.parametrize("step", [1, 2])
def test_what_numpy_derives_follows_its_source(dtype, step):
    source = np.ones(3 * step, dtype)[::step]
    source.flags.writeable = False
    gradient = rt.grad(lambda w: ops.sum(w * source.astype(np.float32).cumsum() * int(source[0])))
    for value in 1, 2, 3, 3:
        source.base[:] = value
        assert gradient(W).tolist() == [value**2 * n for n in (1, 2, 3)]


def test_a_function_with_state_of_its_own_runs_at_each_call(tmp_path, monkeypatch):
    rng, counter, decay, n = np.random.default_rng(0), itertools.count(), twos(), 0

    def counted():
        nonlocal n
        n += 1
        return n

    readers = [rng.random, counter.__next__, counted, lambda: np.multiply(decay, 2, decay)[0]]
    readers += [lambda: np.random.rand(), lambda: np.load(path), lambda: os.environ["FACTOR"]]
    path = str(tmp_path / "factor.npy")
    for read in readers:
        gradient, seen = rt.grad(lambda w, read=read: ops.sum(w) * float(read())), set()
        for i in range(4):
            np.save(path, i)
            monkeypatch.setenv("FACTOR", str(i))
            seen.add(float(gradient(W)[0]))
        assert len(seen) == 4


def test_a_reloaded_op_is_run_or_refused():
    def define(k):
        schema = "reloaded(x: f32[n]) -> (y: f32[n])"
        return ol.define(schema, lambda x: k * x, grad=lambda grad_y: k * grad_y)

    op = old = define(2)
    by_variable, kept = rt.grad(lambda w: ops.sum(op(w))), rt.grad(lambda w: ops.sum(old(w)))
    by_name = rt.grad(lambda w: ops.sum(rt.registry["python.reloaded"](w)))
    assert by_variable(W)[0] == by_name(W)[0] == kept(W)[0] == 2
    op = define(3)
    assert by_variable(W)[0] == by_name(W)[0] == 3
    with pytest.raises(TypeError, match="a later load has replaced"):
        kept(W)


def counting(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(1) or method(*args))
    return calls


def test_a_value_that_keeps_changing_is_compiled_in_once_and_then_fed(monkeypatch):
    compiled = counting(monkeypatch, grad_programs.Programs, "_compile")
    traced = counting(monkeypatch, tracer.Recording, "finish")
    gradient = rt.grad(lambda w, batch: ops.sum(w * batch.x * k))
    for k in range(40):
        batch = Plain(twos() + k)
        assert gradient(W, batch)[0] == k * (2 + k)
    assert len(compiled) == 2
    for _ in range(40):
        gradient(W, batch)
    assert len(traced) < 60


@pytest.mark.parametrize(
    ("read", "change"),
    [
        (lambda box: len(box.data), lambda box: box.data.resize((2, 3), refcheck=False)),
        (lambda box: box.data.shape[1], lambda box: box.data.resize((3, 2), refcheck=False)),
        (lambda box: len(box.names), lambda box: box.names.pop()),
        (lambda box: box.table["k"], lambda box: box.table.update(k=5)),
        (lambda box: box.options.k, lambda box: setattr(box.options, "k", 5)),
        (lambda box: getattr(box, "k", 1), lambda box: setattr(box, "k", 5)),
        (lambda box: box.input, lambda box: setattr(box, "input", 5)),
        (
            lambda box: print(end="", file=sys.stderr) or box.input,
            lambda box: vars(box).update(input=5),
        ),
    ],
)
def test_only_the_part_that_is_read_counts(read, change, monkeypatch):
    box = Plain(None)
    box.data, box.names, box.input = np.zeros((1_000_000, 3), np.float32), [""] * 100_000, 2
    box.table = {"step": 0, "k": 2, "folder": Path()}
    box.options = argparse.Namespace(k=2, step=0)
    traced = counting(monkeypatch, tracer.Recording, "finish")
    gradient = rt.grad(lambda w: ops.sum(w) * np.float32(read(box)))
    for step in range(3):
        box.table["step"] = box.options.step = box.data[0] = box.step = step
        assert gradient(W)[0] == read(box)
    assert len(traced) == 1
    change(box)
    assert gradient(W)[0] == read(box) and len(traced) == 2


def test_a_part_that_is_chosen_by_a_branch_or_seen_whole_too_is_watched():
    a, b, box, member = [1.0], [1.0], Plain(1.0), enum.Enum("Scale", {"K": [1.0]}).K
    first, members = True, type(member)
    readers = [
        lambda: (sum if first else len)(a),
        lambda: len(b) * b[0],
        lambda: box.get() * box.x**0,
    ]
    readers += [lambda: float("{0.x}".format(box)), lambda: members["K"].value[0]]  # noqa: UP030, UP032
    gradients = [rt.grad(lambda w, read=read: ops.sum(w) * read()) for read in readers]
    for value in 2.0, 5.0:
        a[0] = b[0] = box.x = member.value[0] = value
        assert [gradient(W)[0] for gradient in gradients] == [value] * len(readers)


def test_a_data_set_that_is_sliced_is_not_kept_twice(monkeypatch):
    copies = counting(monkeypatch, constants.ArrayCopy, "__init__")
    data = np.zeros((1_000_000, 3), np.float32)
    gradient = rt.grad(lambda w, i: ops.sum(w * data[i]))
    for value in 1, 2:
        data[5] = value
        assert gradient(W, 5)[0] == value
    assert not copies


def test_a_training_loop_traces_once_whatever_else_changes(monkeypatch):
    class Trainer:
        def __init__(self):
            layers = nn.Linear(3, 4), nn.BatchNorm(4), nn.Dropout(), ops.relu, lambda x: x * 2
            self.model, self.log = nn.Sequential(*layers), logging.getLogger(__name__)
            self.optimizer = self.model.optimizer = nn.Adam(self.model)
            self.rng, self.losses, self.steps, self.traces = np.random.default_rng(0), [], 0, 0

        def loss(self, batch):
            self.traces += 1
            self.log.debug("tracing")
            penalty = sum(ops.sum(x * x) for x in self.model.parameters().values())
            return ops.mean(self.model(batch.x)) + penalty

    trainer = Trainer()
    step = nn.value_and_grad(trainer.model, trainer.loss)
    for trainer.steps in range(5):
        loss, grads = step(Record(trainer.rng.random((8, 3), np.float32)))
        trainer.optimizer.step(grads)
        trainer.model[0].bias = trainer.model[0].bias * 0.5
        trainer.losses.append(loss)
    assert trainer.traces == 1


def test_a_step_follows_another_module_and_an_object_in_its_own():
    student, teacher = nn.Linear(3, 1, rng=0), nn.Sequential(nn.Linear(3, 1, rng=1))
    student.settings = Plain(1.0)

    def loss(x):
        return ops.sum(student(x) * teacher(x)) * student.settings.x

    step, optimizer = nn.value_and_grad(student, loss), nn.SGD(teacher, lr=0.1)
    for change in (
        lambda: None,
        lambda: optimizer.step(teacher.parameters()),
        lambda: teacher.layers.append(ops.exp),
        lambda: set_x(student.settings, 3.0),
    ):
        change()
        np.testing.assert_allclose(step(W[None])[0], loss(W[None]), rtol=1e-6)


def test_the_gradient_by_a_dataclass_is_one():
    assert rt.grad(lambda p: ops.sum(p.x * p.x))(Frozen(twos())).x.tolist() == [4, 4, 4]
