//! The BBC micro:bit v1 (nRF51822, Cortex-M0), real or emulated. Its UART is the USB serial port.

use super::{Board, Register};

const CRYSTAL_START: Register = Register::at(0x4000_0000);
const CRYSTAL_STARTED: Register = Register::at(0x4000_0100);

const GPIO_SET: Register = Register::at(0x5000_0508);
const TX_PIN: u32 = 24;
const RX_PIN: u32 = 25;
const TX_PIN_CONFIG: Register = Register::at(0x5000_0700 + 4 * TX_PIN as usize);
const RX_PIN_CONFIG: Register = Register::at(0x5000_0700 + 4 * RX_PIN as usize);

const START_RX: Register = Register::at(0x4000_2000);
const START_TX: Register = Register::at(0x4000_2008);
const RX_READY: Register = Register::at(0x4000_2108);
const TX_READY: Register = Register::at(0x4000_211C);
const UART_ENABLE: Register = Register::at(0x4000_2500);
const TX_SELECT: Register = Register::at(0x4000_250C);
const RX_SELECT: Register = Register::at(0x4000_2514);
const RX_DATA: Register = Register::at(0x4000_2518);
const TX_DATA: Register = Register::at(0x4000_251C);
const BAUD_RATE: Register = Register::at(0x4000_2524);

const TIMER_START: Register = Register::at(0x4000_8000);
const TIMER_CAPTURE: Register = Register::at(0x4000_8040);
const TIMER_WIDTH: Register = Register::at(0x4000_8508);
const TIMER_PRESCALER: Register = Register::at(0x4000_8510);
const TIMER_CAPTURED: Register = Register::at(0x4000_8540);

pub struct Chip;

impl Board for Chip {
    const TICKS_PER_1000_INSTRUCTIONS: u32 = 2048;

    fn init() {
        // The internal oscillator is too inexact for a UART.
        CRYSTAL_START.set(1);
        while CRYSTAL_STARTED.get() == 0 {}

        GPIO_SET.set(1 << TX_PIN);
        TX_PIN_CONFIG.set(0b0011); // output
        RX_PIN_CONFIG.set(0b1100); // input with pull-up
        TX_SELECT.set(TX_PIN);
        RX_SELECT.set(RX_PIN);
        BAUD_RATE.set(0x01D7_E000);
        UART_ENABLE.set(4);
        START_TX.set(1);
        START_RX.set(1);

        TIMER_WIDTH.set(3); // 32 bits
        TIMER_PRESCALER.set(0); // 16 MHz
        TIMER_START.set(1);
    }

    fn read() -> u8 {
        while RX_READY.get() == 0 {}
        // Reading the data raises the event again if more is queued, so it is cleared first.
        RX_READY.set(0);
        RX_DATA.get() as u8
    }

    fn write(byte: u8) {
        TX_READY.set(0);
        TX_DATA.set(byte.into());
        while TX_READY.get() == 0 {}
    }

    fn ticks() -> u32 {
        TIMER_CAPTURE.set(1);
        TIMER_CAPTURED.get()
    }
}
