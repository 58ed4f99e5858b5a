"""Quantised models beside ONNX Runtime's INT8, and beside our own float32."""

import functools
from pydoc_data.topics import topics

import model_peers
import model_zoo
import numpy as np
import pytest
from model_peers import MODELS

from oarlock import runtime as rt

# ONNX Runtime's forms of each model, and the one of them that uses only ONNX's own operators.
THEIRS = {"resnet50": ("static",), "minilm": ("hub", "dynamic")}
STANDARD = {"resnet50": "static", "minilm": "hub"}

every_model = pytest.mark.parametrize("name", THEIRS)


@pytest.fixture(autouse=True)
def _no_tuning_file(monkeypatch):
    monkeypatch.setenv("OARLOCK_TUNING", "off")


@functools.cache
def quantized(name):
    """ResNet-50 sees the pictures that ONNX Runtime was calibrated on."""
    feeds = model_zoo.calibration_crops() if name == "resnet50" else None
    return rt.quantize(MODELS[name].path, feeds)


def their_file(name, form):
    return model_zoo.folder(f"{name}_int8") / f"{form}.onnx"


def session(path, threads, sizes=()):
    ort = pytest.importorskip("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    for dim, size in sizes:
        options.add_free_dimension_override_by_name(dim, size)
    return ort.InferenceSession(path, options)


def held_out(name):
    """Pictures that no calibration has seen, or paragraphs of Python's own manual."""
    if name == "resnet50":
        pictures = "cell", "chelsea", "coffee", "coins", "gravel", "stereo_motorcycle"
        return list(model_zoo.crops(*pictures, each=8))
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer.from_file(str(model_zoo.folder(name) / "tokenizer.json"))
    tokenizer.no_padding()
    texts = [
        text for key in sorted(topics) for text in topics[key].split("\n\n") if len(text) > 200
    ]
    all_ids = [np.array([tokenizer.encode(text).ids]) for text in texts[::10][:48]]
    return [{"input_ids": x, "attention_mask": x * 0 + 1, "token_type_ids": x * 0} for x in all_ids]


@pytest.mark.parametrize("threads", [1, 2], ids=["1thread", "2threads"])
@every_model
def test_latency(name, threads, race):
    model, feeds = MODELS[name], MODELS[name].feeds(1)
    sizes = [
        (dim, size)
        for spec in quantized(name).inputs
        for dim, size in zip(spec.shape, feeds[spec.name].shape, strict=True)
        if isinstance(dim, str)
    ]
    ours = {
        "oarlock": quantized(name),
        "oarlock on their file": their_file(name, STANDARD[name]),
        "float32": model.path,
    }
    theirs = {
        f"onnxruntime {x}": session(their_file(name, x), threads, sizes) for x in THEIRS[name]
    }
    calls = {who: model_peers.oarlock(graph, feeds, threads) for who, graph in ours.items()}
    calls |= {who: functools.partial(peer.run, None, feeds) for who, peer in theirs.items()}
    # Idle workers spin for a while, and would take a core from the next contender.
    seconds = race(calls, rounds=11, pause=0.1 * (threads > 1))
    fastest = min(seconds[who] for who in theirs)
    race.report("latency over ONNX Runtime's", seconds["oarlock"] / fastest, at_most=1)
    race.report("the same, on their file", seconds["oarlock on their file"] / fastest)
    speed_up = seconds["float32"] / seconds["oarlock"]
    race.report("speed over float32's", speed_up, at_least=1.5 if name == "resnet50" else None)


@every_model
def test_size_and_agreement(name, race, tmp_path):
    race({"rt.quantize": lambda: quantized.__wrapped__(name)}, rounds=1)
    quantized(name).save(path := tmp_path / "model.oarlock")
    size = path.stat().st_size / MODELS[name].path.stat().st_size
    race.report("size over float32's", size, at_most=0.27)

    all_feeds = held_out(name)

    def results(run):
        outputs = [run(feeds) for feeds in all_feeds]
        return np.concatenate([y.reshape(-1, y.shape[-1]) for y in outputs])

    def of_ours(model):
        predictor = rt.Predictor(model)
        return results(lambda feeds: next(iter(predictor.run(feeds).values())))

    def of_theirs(form):
        peer = session(their_file(name, form), 2)
        return results(lambda feeds: peer.run(None, feeds)[0])

    expected, got = of_ours(MODELS[name].path), {"oarlock": of_ours(path)}
    got |= {f"onnxruntime {form}": of_theirs(form) for form in THEIRS[name]}
    # An offset that all of ResNet-50's logits share means nothing, and would hide the error.
    spread = np.linalg.norm(expected - expected.mean(-1, keepdims=True))
    errors = {who: np.linalg.norm(y - expected) / spread for who, y in got.items()}
    for who, y in got.items():
        race.report(f"relative error, {who}", errors[who])
        if name == "resnet50":
            race.report(f"same class, {who}", np.mean(y.argmax(1) == expected.argmax(1)))
    ours = errors.pop("oarlock")
    race.report("error over ONNX Runtime's least", ours / min(errors.values()), at_most=1)
