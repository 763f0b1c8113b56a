"""Training on several ranks, and on more images than memory holds.

Run it through `benches/ranks`. Arguments pick parts.
"""

import json
import os
import subprocess
import time
from math import ceil
from typing import Any

import numpy as np

from program import PROGRAM, SCRATCH, retinula, row, run_parts, table, write_recipe

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe"]
TCP = ["--mca", "pml", "ob1", "--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo"]
CHAPTER: dict[str, Any] = {"kind": "rbm", "hidden": 20_000, "batch": 128, "epochs": 1}
# The runs of at most 128 units in which the chapter's hidden and visible units are shared out.
PANELS, BANDS = 158, 64


def train(ranks: int, data: str, layer: dict[str, Any], *options: str, tcp: bool = False) -> Any:
    """The JSON of `train` on ranks of one thread, with the highest peak of memory among them."""
    write_recipe({"layer": [layer]})
    (peaks := SCRATCH / "peaks").write_text("")
    command = [*MPIRUN, *(TCP if tcp else []), "-np", str(ranks)]
    command += ["/usr/bin/time", "-ao", "peaks", "-f", "%M", str(PROGRAM), "train", data]
    command += ["--recipe", "recipe.toml", "-o", "model", "--threads", "1", "--json", *options]
    run = subprocess.run(command, cwd=SCRATCH, check=True, capture_output=True, text=True)
    peak = 1024 * max(map(int, peaks.read_text().split()))
    return json.loads(run.stdout) | {"peak": peak, "chose_twice": "twice" in run.stderr}


def noise(count: int, values: int, visible: str) -> str:
    """Writes random examples, as the chapter has them, and gives their file's name."""
    levels = np.random.default_rng(0).integers(0, 256, (count, values), dtype=np.uint8)
    np.save(SCRATCH / "noise.npy", levels // 128 * 255 if visible == "binary" else levels)
    return "noise.npy"


def sent(found: Any) -> list[str]:
    """The megabytes of states, values, sums and weights."""
    return [
        f"{found['sent_bytes'][key] / 1e6:,.1f}" for key in ("states", "values", "sums", "weights")
    ]


def fastest(ranks: int, data: str, layer: dict[str, Any], *options: str, tcp: bool = False) -> Any:
    """The faster of two runs of `train`."""
    runs = [train(ranks, data, layer, *options, tcp=tcp) for _ in range(2)]
    return min(runs, key=lambda found: found["seconds"])


def chapter() -> None:
    """The chapter's benchmark on one rank and on two, and a projection from it."""
    table("Units", "Ranks", "Seconds", "Ratio", "Peak MB", "States", "Values", "Sums", "Weights")
    for visible in ("gaussian", "binary"):
        data, layer = noise(8000, 8000, visible), CHAPTER | {"visible": visible}
        cases = [("1", 1, "once"), ("2, once", 2, "once"), ("2, twice", 2, "twice")]
        cases += [("2, once, TCP", 2, "once")] * (visible == "binary")
        rounds = [
            [
                train(ranks, data, layer, "--weights", way, tcp="TCP" in name)
                for name, ranks, way in cases
            ]
            for _ in range(3)
        ]
        runs = [min(own, key=lambda found: found["seconds"]) for own in zip(*rounds, strict=True)]
        for (name, *_), found in zip(cases, runs, strict=True):
            ratio, peak = runs[0]["seconds"] / found["seconds"], f"{found['peak'] / 1e6:,.0f}"
            row(visible, name, f"{found['seconds']:.1f}", f"{ratio:.2f}×", peak, *sent(found))
    project(data, *runs[:3])


def project(data: str, one: Any, once: Any, twice: Any) -> None:
    """The time of an RBM as large as the largest share, plus that of a rank's bytes on the wire."""
    # On two ranks, each has half as many copies as weights of its own.
    a_copy, copies = 2 * (twice["seconds"] / once["seconds"] - 1), 4 * 8000 * 20_000 / 2
    table("Machines and weights", "Compute, s", "MB from each", "At 105 MB/s", "At 1,250 MB/s")
    for count in (8, 64):
        hidden, visible = ceil(PANELS / count) / PANELS, ceil(BANDS / count) / BANDS
        own = fastest(1, data, CHAPTER | {"hidden": 128 * ceil(PANELS / count)})["seconds"]
        for name, found, copied in [("once", once, 0), ("twice", twice, visible * (1 - hidden))]:
            compute = own * (1 + a_copy * copied / hidden)
            total = sum(found["sent_bytes"][key] for key in ("states", "values", "sums", "weights"))
            # The copies are made once, and all else goes to each other rank.
            each = (total - copies * (copied > 0)) * (count - 1) / count + 2 * copies * copied
            ratios = [
                f"{one['seconds'] / (compute + each / rate):.1f}×" for rate in (105e6, 1250e6)
            ]
            row(f"{count}, {name}", f"{compute:.1f}", f"{each / 1e6:.0f}", *ratios)


def traffic() -> None:
    """What the chapter's benchmark sends on more ranks, which need not have a core each."""
    table("Variant", "Ranks", "Peak MB", "States", "Values", "Sums", "Weights")
    data = noise(8000, 8000, "binary")
    for name, layer, weights, counts in [
        ("The chapter's", CHAPTER | {"sample_hidden": True}, "twice", (2, 4, 8)),
        ("Once", CHAPTER, "once", (4, 8)),
    ]:
        for ranks in counts:
            found = train(ranks, data, layer, "--weights", weights)
            row(name, ranks, f"{found['peak'] / 1e6:,.0f}", *sent(found))


def shapes() -> None:
    """How many times as fast two ranks are as one, each way, and which they choose."""
    table("Shape", "Link", "One rank, s", "Once", "Twice", "Chosen")
    for visible, values, hidden, batch, count in [
        ("binary", 784, 500, 100, 40_000),
        ("gaussian", 3072, 4000, 128, 2000),
        ("binary", 361, 1111, 37, 30_000),
        ("binary", 12_000, 64, 100, 10_000),
        ("gaussian", 3072, 200, 100, 20_000),
    ]:
        data = noise(count, values, visible)
        layer = {"kind": "rbm", "visible": visible, "hidden": hidden, "batch": batch, "epochs": 1}
        alone = fastest(1, data, layer)["seconds"]
        for tcp in (False, True):
            ways = ("once", "twice")
            seconds = [
                fastest(2, data, layer, "--weights", way, tcp=tcp)["seconds"] for way in ways
            ]
            chosen = train(2, data, layer, "--limit", "200", tcp=tcp)["chose_twice"]
            row(
                f"{visible} {values} × {hidden}, batch {batch}",
                "TCP" if tcp else "memory",
                f"{alone:.2f}",
                *[f"{alone / each:.2f}×" for each in seconds],
                "twice" if chosen else "once",
            )


def images() -> None:
    """The layers that are split by images."""
    table("Layer", "One rank, s", "Two ranks", "Over TCP", "MB sent")
    wide: dict[str, Any] = {"kind": "patch-rbm", "filters": 800, "size": 6, "batch": 1024}
    factor: dict[str, Any] = {"kind": "cfa", "images": 2000, "epochs": 5}
    cases: list[tuple[str, str, dict[str, Any]]] = [
        ("Patch RBM, the defaults", "mnist", {"kind": "patch-rbm"}),
        ("Patch RBM, 800 of 6×6×3, batch 1,024", "cifar-10", wide),
        *[(f"`{way}`", "mnist", factor | {"inference": way}) for way in ("online-vb", "vb")],
        ("`gibbs`", "mnist", factor | {"inference": "gibbs", "burn_in": 2}),
    ]
    for name, data, layer in cases:
        alone = train(1, data, layer)["seconds"]
        runs = [train(2, data, layer, tcp=tcp) for tcp in (False, True)]
        ratios = [f"{alone / found['seconds']:.2f}×" for found in runs]
        row(name, f"{alone:.1f}", *ratios, f"{runs[0]['sent_bytes']['sums'] / 1e6:,.1f}")


def uncached(cap: int | None, *arguments: str) -> tuple[float, float, int]:
    """A command's own figure of seconds, its whole time, and its peak memory.

    `large.npy` is dropped from the page cache five times a second, so it comes from the disk.
    """
    command = ["/usr/bin/time", "-o", "peak", "-f", "%M", str(PROGRAM), "-q", "--json", *arguments]
    command = ["prlimit", f"--data={cap}", *command] if cap else command
    with open(SCRATCH / "large.npy", "rb") as data, open(SCRATCH / "out", "w+") as out:
        os.posix_fadvise(data.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        start, run = time.perf_counter(), subprocess.Popen(command, cwd=SCRATCH, stdout=out)
        while run.poll() is None:
            time.sleep(0.2)
            os.posix_fadvise(data.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        whole = time.perf_counter() - start
        assert run.returncode == 0
        out.seek(0)
        own = json.loads(out.readline()).get("seconds", whole)
    return own, whole, 1024 * int((SCRATCH / "peak").read_text())


def streaming() -> None:
    """Two million shifted copies of CIFAR-10's images, under a cap of 1 GB."""
    retinula("data", "convert", "cifar-10", "--split", "train", "-o", "cifar.npy")
    pixels = np.load(SCRATCH / "cifar.npy")
    with open(SCRATCH / "large.npy", "wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (2_000_000, 32, 32, 3)}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(
            np.roll(pixels, (copy // 8 - 2, copy % 8 - 4), (1, 2)).tobytes() for copy in range(40)
        )
        os.fsync(file.fileno())

    table("One epoch", "Training, s", "Whole command, s", "Peak MB")
    write_recipe({"layer": [{"kind": "rbm", "visible": "gaussian", "hidden": 256, "epochs": 1}]})
    command = ["train", "large.npy", "--recipe", "recipe.toml", "-o"]
    rounds = [
        (uncached(None, *command, "held", "--memory", "8G"), uncached(10**9, *command, "streamed"))
        for _ in range(3)
    ]
    for name, runs in zip(("held", "streamed"), zip(*rounds, strict=True), strict=True):
        *series, peaks = zip(*runs, strict=True)
        times = [", ".join(f"{seconds:.1f}" for seconds in each) for each in series]
        row(name, *times, f"{max(peaks) / 1e6:,.0f}")
    assert (SCRATCH / "held").read_bytes() == (SCRATCH / "streamed").read_bytes()

    retinula("fit", "streamed", "cifar-10", "--limit", 5000, "-o", "model")
    classes = retinula("export", "model", "-o", "model.rtn")["classes"]
    (SCRATCH / "labels.txt").write_text("\n".join(classes * 200_000))
    table("Command", "Seconds", "Peak MB")
    for name, *options in [
        ("features", "-o", "features.npy"),
        ("eval", "--labels", "labels.txt"),
        ("predict",),
    ]:
        _, whole, peak = uncached(10**9, name, "model.rtn", "large.npy", *options)
        row(name, f"{whole:.1f}", f"{peak / 1e6:,.0f}")


if __name__ == "__main__":
    run_parts({part.__name__: part for part in (chapter, traffic, shapes, images, streaming)})
