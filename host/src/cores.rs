//! The microcontroller cores, and what differs between them on the host.

use retinula_kernel::format::Packing;

/// A core that the kernel has been measured on. What is built for one also runs on its larger relatives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Core {
    /// Also for Cortex-M0+, M3 and M23
    CortexM0,
    /// Also for Cortex-M7, and M33 with the DSP extension
    CortexM4,
    /// With Helium. Also for Cortex-M52 and M85
    CortexM55,
    /// RV32IMAC
    Riscv32,
}

impl Core {
    /// The packing of 8-bit weights that it multiplies fastest.
    pub fn packing(self) -> Packing {
        if self == Self::CortexM55 { Packing::Bytes } else { Packing::Quads }
    }

    /// Its Rust target. With `soft_float`, floats are passed in the integer registers even if it has others.
    pub fn rust_target(self, soft_float: bool) -> &'static str {
        match (self, soft_float) {
            (Self::CortexM0, _) => "thumbv6m-none-eabi",
            (Self::CortexM4, false) => "thumbv7em-none-eabihf",
            (Self::CortexM4, true) => "thumbv7em-none-eabi",
            (Self::CortexM55, false) => "thumbv8m.main-none-eabihf",
            (Self::CortexM55, true) => "thumbv8m.main-none-eabi",
            (Self::Riscv32, _) => "riscv32imac-unknown-none-elf",
        }
    }

    /// Its name for `-Ctarget-cpu`. A Cortex-M4's own name would also bring in its optional floating-point unit.
    pub fn cpu(self, soft_float: bool) -> &'static str {
        match self {
            Self::CortexM4 if soft_float => "generic",
            Self::CortexM0 => "cortex-m0",
            Self::CortexM4 => "cortex-m4",
            Self::CortexM55 => "cortex-m55",
            Self::Riscv32 => "generic-rv32",
        }
    }
}
