//! Running a model's layers in one buffer.
//!
//! Outputs go to the two ends of the scratch buffer in turn, and a layer works in the gap between
//! its input and its output. The first layer reads the caller's image where it is. Features that
//! are collected from several layers have a part of their own, at the start.

use zerocopy::FromBytes;

use crate::layers::{Buffers, Placement, Plan};
use crate::tile::{Job, LANES, Tile};
use crate::{Error, Model, Output};

/// Lets the scratch buffer start at any address.
pub const ALIGNMENT_SLACK: usize = 3;

/// Follows the layers' plans, and tells what each needs of the buffer.
#[derive(Default)]
pub struct Needs {
    /// The bytes of the last output that is still in the buffer.
    held: usize,
}

impl Needs {
    /// The next layer's input, output and work, without what is collected.
    #[inline(never)]
    pub fn next(&mut self, plan: &Plan) -> usize {
        let (held, output) = (self.held, whole_words(plan.output_bytes()));
        let beside;
        (beside, self.held) = match plan.placement {
            Placement::InPlace => (0, output),
            Placement::Collected { is_last, .. } => (0, if is_last { 0 } else { held }),
            _ => (output, output),
        };
        held + beside + plan.work_bytes
    }
}

/// One image's way through a model. The buffers have been checked.
pub struct Run<'r, 's> {
    pub model: &'r Model<'r>,
    pub pixels: &'r [u8],
    pub scratch: &'s mut [u8],
    pub observe: &'r mut dyn FnMut(&[u8]),
}

impl<'s> Job for Run<'_, 's> {
    type Output = Result<Output<'s>, Error>;

    /// The steps before and after a layer are calls of their own, so that they hold no stack while it runs.
    fn run<const L: usize>(self, tile: impl Tile<L>) -> Self::Output {
        let Self { model, pixels, scratch, observe } = self;
        let too_small = model.too_small(scratch);
        let mut memory = Memory { is_high: true, values: pixels.len(), ..Memory::default() };
        (memory.features, memory.scratch) = divide(scratch, model.collected).ok_or(too_small)?;
        let mut layers = model.walk();
        while let Some((layer, plan)) = &layers.next(LANES) {
            let ran =
                memory.buffers(plan, pixels).as_mut().and_then(|buffers| layer.run(tile, buffers));
            observe(ran.and_then(|()| memory.settle(plan)).ok_or(too_small)?);
        }
        memory.output(model, too_small)
    }
}

/// The part for the collected features, and the whole words that are left.
fn divide(scratch: &mut [u8], collected: usize) -> Option<(&mut [u8], &mut [u8])> {
    let skip = scratch.as_ptr().addr().wrapping_neg() % 4;
    let length = scratch.len().checked_sub(ALIGNMENT_SLACK)? / 4 * 4;
    take_end(scratch.get_mut(skip..)?.get_mut(..length)?, collected, false)
}

/// The scratch buffer, and what the layers so far have left in it.
#[derive(Default)]
struct Memory<'s> {
    features: &'s mut [u8],
    /// How much of those is filled.
    collected: usize,
    scratch: &'s mut [u8],
    /// The length of the last output. It starts at the low end, or ends within 3 bytes of the high end.
    held: usize,
    is_high: bool,
    /// The length of the map that the next layer takes.
    values: usize,
    /// The length of the output before the last, and the logit step if the last is a head's.
    before: usize,
    logit_step: Option<f32>,
    error: Option<u32>,
    energy: Option<i32>,
}

impl<'s> Memory<'s> {
    #[inline(never)]
    fn buffers<'b>(&'b mut self, plan: &Plan, pixels: &'b [u8]) -> Option<Buffers<'b>> {
        let (map, free) = take_end(self.scratch, self.held, self.is_high)?;
        let (earlier, later) = self.features.split_at_mut_checked(self.collected)?;
        let outside = if self.collected > 0 && later.is_empty() { earlier } else { pixels };
        let (output, work) = match plan.placement {
            Placement::InPlace => return Some(Buffers { input: &[], output: map, work: free }),
            Placement::Collected { bytes, .. } => (later.get_mut(..bytes)?, free),
            _ => take_end(free, plan.output_bytes(), !self.is_high)?,
        };
        Some(Buffers {
            input: if self.held == 0 { outside } else { map.get(..self.values)? },
            output,
            work,
        })
    }

    /// Takes note of the output of a layer that has run, and gives it.
    #[inline(never)]
    fn settle(&mut self, plan: &Plan) -> Option<&[u8]> {
        let bytes = plan.output_bytes();
        self.values = plan.output.values();
        match plan.placement {
            Placement::Collected { is_last, .. } => {
                let start = if is_last { 0 } else { self.collected };
                (self.collected, self.held) =
                    (self.collected + bytes, if is_last { 0 } else { self.held });
                return self.features.get(start..self.collected);
            }
            Placement::InPlace if self.is_high => {
                move_up(take_end(self.scratch, whole_words(self.held), true)?.0, bytes)?;
            }
            Placement::InPlace => {}
            _ => self.is_high = !self.is_high,
        }
        self.before = core::mem::replace(&mut self.held, bytes);
        let output = &*take_end(self.scratch, bytes, self.is_high)?.0;
        if let Placement::Scores { logit_step, .. } = plan.placement {
            self.logit_step = Some(logit_step);
        } else if let Some((rest, error)) = output.get(self.values..)?.split_last_chunk() {
            self.error = self.error.or(Some(u32::from_le_bytes(*error)));
            self.energy = self.energy.or(rest.first_chunk().copied().map(i32::from_le_bytes));
        }
        Some(output)
    }

    #[inline(never)]
    fn output(&mut self, model: &Model, too_small: Error) -> Result<Output<'s>, Error> {
        let Self {
            features,
            scratch,
            held,
            is_high,
            values,
            before,
            logit_step,
            error,
            energy,
            ..
        } = core::mem::take(self);
        let (last, rest) = take_end(scratch, held, is_high).ok_or(too_small)?;
        let Some(logit_step) = logit_step else {
            let bytes = if held == 0 { features } else { last }.get(..values).ok_or(too_small)?;
            return Ok(Output { bytes, features: bytes, error, energy, ..Output::default() });
        };
        let features = if before == 0 {
            features
        } else {
            take_end(rest, before, !is_high).ok_or(too_small)?.0
        };
        let features = features.get(..model.features().values()).unwrap_or_default();
        let scores = <[i32]>::ref_from_prefix_with_elems(last, values).map_err(|_| too_small)?.0;
        Ok(Output { bytes: last, features, scores, logit_step, error, energy })
    }
}

pub fn whole_words(bytes: usize) -> usize {
    (bytes + 3) & !3
}

/// Moves the first `bytes` of a buffer, rounded up to whole words, to its end.
fn move_up(buffer: &mut [u8], bytes: usize) -> Option<()> {
    let (words, count) = (<[u32]>::mut_from_bytes(buffer).ok()?, bytes.div_ceil(4));
    let gap = words.len().checked_sub(count)?;
    (0..count).rev().try_for_each(|word| {
        *words.get_mut(word + gap)? = *words.get(word)?;
        Some(())
    })
}

/// Splits `bytes`, rounded up to whole words, off one end. Gives them and the rest.
#[inline(never)]
fn take_end(buffer: &mut [u8], bytes: usize, is_high: bool) -> Option<(&mut [u8], &mut [u8])> {
    let padded = whole_words(bytes);
    let middle = if is_high { buffer.len().checked_sub(padded)? } else { padded };
    let (low, high) = buffer.split_at_mut_checked(middle)?;
    let (end, rest) = if is_high { (high, low) } else { (low, high) };
    Some((end.get_mut(..bytes)?, rest))
}
