//! Sets `cfg(dsp)` for cores with Arm's DSP extension, which stable Rust does not report.

use std::env;

/// Armv8-M leaves the extension optional, so there it takes a named CPU.
const DSP_CPUS: [&str; 4] = ["cortex-m33", "cortex-m35p", "cortex-m55", "cortex-m85"];

fn main() {
    let target = env::var("TARGET").unwrap_or_default();
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    let names_cpu = |cpu| flags.contains(&format!("target-cpu={cpu}"));

    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(dsp)");
    if target.starts_with("thumbv7em") || DSP_CPUS.into_iter().any(names_cpu) {
        println!("cargo::rustc-cfg=dsp");
    }
}
