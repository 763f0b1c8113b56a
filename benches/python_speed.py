"""The Python package's calls on MNIST, against scikit-learn's BernoulliRBM and plain NumPy.

All sides get 32-bit floats, which is the peers' fastest type. Retinula has all cores, and a peer
all or one, whichever is faster.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import retinula
from numpy.typing import NDArray
from sklearn import set_config
from sklearn.neural_network import BernoulliRBM
from threadpoolctl import threadpool_limits

from program import SCRATCH, row, table

HIDDEN, BATCH = 256, 100
COUNTS = (1, 6_000, 60_000)
Rows = NDArray[Any]
Call = Callable[[Rows], object]


def seconds(call: Call, rows: Rows) -> float:
    """The least of as many runs as start within a third of a second."""
    # The other side's idle threads spin for a while.
    time.sleep(0.2)
    times: list[float] = []
    end = time.perf_counter() + 1 / 3
    while time.perf_counter() < end:
        start = time.perf_counter()
        call(rows)
        times.append(time.perf_counter() - start)
    return min(times)


def compare(name: str, ours: Call, peer: str, theirs: Call, inputs: list[Rows]) -> None:
    for rows in inputs:
        own, other = min(seconds(ours, rows) for _ in range(2)), seconds(theirs, rows)
        with threadpool_limits(1):
            other = min(other, seconds(theirs, rows))
        times = (f"{1000 * value:,.{3 if value < 0.01 else 0}f}" for value in (own, other))
        row(name, peer, f"{len(rows):,}", *times, f"{other / own:.2f}")


def in_batches(estimator: Any, rows: Rows) -> None:
    for start in range(0, len(rows), BATCH):
        estimator.partial_fit(rows[start : start + BATCH])


def logistic(weights: Rows, bias: Rows, rows: Rows) -> Rows:
    """In place, with the weights already negated, and in parts that stay in the cache."""
    result = np.empty((len(rows), len(bias)), np.float32)
    for start in range(0, len(rows), 2048):
        part = np.matmul(rows[start : start + 2048], weights, out=result[start : start + 2048])
        part += bias
        np.exp(part, out=part)
        part += 1
        np.reciprocal(part, out=part)
    return result


def main() -> None:
    path = SCRATCH / "mnist.npy"
    convert = ["-m", "retinula", "--quiet", "data", "convert", "mnist", "-o", str(path)]
    subprocess.run([sys.executable, *convert], check=True, stdout=subprocess.DEVNULL)
    pixels = np.load(path).reshape(-1, 784)
    floats = [pixels[:count] / np.float32(255) for count in COUNTS]
    set_config(assume_finite=True, skip_parameter_validation=True)

    # BernoulliRBM has only persistent chains.
    ours = retinula.RBM(hidden=HIDDEN, batch=BATCH, epochs=1, persistent=True, centering=False)
    theirs = BernoulliRBM(HIDDEN, batch_size=BATCH, n_iter=1, random_state=0)
    table("Call", "Peer", "Images", "Retinula, ms", "Peer, ms", "Times as fast")
    compare("fit, one epoch", ours.fit, "BernoulliRBM", theirs.fit, floats[1:])
    stepping = partial(in_batches, ours), partial(in_batches, theirs)
    compare(f"partial_fit, {BATCH} a call", stepping[0], "BernoulliRBM", stepping[1], floats[1:])
    compare("transform", ours.transform, "BernoulliRBM", theirs.transform, floats)
    name, few = "score_samples, of all 784 flips", [floats[1][:600], floats[1]]
    compare(name, ours.score_samples, "BernoulliRBM, of 1 flip", theirs.score_samples, few)

    plain = partial(logistic, -ours.components_.T.copy(), -ours.intercept_hidden_)
    np.testing.assert_allclose(ours.transform(floats[1]), plain(floats[1]), atol=1e-4)
    compare("float features", ours.model_.features, "NumPy", plain, floats)
    chip = ours.export()
    compare("integer features", chip.features, "NumPy", plain, floats)

    def from_bytes(rows: Rows) -> object:
        return chip.features(pixels[: len(rows)])

    compare("integer features, from bytes", from_bytes, "NumPy", plain, floats)


if __name__ == "__main__":
    main()
