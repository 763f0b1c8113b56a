//! QEMU's RISC-V `virt` machine, with a 16550 UART.

use super::{Board, Register};

const DATA: Register<u8> = Register::at(0x1000_0000);
const FIFO_CONTROL: Register<u8> = Register::at(0x1000_0002);
const LINE_CONTROL: Register<u8> = Register::at(0x1000_0003);
const LINE_STATUS: Register<u8> = Register::at(0x1000_0005);
const RX_READY: u8 = 0x01;
const TX_EMPTY: u8 = 0x20;

pub struct Chip;

impl Board for Chip {
    const TICKS_PER_1000_INSTRUCTIONS: u32 = 1000;

    fn init() {
        LINE_CONTROL.set(0x03); // 8N1
        FIFO_CONTROL.set(0xC1); // on, 14 bytes deep
        // QEMU offers waiting input only after a read.
        DATA.get();
    }

    fn read() -> u8 {
        while LINE_STATUS.get() & RX_READY == 0 {}
        DATA.get()
    }

    fn write(byte: u8) {
        while LINE_STATUS.get() & TX_EMPTY == 0 {}
        DATA.set(byte);
    }

    fn ticks() -> u32 {
        let count;
        // SAFETY: this only reads a counter.
        unsafe { core::arch::asm!("csrr {}, minstret", out(reg) count) };
        count
    }
}
