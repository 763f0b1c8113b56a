//! Tiles for Helium: Cortex-M52, M55 and M85.
//!
//! `VMLAVA` adds the products of two whole vectors to one of the even registers, so a tile is one
//! column times as many rows as those can hold. It takes 8 halfwords, or 16 bytes where the
//! weights are packed for it. Loads and products take turns, which lets the core overlap them.
//!
//! Each function is a call of its own, since the compiler cannot be told that a block changes the
//! predicate register. r6 and r7 are reserved, so a block that needs them saves and restores them.

#![allow(unsafe_code)]

use core::arch::asm;

use super::{Merge, Pair, Rows, Runs, Scaling, Tile, bytewise, plain};
use crate::format::{Packing, Rescale, TABLE_LEN};

pub type Input = i16;
const LANES: usize = 1;

#[derive(Clone, Copy)]
pub struct Native;

/// Adds the next four quads at a pointer, times q0, to the mixed sum and to the second row's.
macro_rules! quads {
    ($pointer:literal, $mixed:literal, $b:literal) => {
        concat!(
            concat!("vldrh.u16 q1, [", $pointer, "], #16\n"),
            concat!("vmlava.s16 ", $mixed, ", q1, q0\n"),
            "vmovlb.s8 q1, q1\n",
            concat!("vmlava.s16 ", $b, ", q1, q0\n"),
        )
    };
}

/// Stores two rows' sums at r9 and moves it on, or adds them to what is there.
macro_rules! store {
    ($mixed:literal, $b:literal) => {
        concat!(
            concat!("subs ", $mixed, ", ", $b, "\n"),
            ".if {adds}\n ldrd r1, r3, [r9]\n",
            concat!("add ", $mixed, ", r1, ", $mixed, ", asr #8\n add ", $b, ", r3\n"),
            concat!(".else\n asrs ", $mixed, ", #8\n.endif\n"),
            concat!("strd ", $mixed, ", ", $b, ", [r9], #8\n"),
        )
    };
}

/// Adds the next 16 weights of each row, times a vector, to that row's sum. It takes 8 bytes a row.
macro_rules! bytes {
    ($inputs:literal, $sums:literal) => {
        concat!(
            concat!(".irp sum, ", $sums, "\n"),
            concat!("vldrb.u8 q1, [r1], #16\n vmlava.u8 \\sum, q1, ", $inputs, "\n"),
            ".endr\n",
        )
    };
}

/// Raises the four sums at r9 to those in some registers, and moves it on.
macro_rules! raise {
    ($a:literal, $b:literal, $c:literal, $d:literal) => {
        concat!(
            concat!(
                "vmov q0[2], q0[0], ",
                $a,
                ", ",
                $c,
                "\n vmov q0[3], q0[1], ",
                $b,
                ", ",
                $d,
                "\n"
            ),
            "vldrw.u32 q1, [r9]\n vmax.s32 q0, q0, q1\n vstrw.32 q0, [r9], #16",
        )
    };
}

impl Tile<LANES> for Native {
    const HAS_VECTORS: bool = true;
    const MULTIPLIES_BYTES: bool = true;
    const MERGES: bool = false;

    fn columns(
        self,
        weights: Rows,
        inputs: &[[Pair; LANES]],
        targets: &mut [[i32; LANES]],
        merge: Merge,
    ) -> Option<()> {
        (merge == Merge::SET).then_some(())?;
        product::<0>(weights, inputs.as_flattened(), targets.as_flattened_mut().as_chunks_mut().0)
    }

    fn column(self, weights: Rows, inputs: &[Pair], sums: &mut [[i32; 2]]) -> Option<()> {
        product::<1>(weights, inputs, sums)
    }

    /// The weights are stored with 128 added, so each sum starts at -128 times that of the inputs.
    #[inline(never)]
    fn byte_columns(
        self,
        weights: &[u8],
        inputs: &[u8],
        columns: Runs,
        sums: &mut [[i32; 2]],
        raises: bool,
    ) -> Option<()> {
        const { assert!(Packing::BLOCK == 16 && Packing::GROUP == 8) };
        columns.span(inputs)?;
        let whole = (columns.length - 1) / 16;
        (sums.len().checked_mul(whole + 1)? <= weights.len() / 32).then_some(())?;
        let (groups, sums) = (sums.len() / 4, sums.as_mut_ptr_range());
        // SAFETY: for each row of `sums` the loops read `whole + 1` vectors of `weights`, which has them.
        // They read `whole` vectors of each column, which lies in `inputs`, and its rest under a predicate.
        unsafe {
            asm!(
                "push {{r0-r4, r6, r7, r9, r10}}", "sub sp, #32",
                "vctp.8 r12", "adr r7, 5f", "sub r7, r8",
                // A column's last vector stays in q2, and the start of its sums on the stack.
                "2:", "vpst", "vldrbt.u8 q2, [r5]", "vaddv.u8 r0, q2",
                "mov r3, r11", "subs r2, r5, r3", "lsrs r2, #4", "wls lr, r2, 21f",
                "20:", "vldrb.u8 q0, [r3], #16", "vaddva.u8 r0, q0", "le lr, 20b",
                "21:", "negs r0, r0", "lsls r0, #7", "vdup.32 q0, r0",
                "vstrw.32 q0, [sp]", "vstrw.32 q0, [sp, #16]", "b 23f",
                // Eight rows at a time. They enter the loop as far along as leaves whole rounds.
                "3:", "ldm sp, {{r0, r2, r4, r6, r8, r10, r12, lr}}", "mov r3, r11", "mov pc, r7",
                ".balign 4", "4:", ".rept 4",
                "vldrb.u8 q0, [r3], #16", bytes!("q0", "r0, r2, r4, r6, r8, r10, r12, lr"),
                ".endr",
                "5:", "cmp r3, r5", "bne 4b", bytes!("q2", "r0, r2, r4, r6, r8, r10, r12, lr"),
                "ldr r3, [sp, #32]", "cbnz r3, 22f",
                "stm r9!, {{r0, r2, r4, r6, r8, r10, r12, lr}}", "b 23f",
                "22:", raise!("r0", "r2", "r4", "r6"), raise!("r8", "r10", "r12", "lr"),
                "23:", "ldr r4, [sp, #48]", "cmp r9, r4", "bne 3b",
                "ldr r4, [sp, #64]", "cmp r9, r4", "beq 9f",
                // Then two at a time.
                "6:", "ldrd r0, r2, [sp]", "mov r3, r11", "b 8f",
                "7:", "vldrb.u8 q0, [r3], #16", bytes!("q0", "r0, r2"),
                "8:", "cmp r3, r5", "bne 7b", bytes!("q2", "r0, r2"),
                "ldr r3, [sp, #32]", "cbz r3, 24f", "ldrd r6, r8, [r9]",
                "cmp r0, r6", "csel r0, r0, r6, gt", "cmp r2, r8", "csel r2, r2, r8, gt",
                "24:", "strd r0, r2, [r9], #8", "cmp r9, r4", "bne 6b",
                // The next column raises the sums.
                "9:", "ldrd r2, r3, [sp, #40]", "add r5, r3", "add r11, r3", "ldr r9, [sp, #60]",
                "ldr r1, [sp, #36]", "str r1, [sp, #32]", "subs r2, #1", "str r2, [sp, #40]", "bne 2b",
                "ldrd r6, r7, [sp, #52]", "add sp, #68",
                in("r0") u32::from(raises),
                in("r1") weights.as_ptr(),
                in("r2") columns.count,
                in("r3") columns.pitch,
                inout("r4") sums.start.wrapping_add(4 * groups) => _,
                inout("r5") inputs.as_ptr().wrapping_add(16 * whole) => _,
                inout("r8") whole % 4 * 68 => _,
                inout("r9") sums.start => _,
                inout("r10") sums.end => _,
                inout("r11") inputs.as_ptr() => _,
                in("r12") columns.length - 16 * whole,
                clobber_abi("C"),
            );
        }
        Some(())
    }

    #[inline(never)]
    fn scale(
        self,
        columns: &mut [[Pair; LANES]],
        scaling: impl Fn(u32, u32) -> Scaling,
    ) -> Option<()> {
        columns.first()?;
        let (sum, squares);
        // SAFETY: the loop's predicate keeps it within `columns`, which is not empty.
        unsafe {
            asm!(
                "dlstp.16 lr, r3",
                "2:", "vldrh.u16 q0, [r1], #16", "vaddva.u16 r0, q0", "vmlava.u16 r2, q0, q0", "letp lr, 2b",
                inout("r0") 0 => sum,
                in("r1") columns.as_ptr(),
                inout("r2") 0 => squares,
                in("r3") 2 * columns.len(),
                clobber_abi("C"),
                options(nostack),
            );
        }
        let Scaling { multiplier, offset, shift, level } = scaling(sum, squares);
        // SAFETY: as above.
        unsafe {
            asm!(
                "vdup.32 q1, r2", "dlstp.32 lr, r1",
                "2:", "vldrh.u32 q0, [r0]", "vmlas.u32 q0, q1, r3", "vshl.s32 q0, r4",
                "vadd.i32 q0, q0, r12", "vstrh.32 q0, [r0], #8", "letp lr, 2b",
                in("r0") columns.as_mut_ptr(),
                in("r1") 2 * columns.len(),
                in("r2") multiplier,
                in("r3") offset,
                in("r4") shift.wrapping_neg(),
                in("r12") level,
                clobber_abi("C"),
                options(nostack),
            );
        }
        Some(())
    }

    /// A level is the low bits of a product's high word, over the top bits of its low word.
    #[inline(never)]
    fn activate(
        self,
        sums: &[i32],
        rescales: &[Rescale],
        table: Option<&[u8; TABLE_LEN]>,
        output: &mut [u8],
    ) -> Option<()> {
        let count = sums.len().min(rescales.len()).min(output.len());
        let last = count.checked_sub(4)?;
        // SAFETY: each round takes four channels, and the last takes the last four. A level is clamped
        // before it is looked up.
        unsafe {
            asm!(
                "vmov.i32 q3, #0", "dls lr, r4",
                "2:", "vld20.32 {{q0, q1}}, [r1]", "vld21.32 {{q0, q1}}, [r1]!",
                "vldrw.u32 q2, [r0], #16", "vadd.i32 q0, q0, q2",
                "vmulh.s32 q2, q0, q1", "vmul.i32 q0, q0, q1", "vshr.u32 q0, q0, #28", "vsli.32 q0, q2, #4",
                "vdup.32 q1, r12", "vmax.s32 q0, q0, q3", "vmin.s32 q1, q0, q1",
                "cbz r3, 3f", "vldrb.u32 q0, [r3, q1]", "vstrb.32 q0, [r2], #4", "le lr, 2b", "b 4f",
                "3:", "vstrb.32 q1, [r2], #4", "le lr, 2b",
                "4:", "cbz r5, 5f", "sub r0, r0, r5, lsl #2", "sub r1, r1, r5, lsl #3", "subs r2, r5",
                "movs r5, #0", "mov lr, #1", "b 2b",
                "5:",
                in("r0") sums.as_ptr(),
                in("r1") rescales.as_ptr(),
                in("r2") output.as_mut_ptr(),
                in("r3") table.map_or(core::ptr::null(), |table| table.as_ptr()),
                in("r4") count / 4,
                inout("r5") last.wrapping_neg() % 4 => _,
                in("r12") if table.is_some() { TABLE_LEN - 1 } else { 255 },
                clobber_abi("C"),
                options(nostack),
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
        &[corner]: &[usize; LANES],
        window: Runs,
        columns: &mut [[Pair; LANES]],
    ) -> Option<()> {
        let map = window.span(map.get(corner..)?)?;
        *columns.get_mut((window.count.checked_mul(window.length)? - 1) / 2)? = [Pair([0; 2])];
        // SAFETY: the window is not empty, lies in `map`, and fits `columns`. The loop's predicate
        // keeps each access within a run.
        unsafe {
            asm!(
                "2:", "mov r4, r1", "mov r5, r0", "dlstp.16 lr, r2",
                "3:", "vldrb.u16 q0, [r4], #8", "vstrh.16 q0, [r5], #16", "letp lr, 3b",
                "add r1, r12", "add r0, r0, r2, lsl #1", "subs r3, #1", "bne 2b",
                in("r0") columns.as_mut_ptr(),
                in("r1") map.as_ptr(),
                in("r2") window.length,
                in("r3") window.count,
                in("r12") window.pitch,
                out("r4") _, out("r5") _,
                clobber_abi("C"),
                options(nostack),
            );
        }
        Some(())
    }

    #[inline(never)]
    fn copy(self, map: &[u8], window: Runs, copy: &mut [u8]) -> Option<()> {
        window.span(map)?;
        copy.get(window.count.checked_mul(window.length)? - 1)?;
        // SAFETY: as in `gather`. Each round copies the same 16 bytes of all runs, or those left.
        unsafe {
            asm!(
                "mov r8, r2",
                "2:", "mov r4, r1", "mov r5, r0", "vctp.8 r8", "dls lr, r3",
                "3:", "vpstt", "vldrbt.u8 q0, [r4]", "vstrbt.8 q0, [r5]",
                "add r4, r12", "add r5, r2", "le lr, 3b",
                "adds r0, #16", "adds r1, #16", "subs r8, #16", "bgt 2b",
                in("r0") copy.as_mut_ptr(),
                in("r1") map.as_ptr(),
                in("r2") window.length,
                in("r3") window.count,
                in("r12") window.pitch,
                out("r4") _, out("r5") _, out("r8") _,
                clobber_abi("C"),
                options(nostack),
            );
        }
        Some(())
    }

    #[inline(never)]
    fn merge(
        self,
        targets: &mut [[i32; LANES]],
        sums: &[[i32; LANES]],
        merge: Merge,
    ) -> Option<()> {
        if !merge.negates {
            targets.get(sums.len().checked_sub(1)?)?;
            // SAFETY: there are sums, and there is a target for each.
            unsafe {
                asm!(
                    "dlstp.32 lr, r2",
                    "2:", "vldrw.u32 q0, [r1], #16", "vldrw.u32 q1, [r3], #16", "vmax.s32 q0, q0, q1",
                    "vstrw.32 q0, [r0], #16", "letp lr, 2b",
                    in("r0") targets.as_mut_ptr(),
                    in("r1") sums.as_ptr(),
                    in("r2") sums.len(),
                    in("r3") if merge.raises { targets.as_ptr() } else { sums.as_ptr() },
                    clobber_abi("C"),
                    options(nostack),
                );
            }
            return Some(());
        }
        let (vectors, rest) = sums.as_chunks::<4>();
        let (targets, later) = targets.split_at_mut_checked(8 * vectors.len())?;
        // SAFETY: there are two vectors of targets for each of `vectors`.
        unsafe {
            asm!(
                "cbnz r3, 3f", "wls lr, r2, 5f",
                "2:", "vldrw.u32 q0, [r1], #16", "vneg.s32 q1, q0",
                "vst20.32 {{q0, q1}}, [r0]", "vst21.32 {{q0, q1}}, [r0]!", "le lr, 2b", "b 5f",
                "3:", "wls lr, r2, 5f",
                "4:", "vldrw.u32 q2, [r1], #16", "vneg.s32 q3, q2",
                "vld20.32 {{q0, q1}}, [r0]", "vld21.32 {{q0, q1}}, [r0]",
                "vmax.s32 q0, q0, q2", "vmax.s32 q1, q1, q3",
                "vst20.32 {{q0, q1}}, [r0]", "vst21.32 {{q0, q1}}, [r0]!", "le lr, 4b",
                "5:",
                in("r0") targets.as_mut_ptr(),
                in("r1") vectors.as_ptr(),
                in("r2") vectors.len(),
                in("r3") u32::from(merge.raises),
                clobber_abi("C"),
                options(nostack),
            );
        }
        plain::merge(later, rest, merge)
    }
}

/// Three pairs of rows at a time, and then single pairs. If `ADDS` is 0, the sums are replaced.
#[inline(never)]
fn product<const ADDS: u32>(weights: Rows, inputs: &[Pair], sums: &mut [[i32; 2]]) -> Option<()> {
    weights.hold(sums.len(), inputs.len())?;
    let (groups, sums) = (sums.len() / 3, sums.as_mut_ptr_range());
    // SAFETY: for each element of `sums` the loops read all of `inputs`, and as many quads, which
    // `weights` holds. Their predicate keeps the last vectors within those.
    unsafe {
        asm!(
            "push {{r0-r3, r6, r7}}", "b 4f",
            "2:", "ldrd r7, r0, [sp]", "mov r1, r11", "add r3, r1, r12", "add r5, r3, r12",
            "add r11, r5, r12", "dlstp.16 lr, r0",
            ".irp sum, r0, r2, r4, r6, r8, r10", "mov \\sum, #0", ".endr",
            "3:", "vldrh.u16 q0, [r7], #16",
            quads!("r1", "r0", "r2"), quads!("r3", "r4", "r6"), quads!("r5", "r8", "r10"),
            "letp lr, 3b",
            store!("r0", "r2"), store!("r4", "r6"), store!("r8", "r10"),
            "4:", "ldr r0, [sp, #8]", "cmp r9, r0", "bne 2b", "b 7f",
            "5:", "ldrd r7, r0, [sp]", "mov r1, r11", "add r11, r12",
            "dlstp.16 lr, r0", "movs r0, #0", "movs r2, #0",
            "6:", "vldrh.u16 q0, [r7], #16", quads!("r1", "r0", "r2"), "letp lr, 6b",
            store!("r0", "r2"),
            "7:", "ldr r0, [sp, #12]", "cmp r9, r0", "bne 5b",
            "add sp, #16", "pop {{r6, r7}}",
            adds = const ADDS,
            in("r0") inputs.as_ptr(),
            in("r1") 2 * inputs.len(),
            in("r2") sums.start.wrapping_add(3 * groups),
            in("r3") sums.end,
            inout("r9") sums.start => _,
            inout("r11") weights.quads.as_ptr() => _,
            in("r12") 4 * weights.pitch,
            out("r4") _, out("r5") _, out("r8") _, out("r10") _,
            clobber_abi("C"),
        );
    }
    Some(())
}
