//! `cargo bench --bench chip`: instructions under QEMU, and how many times fewer than the peers'.

mod chip_cases;

use std::process::{Command, Stdio};

use indicatif::HumanCount;
use retinula::verify::BOARDS;

use crate::chip_cases::{CASES, instructions};

fn main() -> retinula::Result<()> {
    let embedded_nn = embedded_nn();
    println!(
        "| Case | {} | embedded-nn, fixed shape | RAM, bytes |",
        BOARDS.map(|board| board.name).join(" | ")
    );
    println!("| --- |{}", " ---: |".repeat(BOARDS.len() + 2));
    let mut products = [1.0; BOARDS.len() + 1];
    for (case, [general, fixed]) in CASES.iter().zip(embedded_nn) {
        print!("| {} |", case.name);
        let (mut count, mut ram) = (0, Vec::new());
        let peers = case.cmsis_nn.into_iter().chain([general]);
        for ((board, peer), product) in BOARDS.iter().zip(peers).zip(&mut products) {
            let (rtn, images) = case.model(board)?;
            count = instructions(&rtn, &images, board)?;
            *product *= peer as f64 / count as f64;
            ram.push(rtn.model().scratch_bytes() as u64);
            print!(" {} ({:.2}×) |", HumanCount(count), peer as f64 / count as f64);
        }
        let theirs =
            case.unpooled_bytes.map(|bytes| format!(" (CMSIS-NN {})", HumanCount(bytes as u64)));
        products[BOARDS.len()] *= fixed as f64 / count as f64;
        println!(
            " {:.2}× | {}; {}{} |",
            fixed as f64 / count as f64,
            HumanCount(ram[0]),
            HumanCount(ram[2]),
            theirs.unwrap_or_default()
        );
    }
    let means = products.map(|product| format!("{:.2}×", product.powf(1.0 / CASES.len() as f64)));
    println!("| Geometric mean | {} | |", means.join(" | "));
    Ok(())
}

/// Its counts on the RISC-V board for each case: with shapes given at run time, and with constant ones.
fn embedded_nn() -> Vec<[u64; 2]> {
    let mut cargo = Command::new("cargo");
    cargo.args(["run", "--release", "--locked", "--quiet"]).stderr(Stdio::inherit());
    cargo.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../benches/embedded-nn"));
    let output = cargo.env_remove("RUSTFLAGS").output().expect("Cargo");
    assert!(output.status.success(), "embedded-nn did not run");
    let counts = String::from_utf8_lossy(&output.stdout);
    let counts =
        Vec::from_iter(counts.split_whitespace().map(|count| count.parse().expect("a count")));
    counts.as_chunks().0.to_vec()
}
