//! Tiles for Arm's DSP extension: Cortex-M4, M7 and M33.
//!
//! `SMLAD` multiplies two pairs of halfwords and adds both products. It takes a quad as it is for
//! the mixed sum, and again after `SXTB16` has kept the second row alone, so four weights cost
//! three instructions. Nothing is loaded that is not used.
//!
//! The loops are unrolled, and a row enters one as far along as leaves a whole number of rounds.
//! `ADR` finds that place only in a function that is aligned to 4, which `.balign` sees to.
//! r6 and r7 are reserved by the compiler, so a block that needs them saves and restores them.

#![allow(unsafe_code)]

use core::arch::asm;

use super::{Entry, Merge, Pair, Rows, Runs, Tile, bytewise};

pub type Input = i16;
const LANES: usize = 3;

#[derive(Clone, Copy)]
pub struct Native;

/// One quad times one pair, in 12 bytes. The sums are in r3 and r4.
macro_rules! column_step {
    ($quad:literal, $pair:literal) => {
        concat!(
            concat!("smlad r3, ", $quad, ", ", $pair, ", r3\n"),
            concat!("sxtb16 ", $quad, ", ", $quad, "\n"),
            concat!("smlad r4, ", $quad, ", ", $pair, ", r4\n"),
        )
    };
}

/// Adds the rows' sums in r3 and r4 to those at r7, and moves r7 on.
macro_rules! add_to_sums {
    () => {
        "ldrd r5, r6, [r7]\n subs r3, r4\n add r5, r5, r3, asr #8\n add r6, r4\n stm r7!, {{r5, r6}}"
    };
}

/// One quad times the next three pairs, in 32 bytes. The sums are in r3 to r5, and r8 to r10.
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

/// Raises the six targets at r7 and moves it on: three to some sums, and three to others, perhaps negated.
macro_rules! raise {
    ([$a:literal, $b:literal, $c:literal], $compare:literal, $take:literal, [$d:literal, $e:literal, $f:literal]) => {
        concat!(
            "ldm r7, {{r1, r2, r6, r11, r12, lr}}\n",
            raise!("cmp", "movlt", "r1", $a),
            raise!("cmp", "movlt", "r2", $b),
            raise!("cmp", "movlt", "r6", $c),
            raise!($compare, $take, "r11", $d),
            raise!($compare, $take, "r12", $e),
            raise!($compare, $take, "lr", $f),
            "stm r7!, {{r1, r2, r6, r11, r12, lr}}",
        )
    };
    ($compare:literal, $take:literal, $target:literal, $sum:literal) => {
        concat!(
            $compare,
            " ",
            $target,
            ", ",
            $sum,
            "\n it lt\n",
            $take,
            " ",
            $target,
            ", ",
            $sum,
            "\n"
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
        let (later, targets) = (inputs.len() - 1, targets.as_mut_ptr());
        // SAFETY: for each pair of rows that has its targets, the loop reads all of `inputs`, and as
        // many quads, which `weights` holds.
        unsafe {
            asm!(
                "push {{r6, r7}}", "adr r6, 4f", "subs r4, r6, r4", "adds r4, #1",
                "push {{r1-r5, r8-r10}}",
                // The first step starts the sums. If the others are odd in number, lr has the first.
                "2:", "ldm sp, {{r1, r2, r3}}", "ldr r12, [r0]", "add r0, r3", "ldr lr, [r0], #4",
                "ldm r1!, {{r6, r7, r11}}",
                "smuad r3, r12, r6", "smuad r4, r12, r7", "smuad r5, r12, r11", "sxtb16 r12, r12",
                "smuad r8, r12, r6", "smuad r9, r12, r7", "smuad r10, r12, r11",
                "ldr pc, [sp, #12]",
                ".balign 4", "3:", ".rept 8",
                "ldrd r12, lr, [r0], #8", columns_step!("r12"), columns_step!("lr"),
                ".endr",
                "4:", "cmp r1, r2", "bne 3b",
                "sub r3, r8", "sub r4, r9", "sub r5, r10", "asrs r3, #8", "asrs r4, #8", "asrs r5, #8",
                "ldrd r6, r7, [sp, #16]", "tbb [pc, r6]",
                "9:", ".byte (20f - 9b) / 2, (21f - 9b) / 2, (22f - 9b) / 2, (23f - 9b) / 2",
                "20:", "stm r7!, {{r3, r4, r5, r8, r9, r10}}", "b 5f",
                "22:", "negs r6, r3", "rsb r11, r4, #0", "rsb r12, r5, #0",
                "stm r7!, {{r3, r4, r5, r6, r11, r12}}",
                "rsb r11, r8, #0", "rsb r12, r9, #0", "rsb lr, r10, #0",
                "stm r7!, {{r8, r9, r10, r11, r12, lr}}", "b 5f",
                "21:", raise!(["r3", "r4", "r5"], "cmp", "movlt", ["r8", "r9", "r10"]), "b 5f",
                "23:", raise!(["r3", "r4", "r5"], "cmn", "neglt", ["r3", "r4", "r5"]),
                raise!(["r8", "r9", "r10"], "cmn", "neglt", ["r8", "r9", "r10"]),
                "5:", "str r7, [sp, #20]", "ldrd r5, r6, [sp, #24]", "add r0, r5", "cmp r7, r6", "bne 2b",
                "add sp, #32", "pop {{r6, r7}}",
                inout("r0") weights.quads.as_ptr() => _,
                inout("r1") inputs.as_ptr() => _,
                inout("r2") inputs.as_ptr_range().end => _,
                inout("r3") later % 2 * 4 => _,
                inout("r4") later % 16 / 2 * 68 + later % 2 * 32 => _,
                inout("r5") merge.number() => _,
                inout("r8") targets => _,
                inout("r9") 4 * weights.pitch.wrapping_sub(inputs.len()) => _,
                inout("r10") targets.wrapping_add(pairs << merge.shift()) => _,
                out("r11") _, out("r12") _, out("lr") _,
            );
        }
        Some(())
    }

    #[inline(never)]
    fn column(self, weights: Rows, inputs: &[Pair], sums: &mut [[i32; 2]]) -> Option<()> {
        weights.hold(sums.len(), inputs.len())?;
        let sums = sums.as_mut_ptr_range();
        // SAFETY: for each element of `sums` the loop reads all of `inputs`, and as many quads, which
        // `weights` holds.
        unsafe {
            asm!(
                "push {{r6, r7}}", "adr r6, 5f", "subs r4, r6, r4", "adds r4, #1", "mov r7, r9",
                "push {{r1, r4, r5, r8, r10}}",
                "2:", "movs r3, #0", "movs r4, #0", "ldm sp, {{r1, pc}}",
                ".balign 4", "3:", ".rept 8",
                "ldm r0!, {{r5, r6, r8, r9}}", "ldm r1!, {{r10, r11, r12, lr}}",
                column_step!("r5", "r10"), column_step!("r6", "r11"),
                column_step!("r8", "r12"), column_step!("r9", "lr"),
                ".endr",
                "5:", "cmp r1, r2", "bne 3b",
                // Up to three steps are left.
                "add r5, sp, #8", "ldm r5, {{r8, r9, r10}}",
                "6:", "cmp r1, r10", "bne 7f",
                add_to_sums!(), "add r0, r8", "cmp r7, r9", "bne 2b", "b 8f",
                "7:", "ldr r5, [r0], #4", "ldr r6, [r1], #4", column_step!("r5", "r6"), "b 6b",
                "8:", "add sp, #20", "pop {{r6, r7}}",
                inout("r0") weights.quads.as_ptr() => _,
                inout("r1") inputs.as_ptr() => _,
                in("r2") inputs.as_ptr().wrapping_add(inputs.len() & !3),
                inout("r4") (inputs.len() / 4).checked_sub(1).map_or(0, |fours| (fours % 8 + 1) * 56) => _,
                inout("r5") 4 * weights.pitch.wrapping_sub(inputs.len()) => _,
                inout("r8") sums.end => _,
                inout("r9") sums.start => _,
                inout("r10") inputs.as_ptr_range().end => _,
                out("r3") _, out("r11") _, out("r12") _, out("lr") _,
            );
        }
        Some(())
    }

    #[inline(never)]
    fn sparse_column(
        self,
        weights: Rows,
        steps: usize,
        inputs: &[Entry],
        sums: &mut [[i32; 2]],
    ) -> Option<()> {
        weights.hold(sums.len(), steps)?;
        let inputs = inputs.as_chunks::<{ Entry::BATCH }>().0;
        inputs.first()?;
        inputs.as_flattened().iter().all(|entry| (entry.step as usize) < steps).then_some(())?;
        let sums = sums.as_mut_ptr_range();
        // SAFETY: for each element of `sums` the loop reads all of `inputs`, and the quads at their
        // steps, which `weights` holds.
        unsafe {
            asm!(
                "push {{r6, r7}}", "push {{r1, r3, r4}}", "mov r7, r5",
                "2:", "ldr r1, [sp]", "movs r3, #0", "movs r4, #0",
                "3:", "ldm r1!, {{r5, r6, r8, r9, r10, r11, r12, lr}}",
                "ldr r5, [r0, r5, lsl #2]", "ldr r8, [r0, r8, lsl #2]",
                "ldr r10, [r0, r10, lsl #2]", "ldr r12, [r0, r12, lsl #2]",
                column_step!("r5", "r6"), column_step!("r8", "r9"),
                column_step!("r10", "r11"), column_step!("r12", "lr"),
                "cmp r1, r2", "bne 3b",
                add_to_sums!(), "ldrd r5, r6, [sp, #4]", "add r0, r5", "cmp r7, r6", "bne 2b",
                "add sp, #12", "pop {{r6, r7}}",
                inout("r0") weights.quads.as_ptr() => _,
                inout("r1") inputs.as_ptr() => _,
                in("r2") inputs.as_ptr_range().end,
                inout("r3") 4 * weights.pitch => _,
                inout("r4") sums.end => _,
                inout("r5") sums.start => _,
                out("r8") _, out("r9") _, out("r10") _, out("r11") _, out("r12") _, out("lr") _,
            );
        }
        Some(())
    }

    fn widen(self, bytes: &[u8], pairs: &mut [Pair]) -> Option<()> {
        bytewise::widen(bytes, pairs)
    }

    fn totals(self, map: &[u8], runs: Runs, is_sum: bool, totals: &mut [u32]) -> Option<()> {
        bytewise::totals(map, runs, is_sum, totals)
    }

    #[inline(never)]
    fn gather(
        self,
        map: &[u8],
        &[first, second, third]: &[usize; LANES],
        window: Runs,
        columns: &mut [[Pair; LANES]],
    ) -> Option<()> {
        window.span(map.get(first.max(second).max(third)..)?)?;
        columns.get((window.count.checked_mul(window.length)? - 1) / 2)?;
        let start = map.as_ptr().wrapping_add(first);
        // SAFETY: the window is not empty, lies in `map` from each corner, and fits `columns`.
        unsafe {
            asm!(
                "2:", "ldrb r11, [r1, r2]", "ldrb r12, [r1, r3]", "ldrb r10, [r1], #1",
                "cmp r1, r4", "beq 4f",
                "3:", "ldrb lr, [r1, r2]", "orr r11, r11, lr, lsl #16",
                "ldrb lr, [r1, r3]", "orr r12, r12, lr, lsl #16",
                "ldrb lr, [r1], #1", "orr r10, r10, lr, lsl #16",
                "stm r0!, {{r10, r11, r12}}", "cmp r1, r4", "bne 2b",
                // A run ends with a step, or in the middle of one.
                "add r1, r8", "add r4, r9", "subs r5, #1", "bne 2b", "b 5f",
                "4:", "add r1, r8", "add r4, r9", "subs r5, #1", "bne 3b",
                "stm r0, {{r10, r11, r12}}",
                "5:",
                inout("r0") columns.as_mut_ptr() => _,
                inout("r1") start => _,
                in("r2") second.wrapping_sub(first),
                in("r3") third.wrapping_sub(first),
                inout("r4") start.wrapping_add(window.length) => _,
                inout("r5") window.count => _,
                in("r8") window.pitch.wrapping_sub(window.length),
                in("r9") window.pitch,
                out("r10") _, out("r11") _, out("r12") _, out("lr") _,
                options(nostack),
            );
        }
        Some(())
    }
}
