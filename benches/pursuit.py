"""One judge for all dictionaries: matching pursuit with a fixed number of weights an image."""

import numpy as np
from numpy.typing import NDArray
from scipy.signal import fftconvolve

Floats = NDArray[np.float32]


def error(filters: Floats, images: Floats, atoms: int) -> float:
    """The root of the squared residuals over the squared images.

    `filters` is (count, side, side) and `images` is (count, height, width). Each image gets
    `atoms` filters at any places, and then the least-squares weights for those.
    """
    filters = filters / np.linalg.norm(filters, axis=(1, 2), keepdims=True).clip(1e-12)
    side, flipped = filters.shape[1], filters[:, ::-1, ::-1]
    overlaps = fftconvolve(filters[:, None], flipped[None], axes=(2, 3))
    residual = 0.0
    for image in images:
        wide = np.pad(image, side // 2)
        first = fftconvolve(wide[None], flipped, "valid", axes=(1, 2))
        first = np.pad(first, [(0, 0), (side - 1, side - 1), (side - 1, side - 1)])
        inside = np.pad(np.ones(np.subtract(wide.shape, side - 1), np.float32), side - 1)
        scores, places = first.copy(), []
        peaks = np.abs(scores).max(0)
        for _ in range(atoms):
            y, x = np.unravel_index((peaks * inside).argmax(), peaks.shape)
            k = np.abs(scores[:, y, x]).argmax()
            near = np.s_[..., y - side + 1 : y + side, x - side + 1 : x + side]
            scores[near] -= scores[k, y, x] * overlaps[k]
            peaks[near] = np.abs(scores[near]).max(0)
            places.append((k, y, x))
        ks, ys, xs = np.transpose(places)
        down, across = ys - ys[:, None] + side - 1, xs - xs[:, None] + side - 1
        meet = (np.minimum(down, across) >= 0) & (np.maximum(down, across) < 2 * side - 1)
        gram = overlaps[ks[:, None], ks, down * meet, across * meet] * meet
        matches = first[ks, ys, xs]
        explained = matches @ np.linalg.solve(gram + 1e-5 * np.eye(atoms), matches)
        residual += np.square(image).sum() - explained
    return float(np.sqrt(residual / np.square(images).sum()))
