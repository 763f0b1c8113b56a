"""The paper's pictures and plots, which are written to `docs/`."""

import json
import shutil
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file

from program import ROOT, SCRATCH, retinula, row, table, train

Keys = dict[str, Any]

PADDED: Keys = {"size": 100, "pad": True}


def caltech(*classes: str, count: int) -> Path:
    """A folder with the first pictures of these classes."""
    source = Path(retinula("data", "get", "caltech-101")["folder"])
    folder = SCRATCH / "-".join([*classes, str(count)])
    for name in classes:
        (folder / name).mkdir(parents=True, exist_ok=True)
        for file in sorted(next(source.rglob(name)).iterdir())[:count]:
            shutil.copy(file, folder / name)
    return folder


def stack(name: str, *pictures: str) -> None:
    """Saves pictures of `model`, one under another, at one width."""
    parts = [Image.open(SCRATCH / f"pictures/{picture}.png").convert("L") for picture in pictures]
    resized = [part.resize((900, part.height * 900 // part.width)) for part in parts]
    Image.fromarray(np.vstack([np.asarray(part) for part in resized]) & 0xF8).save(
        ROOT / f"docs/{name}.png", optimize=True
    )


def save(name: str) -> None:
    """Saves the current plot."""
    plt.tight_layout()
    plt.savefig(ROOT / f"docs/{name}.png", dpi=80)


def shapes() -> None:
    """Section V-B: two layers on ten images, each of four out of eight shapes."""
    y, x = np.mgrid[:8, :8]
    down, across = abs(y - 3.5), abs(x - 3.5)
    figures = [
        (y % 7 == 0) | (x % 7 == 0),
        down == across,
        (down < 1) | (across < 1),
        abs(np.hypot(down, across) - 3.5) < 0.6,
        down + across == 4,
        (y == 7) | (x == 0) | (x == y),
        (y % 7 == 0) | (x + y == 7),
        (x % 7 == 0) | (y == 3),
    ]
    common = {"kind": "cfa", "inference": "gibbs", "contrast": False, "activation": "largest"}
    common |= {"epochs": 1000, "burn_in": 600, "warm_up": 100, "pool": 2}
    lower = common | {"filters": 10, "size": 4}
    table("Seed", "Layer 1", "Layer 2, likeliest sample", "Layer 2, commonest count")
    for seed in reversed(range(5)):
        random = np.random.default_rng(seed)
        images = np.zeros((10, 32, 32), np.uint8)
        order = np.concatenate([random.permutation(8) for _ in range(5)]).reshape(10, 4)
        for image, chosen in zip(images, order, strict=True):
            for quarter, figure in enumerate(chosen):
                top, left = 16 * np.array(divmod(quarter, 2)) + random.integers(1, 8, 2)
                image[top : top + 8, left : left + 8] = 255 * figures[figure]
        np.save(SCRATCH / "shapes.npy", images)
        layers = [lower, common | {"filters": 100, "size": 3}]
        train("shapes.npy", {"layer": layers}, "--seed", seed)
        found = retinula("inspect", "model", "--pictures", "pictures", "--data", "shapes.npy")
        commonest = load_file(SCRATCH / "model")["layer1.counts"].argmax()
        row(seed, *[layer["filters_used"] for layer in found["layers"]], commonest)
    stack("eight-shapes", "layer1-reconstructions", "layer2-filters")


def parts() -> None:
    """Figures 8 and 9: three layers on one class, and on four together.

    The pictures are stretched, since many filters would go to the edges of padding.
    """
    common = {"kind": "cfa", "activation": "largest", "threshold": 0.5, "pool": 2, "epochs": 4}
    layers = [
        common | {"size": 7, "pool": 3, "contrast_size": 9, "passes": 20, "crop": 32},
        common | {"filters": 72, "size": 7, "contrast": False, "passes": 10},
        common | {"filters": 100, "size": 9, "contrast": False},
    ]
    four = caltech("Faces_easy", "car_side", "airplanes", "Motorbikes", count=120)
    table("Pictures", "Filters used")
    for name, folder in [("faces", caltech("Faces_easy", count=435)), ("four-classes", four)]:
        train(folder, {"size": 100, "layer": layers})
        found = retinula("inspect", "model", "--pictures", "pictures", "--data", folder)
        stack(name, "layer2-filters", "layer3-filters")
        row(name, " + ".join(str(layer["filters_used"]) for layer in found["layers"]))


def curves() -> None:
    """Figures 6 and 11. There is no warm-up, so that each method does all of its own work."""
    digits = [{"filters": 24, "size": 7, "pool": 3}, {"filters": 64, "size": 6, "pool": 2}]
    photos = [{"filters": 24, "size": 11, "pool": 5}, {"filters": 64, "size": 4, "pool": 2}]
    cases: list[tuple[str, Keys, list[Keys], int, tuple[int, ...], int]] = [
        ("mnist", {}, digits, 10_000, (50, 100, 200), 512),
        ("caltech-101", PADDED, photos, 1020, (10, 20, 50), 32),
    ]
    _, plots = plt.subplots(2, 2, figsize=(11, 7))
    table("Data", "Layer", "Method", "Seconds", "Held-out RMSE")
    for pair, (data, sizing, layers, images, batches, held_out) in zip(plots, cases, strict=True):
        methods: dict[str, Keys] = {"batch VB": {"inference": "vb", "images": images, "epochs": 8}}
        for size in batches:
            methods[f"online VB, {size}"] = {"batch": size, "images": 4 * batches[-1], "epochs": 12}
            methods[f"online VB, {size}"]["images"] //= 2 if sizing else 1
        for depth, plot in enumerate(pair):
            for name, keys in methods.items():
                below = [
                    layer | {"kind": "cfa", "images": 320, "warm_up": 8, "epochs": 1}
                    for layer in layers[:depth]
                ]
                recipe = sizing | {
                    "layer": [*below, layers[depth] | {"kind": "cfa", "warm_up": 0} | keys]
                }
                report = train(data, recipe, "--held-out", data, "--held-out-limit", held_out)
                points = [point for point in report["held_out"] if point["layer"] == depth + 1][1:]
                seconds, errors = ([point[key] for point in points] for key in ("seconds", "rmse"))
                plot.semilogx(seconds, errors, ".-", label=name)
                row(data, depth + 1, name, f"{seconds[-1]:.1f}", f"{errors[-1]:.3f}")
            plot.set(title=f"{data}, layer {depth + 1}", xlabel="seconds", ylabel="held-out RMSE")
            plot.legend()
    save("held-out")


def priors() -> None:
    """Figure 14: the Gibbs sampler's error on 20 faces, with one hyperparameter varied at a time."""
    folder = caltech("Faces_easy", count=20)
    lower = {"kind": "cfa", "size": 11, "pool": 5, "crop": 40, "epochs": 50}
    sweeps = {"b": range(-2, 7, 2), "f": range(-6, 1), "h": range(-8, 3, 2)}
    _, plots = plt.subplots(2, 3, figsize=(11, 5.5), sharey="row", sharex="col")
    for (above, below), (letter, exponents) in zip(plots.T, sweeps.items(), strict=True):
        values, errors, counts = [10.0**exponent for exponent in exponents], [], []
        for value in values:
            upper = {"kind": "cfa", "filters": 64, "size": 4, "inference": "gibbs", "epochs": 200}
            train(folder, PADDED | {"layer": [lower, upper | {f"priors.{letter}": value}]})
            with safe_open(SCRATCH / "model", "numpy") as model:
                layer = json.loads(model.metadata()["retinula"])["model"]["layers"][1]
                samples = model.get_tensor("layer1.counts")
            errors.append(np.mean(layer["errors"][100:]))
            counts.append(np.average(np.arange(len(samples)), weights=samples))
        above.loglog(values, errors, ".-")
        below.semilogx(values, counts, ".-")
        below.set(xlabel=letter)
    plots[0, 0].set(ylabel="mean squared error, layer 2")
    plots[1, 0].set(ylabel="filters used, of 64")
    save("priors")
