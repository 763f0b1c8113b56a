//! Some of the hidden units, and their weights.

use std::ops::Range;

use bytemuck::cast_slice;
use half::bf16;

use super::band::Values;
use super::matrix::Held;
use super::{Band, Bias, Floats, Step, column_sums, kept, sample, update_rows};
use crate::math::fixed::{Bytes, COLUMNS, Left, Right, Rounding, add_product};
use crate::math::random::Key;
use crate::math::simd::{self, logistic};
use crate::network::Windows;
use crate::train::cd::Schedule;

/// How hard a hidden bias is pulled toward the sparsity target, relative to the gradient.
const SPARSITY_COST: f32 = 10.0;

pub struct Panel {
    pub units: Range<usize>,
    pub bias: Bias,
    /// What is taken off the units' states before they meet the weights.
    pub centre: Floats,
    /// The persistent chains' states, one row a chain.
    pub chains: Floats,
    /// One a band, unless all its weights lie outside the units' windows.
    pub blocks: Vec<Option<Block>>,
    /// The probabilities given the data, one row an example.
    pub hidden: Floats,
    /// Their sum since the centres were last moved, and the number of examples in it.
    pub activity: (Floats, usize),
    /// The states that were drawn last, and the chains', both less the centres.
    pub states: Left<Bytes>,
    pub chain_states: Left<Bytes>,
}

/// The weights between a panel and a band.
#[derive(Default)]
pub struct Block {
    rounded: Right<Bytes>,
    largest: f32,
    /// The weights that stay zero.
    outside: Vec<Range<usize>>,
}

impl Panel {
    /// A panel that has no parameters yet.
    pub fn new(units: Range<usize>, bands: &[Band], windows: Option<&Windows>) -> Self {
        let width = units.len().next_multiple_of(COLUMNS);
        let block = |band: &Band| {
            let outside =
                windows.map_or(Vec::new(), |windows| windows.outside(&band.units, &units, width));
            let left_out: usize = outside.iter().map(Range::len).sum();
            (left_out < band.units.len() * units.len())
                .then(|| Block { outside, ..Block::default() })
        };
        Self {
            blocks: bands.iter().map(block).collect(),
            units,
            bias: Bias::empty(),
            centre: simd::zeros(0),
            chains: simd::zeros(0),
            hidden: simd::zeros(0),
            activity: (simd::zeros(width), 0),
            states: Left::default(),
            chain_states: Left::default(),
        }
    }

    /// The number of units, with the padding.
    pub fn width(&self) -> usize {
        self.bias.now.len()
    }

    /// The rounded weights to a band, with one row a visible unit.
    pub fn block(&self, band: usize) -> Option<&Right<Bytes>> {
        self.blocks[band].as_ref().map(|block| &block.rounded)
    }

    pub fn weights_are_under(&self, limit: f32) -> bool {
        self.blocks.iter().flatten().all(|block| block.largest < limit)
    }

    /// The units that were fully on for all of the last examples, or fully off.
    pub fn stuck_units(&self) -> usize {
        let of = |unit| self.hidden[unit..].iter().step_by(self.width());
        let is_stuck =
            |&unit: &usize| of(unit).all(|&p| p > 0.9999) || of(unit).all(|&p| p < 0.0001);
        (0..self.units.len()).filter(is_stuck).count()
    }

    pub fn round(&mut self, weights: &[f32], bands: &[Band], key: Key) {
        let width = self.width();
        for (block, place, _) in blocks(&mut self.blocks, bands, width) {
            block.largest = simd::largest(&weights[place.clone()]);
            block.round(&weights[place.clone()], width, key.at(place.start));
        }
    }

    /// Moves the centres, and gives what that takes from each visible unit's input.
    pub fn recentre(&mut self, weights: &[f32]) -> Vec<f32> {
        let (sums, count) =
            std::mem::replace(&mut self.activity, (simd::zeros(self.centre.len()), 0));
        let means = Vec::from_iter(sums.iter().map(|sum| sum / count as f32));
        let moves = Vec::from_iter(means.iter().zip(&*self.centre).map(|(new, old)| new - old));
        self.centre.copy_from_slice(&means);
        weights
            .chunks_exact(moves.len())
            .map(|row| simd::sum_pairs(row, &moves, |a, b| a * b))
            .collect()
    }

    /// Finds the probabilities given the data.
    pub fn see(&mut self, schedule: &Schedule, bands: &[Band], examples: usize) {
        self.hidden = self.probabilities(examples, bands.iter().map(|band| &band.data));
        if schedule.centering {
            let sums = column_sums(&self.hidden, &self.hidden, self.width(), |p, _| p);
            simd::update(&mut self.activity.0, &sums, |total, sum| *total += sum);
            self.activity.1 += examples;
        }
    }

    /// Draws states from those probabilities.
    pub fn draw(&mut self, schedule: &Schedule, key: Key) {
        let mut states = self.hidden.clone();
        sample(&mut states, key.at(0));
        if schedule.persistent {
            // New chains start at the data.
            self.chains.extend_from_slice(states.get(self.chains.len()..).unwrap_or_default());
            let chains = Floats::from_slice(0, &self.chains[..states.len()]);
            self.chain_states = self.rounded_states(chains, key.at(2));
        }
        self.states = self.rounded_states(states, key.at(1));
    }

    /// Takes the chains from the visible units to these.
    pub fn go_on(&mut self, step: Step, bands: &[Band], key: Key) {
        let mut states = self.probabilities(step.examples, bands.iter().map(|band| &band.model));
        sample(&mut states, key.at(0));
        self.states = self.rounded_states(states, key.at(1));
    }

    /// Follows the gradient, with the chains' ends in place of the model's distribution.
    pub fn learn(
        &mut self,
        step: Step,
        bands: &[Band],
        weights: &mut [f32],
        velocity: &mut [bf16],
        key: Key,
    ) {
        let (width, &Schedule { sparsity, persistent, .. }) = (self.width(), step.schedule);
        let mut again = self.probabilities(step.examples, bands.iter().map(|band| &band.model));
        if persistent {
            let chains = &mut self.chains[..again.len()];
            chains.copy_from_slice(&again);
            sample(chains, key.at(1));
        }
        let pull = if sparsity > 0.0 { SPARSITY_COST } else { 0.0 };
        let gradient = column_sums(&self.hidden, &again, width, move |data, model| {
            data - model + pull * (sparsity - data)
        });
        self.bias.advance(gradient[..self.units.len()].iter().copied(), step);

        update_rows(&mut self.hidden, &self.centre, |probability, centre| probability - centre);
        update_rows(&mut again, &self.centre, |probability, centre| centre - probability);
        let data = rounded(&mut self.hidden, width, Rounding::right, key.at(2));
        let model = rounded(&mut again, width, Rounding::right, key.at(3));
        let mut gradient = simd::zeros(bands.iter().map(Band::width).max().unwrap_or(0) * width);
        for (block, place, band) in blocks(&mut self.blocks, bands, width) {
            let key = key.at(place.start);
            let gradient = &mut gradient[..place.len()];
            let (weights, velocity) = (&mut weights[place.clone()], &mut velocity[place]);
            add_product(gradient, &band.data.columns, &data, cast_slice(weights));
            add_product(gradient, &band.model.columns, &model, cast_slice(velocity));
            block.outside.iter().for_each(|run| gradient[run.clone()].fill(0.0));
            block.largest = advance(weights, velocity, gradient, step);
            block.round(weights, width, key);
        }
    }

    fn probabilities<'v>(
        &self,
        examples: usize,
        visible: impl Iterator<Item = &'v Values>,
    ) -> Floats {
        let mut hidden = simd::zeros(0);
        self.bias.spread(examples, &mut hidden);
        let blocks =
            visible.enumerate().filter_map(|(band, values)| Some((values, self.block(band)?)));
        let mut blocks = blocks.peekable();
        while let Some((values, block)) = blocks.next() {
            add_product(
                &mut hidden,
                &values.rows,
                block,
                blocks.peek().map_or(&[], |next| next.1.memory()),
            );
        }
        hidden.truncate(examples * self.width());
        simd::change(&mut hidden, logistic);
        hidden
    }

    fn rounded_states(&self, mut states: Floats, key: Key) -> Left<Bytes> {
        update_rows(&mut states, &self.centre, |state, centre| state - centre);
        let mut left = Left::default();
        left.copy(&rounded(&mut states, self.width(), Rounding::left, key));
        left
    }
}

impl Block {
    fn round(&mut self, weights: &[f32], width: usize, key: Key) {
        self.rounded.round(weights, width, Rounding::right(self.largest, key.word()));
    }
}

/// Each block with its place among the panel's weights, and its band.
fn blocks<'a>(
    blocks: &'a mut [Option<Block>],
    bands: &'a [Band],
    width: usize,
) -> impl Iterator<Item = (&'a mut Block, Range<usize>, &'a Band)> {
    blocks.iter_mut().zip(bands).filter_map(move |(block, band)| {
        let start = band.units.start * width;
        Some((block.as_mut()?, start..start + band.width() * width, band))
    })
}

/// Pads rows of floats to whole tiles, and rounds them.
fn rounded(
    rows: &mut Floats,
    width: usize,
    rounding: fn(f32, u32) -> Rounding,
    key: Key,
) -> Right<Bytes> {
    rows.resize(rows.len().next_multiple_of(4 * width), 0.0);
    let mut rounded = Right::default();
    rounded.round(rows, width, rounding(simd::largest(rows), key.word()));
    rounded
}

/// Follows a gradient that is summed over the examples, and clears it. Gives the largest magnitude
/// after the step.
fn advance(weights: &mut [f32], velocity: &mut [bf16], gradient: &mut [f32], step: Step) -> f32 {
    let Schedule { momentum, weight_decay, .. } = *step.schedule;
    let (rate, decay) =
        (step.learning_rate / step.examples as f32, step.learning_rate * weight_decay);
    simd::vectorize(
        #[inline(always)]
        move || {
            let mut largest = 0;
            for ((weight, velocity), gradient) in weights.iter_mut().zip(velocity).zip(gradient) {
                let change = velocity.float() + rate * *gradient - decay * *weight;
                let next = *weight + change;
                (*weight, *velocity, *gradient) =
                    (next, Held::from_float(kept(change, momentum)), 0.0);
                largest = next.abs().to_bits().max(largest);
            }
            f32::from_bits(largest)
        },
    )
}
