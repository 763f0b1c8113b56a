//! What differs between instruction sets: the entry point, faults, and two scraps of assembly.

#![allow(unsafe_code)]

#[cfg_attr(target_arch = "arm", path = "cortex_m.rs")]
#[cfg_attr(target_arch = "riscv32", path = "riscv.rs")]
mod chosen;

pub use chosen::{spin, stack_pointer};

/// The instructions in one round of [`spin`].
pub const SPIN_INSTRUCTIONS: u32 = 4;
