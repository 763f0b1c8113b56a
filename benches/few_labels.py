"""Few labels, anomalies and learning on the chip, in integer models on test images.

The product's settings and the recipes were chosen on training images alone, and on other seeds of
the generated data.
"""

import shutil
from collections.abc import Iterable
from dataclasses import replace
from statistics import mean
from typing import Any

import numpy as np

import cnn
import generated
from few_labels_speed import speed
from generated import Bytes, Classes
from program import BOARDS, ROOT, SCRATCH, retinula, row, run_parts, spread, table, verify_on_boards
from tasks import Task, halved, named, others, save

DRAWS = range(5)
UNLABELLED = ("--unlabelled", "frames.npy")
BUDGET = ("--flash", "256K", "--ram", "62K")


def digits() -> Task:
    """MNIST with its recipe."""
    return named("mnist", "MNIST", "strokes")


def clothes() -> Task:
    """Fashion-MNIST."""
    return named("fashion-mnist", "Fashion-MNIST")


def with_recipe(task: Task, layer: str) -> Task:
    """The same data, with a recipe of one layer."""
    (SCRATCH / "control.toml").write_text(f"[[layer]]\n{layer}")
    return replace(task, recipe="control.toml")


def raw(task: Task) -> Task:
    """The same data, with the input itself as the features."""
    return with_recipe(task, 'kind = "pixels"')


def errors(task: Task, each: int, *options: object) -> list[float]:
    """The test error for each draw of labels."""
    return [task.error(task.draw(each, seed), *options) for seed in DRAWS]


def labels() -> None:
    """The headline figures, and random filters as a control."""
    table("Data", "Labels", "Labels alone", "With `--unlabelled`", "Random filters, with it")
    strokes = (ROOT / "models/recipes/strokes.toml").read_text().split("[[layer]]")[1]
    default = 'kind = "patch-rbm"\n'
    for task, layer, options in [(digits(), strokes, ("--shift", 1)), (clothes(), default, ())]:
        for each in (10, 100):
            task.train(task.images)
            cells = [errors(task, each, *options), errors(task, each, *options, *UNLABELLED)]
            retinula("export", "model", "-o", "model.rtn", *BUDGET)
            with_recipe(task, layer + "epochs = 0").train(task.images)
            cells.append(errors(task, each, *options, *UNLABELLED))
            row(task.name, 10 * each, *map(spread, cells))
    task = replace(digits(), recipe=None)
    task.train(task.images)
    for each in (10, 100):
        cells = [errors(task, each), errors(task, each, *UNLABELLED)]
        row("MNIST, all defaults", 10 * each, *map(spread, cells), "")


def supervised() -> None:
    """The CNN on the same draws."""
    table("Data", "Labels", "CNN", "CNN with shifts of 2")
    for task in (digits(), clothes()):
        for each in (10, 100):
            runs = [
                [cnn.error(task, task.draw(each, s), shift, s) for s in DRAWS] for shift in (0, 2)
            ]
            row(task.name, 10 * each, *map(spread, runs))


def pools() -> None:
    """Fashion-MNIST with ten labels a class, and unlabelled images that are less than ideal."""
    task, foreign, random = clothes(), digits().images, np.random.default_rng(0)
    task.train(task.images)
    shares = random.permutation(30 ** -np.linspace(0, 1, 10))
    cases = {
        "400 images": task.images[:400],
        "Classes from 30 to 1": task.images[random.random(60_000) < shares[task.classes]],
        "Only five of the classes": task.images[task.classes % 2 == 0][:15_000],
        "Two thirds digits": np.concatenate([task.images[:10_000], foreign[:20_000]]),
        "Only digits": foreign[:15_000],
        "Only noise": random.integers(256, size=(15_000, 28, 28, 1), dtype=np.uint8),
    }
    alone = errors(task, 10)
    table("Unlabelled images", "Test error", "Worst change in a draw, points")
    row("None", spread(alone), "")
    for name, images in cases.items():
        np.save(SCRATCH / "frames.npy", images)
        found = errors(task, 10, *UNLABELLED)
        row(name, spread(found), f"{100 * np.subtract(found, alone).max():+.1f}")


def picking() -> None:
    """Picked images against random ones."""
    table("Data", "Labels", "Random", "Picked", "Random, `--unlabelled`", "Picked, `--unlabelled`")

    def picked(count: int, seed: int) -> Classes:
        shutil.rmtree(SCRATCH / "picked", ignore_errors=True)
        found = retinula(
            "pick", "features", "frames.npy", "-n", count, "--seed", seed, "-o", "picked"
        )
        return np.array([entry["index"] for entry in found["picked"]])

    for task in (digits(), clothes()):
        task.train(task.images)
        for count in (30, 100):
            ours = [picked(count, seed) for seed in DRAWS]
            theirs = [np.random.default_rng(seed).choice(60_000, count, False) for seed in DRAWS]
            runs = [
                [mistakes(task, known, *options) for known in draws]
                for options in ((), UNLABELLED)
                for draws in (theirs, ours)
            ]
            row(task.name, count, *(spread(run, 1) for run in runs))


def mistakes(task: Task, known: Classes, *options: object) -> float:
    """The test error, where the labels may have missed a class."""
    task.fit(known, *options)
    keep = np.isin(task.test_classes, task.classes[known])
    return 1 - float(task.evaluate(keep=keep)["accuracy"] * keep.mean())


def one_class(task: Task, normals: Iterable[int], seed: int = 0) -> list[float]:
    """The mean AUC and false alarms of a head, and of a normal from 500 images on the chip."""
    results = []
    for normal in normals:
        task.train(task.images[task.classes == normal], seed)
        retinula(
            "fit", "features", "frames.npy", "--head", "anomaly", "--seed", seed, "-o", "model"
        )
        retinula("export", "model", "-o", "model.rtn", *BUDGET)
        retinula("learn", "normal", "model.rtn", "frames.npy", "--limit", 500, "-o", "state")
        found = [task.evaluate("--normal", normal, *state) for state in ((), ("--state", "state"))]
        results.append([own[key] for own in found for key in ("auc", "false_alarms")])
    return list(np.mean(results, 0))


def anomalies() -> None:
    """Each class in turn is normal, and the features see only that."""
    table("Data", "AUC", "False alarms", "Learned on the chip", "False alarms", "AUC on raw input")
    blemished = halved("A spot of another texture", generated.blemished(4500, 1))
    tasks = [digits(), replace(digits(), name="MNIST, all defaults", recipe=None), clothes()]
    for index, task in enumerate([*tasks, *others(), blemished]):
        normals = [0] if task is blemished else list(np.unique(task.classes))
        runs = np.array([one_class(task, normals, seed) for seed in DRAWS[: 5 if index < 3 else 1]])
        (auc, alarms, learned, learned_alarms), aucs = runs.mean(0), runs[:, 0]
        span = f" ({aucs.min():.3f} to {aucs.max():.3f})" if len(runs) > 1 else ""
        plain = one_class(raw(task), normals)[0]
        cells = f"{alarms:.1%}", f"{learned:.3f}", f"{learned_alarms:.1%}", f"{plain:.3f}"
        row(task.name, f"{auc:.3f}{span}", *cells)


def nearest_mean(task: Task, known: Classes, keep: Any) -> float:
    """The test error of the nearest mean of the pixels."""

    def rows(images: Bytes) -> Any:
        return images.reshape(len(images), -1).astype(np.float32)

    names, test = np.unique(task.classes[known]), rows(task.test_images[keep])
    means = [rows(task.images[known[task.classes[known] == name]]).mean(0) for name in names]
    nearest = np.argmin([np.square(test - own).sum(1) for own in means], 0)
    return float(np.mean(names[nearest] != task.test_classes[keep]))


def new_classes(task: Task, first: int) -> list[list[float]]:
    """Errors on the classes from `first` on, by pixels and by the kernel, and then on all classes."""
    old, keep = np.flatnonzero(task.classes < first), task.test_classes >= first
    draws = [task.draw(5, seed)[5 * first :] for seed in DRAWS]
    task.train(task.images[old])
    task.fit(old)
    results = [[nearest_mean(task, known, keep) for known in draws]]
    for model, tested in (("model", slice(None)), ("features", keep)):
        retinula("export", model, "--learning", "frames.npy", "-o", "model.rtn", *BUDGET)
        results.insert(1, [])
        for known in draws:
            examples = save("examples", task.images[known], task.classes[known])
            retinula("learn", "classes", "model.rtn", examples, "-o", "state")
            results[1].append(1 - task.evaluate("--state", "state", keep=tested)["accuracy"])
    return results


def learning() -> None:
    """Five examples a class, on features that have seen only other classes."""
    table("Data", "New classes", "Nearest mean of the input", "Kernel", "With the old classes too")
    tasks = [replace(digits(), name="MNIST, all defaults", recipe=None), clothes(), *others()]
    for task in [*tasks, digits()]:
        count = len(np.unique(task.classes))
        first = 5 if count == 10 else 2
        row(task.name, count - first, *(spread(run, 1) for run in new_classes(task, first)))

    table("Board", "Learning", "Mismatches", "Instructions an example", "State, bytes", "Stack")
    lessons = [
        ("classes", "--classes", "5,6,7,8,9", "--limit", 25),
        ("normal", "--classes", 5, "--limit", 60),
    ]
    for board in BOARDS[1:]:
        for lesson in lessons:
            found = retinula("verify", "model.rtn", "mnist", "--board", board, "--learn", *lesson)
            keys = ("mismatches", "cost", "state_bytes", "stack_bytes")
            row(board, lesson[0], *(f"{found['learning'][key]:,}" for key in keys))


def carry_over() -> None:
    """Ten labels a class on other data, with no options."""
    table("Data", "Raw input", "Features", "Raw, `--unlabelled`", "Features, `--unlabelled`")
    for task in others():
        runs = []
        for own in (raw(task), task):
            own.train(own.images)
            runs.append([errors(own, 10), errors(own, 10, *UNLABELLED)])
        row(task.name, *(f"{mean(run):.1%}" for pair in zip(*runs, strict=True) for run in pair))


def models() -> None:
    """Rebuilds `models/fashion-mnist.rtn` and `models/sneakers.rtn`, and verifies them."""
    few = ("--labels-per-class", 100, "--unlabelled", "fashion-mnist")
    only = ("--classes", "Sneaker")
    for name, train, fit, test in [
        ("fashion-mnist", (), few, ()),
        ("sneakers", only, (*only, "--head", "anomaly"), ("--normal", "Sneaker")),
    ]:
        retinula("train", "fashion-mnist", *train, "-o", "model")
        retinula("fit", "model", "fashion-mnist", *fit, "-o", "model")
        cost = retinula("export", "model", "-o", "model.rtn", *BUDGET)
        shutil.copy(SCRATCH / "model.rtn", ROOT / f"models/{name}.rtn")
        print(f"\n{name}:", {key: cost[key] for key in ("flash_bytes", "ram_bytes", "macs")})
        print(retinula("eval", "model.rtn", "fashion-mnist", *test))
        verify_on_boards("fashion-mnist", 100)


if __name__ == "__main__":
    parts = [labels, supervised, pools, picking, anomalies, learning, carry_over, models, speed]
    run_parts({part.__name__.replace("_", "-"): part for part in parts})
