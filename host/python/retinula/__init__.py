"""Learns image features without labels, and exports them for microcontrollers.

`train` and `load` give a `Model`, which fits a head, exports and runs. `RBM`, `PatchRBM` and
`ConvolutionalFactorAnalysis` are scikit-learn transformers of one layer each.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from . import _native
from ._native import set_threads, show_progress

__version__: str = _native.VERSION
__all__ = [
    "RBM",
    "ConvolutionalFactorAnalysis",
    "Model",
    "PatchRBM",
    "load",
    "set_threads",
    "show_progress",
    "train",
]

if TYPE_CHECKING:
    from ._estimators import RBM, ConvolutionalFactorAnalysis, PatchRBM
    from ._model import Model, load, train
else:
    # The command need not wait for NumPy, nor a model for scikit-learn.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "._model" if name in ("Model", "load", "train") else "._estimators"
        return globals().setdefault(name, getattr(import_module(module, __name__), name))

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


# By this joblib shares the cores out among its processes.
if (_threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
    set_threads(int(_threads))
