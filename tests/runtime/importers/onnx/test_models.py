"""Real models, and models from both of PyTorch's exporters, against ONNX Runtime."""

import argparse
import importlib.util
import subprocess
import sys

import model_zoo
import numpy as np
import pytest
from onnx_models import assert_agrees, normal

import oarlock as ol
from oarlock import runtime as rt

skimage = pytest.importorskip("skimage")


def page(rows, columns, *size):
    """A piece of a scanned page, as PP-OCR takes it."""
    grey = skimage.transform.resize(skimage.data.page()[rows, columns], size)
    return np.float32([grey * 2 - 1] * 3)


def test_minilm():
    def feeds(batch, length):
        ids = np.random.default_rng(length).integers(30_000, size=(batch, length))
        mask = np.arange(length) < length - np.arange(batch)[:, None]
        return {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": ids % 2,
        }

    shapes = [(1, 1), (1, 128), (3, 17), (8, 33)]
    assert_agrees(model_zoo.folder("minilm") / "model.onnx", *(feeds(*shape) for shape in shapes))


def test_minilm_in_float16_fuses_as_in_float32():
    def fused(name):
        graph = rt.Predictor(model_zoo.folder(name) / "model.onnx").graph
        return sorted(node.op for node in graph.nodes if node.op != "oarlock.cast")

    assert fused("minilm_float16") == fused("minilm")
    ids = np.random.default_rng(0).integers(30_000, size=(2, 33))
    feeds = {"input_ids": ids, "attention_mask": np.sign(ids % 9), "token_type_ids": ids % 2}
    assert_agrees(model_zoo.folder("minilm_float16") / "model.onnx", feeds, tolerance=2e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["converted", "exported"])
def test_t5_in_float16_is_as_near_to_float32_as_under_onnx_runtime(name):
    onnxruntime, tokenizers = map(pytest.importorskip, ("onnxruntime", "tokenizers"))
    folder = model_zoo.folder("t5_small")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    rows = np.reshape(tokenizer.encode(argparse.__doc__).ids[:320], (8, 1, 40))
    all_feeds = [{"source": row, "target": np.pad(row[:, :-1], [(0, 0), (1, 0)])} for row in rows]

    def logits(stem):
        session = onnxruntime.InferenceSession(folder / f"{stem}.onnx")
        return np.float32([session.run(None, feeds)[0] for feeds in all_feeds])

    exact, theirs, predictor = (
        logits("float32"),
        logits(name),
        rt.Predictor(folder / f"{name}.onnx"),
    )
    ours = np.float32([next(iter(predictor.run(feeds).values())) for feeds in all_feeds])
    assert np.linalg.norm(ours - exact) < 1.1 * np.linalg.norm(theirs - exact)
    assert np.mean(ours.argmax(-1) == exact.argmax(-1)) > 0.97


@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v2"])
def test_a_classifier(name):
    batches = [(["chelsea"], 224), (["coffee", "astronaut", "rocket"], 97)]
    feeds = [
        {"pixel_values": np.stack([model_zoo.photograph(photo, size) for photo in photos])}
        for photos, size in batches
    ]
    assert_agrees(model_zoo.folder(name) / "model.onnx", *feeds)


def test_ppocr_detection():
    whole, corner = np.s_[:, :], np.s_[:96, :128]
    batches = [[page(*whole, 192, 384)], [page(*corner, 96, 128), page(*whole, 96, 128)]]
    path = model_zoo.folder("ppocr_onnx") / "ch_PP-OCRv4_det_infer.onnx"
    assert_agrees(path, *({"x": np.stack(batch)} for batch in batches))


@pytest.mark.parametrize("name", ["ch_PP-OCRv4_rec_infer", "ch_ppocr_mobile_v2.0_cls_infer"])
def test_ppocr_on_lines_of_text(name):
    title, line = np.s_[8:38, :300], np.s_[44:66, :200]
    batches = [[page(*title, 48, 320)], [page(*title, 48, 203), page(*line, 48, 203)]]
    path = model_zoo.folder("ppocr_onnx") / f"{name}.onnx"
    assert_agrees(path, *({"x": np.stack(batch)} for batch in batches))


@pytest.mark.parametrize("exporter", ["oldest", "opset17", "dynamo"])
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("encoder", [(2, 10, 32), (5, 10, 32)]),
        ("decoder", [(1, 1, 32), (3, 21, 32)]),
        ("unet", [(1, 3, 16, 24), (3, 3, 40, 8)]),
        ("audio", [(1, 2, 50), (4, 2, 131)]),
    ],
)
def test_a_model_from_pytorch(name, shapes, exporter):
    path = model_zoo.folder("small_exports") / f"{name}_{exporter}.onnx"
    assert_agrees(path, *({"x": normal(*shape)} for shape in shapes), tolerance=1e-4)


def run_example(script, *arguments):
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_example_classifies_photographs(repo, tmp_path):
    script, folder = repo / "examples/classify_photo/classify.py", model_zoo.folder("resnet50")
    skimage.io.imsave(tmp_path / "cup.jpg", skimage.data.coffee())
    assert "cat" in run_example(script, folder)[0]
    assert "967  espresso" in run_example(script, folder, tmp_path / "cup.jpg")[0]


def test_the_example_finds_the_sentence_that_answers_its_query(repo):
    if not importlib.util.find_spec("tokenizers"):
        pytest.skip("needs tokenizers")
    model_zoo.folder("minilm")
    _, best, *others = run_example(repo / "examples/embed_sentences/embed.py")
    assert "Profile the program" in best
    assert all(float(best.split()[0]) > float(line.split()[0]) + 0.2 for line in others)


def test_the_examples_pooling_op_passes_its_check(repo):
    library = ol.load(repo / "examples/embed_sentences/pooling.cc")
    report = ol.check(library, budget=2, sanitizers=False)
    assert report.passed, report
