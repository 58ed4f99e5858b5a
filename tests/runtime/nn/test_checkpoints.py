"""Checkpoints."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from oarlock import runtime as rt
from oarlock.runtime import nn

FIXTURE = Path(__file__).parent.parent / "fixtures" / "checkpoint_v1.safetensors"


def fresh(seed=None, width=6):
    layers = nn.Linear(4, width, rng=seed), nn.BatchNorm(width), nn.Dropout(rng=seed)
    model = nn.Sequential(*layers, nn.Linear(width, 3, rng=seed))
    return model, nn.Adam(model, lr=0.05, max_norm=1)


def train(path, steps):
    """Goes on from the checkpoint, if there is one, and saves one after each step."""
    model, optimizer = fresh(None if path.exists() else 0)
    done = nn.load_checkpoint(path, model, optimizer)["steps"] if path.exists() else 0
    both = nn.value_and_grad(model, lambda x, y: ol.ops.cross_entropy(model(x), y))
    for step in range(done, steps):
        x = np.random.default_rng(step).standard_normal((16, 4), np.float32)
        optimizer.step(both(x, x[:, :3].argmax(1))[1])
        optimizer.lr *= 0.99
        nn.save_checkpoint(path, model, optimizer, {"steps": step + 1})
        print(step, flush=True)
    return model


def test_a_killed_run_resumes_to_the_same_bits(tmp_path):
    path = tmp_path / "killed é $.safetensors"
    with subprocess.Popen([sys.executable, __file__, path], stdout=subprocess.PIPE) as child:
        for _ in range(5):
            assert child.stdout.readline()
        child.kill()
    assert child.returncode == -signal.SIGKILL
    steps = nn.load_checkpoint(path, fresh()[0])["steps"] + 10
    np.testing.assert_equal(train(path, steps).state(), train(tmp_path / "whole", steps).state())
    assert path.read_bytes() == (tmp_path / "whole").read_bytes()


def test_version_1_opens():
    model, optimizer = fresh()
    assert nn.load_checkpoint(FIXTURE, model, optimizer) == {"steps": 3}
    assert optimizer.lr == pytest.approx(0.05 * 0.99**3) and optimizer.betas == (0.9, 0.999)
    assert optimizer.state["layers.0.weight"]["steps"] == 3
    assert model[2].seed == fresh(0)[0][2].seed + 3


def test_version_2_opens_and_is_written_for_later_dtypes(tmp_path):
    stored = FIXTURE.with_name("checkpoint_v2.safetensors")
    arrays = {"poles": np.zeros(2, complex), "packed": np.zeros(1, np.uint32)}
    nn.load_checkpoint(stored, arrays)
    assert [x.tolist() for x in arrays.values()] == [[0.1 + 0.2j, -3j], [2**32 - 1]]
    nn.save_checkpoint(tmp_path / "again", arrays)
    assert (tmp_path / "again").read_bytes() == stored.read_bytes()


def test_the_safetensors_library_reads_it(tmp_path):
    load_file = pytest.importorskip("safetensors.numpy").load_file
    model = train(tmp_path / "c", 1)
    tensors = load_file(tmp_path / "c")
    np.testing.assert_array_equal(tensors["model.layers.3.weight"], model[3].weight)
    assert tensors["optimizer.square.layers.3.weight"].shape == (6, 3)


def test_a_dict_of_arrays_is_restored_in_place(tmp_path):
    params = {"w": np.ones(2)}
    optimizer = nn.SGD(params, lr=1, momentum=0.5)
    optimizer.step({"w": np.ones(2)})
    nn.save_checkpoint(tmp_path / "c", params, optimizer, {"loss": np.float32(2)})
    other = nn.SGD({"w": (w := np.full(2, 9.0))}, lr=7)
    assert nn.load_checkpoint(tmp_path / "c", other.model, other) == {"loss": 2}
    other.step({"w": np.ones(2)})
    assert w.tolist() == [-1.5, -1.5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-4], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: data.replace(b'checkpoint":"1"', b'checkpoint":"3"'), "version 3"),
        (lambda data: data.replace(b"oarlock.checkpoint", b"another.checkpoint"), "without an"),
        (lambda data: data.replace(b"model.layers.3.bias", b"model.layers.4.bias"), "lacks"),
        (lambda data: data.replace(b"square.layers.3", b"squire.layers.3"), "lacks square"),
        (lambda data: data.replace(b"Adam", b"Lion"), "state of Lion"),
        (lambda data: data.replace(b"[0.9,", b"[9.0,"), "damaged.*beta1"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(tmp_path, change, message):
    (tmp_path / "c").write_bytes(change(FIXTURE.read_bytes()))
    model, optimizer = fresh(1)
    with pytest.raises(rt.ModelError, match=message):
        nn.load_checkpoint(tmp_path / "c", model, optimizer)
    np.testing.assert_equal(model.state(), fresh(1)[0].state())
    assert optimizer.lr == 0.05 and not optimizer.state


def test_another_shape_is_named():
    with pytest.raises(rt.ModelError, match=r"layers.0.weight is float32 \(4, 6\), not .*\(4, 5\)"):
        nn.load_checkpoint(FIXTURE, fresh(width=5)[0])


def test_a_save_that_fails_keeps_the_last_checkpoint(tmp_path):
    model = train(tmp_path / "c", 1)
    with pytest.raises(TypeError, match="JSON cannot hold"):
        nn.save_checkpoint(tmp_path / "c", model, progress={"model": model})
    assert nn.load_checkpoint(tmp_path / "c", model) == {"steps": 1}
    assert [path.name for path in tmp_path.iterdir()] == ["c"]


if __name__ == "__main__":
    train(Path(sys.argv[1]), 100_000)
