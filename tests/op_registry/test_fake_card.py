"""The host's side of the device path, on a fake driver, with the simulator's kernels."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from oarlock.builder import nvcc

HERE = Path(__file__).parent
DOCTOR = """
import json
from oarlock import diagnosis
print(json.dumps(vars(diagnosis.examine("gpu"))))
"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """Runs Python on a machine with fake cards. Keywords change its environment."""
    folder = tmp_path_factory.mktemp("machine")
    environment = runpy.run_path(HERE / "fake_card.py")["environment"](folder)

    def run(*arguments, **settings):
        done = subprocess.run(
            [sys.executable, *arguments], env=environment | settings, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run.folder = folder
    return run


def test_the_tests_that_need_a_card_pass_on_the_fake_one(machine):
    summary = machine("-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "card").splitlines()
    assert "passed" in summary[-1] and "skipped" not in summary[-1]
    builds = (machine.folder / "nvcc.log").read_text()
    assert "arch=compute_80,code=sm_80" in builds and "arch=compute_90,code=sm_90" in builds


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({}, None),
        ({"FAKE_CUDA_CARDS": "0"}, None),
        (
            {"FAKE_CUDA_VERSION": "12040"},
            "CUDA 13.0, and its code won't run on a driver for CUDA 12.4",
        ),
        ({"CUDACXX": "no-such-nvcc"}, "nvcc was not found: CUDACXX is 'no-such-nvcc'"),
        ({"FAKE_NVCC_ARCHS": "sm_75 sm_80"}, "cannot build for the Fake H100's sm_90"),
        ({"OARLOCK_CUDA_ARCHS": "sm_90"}, "runs on the Fake A100: add sm_80"),
        ({"OARLOCK_CUDA_ARCHS": "sm_80 sm_90a"}, None),
        ({"OARLOCK_CUDA_ARCHS": "sm_70 sm_80"}, "cannot build for sm_70 in OARLOCK_CUDA_ARCHS"),
        (
            {"OARLOCK_CUDA_ARCHS": "sm_80", "FAKE_NVCC_MINOR": "2"},
            "gives the Fake H100 only PTX of CUDA 13.2, which a driver for CUDA 13.0 cannot",
        ),
    ],
)
def test_doctor_says_what_keeps_a_card_from_working(machine, settings, problem):
    finding = json.loads(machine("-c", DOCTOR, **settings))
    assert problem in finding["problem"] if problem else finding["problem"] is None
    first = "finds no card" if "FAKE_CUDA_CARDS" in settings else "cuda:0: Fake H100, sm_90"
    assert first in finding["lines"][0]


def test_a_card_between_two_architectures_gets_ptx_and_doctor_says_so(machine):
    settings = {"OARLOCK_CUDA_ARCHS": "sm_80 sm_100", "FAKE_NVCC_ARCHS": "sm_80 sm_90 sm_100"}
    finding = json.loads(machine("-c", DOCTOR, **settings))
    assert finding["problem"] is None
    [remark] = [line for line in finding["lines"] if "PTX" in line]
    assert "Fake H100" in remark and "add sm_90" in remark


def test_a_process_may_make_its_first_call_in_a_capture(machine):
    test = f"{HERE}/card/test_capture.py::test_a_replay_runs_every_step_on_the_inputs_of_its_time"
    assert "1 passed" in machine("-m", "pytest", "-q", "-p", "no:cacheprovider", f"{test}[torch]")


# The real PyTorch, which is told that its tensors are on the card when a batch is handed over.
BATCHED_CAPTURE = """
import runpy, sys, types, weakref
import numpy as np, torch, oarlock as ol
from oarlock.adapters.pytorch import kernels

ops, fake = ol.load(sys.argv[1]), runpy.run_path(sys.argv[2])["TorchTensor"]
kernels._device = lambda _: torch.device("cuda:0")
torch.empty = lambda *shape, device, dtype: torch.zeros(*shape, dtype=dtype)
torch.cuda.current_stream = lambda _: types.SimpleNamespace(cuda_stream=fake.stream)
upload, upload_sizes = ol.to_torch(ops.upload), ol.to_torch(ops.upload_sizes)
x, values = torch.zeros(2), np.float32([1, 2, 3])
alive = weakref.ref(values)
fake.put(values)
with fake.capture() as graph:
    ys = [torch.vmap(upload, (0, None))(x, torch.from_numpy(values))]
    ys += [torch.vmap(lambda x: upload_sizes(x, sizes))(x) for sizes in ([4, 5], [6, 7])]
del values
assert alive() is not None and not any(y.any() for y in ys)
graph.replay()
assert [y.tolist() for y in ys] == [[[1, 2, 3]] * 2, [[4, 5]] * 2, [[6, 7]] * 2], ys
"""


def test_a_graph_keeps_the_host_inputs_of_a_call_under_vmap(machine):
    pytest.importorskip("torch")
    machine("-c", BATCHED_CAPTURE, HERE / "card/placed.cc", HERE / "card/fake_frameworks.py")


def test_nothing_opens_the_driver_until_it_is_needed(machine, repo):
    code = f"""
import numpy as np, oarlock as ol
ol.load({str(repo / "examples/custom_op/rms_norm.cc")!r}).rms_norm(np.ones(3), np.ones(3))
print(open("/proc/self/maps").read())
"""
    maps = machine("-c", code)
    assert "rms_norm" in maps and "libcuda" not in maps and ".cuda" not in maps


DECLARATIONS = """
#include <cuda.h>
#include <string_view>
#include <type_traits>
#include "core/cuda_driver.h"
using namespace oarlock::core::cuda;
extern "C" { OLDER_FORM }

template <class T> constexpr size_t kPointee = 0;
template <class T> constexpr size_t kPointee<T*> = sizeof(T);
template <> constexpr size_t kPointee<Callback> = 0;
template <> constexpr size_t kPointee<void*> = 0;
template <> constexpr size_t kPointee<const void*> = 0;
template <class Ours, class Theirs> constexpr bool same_type() {
  if constexpr (std::is_same_v<Ours, void*>) return std::is_pointer_v<Theirs>;
  else return sizeof(Ours) == sizeof(Theirs) && kPointee<Ours> == kPointee<Theirs> &&
              std::is_pointer_v<Ours> == std::is_pointer_v<Theirs>;
}
template <class... Ours, class... Theirs>
constexpr bool same(Result (*)(Ours...), CUresult (*)(Theirs...)) {
  return (same_type<Ours, Theirs>() && ...);
}
#define TEXT(x) #x
// A name that the header redefines is that of an older function. The one kept takes the same.
#define FUNCTION(name, symbol, ...)                                                  \\
  static_assert(same(decltype(Driver::name)(), decltype(&symbol)()), #symbol);       \\
  static_assert(std::string_view(#symbol) == TEXT(symbol) ||                         \\
                std::string_view(#symbol) == "cuEventElapsedTime", #symbol);
#define CONSTANT(name, theirs, value) static_assert(name == theirs, #theirs);
OARLOCK_CUDA_FUNCTIONS(FUNCTION)
OARLOCK_CUDA_CONSTANTS(CONSTANT)
static_assert(offsetof(PoolProperties, handle_types) == offsetof(CUmemPoolProps, handleTypes));
static_assert(offsetof(PoolProperties, location_type) == offsetof(CUmemPoolProps, location.type));
static_assert(offsetof(PoolProperties, location_id) == offsetof(CUmemPoolProps, location.id));
static_assert(offsetof(RowCopy, from.memory_type) == offsetof(CUDA_MEMCPY2D, srcMemoryType));
static_assert(offsetof(RowCopy, from.device) == offsetof(CUDA_MEMCPY2D, srcDevice));
static_assert(offsetof(RowCopy, to.pitch) == offsetof(CUDA_MEMCPY2D, dstPitch));
static_assert(offsetof(RowCopy, rows) == offsetof(CUDA_MEMCPY2D, Height));
"""


@pytest.mark.skipif(not nvcc.find_nvcc(), reason="there is no nvcc, and so no cuda.h")
def test_our_declarations_of_the_driver_match_nvidias_header(tmp_path, repo):
    # Every driver since 11.3 has this form, but CUDA 13 declares it only for the driver's build.
    header = (Path(nvcc.probe().folders[0]) / "include/cuda.h").read_text()
    [older] = re.findall(r"CUresult CUDAAPI cuStreamGetCaptureInfo_v2\(.*;", header) or [""]
    (tmp_path / "held.cc").write_text(DECLARATIONS.replace("OLDER_FORM", older))
    command = [*nvcc.command(), "-std=c++17", f"-I{repo}/op_registry", "-c", "held.cc"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
