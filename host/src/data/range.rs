//! The mapping of an array's values to the bytes that a model takes.

use std::fmt;

use ndarray::ArrayD;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::Values;
use super::array::with_array;
use super::survey::{Extent, Survey};
use crate::math::{self, simd};
use crate::progress;

/// The values that one task goes through.
const TASK_VALUES: usize = 1 << 16;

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

    /// Whether it is one of those three, and not one that was measured.
    pub fn is_usual(self) -> bool {
        [Self::UNIT, Self::BYTE, Self::WORD].contains(&self)
    }

    /// The range for values that go into a model that was trained on `self`. Fails, with the reason,
    /// if the two are clearly on different scales.
    pub(super) fn for_inference(self, values: &Values, is_picture: bool) -> Result<Self, String> {
        let survey = Survey::of(values, is_picture);
        let range = self.for_surveyed(&survey);
        self.check(&survey, || range.count_beyond(values)).map(|()| range)
    }

    /// [`Self::for_inference`] without its checks.
    pub(super) fn for_surveyed(self, survey: &Survey) -> Self {
        match self.is_usual() {
            true if survey.is_bytes && (survey.is_picture || survey.all().high > 1.0) => Self::BYTE,
            true if survey.is_picture => Self::WORD,
            _ => self,
        }
    }

    /// Its checks. `beyond` gives the sums of [`Self::count_beyond`] for that range.
    pub(super) fn check(
        self,
        survey: &Survey,
        beyond: impl FnOnce() -> [usize; 2],
    ) -> Result<(), String> {
        let (Extent { all, ordinary }, range) = (survey.extent(), self.for_surveyed(survey));
        let (is_usual, is_bytes) = (self.is_usual(), survey.is_bytes);
        let is_beyond = || {
            !range.with_slack().contains(ordinary) && {
                let [outside, values] = beyond();
                10 * outside > values
            }
        };
        let is_scaled_down = is_usual
            && range != Self::UNIT
            && Self { low: -8.0, high: 8.0 }.contains(all)
            && all.high.fract() != 0.0;
        let is_other_type = is_bytes && !is_usual && !Self::BYTE.contains(self);
        // A few images may well be dark or quiet. Many that all are, are on another scale.
        let is_faint = all.span() > 0.0 && all.span() < range.span() / 100.0;
        let are_many = survey.count >= 100;

        let advice = "say which values stand for those two with --range LOW,HIGH";
        let problem = format!("the values run from {all}, but the model's ran from {range}");
        if is_scaled_down || is_other_type || is_faint && are_many {
            return Err(format!("{problem}; {advice}"));
        } else if is_beyond() {
            let Self { low, high } = range;
            return Err(format!(
                "{problem}; {advice}, or clip them to the model's with --range={low},{high}"
            ));
        } else if is_faint {
            progress::note(format!("{problem}; if they are on another scale, {advice}"));
        }
        Ok(())
    }

    pub(super) fn contains(self, other: Self) -> bool {
        self.low <= other.low && other.high <= self.high
    }

    fn with_slack(self) -> Self {
        Self { low: self.low - self.span() / 4.0, high: self.high + self.span() / 4.0 }
    }

    /// The number of values that lie well outside it, and of all values.
    pub(super) fn count_beyond(self, values: &Values) -> [usize; 2] {
        fn count<T: Copy + Into<f64> + Sync>(array: &ArrayD<T>, ends: ValueRange) -> [usize; 2] {
            let of_part = |part: &[T]| {
                simd::vectorize(
                    #[inline(always)]
                    || {
                        let (mut outside, mut all) = (0usize, 0usize);
                        for value in part.iter().map(|&value| value.into()) {
                            let is_outside = (value < ends.low.into()) | (value > ends.high.into());
                            outside = outside.wrapping_add(is_outside.into());
                            all = all.wrapping_add((!value.is_nan()).into());
                        }
                        [outside, all]
                    },
                )
            };
            let parts = math::flat(array).par_chunks(TASK_VALUES).map(of_part);
            parts.reduce(|| [0; 2], |a, b| [a[0] + b[0], a[1] + b[1]])
        }
        match values {
            Values::Bytes(array) if self.contains(Self::BYTE) => [0, array.len()],
            values => with_array!(values, array => count(array, self.with_slack())),
        }
    }

    /// The values as bytes, in row-major order.
    pub(super) fn to_bytes(self, values: Values) -> Vec<u8> {
        let (low, scale) =
            (f64::from(self.low), 255.0 / (f64::from(self.high) - f64::from(self.low)));
        // This is `as u8` in a form that vectorizes. Adding 2⁵² puts a whole number in the lowest bits.
        let byte = move |value: f64| {
            let level = (value - low) * scale + 0.5;
            let level = if level > 0.0 { level.min(255.0).floor() } else { 0.0 };
            (level + (1u64 << 52) as f64).to_bits() as u8
        };
        fn map<T: Copy + Into<f64> + Sync>(
            array: &ArrayD<T>,
            byte: impl Fn(f64) -> u8 + Sync,
        ) -> Vec<u8> {
            let mut bytes = vec![0; array.len()];
            let parts =
                bytes.par_chunks_mut(TASK_VALUES).zip(math::flat(array).par_chunks(TASK_VALUES));
            parts.for_each(|(to, from)| simd::update(to, from, |to, from| *to = byte(from.into())));
            bytes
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

    pub(super) fn span(self) -> f32 {
        self.high - self.low
    }
}

impl fmt::Display for ValueRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {}", self.low, self.high)
    }
}
