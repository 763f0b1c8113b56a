//! The linear map that an RBM's inputs go through, and its folding into the weights.

use ndarray::{Array1, Array2, Axis, arr0};

use crate::Result;
use crate::math::linalg::{eigen, par_product, product};
use crate::math::{flat, flat_mut, simd};
use crate::network::Affine;
use crate::tensors::Tensors;

/// The most values that ZCA takes. Its eigenvectors cost the cube of that.
pub const MAX_VALUES: u64 = 16_384;
/// The variance of rounding to a byte. Less than that is not signal.
const LEAST_VARIANCE: f32 = 1.0 / (12.0 * 255.0 * 255.0);

/// `(x - mean) · transform`.
pub struct Whitening {
    pub mean: Array1<f32>,
    transform: Transform,
}

enum Transform {
    Scale(f32),
    /// Symmetric.
    Matrix(Array2<f32>),
}

impl Whitening {
    pub fn none(values: usize) -> Self {
        Self { mean: Array1::zeros(values), transform: Transform::Scale(1.0) }
    }

    pub fn centring(parts: impl Iterator<Item = Array2<f32>>) -> Self {
        Self { mean: mean(parts).0, transform: Transform::Scale(1.0) }
    }

    /// Centres each value, and scales all alike to a mean variance of 1. `parts` gives the same
    /// examples each time, as rows.
    pub fn standardizing<I: Iterator<Item = Array2<f32>>>(parts: impl Fn() -> I) -> Self {
        let (mean, count) = mean(parts());
        let squares = parts().map(|rows| f64::from((rows - &mean).pow2().sum())).sum::<f64>();
        let variance = (squares / (count * mean.len()) as f64) as f32;
        Self { mean, transform: Transform::Scale(variance.max(LEAST_VARIANCE).sqrt().recip()) }
    }

    /// ZCA (Krizhevsky 2009, appendix A), with `floor` times the mean eigenvalue added to each, and
    /// scaled to a mean variance of 1.
    pub fn zca<I: Iterator<Item = Array2<f32>>>(parts: impl Fn() -> I, floor: f32) -> Self {
        let (mean, count) = mean(parts());
        let mut covariance = Array2::zeros((mean.len(), mean.len()));
        for rows in parts() {
            let rows = rows - &mean;
            covariance.scaled_add(1.0 / count as f32, &par_product(rows.t(), rows.view()));
        }
        let (variances, directions) = eigen(covariance.view());
        let variances = variances.mapv(|variance| variance.max(0.0));
        let floor = (floor * variances.mean().unwrap_or(0.0)).max(LEAST_VARIANCE);
        let kept = variances.mapv(|variance| variance / (variance + floor)).mean().unwrap_or(0.0);
        let gains = variances.mapv(|variance| ((variance + floor) * kept.max(0.01)).sqrt().recip());
        let scaled = &directions * &gains.insert_axis(Axis(1));
        Self { mean, transform: Transform::Matrix(par_product(directions.t(), scaled.view())) }
    }

    /// Whitens rows that are in row-major order.
    pub fn apply(&self, mut rows: Array2<f32>) -> Array2<f32> {
        let scale = if let Transform::Scale(scale) = self.transform { scale } else { 1.0 };
        for row in flat_mut(&mut rows).chunks_exact_mut(self.mean.len()) {
            simd::update(row, flat(&self.mean), move |value, mean| {
                *value = (*value - mean) * scale
            });
        }
        match &self.transform {
            Transform::Matrix(matrix) => product(rows.view(), matrix.view()),
            Transform::Scale(_) => rows,
        }
    }

    /// The map that gives, on raw inputs, what `weights` and `bias` give on whitened ones.
    pub fn fold(self, weights: Array2<f32>, bias: Array1<f32>) -> Affine {
        let weights = match self.transform {
            Transform::Scale(scale) => weights * scale,
            Transform::Matrix(matrix) => par_product(weights.view(), matrix.t()),
        };
        Affine { weights, centre: self.mean, bias }
    }

    pub fn store(self, tensors: &mut Tensors) {
        tensors.set("input_mean", self.mean);
        match self.transform {
            Transform::Scale(scale) => tensors.set("input_scale", arr0(scale)),
            Transform::Matrix(matrix) => tensors.set("whitening", matrix),
        }
    }

    pub fn load(tensors: &Tensors, values: usize) -> Result<Self> {
        let transform = match tensors.has("whitening") {
            true => Transform::Matrix(tensors.get("whitening", (values, values))?.to_owned()),
            false => Transform::Scale(tensors.get("input_scale", ())?[()]),
        };
        Ok(Self { mean: tensors.get("input_mean", values)?.to_owned(), transform })
    }
}

/// The mean of the rows, and their number.
pub fn mean(parts: impl Iterator<Item = Array2<f32>>) -> (Array1<f32>, usize) {
    let sums = parts.map(|rows| (rows.sum_axis(Axis(0)).mapv(f64::from), rows.nrows()));
    let (sum, count) = sums.reduce(|a, b| (a.0 + b.0, a.1 + b.1)).expect("at least one example");
    (sum.mapv(|sum| (sum / count as f64) as f32), count)
}
