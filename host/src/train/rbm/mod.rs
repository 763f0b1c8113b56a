//! One step of contrastive divergence (Krizhevsky 2009, section 1.4), on all threads.
//!
//! Gaussian units work on `v / σ`, for which equation 1.8 has unit variance. Binary units reach the
//! hidden ones less their mean, without which a bright, steady background makes the steps overshoot.
//!
//! The hidden units are split into panels and the visible ones into bands, by their numbers alone.
//! The weights between a panel and a band are a block that stays in cache from its gradient to its
//! rounding. Weights and momentum are floats, and the five products run in fixed point, whose
//! rounding is far below the noise of sampling. Padding units never turn on.

use std::ops::Range;

use ndarray::Array2;
use rand::RngExt;
use rayon::prelude::*;

use super::cd::{Schedule, Visible};
use super::parameters::Parameters;
use crate::math::fixed::{COLUMNS, Fixed, ROWS, Scale, add_product, add_transposed_product};
use crate::math::random::Key;
use crate::math::simd::{self, logistic};
use crate::math::{flat, flat_mut, split, transpose};

/// The most units in a panel and in a band. No sum has more terms than a band has units.
const PANEL: usize = 64;
const BAND: usize = 96;
/// A bias that keeps a padding unit off.
const OFF: f32 = -1e5;
/// How hard a hidden bias is pulled toward the sparsity target, relative to the gradient.
const SPARSITY_COST: f32 = 10.0;

type Floats = simd::Buffer<f32>;

/// An RBM in training.
pub struct Rbm<'a> {
    schedule: &'a Schedule,
    panels: Vec<Panel>,
    bands: Vec<Band>,
}

/// Parameters, and what momentum and weight decay will add to their next step.
struct Moving {
    now: Floats,
    velocity: Floats,
}

struct Panel {
    units: Range<usize>,
    bias: Moving,
    /// One a band.
    blocks: Vec<Block>,
    /// The probabilities given the data, one row an example.
    hidden: Floats,
    /// A sample of them, one column an example.
    states: Fixed,
}

struct Block {
    /// One row a visible unit.
    weights: Moving,
    /// Paired for sums over the visible units, and over the hidden ones.
    upward: Fixed,
    downward: Fixed,
}

struct Band {
    units: Range<usize>,
    bias: Moving,
    /// What was taken off the data, and is taken off a binary reconstruction too.
    centre: Vec<f32>,
    reconstruction: Values,
    /// The data paired with its reconstruction, so that one product gives both terms of the gradient.
    both: Fixed,
}

/// A band's values in a batch, one column an example.
struct Values {
    floats: Floats,
    largest: f32,
    paired: Fixed,
}

/// Examples, laid out for [`Rbm::step`].
pub struct Batch {
    examples: usize,
    bands: Vec<Values>,
}

impl<'a> Rbm<'a> {
    pub fn new(
        schedule: &'a Schedule,
        centre: &[f32],
        now: &Parameters,
        velocity: &Parameters,
    ) -> Self {
        let (hidden, visible) = now.weights.dim();
        let band_size = visible.div_ceil(visible.div_ceil(BAND)).next_multiple_of(ROWS);
        let panel_size = hidden.div_ceil(2).next_multiple_of(COLUMNS).min(PANEL);
        let bias = |of: fn(&Parameters) -> &[f32], units: &Range<usize>, multiple, off| {
            let padded = |all: &[f32], padding| {
                let mut part = Floats::from_slice(0, &all[units.clone()]);
                part.resize(units.len().next_multiple_of(multiple), padding);
                part
            };
            Moving { now: padded(of(now), off), velocity: padded(of(velocity), 0.0) }
        };

        let off = if schedule.visible == Visible::Binary { OFF } else { 0.0 };
        let bands = split(visible, band_size).into_iter().map(|units| {
            let bias = bias(|all| flat(&all.visible_bias), &units, ROWS, off);
            Band {
                centre: centre[units.clone()].to_vec(),
                units,
                bias,
                reconstruction: Values::new(simd::zeros(0)),
                both: Fixed::default(),
            }
        });
        let bands: Vec<Band> = bands.collect();
        let panels = split(hidden, panel_size).into_par_iter().map(|units| {
            let bias = bias(|all| flat(&all.hidden_bias), &units, COLUMNS, OFF);
            let blocks = bands.iter().map(|band| {
                let part = |all: &Parameters| {
                    band.columns_of(
                        &flat(&all.weights)[units.start * visible..units.end * visible],
                        visible,
                        bias.now.len(),
                    )
                };
                let weights = Moving { now: part(now), velocity: part(velocity) };
                let mut block =
                    Block { weights, upward: Fixed::default(), downward: Fixed::default() };
                block.round(bias.now.len(), simd::largest(&block.weights.now));
                block
            });
            Panel {
                blocks: blocks.collect(),
                units,
                bias,
                hidden: simd::zeros(0),
                states: Fixed::default(),
            }
        });
        Self { schedule, panels: panels.collect(), bands }
    }

    /// The parameters.
    pub fn now(&self) -> Parameters {
        self.gather(|moving| &moving.now)
    }

    /// Their momentum.
    pub fn velocity(&self) -> Parameters {
        self.gather(|moving| &moving.velocity)
    }

    fn gather(&self, pick: fn(&Moving) -> &[f32]) -> Parameters {
        let visible = self.bands.iter().map(|band| band.units.len()).sum();
        let mut all = Parameters::zeros(self.schedule.hidden, visible);
        all.visible_bias = self
            .bands
            .iter()
            .flat_map(|band| &pick(&band.bias)[..band.units.len()])
            .copied()
            .collect();
        all.hidden_bias = self
            .panels
            .iter()
            .flat_map(|panel| &pick(&panel.bias)[..panel.units.len()])
            .copied()
            .collect();
        let rows = flat_mut(&mut all.weights).par_chunks_mut(self.panels[0].units.len() * visible);
        rows.zip(&self.panels).for_each(|(rows, panel)| {
            for (block, band) in panel.blocks.iter().zip(&self.bands) {
                let weights = &pick(&block.weights)[..band.units.len() * panel.width()];
                transpose(weights, panel.width(), &mut rows[band.units.start..], visible);
            }
        });
        all
    }

    /// Whether all parameters are of a size that training can go on from.
    pub fn is_finite(&self) -> bool {
        let weights =
            self.panels.iter().flat_map(|panel| &panel.blocks).map(|block| &block.weights);
        let biases = self
            .panels
            .iter()
            .map(|panel| &panel.bias)
            .chain(self.bands.iter().map(|band| &band.bias));
        weights.chain(biases).all(|values| simd::largest(&values.now) < 1e6)
    }

    /// The share of hidden units that are fully on for a whole batch, or fully off.
    pub fn stuck_share(&self, batch: &Batch) -> f32 {
        let stuck = self.panels.iter().map(|panel| {
            let hidden = panel.probabilities(batch.examples, batch.bands.iter());
            let of = |unit| hidden[unit..].iter().step_by(panel.width());
            let is_stuck =
                |&unit: &usize| of(unit).all(|&p| p > 0.9999) || of(unit).all(|&p| p < 0.0001);
            (0..panel.units.len()).filter(is_stuck).count()
        });
        stuck.sum::<usize>() as f32 / self.schedule.hidden as f32
    }

    /// Lays out examples, given as rows in the data's units.
    pub fn batch(&self, rows: &Array2<f32>) -> Batch {
        let (width, factor) = (rows.nrows().next_multiple_of(COLUMNS), self.schedule.sigma.recip());
        let bands = self.bands.iter().map(|band| {
            let mut values = Values::new(band.columns_of(flat(rows), rows.ncols(), width));
            simd::change(&mut values.floats, move |value| value * factor);
            values.round(width);
            values
        });
        Batch { examples: rows.nrows(), bands: bands.collect() }
    }

    /// Learns from one batch, and gives its squared reconstruction error.
    pub fn step(&mut self, batch: &Batch, key: Key) -> f64 {
        let Self { schedule, panels, bands } = self;
        let (hidden_key, visible_key) = (key.at(0), key.at(1));
        panels
            .par_iter_mut()
            .enumerate()
            .for_each(|(index, panel)| panel.go_up(batch, hidden_key.at(index)));
        let errors = bands.par_iter_mut().enumerate().map(|(index, band)| {
            band.come_down(panels, index, batch.examples);
            band.reconstruct(schedule, &batch.bands[index], batch.examples, visible_key.at(index))
        });
        let errors: Vec<f32> = errors.collect();
        panels.par_iter_mut().for_each(|panel| panel.learn(schedule, bands, batch.examples));
        errors.into_iter().map(f64::from).sum()
    }
}

impl Panel {
    /// The number of units, with the padding.
    fn width(&self) -> usize {
        self.bias.now.len()
    }

    fn probabilities<'v>(
        &self,
        examples: usize,
        visible: impl Iterator<Item = &'v Values>,
    ) -> Floats {
        let mut hidden = simd::zeros(examples.next_multiple_of(ROWS) * self.width());
        hidden.chunks_exact_mut(self.width()).for_each(|row| row.copy_from_slice(&self.bias.now));
        for (block, values) in self.blocks.iter().zip(visible) {
            add_transposed_product(&mut hidden, &values.paired, &block.upward);
        }
        hidden.truncate(examples * self.width());
        simd::change(&mut hidden, logistic);
        hidden
    }

    fn go_up(&mut self, batch: &Batch, key: Key) {
        self.hidden = self.probabilities(batch.examples, batch.bands.iter());
        let (mut states, mut paired) = (self.hidden.clone(), Fixed::default());
        sample(&mut states, key);
        paired.pair_columns(&states, self.width(), Scale::new(1.0, BAND));
        self.states.transpose(&paired, batch.examples.next_multiple_of(COLUMNS));
    }

    fn learn(&mut self, schedule: &Schedule, bands: &[Band], examples: usize) {
        let Schedule { learning_rate, momentum, weight_decay, sparsity, .. } = *schedule;
        let (rate, width) = (learning_rate / examples as f32, self.width());
        let mut again = self.probabilities(examples, bands.iter().map(|band| &band.reconstruction));
        simd::change(&mut self.hidden, move |probability| probability * rate);
        simd::change(&mut again, move |probability| probability * -rate);

        let pull = if sparsity > 0.0 { SPARSITY_COST } else { 0.0 };
        simd::vectorize(
            #[inline(always)]
            || {
                for (hidden, again) in
                    self.hidden.chunks_exact(width).zip(again.chunks_exact(width))
                {
                    for ((velocity, hidden), again) in
                        self.bias.velocity.iter_mut().zip(hidden).zip(again)
                    {
                        *velocity += hidden + again + pull * (sparsity * rate - hidden);
                    }
                }
            },
        );
        self.bias.velocity[self.units.len()..].fill(0.0);
        self.bias.advance(momentum, 0.0);

        let mut signed = Fixed::default();
        signed.pair_matrices(&self.hidden, &again, width, Scale::new(rate, 2 * examples));
        for (block, band) in self.blocks.iter_mut().zip(bands) {
            add_product(&mut block.weights.velocity, &band.both, &signed);
            let largest = block.weights.advance(momentum, learning_rate * weight_decay);
            block.round(width, largest);
        }
    }
}

impl Band {
    /// This band's part of some rows, turned into columns and padded to `width` of them.
    fn columns_of(&self, rows: &[f32], row_length: usize, width: usize) -> Floats {
        let mut columns = simd::zeros(self.bias.now.len() * width);
        transpose(
            &rows[self.units.start..],
            row_length,
            &mut columns[..self.units.len() * width],
            width,
        );
        columns
    }

    /// Sums the units' inputs from the sampled hidden states.
    fn come_down(&mut self, panels: &[Panel], index: usize, examples: usize) {
        let inputs = &mut self.reconstruction.floats;
        let width = examples.next_multiple_of(COLUMNS);
        inputs.resize(self.bias.now.len() * width, 0.0);
        inputs
            .chunks_exact_mut(width)
            .zip(self.bias.now.iter())
            .for_each(|(row, &bias)| row.fill(bias));
        for panel in panels {
            add_product(inputs, &panel.blocks[index].downward, &panel.states);
        }
    }

    /// Takes the units from their inputs to a sample if they are binary, or their mean if Gaussian,
    /// and updates their biases. Gives the squared distance of the means from the data.
    fn reconstruct(
        &mut self,
        schedule: &Schedule,
        data: &Values,
        examples: usize,
        key: Key,
    ) -> f32 {
        let (units, width) = (&mut self.reconstruction.floats, examples.next_multiple_of(COLUMNS));
        let is_binary = schedule.visible == Visible::Binary;
        let settle = |units: &mut [f32]| {
            for (row, centre) in units.chunks_exact_mut(width).zip(&self.centre) {
                if is_binary {
                    row.iter_mut().for_each(|unit| *unit -= centre);
                }
                row[examples..].fill(0.0);
            }
        };
        let states = is_binary.then(|| {
            simd::change(units, logistic);
            let mut states = units.clone();
            sample(&mut states, key);
            settle(&mut states);
            states
        });
        settle(units);
        let error = simd::sum_pairs(units, &data.floats, |a, b| (a - b) * (a - b));
        if let Some(states) = states {
            *units = states;
        }

        let rate = schedule.learning_rate / examples as f32;
        let rows = data.floats.chunks_exact(width).zip(units.chunks_exact(width));
        for (velocity, (data, units)) in self.bias.velocity.iter_mut().zip(rows) {
            *velocity += rate * simd::sum_pairs(data, units, |a, b| a - b);
        }
        self.bias.advance(schedule.momentum, 0.0);

        self.reconstruction.round(width);
        let scale = Scale::new(data.largest.max(self.reconstruction.largest), 2 * examples);
        self.both.pair_matrices(&data.floats, &self.reconstruction.floats, width, scale);
        error
    }
}

impl Block {
    fn round(&mut self, width: usize, largest: f32) {
        self.upward.pair_rows(&self.weights.now, width, Scale::new(largest, BAND));
        self.downward.pair_columns(&self.weights.now, width, Scale::new(largest, BAND));
    }
}

impl Values {
    fn new(floats: Floats) -> Self {
        Self { floats, largest: 0.0, paired: Fixed::default() }
    }

    fn round(&mut self, width: usize) {
        self.largest = simd::largest(&self.floats);
        self.paired.pair_rows(&self.floats, width, Scale::new(self.largest, BAND));
    }
}

impl Moving {
    /// Takes the step that the velocity holds, and leaves in it the start of the next. Gives the
    /// largest magnitude after the step.
    fn advance(&mut self, momentum: f32, decay: f32) -> f32 {
        let (now, velocity) = (&mut self.now[..], &mut self.velocity[..]);
        simd::vectorize(
            #[inline(always)]
            move || {
                let mut largest = 0;
                for (value, velocity) in now.iter_mut().zip(velocity) {
                    let next = *value + *velocity;
                    // Dropping what is left of an old step keeps it from turning subnormal and slow.
                    let kept = if velocity.abs() < 1e-20 { 0.0 } else { momentum * *velocity };
                    (*value, *velocity) = (next, kept - decay * next);
                    largest = next.abs().to_bits().max(largest);
                }
                f32::from_bits(largest)
            },
        )
    }
}

/// Replaces probabilities with states drawn from them.
fn sample(units: &mut [f32], key: Key) {
    let mut draws = vec![0u16; units.len()];
    key.stream().fill(&mut draws[..]);
    simd::update(units, &draws, |unit, draw| {
        *unit = f32::from(f32::from(draw) + 0.5 < *unit * 65536.0)
    });
}

#[cfg(test)]
mod tests;
