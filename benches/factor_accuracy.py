"""Test accuracy of `cfa` recipes. Their settings were chosen on training images alone."""

import gzip
import shutil
import tomllib
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from scipy.ndimage import affine_transform

from program import ROOT, SCRATCH, retinula, row, spread, table, train, verify_on_boards

Keys = dict[str, Any]

SEEDS = (0, 1)
RANDOM: Keys = {"start": "noise", "warm_up": 0, "epochs": 0}
METHODS: dict[str, Keys] = {
    "Gibbs": {"inference": "gibbs"},
    "Batch VB": {"inference": "vb"},
    "Online VB": {"inference": "online-vb"},
    "Random filters": RANDOM,
}
DIGITS: Keys = {"kind": "cfa", "size": 7, "contrast_size": 5, "threshold": 2}


def used() -> str:
    """The filters that each `cfa` layer of `model` uses."""
    layers = retinula("inspect", "model")["layers"]
    return " + ".join(str(layer["filters_used"]) for layer in layers if layer["kind"] == "cfa")


def error(recipe: Keys, head: str, seed: int, labelled: str = "mnist") -> float:
    """Trains and fits `model`, and gives its test error: in integers if a chip can run it."""
    train("mnist", recipe, "--seed", seed)
    retinula("fit", "model", labelled, "--head", head, "-o", "model", "--seed", seed)
    if head == "linear":
        retinula("export", "model", "-o", "model.rtn")
    accuracy = retinula("eval", "model.rtn" if head == "linear" else "model", "mnist")["accuracy"]
    return 1 - float(accuracy)


def mnist() -> None:
    """The paper's two layers by each method, and the best recipe, with an SVM."""

    def two_layers(keys: Keys) -> Keys:
        lower = {**DIGITS, "filters": 24, "pool": 3, **keys}
        upper = {"kind": "cfa", "filters": 64, "size": 6, "pool": 2, **keys}
        return {"layer": [lower, upper], "features": {}}

    best = {**DIGITS, "filters": 64, "pool": 2, "average": 3, "passes": 3}
    recipes = {f"Two layers: {name}": two_layers(keys) for name, keys in METHODS.items()} | {
        "Two layers: online VB, the paper's pooling": two_layers({"activation": "largest"}),
        "Best: online VB": {"layer": [best]},
        "Best: random filters": {"layer": [best | RANDOM]},
    }
    table("Recipe", "Test error", "Filters used, last seed")
    for name, recipe in recipes.items():
        row(name, spread([error(recipe, "svm", seed) for seed in SEEDS]), used())


def distort(copies: int) -> None:
    """Writes `distorted.npz`: MNIST's training digits, and copies under small affine maps."""
    retinula("data", "convert", "mnist", "-o", "digits.npy")
    digits = np.load(SCRATCH / "digits.npy")[..., 0]
    folder = Path(retinula("data", "get", "mnist")["folder"])
    labels = gzip.decompress((folder / "train-labels-idx1-ubyte.gz").read_bytes())[8:]
    random, centre, images = np.random.default_rng(0), np.full(2, 13.5), list(digits)
    for digit in copies * list(digits):
        matrix = np.eye(2) + random.uniform(-0.12, 0.12, (2, 2))
        shift = centre - matrix @ centre + random.uniform(-1, 1, 2)
        images.append(affine_transform(digit, matrix, shift, order=1))
    np.savez(SCRATCH / "distorted.npz", x=images, y=(copies + 1) * list(labels))


def chip() -> None:
    """Rebuilds `models/mnist.rtn`, which is that of the first seed, and verifies it."""
    recipe = tomllib.loads((ROOT / "models/recipes/mnist.toml").read_text())
    lower, upper = recipe["layer"]
    random = recipe | {"layer": [lower | RANDOM, upper | {"epochs": 0}]}
    distort(2)
    table("Filters", "The head's images", "Seed", "Test error")
    runs = [("Random", random, "distorted.npz", 0), ("Learned", recipe, "mnist", 0)]
    runs += [("Learned", recipe, "distorted.npz", seed) for seed in reversed(SEEDS)]
    for name, keys, labelled, seed in runs:
        row(name, labelled, seed, f"{error(keys, 'linear', seed, labelled):.2%}")
    cost = retinula("export", "model", "-o", "model.rtn", "--flash", "64K", "--ram", "12K")
    shutil.copy(SCRATCH / "model.rtn", ROOT / "models/mnist.rtn")
    print({key: cost[key] for key in ("flash_bytes", "ram_bytes", "macs", "features")})
    verify_on_boards("mnist", 200)


def passes() -> None:
    """What more passes of the chip's encoder give and cost."""
    labels = ("Error, all labels", "Error, 100 labels", "Reconstruction RMS, levels")
    table("Passes", *labels, "Cortex-M4 instructions", "Scratch, bytes")
    for count, reconstruct in [(1, False), (1, True), (3, True), (10, True)]:
        layer = {**DIGITS, "pool": 2, "average": 3, "passes": count, "reconstruct": reconstruct}
        every = error({"layer": [layer]}, "linear", 0)
        run = retinula("verify", "model.rtn", "mnist", "--board", "qemu-m4", "--limit", 20)
        scratch = retinula("inspect", "model.rtn")["ram_bytes"]
        few = []
        for seed in range(10):
            retinula("fit", "model", "mnist", "--labels-per-class", 10, "--seed", seed, "-o", "few")
            retinula("export", "few", "-o", "few.rtn")
            few.append(1 - retinula("eval", "few.rtn", "mnist")["accuracy"])
        rms = "none"
        if reconstruct:
            retinula("features", "few.rtn", "mnist", "-o", "x.npy", "--errors", "errors.npy")
            rms = f"{np.sqrt(np.load(SCRATCH / 'errors.npy').mean()):.1f}"
        row(
            count,
            f"{every:.2%}",
            f"{mean(few):.1%}",
            rms,
            f"{run['instructions']:,}",
            f"{scratch:,}",
        )


def split_caltech() -> None:
    """Links 30 random pictures a class into `caltech/train`, and up to 30 others into `test`.

    The settings were chosen on each class's first 30, so none of those is tested on.
    """
    source = Path(retinula("data", "get", "caltech-101")["folder"])
    random = np.random.default_rng(0)
    for folder in sorted({file.parent for file in source.rglob("*.jpg")}):
        files = sorted(folder.glob("*.jpg"))
        test = 30 + random.permutation(len(files) - 30)[:30]
        rest = random.permutation(np.setdiff1d(np.arange(len(files)), test))[:30]
        for split, chosen in [("train", rest), ("test", test)]:
            target = SCRATCH / "caltech" / split / folder.name
            target.mkdir(parents=True)
            for index in chosen:
                (target / files[index].name).symlink_to(files[index].resolve())


def caltech() -> None:
    """The mean of the classes' accuracies."""

    def accuracy(labels: int, seed: int) -> float:
        options = ("--head", "svm", "--labels-per-class", labels, "--seed", seed)
        retinula("fit", "model", "caltech", *options, "-o", "fitted")
        return float(retinula("eval", "fitted", "caltech")["balanced_accuracy"])

    split_caltech()
    lower = {"kind": "cfa", "filters": 64, "size": 15, "pool": 5, "contrast_size": 9, "crop": 44}
    lower |= {"threshold": 1.5, "activation": "signed-relu"}
    upper = {"kind": "cfa", "filters": 64, "size": 7, "pool": 2, "activation": "relu"}
    upper |= {"threshold": 1.5}
    table("Method", "Layers", "Regions", "15 a class", "30 a class", "Filters used")
    for name, keys in reversed(METHODS.items()):
        (SCRATCH / "model").unlink(missing_ok=True)
        if keys.get("inference") in ("gibbs", "vb"):
            keys = keys | {"images": 510, "epochs": 20}
        for depth in (1, 2):
            for grids in [[1, 2, 4], [1, 2, 3, 4, 5]][: 2 if name == "Online VB" else 1]:
                layers = [lower | keys, upper | keys][:depth]
                recipe = {"size": 100, "pad": True, "layer": layers, "features": {"grids": grids}}
                train("caltech", recipe, "--resume")
                few = mean(accuracy(15, seed) for seed in SEEDS)
                regions = sum(side * side for side in grids)
                row(name, depth, regions, f"{few:.1%}", f"{accuracy(30, 0):.1%}", used())
