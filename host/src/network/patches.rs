use ndarray::Array2;
use retinula_kernel::{Shape, Window};

use crate::data::Images;
use crate::math::flat_mut;

/// The square of the largest pixel, by which variances differ between floats and bytes.
const BYTE_SQUARED: f32 = 255.0 * 255.0;

/// How patches are cut from a map, for training and for convolution alike.
#[derive(Clone, Copy)]
pub struct Patches {
    /// The map's shape.
    pub input: Shape,
    /// The patches' size and stride.
    pub window: Window,
    /// If set, each patch becomes `(x - mean) / sqrt(variance + floor)`.
    pub contrast_floor: Option<f32>,
}

impl Patches {
    /// The number of values in a patch.
    pub fn depth(&self) -> usize {
        self.window.patch(self.input).values()
    }

    /// A variance floor as the kernel holds it: added to a sum of squares of bytes.
    pub fn integer_floor(&self, floor: f32) -> u32 {
        ((floor * BYTE_SQUARED * self.depth() as f32).round() as u32).max(1)
    }

    /// The nearest floor that the kernel can hold.
    pub fn representable_floor(&self, floor: f32) -> f32 {
        self.integer_floor(floor) as f32 / (BYTE_SQUARED * self.depth() as f32)
    }

    /// Where each of a patch's values lies from its corner.
    pub(super) fn offsets(&self) -> Vec<usize> {
        let run = self.window.patch(self.input).row_values();
        (0..self.depth()).map(|tap| self.input.offset(tap / run, 0) + tap % run).collect()
    }

    /// The patches that start at these indices of `maps`, as rows, and normalized if that is set.
    pub fn gather(&self, maps: &[u8], corners: &[usize]) -> Array2<f32> {
        let offsets = self.offsets();
        let mut rows = Array2::zeros((corners.len(), offsets.len()));
        for (row, &corner) in flat_mut(&mut rows).chunks_exact_mut(offsets.len()).zip(corners) {
            row.iter_mut()
                .zip(&offsets)
                .for_each(|(value, offset)| *value = Images::float(maps[corner + offset]));
            if self.contrast_floor.is_some() {
                let (sum, squares) = row
                    .iter()
                    .map(|&value| f64::from(value))
                    .fold((0.0, 0.0), |(sum, squares), value| {
                        (sum + value, squares + value * value)
                    });
                let (mean, gain) = ((sum / row.len() as f64) as f32, self.gain(sum, squares));
                row.iter_mut().for_each(|value| *value = (*value - mean) * gain);
            }
        }
        rows
    }

    /// The factor that normalizes the patch at each corner of a map. Empty without normalization.
    pub(super) fn gains(&self, map: &[f32], corners: &[usize]) -> Vec<f32> {
        if self.contrast_floor.is_none() {
            return Vec::new();
        }
        // Sums and sums of squares over all values above and to the left of each place.
        let pitch = self.input.row_values();
        let mut totals = vec![[0.0f64; 2]; (self.input.height as usize + 1) * (pitch + 1)];
        for (y, row) in map.chunks_exact(pitch).enumerate() {
            let (above, below) = totals[y * (pitch + 1) + 1..].split_at_mut(pitch + 1);
            let (mut sum, mut squares) = (0.0, 0.0);
            for ((total, above), &value) in below.iter_mut().zip(&*above).zip(row) {
                (sum, squares) = (sum + f64::from(value), squares + f64::from(value).powi(2));
                *total = [above[0] + sum, above[1] + squares];
            }
        }
        let (down, across) =
            (self.window.height as usize * (pitch + 1), self.window.patch(self.input).row_values());
        let gain = |&corner: &usize| {
            let at = &totals[corner + corner / pitch..];
            let [sum, squares] =
                [0, 1].map(|i| at[down + across][i] - at[down][i] - at[across][i] + at[0][i]);
            self.gain(sum, squares)
        };
        corners.iter().map(gain).collect()
    }

    fn gain(&self, sum: f64, squares: f64) -> f32 {
        let share = 1.0 / self.depth() as f64;
        let variance = (squares * share - (sum * share).powi(2)).max(0.0);
        (variance as f32 + self.contrast_floor.unwrap_or(0.0)).sqrt().recip()
    }
}
