"""oarlock-bench."""

import json
import os
import shutil
import stat
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import oarlock as ol
from oarlock import runtime as rt
from oarlock.builder import compiler_command
from oarlock.op_registry import _native, files
from oarlock.runtime.exporting.sources import RUNTIME


@pytest.fixture
def bench(folder):
    return [folder / "bin/oarlock-bench", folder / "model.oarlock"]


def test_by_default_it_runs_for_a_second_on_made_up_inputs(shell, bench):
    report = shell.report(*bench, "--shape", "rows=5", "--threads=1")
    assert [x["shape"] for x in report["inputs"]] == [[5, 4], [4]]
    assert (report["threads"], report["target"]) == (1, _native.cpu_targets(dot=True)[0])
    latency = report["latency_seconds"]
    assert latency["min"] <= latency["p50"] <= latency["p90"] <= latency["p99"] <= latency["max"]
    assert 0.3 < latency["mean"] * report["runs"] < 30


@pytest.mark.parametrize(
    ("options", "runs"),
    [("--seconds 0", 1), ("--runs 7", 7), ("--runs 3 --warmup 0", 3), ("--runs 3 --warmup 5", 3)],
)
def test_it_runs_as_often_as_asked_and_at_least_once(shell, bench, options, runs):
    assert shell.report(*bench, *options.split())["runs"] == runs


def test_a_whole_shape_sizes_the_named_dims_of_other_inputs(shell, bench, tmp_path):
    dims = {"ids": ("batch", "length"), "mask": ("batch", "length", None)}
    specs = [rt.Spec(name, np.dtype("f4"), shape) for name, shape in dims.items()]
    rt.Graph(specs, specs).save(model := tmp_path / "same.oarlock")
    done = shell(bench[0], model, "--shape=ids=2x7", "--runs=1", "--json")
    assert [x["shape"] for x in json.loads(done.stdout)["inputs"]] == [[2, 7], [2, 7, 1]]
    assert "--shape mask=2x7x1" in done.stderr


def test_a_report_that_cannot_be_written_is_a_failure(bench):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*bench, "--runs=1"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, "No space left" in done.stderr) == (2, True)


def test_the_profile_names_ops_nodes_and_variants(shell, bench):
    printed = shell(*bench, "--runs", "2", "--profile").stdout
    assert "%  oarlock.softmax\n" in printed
    assert f"(export_ops.weigh, default@{_native.cpu_targets()[0]})" in printed
    assert len(shell.report(*bench, "--runs", "2", "--profile")["profile"]) == 5


def test_an_aligned_op_of_complex_numbers_is_run_and_tuned(shell, bench, ops, tmp_path):
    rt.trace(lambda x: ops.conjugate(x), np.ones((5, 3), complex)).save(
        model := tmp_path / "m.oarlock"
    )
    shell(bench[0], model, "--shape=x=5x3", "--runs=1", "--save", tmp_path)
    y = np.load(tmp_path / "0.npy")
    assert y.dtype == complex and y.real.all() and y.imag.all()
    options = (
        "--shape=x=5x3",
        "--runs=1",
        "--tune",
        "--budget=0.05",
        "--tuning",
        tmp_path / "tuning.txt",
    )
    [tuned] = shell.report(bench[0], model, *options)["tuned"]
    assert tuned["tried"] and not tuned["failures"]


def test_npy_files_of_every_dtype_and_layout_pass_through(shell, bench, tmp_path):
    base = np.arange(24).reshape(2, 3, 4)
    arrays = [base.astype(x) for x in ("f2", "f4", "f8", "i1", "u1", "i2", "i4", "i8", "?", ">f4")]
    arrays += [base.astype(x) for x in ("u2", "u4", "u8")]
    arrays += [(base + 2j).astype(x) for x in ("c8", "c16", ">c8")]
    small = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
    arrays += [*map(base.astype, small), base.T, base[:0], base[0, 0], np.float32(3)]
    specs = [rt.Spec(f"é/{i}") for i in range(len(arrays))]
    rt.Graph(specs, specs).save(tmp_path / "same.oarlock")
    options = ["--save", tmp_path / "new/out", "--runs", 1]
    for i, array in enumerate(arrays):
        np.save(tmp_path / f"a={i}.npy", array)
        options += ["--input", f"é/{i}={tmp_path}/a={i}.npy"]
    shell(bench[0], tmp_path / "same.oarlock", *options)
    for i, array in enumerate(arrays):
        saved = np.load(tmp_path / f"new/out/{i}.npy")
        assert saved.dtype.name == ("float32" if array.dtype in small else array.dtype.name)
        np.testing.assert_array_equal(saved, array.astype(saved.dtype), strict=True)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ("--fast", "got '--fast', expected one of the options"),
        ("--threads", "expected --threads N"),
        ("--threads 0", "--threads: got '0'"),
        ("--seconds nan", "--seconds: got 'nan'"),
        ("--input z=x.npy", "there is no z in shift, x"),
        ("--shape cols=3", "there is no cols"),
        ("--shape rows=2x3", "rows is a dim, which takes one size"),
        ("--shape rows=5 --input x=x.npy", "rows disagrees with the given x, of shape (2, 4)"),
        ("--shape x=5x4 --input x=x.npy", "x disagrees with the given x"),
        ("--save=", "--save: got '', expected DIR"),
        ("--input x=absent.npy", "absent.npy: No such file"),
        ("--input x=short.npy", "short.npy is cut short"),
        ("--input x=text.npy", "text.npy has a dtype that no op takes"),
        ("--input x=x.npy", "x has dtype float64, expected float32"),
        ("--shape x=2x5", "x has shape (2, 5), expected (rows, 4)"),
        ("--shape x=2000000000x2000000000x2000000000", "out of memory"),
        ("--save x.npy/out", "Not a directory"),
        ("--tune --tuning text.npy", "name another with --tuning"),
    ],
)
def test_bad_usage_is_a_message_and_status_2(shell, bench, tmp_path, options, text):
    np.save(tmp_path / "x.npy", np.ones((2, 4)))
    np.save(tmp_path / "text.npy", np.array(["a"]))
    (tmp_path / "short.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-1])
    done = shell(*bench, "--json", *options.split(), status=2, cwd=tmp_path)
    assert text in done.stderr
    assert text in json.loads(done.stdout)["error"]


def test_an_output_keeps_its_mode_and_its_link(shell, bench, tmp_path):
    (tmp_path / "0.npy").touch(0o600)
    (tmp_path / "1.npy").symlink_to("not yet there")
    shell(*bench, "--runs=1", "--mmap", "--save", tmp_path)
    assert stat.S_IMODE((tmp_path / "0.npy").stat().st_mode) == 0o600
    assert np.load(tmp_path / "0.npy").shape == (1, 4)
    assert (tmp_path / "1.npy").is_symlink() and np.load(tmp_path / "not yet there").ndim == 1


def test_a_pipe_or_a_descriptor_is_written_into(shell, bench, tmp_path):
    os.mkfifo(tmp_path / "0.npy")
    with open(os.open(tmp_path / "0.npy", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        options = "--runs=1", "--tune", "--budget=0.1", "--tuning=/dev/stderr", "--save", tmp_path
        done = shell(*bench, *options)
        assert pipe.read().startswith(b"\x93NUMPY")
    assert (tmp_path / "0.npy").is_fifo()
    assert done.stderr.startswith("# oarlock tuning 1\n")


def test_no_output_is_replaced_unless_all_are(shell, bench, tmp_path):
    (tmp_path / "0.npy").write_text("old")
    (tmp_path / "2.npy").symlink_to("absent/2.npy")
    assert "2.npy: No such file" in shell(*bench, "--runs=1", "--save", tmp_path, status=2).stderr
    assert (tmp_path / "0.npy").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["0.npy", "2.npy"]


@pytest.mark.parametrize(
    "options",
    [
        "--input x=0.npy --save .",
        "--save linked",
        "--tune --tuning model",
        "--tune --tuning 1.npy --save .",
    ],
)
def test_an_input_is_not_written_over(shell, bench, tmp_path, options):
    shutil.copy(bench[1], tmp_path / "model")
    np.save(tmp_path / "0.npy", np.ones((2, 4), "f"))
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/2.npy").symlink_to("../model")
    before = {x: x.read_bytes() for x in (tmp_path / "model", tmp_path / "0.npy")}
    done = shell(bench[0], "model", *options.split(), status=2, cwd=tmp_path)
    assert "would overwrite the input" in done.stderr
    assert {x: x.read_bytes() for x in before} == before


def test_the_part_of_a_killed_writer_is_deleted_and_a_live_one_is_not(shell, bench, tmp_path):
    with files.replacing(tmp_path / "slow"):
        [live] = os.listdir(tmp_path)
        dead, elsewhere = f"{live[:18]}{0:016}.part", f".oarlock-{0:08}-{0:016}.part"
        for name in (dead, elsewhere):
            (tmp_path / name).touch()
        shell(*bench, "--runs=1", "--save", tmp_path)
        assert set(filter(files.is_part, os.listdir(tmp_path))) == {live, elsewhere}


def test_simulated_noise_never_makes_a_loser_win(shell, tmp_path):
    source, program = Path(__file__).with_name("noisy_search.cc"), tmp_path / "search"
    shell(*compiler_command(), "-std=c++17", f"-I{RUNTIME.parent}", source, "-o", program)
    for line in shell(program).stdout.splitlines():
        case, right, wrong = line.rsplit(maxsplit=2)
        assert int(wrong) <= ("equals" in case) and int(right) >= 90, line


def test_tuning_skips_wrong_variants_and_writes_what_python_follows(
    shell, bench, ops, tmp_path, tuning_file
):
    x = np.ones((3, 4), np.float32)
    model = tmp_path / "slow.oarlock"
    rt.trace(lambda x: ol.ops.softmax(ops.twice(ops.twice(x))), x).save(model)
    tuning_file.write_text("# oarlock tuning 1\n# mine\n")
    options = ["--tune", "--budget=60", "--runs=1", "--profile", "--shape=x=3x4"]
    report = shell.report(bench[0], model, *options)
    tuned = {call["op"]: call for call in report["tuned"]}
    assert len(tuned) == len(report["tuned"]) == 2
    failures = [
        x.partition("@")[0] + x[x.index(":") :] for x in tuned["export_ops.twice"]["failures"]
    ]
    assert failures == [
        *("all_but_one: wrong", "overrunning: wrong", "in_fours: wrong with x (3, 3)"),
        *("crashing: crash", "hanging: hang", "refusing: error"),
    ]
    assert report["profile"][0]["variant"] == "by_knob@baseline"
    assert "# mine\n" in tuning_file.read_text()
    choice = ops.twice.explain(x)
    assert (choice.variant, choice.knobs) == ("by_knob@baseline", {"delay": 0})
    assert ol.ops.softmax.explain(x).reason.startswith("tuned")
