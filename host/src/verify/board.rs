use std::process::{Command, Stdio};

use super::BoardError;
use crate::Core;

/// A board that the firmware runs on. Its memory map is in `firmware/memory`.
#[derive(Debug)]
pub struct Board {
    /// Its name on the command line, and the firmware's Cargo feature.
    pub name: &'static str,
    /// Its core.
    pub core: Core,
    /// The emulator's program.
    pub qemu: &'static str,
    /// The emulator's options for the machine, and for a clock that follows the instruction count.
    pub qemu_options: &'static str,
}

/// All boards.
pub const BOARDS: [Board; 4] = [
    Board {
        name: "qemu-m0",
        core: Core::CortexM0,
        qemu: "qemu-system-arm",
        qemu_options: "-M microbit -icount shift=7,sleep=off",
    },
    Board {
        name: "qemu-m4",
        core: Core::CortexM4,
        qemu: "qemu-system-arm",
        qemu_options: "-M mps2-an386 -icount shift=7,sleep=off",
    },
    Board {
        name: "qemu-m55",
        core: Core::CortexM55,
        qemu: "qemu-system-arm",
        qemu_options: "-M mps3-an547 -icount shift=7,sleep=off",
    },
    Board {
        name: "qemu-rv32",
        core: Core::Riscv32,
        qemu: "qemu-system-riscv32",
        qemu_options: "-M virt -bios none -icount shift=0,sleep=off",
    },
];

impl Board {
    /// The board of this name. `microbit` is another name for `qemu-m0`, whose image runs on both.
    pub fn find(name: &str) -> Option<&'static Self> {
        let name = if name == "microbit" { "qemu-m0" } else { name };
        BOARDS.iter().find(|board| board.name == name)
    }

    /// Fails, with the command that mends it, unless Rust can build for this board.
    pub fn require_target(&self) -> Result<(), BoardError> {
        crate::bundle::require_target(self.core.rust_target(false))
    }

    /// Fails, with the command that mends it, unless this board's emulator can be started.
    pub fn require_emulator(&self) -> Result<(), BoardError> {
        let command = match std::env::consts::OS {
            "macos" => "brew install qemu",
            "windows" => "winget install SoftwareFreedomConservancy.QEMU",
            _ => "sudo apt-get install qemu-system-arm qemu-system-misc",
        };
        let started = Command::new(self.qemu).arg("--version").stdout(Stdio::null()).status();
        started.map(drop).map_err(|_| BoardError::NotInstalled {
            what: format!("QEMU ({})", self.qemu),
            command: command.into(),
        })
    }
}
