//! Building the firmware from the embedded sources, and joining it with a model.

use std::error::Error as StdError;
use std::fs;

use object::elf::PT_LOAD;
use object::read::elf::{ElfFile32, ProgramHeader};
use object::{LittleEndian, Object, ObjectSymbol};

use retinula_kernel::protocol::GUARD;

use super::{Board, BoardError};
use crate::bundle::{Build, Sources};
use crate::rtn::Rtn;
use crate::{Result, files};

/// The built firmware of one board. It holds no model, so it is built once and kept in the cache.
pub struct Firmware {
    board: &'static Board,
    elf: Vec<u8>,
    /// The program's parts in flash, each with its address.
    segments: Vec<(u32, Vec<u8>)>,
    model_address: u32,
    /// The flash left for a model.
    flash_bytes: usize,
    /// The RAM left for an image and the scratch buffer.
    ram_bytes: usize,
}

impl Firmware {
    /// Builds the firmware with Cargo, unless the cache has it.
    pub fn build(board: &'static Board) -> Result<Self> {
        if let Some(firmware) = Self::cached(board) {
            return Ok(firmware);
        }
        board.require_target()?;
        let sources = Sources::lock()?;
        // Another process may have built it while this one waited.
        if let Some(firmware) = Self::cached(board) {
            return Ok(firmware);
        }
        let what = format!("the firmware for {}", board.name);
        let build = Build {
            package: "firmware",
            core: board.core,
            soft_float: false,
            features: &[board.name],
        };
        let elf = sources.build(&build, &what, "retinula-firmware")?;
        let failed =
            |problem: Box<dyn StdError>| BoardError::Build { what, problem: problem.to_string() };
        let firmware = Self::parse(board, elf).map_err(failed)?;
        files::write(&Sources::folder()?.join(format!("{}.elf", board.name)), &firmware.elf)?;
        Ok(firmware)
    }

    /// The firmware, if it has been built before.
    pub fn cached(board: &'static Board) -> Option<Self> {
        Self::parse(
            board,
            fs::read(Sources::folder().ok()?.join(format!("{}.elf", board.name))).ok()?,
        )
        .ok()
    }

    fn parse(board: &'static Board, elf: Vec<u8>) -> Result<Self, Box<dyn StdError>> {
        let file = ElfFile32::<LittleEndian>::parse(&elf[..])?;
        let address = |name: &str| {
            let symbol =
                file.symbol_by_name(name).ok_or(format!("the program lacks the symbol {name}"))?;
            Ok::<_, String>(symbol.address() as usize)
        };
        let mut segments = Vec::new();
        for header in file
            .elf_program_headers()
            .iter()
            .filter(|header| header.p_type(LittleEndian) == PT_LOAD)
        {
            let bytes =
                header.data(LittleEndian, &elf[..]).map_err(|()| "a segment is cut short")?;
            segments.push((header.p_paddr(LittleEndian), bytes.to_vec()));
        }
        let model_address = address("_model_start")?;
        let flash_bytes = address("_model_end")? - model_address;
        let ram_bytes = address("_arena_end")? - address("_arena_start")? - 3 * GUARD.len();
        Ok(Self {
            board,
            elf,
            segments,
            model_address: model_address as u32,
            flash_bytes,
            ram_bytes,
        })
    }

    /// The firmware with a model after it, as an Intel HEX file: what QEMU loads, and what a
    /// micro:bit takes when it is copied to its drive.
    pub fn image(&self, rtn: &Rtn) -> Result<String> {
        self.spare(rtn)?;
        let mut parts: Vec<_> =
            self.segments.iter().map(|(address, bytes)| (*address, &bytes[..])).collect();
        parts.push((self.model_address, rtn.bytes()));
        Ok(intel_hex(&parts))
    }

    /// The bytes of flash and of RAM that are left beside a model. Fails if it does not fit.
    pub fn spare(&self, rtn: &Rtn) -> Result<(usize, usize)> {
        let left = |memory, available: usize, needed| {
            available.checked_sub(needed).ok_or(BoardError::TooLarge {
                board: self.board.name,
                memory,
                needed,
                available,
            })
        };
        let ram_bytes = rtn.model().scratch_bytes() + rtn.model().input().values();
        Ok((
            left("flash", self.flash_bytes, rtn.bytes().len())?,
            left("RAM", self.ram_bytes, ram_bytes)?,
        ))
    }

    /// The program as an ELF file, which holds the texts of its logs.
    pub fn elf(&self) -> &[u8] {
        &self.elf
    }
}

/// One unbroken run of 16-byte records from the lowest address, with any gaps erased to 0xFF.
fn intel_hex(parts: &[(u32, &[u8])]) -> String {
    let parts = parts.iter().filter(|(_, bytes)| !bytes.is_empty());
    let origin = parts.clone().map(|(address, _)| address & !0xFFFF).min().unwrap_or(0);
    let mut flash = Vec::new();
    for &(address, bytes) in parts {
        let start = (address - origin) as usize;
        flash.resize(flash.len().max(start + bytes.len()), 0xFF);
        flash[start..][..bytes.len()].copy_from_slice(bytes);
    }

    let mut records = Vec::new();
    for (page, bytes) in ((origin >> 16) as u16..).zip(flash.chunks(1 << 16)) {
        records.push(ihex::Record::ExtendedLinearAddress(page));
        let data = |(line, value): (usize, &[u8])| ihex::Record::Data {
            offset: 16 * line as u16,
            value: value.to_vec(),
        };
        records.extend(bytes.chunks(16).enumerate().map(data));
    }
    records.push(ihex::Record::EndOfFile);
    ihex::create_object_file_representation(&records).expect("short records, and one end")
}
