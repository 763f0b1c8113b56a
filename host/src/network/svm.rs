//! Sums of Gaussian bumps around support vectors. Only the host computes them.

use std::sync::Arc;

use ndarray::{Array1, Array2, ArrayView2};

use super::{Metric, Points};
use crate::math::linalg::product;
use crate::math::{flat_mut, simd};

/// For each class, the sum over the support vectors of `weight * exp(-gamma * distance²)`, plus a bias.
#[derive(Clone)]
pub struct Svm {
    support: Arc<Points>,
    gamma: f32,
    /// One row a class, and one column a support vector.
    weights: Array2<f32>,
    bias: Array1<f32>,
}

impl Svm {
    /// The support vectors are these `rows` of `bytes`.
    pub(crate) fn new(
        metric: &Metric,
        bytes: ArrayView2<u8>,
        rows: &[usize],
        gamma: f32,
        weights: Array2<f32>,
        bias: Array1<f32>,
    ) -> Self {
        Self { support: metric.points(bytes, rows).into(), gamma, weights, bias }
    }

    /// The number of classes.
    pub fn classes(&self) -> usize {
        self.weights.nrows()
    }

    /// The number of support vectors.
    pub fn support_vectors(&self) -> usize {
        self.weights.ncols()
    }

    /// Rounds the features to bytes first, since the head was fitted on bytes.
    pub(super) fn forward(&self, rows: ArrayView2<f32>) -> Array2<f32> {
        let bytes = Array2::from_shape_fn(rows.dim(), |at| (255.0 * rows[at] + 0.5) as u8);
        self.outputs(bytes.view(), &Vec::from_iter(0..rows.nrows()))
    }

    /// One row of sums for each of these rows of `bytes`, on this thread.
    pub(crate) fn outputs(&self, bytes: ArrayView2<u8>, rows: &[usize]) -> Array2<f32> {
        let mut kernel = Array2::zeros((rows.len(), self.support_vectors()));
        self.support.measure(bytes, rows, kernel.view_mut());
        Self::gaussian(flat_mut(&mut kernel), self.gamma);
        product(kernel.view(), self.weights.t()) + &self.bias
    }

    /// Replaces squared distances with the kernel's values. They stay above 1e-18, so that their
    /// products are not subnormal and slow.
    pub(crate) fn gaussian(distances: &mut [f32], gamma: f32) {
        simd::change(distances, move |distance| simd::exp(-(gamma * distance).min(40.0)));
    }
}
