"""Each kind of layer as a scikit-learn transformer."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from . import _arguments, _native
from ._model import Model, Path, load

Size = int | Sequence[int]


def _learns_online(layer: "_Layer") -> bool:
    if getattr(layer, "inference", None) in ("vb", "gibbs"):
        raise AttributeError('partial_fit needs inference="online-vb"')
    return True


@dataclass(kw_only=True, eq=False, repr=False)
class _Layer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A subclass adds the keys of its kind of layer. None stands for a recipe's default."""

    _kind: ClassVar[str]

    shape: Sequence[int] | None = None
    channels: Literal["first", "last"] | None = None
    range: Sequence[float] | None = None
    random_state: int | np.random.RandomState | None = 0

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Learns anew from images, without labels."""
        images, rows = self._read(X)
        return self._keep(_native.Model.train(images, self._recipe(), self._seed()), rows)

    @available_if(_learns_online)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: ArrayLike, y: object = None) -> Self:
        """Learns on, by one pass over these images.

        The first call also fixes the range of the values and the whitening, so its images should be
        like all that follow. Between calls, only the rates of learning may change.
        """
        if self.__sklearn_is_fitted__():
            self.model_: Model = Model(
                self._fitted()._native.update(self._known(X), self._recipe())
            )
            return self
        images, rows = self._read(X)
        start = _native.Model.train(images, self._recipe(epochs=0), self._seed())
        return self._keep(start.update(images, self._recipe()), rows)

    def transform(self, X: ArrayLike) -> NDArray[np.float32]:
        """The float model's features, with one row an image."""
        return self._fitted()._native.features(self._known(X))

    def score_samples(self, X: ArrayLike) -> NDArray[np.float64]:
        """How well each image is modelled, in nats. Higher is likelier. The class says what it is."""
        return self._fitted()._native.score_samples(self._known(X))

    def save(self, path: Path) -> None:
        """Writes a `.safetensors` file, from which `load` can learn on."""
        self._fitted().save(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads a `.safetensors` file that has one layer, of this kind."""
        model = load(path)
        stored = json.loads(model._native.description())
        layers = [layer["recipe"] for layer in stored["layers"]]
        kinds = [keys.pop("kind") for keys in layers]
        if kinds != [cls._kind] or stored["features"]:
            problem = f"{path}: expected only one `{cls._kind}` layer, but the model has {kinds}"
            raise ValueError(f"{problem} or [features]; retinula.load reads any model")
        names = {field.name for field in fields(cls)}
        keys = {key: value for key, value in layers[0].items() if key in names}
        layer = cls(**keys, shape=model.shape, random_state=stored["seed"])
        layer.model_, layer.n_features_in_ = model, math.prod(model.shape)
        return layer

    def export(self, path: Path | None = None, **options: Any) -> Model:
        """Gives the integer model, and writes it to any `path`. `Model.export` has the options."""
        reading = self._reading(options.get("calibrate", options.get("learning", ())))
        return self._fitted().export(path, **{**reading, **options})

    @property
    def components_(self) -> NDArray[np.float32]:
        """One row a unit or filter, in the order (height, width, channels), whitening folded in."""
        return self._fitted()._native.first_map()[0]

    @property
    def errors_(self) -> NDArray[np.float32]:
        """The mean squared reconstruction error in each epoch, and in each `partial_fit`."""
        layer = json.loads(self._fitted()._native.description())["layers"][0]
        return np.array(layer["errors"], np.float32)

    @property
    def _n_features_out(self) -> int:
        return self._fitted().feature_count

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _fitted(self) -> Model:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self.model_

    def _keep(self, native: _native.Model, rows: ArrayLike) -> Self:
        validate_data(self, rows, skip_check_array=True)
        self.model_ = Model(native)
        return self

    def _read(self, X: ArrayLike) -> tuple[_native.Data, ArrayLike]:
        """The images, and the same as rows, by which scikit-learn counts and names the inputs."""
        # The library finds what is not finite, so these checks would only take time on plain arrays.
        is_plain = type(X) is np.ndarray and X.dtype.kind in "buif" and X.ndim > 1 and X.size > 0
        checked = X if is_plain else check_array(X, allow_nd=True, ensure_all_finite=False)
        array = np.asarray(checked, order="C")
        images = _arguments.data("X", array, **self._reading(array))
        return images, X if array.ndim == 2 else array.reshape(len(array), -1)

    def _reading(self, X: ArrayLike) -> _arguments.Reading:
        shape = self.shape if np.ndim(X) == 2 else None
        return {"shape": shape, "channels": self.channels, "range": self.range}

    def _known(self, X: ArrayLike) -> _native.Data:
        images, rows = self._read(X)
        # This check takes longer than one image does, and has nothing to say of most arrays.
        is_plain = type(rows) is np.ndarray and not hasattr(self, "feature_names_in_")
        if not is_plain or np.shape(rows)[1] != self.n_features_in_:
            validate_data(self, rows, reset=False, skip_check_array=True)
        return images

    def _recipe(self, **changes: object) -> tuple[str, str]:
        keys = {
            field.name: getattr(self, field.name) for field in fields(self)[len(fields(_Layer)) :]
        }
        return type(self).__name__, _arguments.toml(
            {"layer": [{"kind": self._kind} | keys | changes]}
        )

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return _arguments.seed(int(self.random_state))
        return int(check_random_state(self.random_state).randint(2**31))


@dataclass(kw_only=True, eq=False, repr=False)
class _Boltzmann(_Layer):
    epochs: int | None = None
    batch: int | None = None
    steps: int | None = None
    persistent: bool | None = None
    centering: bool | None = None
    learning_rate: float | None = None
    half_life: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    sparsity: float | None = None
    sigma: float | None = None
    learn_sigma: bool | None = None
    whiten_floor: float | None = None


@dataclass(kw_only=True, eq=False, repr=False)
class RBM(_Boltzmann):
    """A restricted Boltzmann machine on whole images, or on any rows of numbers.

    Its features are the probabilities of its `hidden` units. `score_samples` is the log
    pseudo-likelihood if `visible` is "binary", and the negated free energy if it is "gaussian".

    The parameters are the keys of an `rbm` layer, with None for a default; `shape`, `channels` and
    `range`, which say how to read arrays; and `random_state`, the seed. `model_` is the `Model`.
    """

    _kind: ClassVar[str] = "rbm"

    hidden: int | None = None
    visible: Literal["binary", "gaussian"] | None = None
    binarize: bool | None = None
    sample_hidden: bool | None = None
    whiten: bool | None = None
    delete: int | None = None
    start: Literal["random", "windows"] | None = None
    window: Size | None = None
    merge_after: int | None = None
    keep_windows: bool | None = None
    flip: bool | None = None
    shift: int | None = None

    @property
    def intercept_hidden_(self) -> NDArray[np.float32]:
        """The hidden units' biases that go with `components_`, for inputs from 0 to 1."""
        return self._fitted()._native.first_map()[1]


@dataclass(kw_only=True, eq=False, repr=False)
class PatchRBM(_Boltzmann):
    """A Gaussian RBM that learns `filters` from patches, and applies them at every position.

    `score_samples` is the mean of the negated free energies of an image's patches.

    The parameters are the keys of a `patch-rbm` layer, and otherwise as for `RBM`. Flat rows are
    signals, unless `shape` says what image they hold, such as (28, 28).
    """

    _kind: ClassVar[str] = "patch-rbm"

    filters: int | None = None
    size: Size | None = None
    stride: int | None = None
    pool: Size | None = None
    patches: int | None = None
    start: Literal["random", "patches"] | None = None
    contrast: bool | None = None
    contrast_floor: float | None = None
    brightness: float | None = None
    activation: Literal["signed-root", "relu", "logistic"] | None = None
    threshold: float | None = None
    average: Size | None = None
    average_stride: int | None = None


@dataclass(kw_only=True, eq=False, repr=False)
class ConvolutionalFactorAnalysis(_Layer):
    """Bayesian convolutional factor analysis, which infers how many of its `filters` it needs.

    `score_samples` is the variational lower bound on the log-density of an image, after its contrast
    normalization and scaling. Only online VB has `partial_fit`.

    The parameters are the keys of a `cfa` layer, and otherwise as for `RBM`. Flat rows are signals,
    unless `shape` says what image they hold, such as (28, 28).
    """

    _kind: ClassVar[str] = "cfa"

    filters: int | None = None
    size: Size | None = None
    pool: Size | None = None
    contrast: bool | None = None
    contrast_size: Size | None = None
    contrast_floor: float | None = None
    inference: Literal["online-vb", "vb", "gibbs"] | None = None
    priors: Mapping[str, float] | None = None
    start: Literal["patches", "noise"] | None = None
    warm_up: int | None = None
    rounds: int | None = None
    batch: int | None = None
    crop: Size | None = None
    images: int | None = None
    epochs: int | None = None
    burn_in: int | None = None
    tau: float | None = None
    kappa: float | None = None
    passes: int | None = None
    threshold: float | None = None
    reconstruct: bool | None = None
    activation: Literal["signed-root", "signed-relu", "largest", "relu"] | None = None
    average: Size | None = None
    average_stride: int | None = None
