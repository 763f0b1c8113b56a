//! The areas that the linker script in `build.rs` leaves for the model and its buffers.

#![allow(unsafe_code)]

use core::slice;
use core::sync::atomic::{AtomicBool, Ordering};

unsafe extern "C" {
    static _model_start: u8;
    static _model_end: u8;
    static mut _arena_start: u8;
    static mut _arena_end: u8;
}

/// The flash after the program. The model is at its start.
pub fn model() -> &'static [u8] {
    let (start, end) = (&raw const _model_start, &raw const _model_end);
    // SAFETY: the range is flash, which nothing writes to.
    unsafe { slice::from_raw_parts(start, end.addr() - start.addr()) }
}

/// The RAM between the statics and the stack. Later calls get none.
pub fn take_arena() -> &'static mut [u8] {
    static TAKEN: AtomicBool = AtomicBool::new(false);
    if TAKEN.load(Ordering::Relaxed) {
        return &mut [];
    }
    TAKEN.store(true, Ordering::Relaxed);
    let (start, end) = (&raw mut _arena_start, &raw mut _arena_end);
    // SAFETY: nothing else uses the range, and with no interrupts the flag hands it out once.
    unsafe { slice::from_raw_parts_mut(start, end.addr() - start.addr()) }
}

/// The lowest word of the stack.
pub fn stack_limit() -> *mut u32 {
    (&raw mut _arena_end).cast()
}
