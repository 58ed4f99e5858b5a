"""Real models beside other runtimes. model_report.py makes tables of what these tests record."""

import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import model_peers
import model_zoo
import numpy as np
import pytest
from model_peers import MODELS
from model_report import record

import oarlock as ol
from oarlock import builder
from oarlock import runtime as rt
from oarlock.op_registry import _native

every_model = pytest.mark.parametrize("name", MODELS)
both_thread_counts = pytest.mark.parametrize("threads", [1, 2], ids=["1thread", "2threads"])

PEAK_STEPS = 8_000_000
TUNING_SECONDS = 0.5
TUNED_OPS = ("conv", "conv_transpose", "matmul", "pointwise_depthwise_conv", "self_attention")


@pytest.fixture(autouse=True)
def _no_tuning_file(monkeypatch):
    monkeypatch.setenv("OARLOCK_TUNING", "off")


def beside(race, peers, path, feeds, threads, rounds, **others):
    """Each contender's seconds, once the peers have agreed with us."""
    calls = {f.__name__: f(path, feeds, threads) for f in (model_peers.oarlock, *peers)}
    got, *expected = (call() for call in calls.values())
    for theirs in expected:
        np.testing.assert_allclose(got, theirs, atol=1e-3 * np.abs(theirs).max())
    # Idle workers spin for a while, and would take a core from the next contender.
    pause = 0.3 if "paddle" in calls else 0.1
    return race(calls | others, rounds=rounds, pause=pause * (threads > 1))


def latency(race, setting, name, threads, batch=1, rounds=9, **others):
    peers = model_peers.onnxruntime, model_peers.openvino
    model = MODELS[name]
    seconds = beside(race, peers, model.path, model.feeds(batch), threads, rounds, **others)
    ratio = seconds["oarlock"] / min(seconds["onnxruntime"], seconds["openvino"])
    race.report("latency over the faster peer's", ratio, at_most=1.15)
    record(setting, name, threads, seconds)
    return seconds


@both_thread_counts
@every_model
def test_untuned(name, threads, race):
    peak = ol.load(Path(__file__).with_name("fma_peak.cc")).fma_peak
    setting = os.environ.get("OARLOCK_MAX_ISA") or "untuned"
    with ThreadPoolExecutor(threads) as pool:  # Two virtual cores may share their units.
        on_each = lambda: list(pool.map(peak, [PEAK_STEPS] * threads))  # noqa: E731
        seconds = latency(race, setting, name, threads, peak=on_each)
    flops = model_peers.flops(MODELS[name].path, MODELS[name].feeds(1))
    limit = threads * int(peak(PEAK_STEPS)[1]) / seconds["peak"]
    race.report("share of the FMA peak", flops / seconds["oarlock"] / limit)
    record(setting, name, threads, seconds | {"flops": flops, "peak": limit})


@both_thread_counts
@every_model
def test_tuned(name, threads, race, tmp_path, monkeypatch):
    monkeypatch.setenv("OARLOCK_TUNING", str(tmp_path / "tuning.txt"))
    words = ["--threads", threads, "--budget", TUNING_SECONDS]
    words += [word for op in TUNED_OPS for word in ("--op", op)]
    for index, (input_name, x) in enumerate(MODELS[name].feeds(1).items()):
        np.save(tmp_path / f"{index}.npy", x)
        words += ["--input", f"{input_name}={tmp_path}/{index}.npy"]
    command = [sys.executable, "-m", "oarlock.cli", "tune", MODELS[name].path, *map(str, words)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    latency(race, "tuned", name, threads)


@every_model
def test_batch_of_8(name, race):
    latency(race, "batch8", name, threads=2, batch=8, rounds=3)


@both_thread_counts
def test_minilm_in_float16(threads, race):
    path, feeds = model_zoo.folder("minilm_float16") / "model.onnx", MODELS["minilm"].feeds(1)
    float32 = model_peers.oarlock(MODELS["minilm"].path, feeds, threads)
    seconds = beside(race, [model_peers.onnxruntime], path, feeds, threads, 9, float32=float32)
    race.report("latency over theirs", seconds["oarlock"] / seconds["onnxruntime"], at_most=1.15)
    race.report("latency over float32's", seconds["oarlock"] / seconds["float32"], at_most=1.05)


def test_avx2_alone():
    """The peers keep their best instructions. A process chooses its target once."""
    if _native.cpu_targets()[0] != "avx512":
        pytest.skip("without AVX-512, the untuned figures are those of this CPU's best target")
    command = [sys.executable, "-m", "pytest", f"{__file__}::test_untuned"]
    subprocess.run(command, check=True, env=os.environ | {"OARLOCK_MAX_ISA": "avx2"})


# Paddle's import shrinks a later pool.
PADDLE_FIRST = """
import sys, oarlock, pytest
oarlock.get_num_threads()
import paddle
sys.exit(pytest.main(sys.argv[1:]))
"""


@both_thread_counts
@pytest.mark.parametrize("name", ["ppocr_detection", "ppocr_recognition"])
def test_beside_paddle_inference(name, threads, race, request):
    if "paddle" not in sys.modules and importlib.util.find_spec("paddle"):
        subprocess.run([sys.executable, "-c", PADDLE_FIRST, request.node.nodeid], check=True)
        return
    folder = model_zoo.folder("ppocr_paddle") / MODELS[name].stem
    seconds = beside(race, [model_peers.paddle], folder, MODELS[name].feeds(1), threads, rounds=7)
    race.report("latency over Paddle's", seconds["oarlock"] / seconds["paddle"], at_most=1)
    record("paddle", name, threads, seconds)


# A process from its imports to its first result. ru_maxrss would count its parent's memory too.
FRESH_PROCESS = """
import json, re, sys, time
import numpy as np
path, feeds = sys.argv[1], dict(np.load(sys.argv[2]))
start = time.perf_counter()
{imports}
imported = time.perf_counter()
{load}
loaded = time.perf_counter()
{run}
ran = time.perf_counter()
kib = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(json.dumps(dict(imports=imported - start, load=loaded - imported, first_run=ran - loaded,
                      peak_mib=kib / 1024)))
"""
OURS = {"imports": "from oarlock import runtime as rt", "run": "model.run(feeds)"}
LOADERS = {
    "later": OURS | {"load": "model = rt.Predictor(path, threads=1)"},
    "first": OURS | {"load": "model = rt.Predictor(path, threads=1)"},
    "uncached": OURS | {"load": "model = rt.Predictor(rt.load(path), threads=1)"},
    "onnxruntime": {
        "imports": "import onnxruntime as ort",
        "load": "options = ort.SessionOptions(); options.intra_op_num_threads = 1;"
        " model = ort.InferenceSession(path, options)",
        "run": "model.run(None, feeds)",
    },
}


@every_model
def test_load_time_and_peak_memory(name, race, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # An installed package has it.
    np.savez(tmp_path / "feeds.npz", **MODELS[name].feeds(1))
    # The cache knows a model by its path too, so it has never seen this link.
    (link := tmp_path / "model.onnx").symlink_to(MODELS[name].path)
    rt.Predictor(MODELS[name].path)
    samples = {loader: [] for loader in LOADERS}

    def contender(loader):
        def load():
            code = FRESH_PROCESS.format(**LOADERS[loader])
            path = link if loader == "first" else MODELS[name].path
            command = [sys.executable, "-c", code, path, tmp_path / "feeds.npz"]
            samples[loader].append(json.loads(subprocess.check_output(command)))
            for listing in Path(builder.cache_root()).glob("builds-*/graphs/*/files.json"):
                if json.loads(listing.read_bytes()) == [str(link)]:
                    shutil.rmtree(listing.parent)
            return samples[loader][-1]["load"]

        return load

    race({loader: contender(loader) for loader in LOADERS}, rounds=5, self_timed=True)
    medians = {
        loader: {what: statistics.median(run[what] for run in runs) for what in runs[0]}
        for loader, runs in samples.items()
    }
    for loader in ("later", "first"):
        for what in ("load", "peak_mib"):
            ratio = medians[loader][what] / medians["onnxruntime"][what]
            race.report(f"{loader} load, {what} over theirs", ratio, at_most=1)
    record("loading", name, 1, medians)
