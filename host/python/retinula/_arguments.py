"""Arrays, labels, recipes and seeds, in the forms that the extension takes."""

import json
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native


class Reading(TypedDict, total=False):
    """How to read an array of images, as the command's options of these names say it."""

    shape: Sequence[int] | None
    channels: Literal["first", "last"] | None
    range: Sequence[float] | None


def data(
    name: str,
    images: ArrayLike,
    shape: Sequence[int] | None = None,
    channels: str | None = None,
    range: Sequence[float] | None = None,
) -> _native.Data:
    """Copies only what is not in row-major order, or not of a type that `.npy` files may have."""
    array = np.asarray(images, order="C")
    if array.dtype.kind == "O" or array.dtype == np.longdouble:
        array = array.astype(np.float64)
    return _native.Data(name, array, shape, channels, range)


def labels(each: ArrayLike) -> tuple[NDArray[Any], list[str], NDArray[np.uintp]]:
    """The distinct labels, their names in a model, and an index into both for each image."""
    array = np.asarray(each)
    if array.shape[1:] not in ((), (1,)):
        raise ValueError(f"the labels have shape {array.shape}; expected one for each image")
    classes, indices = np.unique(array.ravel(), return_inverse=True)
    return classes, [_name(label) for label in classes.tolist()], indices.astype(np.uintp)


def _name(label: object) -> str:
    if isinstance(label, float) and not label.is_integer():
        raise ValueError(f"a label is {label}; expected whole numbers or names")
    if isinstance(label, bytes):
        label = label.decode()
    if "\0" in str(label):
        raise ValueError(f"the label {label!r} has a null character, which ends a name on a chip")
    return str(int(label) if isinstance(label, bool | float) else label)


def classes(names: list[str]) -> NDArray[Any]:
    """A file has only names. They are numbers if all read as such, and would be written alike."""
    if all(re.fullmatch("0|-?[1-9][0-9]{0,17}", name) for name in names):
        return np.array([int(name) for name in names], np.int64)
    return np.array(names)


def seed(number: int) -> int:
    if not 0 <= operator.index(number) < 2**64:
        raise ValueError(f"the seed is {number}, but must be from 0 to 2**64 - 1")
    return number


def toml(recipe: Mapping[str, Any]) -> str:
    """A recipe as `tomllib` would read it, with a line for each key of a layer."""
    layers = recipe.get("layer", [])
    lines = _pairs({key: value for key, value in recipe.items() if key != "layer"})
    for layer in [layers] if isinstance(layers, Mapping) else layers:
        lines += ["[[layer]]", *_pairs(layer)]
    return "\n".join(lines)


def _pairs(table: Mapping[str, Any]) -> list[str]:
    return [f"{key} = {_value(value)}" for key, value in table.items() if value is not None]


def _value(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(_pairs(value)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_value, value)) + "]"
    return json.dumps(np.asarray(value).tolist())
