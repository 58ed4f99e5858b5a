"""What the host compiler needs to build a CUDA source for the simulator."""

import sys

# A recipe's own flags come after these.
COMPILE_FLAGS = (
    "-DOARLOCK_CUDASIM",
    "-O2",
    "-fno-strict-aliasing",
    "-include",
    "cuda_runtime.h",
)
# Otherwise gcc calls an initialiser for an `extern __shared__` array, and there is none.
FAMILY_FLAGS = {"gcc": ("-fno-extern-tls-init",)}

# Among a recipe's flags, it makes a build for the checker's device, or that device itself.
WATCHED = "-DOARLOCK_CUDASIM_WATCHED"
WATCHED_VERSION_SCRIPT = (
    "{ global: oarlock_library_entry; oarlock_sim_*; __tsan_*; __ubsan_*; __wrap_*; local: *; };\n"
)
# The device stands in for the sanitizers' runtimes.
WATCHED_LINK_FLAGS = ("-fno-sanitize=all", "-Wl,--wrap=memcpy,--wrap=memmove,--wrap=memset")

# Takes objects, then `-o SCRIPT`.
ALIASES_COMMAND = (sys.executable, "-I", "-S", __file__)


def write_aliases(objects: list[str], script: str) -> None:
    """Writes a linker script that puts every `extern __shared__` array in dynamic shared memory.

    To the compiler, each is a thread-local variable that is defined somewhere else.
    """
    import subprocess

    listing = subprocess.check_output(["readelf", "--syms", "--wide", *objects], encoding="utf-8")
    rows = [line.split() for line in listing.splitlines()]
    names = {row[-1] for row in rows if row[3:4] == ["TLS"] and row[-2] == "UND"}
    with open(script, "w", encoding="utf-8") as file:
        for name in sorted(name for name in names if not name.startswith("_ZSt")):
            print(f'PROVIDE_HIDDEN("{name}" = oarlock_dynamic_shared);', file=file)


if __name__ == "__main__":
    write_aliases(sys.argv[1:-2], sys.argv[-1])
