//! Checking a file once, and all that can then be asked of it.

use core::mem::offset_of;

use zerocopy::FromBytes;

use crate::error::saturate;
use crate::format::{CRC, Header, LayerHeader, MAGIC, MAX_LAYERS, Packing, Reader, VERSION};
use crate::layers::{self, AnyLayer, Buffers, Placement, Plan};
use crate::learn::Basis;
use crate::run::{ALIGNMENT_SLACK, Needs, Run, whole_words};
use crate::tile::{self, Job, LANES};
use crate::{Error, Frame, Output, Shape};

/// A checked model. It borrows the file, whose weights it reads in place.
#[derive(Clone)]
pub struct Model<'a> {
    header: &'a Header,
    /// UTF-8, each ended by a zero byte.
    names: &'a [u8],
    pattern: &'a [u8],
    /// From the [`BasisRecord`](crate::format::BasisRecord) on, or empty.
    basis: &'a [u8],
    /// The shape of what the head takes.
    features: Shape,
    /// The bytes of features that are collected from the layers.
    pub(crate) collected: usize,
    /// The layers' records, one after another.
    records: &'a [u8],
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
    /// How its weights are laid out.
    pub packing: Packing,
    /// The length of the layer's record.
    pub flash_bytes: usize,
    /// The scratch that it needs while it runs. The model's is the most of any layer.
    pub ram_bytes: usize,
}

/// The scratch size that a file states, for sizing an array at compile time.
///
/// Gives 0 for bytes too short to be a model, which [`Model::open`] then refuses.
pub const fn scratch_bytes(file: &[u8]) -> usize {
    word_at(file, offset_of!(Header, scratch_bytes))
}

/// As [`scratch_bytes`], for the bytes of the image that the model takes.
pub const fn input_bytes(file: &[u8]) -> usize {
    word_at(file, offset_of!(Header, input.height))
        .saturating_mul(word_at(file, offset_of!(Header, input.width)))
        .saturating_mul(word_at(file, offset_of!(Header, input.channels)))
}

const fn word_at(file: &[u8], offset: usize) -> usize {
    match file.split_at_checked(offset) {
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
        let found = file.get(Header::CHECKED_FROM..).map(|rest| CRC.checksum(rest));
        if found != Some(header(file)?.checksum) {
            return Err(Error::Checksum);
        }
        let model = Self::parse(file)?;
        if model.scratch_bytes() != model.scratch_for(LANES) {
            return Err(Error::BadHeader);
        }
        Ok(model)
    }

    fn parse(file: &'a [u8]) -> Result<Self, Error> {
        let mut model = Self::parse_preamble(file).ok_or(Error::BadHeader)?;
        model.check_layers().map(|()| model)
    }

    fn parse_preamble(file: &'a [u8]) -> Option<Self> {
        let mut file = Reader(file);
        let header: &Header = file.record()?;
        let names = file.padded(header.names_bytes)?;
        let pattern = file.padded(header.pattern_bytes)?;
        let basis = if header.flags & Header::LEARNS == 0 { &[] } else { file.0 };
        if header.flags & Header::LEARNS != 0 {
            Basis::parse(&mut file)?;
        }
        let is_valid = header.input.is_valid()
            && !pattern.is_empty()
            && names.last().is_none_or(|&last| last == 0);
        let (features, records) = (header.input, file.0);
        is_valid.then_some(Self { header, names, pattern, basis, features, collected: 0, records })
    }

    /// Also finds the features' shape, and how many are collected.
    fn check_layers(&mut self) -> Result<(), Error> {
        let (mut rest, mut shape, mut index) = (Reader(self.records), self.input(), 0);
        let (mut classes, mut is_joined, mut is_held) = (0, false, false);
        while !rest.0.is_empty() {
            let bad = Error::BadLayer { index };
            let (header, body) = split_record(&mut rest).ok_or(bad)?;
            let kind = u32::from(header.packing) << 16 | u32::from(header.kind);
            let unknown = Error::UnknownLayer { index, kind };
            let layer = AnyLayer::new(header, body, shape).ok_or(unknown)?;
            if !layer.is_built().ok_or(unknown)? {
                return Err(Error::LeftOut { index, kind });
            }
            let plan = layer.plan(LANES, true).ok_or(bad)?;
            match plan.placement {
                _ if classes > 0 => return Err(bad),
                Placement::InPlace if !is_held => return Err(bad),
                Placement::Collected { bytes, is_last } => {
                    self.collected += bytes;
                    if is_joined || is_last && self.collected != plan.output.values() {
                        return Err(bad);
                    }
                    (is_joined, is_held) = (is_last, is_held && !is_last);
                }
                Placement::Scores { .. } => classes = plan.output.values(),
                _ => is_held = true,
            }
            shape = plan.output;
            self.features = if classes > 0 { self.features } else { shape };
            index += 1;
            if usize::from(index) > MAX_LAYERS {
                return Err(Error::TooManyLayers);
            }
        }
        let is_whole = index > 0 && is_joined == (self.collected > 0);
        let suits = |basis: Basis| basis.record.features as usize == self.features.values();
        let names = self.names.iter().filter(|&&byte| byte == 0).count();
        if !is_whole || names != classes || !self.basis().is_none_or(suits) {
            return Err(Error::BadHeader);
        }
        Ok(())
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

    /// Brings a frame to [`Self::input`] as training did: by [`Frame::resize_padded`] or [`Frame::resize`].
    pub fn resize(&self, frame: &Frame, pixels: &mut [u8]) -> Result<(), Error> {
        let resize = if self.pads() { Frame::resize_padded } else { Frame::resize };
        resize(frame, pixels, self.input())
    }

    /// The least length of the scratch buffer. It may start at any address and hold anything.
    pub fn scratch_bytes(&self) -> usize {
        self.header.scratch_bytes as usize
    }

    /// The scratch length at which this CPU's widest tiles can be used. Results do not depend on it.
    pub fn fastest_scratch_bytes(&self) -> usize {
        self.scratch_for(tile::widest_lanes())
    }

    /// The names of the classes, in the order of their scores. There are none without a head.
    pub fn class_names(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.names.split_inclusive(|&byte| byte == 0).map(text)
    }

    /// Describes the layers, in order.
    pub fn layers(&self) -> impl Iterator<Item = LayerInfo<'a>> + use<'a> {
        let (mut walk, mut needs) = (self.walk(), Needs::default());
        let beside = whole_words(self.collected) + ALIGNMENT_SLACK;
        core::iter::from_fn(move || {
            let header: &LayerHeader = Reader(walk.rest.0).record()?;
            let (layer, plan) = walk.next(LANES)?;
            let cost = layer.cost()?;
            Some(LayerInfo {
                origin: text(&header.origin),
                kind: layers::name(layer.kind)?,
                output: plan.output,
                macs: cost.macs,
                filters: cost.filters,
                packing: layer.packing,
                flash_bytes: size_of::<LayerHeader>() + layer.body.len(),
                ram_bytes: beside + needs.next(&plan),
            })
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
        if scratch.len() < self.scratch_bytes() {
            return Err(self.too_small(scratch));
        }
        let room = scratch.len();
        let run = Run { model: self, pixels, scratch, observe };
        run.run_widest(|lanes| room >= self.scratch_for(lanes))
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
        let mut walk = self.walk();
        let found = core::iter::from_fn(|| walk.next(LANES)).nth(layer);
        let found = found.filter(|(_, plan)| matches!(plan.placement, Placement::WithEnergy));
        let (layer, plan) = found.ok_or(Error::NotGenerative)?;
        Error::check_image(hidden, plan.output.values())?;
        Error::check_image(visible, layer.input.values())?;
        let (too_small, skip) =
            (self.too_small(scratch), scratch.as_ptr().addr().wrapping_neg() % 4);
        let work = scratch.get_mut(skip..self.scratch_bytes()).ok_or(too_small)?;
        layer.reconstruct(Buffers { input: hidden, output: visible, work }).ok_or(too_small)
    }

    pub(crate) fn too_small(&self, scratch: &[u8]) -> Error {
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

    pub(crate) fn walk(&self) -> Walk<'a> {
        Walk { rest: Reader(self.records), shape: self.input() }
    }

    fn scratch_for(&self, lanes: usize) -> usize {
        let (mut walk, mut needs, mut most) = (self.walk(), Needs::default(), 0);
        while let Some((_, plan)) = walk.next(lanes) {
            most = most.max(needs.next(&plan));
        }
        whole_words(self.collected) + most + ALIGNMENT_SLACK
    }
}

/// The layers of a checked model, in order.
pub(crate) struct Walk<'a> {
    rest: Reader<'a>,
    shape: Shape,
}

impl<'a> Walk<'a> {
    #[inline(never)]
    pub fn next(&mut self, lanes: usize) -> Option<(AnyLayer<'a>, Plan)> {
        let (header, body) = split_record(&mut self.rest)?;
        let layer = AnyLayer::new(header, body, self.shape)?;
        let plan = layer.plan(lanes, false)?;
        self.shape = plan.output;
        Some((layer, plan))
    }
}

#[inline(never)]
fn split_record<'a>(file: &mut Reader<'a>) -> Option<(&'a LayerHeader, &'a [u8])> {
    let header: &LayerHeader = file.record()?;
    Some((header, file.slice(header.body_bytes as usize)?))
}

/// The UTF-8 before any zero byte.
#[inline(never)]
pub(crate) fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).unwrap_or_default()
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
