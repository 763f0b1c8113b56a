//! Proving that a board computes the host's bytes.
//!
//! [`Firmware`] is built for a [`Board`] and joined with a model into a flash image. [`verify`] reaches
//! that image over a UART, under QEMU or on a serial port, and runs images through it.

mod board;
mod emulator;
mod firmware;
mod learning;
mod link;
mod report;

use std::time::Duration;

pub use board::{BOARDS, Board};
use emulator::Emulator;
pub use firmware::Firmware;
use link::Link;
pub use report::{LayerCost, LearningReport, Mismatch, Report};
use retinula_kernel::protocol::{Description, Refusal};
use retinula_kernel::{LayerInfo, Shape};

use crate::data::Images;
use crate::learn::Lesson;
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
    #[error("cannot build {what}: {problem}")]
    Build { what: String, problem: String },
    /// The model does not fit in flash or RAM.
    #[error(
        "the model is too large for {board}: it needs {needed} bytes of {memory}, and the firmware \
         leaves {available}"
    )]
    TooLarge { board: &'static str, memory: &'static str, needed: usize, available: usize },
    /// The RAM that the model leaves is too little for a lesson.
    #[error("learning needs {needed} bytes of RAM, and the model leaves {available} on the board")]
    NoRoomToLearn { needed: usize, available: usize },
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
    /// A [`Report::failure`].
    #[error("{0}")]
    Unproven(String),
    /// The board holds a model with another input, so no image can be compared.
    #[error("the board holds a different model: it takes {board} images, and this one {host}")]
    OtherInput { board: Shape, host: Shape },
}

fn explain(refusal: &Refusal) -> String {
    match refusal {
        Refusal::BadFrame => "requests keep arriving damaged".into(),
        Refusal::BadOffset => "the image is larger than the model's input".into(),
        Refusal::Model(error) | Refusal::Learning(error) => error.to_string(),
        Refusal::OutOfMemory => "the model is too large for its RAM".into(),
        Refusal::Overrun => "the kernel wrote outside its scratch buffer".into(),
        Refusal::Crashed => "the firmware crashed".into(),
    }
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
    verify_learning(rtn, images, None, target, timeout)
}

/// As [`verify`]. Then both sides take the lesson, if there is one, and judge `images` by it.
pub fn verify_learning(
    rtn: &Rtn,
    images: &Images,
    lesson: Option<Lesson>,
    target: Target,
    timeout: Option<Duration>,
) -> Result<Report> {
    lesson.map(|lesson| lesson.buffer_bytes(rtn)).transpose()?;
    let macs: u64 = rtn.model().layers().map(|layer| layer.macs).sum();
    let timeout = timeout.unwrap_or(Duration::from_secs(10 + macs / 500_000));
    let (mut emulator, mut link) = match target {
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
    let result = link.greet().map_err(Into::into).and_then(|board| {
        emulator.iter_mut().for_each(Emulator::remove_image);
        let description = link.describe()?;
        let mut report = compare(rtn, images, board, description, &mut link)?;
        if let Some(lesson) = lesson.filter(|_| report.failure().is_none()) {
            let spare = description.spare_bytes as usize;
            report.learning = Some(learning::compare(rtn, lesson, images, spare, &mut link)?);
        }
        Ok(report)
    });
    if let Some(firmware) = link.board().and_then(Board::find).and_then(Firmware::cached) {
        link.log(firmware.elf()).iter().for_each(|entry| progress::note(format!("board: {entry}")));
    }
    match emulator {
        Some(emulator) => emulator.finish(result),
        None => result,
    }
}

/// The board sends a CRC-32 of each output. At the first that differs, it is asked for the bytes.
fn compare(
    rtn: &Rtn,
    images: &Images,
    board: String,
    description: Description,
    link: &mut Link,
) -> Result<Report> {
    let Description { checksum, input, passed_self_test, .. } = description;
    if input != images.shape {
        return Err(BoardError::OtherInput { board: input, host: images.shape }.into());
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
                let kind = layers.get(layer).map_or("absent", |layer| layer.kind);
                first_mismatch = Some(locate(
                    image,
                    layer,
                    kind,
                    expected.get(layer).map_or(&[], Vec::as_slice),
                    link,
                )?);
            }
        }
        bar.advance(1);
    }

    layers.iter_mut().for_each(|layer| layer.cost /= images.len().max(1) as u64);
    if rtn.model().layers().any(may_outrun_counter) {
        layers.clear();
    }
    let total = layers.iter().map(|layer| layer.cost).reduce(|a, b| a + b);
    let (instructions, ticks) = if counts_instructions { (total, None) } else { (None, total) };
    let same_model = checksum == rtn.model().header().checksum;
    Ok(Report {
        board,
        images: images.len(),
        mismatches,
        first_mismatch,
        same_model,
        passed_self_test,
        instructions,
        ticks,
        layers,
        stack_bytes,
        learning: None,
    })
}

/// Fetches a layer's output for the last image, and finds where it differs from the host's.
fn locate(
    image: usize,
    layer: usize,
    kind: &'static str,
    host: &[u8],
    link: &mut Link,
) -> Result<Mismatch> {
    let board = link.dump(layer)?;
    let index = (0..host.len().max(board.len())).find(|&i| host.get(i) != board.get(i));
    let unsteady = format!("the board gave two results for image {image}, layer {layer}");
    let index = index.ok_or(BoardError::Protocol(unsteady))?;
    Ok(Mismatch {
        image,
        layer,
        kind,
        index,
        host: host.get(index).copied(),
        board: board.get(index).copied(),
    })
}

/// The fastest of the boards' 32-bit counters goes round in 1.3 billion instructions. No core needs
/// more than 6 for a MAC, and 40 to prepare an input for all the filters.
fn may_outrun_counter(layer: LayerInfo) -> bool {
    layer.macs * 6 + layer.macs * 40 / u64::from(layer.output.channels.div_ceil(2)) > 1_300_000_000
}
