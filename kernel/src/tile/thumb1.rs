//! Tiles for Cortex-M0, M0+ and M23.
//!
//! These cores multiply only in r0 to r7, and a product replaces one of its factors. So the sums
//! live in the high registers, and the inputs are whole words, which need no unpacking.
//!
//! The loops are unrolled, and a row enters one as far along as leaves a whole number of rounds.
//! The compiler reserves r6 and r7 and cannot pass r8 to r11, so each block saves and restores those
//! that it needs.

#![allow(unsafe_code)]

use core::arch::asm;

use super::{Merge, Pair, Rows, Runs, Tile};

pub type Input = i32;
const LANES: usize = 2;

#[derive(Clone, Copy)]
pub struct Native;

/// Adds a quad times the next pair to r8 and r9, in 26 bytes.
macro_rules! column_step {
    ($quad:literal) => {
        concat!(
            "ldm r1!, {{r6, r7}}\n",
            concat!("sxth r5, ", $quad, "\n muls r5, r6, r5\n add r8, r5\n"),
            concat!("sxtb r5, ", $quad, "\n muls r5, r6, r5\n add r9, r5\n"),
            concat!("asrs r5, ", $quad, ", #16\n sxtb r6, r5\n"),
            "muls r5, r7, r5\n add r8, r5\n muls r6, r7, r6\n add r9, r6\n",
        )
    };
}

/// Raises two targets, at an offset from r6, to two sums.
macro_rules! raise {
    ($first:literal, $second:literal, $offset:literal) => {
        concat!(raise!($first, [$offset, 0]), raise!($second, [$offset, 4]))
    };
    ($sum:literal, [$offset:literal, $more:literal]) => {
        concat!(
            concat!("ldr r7, [r6, #", $offset, " + ", $more, "]\n cmp r7, ", $sum, "\n bge 20f\n"),
            concat!("str ", $sum, ", [r6, #", $offset, " + ", $more, "]\n 20:\n"),
        )
    };
}

impl Tile<LANES> for Native {
    #[inline(never)]
    fn columns(
        self,
        weights: Rows,
        inputs: &[[Pair; LANES]],
        targets: &mut [[i32; LANES]],
        merge: Merge,
    ) -> Option<()> {
        let pairs = targets.len() >> merge.shift();
        weights.hold(pairs, inputs.len())?;
        let targets = targets.as_mut_ptr();
        // SAFETY: for each pair of rows that has its targets, the loop reads all of `inputs`, and as
        // many quads, which `weights` holds. A step takes 16 bytes, so their count has two bits to spare.
        unsafe {
            asm!(
                "push {{r6, r7}}", "mov r6, r8", "mov r7, r9", "push {{r6, r7}}",
                "mov r6, r10", "mov r7, r11", "push {{r6, r7}}",
                // r2 has the steps, and under them the number of the merge.
                "lsls r6, r2, #30", "lsrs r6, #30", "lsrs r2, #2", "push {{r1, r3-r6}}",
                "lsls r3, r2, #4", "adds r3, r1", "mov r12, r3",
                "negs r2, r2", "lsls r2, #28", "lsrs r2, #28", "movs r3, #48", "muls r2, r3, r2",
                "adr r3, 3f", "adds r3, r2", "mov lr, r3",
                "2:", "ldr r1, [sp]", "movs r2, #0",
                "mov r8, r2", "mov r9, r2", "mov r10, r2", "mov r11, r2", "mov pc, lr",
                // A step takes 48 bytes. r4 and r5 are the first lane's pair, and r6 and r7 the second's.
                ".balign 4", "3:", ".rept 16",
                "ldm r0!, {{r2}}", "ldm r1!, {{r4-r7}}",
                "sxth r3, r2", "muls r3, r4, r3", "add r8, r3",
                "sxth r3, r2", "muls r3, r6, r3", "add r9, r3",
                "sxtb r3, r2", "muls r4, r3, r4", "add r10, r4", "muls r6, r3, r6", "add r11, r6",
                "asrs r3, r2, #16", "muls r3, r5, r3", "add r8, r3",
                "asrs r2, #16", "sxtb r3, r2", "muls r2, r7, r2", "add r9, r2",
                "muls r5, r3, r5", "add r10, r5", "muls r7, r3, r7", "add r11, r7",
                ".endr",
                "cmp r1, r12", "beq 4f", "b 3b",
                "4:", "mov r2, r8", "mov r3, r9", "mov r4, r10", "mov r5, r11",
                "subs r2, r4", "subs r3, r5", "asrs r2, #8", "asrs r3, #8",
                "ldr r6, [sp, #8]", "ldr r7, [sp, #16]", "lsrs r7, #1", "bcs 7f", "bne 6f",
                "stm r6!, {{r2-r5}}", "b 5f",
                "6:", "stm r6!, {{r2, r3}}", "negs r2, r2", "negs r3, r3", "stm r6!, {{r2-r5}}",
                "negs r4, r4", "negs r5, r5", "stm r6!, {{r4, r5}}", "b 5f",
                "7:", "bne 8f", raise!("r2", "r3", 0), raise!("r4", "r5", 8), "adds r6, #16", "b 5f",
                "8:", raise!("r2", "r3", 0), raise!("r4", "r5", 16),
                "negs r2, r2", "negs r3, r3", "negs r4, r4", "negs r5, r5",
                raise!("r2", "r3", 8), raise!("r4", "r5", 24), "adds r6, #32",
                "5:", "str r6, [sp, #8]", "ldr r1, [sp, #4]", "adds r0, r1", "ldr r7, [sp, #12]",
                "cmp r6, r7", "beq 9f", "b 2b",
                "9:", "add sp, #20", "pop {{r2-r7}}",
                "mov r10, r2", "mov r11, r3", "mov r8, r4", "mov r9, r5",
                inout("r0") weights.quads.as_ptr() => _,
                inout("r1") inputs.as_ptr() => _,
                inout("r2") inputs.len() << 2 | merge.number() as usize => _,
                inout("r3") 4 * weights.pitch.wrapping_sub(inputs.len()) => _,
                inout("r4") targets => _,
                inout("r5") targets.wrapping_add(pairs << merge.shift()) => _,
                out("r12") _, out("lr") _,
            );
        }
        Some(())
    }

    #[inline(never)]
    fn column(self, weights: Rows, inputs: &[Pair], sums: &mut [[i32; 2]]) -> Option<()> {
        weights.hold(sums.len(), inputs.len())?;
        let (sums, singles) = (sums.as_mut_ptr_range(), inputs.len() % 3);
        let words = [
            inputs.as_ptr().wrapping_add(singles).addr(),
            inputs.as_ptr_range().end.addr(),
            (inputs.len() / 3).wrapping_neg() % 8 * 80,
        ];
        // SAFETY: for each element of `sums` the loop reads all of `inputs`, and as many quads, which
        // `weights` holds.
        unsafe {
            asm!(
                "push {{r6, r7}}", "mov r6, r8", "mov r7, r9", "push {{r6, r7}}",
                "mov r6, r10", "push {{r1, r3-r6}}",
                "ldm r2, {{r2, r3, r4}}", "mov r10, r2", "mov r12, r3",
                "adr r3, 6f", "adds r3, r4", "mov lr, r3",
                // Single steps come first, until threes are left.
                "2:", "ldr r1, [sp]", "movs r2, #0", "mov r8, r2", "mov r9, r2",
                "3:", "cmp r1, r10", "beq 4f", "ldm r0!, {{r2}}", column_step!("r2"), "b 3b",
                "4:", "cmp r1, r12", "beq 5f", "mov pc, lr",
                "5:", "b 7f",
                ".balign 4", "6:", ".rept 8",
                "ldm r0!, {{r2, r3, r4}}", column_step!("r2"), column_step!("r3"), column_step!("r4"),
                ".endr",
                "cmp r1, r12", "beq 7f", "b 6b",
                "7:", "add r1, sp, #4", "ldm r1, {{r1, r6, r7}}", "ldr r2, [r6]", "ldr r3, [r6, #4]",
                "mov r4, r8", "mov r5, r9", "subs r4, r5", "asrs r4, #8", "adds r2, r4", "adds r3, r5",
                "stm r6!, {{r2, r3}}", "str r6, [sp, #8]",
                "adds r0, r1", "cmp r6, r7", "beq 8f", "b 2b",
                "8:", "add sp, #16", "pop {{r3-r7}}", "mov r10, r3", "mov r8, r4", "mov r9, r5",
                inout("r0") weights.quads.as_ptr() => _,
                inout("r1") inputs.as_ptr() => _,
                inout("r2") &words => _,
                inout("r3") 4 * weights.pitch.wrapping_sub(inputs.len()) => _,
                inout("r4") sums.start => _,
                inout("r5") sums.end => _,
                out("r12") _, out("lr") _,
            );
        }
        Some(())
    }

    #[inline(never)]
    fn gather(
        self,
        map: &[u8],
        &[first, second]: &[usize; LANES],
        window: Runs,
        columns: &mut [[Pair; LANES]],
    ) -> Option<()> {
        let span = window.span(map.get(first.max(second)..)?)?.len();
        (window.length <= window.pitch).then_some(())?;
        columns.get((window.count * window.length - 1) / 2)?;
        let start = map.as_ptr().wrapping_add(first);
        // SAFETY: the window is not empty, lies in `map` from each corner, and fits `columns`.
        unsafe {
            asm!(
                "push {{r3, r6, r7}}", "mov r12, r4", "mov lr, r5", "adds r3, r1, r3",
                "2:", "ldrb r4, [r1]", "ldrb r6, [r1, r2]", "adds r1, #1", "cmp r1, r3", "beq 4f",
                "3:", "ldrb r5, [r1]", "ldrb r7, [r1, r2]", "adds r1, #1",
                "stm r0!, {{r4-r7}}", "cmp r1, r3", "bne 2b",
                // A run ends with a step, or in the middle of one.
                "cmp r1, lr", "beq 6f", "add r3, r12", "ldr r1, [sp]", "subs r1, r3, r1", "b 2b",
                "4:", "cmp r1, lr", "beq 5f", "add r3, r12", "ldr r1, [sp]", "subs r1, r3, r1", "b 3b",
                "5:", "movs r5, #0", "movs r7, #0", "stm r0!, {{r4-r7}}",
                "6:", "pop {{r3, r6, r7}}",
                inout("r0") columns.as_mut_ptr() => _,
                inout("r1") start => _,
                in("r2") second.wrapping_sub(first),
                in("r3") window.length,
                inout("r4") window.pitch => _,
                inout("r5") start.wrapping_add(span) => _,
                out("r12") _, out("lr") _,
            );
        }
        Some(())
    }
}
