"""What the host compiler needs to build a CUDA source for the simulator."""

import os

HEADERS = os.path.join(
    os.path.dirname(os.path.dirname(__file__)), "include", "oarlock", "detail", "cudasim", "include"
)

# A recipe's own flags come after these.
COMPILE_FLAGS = (
    "-DOARLOCK_CUDASIM",
    "-O2",
    "-fno-strict-aliasing",
    f"-I{HEADERS}",
    "-include",
    "cuda_runtime.h",
)
LINK_FLAGS: tuple[str, ...] = ()
