//! The sources that travel inside the program, and building them for a chip with Cargo.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use crate::verify::BoardError;
use crate::{Core, Error, Result, files, progress};

/// The sources of the kernel, its C library, the firmware and a new project, and the built-in recipes.
/// Each has its path in the repository and its text.
pub const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/bundle.rs"));

/// The text of one of [`FILES`].
pub fn text(path: &str) -> &'static str {
    FILES.iter().find(|(found, _)| *found == path).expect("a bundled file").1
}

/// What to build.
pub struct Build<'a> {
    /// The package's path in the repository.
    pub package: &'a str,
    pub core: Core,
    pub soft_float: bool,
    /// In place of the package's default ones.
    pub features: &'a [&'a str],
}

/// The sources' folder in the cache, which no other process builds in while this exists.
pub struct Sources {
    folder: PathBuf,
    _lock: File,
}

impl Sources {
    /// The folder for this version of the sources.
    pub fn folder() -> Result<PathBuf> {
        let mut hash = crc32fast::Hasher::new();
        FILES.iter().for_each(|(_, text)| hash.update(text.as_bytes()));
        Ok(files::cache_folder()?.join(format!("firmware-{:08x}", hash.finalize())))
    }

    pub fn lock() -> Result<Self> {
        let folder = Self::folder()?;
        fs::create_dir_all(&folder).map_err(Error::io(&folder))?;
        let lock = File::create(folder.join("lock")).and_then(|file| file.lock().map(|()| file));
        Ok(Self { _lock: lock.map_err(Error::io(&folder))?, folder })
    }

    /// Gives the bytes of the file that Cargo makes. `what` names that for the user.
    pub fn build(&self, build: &Build, what: &str, file: &str) -> Result<Vec<u8>> {
        let target = build.core.rust_target(build.soft_float);
        require_target(target)?;
        progress::note(format!("building {what}"));
        for (path, text) in FILES.iter().map(|(path, text)| (self.folder.join(path), text)) {
            if !fs::read(&path).is_ok_and(|found| found == text.as_bytes()) {
                files::write(&path, text.as_bytes())?;
            }
        }

        let (mut cargo, package) = (Command::new("cargo"), self.folder.join(build.package));
        cargo.args(["build", "--release", "--locked", "--quiet"]);
        // The packages share their dependencies' builds.
        let built = self.folder.join("target");
        cargo.arg("--target-dir").arg(&built);
        cargo.args(["--target", target, "--no-default-features"]).current_dir(&package);
        cargo.args(["--features", &build.features.join(",")]);
        // Settings that are meant for the workstation would replace the chip's own.
        for (name, _) in std::env::vars_os() {
            if name.to_str().is_some_and(|name| name.starts_with("CARGO_PROFILE_")) {
                cargo.env_remove(name);
            }
        }
        cargo.env(
            "CARGO_ENCODED_RUSTFLAGS",
            format!("-Ctarget-cpu={}", build.core.cpu(build.soft_float)),
        );
        let failed = |problem| BoardError::Build { what: what.into(), problem };
        let output =
            cargo.output().map_err(|error| failed(format!("cannot start cargo: {error}")))?;
        if !output.status.success() {
            let messages = String::from_utf8_lossy(&output.stderr);
            return Err(failed(format!("\n{}", messages.trim_end())).into());
        }
        let path = built.join(target).join("release").join(file);
        fs::read(&path).map_err(Error::io(&path))
    }
}

/// Fails, with the command that mends it, unless Rust can build for a target.
pub fn require_target(target: &str) -> Result<(), BoardError> {
    let not_installed = |what: &str, command: &str| BoardError::NotInstalled {
        what: what.into(),
        command: command.into(),
    };
    let folder =
        Command::new("rustc").args(["--print", "target-libdir", "--target", target]).output();
    let folder = folder
        .map_err(|_| not_installed("Rust, which builds the firmware,", "see https://rustup.rs"))?;
    match fs::read_dir(String::from_utf8_lossy(&folder.stdout).trim()).map(|mut files| files.next())
    {
        Ok(Some(_)) => Ok(()),
        _ => Err(not_installed(
            &format!("the Rust target {target}"),
            &format!("rustup target add {target}"),
        )),
    }
}
