"""The built-ins' CUDA forms, in the simulator and on a card. The CPU's forms are held to their
references elsewhere, so here they stand for the truth at the sizes where a kernel changes course.
"""

import itertools
import re

import numpy as np
import pytest

import oarlock as ol
from oarlock.builtin_ops import catalog, families
from oarlock.op_registry import introspection

FAMILIES = sorted(path.stem for path in catalog.FOLDER.glob("*.cu"))
ACTIVATION_OPS = [x.name for x in catalog.entries().values() if x.family == "activation"]


@pytest.fixture(params=["cudasim", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    return request.param


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def whole(*shape, dtype=np.float32):
    """Sums of their products are exact, so that one term lost or taken twice shows."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def shifted(x):
    """A copy that is aligned to its element, but not to a pack."""
    moved = np.empty(x.size + 1, x.dtype)[1:].reshape(x.shape)
    moved[...] = x
    return moved


def assert_agrees(op, label, *arguments, knobs=None, tolerance=0, **attributes):
    expected = op(*arguments, **attributes)
    got = op.using(label, **knobs or {})(*arguments, **attributes)
    shapes = [x.shape for x in arguments if isinstance(x, np.ndarray)]
    note = f"{op.__name__} {shapes} {attributes} {knobs}"
    np.testing.assert_allclose(got, expected, tolerance, tolerance, err_msg=note, strict=True)


def test_long_sums_keep_their_digits(target):
    def assert_sum_is(expected, op, *arguments):
        got = op.using(f"default@{target}")(*arguments)
        np.testing.assert_allclose(got, expected, 6e-6, err_msg=op.__name__)

    n = 20_000
    tenths, ones = np.full((n, 1), 0.1, np.float32), np.ones((n, 1), np.float32)
    assert_sum_is(n / 10, ol.ops.matmul, tenths.T, ones)
    assert_sum_is(n / 10, ol.ops.conv, tenths[None], ones[..., None])
    assert_sum_is(0.1, ol.ops.attention, ones[:1], ones, tenths)
    tenths[0] = np.inf
    assert_sum_is(np.inf, ol.ops.matmul, tenths.T, ones)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_catalog_reads_from_the_text_which_ops_have_a_cuda_form(family):
    for op in families.open_family(family):
        assert bool(introspection.variants_of(op, "cudasim")) == (
            op.__name__ in catalog.cuda_forms()
        )


def test_the_docs_list_the_ops_that_have_a_cuda_form(repo):
    page = (repo / "docs/builtins.md").read_text(encoding="utf-8")
    cells = re.findall(
        r"^\| (`.*?) \|", page.split("## On CUDA")[1].split("\n## ")[0], re.MULTILINE
    )
    assert set(re.findall(r"\w+", " ".join(cells))) | {*ACTIVATION_OPS} == catalog.cuda_forms()


@pytest.mark.parametrize("name", ["softmax", "matmul"])
def test_the_shared_row_and_tile_code_passes_a_brief_check_for_races(name):
    report = ol.check(getattr(ol.ops, name), budget=1, devices="cudasim")
    assert report.passed and not report.skipped, str(report)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_passes_a_brief_check_on_the_card(family):
    report = ol.check(families.open_family(family), budget=5, devices="cuda")
    assert report.passed and not report.skipped, str(report)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", sorted(catalog.cuda_forms()))
def test_an_op_passes_the_full_check_in_the_simulator(name):
    report = ol.check(getattr(ol.ops, name), devices="cudasim")
    assert report.passed and not report.skipped, str(report)


def examples():
    """Arguments for the ops that no other test here calls."""
    x, image = normal(3, 5, 12), normal(2, 9, 8, 5)
    unary = "abs negative reciprocal sqrt floor ceil exp log tanh erf"
    for name in [*unary.split(), *ACTIVATION_OPS]:
        yield from [(name, normal(35)), (name, shifted(x))]
    for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum", "power"):
        yield from [(name, x, normal(5, 1)), (name, normal(7), normal(4, 1))]
    yield "multiply", np.int64([2**62, -3]), np.int64([[4], [5]])
    yield "clip", x, np.float32(-0.5), None
    for to in ("float16", "float64", "int8", "uint8", "int64", "bool"):
        yield from [("cast", x * 200, to), ("cast", whole(9, dtype=np.int32) * 99, to)]
    yield "batch_norm", x, *abs(normal(4, 5)), 1e-5, 1
    for name in ("mean", "max", "min"):
        yield from [(name, x, [0, 2]), (name, x, [1])]
    yield "max_pool", image, [3, 2], [2], [1], [1, 2], "none", True
    yield "average_pool", image, [3, 2], [2], [1, 0, 0, 2], [1], "none", True, True, "paddle"
    yield "average_pool", image, [3, 2], [2], [1], [1, 2], "none", True, True
    yield from [(name, image, [4, 3]) for name in ("adaptive_max_pool", "adaptive_average_pool")]
    yield from [("transpose", normal(2, 35, 41), [0, 2, 1]), ("transpose", x, [1, 0, 2])]
    yield "gather", x, np.int64([[4, -5], [0, 2]]), 1
    yield "slice", x, [-1, 4], [-9, 12], [0, 2], [-2, 1]
    yield "concat", [x, x[:, :0], x[:, :2]], 1
    yield "split", x, None, 2, 3
    yield "broadcast_to", x[:, :1], [2, 3, 4, 12]
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield "pad", x, [1, -1, 0, 7, 2, 1], mode, np.float32(3)
    q, k, v = normal(2, 37, 40), normal(70, 40), normal(2, 70, 133)
    yield from [
        ("attention", q, k, v, normal(37, 70) > 0, True),
        ("attention", q, k, v, normal(70)),
    ]
    yield "self_attention", normal(2, 35, 18), normal(2, 1, 1, 35), 3


@pytest.mark.parametrize("name", catalog.activations())
def test_a_product_applies_each_activation_as_the_cpu_does(name, target):
    edges = [np.nan, np.inf, -np.inf, 0, -0.0, 1e30, -1e30, 100, -100, 2.5, -2.5, 3, -3, 6]
    a = np.float32([*edges, *normal(50) * 3])[:, None]
    arguments = a, np.ones((1, 7), np.float32), None, None, False, False, name
    assert_agrees(ol.ops.matmul, f"default@{target}", *arguments, tolerance=1e-5)


def test_each_op_gives_what_the_cpu_gives(target):
    for name, *arguments in examples():
        assert_agrees(getattr(ol.ops, name), f"default@{target}", *arguments, tolerance=1e-5)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "layer_norm", "rms_norm"])
def test_rows_of_every_width_at_which_a_row_is_shared_out_differently(name, target):
    op, label = getattr(ol.ops, name), f"default@{target}"
    widths = [1, 4, 17, 384, 512, 513, 516, 1024, 1028, 1541, 16384, 16385, 16388, 32768, 32772]
    for n in widths:
        x = normal(11 if n < 2000 else 1, n)
        rest = {"layer_norm": [*normal(2, n)], "rms_norm": [normal(n)]}.get(name, [])
        assert_agrees(op, label, x, *rest, tolerance=1e-5)
        if n in (384, 1028):
            assert_agrees(op, label, shifted(x), tolerance=1e-5)
            assert_agrees(op, label, x, *map(shifted, rest), tolerance=1e-5)
            assert_agrees(op, label, x.astype(np.float64), tolerance=1e-13)


@pytest.mark.parametrize("n", [40, 40_000])
def test_softmax_bears_masked_spans_and_layer_norm_a_mean_far_from_zero(n, target):
    x = normal(2, n)
    x[0, : n // 2 + 3] = x[1] = -np.inf
    assert_agrees(ol.ops.softmax, f"default@{target}", x, tolerance=1e-6)
    x = normal(1, n) + np.float32(1e5)
    expected = (x - x.mean(dtype=np.float64)) / x.std(dtype=np.float64)
    got = ol.ops.layer_norm.using(f"default@{target}")(x, eps=0)
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("tile", [32, 64, 128])
def test_products_around_the_edges_of_tiles_slabs_and_quads(tile, target):
    sizes = [(tile + 4, tile + 8, 72), (tile + 1, 7, 33), (3, tile - 2, 1), (4, 4, 0)]
    for (m, n, k), transpose_a, transpose_b in itertools.product(sizes, *[(False, True)] * 2):
        a, b = (
            whole(2, *((k, m) if transpose_a else (m, k))),
            whole(*((n, k) if transpose_b else (k, n))),
        )
        assert_agrees(
            ol.ops.matmul,
            f"default@{target}",
            a,
            b,
            whole(n),
            whole(2, m, n),
            transpose_a,
            transpose_b,
            "relu",
            knobs={"tile": tile},
        )


@pytest.mark.gpu
def test_cublas_gives_the_same_products():
    if "cublas@cuda" not in [v.label for v in introspection.variants_of(ol.ops.matmul, "cuda")]:
        pytest.skip("the toolkit has no cuBLAS")
    for left, right, transpose_a, transpose_b in itertools.product(
        [(), (3,), (2, 1)], [(), (3,)], *[(False, True)] * 2
    ):
        a, b = (
            whole(*left, *(9, 5)[:: 1 if transpose_a else -1]),
            whole(*right, *(7, 9)[:: 1 if transpose_b else -1]),
        )
        assert_agrees(
            ol.ops.matmul, "cublas@cuda", a, b, whole(7), None, transpose_a, transpose_b, "relu"
        )


@pytest.mark.parametrize("tile", [32, 64, 128])
def test_convolutions_by_quads_and_by_single_channels(tile, target):
    window = {"strides": [2, 1], "pads": [1, 0, 2, 1], "dilations": [1, 2], "scale": 2, "shift": -1}
    for inputs, outputs, groups in [(8, 36, 1), (3, 5, 1), (4, 8, 2), (2, 3, 3)]:
        x, weight = whole(2, 12, 13, inputs * groups), whole(3, 2, inputs, outputs * groups)
        assert_agrees(
            ol.ops.conv,
            f"default@{target}",
            x,
            weight,
            whole(outputs * groups),
            groups=groups,
            knobs={"tile": tile},
            **window,
        )


def test_a_long_reduction_goes_in_parts(target):
    for shape, axes in [((3, 40_001), [1]), ((1500, 35), [0]), ((7, 5, 3001), [0, 2])]:
        assert_agrees(ol.ops.sum, f"default@{target}", whole(*shape), axes)


def test_an_index_out_of_range_is_refused_as_on_the_cpu(target):
    gather = ol.ops.gather.using(f"default@{target}")
    with pytest.raises(
        ol.KernelError, match="index -4 is out of range for axis 0, which has size 3"
    ):
        gather(whole(3, 2), np.int32([*[2, -3] * 300, -4, 3]))


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    x = np.zeros((2**16 + 1, 2**15), np.int8)
    x[-1, -2:] = 5, 7
    y = ol.ops.transpose.using("default@cuda")(x)
    assert y[-2:, -1].tolist() == [5, 7] and np.count_nonzero(y) == 2
