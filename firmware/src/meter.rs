//! Measuring what the kernel costs: instructions or ticks, stack, and no RAM beyond what it states.

use crate::boards::{Board, Chip};
use crate::{arch, memory};
use retinula_kernel::protocol::GUARD;

/// Times spans of code.
#[derive(Clone, Copy)]
pub struct Stopwatch {
    /// Whether the counter follows instructions, as under QEMU, and not time.
    pub counts_instructions: bool,
}

impl Stopwatch {
    /// Times a loop of known length. On silicon its branch takes longer than its other
    /// instructions, and the counter has another rate, so the count comes out wrong.
    pub fn calibrate() -> Self {
        const ROUNDS: u32 = 25_000;
        let start = Chip::ticks();
        arch::spin(ROUNDS);
        let counted = Self { counts_instructions: true }.since(start);
        Self { counts_instructions: counted.abs_diff(ROUNDS * arch::SPIN_INSTRUCTIONS) < 32 }
    }

    /// The instructions or ticks since the counter read `start`.
    pub fn since(self, start: u32) -> u32 {
        let ticks = Chip::ticks().wrapping_sub(start);
        let rate = Chip::TICKS_PER_1000_INSTRUCTIONS;
        if self.counts_instructions {
            ticks / rate * 1000 + ticks % rate * 1000 / rate
        } else {
            ticks
        }
    }
}

/// The bytes around the kernel's buffers.
pub struct Guards([&'static mut [u8]; 3]);

impl Guards {
    pub fn new(mut places: [&'static mut [u8]; 3]) -> Self {
        places.iter_mut().for_each(|place| place.copy_from_slice(&GUARD));
        Self(places)
    }

    /// The compiler must not assume that what the kernel was never given is unchanged.
    pub fn are_intact(&self) -> bool {
        core::hint::black_box(&self.0).iter().all(|place| **place == GUARD)
    }
}

/// Calls `work` and gives the bytes of stack that it used, found by painting the free stack.
#[allow(unsafe_code)]
#[inline(always)]
pub fn with_stack_use<R>(work: impl FnOnce() -> R) -> (R, u32) {
    const PAINT: u32 = 0x5AFE_57AC;

    #[inline(never)]
    fn call<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    let top = arch::stack_pointer();
    let mut word = top;
    while word > memory::stack_limit() {
        word = word.wrapping_sub(1);
        // SAFETY: the word lies below the stack pointer, and no interrupt can push onto it.
        unsafe { word.write_volatile(PAINT) };
    }
    let result = call(work);
    // SAFETY: these are the words painted above.
    while word < top && unsafe { word.read_volatile() } == PAINT {
        word = word.wrapping_add(1);
    }
    if word <= memory::stack_limit() {
        crate::crash("stack overflow");
    }
    (result, (top.addr() - word.addr()) as u32)
}
