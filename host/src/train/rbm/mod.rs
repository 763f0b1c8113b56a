//! One step of contrastive divergence (Krizhevsky 2009, section 1.4), on all threads.
//!
//! Gaussian units work on `v / σ`, for which equation 1.8 has unit variance. Binary units reach the
//! hidden ones less their mean, without which a bright, steady background makes the steps overshoot.
//!
//! The hidden units are split into panels and the visible ones into bands, by their numbers alone.
//! The weights between a panel and a band are a block that stays in cache from its gradient to its
//! rounding. Weights are floats, and the products run on bytes. Those are rounded at random in each
//! step, which adds a little to the noise of sampling and no bias. Padding units never turn on.

mod band;
mod matrix;
mod panel;

use std::ops::Range;

use half::bf16;
use ndarray::{Array1, Array2, s};
use rand::RngExt;
use rayon::prelude::*;

use self::band::Band;
use self::matrix::Matrix;
use self::panel::Panel;
use super::cd::{Schedule, Visible};
use crate::Result;
use crate::math::fixed::COLUMNS;
use crate::math::random::Key;
use crate::math::{flat, simd};
use crate::network::Windows;
use crate::tensors::Tensors;

/// The most units in a panel or a band.
const MOST_UNITS: usize = 128;
/// Up to this many units, the parts are half as large, so that more threads have work.
const FEW_UNITS: usize = 512;
/// A bias that keeps a padding unit off.
const OFF: f32 = -1e5;

type Floats = simd::Buffer<f32>;

/// An RBM in training.
pub struct Rbm<'a> {
    schedule: &'a Schedule,
    weights: Matrix<f32>,
    /// What momentum will add to the weights' next step.
    velocity: Matrix<bf16>,
    panels: Vec<Panel>,
    bands: Vec<Band>,
}

impl<'a> Rbm<'a> {
    /// Takes its state out of `tensors`. `centre` is what has been taken off the data. Weights
    /// outside any `windows` stay zero. [`Self::round`] must come next.
    pub fn take(
        schedule: &'a Schedule,
        centre: &[f32],
        windows: Option<&Windows>,
        tensors: &mut Tensors,
    ) -> Result<Self> {
        let (hidden, visible) = (schedule.hidden, centre.len());
        let mut vector = |name, length, default| {
            tensors
                .take_if_any(name, length)
                .map(|all| all.unwrap_or(Array1::from_elem(length, default)))
        };
        let sigma = vector("sigma", visible, schedule.sigma)?;
        let visible_bias =
            [vector("visible_bias", visible, 0.0)?, vector("velocity.visible_bias", visible, 0.0)?];
        let hidden_bias =
            [vector("hidden_bias", hidden, 0.0)?, vector("velocity.hidden_bias", hidden, 0.0)?];
        let hidden_centre = vector("hidden_centre", hidden, 0.0)?;
        let chains = tensors.take_if_any("chains", (tensors.rows("chains"), hidden))?;
        let chains = chains.unwrap_or(Array2::zeros((0, hidden)));

        let is_binary = schedule.visible == Visible::Binary;
        let bands = parts(visible).into_iter().map(|units| Band {
            bias: Bias::new(&visible_bias, &units, if is_binary { OFF } else { 0.0 }),
            centre: padded(if is_binary { &centre[units.clone()] } else { &[] }, &units, 0.0),
            sigma: padded(&flat(&sigma)[units.clone()], &units, 1.0),
            ..Band::new(units)
        });
        let bands = Vec::from_iter(bands);
        let panels = parts(hidden).into_iter().map(|units| {
            let chains = chains.rows().into_iter();
            let chains =
                chains.flat_map(|row| padded(&flat(&row)[units.clone()], &units, 0.0).to_vec());
            Panel {
                bias: Bias::new(&hidden_bias, &units, OFF),
                centre: padded(&flat(&hidden_centre)[units.clone()], &units, 0.0),
                chains: Floats::from_iter(0, chains),
                ..Panel::new(units, &bands, windows)
            }
        });
        let panels = Vec::from_iter(panels);

        // One at a time, so that at most one matrix is held twice.
        let velocity = tensors.take_if_any("velocity.weights", (hidden, visible))?;
        let velocity = Matrix::new(parts(hidden), visible, velocity);
        let weights = tensors.take("weights", (hidden, visible))?;
        let weights = Matrix::new(parts(hidden), visible, Some(weights));
        Ok(Self { schedule, weights, velocity, panels, bands })
    }

    /// Puts back what [`Self::take`] took.
    pub fn store(self, tensors: &mut Tensors) {
        let Self { schedule, weights, velocity, panels, bands } = self;
        let of_bands = |pick: fn(&Band) -> &[f32]| {
            Array1::from_iter(
                bands.iter().flat_map(|band| &pick(band)[..band.units.len()]).copied(),
            )
        };
        let of_panels = |pick: fn(&Panel) -> &[f32]| {
            Array1::from_iter(
                panels.iter().flat_map(|panel| &pick(panel)[..panel.units.len()]).copied(),
            )
        };
        tensors.set("visible_bias", of_bands(|band| &band.bias.now));
        tensors.set("velocity.visible_bias", of_bands(|band| &band.bias.velocity));
        tensors.set("hidden_bias", of_panels(|panel| &panel.bias.now));
        tensors.set("velocity.hidden_bias", of_panels(|panel| &panel.bias.velocity));
        if schedule.learns_sigma {
            tensors.set("sigma", of_bands(|band| &band.sigma));
        }
        if schedule.centering {
            tensors.set("hidden_centre", of_panels(|panel| &panel.centre));
        }
        if schedule.persistent {
            let mut chains =
                Array2::zeros((panels[0].chains.len() / panels[0].width(), schedule.hidden));
            for panel in &panels {
                let mut columns = chains.slice_mut(s![.., panel.units.clone()]);
                columns.indexed_iter_mut().for_each(|((row, unit), state)| {
                    *state = panel.chains[row * panel.width() + unit]
                });
            }
            tensors.set("chains", chains);
        }
        drop(panels);
        tensors.set("weights", weights.into_rows());
        tensors.set("velocity.weights", velocity.into_rows());
    }

    /// Rounds the weights afresh, so that what follows depends on nothing that is not stored.
    pub fn round(&mut self, key: Key) {
        let panels = self.panels.par_iter_mut().zip(self.weights.panels_mut());
        panels
            .enumerate()
            .for_each(|(index, (panel, weights))| panel.round(weights, &self.bands, key.at(index)));
    }

    /// Whether all parameters are of a size that training can go on from.
    pub fn is_finite(&self) -> bool {
        let biases = self.panels.iter().map(|panel| &panel.bias);
        let mut biases = biases.chain(self.bands.iter().map(|band| &band.bias));
        biases.all(|bias| simd::largest(&bias.now) < 1e6)
            && self.panels.iter().all(|panel| panel.weights_are_under(1e6))
    }

    /// The share of hidden units that are fully on for all of these examples, or fully off.
    pub fn stuck_share(&mut self, rows: &Array2<f32>, key: Key) -> f32 {
        self.go_up(rows, key, |_, _| ());
        self.panels.iter().map(Panel::stuck_units).sum::<usize>() as f32
            / self.schedule.hidden as f32
    }

    /// Moves the hidden units' centres to their mean activity since the last call, or on `rows` if
    /// given. The visible biases make up for that, so the distribution stays the same.
    pub fn recentre(&mut self, rows: Option<(&Array2<f32>, Key)>) {
        if let Some((rows, key)) = rows {
            self.go_up(rows, key, |_, _| ());
        }
        let panels = self.panels.par_iter_mut().zip(self.weights.panels_mut());
        let shifts: Vec<Vec<f32>> =
            panels.map(|(panel, weights)| panel.recentre(weights)).collect();
        for shift in shifts {
            for band in &mut self.bands {
                simd::update(&mut band.bias.now, &shift[band.units.clone()], |bias, shift| {
                    *bias += shift
                });
            }
        }
    }

    /// Learns from examples, given as rows in the data's units, at this rate. Gives their squared
    /// reconstruction error.
    pub fn step(&mut self, rows: &Array2<f32>, learning_rate: f32, key: Key) -> f64 {
        let schedule = self.schedule;
        self.go_up(rows, key.at(0), |panel, key| panel.draw(schedule, key));
        let Self { weights, velocity, panels, bands, .. } = self;
        let step = Step { schedule, examples: rows.nrows(), learning_rate };
        let mut error = 0.0;
        for round in 1..=schedule.steps as usize {
            let (up, down) = (key.at(2 * round - 1), key.at(2 * round));
            if round > 1 {
                let panels = panels.par_iter_mut().enumerate();
                panels.for_each(|(index, panel)| panel.go_on(step, bands, up.at(index)));
            }
            let errors = bands.par_iter_mut().enumerate();
            let errors = errors
                .map(|(index, band)| band.come_down(step, round, panels, index, down.at(index)));
            error += errors.collect::<Vec<f32>>().into_iter().map(f64::from).sum::<f64>();
        }
        let key = key.at(usize::MAX);
        let panels = (panels, weights.panels_mut(), velocity.panels_mut()).into_par_iter();
        panels.enumerate().for_each(|(index, (panel, weights, velocity))| {
            panel.learn(step, bands, weights, velocity, key.at(index))
        });
        error
    }

    /// Gives the hidden units their probabilities for some examples, and then calls `next` for each panel.
    fn go_up(&mut self, rows: &Array2<f32>, key: Key, next: impl Fn(&mut Panel, Key) + Sync) {
        let (visible, hidden) = (key.at(0), key.at(1));
        let bands = self.bands.par_iter_mut().enumerate();
        bands.for_each(|(index, band)| band.take(rows, visible.at(index)));
        self.panels.par_iter_mut().enumerate().for_each(|(index, panel)| {
            panel.see(self.schedule, &self.bands, rows.nrows());
            next(panel, hidden.at(index));
        });
    }
}

/// What all parts need to know of a step.
#[derive(Clone, Copy)]
struct Step<'a> {
    schedule: &'a Schedule,
    examples: usize,
    learning_rate: f32,
}

/// Biases, and what momentum will add to their next step.
struct Bias {
    now: Floats,
    velocity: Floats,
}

impl Bias {
    fn new([now, velocity]: &[Array1<f32>; 2], units: &Range<usize>, padding: f32) -> Self {
        let part = |all: &Array1<f32>, padding| padded(&flat(all)[units.clone()], units, padding);
        Self { now: part(now, padding), velocity: part(velocity, 0.0) }
    }

    fn empty() -> Self {
        Self { now: simd::zeros(0), velocity: simd::zeros(0) }
    }

    /// Follows a gradient that is summed over the examples.
    fn advance(&mut self, gradient: impl Iterator<Item = f32>, step: Step) {
        let rate = step.learning_rate / step.examples as f32;
        for ((now, velocity), gradient) in
            self.now.iter_mut().zip(&mut *self.velocity).zip(gradient)
        {
            let change = *velocity + rate * gradient;
            (*now, *velocity) = (*now + change, kept(change, step.schedule.momentum));
        }
    }

    /// Makes `inputs` one copy of the biases an example, padded to whole tiles.
    fn spread(&self, examples: usize, inputs: &mut Floats) {
        inputs.resize(examples.next_multiple_of(4) * self.now.len(), 0.0);
        inputs.chunks_exact_mut(self.now.len()).for_each(|row| row.copy_from_slice(&self.now));
    }
}

/// What momentum keeps of a step. Dropping the last of it keeps it from turning subnormal and slow.
#[inline(always)]
fn kept(change: f32, momentum: f32) -> f32 {
    if change.abs() < 1e-20 { 0.0 } else { momentum * change }
}

/// Splits units into an even number of parts, of which only the last needs padding.
fn parts(units: usize) -> Vec<Range<usize>> {
    let groups = units.div_ceil(COLUMNS);
    let most = if units <= FEW_UNITS { MOST_UNITS / 2 } else { MOST_UNITS };
    let count = units.div_ceil(most).next_multiple_of(2).min(groups);
    let start = |part: usize| (part * groups / count * COLUMNS).min(units);
    (0..count).map(|part| start(part)..start(part + 1)).collect()
}

/// Values for some units, padded to whole vectors.
fn padded(values: &[f32], units: &Range<usize>, padding: f32) -> Floats {
    let mut padded = Floats::from_slice(0, values);
    padded.resize(units.len().next_multiple_of(COLUMNS), padding);
    padded
}

/// The sum of `term` down each column of two matrices of this width.
#[inline(always)]
fn column_sums(a: &[f32], b: &[f32], width: usize, term: impl Fn(f32, f32) -> f32) -> Floats {
    let mut sums = simd::zeros(width);
    let totals: &mut [f32] = &mut sums;
    simd::vectorize(
        #[inline(always)]
        move || {
            for (a, b) in a.chunks_exact(width).zip(b.chunks_exact(width)) {
                for ((sum, &a), &b) in totals.iter_mut().zip(a).zip(b) {
                    *sum += term(a, b);
                }
            }
        },
    );
    sums
}

/// Applies `change` to each value of a matrix and its column's partner.
#[inline(always)]
fn update_rows(rows: &mut [f32], partners: &[f32], change: impl Fn(f32, f32) -> f32) {
    simd::vectorize(
        #[inline(always)]
        move || {
            for row in rows.chunks_exact_mut(partners.len()) {
                for (value, &partner) in row.iter_mut().zip(partners) {
                    *value = change(*value, partner);
                }
            }
        },
    );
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
