//! What Arm's MPS2 and MPS3 images share: a CMSDK UART and the FPGA's counter.

use super::{Board, Register};

const TX_FULL: u32 = 1;
const RX_FULL: u32 = 2;

/// A board with its peripherals at these addresses, and their clock at `HERTZ`.
pub struct Mps<const UART: usize, const COUNTER: usize, const HERTZ: u32, const TICKS: u32>;

impl<const UART: usize, const COUNTER: usize, const HERTZ: u32, const TICKS: u32>
    Mps<UART, COUNTER, HERTZ, TICKS>
{
    const DATA: Register = Register::at(UART);
    const STATE: Register = Register::at(UART + 0x4);
    const CONTROL: Register = Register::at(UART + 0x8);
    const BAUD_DIVIDER: Register = Register::at(UART + 0x10);
}

impl<const UART: usize, const COUNTER: usize, const HERTZ: u32, const TICKS: u32> Board
    for Mps<UART, COUNTER, HERTZ, TICKS>
{
    const TICKS_PER_1000_INSTRUCTIONS: u32 = TICKS;

    fn init() {
        Self::BAUD_DIVIDER.set(HERTZ / 115_200);
        Self::CONTROL.set(0b11); // transmit and receive
        // QEMU offers waiting input only after a read.
        Self::DATA.get();
    }

    fn read() -> u8 {
        while Self::STATE.get() & RX_FULL == 0 {}
        Self::DATA.get() as u8
    }

    fn write(byte: u8) {
        while Self::STATE.get() & TX_FULL != 0 {}
        Self::DATA.set(byte.into());
    }

    fn ticks() -> u32 {
        Register::at(COUNTER).get()
    }
}
