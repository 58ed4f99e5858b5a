"""The list of dtypes and our DLPack structs, compared with the projects that define them."""

import importlib.util
import re
import subprocess
from pathlib import Path

import ml_dtypes
import pytest

from oarlock.builder import compiler_command
from oarlock.op_registry import dtypes

ROWS = [(dtypes.to_numpy(name), info) for name, info in dtypes.INFO.items()]

# Our struct and theirs, and its fields as `ours=theirs` where the names differ.
DLPACK_FIELDS = {
    ("oarlock_dtype", "DLDataType"): "code bits lanes",
    ("ours::DLTensor", "DLTensor"): "data device_type=device.device_type device_id=device.device_id"
    " rank=ndim dtype shape strides offset_bytes=byte_offset",
    ("ours::Unversioned", "DLManagedTensor"): "tensor=dl_tensor manager=manager_ctx deleter",
    ("ours::Versioned", "DLManagedTensorVersioned"): "major=version.major minor=version.minor"
    " manager=manager_ctx deleter flags tensor=dl_tensor",
    ("ours::ExchangeApi", "DLPackExchangeAPI"): "major=header.version.major"
    " minor=header.version.minor older=header.prev_api allocator=managed_tensor_allocator"
    " from_object=managed_tensor_from_py_object_no_sync"
    " to_object=managed_tensor_to_py_object_no_sync"
    " describe_object=dltensor_from_py_object_no_sync current_stream=current_work_stream",
}
DLPACK_CONSTANTS = {
    "1": "DLPACK_MAJOR_VERSION",
    "OARLOCK_DEVICE_CPU": "kDLCPU",
    "OARLOCK_DEVICE_CUDA": "kDLCUDA",
    "ours::kPinnedHost": "kDLCUDAHost",
    "ours::kManaged": "kDLCUDAManaged",
    "ours::Versioned::kReadOnly": "DLPACK_FLAG_BITMASK_READ_ONLY",
    "ours::Versioned::kCopied": "DLPACK_FLAG_BITMASK_IS_COPIED",
    "OARLOCK_CODE_E4M3FN": "kDLFloat8_e4m3fn",
    "OARLOCK_CODE_E5M2": "kDLFloat8_e5m2",
} | {
    f"OARLOCK_CODE_{x.upper()}": f"kDL{x}"
    for x in ("Int", "UInt", "Float", "Bfloat", "Complex", "Bool")
}


def assert_at_compile_time(repo, headers, checks, prelude=""):
    source = "".join(f'#include "{header}"\n' for header in headers) + prelude
    source += "".join(f"static_assert({check});\n" for check in checks)
    folders = [f"-I{repo / 'include'}", f"-I{repo / 'op_registry'}"]
    command = [*compiler_command(), "-std=c++17", "-fsyntax-only", "-w", *folders, "-xc++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def dlpack_header():
    if (package := importlib.util.find_spec("tvm_ffi")) is None:
        pytest.skip("needs dlpack.h, which comes with apache-tvm-ffi")
    return Path(package.origin).parent / "include/dlpack/dlpack.h"


def test_our_dlpack_structs_match_the_real_header(repo, dlpack_header):
    checks = [f"{ours} == {theirs}" for ours, theirs in DLPACK_CONSTANTS.items()]
    for (ours, theirs), fields in DLPACK_FIELDS.items():
        checks.append(f"sizeof({ours}) == sizeof({theirs})")
        for names in (field.split("=") for field in fields.split()):
            checks.append(f"offsetof({ours}, {names[0]}) == offsetof({theirs}, {names[-1]})")
            checks.append(f"sizeof({ours}().{names[0]}) == sizeof({theirs}().{names[-1]})")
    prelude = "namespace ours = oarlock::dlpack;\n"
    assert_at_compile_time(repo, [dlpack_header, "binding/dlpack_abi.h"], checks, prelude)


def test_the_c_api_has_a_constant_for_each_dtype(repo):
    checks = [
        f"OARLOCK_{info.numpy_name.upper()} == (kDTypes[{i}].abi.code << 8 | kDTypes[{i}].abi.bits)"
        for i, info in enumerate(dtypes.INFO.values())
    ]
    prelude = "using oarlock::core::kDTypes;\n"
    assert_at_compile_time(repo, ["oarlock/c_api.h", "core/dtype.h"], checks, prelude)


def test_the_list_agrees_with_numpy():
    for dtype, info in ROWS:
        assert dtypes.extends_numpy(dtype) == info.extends_numpy
        assert info.extends_numpy or info.kind == dtype.kind
        assert info.fraction_bits == (ml_dtypes.finfo(dtype).nmant if info.kind in "fc" else 0)


def test_the_list_agrees_with_onnx():
    helper = pytest.importorskip("onnx.helper")
    for dtype, info in ROWS:
        assert info.onnx == helper.np_dtype_to_tensor_dtype(dtype)


def test_the_list_agrees_with_safetensors():
    torch = pytest.importorskip("torch")
    save = pytest.importorskip("safetensors.torch").save
    for _, info in ROWS:
        tensor = torch.empty(1, dtype=getattr(torch, info.numpy_name))
        if info.safetensors_name:
            assert f'"dtype":"{info.safetensors_name}"'.encode() in save({"x": tensor})
        else:
            with pytest.raises(Exception, match=info.numpy_name):
                save({"x": tensor})


def test_the_list_agrees_with_xla():
    folder = Path(pytest.importorskip("jax.ffi").include_dir())
    header = (folder / "xla/ffi/api/c_api.h").read_text()
    numbers = dict(re.findall(r"XLA_FFI_DataType_(\w+) = (\d+)", header))
    for name, info in dtypes.INFO.items():
        theirs = {"bool": "pred", "f8e4m3": "f8e4m3fn"}.get(name, name.replace("i", "s"))
        assert info.xla == int(numbers[theirs.upper()])


def test_the_list_agrees_with_paddle():
    numbers = pytest.importorskip("paddle").base.core.VarDesc.VarType
    for info in dtypes.INFO.values():
        theirs = info.numpy_name.replace("bfloat", "bf").replace("float", "fp")
        assert info.paddle == int(getattr(numbers, theirs.upper()))


def test_every_dlpack_code_has_the_name_that_the_real_header_gives_it(dlpack_header):
    enum = re.search(r"kDLInt = .*DLDataTypeCode;", dlpack_header.read_text(), re.DOTALL)[0]
    for theirs, code in re.findall(r"kDL(\w+) = (\d+)U", enum):
        if int(code) in dtypes._DLPACK_NAMES:
            name = dtypes.dlpack_name(int(code), 64, 1)
            assert name.removesuffix("64") == theirs.lower().removeprefix("opaque")
