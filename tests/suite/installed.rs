//! What an installed `retinula` gives beside its main job: help, completions and a new project.

use std::process::Command;

use crate::support::{Folder, assert_mentions, repository};

/// The commands that a page of help lists.
fn commands(help: &str) -> Vec<&str> {
    let lines = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = lines.map_while(|line| line.split_whitespace().next());
    names.filter(|&name| name != "help").collect()
}

#[test]
fn every_command_has_an_example_that_parses_and_is_completed_in_each_shell() {
    let folder = Folder::new();
    let (help, data_help) = (folder.run("--help"), folder.run("data --help"));
    let nested = commands(&data_help).into_iter().map(|name| format!("data {name}"));
    let names = Vec::from_iter(commands(&help).into_iter().map(String::from).chain(nested));
    assert!(names.len() >= 20, "{names:?}");
    for name in &names {
        let help = folder.run(&format!("{name} --help"));
        let example = help.split_once("Example: retinula ").expect(name).1;
        let example = example.split(" > ").next().unwrap().trim();
        assert!(example.starts_with(name), "{example}");
        let arguments = ["retinula"].into_iter().chain(example.split(' '));
        retinula::cli::command().try_get_matches_from(arguments).expect(example);
    }
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        assert_mentions(&folder.run(&format!("completions {shell}")), &["verify", "label-column"]);
    }

    let script = folder.run("completions bash")
        + "COMP_WORDS=(retinula export --fl); COMP_CWORD=2; _retinula retinula --fl export; echo ${COMPREPLY[@]}";
    let completed = Command::new("bash").arg(folder.write("script", script)).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&completed.stdout), "--flash\n");
}

#[test]
fn a_new_project_builds_without_warnings_and_prints_what_predict_does() {
    let folder = Folder::with_figures();
    std::fs::copy(repository("models/shapes.rtn"), folder.path("model.rtn")).unwrap();
    std::fs::create_dir(folder.path("app")).unwrap();
    folder.run("project model.rtn test.npy --limit 9 --board microbit -o app");
    folder.fails("project model.rtn -o app", &["app is in the way"]);

    let cargo = |arguments: &[&str]| {
        let mut cargo = Command::new("cargo");
        cargo.args(arguments).current_dir(folder.path("app")).env_remove("RUSTFLAGS");
        let output = cargo.env("CARGO_TARGET_DIR", repository("target/chips")).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && !said.contains("warning"), "{said}");
        String::from_utf8(output.stdout).unwrap()
    };
    let printed = cargo(&["run", "--release"]);
    let predicted = folder.run("predict model.rtn test.npy --limit 9 --json");
    let predicted = predicted.lines().map(|line| {
        let answer: serde_json::Value = serde_json::from_str(line).unwrap();
        let percent = (100.0 * answer["score"].as_f64().unwrap()).round();
        format!("{}\t{percent}%\n", answer["class"].as_str().unwrap())
    });
    assert_eq!(printed, String::from_iter(predicted));
    cargo(&["clippy", "--release", "--no-deps"]);

    std::fs::copy(repository("models/cifar-10.rtn"), folder.path("large.rtn")).unwrap();
    folder.fails("project large.rtn --board microbit -o large", &["too large", "RAM"]);
    assert!(!folder.path("large").exists());
}
