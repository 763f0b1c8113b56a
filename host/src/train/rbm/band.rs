//! Some of the visible units.

use std::ops::Range;

use ndarray::Array2;

use super::values::Values;
use super::{Bias, Floats, Panel, Step};
use crate::math::fixed::{Right, join_product, unit};
use crate::math::random::Key;
use crate::math::simd::{self, logistic};
use crate::math::{draws, flat};

/// A learned σ stays above this share of its start.
const LEAST_SIGMA: f32 = 0.2;
/// Adding this and taking it off again leaves a multiple of 2⁻¹². Sums of those are exact up to 4,096,
/// and so the same in any order.
const GRID: f32 = 3072.0;

pub struct Band {
    pub units: Range<usize>,
    pub bias: Bias,
    /// What was taken off binary data, and is taken off the model's states too.
    pub centre: Floats,
    pub sigma: Floats,
    pub data: Values,
    /// Where the chains are.
    pub model: Values,
    /// Each unit's sums over a batch: for its error, its σ and its bias.
    pub sums: [Vec<f64>; 3],
    /// The squared reconstruction error so far.
    pub error: f64,
}

impl Band {
    /// A band that has no parameters yet.
    pub fn new(units: Range<usize>) -> Self {
        let [data, model] = [(); 2].map(|()| Values::new(units.len()));
        let (centre, sigma) = (simd::zeros(0), simd::zeros(0));
        let sums = [(); 3].map(|()| vec![0.0; data.width]);
        Self { units, bias: Bias::empty(), centre, sigma, data, model, sums, error: 0.0 }
    }

    /// The number of units, with the padding.
    pub fn width(&self) -> usize {
        self.data.width
    }

    /// Takes its part of the examples.
    pub fn take(&mut self, rows: &Array2<f32>) {
        let (width, gains) = (self.width(), Vec::from_iter(self.sigma.iter().map(|s| s.recip())));
        let floats = &mut self.data.floats;
        floats.resize(rows.nrows() * width, 0.0);
        for (to, from) in floats.chunks_exact_mut(width).zip(flat(rows).chunks(rows.ncols())) {
            to[..self.units.len()].copy_from_slice(&from[self.units.clone()]);
        }
        self.data.update(&gains, |value, gain| value * gain);
        self.data.measure();
    }

    /// Sums what some hidden states give the units, through the weights that this rank holds.
    pub fn sum_inputs(
        &mut self,
        step: Step,
        panels: &[Panel],
        index: usize,
        states: fn(&Panel) -> &Values,
    ) {
        let blocks = panels.iter().filter_map(|panel| Some((states(panel), panel.block(index)?)));
        let (mut blocks, mut downward) = (blocks.peekable(), Right::default());
        self.model.clear(step.examples);
        self.model.padded(|inputs| {
            while let Some((states, block)) = blocks.next() {
                downward.transpose(block);
                let ahead = blocks.peek().map_or(&[][..], |next| next.1.memory());
                let unit = unit(&states.rows, &downward);
                let add = move |sum: &mut f32, total| *sum += unit * total as f32 + GRID - GRID;
                join_product(&mut inputs.floats, &states.rows, &downward, ahead, add);
            }
        });
    }

    /// Turns the inputs into means.
    pub fn find_means(&mut self, step: Step) {
        match step.is_binary() {
            true => self.model.update(&self.bias.now, |input, bias| logistic(input + bias)),
            false => self.model.update(&self.bias.now, |input, bias| input + bias),
        }
    }

    /// Sums how far the means are from the data.
    pub fn compare(&mut self, step: Step) {
        let Self { data, model, centre, sums: [squares, for_sigma, _], .. } = self;
        if step.is_binary() {
            model.update(centre, |mean, centre| mean - centre);
        }
        data.add_sums(model, squares, |data, mean| (data - mean) * (data - mean));
        if step.schedule.learns_sigma {
            data.add_sums(model, for_sigma, |data, mean| data * (data - mean));
        }
        if step.is_binary() {
            model.update(centre, |mean, centre| mean + centre);
        }
    }

    /// Draws the units from their means. In plain CD-1, Gaussian units stay at those.
    pub fn draw(&mut self, step: Step, key: Key) {
        let width = self.width();
        if step.is_binary() {
            self.model.sample(step, key);
        } else if step.schedule.persistent || step.schedule.steps > 1 {
            let mut noise = vec![0.0; step.batch * width];
            draws::normals(&mut key.stream(), &mut noise);
            noise.chunks_exact_mut(width).for_each(|row| row[self.units.len()..].fill(0.0));
            let own = &noise[step.first * width..];
            simd::update(&mut self.model.floats, own, |value, noise| *value += noise);
        }
    }

    /// Readies what was drawn for rounding.
    pub fn settle(&mut self, step: Step) {
        if step.is_binary() {
            self.model.update(&self.centre, |state, centre| state - centre);
        }
        self.model.measure();
    }

    pub fn sum_gradient(&mut self) {
        self.data.add_sums(&self.model, &mut self.sums[2], |data, model| data - model);
    }

    /// Follows the sums of a whole batch, and clears them.
    ///
    /// With the biases in units of σ, the gradient for `ln σ` is the data's mean of `u (u - mean)`
    /// less the model's, where `u = v / σ`. The model's is exactly 1.
    pub fn learn(&mut self, step: Step) {
        let [squares, for_sigma, gradient] = &self.sums;
        let errors = squares.iter().zip(&*self.sigma).map(|(sum, &s)| sum * f64::from(s * s));
        self.error += errors.sum::<f64>();
        if step.schedule.learns_sigma {
            for (sigma, &sum) in self.sigma[..self.units.len()].iter_mut().zip(for_sigma) {
                let change = step.learning_rate * (sum as f32 / step.batch as f32 - 1.0);
                *sigma =
                    (*sigma * simd::exp(change.min(0.1))).max(LEAST_SIGMA * step.schedule.sigma);
            }
        }
        self.bias.advance(gradient, step);
        self.sums.iter_mut().for_each(|sums| sums.fill(0.0));
    }
}
