use ndarray::Array2;
use retinula_kernel::{Shape, Window};

use crate::math::simd;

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

    /// The patches that start at these indices of `maps`, as columns.
    pub fn gather<T: Copy>(
        &self,
        maps: &[T],
        corners: &[usize],
        float: impl Fn(T) -> f32,
    ) -> Array2<f32> {
        let run = self.window.patch(self.input).row_values();
        let mut columns = Vec::with_capacity(self.depth() * corners.len());
        for tap in 0..self.depth() {
            let shifted = &maps[self.input.offset(tap / run, 0) + tap % run..];
            columns.extend(corners.iter().map(|&corner| float(shifted[corner])));
        }
        if let Some(floor) = self.contrast_floor {
            normalize(&mut columns, corners.len(), floor);
        }
        Array2::from_shape_vec((self.depth(), corners.len()), columns)
            .expect("one value a tap and corner")
    }
}

fn normalize(columns: &mut [f32], count: usize, floor: f32) {
    let share = count as f32 / columns.len() as f32;
    let (mut means, mut gains) = (vec![0.0; count], vec![0.0; count]);
    for row in columns.chunks_exact(count) {
        simd::update(&mut means, row, |sum, value| *sum += value);
    }
    for row in columns.chunks_exact_mut(count) {
        simd::update(row, &means, |value, sum| *value -= sum * share);
        simd::update(&mut gains, row, |squares, value| *squares += value * value);
    }
    gains
        .iter_mut()
        .for_each(|squares: &mut f32| *squares = (*squares * share + floor).sqrt().recip());
    for row in columns.chunks_exact_mut(count) {
        simd::update(row, &gains, |value, gain| *value *= gain);
    }
}
