"""Unsigned integers, 8-bit floats and complex numbers, from a caller to a kernel and back."""

import ctypes
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oarlock as ol
from oarlock.builder import nvcc
from oarlock.op_registry import cuda, dtypes, foreign

SOURCE = Path(__file__).with_name("dtypes.cc")
NAMES = ["u16", "u32", "u64", "f8e4m3", "f8e5m2", "c64", "c128"]


@pytest.fixture(scope="module")
def lib():
    return ol.load(SOURCE, flags=["-O1", "-Wall", "-Wextra", "-Werror"])


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def example(name):
    """An array and its square, which every dtype holds exactly."""
    x = np.array([[1, 2, 4], [0, 8, 2]]) + (1j if name in dtypes.COMPLEX else 0)
    return x.astype(dtypes.to_numpy(name)), (x * x).astype(dtypes.to_numpy(name))


@pytest.mark.parametrize("name", NAMES)
def test_numpy_arrays_pass_in_any_layout(lib, name):
    x, expected = example(name)
    assert lib.address(x) == x.ctypes.data
    assert_array_equal(lib.square(x), expected, strict=True)
    assert_array_equal(lib.square(x.T), expected.T, strict=True)
    assert lib.square(x[0, 1]) == expected[0, 1]
    if x.itemsize > 1:
        assert_array_equal(lib.square(x.astype(x.dtype.newbyteorder())), expected, strict=True)


@pytest.mark.parametrize("name", dtypes.COMPLEX)
def test_a_complex_element_is_aligned_to_its_whole_size(lib, name):
    x, expected = example(name)
    moved = np.zeros(2 * x.size + 1, x.real.dtype)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    assert moved.flags.aligned and moved.ctypes.data % x.itemsize
    assert lib.address(moved) % x.itemsize == 0
    lib.square(moved, out=moved)
    assert_array_equal(moved, expected)


@pytest.mark.parametrize("name", NAMES)
def test_torch_tensors_pass_uncopied(lib, torch, name):
    x, expected = example(name)
    dtype = getattr(torch, x.dtype.name)
    tensor = torch.from_numpy(x.view(np.uint8)).view(dtype)
    assert lib.address(tensor).item() == tensor.data_ptr()
    for _ in range(2):  # A repeated call takes a shorter way.
        y = lib.square(tensor)
        assert y.dtype == dtype
        assert y.view(torch.uint8).numpy().tobytes() == expected.tobytes()
    assert lib.zeros(dtype).dtype == x.dtype


@pytest.mark.parametrize("name", NAMES)
def test_jax_arrays_pass(lib, name):
    jax = pytest.importorskip("jax")
    x, expected = example(name)
    with jax.enable_x64(True):
        array = jax.numpy.asarray(x)
    y = lib.square(array)
    assert isinstance(y, jax.Array)
    assert_array_equal(np.asarray(y), expected, strict=True)
    assert lib.zeros(getattr(jax.numpy, x.dtype.name)).dtype == x.dtype


@pytest.mark.parametrize("name", NAMES)
def test_paddle_tensors_pass(lib, name):
    paddle = pytest.importorskip("paddle")
    x, expected = example(name)
    tensor = foreign.convert(x, paddle.zeros([1]))
    y = lib.square(tensor)
    assert type(y) is paddle.Tensor and y.dtype == tensor.dtype
    out = np.empty_like(x)
    assert_array_equal(lib.square(tensor, out=out), expected)
    assert lib.zeros(y.dtype).dtype == x.dtype
    for shape in [(), (0,), (2, 3)]:  # As an output on a card is allocated.
        assert foreign.empty(y, shape, x.dtype, 0).dtype == y.dtype


def test_a_lazily_conjugated_torch_tensor_is_never_read_with_the_wrong_sign(lib, torch):
    z = torch.tensor([1 + 2j, 3j])
    for call in (lib.square, lib.turn, lambda out: lib.square(z, out=out)):
        for lazy, remedy in [(z.conj(), "resolve_conj"), (torch._neg_view(z), "resolve_neg")]:
            call(z.clone())
            with pytest.raises(TypeError, match=remedy):
                call(lazy)
    assert z.tolist() == [1 + 2j, 3j]
    assert lib.square(z.conj().resolve_conj()).tolist() == [-3 - 4j, -9]


def test_a_dtype_attribute_goes_by_either_name(lib):
    assert lib.zeros().dtype == ml_dtypes.float8_e4m3fn
    for name in NAMES:
        dtype = dtypes.to_numpy(name)
        assert {lib.zeros(to).dtype for to in (name, dtype, dtype.name, dtype.type)} == {dtype}
    with pytest.raises(TypeError, match="to is 'float8_e4m3', expected one of"):
        lib.zeros("float8_e4m3")


def test_a_wide_output_holds_every_value_of_its_input(lib):
    assert lib.total(np.uint32([2**32 - 1, 1])).tolist() == 2**32
    assert lib.total(np.uint64([2**63, 1])).tolist() == 2**63 + 1
    assert lib.total(np.complex64([1j, 2])).tolist() == 2 + 1j
    assert [dtypes.widened(name) for name in ("u32", "u64", "c64")] == ["i64", "u64", "c64"]


@pytest.mark.parametrize("name", ["float8_e4m3", "float8_e4m3fnuz", "int4", "clongdouble"])
def test_another_numpy_dtype_is_refused_by_name(lib, name):
    x = np.zeros(2, name)
    with pytest.raises(TypeError, match=f"address: x has dtype {x.dtype.name}, expected"):
        lib.address(x)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "name", ["float8_e4m3fnuz", "float8_e8m0fnu", "complex32", "float4_e2m1fn_x2", "uint4", "int4"]
)
def test_another_torch_dtype_is_refused_by_name(lib, torch, name):
    lib.address(torch.empty(2, dtype=torch.uint8))  # What PyTorch exports uint4 as.
    with pytest.raises(TypeError, match=rf"x has a dtype that no op takes: (torch\.)?{name}$"):
        lib.address(torch.empty(2, dtype=getattr(torch, name)))


@pytest.mark.parametrize("name", ["float8_e4m3", "float8_e5m2fnuz", "float4_e2m1fn", "int4"])
def test_another_jax_dtype_is_refused_by_name(lib, name):
    jnp = pytest.importorskip("jax.numpy")
    with pytest.raises(TypeError, match=f"x has a dtype that no op takes: {name}$"):
        lib.address(jnp.zeros(2, name))


def test_a_producer_with_vector_lanes_is_refused_by_name(lib):
    capsule = np.zeros(2, np.float32).__dlpack__()
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    # In a DLTensor, a pointer, three int32s, the code and the bits come before the lanes.
    ctypes.c_uint16.from_address(tensor + ctypes.sizeof(ctypes.c_void_p) + 14).value = 4
    with pytest.raises(TypeError, match=r"x has a dtype that no op takes: float32_x4$"):
        lib.address(SimpleNamespace(__dlpack__=lambda **_: capsule))


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_complex_may_be_included_first_and_op_h_does_not_include_it(repo, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    command = [compiler, "-std=c++17", "-pedantic-errors", f"-I{repo / 'include'}", "-xc++"]
    source = """
        #include <complex>
        #include <oarlock/op.h>
        template <class T> struct Pair { using value_type = T; T first, second; };
        using ol::detail::kDType;
        static_assert(kDType<std::complex<float>>.code == OARLOCK_CODE_COMPLEX);
        static_assert(kDType<std::complex<double>>.bits == 128);
        static_assert(!kDType<std::complex<long double>>.lanes && !kDType<Pair<float>>.lanes);
    """
    subprocess.run([*command, "-fsyntax-only", "-"], input=source, text=True, check=True)
    headers = subprocess.check_output([*command, "-M", repo / "include/oarlock/op.h"], text=True)
    assert "complex" not in [Path(word).name for word in headers.split()]


def test_a_kernel_of_the_wrong_type_is_told_the_standard_one(tmp_path):
    source = tmp_path / "wrong.cc"
    source.write_text(
        '#include <oarlock/op.h>\nvoid f(ol::In<float>) {}\nOL_OP(f, "(x: c64[n]) -> ()", f);\n'
    )
    with pytest.raises(ol.SchemaError, match="ol::In<std::complex<float>>"):
        ol.load(source)


@pytest.mark.exhaustive
@pytest.mark.skipif(not nvcc.find_nvcc(), reason="there is no nvcc")
def test_nvcc_takes_each_spelling_of_a_dtype():
    library = ol.load(
        SOURCE.with_name("dtype_spellings.cu"), cuda_archs=None if cuda.cards() else "sm_80"
    )
    assert len(library) == 7  # Loading has compared each kernel's types with its schema.
    for op in library if cuda.cards() else ():
        x, expected = example(op.schema.split()[1].partition("[")[0])
        assert_array_equal(op(x[0]), expected[0])
