"""A training step beside eager PyTorch's: forward, backward and SGD with momentum, at batch 64."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

BATCH = 64


def batch_for(network):
    rng = np.random.default_rng(0)
    shape = (BATCH, 784) if network == "mlp" else (BATCH, 28, 28, 1)
    return rng.random(shape, np.float32), rng.integers(0, 10, BATCH)


def layers(nn, relu, network):
    """Both frameworks spell these alike."""
    if network == "mlp":
        return nn.Linear(784, 256), relu(), nn.Linear(256, 128), relu(), nn.Linear(128, 10)
    return (
        *(nn.Conv2d(1, 6, 5, padding=2), relu(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), relu(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), relu(), nn.Linear(120, 84), relu(), nn.Linear(84, 10)),
    )


def our_step(network, threads):
    import oarlock as ol
    from oarlock.runtime import nn

    ol.set_num_threads(threads)
    x, labels = batch_for(network)
    model = nn.Sequential(*layers(nn, lambda: ol.ops.relu, network))
    optimizer = nn.SGD(model, lr=1e-3, momentum=0.9, weight_decay=1e-4)
    both = nn.value_and_grad(model, lambda x, labels: ol.ops.cross_entropy(model(x), labels))
    return lambda: optimizer.step(both(x, labels)[1])


def torchs_step(network, threads, channels_last=False):
    import torch

    torch.set_num_threads(threads)
    x, labels = map(torch.from_numpy, batch_for(network))
    model = torch.nn.Sequential(*layers(torch.nn, torch.nn.ReLU, network))
    if network == "lenet":
        layout = torch.channels_last if channels_last else torch.contiguous_format
        x, model = (
            x.reshape(BATCH, 1, 28, 28).to(memory_format=layout),
            model.to(memory_format=layout),
        )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, weight_decay=1e-4)

    def step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return step


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("network", ["mlp", "lenet"])
def test_step(race, workers_apart, network, threads):
    pytest.importorskip("torch")
    contenders = {"oarlock": our_step(network, threads), "torch": torchs_step(network, threads)}
    if network == "lenet":
        contenders["torch, channels last"] = torchs_step(network, threads, channels_last=True)
    for step in contenders.values():
        step()
    with workers_apart():
        seconds = race(contenders, rounds=11, calls=8, pause=0.02 if threads > 1 else 0)
    ours = seconds.pop("oarlock")
    race.report("time over torch's faster", ours / min(seconds.values()), at_most=1)


def resident(field):
    [line] = (x for x in Path("/proc/self/status").read_text().splitlines() if x.startswith(field))
    return int(line.split()[1]) / 1024


def measure_memory(maker, network, steps):
    """Prints MiB: the peak, what 100 steps add to a ready model, and what more steps add."""
    step = globals()[maker](network, 1)
    before = resident("VmRSS")
    for _ in range(100):
        step()
    peak, settled = resident("VmHWM"), resident("VmRSS")
    for _ in range(int(steps)):
        step()
    print(peak, peak - before, resident("VmRSS") - settled)


def memory_of(maker, network, steps=0):
    command = [sys.executable, __file__, maker, network, str(steps)]
    return [*map(float, subprocess.check_output(command).split())]


@pytest.mark.parametrize("network", ["mlp", "lenet"])
def test_memory(race, benchmark, network):
    pytest.importorskip("torch")
    our_step(network, 1)()  # builds the built-ins
    ours = benchmark.pedantic(memory_of, ("our_step", network, 10_000), rounds=1)
    theirs = memory_of("torchs_step", network)
    for title, a, b in zip(("peak", "added by the steps"), ours, theirs, strict=False):
        race.report(f"{network}, {title}: {a:.1f} MiB over torch's {b:.1f}", a / b, at_most=1)
    race.report(f"{network}, MiB added by 10,000 more steps", ours[2], at_most=1)


if __name__ == "__main__":
    measure_memory(*sys.argv[1:])
