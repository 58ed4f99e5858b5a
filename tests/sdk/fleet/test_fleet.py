"""Checks and tunings on a cluster on loopback, whose workers differ and have their own cache."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import pytest

import oarlock as ol
from oarlock.builder import make_recipe, prebuilt
from oarlock.fleet import cluster, shipment
from oarlock.op_registry import _native

distributed = pytest.importorskip("distributed")

BEST = _native.cpu_targets()[0]
KINDS = list(dict.fromkeys([BEST, "baseline"]))
X = np.random.default_rng(0).standard_normal(64, np.float32)

FILES = {
    "src/remote.cc": """\
#include <oarlock/op.h>
#include <factor.h>
template <int kWaste>
void scale(ol::In<float> x, ol::Out<float> y) {
  for (volatile int i = 0; i < kWaste; i = i + 1) continue;
  for (int64_t i = 0; i < x.size(); ++i) y[i] = kFactor * x[i];
}
OL_OP(scale, "(x: f32[n]) -> (y: f32[n])", scale<50000>);
OL_VARIANT(scale, quick, scale<0>);
""",
    "include/factor.h": "constexpr float kFactor = FACTOR;\n",
    "src/remote_ref.py": "from fleet_factor import FACTOR\ndef scale(x):\n    return FACTOR * x\n",
    "src/fleet_factor.py": "FACTOR = 2\n",
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a project")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def options(project):
    return {"include_dirs": project / "include", "flags": "-DFACTOR=2"}


@pytest.fixture(scope="module")
def library(project):
    return ol.load(project / "src/remote.cc", **options(project))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Two workers of the best target, and one of the baseline."""
    shared = {"OARLOCK_CACHE": str(tmp_path_factory.mktemp("cache")), "OARLOCK_NUM_THREADS": "1"}
    settings = {"host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=0, scheduler_kwargs=settings, **settings) as local:
        for name, target in enumerate([BEST, BEST, "baseline"]):
            env = {**shared, "OARLOCK_MAX_ISA": target}
            nanny = {"env": env, "nthreads": 1, "host": "127.0.0.1"}
            local.worker_spec[name] = {"cls": distributed.Nanny, "options": nanny}
        with distributed.Client(local, set_as_default=False) as connection:
            local.scale(3)
            connection.wait_for_workers(3, timeout=120)
            yield connection


@pytest.fixture(scope="module", autouse=True)
def _undo_what_dask_sets():
    threads = ol.get_num_threads()
    with mock.patch.dict(os.environ):
        ol.set_num_threads(1)
        yield
    ol.set_num_threads(threads)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_each_kind_of_device_is_tuned_once_and_the_records_are_merged(client, library, tuning_file):
    result = ol.tune(library.scale, X, client=client, budget=30)
    assert [each.device.split()[-1] for each in result.devices] == KINDS
    assert all(each.best.variant.startswith("quick@") for each in result.devices)
    assert all(x.variant.endswith("@baseline") for x in result.devices[-1].trials)
    assert tuning_file.read_text().splitlines()[1:] == sorted(x.record for x in result.devices)
    assert library.scale.explain(X).variant == result.best.variant


def test_a_built_library_and_a_given_reference_are_sent(client, project, tmp_path, tuning_file):
    recipe = make_recipe(project / "src/remote.cc", name="sent", **options(project))
    prebuilt.write_libraries([(recipe, str(tmp_path))])
    with pytest.warns(UserWarning, match="no candidate is right"):
        result = ol.tune(ol.load(tmp_path).scale, X, reference=thrice, client=client)
    assert {x.status for each in result.devices for x in each.trials} == {"wrong"}


def thrice(x):
    return 3 * x


def test_a_shipment_needs_none_of_the_original_files(library, project):
    packed = shipment.pack(library, [str(project / "src/remote_ref.py")])
    moved = project.rename(project.with_name("elsewhere"))
    try:
        np.testing.assert_array_equal(shipment.unpack(packed).scale(X), 2 * X)
    finally:
        moved.rename(project)


def test_a_check_is_spread_and_its_repro_loads_the_users_own_files(client, library, project):
    quick = {"client": client, "budget": 0.3, "sanitizers": False}
    report = ol.check(library, **quick)
    assert report.passed, report
    assert {x.variant for x in report.coverage} == set(library.scale.variants)

    header = project / "include/factor.h"
    header.write_text("constexpr float kFactor = 3;\n")
    try:
        report = ol.check(ol.load(project / "src/remote.cc", **options(project)), **quick)
        assert {x.variant for x in report.failures} == set(library.scale.variants)
        assert subprocess.run([sys.executable, report.failures[0].repro]).returncode == 1
    finally:
        header.write_text(FILES["include/factor.h"])
    assert subprocess.run([sys.executable, report.failures[0].repro]).returncode == 0


def test_the_commands_take_a_scheduler(client, project, tuning_file):
    def run(*words):
        source = [project / "src/remote.cc", "-I", project / "include", "-DFACTOR=2"]
        rest = ["--json", "--scheduler", client.scheduler.address]
        command = [sys.executable, "-m", "oarlock.cli", *words, *source, *rest]
        return json.loads(subprocess.check_output(command))

    assert len(run("tune", "--shape", "n=100")["results"]) == len(KINDS)
    assert len(tuning_file.read_text().splitlines()) == 1 + len(KINDS)
    assert run("check", "--budget=0.3", "--no-sanitizers")["passed"]


def test_exclusive_jobs_of_one_machine_take_turns(client):
    def nap():
        start = time.time()
        time.sleep(0.3)
        return start, time.time()

    jobs = [cluster.Job(device, nap, True) for device in cluster.devices(client) for _ in range(2)]
    ends = [moment for span in sorted(x for _, x in cluster.run(client, jobs)) for moment in span]
    assert len(ends) == 2 * len(jobs)
    assert ends == sorted(ends)


@pytest.mark.parametrize("target", KINDS, ids=["with a twin", "the only one"][: len(KINDS)])
def test_a_worker_that_dies_loses_nothing(client, library, tuning_file, tmp_path, target):
    client.wait_for_workers(3, timeout=120)
    marker = tmp_path / "worker"

    def stalls_once(x):
        if os.environ["OARLOCK_MAX_ISA"] == target and not marker.exists():
            marker.with_suffix(".new").write_text(str(os.getpid()))
            marker.with_suffix(".new").rename(marker)
            time.sleep(120)
        return 2 * x

    with ThreadPoolExecutor() as pool, mock.patch.object(cluster, "REPLACE_SECONDS", 120):
        tuning = pool.submit(ol.tune, library.scale, X, reference=stalls_once, client=client)
        wait_until(marker.exists)
        os.kill(int(marker.read_text()), signal.SIGKILL)
        assert len(tuning.result().devices) == len(KINDS)
    assert len(tuning_file.read_text().splitlines()) == 1 + len(KINDS)


def test_a_device_that_never_comes_back_is_given_up_and_the_rest_go_on(client, monkeypatch):
    monkeypatch.setattr(cluster, "REPLACE_SECONDS", 0.5)
    here, gone = next(iter(cluster.devices(client))), cluster.Device("retired", "baseline", 1)
    jobs = [cluster.Job(device, partial(abs, -1), False) for device in (gone, here)]
    assert {job.device: x for job, x in cluster.run(client, jobs)} == {here: 1, gone: None}


def test_an_op_written_in_python_is_refused(client):
    op = ol.define("local_only(x: f32[n]) -> (y: f32[n])", lambda x: x)
    with pytest.raises(TypeError, match=r"only C\+\+ libraries go to a fleet"):
        ol.tune(op, X, client=client)


def test_a_scheduler_that_does_not_answer_is_named(library, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.5)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(OSError, match=address):
            ol.tune(library.scale, X, client=address)


def test_without_dask_the_extra_is_named(library, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ol.Error, match=r"oarlock\[dask\]"):
        ol.check(library, client="anywhere")
