"""Paddle's own files, against Paddle Inference, or against ONNX Runtime on the ONNX twin."""

import model_zoo
import numpy as np
import pytest
from paddle_exports import CLASSIFIERS

from oarlock import runtime as rt


def assert_close(results, expected, tolerance):
    for (name, got), wanted in zip(results.items(), expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
        np.testing.assert_allclose(got, wanted, 0, tolerance * abs(wanted).max(), err_msg=name)


def assert_agrees_with_paddle(folder, tolerance):
    graph, cases = rt.load(folder), {}
    for key, array in np.load(folder / "cases.npz").items():
        case, side, name = key.split()
        cases.setdefault(case, {"in": {}, "out": {}})[side][name] = array
    assert len(cases) > 1
    for optimize in (False, True):
        predictor = rt.Predictor(graph, optimize=optimize)
        for case in cases.values():
            assert_close(predictor.run(case["in"]), case["out"].values(), tolerance)
    return predictor.graph


def test_mobilenet_v1_is_its_convolutions_and_little_else():
    graph = assert_agrees_with_paddle(model_zoo.folder("paddle_mobilenet") / "mobilenet_v1", 1e-3)
    others = [node.op.removeprefix("oarlock.") for node in graph.nodes if "conv" not in node.op]
    assert others == ["transpose", "adaptive_average_pool", "reshape", "matmul"]


@pytest.mark.parametrize(
    "name", ["json/windows", "json/sequences", "json/elements", "pdmodel/windows", "pdmodel/legacy"]
)
def test_each_operator(name):
    assert_agrees_with_paddle(model_zoo.folder("paddle_small") / name, 1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("suffix", ["json", "pdmodel"])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_of_paddle_vision(name, suffix):
    assert_agrees_with_paddle(model_zoo.folder("paddle_vision") / suffix / name, 1e-3)


@pytest.mark.parametrize(
    ("name", "twin", "shapes"),
    [
        ("ch_PP-OCRv4_det_infer", "ch_PP-OCRv4_det_infer", [(1, 192, 384), (2, 96, 128)]),
        ("ch_PP-OCRv4_rec_infer", "ch_PP-OCRv4_rec_infer", [(1, 48, 320), (3, 48, 203)]),
        ("ch_ppocr_mobile_v2_cls_infer", "ch_ppocr_mobile_v2.0_cls_infer", [(2, 48, 192)]),
    ],
)
def test_ppocr(name, twin, shapes):
    onnxruntime, skimage = pytest.importorskip("onnxruntime"), pytest.importorskip("skimage")
    predictor = rt.Predictor(model_zoo.folder("ppocr_paddle") / name / "inference.pdmodel")
    peer = onnxruntime.InferenceSession(model_zoo.folder("ppocr_onnx") / f"{twin}.onnx")
    for batch, height, width in shapes:
        pieces = [
            skimage.data.page()[8 + 36 * i :][: height * 5 // 8, :width] for i in range(batch)
        ]
        greys = [skimage.transform.resize(piece, (height, width)) for piece in pieces]
        feeds = {"x": np.float32([[grey * 2 - 1] * 3 for grey in greys])}
        expected = peer.run(None, feeds)
        assert expected[0].max() > 0.5
        assert_close(predictor.run(feeds), expected, 1e-3)
