"""Times Retinula's commands beside the peers, and prints the ratios as tables.

Run it through `benches/host`, which installs the peers. Arguments pick parts:
`training`, `features` or `fitting`.
"""

import json
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from scipy.special import expit

import peers
from peers import Floats, RbmShape
from program import SCRATCH, measured, retinula, row, table, train, write_recipe

# Each with the data set and the size that give its images.
RBMS = [
    (RbmShape("binary", 784, 500, 100, 58_000), "mnist", "28"),
    (RbmShape("binary", 784, 256, 10, 30_000), "mnist", "28"),
    (RbmShape("gaussian", 192, 300, 100, 48_000), "cifar-10", "8"),
    (RbmShape("gaussian", 3072, 10_000, 128, 12_800), "cifar-10", "32"),
    (RbmShape("binary", 8000, 20_000, 128, 6400), "caltech-101", "80x100x1"),
    (RbmShape("binary", 361, 1111, 37, 37_000), "fashion-mnist", "19"),
    (RbmShape("gaussian", 867, 2500, 250, 25_000), "cifar-10", "17"),
    (RbmShape("gaussian", 3072, 1200, 64, 32_000), "cifar-10", "32"),
    (RbmShape("binary", 1024, 4000, 20, 10_000), "cifar-10", "32x32x1"),
]
HELD_OUT = 1000
# The data set, then the filters, their size, and the pool.
CONVOLUTIONS = [("fashion-mnist", 24, 7, 3), ("cifar-10", 64, 6, 3), ("cifar-10", 37, 5, 2)]


def images(name: str, count: int, *options: object) -> NDArray[np.uint8]:
    """The first images of a data set, which are also left in `images.npy`."""
    # All of Caltech 101's pictures, as its named split has too few.
    data = retinula("data", "get", name)["folder"] if name == "caltech-101" else name
    retinula("data", "convert", data, "--limit", count, *options, "-o", "images.npy")
    loaded: NDArray[np.uint8] = np.load(SCRATCH / "images.npy")
    return loaded


def stored() -> tuple[dict[str, Floats], dict[str, float]]:
    """The tensors and the settings of the only layer of `model`."""
    with safe_open(SCRATCH / "model", "np") as file:
        names = ("weights", "visible_bias", "hidden_bias", "input_mean", "input_scale")
        tensors = {name: file.get_tensor(f"layer0.{name}") for name in names}
        return tensors, json.loads(file.metadata()["retinula"])["model"]["layers"][0]["recipe"]


def reconstruction_error(shape: RbmShape, rbm: dict[str, Floats], rows: Floats) -> float:
    """The mean squared error of the mean-field reconstruction, over the rows' variance."""
    hidden = expit((rows - rbm["input_mean"]) @ rbm["weights"].T + rbm["hidden_bias"])
    down = hidden @ rbm["weights"] + rbm["visible_bias"]
    down = expit(down) if shape.visible == "binary" else down + rbm["input_mean"]
    return float(np.square(down - rows).mean() / rows.var(0).mean())


def training() -> None:
    """An epoch of CD-1. Retinula's time includes its initialization; the peers' does not."""
    speed = ("Retinula, images/s", "Fastest peer", "Ratio")
    table("Shape", *speed, "Held-out error", "In floats", "Peak memory, MB", "Allowed")
    for shape, name, size in RBMS:
        pixels = images(name, shape.images + HELD_OUT, "--size", size)
        np.random.default_rng(0).shuffle(pixels)
        np.save(SCRATCH / "images.npy", pixels[: shape.images])
        layer = {"visible": shape.visible, "hidden": shape.hidden, "batch": shape.batch}
        write_recipe({"layer": [{"kind": "rbm", "epochs": 1, **layer}]})
        command = ("train", "images.npy", "--recipe", "recipe.toml", "-o", "model")
        runs = [measured(*command) for _ in range(1 if shape.hidden > 10_000 else 3)]
        ours = min(run[0]["seconds"] for run in runs)

        rbm, keys = stored()
        values = pixels.reshape(len(pixels), -1) * (rbm["input_scale"] / np.float32(255))
        rbm["input_mean"] *= rbm["input_scale"]
        data, held_out = values[: shape.images], values[shape.images :]
        twin = peers.torch_twin(shape, data, keys)
        errors = [f"{reconstruction_error(shape, each, held_out):.4f}" for each in (rbm, twin)]

        if shape.visible == "gaussian":
            data = data - data.mean(0)
        loops = {
            "PyTorch": peers.torch_rbm,
            "NumPy": peers.numpy_rbm,
            "scikit-learn": peers.sklearn_rbm,
        }
        seconds, peer = min((loop(shape, data), peer) for peer, loop in loops.items())
        allowed = shape.values * (shape.images + 3 * 4 * shape.hidden) + 10**8
        row(
            f"{shape.visible.title()} {shape.values} × {shape.hidden}, batch {shape.batch}",
            f"{shape.images / ours:,.0f}",
            f"{peer} {shape.images / seconds:,.0f}",
            f"{seconds / ours:.1f}×",
            *errors,
            *[f"{size / 1e6:,.0f}" for size in (max(run[2] for run in runs), allowed)],
        )


def compare(task: str, ours: float, theirs: float) -> None:
    """Prints two times and their ratio."""
    row(task, f"{ours:.3f} s", f"{theirs:.3f} s", f"{theirs / ours:.1f}×")


def features() -> None:
    """The whole command, from its start to the synced file, against the peer's loop alone."""
    table("`features`", "Retinula", "PyTorch", "Ratio")
    for name, filters, size, pool in CONVOLUTIONS:
        pixels = images(name, 20_000)
        layer = {"filters": filters, "size": size, "pool": pool, "epochs": 1}
        plain = {"kind": "patch-rbm", "contrast": False, "activation": "relu"}
        train("images.npy", {"layer": [plain | layer]})
        retinula("export", "model", "-o", "model.rtn")
        peer = peers.torch_features(pixels, filters, size, pool, str(SCRATCH / "features.npy"))
        for kind, model in [("Float", "model"), ("Integer", "model.rtn")]:
            command = ("features", model, "images.npy", "-o", "features.npy")
            ours = peers.best_seconds(lambda: retinula(*command), runs=6)  # noqa: B023
            compare(f"{kind}, {name}, {filters} filters of {size}×{size}, pool {pool}", ours, peer)


def fitting() -> None:
    """The same objective at the same penalty, on features that are already computed."""
    table("`fit`", "Retinula", "scikit-learn", "Ratio")
    retinula("train", "fashion-mnist", "-o", "model")
    retinula("export", "model", "-o", "model.rtn")
    folder = Path(retinula("data", "get", "fashion-mnist")["folder"])
    labels = peers.read_labels(folder / "train-labels-idx1-ubyte.gz")
    for count, penalty in [(1_000, 0.03), (7_000, 0.01), (60_000, 0.002)]:
        data = ("fashion-mnist", "--split", "train", "--limit", count)
        command = ("fit", "model", *data, "--penalty", penalty, "-o", "fitted")
        runs = [retinula(*command) for _ in range(3)]
        retinula("features", "model.rtn", *data, "-o", "features.npy")
        values = np.load(SCRATCH / "features.npy")
        peer = peers.best_seconds(lambda: peers.sklearn_fit(values, labels[:count], penalty))  # noqa: B023
        task = f"{count:,} images of {values.shape[1]:,} features"
        compare(task, min(run["seconds"] - run["feature_seconds"] for run in runs), peer)
        compare("The same, with computing them", min(run["seconds"] for run in runs), peer)


if __name__ == "__main__":
    for part in (training, features, fitting):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
