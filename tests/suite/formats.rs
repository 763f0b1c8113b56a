//! Stored files must open in every later release, with the same outputs. Never regenerate them.

use retinula::infer::AnyModel;
use retinula::model::Model;
use retinula::rtn::Rtn;

use crate::reference;
use crate::support::{Folder, repository};

/// Made by `train`, `fit` and `export` from `v1.toml`. The outputs are for `images.npy`.
fn stored() -> Folder {
    let folder = Folder::new();
    for entry in std::fs::read_dir(repository("tests/fixtures")).unwrap() {
        let entry = entry.unwrap();
        folder.write(entry.file_name().to_str().unwrap(), std::fs::read(entry.path()).unwrap());
    }
    folder
}

#[test]
fn a_version_1_integer_model_gives_its_stored_bytes() {
    let folder = stored();
    assert_eq!(
        folder.run("predict v1.rtn images.npy --json").as_bytes(),
        folder.read("v1.rtn.jsonl")
    );
    let rtn = Rtn::load(&folder.path("v1.rtn")).unwrap();
    let (mut frame, mut scratch) = ([0; 144], vec![0; rtn.model().scratch_bytes()]);
    rtn.model().self_test(&mut frame, &mut scratch).unwrap();
    assert_eq!(rtn.trace(&frame).unwrap(), reference::run(rtn.bytes(), &frame));
}

#[test]
fn a_version_1_float_model_gives_its_stored_features_and_trains_on() {
    let folder = stored();
    folder.run("features v1.safetensors images.npy -o found.npy");
    let [found, expected] =
        ["found.npy", "v1.features.npy"].map(|name| folder.load(name).values.to_doubles());
    assert!((found - expected).iter().all(|difference| difference.abs() < 1e-3));
    assert_eq!(
        AnyModel::load(&folder.path("v1.safetensors")).unwrap().classes(),
        ["bars", "cross", "disc", "ring", "square", "triangle"]
    );

    folder.write(
        "longer.toml",
        String::from_utf8(folder.read("v1.toml")).unwrap().replace("epochs = 40", "epochs = 41"),
    );
    folder.run("train images.npy --recipe longer.toml -o v1.safetensors --resume");
    assert_eq!(Model::load(&folder.path("v1.safetensors")).unwrap().layers[2].errors.len(), 41);
}
