"""Saves Paddle models, each with what Paddle Inference makes of a few inputs, as `cases.npz`.

Paddle chooses its file format when it is imported, so each format takes a process of its own.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

# The architectures of `paddle.vision.models`, with a size that each takes. VGG, at 500 MB, has no
# operator that AlexNet lacks.
CLASSIFIERS = {
    "alexnet": 224,
    "densenet121": 64,
    "googlenet": 224,
    "inception_v3": 107,
    "LeNet": 28,
    "mobilenet_v2": 64,
    "mobilenet_v3_small": 64,
    "resnet18": 64,
    "resnext50_32x4d": 64,
    "shufflenet_v2_swish": 64,
    "squeezenet1_1": 67,
}


def export(into, suffix, *names, script=__file__):
    """Fills `into/NAME/`, with `model.json` or `model.pdmodel` as the suffix says."""
    environment = {**os.environ, "FLAGS_enable_pir_api": str(int(suffix == ".json"))}
    subprocess.run([sys.executable, script, into, suffix, *names], env=environment, check=True)


def record(model, examples):
    """Each example has the inputs by name."""
    from paddle import inference

    config = inference.Config(str(model), str(model.with_suffix(".pdiparams")))
    config.disable_glog_info()
    config.disable_onednn()
    config.switch_ir_optim(False)
    predictor = inference.create_predictor(config)
    arrays = {}
    for case, inputs in enumerate(examples):
        for name in predictor.get_input_names():
            predictor.get_input_handle(name).copy_from_cpu(inputs[name])
            arrays[f"{case} in {name}"] = inputs[name]
        predictor.run()
        for i, name in enumerate(predictor.get_output_names()):
            arrays[f"{case} out {i}"] = predictor.get_output_handle(name).copy_to_cpu()
    np.savez(model.with_name("cases.npz"), **arrays)


def _classifier(name):
    """Random weights. Fitting the batch norms to a batch keeps the activations in range."""
    import paddle

    model, size = getattr(paddle.vision.models, name)(num_classes=10), CLASSIFIERS.get(name, 96)
    channels = 1 if name == "LeNet" else 3
    for layer in model.sublayers():
        if hasattr(layer, "_momentum"):
            layer._momentum = 0.0
    with paddle.no_grad():
        model(paddle.randn([4, channels, size, size]))
    if name == "mobilenet_v1":
        return model, [None, 3, None, None], [(1, 3, 224, 224), (3, 3, 96, 65), (2, 3, 32, 160)]
    return model, [None, channels, size, size], [(n, channels, size, size) for n in (1, 2)]


def _main(into, suffix, *names):
    import paddle

    for name in names:
        paddle.seed(0)
        if name in CLASSIFIERS or name == "mobilenet_v1":
            model, dims, shapes = _classifier(name)
        else:
            from paddle_layers import LAYERS

            model, dims, shapes = LAYERS[name]()
        model.eval()
        path = Path(into, name, "model")
        paddle.jit.save(model, str(path), [paddle.static.InputSpec(dims, "float32", "x")])
        rng = np.random.default_rng(0)
        record(
            path.with_suffix(suffix), [{"x": rng.standard_normal(s, np.float32)} for s in shapes]
        )


if __name__ == "__main__":
    _main(*sys.argv[1:])
