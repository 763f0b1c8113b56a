//! The mapping of an array's values to the bytes that a model takes.

use std::fmt;

use ndarray::ArrayD;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::Values;
use super::array::with_array;
use crate::math;

/// The values that the bytes 0 and 255 stand for. Values beyond them are clamped.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ValueRange {
    /// The value of the byte 0.
    pub low: f32,
    /// The value of the byte 255.
    pub high: f32,
}

impl ValueRange {
    /// The range of pictures.
    pub const BYTE: Self = Self { low: 0.0, high: 255.0 };
    /// The range of booleans, and of pictures that were scaled to floats.
    pub const UNIT: Self = Self { low: 0.0, high: 1.0 };

    /// The range to train on: one of the two usual ones if the values fill most of it, and otherwise
    /// the range of all but the most extreme images.
    pub(super) fn for_training(values: &Values) -> Self {
        let Extent { all, ordinary } = Extent::of(values);
        let fills = |usual: Self| {
            all.low >= 0.0 && all.high <= usual.high && ordinary.span() > usual.high / 2.0
        };
        match values {
            Values::Bytes(_) if all.high > 1.0 => Self::BYTE,
            Values::Bytes(_) => Self::UNIT,
            _ if fills(Self::UNIT) => Self::UNIT,
            _ if fills(Self::BYTE) => Self::BYTE,
            _ => {
                let margin = ordinary.span() / 4.0;
                let (low, high) =
                    (all.low.max(ordinary.low - margin), all.high.min(ordinary.high + margin));
                let flat =
                    Self { low: all.low, high: all.high.max(all.low + all.low.abs().max(1.0)) };
                if high > low { Self { low, high } } else { flat }
            }
        }
    }

    /// The range for values that go into a model that was trained on `self`. Fails with the values'
    /// own range if the two are clearly on different scales.
    pub(super) fn for_inference(self, values: &Values) -> Result<Self, Self> {
        let Extent { all, ordinary } = Extent::of(values);
        if matches!(values, Values::Bytes(_)) && (self == Self::BYTE || self == Self::UNIT) {
            return Ok(if self == Self::UNIT && all.high <= 1.0 { Self::UNIT } else { Self::BYTE });
        }
        let is_far_outside =
            ordinary.low < self.low - self.span() || ordinary.high > self.high + self.span();
        let is_far_smaller = all.span() > 0.0
            && all.span() < self.span() / 100.0
            && all.low.abs().max(all.high.abs()) <= 1.0;
        if is_far_outside || is_far_smaller { Err(all) } else { Ok(self) }
    }

    /// The values as bytes, in row-major order.
    pub(super) fn to_bytes(self, values: Values) -> Vec<u8> {
        let (low, scale) =
            (f64::from(self.low), 255.0 / (f64::from(self.high) - f64::from(self.low)));
        let byte = move |value: f64| ((value - low) * scale + 0.5) as u8;
        fn map<T: Copy + Into<f64> + Sync>(
            array: &ArrayD<T>,
            byte: impl Fn(f64) -> u8 + Sync,
        ) -> Vec<u8> {
            math::flat(array).par_iter().map(|&value| byte(value.into())).collect()
        }
        match values {
            Values::Bytes(array) if self == Self::BYTE => {
                let count = array.len();
                let mut bytes = array.into_raw_vec_and_offset().0;
                bytes.truncate(count);
                bytes
            }
            values => with_array!(&values, array => map(array, byte)),
        }
    }

    fn span(self) -> f32 {
        self.high - self.low
    }
}

impl fmt::Display for ValueRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {}", self.low, self.high)
    }
}

/// How far some images' values reach.
struct Extent {
    all: ValueRange,
    /// Without the one image in a hundred that reaches furthest each way.
    ordinary: ValueRange,
}

impl Extent {
    fn of(values: &Values) -> Self {
        fn each<T: Copy + Into<f64> + PartialOrd + Sync>(
            images: &ArrayD<T>,
        ) -> (Vec<f32>, Vec<f32>) {
            let ends =
                math::flat(images).par_chunks(images.len() / images.shape()[0]).map(|image| {
                    let low = image
                        .iter()
                        .fold(image[0], |low, &value| if value < low { value } else { low });
                    let high = image
                        .iter()
                        .fold(image[0], |high, &value| if value > high { value } else { high });
                    (low.into() as f32, high.into() as f32)
                });
            ends.unzip()
        }
        let (mut lows, mut highs) = with_array!(values, array => each(array));
        lows.sort_unstable_by(f32::total_cmp);
        highs.sort_unstable_by(|a, b| b.total_cmp(a));
        let at = |rank: usize| ValueRange { low: lows[rank], high: highs[rank] };
        Self {
            all: at(0),
            ordinary: at(if lows.len() < 10 { 0 } else { lows.len().div_ceil(100) }),
        }
    }
}
