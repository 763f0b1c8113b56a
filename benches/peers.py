"""The peers' side of the host benchmark: PyTorch, NumPy and scikit-learn at their best settings."""

import gzip
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import BernoulliRBM

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class RbmShape:
    """One RBM to train, and the images in its timed epoch."""

    visible: str
    values: int
    hidden: int
    batch: int
    images: int


def best_seconds(work: Callable[[], object], runs: int = 3) -> float:
    """The shortest of several runs, or of as many as start within ten seconds."""
    times: list[float] = []
    while len(times) < runs and sum(times) < 10:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def torch_rbm(shape: RbmShape, data: Floats) -> float:
    """Seconds for an epoch of CD-1: in place, without autograd, both gradient terms in one product.

    It has no momentum or weight decay, so it does less work than Retinula does.
    """
    size, rows = shape.batch, torch.from_numpy(data)
    weights = 0.01 * torch.randn(shape.values, shape.hidden)
    visible_bias, hidden_bias = torch.zeros(shape.values), torch.zeros(shape.hidden)
    visible, hidden = torch.empty(2 * size, shape.values), torch.empty(2 * size, shape.hidden)
    states, rate = torch.empty(size, shape.hidden), 1e-4 / size

    def epoch() -> None:
        for batch in rows.split(size):
            visible[:size] = batch
            torch.addmm(hidden_bias, batch, weights, out=hidden[:size]).sigmoid_()
            states.uniform_().lt_(hidden[:size])
            torch.addmm(visible_bias, states, weights.T, out=visible[size:])
            if shape.visible == "binary":
                visible[size:].sigmoid_()
            torch.addmm(hidden_bias, visible[size:], weights, out=hidden[size:]).sigmoid_().neg_()
            weights.addmm_(visible.T, hidden, alpha=rate)
            hidden_bias.add_(hidden.sum(0), alpha=rate)
            visible_bias.add_(batch.sum(0) - visible[size:].sum(0), alpha=rate)

    return best_seconds(epoch)


def numpy_rbm(shape: RbmShape, data: Floats) -> float:
    """As `torch_rbm`, in NumPy."""
    size, random = shape.batch, np.random.default_rng(0)
    weights = 0.01 * random.standard_normal((shape.values, shape.hidden), np.float32)
    gradient, rate = np.empty_like(weights), 1e-4 / size
    visible_bias = np.zeros(shape.values, np.float32)
    hidden_bias = np.zeros(shape.hidden, np.float32)
    visible = np.empty((2 * size, shape.values), np.float32)
    hidden = np.empty((2 * size, shape.hidden), np.float32)

    def units(rows: Floats, matrix: Floats, bias: Floats, out: Floats, *, squash: bool) -> None:
        np.matmul(rows, matrix, out=out)
        out += bias
        if squash:
            out *= 0.5
            np.tanh(out, out=out)
            out += 1
            out *= 0.5

    def epoch() -> None:
        for batch in np.split(data, len(data) // size):
            visible[:size] = batch
            units(batch, weights, hidden_bias, hidden[:size], squash=True)
            states = (random.random(hidden[:size].shape, np.float32) < hidden[:size]).astype("f4")
            units(states, weights.T, visible_bias, visible[size:], squash=shape.visible == "binary")
            units(visible[size:], weights, hidden_bias, hidden[size:], squash=True)
            hidden[:size] *= rate
            hidden[size:] *= -rate
            np.add(weights, np.matmul(visible.T, hidden, out=gradient), out=weights)
            hidden_bias[:] += hidden.sum(0)
            visible_bias[:] += rate * (batch.sum(0) - visible[size:].sum(0))

    return best_seconds(epoch)


def sklearn_rbm(shape: RbmShape, data: Floats) -> float:
    """Seconds for an epoch of scikit-learn's persistent CD, which has only binary units.

    It is left out of the largest shapes, where it is far behind and takes minutes.
    """
    if shape.visible != "binary" or shape.values * shape.hidden > 10**7:
        return float("inf")
    rbm = BernoulliRBM(shape.hidden, batch_size=shape.batch, n_iter=1, random_state=0)
    return best_seconds(lambda: rbm.fit(data))


def torch_twin(shape: RbmShape, data: Floats, keys: dict[str, float]) -> dict[str, Floats]:
    """An epoch of Retinula's rule with its settings, in 32-bit floats. `data` is not centred."""
    torch.manual_seed(0)
    rows, is_binary = torch.from_numpy(data), shape.visible == "binary"
    mean = rows.mean(0)
    weights = min(0.01, 0.5 / shape.hidden**0.5) * torch.randn(shape.hidden, shape.values)
    visible_bias = mean.logit(0.001) if is_binary else torch.zeros(shape.values)
    biases = [visible_bias, torch.zeros(shape.hidden)]
    velocity, bias_velocities = torch.zeros_like(weights), [0 * bias for bias in biases]
    rate, momentum = keys["learning_rate"], keys["momentum"]
    for batch in torch.randperm(len(rows)).split(shape.batch):
        visible = rows[batch] - mean
        hidden = torch.addmm(biases[1], visible, weights.T).sigmoid_()
        down = torch.addmm(biases[0], hidden.bernoulli(), weights)
        if is_binary:
            down = down.sigmoid_().bernoulli() - mean
        again = torch.addmm(biases[1], down, weights.T).sigmoid_()
        terms = torch.cat([hidden, -again]).T, torch.cat([visible, down])
        velocity.addmm_(*terms, beta=momentum, alpha=rate / len(batch))
        weights += velocity.add_(weights, alpha=-rate * keys["weight_decay"])
        for index, gradient in enumerate([visible - down, hidden - again]):
            biases[index] += bias_velocities[index].mul_(momentum).add_(rate * gradient.mean(0))
    tensors = {"weights": weights, "visible_bias": biases[0], "hidden_bias": biases[1]}
    return {name: tensor.numpy() for name, tensor in (tensors | {"input_mean": mean}).items()}


def torch_features(
    images: NDArray[np.uint8], filters: int, size: int, pool: int, out: str
) -> float:
    """Seconds for convolution, max-pooling and ReLU, synced to a file, at the best batch size."""
    weights = torch.randn(filters, images.shape[3], size, size)
    weights = weights.contiguous(memory_format=torch.channels_last)
    bias = torch.zeros(filters)

    def run(batch: int) -> None:
        with open(out, "wb") as file, torch.inference_mode():
            for part in torch.from_numpy(images).split(batch):
                maps = torch.nn.functional.conv2d(part.permute(0, 3, 1, 2).float(), weights, bias)
                pooled = torch.nn.functional.max_pool2d(maps, pool).relu_()
                file.write(pooled.permute(0, 2, 3, 1).contiguous().numpy().data)
            os.fsync(file.fileno())

    return min(best_seconds(lambda: run(batch), runs=2) for batch in (8, 32, 128))  # noqa: B023


def sklearn_fit(features: Floats, labels: NDArray[np.uint8], penalty: float) -> None:
    """L-BFGS on Retinula's objective, at ten times its default tolerance."""
    variance = features.var(0)
    scaled = (features - features.mean(0)) / np.sqrt(variance + variance.mean())
    LogisticRegression(C=1 / (penalty * len(labels)), max_iter=1000, tol=1e-3).fit(scaled, labels)


def read_labels(path: Path) -> NDArray[np.uint8]:
    """The labels in a gzipped IDX file."""
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=8)
