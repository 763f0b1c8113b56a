//! How far data's values reach, gathered a part at a time, and the range to train on that follows.

use ndarray::ArrayD;
use rayon::prelude::*;

use super::array::with_array;
use super::{ValueRange, Values};
use crate::math;

/// The most images whose ends are ranked. Of more, every second is, then every fourth, and so on.
const RANKED_IMAGES: usize = 1 << 21;

/// How far some images' values reach.
pub struct Extent {
    pub all: ValueRange,
    /// Without the one image in a hundred that reaches furthest each way.
    pub ordinary: ValueRange,
}

/// What has been seen of the values. It does not depend on how they were divided into parts.
#[derive(Default)]
pub struct Survey {
    pub count: usize,
    pub is_bytes: bool,
    pub is_picture: bool,
    is_table: bool,
    all: Option<ValueRange>,
    /// The ends of one image in every `2^halvings`.
    ranked: Vec<ValueRange>,
    halvings: u32,
    /// The ends of each channel, or of each column of a table. Bytes have none.
    columns: Vec<(f64, f64)>,
}

impl Survey {
    pub fn of(values: &Values, is_picture: bool) -> Self {
        let mut survey = Self::default();
        survey.add(values, is_picture);
        survey
    }

    /// Takes in the next images, of which there must be at least one.
    pub fn add(&mut self, values: &Values, is_picture: bool) {
        (self.is_bytes, self.is_picture) = (matches!(values, Values::Bytes(_)), is_picture);
        for ends in with_array!(values, array => image_ends(array)) {
            let all = self.all.get_or_insert(ends);
            *all = ValueRange { low: all.low.min(ends.low), high: all.high.max(ends.high) };
            if self.count.is_multiple_of(1 << self.halvings) {
                if self.ranked.len() == RANKED_IMAGES {
                    self.ranked = self.ranked.iter().copied().step_by(2).collect();
                    self.halvings += 1;
                }
                self.ranked.push(ends);
            }
            self.count += 1;
        }
        if !self.is_bytes {
            with_array!(values, array => self.add_columns(array));
        }
    }

    fn add_columns<T: Copy + Into<f64>>(&mut self, images: &ArrayD<T>) {
        let &[_, height, width, channels] = images.shape() else { return };
        self.is_table = height == 1 && channels == 1 && width <= 256;
        self.columns.resize(if self.is_table { width } else { channels }, (f64::MAX, f64::MIN));
        if self.columns.len() == 1 {
            // It has no others to be lost beside.
            return;
        }
        for values in math::flat(images).chunks_exact(self.columns.len()) {
            for ((low, high), &value) in self.columns.iter_mut().zip(values) {
                (*low, *high) = (low.min(value.into()), high.max(value.into()));
            }
        }
    }

    pub fn all(&self) -> ValueRange {
        self.all.expect("at least one image")
    }

    pub fn extent(&self) -> Extent {
        let mut ranked = self.ranked.clone();
        let rank = if ranked.len() < 10 { 0 } else { ranked.len().div_ceil(100) };
        let low = ranked.select_nth_unstable_by(rank, |a, b| a.low.total_cmp(&b.low)).1.low;
        let high = ranked.select_nth_unstable_by(rank, |a, b| b.high.total_cmp(&a.high)).1.high;
        Extent { all: self.all(), ordinary: ValueRange { low, high } }
    }

    /// The range to train on. Bytes are kept as they are. Other values get a usual range if they fill
    /// most of one, and otherwise that of all but the most extreme images. Fails, with the reason, if
    /// one range cannot serve them all.
    pub fn range(&self) -> Result<ValueRange, String> {
        let Extent { all, ordinary } = self.extent();
        if self.is_bytes {
            return Ok(if self.is_picture || all.high > 1.0 {
                ValueRange::BYTE
            } else {
                ValueRange::UNIT
            });
        }
        let is_filled =
            |usual: &ValueRange| usual.contains(all) && ordinary.span() > usual.high / 2.0;
        let margin = ordinary.span() / 4.0;
        let own = ValueRange {
            low: all.low.max(ordinary.low - margin),
            high: all.high.min(ordinary.high + margin),
        };
        let flat =
            ValueRange { low: all.low, high: all.high.max(all.low + all.low.abs().max(1.0)) };
        let range = match [ValueRange::UNIT, ValueRange::BYTE, ValueRange::WORD]
            .into_iter()
            .find(is_filled)
        {
            // A model of a usual range would later read 16-bit pictures on their full scale.
            Some(usual) if self.is_picture && usual != ValueRange::WORD => {
                ValueRange { high: usual.high + 1.0, ..usual }
            }
            Some(usual) => usual,
            None if own.span() > 0.0 => own,
            None => flat,
        };
        match self.lost_part(range) {
            Some(part) => Err(format!(
                "the values run from {all}, and on that scale {part} would be all but constant in 8 bits; \
                 bring them to one scale, or choose the range with --range LOW,HIGH"
            )),
            None => Ok(range),
        }
    }

    /// Names a channel, or most of a table's columns, if its values differ but by only a few levels.
    fn lost_part(&self, range: ValueRange) -> Option<String> {
        let parts = self.columns.len();
        let levels =
            self.columns.iter().map(|(low, high)| (high - low) * 255.0 / f64::from(range.span()));
        let lost: Vec<_> =
            levels.clone().zip(0..).filter(|&(levels, _)| levels > 0.0 && levels < 4.0).collect();
        match &lost[..] {
            _ if self.count < 10 || levels.fold(0.0, f64::max) < 64.0 => None,
            _ if self.is_table => {
                (2 * lost.len() > parts).then(|| format!("{} of the {parts} columns", lost.len()))
            }
            lost => lost.first().map(|(_, channel): &(f64, usize)| format!("channel {channel}")),
        }
    }
}

/// Each image's least and greatest value.
fn image_ends<T: Copy + Into<f64> + PartialOrd + Sync>(images: &ArrayD<T>) -> Vec<ValueRange> {
    let ends = math::flat(images).par_chunks(images.len() / images.shape()[0]).map(|image| {
        // Padding is NaN, which after this loses every comparison.
        let first = *image.iter().find(|&&value| !value.into().is_nan()).unwrap_or(&image[0]);
        let low = extreme(image, first, |low, value| if value < low { value } else { low });
        let high = extreme(image, first, |high, value| if value > high { value } else { high });
        ValueRange { low: low.into() as f32, high: high.into() as f32 }
    });
    ends.collect()
}

/// A fold in lanes, since the compiler does not reorder one of floats.
fn extreme<T: Copy>(values: &[T], first: T, pick: impl Fn(T, T) -> T) -> T {
    let ((blocks, rest), mut lanes) = (values.as_chunks::<16>(), [first; 16]);
    for block in blocks {
        lanes = std::array::from_fn(|lane| pick(lanes[lane], block[lane]));
    }
    lanes.iter().chain(rest).fold(first, |found, &value| pick(found, value))
}
