"""An unpickled op is the code that was pickled, in this process or in another."""

import copy
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import oarlock as ol
from oarlock.builder import compiler_command, make_recipe, prebuilt
from oarlock.runtime import nn

X = np.float32([1, 2])
SOURCE = """
#include <oarlock/op.h>
#include "factor.h"
void forward(ol::In<float> x, ol::Out<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = kFactor * x[i];
}
void marked(ol::In<float> x, ol::Out<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = ol::knob("mark");
}
OL_OP(scale, "(x: f32[n]) -> (y: f32[n])", forward);
OL_VARIANT(scale, marked, marked);
OL_VARIANT_KNOB(scale, marked, mark, 7, 8, 9);
OL_GRAD(scale, "(grad_y) -> (grad_x)", forward);
"""
PRELUDE = """
import pickle, sys, numpy as np, oarlock as ol
X = np.float32([1, 2])
unpickle = lambda: pickle.loads(sys.stdin.buffer.read())
"""


def write_project(folder, factor):
    (folder / "headers").mkdir(parents=True, exist_ok=True)
    (folder / "headers/factor.h").write_text(f"constexpr float kFactor = {factor};\n")
    (folder / "pickled.cc").write_text(SOURCE)
    return {"include_dirs": folder / "headers", "flags": "-O0"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("project")


@pytest.fixture
def library(folder):
    return ol.load(folder / "pickled.cc", **write_project(folder, 2))


def later(data, code, **environment):
    """What a new process prints, which starts in another folder and has `unpickle()`."""
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + code],
        input=data,
        capture_output=True,
        cwd="/",
        env=os.environ | environment,
    )
    return (done.stderr if done.returncode else done.stdout).decode().splitlines()[-1]


def test_in_its_own_process_it_is_the_same_object(library):
    defined = ol.define("twice(x: f32[n]) -> (y: f32[n])", lambda x: 2 * x)
    for value in (library, library.scale, library.scale.grad, defined, ol.ops.reshape):
        assert pickle.loads(pickle.dumps(value)) is value
        assert copy.copy(value) is copy.deepcopy(value) is value


def test_a_spawned_worker_runs_every_form_of_it(library):
    pinned = library.scale.using("marked").using(mark=9)
    defined = ol.define("negate(x: f32[n]) -> (y: f32[n])", np.negative)
    ops = [library.scale, library.scale.grad, pinned, defined, nn.Sequential(library.scale)]
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, os.chdir, ["/"]) as pool:
        results = [pool.submit(op, X).result().tolist() for op in ops]
        assert pool.submit(list, library).result() == list(library)
    assert results == [[2, 4], [2, 4], [9, 9], [-1, -2], [2, 4]]


def test_a_variant_without_a_target_suits_a_lesser_cpu(library):
    data = pickle.dumps(library.scale.using("marked", mark=8))
    code = "print(*unpickle().explain(X)[:2])"
    assert later(data, code, OARLOCK_MAX_ISA="baseline") == "marked@baseline {'mark': 8}"


def test_it_keeps_its_code_when_the_sources_are_edited_or_gone(library, folder):
    write_project(folder, 3)
    data = pickle.dumps(library.scale)
    assert (
        later(data, "op = unpickle(); print(op(X), ol.registry[op.name] is op)") == "[2. 4.] True"
    )
    load = f"ol.load('{folder}/pickled.cc', include_dirs='{folder}/headers', flags='-O0')"
    code = f"{load}; print(unpickle()(X), ol.registry['pickled.scale'](X))"
    assert later(data, code) == "[2. 4.] [3. 6.]"
    shutil.rmtree(folder)
    assert later(data, "print(pickle.loads(pickle.dumps(unpickle()))(X))") == "[2. 4.]"


def test_a_copy_has_the_shape_rules_and_is_pickled_as_it_came(library, folder):
    rules = folder / "pickled_shape_rules.py"
    rules.write_text("# The rules.")
    data = pickle.dumps(library.scale)
    shutil.rmtree(folder)
    code = """
op = unpickle()
[path] = ol.op_registry.introspection.origin_of(op._library).shape_rule_files
print(open(path).read(), b"shipments" in pickle.dumps(op))
"""
    assert later(data, code) == "# The rules. False"


def test_an_op_from_text_needs_nothing_of_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OARLOCK_CACHE", str(tmp_path / "cache"))
    text = SOURCE.replace('#include "factor.h"', "constexpr float kFactor = 5;")
    data = pickle.dumps(ol.load_inline(text, flags="-O0"))
    shutil.rmtree(tmp_path / "cache")
    assert later(data, "print(unpickle().scale(X))") == "[ 5. 10.]"


def test_a_changed_static_library_is_refused(tmp_path):
    def compile_factor(value):
        words = [*compiler_command(), "-c", "-fPIC", "-xc++", "-", "-o", tmp_path / "factor.o"]
        subprocess.run(words, input=f"float kFactor = {value};".encode(), check=True)

    compile_factor(2)
    text = SOURCE.replace('#include "factor.h"', "extern float kFactor;")
    data = pickle.dumps(
        ol.load_inline(text, "linked", flags="-O0", libraries=tmp_path / "factor.o")
    )
    assert later(data, "print(unpickle().scale(X))") == "[2. 4.]"
    compile_factor(3)
    assert "a static library of it has changed" in later(data, "unpickle()")


def test_a_built_library_is_found_by_its_path_or_as_a_plugin_unless_it_changed(tmp_path, repo):
    site, moved = tmp_path / "site", tmp_path / "moved"
    shutil.unpack_archive(*repo.glob("tests/sdk/fixtures/stored-*.whl"), site, "zip")
    if os.uname().machine != "x86_64":
        pytest.skip("the stored plugin is for x86-64")
    data = pickle.dumps(ol.load(site / "stored"))
    assert later(data, "print(unpickle())", PATH="").startswith("<library stored: ")
    site.rename(moved)
    code = "op = [*unpickle()][0]; import stored; print(getattr(stored, op.__name__) is op)"
    assert later(data, code, PYTHONPATH=str(moved)) == "True"
    assert f"{site}/stored is gone" in later(data, code)
    options = write_project(tmp_path, 3)
    recipe = make_recipe(tmp_path / "pickled.cc", name="stored", **options)
    prebuilt.write_libraries([(recipe, str(site / "stored"))])
    assert "was since built from other code" in later(data, code)


DEFINITION = """
import dataclasses, oarlock as ol
@dataclasses.dataclass
class Factor:
    def get(self): return FACTOR
def forward(x, mode="a"): return Factor().get() * x if mode in {"a", "b", "c", "d"} else x
FACTOR = 2
op = ol.define("scale(x: f32[n]) -> (y: f32[n])", forward, grad=lambda grad_y: op(grad_y))
"""


def test_a_python_op_takes_its_functions_along(tmp_path):
    (tmp_path / "mine.py").write_text(DEFINITION)
    place = {"PYTHONPATH": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    data = bytes.fromhex(later(b"", "import mine; print(pickle.dumps(mine.op).hex())", **place))
    assert later(data, "op = unpickle(); print(op(X), op.grad(X))") == "[2. 4.] [2. 4.]"
    code = "data = sys.stdin.buffer.read(); print(pickle.loads(data) is pickle.loads(data))"
    assert later(data, code) == "True"
    code = "import mine; op = unpickle(); print(op is mine.op, op(X))"
    assert later(data, code, **place) == "True [2. 4.]"
    (tmp_path / "mine.py").write_text(DEFINITION.replace("return FACTOR", "return -FACTOR"))
    assert later(data, code, **place) == "False [2. 4.]"


def test_a_cached_helper_goes_along_too():
    script = """
import functools
@functools.cache
def power(n): return 2 * power(n - 1) if n else 1
op = ol.define("scale(x: f32[n]) -> (y: f32[n])", lambda x: power(2) * x)
"""
    data = bytes.fromhex(later(b"", script + "print(pickle.dumps(op).hex())"))
    code = "copy = unpickle(); print(copy is op, copy(X))"
    assert later(data, script + code) == "True [4. 8.]"
    assert later(data, script.replace("2 *", "3 *") + code) == "False [4. 8.]"


def test_each_pickle_has_what_the_function_held_at_the_time():
    weight = np.float32([1, 1])
    op = ol.define("weigh(x: f32[n]) -> (y: f32[n])", lambda x: weight * x)
    data = pickle.dumps(op)
    weight *= 3
    assert (pickle.loads(data)(X).tolist(), op(X).tolist()) == ([1, 2], [3, 6])
    assert ol.registry[op.name] is op


def test_an_earlier_pickle_leaves_the_users_classes_alone():
    class Weight:
        value = 2

    op = ol.define("weigh(x: f32[n]) -> (y: f32[n])", lambda x: Weight.value * x)
    data = pickle.dumps(op)
    Weight.value = 3
    assert (pickle.loads(data)(X).tolist(), op(X).tolist()) == ([2, 4], [3, 6])


def test_a_function_that_cannot_be_pickled_is_named():
    lock = threading.Lock()
    op = ol.define("guarded(x: f32[n]) -> (y: f32[n])", lambda x: lock and x)
    with pytest.raises(pickle.PicklingError, match=r"cannot pickle python\.guarded: .*lock"):
        pickle.dumps(op)


def test_another_pythons_bytecode_is_refused():
    data = pickle.dumps(ol.define("same(x: f32[n]) -> (y: f32[n])", lambda x: x))
    code = "import oarlock.pickling; sys.version_info = (3, 99); unpickle()"
    assert f"holds the bytecode of Python 3.{sys.version_info.minor}" in later(data, code)


def test_a_built_in_goes_by_its_name():
    data = pickle.dumps(ol.ops.reshape)
    assert b"#include" not in data
    assert later(data, "print(unpickle() is ol.ops.reshape)") == "True"


def test_a_built_in_gradient_is_found_before_its_family_is_loaded():
    data = pickle.dumps(ol.ops.relu.grad)
    assert later(data, "print(unpickle()(X, X))") == "[1. 2.]"


@pytest.mark.parametrize("adapt", ["to_jax", "to_paddle", "to_torch"])
def test_it_names_no_module_that_may_move(library, adapt):
    pytest.importorskip(adapt.removeprefix("to_"))
    assert b"oarlock." not in pickle.dumps(getattr(ol, adapt)(library.scale))


def test_a_later_format_is_refused():
    with pytest.raises(pickle.UnpicklingError, match=r"in format 2, .* upgrade Oarlock"):
        ol._unpickle(2, "builtin", "reshape")


def test_a_pickle_of_version_1_opens(repo, tmp_path):
    """The fixture is never made again. Its files are gone, and its Python was 3.11."""
    if os.uname().machine != "x86_64":
        pytest.skip("the stored plugin is for x86-64")
    stored = pickle.loads((repo / "tests/sdk/fixtures/ops_v1.pickle").read_bytes())
    assert later(stored["sources"], "print(*(op(X) for op in unpickle()))") == "[2. 4.] [9. 9.]"
    assert pickle.loads(stored["builtin"]) is ol.ops.reshape
    [wheel] = repo.glob("tests/sdk/fixtures/stored-*.whl")
    shutil.unpack_archive(wheel, tmp_path, "zip")
    assert later(stored["built"], "print(unpickle()(X))", PYTHONPATH=str(tmp_path)) == "[2. 4.]"
    if sys.version_info[:2] == (3, 11):
        assert later(stored["python"], "print(unpickle().grad(X))") == "[2. 4.]"
