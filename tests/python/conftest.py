import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

import retinula

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def digits():
    """scikit-learn's 1,797 digits of 8×8, as bytes, and their labels."""
    found = load_digits()
    return np.round(found.images * 255 / 16).astype(np.uint8), found.target


@pytest.fixture(scope="session")
def images(digits):
    return digits[0]


@pytest.fixture(scope="session")
def classifier(digits):
    """A float model with a linear head."""
    layer = {"kind": "patch-rbm", "filters": 16, "size": 3, "pool": 1, "patches": 5000}
    return retinula.train(digits[0], {"layer": [layer]}).fit(digits[0][:600], digits[1][:600])


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the `retinula` binary in a new current folder, and gives its lines of JSON."""
    monkeypatch.chdir(tmp_path)

    def run(arguments):
        program = [ROOT / "target/debug/retinula", "--json", "--quiet", *arguments.split()]
        return [json.loads(line) for line in subprocess.check_output(program).splitlines()]

    return run
