//! One file a board. Each exports `Chip`, which implements [`Board`].

#![allow(unsafe_code)]

#[cfg(any(feature = "qemu-m4", feature = "qemu-m55"))]
mod mps;

#[cfg_attr(feature = "qemu-m0", path = "microbit.rs")]
#[cfg_attr(feature = "qemu-m4", path = "an386.rs")]
#[cfg_attr(feature = "qemu-m55", path = "an547.rs")]
#[cfg_attr(feature = "qemu-rv32", path = "virt.rs")]
mod chosen;

pub use chosen::Chip;

/// A UART at 115,200 baud, 8N1, and a counter.
pub trait Board {
    /// How far the counter moves in 1,000 instructions under QEMU, as `verify` starts it.
    const TICKS_PER_1000_INSTRUCTIONS: u32;

    fn init();

    /// Waits for a byte.
    fn read() -> u8;

    fn write(byte: u8);

    /// A counter that runs upward and wraps at 32 bits.
    fn ticks() -> u32;
}

/// A memory-mapped register. Only the board files can name one, each from its chip's manual.
#[derive(Clone, Copy)]
struct Register<T = u32>(*mut T);

impl<T> Register<T> {
    const fn at(address: usize) -> Self {
        Self(address as *mut T)
    }

    fn get(self) -> T {
        // SAFETY: the address is a peripheral's, outside all memory that Rust manages.
        unsafe { self.0.read_volatile() }
    }

    fn set(self, value: T) {
        // SAFETY: as in `get`, and none of these peripherals writes to memory.
        unsafe { self.0.write_volatile(value) }
    }
}
