"""The training loop of both examples, with a progress bar, checkpoints and a plot of the curves."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

import oarlock as ol
from oarlock.runtime import nn


class Examples(NamedTuple):
    images: NDArray[np.float32]
    labels: NDArray[np.int64]


def accuracy(model: Any, examples: Examples, batch: int = 100) -> float:
    starts = range(0, len(examples.labels), batch)
    guesses = np.concatenate([model(examples.images[i : i + batch]).argmax(1) for i in starts])
    return float(np.mean(guesses == examples.labels))


def fit(
    model: Any,
    optimizer: nn.SGD | nn.Adam,
    training: Examples,
    held_out: Examples,
    *,
    epochs: int,
    batch: int,
    folder: Path,
) -> None:
    """Trains the model, and leaves it in eval mode. Run again, it goes on from its checkpoint."""
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint = folder / "checkpoint.safetensors"
    history: dict[str, list[float]] = {"losses": [], "accuracies": []}
    first_rate = optimizer.lr
    if checkpoint.exists():
        history = nn.load_checkpoint(checkpoint, model, optimizer)
        print(f"going on from {checkpoint}")

    step = nn.value_and_grad(model, lambda x, labels: ol.ops.cross_entropy(model(x), labels))
    console = Console(stderr=True)
    for epoch in range(len(history["accuracies"]), epochs):
        # The order and the rate follow from the epoch alone, so a resumed run repeats them.
        order = np.random.default_rng(epoch).permutation(len(training.labels))
        optimizer.lr = first_rate * (1 - epoch / epochs)
        batches = order[: len(order) // batch * batch].reshape(-1, batch)
        title, hidden = f"epoch {epoch + 1}", not console.is_terminal
        model.train()
        for chosen in track(batches, title, console=console, transient=True, disable=hidden):
            loss, grads = step(training.images[chosen], training.labels[chosen])
            optimizer.step(grads)
            history["losses"].append(float(loss))
        history["accuracies"].append(accuracy(model.eval(), held_out))
        nn.save_checkpoint(checkpoint, model, optimizer, history)
        mean = np.mean(history["losses"][-len(batches) :])
        print(f"{title}: loss {mean:.3f}, held-out accuracy {history['accuracies'][-1]:.1%}")
    model.eval()
    plot(history["losses"], history["accuracies"], folder / "curves.png")


def plot(losses: list[float], accuracies: list[float], path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(np.linspace(0, len(accuracies), len(losses)), losses, linewidth=0.7)
    left.set(xlabel="epoch", ylabel="loss of a training batch", yscale="log")
    right.plot(range(1, len(accuracies) + 1), 100 * np.array(accuracies), marker="o")
    right.set(xlabel="epoch", ylabel="held-out accuracy, %")
    figure.savefig(path, dpi=110)
