//! How odd an image's features are, by their distance from the nearest of some normal prototypes.
//!
//! The anomaly head, [`Normal`](crate::Normal) and the host's `fit` all work with these steps, which
//! `docs/format.md` specifies.

use zerocopy::little_endian::{I32, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::Shape;
use crate::wide::divide;

/// The most features that distances are taken between. A squared distance then fits 32 bits.
pub const MAX_FEATURES: usize = 1 << 16;
/// A distance counts toward the usual one as at most this many times that.
pub const MOST_USUAL: u32 = 4;
/// The level in a map of a cell that is as far from normal as it usually is.
pub const USUAL_LEVEL: u8 = 32;
/// A rate of false alarms counts them in this many normal images.
pub const MILLION: u32 = 1_000_000;

/// The units in 1, for a cell's distance and for its ratio to the usual one.
const ONE: u32 = 1024;
/// A score is a stray's if it passes all but the top tenth by this many times their distance from the median.
const STRAY: i64 = 6;
/// A distance is given up on, if it cannot be the least, after each this many features.
const STRETCH: usize = 256;

/// The verdict on one image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Anomaly<'a> {
    /// Higher is stranger.
    pub score: i32,
    /// The highest score that counts as normal. It is at least 1.
    pub threshold: i32,
    /// One byte for each cell of the features' grid, row by row, which is [`USUAL_LEVEL`] times the
    /// cell's distance over its usual one.
    pub map: &'a [u8],
}

impl Anomaly<'_> {
    /// The names of the verdicts without and with an alarm, which are an anomaly head's classes.
    pub const CLASSES: [&'static str; 2] = ["normal", "anomaly"];

    /// Whether the score is above the threshold.
    pub fn is_alarm(&self) -> bool {
        self.score > self.threshold
    }
}

/// The features of typical normal images.
#[derive(Clone, Copy)]
pub struct Prototypes<'a> {
    /// The shape of the features: valid, and of at most [`MAX_FEATURES`] values.
    pub shape: Shape,
    /// One prototype after another.
    pub bytes: &'a [u8],
    /// The distance from the start of one to that of the next, and at least their length.
    pub pitch: usize,
}

impl<'a> Prototypes<'a> {
    /// The index of the first of the nearest, leaving out `except`, and its squared distance.
    #[cfg_attr(target_os = "none", inline(never))]
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn nearest(&self, features: &[u8], except: Option<usize>) -> Option<(usize, u32)> {
        let (mut nearest, mut least) = (None, u32::MAX);
        'prototypes: for (index, prototype) in
            self.bytes.chunks_exact(self.pitch.max(1)).enumerate()
        {
            let mut distance = 0;
            for (ours, theirs) in features.chunks(STRETCH).zip(prototype.chunks(STRETCH)) {
                distance += squared_distance(ours, theirs);
                if distance >= least || except == Some(index) {
                    continue 'prototypes;
                }
            }
            (nearest, least) = (Some(index), distance);
        }
        Some((nearest?, least))
    }

    pub(crate) fn get(&self, index: usize) -> Option<&'a [u8]> {
        self.bytes.get(index * self.pitch..)?.get(..self.shape.values())
    }

    /// Each cell's distance from the nearest prototype. `None` if there are no prototypes.
    #[inline(always)]
    pub fn cells(&self, features: &'a [u8]) -> Option<impl Iterator<Item = u32> + use<'a>> {
        self.cells_from(self.nearest(features, None)?.0, features)
    }

    /// Busy images scatter more widely than plain ones, so the distances are over the features' sum.
    #[inline(never)]
    pub(crate) fn cells_from(
        &self,
        prototype: usize,
        features: &'a [u8],
    ) -> Option<impl Iterator<Item = u32> + use<'a>> {
        let sum: u32 = features.iter().map(|&byte| u32::from(byte)).sum();
        let mass = sum + self.shape.values() as u32 / 2 + 1;
        let (channels, gain) = (self.shape.channels as usize, ONE * self.shape.pixels() as u32);
        let (mut ours, mut theirs) = (features, self.get(prototype)?);
        Some(core::iter::from_fn(move || {
            let distance =
                squared_distance(ours.split_off(..channels)?, theirs.split_off(..channels)?);
            Some(divide(u64::from(distance) * u64::from(gain), mass.into()) as u32)
        }))
    }
}

/// Of up to [`MAX_FEATURES`] pairs. A chip keeps one copy, and a host's callers choose its vectors.
#[cfg_attr(target_os = "none", inline(never))]
#[cfg_attr(not(target_os = "none"), inline(always))]
pub(crate) fn squared_distance(a: &[u8], b: &[u8]) -> u32 {
    let mut sum = 0;
    for (&a, &b) in a.iter().zip(b) {
        let difference = i32::from(i16::from(a) - i16::from(b));
        sum += (difference * difference) as u32;
    }
    sum
}

/// Two measures of an image: one for a change all over, and one for a spot.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Oddness {
    /// The mean distance of the cells.
    whole: I32,
    /// The largest ratio of a cell's distance to its usual one.
    spot: I32,
}

impl Oddness {
    /// From [`Prototypes::cells`] and their usual values. It fills as much of a map as there is.
    #[inline(never)]
    pub fn new(cells: &mut dyn Iterator<Item = u32>, usual: &[U32], map: &mut [u8]) -> Self {
        let count = usual.len() as u64;
        let typical = divide(usual.iter().map(|usual| u64::from(usual.get())).sum(), count);
        let (mut total, mut spot, mut map) = (0, 0, map.iter_mut());
        for (cell, usual) in cells.map(u64::from).zip(usual) {
            // Half of the yardstick is the typical cell's, or a still corner would count for too much.
            let yardstick = u64::from(usual.get()) + typical + 1;
            let ratio = divide(u64::from(2 * ONE) * cell, yardstick).min(1 << 24) as u32;
            (total, spot) = (total + cell, spot.max(ratio));
            if let Some(level) = map.next() {
                *level = (ratio * u32::from(USUAL_LEVEL) / ONE).min(255) as u8;
            }
        }
        Self { whole: I32::new(divide(total, count) as i32), spot: I32::new(spot as i32) }
    }
}

/// The step from an [`Oddness`] to a score, and the threshold for that.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Scale {
    /// What a spot's measure is multiplied by, in units of 2⁻¹⁶.
    pub slope: I32,
    /// What is then added to it.
    pub offset: I32,
    /// As in [`Anomaly`].
    pub threshold: I32,
}

impl Scale {
    /// From normal images that the prototypes have not seen, of which this many in a [`MILLION`] may
    /// score above the threshold.
    pub fn new(normal: impl Iterator<Item = Oddness> + Clone, false_alarms: u32) -> Self {
        let count = normal.clone().count() as u64;
        let ranked = |measure: &dyn Fn(Oddness) -> i32, rank| ranked(&normal, measure, rank);
        // The median, and how far the 95th percentile is above it.
        let spread = |measure: &dyn Fn(Oddness) -> i32| {
            let median = ranked(measure, count.div_ceil(2));
            (median, ranked(measure, count - divide(count + 19, 20)).max(median) - median)
        };
        let (whole, spot) = (spread(&|image| image.whole.get()), spread(&|image| image.spot.get()));

        // Spots take on the spread of the whole, and start lower, so that only a clear one decides.
        let slope = narrow(ratio(whole.1 << 16, spot.1.max(spot.0 / 64) + 1));
        let offset = narrow(whole.0 - whole.1 * 3 / 4 - ((spot.0 * i64::from(slope.get())) >> 16));
        let scale = Self { slope, offset, threshold: I32::ZERO };

        // A new normal image is as likely to fall into any of the gaps that the scores leave. If even the
        // last gap is too likely, the threshold moves on as if the scores had an exponential tail.
        let allowed = (count + 1) * u64::from(false_alarms.max(1));
        let rank = (count + 1).saturating_sub(divide(allowed, MILLION.into()).max(1));
        let halvings = 32 - (divide(u64::from(MILLION) - 1, allowed) as u32).leading_zeros();
        let score = |image| scale.score(image);
        let (median, mut threshold) = (ranked(&score, count.div_ceil(2)), ranked(&score, rank));
        if rank == count {
            // A stray frame among the normal ones must not put every anomaly under the threshold.
            let sound = ranked(&score, count - divide(count + 9, 10));
            let scores = normal.clone().map(|image| i64::from(score(image)));
            threshold =
                scores.filter(|own| own - sound <= STRAY * (sound - median)).fold(sound, i64::max);
        }
        let doublings = 63 - (count + 2).leading_zeros();
        threshold += ratio((threshold - median) * i64::from(halvings), doublings.into());
        Self { threshold: narrow(threshold.max(1)), ..scale }
    }

    /// The larger of the two measures, on the scale of the whole.
    #[inline(never)]
    pub fn score(&self, Oddness { whole, spot }: Oddness) -> i32 {
        let spot = (i64::from(spot.get()) * i64::from(self.slope.get())) >> 16;
        narrow(spot + i64::from(self.offset.get())).get().max(whole.get())
    }
}

/// The measure, which is not negative, of the image with this rank from 1. It needs no memory.
#[inline(never)]
fn ranked(
    images: &(impl Iterator<Item = Oddness> + Clone),
    measure: &dyn Fn(Oddness) -> i32,
    rank: u64,
) -> i64 {
    let is_past =
        |value| images.clone().filter(|&image| measure(image) < value).count() as u64 >= rank;
    let bits = (0..31).rev().map(|bit| 1 << bit);
    bits.fold(0, |value, bit| value | if is_past(value | bit) { 0 } else { bit }).into()
}

/// Rounded toward zero. The divisor is positive.
fn ratio(dividend: i64, divisor: i64) -> i64 {
    dividend.signum() * divide(dividend.unsigned_abs(), divisor as u64) as i64
}

fn narrow(value: i64) -> I32 {
    I32::new(value.clamp(i32::MIN.into(), i32::MAX.into()) as i32)
}
