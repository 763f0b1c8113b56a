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

/// Checks the stored predictions of a version's integer model, and the features of its float model.
fn assert_stored_outputs(folder: &Folder, version: &str) {
    let found = folder.run(&format!("predict {version}.rtn images.npy --json"));
    assert_eq!(found.as_bytes(), folder.read(&format!("{version}.rtn.jsonl")));
    let rtn = Rtn::load(&folder.path(&format!("{version}.rtn"))).unwrap();
    let (mut frame, mut scratch) =
        (vec![0; rtn.input().shape.values()], vec![0; rtn.model().scratch_bytes()]);
    rtn.model().self_test(&mut frame, &mut scratch).unwrap();
    assert_eq!(rtn.trace(&frame).unwrap(), reference::run(rtn.bytes(), &frame));

    folder.run(&format!("features {version}.safetensors images.npy -o found.npy"));
    let [found, expected] = ["found.npy", &format!("{version}.features.npy")]
        .map(|name| folder.load(name).values.to_doubles());
    assert!((found - expected).iter().all(|difference| difference.abs() < 1e-3));
}

#[test]
fn version_1_files_give_their_stored_outputs_and_train_on() {
    let folder = stored();
    assert_stored_outputs(&folder, "v1");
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

/// Made by `train`, `fit` and `export` from `v2.toml`. The checkpoint is of that run, killed.
#[test]
fn version_2_files_with_factor_layers_give_their_stored_outputs_and_train_on() {
    let folder = stored();
    assert_stored_outputs(&folder, "v2");
    let classes = |lines: &[u8]| {
        let lines = serde_json::Deserializer::from_slice(lines).into_iter::<serde_json::Value>();
        Vec::from_iter(lines.map(|line| line.unwrap()["class"].clone()))
    };
    let found = folder.run("predict v2.safetensors images.npy --json");
    assert_eq!(classes(found.as_bytes()), classes(&folder.read("v2.svm.jsonl")));

    let errors = Model::load_checkpoint(&folder.path("v2.killed.checkpoint"))
        .unwrap()
        .layers
        .remove(1)
        .errors;
    let recipe = String::from_utf8(folder.read("v2.toml")).unwrap();
    folder.write(
        "longer.toml",
        recipe.replace("epochs = 20", &format!("epochs = {}", errors.len() + 1)),
    );
    folder.run("train images.npy --recipe longer.toml -o v2.killed --resume");
    let resumed = Model::load(&folder.path("v2.killed")).unwrap().layers.remove(1).errors;
    assert_eq!(resumed[..resumed.len() - 1], errors);
}

/// Made from `v3.toml`, with `fit --fine-tune --tune-layers 1` and `export --generative`.
#[test]
fn version_3_files_with_windows_and_fine_tuning_give_their_stored_outputs_and_train_on() {
    let folder = stored();
    assert_stored_outputs(&folder, "v3");
    folder.run("features v3.rtn images.npy -o found.npy --energies energies.npy");
    assert!(folder.read("energies.npy") == folder.read("v3.energies.npy"));

    let recipe = String::from_utf8(folder.read("v3.toml")).unwrap();
    folder.write("longer.toml", recipe.replace("epochs = 30", "epochs = 31"));
    folder.run("train images.npy --recipe longer.toml -o v3.safetensors --resume");
    assert_eq!(Model::load(&folder.path("v3.safetensors")).unwrap().layers[0].errors.len(), 31);
}

/// Made from `v4.toml`, with `fit --head anomaly` and `export --learning`. The states are from `learn`.
#[test]
fn version_4_files_with_an_anomaly_head_and_learned_states_give_their_stored_outputs() {
    let folder = stored();
    assert_stored_outputs(&folder, "v4");
    assert_eq!(
        Model::load(&folder.path("v4.safetensors")).unwrap().head.unwrap().classes,
        ["normal", "anomaly"]
    );
    for state in ["v4.classes", "v4.normal"] {
        let found = folder.run(&format!("predict v4.rtn images.npy --state {state} --json"));
        assert_eq!(found.as_bytes(), folder.read(&format!("{state}.jsonl")));
    }
}

#[test]
fn the_shipped_models_pass_their_self_tests_within_their_budgets() {
    for (name, flash, ram) in [
        ("mnist", 64 << 10, 12 << 10),
        ("cifar-10", 256 << 10, 64 << 10),
        ("fashion-mnist", 32 << 10, 14 << 10),
        ("sneakers", 192 << 10, 14 << 10),
    ] {
        let rtn = Rtn::load(&repository(&format!("models/{name}.rtn"))).unwrap();
        let (mut frame, mut scratch) =
            (vec![0; rtn.input().shape.values()], vec![0; rtn.model().scratch_bytes()]);
        rtn.model().self_test(&mut frame, &mut scratch).unwrap();
        assert!(rtn.bytes().len() <= flash && frame.len() + scratch.len() <= ram, "{name}");
    }
}
