//! Some of the hidden units, and the weights of theirs that this rank holds.

use std::ops::Range;

use bytemuck::cast_slice;
use half::bf16;

use super::matrix::Held;
use super::values::Values;
use super::{Band, Bias, Floats, Step, kept};
use crate::math::fixed::{Bytes, Right, Rounding, add_product, join_product, unit};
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
    /// One a band, unless its weights are on other ranks or all outside the units' windows.
    pub blocks: Vec<Option<Block>>,
    /// The probabilities given the data, and given the chains' ends.
    pub data: Values,
    pub model: Values,
    /// The sum of the first since the centres were last moved, and the number of examples in it.
    pub activity: (Vec<f64>, usize),
    /// The states that were drawn last, and the chains'.
    pub states: Values,
    pub chain_states: Values,
    /// Those that were drawn from the data, if the weights learn from states.
    pub first_states: Floats,
    /// The biases' gradient over a batch.
    pub sums: Vec<f64>,
    /// Where ranks split the examples: each block's two products, as integers.
    pub totals: Vec<i32>,
}

/// The weights between a panel and a band.
#[derive(Default)]
pub struct Block {
    /// Where they are among the panel's.
    place: Range<usize>,
    rounded: Right<Bytes>,
    largest: f32,
    /// The weights that stay zero.
    outside: Vec<Range<usize>>,
}

impl Panel {
    /// A panel that has no parameters yet, for weights to these visible units.
    pub fn new(
        units: Range<usize>,
        held: Range<usize>,
        bands: &[Band],
        windows: Option<&Windows>,
    ) -> Self {
        let [data, model, states, chain_states] = [(); 4].map(|()| Values::new(units.len()));
        let width = data.width;
        let block = |band: &Band| {
            let start = held.contains(&band.units.start).then(|| band.units.start - held.start)?;
            let place = start * width..(start + band.width()) * width;
            let outside =
                windows.map_or(Vec::new(), |windows| windows.outside(&band.units, &units, width));
            let left_out: usize = outside.iter().map(Range::len).sum();
            (left_out < band.units.len() * units.len()).then(|| Block {
                place,
                outside,
                ..Block::default()
            })
        };
        Self {
            blocks: bands.iter().map(block).collect(),
            units,
            bias: Bias::empty(),
            centre: simd::zeros(0),
            chains: simd::zeros(0),
            data,
            model,
            activity: (vec![0.0; width], 0),
            states,
            chain_states,
            first_states: simd::zeros(0),
            sums: vec![0.0; width],
            totals: Vec::new(),
        }
    }

    /// The number of units, with the padding.
    pub fn width(&self) -> usize {
        self.data.width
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
        let of = |unit| self.data.floats[unit..].iter().step_by(self.width());
        let is_stuck =
            |&unit: &usize| of(unit).all(|&p| p > 0.9999) || of(unit).all(|&p| p < 0.0001);
        (0..self.units.len()).filter(is_stuck).count()
    }

    pub fn round(&mut self, weights: &[f32], bands: &[Band], key: Key) {
        let width = self.width();
        for (block, band) in blocks(&mut self.blocks, bands) {
            let weights = &weights[block.place.clone()];
            block.largest = simd::largest(weights);
            block.round(weights, width, key.at(band.units.start * width));
        }
    }

    /// The new centres, and then what moving there takes from each visible unit's input.
    pub fn recentred(&mut self, weights: &[f32]) -> Vec<f32> {
        let (sums, count) = std::mem::replace(&mut self.activity, (vec![0.0; self.data.width], 0));
        let means = Vec::from_iter(sums.iter().map(|sum| (sum / count as f64) as f32));
        let moves = Vec::from_iter(means.iter().zip(&*self.centre).map(|(new, old)| new - old));
        let rows = weights.chunks_exact(moves.len());
        means
            .into_iter()
            .chain(rows.map(|row| simd::sum_pairs(row, &moves, |a, b| a * b)))
            .collect()
    }

    /// Finds the probabilities given the data.
    pub fn see(&mut self, step: Step, bands: &[Band]) {
        let visible = bands.iter().map(|band| &band.data);
        find_probabilities(&mut self.data, step, &self.bias, &self.blocks, visible);
        if step.schedule.centering {
            self.data.add_sums(&self.data, &mut self.activity.0, |p, _| p);
            self.activity.1 += step.batch;
        }
    }

    /// Draws states from those probabilities.
    pub fn draw(&mut self, step: Step, key: Key) {
        self.states.copy(&self.data.floats);
        self.states.sample(step, key);
        if step.schedule.persistent {
            // New chains start at the data.
            let (known, own) = (self.chains.len(), step.own_values(self.width()));
            self.chains.resize(known.max(step.batch * self.width()), 0.0);
            let new = known.clamp(own.start, own.end);
            self.chains[new..own.end].copy_from_slice(&self.states.floats[new - own.start..]);
            self.chain_states.copy(&self.chains[own]);
        }
    }

    /// Takes the chains from the visible units to these.
    pub fn go_on(&mut self, step: Step, bands: &[Band], key: Key) {
        let visible = bands.iter().map(|band| &band.model);
        find_probabilities(&mut self.states, step, &self.bias, &self.blocks, visible);
        self.states.sample(step, key);
    }

    /// Makes factors of the states, less their centres. In a step's first round, the chains' are new too.
    pub fn round_states(&mut self, step: Step, is_first: bool, key: Key) {
        if is_first && step.schedule.samples_hidden {
            self.first_states = self.states.floats.clone();
        }
        let largest =
            self.centre.iter().fold(0.0, |most, &centre| centre.max(1.0 - centre).max(most));
        let chains = (is_first && step.schedule.persistent).then_some(&mut self.chain_states);
        for (states, branch) in [&mut self.states].into_iter().chain(chains).zip(1..) {
            states.update(&self.centre, |state, centre| state - centre);
            states.largest = largest;
            states.round(step, Rounding::left, key.at(branch));
            states.rows.copy(&states.rounded);
        }
    }

    /// Finds the probabilities given the chains' ends, which stand for the model's distribution.
    pub fn see_again(&mut self, step: Step, bands: &[Band], key: Key) {
        let &Schedule { sparsity, persistent, samples_hidden, .. } = step.schedule;
        let visible = bands.iter().map(|band| &band.model);
        find_probabilities(&mut self.model, step, &self.bias, &self.blocks, visible);
        let pull = if sparsity > 0.0 { SPARSITY_COST } else { 0.0 };
        self.data.add_sums(&self.model, &mut self.sums, move |data, model| {
            data - model + pull * (sparsity - data)
        });
        if persistent {
            self.states.copy(&self.model.floats);
            self.states.sample(step, key);
            let own = step.own_values(self.width());
            self.chains[own].copy_from_slice(&self.states.floats);
        }
        if samples_hidden {
            self.model.sample(step, key);
        }
    }

    /// Readies the hidden factors of the weights' gradient for rounding.
    pub fn settle(&mut self, step: Step) {
        if step.schedule.samples_hidden {
            self.data.copy(&self.first_states);
        }
        self.data.update(&self.centre, |data, centre| data - centre);
        self.model.update(&self.centre, |model, centre| centre - model);
        self.data.measure();
        self.model.measure();
    }

    pub fn round_factors(&mut self, step: Step, key: Key) {
        self.data.round(step, Rounding::right, key.at(2));
        self.model.round(step, Rounding::right, key.at(3));
    }

    /// Finds the gradient's products on this rank's examples, for the ranks to add up.
    pub fn find_totals(&mut self, bands: &[Band]) {
        self.totals.clear();
        for (block, band) in blocks(&mut self.blocks, bands) {
            for (visible, hidden) in [(&band.data, &self.data), (&band.model, &self.model)] {
                let start = self.totals.len();
                self.totals.resize(start + block.place.len(), 0);
                let (totals, keep) = (&mut self.totals[start..], |to: &mut i32, total| *to = total);
                join_product(totals, &visible.columns, &hidden.rounded, &[], keep);
            }
        }
    }

    pub fn move_biases(&mut self, step: Step) {
        self.bias.advance(&self.sums[..self.units.len()], step);
        self.sums.fill(0.0);
    }

    /// Follows the gradient.
    pub fn move_weights(
        &mut self,
        step: Step,
        bands: &[Band],
        (weights, velocity): (&mut [f32], &mut [bf16]),
        key: Key,
    ) {
        let (width, mut totals) = (self.width(), &self.totals[..]);
        let mut gradient = simd::zeros(bands.iter().map(Band::width).max().unwrap_or(0) * width);
        for (block, band) in blocks(&mut self.blocks, bands) {
            let (gradient, place) = (&mut gradient[..block.place.len()], block.place.clone());
            let (weights, velocity) = (&mut weights[place.clone()], &mut velocity[place]);
            for (visible, hidden, ahead) in [
                (&band.data.columns, &self.data.rounded, cast_slice(weights)),
                (&band.model.columns, &self.model.rounded, cast_slice(velocity)),
            ] {
                let unit = unit(visible, hidden);
                match totals.split_off(..gradient.len()) {
                    Some(totals) => simd::update(gradient, totals, move |sum, total| {
                        *sum += unit * total as f32
                    }),
                    None => add_product(gradient, visible, hidden, ahead),
                }
            }
            block.outside.iter().for_each(|run| gradient[run.clone()].fill(0.0));
            block.largest = advance(weights, velocity, gradient, step);
            block.round(weights, width, key.at(band.units.start * width));
        }
    }
}

impl Block {
    fn round(&mut self, weights: &[f32], width: usize, key: Key) {
        self.rounded.round(weights, width, Rounding::right(self.largest, key.word()));
    }
}

/// Each block with its band.
fn blocks<'a>(
    blocks: &'a mut [Option<Block>],
    bands: &'a [Band],
) -> impl Iterator<Item = (&'a mut Block, &'a Band)> {
    blocks.iter_mut().zip(bands).filter_map(|(block, band)| Some((block.as_mut()?, band)))
}

fn find_probabilities<'v>(
    hidden: &mut Values,
    step: Step,
    bias: &Bias,
    blocks: &[Option<Block>],
    visible: impl Iterator<Item = &'v Values>,
) {
    hidden.floats.resize(step.examples * hidden.width, 0.0);
    hidden.floats.chunks_exact_mut(hidden.width).for_each(|row| row.copy_from_slice(&bias.now));
    let blocks = visible.zip(blocks).filter_map(|(values, block)| Some((values, block.as_ref()?)));
    let mut blocks = blocks.peekable();
    hidden.padded(|inputs| {
        while let Some((values, block)) = blocks.next() {
            let ahead = blocks.peek().map_or(&[][..], |next| next.1.rounded.memory());
            add_product(&mut inputs.floats, &values.rows, &block.rounded, ahead);
        }
    });
    simd::change(&mut hidden.floats, logistic);
}

/// Follows a gradient that is summed over the examples, and clears it. Gives the largest magnitude
/// after the step.
fn advance(weights: &mut [f32], velocity: &mut [bf16], gradient: &mut [f32], step: Step) -> f32 {
    let Schedule { momentum, weight_decay, .. } = *step.schedule;
    let (rate, decay) = (step.learning_rate / step.batch as f32, step.learning_rate * weight_decay);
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
