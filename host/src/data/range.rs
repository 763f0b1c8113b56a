//! The mapping of an array's values to the bytes that a model takes.

use std::fmt;

use ndarray::ArrayD;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::Values;
use super::array::with_array;
use crate::{math, progress};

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
        let range = match [Self::UNIT, Self::BYTE, Self::WORD].into_iter().find(is_filled) {
            // A model of a usual range would later read 16-bit pictures on their full scale.
            Some(usual) if is_picture && usual != Self::WORD => {
                Self { high: usual.high + 1.0, ..usual }
            }
            Some(usual) => usual,
            None if own.span() > 0.0 => own,
            None => flat,
        };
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
        let is_bytes = matches!(values, Values::Bytes(_));
        let range = match is_usual {
            true if is_bytes && (is_picture || all.high > 1.0) => Self::BYTE,
            true if is_picture => Self::WORD,
            _ => self,
        };
        let slack = range.span() / 4.0;
        let allowed = Self { low: range.low - slack, high: range.high + slack };
        let is_beyond = || {
            !allowed.contains(ordinary)
                && with_array!(values, array => allowed.share_outside(array)) > 0.1
        };
        let is_scaled_down = is_usual
            && range != Self::UNIT
            && Self { low: -8.0, high: 8.0 }.contains(all)
            && all.high.fract() != 0.0;
        let is_other_type = is_bytes && !is_usual && !Self::BYTE.contains(self);
        // A few images may well be dark or quiet. Many that all are, are on another scale.
        let is_faint = all.span() > 0.0 && all.span() < range.span() / 100.0;
        let are_many = with_array!(values, array => array.shape()[0]) >= 100;

        let advice = "say which values stand for those two with --range LOW,HIGH";
        let problem = format!("the values run from {all}, but the model's ran from {range}");
        if is_scaled_down || is_other_type || is_faint && are_many || is_beyond() {
            return Err(format!("{problem}; {advice}"));
        } else if is_faint {
            progress::note(format!("{problem}; if they are on another scale, {advice}"));
        }
        Ok(range)
    }

    fn contains(self, other: Self) -> bool {
        self.low <= other.low && other.high <= self.high
    }

    fn share_outside<T: Copy + Into<f64> + Sync>(self, array: &ArrayD<T>) -> f64 {
        let inside = f64::from(self.low)..=f64::from(self.high);
        let values = || {
            math::flat(array).par_iter().map(|&value| value.into()).filter(|value| !value.is_nan())
        };
        values().filter(|value| !inside.contains(value)).count() as f64 / values().count() as f64
    }

    /// Names a channel, or most of a table's columns, if its values differ but by only a few levels.
    fn lost_part<T: Copy + Into<f64>>(self, images: &ArrayD<T>) -> Option<String> {
        let &[count, height, width, channels] = images.shape() else { return None };
        let is_table = height == 1 && channels == 1 && width <= 256;
        let parts = if is_table { width } else { channels };
        let mut ends = vec![(f64::MAX, f64::MIN); parts];
        for values in math::flat(images).chunks_exact(parts) {
            for ((low, high), &value) in ends.iter_mut().zip(values) {
                (*low, *high) = (low.min(value.into()), high.max(value.into()));
            }
        }
        let levels = ends.iter().map(|(low, high)| (high - low) * 255.0 / f64::from(self.span()));
        let lost: Vec<_> =
            levels.clone().zip(0..).filter(|&(levels, _)| levels > 0.0 && levels < 4.0).collect();
        match &lost[..] {
            _ if count < 10 || levels.fold(0.0, f64::max) < 64.0 => None,
            _ if is_table => {
                (2 * lost.len() > parts).then(|| format!("{} of the {parts} columns", lost.len()))
            }
            lost => lost.first().map(|(_, channel): &(f64, usize)| format!("channel {channel}")),
        }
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
                    // Padding is NaN, which after this loses every comparison.
                    let first =
                        *image.iter().find(|&&value| !value.into().is_nan()).unwrap_or(&image[0]);
                    let low = image
                        .iter()
                        .fold(first, |low, &value| if value < low { value } else { low });
                    let high = image
                        .iter()
                        .fold(first, |high, &value| if value > high { value } else { high });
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
