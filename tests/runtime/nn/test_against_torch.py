"""Whole networks and optimisers, compared with PyTorch's."""

import numpy as np
import pytest

import oarlock as ol
from oarlock import runtime as rt
from oarlock.runtime import nn

torch = pytest.importorskip("torch")
F, ops = torch.nn.functional, ol.ops


def assert_near(got, want, name=""):
    """To 1e-4 of the largest element."""
    want = want.detach().numpy()
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max(), err_msg=name)


class Residual(nn.Module):
    def __init__(self, *layers):
        self.inner = nn.Sequential(*layers)

    def __call__(self, x):
        return self.inner(x) + x


class Attention(nn.Module):
    def __init__(self, width, heads, fused, rng):
        self.qkv, self.out = nn.Linear(width, 3 * width, rng=rng), nn.Linear(width, width, rng=rng)
        self.heads, self.fused = heads, fused

    def __call__(self, x):
        n, length, _ = x.shape
        q, k, v = (
            ops.transpose(ops.reshape(part, [n, length, self.heads, -1]), [0, 2, 1, 3])
            for part in ops.split(self.qkv(x), axis=-1, parts=3)
        )
        if self.fused:
            y = ops.attention(q, k, v, causal=True)
        else:
            mask = np.triu(np.full((length, length), -np.inf, np.float32), 1)
            y = ops.softmax(q @ ops.transpose(k, [0, 1, 3, 2]) / q.shape[-1] ** 0.5 + mask) @ v
        return self.out(ops.reshape(ops.transpose(y, [0, 2, 1, 3]), x.shape))


def relu6(x):
    return ops.clip(x, np.float32(0), np.float32(6))


def token_mean(x):
    return ops.mean(x, [1])


def in_torch(layer, x, arrays):
    """The layer in PyTorch's functions. `arrays` has a tensor for the id of each of its arrays."""
    own = {k: arrays.get(id(v), v) for k, v in getattr(layer, "__dict__", {}).items()}
    weight, bias = own.get("weight"), own.get("bias")

    def on_image(function, *args):
        return function(x.permute(0, 3, 1, 2), *args).permute(0, 2, 3, 1)

    match layer:
        case nn.Sequential():
            for inner in layer.layers:
                x = in_torch(inner, x, arrays)
            return x
        case Residual():
            return in_torch(layer.inner, x, arrays) + x
        case Attention():
            parts = in_torch(layer.qkv, x, arrays).unflatten(-1, (3, layer.heads, -1))
            y = F.scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4), is_causal=True)
            return in_torch(layer.out, y.transpose(1, 2).flatten(2), arrays)
        case nn.Linear():
            return F.linear(x, weight.T, bias)
        case nn.Conv2d():
            window = layer.stride, layer.padding, layer.dilation, layer.groups
            return on_image(F.conv2d, weight.permute(3, 2, 0, 1), bias, *window)
        case nn.BatchNorm():
            statistics = own["running_mean"], own["running_variance"]
            return on_image(F.batch_norm, *statistics, weight, bias, layer.training)
        case nn.LayerNorm():
            return F.layer_norm(x, weight.shape, weight, bias)
        case nn.MaxPool2d() | nn.AvgPool2d():
            pool = F.max_pool2d if isinstance(layer, nn.MaxPool2d) else F.avg_pool2d
            return on_image(pool, layer.kernel_size, layer.stride, layer.padding)
        case nn.AdaptiveAvgPool2d():
            return on_image(F.adaptive_avg_pool2d, layer.size)
        case nn.Flatten():
            return x.flatten(1)
    functions = {"hard_swish": F.hardswish, "token_mean": lambda x: x.mean(1)}
    return (functions.get(layer.__name__) or getattr(F, layer.__name__))(x)


def mlp(rng):
    layers = nn.Linear(784, 96, rng=rng), ops.relu, nn.Linear(96, 40, rng=rng), ops.tanh
    return (64, 784), (*layers, nn.Linear(40, 10, rng=rng))


def lenet(rng):
    return (24, 28, 28, 1), (
        *(nn.Conv2d(1, 6, 5, padding=2, rng=rng), ops.relu, nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5, rng=rng), ops.sigmoid, nn.AvgPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120, rng=rng), ops.relu, nn.Linear(120, 10, rng=rng)),
    )


def normed(rng, inputs, outputs, size, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False, rng=rng)
    norm = nn.BatchNorm(outputs)
    # With a bias of 0, the next norm would undo this one's weight, whose gradient would vanish.
    norm.weight[:], norm.bias[:] = rng.uniform(0.5, 1.5, outputs), rng.normal(0, 0.5, outputs)
    return conv, norm


def head(rng, channels):
    return nn.AdaptiveAvgPool2d(), nn.Flatten(), nn.Linear(channels, 10, rng=rng)


def resnet(rng):
    return (6, 33, 30, 3), (
        *(*normed(rng, 3, 32, 7, 2), ops.relu, nn.MaxPool2d(3, 2, 1)),
        *(Residual(*normed(rng, 32, 32, 3), ops.relu, *normed(rng, 32, 32, 3)), ops.relu),
        *(*normed(rng, 32, 48, 1, 2), ops.relu, *normed(rng, 48, 48, 3, groups=4), ops.relu),
        *head(rng, 48),
    )


def mobilenet(rng):
    block = *normed(rng, 16, 60, 1), relu6, *normed(rng, 60, 60, 3, groups=60), ops.hard_swish
    return (5, 24, 24, 3), (
        *(*normed(rng, 3, 16, 3, 2), relu6, Residual(*block, *normed(rng, 60, 16, 1))),
        *(*normed(rng, 16, 16, 5, 2, groups=16), ops.silu, *head(rng, 16)),
    )


def transformer(rng):
    def block(fused):
        feed = nn.Linear(32, 64, rng=rng), ops.gelu, nn.Linear(64, 32, rng=rng)
        attention = Attention(32, 4, fused, rng)
        return Residual(nn.LayerNorm(32), attention), Residual(nn.LayerNorm(32), *feed)

    return (3, 19, 32), (*block(True), *block(False), token_mean, nn.Linear(32, 10, rng=rng))


class Pair:
    """One network in both frameworks, from the same numbers."""

    def __init__(self, network):
        self.rng = np.random.default_rng(0)
        self.shape, layers = network(self.rng)
        self.model = model = nn.Sequential(*layers)
        self.step = nn.value_and_grad(model, lambda x, y: ops.cross_entropy(model(x), y))
        self.twins = {name: torch.tensor(x) for name, x in model.state().items()}
        self.learning = {name: self.twins[name].requires_grad_() for name in model.parameters()}

    def gradients(self):
        """Ours, for a new batch. PyTorch's are left in the twins."""
        x = self.rng.standard_normal(self.shape, np.float32)
        labels = self.rng.integers(0, 10, len(x))
        for twin in self.learning.values():
            twin.grad = None
        arrays = {id(array): self.twins[name] for name, array in self.model.state().items()}
        expected = F.cross_entropy(
            in_torch(self.model, torch.tensor(x), arrays), torch.tensor(labels)
        )
        expected.backward()
        loss, grads = self.step(x, labels)
        assert_near(loss, expected)
        return grads

    def assert_same_state(self):
        for name, array in self.model.state().items():
            assert_near(array, self.twins[name], name)


def assert_same_gradients(grads, expected):
    assert grads.keys() == expected.keys()
    for name, want in expected.items():
        assert_near(grads[name], want, name)


@pytest.mark.parametrize("network", [mlp, lenet, resnet, mobilenet, transformer])
def test_a_networks_gradients_and_statistics_are_pytorchs(network):
    pair = Pair(network)
    for mode in (True, True, False):
        pair.model.train(mode)
        grads = pair.gradients()
        assert_same_gradients(grads, {name: x.grad for name, x in pair.learning.items()})
        pair.assert_same_state()


@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        (nn.SGD, "SGD", {"lr": 0.1}),
        (nn.SGD, "SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}),
        (nn.SGD, "SGD", {"lr": 0.05, "momentum": 0.8, "nesterov": True, "max_norm": 0.3}),
        (nn.Adam, "Adam", {"lr": 0.001, "eps": 1e-6}),
        (nn.Adam, "Adam", {"betas": (0.8, 0.9), "weight_decay": 0.1, "max_norm": 0.3, "eps": 1e-6}),
        (nn.Adam, "AdamW", {"weight_decay": 0.5, "decoupled": True, "eps": 1e-6}),
    ],
)
def test_ten_steps_are_pytorchs(ours, theirs, settings):
    pair = Pair(mlp)
    optimizer = ours(pair.model, **settings)
    shared = {name: x for name, x in settings.items() if name not in ("max_norm", "decoupled")}
    twin = getattr(torch.optim, theirs)(pair.learning.values(), **shared)
    for _ in range(10):
        optimizer.step(pair.gradients())
        if optimizer.max_norm:
            norm = torch.nn.utils.clip_grad_norm_(pair.learning.values(), optimizer.max_norm)
            assert norm > optimizer.max_norm
            assert_near(optimizer.grad_norm, norm)
        twin.step()
    pair.assert_same_state()


@pytest.mark.parametrize(("kind", "settings"), [("SGD", {"momentum": 0.9}), ("Adam", {})])
def test_complex_parameters_learn_and_resume_as_in_pytorch(kind, settings, tmp_path):
    rng, settings = np.random.default_rng(0), {"lr": 0.1, "weight_decay": 0.1, **settings}

    def draw():
        matrix, scalar = (rng.normal(size=x) + 1j * rng.normal(size=x) for x in ((2, 3), ()))
        return {"poles": matrix.astype("c8").T, "gain": np.array(scalar), "bias": rng.random(2)}

    params = draw()
    twins = {name: torch.tensor(x, requires_grad=True) for name, x in params.items()}
    optimizer = getattr(nn, kind)(params, max_norm=1, **settings)
    twin = getattr(torch.optim, kind)(twins.values(), **settings)
    for _ in range(3):
        grads = draw()
        optimizer.step(grads | {"gain": grads["gain"][()]})
        for name, x in twins.items():
            x.grad = torch.tensor(grads[name])
        assert_near(optimizer.grad_norm, torch.nn.utils.clip_grad_norm_(twins.values(), 1))
        twin.step()
        nn.save_checkpoint(tmp_path / "saved", params, optimizer)
        optimizer = getattr(nn, kind)(params, lr=0)
        nn.load_checkpoint(tmp_path / "saved", params, optimizer)
    for name, x in params.items():
        assert_near(x, twins[name], name)


@pytest.mark.filterwarnings("ignore")
def test_an_onnx_model_is_differentiated_by_all_its_weights_or_some(tmp_path):
    pytest.importorskip("onnx")
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.BatchNorm2d(8), torch.nn.ReLU6()
    layers += torch.nn.MaxPool2d(2), torch.nn.Flatten(), torch.nn.LayerNorm(128), torch.nn.GELU()
    twin = torch.nn.Sequential(*layers, torch.nn.Linear(128, 10)).eval()
    for tensor in (*twin[1].parameters(), *twin[5].parameters(), twin[1].running_var):
        torch.nn.init.uniform_(tensor, 0.5, 1.5)
    x, labels = torch.randn(4, 3, 8, 8), torch.arange(4)
    options = {"dynamo": False, "opset_version": 13, "do_constant_folding": False}
    torch.onnx.export(twin, (x,), tmp_path / "m.onnx", input_names=["pixels"], **options)
    F.cross_entropy(twin(x), labels).backward()
    expected = {f"weights.{name}": p.grad for name, p in twin.named_parameters()}
    expected["weights.0.weight/transposed"] = expected.pop("weights.0.weight").permute(2, 3, 1, 0)

    def gradients(model):
        step = nn.value_and_grad(model, lambda x, y: ops.cross_entropy(model(x), y))
        return step(x, labels)[1]

    graph = rt.load(tmp_path / "m.onnx")
    assert_same_gradients(gradients(nn.Imported(graph)), expected)
    some = nn.Imported(graph, weights=lambda name: name.endswith("bias"))
    assert_same_gradients(gradients(some), {k: x for k, x in expected.items() if "bias" in k})
    assert_near(rt.Predictor(rt.trace(some, x)).run({"pixels": x})["output"], twin(x))
