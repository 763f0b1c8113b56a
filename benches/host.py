"""Times Retinula's commands beside the peers, and prints the ratios as a table.

Run it through `benches/host`, which installs the peers. Arguments pick parts:
`training`, `features` or `fitting`.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import peers
import program
from peers import RbmShape
from program import SCRATCH, retinula

RBMS = [
    RbmShape("binary", 784, 500, 100, 60_000),
    RbmShape("binary", 784, 256, 10, 30_000),
    RbmShape("gaussian", 192, 300, 100, 50_000),
    RbmShape("gaussian", 3072, 1200, 64, 32_000),
    RbmShape("gaussian", 3072, 10_000, 128, 12_800),
]
# The data set, then the filters, their size, and the pool.
CONVOLUTIONS = [("fashion-mnist", 24, 7, 3), ("cifar-10", 64, 6, 3)]

Row = tuple[str, float, dict[str, float]]


def images(name: str, count: int) -> NDArray[np.uint8]:
    """The first images of a data set, which are also left in `images.npy`."""
    retinula("data", "convert", name, "--limit", count, "-o", "images.npy")
    loaded: NDArray[np.uint8] = np.load(SCRATCH / "images.npy")
    return loaded


def train(**keys: object) -> float:
    """Trains one layer on `images.npy`, and gives the seconds that the command reports."""
    return float(program.train("images.npy", {"layer": [keys]})["seconds"])


def training() -> Iterator[Row]:
    """An epoch of CD-1. Retinula's time includes its initialization; the peers' does not."""
    for shape in RBMS:
        pixels = images("fashion-mnist" if shape.values == 784 else "cifar-10", shape.images)
        if shape.values == 192:
            pixels = pixels[:, 12:20, 12:20]
            np.save(SCRATCH / "images.npy", pixels)
        data = (pixels.reshape(shape.images, -1) / 255).astype(np.float32)
        if shape.visible == "gaussian":
            data = (data - data.mean(0)) / data.std()
        keys = {"visible": shape.visible, "hidden": shape.hidden, "batch": shape.batch}
        ours = min(train(kind="rbm", epochs=1, **keys) for _ in range(3))
        loops = {
            "PyTorch": peers.torch_rbm,
            "NumPy": peers.numpy_rbm,
            "scikit-learn": peers.sklearn_rbm,
        }
        name = f"`train`, {shape.visible} {shape.values} × {shape.hidden}, batch {shape.batch}"
        yield name, ours, {peer: loop(shape, data) for peer, loop in loops.items()}


def features() -> Iterator[Row]:
    """The whole command, from its start to the synced file, against the peer's loop alone."""
    for name, filters, size, pool in CONVOLUTIONS:
        pixels = images(name, 20_000)
        train(
            kind="patch-rbm",
            filters=filters,
            size=size,
            pool=pool,
            contrast=False,
            activation="relu",
            epochs=1,
        )
        retinula("export", "model", "-o", "model.rtn")
        peer = peers.torch_features(pixels, filters, size, pool, str(SCRATCH / "peer.npy"))
        for kind, model in [("float", "model"), ("integer", "model.rtn")]:
            command = ("features", model, "images.npy", "-o", "features.npy")
            ours = peers.best_seconds(lambda: retinula(*command))  # noqa: B023
            yield (
                f"`features`, {kind}, {name}, {filters} filters of {size}×{size}",
                ours,
                {"PyTorch": peer},
            )


def fitting() -> Iterator[Row]:
    """The same objective at the same penalty. Retinula's time includes computing the features."""
    retinula("train", "fashion-mnist", "-o", "model")
    retinula("export", "model", "-o", "model.rtn")
    for count, penalty in [(1_000, 0.03), (60_000, 0.002)]:
        data = ("fashion-mnist", "--split", "train", "--limit", count)
        ours = retinula("fit", "model", *data, "--penalty", penalty, "-o", "fitted")["seconds"]
        retinula("features", "model.rtn", *data, "-o", "features.npy")
        folder = Path(retinula("data", "get", "fashion-mnist")["folder"])
        labels = peers.read_labels(folder / "train-labels-idx1-ubyte.gz")[:count]
        peer = peers.sklearn_fit(np.load(SCRATCH / "features.npy"), labels, penalty)
        yield f"`fit`, {count:,} images of 2,880 features", ours, {"scikit-learn": peer}


def main() -> None:
    """Prints the table."""
    print("| Task | Retinula | Fastest peer | Ratio |\n| --- | ---: | ---: | ---: |")
    for part in (training, features, fitting):
        for task, ours, theirs in (
            part() if part.__name__ in (sys.argv[1:] or [part.__name__]) else []
        ):
            seconds, peer = min((seconds, peer) for peer, seconds in theirs.items())
            print(
                f"| {task} | {ours:.2f} s | {peer} {seconds:.2f} s | {seconds / ours:.1f}× |",
                flush=True,
            )


if __name__ == "__main__":
    main()
