//! Gives the linker the chosen board's memory map, and tells it where the model and its buffers go.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

/// The model takes the flash after the program, and its buffers the RAM below the stack.
/// The host reads these four symbols to tell whether a model fits.
const MODEL_AREAS: &str = "
SECTIONS { .model (NOLOAD) : ALIGN(4) { _model_start = .; } > FLASH }
_model_end = ORIGIN(FLASH) + LENGTH(FLASH);
_arena_start = __sheap;
_arena_end = _stack_start - 2560;
";

fn main() -> Result<(), Box<dyn Error>> {
    let (feature, out) = (env::var("CARGO_CFG_FEATURE")?, PathBuf::from(env::var("OUT_DIR")?));
    fs::copy(format!("memory/{feature}.x"), out.join("memory.x"))
        .map_err(|_| "enable exactly one board's feature")?;
    fs::write(out.join("model.x"), MODEL_AREAS)?;

    println!("cargo::rerun-if-changed=memory");
    println!("cargo::rustc-env=BOARD={feature}");
    println!("cargo::rustc-link-search={}", out.display());
    for script in ["link.x", "model.x", "defmt.x"] {
        println!("cargo::rustc-link-arg=-T{script}");
    }
    Ok(())
}
