//! One two-class machine, by sequential minimal optimization with the second-order choice of pairs
//! of Fan, Chen and Lin (2005).
//!
//! A weight is the dual variable times the image's sign. The weights sum to 0 and minimize
//! `weights · kernel · weights / 2 - weights · signs`.

use ndarray::Array2;

use crate::math::{flat, simd};

/// Bounds the time that one call takes.
const MOST_STEPS_AN_IMAGE: usize = 100;

/// The biases at which one image meets the KKT conditions.
#[derive(Clone, Copy)]
pub struct Biases {
    pub least: f32,
    pub most: f32,
}

impl Biases {
    /// `output` is the image's weighted sum of kernel values.
    pub fn new(sign: f32, cost: f32, weight: f32, output: f32) -> Self {
        let (low, high) = bounds(sign, cost);
        Self {
            least: if weight < high { sign - output } else { f32::NEG_INFINITY },
            most: if weight > low { sign - output } else { f32::INFINITY },
        }
    }

    /// How far `bias` lies outside, which is negative if it lies inside.
    pub fn violation(self, bias: f32) -> f32 {
        (self.least - bias).max(bias - self.most)
    }
}

/// The problem of one machine.
pub struct Machine<'a> {
    /// With ones on its diagonal.
    pub kernel: &'a Array2<f32>,
    /// 1 or -1, or 0 for an image that takes no part.
    pub signs: Vec<f32>,
    pub cost: f32,
}

impl Machine<'_> {
    /// Improves `weights` until no violation exceeds `tolerance` or the steps run out, and gives
    /// the bias. It keeps `outputs`, the weighted sums of kernel values, up to date.
    pub fn solve(&self, weights: &mut [f32], outputs: &mut [f32], tolerance: f32) -> f32 {
        let (count, kernel) = (self.signs.len(), flat(self.kernel));
        let row = |image: usize| &kernel[image * count..][..count];
        // These leave out the outputs, so that a step changes only two of each.
        let biases = |image: usize, weight| {
            let Biases { least, most } = Biases::new(self.signs[image], self.cost, weight, 0.0);
            (least, most)
        };
        let (mut least, mut most): (Vec<f32>, Vec<f32>) =
            (0..count).map(|image| biases(image, weights[image])).unzip();

        for _ in 0..MOST_STEPS_AN_IMAGE * count {
            let (rising, top) = highest(least.iter().zip(&*outputs).map(|(a, b)| a - b));
            let partners = most.iter().zip(&*outputs).zip(row(rising));
            let (falling, gain) = highest(partners.map(|((most, output), &kernel)| {
                let gap = top - (most - output);
                if gap > 2.0 * tolerance { gap * gap / curvature(kernel) } else { 0.0 }
            }));
            if gain == 0.0 {
                break;
            }
            let high = bounds(self.signs[rising], self.cost).1;
            let low = bounds(self.signs[falling], self.cost).0;
            let (above, below) = (high - weights[rising], weights[falling] - low);
            let gap = top - (most[falling] - outputs[falling]);
            let step = (gap / curvature(row(rising)[falling])).min(above).min(below);
            weights[rising] = if step < above { weights[rising] + step } else { high };
            weights[falling] = if step < below { weights[falling] - step } else { low };
            for (image, step) in [(rising, step), (falling, -step)] {
                (least[image], most[image]) = biases(image, weights[image]);
                simd::update(outputs, row(image), move |output, kernel| *output += step * kernel);
            }
        }
        let top = highest(least.iter().zip(&*outputs).map(|(least, output)| least - output)).1;
        let bottom = -highest(most.iter().zip(&*outputs).map(|(most, output)| output - most)).1;
        top.midpoint(bottom)
    }
}

/// The least and the greatest weight of an image.
fn bounds(sign: f32, cost: f32) -> (f32, f32) {
    ((sign * cost).min(0.0), (sign * cost).max(0.0))
}

/// Along a step between two images with this kernel value. The floor is for duplicates.
#[inline(always)]
fn curvature(kernel: f32) -> f32 {
    (2.0 - 2.0 * kernel).max(1e-6)
}

/// The place and value of the highest score, or of the last of several.
#[inline(always)]
pub fn highest(scores: impl ExactSizeIterator<Item = f32>) -> (usize, f32) {
    // Integers that sort as the floats do, with the place below them, make a maximum that vectorizes.
    let sortable = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
    let best = simd::vectorize(
        #[inline(always)]
        move || {
            let mut best = i64::MIN;
            for (place, score) in (0..scores.len()).zip(scores) {
                best = best.max(i64::from(sortable(score.to_bits() as i32)) << 32 | place as i64);
            }
            best
        },
    );
    (best as u32 as usize, f32::from_bits(sortable((best >> 32) as i32) as u32))
}
