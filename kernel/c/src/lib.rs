//! The kernel's interface for C. `retinula.h` is generated from this crate.
//!
//! `model` opens and runs a model, `frame` brings a camera's frame to its input, and `learn` learns
//! from its output. Each function checks its pointers for null, and leaves all else to the kernel.
//!
//! The caller answers for the rest: a pointer leads to as many bytes as its length says, buffers
//! do not overlap, and what a structure borrows stays in place while the structure is used.

#![no_std]
#![allow(non_camel_case_types, reason = "the names are those of C")]
#![allow(clippy::missing_safety_doc, reason = "the rules above hold for every function")]

mod frame;
mod learn;
mod memory;
mod model;
mod status;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    #[cfg(feature = "forbid-panic")]
    {
        // SAFETY: nothing defines the function, so no program that could call it exists.
        unsafe extern "C" {
            /// cbindgen:ignore
            safe fn the_kernel_can_panic();
        }
        the_kernel_can_panic();
    }
    loop {
        core::hint::spin_loop();
    }
}
