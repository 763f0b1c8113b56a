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

/// Each column's sum and sum of squares.
pub struct Moments {
    totals: [Array1<u64>; 2],
    rows: usize,
}

impl Standard {
    pub fn new(bytes: ArrayView2<u8>) -> Self {
        let mut moments = Moments::new(bytes.ncols());
        moments.add(bytes);
        moments.standard()
    }
}

impl Moments {
    pub fn new(columns: usize) -> Self {
        Self { totals: [(); 2].map(|()| Array1::zeros(columns)), rows: 0 }
    }

    pub fn add(&mut self, bytes: ArrayView2<u8>) {
        let parts = bytes.axis_chunks_iter(Axis(0), 512).into_par_iter().map(|rows| {
            let (mut sums, mut squares) = (vec![0u32; rows.ncols()], vec![0u32; rows.ncols()]);
            for row in rows.rows() {
                simd::update(&mut sums, flat(&row), |sum, byte| *sum += u32::from(byte));
                simd::update(&mut squares, flat(&row), |sum, byte| *sum += u32::from(byte).pow(2));
            }
            [sums, squares].map(|sums| Array1::from(sums).mapv(u64::from))
        });
        let added = parts.reduce_with(|[a, b], [c, d]| [a + c, b + d]).into_iter().flatten();
        self.totals.iter_mut().zip(added).for_each(|(total, added)| *total += &added);
        self.rows += bytes.nrows();
    }

    pub fn standard(&self) -> Standard {
        let [mean, square] =
            self.totals.each_ref().map(|total| total.mapv(|total| total as f64 / self.rows as f64));
        let deviation = (square - mean.pow2()).mapv(|variance| variance.max(0.0).sqrt() as f32);
        // The floor keeps a nearly constant feature from getting a weight that 8 bits cannot hold
        // beside the others.
        let floor = deviation.pow2().mean().unwrap_or(0.0).max(1.0);
        let gain = deviation.mapv(|deviation| (deviation * deviation + floor).sqrt().recip());
        Standard { mean: mean.mapv(|mean| mean as f32), deviation, gain }
    }
}
