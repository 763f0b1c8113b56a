//! Multinomial logistic regression on features held as bytes.
//!
//! The weights have one row a class: one column a standardized feature, then the bias. Features are
//! strongly correlated, so the solver is preconditioned with their leading principal directions.

use faer::Accum;
use ndarray::{Array1, Array2, Axis, s};
use rand::RngExt;
use rayon::prelude::*;

use super::standard::Standard;
use crate::data::{Images, Labels};
use crate::math::lbfgs::{self, Problem};
use crate::math::linalg::{eigen, multiply, orthonormalize, par_product, product};
use crate::math::random::Key;
use crate::math::{self, flat, flat_mut, simd};
use crate::network::Affine;

/// The principal directions in the preconditioner, and the images that they are found from.
const DIRECTIONS: usize = 256;
const DIRECTION_IMAGES: usize = 4096;
/// A typical curvature of the loss along a logit.
const CURVATURE: f32 = 0.02;
/// The rows that are turned into floats at a time.
const BLOCK_ROWS: usize = 32;
/// The most parts that a pass over the rows is split into. They are added in order.
const PARTS: usize = 32;

/// Labelled features, and what is needed to standardize them.
pub struct Features<'a> {
    bytes: &'a Array2<u8>,
    labels: &'a Labels,
    mean: Array1<f32>,
    gain: Array1<f32>,
    /// As rows.
    directions: Array2<f32>,
    /// The variance along each direction, falling.
    variances: Array1<f32>,
}

/// Sums over some images.
#[derive(Clone, Copy, Default)]
pub struct Score {
    pub loss: f64,
    pub right: usize,
}

impl<'a> Features<'a> {
    pub fn new(features: &'a Images, labels: &'a Labels, key: Key) -> Self {
        let bytes = &features.bytes;
        let Standard { mean, gain, .. } = Standard::new(bytes.view());

        let sample = bytes.select(Axis(0), &math::spread(bytes.nrows(), DIRECTION_IMAGES));
        let (variances, directions) =
            principal_directions((sample.mapv(f32::from) - &mean) * &gain, key);
        Self { bytes, labels, mean, gain, directions, variances }
    }

    /// The number of features an image has.
    pub fn count(&self) -> usize {
        self.mean.len()
    }

    pub fn zero_weights(&self) -> Array2<f32> {
        Array2::zeros((self.labels.names.len(), self.count() + 1))
    }

    /// The map that `weights` stand for, on features from 0 to 1.
    pub fn affine(&self, weights: &Array2<f32>) -> Affine {
        let (weights, bias) = self.for_bytes(weights);
        Affine { weights: weights * 255.0, centre: &self.mean / 255.0, bias }
    }

    pub fn score(&self, rows: &[usize], weights: &Array2<f32>) -> Score {
        self.pass(rows, weights).0
    }

    /// The weights and biases for centred bytes.
    fn for_bytes(&self, weights: &Array2<f32>) -> (Array2<f32>, Array1<f32>) {
        (&weights.slice(s![.., ..-1]) * &self.gain, weights.column(self.count()).to_owned())
    }

    /// The score of these rows, and the gradient of their summed loss.
    fn pass(&self, rows: &[usize], weights: &Array2<f32>) -> (Score, Array2<f32>) {
        let (slopes, bias) = self.for_bytes(weights);
        // Each part holds a gradient, so there are fewer of them where that is large.
        let parts = ((1 << 25) / weights.len()).clamp(2, PARTS);
        let part_rows = rows.len().div_ceil(parts).next_multiple_of(4 * BLOCK_ROWS);
        let parts: Vec<_> =
            rows.par_chunks(part_rows).map(|rows| self.part(rows, &slopes, &bias)).collect();

        let (mut score, mut gradient) = (Score::default(), self.zero_weights());
        for part in parts {
            score.loss += part.score.loss;
            score.right += part.score.right;
            gradient.slice_mut(s![.., ..-1]).scaled_add(1.0, &(part.slopes * &self.gain));
            gradient.column_mut(self.count()).scaled_add(1.0, &part.bias);
        }
        (score, gradient)
    }

    fn part(&self, rows: &[usize], slopes: &Array2<f32>, bias: &Array1<f32>) -> Part {
        let mut part = Part {
            score: Score::default(),
            slopes: Array2::zeros(slopes.dim()),
            bias: Array1::zeros(bias.dim()),
        };
        let mut block = Array2::zeros((BLOCK_ROWS, self.count()));
        for rows in rows.chunks(BLOCK_ROWS) {
            for (mut floats, &row) in block.rows_mut().into_iter().zip(rows) {
                centre(flat_mut(&mut floats), flat(&self.bytes.row(row)), flat(&self.mean));
            }
            let block = block.slice(s![..rows.len(), ..]);
            let mut errors = product(block, slopes.t()) + bias;
            for (mut logits, &row) in errors.rows_mut().into_iter().zip(rows) {
                logits_to_errors(flat_mut(&mut logits), self.labels.classes[row], &mut part.score);
            }
            multiply(part.slopes.view_mut(), Accum::Add, errors.t(), block);
            part.bias += &errors.sum_axis(Axis(0));
        }
        part
    }
}

struct Part {
    score: Score,
    slopes: Array2<f32>,
    bias: Array1<f32>,
}

fn centre(floats: &mut [f32], bytes: &[u8], mean: &[f32]) {
    simd::vectorize(
        #[inline(always)]
        || {
            for ((float, &byte), mean) in floats.iter_mut().zip(bytes).zip(mean) {
                *float = f32::from(byte) - mean;
            }
        },
    );
}

/// Replaces one image's logits with the loss's gradient: its probabilities less its label.
pub fn logits_to_errors(logits: &mut [f32], label: usize, score: &mut Score) {
    let top = logits.iter().copied().fold(f32::MIN, f32::max);
    let shortfall = top - logits[label];
    logits.iter_mut().for_each(|logit| *logit = simd::exp((*logit - top).max(-40.0)));
    let total: f64 = logits.iter().map(|&weight| f64::from(weight)).sum();
    logits.iter_mut().for_each(|weight| *weight /= total as f32);
    logits[label] -= 1.0;
    score.loss += total.ln() + f64::from(shortfall);
    score.right += usize::from(shortfall == 0.0);
}

/// The leading variances and directions of centred rows, by subspace iteration from a random start.
fn principal_directions(rows: Array2<f32>, key: Key) -> (Array1<f32>, Array2<f32>) {
    let count = DIRECTIONS.min(rows.nrows().div_ceil(16)).min(rows.ncols());
    let mut stream = key.stream();
    let mut basis =
        Array2::from_shape_simple_fn((count, rows.ncols()), || stream.random_range(-1.0..1.0));
    for _ in 0..2 {
        let projected = par_product(rows.view(), basis.t());
        basis = orthonormalize(par_product(projected.t(), rows.view()).view());
    }
    let projected = par_product(rows.view(), basis.t());
    let (variances, rotation) = eigen(par_product(projected.t(), projected.view()).view());
    (
        variances.mapv(|sum| sum.max(0.0) / rows.nrows() as f32),
        par_product(rotation.view(), basis.view()),
    )
}

/// The mean loss on some rows, plus `penalty / 2` times the squared weights.
pub struct Regression<'a> {
    pub features: &'a Features<'a>,
    pub rows: &'a [usize],
    pub penalty: f32,
}

impl Regression<'_> {
    pub fn solve(&self, start: Array2<f32>, tolerance: f64) -> Array2<f32> {
        lbfgs::minimize(self, start, tolerance)
    }
}

impl Problem for Regression<'_> {
    fn evaluate(&self, weights: &Array2<f32>) -> (f64, Array2<f32>) {
        let (score, mut gradient) = self.features.pass(self.rows, weights);
        let slopes = weights.slice(s![.., ..-1]);
        gradient /= self.rows.len() as f32;
        gradient.slice_mut(s![.., ..-1]).scaled_add(self.penalty, &slopes);
        let squares = slopes.fold(0.0, |sum, &weight| sum + f64::from(weight * weight));
        (score.loss / self.rows.len() as f64 + 0.5 * f64::from(self.penalty) * squares, gradient)
    }

    /// Takes the variance outside the known directions to be that of the last of them.
    fn precondition(&self, gradient: &Array2<f32>) -> Array2<f32> {
        let Features { directions, variances, .. } = self.features;
        let inverse = |variance: f32| (CURVATURE * variance + self.penalty).recip();
        let elsewhere = inverse(variances[variances.len() - 1]);
        let slopes = gradient.slice(s![.., ..-1]).to_owned();
        let along =
            product(slopes.view(), directions.t()) * variances.mapv(|v| inverse(v) - elsewhere);

        let mut step = gradient / CURVATURE;
        step.slice_mut(s![.., ..-1])
            .assign(&(slopes * elsewhere + product(along.view(), directions.view())));
        step
    }
}
