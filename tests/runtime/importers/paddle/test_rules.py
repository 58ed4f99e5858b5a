"""Every import rule, with attributes drawn at random, against Paddle Inference."""

from importlib.util import find_spec

import numpy as np
import pytest
from paddle_exports import export

from oarlock import runtime as rt
from oarlock.runtime.importers.paddle import importer, json_format, legacy_ops, proto_format

SEED = 0
# No function of Paddle's emits `0.slice`, so test_importer.py writes that one itself.
FORMATS = {
    ".json": (json_format.parse, importer.RULES.keys() - {"0.slice"}),
    ".pdmodel": (proto_format.parse, legacy_ops.OPERATORS.keys()),
}


def operators(model):
    return FORMATS[model.suffix][0](model.read_bytes()).operators


def difference(model):
    """How the model's results differ from Paddle's, if they do."""
    arrays = {tuple(k.split()[1:]): x for k, x in np.load(model.with_name("cases.npz")).items()}
    feeds = {name: x for (side, name), x in arrays.items() if side == "in"}
    expected = [x for (side, _), x in arrays.items() if side == "out"]
    try:
        graph = rt.load(model)
        for optimize in (False, True):
            results = rt.Predictor(graph, optimize=optimize).run(feeds).values()
            for got, wanted in zip(results, expected, strict=True):
                if wanted.dtype.kind != "f":
                    np.testing.assert_array_equal(got, wanted, strict=True)
                    continue
                largest = np.abs(wanted[np.abs(wanted) < 1e30]).max(initial=1)
                np.testing.assert_allclose(got, wanted, 1e-5, 2e-5 * largest, strict=True)
    except (AssertionError, TypeError, ValueError, rt.ModelError) as error:
        inputs = [f"{x.dtype}{x.shape}" if x.size > 6 else repr(x) for x in feeds.values()]
        steps = [(op.type, op.attributes) for op in operators(model)]
        return f"{model}: {inputs} {steps}\n{error}"
    return None


@pytest.mark.skipif(not find_spec("paddle"), reason="needs Paddle")
@pytest.mark.parametrize("count", [1, pytest.param(25, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("suffix", FORMATS)
def test_every_rule_gives_what_paddle_gives(repo, tmp_path, suffix, count):
    export(tmp_path, suffix, str(SEED), str(count), script=repo / "tests/runtime/paddle_cases.py")
    models = [x.with_name(f"model{suffix}") for x in sorted(tmp_path.glob("*/cases.npz"))]
    differences = [text for model in models if (text := difference(model))]
    assert not differences, "\n\n".join(differences)
    tried = {op.type.removesuffix("_") for model in models for op in operators(model)}
    assert not FORMATS[suffix][1] - tried, "these rules have no case in paddle_cases.py"
