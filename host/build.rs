//! Embeds the sources of the firmware, the C library and a new project, and the built-in recipes, so
//! that an installed `retinula` needs no checkout.
//!
//! `cargo package` leaves out a crate's siblings but follows links, so `bundle/` links to them. It
//! also leaves out any folder with a `Cargo.toml`, so the manifests are linked as `manifest.toml`.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

const PARTS: [&str; 19] = [
    "examples/rust/Cargo.toml",
    "examples/rust/README.md",
    "examples/rust/build.rs",
    "examples/rust/src",
    "firmware/.cargo",
    "firmware/Cargo.lock",
    "firmware/Cargo.toml",
    "firmware/build.rs",
    "firmware/memory",
    "firmware/src",
    "kernel/Cargo.toml",
    "kernel/build.rs",
    "kernel/c/.cargo",
    "kernel/c/Cargo.lock",
    "kernel/c/Cargo.toml",
    "kernel/c/retinula.h",
    "kernel/c/src",
    "kernel/src",
    "models/recipes",
];

fn main() -> Result<(), Box<dyn Error>> {
    let host = Path::new(env!("CARGO_MANIFEST_DIR"));
    // A checkout is read directly, since Git on Windows may not have made the links.
    // Those files mark a crate and Python's source distribution.
    let is_packaged =
        ["Cargo.toml.orig", "../PKG-INFO"].iter().any(|sign| host.join(sign).exists());
    let mut list = String::from("&[\n");
    for part in PARTS {
        let source = match is_packaged {
            true => host
                .join("bundle")
                .join(part.replace("Cargo.toml", "manifest.toml").replace("/.", "/")),
            false => host.join("..").join(part),
        };
        println!("cargo::rerun-if-changed={}", source.display());
        add(&mut list, part, &source)?;
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("bundle.rs"), list + "]")?)
}

fn add(list: &mut String, name: &str, source: &Path) -> Result<(), Box<dyn Error>> {
    if !source.is_dir() {
        return Ok(writeln!(list, "({name:?}, include_str!({source:?})),")?);
    }
    let mut children = Vec::new();
    for entry in fs::read_dir(source)? {
        children.push(entry?.file_name().to_string_lossy().into_owned());
    }
    children.retain(|child| !child.starts_with('.'));
    children.sort();
    children.iter().try_for_each(|child| add(list, &format!("{name}/{child}"), &source.join(child)))
}
