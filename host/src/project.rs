//! A small firmware project around a model, for its user to build on.

use std::path::Path;

use crate::data::Images;
use crate::rtn::Rtn;
use crate::verify::{Board, BoardError};
use crate::{Result, bundle, files, math};

/// The files that every project has.
const TEMPLATE: &str = "examples/rust/";
/// Room for the program in flash, and for its stack and data in RAM.
const PROGRAM_FLASH: usize = 40 << 10;
const PROGRAM_RAM: usize = 2 << 10;

/// Writes a Cargo project to a new or empty `folder`. It runs the model on `frames`, or else on a ramp.
pub fn write(rtn: &Rtn, frames: Option<&Images>, board: &Board, folder: &Path) -> Result<()> {
    let pixels = rtn.model().input().values();
    let ramp = Vec::from_iter((0..pixels).map(|place| (place * 256 / pixels) as u8));
    let frames = frames.map_or(&ramp[..], |images| math::flat(&images.bytes));
    let memory_map = bundle::text(&format!("firmware/memory/{}.x", board.name));
    for (memory, region, program, needed) in [
        ("flash", "FLASH", PROGRAM_FLASH, rtn.bytes().len() + frames.len()),
        ("RAM", "RAM", PROGRAM_RAM, rtn.model().scratch_bytes() + pixels),
    ] {
        let available = region_bytes(memory_map, region).expect("a bundled memory map") - program;
        if needed > available {
            return Err(
                BoardError::TooLarge { board: board.name, memory, needed, available }.into()
            );
        }
    }

    let new = files::NewFolder::start(folder)?;
    let put = |name: &str, bytes: &[u8]| files::write(&new.path().join(name), bytes);
    for &(path, text) in bundle::FILES {
        match path.strip_prefix(TEMPLATE) {
            Some("Cargo.toml") => put("Cargo.toml", manifest(text, rtn).as_bytes())?,
            Some(name) => put(name, text.as_bytes())?,
            None if path.starts_with("kernel/") && !path.starts_with("kernel/c/") => {
                put(path, text.as_bytes())?;
            }
            None => {}
        }
    }
    put(".cargo/config.toml", cargo_settings(board).as_bytes())?;
    put(".gitignore", b"/target\n")?;
    put("memory.x", memory_map.as_bytes())?;
    put("model.rtn", rtn.bytes())?;
    put("frames.bin", frames)?;
    new.finish()
}

/// From a line such as `RAM : ORIGIN = 0, LENGTH = 16K`.
fn region_bytes(memory_map: &str, region: &str) -> Option<usize> {
    let line = memory_map.lines().find(|line| line.trim().starts_with(region))?;
    Some(line.rsplit(' ').next()?.strip_suffix('K')?.parse::<usize>().ok()? << 10)
}

/// The template's manifest, for the project's own copy of the kernel and only its model's layers.
fn manifest(template: &str, rtn: &Rtn) -> String {
    let features = format!("{:?}", Vec::from_iter(rtn.kernel_features()));
    template.replace("../../kernel", "kernel").replace(r#"["all-layers"]"#, &features)
}

fn cargo_settings(board: &Board) -> String {
    let (target, cpu) = (board.core.rust_target(false), board.core.cpu(false));
    let Board { qemu, qemu_options, .. } = board;
    format!(
        r#"[build]
target = "{target}"

[target.'cfg(target_os = "none")']
rustflags = ["-Ctarget-cpu={cpu}"] # The CPU chooses the kernel's inner loops.
runner = "{qemu} {qemu_options} -display none -monitor none -serial none -semihosting-config enable=on,target=native -kernel"
"#
    )
}
