"""`oarlock new`, `build`, `ops` and `doctor`, and what all commands share."""

import argparse
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from oarlock.builder import make_recipe
from oarlock.cli.common import add_load_options, load_options
from oarlock.cli.main import main


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def oarlock(capsys):
    def run(*words):
        status = main([*words, "--json"])
        return status, json.loads(capsys.readouterr().out)

    return run


def test_a_new_op_builds_lists_and_runs(oarlock, tmp_path):
    assert "exp_ref.py" in oarlock("new", "exp")[1]["files"]  # A name that C has too.
    status, built = oarlock("build", "exp/exp.cc", "--out", "out")
    assert status == 0 and all(map(os.path.exists, built["targets"].values()))
    np.testing.assert_allclose(ol.load(built["path"]).exp(np.ones(2), 2.0), 2 * np.tanh(1))
    listed = oarlock("ops", "out")[1]["ops"]
    assert [op["name"] for op in listed] == ["exp.exp", "exp.exp_grad"]
    assert listed[0]["schema"].startswith("(x: T[...]")

    (tmp_path / "exp/exp.cc").write_text("mine")
    assert oarlock("new", "exp")[0] == 2
    assert (tmp_path / "exp/exp.cc").read_text() == "mine"
    status, failed = oarlock("build", "exp/exp.cc", "--out", "never")
    assert status == 2 and "exp.cc:1:" in failed["error"] and not os.path.exists("never")


def test_a_new_cuda_op_passes_its_own_tests(oarlock):
    assert "tanh.cu" in oarlock("new", "tanh", "--cuda")[1]["files"]
    command = [sys.executable, "-m", "pytest", "-k", "known_values"]
    done = subprocess.run(command, cwd="tanh", capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout


@pytest.mark.exhaustive
def test_a_new_cuda_op_passes_the_check(oarlock):
    oarlock("new", "squash", "--cuda")
    assert oarlock("check", "squash/squash.cu")[1]["passed"]
    source = Path("squash/squash.cu")
    source.write_text(source.read_text().replace("sech * sech", "sech"))
    failures = oarlock("check", "squash/squash.cu")[1]["failures"]
    assert "default@cudasim" in {failure["variant"] for failure in failures}


def test_every_keyword_of_load_has_its_option(tmp_path):
    given = {"name": "a", "flags": "-g -Wall", "include_dirs": "a b", "libraries": "m"}
    given |= {"cuda_flags": "-G -DA='1 2'", "cuda_archs": "sm_90,80"}
    given |= {"knobs": {"TILE": [32, 16]}, "targets": ["avx2", "baseline"]}
    assert ["source", *given] == list(inspect.signature(ol.load).parameters)
    add_load_options(parser := argparse.ArgumentParser())
    words = [f"--{name.replace('_', '-')}={x}" for name, x in given.items() if isinstance(x, str)]
    args = parser.parse_args([*words, "--knob=TILE=32,16", "--targets=avx2,baseline"])
    (tmp_path / "op.cu").touch()
    assert make_recipe("op.cu", **load_options(args)) == make_recipe("op.cu", **given)


@pytest.mark.parametrize("name", ["my-op", "1st", "class", "json", "numpy", "_op", "算子", ""])
def test_new_refuses_names_that_cannot_work(oarlock, name):
    assert oarlock("new", name)[0] == 2
    assert os.listdir() == []


def test_bad_input_is_one_line_and_status_2(capsys):
    assert main(["build", "absent.cc"]) == 2
    out, err = capsys.readouterr()
    assert not out and err.endswith("absent.cc: No such file or directory\n")


def test_ops_builds_nothing_and_survives_a_broken_plugin(tmp_path):
    info = tmp_path / "plugins-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugins\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[oarlock.ops]\nbroken = broken\nsound = sound\n")
    (tmp_path / "broken.py").write_text("raise RuntimeError('no licence')")
    (tmp_path / "sound.py").write_text(
        "import oarlock\noarlock.define('twice(x: T[n]) -> (y: T[n])', lambda x: 2 * x)"
    )
    result = subprocess.run(
        [sys.executable, "-m", "oarlock.cli", "ops"],
        env={**os.environ, "CXX": "absent-c++", "OARLOCK_CACHE": "cache"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert ".twice(x: T[n]) -> (y: T[n])" in result.stdout
    assert "plugin broken failed to load: RuntimeError: no licence" in result.stderr


def test_doctor_builds_shows_the_cache_and_clears_it(oarlock, monkeypatch):
    monkeypatch.setenv("OARLOCK_CACHE", "cache")
    status, report = oarlock("doctor")
    assert status == 0 and report["trial"]["facts"]["variant"].startswith("default@")
    assert len(oarlock("doctor", "--cache")[1]["entries"]) == 1
    assert oarlock("doctor", "--clear-cache")[1]["cache"]["facts"]["entries"] == 0


@pytest.mark.parametrize(
    ("setting", "value"), [("CXX", "absent-c++"), ("OARLOCK_CACHE", f"{os.devnull}/cache")]
)
def test_doctor_names_the_setting_to_mend(capsys, monkeypatch, setting, value):
    monkeypatch.setenv(setting, value)
    assert main(["doctor"]) == 1
    problems = [line for line in capsys.readouterr().out.splitlines() if "PROBLEM" in line]
    assert problems and all(setting in line for line in problems)
