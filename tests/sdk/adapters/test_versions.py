"""The adapters' tests on other releases of their frameworks: the oldest that we allow, the newest.

Each release gets an environment under build/versions, which is kept. Whatever it lacks, Oarlock and
pytest included, comes from the environment that runs this file.
"""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tomllib
from typing import NamedTuple

import pytest


class Release(NamedTuple):
    package: str
    version: str
    tests: list[str]
    """Pytest's arguments, with paths that start in this folder."""
    conda: str = ""
    """A package of conda-forge's to install, in place of the one that pip would."""
    needs: tuple[str, ...] = ()
    """What else pip installs, since its tests would all skip without it."""


TORCH = ["pytorch", "test_cuda_ops.py::test_in_torch"]
JAX = ["test_jax_ops.py", "test_jax_sharding.py"]
VERSIONS = [
    Release("jax", "0.8.2", JAX),
    Release("jax", "0.11.2", JAX),  # It needs Python 3.12.
    Release("onnxruntime", "1.19.2", ["test_onnx_runtime.py"], needs=("onnx",)),
    Release("torch", "2.9.1", TORCH, conda="pytorch-cpu"),
    Release("torch", "2.14.1", TORCH),  # 5.5 GB, with CUDA.
]


def install(release, prefix):
    """The Python of an environment that has the release."""
    python, pin = prefix / "bin" / "python", f"=={release.version}"
    packages = sysconfig.get_path("purelib", "posix_prefix", {"base": str(prefix)})
    link = prefix.joinpath(packages, "outer.pth")
    if not link.exists():
        if not release.conda:
            pip = [python, "-m", "pip", "install", "--quiet", "--no-compile", release.package + pin]
            commands = [[sys.executable, "-m", "venv", prefix], [*pip, *release.needs]]
        elif micromamba := shutil.which("micromamba"):
            wanted = [f"python={sysconfig.get_python_version()}", release.conda + pin]
            commands = [[micromamba, "create", "-y", "-q", "-p", prefix, "-cconda-forge", *wanted]]
        else:
            pytest.skip(f"installing {release.conda}{pin} needs micromamba")
        for command in commands:
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                pytest.skip(f"{release.package}{pin} cannot be installed: {done.stderr[-300:]}")
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in site.getsitepackages()]
    link.write_text("".join(lines))
    return python


@pytest.mark.exhaustive
@pytest.mark.parametrize("release", VERSIONS, ids=lambda x: f"{x.package}-{x.version}")
def test_the_adapter_works_with(repo, release):
    name = f"{release.package}-{release.version}-python{sysconfig.get_python_version()}"
    python = install(release, repo / "build" / "versions" / name)
    code = f"import {release.package} as package; print(package.__version__)"
    found = subprocess.check_output([python, "-c", code], text=True).strip()
    assert found.partition("+")[0] == release.version
    done = subprocess.run(
        [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not gpu", *release.tests],
        cwd=os.path.dirname(__file__),
        env=os.environ | {"OARLOCK_TEST_CACHE": os.environ["OARLOCK_CACHE"]},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-2000:]


@pytest.mark.parametrize("package", sorted({release.package for release in VERSIONS}))
def test_the_oldest_release_that_an_extra_allows_is_among_them(repo, package):
    project = tomllib.loads((repo / "pyproject.toml").read_text("utf-8"))["project"]
    [floor] = re.findall(rf"\b{package}>=([\d.]+)", str(project["optional-dependencies"][package]))
    assert any(x.package == package and f"{x.version}.".startswith(f"{floor}.") for x in VERSIONS)
