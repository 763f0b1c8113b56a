//! Checking a file once, and running its layers in one buffer.
//!
//! Outputs go to the two ends of the scratch buffer in turn, and a layer works in the gap between
//! its input and its output. The first layer reads the caller's image where it is. Features that
//! are collected from several layers have a part of their own, at the start.

use core::mem::offset_of;

use zerocopy::FromBytes;

use crate::error::saturate;
use crate::format::{CRC, Header, LayerHeader, MAGIC, MAX_LAYERS, Reader, VERSION};
use crate::layers::{AnyLayer, Buffers, Placement, Plan};
use crate::learn::Basis;
use crate::tile::{self, LANES, Tile};
use crate::{Error, Output, Shape, resize, resize_padded};

/// Lets the scratch buffer start at any address.
const ALIGNMENT_SLACK: usize = 3;

/// A checked model. It borrows the file, whose weights it reads in place.
#[derive(Clone)]
pub struct Model<'a> {
    header: &'a Header,
    names: &'a str,
    pattern: &'a [u8],
    /// From the [`BasisRecord`](crate::format::BasisRecord) on, or empty.
    basis: &'a [u8],
    /// The shape of what the head takes.
    features: Shape,
    /// The bytes of features that are collected from the layers.
    collected: usize,
    /// Each layer's record, from its [`LayerHeader`] on.
    records: heapless::Vec<&'a [u8], MAX_LAYERS>,
}

/// A description of one layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerInfo<'a> {
    /// [`LayerHeader::origin`], without its padding.
    pub origin: &'a str,
    /// The record's name in `docs/format.md`, such as `dense` or `conv`.
    pub kind: &'static str,
    /// The shape of what the next layer takes.
    pub output: Shape,
    /// Multiply-accumulates for one image.
    pub macs: u64,
    /// The number of filters, or 0 if the layer is no convolution.
    pub filters: u32,
    /// The length of the layer's record.
    pub flash_bytes: usize,
}

/// The scratch size that a file states, for sizing an array at compile time.
///
/// Gives 0 for bytes too short to be a model, which [`Model::open`] then refuses.
pub const fn scratch_bytes(file: &[u8]) -> usize {
    match file.split_at_checked(offset_of!(Header, scratch_bytes)) {
        Some((_, &[a, b, c, d, ..])) => u32::from_le_bytes([a, b, c, d]) as usize,
        _ => 0,
    }
}

/// The scratch size that a file's layers need, for the program that writes its header.
///
/// Checks all that [`Model::open`] checks, except the checksum and the stated scratch size.
pub fn required_scratch(file: &[u8]) -> Result<usize, Error> {
    Ok(Model::parse(whole_file(file)?)?.scratch_for(LANES))
}

impl<'a> Model<'a> {
    /// Checks the file that starts at `bytes`, which must be aligned to 4. Later bytes are ignored.
    pub fn open(bytes: &'a [u8]) -> Result<Self, Error> {
        let file = whole_file(bytes)?;
        let header = header(file)?;
        if file.get(Header::CHECKED_FROM..).map(|rest| CRC.checksum(rest)) != Some(header.checksum)
        {
            return Err(Error::Checksum);
        }
        let model = Self::parse(file)?;
        if model.scratch_bytes() != model.scratch_for(LANES) {
            return Err(Error::BadHeader);
        }
        Ok(model)
    }

    fn parse(file: &'a [u8]) -> Result<Self, Error> {
        let mut rest = Reader(file);
        let mut model = Self::parse_preamble(&mut rest).ok_or(Error::BadHeader)?;
        let mut shape = model.input();
        let (mut classes, mut is_joined, mut is_held) = (0, false, false);
        while !rest.0.is_empty() {
            let index = model.records.len() as u8;
            let bad = Error::BadLayer { index };
            let start = rest.0;
            let (kind, body) = split_record(&mut rest).ok_or(bad)?;
            let layer = AnyLayer { kind, body, input: shape };
            if !layer.is_known() {
                return Err(Error::UnknownLayer { index, kind });
            }
            let plan = layer.plan(LANES).ok_or(bad)?;
            match plan.placement {
                _ if classes > 0 => return Err(bad),
                Placement::InPlace if !is_held => return Err(bad),
                Placement::Collected { bytes, is_last } => {
                    model.collected += bytes;
                    if is_joined || is_last && model.collected != plan.output.values() {
                        return Err(bad);
                    }
                    (is_joined, is_held) = (is_last, is_held && !is_last);
                }
                Placement::Scores { .. } => classes = plan.output.values(),
                _ => is_held = true,
            }
            shape = plan.output;
            model.features = if classes > 0 { model.features } else { shape };
            let record = start.get(..start.len() - rest.0.len()).ok_or(bad)?;
            model.records.push(record).map_err(|_| Error::TooManyLayers)?;
        }
        let is_whole = !model.records.is_empty() && is_joined == (model.collected > 0);
        let suits = |basis: Basis| basis.record.features as usize == model.features.values();
        if !is_whole || model.class_names().count() != classes || !model.basis().is_none_or(suits) {
            return Err(Error::BadHeader);
        }
        Ok(model)
    }

    fn parse_preamble(file: &mut Reader<'a>) -> Option<Self> {
        let header: &Header = file.record()?;
        let names = str::from_utf8(file.padded(header.names_bytes)?).ok()?;
        let pattern = file.padded(header.pattern_bytes)?;
        let basis = if header.flags & Header::LEARNS == 0 { &[] } else { file.0 };
        if header.flags & Header::LEARNS != 0 {
            Basis::parse(file)?;
        }
        let is_valid = header.input.is_valid() && !pattern.is_empty();
        is_valid.then_some(Self {
            header,
            names,
            pattern,
            basis,
            features: header.input,
            collected: 0,
            records: heapless::Vec::new(),
        })
    }

    /// The file's header.
    pub fn header(&self) -> &'a Header {
        self.header
    }

    /// The shape of the image that [`Self::run`] takes.
    pub fn input(&self) -> Shape {
        self.header.input
    }

    /// The shape of [`Output::features`]. An anomaly map has its height and width.
    pub fn features(&self) -> Shape {
        self.features
    }

    pub(crate) fn basis(&self) -> Option<Basis<'a>> {
        Basis::parse(&mut Reader(self.basis))
    }

    /// Whether the model was trained on images that were padded to its input, and not stretched.
    pub fn pads(&self) -> bool {
        self.header.flags & Header::PADS != 0
    }

    /// Brings a frame to [`Self::input`] as training did: by [`resize_padded`] or by [`resize()`].
    pub fn resize(&self, frame: &[u8], shape: Shape, pixels: &mut [u8]) -> Result<(), Error> {
        let resize = if self.pads() { resize_padded } else { resize };
        resize(frame, shape, pixels, self.input())
    }

    /// The least length of the scratch buffer. It may start at any address and hold anything.
    pub fn scratch_bytes(&self) -> usize {
        self.header.scratch_bytes as usize
    }

    /// The scratch length at which this CPU's widest tiles can be used. Results do not depend on it.
    pub fn fastest_scratch_bytes(&self) -> usize {
        #[cfg(target_arch = "x86_64")]
        if tile::Avx512::detect().is_some() {
            return self.scratch_for(tile::Avx512::LANES);
        } else if tile::Avx2::detect().is_some() {
            return self.scratch_for(tile::Avx2::LANES);
        }
        self.scratch_bytes()
    }

    /// The names of the classes, in the order of their scores. There are none without a head.
    pub fn class_names(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.names.split_terminator('\0')
    }

    /// Describes the layers, in order.
    pub fn layers(&self) -> impl Iterator<Item = LayerInfo<'a>> {
        self.walk(LANES).zip(&self.records).map(|((_, plan), record)| LayerInfo {
            origin: origin(record).unwrap_or_default(),
            kind: plan.name,
            output: plan.output,
            macs: plan.macs,
            filters: plan.filters,
            flash_bytes: record.len(),
        })
    }

    /// Runs the model on an image of the shape [`Self::input`].
    pub fn run<'s>(&self, pixels: &[u8], scratch: &'s mut [u8]) -> Result<Output<'s>, Error> {
        self.trace(pixels, scratch, &mut |_| {})
    }

    /// As [`Self::run`], and shows each layer's output to `observe` as soon as it is complete.
    pub fn trace<'s>(
        &self,
        pixels: &[u8],
        scratch: &'s mut [u8],
        observe: &mut dyn FnMut(&[u8]),
    ) -> Result<Output<'s>, Error> {
        Error::check_image(pixels, self.input().values())?;
        let too_small = self.too_small(scratch);
        if scratch.len() < self.scratch_bytes() {
            return Err(too_small);
        }
        #[cfg(target_arch = "x86_64")]
        if let Some(tile) = tile::Vnni::detect()
            && scratch.len() >= self.scratch_for(tile::Avx512::LANES)
        {
            return self.run_layers(tile, pixels, scratch, observe).ok_or(too_small);
        } else if let Some(tile) = tile::Avx512::detect()
            && scratch.len() >= self.scratch_for(tile::Avx512::LANES)
        {
            return self.run_layers(tile, pixels, scratch, observe).ok_or(too_small);
        } else if let Some(tile) = tile::Avx2::detect()
            && scratch.len() >= self.scratch_for(tile::Avx2::LANES)
        {
            return self.run_layers(tile, pixels, scratch, observe).ok_or(too_small);
        }
        self.run_layers::<LANES>(tile::Native, pixels, scratch, observe).ok_or(too_small)
    }

    /// Writes the mean of the input of the RBM at `layer`, counted from 0, given its hidden units.
    /// Those are bytes with 255 for on: probabilities, or states from [`Output::sample`]. The layer
    /// needs its visible half, which `export --generative` adds.
    pub fn reconstruct(
        &self,
        layer: usize,
        hidden: &[u8],
        visible: &mut [u8],
        scratch: &mut [u8],
    ) -> Result<(), Error> {
        let found = self
            .walk(LANES)
            .nth(layer)
            .filter(|(_, plan)| matches!(plan.placement, Placement::WithEnergy));
        let (layer, plan) = found.ok_or(Error::NotGenerative)?;
        Error::check_image(hidden, plan.output.values())?;
        Error::check_image(visible, layer.input.values())?;
        let (too_small, skip) =
            (self.too_small(scratch), scratch.as_ptr().addr().wrapping_neg() % 4);
        let work = scratch.get_mut(skip..self.scratch_bytes()).ok_or(too_small)?;
        layer.reconstruct(Buffers { input: hidden, output: visible, work }).ok_or(too_small)
    }

    fn too_small(&self, scratch: &[u8]) -> Error {
        Error::ScratchSize { needed: self.header.scratch_bytes, found: saturate(scratch.len()) }
    }

    /// Runs the file's test vector and compares every layer's output with what the host got.
    ///
    /// `frame` is a buffer for one input image, and is overwritten.
    pub fn self_test(&self, frame: &mut [u8], scratch: &mut [u8]) -> Result<(), Error> {
        let passed = self.test_checksum(frame, scratch)? == self.header.test_checksum;
        passed.then_some(()).ok_or(Error::SelfTest)
    }

    /// The checksum that [`Self::self_test`] compares with the header's.
    pub fn test_checksum(&self, frame: &mut [u8], scratch: &mut [u8]) -> Result<u32, Error> {
        frame.iter_mut().zip(self.pattern.iter().cycle()).for_each(|(to, from)| *to = *from);
        let mut digest = CRC.digest();
        self.trace(frame, scratch, &mut |output| digest.update(output))?;
        Ok(digest.finalize())
    }

    fn walk(&self, lanes: usize) -> impl Iterator<Item = (AnyLayer<'a>, Plan)> {
        self.records.iter().scan(self.input(), move |shape, record| {
            let (kind, body) = split_record(&mut Reader(record))?;
            let layer = AnyLayer { kind, body, input: *shape };
            let plan = layer.plan(lanes)?;
            *shape = plan.output;
            Some((layer, plan))
        })
    }

    fn scratch_for(&self, lanes: usize) -> usize {
        let (mut held, mut most) = (0, 0);
        for (_, plan) in self.walk(lanes) {
            let output = plan.output_bytes().next_multiple_of(4);
            let (beside, left) = match plan.placement {
                Placement::InPlace => (0, output),
                Placement::Collected { is_last, .. } => (0, if is_last { 0 } else { held }),
                _ => (output, output),
            };
            most = most.max(held + beside + plan.work_bytes);
            held = left;
        }
        self.collected.next_multiple_of(4) + most + ALIGNMENT_SLACK
    }

    fn run_layers<'s, const L: usize>(
        &self,
        tile: impl Tile<L>,
        pixels: &[u8],
        scratch: &'s mut [u8],
        observe: &mut dyn FnMut(&[u8]),
    ) -> Option<Output<'s>> {
        let skip = scratch.as_ptr().addr().wrapping_neg() % 4;
        let length = (scratch.len() - ALIGNMENT_SLACK) / 4 * 4;
        let (features, scratch) =
            take_end(scratch.get_mut(skip..skip + length)?, self.collected, false)?;

        // The last output: it starts at the low end, or ends within 3 bytes of the high end.
        let (mut held, mut is_high) = (0usize, true);
        let (mut values, mut collected) = (pixels.len(), 0);
        let (mut head, mut error, mut energy) = (None, None, None);
        for (layer, plan) in self.walk(L) {
            let (map, free) = take_end(scratch, held, is_high)?;
            let bytes = plan.output_bytes();
            let (earlier, later) = features.split_at_mut_checked(collected)?;
            let buffers = if let Placement::InPlace = plan.placement {
                Buffers { input: &[], output: map, work: free }
            } else {
                let is_joined = collected > 0 && later.is_empty();
                let outside = if is_joined { earlier } else { pixels };
                let input = if held == 0 { outside } else { map.get(..values)? };
                let (output, work) = match plan.placement {
                    Placement::Collected { .. } => (later.get_mut(..bytes)?, free),
                    _ => take_end(free, bytes, !is_high)?,
                };
                Buffers { input, output, work }
            };
            layer.run(tile, buffers)?;

            values = plan.output.values();
            match plan.placement {
                Placement::Collected { is_last, .. } => {
                    observe(features.get(if is_last { 0 } else { collected }..collected + bytes)?);
                    collected += bytes;
                    held = if is_last { 0 } else { held };
                    continue;
                }
                Placement::InPlace if is_high => {
                    let gap = held.next_multiple_of(4) - bytes.next_multiple_of(4);
                    take_end(scratch, held.next_multiple_of(4), true)?.0.copy_within(..bytes, gap);
                }
                Placement::InPlace => {}
                _ => is_high = !is_high,
            }
            let input = core::mem::replace(&mut held, bytes);
            let output = &*take_end(scratch, held, is_high)?.0;
            observe(output);
            match plan.placement {
                Placement::Scores { logit_step, .. } => head = Some((logit_step, input)),
                Placement::WithError => error = error.or(output.last_chunk().copied()),
                Placement::WithEnergy => {
                    error = error.or(output.last_chunk().copied());
                    energy = energy.or(output.get(values..)?.first_chunk().copied());
                }
                _ => {}
            }
        }
        let (error, energy) = (error.map(u32::from_le_bytes), energy.map(i32::from_le_bytes));
        let (last, rest) = take_end(scratch, held, is_high)?;
        let Some((logit_step, input)) = head else {
            let bytes = if held == 0 { features } else { last }.get(..values)?;
            return Some(Output { bytes, features: bytes, error, energy, ..Output::default() });
        };
        let features = if input == 0 { features } else { take_end(rest, input, !is_high)?.0 };
        let features = features.get(..self.features.values()).unwrap_or_default();
        let scores = <[i32]>::ref_from_prefix_with_elems(last, values).ok()?.0;
        Some(Output { bytes: last, features, scores, logit_step, error, energy })
    }
}

/// Splits `bytes`, rounded up to whole words, off one end. Gives them and the rest.
fn take_end(buffer: &mut [u8], bytes: usize, is_high: bool) -> Option<(&mut [u8], &mut [u8])> {
    let padded = bytes.next_multiple_of(4);
    let (end, rest) = if is_high {
        let (rest, end) = buffer.split_at_mut_checked(buffer.len().checked_sub(padded)?)?;
        (end, rest)
    } else {
        buffer.split_at_mut_checked(padded)?
    };
    Some((end.get_mut(..bytes)?, rest))
}

fn split_record<'a>(file: &mut Reader<'a>) -> Option<(u32, &'a [u8])> {
    let &LayerHeader { kind, body_bytes, .. } = file.record()?;
    Some((kind, file.slice(body_bytes as usize)?))
}

fn origin(record: &[u8]) -> Option<&str> {
    let header: &LayerHeader = Reader(record).record()?;
    Some(str::from_utf8(&header.origin).ok()?.trim_end_matches('\0'))
}

fn header(bytes: &[u8]) -> Result<&Header, Error> {
    if !bytes.starts_with(&MAGIC) {
        return Err(Error::NotAModel);
    }
    if !bytes.as_ptr().addr().is_multiple_of(4) {
        return Err(Error::Misaligned);
    }
    let cut = Error::Truncated { expected: size_of::<Header>() as u32, found: bytes.len() as u32 };
    Ok(Header::ref_from_prefix(bytes).map_err(|_| cut)?.0)
}

/// The bytes of a file whose version and flags are known.
fn whole_file(bytes: &[u8]) -> Result<&[u8], Error> {
    let &Header { version, flags, file_bytes, .. } = header(bytes)?;
    if version != VERSION {
        return Err(Error::UnknownVersion(version));
    }
    if flags & !(Header::PADS | Header::LEARNS) != 0 {
        return Err(Error::UnknownFlags(flags));
    }
    let cut = Error::Truncated { expected: file_bytes, found: saturate(bytes.len()) };
    bytes.get(..file_bytes as usize).ok_or(cut)
}
