import pickle
import re
import subprocess
import sys

import numpy as np
import pytest

import oarlock as ol
from oarlock.builder import compiler_command
from oarlock.op_registry import dtypes

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(autouse=True)
def _x64():
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        yield


def function_of(case):
    op = ol.to_jax(case.op)
    return lambda *arrays: op(*case.given(arrays))


def loss_of(case):
    function, weights = function_of(case), case.weights()
    return lambda *arrays: (case.flatten(function(*arrays))[0] * weights).sum()


def test_a_call_gives_what_the_direct_one_does(case):
    for function in (function_of(case), jax.jit(function_of(case))):
        case.assert_gives(map(np.asarray, case.flatten(function(*case.arrays()))))


def test_grad_matches_differences(differentiable):
    arrays = differentiable.arrays()
    grad = jax.grad(loss_of(differentiable), tuple(range(len(arrays))))
    differentiable.assert_gradients(grad(*arrays))
    differentiable.assert_gradients(jax.jit(grad)(*arrays))


def test_vmap_equals_a_loop_whichever_inputs_it_batches(case):
    for axes, stacked, expected in case.batches(20):
        found = jax.jit(jax.vmap(function_of(case), axes))(*stacked)
        case.assert_gives(map(np.asarray, case.flatten(found)), expected)


def test_vmap_and_grad_compose_and_nest(ops):
    def peer(x, weight):
        return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight

    @jax.jit
    def results(x, weights):
        found = []
        for norm in (ol.to_jax(ops.rms_norm), peer):
            loss = lambda *args, norm=norm: jnp.sin(norm(*args)).sum()  # noqa: E731
            pairs = jax.vmap(jax.vmap(loss, (0, None)), (None, 0))
            by_row = jax.vmap(jax.grad(loss, (0, 1)), (0, None))(x, weights[0])
            found.append([*by_row, *jax.grad(lambda *a, f=pairs: f(*a).sum(), (0, 1))(x, weights)])
        return found

    random = np.random.default_rng(0).standard_normal
    for ours, theirs in zip(*results(random((5, 4)), random((3, 4))), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12, strict=True)


def test_it_is_one_custom_call_that_never_enters_python(ops):
    x = jnp.ones((3, 4))
    fast = jax.jit(jax.vmap(ol.to_jax(ops.rms_norm)))
    text = fast.lower(x, x).as_text()
    assert re.findall(r"custom_call @(\w+)", text) == ["oarlock_call_1"]
    assert re.search(r'op = "rms_norm\.rms_norm_[0-9a-f]{12}', text)
    assert "while" not in text


def test_dense_arrays_are_not_copied(ops):
    x = jnp.ones(100)
    assert ol.to_jax(ops.address)(x) == x.unsafe_buffer_pointer()


def test_mut_inputs_come_back_as_new_arrays(ops):
    add, y = ol.to_jax(ops.add_reversed), jnp.array([1, 2, 4], jnp.float32)
    assert add(y, y).tolist() == jax.jit(lambda y: add(y + 1, y + 1) - 2)(y).tolist() == [5, 4, 5]
    assert jax.vmap(add, (None, 0))(y, jnp.stack([y, -y])).tolist() == [[5, 4, 5], [-3, 0, 3]]
    assert y.tolist() == [1, 2, 4]
    centre = ol.to_jax(ops.centre)
    assert centre(y, np.float32(3))[1] == 4
    np.testing.assert_allclose(
        jax.grad(lambda x: centre(x, np.float32(0))[0][0])(y[:2]), [0.5, -0.5]
    )
    with pytest.raises(NotImplementedError, match="no gradient through a mut input"):
        jax.grad(lambda x: centre(x, np.float32(0))[1])(y)


def test_second_derivatives(ops):
    cube, x = ol.to_jax(ops.cube), jnp.array([1.0, 2.0])
    assert jax.jacrev(jax.grad(lambda x: cube(x).sum()))(x).tolist() == [[6, 0], [0, 12]]
    np.testing.assert_allclose(jax.grad(jax.grad(ol.to_jax(ops.exponential)))(x[0]), np.e)
    with pytest.raises(NotImplementedError, match="shifted_grad has no gradient"):
        jax.jacrev(jax.grad(lambda x: ol.to_jax(ops.shifted)(x).sum()))(x)


def test_a_view_may_have_its_own_gradient(ops):
    assert jax.grad(ol.to_jax(ops.reversal))(jnp.array(2.0)) == -1


def test_a_gradient_that_would_be_lost_is_an_error(ops):
    moments, x, gain = ol.to_jax(ops.moments), jnp.ones(2), jnp.array(2.0)
    assert jax.grad(lambda x: moments(x, gain)[0])(x).tolist() == [2, 2]
    with pytest.raises(NotImplementedError, match="doesn't take grad_squares"):
        jax.grad(lambda x: sum(moments(x, gain)))(x)
    with pytest.raises(NotImplementedError, match="yields no grad_gain"):
        jax.grad(lambda gain: moments(x, gain)[0])(gain)
    with pytest.raises(NotImplementedError, match="reverse has no gradient"):
        jax.grad(ol.to_jax(ops.reverse))(jnp.float32(1))
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(ol.to_jax(ops.cube), (x,), (x,))


def test_without_x64_nothing_is_narrowed(ops):
    x = np.ones(3, np.float32)
    with jax.enable_x64(False):
        assert ol.to_jax(ops.repeat)(x, [2]).shape == (6,)
        with pytest.raises(TypeError, match=r"x is float64.*jax_enable_x64"):
            ol.to_jax(ops.cube)(np.ones(3))
        with pytest.raises(TypeError, match=r"y is int64.*jax_enable_x64"):
            ol.to_jax(ops.which)(x)


def test_errors(ops):
    norm, x = ol.to_jax(ops.rms_norm), jnp.ones(4)
    with pytest.raises(TypeError, match="cannot express the bounded output value"):
        ol.to_jax(ops.positive)
    with pytest.raises(ValueError, match=r"weight has shape \(3,\), expected \(n,\) with n = 4"):
        jax.jit(norm)(x, x[:3])
    with pytest.raises(TypeError, match=r"eps is an attribute.*static_argnames"):
        jax.jit(norm)(x, x, eps=0.5)
    assert jax.jit(norm, static_argnames="eps")(x, x, 3.0).tolist() == [0.5] * 4
    assert norm(x, x, jnp.float32(3)).tolist() == [0.5] * 4
    with pytest.raises(TypeError, match="times is read by the shape function"):
        jax.jit(ol.to_jax(ops.repeat))(x, jnp.array([2]))
    with pytest.raises(jax.errors.JaxRuntimeError, match="fails: item 99"):
        ol.to_jax(ops.fails)("chunk").block_until_ready()


def test_handles_keep_their_code_variant_and_knobs(ops, edited):
    x = jnp.ones(3, jnp.float32)
    assert [ol.to_jax(op)(x).tolist() for op in (edited.old, edited.new)] == [[1], [2, 2]]
    handles = ops.which, ops.which.using("plain", tile=9)
    assert [ol.to_jax(op)(x).tolist() for op in handles] == [[0, 32], [1, 9]]


def test_the_kernel_runs_while_another_thread_holds_the_gil(ops):
    meet = jax.jit(lambda x: ol.to_jax(ops.rms_norm)(x @ x, x[0]))
    x = jnp.ones((512, 512), jnp.float32)
    meet(x).block_until_ready()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        y = meet(x)
        assert any(y.is_ready() for _ in range(10**8))
    finally:
        sys.setswitchinterval(interval)


def test_the_function_can_be_pickled(ops):
    cube = pickle.loads(pickle.dumps(ol.to_jax(ops.cube)))
    assert jax.jit(jax.grad(cube))(2.0) == 12


FIELDS = {
    ("Extension", "ExtensionStart"): "type next",
    ("Version", "Api_Version"): "major_version minor_version",
    ("Metadata", "Metadata"): "api_version traits",
    ("MetadataExtension", "Metadata_Extension"): "metadata",
    ("Buffer", "Buffer"): "dtype data rank dims",
    ("Buffers", "Args"): "size items=args",
    ("Buffers", "Rets"): "size items=rets",
    ("String", "ByteSpan"): "ptr len",
    ("Array", "Array"): "dtype size data",
    ("Attributes", "Attrs"): "size types attrs",
    ("ErrorCreate", "Error_Create_Args"): "message errc",
    ("Query<void*>", "Stream_Get_Args"): "ctx answer=stream",
    ("Query<int32_t>", "DeviceOrdinal_Get_Args"): "ctx answer=device_ordinal",
    ("Api", "Api"): "api_version error_create=XLA_FFI_Error_Create stream_get=XLA_FFI_Stream_Get "
    "device_ordinal_get=XLA_FFI_DeviceOrdinal_Get",
    ("CallFrame", "CallFrame"): "extension_start api ctx args rets attrs",
}
XLA_NAMES = {"bool": "PRED", "f8e4m3": "F8E4M3FN"}
CONSTANTS = {
    "kMajorVersion": "API_MAJOR",
    "kMetadataExtension": "Extension_Metadata",
    "kInvalidArgument": "Error_Code_INVALID_ARGUMENT",
    "kResourceExhausted": "Error_Code_RESOURCE_EXHAUSTED",
    "kInternal": "Error_Code_INTERNAL",
    "kArrayAttribute": "AttrType_ARRAY",
    "kStringAttribute": "AttrType_STRING",
} | {
    str(info.xla): "DataType_" + XLA_NAMES.get(name, name.upper().replace("I", "S"))
    for name, info in dtypes.INFO.items()
}


def test_our_declarations_match_jaxlibs_header(repo):
    checks = [f"{ours} == XLA_FFI_{theirs}" for ours, theirs in CONSTANTS.items()]
    for (ours, theirs), fields in FIELDS.items():
        for names in (field.split("=") for field in fields.split()):
            checks.append(
                f"offsetof({ours}, {names[0]}) == offsetof(XLA_FFI_{theirs}, {names[-1]})"
            )
    source = '#include "xla/ffi/api/c_api.h"\n#include "binding/xla_abi.h"\n'
    # The name of this struct differs between releases.
    source += "#include <type_traits>\nusing XLA_FFI_ExtensionStart = "
    source += "std::remove_pointer_t<decltype(XLA_FFI_CallFrame::extension_start)>;\n"
    source += "using namespace oarlock::xla;\n" + "".join(f"static_assert({x});\n" for x in checks)
    folders = [f"-I{jax.ffi.include_dir()}", f"-I{repo / 'op_registry'}"]
    command = [*compiler_command(), "-std=c++17", "-fsyntax-only", "-w", *folders, "-xc++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_xlas_buffers_are_aligned_and_padded_for_the_kernel(layouts):
    x = np.arange(30, dtype=np.float32).reshape(2, 5, 3)
    for transform in (jax.jit, jax.vmap):
        y, facts = transform(ol.to_jax(layouts.read_rows_4096))(x)
        np.testing.assert_array_equal(y, x)
        assert not (facts[..., 0] % 4096).any() and (facts[..., -2] == 1024).all()
        facts, bumped = transform(ol.to_jax(layouts.bump_rows_4096))(x)
        np.testing.assert_array_equal(bumped, x + 1)
        assert not (facts[..., 0] % 4096).any()


def test_unsigned_integers_8_bit_floats_and_complex_numbers_pass(layouts, rare):
    y, _ = jax.jit(jax.vmap(ol.to_jax(layouts.read_rows_16)))(rare)
    assert y.dtype == rare.dtype and np.asarray(y).tobytes() == rare.tobytes()


def test_a_dtype_that_jax_would_narrow_or_that_no_op_takes_is_named(layouts):
    read = ol.to_jax(layouts.read_dense)
    for dtype in ("uint64", "complex128", "float8_e4m3fnuz"):
        with jax.enable_x64(False), pytest.raises(TypeError, match=f"x is (of type )?{dtype}"):
            read(np.ones(2, dtype))


def test_complex_gradients_are_those_of_jax_numpy(complex_ops):
    def loss(twist, phasor, energy, a, b, angle):
        y = twist(a, b) * phasor(angle)
        return energy(y + 1j) + (y * (2 - 3j)).real.sum()

    theirs = (
        lambda a, b: a * a * b.conj(),
        lambda x: jax.numpy.exp(1j * x),
        lambda x: (x * x.conj()).real.sum(),
    )
    ours = [*map(ol.to_jax, vars(complex_ops).values())]
    a, b = np.random.default_rng(0).standard_normal((2, 6)).view(complex)
    found, expected = (jax.grad(loss, (3, 4, 5))(*f, a, b, a.imag) for f in (ours, theirs))
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-12, strict=True)
