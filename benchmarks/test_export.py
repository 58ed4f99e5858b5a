"""An exported MobileNetV2: its outputs and latency beside the Python predictor's, and its size."""

import json
import statistics
import subprocess
import time

import model_zoo
import numpy as np
import pytest

import oarlock as ol
from oarlock import runtime as rt
from oarlock.runtime.exporting import export

RUNS = 20


@pytest.fixture(scope="module")
def model():
    return model_zoo.folder("mobilenet_v2") / "model.onnx"


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    export(model, folder)
    return folder


@pytest.mark.parametrize("threads", [1, 2])
def test_latency(race, model, folder, tmp_path, threads):
    image = model_zoo.photograph("chelsea")[None]
    np.save(tmp_path / "image.npy", image)
    predictor = rt.Predictor(model, threads=threads)
    command = [folder / "bin/oarlock-bench", folder / "model.oarlock", "--json", "--save", tmp_path]
    command += [f"--input=pixel_values={tmp_path}/image.npy", f"--threads={threads}"]

    def exported():
        report = json.loads(subprocess.check_output([*command, f"--runs={RUNS}", "--warmup=1"]))
        return report["latency_seconds"]["p50"]

    def in_python():
        times = []
        for _ in range(1 + RUNS):
            start = time.perf_counter()
            predictor.run({"pixel_values": image})
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    seconds = race({"exported": exported, "python": in_python}, rounds=11, self_timed=True)
    race.report("time over Python's", seconds["exported"] / seconds["python"], at_most=1.05)
    [expected] = predictor.run({"pixel_values": image}).values()
    np.testing.assert_array_equal(np.load(tmp_path / "0.npy"), expected)


@pytest.mark.parametrize("target", ["aarch64-linux-gnu", "arm-linux-gnueabihf"])
def test_size(race, model, tmp_path, target):
    try:
        export(model, tmp_path, target=target)
    except ol.BuildError as error:
        if "was not found" not in str(error):
            raise
        pytest.skip(str(error))
    race({"a warm export": lambda: export(model, tmp_path, target=target)}, rounds=1)
    megabytes = (tmp_path / "lib/liboarlock.so").stat().st_size / 1e6
    race.report("stripped liboarlock.so, in MB", megabytes, at_most=1)
