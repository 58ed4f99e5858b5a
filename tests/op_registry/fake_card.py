"""A machine with cards, for processes that are started with `environment(folder)`.

The driver is card/fake_driver.cc, and nvcc is a script that builds for the simulator instead.
"""

import os
import subprocess
import sys
from pathlib import Path

from oarlock import builder, get_include
from oarlock.builder import cudasim

_NVCC = """\
#!{python} -IS
import os, sys

words = sys.argv[1:]
if "--dryrun" in words:
    minor = "-D__CUDACC_VER_MINOR__=" + os.environ.get("FAKE_NVCC_MINOR", "0")
    sys.exit(print("#$ TOP={folder}\\n#$ -D__CUDACC_VER_MAJOR__=13", minor))
if "--list-gpu-code" in words:
    sys.exit(print(os.environ.get("FAKE_NVCC_ARCHS", "sm_80 sm_90")))
with open("{folder}/nvcc.log", "a") as log:
    print(*words, file=log)
if "-ccbin" in words:
    at = words.index("-ccbin")
    del words[at : at + 2]
own = ("-gencode", "--expt", "--extended", "--Werror", "-O3")
words = [x.removeprefix("-Xcompiler=").strip('"') for x in words if not x.startswith(own)]
command = {command!r} + ["c++" if x == "cu" else x for x in words]
os.execv(command[0], command)
"""


def environment(folder):
    """Builds the two in the folder, and gives the environment in which they are found."""
    compiler, driver = builder.compiler_command(), Path(__file__).parent / "card/fake_driver.cc"
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*compiler, *flags, driver, "-o", folder / "libcuda.so.1"], check=True)
    (folder / "lib").mkdir()
    (folder / "lib" / "libcudart_static.a").write_text("!<arch>\n")
    runtime = str(driver.with_name("fake_runtime.h"))
    headers = f"-I{get_include()}/oarlock/detail/cudasim/include"
    command = [*compiler, *cudasim.COMPILE_FLAGS, headers, "-O1", "-include", runtime]
    script = _NVCC.format(python=sys.executable, folder=folder, command=command)
    (folder / "nvcc").write_text(script)
    (folder / "nvcc").chmod(0o755)
    ours = {"LD_LIBRARY_PATH": str(folder), "CUDACXX": str(folder / "nvcc")}
    return os.environ | ours | {"OARLOCK_CUDA_ARCHS": ""}
