//! Loops on four bytes of a word at a time, for every Arm core that has the DSP extension.

#![allow(unsafe_code)]

use core::arch::asm;

use super::{Pair, Runs, plain};

/// The most bytes whose sum fits a halfword.
const MOST_SUMMED: usize = 257;

#[inline(never)]
pub fn widen(bytes: &[u8], pairs: &mut [Pair]) -> Option<()> {
    let (whole, rest) = bytes.as_chunks::<8>();
    let (fours, last) = pairs.split_at_mut_checked(4 * whole.len())?;
    // SAFETY: `fours` has four pairs for each eight bytes of `whole`. These cores load words from any address.
    unsafe {
        asm!(
            "b 3f",
            "2:", ".rept 2", "ldr r3, [r1], #4", "uxtb16 r4, r3", "uxtb16 r3, r3, ror #8",
            "pkhtb r5, r3, r4, asr #16", "pkhbt r4, r4, r3, lsl #16", "stm r0!, {{r4, r5}}", ".endr",
            "3:", "subs r2, #1", "bhs 2b",
            inout("r0") fours.as_mut_ptr() => _,
            inout("r1") whole.as_ptr() => _,
            inout("r2") whole.len() => _,
            out("r3") _, out("r4") _, out("r5") _,
            options(nostack),
        );
    }
    plain::widen::<1>(rest, last)
}

#[inline(never)]
pub fn totals(map: &[u8], runs: Runs, is_sum: bool, totals: &mut [u32]) -> Option<()> {
    let channels = totals.len();
    if channels < 4 || runs.length.wrapping_sub(channels) > channels.saturating_mul(MOST_SUMMED - 1)
    {
        return plain::totals::<1>(map, runs, is_sum, totals);
    }
    let map = runs.span(map)?;
    // SAFETY: the runs lie in `map`, and have at least one pixel. Each is read from its last pixel back, in
    // four of its channels, and those of the last round are the last four. r6 and r7 are saved and restored.
    unsafe {
        asm!(
            "push {{r0-r3, r6, r7}}",
            // lr is the first channel of a round.
            "2:", "sub r0, r12, #4", "cmp lr, r0", "it hi", "movhi lr, r0",
            "ldm sp, {{r4, r5, r6}}", "add r4, lr", "movs r0, #0", "cbnz r6, 5f",
            // A subtraction of bytes sets the flags that `SEL` chooses by.
            "3:", "mov r6, r8",
            "4:", "ldr r7, [r4, r6]", "usub8 r1, r7, r0", "sel r0, r7, r0", "subs r6, r12", "bhs 4b",
            "add r4, r9", "subs r5, #1", "bne 3b",
            "lsrs r3, r0, #24", "ubfx r2, r0, #16, #8", "ubfx r1, r0, #8, #8", "uxtb r0, r0", "b 8f",
            "5:", "movs r1, #0", "movs r2, #0", "movs r3, #0",
            "6:", "ldr r7, [r4]", "uxtb16 r10, r7", "uxtb16 r11, r7, ror #8", "movs r6, r8", "beq 9f",
            "7:", "ldr r7, [r4, r6]", "uxtab16 r10, r10, r7", "uxtab16 r11, r11, r7, ror #8",
            "subs r6, r12", "bhi 7b",
            "9:", "uxtah r0, r0, r10", "uxtah r1, r1, r11",
            "add r2, r2, r10, lsr #16", "add r3, r3, r11, lsr #16", "add r4, r9", "subs r5, #1", "bne 6b",
            "8:", "ldr r4, [sp, #12]", "add r4, r4, lr, lsl #2", "stm r4!, {{r0-r3}}",
            "add lr, #4", "cmp lr, r12", "blo 2b",
            "add sp, #16", "pop {{r6, r7}}",
            inout("r0") map.as_ptr() => _,
            inout("r1") runs.count => _,
            inout("r2") u32::from(is_sum) => _,
            inout("r3") totals.as_mut_ptr() => _,
            in("r8") runs.length - channels,
            in("r9") runs.pitch,
            in("r12") channels,
            inout("lr") 0 => _,
            out("r4") _, out("r5") _, out("r10") _, out("r11") _,
        );
    }
    Some(())
}
