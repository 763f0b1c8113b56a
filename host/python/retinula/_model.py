"""The main job: train, fit, export and run."""

import json
from collections.abc import Mapping
from os import PathLike
from typing import Any, Literal, Unpack

from numpy import float32, float64, uint8
from numpy.typing import ArrayLike, NDArray

from . import _arguments, _native
from ._arguments import Reading, data

Path = str | PathLike[str]


class Model:
    """A float or an integer model, from `train` or `load`. Its methods never change it.

    Images are arrays of shape (N, values), (N, height, width) or (N, height, width, channels). The
    keywords `shape`, `channels` and `range` say how to read them, as the command's options do.

    Attributes:
        classes: The labels that `predict` gives. There are none without a head.
        report: What `fit` chose, or what `export` gave up for a budget. Otherwise it is None.
    """

    def __init__(
        self,
        native: _native.Model,
        classes: NDArray[Any] | None = None,
        report: dict[str, Any] | None = None,
    ) -> None:
        self._native = native
        self.classes = _arguments.classes(native.classes) if classes is None else classes
        self.report = report

    def __repr__(self) -> str:
        kind, shape = "integer" if self.is_integer else "float", "x".join(map(str, self.shape))
        counts = f"{self.feature_count} features, {len(self.classes)} classes"
        return f"<retinula.Model: {kind}, {shape} input, {counts}>"

    @property
    def is_integer(self) -> bool:
        """Whether it is what a chip runs (`.rtn`), and not a float model (`.safetensors`)."""
        return self._native.is_integer

    @property
    def shape(self) -> tuple[int, int, int]:
        """The height, width and channels that it takes. Other pictures are resized to them."""
        return self._native.input_shape

    @property
    def feature_count(self) -> int:
        """The number of features that an image has."""
        return self._native.feature_count

    def inspect(self) -> dict[str, Any]:
        """Its layers and its cost on a chip, as `retinula inspect --json` prints them."""
        return dict(json.loads(self._native.summary()))

    def save(self, path: Path) -> None:
        """Writes its file, replacing any at `path` only once the new one is whole."""
        self._native.save(path)

    def features(self, X: ArrayLike, **reading: Unpack[Reading]) -> NDArray[float32]:
        """One row an image, as `retinula features` writes them."""
        return self._native.features(data("X", X, **reading))

    def feature_bytes(self, X: ArrayLike, **reading: Unpack[Reading]) -> NDArray[uint8]:
        """An integer model's features as a chip has them, with 255 standing for 1."""
        return self._native.feature_bytes(data("X", X, **reading))

    def predict(self, X: ArrayLike, **reading: Unpack[Reading]) -> NDArray[Any]:
        """Each image's class. An anomaly head's are "normal" and "anomaly"."""
        return self.classes[self._native.predict(data("X", X, **reading))[0]]

    def scores(self, X: ArrayLike, **reading: Unpack[Reading]) -> NDArray[float32]:
        """The probability of each predicted class, or an anomaly score, of which 1 is the alarm."""
        return self._native.predict(data("X", X, **reading))[1]

    def score_samples(self, X: ArrayLike, **reading: Unpack[Reading]) -> NDArray[float64]:
        """How well a float model's lowest layer models each image, in nats. Higher is likelier."""
        return self._native.score_samples(data("X", X, **reading))

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        *,
        head: Literal["linear", "svm", "anomaly"] = "linear",
        unlabelled: ArrayLike | None = None,
        penalty: float | None = None,
        cost: float | None = None,
        gamma: float | None = None,
        false_alarms: float | None = None,
        prototypes: int | None = None,
        flip: bool = False,
        shift: int = 0,
        fine_tune: bool = False,
        seed: int = 0,
        **reading: Unpack[Reading],
    ) -> "Model":
        """Gives a new model with a head, as `retinula fit` does with options of these names."""
        keywords = {
            "head": head,
            "penalty": penalty,
            "cost": cost,
            "gamma": gamma,
            "false_alarms": false_alarms,
            "prototypes": prototypes,
            "flip": flip,
            "shift": shift,
            "fine_tune": fine_tune,
            "seed": _arguments.seed(seed),
        }
        labels = None if y is None else _arguments.labels(y)
        pool = None if unlabelled is None else data("unlabelled", unlabelled, **reading)
        images = data("X", X, **reading)
        native, report = self._native.fit(images, labels and labels[1:], pool, keywords)
        classes = None
        if labels:
            places = {name: place for place, name in enumerate(labels[1])}
            classes = labels[0][[places[name] for name in native.classes]]
        return Model(native, classes, json.loads(report))

    def export(
        self,
        path: Path | None = None,
        *,
        flash: int | str | None = None,
        ram: int | str | None = None,
        bits: Literal[4, 8] | None = None,
        target: Literal["cortex-m0", "cortex-m4", "cortex-m55", "riscv32"] | None = None,
        calibrate: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        learning: ArrayLike | None = None,
        generative: bool = False,
        seed: int = 0,
        **reading: Unpack[Reading],
    ) -> "Model":
        """Gives the integer model, and writes it to any `path`, as `retinula export` does.

        `flash` and `ram` are budgets, such as 65536 or "64K". A model that must shrink for them is
        refitted and measured on the images `calibrate`, and on their `labels` if there are any.
        """
        if labels is not None and calibrate is None:
            raise ValueError("labels are for the images of calibrate, which are missing")
        texts = {"flash": flash, "ram": ram, "bits": bits, "target": target}
        keywords = {key: None if value is None else str(value) for key, value in texts.items()}
        native, report = self._native.export(
            None if calibrate is None else data("calibrate", calibrate, **reading),
            None if labels is None else _arguments.labels(labels)[1:],
            None if learning is None else data("learning", learning, **reading),
            {**keywords, "generative": generative, "seed": _arguments.seed(seed)},
        )
        if path is not None:
            native.save(path)
        return Model(native, self.classes, json.loads(report))


def load(path: Path) -> Model:
    """Reads a `.safetensors` or a `.rtn` file."""
    return Model(_native.Model.load(path))


def train(
    X: ArrayLike,
    recipe: Path | Mapping[str, Any] | None = None,
    *,
    seed: int = 0,
    **reading: Unpack[Reading],
) -> Model:
    """Learns features without labels, and gives the model that `retinula train` does.

    The recipe is a built-in one's name, a TOML file, or a mapping such as
    `{"layer": [{"kind": "rbm", "hidden": 100}]}`. By default the images' shape chooses it.
    """
    source = ("recipe", _arguments.toml(recipe)) if isinstance(recipe, Mapping) else recipe
    return Model(_native.Model.train(data("X", X, **reading), source, _arguments.seed(seed)))
