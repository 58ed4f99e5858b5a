"""PyTorch's private names stand in one file, and each breaks only its own feature."""

import ast
import importlib
import pkgutil
import re
import sys

import pytest

import oarlock as ol

# Oarlock's own, and a named tuple's.
OURS = re.compile(r"_(handle|replace|asdict|oarlock_\w+)|__\w+__")


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "target"):
            names = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
            names = [] if paths[0].startswith("oarlock") else ".".join(paths).split(".")
        elif isinstance(node, ast.Constant) and re.fullmatch(r"_\w+|torch[.:]\S+", str(node.value)):
            names = re.split("[.:]", node.value)
        else:
            continue
        yield from (x for x in names if re.match(r"_+[^_]|meta_path", x) and not OURS.fullmatch(x))


def test_no_other_file_names_anything_private(repo):
    sources = {x.name: x.read_text("utf-8") for x in (repo / "sdk/adapters/pytorch").glob("*.py")}
    found = {name: {*private_names(source)} for name, source in sources.items()}
    assert {"_C", "_internal"} <= found.pop("private.py")
    assert not any(found.values()), found


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def hide(monkeypatch):
    def hide(path):
        owner, _, name = path.rpartition(".")
        monkeypatch.delattr(pkgutil.resolve_name(owner), name)

    return hide


def assert_the_rest_works(torch):
    """With an op that is new to PyTorch."""
    text, grad = "square(x: f32[...]) -> (y: f32[...])", lambda x, grad_y: 2 * x * grad_y
    finders, square = [*sys.meta_path], ol.to_torch(ol.define(text, lambda x: x * x, grad=grad))
    assert sys.meta_path == finders
    for function in (square, torch.vmap(square), torch.autocast("cpu")(square)):
        x = torch.tensor([1.0, 3], requires_grad=True)
        function(x).sum().backward()
        assert x.grad.tolist() == [2, 6]
    return square


@pytest.mark.parametrize(
    "path",
    [
        "torch._C._AutoDispatchBelowAutograd",
        "torch._C._after_autograd_keyset",
        "torch._functorch.utils.enable_single_level_autograd_function",
    ],
)
def test_without_what_func_grad_needs(torch, hide, path):
    hide(path)
    square = assert_the_rest_works(torch)
    with pytest.raises(NotImplementedError, match=f"torch.func's grad.*lacks {path}"):
        torch.func.grad(square)(torch.tensor(3.0))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_without_what_the_tracer_needs(torch, hide, ops):
    hide("torch._C._get_value_trace")
    square, x = assert_the_rest_works(torch), torch.ones(3)
    assert torch.jit.trace(lambda x: square(x), x)(x * 2).tolist() == [4, 4, 4]
    affine = ol.to_torch(ops.affine)
    with pytest.raises(NotImplementedError, match=r"torch\.jit\.trace with a size.*lacks"):
        torch.jit.trace(lambda x: affine(x, x, shift=x.size(0)), x)


def test_without_what_reading_a_host_tensor_needs(torch, hide):
    from torch._subclasses import FakeTensorMode

    importlib.import_module("torch._dynamo")  # It needs the name too.
    text = "ramp(x: T[], n: host i64[]) -> (y: T[?])"
    ramp = ol.to_torch(ol.define(text, lambda x, n: x.repeat(n), shape=lambda x, n: [n]))
    hide("torch.utils._python_dispatch._disable_current_modes")
    assert torch.vmap(ramp, (0, None))(torch.ones(2), torch.tensor(3)).shape == (2, 3)
    with FakeTensorMode(), pytest.raises(NotImplementedError, match=r"shape function.*lacks"):
        ramp(torch.ones(()), torch.tensor(3))


def test_without_the_torchscript_exporter(torch, hide):
    hide("torch.onnx.register_custom_op_symbolic")
    assert_the_rest_works(torch)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_without_what_the_onnx_exporter_needs(torch, hide):
    pytest.importorskip("onnxscript")
    hide("torch.onnx._internal.exporter._dispatching.dispatch")
    square, x = assert_the_rest_works(torch), torch.ones(3)

    class Model(torch.nn.Module):
        def forward(self, x):
            return square(x)

    assert torch.export.export(Model(), (x,)).module()(x * 2).tolist() == [4, 4, 4]
    with pytest.raises(Exception, match=r"cannot support torch\.onnx\.export.*lacks.*dispatch"):
        torch.onnx.export(Model().eval(), (x,), dynamo=True)
