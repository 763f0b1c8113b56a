"""Test accuracy of `cfa` recipes. Their settings were chosen on training images alone."""

import shutil
import tomllib
from statistics import mean
from typing import Any

import numpy as np

from program import ROOT, SCRATCH, retinula, row, table, train

Keys = dict[str, Any]

SEEDS = (0, 1, 2)
RANDOM: Keys = {"start": "noise", "warm_up": 0, "epochs": 0}
METHODS: dict[str, Keys] = {
    "Gibbs": {"inference": "gibbs"},
    "Batch VB": {"inference": "vb"},
    "Online VB": {"inference": "online-vb"},
    "Random filters": RANDOM,
}
BOARDS = ("qemu-m0", "qemu-m4", "qemu-m55", "qemu-rv32")
DIGITS: Keys = {"kind": "cfa", "size": 7, "contrast_size": 5, "threshold": 2}


def used() -> str:
    """The filters that each `cfa` layer of `model` uses."""
    layers = retinula("inspect", "model")["layers"]
    return " + ".join(str(layer["filters_used"]) for layer in layers if layer["kind"] == "cfa")


def spread(shares: list[float], digits: int = 2) -> str:
    """The mean and the range, in percent."""
    middle, low, high = (f"{100 * pick(shares):.{digits}f}" for pick in (mean, min, max))
    return f"{middle}% ({low} to {high})"


def error(recipe: Keys, head: str, seed: int, data: str = "mnist") -> float:
    """Trains and fits `model`, and gives its test error: in integers if a chip can run it."""
    train(data, recipe, "--seed", seed)
    retinula("fit", "model", data, "--head", head, "-o", "model", "--seed", seed)
    if head == "linear":
        retinula("export", "model", "-o", "model.rtn")
    accuracy = retinula("eval", "model.rtn" if head == "linear" else "model", data)["accuracy"]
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


def chip() -> None:
    """Rebuilds `models/mnist.rtn`, which is that of the first seed, and verifies it."""
    recipe = tomllib.loads((ROOT / "models/recipes/mnist.toml").read_text())
    lower, upper = recipe["layer"]
    random = recipe | {"layer": [lower | RANDOM, upper | {"epochs": 0}]}
    table("Filters", "Test error", "First seed")
    for name, keys in [("Random", random), ("Learned", recipe)]:
        errors = [error(keys, "linear", seed) for seed in reversed(SEEDS)]
        row(name, spread(errors), f"{errors[-1]:.2%}")
    cost = retinula("export", "model", "-o", "model.rtn", "--flash", "64K", "--ram", "12K")
    shutil.copy(SCRATCH / "model.rtn", ROOT / "models/mnist.rtn")
    print({key: cost[key] for key in ("flash_bytes", "ram_bytes", "macs", "features")})
    table("Board", "Mismatches in 200 images", "Instructions an image", "Stack, bytes")
    for board in BOARDS:
        found = retinula("verify", "model.rtn", "mnist", "--board", board, "--limit", 200)
        row(board, found["mismatches"], f"{found['instructions']:,}", found["stack_bytes"])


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


def caltech() -> None:
    """The mean of the classes' accuracies, on all pictures after each class's first 30."""

    def accuracy(labels: int, seed: int) -> float:
        options = ("--head", "svm", "--labels-per-class", labels, "--seed", seed)
        retinula("fit", "model", "caltech-101", *options, "-o", "fitted")
        return float(retinula("eval", "fitted", "caltech-101")["balanced_accuracy"])

    lower = {"kind": "cfa", "filters": 64, "size": 15, "pool": 5, "contrast_size": 9, "crop": 44}
    lower |= {"threshold": 1.5, "activation": "signed-relu"}
    upper = {"kind": "cfa", "filters": 64, "size": 7, "pool": 2, "activation": "relu"}
    upper |= {"threshold": 1.5}
    table("Method", "Layers", "Regions", "15 a class", "30 a class", "Filters used")
    for name, keys in METHODS.items():
        (SCRATCH / "model").unlink(missing_ok=True)
        if keys.get("inference") in ("gibbs", "vb"):
            keys = keys | {"images": 1020, "epochs": 30}
        for depth in (1, 2):
            for grids in ([1, 2, 4], [1, 2, 3, 4, 5]):
                layers = [lower | keys, upper | keys][:depth]
                recipe = {"size": 100, "pad": True, "layer": layers, "features": {"grids": grids}}
                train("caltech-101", recipe, "--resume")
                few = mean(accuracy(15, seed) for seed in SEEDS[:2])
                regions = sum(side * side for side in grids)
                row(name, depth, regions, f"{few:.1%}", f"{accuracy(30, 0):.1%}", used())
