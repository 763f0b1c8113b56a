use ndarray::Array2;
use retinula_kernel::format::{CONTRAST_LENGTH, MAX_BRIGHTNESS_SQUARED};
use retinula_kernel::{Shape, Window};

use crate::data::Images;
use crate::math::flat_mut;

/// How patches are cut from a map, for training and for convolution alike.
#[derive(Clone, Copy)]
pub struct Patches {
    /// The map's shape.
    pub input: Shape,
    /// The patches' size and stride.
    pub window: Window,
    /// Their normalization, if any.
    pub contrast: Option<Contrast>,
}

/// Contrast normalization, in the kernel's units so that both agree exactly on what it is.
#[derive(Clone, Copy, Default)]
pub struct Contrast {
    /// What is added to a patch's sum of squared bytes. At least 1.
    pub floor: u32,
    /// As in the kernel's record.
    pub brightness: u32,
}

/// One patch's normalization: `(x - mean) * gain + brightness`.
#[derive(Clone, Copy)]
pub(super) struct Normalization {
    pub mean: f32,
    pub gain: f32,
    pub brightness: f32,
}

impl Patches {
    /// The number of values in a patch.
    pub fn depth(&self) -> usize {
        self.window.patch(self.input).values()
    }

    /// These patches, each taken to about `(x - mean) / sqrt(variance + floor)` plus
    /// `brightness * (2 mean - 1)`. The brightness runs from 0 to 1.
    pub fn normalized(self, floor: f32, brightness: f32) -> Self {
        let depth = self.depth() as u32;
        let floor = ((floor * 255.0 * 255.0 * depth as f32).round() as u32).max(1);
        let brightness = (brightness * (MAX_BRIGHTNESS_SQUARED / depth).isqrt() as f32) as u32;
        Self { contrast: Some(Contrast { floor, brightness }), ..self }
    }

    /// The float that 1 stands for in one of the kernel's normalized patches.
    pub fn normalized_step(&self) -> f64 {
        (self.depth() as f64).sqrt() / f64::from(CONTRAST_LENGTH)
    }

    /// Where each of a patch's values lies from its corner.
    pub(super) fn offsets(&self) -> Vec<usize> {
        let run = self.window.patch(self.input).row_values();
        (0..self.depth()).map(|tap| self.input.offset(tap / run, 0) + tap % run).collect()
    }

    /// Where each of a map's patches starts, row by row.
    pub(crate) fn corners(&self) -> Vec<usize> {
        let positions = self.window.positions(self.input).expect("a window that fits");
        let places = ndarray::indices((positions.height as usize, positions.width as usize));
        let stride = self.window.stride as usize;
        places.into_iter().map(|(y, x)| self.input.offset(y * stride, x * stride)).collect()
    }

    /// The patches that start at these indices of `maps`, as rows.
    pub fn gather(&self, maps: &[u8], corners: &[usize]) -> Array2<f32> {
        let (offsets, normalize) = (self.offsets(), self.normalizer());
        let mut rows = Array2::zeros((corners.len(), offsets.len()));
        for (row, &corner) in flat_mut(&mut rows).chunks_exact_mut(offsets.len()).zip(corners) {
            let (mut sum, mut squares) = (0u32, 0u32);
            for (value, offset) in row.iter_mut().zip(&offsets) {
                let byte = maps[corner + offset];
                *value = Images::float(byte);
                (sum, squares) = (sum + u32::from(byte), squares + u32::from(byte).pow(2));
            }
            if let Some(normalize) = &normalize {
                let Normalization { mean, gain, brightness } =
                    normalize(f64::from(sum) / 255.0, f64::from(squares) / (255.0 * 255.0));
                row.iter_mut().for_each(|value| *value = (*value - mean) * gain + brightness);
            }
        }
        rows
    }

    /// What normalizes the patch at each corner of a map. Empty without normalization.
    pub(super) fn normalizations(&self, map: &[f32], corners: &[usize]) -> Vec<Normalization> {
        let Some(normalize) = self.normalizer() else { return Vec::new() };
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
        let at_corner = |&corner: &usize| {
            let at = &totals[corner + corner / pitch..];
            let total = |i: usize| at[down + across][i] - at[down][i] - at[across][i] + at[0][i];
            normalize(total(0), total(1))
        };
        corners.iter().map(at_corner).collect()
    }

    /// The function from a patch's sum and sum of squares to its normalization.
    fn normalizer(&self) -> Option<impl Fn(f64, f64) -> Normalization> {
        let (contrast, share) = (self.contrast?, 1.0 / self.depth() as f64);
        let floor = f64::from(contrast.floor) * share / (255.0 * 255.0);
        let per_level = f64::from(contrast.brightness) / 256.0 * self.normalized_step();
        Some(move |sum: f64, squares: f64| {
            let mean = sum * share;
            let variance = (squares * share - mean * mean).max(0.0);
            let brightness = ((255.0 * mean - 128.0) * per_level) as f32;
            Normalization {
                mean: mean as f32,
                gain: ((variance + floor) as f32).sqrt().recip(),
                brightness,
            }
        })
    }
}
