"""Ops on meshes of four CPU devices, against the same maths in jax.numpy."""

from types import SimpleNamespace

import numpy as np
import pytest

import oarlock as ol

jax = pytest.importorskip("jax")
jax.config.update("jax_num_cpu_devices", 4)  # While tests are collected, JAX has not yet started.
jnp, P = jax.numpy, jax.sharding.PartitionSpec

X, W = np.random.default_rng(0).standard_normal((4, 2, 6)), np.linspace(1, 2, 6)
PLAIN = SimpleNamespace(
    rms_norm=lambda x, w: x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w,
    product=jnp.multiply,
    shifted=lambda x, bias: x * x + bias,
    softmax=jax.nn.softmax,
    largest=lambda x: (x.max(1), x.argmax(1).astype("int32")),
    halves=lambda x: [x[: len(x) // 2] * 2, x[len(x) // 2 :]],
    join=jnp.concatenate,
    centre=lambda x, count: (x - x.mean(), count + 1),
    cube=lambda x: x**3,
    exponential=jnp.exp,
    pick=lambda table, rows: table[rows],
)


def _pick_grad(rows, grad_y, shape_table):
    grad = np.zeros(shape_table)
    np.add.at(grad, rows, grad_y)
    return grad


@pytest.fixture(scope="module")
def agree(ops):
    """Checks that `run(ops)` gives the values and the types of `run(PLAIN)`."""
    schema = "pick(table: T[n], rows: i32[m]) -> (y: T[m])"
    found = vars(ops) | {"pick": ol.define(schema, np.take, grad=_pick_grad, library="sharded")}
    ours = SimpleNamespace(**{name: ol.to_jax(found[name]) for name in vars(PLAIN)})

    def check(run):
        results = (jax.tree.leaves(run(each)) for each in (ours, PLAIN))
        for got, wanted in zip(*results, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=1e-9, strict=True)
            assert str(jax.typeof(got)) == str(jax.typeof(wanted))

    return check


@pytest.fixture(autouse=True)
def _x64():
    with jax.enable_x64(True):
        yield


def mesh_of(kind):
    kinds = (getattr(jax.sharding.AxisType, kind),) * 2
    return jax.make_mesh((2, 2), ("a", "b"), kinds, devices=jax.devices("cpu"))


def with_gradients(function):
    def loss(x, w):
        y = function(x, w)
        return jnp.sin(y).sum(), y

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))


# Of a device's share of X, and all of W.
LAYERS = {
    "native": lambda f, x, w: f.rms_norm(x, w),
    "saved output": lambda f, x, w: f.softmax(f.shifted(x, w)),
    "the weight alone": lambda f, x, w: x * f.cube(w),
    "integer output": lambda f, x, w: x * f.largest((x * w)[:, 0])[0][:, None, None],
    "integer input": lambda f, x, w: x * f.pick(w, x.argmax(-1)[:, 0].astype("int32")).sum(),
    "unused output": lambda f, x, w: x * f.halves(f.join([w, x.ravel()]))[1].sum(),
    "mut": lambda f, x, w: f.centre(x * w, jnp.float32(0))[0],
    "vmap": lambda f, x, w: jax.vmap(f.rms_norm, (0, None))(x, w),
    "scan": lambda f, x, w: jax.lax.scan(lambda x, _: (f.rms_norm(x, w), None), x, length=2)[0],
    "second derivative": lambda f, x, w: jax.grad(lambda x: f.exponential(f.cube(x / 3) * w).sum())(
        x
    ),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_a_weight_gets_every_devices_gradient(agree, layer):
    specs = {"mesh": mesh_of("Auto"), "in_specs": (P("a", "b"), P()), "out_specs": P("a", "b")}
    agree(lambda f: with_gradients(jax.shard_map(lambda *xs: layer(f, *xs), **specs))(X, W))


@pytest.mark.parametrize(
    ("kind", "options"),
    [("Auto", {}), ("Auto", {"check_vma": False}), ("Explicit", {})],
    ids=["auto", "unchecked", "explicit"],
)
@pytest.mark.parametrize("manual", [{"a", "b"}, {"a"}], ids=["manual", "partly manual"])
def test_inputs_may_vary_along_different_axes(agree, kind, options, manual):
    across = "b" if "b" in manual else None
    specs = {"in_specs": (P("a"), P(across)), "out_specs": P("a", None, across)}
    with jax.set_mesh(mesh_of(kind)):
        x, w = jax.device_put(X[..., :1], P("a")), jax.device_put(W, P("b"))
        mapped = jax.shard_map(axis_names=manual, **specs, **options)
        agree(lambda f: with_gradients(mapped(f.product))(x, w))


def test_a_gradient_may_be_taken_inside_shard_map(agree):
    def run(f):
        loss = jax.grad(lambda w, x: jax.lax.pmean(jnp.sin(f.rms_norm(x * w, w)).sum(), "a"))
        mapped = jax.shard_map(loss, mesh=mesh_of("Auto"), in_specs=(P(), P("a")), out_specs=P())
        return mapped(W, X), jax.jit(mapped)(W, X)

    agree(run)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("name", ["native", "saved output", "vmap", "scan", "second derivative"])
def test_sharded_arrays_keep_their_sharding(agree, kind, name):
    with jax.set_mesh(mesh_of(kind)):
        x, w = jax.device_put(X, P("a", None, "b")), jax.device_put(W, P("b"))
        agree(lambda f: with_gradients(lambda *xs: LAYERS[name](f, *xs))(x, w))


def test_pmap_and_a_vmap_around_shard_map(agree):
    def run(f):
        loss = jax.grad(lambda w, x: jax.lax.psum(jnp.sin(f.rms_norm(x, w)).sum(), "i"))
        specs = {"in_specs": (P("a"), P()), "out_specs": P("a")}
        mapped = jax.shard_map(f.rms_norm, mesh=mesh_of("Auto"), **specs)
        return (
            jax.pmap(loss, "i", in_axes=(None, 0))(W, X),
            with_gradients(jax.vmap(mapped, (1, None)))(X, W),
        )

    agree(run)


@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="the same maths in jax.numpy fails here")
def test_a_vmap_along_a_mesh_axis(agree):
    def run(f):
        specs = {"in_specs": (P("a"), P()), "out_specs": P("a")}
        mapped = jax.shard_map(f.rms_norm, mesh=mesh_of("Auto"), **specs)
        return (
            jax.jit(jax.vmap(mapped, (1, None), spmd_axis_name="b"))(X, W),
            with_gradients(jax.vmap(mapped, (1, 0), spmd_axis_name="b"))(X, np.stack([W, -W])),
        )

    agree(run)


def test_an_explicit_mesh_need_not_be_the_current_one(agree):
    x = jax.device_put(X, jax.NamedSharding(mesh_of("Explicit"), P(("a", "b"))))
    agree(lambda f: (f.rms_norm(x, W), with_gradients(f.rms_norm)(x, W)))


def test_a_partial_sum_is_refused(ops):
    def local(x):
        return ol.to_jax(ops.cube)(jax.lax.pcast(x, "a", to="unreduced"))

    with jax.set_mesh(mesh_of("Explicit")), pytest.raises(TypeError, match="x is a partial sum"):
        jax.jit(jax.shard_map(local, out_specs=P()))(jax.device_put(X, P("a")))
