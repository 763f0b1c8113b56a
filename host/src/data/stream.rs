//! Reading data in parts, in memory that does not grow with the number of images.

use std::path::Path;
use std::sync::mpsc;

use super::spool::Spooler;
use super::survey::Survey;
use super::tiles::Cutter;
use super::{Dataset, Images, Input, Options, Parts, Source, ValueRange, Values};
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

/// Some of the images that a model is run on.
pub struct Part {
    /// The number of the first. If it is 0 again, the parts before were on the wrong range and are void.
    pub first: usize,
    /// About how many there are in all, for showing progress.
    pub expected: usize,
    /// The images.
    pub images: Images,
}

/// Shows `visit` what [`load`](super::load) and [`Dataset::into_images`] would give, in parts of about
/// `part_bytes`, while the next is read. Only at the end is it known whether the values suit the model.
pub fn each_input(
    data: &Path,
    options: &Options,
    (input, range): (Input, Option<ValueRange>),
    part_bytes: usize,
    mut visit: impl FnMut(Part) -> Result<()>,
) -> Result<()> {
    if !options.classes.is_empty() || options.labels.is_some() {
        let images = super::load(data, options)?.into_images(input, range)?;
        return visit(Part { first: 0, expected: images.len(), images });
    }
    let (sender, parts) = mpsc::sync_channel(1);
    std::thread::scope(|scope| {
        let reader = scope.spawn(move || {
            // If no part is wanted any more, that is for an error which comes first.
            let mut send = |part| sender.send(part).map_err(|_| Error::Setting(String::new()));
            read_inputs(data, options, (input, range), part_bytes, &mut send)
        });
        let visited = parts.into_iter().try_for_each(visit);
        visited.and(reader.join().expect("no panic in reading"))
    })
}

fn read_inputs(
    data: &Path,
    options: &Options,
    (input, given): (Input, Option<ValueRange>),
    part_bytes: usize,
    send: &mut dyn FnMut(Part) -> Result<()>,
) -> Result<()> {
    let (mut survey, mut range, mut beyond, mut first) = (Survey::default(), given, [0; 2], 0);
    each_part(data, options, part_bytes, |part| {
        if given.is_none() {
            survey.add(&part.values, !part.files.is_empty());
            let counts =
                range.get_or_insert(input.range.for_surveyed(&survey)).count_beyond(&part.values);
            beyond = [beyond[0] + counts[0], beyond[1] + counts[1]];
        }
        if first == 0 {
            part.note_resizing(input.shape);
        }
        let expected = part.total.min(options.limit.unwrap_or(usize::MAX));
        each_resized(part, (input, range.unwrap_or(input.range)), part_bytes, &mut |images| {
            first += images.len();
            send(Part { first: first - images.len(), expected, images })
        })
    })?;
    if given.is_some() {
        return Ok(());
    }
    let found = input.range.for_surveyed(&survey);
    if range != Some(found) {
        // The first part was all black, and so passed for booleans. Bytes lie beyond no range of bytes.
        input.range.check(&survey, || [0, 1]).map_err(|problem| Error::data(data, problem))?;
        return read_inputs(data, options, (input, Some(found)), part_bytes, send);
    }
    input.range.check(&survey, || beyond).map_err(|problem| Error::data(data, problem))
}

/// Brings a part to a model's input, about `bytes` at a time, since its images may grow.
fn each_resized(
    part: Dataset,
    (input, range): (Input, ValueRange),
    bytes: usize,
    visit: &mut dyn FnMut(Images) -> Result<()>,
) -> Result<()> {
    let images = part.into_bytes(input.shape, range)?;
    if images.shape == input.shape {
        return visit(images);
    }
    images.each_part((bytes / input.shape.values()).max(1), &mut |images| {
        visit(images.resized(input)?)
    })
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
    part_bytes: usize,
}

impl Spooling {
    fn new(input: Input, first: &Dataset, part_bytes: usize) -> Self {
        first.note_resizing(input.shape);
        let spooler = Spooler::new(input.shape, part_bytes.saturating_mul(HELD_PARTS));
        Self { input, spooler, part_bytes }
    }

    fn push(&mut self, part: Dataset) -> Result<()> {
        let (input, spooler) = (self.input, &mut self.spooler);
        each_resized(part, (input, input.range), self.part_bytes, &mut |images| {
            spooler.push(&images)
        })
    }
}
