//! Writes the chosen board's memory map, and tells the linker where the model and its buffers go.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

struct Board {
    feature: &'static str,
    flash: &'static str,
    ram: &'static str,
}

#[rustfmt::skip]
const BOARDS: [Board; 4] = [
    Board { feature: "qemu-m0",   flash: "ORIGIN = 0, LENGTH = 256K",        ram: "ORIGIN = 0x20000000, LENGTH = 16K" },
    Board { feature: "qemu-m4",   flash: "ORIGIN = 0, LENGTH = 4M",          ram: "ORIGIN = 0x20000000, LENGTH = 4M" },
    Board { feature: "qemu-m55",  flash: "ORIGIN = 0, LENGTH = 512K",        ram: "ORIGIN = 0x20000000, LENGTH = 512K" },
    Board { feature: "qemu-rv32", flash: "ORIGIN = 0x80000000, LENGTH = 4M", ram: "ORIGIN = 0x80400000, LENGTH = 4M" },
];

/// The names that riscv-rt gives to the regions. They do no harm on Arm.
const ALIASES: &str = r#"
REGION_ALIAS("REGION_TEXT", FLASH);
REGION_ALIAS("REGION_RODATA", FLASH);
REGION_ALIAS("REGION_DATA", RAM);
REGION_ALIAS("REGION_BSS", RAM);
REGION_ALIAS("REGION_HEAP", RAM);
REGION_ALIAS("REGION_STACK", RAM);
"#;

/// The model takes the flash after the program, and its buffers the RAM below the stack.
/// The host reads these four symbols to tell whether a model fits.
const MODEL_AREAS: &str = "
SECTIONS { .model (NOLOAD) : ALIGN(4) { _model_start = .; } > FLASH }
_model_end = ORIGIN(FLASH) + LENGTH(FLASH);
_arena_start = __sheap;
_arena_end = _stack_start - 2560;
";

fn main() -> Result<(), Box<dyn Error>> {
    let features = env::var("CARGO_CFG_FEATURE")?;
    let board = BOARDS.iter().find(|board| board.feature == features);
    let Board { feature, flash, ram } = board.ok_or("enable exactly one board's feature")?;

    let out = PathBuf::from(env::var("OUT_DIR")?);
    let memory = format!("MEMORY {{\n  FLASH : {flash}\n  RAM : {ram}\n}}{ALIASES}");
    fs::write(out.join("memory.x"), memory)?;
    fs::write(out.join("model.x"), MODEL_AREAS)?;

    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-env=BOARD={feature}");
    println!("cargo::rustc-link-search={}", out.display());
    for script in ["link.x", "model.x", "defmt.x"] {
        println!("cargo::rustc-link-arg=-T{script}");
    }
    Ok(())
}
