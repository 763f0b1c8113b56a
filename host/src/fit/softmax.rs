//! Multinomial logistic regression on features held as bytes.
//!
//! The weights have one row a class: one column a standardized feature, then the bias. Features are
//! strongly correlated, so the solver is preconditioned with their leading principal directions.

use ndarray::{Array1, Array2, Axis, s};
use rayon::prelude::*;

use super::directions::{Directions, SAMPLE_ROWS};
use super::standard::{Moments, Standard};
use super::table::{Blocks, STRIP, Strip, Weights, ZERO};
use crate::Result;
use crate::data::{self, Images, Labels};
use crate::math::lbfgs::{self, Problem};
use crate::math::random::Key;
use crate::math::{flat, flat_mut, simd, spread};
use crate::network::Affine;
use crate::progress::Bar;
use crate::rtn::Rtn;

/// The principal directions in the preconditioner.
const DIRECTIONS: usize = 256;
/// A typical curvature of the loss along a logit.
const CURVATURE: f32 = 0.02;
/// The most parts that a pass over the rows is split into. They are added in order.
const PARTS: usize = 32;
/// The least strips in a part, where there are enough for two parts.
const PART_STRIPS: usize = 4;
/// The images whose features are computed and laid out at a time.
const PART_IMAGES: usize = 2048;

/// Computes the features that a chip would, a part at a time.
pub struct Gatherer<'a> {
    rtn: &'a Rtn,
    bar: Bar,
    strips: Vec<Strip>,
    /// The images come first, in their order, and then any changed copies.
    images: usize,
    rows: usize,
    moments: Moments,
    sample: Array2<u8>,
}

/// Features, and what is needed to standardize them.
pub struct Features {
    strips: Vec<Strip>,
    /// How many of the strips hold the images themselves, and not changed copies.
    originals: usize,
    mean: Array1<f32>,
    gain: Array1<f32>,
    directions: Directions,
}

/// What the images should be taken for. An image's copies share its target.
#[derive(Clone, Copy)]
pub enum Targets<'a> {
    /// A class each, and whether the image counts.
    Labels(&'a Labels, &'a [bool]),
    /// One row an image: how much it counts as an example of each class.
    Shares(&'a Array2<f32>),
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

impl<'a> Gatherer<'a> {
    /// For this many images, and this many rows with their copies.
    pub fn new(rtn: &'a Rtn, images: usize, rows: usize) -> Result<Self> {
        let features = rtn.feature_shape().values();
        data::check_size("the features", rows, features)?;
        let (moments, sample) = (Moments::new(features), Array2::zeros((0, features)));
        let bar = Bar::new("computing features", rows);
        Ok(Self { rtn, bar, strips: Vec::new(), images, rows: 0, moments, sample })
    }

    /// Adds images, or copies of images, whose numbers start at `first`.
    pub fn push(&mut self, images: &Images, first: usize) -> Result<()> {
        let parts = images.bytes.axis_chunks_iter(Axis(0), PART_IMAGES);
        for (part, first) in parts.zip((first..).step_by(PART_IMAGES)) {
            let bytes = self.rtn.features_of(part, &self.bar)?;
            self.strips.extend(Strip::all(bytes.view(), first));
            self.moments.add(bytes.view());
            for (row, image) in bytes.rows().into_iter().zip(self.rows..self.images) {
                if self.sample.nrows() * self.images <= image * SAMPLE_ROWS {
                    self.sample.push_row(row).expect("rows of one length");
                }
            }
            self.rows += bytes.nrows();
        }
        Ok(())
    }

    /// As [`Self::push`], for some of the images.
    pub fn push_chosen(&mut self, images: &Images, chosen: &[usize], first: usize) -> Result<()> {
        let mut parts = chosen.chunks(PART_IMAGES).zip((first..).step_by(PART_IMAGES));
        parts.try_for_each(|(part, first)| self.push(&images.select(part), first))
    }

    /// The root of the features' mean variance, in levels.
    pub fn deviation(&self) -> f32 {
        self.moments.standard().deviation.pow2().mean().unwrap_or(0.0).sqrt()
    }

    pub fn finish(self, key: Key) -> Features {
        let Self { strips, images, moments, sample, .. } = self;
        let Standard { mean, gain, .. } = moments.standard();
        let sample = (sample.mapv(f32::from) - &mean) * &gain;
        let directions = Directions::new(sample.view(), DIRECTIONS, key);
        let originals = 1 + strips.iter().take_while(|strip| strip.images.end < images).count();
        Features { strips, originals, mean, gain, directions }
    }
}

impl Features {
    /// The number of features an image has.
    pub fn count(&self) -> usize {
        self.mean.len()
    }

    pub fn zero_weights(&self, classes: usize) -> Array2<f32> {
        Array2::zeros((classes, self.count() + 1))
    }

    /// The map that `weights` stand for, on features from 0 to 1.
    pub fn affine(&self, weights: &Array2<f32>) -> Affine {
        let (weights, bias) = self.for_bytes(weights);
        Affine { weights: weights * 255.0, centre: &self.mean / 255.0, bias }
    }

    /// The map to the leading principal components of the standardized features, and their variances.
    pub fn principal(&self) -> (Affine, Array1<f32>) {
        let Directions { basis, variances } = &self.directions;
        let (weights, bias) = (basis * &self.gain * 255.0, Array1::zeros(variances.len()));
        (Affine { weights, centre: &self.mean / 255.0, bias }, variances.clone())
    }

    /// A map's outputs for the images, without their copies.
    pub fn apply(&self, map: &Affine) -> Array2<f32> {
        self.apply_to_sample(map, usize::MAX)
    }

    /// As [`Self::apply`], for runs of images from all over, with about `most` in all.
    pub fn apply_to_sample(
        &self,
        Affine { weights, centre, bias }: &Affine,
        most: usize,
    ) -> Array2<f32> {
        let (slopes, strips) = (weights / 255.0, spread(self.originals, most / STRIP));
        let (factors, bias) = (Weights::new(&slopes), bias - slopes.dot(&(centre * 255.0 - ZERO)));
        let rows = strips.par_iter().flat_map_iter(|&strip| {
            (self.strips[strip].times(&factors) + &bias).into_raw_vec_and_offset().0
        });
        let rows: Vec<f32> = rows.collect();
        Array2::from_shape_vec((rows.len() / bias.len(), bias.len()), rows).expect("whole rows")
    }

    /// The score of the images, without their copies.
    pub fn score(&self, targets: Targets, weights: &Array2<f32>) -> Score {
        let (factors, bias) = self.factors(weights);
        let of_strip = |strip| targets.errors(strip, &factors, &bias).0;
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

    /// The score of the images, and the gradient of their summed loss.
    fn pass(&self, targets: Targets, weights: &Array2<f32>) -> (Score, Array2<f32>) {
        let ((factors, bias), strips) = (self.factors(weights), &self.strips);
        let (size, offsets) = ((bias.len(), self.count()), &self.mean - ZERO);
        let part = |strips: &[Strip]| {
            let (mut score, mut sums, mut totals) =
                (Score::default(), Blocks::zeros(size), Array1::<f32>::zeros(bias.len()));
            for strip in strips {
                let (own, errors) = targets.errors(strip, &factors, &bias);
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
        let mut gradient = self.zero_weights(bias.len());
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

impl Targets<'_> {
    /// The score of a strip's images that count, and the gradient of their loss at the logits.
    fn errors(self, strip: &Strip, factors: &Weights, bias: &Array1<f32>) -> (Score, Array2<f32>) {
        let (mut score, mut errors) = (Score::default(), strip.times(factors) + bias);
        for (logits, image) in
            flat_mut(&mut errors).chunks_exact_mut(bias.len()).zip(strip.images.clone())
        {
            match self {
                Self::Labels(_, counts) if !counts[image] => logits.fill(0.0),
                Self::Labels(labels, _) => {
                    logits_to_errors(logits, labels.classes[image], &mut score)
                }
                Self::Shares(shares) => {
                    shares_to_errors(logits, flat(&shares.row(image)), &mut score)
                }
            }
        }
        (score, errors)
    }
}

/// Replaces one image's logits with its probabilities. Gives the logarithm of their exponentials' sum.
fn normalize(logits: &mut [f32]) -> f64 {
    let top = logits.iter().copied().fold(f32::MIN, f32::max);
    logits.iter_mut().for_each(|logit| *logit = simd::exp((*logit - top).max(-40.0)));
    let total: f64 = logits.iter().map(|&weight| f64::from(weight)).sum();
    logits.iter_mut().for_each(|weight| *weight /= total as f32);
    total.ln() + f64::from(top)
}

/// The softmax of each row.
pub fn probabilities(mut logits: Array2<f32>) -> Array2<f32> {
    let classes = logits.ncols();
    flat_mut(&mut logits)
        .par_chunks_mut(classes)
        .with_min_len(4096)
        .for_each(|row| _ = normalize(row));
    logits
}

/// Replaces one image's logits with the loss's gradient: its probabilities less its label.
pub fn logits_to_errors(logits: &mut [f32], label: usize, score: &mut Score) {
    let own = logits[label];
    let is_right = logits[..label].iter().all(|&other| other < own)
        && logits[label..].iter().all(|&other| other <= own);
    *score += Score { loss: normalize(logits) - f64::from(own), right: is_right.into(), count: 1 };
    logits[label] -= 1.0;
}

/// As [`logits_to_errors`], for an image that counts toward each class by a share.
fn shares_to_errors(logits: &mut [f32], shares: &[f32], score: &mut Score) {
    let own: f64 = logits.iter().zip(shares).map(|(&logit, &share)| f64::from(logit * share)).sum();
    let weight: f32 = shares.iter().sum();
    *score += Score { loss: f64::from(weight) * normalize(logits) - own, right: 0, count: 1 };
    logits.iter_mut().zip(shares).for_each(|(error, share)| *error = weight * *error - share);
}

/// The mean loss on the images that count, plus `penalty / 2` times the squared weights.
pub struct Regression<'a> {
    pub features: &'a Features,
    pub targets: Targets<'a>,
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
        let (score, mut gradient) = self.features.pass(self.targets, weights);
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
