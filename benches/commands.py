"""Every command and C call on a small input, a usual one, and ten times that.

Run it through `benches/commands`. Arguments pick parts.
"""

import os
import shutil
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from PIL import Image

from generated import Data
from program import ROOT, SCRATCH, measured, retinula, row, run_on_m4, run_parts, table

COUNTS = (600, 60_000, 600_000)
COMMANDS = """
train x.npy -o features
train x.npy --recipe rbm -o whole
train x.npy --recipe cfa -o factors
pick features x.npy -n 70 -o picked
fit features x.npy --labels y.npy -o model
fit features x.npy --labels y.npy --labels-per-class 7 --unlabelled x.npy -o spread
fit features x.npy --head anomaly -o detector
export model --calibrate x.npy -o calibrated.rtn
export model --flash 12K --calibrate x.npy --labels y.npy -o small.rtn
export model --learning x.npy -o model.rtn
eval model x.npy --labels y.npy
eval model.rtn x.npy --labels y.npy
predict model.rtn x.npy
features model.rtn x.npy -o out.npy
learn classes model.rtn x.npy --labels y.npy -o state
learn normal model.rtn x.npy -o state
score whole x.npy
report model x.npy --labels y.npy -o report.html
data convert x.npy --size 19x21 -o out.npy
"""


def clothes(count: int, height: int = 25, width: int = 27) -> Data:
    """Crops of Fashion-MNIST. Past 60,000, they are the same images cut in other places."""
    retinula("data", "convert", "fashion-mnist", "-o", "all.npy")
    images = np.load(SCRATCH / "all.npy")[..., 0]
    folder = retinula("data", "get", "fashion-mnist")["folder"]
    packed = subprocess.check_output(["gzip", "-dcf", *Path(folder).glob("train-labels*")])
    labels = np.frombuffer(packed, np.uint8)[8:].astype(np.int64)
    crops = [
        (images[:, :, ::-1] if part > 7 else images)[:, part % 4 :, part // 4 % 2 :]
        for part in range(-(-count // len(images)))
    ]
    joined = np.concatenate([crop[:, :height, :width] for crop in crops])
    return joined[:count], np.tile(labels, len(crops))[:count]


def cost(command: str) -> tuple[float, int]:
    """The seconds and the peak megabytes."""
    shutil.rmtree(SCRATCH / "picked", ignore_errors=True)
    (SCRATCH / "out.npy").unlink(missing_ok=True)
    _, seconds, peak = measured(*command.split(), is_read=False)
    return seconds, peak >> 20


def growth(commands: list[str], counts: tuple[int, ...], prepare: Callable[[int], None]) -> None:
    """Prints each command's cost at each count, and the last step's growth in time."""
    found: dict[str, list[tuple[float, int]]] = {command: [] for command in commands}
    for count in counts:
        prepare(count)
        for command, costs in found.items():
            costs.append(cost(command))
    table("Command", *[f"{count:,}" for count in counts], "Growth")
    for command, costs in found.items():
        cells = [f"{seconds:.2f} s, {peak:,} MB" for seconds, peak in costs]
        row(f"`{command.split(' -o ')[0]}`", *cells, f"{costs[-1][0] / costs[-2][0]:.1f}×")


def save(count: int) -> None:
    """Writes `x.npy` and `y.npy`."""
    images, labels = clothes(count)
    np.save(SCRATCH / "x", images)
    np.save(SCRATCH / "y", labels)


def arrays() -> None:
    """The commands that read images."""
    growth(COMMANDS.strip().splitlines(), COUNTS, save)


def heads() -> None:
    """The heads whose usual input is smaller."""
    commands = [
        "train x.npy --recipe rbm -o whole",
        "fit whole x.npy --labels y.npy --head svm -o svm",
        "fit whole x.npy --labels y.npy --fine-tune -o tuned",
    ]
    growth(commands, (600, 6000, 60_000), save)


def pictures() -> None:
    """A flat folder of 67x45 JPEG files, with a list of labels."""
    images, labels = clothes(60_000)

    def write(count: int) -> None:
        (SCRATCH / "frames").mkdir(exist_ok=True)
        for index, image in enumerate(images[:count]):
            Image.fromarray(image).resize((67, 45)).save(SCRATCH / f"frames/img{index}.jpg")
        lines = [f"img{index}.jpg,{label}\n" for index, label in enumerate(labels[:count])]
        (SCRATCH / "list.csv").write_text("".join(lines))

    commands = ["train frames -o features", "fit features frames --labels list.csv -o model"]
    growth([*commands, "predict model frames"], (600, 6000, 60_000), write)


def seconds_to_convert(read: Callable[[], Any]) -> float:
    """A peer's time to read a table, and to write and sync its array."""
    (SCRATCH / "out.npy").unlink(missing_ok=True)
    start = time.perf_counter()
    with open(SCRATCH / "out.npy", "wb") as file:
        np.save(file, np.asarray(read()))
        os.fsync(file)
    return time.perf_counter() - start


def tables() -> None:
    """Reading CSV, beside the best of NumPy's and pandas' readers, which are told the type."""
    table("Table", "`data convert`", "NumPy", "pandas", "Ratio")
    for kind, count in [
        (np.uint8, 6000),
        (np.uint8, 60_000),
        (np.float64, 3000),
        (np.float64, 30_000),
    ]:
        images, labels = clothes(3000)
        values = images.reshape(3000, -1) * (1 if kind is np.uint8 else 1 / 255)
        frame = pandas.DataFrame(values).add_prefix("v").assign(label=labels)
        header, rows = frame.to_csv(index=False, float_format="%.6f").split("\n", 1)
        path = SCRATCH / "rows.csv"
        path.write_text(header + "\n" + rows * (count // 3000))
        ours = min(cost("data convert rows.csv -o out.npy")[0] for _ in range(2))
        readers = (
            partial(np.loadtxt, path, kind, delimiter=",", skiprows=1),
            partial(pandas.read_csv, path, dtype=kind),
        )
        theirs = [min(seconds_to_convert(read) for _ in range(2)) for read in readers]
        name = f"{count:,} rows of {'bytes' if kind is np.uint8 else 'fractions'}"
        row(name, *[f"{each:.2f} s" for each in (ours, *theirs)], f"{min(theirs) / ours:.1f}×")


def learning_model(hidden: int) -> None:
    """Writes an RBM with a head, as `model` and `model.rtn`."""
    (SCRATCH / "recipe").write_text(f"[[layer]]\nkind = 'rbm'\nepochs = 3\nhidden = {hidden}")
    retinula("train", "x.npy", "--recipe", "recipe", "-o", "model")
    retinula("fit", "model", "x.npy", "--labels", "y.npy", "-o", "model")
    retinula("export", "model", "--learning", "x.npy", "-o", "model.rtn", "--c-header", "model.h")


def models() -> None:
    """The commands whose input is a model, by an RBM's hidden units. The firmware is built first."""
    save(600)
    retinula("firmware", ROOT / "models/shapes.rtn", "--board", "qemu-m4", "-o", "flash.hex")
    commands = [
        "inspect model --filters filters.png",
        "export model --c-header other.h -o other.rtn",
        "sample model -o samples.png",
        "report model -o report.html",
        "firmware model.rtn --board qemu-m4 -o flash.hex",
        "project model.rtn -o picked",
        "verify model.rtn x.npy --limit 20 --board qemu-m4",
    ]
    growth(commands, (37, 370, 3700), learning_model)


def calls() -> None:
    """The instructions of the C calls on Cortex-M4, by an RBM's hidden units."""
    save(600)
    retinula("library", "--target", "cortex-m4", "-o", "retinula")
    found = []
    for hidden in (26, 260):
        learning_model(hidden)
        found.append(dict(line.split() for line in run_on_m4("calls.c")))
    table("Call", "26", "260")
    for name in found[0]:
        row(f"`{name}`", *[f"{int(counts[name]):,}" for counts in found])


if __name__ == "__main__":
    parts = (arrays, heads, pictures, tables, models, calls)
    run_parts({part.__name__: part for part in parts})
