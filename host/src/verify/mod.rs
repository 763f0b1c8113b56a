//! Proving that a board computes the host's bytes.
//!
//! [`Firmware`] is built for a [`Board`] and joined with a model into a flash image. A [`Link`]
//! reaches that image over a UART, under an [`Emulator`] or on a serial port, and [`compare`] runs
//! images through it.

mod board;
mod emulator;
mod firmware;
mod link;

use std::fmt;
use std::time::Duration;

pub use board::{BOARDS, Board};
pub use emulator::Emulator;
pub use firmware::Firmware;
pub use link::Link;
use retinula_kernel::Shape;
use retinula_kernel::protocol::Refusal;
use serde::Serialize;

use crate::data::Images;
use crate::progress::{self, Bar};
use crate::rtn::Rtn;
use crate::{Result, math};

/// Why a board could not be built for, reached or run.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each field is explained by its variant")]
pub enum BoardError {
    /// QEMU or a Rust target is missing.
    #[error("{what} is not installed. To install it: {command}")]
    NotInstalled { what: String, command: String },
    /// Cargo failed, or gave a program that cannot be read.
    #[error("cannot build the firmware for {board}: {problem}")]
    Build { board: &'static str, problem: String },
    /// The model does not fit in flash or RAM.
    #[error(
        "the model is too large for {board}: it needs {needed} bytes of {memory}, and the firmware \
         leaves {available}"
    )]
    TooLarge { board: &'static str, memory: &'static str, needed: usize, available: usize },
    /// The serial port cannot be opened.
    #[error("cannot open the serial port {port}: {problem}")]
    Port { port: String, problem: String },
    /// The board hangs, or nothing is there.
    #[error(
        "the board did not answer within {:.0?} while {doing}: it hangs, or does not run Retinula's \
         firmware (--timeout waits longer)",
        waited
    )]
    Timeout { waited: Duration, doing: &'static str },
    /// The other end went away.
    #[error("the board's connection closed{0}")]
    Closed(String),
    /// The board's answers cannot be understood.
    #[error("{0}")]
    Protocol(String),
    /// The board says that it cannot go on.
    #[error("the board cannot run its model: {}", explain(.0))]
    Refused(Refusal),
    /// The board holds a model with another input, so no image can be compared.
    #[error("the board holds a different model: it takes {board} images, and this one {host}")]
    OtherInput { board: Shape, host: Shape },
}

fn explain(refusal: &Refusal) -> String {
    match refusal {
        Refusal::BadFrame => "requests keep arriving damaged".into(),
        Refusal::BadOffset => "the image is larger than the model's input".into(),
        Refusal::Model(error) => error.to_string(),
        Refusal::OutOfMemory => "the model is too large for its RAM".into(),
        Refusal::Crashed => "the firmware crashed".into(),
    }
}

/// What [`compare`] found.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// The board that the firmware was built for.
    pub board: String,
    /// The images compared.
    pub images: usize,
    /// The images on which any layer's output differed.
    pub mismatches: usize,
    /// The first difference.
    pub first_mismatch: Option<Mismatch>,
    /// Whether the board's model has the checksum of the host's.
    pub same_model: bool,
    /// The mean instructions an image. Only an emulator counts them.
    pub instructions: Option<u64>,
    /// On silicon, the mean ticks of the board's counter an image.
    pub ticks: Option<u64>,
    /// Each layer's share of the instructions or ticks.
    pub layers: Vec<LayerCost>,
    /// The most stack that the kernel used.
    pub stack_bytes: u32,
}

/// One of the kernel's layers.
#[derive(Clone, Debug, Serialize)]
pub struct LayerCost {
    /// Its kind.
    pub kind: &'static str,
    /// Its mean instructions or ticks an image.
    pub cost: u64,
}

/// A place where the board's output differs. All indices count from 0.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Mismatch {
    /// The image.
    pub image: usize,
    /// The kernel's layer.
    pub layer: usize,
    /// That layer's kind on the host.
    pub kind: &'static str,
    /// The byte of the layer's output.
    pub index: usize,
    /// The host's byte, unless its output is shorter.
    pub host: Option<u8>,
    /// The board's byte, unless its output is shorter.
    pub board: Option<u8>,
}

/// Where a model is verified.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// Under QEMU, which is started and stopped for the purpose.
    Emulated {
        /// The board.
        board: &'static Board,
        /// An Intel HEX image to run. If unset, one is made from the firmware and the model.
        image: Option<&'a [u8]>,
    },
    /// On a board at this serial port, which already holds the firmware.
    Port(&'a str),
}

/// Runs `images` on the host and on a board, and compares every layer's output.
///
/// `timeout` is for each answer. By default it is far longer than the slowest board needs.
pub fn verify(
    rtn: &Rtn,
    images: &Images,
    target: Target,
    timeout: Option<Duration>,
) -> Result<Report> {
    let macs: u64 = rtn.model().layers().map(|layer| layer.macs).sum();
    let timeout = timeout.unwrap_or(Duration::from_secs(10 + macs / 500_000));
    let (emulator, mut link) = match target {
        Target::Port(port) => (None, Link::open(port, timeout)?),
        Target::Emulated { board, image } => {
            board.require_emulator()?;
            let (emulator, link) = match image {
                Some(image) => Emulator::start(board, image, timeout)?,
                None => {
                    Emulator::start(board, Firmware::build(board)?.image(rtn)?.as_bytes(), timeout)?
                }
            };
            (Some(emulator), link)
        }
    };
    let result = compare(rtn, images, &mut link);
    if let Some(firmware) = link.board().and_then(Board::find).and_then(Firmware::cached) {
        link.log(firmware.elf()).iter().for_each(|entry| progress::note(format!("board: {entry}")));
    }
    match emulator {
        Some(emulator) => emulator.finish(result),
        None => result,
    }
}

/// [`verify`] over an open link.
///
/// The board sends a CRC-32 of each output. At the first that differs, it is asked for the bytes.
pub fn compare(rtn: &Rtn, images: &Images, link: &mut Link) -> Result<Report> {
    let board = link.greet()?;
    let (checksum, input) = link.describe()?;
    if input != images.shape {
        return Err(BoardError::OtherInput { board: input, host: images.shape }.into());
    }
    let same_model = checksum == rtn.model().header().checksum;
    if !same_model {
        progress::note("the board holds a different model file");
    }

    let bar = Bar::new(format!("verifying on {board}"), images.len());
    let mut layers: Vec<_> =
        rtn.model().layers().map(|layer| LayerCost { kind: layer.kind, cost: 0 }).collect();
    let (mut mismatches, mut first_mismatch, mut stack_bytes, mut counts_instructions) =
        (0, None, 0, true);
    for (image, pixels) in images.bytes.outer_iter().enumerate() {
        let expected = rtn.trace(math::flat(&pixels))?;
        let run = link.run(math::flat(&pixels))?;
        layers
            .iter_mut()
            .zip(&run.layers)
            .for_each(|(total, layer)| total.cost += u64::from(layer.cost));
        stack_bytes = stack_bytes.max(run.stack_bytes);
        counts_instructions &= run.counts_instructions;

        let differs = |&layer: &usize| {
            expected.get(layer).map(|bytes| crc32fast::hash(bytes))
                != run.layers.get(layer).map(|run| run.checksum)
        };
        if let Some(layer) = (0..expected.len().max(run.layers.len())).find(differs) {
            mismatches += 1;
            if first_mismatch.is_none() {
                let (host, board) =
                    (expected.get(layer).map_or(&[][..], Vec::as_slice), link.dump(layer)?);
                let index = (0..host.len().max(board.len())).find(|&i| host.get(i) != board.get(i));
                let unsteady = || {
                    BoardError::Protocol(format!(
                        "the board gave two results for image {image}, layer {layer}"
                    ))
                };
                let index = index.ok_or_else(unsteady)?;
                let kind = layers.get(layer).map_or("absent", |layer| layer.kind);
                first_mismatch = Some(Mismatch {
                    image,
                    layer,
                    kind,
                    index,
                    host: host.get(index).copied(),
                    board: board.get(index).copied(),
                });
            }
        }
        bar.advance(1);
    }

    layers.iter_mut().for_each(|layer| layer.cost /= images.len().max(1) as u64);
    let total = Some(layers.iter().map(|layer| layer.cost).sum());
    let (instructions, ticks) = if counts_instructions { (total, None) } else { (None, total) };
    Ok(Report {
        board,
        images: images.len(),
        mismatches,
        first_mismatch,
        same_model,
        instructions,
        ticks,
        layers,
        stack_bytes,
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = indicatif::HumanCount;
        let Self { board, images, mismatches, stack_bytes, .. } = self;
        let unit = if self.instructions.is_some() { "instructions" } else { "counter ticks" };
        let cost = count(self.instructions.or(self.ticks).unwrap_or(0));
        write!(
            f,
            "{board}: {mismatches} mismatches in {} images, {cost} {unit} an image, {stack_bytes} bytes of stack",
            count(*images as u64)
        )
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { image, layer, kind, index, .. } = self;
        let [host, board] = [self.host, self.board]
            .map(|byte| byte.map_or("nothing".into(), |byte| byte.to_string()));
        write!(
            f,
            "first mismatch at image {image}, layer {layer} ({kind}), index {index}: the host has {host}, the board {board}"
        )
    }
}
