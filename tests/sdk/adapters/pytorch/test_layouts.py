"""`strided` and `aligned` under PyTorch. `facts` is the kernel's address, and then its strides."""

import pytest

import oarlock as ol

torch = pytest.importorskip("torch")


def facts_of(x):
    return [x.data_ptr(), *x.stride()]


def cache():
    return torch.arange(4 * 2 * 3 * 8.0).reshape(4, 2, 3, 8).clone()


VIEWS = {
    "rows": lambda x: x[:, 1],
    "rows_16": lambda x: x[::2, 0, :, 4:7],
    "all": lambda x: x[:, 1].mT,
    "all_16": lambda x: x[0, 0, 1:, ::3],
}


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


@pytest.mark.parametrize("layout", VIEWS)
@pytest.mark.parametrize("grad", [False, True])
def test_a_view_that_fits_is_read_where_it_is(layouts, layout, grad):
    x = VIEWS[layout](cache().requires_grad_(grad))
    y, facts = ol.to_torch(getattr(layouts, f"read_{layout}"))(x)
    assert facts.tolist() == facts_of(x)
    assert y.is_contiguous() and torch.equal(y, x)


def test_an_expanded_tensor_keeps_its_stride_of_zero(layouts):
    x = torch.arange(5.0).expand(3, 5)
    assert ol.to_torch(layouts.read_rows)(x)[1].tolist() == [x.data_ptr(), 0, 1]


@pytest.mark.parametrize("layout", VIEWS)
def test_a_mut_view_is_changed_where_it_is(layouts, layout):
    whole, expected = cache(), cache()
    x, version = VIEWS[layout](whole), whole._version
    assert ol.to_torch(getattr(layouts, f"bump_{layout}"))(x).tolist() == facts_of(x)
    VIEWS[layout](expected).add_(1)
    assert torch.equal(whole, expected) and whole._version > version


@pytest.mark.parametrize("batched", [False, True])
def test_a_mut_view_that_does_not_fit_is_copied_back(layouts, batched):
    whole, expected, bump = cache(), cache(), ol.to_torch(layouts.bump_rows_16)
    facts = (torch.vmap(bump) if batched else bump)(whole[:, 0, :, 1:4])
    expected[:, 0, :, 1:4] += 1
    assert torch.equal(whole, expected)
    assert not (facts[..., 0] % 16).any() and not (facts[..., 1:-1] % 4).any()


def test_backward_reads_the_saved_view_and_an_expanded_gradient():
    seen = []

    def gradient(x, grad_y):
        seen.append(x.ctypes.data)
        return 2 * x * grad_y

    schema = "square(x: strided f32[b, m, n]) -> (y: aligned(256) f32[b, m, n])"
    square = ol.to_torch(ol.define(schema, lambda x: x * x, grad=gradient, library="viewing"))
    whole = cache().requires_grad_()
    square(whole[:, 1]).sum().backward()
    assert seen == [whole[:, 1].data_ptr()]
    assert torch.equal(whole.grad, torch.autograd.grad(whole[:, 1].square().sum(), whole)[0])


def test_a_gradient_kernel_gets_aligned_tensors(layouts):
    x, upstream = torch.ones(9, requires_grad=True), torch.arange(9.0)[1:]
    y, _ = ol.to_torch(layouts.twice)(x[1:])
    assert torch.equal(torch.autograd.grad(y, x, upstream)[0][1:], 2 * upstream)


@pytest.mark.parametrize("dim", [0, 1])
def test_vmap_gives_each_item_its_own_memory(layouts, dim):
    whole, expected = cache(), cache()
    x = whole[:, 1]
    items = [facts_of(item) for item in x.unbind(dim)]
    y, facts = torch.vmap(ol.to_torch(layouts.read_rows_16), dim)(x)
    assert facts.tolist() == items and torch.equal(y, x.movedim(dim, 0))
    assert torch.vmap(ol.to_torch(layouts.bump_rows_16), dim)(x).tolist() == items
    expected[:, 1] += 1
    assert torch.equal(whole, expected)


def test_vmap_aligns_items_that_follow_each_other_at_odd_addresses(layouts):
    x = torch.arange(15.0).reshape(5, 3)
    y, facts = torch.vmap(ol.to_torch(layouts.read_dense_16))(x)
    assert torch.equal(y, x) and not (facts[:, 0] % 16).any()


def test_vmap_copies_a_mut_tensor_only_if_it_shares_elements_with_another(layouts):
    store, whole = torch.vmap(ol.to_torch(layouts.store)), cache()
    k, v = whole.unbind(1)
    at = store(k, v, torch.ones(k.shape))
    assert at[:, :2].tolist() == [[a.data_ptr(), b.data_ptr()] for a, b in zip(k, v, strict=True)]

    whole = cache()
    store(whole[:, 0], whole[:, 1], whole[:, 0])
    assert torch.equal(whole, torch.stack([cache()[:, 0].flip(1, 2), -cache()[:, 0]], 1))


@pytest.mark.parametrize("name", ["read_rows_16", "bump_rows", "bump_all"])
def test_opcheck_passes_on_a_view(layouts, name):
    """Its runs are compared, so the op must not return an address."""
    op = getattr(layouts, name)

    def without_facts(x):
        results = op(x)
        return results[0] if isinstance(results, tuple) else x.sum()

    head, _, _ = op.schema.partition(" ->")
    shape = "..." if name.startswith("read") else ""
    plain = ol.define(f"{name}{head} -> (y: T[{shape}])", without_facts, library="viewing_quietly")
    torch.library.opcheck(ol.to_torch(plain), (cache()[:, 1],))


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_code_reads_and_writes_views(layouts, backend, dynamic):
    read, put_row = ol.to_torch(layouts.read_rows), ol.to_torch(layouts.put_row)

    def step(kv, row):
        return put_row(kv[:, 1], row, 2), read(kv[:, 0])[1]

    kv, row = torch.zeros(4, 2, 8), torch.arange(8.0)
    at, facts = torch.compile(step, fullgraph=True, dynamic=dynamic, backend=backend)(kv, row)
    assert torch.equal(kv[2, 1], row.flip(0)) and kv.sum() == row.sum()
    assert facts.tolist()[1:] == [16, 1]
    if backend == "inductor":  # The other leaves functionalisation's copies in the graph.
        assert (at.item(), facts[0].item()) == (kv[:, 1].data_ptr(), kv.data_ptr())
