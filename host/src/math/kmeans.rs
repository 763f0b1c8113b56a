//! Lloyd's k-means, with the distances from matrix products.

use ndarray::{Array1, Array2, ArrayView2, Axis};
use rayon::prelude::*;

use super::linalg::product;
use super::random::Key;
use super::{flat, flat_mut, simd};

/// The rows that one task assigns.
const TASK_ROWS: usize = 256;

/// The centres of clusters, one a row.
pub struct Centres {
    pub rows: Array2<f32>,
    half_squares: Array1<f32>,
}

impl Centres {
    /// Up to `count` centres, which start at random rows.
    pub fn fit(rows: ArrayView2<f32>, count: usize, rounds: usize, key: Key) -> Self {
        let mut centres = Self::new(rows.select(Axis(0), &key.sample(rows.nrows(), count)));
        for round in 0..rounds {
            let (mut sums, mut counts) = centres.totals(rows, &centres.assign(rows));
            // A centre that has lost its rows starts again.
            let spare = key.at(round).sample(rows.nrows(), count);
            for ((mut sum, count), row) in sums.outer_iter_mut().zip(&mut counts).zip(spare) {
                match *count {
                    0 => sum.assign(&rows.row(row)),
                    _ => sum /= *count as f32,
                }
            }
            centres = Self::new(sums);
        }
        centres
    }

    fn new(rows: Array2<f32>) -> Self {
        Self { half_squares: rows.outer_iter().map(|row| row.dot(&row) / 2.0).collect(), rows }
    }

    /// For each centre, the sum and the number of the rows that are assigned to it.
    pub fn totals(&self, rows: ArrayView2<f32>, assigned: &[usize]) -> (Array2<f32>, Vec<usize>) {
        let mut sums = Array2::zeros((self.rows.nrows(), rows.ncols()));
        let mut counts = vec![0; self.rows.nrows()];
        for (row, &centre) in rows.outer_iter().zip(assigned) {
            simd::update(flat_mut(&mut sums.row_mut(centre)), flat(&row), |sum, value| {
                *sum += value
            });
            counts[centre] += 1;
        }
        (sums, counts)
    }

    /// One row for each of `rows`, in which the nearer centres have the higher values.
    pub fn closeness(&self, rows: ArrayView2<f32>) -> Array2<f32> {
        let mut closeness = product(rows, self.rows.t());
        for row in flat_mut(&mut closeness).chunks_exact_mut(self.rows.nrows()) {
            simd::update(row, flat(&self.half_squares), |value, half| *value -= half);
        }
        closeness
    }

    /// Each row's nearest centre, on all threads.
    pub fn assign(&self, rows: ArrayView2<f32>) -> Vec<usize> {
        let part = |rows| {
            let closeness = self.closeness(rows);
            Vec::from_iter(closeness.outer_iter().map(|row| {
                let mut best = Best::<1>::NONE;
                best.offer(flat(&row), |centre| centre);
                best.indices[0] as usize
            }))
        };
        rows.axis_chunks_iter(Axis(0), TASK_ROWS).into_par_iter().flat_map_iter(part).collect()
    }
}

/// The highest of the values that have been offered, highest first.
#[derive(Clone, Copy)]
pub struct Best<const N: usize> {
    values: [f32; N],
    indices: [u32; N],
}

impl<const N: usize> Best<N> {
    pub const NONE: Self = Self { values: [f32::NEG_INFINITY; N], indices: [0; N] };

    /// Takes in values, each known by the `index` of its place. On a tie, the earlier stays ahead.
    #[inline(always)]
    pub fn offer(&mut self, values: &[f32], index: impl Fn(usize) -> usize) {
        simd::vectorize(
            #[inline(always)]
            || {
                let (groups, rest) = values.as_chunks::<16>();
                for (group, values) in groups.iter().enumerate() {
                    let least = self.values[N - 1];
                    if values.iter().fold(false, |any, &value| any | (value > least)) {
                        self.insert(values, |place| index(16 * group + place));
                    }
                }
                self.insert(rest, |place| index(16 * groups.len() + place));
            },
        );
    }

    #[inline(always)]
    fn insert(&mut self, values: &[f32], index: impl Fn(usize) -> usize) {
        for (place, &value) in values.iter().enumerate() {
            if value > self.values[N - 1] {
                let (old, index) = (*self, index(place) as u32);
                // Without branches, this is a few vector instructions.
                for rank in 0..N {
                    let above = rank.saturating_sub(1);
                    let is_first = rank == 0 || old.values[above] >= value;
                    let stays = old.values[rank] >= value;
                    let moved = if is_first { value } else { old.values[above] };
                    self.values[rank] = if stays { old.values[rank] } else { moved };
                    let moved = if is_first { index } else { old.indices[above] };
                    self.indices[rank] = if stays { old.indices[rank] } else { moved };
                }
            }
        }
    }

    /// Each index with its value.
    pub fn iter(&self) -> impl Iterator<Item = (usize, f32)> + Clone {
        let pairs = self.indices.iter().map(|&index| index as usize).zip(self.values);
        pairs.filter(|(_, value)| value.is_finite())
    }
}
