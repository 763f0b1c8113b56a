//! Squared distances between rows of bytes, from fixed-point matrix products.

use ndarray::{Array1, Array2, ArrayView2, ArrayViewMut2, s};
use rayon::prelude::*;

use crate::math::fixed::{self, Halves, Left, Right};
use crate::math::{flat, flat_mut, simd};

/// The points in a panel, and the features in one of its blocks. A block fits the first-level cache.
const PANEL: usize = 4 * fixed::COLUMNS;
const DEPTH: usize = 256;
/// The largest coordinate whose products can be summed over a block in 32 bits.
const LEVELS: f32 = (i32::MAX as usize / DEPTH).isqrt() as f32;

/// Places bytes at `gain * (bytes - centre)`, rounded to a grid with 11 or more steps to the unit
/// of the byte that has the largest gain. The centre keeps the products small.
#[derive(Clone)]
pub struct Metric {
    centre: Array1<f32>,
    /// In steps of the grid.
    gain: Array1<f32>,
    step: f32,
}

/// Points that are laid out for measuring distances to.
pub struct Points {
    metric: Metric,
    panels: Vec<Blocks<Right<Halves>>>,
}

/// Some points, [`DEPTH`] features to a block, and their squared lengths.
struct Blocks<Factor> {
    blocks: Vec<Factor>,
    squares: Vec<f32>,
}

impl Metric {
    /// Both arrays have one value a feature.
    pub fn new(centre: Array1<f32>, gain: &Array1<f32>) -> Self {
        let reach = centre.mapv(|centre| centre.max(255.0 - centre)) * gain;
        let step = simd::largest(flat(&reach)).max(1e-12) / LEVELS;
        Self { centre, gain: gain / step, step }
    }

    /// Lays out these rows of `bytes`, on all threads.
    pub fn points(&self, bytes: ArrayView2<u8>, rows: &[usize]) -> Points {
        let panel = |rows| {
            let Blocks { blocks, squares } = self.blocks(bytes, rows);
            Blocks { blocks: blocks.iter().map(|block| block.transposed(PANEL)).collect(), squares }
        };
        Points { metric: self.clone(), panels: rows.par_chunks(PANEL).map(panel).collect() }
    }

    fn blocks(&self, bytes: ArrayView2<u8>, rows: &[usize]) -> Blocks<Left<Halves>> {
        let mut squares = vec![0.0; rows.len()];
        let block = |first| {
            let mut values = Array2::zeros((rows.len().next_multiple_of(fixed::ROWS), DEPTH));
            for ((mut values, &row), square) in values.outer_iter_mut().zip(rows).zip(&mut squares)
            {
                let values = flat_mut(&mut values);
                self.place(values, &flat(&bytes.row(row))[first..], first);
                *square += simd::sum_pairs(values, values, |a, b| a * b);
            }
            Left::new(flat(&values), DEPTH)
        };
        Blocks { blocks: (0..self.gain.len()).step_by(DEPTH).map(block).collect(), squares }
    }

    /// The coordinates of the features from `first` on.
    fn place(&self, values: &mut [f32], bytes: &[u8], first: usize) {
        let features = flat(&self.centre)[first..].iter().zip(&flat(&self.gain)[first..]);
        simd::vectorize(
            #[inline(always)]
            || {
                for ((value, &byte), (centre, gain)) in values.iter_mut().zip(bytes).zip(features) {
                    *value = ((f32::from(byte) - centre) * gain).round_ties_even();
                }
            },
        );
    }
}

impl Points {
    /// Fills one row of `result` for each of these rows of `bytes` with its squared distances to
    /// the first points, on this thread.
    pub fn measure(&self, bytes: ArrayView2<u8>, rows: &[usize], mut result: ArrayViewMut2<f32>) {
        let (ours, unit) = (self.metric.blocks(bytes, rows), self.metric.step.powi(2));
        let mut products = simd::zeros(rows.len().next_multiple_of(fixed::ROWS) * PANEL);
        for (first, panel) in (0..result.ncols()).step_by(PANEL).zip(&self.panels) {
            products.fill(0.0);
            for (a, b) in ours.blocks.iter().zip(&panel.blocks) {
                fixed::add_product(&mut products, a, b, &[]);
            }
            for (row, (products, own)) in products.chunks(PANEL).zip(&ours.squares).enumerate() {
                let mut distances = result.slice_mut(s![row, first..]);
                let terms = products.iter().zip(&panel.squares);
                for (distance, (product, other)) in flat_mut(&mut distances).iter_mut().zip(terms) {
                    *distance = (unit * (own + other - 2.0 * product)).max(0.0);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::RngExt;

    use super::*;
    use crate::math::random::Key;

    #[test]
    fn distances_match_a_plain_sum_around_each_block_size() {
        let mut stream = Key::new(0).stream();
        for (count, features) in [(1, 1), (3, 255), (63, 256), (64, 257), (65, 700)] {
            let mut bytes = Array2::from_shape_simple_fn((count, features), || stream.random());
            bytes.row_mut(0).fill(255u8);
            let gain = Array1::from_shape_simple_fn(features, || stream.random_range(0.9..1.0));
            let rows: Vec<usize> = (0..count).collect();
            let points = Metric::new(Array1::zeros(features), &gain).points(bytes.view(), &rows);
            let mut found = Array2::from_elem((count, count), f32::NAN);
            points.measure(bytes.view(), &rows, found.view_mut());

            let placed = bytes.mapv(f32::from) * &gain;
            for ((a, b), found) in found.indexed_iter() {
                let plain = (&placed.row(a) - &placed.row(b)).pow2().sum();
                assert!((found - plain).abs() < 1e-3 * plain + 0.1 * features as f32, "{found}");
            }
        }
    }
}
