//! What the tests share: a folder to run commands in, and small data and models.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use ndarray::Array2;
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use retinula::data::{self, Images, Input, Labels, ValueRange, Values, npy, shapes};
use retinula::model::Model;
use retinula::recipe::Recipe;
use retinula::{Shape, fit, train};
use serde_json::Value;
use tempfile::TempDir;

pub type Stream = Xoshiro256PlusPlus;

/// A `patch-rbm` layer that trains in a moment. More keys may follow.
pub const SMALL: &str =
    "[[layer]]\nkind = 'patch-rbm'\nfilters = 12\npatches = 20000\nepochs = 3\n";

/// A `cfa` layer that trains in a moment. More keys may follow.
pub const CFA: &str =
    "[[layer]]\nkind = 'cfa'\nfilters = 10\nwarm_up = 8\nimages = 96\nepochs = 2\n";

pub fn stream(seed: u64) -> Stream {
    Stream::seed_from_u64(seed)
}

pub fn noise(count: usize, shape: Shape, seed: u64) -> Images {
    let mut stream = stream(seed);
    Images {
        shape,
        bytes: Array2::from_shape_simple_fn((count, shape.values()), || stream.random()),
    }
}

pub fn input(shape: Shape) -> Input {
    Input { shape, range: ValueRange::BYTE, pad: false }
}

/// The generated figures.
pub fn figures(count: usize, seed: u64) -> (Images, Labels) {
    let dataset = shapes::generate(count, seed);
    let input = input(dataset.shape());
    dataset.into_labelled_images(input, None).unwrap()
}

pub fn try_train(images: &Images, recipe: &str) -> retinula::Result<Model> {
    train::train(images, input(images.shape), &Recipe::parse(recipe, "recipe")?, Default::default())
}

pub fn trained(images: &Images, recipe: &str) -> Model {
    try_train(images, recipe).unwrap()
}

pub fn fitted(images: &Images, labels: &Labels, recipe: &str) -> Model {
    let mut model = trained(images, recipe);
    fit::fit(&mut model, images, labels, Default::default()).unwrap();
    model
}

/// A `.npy` file, written from NumPy's description of the format.
pub fn npy_bytes(descriptor: &str, is_fortran: bool, shape: &[usize], data: &[u8]) -> Vec<u8> {
    let shape: String = shape.iter().map(|side| format!("{side},")).collect();
    let order = if is_fortran { "True" } else { "False" };
    let header =
        format!("{{'descr': '{descriptor}', 'fortran_order': {order}, 'shape': ({shape}), }}");
    let header = format!("{header:<117}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data]
        .concat()
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "`{part}` is not in: {text}");
    }
}

/// A temporary folder.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// With `train.npy`, `test.npy` and their labels as text, and `small.toml`.
    pub fn with_figures() -> Self {
        let folder = Self::new();
        for (name, count, seed) in [("train", 900, 1), ("test", 300, 2)] {
            let (images, labels) = figures(count, seed);
            folder.save(&format!("{name}.npy"), images);
            let lines: Vec<&str> =
                labels.classes.iter().map(|&class| &*labels.names[class]).collect();
            folder.write(&format!("{name}.txt"), lines.join("\n"));
        }
        folder.write("small.toml", SMALL);
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    pub fn save(&self, name: &str, values: impl Into<Values>) {
        npy::save(&self.path(name), &values.into()).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn load(&self, name: &str) -> data::Dataset {
        data::load(&self.path(name), &Default::default()).unwrap()
    }

    pub fn load_labelled(
        &self,
        name: &str,
        options: data::Options,
    ) -> retinula::Result<data::Dataset> {
        data::load(&self.path(name), &data::Options { labelled: true, ..options })
    }

    /// `retinula` with these arguments, which are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_retinula"));
        command.args(arguments.split(' ')).current_dir(self.0.path());
        command.env("RETINULA_DATA", self.path("data-sets"));
        command
    }

    /// As [`Self::command`], after a shell has run `limits`.
    pub fn capped(&self, arguments: &str, limits: &str) -> Command {
        let mut command = Command::new("sh");
        command.args([
            "-c",
            &format!("{limits}; exec \"$@\""),
            "sh",
            env!("CARGO_BIN_EXE_retinula"),
        ]);
        command.args(arguments.split(' ')).current_dir(self.0.path());
        command
    }

    /// The standard output of a command that must succeed.
    #[track_caller]
    pub fn run(&self, arguments: &str) -> String {
        let Output { status, stdout, stderr } = self.command(arguments).output().unwrap();
        assert!(status.success(), "`{arguments}` failed: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{arguments} --json"))).unwrap()
    }

    /// Starts a command, and kills it once it has written `model.checkpoint`.
    pub fn kill_at_checkpoint(&self, arguments: &str) {
        let mut run = self.command(arguments).spawn().unwrap();
        while !self.path("model.checkpoint").exists() && run.try_wait().unwrap().is_none() {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        run.kill().unwrap();
        run.wait().unwrap();
    }

    /// Checks that a command fails, not by a panic, and says all of `parts`.
    #[track_caller]
    pub fn fails(&self, arguments: &str, parts: &[&str]) -> Output {
        let output = self.command(arguments).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            matches!(output.status.code(), Some(1 | 2)),
            "`{arguments}`: {}: {said}",
            output.status
        );
        assert_mentions(&said, parts);
        output
    }
}

/// A file of the repository.
pub fn repository(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name)
}
