"""The kernel on whole models, odd shapes, sparse inputs and budgets, and beside ONNX Runtime.

Run it through `benches/kernel`. Arguments pick parts.
"""

import subprocess
import time
from typing import Any

import numpy as np

import onnx_peer
from onnx_peer import Layer
from program import BOARDS, ROOT, SCRATCH, retinula, row, run_on_m4, run_parts, table, train

CORES = dict(zip(BOARDS, ("cortex-m0", "cortex-m4", "cortex-m55", "riscv32"), strict=True))
PLAIN: dict[str, Any] = {
    "kind": "patch-rbm",
    "contrast": False,
    "activation": "relu",
    "epochs": 1,
    "patches": 1000,
}
SHIPPED = {
    "fashion-mnist": "fashion-mnist",
    "sneakers": "fashion-mnist",
    "mnist": "mnist",
    "cifar-10": "cifar-10",
}


def costs(model: object, data: object, board: str, *options: object, images: int = 20) -> Any:
    """What `verify` finds for a model that is exported for a board, or None if it does not fit."""
    retinula("export", model, "--target", CORES[board], "-o", "packed.rtn", *options)
    room = {"qemu-m0": 200_000, "qemu-m55": 450_000}.get(board, 4_000_000)
    cost = retinula("inspect", "packed.rtn")
    ram = cost["ram_bytes"] + np.prod(list(cost["input"].values()))
    if cost["flash_bytes"] > room + 5000 or (board == "qemu-m0" and ram > 13_700):
        return None
    found = retinula("verify", "packed.rtn", data, "--board", board, "--limit", images)
    return found | {"macs": cost["macs"]}


def noise(shape: tuple[int, ...], count: int = 8) -> str:
    """Writes random images, and gives their file's name."""
    pixels = np.random.default_rng(0).integers(0, 256, (count, *shape), dtype=np.uint8)
    np.save(SCRATCH / "noise.npy", pixels)
    return "noise.npy"


def models() -> None:
    """The shipped models on real test images, step by step."""
    table("Model and step", *BOARDS)
    for name, data in SHIPPED.items():
        found = [costs(ROOT / f"models/{name}.rtn", data, board) for board in BOARDS]
        row(f"**{name}.rtn**", *[f"**{each['instructions']:,}**" if each else "" for each in found])
        for index, step in enumerate(found[1]["layers"]):
            row(
                step["kind"],
                *[f"{each['layers'][index]['cost']:,}" if each else "" for each in found],
            )
        print("stack:", [each and each["stack_bytes"] for each in found])


def shapes() -> None:
    """Instructions a MAC, on dense random input of shapes that nothing was tuned to."""
    table("Layer", "MACs", *BOARDS)
    dense = {"kind": "rbm", "epochs": 1}
    cases: list[tuple[str, tuple[int, ...], dict[str, Any]]] = [
        ("28×28×1, 13 filters of 5×5, pool 2", (28, 28, 1), {"filters": 13, "size": 5, "pool": 2}),
        (
            "14×14×13, 37 filters of 5×5, pool 2",
            (14, 14, 13),
            {"filters": 37, "size": 5, "pool": 2},
        ),
        ("9×9×37, 13 filters of 3×3", (9, 9, 37), {"filters": 13, "size": 3, "pool": 1}),
        ("96×96×1, 16 filters of 5×5, pool 4", (96, 96, 1), {"filters": 16, "size": 5, "pool": 4}),
        (
            "96×96×3, 37 filters of 5×5, stride 2, pool 3",
            (96, 96, 3),
            {"filters": 37, "size": 5, "stride": 2, "pool": 3},
        ),
        (
            "1×1000×1, 37 filters of 1×15, pool 8",
            (1, 1000, 1),
            {"filters": 37, "size": 15, "pool": 8},
        ),
        ("1×500×3, 13 filters of 1×9, pool 4", (1, 500, 3), {"filters": 13, "size": 9, "pool": 4}),
        ("Dense 1001 → 37", (1, 1001, 1), dense | {"hidden": 37}),
        ("Dense 37 → 13", (1, 37, 1), dense | {"hidden": 13}),
    ]
    for name, shape, layer in cases:
        train(noise(shape), {"layer": [layer if "kind" in layer else PLAIN | layer]})
        found = [costs("model", "noise.npy", board, images=2) for board in BOARDS]
        rates = [f"{each['instructions'] / each['macs']:.2f}" if each else "" for each in found]
        row(name, f"{found[1]['macs']:,}", *rates)


def skipping() -> None:
    """How many times fewer instructions real test images take than dense random ones."""
    table("Layer", "Data", *BOARDS)
    rbm: dict[str, Any] = {"kind": "rbm", "hidden": 200, "epochs": 2}
    conv = PLAIN | {"filters": 24, "size": 7, "pool": 3, "patches": 50_000}
    coding: dict[str, Any] = {
        "kind": "cfa",
        "filters": 16,
        "size": 7,
        "passes": 3,
        "contrast": False,
        "epochs": 1,
    }
    for name, layer in [
        ("Dense 784 → 200", rbm),
        ("24 filters of 7×7", conv),
        ("Factor coding, 3 passes", coding),
    ]:
        for data in ("mnist", "fashion-mnist"):
            train(data, {"layer": [layer]}, "--limit", 10_000)
            pairs = [
                (costs("model", noise((28, 28, 1)), b), costs("model", data, b)) for b in BOARDS
            ]
            row(
                name,
                data,
                *[f"{a['instructions'] / b['instructions']:.2f}×" if a else "" for a, b in pairs],
            )

    table("RBM on MNIST", "Flash", "Accuracy", *BOARDS)
    windows = {"kind": "rbm", "start": "windows", "keep_windows": True}
    cases: list[tuple[str, dict[str, Any], tuple[object, ...]]] = [
        ("Windows", windows, ()),
        ("As many units, without windows", {"kind": "rbm"}, ()),
        ("The same with 4 bits", {"kind": "rbm"}, ("--bits", 4, "--calibrate", "mnist")),
    ]
    for name, layer, options in cases:
        if "start" not in layer:
            layer = layer | {"hidden": retinula("inspect", "model")["features"]}
        train("mnist", {"layer": [layer]})
        retinula("fit", "model", "mnist", "-o", "model")
        flash = retinula("export", "model", "-o", "model.rtn", *options)["flash_bytes"]
        accuracy = retinula("eval", "model.rtn", "mnist")["accuracy"]
        found = [costs("model.rtn", "mnist", board) for board in BOARDS]
        counts = [f"{each['instructions']:,}" if each else "" for each in found]
        row(
            f"{name} ({retinula('inspect', 'model')['features']})",
            f"{flash:,}",
            f"{accuracy:.2%}",
            *counts,
        )


def cameras() -> None:
    """`retinula_resize` on Cortex-M4, through C."""
    table("Frame and input", "Grey", "YUYV", "RGB565", "RGB888")
    retinula("library", "--target", "cortex-m4", "-o", "retinula")
    for name, target in [("fashion-mnist", "28×28 grey"), ("cifar-10", "32×32 RGB")]:
        retinula("export", ROOT / f"models/{name}.rtn", "--c-header", "model.h")
        for line in run_on_m4("cameras.c"):
            *counts, size = line.split()
            row(
                f"{size.replace('x', '×')} to {target}", *[f"{round(int(n), -3):,}" for n in counts]
            )


def size() -> None:
    """The flash that the C library adds to a Cortex-M4 program, with the `memcpy` that it calls."""
    running = ["open", "self_test", "run"]
    learning = ["start_classes", "start_normal", "restore", "save", "learn", "classify", "judge"]
    table("Kinds of layer", "Open, self-test and run", "With `resize`", "With learning too")
    builds = [(name, ["--for", ROOT / f"models/{name}.rtn"]) for name in SHIPPED]
    for name, options in [*builds, ("All", [])]:
        retinula("library", "--target", "cortex-m4", "-o", "retinula", *options)
        sizes = []
        for functions in (running, [*running, "resize"], [*running, "resize", *learning]):
            link = ["arm-none-eabi-ld", "--gc-sections", "-e", "retinula_open", "-o", "linked"]
            link += [f"--undefined=retinula_{function}" for function in functions]
            subprocess.run(
                [*link, "-z", "noexecstack", "retinula/libretinula.a"], cwd=SCRATCH, check=True
            )
            sections = subprocess.check_output(
                ["arm-none-eabi-size", "-A", "linked"], cwd=SCRATCH, text=True
            )
            parts = [line.split() for line in sections.splitlines()]
            sizes.append(
                sum(int(part[1]) for part in parts if part[:1] in ([".text"], [".rodata"]))
            )
        row(name, *[f"{each:,}" for each in sizes])


def in_words(change: dict[str, Any]) -> str:
    """One of the changes that `export` lists."""
    parts = [f"{change['width'][1]} of {change['width'][0]}"] if change["width"] else []
    parts += ["4 bits"] if change["bits"] == 4 else []
    return (f"layer {change['layer']}: " if change["layer"] else "head: ") + ", ".join(parts)


def budget() -> None:
    """Test accuracy within budgets."""
    table("Model and budget", "Changes", "With labels", "Without labels", "No images", "Seconds")
    for data, recipe, budgets in [
        ("fashion-mnist", (), [("20K", "16K"), ("8K", "16K"), ("64K", "4K")]),
        ("mnist", ("--recipe", "rbm"), [("110K", "16K"), ("32K", "16K")]),
        ("cifar-10", ("--recipe", "cifar-10"), [("128K", "64K"), ("64K", "16K")]),
    ]:
        retinula("train", data, *recipe, "-o", "model")
        retinula("fit", "model", data, "-o", "model")
        retinula("data", "convert", data, "--split", "train", "-o", "unlabelled.npy")

        def accuracy(*options: object, data: str = data) -> tuple[Any, str]:
            cost = retinula("export", "model", "-o", "model.rtn", *options)
            return cost, f"{retinula('eval', 'model.rtn', data)['accuracy']:.2%}"

        whole, figure = accuracy()
        row(
            f"{data}: {whole['flash_bytes']:,} and {whole['ram_bytes']:,} bytes",
            "",
            figure,
            "",
            "",
            "",
        )
        for flash, ram in budgets:
            limits, start = ("--flash", flash, "--ram", ram), time.perf_counter()
            cost, labelled = accuracy(*limits, "--calibrate", data)
            seconds = time.perf_counter() - start
            others = [
                accuracy(*limits, *more)[1] for more in (("--calibrate", "unlabelled.npy"), ())
            ]
            changes = "; ".join(map(in_words, cost["fitting"]["changes"]))
            row(f"{flash} and {ram}", changes, labelled, *others, f"{seconds:.0f}")


def onnx() -> None:
    """The whole `features` command, against ONNX Runtime reading, computing and writing alike."""
    table("`features` of 20,000 images", "Retinula", "ONNX Runtime", "Ratio")
    for name, shape, layers in [
        ("Dense 784 → 256", (28, 28, 1), [Layer(256)]),
        ("Dense 3072 → 64", (32, 32, 3), [Layer(64)]),
        ("28×28×1, 24 filters of 7×7, pool", (28, 28, 1), [Layer(24, 7, 3)]),
        ("32×32×3, 64 filters of 6×6, pool", (32, 32, 3), [Layer(64, 6, 3)]),
        ("7×7×24, 64 filters of 3×3", (7, 7, 24), [Layer(64, 3)]),
        ("Dense 3072 → 1000 → 100", (32, 32, 3), [Layer(1000), Layer(100)]),
        (
            "32×32×3, 37 filters of 5×5, then 96 of 3×3, pools of 2",
            (32, 32, 3),
            [Layer(37, 5, 2), Layer(96, 3, 2)],
        ),
    ]:
        recipe = [
            PLAIN | {"filters": layer.filters, "size": layer.size, "pool": layer.pool}
            if layer.size
            else {"kind": "rbm", "hidden": layer.filters, "epochs": 1}
            for layer in layers
        ]
        train(noise(shape, 20_000), {"layer": recipe}, "--limit", 100, "--channels", "last")
        retinula("export", "model", "-o", "model.rtn")
        times = []
        for _ in range(6):
            (SCRATCH / "features.npy").unlink(missing_ok=True)
            start = time.perf_counter()
            retinula(
                "features", "model.rtn", "noise.npy", "--channels", "last", "-o", "features.npy"
            )
            times.append(time.perf_counter() - start)
        theirs = onnx_peer.seconds(SCRATCH / "noise.npy", layers, SCRATCH / "theirs.bin")
        written = [(SCRATCH / file).stat().st_size for file in ("features.npy", "theirs.bin")]
        assert 0 < written[0] - written[1] <= 256, written
        row(name, f"{min(times):.3f} s", f"{theirs:.3f} s", f"{theirs / min(times):.2f}×")


if __name__ == "__main__":
    parts = (models, shapes, skipping, cameras, size, budget, onnx)
    run_parts({part.__name__: part for part in parts})
