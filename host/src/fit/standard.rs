//! Bringing features to a common scale.

use ndarray::{Array1, ArrayView2, Axis};
use rayon::prelude::*;

use crate::math::{flat, simd};

/// One value a feature. A standardized feature is `gain * (byte - mean)`.
pub struct Standard {
    pub mean: Array1<f32>,
    pub deviation: Array1<f32>,
    pub gain: Array1<f32>,
}

impl Standard {
    pub fn new(bytes: ArrayView2<u8>) -> Self {
        let (mean, deviation) = moments(bytes);
        // The floor keeps a nearly constant feature from getting a weight that 8 bits cannot hold
        // beside the others.
        let floor = deviation.pow2().mean().unwrap_or(0.0).max(1.0);
        let gain = deviation.mapv(|deviation| (deviation * deviation + floor).sqrt().recip());
        Self { mean, deviation, gain }
    }
}

/// Each column's mean and standard deviation.
fn moments(bytes: ArrayView2<u8>) -> (Array1<f32>, Array1<f32>) {
    let parts = bytes.axis_chunks_iter(Axis(0), 4096).into_par_iter().map(|rows| {
        let (mut sums, mut squares) = (vec![0u32; rows.ncols()], vec![0u32; rows.ncols()]);
        for row in rows.rows() {
            simd::update(&mut sums, flat(&row), |sum, byte| *sum += u32::from(byte));
            simd::update(&mut squares, flat(&row), |sum, byte| *sum += u32::from(byte).pow(2));
        }
        [sums, squares].map(|sums| Array1::from(sums).mapv(u64::from))
    });
    let totals = parts.reduce_with(|[a, b], [c, d]| [a + c, b + d]).expect("at least one image");
    let [mean, square] =
        totals.map(|total| total.mapv(|total| total as f64 / bytes.nrows() as f64));
    let deviation = (square - mean.pow2()).mapv(|variance| variance.max(0.0).sqrt() as f32);
    (mean.mapv(|mean| mean as f32), deviation)
}
