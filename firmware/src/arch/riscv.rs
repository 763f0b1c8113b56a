use core::arch::asm;

#[riscv_rt::entry]
fn main() -> ! {
    crate::runner::serve()
}

#[unsafe(export_name = "ExceptionHandler")]
extern "C" fn exception(_: &riscv_rt::TrapFrame) -> ! {
    crate::crash("trap")
}

#[inline(always)]
pub fn stack_pointer() -> *mut u32 {
    let pointer;
    // SAFETY: this only reads a register.
    unsafe { asm!("mv {}, sp", out(reg) pointer, options(nomem, nostack)) };
    pointer
}

/// Runs a loop of known length. `rounds` must not be 0.
#[inline(always)]
pub fn spin(rounds: u32) {
    // SAFETY: this changes one register.
    unsafe {
        asm!("2:", "nop", "nop", "addi {0}, {0}, -1", "bnez {0}, 2b", inout(reg) rounds => _)
    };
}
