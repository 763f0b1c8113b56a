//! Learning on the chip, in the caller's buffer. The buffer is the state, as it is saved.

mod basis;
mod classes;
mod either;
mod normal;

pub(crate) use basis::Basis;
pub use classes::{Classes, Match};
pub use either::{Goal, Learner};
pub use normal::Normal;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::anomaly::MAX_FEATURES;
use crate::error::saturate;
use crate::format::CRC;
use crate::{Error, Model, Output, Shape};

const MAGIC: [u8; 4] = *b"RTNS";
const VERSION: u16 = 1;
/// A mean counts for at most this many examples. In bytes, it would gain nothing from more.
const MOST_WEIGHT: u32 = 64;

/// The start of a state. A part of fixed size follows, and then the slots that are in use.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    /// Of all saved bytes after it.
    checksum: U32,
    version: U16,
    kind: U16,
    /// The length of what is saved.
    bytes: U32,
    /// The checksum in the model's header.
    model: U32,
    examples: U32,
}

/// The sizes of one kind of state.
#[derive(Clone, Copy)]
struct Layout {
    kind: u16,
    /// The bytes between the header and the slots.
    fixed: usize,
    /// The bytes that follow the features in a slot.
    tail: usize,
    features: Shape,
}

impl Layout {
    fn slot(&self) -> usize {
        (self.features.values() + self.tail).max(1)
    }

    #[inline(never)]
    fn bytes(&self, slots: usize) -> usize {
        slots.saturating_mul(self.slot()).saturating_add(size_of::<Header>() + self.fixed)
    }
}

/// A buffer with room for at least one slot, and a valid header.
struct State<'a> {
    buffer: &'a mut [u8],
    layout: Layout,
    slots: usize,
    examples: u32,
    model: u32,
}

impl<'a> State<'a> {
    fn new(model: &Model, layout: Layout, buffer: &'a mut [u8]) -> Result<Self, Error> {
        let state = Self::over(model, layout, buffer)?;
        state.buffer.fill(0);
        Ok(state)
    }

    fn over(model: &Model, layout: Layout, buffer: &'a mut [u8]) -> Result<Self, Error> {
        if layout.features.values() > MAX_FEATURES {
            return Err(Error::TooManyFeatures);
        }
        check_room(buffer, layout.bytes(1))?;
        Ok(Self { buffer, layout, slots: 0, examples: 0, model: model.header().checksum })
    }

    #[inline(never)]
    fn restore(model: &Model, layout: Layout, buffer: &'a mut [u8]) -> Result<Self, Error> {
        let header = Header::ref_from_prefix(buffer).map_err(|_| Error::NotAState)?.0;
        let (bytes, examples) = (header.bytes.get() as usize, header.examples.get());
        if header.magic != MAGIC || header.version != VERSION {
            return Err(Error::NotAState);
        }
        if checksum(buffer.get(..bytes).unwrap_or_default()) != Some(header.checksum.get()) {
            return Err(Error::DamagedState);
        }
        if header.model != model.header().checksum {
            return Err(Error::OtherModel);
        }
        let slots = bytes.saturating_sub(layout.bytes(0)) / layout.slot();
        if header.kind != layout.kind || layout.bytes(slots) != bytes {
            return Err(Error::OtherGoal);
        }
        Ok(Self { slots, examples, ..Self::over(model, layout, buffer)? })
    }

    #[inline(never)]
    fn save(&mut self) -> &[u8] {
        let bytes = self.layout.bytes(self.slots);
        let saved = self.buffer.get_mut(..bytes).unwrap_or_default();
        let mut header = Header {
            magic: MAGIC,
            checksum: U32::ZERO,
            version: VERSION.into(),
            kind: self.layout.kind.into(),
            bytes: saturate(bytes).into(),
            model: self.model.into(),
            examples: self.examples.into(),
        };
        let _ = header.write_to_prefix(saved);
        header.checksum = checksum(saved).unwrap_or(0).into();
        let _ = header.write_to_prefix(saved);
        saved
    }

    /// The fixed part and the slots in use.
    #[inline(never)]
    fn view(&self) -> (&[u8], &[u8]) {
        let body = self.buffer.get(size_of::<Header>()..self.layout.bytes(self.slots));
        body.and_then(|body| body.split_at_checked(self.layout.fixed)).unwrap_or_default()
    }

    #[inline(never)]
    fn parts(&mut self) -> (&mut [u8], &mut [u8]) {
        let body = self.buffer.get_mut(size_of::<Header>()..self.layout.bytes(self.slots));
        body.and_then(|body| body.split_at_mut_checked(self.layout.fixed)).unwrap_or_default()
    }

    /// A slot's mean, and its tail.
    #[inline(never)]
    fn slot(&mut self, index: usize) -> Option<(&mut [u8], &mut [u8])> {
        let layout = self.layout;
        let slot = self.parts().1.chunks_exact_mut(layout.slot()).nth(index)?;
        slot.split_at_mut_checked(layout.features.values())
    }

    /// Takes one more slot, which is zero, into use.
    #[inline(never)]
    fn grow(&mut self) -> Result<usize, Error> {
        let (start, end) = (self.layout.bytes(self.slots), self.layout.bytes(self.slots + 1));
        check_room(self.buffer, end)?;
        self.buffer.get_mut(start..end).unwrap_or_default().fill(0);
        self.slots += 1;
        Ok(self.slots - 1)
    }

    fn features<'o>(&self, output: &Output<'o>) -> Result<&'o [u8], Error> {
        let features = output.features();
        (features.len() == self.layout.features.values())
            .then_some(features)
            .ok_or(Error::OtherModel)
    }
}

fn check_room(buffer: &[u8], needed: usize) -> Result<(), Error> {
    let error = Error::StateSize { needed: saturate(needed), found: saturate(buffer.len()) };
    (buffer.len() >= needed).then_some(()).ok_or(error)
}

/// The kind of state that a buffer claims to hold.
fn kind(buffer: &[u8]) -> Option<u16> {
    Some(Header::ref_from_prefix(buffer).ok()?.0.kind.get())
}

fn checksum(saved: &[u8]) -> Option<u32> {
    Some(CRC.checksum(saved.get(core::mem::offset_of!(Header, version)..)?))
}

/// Moves a mean of `weights[0]` examples toward one of `weights[1]`. Most steps are under one level, so
/// they are rounded by a dither that runs on with the example's number.
#[inline(never)]
fn blend(mean: &mut [u8], other: &[u8], weights: [u32; 2], example: u32) {
    let [own, theirs] = weights.map(|weight| weight.min(MOST_WEIGHT));
    let share = ((theirs << 16) / (own + theirs).max(1)) as i32;
    let mut dither = example.wrapping_mul(0xC13F_A9A9);
    for (mean, &other) in mean.iter_mut().zip(other) {
        let step = (i32::from(other) - i32::from(*mean)) * share + (dither >> 16) as i32;
        *mean = mean.wrapping_add((step >> 16) as u8);
        dither = dither.wrapping_add(0x91E1_0DA5);
    }
}
