//! Reading data in parts, in memory that does not grow with the number of images.

use std::path::Path;
use std::sync::mpsc;

use super::parts::{Kept, Reader};
use super::pools::WHOLE_BYTES;
use super::spool::Spooler;
use super::survey::Survey;
use super::{Dataset, Images, Input, Labels, Options, Source, ValueRange, Values};
use crate::{Error, Result, progress};

/// A size of part at which reading and spooling hold a few tens of megabytes.
pub const PART_BYTES: usize = 8 << 20;
/// Data of up to this many parts stays in memory.
pub(crate) const HELD_PARTS: usize = 4;

/// Reads training images about `part_bytes` at a time. If they pass [`Options::memory`], they stay in their
/// file or, where that has them in another form, go to a temporary one in the cache folder. Gives what
/// [`load`](super::load), [`Dataset::input`] and [`Dataset::into_images`] would, but no labels.
pub fn stream(
    data: &Path,
    options: &Options,
    range: Option<ValueRange>,
    part_bytes: usize,
) -> Result<(Box<dyn Source>, Input)> {
    let memory = options.memory.unwrap_or(part_bytes.saturating_mul(HELD_PARTS));
    let labels = options.labels.clone().filter(|_| !options.classes.is_empty());
    let options = Options { labelled: false, labels, ..options.clone() };
    let reader = Reader::new(data, &options, part_bytes, memory)?;
    let (mut survey, mut kept) = (Survey::default(), Kept::new(memory));
    let mut spooling = Spooling { reader: &reader, memory, started: None };
    reader.each(&mut |part| {
        if range.is_none() {
            survey.add(&part.values, !part.files.is_empty());
        }
        // Bytes nearly always keep their range, which saves reading them twice.
        let is_bytes = matches!(part.values, Values::Bytes(_));
        match range.or(is_bytes.then_some(ValueRange::BYTE)) {
            Some(range) => spooling.push(part, range)?,
            None => kept.push(part),
        }
        Ok(())
    })?;

    let found = || survey.range().map_err(|problem| Error::data(data, problem));
    let range = range.map_or_else(found, Ok)?;
    spooling.started.take_if(|(input, _)| input.range != range);
    match kept.parts.filter(|parts| !parts.is_empty()) {
        Some(parts) => parts.into_iter().try_for_each(|part| spooling.push(part, range))?,
        None if spooling.started.is_none() => {
            progress::note(format!("reading the data again, on the range {range}"));
            reader.each(&mut |part| spooling.push(part, range))?;
        }
        None => {}
    }
    let (input, spooler) = spooling.started.expect("at least one part");
    Ok((spooler.finish(), input))
}

/// Some of the images that a model is run on.
pub struct Part {
    /// The number of the first. If it is 0 again, the parts before were on the wrong range and are void.
    pub first: usize,
    /// About how many there are in all, for showing progress.
    pub expected: usize,
    /// The images.
    pub images: Images,
    /// Their [`Dataset::sources`], if [`Options::sourced`] is set.
    pub sources: Vec<String>,
}

/// Shows `visit` what [`load`](super::load) and [`Dataset::into_images`] would give, in parts of about
/// `part_bytes`, while the next is read. Only at the end is it known whether the values suit the model.
/// Gives the labels of all images, if they are asked for and there.
pub fn each_input(
    data: &Path,
    options: &Options,
    (input, range): (Input, Option<ValueRange>),
    part_bytes: usize,
    visit: impl FnMut(Part) -> Result<()>,
) -> Result<Option<Labels>> {
    let reader = &Reader::new(data, options, part_bytes, options.memory.unwrap_or(WHOLE_BYTES))?;
    let (sender, parts) = mpsc::sync_channel(1);
    std::thread::scope(|scope| {
        let reader = scope.spawn(move || {
            // If no part is wanted any more, that is for an error which comes first.
            let mut send = |part| sender.send(part).map_err(|_| Error::Setting(String::new()));
            read_inputs(reader, (input, range), &mut send)
        });
        let visited = parts.into_iter().try_for_each(visit);
        visited.and(reader.join().expect("no panic in reading"))
    })
}

/// As [`each_input`], but a part is read only after the one before it, by the threads that call this.
pub fn each_input_in_turn(
    data: &Path,
    options: &Options,
    input: (Input, Option<ValueRange>),
    part_bytes: usize,
    mut visit: impl FnMut(Part) -> Result<()>,
) -> Result<Option<Labels>> {
    read_inputs(&Reader::new(data, options, part_bytes, WHOLE_BYTES)?, input, &mut visit)
}

fn read_inputs(
    reader @ &Reader { data, options, part_bytes, .. }: &Reader,
    (input, given): (Input, Option<ValueRange>),
    send: &mut dyn FnMut(Part) -> Result<()>,
) -> Result<Option<Labels>> {
    let (mut survey, mut range, mut beyond, mut first) = (Survey::default(), given, [0; 2], 0);
    let labels = reader.each(&mut |part| {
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
        let mut sources = if options.sourced { part.sources() } else { Vec::new() }.into_iter();
        each_resized(part, (input, range.unwrap_or(input.range)), part_bytes, &mut |images| {
            first += images.len();
            let sources = sources.by_ref().take(images.len()).collect();
            send(Part { first: first - images.len(), expected, images, sources })
        })
    })?;
    if given.is_some() {
        return Ok(labels);
    }
    let found = input.range.for_surveyed(&survey);
    if range != Some(found) {
        // The first part was all black, and so passed for booleans. Bytes lie beyond no range of bytes.
        input.range.check(&survey, || [0, 1]).map_err(|problem| Error::data(data, problem))?;
        return read_inputs(reader, (input, Some(found)), send);
    }
    input.range.check(&survey, || beyond).map_err(|problem| Error::data(data, problem))?;
    Ok(labels)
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

/// Brings parts to a model's input, and spools them.
struct Spooling<'a> {
    reader: &'a Reader<'a>,
    memory: usize,
    started: Option<(Input, Spooler)>,
}

impl Spooling<'_> {
    fn push(&mut self, part: Dataset, range: ValueRange) -> Result<()> {
        let (input, spooler) = match self.started.take() {
            Some(started) => self.started.insert(started),
            None => self.started.insert(self.start(&part, range)?),
        };
        each_resized(part, (*input, range), self.reader.part_bytes, &mut |images| {
            spooler.push(&images)
        })
    }

    fn start(&self, first: &Dataset, range: ValueRange) -> Result<(Input, Spooler)> {
        let options = self.reader.options;
        let input @ Input { shape, .. } = first.input(options.sizing, Some(range))?;
        first.note_resizing(shape);
        let count = first.total.min(options.limit.unwrap_or(usize::MAX));
        let stays = count.saturating_mul(shape.values()) > self.memory
            && range == ValueRange::BYTE
            && first.shape_for(shape) == Some(shape);
        match first.place.as_ref().filter(|_| stays) {
            Some((path, start)) => Ok((input, Spooler::in_place(shape, path, *start)?)),
            None => Ok((input, Spooler::new(shape, self.memory))),
        }
    }
}
