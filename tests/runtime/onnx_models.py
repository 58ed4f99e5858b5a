"""Small ONNX models written as text, and the comparison with ONNX Runtime."""

import numpy as np
import pytest

from oarlock import runtime as rt

onnx = pytest.importorskip("onnx")


def parse(text, opset=17, domains=(), **weights):
    """A model from a graph in ONNX's text syntax, without its name."""
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in domains)])
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g {text}")
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
    model.graph.initializer.extend(tensors)
    return model


def save(model, folder, name="model.onnx"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(model.SerializeToString())
    return folder / name


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_agrees(path, *all_feeds, tolerance=1e-3):
    """Optimised and not, each output is within `tolerance` of ONNX Runtime's largest."""
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session, graph = onnxruntime.InferenceSession(path, options), rt.load(path)
    all_expected = [session.run(None, feeds) for feeds in all_feeds]
    for optimize in (False, True):
        predictor = rt.Predictor(graph, optimize=optimize)
        for feeds, expected in zip(all_feeds, all_expected, strict=True):
            outputs = predictor.run(feeds)
            assert list(outputs) == [output.name for output in session.get_outputs()]
            for (name, got), wanted in zip(outputs.items(), expected, strict=True):
                bound = tolerance * np.abs(wanted).max(initial=0) * (wanted.dtype.kind == "f")
                note = f"{name}, optimize={optimize}"
                np.testing.assert_allclose(got, wanted, 0, bound, False, note, strict=True)
