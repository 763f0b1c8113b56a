//! Tiles for Arm's DSP extension: Cortex-M4, M7, M33, M55 and M85.
//!
//! `SMLAD` multiplies two pairs of halfwords and adds both products. It takes a [`Quad`] as it is
//! for the mixed sum, and again after `SXTB16` has kept the second row alone, so four weights cost
//! three instructions. Nothing is loaded that is not used.

#![allow(unsafe_code)]

use core::arch::asm;

use super::{LANES, Pair, Tile, unmix};
use crate::format::Quad;

#[derive(Clone, Copy)]
pub struct Native;

/// One quad, in the first register, times one pair. The sums are in r3 and r4.
macro_rules! column_step {
    ($quad:literal, $pair:literal) => {
        concat!(
            concat!("smlad r3, ", $quad, ", ", $pair, ", r3\n"),
            concat!("sxtb16 ", $quad, ", ", $quad, "\n"),
            concat!("smlad r4, ", $quad, ", ", $pair, ", r4\n"),
        )
    };
}

/// Four quads times four pairs.
macro_rules! four_column_steps {
    () => {
        concat!(
            "ldm r0!, {{r5, r6, r8, r9}}\n",
            "ldm r1!, {{r10, r11, r12, lr}}\n",
            column_step!("r5", "r10"),
            column_step!("r6", "r11"),
            column_step!("r8", "r12"),
            column_step!("r9", "lr"),
        )
    };
}

/// One quad times the next three pairs. The sums are in r3 to r5, and r8 to r10.
macro_rules! columns_step {
    ($quad:literal) => {
        concat!(
            "ldm r1!, {{r6, r7, r11}}\n",
            concat!("smlad r3, ", $quad, ", r6, r3\n"),
            concat!("smlad r4, ", $quad, ", r7, r4\n"),
            concat!("smlad r5, ", $quad, ", r11, r5\n"),
            concat!("sxtb16 ", $quad, ", ", $quad, "\n"),
            concat!("smlad r8, ", $quad, ", r6, r8\n"),
            concat!("smlad r9, ", $quad, ", r7, r9\n"),
            concat!("smlad r10, ", $quad, ", r11, r10\n"),
        )
    };
}

/// Two quads times the next six pairs.
macro_rules! two_columns_steps {
    () => {
        concat!("ldrd r12, lr, [r0], #8\n", columns_step!("r12"), columns_step!("lr"))
    };
}

impl Tile<LANES> for Native {
    #[inline(always)]
    fn column(self, weights: &[Quad], inputs: &[Pair]) -> [i32; 2] {
        let (mixed, b);
        // SAFETY: the loops read one aligned word of each slice for each of r2's steps, and both
        // slices are that long. r6 is reserved by the compiler, so it is saved and restored.
        unsafe {
            asm!(
                "push {{r6}}",
                "subs r2, #32", "blo 3f",
                "2:", ".rept 8", four_column_steps!(), ".endr", "subs r2, #32", "bhs 2b",
                "3:", "adds r2, #32", "beq 7f", "subs r2, #4", "blo 5f",
                "4:", four_column_steps!(), "subs r2, #4", "bhs 4b",
                "5:", "adds r2, #4", "beq 7f",
                "6:", "ldr r5, [r0], #4", "ldr r10, [r1], #4", column_step!("r5", "r10"),
                "subs r2, #1", "bne 6b",
                "7:", "pop {{r6}}",
                inout("r0") weights.as_ptr() => _,
                inout("r1") inputs.as_ptr() => _,
                inout("r2") weights.len().min(inputs.len()) => _,
                inout("r3") 0 => mixed,
                inout("r4") 0 => b,
                out("r5") _, out("r8") _, out("r9") _, out("r10") _, out("r11") _, out("r12") _,
                out("lr") _,
                options(pure, readonly),
            );
        }
        let [[a], [b]] = unmix([mixed], [b]);
        [a, b]
    }

    #[inline(always)]
    fn columns(self, weights: &[Quad], inputs: &[[Pair; LANES]]) -> [[i32; LANES]; 2] {
        let (mut mixed, mut b) = ([0; LANES], [0; LANES]);
        // SAFETY: the loops read one aligned word of `weights` and three of `inputs` for each of
        // r2's steps, and both slices are that long. r6 and r7 are reserved by the compiler, so
        // they are saved and restored.
        unsafe {
            asm!(
                "push {{r6, r7}}",
                "subs r2, #8", "blo 3f",
                "2:", ".rept 4", two_columns_steps!(), ".endr", "subs r2, #8", "bhs 2b",
                // The low three bits still count the steps left. `SMLAD` keeps the N and C flags.
                "3:", "lsls r2, #30", "bcc 4f", two_columns_steps!(), two_columns_steps!(),
                "4:", "bpl 5f", two_columns_steps!(),
                "5:", "lsls r2, #2", "bcc 6f", "ldr r12, [r0]", columns_step!("r12"),
                "6:", "pop {{r6, r7}}",
                inout("r0") weights.as_ptr() => _,
                inout("r1") inputs.as_ptr() => _,
                inout("r2") weights.len().min(inputs.len()) => _,
                inout("r3") mixed[0], inout("r4") mixed[1], inout("r5") mixed[2],
                inout("r8") b[0], inout("r9") b[1], inout("r10") b[2],
                out("r11") _, out("r12") _, out("lr") _,
                options(pure, readonly),
            );
        }
        unmix(mixed, b)
    }
}
