//! Reading data in parts, in memory that does not grow with the number of images.

use std::path::Path;

use super::spool::Spooler;
use super::survey::Survey;
use super::tiles::Cutter;
use super::{Dataset, Input, Options, Parts, Source, ValueRange, Values};
use crate::{Error, Result, progress};

/// A size of part at which reading and spooling hold a few tens of megabytes.
pub const PART_BYTES: usize = 8 << 20;
/// Data of up to this many parts stays in memory.
pub(crate) const HELD_PARTS: usize = 4;

/// Reads training images about `part_bytes` at a time into a temporary file in the cache folder, unless
/// they are few. Gives what [`load`](super::load), [`Dataset::input`] and [`Dataset::into_images`] would.
/// Labels are not read.
pub fn stream(
    data: &Path,
    options: &Options,
    range: Option<ValueRange>,
    part_bytes: usize,
) -> Result<(Box<dyn Source>, Input)> {
    let options = &Options { labelled: false, labels: None, ..options.clone() };
    let mut survey = Survey::default();
    let mut spooling: Option<Spooling> = None;
    each_part(data, options, part_bytes, |part| {
        if range.is_none() {
            survey.add(&part.values, !part.files.is_empty());
        }
        // Bytes nearly always keep their range, which saves reading them twice.
        let is_bytes = matches!(part.values, Values::Bytes(_));
        let Some(range) = range.or(is_bytes.then_some(ValueRange::BYTE)) else { return Ok(()) };
        let input = part.input(options.sizing, Some(range))?;
        spooling.get_or_insert_with(|| Spooling::new(input, &part, part_bytes)).push(part)
    })?;

    let found = || survey.range().map_err(|problem| Error::data(data, problem));
    let range = range.map_or_else(found, Ok)?;
    match spooling.filter(|spooling| spooling.input.range == range) {
        Some(Spooling { spooler, input, .. }) => Ok((spooler.finish(), input)),
        None => {
            progress::note(format!("reading the data again, on the range {range}"));
            stream(data, options, Some(range), part_bytes)
        }
    }
}

/// Shows `visit` at least one part, and none that is empty.
fn each_part(
    data: &Path,
    options: &Options,
    bytes: usize,
    mut visit: impl FnMut(Dataset) -> Result<()>,
) -> Result<()> {
    let mut cutter = Cutter::new(options);
    let mut take = |mut part: Dataset| {
        part.path = data.to_owned();
        let part = cutter.cut(part)?;
        if part.is_empty() { Ok(()) } else { visit(part) }
    };
    let last = super::read(data, options, &mut Parts { bytes, take: &mut take })?;
    take(last)
}

/// Brings parts to a model's input, and spools them.
struct Spooling {
    input: Input,
    spooler: Spooler,
    /// How many images to resize at a time, since they may grow.
    step: usize,
}

impl Spooling {
    fn new(input: Input, first: &Dataset, part_bytes: usize) -> Self {
        first.note_resizing(input.shape);
        let spooler = Spooler::new(input.shape, part_bytes.saturating_mul(HELD_PARTS));
        Self { input, spooler, step: (part_bytes / input.shape.values()).max(1) }
    }

    fn push(&mut self, part: Dataset) -> Result<()> {
        let images = part.into_bytes(self.input.shape, self.input.range)?;
        if images.shape == self.input.shape {
            return self.spooler.push(&images);
        }
        images.each_part(self.step, &mut |images| self.spooler.push(&images.resized(self.input)?))
    }
}
