"""Threads, signals, forks and the command."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import retinula
from retinula import RBM, ConvolutionalFactorAnalysis, PatchRBM

ENDLESS = 1_000_000


def interrupt(call):
    """Presses Ctrl-C during a call, from a thread that needs the GIL to do so."""
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    start = time.monotonic()
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    assert time.monotonic() - start < 1.3


def becomes_idle():
    for _ in range(30):
        start = time.process_time()
        time.sleep(0.1)
        if time.process_time() - start < 0.003:
            return True
    return False


@pytest.mark.parametrize(
    "layer",
    [
        RBM(epochs=ENDLESS),
        PatchRBM(size=3, epochs=ENDLESS),
        ConvolutionalFactorAnalysis(size=3, warm_up=ENDLESS),
        ConvolutionalFactorAnalysis(size=3, warm_up=0, inference="gibbs", epochs=ENDLESS),
    ],
)
def test_ctrl_c_ends_a_fit_and_its_threads(images, layer, capfd):
    interrupt(lambda: layer.fit(images[:500]))
    assert becomes_idle()
    assert not hasattr(layer, "model_") and capfd.readouterr().err == ""
    assert RBM(hidden=4, epochs=1).fit_transform(images).shape == (len(images), 4)


def test_ctrl_c_ends_a_head_and_scoring(images, classifier):
    labels = np.random.default_rng(0).integers(0, 500, 20 * len(images))
    many, rbm = np.tile(images, (20, 1, 1)), RBM(hidden=20_000, epochs=0).fit(images)
    for call in (lambda: classifier.fit(many, labels), lambda: rbm.score_samples(many)):
        interrupt(call)
        assert becomes_idle()


def test_ctrl_c_leaves_another_threads_fit_alone(images):
    expected, found = RBM(hidden=16, epochs=20).fit(images).components_, []
    is_over = threading.Event()

    def fit_on():
        while not is_over.is_set():
            found.append(RBM(hidden=16, epochs=20).fit(images).components_)

    with ThreadPoolExecutor() as pool:
        other = pool.submit(fit_on)
        try:
            interrupt(lambda: RBM(epochs=ENDLESS).fit(images))
        finally:
            is_over.set()
        other.result()
    assert found and all((weights == expected).all() for weights in found)


def test_threads_share_a_model(images, classifier):
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(classifier.predict, np.split(images[:400], range(1, 400, 7))))
    assert_array_equal(np.concatenate(found), classifier.predict(images[:400]))


def work(model, images):
    trained = RBM(hidden=8, epochs=2).fit_transform(images)
    return trained, model.features(images[:1]), model.export().features(images)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_works_after_its_parent_has(images, classifier):
    expected = work(classifier, images)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        found = pool.apply_async(work, (classifier, images)).get(timeout=30)
    for own, other in zip(expected, found, strict=True):
        assert_array_equal(own, other)


def test_the_package_is_the_command_too(tmp_path, images):
    def start(*arguments):
        return subprocess.Popen(
            [sys.executable, "-X", "importtime", "-m", "retinula", *arguments],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    printed, imports = start("--version").communicate()
    assert printed == f"retinula {retinula.__version__}\n" and "numpy" not in imports
    failed = start("inspect", "missing")
    assert "error: missing" in failed.communicate()[1] and failed.returncode == 1

    np.save(tmp_path / "x", images)
    (tmp_path / "r.toml").write_text(f'[[layer]]\nkind = "rbm"\nepochs = {ENDLESS}')
    with start("train", "x.npy", "--recipe", "r.toml", "--resume", "-o", "model") as training:
        try:
            assert any("nothing to resume" in line for line in training.stderr)
            training.send_signal(signal.SIGINT)
            assert training.wait(timeout=5) == -signal.SIGINT
        finally:
            training.kill()
