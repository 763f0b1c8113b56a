use core::arch::asm;

use cortex_m_rt::{ExceptionFrame, entry, exception};

#[entry]
fn main() -> ! {
    crate::runner::serve()
}

#[exception]
unsafe fn HardFault(_: &ExceptionFrame) -> ! {
    crate::crash("hard fault")
}

#[inline(always)]
pub fn stack_pointer() -> *mut u32 {
    let pointer;
    // SAFETY: this only reads a register.
    unsafe { asm!("mov {}, sp", out(reg) pointer, options(nomem, nostack)) };
    pointer
}

/// Runs a loop of known length. `rounds` must not be 0.
#[inline(always)]
pub fn spin(rounds: u32) {
    // SAFETY: this changes one register and the flags.
    unsafe { asm!("2:", "nop", "nop", "subs r0, #1", "bne 2b", inout("r0") rounds => _) };
}
