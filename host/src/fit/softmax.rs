//! Multinomial logistic regression on features held as bytes.
//!
//! The weights have one row a class: one column a standardized feature, then the bias. Features are
//! strongly correlated, so the solver is preconditioned with their leading principal directions.

use ndarray::{Array1, Array2, Axis, s};
use rayon::prelude::*;

use super::directions::{Directions, SAMPLE_ROWS};
use super::standard::{Moments, Standard};
use super::table::{Blocks, Strip, Weights, ZERO};
use crate::data::Labels;
use crate::math::lbfgs::{self, Problem};
use crate::math::random::Key;
use crate::math::{flat_mut, simd};
use crate::network::Affine;

/// The principal directions in the preconditioner.
const DIRECTIONS: usize = 256;
/// A typical curvature of the loss along a logit.
const CURVATURE: f32 = 0.02;
/// The most parts that a pass over the rows is split into. They are added in order.
const PARTS: usize = 32;
/// The least strips in a part, where there are enough for two parts.
const PART_STRIPS: usize = 4;

/// Takes in the features of labelled images, a part at a time.
pub struct Gatherer {
    strips: Vec<Strip>,
    /// The images come first, and then whole sets of their changed copies.
    images: usize,
    rows: usize,
    moments: Moments,
    sample: Array2<u8>,
}

/// Labelled features, and what is needed to standardize them.
pub struct Features<'a> {
    strips: Vec<Strip>,
    /// How many of the strips hold the images themselves, and not changed copies.
    originals: usize,
    labels: &'a Labels,
    mean: Array1<f32>,
    gain: Array1<f32>,
    directions: Directions,
}

/// Sums over some images.
#[derive(Clone, Copy, Default)]
pub struct Score {
    pub loss: f64,
    pub right: usize,
    pub count: usize,
}

impl std::ops::AddAssign for Score {
    fn add_assign(&mut self, other: Self) {
        *self = Self {
            loss: self.loss + other.loss,
            right: self.right + other.right,
            count: self.count + other.count,
        };
    }
}

impl Gatherer {
    pub fn new(images: usize, features: usize) -> Self {
        let (moments, sample) = (Moments::new(features), Array2::zeros((0, features)));
        Self { strips: Vec::new(), images, rows: 0, moments, sample }
    }

    /// The next rows. They must not run on from one set of copies into the next.
    pub fn push(&mut self, bytes: &Array2<u8>) {
        self.strips.extend(Strip::all(bytes.view(), self.rows % self.images));
        self.moments.add(bytes.view());
        for (row, image) in bytes.rows().into_iter().zip(self.rows..self.images) {
            if self.sample.nrows() * self.images <= image * SAMPLE_ROWS {
                self.sample.push_row(row).expect("rows of one length");
            }
        }
        self.rows += bytes.nrows();
    }

    /// The root of the features' mean variance, in levels.
    pub fn deviation(&self) -> f32 {
        self.moments.standard().deviation.pow2().mean().unwrap_or(0.0).sqrt()
    }

    pub fn finish(self, labels: &Labels, key: Key) -> Features<'_> {
        let Self { strips, images, moments, sample, .. } = self;
        let Standard { mean, gain, .. } = moments.standard();
        let sample = (sample.mapv(f32::from) - &mean) * &gain;
        let directions = Directions::new(sample.view(), DIRECTIONS, key);
        let originals = 1 + strips.iter().take_while(|strip| strip.images.end < images).count();
        Features { strips, originals, labels, mean, gain, directions }
    }
}

impl Features<'_> {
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

    /// The score of the images, without their copies, that `is_kept` leaves out.
    pub fn held_out_score(&self, is_kept: &[bool], weights: &Array2<f32>) -> Score {
        let (factors, bias) = self.factors(weights);
        let of_strip = |strip| self.errors(strip, &factors, &bias, |image| !is_kept[image]).0;
        let mut score = Score::default();
        let scores: Vec<Score> = self.strips[..self.originals].par_iter().map(of_strip).collect();
        scores.into_iter().for_each(|own| score += own);
        score
    }

    /// The weights and biases for centred bytes.
    fn for_bytes(&self, weights: &Array2<f32>) -> (Array2<f32>, Array1<f32>) {
        (&weights.slice(s![.., ..-1]) * &self.gain, weights.column(self.count()).to_owned())
    }

    /// The weights and biases for the strips' products.
    fn factors(&self, weights: &Array2<f32>) -> (Weights, Array1<f32>) {
        let (slopes, bias) = self.for_bytes(weights);
        (Weights::new(&slopes), bias - slopes.dot(&(&self.mean - ZERO)))
    }

    /// The score of a strip's images that count, and the gradient of their loss at the logits.
    fn errors(
        &self,
        strip: &Strip,
        factors: &Weights,
        bias: &Array1<f32>,
        counts: impl Fn(usize) -> bool,
    ) -> (Score, Array2<f32>) {
        let (mut score, mut errors) = (Score::default(), strip.times(factors) + bias);
        for (logits, image) in
            flat_mut(&mut errors).chunks_exact_mut(bias.len()).zip(strip.images.clone())
        {
            match counts(image) {
                true => logits_to_errors(logits, self.labels.classes[image], &mut score),
                false => logits.fill(0.0),
            }
        }
        (score, errors)
    }

    /// The score of the kept images, and the gradient of their summed loss.
    fn pass(&self, is_kept: &[bool], weights: &Array2<f32>) -> (Score, Array2<f32>) {
        let ((factors, bias), strips) = (self.factors(weights), &self.strips);
        let (size, offsets) = ((bias.len(), self.count()), &self.mean - ZERO);
        let part = |strips: &[Strip]| {
            let (mut score, mut sums, mut totals) =
                (Score::default(), Blocks::zeros(size), Array1::<f32>::zeros(bias.len()));
            for strip in strips {
                let (own, errors) = self.errors(strip, &factors, &bias, |image| is_kept[image]);
                strip.add_times(&errors, &mut sums);
                score += own;
                totals += &errors.sum_axis(Axis(0));
            }
            (score, sums, totals)
        };
        // Each part holds a gradient, so there are fewer of them where that is large.
        let parts = ((1 << 25) / weights.len()).min(strips.len() / PART_STRIPS).clamp(2, PARTS);
        let parts: Vec<_> = strips.par_chunks(strips.len().div_ceil(parts)).map(part).collect();

        let (mut score, mut sums, mut totals) =
            (Score::default(), Array2::zeros(size), Array1::zeros(bias.len()));
        for part in parts {
            score += part.0;
            part.1.add_to(&mut sums);
            totals += &part.2;
        }
        let mut gradient = self.zero_weights();
        for ((mut gradient, mut sums), &total) in
            gradient.rows_mut().into_iter().zip(sums.rows_mut()).zip(&totals)
        {
            sums.scaled_add(-total, &offsets);
            gradient.slice_mut(s![..-1]).assign(&(&sums * &self.gain));
            gradient[self.count()] = total;
        }
        (score, gradient)
    }
}

/// Replaces one image's logits with the loss's gradient: its probabilities less its label.
pub fn logits_to_errors(logits: &mut [f32], label: usize, score: &mut Score) {
    let top = logits.iter().copied().fold(f32::MIN, f32::max);
    let (shortfall, is_right) =
        (top - logits[label], logits.iter().position(|&logit| logit == top) == Some(label));
    logits.iter_mut().for_each(|logit| *logit = simd::exp((*logit - top).max(-40.0)));
    let total: f64 = logits.iter().map(|&weight| f64::from(weight)).sum();
    logits.iter_mut().for_each(|weight| *weight /= total as f32);
    logits[label] -= 1.0;
    *score += Score { loss: total.ln() + f64::from(shortfall), right: is_right.into(), count: 1 };
}

/// The mean loss on the kept images, plus `penalty / 2` times the squared weights.
pub struct Regression<'a> {
    pub features: &'a Features<'a>,
    pub is_kept: &'a [bool],
    pub penalty: f32,
}

impl Regression<'_> {
    pub fn solve(&self, start: Array2<f32>, tolerance: f64) -> Array2<f32> {
        // Inside the pool, forking is far cheaper than from outside.
        rayon::scope(|_| lbfgs::minimize(self, start, tolerance))
    }
}

impl Problem for Regression<'_> {
    fn evaluate(&self, weights: &Array2<f32>) -> (f64, Array2<f32>) {
        let (score, mut gradient) = self.features.pass(self.is_kept, weights);
        let slopes = weights.slice(s![.., ..-1]);
        gradient *= (score.count as f32).recip();
        gradient.slice_mut(s![.., ..-1]).scaled_add(self.penalty, &slopes);
        let squares: f64 = slopes.rows().into_iter().map(|row| f64::from(row.dot(&row))).sum();
        (score.loss / score.count as f64 + 0.5 * f64::from(self.penalty) * squares, gradient)
    }

    fn precondition(&self, gradient: &Array2<f32>) -> Array2<f32> {
        let inverse = |variance: f32| (CURVATURE * variance + self.penalty).recip();
        let slopes =
            self.features.directions.scale(gradient.slice(s![.., ..-1]).to_owned(), inverse);
        let mut step = gradient * CURVATURE.recip();
        step.slice_mut(s![.., ..-1]).assign(&slopes);
        step
    }
}
