"""Maps the floors' folders into the `oarlock` package, and builds the native core."""

import shutil
import subprocess
from pathlib import Path

import numpy
from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup
from setuptools.command.build_ext import build_ext

FLOORS = {
    "oarlock": "sdk",
    "oarlock.op_registry": "op_registry",
    "oarlock.builtin_ops": "builtin_ops",
    "oarlock.runtime": "runtime",
    "oarlock.cli": "cli",
}


def files(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path().glob(pattern))


packages = [
    ".".join([package, *init.parent.relative_to(folder).parts])
    for package, folder in FLOORS.items()
    for init in sorted(Path(folder).rglob("__init__.py"))
]
CORE_HEADERS = ["include/oarlock/abi.h", *files("op_registry/**/*.h")]
extensions = [
    Pybind11Extension(
        f"oarlock.{floor}.{module}",
        files(f"{floor}/core/*.cc") + files(f"{floor}/binding/*.cc"),
        depends=CORE_HEADERS + files(f"{floor}/**/*.h"),
        include_dirs=[".", "op_registry", "include", numpy.get_include()],
        cxx_std=17,
        extra_compile_args=["-O2", "-Wextra", "-pthread"],
        extra_link_args=["-pthread", "-Wl,--wrap=__gxx_personality_v0"],  # binding/unwinding.h
        libraries=["dl"],
    )
    for floor, module in (("op_registry", "_native"), ("runtime", "_executor"))
]
# No Python module, but what ol.onnxruntime_library copies. It links the core's objects as the first
# extension left them.
CORE = files("op_registry/core/*.cc")
onnx_runtime_host = Pybind11Extension(
    "oarlock.adapters._ort",
    files("sdk/adapters/ort/*.cc"),
    depends=CORE + CORE_HEADERS + files("sdk/adapters/ort/*.h"),
    include_dirs=["op_registry", "include"],
    cxx_std=17,
    extra_compile_args=["-O2", "-Wextra", "-pthread"],
    extra_link_args=["-pthread", "-s", "-Wl,-z,nodelete,-z,defs"],
    libraries=["dl"],
)


class build_in_order(build_ext):
    def build_extensions(self) -> None:
        self.parallel = None
        objects = self.compiler.object_filenames(CORE, output_dir=self.build_temp)
        onnx_runtime_host.extra_objects = objects
        super().build_extensions()


# For the version.txt of an export.
if Path(".git").exists() and shutil.which("git"):
    describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    if commit := subprocess.run(describe, capture_output=True).stdout:
        Path("runtime/exporting/commit.txt").write_bytes(commit)

with ParallelCompile():
    setup(
        packages=[*packages, "oarlock.include"],
        package_dir={**FLOORS, "oarlock.include": "include"},
        package_data={
            "oarlock": ["py.typed", "templates/**/*.in"],
            "oarlock.builtin_ops": ["*.cc", "*.cu", "detail/**/*.h", "gradients/*.h"],
            "oarlock.checker": ["watcher/*.cc", "watcher/*.h"],
            "oarlock.checker.sandbox": ["emulator/*.*"],
            "oarlock.include": ["**/*.h"],
            "oarlock.op_registry": ["*.pyi", "core/*.*"],
            "oarlock.runtime": ["*.pyi", "core/*.*", "capi/*.*", "bench/*.*"],
            "oarlock.runtime.exporting": ["*.h", "commit.txt", "templates/*.in"],
        },
        include_package_data=False,
        ext_modules=[*extensions, onnx_runtime_host],
        cmdclass={"build_ext": build_in_order},
    )
