"""Labelled data as arrays, and the commands that the few-label experiments run on them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import generated
from generated import Bytes, Classes, Data
from peers import read_labels
from program import SCRATCH, retinula

CALTECH = ("airplanes", "Motorbikes", "Faces", "watch", "Leopards")


@dataclass(frozen=True)
class Task:
    """Training and test images with their classes, and the recipe for them."""

    name: str
    images: Bytes
    classes: Classes
    test_images: Bytes
    test_classes: Classes
    recipe: str | None = None

    def draw(self, each: int, seed: int) -> Classes:
        """The numbers of this many random training images of each class."""
        random, names = np.random.default_rng(seed), np.unique(self.classes)
        members = (np.flatnonzero(self.classes == name) for name in names)
        return np.concatenate([random.choice(own, each, replace=False) for own in members])

    def train(self, images: Bytes, seed: int = 0) -> None:
        """Writes `features`, learned from these images, which are left in `frames.npy`."""
        np.save(SCRATCH / "frames.npy", images)
        recipe = ("--recipe", self.recipe) if self.recipe else ()
        retinula("train", "frames.npy", *recipe, "--seed", seed, "-o", "features")

    def evaluate(self, *options: object, keep: Any = slice(None)) -> Any:
        """What `eval` says of `model.rtn` on these of the test images."""
        test = save("test", self.test_images[keep], self.test_classes[keep])
        return retinula("eval", "model.rtn", test, *options)

    def fit(self, known: Classes, *options: object) -> None:
        """Writes `model.rtn` with a head for these training images."""
        labelled = save("labelled", self.images[known], self.classes[known])
        retinula("fit", "features", labelled, *options, "-o", "model")
        retinula("export", "model", "-o", "model.rtn")

    def error(self, known: Classes, *options: object) -> float:
        """The integer model's test error with that head."""
        self.fit(known, *options)
        return 1 - float(self.evaluate()["accuracy"])


def save(name: str, images: Bytes, classes: Classes) -> str:
    """Writes images with their labels, and gives the file's name."""
    np.savez(SCRATCH / name, x=images, y=classes)
    return f"{name}.npz"


def converted(data: object, *options: object) -> Bytes:
    """Images as `data convert` reads them."""
    retinula("data", "convert", data, *options, "-o", "converted.npy")
    images: Bytes = np.load(SCRATCH / "converted.npy")
    return images


def named(name: str, title: str, recipe: str | None = None) -> Task:
    """MNIST, Fashion-MNIST or CIFAR-10."""
    folder = Path(retinula("data", "get", name)["folder"])

    def half(split: str, idx: str, batches: str) -> Data:
        if name == "cifar-10":
            files = sorted(folder.rglob(batches))
            labels = np.concatenate([np.fromfile(file, np.uint8)[::3073] for file in files])
        else:
            labels = read_labels(folder / f"{idx}-labels-idx1-ubyte.gz")
        return converted(name, "--split", split), labels.astype(np.int64)

    train, test = half("train", "train", "data_batch*"), half("test", "t10k", "test_batch*")
    return Task(title, *train, *test, recipe)


def halved(name: str, data: Data) -> Task:
    """Every third image is for testing."""
    images, classes = data
    is_test = np.arange(len(images)) % 3 == 2
    return Task(name, images[~is_test], classes[~is_test], images[is_test], classes[is_test])


def others() -> list[Task]:
    """Data of other sizes and kinds, all with the default recipe."""
    folder = Path(retinula("data", "get", "caltech-101")["folder"])
    kinds = [converted(next(folder.rglob(name)), "--size", "64x80x1") for name in CALTECH]
    classes = np.repeat(np.arange(len(kinds)), [len(kind) for kind in kinds])
    return [
        halved("Five Caltech 101 classes, 64×80", (np.concatenate(kinds), classes)),
        named("cifar-10", "CIFAR-10, 32×32×3"),
        halved("Textures, 40×40×3", generated.textures(15_000, 1)),
        halved("Spectrograms, 32×49", generated.spectrograms(15_000, 1)),
        halved("Vibrations, 1×512", generated.vibrations(15_000, 1)),
    ]
