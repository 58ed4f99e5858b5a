"""Oarlock installed outside the checkout, and a user's plugin built with it."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

PIP = ["-m", "pip", "--disable-pip-version-check", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
FLOORS = ["builtin_ops", "cli", "include", "op_registry", "runtime", "sdk"]
# These are compiled with the package. Every other file may be read or compiled on a user's machine.
BUILT_FROM = ["op_registry/binding", "runtime/binding", "sdk/adapters/ort"]
USE_PLUGIN = """
import ctypes, numpy as np, oarlock as ol
op = ol.registry["squash.squash"]
import squash
assert squash.squash is op
assert ctypes.CDLL(ol.onnxruntime_library(squash)).RegisterCustomOps
print(op(np.array([50.0]), 3.0)[0])
"""


def run(*command, cwd, **environment):
    result = subprocess.run(
        command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def new_environment(folder):
    """It sees this one's packages as plain folders, so not the editable Oarlock."""
    venv.create(folder, symlinks=True)
    [site] = folder.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    if (ninja := Path(sysconfig.get_path("scripts"), "ninja")).exists():
        (folder / "bin/ninja").symlink_to(ninja)
    return folder / "bin/python"


@pytest.fixture
def clone(repo, tmp_path):
    """The files of the checkout, without what was built in it."""
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")
    return shutil.copytree(repo, tmp_path / "clone", ignore=ignored)


def check_a_users_file(python, folder):
    oarlock = python.with_name("oarlock")
    where = run(python, "-c", "import oarlock; print(oarlock.__file__)", cwd=folder)
    assert where.startswith(str(python.parent.parent))
    headers = run(python, "-c", "import oarlock; print(end=oarlock.get_include())", cwd=folder)
    assert Path(headers) == Path(where).with_name("include")
    run(oarlock, "new", "squash", cwd=folder)
    run(oarlock, "check", "squash/squash.cc", cwd=folder)


def test_the_sdist_has_every_file_and_installs_all_that_are_read_later(clone, tmp_path):
    files = [x.relative_to(clone) for name in FLOORS for x in (clone / name).rglob("*.*")]
    run(sys.executable, "-m", "build", "--no-isolation", "--sdist", cwd=clone)
    shutil.unpack_archive(*clone.glob("dist/*.tar.gz"), tmp_path / "sdist")
    [sdist] = tmp_path.glob("sdist/*")
    assert [x for x in files if not (sdist / x).exists()] == []
    run(sys.executable, "setup.py", "--quiet", "build_py", "--build-lib", tmp_path, cwd=sdist)
    wanted = [x for x in files if not any(map(x.is_relative_to, BUILT_FROM))]
    installed = [tmp_path / "oarlock" / str(x).removeprefix("sdk/") for x in wanted]
    assert len(installed) > 300 and [x for x in installed if not x.exists()] == []


@pytest.mark.exhaustive
def test_installed_from_a_wheel_it_checks_a_users_file_and_builds_a_plugin(clone, tmp_path):
    # `build` makes the wheel from the sdist, so a file that either lacks shows here.
    run(sys.executable, "-m", "build", "--no-isolation", cwd=clone, CXXFLAGS="-g0")
    python = new_environment(tmp_path / "venv")
    run(python, *PIP, "install", *OFFLINE, "-I", *clone.glob("dist/*.whl"), cwd=tmp_path)
    shutil.rmtree(clone)
    check_a_users_file(python, tmp_path)
    run(python, *PIP, "install", "--no-index", "./squash", cwd=tmp_path)
    assert run(python, "-c", USE_PLUGIN, cwd=tmp_path, PATH="") == "3.0\n"


@pytest.mark.exhaustive
def test_installed_from_a_git_url_it_checks_a_users_file(clone, tmp_path):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run(*git, *words, cwd=clone)
    python = new_environment(tmp_path / "venv")
    run(python, *PIP, "install", *OFFLINE, "-I", f"git+{clone.as_uri()}", cwd=tmp_path)
    check_a_users_file(python, tmp_path)
