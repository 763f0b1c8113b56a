"""The speed of online VB: against SPORCO, against the machine's SGEMM, and against the FFT."""

import os
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyfftw
from safetensors.numpy import load_file
from scipy.ndimage import uniform_filter
from sporco.admm.cbpdn import ConvBPDN
from sporco.dictlrn.cbpdndl import ConvBPDNDictLearn
from sporco.dictlrn.onlinecdl import OnlineConvBPDNDictLearn

import pursuit
from program import SCRATCH, measured, retinula, row, table, train, write_recipe
from pursuit import Floats

FILTERS = 24
FIXED_RHO = {"AutoRho": {"Enabled": False}}


@dataclass
class Race:
    """One set of images, with a root mean square of 1, and the settings of both sides."""

    name: str
    images: Floats
    side: int
    # The weights an image that each judge allows.
    atoms: int
    active: int
    # The images on which SPORCO's settings are chosen, and as many more for the result.
    held_out: int
    seconds: float
    ours: dict[str, Any]
    # Images, λ, the dictionary's solver and its step.
    batch: list[tuple[int, float, str, float]]
    # Images a step, λ, the rate, and the side of a crop or 0.
    online: list[tuple[int, float, float, int]]


@dataclass
class Run:
    """A dictionary, and how it was reached."""

    name: str
    seconds: float
    filters: Floats
    # With reading the images, calibrating and saving, which SPORCO's time has none of.
    whole: float | None = None


Learner = tuple[str, Callable[[], object], Callable[[], Any]]


def learners(race: Race, images: Floats) -> Iterator[Learner]:
    """SPORCO's solvers: a name, a step, and the dictionary. All start from strong patches."""
    random = np.random.default_rng(0)
    windows = np.lib.stride_tricks.sliding_window_view(images, (race.side, race.side), (1, 2))
    patches = windows[tuple(random.integers(0, size, (FILTERS, 16)) for size in windows.shape[:3])]
    strongest = np.square(patches).sum((2, 3)).argmax(1)
    start = np.moveaxis(patches[np.arange(FILTERS), strongest], 0, -1).copy()

    def draw(count: int, crop: int = 0) -> Floats:
        drawn = images[random.integers(0, len(images), count)]
        if crop:
            corners = random.integers(0, images.shape[1] - crop, (count, 2))
            parts = zip(drawn, corners, strict=True)
            drawn = np.stack([image[y : y + crop, x : x + crop] for image, (y, x) in parts])
        return np.moveaxis(drawn, 0, -1).copy()

    for count, weight, method, step in race.batch:
        update = {"L": step * count} if method == "pgm" else {"rho": step}
        keys = {"MaxMainIter": 1, "CBPDN": {"rho": 10 * weight, **FIXED_RHO}, "CCMOD": update}
        options = ConvBPDNDictLearn.Options(keys, dmethod=method)
        batch = ConvBPDNDictLearn(start, draw(count), weight, options, dmethod=method)
        yield f"batch ({method}), {count} images, λ {weight}", batch.solve, batch.getdict
    for count, weight, rate, crop in race.online:
        coding = {"MaxMainIter": 15, "rho": 4 * weight, "FastSolve": True, **FIXED_RHO}
        keys = {"eta_a": rate / count, "DataType": np.float32, "CBPDN": coding}
        options = OnlineConvBPDNDictLearn.Options(keys)
        online = OnlineConvBPDNDictLearn(start, weight, options, dimK=1)
        name = f"online, {count} a step, λ {weight}, η {rate}" + (f", crop {crop}" if crop else "")
        yield name, lambda: online.solve(draw(count, crop)), online.getdict  # noqa: B023


def lasso_error(filters: Floats, images: Floats, active: int) -> float:
    """The second judge: SPORCO's own coder, at the λ that leaves `active` weights an image."""
    unit = filters / np.linalg.norm(filters, axis=(1, 2), keepdims=True)
    dictionary, signals = (np.moveaxis(array, 0, -1).copy() for array in (unit, images))
    weight, errors = 1.0, []
    counts: list[float] = []
    while not counts or not min(counts) <= active <= max(counts):
        keys = {"MaxMainIter": 200, "rho": 2 * weight, "FastSolve": True, **FIXED_RHO}
        coder = ConvBPDN(dictionary, signals, weight, ConvBPDN.Options(keys), dimK=1)
        counts.append(np.count_nonzero(coder.solve()) / len(images))
        errors.append(np.linalg.norm(coder.reconstruct().squeeze() - signals))
        weight *= 1.5 if counts[-1] > active else 1 / 1.5
    order = np.argsort(counts)
    error = np.interp(np.log(active), np.log(counts)[order], np.array(errors)[order])
    return float(error / np.linalg.norm(signals))


def races() -> Iterator[Race]:
    """Both sides get the same bytes, less their median."""

    def centred(pixels: Any) -> Floats:
        np.save(SCRATCH / "all.npy", pixels)
        images: Floats = pixels.astype(np.float32) - np.float32(np.median(pixels))
        images /= np.sqrt(np.square(images).mean())
        return images

    retinula("data", "convert", "mnist", "--limit", 10_000, "-o", "all.npy")
    digits = centred(np.load(SCRATCH / "all.npy")[..., 0])
    batch = [(32, 2.0, "pgm", 20.0), (64, 1.0, "cns", 3.0)]
    online = [(4, 1.0, 2.0, 0), (4, 2.0, 2.0, 0), (4, 3.0, 6.0, 0)]
    yield Race("MNIST digits", digits, 7, 30, 60, 100, 8, {}, batch, online)

    retinula("data", "convert", "caltech-101", "--size", 100, "--pad", "-o", "all.npy")
    photos = np.random.default_rng(0).permutation(np.load(SCRATCH / "all.npy")[..., 0]) / 255
    means = uniform_filter(photos, (1, 9, 9))
    variances = uniform_filter(photos**2, (1, 9, 9)) - means**2
    levels = 128 + 32 * (photos - means) / np.sqrt(variances + 0.1 * variances.mean())
    pictures = centred(levels.round().clip(0, 255).astype(np.uint8))
    batch = [(8, 1.5, "pgm", 500.0)]
    online = [
        (1, 1.5, 0.1, 0),
        (2, 1.5, 1.0, 32),
        (4, 2.5, 2.0, 32),
    ]
    yield Race("100×100 pictures", pictures, 11, 200, 600, 24, 16, {"crop": 32}, batch, online)


def sporco_runs(race: Race, images: Floats) -> Iterator[Run]:
    """Each solver's dictionary at times that double."""
    for name, step, dictionary in learners(race, images):
        step()  # FFTW plans its transforms.
        spent = 0.0
        for mark in race.seconds / 2.0 ** np.arange(4, -1, -1):
            while spent < mark:
                spent += timeit.timeit(step, number=1)
            yield Run(name, spent, np.moveaxis(dictionary().squeeze(), -1, 0).copy())


def our_runs(race: Race) -> Iterator[Run]:
    """Ever longer runs, each a command of its own."""
    for warm_up, steps in [
        (0, 5),
        (0, 20),
        (0, 60),
        (8, 60),
        (16, 120),
        (16, 200),
        (24, 300),
        (40, 1000),
    ]:
        layer = {"kind": "cfa", "filters": FILTERS, "size": race.side, "contrast": False}
        layer |= {"warm_up": warm_up, "epochs": 1, "images": 32 * steps, **race.ours}
        start = time.perf_counter()
        report = train("train.npy", {"layer": [layer]}, "--held-out", "one.npy")
        whole, model = time.perf_counter() - start, load_file(SCRATCH / "model")
        filters = model["layer0.filters"][model["layer0.used"].astype(int)]
        name = f"warm-up {warm_up}, {steps} steps"
        seconds = report["held_out"][-1]["seconds"]
        yield Run(name, seconds, filters.reshape(-1, race.side, race.side), whole)


def sporco() -> None:
    """The time that `train` needs to reach what SPORCO's best solver reaches.

    Both sides' runs are chosen on one set of held-out images, and scored on another.
    """
    table("Images", "Run", "Seconds", "Error by pursuit", "Error by lasso")
    for race in races():
        choosing, testing, images = np.split(race.images, [race.held_out, 2 * race.held_out])
        np.save(SCRATCH / "train.npy", np.load(SCRATCH / "all.npy")[2 * race.held_out :])
        np.save(SCRATCH / "one.npy", np.load(SCRATCH / "all.npy")[:1])
        score = partial(pursuit.error, images=choosing, atoms=race.atoms)
        theirs = [(score(run.filters), run) for run in sporco_runs(race, images)]
        least = min(error for error, _ in theirs)
        near = [(error, run) for error, run in theirs if error < 1.01 * least]
        goal, rival = min(near, key=lambda scored: scored[1].seconds)
        ours = list(our_runs(race))
        chosen = {
            "SPORCO, first within 1% of its best": rival,
            "Retinula, first past that": next(
                (run for run in ours if score(run.filters) <= goal), None
            ),
            "Retinula, longest": ours[-1],
        }
        for side, run in chosen.items():
            if run is None:
                row(race.name, side, "not reached", "", "")
                continue
            greedy = pursuit.error(run.filters, testing, race.atoms)
            lasso = lasso_error(run.filters, testing[: race.held_out // 4], race.active)
            row(
                race.name,
                f"{side}: {run.name}",
                f"{run.seconds:.2f}" + (f" ({run.whole:.2f})" if run.whole else ""),
                f"{greedy:.3f}",
                f"{lasso:.3f}",
            )


def step_seconds(data: str, sizing: dict[str, Any], steps: int, **keys: object) -> float:
    """The least time that a step of 32 images takes, all else in it included."""
    layer = {"kind": "cfa", "filters": FILTERS, "warm_up": 0, "images": 32 * steps, "epochs": 5}
    recipe = sizing | {"layer": [layer | keys]}
    points = train(data, recipe, "--held-out", data, "--held-out-limit", 1)["held_out"]
    return float(np.diff([point["seconds"] for point in points]).min()) / steps


def rate() -> None:
    """Online VB's convolutions against SGEMM, and a pass over all of Caltech 101."""
    matrix = np.ones((3000, 3000), np.float32)
    sgemm = 2 * 3000**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=10))
    table("Images", "Images a second", "GFLOP/s", f"Share of SGEMM's {sgemm / 1e9:.0f}")
    padded = {"size": 100, "pad": True}
    for data, sizing, size, side, steps in [
        ("mnist", {}, 28, 7, 200),
        ("caltech-101", padded, 100, 11, 15),
    ]:
        # Six rounds of pursuit, two sweeps of two, the switches, the gradient and the curvature.
        convolutions = 6 + 4 + 1 + 1 + (2 * side - 1) / side
        flops = 32 * convolutions * 2 * FILTERS * side**2 * (size - side + 1) ** 2
        seconds = step_seconds(data, sizing, steps, size=side)
        row(
            data,
            f"{32 / seconds:,.0f}",
            f"{flops / seconds / 1e9:.0f}",
            f"{flops / seconds / sgemm:.0%}",
        )

    table("One pass over Caltech 101", "Seconds", "Peak memory, MB")
    folder = retinula("data", "get", "caltech-101")["folder"]
    lower = {"kind": "cfa", "filters": FILTERS, "size": 11, "pool": 5, "epochs": 1}
    upper = {"kind": "cfa", "filters": 200, "size": 4, "pool": 2, "epochs": 1}
    for layers, count in [([lower], 2286), ([lower], 9144), ([lower, upper], 9144)]:
        write_recipe(padded | {"layer": layers})
        command = ("train", folder, "--recipe", "recipe.toml", "--limit", count, "-o", "model")
        _, seconds, peak = measured(*command)
        row(f"{len(layers)} layers, {count:,} pictures", f"{seconds:.0f}", peak >> 20)


def fft() -> None:
    """One correlation of an image with all filters, on one core.

    Our time is what a further round of pursuit adds to a step. FFTW's is that of the products and
    the inverse transforms alone.
    """
    table("Image", "Filter", "Retinula, µs", "FFTW, µs")
    cores = min(os.cpu_count() or 1, 2)
    for height, width, side in [
        (28, 28, 7),
        (100, 100, 11),
        (100, 100, 15),
        (100, 100, 25),
        (1, 10_000, 64),
        (1, 10_000, 256),
    ]:
        size = 28 if height == 28 else 100
        data = "mnist" if size == 28 else "caltech-101"
        retinula("data", "convert", data, "--size", size, "--limit", 200, "-o", "some.npy")
        np.save(SCRATCH / "some.npy", np.load(SCRATCH / "some.npy").reshape(-1, height, width))
        steps = 100 if size == 28 else 4
        few, many = (
            step_seconds("some.npy", {}, steps, size=side, rounds=rounds, contrast=True)
            for rounds in (1, 5)
        )
        ours = (many - few) / 4 / 32 * cores

        spectra = pyfftw.empty_aligned((FILTERS, height, width // 2 + 1), np.complex64)
        inverse = pyfftw.builders.irfft2(spectra, (height, width), threads=1)
        ones = np.ones_like(spectra)

        def by_fft() -> None:
            np.multiply(ones, ones[0], out=inverse.input_array)  # noqa: B023
            inverse.execute()  # noqa: B023

        transforms = min(timeit.repeat(by_fft, number=20, repeat=5)) / 20
        row(f"{height}×{width}", side, f"{ours * 1e6:.0f}", f"{transforms * 1e6:.0f}")
