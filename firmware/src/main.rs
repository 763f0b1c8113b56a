//! Runs the model that follows it in flash, and answers the host over a UART.
//!
//! `runner` and `learning` serve the protocol on every board. Below them, `link` frames messages and
//! logs, `meter` measures cost and stack, and `memory` finds the model and its buffers. Only `arch`
//! and `boards` differ between chips. No interrupt is ever enabled.

#![no_std]
#![no_main]
#![deny(unsafe_code)]

mod arch;
mod boards;
mod learning;
mod link;
mod memory;
mod meter;
mod runner;

use retinula_kernel::protocol::{Refusal, Reply};

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    crash("panic")
}

/// Tells the host why the firmware stops.
fn crash(cause: &str) -> ! {
    defmt::error!("stopped by a {=str}", cause);
    link::send(&Reply::Refused(Refusal::Crashed));
    loop {
        core::hint::spin_loop();
    }
}
