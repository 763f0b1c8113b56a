//! Some of the visible units.

use std::ops::Range;

use ndarray::Array2;

use super::{Bias, Floats, Panel, Step, column_sums, sample, update_rows};
use crate::math::fixed::{Bytes, Left, Right, Rounding, add_product};
use crate::math::random::Key;
use crate::math::simd::{self, logistic};
use crate::math::{draws, flat};
use crate::train::Visible;

/// A learned σ stays above this share of its start.
const LEAST_SIGMA: f32 = 0.2;

pub struct Band {
    pub units: Range<usize>,
    pub bias: Bias,
    /// What was taken off binary data, and is taken off the model's states too.
    pub centre: Floats,
    pub sigma: Floats,
    pub data: Values,
    /// Where the chains are.
    pub model: Values,
}

/// The units' values in a batch.
pub struct Values {
    /// One row an example.
    floats: Floats,
    rounded: Right<Bytes>,
    /// For sums over the units, and over the examples.
    pub rows: Left<Bytes>,
    pub columns: Left<Bytes>,
}

impl Band {
    /// A band that has no parameters yet.
    pub fn new(units: Range<usize>) -> Self {
        let (centre, sigma) = (simd::zeros(0), simd::zeros(0));
        Self {
            units,
            bias: Bias::empty(),
            centre,
            sigma,
            data: Values::new(),
            model: Values::new(),
        }
    }

    /// The number of units, with the padding.
    pub fn width(&self) -> usize {
        self.bias.now.len()
    }

    /// Takes its part of the examples.
    pub fn take(&mut self, rows: &Array2<f32>, key: Key) {
        let (width, gains) = (self.width(), Vec::from_iter(self.sigma.iter().map(|s| s.recip())));
        let floats = &mut self.data.floats;
        floats.resize(rows.nrows() * width, 0.0);
        for (to, from) in floats.chunks_exact_mut(width).zip(flat(rows).chunks(rows.ncols())) {
            to[..self.units.len()].copy_from_slice(&from[self.units.clone()]);
        }
        update_rows(floats, &gains, |value, gain| value * gain);
        self.data.round(width, key);
    }

    /// Takes the chains from the hidden states to these units, the `round`th time in this step. The
    /// first round gives the data's squared reconstruction error, and the last updates the biases.
    pub fn come_down(
        &mut self,
        step: Step,
        round: usize,
        panels: &[Panel],
        index: usize,
        key: Key,
    ) -> f32 {
        let (schedule, width, mut error) = (step.schedule, self.width(), 0.0);
        self.find_means(step, panels, index, |panel| &panel.states);
        if round == 1 {
            error = self.compare(step);
            if schedule.persistent {
                self.find_means(step, panels, index, |panel| &panel.chain_states);
            }
        }

        let values = &mut self.model.floats;
        if schedule.visible == Visible::Binary {
            update_rows(values, &self.centre, |mean, centre| mean + centre);
            sample(values, key.at(0));
            update_rows(values, &self.centre, |state, centre| state - centre);
        } else if schedule.persistent || schedule.steps > 1 {
            let mut noise = vec![0.0; values.len()];
            draws::normals(&mut key.at(0).stream(), &mut noise);
            noise.chunks_exact_mut(width).for_each(|row| row[self.units.len()..].fill(0.0));
            simd::update(values, &noise, |value, noise| *value += noise);
        }
        self.model.round(width, key.at(1));

        if round == schedule.steps as usize {
            let gradient = column_sums(&self.data.floats, &self.model.floats, width, |a, b| a - b);
            self.bias.advance(gradient.iter().copied(), step);
        }
        error
    }

    /// The units' means given some hidden states, less their centres.
    fn find_means(
        &mut self,
        step: Step,
        panels: &[Panel],
        index: usize,
        states: fn(&Panel) -> &Left<Bytes>,
    ) {
        let (width, means, mut downward) = (self.width(), &mut self.model.floats, Right::default());
        self.bias.spread(step.examples, means);
        let blocks = panels.iter().filter_map(|panel| Some((states(panel), panel.block(index)?)));
        let mut blocks = blocks.peekable();
        while let Some((states, block)) = blocks.next() {
            downward.transpose(block);
            add_product(
                means,
                states,
                &downward,
                blocks.peek().map_or(&[], |next| next.1.memory()),
            );
        }
        means.truncate(step.examples * width);
        if step.schedule.visible == Visible::Binary {
            update_rows(means, &self.centre, |input, centre| logistic(input) - centre);
        }
    }

    /// Gives the squared distance of the means from the data, and updates a learned σ.
    ///
    /// With the biases in units of σ, the gradient for `ln σ` is the data's mean of `u (u - mean)`
    /// less the model's, where `u = v / σ`. The model's is exactly 1.
    fn compare(&mut self, step: Step) -> f32 {
        let (data, means, width) = (&self.data.floats, &self.model.floats, self.width());
        let squares = column_sums(data, means, width, |data, mean| (data - mean) * (data - mean));
        let error = simd::sum_pairs(&squares, &self.sigma, |square, sigma| square * sigma * sigma);
        if step.schedule.learns_sigma {
            let sums = column_sums(data, means, width, |data, mean| data * (data - mean));
            for (sigma, sum) in self.sigma[..self.units.len()].iter_mut().zip(&*sums) {
                let change = step.learning_rate * (sum / step.examples as f32 - 1.0);
                *sigma =
                    (*sigma * simd::exp(change.min(0.1))).max(LEAST_SIGMA * step.schedule.sigma);
            }
        }
        error
    }
}

impl Values {
    fn new() -> Self {
        let (rounded, rows, columns) = Default::default();
        Self { floats: simd::zeros(0), rounded, rows, columns }
    }

    fn round(&mut self, width: usize, key: Key) {
        let length = self.floats.len();
        self.floats.resize(length.next_multiple_of(4 * width), 0.0);
        let rounding = Rounding::left(simd::largest(&self.floats), key.word());
        self.rounded.round(&self.floats, width, rounding);
        self.floats.truncate(length);
        self.rows.copy(&self.rounded);
        self.columns.transpose(&self.rounded);
    }
}
