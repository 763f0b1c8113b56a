//! Chooses the core's tiles by `cfg(tile)`, since stable Rust does not report Arm's extensions.

use std::env;

/// Armv8-M leaves the DSP extension optional, so there it takes a named CPU.
const DSP_CPUS: [&str; 4] = ["cortex-m33", "cortex-m35p", "cortex-m55", "cortex-m85"];

fn main() {
    let target = env::var("TARGET").unwrap_or_default();
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    let names_cpu = |cpu| flags.contains(&format!("target-cpu={cpu}"));
    let tile = match target.split('-').next().unwrap_or_default() {
        "thumbv7em" => "dsp",
        "thumbv8m.main" if DSP_CPUS.into_iter().any(names_cpu) => "dsp",
        "thumbv6m" | "thumbv8m.base" => "thumb1",
        _ => "portable",
    };

    println!("cargo::rerun-if-changed=build.rs");
    println!(r#"cargo::rustc-check-cfg=cfg(tile, values("dsp", "thumb1", "portable"))"#);
    println!(r#"cargo::rustc-cfg=tile="{tile}""#);
}
