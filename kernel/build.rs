//! Chooses the core's tiles by `cfg(tile)`, since stable Rust does not report Arm's extensions.

use std::env;

/// Armv8-M leaves its extensions optional, so there it takes a named CPU.
const DSP_CPUS: [&str; 2] = ["cortex-m33", "cortex-m35p"];
const HELIUM_CPUS: [&str; 3] = ["cortex-m52", "cortex-m55", "cortex-m85"];

fn main() {
    let target = env::var("TARGET").unwrap_or_default();
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    let names = |cpus: &[&str]| cpus.iter().any(|cpu| flags.contains(&format!("target-cpu={cpu}")));
    let lacks_helium = flags.split(['\x1f', '=', ',']).any(|flag| flag == "-mve");
    let tile = match target.split('-').next().unwrap_or_default() {
        "thumbv8m.main" if names(&HELIUM_CPUS) && !lacks_helium => "helium",
        "thumbv8m.main" if names(&HELIUM_CPUS) || names(&DSP_CPUS) => "dsp",
        "thumbv7em" => "dsp",
        "thumbv6m" | "thumbv8m.base" => "thumb1",
        _ => "portable",
    };

    println!("cargo::rerun-if-changed=build.rs");
    println!(r#"cargo::rustc-check-cfg=cfg(tile, values("dsp", "helium", "thumb1", "portable"))"#);
    println!(r#"cargo::rustc-cfg=tile="{tile}""#);
}
