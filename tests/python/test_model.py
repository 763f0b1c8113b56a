"""The main job and model files, against the command."""

import errno
import json
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import retinula
from conftest import ROOT

SMALL = {"layer": [{"kind": "rbm", "hidden": 24, "epochs": 20, "batch": 50}]}


def same_files(first, second):
    return Path(first).read_bytes() == Path(second).read_bytes()


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: x > 100,
        lambda x: (x / 255).astype(np.float32),
        lambda x: np.asfortranarray(x * 0.01 - 1),
        lambda x: np.stack([x, x // 2, 255 - x], axis=1).astype(">i2"),
    ],
    ids=["bytes", "booleans", "floats", "fortran", "channels-first"],
)
def test_training_gives_the_commands_file(command, images, change):
    array = change(images[:300])
    np.save("images.npy", array)
    Path("r.toml").write_text('size = 6\n[[layer]]\nkind = "rbm"\nhidden = 8\nepochs = 3\n')
    command("train images.npy --recipe r.toml --seed 5 -o command")
    retinula.train(array, Path("r.toml"), seed=5).save("file")
    keys = {"size": 6, "layer": [{"kind": "rbm", "hidden": np.int64(8), "epochs": 3}]}
    retinula.train(array, keys, seed=5).save("mapping")
    retinula.train(array, keys, seed=6).save("other")
    assert same_files("command", "file") and same_files("command", "mapping")
    assert not same_files("command", "other")


@pytest.mark.parametrize("recipe", [None, "rbm"])
def test_the_default_and_built_in_recipes_are_the_commands(command, images, recipe):
    rows = images[:20, 3]
    np.save("rows.npy", rows)
    command("train rows.npy -o command" + (f" --recipe {recipe}" if recipe else ""))
    retinula.train(rows, recipe).save("python")
    assert same_files("command", "python")


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        ("--labels y.npy --flip --seed 3", {"flip": True, "seed": 3}),
        ("--labels y.npy --unlabelled pool.npy", {"unlabelled": ...}),
        ("--labels y.npy --fine-tune", {"fine_tune": True}),
        ("--labels y.npy --head svm --cost 3 --gamma 2", {"head": "svm", "cost": 3, "gamma": 2}),
        ("--head anomaly --false-alarms 5%", {"head": "anomaly", "false_alarms": 0.05}),
    ],
)
def test_heads_and_their_answers_are_the_commands(command, digits, options, keywords):
    x, y, pool = digits[0][:200], digits[1][:200], digits[0][200:400]
    for name, array in {"x": x, "y": y, "pool": pool}.items():
        np.save(name, array)
    features = retinula.train(digits[0], SMALL)
    features.save("features")
    command(f"fit features x.npy -o command {options}")
    keywords = {key: pool if value is ... else value for key, value in keywords.items()}
    model = features.fit(x, y if "--labels" in options else None, **keywords)
    model.save("python")
    assert same_files("command", "python")
    assert len(features.classes) == 0

    answers = command("predict command pool.npy")
    assert [str(label) for label in model.predict(pool)] == [one["class"] for one in answers]
    assert_array_equal(model.scores(pool), np.float32([one["score"] for one in answers]))


def test_a_budget_is_met_as_the_command_meets_it(command, digits, classifier):
    x, y = digits[0][:300], digits[1][:300]
    np.save("x", x)
    np.save("y", y)
    classifier.save("model")
    flash = classifier.export().inspect()["flash_bytes"] * 3 // 4
    options = f"--flash {flash} --ram 16K --target cortex-m55 --calibrate x.npy --labels y.npy"
    [printed] = command(f"export model -o command.rtn {options}")
    chip = classifier.export(
        "python.rtn", flash=flash, ram="16K", target="cortex-m55", calibrate=x, labels=y
    )
    assert same_files("command.rtn", "python.rtn")
    assert Path("python.rtn").stat().st_size <= flash
    assert chip.report == printed["fitting"] and chip.report["changes"]
    assert [chip.inspect()] == command("inspect command.rtn")
    assert np.mean(chip.predict(digits[0][600:]) == digits[1][600:]) > 0.85


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_stored_models_give_their_stored_features(version):
    folder = ROOT / "tests/fixtures"
    images, stored = np.load(folder / "images.npy"), np.load(folder / f"v{version}.features.npy")
    model, chip = (retinula.load(folder / f"v{version}.{end}") for end in ("safetensors", "rtn"))
    assert_allclose(model.features(images), stored, atol=1e-3)
    assert_array_equal(chip.feature_bytes(images), np.round(255 * chip.features(images)))
    lines = (folder / f"v{version}.rtn.jsonl").read_text().splitlines()
    assert_array_equal(chip.scores(images), np.float32([json.loads(x)["score"] for x in lines]))


@pytest.mark.parametrize("is_integer", [False, True])
def test_any_type_order_or_stride_gives_the_commands_features(
    command, images, classifier, is_integer
):
    x = images[:70]
    np.save("x", x)
    (classifier.export() if is_integer else classifier).save("model")
    command("features model x.npy -o features.npy")
    model, expected = retinula.load("model"), np.load("features.npy")
    unaligned = np.frombuffer(b"\0" + x.astype(float).tobytes(), offset=1).reshape(x.shape)
    forms = [x.astype(kind) for kind in "i2 u2 i4 u4 i8 u8 f2 f4 f8 g >f8 >u2 O".split()]
    forms += [np.asfortranarray(x), np.repeat(x, 2, axis=2)[:, :, ::2], x[::-1].copy()[::-1]]
    forms += [x.reshape(70, 64), x[..., None], x.tolist(), np.load("x.npy", "r"), unaligned]
    forms += [x.repeat(2, axis=1).repeat(2, axis=2)]
    for form in forms:
        assert_array_equal(model.features(form), expected, strict=True)
    assert_array_equal(model.features(x / 255, range=(0, 1)), expected)
    assert_array_equal(model.features(x[:, None], channels="first"), expected)
    assert_array_equal(model.features(x[3:4]), expected[3:4])


def test_many_parts_join_up_even_if_the_first_pass_for_booleans(images):
    model = retinula.train(images / 255, SMALL).export()
    many = np.concatenate([np.ones((40_000, 8, 8), np.uint8), images])
    retinula.set_threads(1)
    try:
        found = model.feature_bytes(many)
    finally:
        retinula.set_threads(0)
    assert_array_equal(found[39_999:], model.feature_bytes(many[39_999:]))
    assert (found[:40_000] == found[39_999]).all()


def test_an_array_in_row_major_order_is_not_copied(images, classifier):
    many = np.tile(images, (4, 1, 1)).astype(float)
    peaks = []
    for array in (many, np.asfortranarray(many)):
        tracemalloc.start()
        classifier.predict(array)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[0] < many.nbytes / 10 and peaks[1] > many.nbytes


@pytest.mark.parametrize(
    ("names", "loaded"),
    [
        ([10, 9, -1], [10, 9, -1]),
        ([10.0, 9.0, 2.0], [10, 9, 2]),
        (["10", "9", "2"], [10, 9, 2]),
        (["007", "7", "süß"], ["007", "7", "süß"]),
    ],
)
def test_labels_come_back_as_they_were_given(tmp_path, digits, classifier, names, loaded):
    x, y = digits[0][digits[1] < 3][:90], digits[1][digits[1] < 3][:90]
    chip = classifier.fit(x, np.array(names)[y]).export(tmp_path / "model.rtn")
    for model in (chip, pickle.loads(pickle.dumps(chip))):
        assert_array_equal(model.predict(x), np.array(names)[y], strict=True)
    assert_array_equal(retinula.load(tmp_path / "model.rtn").predict(x), np.array(loaded)[y])


def test_bad_arguments_raise_value_errors_that_name_the_cause(digits, classifier):
    x, y, chip = digits[0][:200], digits[1][:200], classifier.export()
    spoiled = x.astype(float)
    spoiled[5, 1, 2] = np.nan
    damaged = bytearray(pickle.dumps(classifier))
    damaged[len(damaged) // 2] ^= 1
    for call, message in [
        (lambda: chip.predict(spoiled), "image 5 holds NaN at row 1, column 2"),
        (lambda: chip.predict(x / 255), "the values run from 0 to 1"),
        (lambda: chip.predict(x[0]), "the model takes 8"),
        (lambda: chip.predict(x[:0]), "there are no images"),
        (lambda: chip.predict(3), "the array has shape"),
        (lambda: chip.predict(x * 1j), "expected integers, floats or booleans"),
        (lambda: chip.predict(x, shape=(0, 3)), "shape is"),
        (lambda: chip.predict(x, range=(1, 1)), "two rising numbers"),
        (lambda: chip.fit(x, y), "needs the float model"),
        (lambda: chip.score_samples(x), "needs the float model"),
        (lambda: classifier.feature_bytes(x), "need the integer model"),
        (lambda: classifier.fit(x, y[1:]), "199 labels for 200 images"),
        (lambda: classifier.fit(x, y / 3), "expected whole numbers or names"),
        (lambda: classifier.fit(x[:2], ["a\0b", "c"]), "null character"),
        (lambda: classifier.fit(x), "a classifier needs labels"),
        (lambda: classifier.fit(x, y, head="tree"), "one of linear, svm, anomaly"),
        (lambda: classifier.export(flash="a lot"), "flash is a lot: expected a size"),
        (lambda: classifier.export(flash=100), "the model cannot fit"),
        (lambda: classifier.export(labels=y), "calibrate"),
        (lambda: classifier.export(calibrate=x, labels=y + 5), "the data has the class"),
        (lambda: retinula.train(x, SMALL).predict(x), "has no head"),
        (lambda: retinula.train(x, "nothing"), "no such file or built-in recipe"),
        (lambda: retinula.train(x, {"layer": [{"kind": "rbm", "hiden": 3}]}), "mean `hidden`"),
        (lambda: retinula.train(x, seed=-1), "the seed is -1"),
        (lambda: retinula.load(__file__), "not a model file"),
        (lambda: pickle.loads(damaged), "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_file_errors_are_os_errors(tmp_path, classifier):
    with pytest.raises(FileNotFoundError, match="missing.rtn") as caught:
        retinula.load(tmp_path / "missing.rtn")
    assert caught.value.errno == errno.ENOENT
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="file/folder"):
        classifier.save(tmp_path / "file/folder/model")
