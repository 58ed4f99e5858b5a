"""What this machine has, and an environment in which the checkout's Oarlock runs on it."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "build" / "gpu"

# Of Oarlock's requirements, nlohmann-json is left out: only an export imports it.
_TO_TEST = ("cloudpickle", "hypothesis", "ml-dtypes", "ninja", "numpy", "pytest", "rich")
_TO_BUILD = ("pip", "pybind11", "setuptools")
_FRAMEWORKS = re.compile(r"torch|jax|jaxlib|jax-cuda.*|cupy.*|paddlepaddle.*")
_SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTHONUNBUFFERED": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or JAX takes most of the card
}
_EXAMINE = """
from oarlock import diagnosis
for topic in ("cpu", "compiler", "gpu"):
    finding = diagnosis.examine(topic)
    print(*finding.lines, *[f"PROBLEM: {finding.problem}"] * bool(finding.problem), sep="\\n")

import numpy
from oarlock.op_registry import cuda
if problem := cuda.missing():
    raise SystemExit(problem)
cuda.to_device(numpy.zeros(1)).numpy()
"""
_PROBE_SECONDS = 120


class CannotRun(Exception):
    """Why no test can run here."""


def _ask(
    command: Sequence[str], environment: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            cwd=ROOT,
            env=environment,
            capture_output=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def hardware() -> list[str]:
    """What can be said without Oarlock."""
    fields = "name,driver_version,memory.total,memory.used,compute_mode"
    cards = _ask(["nvidia-smi", f"--query-gpu={fields}", "--format=csv"]).stdout
    commit = _ask(["git", "describe", "--always", "--dirty", "--exclude=*"]).stdout.strip()
    return [
        f"{platform.platform()}, Python {platform.python_version()} at {sys.executable}",
        *(cards.splitlines() or ["nvidia-smi gives no answer"]),
        f"commit {commit or 'unknown'}",
    ]


def _versions() -> dict[str, str]:
    found = reversed(list(metadata.distributions()))  # The first on the path is the one imported.
    return {re.sub(r"[_.]", "-", x.name.lower()): x.version for x in found if x.name}


def packages() -> list[str]:
    """The versions of those that the tests use."""
    return [
        f"{name} {version}"
        for name, version in sorted(_versions().items())
        if name in _TO_TEST + _TO_BUILD or _FRAMEWORKS.fullmatch(name)
    ]


def require_packages(names: Sequence[str] = _TO_TEST) -> None:
    versions = _versions()
    if missing := [name for name in names if name not in versions]:
        raise CannotRun(
            f"{sys.executable} lacks {', '.join(missing)}. Where there is a network, run "
            f"`pip install --target DIR {' '.join(missing)}`; then put DIR in PYTHONPATH here"
        )


def environment_with_oarlock() -> dict[str, str]:
    """Builds Oarlock in a folder of its own, unless this Python has the checkout installed."""
    environment = os.environ | _SETTINGS
    environment.setdefault("OARLOCK_TEST_CACHE", str(WORK / "cache"))
    environment["OARLOCK_CACHE"] = environment["OARLOCK_TEST_CACHE"]
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    where = "from oarlock.op_registry import _native; print(_native.__file__)"
    installed = _ask([sys.executable, "-P", "-c", where], environment).stdout.strip()
    if Path(installed).resolve().parent == ROOT / "op_registry":
        return environment

    require_packages(_TO_BUILD)
    print("Building Oarlock", flush=True)
    site = WORK / "site"
    shutil.rmtree(site, ignore_errors=True)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", str(site), str(ROOT)]
    done = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    if done.returncode:
        raise CannotRun(f"Oarlock does not build:\n{done.stdout[-6000:]}")
    path = [str(site), *filter(None, [environment.get("PYTHONPATH")])]
    return environment | {"PYTHONPATH": os.pathsep.join(path)}


def examine(environment: Mapping[str, str]) -> tuple[list[str], str | None]:
    """What `oarlock doctor` says, and why Oarlock can use no card, if so."""
    done = _ask([sys.executable, "-P", "-c", _EXAMINE], environment)
    problem = done.stderr.strip() or f"the probe ended with status {done.returncode}"
    return done.stdout.splitlines(), f"no card can be used: {problem}" if done.returncode else None
