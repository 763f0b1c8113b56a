//! Tiles for Cortex-M0, M0+ and M23.
//!
//! These cores multiply only in r0 to r7, which the compiler spends on the sums and then spills.
//! They can add into the high registers, so the sums live there.

#![allow(unsafe_code)]

use core::arch::asm;

use super::{LANES, Pair, Tile, unmix};
use crate::format::Quad;

#[derive(Clone, Copy)]
pub struct Native;

/// Loads a quad: its halfwords into r2 and r3, and the second row's weights into r4 and r5.
macro_rules! next_quad {
    () => {
        "ldm r0!, {{r3}}\n sxth r2, r3\n asrs r3, #16\n sxtb r4, r2\n sxtb r5, r3\n"
    };
}

/// Adds the quad times the next pair to two sums, and keeps the quad.
macro_rules! lane {
    ($mixed:literal, $b:literal) => {
        concat!(
            "ldm r1!, {{r6}}\n",
            concat!("sxth r7, r6\n muls r7, r2, r7\n add ", $mixed, ", r7\n"),
            concat!("sxth r7, r6\n muls r7, r4, r7\n add ", $b, ", r7\n"),
            concat!("asrs r7, r6, #16\n muls r7, r3, r7\n add ", $mixed, ", r7\n"),
            concat!("asrs r6, #16\n muls r6, r5, r6\n add ", $b, ", r6\n"),
        )
    };
}

/// Adds the next quad times the pair at an offset to r8 and r9. The inputs are bytes, so unsigned.
macro_rules! column_step {
    ($offset:literal) => {
        concat!(
            next_quad!(),
            concat!("ldrh r6, [r1, #", $offset, "]\n muls r2, r6, r2\n muls r4, r6, r4\n"),
            concat!("ldrh r6, [r1, #", $offset, " + 2]\n muls r3, r6, r3\n muls r5, r6, r5\n"),
            "add r8, r2\n add r8, r3\n add r9, r4\n add r9, r5\n",
        )
    };
}

impl Tile<LANES> for Native {
    #[inline(always)]
    fn column(self, weights: &[Quad], inputs: &[Pair]) -> [i32; 2] {
        let (mixed, b);
        // SAFETY: the loops read one aligned word of each slice for each of r2's steps, and both
        // slices are that long. The reserved and the high registers are saved and restored.
        unsafe {
            asm!(
                "mov r3, r8", "mov r4, r9", "push {{r3, r4, r6, r7}}",
                "movs r3, #0", "mov r8, r3", "mov r9, r3",
                "subs r7, r2, #4", "blo 3f",
                "2:", column_step!(0), column_step!(4), column_step!(8), column_step!(12),
                "adds r1, #16", "subs r7, #4", "bhs 2b",
                "3:", "adds r7, #4", "beq 5f",
                "4:", column_step!(0), "adds r1, #4", "subs r7, #1", "bne 4b",
                "5:", "mov r0, r8", "mov r1, r9",
                "pop {{r3, r4, r6, r7}}", "mov r8, r3", "mov r9, r4",
                inout("r0") weights.as_ptr() => mixed,
                inout("r1") inputs.as_ptr() => b,
                inout("r2") weights.len().min(inputs.len()) => _,
                out("r3") _, out("r4") _, out("r5") _,
                options(pure, readonly),
            );
        }
        let [[a], [b]] = unmix([mixed], [b]);
        [a, b]
    }

    #[inline(always)]
    fn columns(self, weights: &[Quad], inputs: &[[Pair; LANES]]) -> [[i32; LANES]; 2] {
        let weights = weights[..weights.len().min(inputs.len())].as_ptr_range();
        let (mut mixed, mut b) = ([0; LANES], [0; LANES]);
        // SAFETY: the loop reads one aligned word of `weights` up to its end, which it keeps on the
        // stack, and three of `inputs` for each. The reserved and the high registers are saved and
        // restored.
        unsafe {
            asm!(
                "push {{r6, r7}}",
                "mov r3, r8", "mov r4, r9", "mov r5, r10", "mov r6, r11", "push {{r2-r6}}",
                "movs r3, #0", "mov r8, r3", "mov r9, r3", "mov r10, r3", "mov r11, r3",
                "mov r12, r3", "mov lr, r3",
                "b 3f",
                "2:", next_quad!(), lane!("r8", "r11"), lane!("r9", "r12"), lane!("r10", "lr"),
                "3:", "ldr r2, [sp]", "cmp r0, r2", "bne 2b",
                "mov r0, r8", "mov r1, r9", "mov r2, r10", "mov r3, r11", "add sp, #4",
                "pop {{r4-r7}}", "mov r8, r4", "mov r9, r5", "mov r10, r6", "mov r11, r7",
                "pop {{r6, r7}}", "mov r4, r12", "mov r5, lr",
                inout("r0") weights.start => mixed[0],
                inout("r1") inputs.as_ptr() => mixed[1],
                inout("r2") weights.end => mixed[2],
                out("r3") b[0], out("r4") b[1], out("r5") b[2],
                out("r12") _, out("lr") _,
                options(pure, readonly),
            );
        }
        unmix(mixed, b)
    }
}
