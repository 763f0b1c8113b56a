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

    /// The range of 16-bit pictures.
    pub const WORD: Self = Self { low: 0.0, high: 65535.0 };

    /// The range to train on. Bytes are kept as they are. Other values get a usual range if they fill
    /// most of one, and otherwise that of all but the most extreme images. Fails, with the reason, if
    /// one range cannot serve them all.
    pub(super) fn for_training(values: &Values, is_picture: bool) -> Result<Self, String> {
        let Extent { all, ordinary } = Extent::of(values);
        if let Values::Bytes(_) = values {
            return Ok(if is_picture || all.high > 1.0 { Self::BYTE } else { Self::UNIT });
        }
        let is_filled = |usual: &Self| usual.contains(all) && ordinary.span() > usual.high / 2.0;
        let margin = ordinary.span() / 4.0;
        let own = Self {
            low: all.low.max(ordinary.low - margin),
            high: all.high.min(ordinary.high + margin),
        };
        let flat = Self { low: all.low, high: all.high.max(all.low + all.low.abs().max(1.0)) };
        let usual = [Self::UNIT, Self::BYTE, Self::WORD].into_iter().find(is_filled);
        let range = usual.unwrap_or(if own.span() > 0.0 { own } else { flat });
        match with_array!(values, array => range.lost_part(array)) {
            Some(part) => Err(format!(
                "the values run from {all}, and on that scale {part} would be all but constant in 8 bits; \
                 bring them to one scale, or choose the range with --range LOW,HIGH"
            )),
            None => Ok(range),
        }
    }

    /// The range for values that go into a model that was trained on `self`. Fails, with the reason,
    /// if the two are clearly on different scales.
    pub(super) fn for_inference(self, values: &Values, is_picture: bool) -> Result<Self, String> {
        let Extent { all, ordinary } = Extent::of(values);
        let is_usual = [Self::UNIT, Self::BYTE, Self::WORD].contains(&self);
        let is_other_scale = match values {
            Values::Bytes(_) if all.high == 1.0 && !is_picture => self.span() > 16.0,
            Values::Bytes(_) if is_usual => return Ok(Self::BYTE),
            Values::Bytes(_) => !Self::BYTE.contains(self),
            _ if is_picture && is_usual && all.high > 255.0 => return Ok(Self::WORD),
            // Quiet signals are small too, so only the scales of floats count against a usual range.
            _ if is_usual
                && self != Self::UNIT
                && all.span() > 0.0
                && all.low.abs().max(all.high.abs()) < 8.0 =>
            {
                true
            }
            _ => {
                let slack = self.span() / 4.0;
                let allowed = Self { low: self.low - slack, high: self.high + slack };
                let is_tiny = all.span() > 0.0
                    && all.span() < self.span() / 100.0
                    && Self { low: -1.0, high: 1.0 }.contains(all);
                is_tiny
                    || !allowed.contains(ordinary)
                        && with_array!(values, array => allowed.share_outside(array)) > 0.1
            }
        };
        if is_other_scale {
            let advice = "say which values stand for those two with --range LOW,HIGH";
            return Err(format!(
                "the values run from {all}, but the model's ran from {self}; {advice}"
            ));
        }
        Ok(self)
    }

    fn contains(self, other: Self) -> bool {
        self.low <= other.low && other.high <= self.high
    }

    fn share_outside<T: Copy + Into<f64> + Sync>(self, array: &ArrayD<T>) -> f64 {
        let inside = f64::from(self.low)..=f64::from(self.high);
        math::flat(array).par_iter().filter(|&&value| !inside.contains(&value.into())).count()
            as f64
            / array.len() as f64
    }

    /// Names a channel, or most of an image's values, if they vary between images but by only a few levels.
    fn lost_part<T: Copy + Into<f64>>(self, images: &ArrayD<T>) -> Option<String> {
        let (count, channels) = (images.shape()[0], images.shape()[3]);
        let size = images.len() / count;
        let mut ends = vec![(f64::MAX, f64::MIN); size];
        for image in math::spread(count, 1000) {
            for ((low, high), &value) in ends.iter_mut().zip(&math::flat(images)[image * size..]) {
                (*low, *high) = (low.min(value.into()), high.max(value.into()));
            }
        }
        let spans: Vec<f64> = ends.iter().map(|(low, high)| high - low).collect();
        let is_lost =
            |span: f64| count >= 10 && span > 0.0 && span < f64::from(self.span()) * 4.0 / 255.0;
        let widest =
            |channel: usize| spans[channel..].iter().step_by(channels).copied().fold(0.0, f64::max);
        let lost = spans.iter().filter(|&&span| is_lost(span)).count();
        let channel = (0..channels)
            .find(|&channel| is_lost(widest(channel)))
            .map(|channel| format!("channel {channel}"));
        (2 * lost > size).then(|| format!("{lost} of an image's {size} values")).or(channel)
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
