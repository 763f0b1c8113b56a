//! `cargo bench --bench chip`: instructions under QEMU, and how many times fewer than CMSIS-NN's.

mod chip_cases;

use indicatif::HumanCount;
use retinula::verify::BOARDS;

fn main() -> retinula::Result<()> {
    println!("| Case | {} |", BOARDS.map(|board| board.name).join(" | "));
    println!("| --- |{}", " ---: |".repeat(BOARDS.len()));
    for case in &chip_cases::CASES {
        print!("| {} |", case.name);
        for (index, board) in BOARDS.iter().enumerate() {
            let count = case.instructions(board)?;
            let ratio = case
                .cmsis_nn
                .get(index)
                .map(|&peer| format!(" ({:.2}×)", peer as f64 / count as f64));
            print!(" {}{} |", HumanCount(count), ratio.unwrap_or_default());
        }
        println!();
    }
    Ok(())
}
