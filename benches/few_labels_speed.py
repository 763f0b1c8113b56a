"""Whole commands against the same steps in PyTorch and scikit-learn."""

import shutil
import warnings
from functools import partial

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import pairwise_distances_argmin_min
from sklearn.model_selection import KFold
from sklearn.preprocessing import normalize
from sklearn.semi_supervised import LabelSpreading

from generated import Bytes, Classes
from peers import Floats, best_seconds
from program import SCRATCH, measured, retinula, row, table
from tasks import named, save

# As many as `pick` looks at for a hundred.
PICKED_AMONG = 16_384


def torch_features(images: Bytes) -> None:
    """The default recipe's work, but for its contrast normalization."""
    weights = torch.randn(40, 1, 5, 5).contiguous(memory_format=torch.channels_last)
    functions = torch.nn.functional
    with torch.inference_mode():
        for part in torch.from_numpy(images).split(64):
            maps = functions.conv2d(part.permute(0, 3, 1, 2).float(), weights)
            signs = [functions.max_pool2d(own, 2) for own in (maps, -maps)]
            functions.avg_pool2d(torch.cat(signs, 1).relu_().sqrt_(), 3, 2, ceil_mode=True)


def places(features: Floats) -> Floats:
    """Partly whitened principal components, at unit length."""
    sample = features[:: len(features) // 4096 + 1]
    principal = PCA(96, svd_solver="randomized", iterated_power=2, random_state=0).fit(sample)
    found: Floats = normalize(principal.transform(features) / principal.singular_values_**0.5)
    return found


def spread_labels(features: Floats, known: Classes, classes: Classes) -> None:
    """One spreading and one head, with nothing chosen on held-out labels."""
    given = np.full(len(features), -1)
    given[known] = classes[known]
    spreading = LabelSpreading("knn", n_neighbors=12, alpha=0.99, max_iter=60, n_jobs=-1)
    guesses = spreading.fit(places(features), given).transduction_
    LogisticRegression(C=1.0, tol=1e-3).fit(features, guesses)


def pick(features: Floats, count: int) -> None:
    """The image nearest to each centre of k-means."""
    points = places(features)
    centres = KMeans(count, init="random", n_init=1, max_iter=12).fit(points).cluster_centers_
    pairwise_distances_argmin_min(centres, points)


def fit_anomalies(features: Floats) -> None:
    """Prototypes, and each image's distance from those of the other folds, as many as ours."""
    means = KMeans(64, init="random", n_init=1, max_iter=6)
    for kept, held_out in KFold(4 if len(features) > 5500 else 5).split(features):
        centres = means.fit(features[kept[:4096]]).cluster_centers_
        pairwise_distances_argmin_min(features[held_out], centres)
    means.fit(features[:4096])


def ours(*arguments: object) -> tuple[float, int]:
    """The least seconds of three runs, and their peak memory."""
    runs = []
    for _ in range(3):
        shutil.rmtree(SCRATCH / "picked", ignore_errors=True)
        runs.append(measured(*arguments)[1:])
    return min(runs)


def speed() -> None:
    """On Fashion-MNIST and, past 60,000 images, its shifted copies."""
    warnings.simplefilter("ignore")
    task = named("fashion-mnist", "Fashion-MNIST")
    task.train(task.images)
    table(
        "Command",
        "Images",
        "Retinula",
        "Peak memory, MB",
        "Peers",
        "Ratio",
        "Without their features",
    )
    for count in (3000, 60_000):
        np.save(SCRATCH / "frames.npy", task.images[:count])
        retinula("features", "features", "frames.npy", "-o", "features.npy")
        features, classes = np.load(SCRATCH / "features.npy"), task.classes[:count]
        known = np.concatenate([np.flatnonzero(classes == name)[:10] for name in range(10)])
        fit = (
            "fit",
            "features",
            save("labelled", task.images[known], classes[known]),
            "-o",
            "model",
        )
        few = features[: count // 10]
        for name, arguments, images, peer in [
            (
                "fit --unlabelled",
                (*fit, "--unlabelled", "frames.npy"),
                count,
                partial(spread_labels, features, known, classes),
            ),
            (
                "pick -n 100",
                ("pick", "features", "frames.npy", "-n", 100, "-o", "picked"),
                count,
                partial(pick, features[:PICKED_AMONG], 100),
            ),
            (
                "fit --head anomaly",
                (
                    "fit",
                    "features",
                    "frames.npy",
                    "--head",
                    "anomaly",
                    "--limit",
                    len(few),
                    "-o",
                    "model",
                ),
                len(few),
                partial(fit_anomalies, few),
            ),
        ]:
            (seconds, peak), theirs = ours(*arguments), best_seconds(peer)
            seen = task.images[: min(images, PICKED_AMONG) if "pick" in name else images]
            whole = theirs + best_seconds(partial(torch_features, seen))
            ratios = (f"{time / seconds:.1f}×" for time in (whole, theirs))
            row(
                f"`{name}`",
                f"{images:,}",
                f"{seconds:.2f} s",
                peak // 10**6,
                f"{whole:.2f} s",
                *ratios,
            )

    shifted = [
        np.roll(task.images, (down, right), (1, 2)) for down in (0, 1, -1) for right in (0, 1, -1)
    ]
    for count in (125_000, 500_000):
        np.save(SCRATCH / "frames.npy", np.concatenate(shifted)[:count])
        _, seconds, peak = measured(*fit, "--unlabelled", "frames.npy")
        error = 1 - retinula("eval", "model", "fashion-mnist")["accuracy"]
        row(
            "`fit --unlabelled`",
            f"{count:,}",
            f"{seconds:.2f} s",
            peak // 10**6,
            f"error {error:.1%}",
        )
