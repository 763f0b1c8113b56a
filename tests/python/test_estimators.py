"""The estimators, against scikit-learn's checks and against plain NumPy."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.base import clone
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from retinula import RBM, ConvolutionalFactorAnalysis, PatchRBM

KINDS = {
    "rbm": RBM(hidden=24, batch=20, epochs=3),
    "patch-rbm": PatchRBM(filters=12, size=3, patches=5000, epochs=2),
    "cfa": ConvolutionalFactorAnalysis(filters=8, size=3, pool=2, warm_up=8, epochs=1, images=320),
}
each_kind = pytest.mark.parametrize("kind", KINDS)

# The checks have rows of as few as one value, which a filter must fit.
CHECKED = [
    RBM(hidden=8, epochs=5),
    PatchRBM(filters=4, size=1, pool=1, average=1, contrast=False, patches=200, epochs=1),
    ConvolutionalFactorAnalysis(filters=2, size=1, pool=1, warm_up=2, epochs=1, threshold=0.1),
]


def read_file(path):
    """A `.safetensors` file's first recipe and tensors."""
    whole = Path(path).read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:end])
    recipe = json.loads(header.pop("__metadata__")["retinula"])["model"]["layers"][0]["recipe"]
    return recipe, {
        name.removeprefix("layer0."): np.frombuffer(whole[end:][slice(*at["data_offsets"])], "<f4")
        .reshape(at["shape"])
        .astype(float)
        for name, at in header.items()
    }


def tensors(layer, folder):
    layer.save(folder / "model")
    return read_file(folder / "model")[1]


@estimator_checks.parametrize_with_checks(CHECKED)
def test_scikit_learns_checks_pass(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
    ],
)
def test_its_checks_of_names_pass(check):
    check("RBM", clone(CHECKED[0]))


@each_kind
def test_rows_and_images_give_the_commands_model(command, images, kind):
    x, layer = images[:400], clone(KINDS[kind]).set_params(random_state=7)
    keys = {key: value for key, value in layer.get_params().items() if value is not None}
    del keys["random_state"]
    lines = [f"{key} = {json.dumps(value)}" for key, value in {"kind": kind, **keys}.items()]
    Path("r.toml").write_text("\n".join(["[[layer]]", *lines]))
    np.save("x", x)
    command("train x.npy --recipe r.toml --seed 7 -o command")
    command("features command x.npy -o features.npy")
    command("export command -o command.rtn")

    flat = clone(layer).set_params(shape=(8, 8)).fit(pd.DataFrame(x.reshape(-1, 64)))
    loaded = type(layer).load("command")
    for fitted in (layer.fit(x), flat, loaded, clone(loaded).fit(x)):
        fitted = pickle.loads(pickle.dumps(fitted))
        fitted.save("python")
        fitted.export("python.rtn")
        assert Path("python").read_bytes() == Path("command").read_bytes()
        assert Path("python.rtn").read_bytes() == Path("command.rtn").read_bytes()
        assert_array_equal(fitted.transform(x.reshape(-1, 64)), np.load("features.npy"))
        assert len(fitted.get_feature_names_out()) == fitted.transform(x).shape[1]
    # Only a layer above another can be joint.
    assert set(read_file("command")[0]) - set(layer.get_params()) <= {"kind", "joint"}


def test_a_file_of_another_kind_is_refused(tmp_path, classifier):
    classifier.save(tmp_path / "model")
    with pytest.raises(ValueError, match="one `rbm` layer.*patch-rbm"):
        RBM.load(tmp_path / "model")


def test_a_grid_search_in_other_processes_finds_the_larger_rbm(digits):
    x, y = digits[0].reshape(-1, 64) / 255, digits[1]
    pipeline = make_pipeline(RBM(epochs=30, batch=20), RidgeClassifier())
    search = GridSearchCV(pipeline, {"rbm__hidden": np.array([2, 64])}, cv=2, n_jobs=2).fit(x, y)
    assert search.best_params_ == {"rbm__hidden": 64} and search.best_score_ > 0.85
    alone = clone(search).set_params(n_jobs=1).fit(x, y)
    assert_array_equal(*(run.cv_results_["mean_test_score"] for run in (search, alone)))


@pytest.mark.parametrize("keys", [{}, {"visible": "gaussian", "whiten": True}])
def test_components_give_the_features(images, keys):
    x = images.reshape(-1, 64) / 255
    rbm = clone(KINDS["rbm"]).set_params(**keys).fit(x)
    expected = expit(x @ rbm.components_.T + rbm.intercept_hidden_)
    assert_allclose(rbm.transform(x), expected, atol=1e-5)


@pytest.mark.parametrize("keys", [{"hidden": 24}, {"hidden": 1000}, {"learning_rate": 0.3}])
def test_binary_scores_are_the_pseudo_likelihood(tmp_path, images, keys):
    x = (images.reshape(-1, 64) > 127).astype(float)
    rbm = clone(KINDS["rbm"]).set_params(**{"hidden": 200} | keys).fit(x)
    stored = tensors(rbm, tmp_path)

    def log_weight(v):
        inputs = (v - stored["input_mean"]) @ stored["weights"].T + stored["hidden_bias"]
        return v @ stored["visible_bias"] + np.logaddexp(0, inputs).sum(-1)

    gains = log_weight(np.abs(x[:50, None] - np.eye(64))) - log_weight(x[:50, None])
    assert_allclose(rbm.score_samples(x[:50]), -np.logaddexp(0, gains).sum(1), rtol=1e-4)


@pytest.mark.parametrize(
    ("layer", "size", "stride"),
    [
        (RBM(visible="gaussian", whiten=True, sigma=0.5, hidden=8, epochs=3), 8, 1),
        (PatchRBM(size=3, stride=2, pool=1, contrast=False, sigma=0.5, patches=2000), 3, 2),
    ],
)
def test_gaussian_scores_are_the_negated_free_energy(tmp_path, images, layer, size, stride):
    stored = tensors(layer.fit(images), tmp_path)
    patches = sliding_window_view(images[:50] / 255, (size, size), (1, 2))[:, ::stride, ::stride]
    v = (patches.reshape(50, -1, size**2) - stored["input_mean"]) @ stored["whitening"] / 0.5
    hidden = np.logaddexp(0, v @ stored["weights"].T + stored["hidden_bias"]).sum(-1)
    expected = hidden - ((v - stored["visible_bias"]) ** 2).sum(-1) / 2
    assert_allclose(layer.score_samples(images[:50]), expected.mean(1), rtol=1e-4)


@each_kind
def test_scores_tell_digits_from_shuffled_ones_whatever_their_company(images, kind):
    layer, real = clone(KINDS[kind]).fit(images[200:]), images[:100].reshape(-1, 64)
    both = np.concatenate([real, np.random.default_rng(0).permuted(real, axis=1)])
    scores = layer.score_samples(both)
    assert roc_auc_score(np.arange(200) < 100, scores) > 0.9
    assert_allclose(layer.score_samples(both[::-7]), scores[::-7], rtol=1e-5)
    assert_allclose(layer.score_samples(both[5:6]), scores[5:6], rtol=1e-5)


@pytest.mark.parametrize(
    "layer",
    [
        RBM(hidden=24, half_life=2),
        RBM(hidden=24, persistent=True),
        RBM(hidden=24, visible="gaussian", whiten=True, learn_sigma=True),
        RBM(hidden=24, start="windows", merge_after=2),
        PatchRBM(filters=8, size=3, patches=1000),
    ],
)
def test_partial_fits_on_the_same_images_are_epochs(tmp_path, images, layer):
    """So the momentum and the chains carry over, even through a file, and no draw is used again."""
    x = images[:250]
    clone(layer).partial_fit(x).save(tmp_path / "first")
    stepped = type(layer).load(tmp_path / "first").partial_fit(x).partial_fit(x).partial_fit(x)
    whole = tensors(clone(layer).set_params(epochs=4).fit(x), tmp_path)
    assert np.any(whole["velocity.weights"])
    for name, values in tensors(stepped, tmp_path).items():
        assert_array_equal(values, whole[name], name)


@each_kind
def test_partial_fit_learns_from_new_images(images, kind):
    stream = np.random.default_rng(0)
    stripes = np.broadcast_to(stream.integers(0, 2, (1000, 1, 8), np.uint8) * 255, (1000, 8, 8))
    start = clone(KINDS[kind]).partial_fit(np.concatenate([images[:150], stripes[:50]]))
    gaps = []
    for fed in (images, stripes):
        layer = pickle.loads(pickle.dumps(start))
        for batch in np.split(fed[200:1000], [1, 3, *range(20, 800, 60)]):
            layer.partial_fit(batch)
        assert layer.transform(images[:2]).shape == start.transform(images[:2]).shape
        digit, stripe = (layer.score_samples(x[150:200]).mean() for x in (images, stripes))
        gaps.append(digit - stripe)
    before = start.score_samples(images[150:200]) - start.score_samples(stripes[150:200])
    assert gaps[0] > before.mean() > gaps[1]


def test_only_rates_may_change_between_partial_fits(images):
    slow, fast = (RBM(hidden=8, momentum=0).partial_fit(images) for _ in range(2))
    before = slow.components_
    slow.set_params(learning_rate=1e-6).partial_fit(images)
    fast.partial_fit(images)
    assert abs(slow.components_ - before).max() < abs(fast.components_ - before).max() / 100

    before = fast.components_
    with pytest.raises(ValueError, match="has hidden = 8, not 9"):
        fast.set_params(hidden=9).partial_fit(images)
    assert_array_equal(fast.components_, before)
    assert not hasattr(ConvolutionalFactorAnalysis(inference="gibbs"), "partial_fit")


def test_divergence_is_an_error_that_keeps_the_model(images):
    rbm = RBM(visible="gaussian", hidden=32).partial_fit(images)
    before = rbm.components_
    with pytest.raises(ValueError, match="diverged"):
        rbm.set_params(learning_rate=10).partial_fit(images)
    assert_array_equal(rbm.components_, before)


def test_a_random_state_draws_the_seed(images):
    states = [np.random.RandomState(seed) for seed in (1, 1, 2)]
    a, b, c = (RBM(epochs=0, random_state=state).fit(images).components_ for state in states)
    assert (a == b).all() and (a != c).any()
