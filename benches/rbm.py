"""Test accuracy and likelihood of RBM recipes. Their settings were chosen on training images alone.

Use it through `benches/rbm`.
"""

import shutil
import tomllib
from typing import Any

from program import BOARDS, ROOT, SCRATCH, retinula, row, run_parts, table, train, verify_on_boards

Keys = dict[str, Any]

MERGED: Keys = {
    "kind": "rbm",
    "visible": "gaussian",
    "start": "windows",
    "flip": True,
    "shift": 2,
    "centering": True,
    "learning_rate": 8e-4,
    "half_life": 8,
    "merge_after": 10,
    "epochs": 24,
}
WIDE = MERGED | {"hidden": 10_000, "sigma": 0.7, "sparsity": 0.06}
NARROW = MERGED | {"hidden": 2600, "sparsity": 0.1}
WHITENED = NARROW | {
    "whiten": True,
    "whiten_floor": 1,
    "delete": 1000,
    "merge_after": 4,
    "epochs": 12,
}
SECOND: Keys = {
    "kind": "rbm",
    "hidden": 2000,
    "sparsity": 0.1,
    "centering": True,
    "learning_rate": 0.02,
}


def learn(*layers: Keys, resume: bool = False) -> None:
    """Trains `model` on CIFAR-10."""
    train("cifar-10", {"layer": layers}, *["--resume"] * resume)


def accuracy(*options: object) -> str:
    """Fits a head on `model`, and gives the test accuracy of the result, `fitted`."""
    retinula("fit", "model", "cifar-10", "-o", "fitted", *options)
    return f"{retinula('eval', 'fitted', 'cifar-10')['accuracy']:.2%}"


def keep(name: str, picture: str) -> None:
    """Copies a picture into the manual."""
    shutil.copy(SCRATCH / name, ROOT / "docs" / picture)


def wide() -> None:
    """Bars d and e of figure 3.1, and the confusion matrix of figure 3.2."""
    learn(WIDE)
    table("Bar", "Model", "Test accuracy", "Report")
    row("d", "Logistic regression on 10,000 RBM features", accuracy(), "63.78%")
    confusion = retinula("eval", "fitted", "cifar-10", "--confusion")
    row("", "The same, with `--flip`", accuracy("--flip"), "")
    row("e", "That network, fine-tuned", accuracy("--fine-tune"), "64.84%")
    table("Label", *confusion["classes"])
    for name, counts in zip(confusion["classes"], confusion["confusion"], strict=True):
        row(name, *counts)


def pixels() -> None:
    """Bars a and b, and the pictures of whitening."""
    table("Bar", "Model", "Test accuracy", "Report")
    learn({"kind": "pixels", "whiten": True, "delete": 1000})
    row("a", "Logistic regression on whitened pixels", accuracy(), "37.32%")
    retinula("inspect", "model", "--pictures", ".", "--data", "cifar-10")
    keep("layer1-whitening.png", "whitening.png")
    keep("layer1-spectrum.svg", "spectrum.svg")
    learn({"kind": "pixels"})
    row("b", "Logistic regression on pixels", accuracy(), "41.13%")


def bars() -> None:
    """The other six bars, some of them narrower, and the picture of upper units."""
    table("Bar", "Model", "Test accuracy", "Report")
    learn(WHITENED)
    row("c", "Logistic regression on 2,600 whitened RBM features", accuracy(), "59.61%")
    for bar, hidden, reported in [("f", 1000, "49.78%"), ("g", 4000, "51.53%")]:
        learn({"kind": "rbm", "visible": "gaussian", "hidden": hidden, "epochs": 0})
        found = accuracy("--fine-tune", "--random-start")
        row(bar, f"{hidden:,} hidden units from a random start", found, reported)
    learn(NARROW)
    row("", "Logistic regression on 2,600 RBM features", accuracy(), "")
    learn(NARROW, SECOND, resume=True)
    row("h", "Logistic regression on a second RBM of 2,000 over those", accuracy(), "56.62%")
    row("i", "The second RBM, fine-tuned", accuracy("--fine-tune", "--tune-layers", 1), "62.20%")
    row("j", "Both RBMs, fine-tuned", accuracy("--fine-tune"), "60.34%")
    retinula("inspect", "model", "--pictures", ".")
    keep("layer2-units.png", "upper-units.png")


def controls(layers: list[Keys]) -> dict[str, list[Keys]]:
    """A recipe's layers, and the same with filters that are not learned."""
    starts: dict[str, Keys] = {
        "Data patches": {"start": "patches", "epochs": 0},
        "Random": {"epochs": 0},
    }
    untrained = {name: [layer | keys for layer in layers] for name, keys in starts.items()}
    return {"Learned": layers, **untrained}


def chip_layers() -> list[Keys]:
    """The layers of `models/cifar-10.rtn`."""
    recipe = tomllib.loads((ROOT / "models/recipes/cifar-10.toml").read_text())
    return list(recipe["layer"])


def best_layers(filters: int) -> list[Keys]:
    """The chip's recipe, made wider and with no max-pool in layer 2."""
    lower, upper = chip_layers()
    regions = {"pool": 1, "average": 7, "average_stride": 3}
    upper |= regions | {"filters": filters, "sparsity": 0.003, "patches": 150_000}
    return [lower | {"filters": 128, "size": 3}, upper]


def patches() -> None:
    """That recipe with 2,560 filters, beside its controls."""
    table("Filters", "Test accuracy")
    for name, layers in controls(best_layers(2560)).items():
        learn(*layers)
        row(name, accuracy("--flip"))


def best() -> None:
    """The same with 4,096. Its head needs 8 GB."""
    table("Filters", "Test accuracy")
    learn(*best_layers(4096))
    row("Learned", accuracy("--flip"))


def chip() -> None:
    """Rebuilds `models/cifar-10.rtn`, and verifies it on the boards that it fits."""
    table("Filters", "Float accuracy", "Integer accuracy")
    for name, layers in reversed(controls(chip_layers()).items()):
        learn(*layers)
        in_floats = accuracy("--flip")
        cost = retinula("export", "fitted", "-o", "model.rtn", "--flash", "256K", "--ram", "61K")
        row(name, in_floats, f"{retinula('eval', 'model.rtn', 'cifar-10')['accuracy']:.2%}")
    shutil.copy(SCRATCH / "model.rtn", ROOT / "models/cifar-10.rtn")
    print({key: cost[key] for key in ("flash_bytes", "ram_bytes", "macs", "features")})
    verify_on_boards("cifar-10", 30, BOARDS[1:])


def likelihood() -> None:
    """500 hidden units on binarized MNIST, with two lengths of annealing."""
    keys = {"hidden": 500, "binarize": True, "steps": 20, "epochs": 80, "half_life": 16}
    train("mnist", {"layer": [{"kind": "rbm", "weight_decay": 1e-5, **keys}]})
    table("AIS steps", "Test log-likelihood", "Standard error")
    for steps in (10_000, 100_000):
        found = retinula("score", "model", "mnist", "--likelihood", "--steps", steps)
        row(f"{steps:,}", f"{found['log_likelihood']:.2f}", f"{found['standard_error']:.2f}")
    retinula("sample", "model", "--start", "noise", "-o", ROOT / "docs/samples.png")


if __name__ == "__main__":
    run_parts(
        {part.__name__: part for part in (wide, pixels, bars, patches, best, chip, likelihood)}
    )
