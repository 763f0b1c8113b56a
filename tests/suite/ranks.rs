//! Training under `mpirun`, against one process.

use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use retinula::Shape;
use retinula::model::Model;
use serde_json::Value;

use crate::support::{Folder, assert_mentions, figures, noise};

const PROGRAM: &str = env!("CARGO_BIN_EXE_retinula");

/// Nothing here divides evenly, and some ranks are left without units, examples or images.
const BINARY: &str = "
[[layer]]\nkind = 'rbm'\nhidden = 150\nbatch = 37\nepochs = 2\nbinarize = true\nsparsity = 0.1
[[layer]]\nkind = 'rbm'\nhidden = 21\nbatch = 50\nepochs = 2\npersistent = true\nsteps = 2\nsample_hidden = true
[[layer]]\nkind = 'rbm'\nstart = 'transposed'\nepochs = 1\n";
const GAUSSIAN: &str = "size = 14
[[layer]]\nkind = 'rbm'\nvisible = 'gaussian'\nhidden = 70\nstart = 'windows'\nwindow = 8\nkeep_windows = true
merge_after = 1\nepochs = 2\nflip = true\nshift = 1
[[layer]]\nkind = 'rbm'\nvisible = 'gaussian'\nhidden = 530\nwhiten = true\nlearn_sigma = true\npersistent = true
batch = 45\nepochs = 2\n";
const PATCHES: &str = "
[[layer]]\nkind = 'patch-rbm'\nfilters = 35\npatches = 1001\nepochs = 2\nstart = 'patches'
[[layer]]\nkind = 'patch-rbm'\nfilters = 9\nsize = 2\npatches = 75\nbatch = 10\nepochs = 2\nsteps = 2
persistent = true\ncentering = true\nlearn_sigma = true\n";

fn factor(inference: &str) -> String {
    format!(
        "[[layer]]\nkind = 'cfa'\nfilters = 5\nsize = 5\ncrop = 12\nwarm_up = 5\nimages = 43\nbatch = 21\ninference = '{inference}'\n"
    )
}

fn folder() -> Folder {
    let folder = Folder::new();
    folder.save("images.npy", figures(131, 0).0);
    folder
}

/// `mpirun` with these arguments, in which `retinula` stands for the program.
fn mpirun(folder: &Folder, arguments: &str) -> Command {
    let mut command = Command::new("mpirun");
    command.args(
        "--allow-run-as-root --oversubscribe --timeout 300 --mca mpi_yield_when_idle 1".split(' '),
    );
    command.args(arguments.split(' ').map(|word| if word == "retinula" { PROGRAM } else { word }));
    command.current_dir(folder.path("")).stdin(Stdio::null());
    command
}

#[track_caller]
fn json(folder: &Folder, ranks: usize, arguments: &str) -> Value {
    let arguments = format!("-np {ranks} retinula {arguments} --json");
    let Output { status, stdout, stderr } = mpirun(folder, &arguments).output().unwrap();
    assert!(status.success(), "`{arguments}` failed: {}", String::from_utf8_lossy(&stderr));
    serde_json::from_slice(&stdout).unwrap()
}

#[track_caller]
fn assert_same_file(recipe: &str, options: &[&str]) {
    assert_same_file_up_to(4, recipe, options);
}

#[track_caller]
fn assert_same_file_up_to(most: usize, recipe: &str, options: &[&str]) {
    let (folder, train) = (folder(), "train images.npy --recipe recipe.toml --seed 5");
    folder.write("recipe.toml", recipe);
    let alone = folder.json(&format!("{train} -o alone"));
    for (ranks, options) in
        (2..=most).flat_map(|ranks| options.iter().map(move |options| (ranks, options)))
    {
        let found = json(&folder, ranks, &format!("{train} -o shared {options}"));
        assert!(
            folder.read("shared") == folder.read("alone"),
            "{ranks} ranks, {options}: {recipe}"
        );
        assert_eq!(
            (&found["ranks"], &found["reconstruction_error"]),
            (&ranks.into(), &alone["reconstruction_error"])
        );
        assert!(found["sent_bytes"]["sums"].as_u64() > Some(0));
    }
}

#[test]
fn binary_rbms_are_the_same_bytes_on_any_ranks() {
    assert_same_file(BINARY, &["--weights once", "--weights twice --threads 2"]);
}

#[test]
fn gaussian_rbms_are_the_same_bytes_on_any_ranks() {
    assert_same_file(GAUSSIAN, &["--weights once --threads 2", "--weights twice --memory 1K"]);
}

#[test]
fn patch_rbms_are_the_same_bytes_on_any_ranks() {
    assert_same_file(PATCHES, &["--quiet"]);
    // Matrix products take other paths for tiny sizes, long sums and single rows.
    let layer = "[[layer]]\nkind = 'patch-rbm'\nfilters = 3\nepochs = 1\npool = 1\n";
    assert_same_file_up_to(
        2,
        &format!(
            "{layer}size = 3\npatches = 300\n{layer}size = 10\nbatch = 5\npatches = 20\naverage = 1"
        ),
        &["--quiet"],
    );
}

#[test]
fn factor_analysis_is_the_same_bytes_on_any_ranks_by_every_method() {
    let upper = "[[layer]]\nkind = 'cfa'\nfilters = 4\nsize = 2\npool = 1\nwarm_up = 1\nimages = 20\nepochs = 1\njoint = true";
    assert_same_file(
        &format!("{}epochs = 2\n{upper}", factor("online-vb")),
        &["--held-out images.npy --held-out-limit 9"],
    );
    assert_same_file(&format!("{}epochs = 3", factor("vb")), &["--quiet"]);
    assert_same_file(&format!("{}epochs = 4\nburn_in = 2", factor("gibbs")), &["--threads 2"]);
}

#[test]
fn one_rank_is_one_process_with_all_cores_though_mpirun_binds_it_to_one() {
    let (folder, train) = (folder(), "train images.npy --recipe recipe.toml");
    folder.write("recipe.toml", BINARY);
    let (alone, one) =
        (folder.json(&format!("{train} -o alone")), json(&folder, 1, &format!("{train} -o one")));
    assert!(folder.read("one") == folder.read("alone"));
    assert_eq!((&one["ranks"], &one["threads"]), (&1.into(), &alone["threads"]));
    // Which way they choose depends on the machine.
    let two = json(&folder, 2, &format!("{train} -o two"));
    assert!(folder.read("two") == folder.read("alone"));
    assert_eq!(two["threads"], (alone["threads"].as_u64().unwrap() / 2).max(1));
}

#[test]
fn the_chapters_variant_sends_three_sets_of_states_as_bits_and_nothing_for_its_copies() {
    let (folder, (images, visible, hidden)) = (Folder::new(), (300, 160, 400));
    folder.save("images.npy", noise(images, Shape::new(10, 16, 1), 0));
    let sent = |keys: &str, ranks, weights| {
        folder.write(
            "recipe.toml",
            format!("[[layer]]\nkind = 'rbm'\nhidden = {hidden}\nepochs = 1\n{keys}"),
        );
        let train = format!("train images.npy --recipe recipe.toml -o model --weights {weights}");
        let sent = json(&folder, ranks, &train)["sent_bytes"].take();
        ["states", "values", "weights"].map(|key| sent[key].as_u64().unwrap() as usize)
    };
    let [states, values, weights] = sent("sample_hidden = true", 3, "twice");
    assert_eq!([states, values], [2 * images * (2 * hidden + visible) / 8, 0]);
    // The copies are made once, at the start.
    assert!((1..4 * hidden * visible).contains(&weights), "{weights}");
    let [states, values, weights] = sent("visible = 'gaussian'", 2, "once");
    assert!(states + weights == 0 && (images * visible..images * (visible + 1)).contains(&values));
}

#[test]
fn a_job_ends_when_a_rank_is_killed_and_resumes_on_other_ranks() {
    let rbm = "[[layer]]\nkind = 'rbm'\nhidden = 150\npersistent = true\n".to_owned();
    let patches = "[[layer]]\nkind = 'patch-rbm'\npatches = 300\npersistent = true\n".to_owned();
    let gibbs = factor("gibbs") + "burn_in = 1\n";
    for (layer, [before, after], victim) in [
        (rbm, [3, 2], 1),
        (patches, [2, 3], 0),
        (gibbs, [2, 4], 1),
        (factor("online-vb"), [3, 1], 2),
    ] {
        let (folder, train) = (folder(), "train images.npy --recipe recipe.toml --weights twice");
        folder.write("recipe.toml", format!("{layer}epochs = 1000000"));
        folder.write("rank.sh", "echo $$ > $OMPI_COMM_WORLD_RANK.pid; exec \"$@\"");
        let mut job =
            mpirun(&folder, &format!("-np {before} sh rank.sh retinula {train} -o model"));
        let mut job = job.stderr(Stdio::null()).stdout(Stdio::null()).spawn().unwrap();
        while !folder.path("model.checkpoint").exists() {
            assert!(job.try_wait().unwrap().is_none(), "{layer}");
            std::thread::sleep(Duration::from_millis(10));
        }
        let (kill, start) = (format!("kill -9 $(cat {victim}.pid)"), Instant::now());
        assert!(
            Command::new("sh")
                .args(["-c", &kill])
                .current_dir(folder.path(""))
                .status()
                .unwrap()
                .success()
        );
        assert!(!job.wait().unwrap().success() && start.elapsed() < Duration::from_secs(100));

        let done = Model::load_checkpoint(&folder.path("model.checkpoint")).unwrap().layers[0]
            .errors
            .len();
        folder.write("recipe.toml", format!("{layer}epochs = {}", done + 2));
        json(&folder, after, &format!("{train} -o model --resume"));
        folder.run(&format!("{train} -o unbroken"));
        assert!(folder.read("model") == folder.read("unbroken"), "{layer}");
    }
}

#[test]
fn an_error_on_any_rank_ends_the_job_and_is_said_once() {
    let folder = folder();
    folder.save("other.npy", figures(131, 1).0);
    folder
        .write("wild.toml", "[[layer]]\nkind = 'rbm'\nvisible = 'gaussian'\nlearning_rate = 50.0");
    for (first, second, said) in [
        ("images.npy", "other.npy", "error: ranks 0 and 1 have different images"),
        ("images.npy", "absent.npy", "error on rank 1: absent.npy"),
        (
            "images.npy --recipe wild.toml",
            "images.npy --recipe wild.toml",
            "error: training diverged",
        ),
    ] {
        let job = format!(
            "-np 1 retinula train -o model {first} : -np 1 retinula train -o model {second}"
        );
        let Output { status, stderr, .. } = mpirun(&folder, &job).output().unwrap();
        let stderr = String::from_utf8_lossy(&stderr);
        assert_mentions(&stderr, &[said]);
        assert!(!status.success() && !folder.path("model").exists());
        assert_eq!(stderr.lines().filter(|line| line.starts_with("error")).count(), 1, "{stderr}");
    }
}
