"""`cast` between every pair of dtypes, on the CPU and in its CUDA form."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oarlock as ol
from oarlock.builtin_ops import cast_ref
from oarlock.op_registry import dtypes

DTYPES = [dtypes.to_numpy(name) for name in dtypes.INFO]
WHOLE = [0, 1, 17, 19, 464, 465, 61439, 61440, *(2**n - i for n in (7, 8, 15, 16) for i in (0, 1))]
WHOLE += [2**n - i for n in (31, 32, 63) for i in (0, 1)]
REALS = [*WHOLE, 0.5, 2.75, 2.0**64, 1e-3, 1e-7, 1e30, 1e300, np.inf, np.nan]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["cpu", "cudasim", pytest.param("cuda", marks=pytest.mark.gpu)])
def cast(request):
    return ol.ops.cast if request.param == "cpu" else ol.ops.cast.using(f"default@{request.param}")


def edges(dtype):
    x = np.array(WHOLE, np.uint64) if dtype.kind in "iub" else np.array(REALS)
    x = np.concatenate([x, -x]).astype(dtype)
    if dtype.kind == "c":
        x.imag = np.roll(x.real, 1)
    return x


def assert_same(got, expected, note=""):
    assert got.dtype == expected.dtype
    if got.dtype.kind not in "iub":
        wide = np.complex128 if got.dtype.kind == "c" else np.float64
        got, expected = (x.astype(wide).view(np.float64) for x in (got, expected))
        assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]), note)
    assert_array_equal(got, expected, note)


def test_every_dtype_casts_to_every_other(cast):
    for source, target in itertools.product(DTYPES, repeat=2):
        x = np.resize(edges(source), 2100 if cast is ol.ops.cast else 70)
        assert_same(cast(x, target), cast_ref.cast(x, target), f"{source} to {target}")


@pytest.mark.parametrize(
    ("x", "to", "expected"),
    [
        (np.float32([np.nan, 1e10, -1e10, -1.9, 1.9]), "i8", [0, 127, -128, -1, 1]),
        (np.float32([np.nan, 1e30, -1.9, 2.0**63]), "u64", [0, 2**64 - 1, 0, 2**63]),
        (np.int8([-1]), "u32", [2**32 - 1]),
        (np.float32([465, -np.inf]), "f8e4m3", [448, -448]),
        (np.float32([61439, -61440]), "f8e5m2", [57344, -np.inf]),
        (np.complex64([1.5 + 2j, 3j]), "f16", [1.5, 0]),
        (np.complex128([0, 3j, 1]), "bool", [False, True, True]),
        # Each of these would come out lower if it were rounded to a wider float first.
        (np.float64([1.0625 + 2**-40]), "f8e4m3", [1.125]),
        (np.uint64([2**63 + 2**55 + 1]), "bf16", [2**63 + 2**56]),
        (np.uint64([2**63 + 2**39 + 1]), "c64", [2**63 + 2**40]),
    ],
)
def test_values_that_do_not_fit_become_what_the_docs_say(cast, x, to, expected):
    assert cast(x, to).tolist() == expected


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_pytorch_gives_the_same_8_bit_floats(name):
    torch = pytest.importorskip("torch")
    # The upper half of a float takes every value, and the lower one is nothing, least or most.
    bits = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | np.uint32([0, 1, 0xFFFF])
    x = torch.from_numpy(bits.view(np.float32))
    expected = x.to(getattr(torch, name))
    assert_same(ol.ops.cast(x, name).float().numpy(), expected.float().numpy())
    assert_same(ol.ops.cast(expected, "f32").numpy(), expected.float().numpy())
