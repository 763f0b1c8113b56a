//! The commands, as a user runs them.

use retinula::data::Values;
use serde_json::Value;

use crate::pictures::grey;
use crate::support::{Folder, assert_mentions};

/// With `features`, `model` and `model.rtn`.
fn folder() -> Folder {
    let folder = Folder::with_figures();
    let report = folder.json("train train.npy --recipe small.toml -o features");
    assert_eq!([&report["images"], &report["ranks"]], [900, 1]);
    assert!(report["seconds"].is_f64() && report["reconstruction_error"].is_f64());
    folder.run("fit features train.npy --labels train.txt -o model");
    folder.run("export model -o model.rtn");
    folder
}

#[test]
fn both_kinds_of_model_agree_with_each_other_and_with_their_own_predictions() {
    let folder = folder();
    let truth = String::from_utf8(folder.read("test.txt")).unwrap();
    let [float, integer] = ["model", "model.rtn"].map(|model| {
        let lines = folder.run(&format!("predict {model} test.npy --json"));
        let predictions: Vec<Value> =
            lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!(predictions[299]["source"], "test.npy#299");
        let right = predictions
            .iter()
            .zip(truth.lines())
            .filter(|(found, truth)| found["class"] == *truth)
            .count();
        let report = folder.json(&format!("eval {model} test.npy --labels test.txt"));
        assert_eq!(
            (report["images"].as_u64(), report["accuracy"].as_f64()),
            (Some(300), Some(right as f64 / 300.0))
        );

        folder.run(&format!("features {model} test.npy -o out.npy"));
        let Values::Floats(features) = folder.load("out.npy").values else {
            panic!("features are floats")
        };
        let scores: Vec<f64> =
            predictions.iter().map(|found| found["score"].as_f64().unwrap()).collect();
        (folder.json(&format!("inspect {model}")), features, scores)
    });
    assert_eq!(float.0, integer.0);
    assert_eq!([&float.0["layers"][0]["kind"], &float.0["head"]["kind"]], ["patch-rbm", "linear"]);
    assert_eq!(float.0["features"], float.1.len() / 300);
    assert!(
        float.0["macs"].is_u64()
            && float.0["flash_bytes"].is_u64()
            && float.0["ram_bytes"].is_u64()
    );
    assert!((float.1 - integer.1).abs().mean().unwrap() < 0.002);
    assert!(float.2.iter().zip(integer.2).all(|(float, integer)| (float - integer).abs() < 0.1));
}

#[test]
fn a_model_without_a_head_exports_and_verifies_but_does_not_classify() {
    let folder = folder();
    folder.run("export features -o features.rtn");
    assert_eq!(
        folder.json("verify features.rtn test.npy --limit 3 --board qemu-rv32")["mismatches"],
        0
    );
    for model in ["features", "features.rtn"] {
        folder.fails(&format!("predict {model} test.npy"), &["no head", "retinula fit"]);
    }
}

#[test]
fn pictures_of_any_size_and_flat_rows_are_brought_to_the_model_s_input() {
    let folder = folder();
    folder.write("frames/a.png", grey(90, 7));
    assert_mentions(&folder.run("predict model.rtn frames"), &["frames/a.png\t"]);
    folder.save(
        "flat.npy",
        Values::Doubles(
            folder
                .load("test.npy")
                .values
                .to_doubles()
                .into_shape_with_order(vec![300, 784])
                .unwrap(),
        ),
    );
    assert_eq!(
        folder.json("eval model flat.npy --labels test.txt"),
        folder.json("eval model test.npy --labels test.txt")
    );
    folder.save("short.npy", Values::Bytes(ndarray::ArrayD::zeros(vec![2, 700])));
    folder.fails("predict model short.npy", &["1x700x1", "28x28x1"]);
}

#[test]
fn the_wrong_file_is_named_as_such_and_no_input_is_overwritten() {
    let folder = folder();
    folder.fails("inspect train.npy", &["train.npy", "not a model"]);
    folder.fails("inspect nothing", &["nothing"]);
    folder.fails("export model.rtn --generative -o again.rtn", &["float model"]);
    folder.fails("verify model test.npy --board qemu-m4", &["retinula export"]);
    folder.fails("verify model.rtn test.npy", &["--board"]);
    for name in ["model", "model.rtn"] {
        let mut file = folder.read(name);
        *file.last_mut().unwrap() ^= 1;
        folder.write("damaged", &file);
        folder.fails("inspect damaged", &["damaged", "checksum"]);
    }

    folder.write("run.checkpoint", folder.read("train.npy"));
    folder.write("frames/cats/1.png", "");
    folder.write("data-sets/mnist/train-images-idx3-ubyte", crate::arrays::idx(&[1, 1, 1], &[0]));
    folder.write("data-sets/mnist/train-labels-idx1-ubyte", crate::arrays::idx(&[1], &[0]));
    std::fs::create_dir(folder.path("linked")).unwrap();
    std::os::unix::fs::symlink("../frames/cats", folder.path("linked/cats")).unwrap();
    let before = ["train.npy", "model", "train.txt"].map(|name| folder.read(name));
    for command in [
        "train train.npy -o ./train.npy",
        "export model -o model",
        "features model train.npy -o model",
        "data convert train.npy -o train.npy",
        "fit model train.npy --labels train.txt -o train.txt",
        "predict model train.npy -o train.npy",
        "train run.checkpoint -o run",
        "predict model train.npy -o new/../train.npy",
        "train linked -o frames/cats/1.png",
        "train data-sets/mnist/train-images-idx3-ubyte -o data-sets/mnist/train-labels-idx1-ubyte",
        "inspect model --data train.npy --labels train.txt --pictures pictures --filters train.txt",
        "train frames -o frames/cats/1.png",
        "inspect model --data frames --pictures frames/cats",
        "train mnist -o data-sets/mnist/train-images-idx3-ubyte",
        "features model data-sets/mnist -o data-sets/mnist/../mnist/train-images-idx3-ubyte",
    ] {
        folder.fails(command, &["is an input"]);
    }
    folder.fails("train train.npy -o .", &["is a folder"]);
    folder.fails(
        "fit model train.npy --labels test.txt -o model",
        &["300 labels for the 900 images"],
    );
    assert!(before == ["train.npy", "model", "train.txt"].map(|name| folder.read(name)));
}

#[test]
fn the_demo_does_the_whole_job() {
    let folder = Folder::new();
    let report = folder.json("demo -o out");
    let [float, integer] = ["float_accuracy", "accuracy"].map(|key| report[key].as_f64().unwrap());
    assert!(integer > 0.88 && (float - integer).abs() < 0.01, "{report}");
    assert_eq!([&report["verify"][0]["images"], &report["verify"][0]["mismatches"]], [200, 0]);
    assert!(image::open(folder.path("out/filters.png")).unwrap().width() > 200);
    assert_eq!(folder.json("inspect out/model.safetensors"), folder.json("inspect out/model.rtn"));
    let page = String::from_utf8(folder.read("out/report.html")).unwrap();
    let accuracy = format!("Accuracy in integers</dt><dd>{:.2}%", 100.0 * integer);
    assert!(page.contains(&accuracy) && !page.contains("class=\"lacking\""));
}

#[test]
fn without_qemu_the_demo_says_how_to_install_it() {
    let folder = Folder::with_figures();
    let output = folder
        .command("demo --data train.npy --labels train.txt")
        .env("PATH", "")
        .output()
        .unwrap();
    assert!(output.status.success());
    assert_mentions(
        &String::from_utf8_lossy(&output.stdout),
        &["720 training and 180 test", "qemu-m4 skipped", "install qemu", "report.html"],
    );
    assert!(
        !folder
            .command("demo --data train.npy --labels train.txt --board qemu-m4")
            .env("PATH", "")
            .output()
            .unwrap()
            .status
            .success()
    );
}
